"""The zooming picture of a map's points, on the Leaflet that comes with NiceGUI."""

from base64 import b64encode
from collections.abc import Sequence

import numpy as np
from nicegui import ui
from numpy.typing import NDArray

from tilebank.explore.map.colouring import Colouring
from tilebank.explore.slide.viewer import LEAFLET


class Scatter(ui.element, component="scatter.js", esm={"nicegui-leaflet": str(LEAFLET)}):
    """Emits `outlined` with the `corners` of a lasso or a click, and `moved` with where the view is `at`."""

    def __init__(self, places: NDArray, start: Sequence[float] | None) -> None:
        super().__init__()
        self.add_resource(LEAFLET)
        self._order = np.random.default_rng(0).permutation(len(places))  # or the last slides would hide the first
        self._props |= {"places": self._encoded(places.astype("<f4")), "start": start}

    def show(self, colouring: Colouring, only: int | None, outline: NDArray | None) -> None:
        """Points of the code `only` stand out."""
        codes = {"codes": self._encoded(colouring.codes), "only": only}
        self._props["colouring"] = codes | {"colours": colouring.colours.tolist(), "names": colouring.names}
        self._props["outline"] = None if outline is None else outline.tolist()
        self.update()

    def _encoded(self, array: NDArray) -> str:
        return b64encode(array[self._order].tobytes()).decode()
