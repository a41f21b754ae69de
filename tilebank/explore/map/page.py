"""The page of the map. All that it shows follows from its address."""

import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import shapely
from nicegui import events, ui
from numpy.typing import NDArray

from tilebank.errors import InputError, TilebankError, count
from tilebank.explore.frame import View, page
from tilebank.explore.map.colouring import Colouring, colourable, draw_legend
from tilebank.explore.map.controls import MENU, draw_controls
from tilebank.explore.map.layouts import Layouts
from tilebank.explore.map.plans import Plans, as_python
from tilebank.explore.map.scatter import Scatter
from tilebank.explore.map.selection import Selection
from tilebank.search.options import ProjectOptions
from tilebank.search.projection import Points

POLL_SECONDS = 0.25
# A selection and a view mean something only on the `layout` that they were made on.
ON_ONE_LAYOUT = dict.fromkeys(("layout", "outline", "at"))


@dataclass
class _Drawn:
    options: ProjectOptions
    points: Points
    places: NDArray
    scatter: Scatter
    colouring: Colouring


class MapPage:
    def __init__(self, view: View, plans: Plans, options: ProjectOptions) -> None:
        self._view, self._plans = view, plans
        self._turn = 0  # of the layout that is wanted, as a later choice overtakes an earlier one
        self._drawn: _Drawn | None = None
        with ui.element("div").classes("side"):
            draw_controls(plans, options, self._change)
            self._about = ui.label().classes("soft caption")
            self._colour = ui.select([], label="Colour by", with_input=True, on_change=self._recolour).props(MENU)
            self._legend = ui.element("div")
        with ui.element("div").classes("stage map-stage"):
            self._ground = ui.element("div").classes("map-ground")
            self._selection = Selection(view, lambda: self._select(outline=None, only=None))

    async def draw(self) -> None:
        """Lay out what the address asks for, or say in the map's place why that cannot be."""
        self._turn = turn = self._turn + 1
        self._drawn, self._about.text = None, ""
        self._view.same_as()
        self._colour.disable()
        self._legend.clear()
        self._selection.hide()
        try:
            await self._draw(turn)
        except TilebankError as error:
            if turn == self._turn:
                with self._ground.clear(), ui.element("div").classes("map-waiting"):
                    ui.label(str(error)).classes("note")
        if turn == self._turn and self._drawn:
            await self._select()

    async def _draw(self, turn: int) -> None:
        view, options = self._view, self._plans.options(self._view.query)
        view.remember(model=options.model, tiling=options.tiling)
        with self._ground.clear(), ui.element("div").classes("map-waiting"):
            doing = ui.label(f"Choosing {options.per}s…").classes("soft")
            bar = ui.linear_progress(show_value=False).props("rounded")
        points = await view.work(f"Choosing {options.per}s", self._plans.points, options)
        layouts, places = view.explorer.kept(Layouts), None
        while places is None:
            if turn != self._turn:
                return
            if not view.client.has_socket_connection:  # it may come back, but meanwhile the work can give way
                await view.work("Waiting", time.sleep, POLL_SECONDS)
                continue
            step, bar.value, places = await view.work("Laying out the map", layouts.progress, points, POLL_SECONDS)
            doing.text = f"{step}…"
        labels = await view.work("Colouring the map", colourable, points)
        label = view.query["colour"] if view.query.get("colour") in labels else labels[0]
        colouring = await view.work("Colouring the map", Colouring.of, points, label)
        if turn != self._turn:
            return
        if view.query.get("layout", mark := points.fingerprint[:8]) != mark:
            view.remember(**ON_ONE_LAYOUT)
            view.show_problem(
                InputError("The store has changed since this address was made, so its selection is gone.")
            )
        view.remember(layout=points.fingerprint[:8])
        if view.query.get("colour", label) != label:  # such as a tile column, on a map of slides
            view.remember(colour=None, only=None)
        start = self._numbers("at", 3, 3)
        with self._ground.clear():
            scatter = Scatter(places, None if start is None else start.ravel().tolist())
        scatter.show(colouring, None, None)
        scatter.on("outlined", lambda event: self._select(outline=_as_text(event.args["corners"])))
        scatter.on("moved", self._moved)
        self._drawn = _Drawn(options, points, places, scatter, colouring)
        self._colour.set_options(labels, value=label)
        self._colour.enable()
        self._about.text = _summary(points, len(places))

    async def _change(self, **state: object) -> None:
        self._view.clear_problem()
        self._view.remember(**ON_ONE_LAYOUT, only=None, **state)
        await self.draw()

    async def _recolour(self) -> None:
        drawn, label = self._drawn, self._colour.value
        if drawn and label and label != drawn.colouring.label:
            colouring = await self._view.work("Colouring the map", Colouring.of, drawn.points, label)
            if drawn is self._drawn and label == self._colour.value:
                drawn.colouring = colouring
                await self._select(colour=label, only=None)

    def _moved(self, event: events.GenericEventArguments) -> None:
        self._view.remember(at=_as_text(event.args["at"]))

    async def _select(self, **state: object) -> None:
        """Show the points within the address's `outline` that are of the category `only`."""
        if not (drawn := self._drawn):
            return
        self._view.remember(**state)
        colouring, outline = drawn.colouring, self._numbers("outline", 2, 6)
        only, inside = colouring.code_of(self._view.query.get("only")), np.ones(len(drawn.places), bool)
        if outline is not None:
            inside = shapely.contains_xy(shapely.Polygon(outline), *drawn.places.T)
            if not inside.any():  # as after a click beside the points
                return await self._select(outline=None)
        drawn.scatter.show(colouring, only, outline)
        with self._legend.clear():
            draw_legend(colouring, inside, only, lambda name: self._select(only=name))
        self._view.same_as(python=_python(drawn, only, outline))
        if outline is None and only is None:
            self._selection.invite(drawn.points.per)
        else:
            chosen = np.flatnonzero(inside if only is None else inside & (colouring.codes == only))
            await self._selection.show(drawn.points, colouring, chosen)

    def _numbers(self, name: str, columns: int, fewest: int) -> NDArray | None:
        """Rows of numbers in the address. If they are damaged, the page says so and goes on without them."""
        if text := self._view.query.get(name):
            with suppress(ValueError):
                numbers = np.array(text.split("_"), float).reshape(-1, columns)
                if numbers.size >= fewest and (np.abs(numbers) < 100).all():
                    return numbers
            self._view.remember(**{name: None})
            self._view.show_problem(
                InputError(f"The address's {name} is damaged, and was left out. Copy the link again.")
            )
        return None


