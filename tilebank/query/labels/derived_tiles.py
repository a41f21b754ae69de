"""Tile columns that are defined by a SQL expression. Like other derived labels, they are evaluated when read."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np
import polars as pl
import pyarrow as pa

from tilebank.errors import QueryError
from tilebank.query.engine.sql_text import column_words, words
from tilebank.query.labels.catalog import IDS, KEYS, SLIDE, Catalog, evaluate
from tilebank.store.records import Column, Grid

CHUNK_ROWS = 1 << 20  # tiles evaluated at a time
TILE_LAYOUTS = ("tiles", "unplaced")  # the other layouts hold a slide's or a patient's own vector


def sees_other_rows(expression: str) -> bool:
    return not words(expression).isdisjoint({"over", "select"})


class DerivedTiles:
    """One cohort's values of a derived tile column. `read` gives a grid's other tile columns.

    Neighbouring grids are evaluated together, and kept. A window sees all the tiles of one tiling.
    """

    def __init__(self, catalog: Catalog, column: Column, read: Callable[[Grid, Sequence[str]], pl.DataFrame]) -> None:
        self.column, self._catalog, self._read = column, catalog, read
        expression = column.expression or ""
        self._used = column_words(expression)
        self.inputs = sorted(self._used & {"x", "y", *catalog.names("tile")})
        by_tiling = defaultdict(list)
        for grid in catalog.snapshot.find(Grid, cohort=column.cohort):
            if grid.layout in TILE_LAYOUTS:
                by_tiling[grid.tiling].append(grid)
        self._chunks = [
            chunk
            for grids in by_tiling.values()
            for chunk in ([grids] if sees_other_rows(expression) else _in_chunks(grids))
        ]
        self._chunk_of = {grid.key: chunk for chunk in self._chunks for grid in chunk}
        self._values: dict[tuple[str, ...], pa.Array] = {}
        self._slides: pl.DataFrame | None = None
        self._lock = threading.Lock()

    def of(self, grid: tuple[str, ...]) -> pa.Array | None:
        """A grid's values, unless its rows are no tiles."""
        with self._lock:
            if grid not in self._values and (chunk := self._chunk_of.get(grid)):
                values = self._as_defined(self._evaluated(chunk))
                ends = np.cumsum([each.rows for each in chunk]).tolist()
                self._values |= {each.key: values[end - each.rows : end] for each, end in zip(chunk, ends, strict=True)}
            return self._values.get(grid)

    def dtype(self) -> str:
        """The type of the values, after trying the expression on every tile."""
        found = [self._evaluated(chunk).dtype for chunk in self._chunks] or [pl.String()]
        return "int64" if found[0].is_integer() else "double" if found[0].is_float() else "string"

    def _as_defined(self, values: pl.Series) -> pa.Array:
        try:
            return values.rechunk().to_arrow().cast(pa.type_for_alias(self.column.dtype))
        except pa.ArrowInvalid:
            raise QueryError(
                f"The labels that {self.column.name} of cohort {self.column.cohort} is derived from have changed, so "
                f"its values are no longer of type {self.column.dtype}. Run `tilebank derive` for it again."
            ) from None

    def _evaluated(self, chunk: list[Grid]) -> pl.Series:
        """The values of these grids' tiles. As for other derived labels, a condition gives 1 or 0."""
        catalog = self._catalog
        labels = [name for level in KEYS for name in catalog.names(level)]
        if self._slides is None:
            wanted = self._used & {*catalog.all_slides.columns, *labels}
            self._slides = catalog.of_slides(catalog.all_slides.select(IDS), sorted(wanted))
        ids = pl.DataFrame([grid.key[:3] for grid in chunk], [*SLIDE, "tiling"], orient="row")
        ids = ids.join(self._slides, on=SLIDE, maintain_order="left")
        rows = ids.select(sorted(self._used & {*ids.columns}) or "slide_id")
        rows = rows[np.repeat(np.arange(len(chunk)), [grid.rows for grid in chunk])]
        if self.inputs:
            rows = rows.hstack(pl.concat(self._read(grid, self.inputs) for grid in chunk))
        values = evaluate(self.column, rows, [*labels, *catalog.names("tile")])
        return values.cast(pl.Float64) if values.dtype.is_decimal() else values


def _in_chunks(grids: list[Grid]) -> Iterator[list[Grid]]:
    grids = sorted(grids, key=lambda grid: (grid.patient_id, grid.key))  # as they are read
    numbers = np.cumsum([grid.rows for grid in grids]) // CHUNK_ROWS
    for _, group in groupby(zip(numbers, grids, strict=True), lambda item: item[0]):
        yield [grid for _, grid in group]
