"""Whether a slide file is the scan that some tiles were cut from."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from tilebank.errors import SlideError
from tilebank.ingest import readers
from tilebank.ingest.readers.slide import CREDIBLE_MPP

# An mpp that was given may be a round figure for the scanner's own: 0.25 for 0.2265.
GIVEN_MPP_TOLERANCE = 0.2


@dataclass(frozen=True)
class SlideHeader:
    """What a slide file states. Each check raises a SlideError that names the difference."""

    name: str
    width: int
    height: int
    mpp: float | None  # None where it states no credible one

    @classmethod
    def of(cls, slide: readers.OpenedSlide) -> Self:
        stated = slide.scan.mpp
        credible = stated and all(CREDIBLE_MPP[0] <= value <= CREDIBLE_MPP[1] for value in stated)
        return cls(str(slide.path), slide.width, slide.height, sum(stated) / 2 if stated and credible else None)

    def require_size(self, width: int | None, height: int | None) -> None:
        if width not in (None, self.width) or height not in (None, self.height):
            raise self._misfit(f"its size differs, {self.width} x {self.height} px for {width} x {height}")

    def require_mpp(self, mpp: float | None, tolerance: float = GIVEN_MPP_TOLERANCE) -> None:
        if mpp and self.mpp and not math.isclose(mpp, self.mpp, rel_tol=tolerance):
            raise self._misfit(
                f"it states {self.mpp:.4g} µm/px, and they were placed by {mpp:.4g}",
                "Give the right file, or import the features with --slides and --replace",
            )

    def require_inside(self, xy: np.ndarray, tile_um: float | None, mpp_xy: tuple[float, float]) -> None:
        """Refuse tiles that lie beyond the slide. One may hang over its edge."""
        size_um = np.multiply((self.width, self.height), mpp_xy)

        def outside(corners: np.ndarray) -> int:
            return int(((corners > size_um) | (corners < -(tile_um or np.inf))).any(axis=1).sum())

        if beyond := outside(xy):
            swapped = "" if outside(xy[:, ::-1]) else ", though none would with x and y swapped"
            raise self._misfit(
                f"{beyond:,} of {len(xy):,} lie outside its {size_um[0]:,.0f} x {size_um[1]:,.0f} µm{swapped}",
                "Check the file, and the scale and the axes of the coordinates",
            )

    def _misfit(self, difference: str, advice: str = "Give the file that they were cut from") -> SlideError:
        return SlideError(f"{self.name} does not fit the tiles: {difference}. {advice}.")
