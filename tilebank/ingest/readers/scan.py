"""What every format's reader provides: a pyramid of levels, each a grid of blocks that decode on their own."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilebank.errors import SlideError

Pixels = NDArray[np.uint8]
WHITE = 255
NOT_TISSUE = re.compile("label|macro|overview|thumb|preview|mask", re.IGNORECASE)
# The most pixels that a file may store in one piece, which has to be decoded whole.
MAX_BLOCK_PIXELS = 500_000_000
# The most pieces in one level. A large slide has half a million.
MAX_BLOCKS = 16_000_000


class UnsupportedSlideError(SlideError):
    """The file is sound, but of a kind that tilebank does not read."""


class Placement(NamedTuple):
    """Where a level lies, in pixels of level 0: the size of its pixels, and its top left corner."""

    step: tuple[float, float]
    origin: tuple[float, float] = (0, 0)


@dataclass(frozen=True)
class Level:
    """One resolution of a slide. Pairs are (x, y)."""

    size: tuple[int, int]
    downsample: tuple[float, float]
    block: tuple[int, int]
    # (column, row, reduction) to RGB pixels, or None where nothing was scanned.
    decode: Callable[[int, int, int], Pixels | None]
    # The largest power of two by which the codec itself can shrink a block.
    max_reduction: int = 1
    # A wavelet codec centres a reduced pixel on the first of those that it stands for, not on their middle.
    wavelet: bool = False
    origin: tuple[float, float] = (0, 0)
    # Where the header says that it lies. A reader takes `downsample` from the sizes alone.
    stated: Placement | None = None
    # The compressed size of each block, row by row, where that is known.
    block_bytes: Sequence[int] = ()
    # Whether a consistent header is proof enough, as where OpenSlide lays out a scanner's own format.
    vouched: bool = False

    @property
    def placement(self) -> Placement:
        return Placement(self.downsample, self.origin)


@dataclass(frozen=True)
class Scan:
    """An opened file, with what its header claims. Levels run from fine to coarse."""

    reader: str
    levels: tuple[Level, ...]
    mpp: tuple[float, float] | None
    close: Callable[[], None]
    icc_profile: Callable[[], bytes | None]
    # The top left corner of the scanned area, in pixels, where the format states one.
    bounds_origin: tuple[int, int] = (0, 0)
    # False where another focal plane or optical path than the first was chosen.
    first_layer: bool = True


def downsample(base: tuple[int, int], size: tuple[int, int]) -> tuple[float, float]:
    """A level's step, if it is not padded. Writers shrink by a whole number and round the size, so 4443 / 2221 is 2."""
    step = max(1, round(max(base) / max(size)))
    if all(abs(full / step - edge) < 1 for full, edge in zip(base, size, strict=True)):
        return step, step
    return base[0] / size[0], base[1] / size[1]


def check_block(width: int, height: int) -> None:
    """Refuse a block that is too large to decode whole."""
    if width * height > MAX_BLOCK_PIXELS:
        raise UnsupportedSlideError(
            f"stores {width:,} x {height:,} px in one piece, past the limit of {MAX_BLOCK_PIXELS:,} pixels"
        )


def check_grid(across: int, down: int) -> None:
    """Refuse a level of too many blocks."""
    if across * down > MAX_BLOCKS:
        raise UnsupportedSlideError(f"stores a level in {across * down:,} pieces, past the limit of {MAX_BLOCKS:,}")


def flatten(rgba: Pixels) -> Pixels:
    """Lay pixels on white: transparent areas were never scanned."""
    alpha = rgba[..., 3:]
    if alpha.min() == 255:
        return np.ascontiguousarray(rgba[..., :3])
    return WHITE - ((WHITE - rgba[..., :3]).astype(np.uint16) * alpha // 255).astype(np.uint8)
