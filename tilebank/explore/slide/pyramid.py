"""How a slide is cut into square pictures for a viewer. Positions are in µm from the slide's top-left corner."""

import math
from dataclasses import dataclass
from typing import NamedTuple

EDGE_PX = 512
MOST_ZOOM = 2  # a viewer magnifies the finest pixels so many times by two
Box = tuple[float, float, float, float]


class Square(NamedTuple):
    """One picture. At zoom 0 its pixels are the slide's finest, and each zoom below that halves the slide."""

    zoom: int
    column: int
    row: int


@dataclass(frozen=True)
class Pyramid:
    """The pictures of the (left, top, right, bottom) `box`. Their pixels are square, whatever the scanner's are."""

    mpp: float
    box: Box

    @property
    def least_zoom(self) -> int:
        """The zoom at which the whole box is no larger than one picture."""
        left, top, right, bottom = self.box
        return min(0, math.floor(math.log2(EDGE_PX * self.mpp / max(right - left, bottom - top))))

    def mpp_at(self, zoom: float) -> float:
        return float(self.mpp / 2**zoom)

    def box_of(self, square: Square) -> Box:
        edge = EDGE_PX * self.mpp_at(square.zoom)
        return square.column * edge, square.row * edge, (square.column + 1) * edge, (square.row + 1) * edge

    def has(self, square: Square) -> bool:
        if not self.least_zoom <= square.zoom <= MOST_ZOOM:
            return False
        columns, rows = self._ranges(square.zoom, self.box)
        return square.column in columns and square.row in rows

    def squares(self, zoom: int, box: Box) -> list[Square]:
        """The pictures that a box touches, row by row."""
        columns, rows = self._ranges(zoom, box)
        return [Square(zoom, column, row) for row in rows for column in columns]

    def _ranges(self, zoom: int, box: Box) -> tuple[range, range]:
        left, top, right, bottom = (side / (EDGE_PX * self.mpp_at(zoom)) for side in box)
        return range(math.floor(left), math.ceil(right)), range(math.floor(top), math.ceil(bottom))
