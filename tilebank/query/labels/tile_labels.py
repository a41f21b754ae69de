"""A grid's positions and tile labels, typed as SQL shows them."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from tilebank.query.labels.catalog import Catalog
from tilebank.query.labels.derived_tiles import DerivedTiles, sees_other_rows
from tilebank.query.labels.sample_kinds import BuiltIn
from tilebank.store import tilings
from tilebank.store.io.flat_arrays import ArrayRef
from tilebank.store.records import Column, Grid, TileColumns

GridKey = tuple[str, str, str, str]


def key_of(grid: Grid | TileColumns) -> GridKey:
    return grid.cohort, grid.slide_id, grid.tiling, grid.grid


class TileLabels:
    """Reads the positions and tile labels of a catalog's grids."""

    def __init__(self, catalog: Catalog) -> None:
        self.snapshot = catalog.snapshot
        self._columns = [column for column in catalog.columns if not isinstance(column, BuiltIn)]
        columns = [column for column in catalog.columns if column.level == "tile"]
        own = [column for column in columns if column.cohort in catalog.cohorts]
        numbers = {column.name for column in own} - {column.name for column in own if not column.numeric}
        number = dict.fromkeys(numbers, pa.int64()) | {c.name: pa.float64() for c in own if not c.whole}
        self.types = {"x": pa.float64(), "y": pa.float64()} | {
            c.name: number[c.name] if c.dtype == "string" and c.name in numbers else pa.type_for_alias(c.dtype)
            for c in columns
        }
        self.derived = {column.key: column for column in own if column.expression}
        self._evaluators: dict[Column, DerivedTiles] = {}
        self._lock = threading.Lock()

    @cached_property
    def _records(self) -> dict[GridKey, list[TileColumns]]:
        """Each grid's records of tile labels. Those of a twin tiling come first, so that its own overrule them."""
        first = tilings.first_twins(self.snapshot)
        twins = {name: [other for other in first if first[other] == first[name]] for name in first}
        records: dict[GridKey, list[TileColumns]] = defaultdict(list)
        for record in self.snapshot.find(TileColumns):
            for tiling in twins.get(record.tiling, [record.tiling]):
                held = records[record.cohort, record.slide_id, tiling, record.grid]
                held.insert(len(held) if tiling == record.tiling else 0, record)
        return records

    @cached_property
    def _ancestors(self) -> dict[str, list[str]]:
        return tilings.ancestors(self.snapshot)

    @cached_property
    def _parent_grids(self) -> dict[tuple[str, ...], list[Grid]]:
        grids = defaultdict(list)
        for grid in self.snapshot.find(Grid, tiling={name for above in self._ancestors.values() for name in above}):
            grids[grid.key[:3]].append(grid)
        return grids

    def _parents(self, grid: GridKey) -> Iterator[Grid]:
        """The slide's grids in the tilings that this one's tiles were chosen from, the nearest first."""
        return (each for tiling in self._ancestors.get(grid[2], ()) for each in self._parent_grids[*grid[:2], tiling])

    def _rows_in(self, parent: Grid, xy: ArrayRef) -> NDArray[np.intp] | None:
        return tilings.rows_at(self.snapshot.locate(vars(parent)).read(), xy.read())

    def _inherited(self, grid: GridKey, xy: ArrayRef, names: set[str]) -> dict[str, pa.Array]:
        """The labels that chosen tiles have in the tilings that they were chosen from."""
        found: dict[str, pa.Array] = {}
        for parent in self._parents(grid):
            own = dict(self._own(key_of(parent), names - found.keys()))
            if own and (rows := self._rows_in(parent, xy)) is not None:
                found |= {name: values.take(rows) for name, values in own.items()}
        return found

    def evaluator(self, column: Column) -> DerivedTiles:
        """What gives a derived column's values. They are those of its own cohort, whichever others are read with it."""
        with self._lock:
            if column not in self._evaluators:
                catalog = Catalog(self.snapshot, [column.cohort], self._columns)
                self._evaluators[column] = DerivedTiles(catalog, column, TileLabels(catalog).of_grid)
            return self._evaluators[column]

    def _evaluated(self, grid: GridKey, xy: ArrayRef, column: Column) -> pa.Array | None:
        """A derived column. Chosen tiles keep the rank that they have among all, unless it is by a column of theirs."""
        evaluator = self.evaluator(column)
        own = {name for record in self._records.get(grid, ()) for name in record.columns}
        if sees_other_rows(column.expression or ""):
            for parent in self._parents(grid):
                lent = {name for record in self._records.get(key_of(parent), ()) for name in record.columns}
                if (own - lent).isdisjoint(evaluator.inputs) and (rows := self._rows_in(parent, xy)) is not None:
                    return self.of_grid(parent, [column.name])[column.name].gather(rows).to_arrow()
        return evaluator.of(grid)

    def lenders(self, grid: GridKey) -> list[TileColumns]:
        """The records that give a grid its stored labels: its own first, then its twins' and its parents'."""
        keys = [grid, *map(key_of, self._parents(grid))]
        return [record for key in keys for record in reversed(self._records.get(key, ()))]

    def _own(self, grid: GridKey, names: set[str]) -> Iterator[tuple[str, pa.Array]]:
        for record in self._records.get(grid, ()):
            if wanted := names.intersection(record.columns):
                table = self.snapshot.read_side(record)
                yield from ((name, table[record.columns.index(name)].combine_chunks()) for name in wanted)

    def has(self, grid: GridKey) -> bool:
        return grid in self._records

    def names_under(self, cohorts: Collection[str], tiling: str) -> set[str]:
        """The tile labels that some grid of these cohorts has under a tiling."""
        lineage = {tiling, *self._ancestors.get(tiling, ())}
        own = (records for key, records in self._records.items() if key[0] in cohorts and key[2] in lineage)
        derived = {name for cohort, name in self.derived if cohort in cohorts}
        return derived | {name for records in own for record in records for name in record.columns}

    def untyped(self, grid: GridKey, xy: ArrayRef, names: Collection[str]) -> dict[str, pa.Array]:
        """Those of these tile labels that the grid has, with text as it was typed."""
        derived = (self.derived[grid[0], name] for name in names if (grid[0], name) in self.derived)
        found = {c.name: values for c in derived if (values := self._evaluated(grid, xy, c)) is not None}
        if wanted := set(names) - found.keys():
            found |= self._own(grid, wanted)
        if wanted := set(names) - found.keys():
            found |= self._inherited(grid, xy, wanted)
        return found

    def arrays(self, grid: GridKey, xy: ArrayRef, names: Sequence[str]) -> dict[str, pa.Array]:
        """Some of `x`, `y` and the tile labels. One that the grid lacks is null."""
        found = {}
        if not {"x", "y"}.isdisjoint(names):
            found = {name: pa.array(axis, mask=np.isnan(axis)) for name, axis in zip("xy", xy.read().T, strict=True)}
        found |= self.untyped(grid, xy, set(names) - found.keys())
        return {n: found[n].cast(self.types[n]) if n in found else pa.nulls(xy.rows, self.types[n]) for n in names}

    def of_grid(self, grid: Grid, names: Sequence[str]) -> pl.DataFrame:
        return self.read(key_of(grid), self.snapshot.locate(vars(grid)), names)

    def read(self, grid: GridKey, xy: ArrayRef, names: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame(self.arrays(grid, xy, names))
