"""QuPath's coordinates: pixels of level 0, counted from the corner of the scanned area.

QuPath crops a slide to the bounds that OpenSlide reports, as it does for MIRAX and Leica files. tilebank does not crop.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilebank.ingest.readers.files import DICOM, PICTURES, TIFFS
from tilebank.ingest.readers.slide import OpenedSlide


def may_be_cropped(path: str | None) -> bool:
    """Whether the name of a file that is out of reach leaves it open that QuPath crops it."""
    return not path or not path.lower().endswith((*TIFFS, *PICTURES, *DICOM, ".svs", ".ndpi"))


@dataclass(frozen=True)
class QuPathFrame:
    """Converts arrays of (x, y), of any shape, between a slide's µm and QuPath's pixels."""

    mpp_xy: tuple[float, float]
    bounds_origin: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, slide: OpenedSlide) -> Self:
        return cls(slide.mpp_xy, slide.scan.bounds_origin)

    def to_pixels(self, xy_um: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(xy_um, np.float64) / self.mpp_xy - self.bounds_origin

    def to_um(self, xy_px: ArrayLike) -> NDArray[np.float64]:
        return (np.asarray(xy_px, np.float64) + self.bounds_origin) * self.mpp_xy
