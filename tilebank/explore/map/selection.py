"""The pictures of the points that are selected on a map. Each opens its slide."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from nicegui import ui
from numpy.typing import NDArray

from tilebank.errors import count
from tilebank.evaluate.heatmaps.columns import edge_of
from tilebank.explore.frame import View, address
from tilebank.explore.map.colouring import Colouring
from tilebank.explore.slide.strip import slide_address, tile_picture
from tilebank.query.model_columns import grids_of
from tilebank.search.projection import Points

AT_ONCE = 24
MOST_SHOWN = 240
CAUTION = "On this t-SNE map, neighbours are alike. The islands' sizes, and the gaps between them, mean little."


class Card(NamedTuple):
    """A point. `square` is a tile's x, y and edge in µm, if it has a place."""

    point: int
    cohort: str
    slide_id: str
    square: tuple[float, float, float] | None


def cards_of(points: Points, chosen: NDArray) -> list[Card]:
    owners = points.owners[chosen]
    slides, snapshot = [points.tiles.pieces[owner] for owner in owners], points.cohort.snapshot
    rows = chosen - points.owners.searchsorted(owners)
    cards = []
    for point, row, slide, grid in zip(
        chosen, rows, slides, grids_of(snapshot, slides, points.tiles.tiling), strict=True
    ):
        square = None
        if points.per == "tile" and grid.layout == "tiles":
            xy = snapshot.read(grid)
            x, y = xy[row if slide.xy.rows is None else slide.xy.rows[row]].tolist()
            square = x, y, edge_of(grid, xy)
        cards.append(Card(int(point), slide.cohort, slide.slide_id, square))
    return cards


class Selection:
    def __init__(self, view: View, cleared: Callable[[], object]) -> None:
        self._view, self._cleared, self._turn = view, cleared, 0
        self._panel = ui.element("section").classes("map-selection")

    def hide(self) -> None:
        self._turn += 1
        self._panel.clear()

    def invite(self, per: str) -> None:
        self.hide()
        with self._panel, ui.element("div").classes("invite soft"):
            ui.label(f"Draw around some points, or click them or the legend, to see their {per}s.")
            ui.label(CAUTION).classes("caption")

    async def show(self, points: Points, colouring: Colouring, chosen: NDArray) -> None:
        """Show these points in a random order, so that the first few are a fair sample."""
        self.hide()
        turn, waiting = self._turn, np.random.default_rng(0).permutation(chosen)[:MOST_SHOWN]
        slides = f" of {count(len(np.unique(points.owners[chosen])), 'slide')}" if points.per == "tile" else ""

        async def show_more() -> None:
            nonlocal waiting
            now, waiting = np.split(waiting, [AT_ONCE])
            more.set_visibility(bool(len(waiting)))
            cards = await self._view.work("Finding the selection", cards_of, points, now)
            if turn == self._turn:  # or else a later selection has overtaken this one
                with grid:
                    for card in cards:
                        _draw_card(card, points, colouring)
                more.move(grid)
                if points.per == "tile" and any(card.square is None for card in cards):
                    about.text = "Tiles that were stored without their positions have no picture."

        with self._panel:
            with ui.element("header"):
                ui.label(count(len(chosen), points.per) + slides).classes("heading").props("role=status")
                about = ui.label("In random order." if len(chosen) > AT_ONCE else "").classes("soft caption")
                ui.button(icon="close", on_click=self._cleared).props('flat round dense size=sm aria-label="Close"')
            with ui.element("div").classes("map-cards") as grid:
                more = ui.button("Show more", on_click=show_more).props("flat no-caps")
        await show_more()


def _draw_card(card: Card, points: Points, colouring: Colouring) -> None:
    ids = {"cohort": card.cohort, "slide": card.slide_id}
    state = {"model": points.tiles.models[0], "tiling": points.tiles.tiling}
    target = address("slide", **ids)
    if card.square:
        target = slide_address(card.cohort, card.slide_id, *card.square, **state)
    with ui.link(target=target).classes("map-card") as link:
        link.props["title"] = f"Slide {card.slide_id} ({card.cohort})"
        if card.square:
            tile_picture(card.cohort, card.slide_id, *card.square)
        else:
            with ui.element("div").classes("tile-picture"):
                if points.per == "slide":
                    image = ui.element("img").props('alt=""')
                    image.props["src"] = address("thumbnail", **ids)
                    image.on("error", js_handler="(event) => event.target.parentElement.classList.add('missing')")
                else:
                    ui.icon("hide_image")
        ui.label(card.slide_id)
        value = colouring.values[card.point]
        with ui.element("div").classes("soft"):
            ui.element("i").style(f"background: {colouring.css(colouring.codes[card.point])}")
            text = "No value" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
            ui.label(card.cohort if colouring.label == "slide_id" else text).style("display: inline")
