"""The page of one slide."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from nicegui import events, ui

from tilebank.errors import InputError, SlideError
from tilebank.evaluate.heatmaps.drawing import Panel
from tilebank.evaluate.heatmaps.heatmap import find_slide
from tilebank.explore.frame import View, page
from tilebank.explore.slide import same_as
from tilebank.explore.slide.look_alikes import ModelTiles, Tile, query_of, tiles_by_model
from tilebank.explore.slide.overlay_controls import OverlayControls
from tilebank.explore.slide.overlays import Choice, TileLayer, choices
from tilebank.explore.slide.pictures import Backdrop, Pictures
from tilebank.explore.slide.routes import Shown
from tilebank.explore.slide.strip import Strip
from tilebank.explore.slide.viewer import Mark, Place, Viewer
from tilebank.explore.state import Explorer
from tilebank.query.labels.catalog import Catalog
from tilebank.search.options import Point
from tilebank.store.records import Slide

FEW_LABELS = 8  # more start folded away
# Each adds a section to the side bar of every slide that has placed tiles.
SECTIONS: list[Callable[["SlidePage"], Awaitable[None]]] = []


@dataclass(frozen=True)
class _Contents:
    """What is read before the page is drawn. `backdrop` is a sentence where nothing can be shown."""

    slide: Slide
    labels: dict[str, Any]
    backdrop: Backdrop | str
    models: list[ModelTiles]
    overlays: list[Choice]

    @classmethod
    def read(cls, explorer: Explorer, cohort: str | None, slide_id: str) -> Self:
        snapshot = explorer.snapshot
        slide = snapshot.get(Slide, cohort or "", slide_id) or find_slide(snapshot, slide_id, cohort)
        catalog = Catalog(snapshot, [slide.cohort])
        names = [*catalog.names("patient"), *catalog.names("slide")]
        ids = catalog.all_slides.filter(slide_id=slide.slide_id).select("cohort", "patient_id", "slide_id")
        row = catalog.of_slides(ids, names, text=True).row(0, named=True)
        try:
            backdrop: Backdrop | str = explorer.kept(Pictures).backdrop(snapshot, slide)
        except SlideError as error:
            backdrop = str(error)
        labels = {name: row[name] for name in names if row[name] is not None}
        return cls(slide, labels, backdrop, tiles_by_model(snapshot, slide), _overlays(explorer, slide))


class SlidePage:
    """One slide in one tab. A section reads `view`, `slide` and `tiles`, and may set `on_tile` and `on_model`."""

    def __init__(self, view: View, contents: _Contents, backdrop: Backdrop, side: ui.element) -> None:
        self.view, self.slide, self._models = view, contents.slide, contents.models
        self.on_tile: Callable[[Tile], Awaitable[None]] | None = None  # takes the clicks from the look-alikes
        self.on_model: Callable[[], Awaitable[None]] | None = None
        self._point: tuple[float, float] | None = None
        self._picked: Tile | None = None
        self._shown = Shown(backdrop)
        with ui.element("div").classes("stage"):
            self._viewer = Viewer(backdrop.pyramid, self._shown.served_by(view.explorer), _place(view))
            self._value = ui.label().classes("value").props("role=status")
            self._strip = Strip(view, self.slide, self._unpick)
        self._viewer.on("pick", lambda event: self._click(event.args["x"], event.args["y"]))
        self._viewer.on("moved", self._moved)
        self._viewer.on("failed", lambda event: view.show_problem(SlideError(event.args)))
        with side:
            self._overlay = OverlayControls(view, self.slide, backdrop, self._viewer, self._describe)
            self._overlay.offer(contents.overlays)
            self._model = self._model_menu()

    @property
    def tiles(self) -> ModelTiles:
        """The tiles of the chosen model."""
        return self._models[self._model.value]

    def show_marks(self, marks: Iterable[Mark]) -> None:
        """Frame these tiles, in place of those before."""
        self._viewer.show_marks(marks)

    def show_guess(self, panel: Panel | None) -> None:
        """Lay a map over the slide in place of the chosen overlay, with its legend. None takes it away."""
        self._overlay.show_guess(TileLayer(panel.title, panel) if panel else None)

    async def show_column(self, name: str) -> None:
        """Lay a tile column over the slide that has been saved since the page was opened."""
        self._overlay.offer(await self.view.work("Listing the overlays", _overlays, self.view.explorer, self.slide))
        await self._overlay.choose(Choice("column", name).key)

    async def restore(self, state: dict[str, str]) -> None:
        """Show the click and the overlay that an address names."""
        clicks = []
        if "at" in state:
            try:
                clicks.append(Point("").checked(state["at"]))
            except ValueError as error:
                raise InputError(f"The address gives at as {state['at']!r}. It must be {error}.") from None
        overlay = self._overlay.choose(state.get("overlay", ""), state.get("map"))
        await asyncio.gather(*(self._pick(*point) for point in clicks), overlay)

    def _model_menu(self) -> ui.select:
        several = len({each.tiling for each in self._models}) > 1
        names = {n: f"{each.model}, {each.tiling}" if several else each.model for n, each in enumerate(self._models)}
        asked = self.view.query.get("model"), self.view.query.get("tiling")
        first = max(
            names, key=lambda n: (self._models[n].model == asked[0], self._models[n].tiling == asked[1]), default=None
        )
        menu = ui.select(names, value=first, label="Model", on_change=self._change_model)
        menu.props("outlined dense options-dense").set_visibility(len(names) > 1)
        if names:
            ui.label("Click a tile for its look-alikes in other patients.").classes("soft caption invitation")
        return menu

    async def _change_model(self) -> None:
        self.view.remember(model=self.tiles.model, tiling=self.tiles.tiling)
        if self.on_model:
            await self.on_model()
        if self._point and self._picked:
            await self._pick(*self._point)

    def _moved(self, event: events.GenericEventArguments) -> None:
        place = Place(**event.args)
        self.view.remember(x=round(place.x, 1), y=round(place.y, 1), mpp=f"{place.mpp:.4g}")

    async def _click(self, x: float, y: float) -> None:
        if not self.on_tile:
            await self._pick(x, y)
        elif tile := self.tiles.at(x, y):
            self._unpick()
            await self.on_tile(tile)

    async def _pick(self, x: float, y: float) -> None:
        self._point, self._picked = (x, y), self.tiles.at(x, y) if self._models else None
        self.view.remember(at=f"{x:.2f},{y:.2f}")
        self._viewer.show_picked(self._picked and self._picked[1:])
        self._describe()
        if self._picked:
            await self._strip.show(self.tiles, self._picked)
        else:
            self._strip.hide()

    def _unpick(self) -> None:
        self._point = self._picked = None
        self.view.remember(at=None)
        self._viewer.show_picked(None)
        self._strip.hide()
        self._describe()

    def _describe(self) -> None:
        """Say what lies under the click, and which command gives what is shown."""
        layer, store = self._overlay.layer, self.view.explorer.bank.location
        if self._point and layer:
            self._value.text = f"{layer.name} here: {layer.value_at(*self._point) or 'none'}"
        else:
            self._value.text = "No tile is stored here." if self._point and not self._picked else ""
        if self._picked:
            self.view.same_as(*same_as.search(store, query_of(self.slide, self.tiles, self._picked)))
        elif choice := self._overlay.choice:
            self.view.same_as(*same_as.heatmap(store, self.slide, choice))
        else:
            self.view.same_as(*same_as.labels(store, self.slide))


@page("slide", "Slide", in_menu=False)
async def _slide(view: View) -> None:
    state = dict(view.query)
    if not state.get("slide"):
        raise InputError("The address names no slide. Choose one on the first page.")
    contents = await view.work("Opening the slide", _Contents.read, view.explorer, state.get("cohort"), state["slide"])
    slide, backdrop = contents.slide, contents.backdrop
    with ui.element("div").classes("side") as side, ui.element("div").classes("title"):
        ui.label(slide.slide_id).props('role=heading aria-level="1"')
        ui.label(f"Patient {slide.patient_id} · {slide.cohort}").classes("soft")
    if isinstance(backdrop, str):
        with side:
            _labels(contents.labels, unfolded=True)
        with ui.element("div").classes("stage empty"):
            ui.label(backdrop).classes("note")
        view.same_as(*same_as.labels(view.explorer.bank.location, slide))
        return
    with side:
        if backdrop.note:
            ui.label(backdrop.note).classes("note caption")
    shown = SlidePage(view, contents, backdrop, side)
    with side:
        for section in SECTIONS if contents.models else ():
            await section(shown)
        _labels(contents.labels, unfolded=len(contents.labels) <= FEW_LABELS)
    await shown.restore(state)


def _labels(labels: dict[str, Any], unfolded: bool) -> None:
    if labels:
        folder = ui.expansion("Labels", value=unfolded).props("dense header-class=heading")
        with folder.classes("labels"), ui.element("div").classes("pairs"):
            for name, value in labels.items():
                ui.label(name).classes("soft")
                ui.label(str(value))


def _overlays(explorer: Explorer, slide: Slide) -> list[Choice]:
    return choices(explorer.snapshot, slide, [run.given(explorer.aggregator) for run in explorer.runs])


def _place(view: View) -> Place | None:
    x, y, mpp = (view.number(name) for name in Place._fields)
    return Place(x, y, mpp) if x is not None and y is not None and mpp and mpp > 0 else None
