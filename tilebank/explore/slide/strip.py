"""The strip under the slide: the tile that was clicked, and its look-alikes."""

from collections.abc import Callable
from typing import Any

from nicegui import ui

from tilebank.errors import TilebankError
from tilebank.explore.frame import View, address
from tilebank.explore.slide.look_alikes import ModelTiles, Tile, look_alikes, query_of
from tilebank.explore.slide.routes import tile_address
from tilebank.store.records import Slide

TILE_ON_SCREEN_PX = 160  # when a slide opens at a tile


def slide_address(cohort: str, slide_id: str, x: float, y: float, tile_um: float, /, **state: object) -> str:
    """The address of a slide's page, with the tile whose corner is at (x, y) µm in the middle, and clicked."""
    x, y = round(x + tile_um / 2, 2), round(y + tile_um / 2, 2)
    place = {"x": x, "y": y, "mpp": f"{tile_um / TILE_ON_SCREEN_PX:.4g}", "at": f"{x},{y}"}
    return address("slide", cohort=cohort, slide=slide_id, **place, **state)


def tile_picture(cohort: str, slide_id: str, x: float, y: float, tile_um: float) -> None:
    """A tile's picture. Where the slide's file is not at hand, it says so."""
    with ui.element("div").classes("tile-picture"):
        image = ui.element("img").props('loading=lazy alt=""')
        image.props["src"] = tile_address(cohort, slide_id, x, y, tile_um)
        image.on("error", js_handler="(event) => event.target.parentElement.classList.add('missing')")


class Strip:
    def __init__(self, view: View, slide: Slide, closed: Callable[[], None]) -> None:
        self._view, self._slide, self._turn = view, slide, 0
        with ui.element("section").classes("strip") as self._strip:
            self._clicked = ui.element("div").classes("clicked")
            with ui.element("div").classes("found"):
                ui.label("Look-alikes in other patients").classes("heading")
                self._notes = ui.label().classes("remarks soft").props("tabindex=0")  # one line, until it is tapped
                self._tiles = ui.element("div").classes("tiles")
            ui.button(icon="close", on_click=closed).props('flat round dense size=sm aria-label="Close"')
        self.hide()

    def hide(self) -> None:
        self._turn += 1
        self._strip.set_visibility(False)

    def open(self) -> None:
        self._strip.set_visibility(True)

    async def show(self, tiles: ModelTiles, tile: Tile) -> None:
        self._turn = turn = self._turn + 1
        self.open()
        self._notes.text = ""
        self._tiles.clear()
        with self._clicked.clear():
            ui.label("This tile").classes("heading")
            tile_picture(self._slide.cohort, self._slide.slide_id, tile.x, tile.y, tile.tile_um)
            ui.label(f"{tile.x:,.0f}, {tile.y:,.0f} µm")
            ui.label(f"{tile.tile_um:.4g} µm wide").classes("soft")
        explorer, query = self._view.explorer, query_of(self._slide, tiles, tile)
        try:
            found, said = await self._view.work(
                "Finding look-alikes", look_alikes, explorer.bank, explorer.snapshot, query, explorer.edit
            )
        except TilebankError as error:
            if turn == self._turn:
                with self._tiles:
                    ui.label(str(error).removesuffix(" Add --same-patient.")).classes("note caption")
            return
        if turn == self._turn:  # or else a later click has overtaken this one
            self._notes.text = " ".join(reversed(said))
            with self._tiles:
                for row in found.rows(named=True):
                    self._link(row, tiles)

    def _link(self, row: dict[str, Any], tiles: ModelTiles) -> None:
        where = row["cohort"], row["slide_id"], row["x"], row["y"], row["tile_um"] or tiles.tile_um
        state = {name: self._view.query.get(name) for name in ("overlay", "map", "opacity")}
        with ui.link(target=slide_address(*where, model=tiles.model, tiling=tiles.tiling, **state)) as link:
            link.props["title"] = f"Slide {row['slide_id']} of patient {row['patient_id']} ({row['cohort']})"
            tile_picture(*where)
            ui.label(row["slide_id"])
            ui.label(f"{row['distance']:.3f} · {row['cohort']}").classes("soft")
