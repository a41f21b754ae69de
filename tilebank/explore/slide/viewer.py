"""The zooming picture of a slide, on the Leaflet that comes with NiceGUI. It has no map of the world to fetch."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import nicegui
from nicegui import ui

from tilebank.explore.slide.pyramid import EDGE_PX, MOST_ZOOM, Pyramid

LEAFLET = Path(nicegui.__file__).parent / "elements" / "leaflet" / "dist"


class Place(NamedTuple):
    """The centre of a view in µm, and the µm that one pixel of the screen shows."""

    x: float
    y: float
    mpp: float


class Mark(NamedTuple):
    """A frame around the tile whose corner is at (x, y) µm."""

    x: float
    y: float
    tile_um: float
    colour: str


class Viewer(ui.element, component="viewer.js"):
    """Emits `pick` with a click's x and y, `moved` with a `Place`, and `failed` with a sentence."""

    def __init__(self, pyramid: Pyramid, pictures: str, start: Place | None) -> None:
        super().__init__()
        self.add_resource(LEAFLET)
        geometry = {"mpp": pyramid.mpp, "box": pyramid.box, "edge": EDGE_PX}
        self._props["pyramid"] = geometry | {"leastZoom": pyramid.least_zoom, "mostZoom": MOST_ZOOM}
        self._props.update(pictures=pictures, start=start and start._asdict(), opacity=1, grey=0)

    def show_overlay(self, address: str | None, opacity: float, grey: float) -> None:
        """`grey` is how much of its own colour the tissue loses."""
        self._props.update(overlay=address, opacity=opacity, grey=grey)
        self.update()

    def show_marks(self, marks: Iterable[Mark]) -> None:
        self._props["marks"] = [list(mark) for mark in marks]
        self.update()

    def show_picked(self, square: tuple[float, float, float] | None) -> None:
        self._props["picked"] = square
        self.update()
