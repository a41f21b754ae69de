"""An open slide, measured in micrometres."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from tilebank.errors import SlideError
from tilebank.ingest.readers.pyramid import verified
from tilebank.ingest.readers.sampler import Blocks, Sampler
from tilebank.ingest.readers.scan import Level, Pixels, Scan
from tilebank.ingest.tiling import GIVEN_MPP

# From a 200x objective to a 1x one. Headers outside it hold a placeholder, such as 72 dpi, or the wrong unit.
CREDIBLE_MPP = (0.05, 10.0)
MAX_EDGE_PX = 2_000_000
MAX_EDGE_UM = 500_000


@dataclass(frozen=True)
class OpenedSlide:
    """An open slide file, read at a physical scale.

    Use it in a `with` block. Pairs are (x, y), and positions count from the top left of level 0.
    """

    path: Path
    scan: Scan
    mpp_xy: tuple[float, float]
    _blocks: Blocks = field(default_factory=Blocks, repr=False, compare=False)

    @classmethod
    def of(cls, path: Path, scan: Scan, mpp: float | tuple[float, float] | None) -> Self:
        """Settle the scale and check the limits, before any pixel is read."""
        given = mpp if mpp is None or isinstance(mpp, tuple) else (float(mpp), float(mpp))
        scale = given or scan.mpp
        remedy = "Give its microns per pixel in the slide table's mpp column, or ingest it alone with --mpp."
        if scale is None:
            raise SlideError(f"{path.name} states no resolution. {remedy}")
        low, high = GIVEN_MPP if given else CREDIBLE_MPP
        for value in scale:
            if not low <= value <= high:
                claim = "was given" if given else "states"
                if value > high and not given:
                    remedy = f"Either that is a placeholder, or this is an overview, too coarse to tile. {remedy}"
                raise SlideError(
                    f"{path.name} {claim} an mpp of {value:.4g}, outside the credible {low:g} to {high:g}. {remedy}"
                )
        slide = cls(path, scan, scale)
        if max(slide.width, slide.height) > MAX_EDGE_PX or max(slide.size_um) > MAX_EDGE_UM:
            raise SlideError(
                f"{path.name} is {slide.width:,} x {slide.height:,} px at {slide.mpp:.4g} mpp, past the limit of "
                f"{MAX_EDGE_PX:,} px and {MAX_EDGE_UM // 1000} mm a side. Check its header and its mpp."
            )
        return slide

    @property
    def width(self) -> int:
        return self.scan.levels[0].size[0]

    @property
    def height(self) -> int:
        return self.scan.levels[0].size[1]

    @property
    def mpp(self) -> float:
        """The mean of the two axes, for display. Tiles are cut with `mpp_xy`."""
        return sum(self.mpp_xy) / 2

    @property
    def size_um(self) -> tuple[float, float]:
        return self.width * self.mpp_xy[0], self.height * self.mpp_xy[1]

    @property
    def reader(self) -> str:
        return self.scan.reader

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        """The levels that pixels come from, each checked against level 0. That decodes a block or two of each."""
        return verified(self.scan.levels)

    @property
    def levels_corrected(self) -> bool:
        """Whether a level lies otherwise than its size says, or is not used."""
        return self.levels != self.scan.levels

    def is_corrected_at(self, mpp: float) -> bool:
        """Whether pixels of this scale would come from elsewhere if the levels were not checked."""
        return self.sampler(mpp).level != Sampler("", self.scan.levels, self.mpp_xy, mpp).level

    def sampler(self, mpp: float, *, pyramid: bool = True) -> Sampler:
        """A reader of pixels at the given scale, fastest when asked for them from top to bottom."""
        levels = self.levels if pyramid else self.scan.levels[:1]
        return Sampler(self.path.name, levels, self.mpp_xy, mpp, self._blocks)

    def tile(self, x: float, y: float, tile_um: float = 256, tile_px: int = 224) -> Pixels:
        """The RGB tile whose top left corner is at (x, y) µm. Beyond the slide's edge it is white."""
        return self.sampler(tile_um / tile_px).read(x, y, np.empty((tile_px, tile_px, 3), np.uint8))

    def thumbnail(self, longest: int = 1024) -> Pixels:
        """The whole slide in RGB, with square pixels of `max(size_um) / longest` µm. It never shows the label."""
        mpp, size = self.thumbnail_scale(longest)
        return self.sampler(mpp).read_large(*size)

    def thumbnail_scale(self, longest: int) -> tuple[float, tuple[int, int]]:
        """The mpp and the size of a thumbnail."""
        mpp = max(self.size_um) / longest
        width, height = (max(1, round(edge / mpp)) for edge in self.size_um)
        return mpp, (width, height)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.scan.close()