@page("map", "Map")
async def _map(view: View) -> None:
    plans = await view.work("Listing the models", view.explorer.of_version, Plans)
    await MapPage(view, plans, await view.work("Listing the models", plans.options, view.query)).draw()


def _as_text(numbers: list[float]) -> str:
    return "_".join(f"{round(number, 4):g}" for number in numbers)


def _summary(points: Points, drawn: int) -> str:
    some = f"{drawn:,} of " if drawn < points.total else ""
    what = f"{some}{count(points.total, points.per)}"
    what += f", from {count(len(points.tiles.pieces), 'slide')}" if points.per == "tile" else ", each as its mean"
    lacking = f" Left out: {count(points.left_out, 'slide')} without this model." if points.left_out else ""
    return f"{what}.{lacking}"


def _python(drawn: _Drawn, only: int | None, outline: NDArray | None) -> str:
    label = drawn.colouring.label
    lines, tests = [as_python(drawn.options, label)], []
    if outline is not None:
        lines += ["", "import shapely", "", f"outline = shapely.Polygon({outline.tolist()})"]
        tests.append("shapely.contains_xy(outline, points['map_x', 'map_y'].to_numpy())")
    if only is not None:
        values = drawn.colouring.values.filter(drawn.colouring.codes == only).unique().sort()
        tests.append(f"points[{label!r}].is_in({values.to_list()!r})")
    return "\n".join(lines + [f"selected = points.filter({', '.join(tests)})"] * bool(tests))
