"""The map of a stored tile column, of numbers or of categories."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import QueryError, count, listing
from tilebank.evaluate.heatmaps.drawing import Panel, Strip
from tilebank.evaluate.heatmaps.geojson import tiles_as_geojson
from tilebank.evaluate.heatmaps.scales import DISTINCT, Categories, Numbers
from tilebank.evaluate.heatmaps.top_tiles import top_tiles
from tilebank.ingest.readers.qupath import QuPathFrame
from tilebank.names import identifier
from tilebank.query.cohort import select
from tilebank.query.labels.tile_labels import TileLabels
from tilebank.store.records import Computation, Grid, Slide
from tilebank.store.snapshot import Snapshot


@dataclass(frozen=True, eq=False)
class ColumnMap:
    """A column's `values` on one grid of a slide. `made` is what computed it, if that is known."""

    name: str
    xy: NDArray
    tile_um: float
    values: pl.Series
    made: Computation | None

    def table(self) -> pl.DataFrame:
        return pl.DataFrame({"x": self.xy[:, 0], "y": self.xy[:, 1], self.values.name: self.values})

    @cached_property
    def panel(self) -> Panel:
        missing = self.values.null_count()
        meaning = f"Uncoloured: {count(missing, 'tile')} without a value." if missing else ""
        if (places := self._places()) is None:
            panel = Panel.of(self.name, self.xy, self.tile_um, self.values.to_list())
            return replace(panel, scale=replace(panel.scale, meaning=meaning))
        if len(places) > len(DISTINCT):
            meaning += f" The colours repeat after {len(DISTINCT)}."
        numbers = self.values.cast(pl.String).replace_strict(places, range(len(places)), return_dtype=pl.Float64)
        return Panel(self.name, self.xy, self.tile_um, numbers.to_numpy(), Categories(places, meaning.strip()))

    def _places(self) -> list[str] | None:
        """The column's categories on all slides, where they are known, so that each has one colour everywhere."""
        held, made = self.values.drop_nulls().unique(), self.made
        if made and made.made_by.get("command") == "cluster":
            return [str(number) for number in range(made.made_by["fit"]["k"])]
        if made and made.made_by.get("command") == "teach":
            return made.made_by["kinds"]
        if made and (companions := [name for name in made.columns if name != made.name]):
            spelled = {identifier(f"{made.name}_{value}"): value for value in held.cast(pl.String)}
            if len(spelled) == len(held) and spelled.keys() <= {*companions}:
                return [spelled.get(name, name.removeprefix(f"{made.name}_")) for name in companions]
        if held.dtype == pl.Boolean:
            return ["false", "true"]
        if held.dtype.is_integer() and held.is_between(0, len(DISTINCT) - 1).all():
            return [str(number) for number in range(held.sort()[-1] + 1)]
        return None

    def with_top_tiles(self, reader: Any, top: int) -> tuple[Panel, list[Strip]]:
        """The map, and for numbers the images of the `top` highest tiles, if there is a reader."""
        panel = self.panel
        if not (reader and top and isinstance(panel.scale, Numbers)):
            return panel, []
        found = top_tiles(
            reader, self.xy, self.tile_um, self.values.rank("min").fill_null(0).to_numpy().astype(float), top
        )
        title = f"The tiles with the highest {self.name}, each {self.tile_um:g} µm wide."
        if found.glass:
            title += f" Passed over: {count(found.glass, 'tile')} with little but glass."
        digits = "#.3g" if self.values.dtype.is_float() else ","
        captions = [f"{number}: {self.values[row]:{digits}}" for number, row in enumerate(found.rows, 1)]
        return replace(panel, marked=found.rows), [Strip(title, list(zip(found.images, captions, strict=True)))]

    def geojson(self, frame: QuPathFrame) -> bytes:
        """The tiles that have a value. To QuPath a category is a class, and a number is a measurement."""
        panel, name = self.panel, self.values.name
        is_finite = self.values.is_finite() if self.values.dtype.is_float() else self.values.is_not_null()
        rows = is_finite.arg_true().to_numpy()
        coloured = zip(self.values[rows], panel.scale.rgb(panel.values[rows]).tolist(), strict=True)
        properties: list[dict[str, Any]]
        if isinstance(panel.scale, Categories):
            prefix = "" if self.values.dtype == pl.String else f"{name} "
            properties = [{"classification": {"name": f"{prefix}{v}", "color": colour}} for v, colour in coloured]
        else:
            properties = [{"color": colour, "measurements": {name: value}} for value, colour in coloured]
        return tiles_as_geojson(frame, self.xy[rows], self.tile_um, properties)


def edge_of(grid: Grid, xy: NDArray) -> float:
    """A grid's tile size in µm. Without a stated one, neighbours are taken to touch."""
    steps = np.concatenate([np.diff(np.unique(axis.round(3))) for axis in xy.T])
    return grid.tile_um or (float(steps.min()) if len(steps) else 1)


def column_maps(snapshot: Snapshot, slide: Slide, column: str) -> list[ColumnMap]:
    """A map for each of the slide's grids on which the column has values."""
    catalog = select(snapshot, [slide.cohort]).catalog
    name, known = identifier(column), catalog.names("tile")
    if name not in known:
        raise QueryError(f"{column!r} is no tile column of {slide.cohort}. It has: {listing(known, 30)}.")
    grids = snapshot.find(Grid, cohort=slide.cohort, slide_id=slide.slide_id)
    if not (placed := [grid for grid in grids if grid.layout == "tiles"]):
        raise QueryError(f"The tiles of {slide.slide_id} have no positions to map. Read {name} with `tilebank sql`.")
    labels, maps = TileLabels(catalog), dict[str, ColumnMap]()
    for grid in sorted(placed, key=lambda grid: grid.key):
        tiles = labels.of_grid(grid, ["x", "y", name])
        values = tiles[name].fill_nan(None) if tiles[name].dtype.is_float() else tiles[name]
        if values.count() and grid.grid not in maps:  # twin tilings share their grid and its values
            xy, made = tiles["x", "y"].to_numpy(), snapshot.get(Computation, slide.cohort, name)
            maps[grid.grid] = ColumnMap(f"{name}-{grid.tiling}", xy, edge_of(grid, xy), values, made)
    if not maps:
        raise QueryError(f"{name} has no value on slide {slide.slide_id}. Compute it there, or choose another slide.")
    return [replace(each, name=name) if len(maps) == 1 else each for each in maps.values()]
