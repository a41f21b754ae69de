"""A colour for each point of a map, and the legend that explains them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import polars as pl
from nicegui import ui
from numpy.typing import NDArray

from tilebank.evaluate.heatmaps.columns import ColumnMap
from tilebank.evaluate.heatmaps.scales import Categories, Scale
from tilebank.explore.slide.legend import legend
from tilebank.query.labels.catalog import IDS
from tilebank.search.projection import Points
from tilebank.store.records import Column, Computation

MISSING = 255
OTHERS = (176, 176, 184)  # the rare categories, which share a colour and should not stand out
SHADES = 64  # of a scale of numbers


def colourable(points: Points) -> list[str]:
    """The labels that can colour these points, the likeliest to show a batch effect first."""
    catalog = points.cohort.catalog
    labels = [name for level in ("tile", "slide", "patient")[points.per == "slide" :] for name in catalog.names(level)]
    first = [name for name in ("site", "cohort") if name in (*labels, *IDS) and catalog.level(name) != "tile"]
    first = [name for name in first if points.values(name).drop_nulls().n_unique() > 1]
    return list(dict.fromkeys([*first, *reversed(IDS), *sorted(labels), "mpp"]))


@dataclass(frozen=True, eq=False)
class Colouring:
    """Each point's code, and each code's colour and name."""

    label: str
    values: pl.Series
    codes: NDArray[np.uint8]
    colours: NDArray[np.uint8]
    names: list[str]
    scale: Scale

    @classmethod
    def of(cls, points: Points, label: str) -> Self:
        """In the colours that a tile column has over a slide."""
        values = points.values(label)
        values = values.fill_nan(None) if values.dtype.is_float() else values
        shown = values if values.count() else values.cast(pl.String)
        panel = ColumnMap(values.name, np.empty((0, 2)), 1, shown, _computation(points, values.name)).panel
        scale, numbers = panel.scale, panel.values
        if isinstance(scale, Categories):
            names = list(scale.names[:MISSING])
            levels = np.arange(len(names), dtype=float)
        else:
            levels = np.linspace(min(scale.ticks), max(scale.ticks), SHADES)
            names = [f"about {level:.3g}" for level in levels]
            numbers = np.interp(numbers, levels, np.arange(SHADES)).round()
        codes = np.nan_to_num(numbers, nan=MISSING).clip(0, MISSING).astype(np.uint8)
        colours = scale.rgb(levels)
        if values.filter(codes == len(names) - 1).n_unique() > 1 and isinstance(scale, Categories):
            colours[-1] = OTHERS
        return cls(values.name, values, codes, colours, names, scale)

    @property
    def is_number(self) -> bool:
        return not isinstance(self.scale, Categories)

    def code_of(self, name: str | None) -> int | None:
        return self.names.index(name) if name in self.names and not self.is_number else None

    def css(self, code: int) -> str:
        return "#dedee4" if code == MISSING else f"#{self.colours[code].tobytes().hex()}"


def _computation(points: Points, name: str) -> Computation | None:
    """What made a tile column, if it has the same categories in all the map's cohorts."""
    snapshot, cohorts = points.cohort.snapshot, points.cohort.catalog.cohorts
    made = [snapshot.get(Computation, *column.key) for column in snapshot.find(Column, cohort=cohorts, name=name)]
    terms = [each and (each.columns, *map(each.made_by.get, ("command", "fit", "kinds"))) for each in made]
    return made[0] if made and terms.count(terms[0]) == len(terms) else None


def draw_legend(
    colouring: Colouring, counted: NDArray, only: int | None, choose: Callable[[str | None], object]
) -> None:
    """The colours, with how many of the `counted` points have each. A click on a category calls `choose`."""
    sizes = np.bincount(colouring.codes[counted], minlength=MISSING + 1)
    if colouring.is_number:
        legend(colouring.scale)
    for code in np.unique(colouring.codes).tolist():
        if colouring.is_number and code != MISSING:
            continue
        name = "No value" if code == MISSING else colouring.names[code]
        with ui.element("div" if code == MISSING else "button").classes("map-entry") as entry:
            ui.element("i").style(f"background: {colouring.css(code)}")
            ui.label(name).props["title"] = name
            ui.label(f"{sizes[code]:,}").classes("soft")
        if code != MISSING:
            entry.props(f"aria-pressed={str(code == only).lower()}")
            entry.on("click", partial(choose, None if code == only else name), args=[])
        if not sizes[code]:
            entry.classes("absent")
