"""Tile columns defined by a SQL expression. Unlike other derived labels, their values are stored."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import groupby

import numpy as np
import polars as pl
import pyarrow as pa

from tilebank.errors import QueryError, TilebankError
from tilebank.output.progress import log
from tilebank.query.engine.sql_text import code, words
from tilebank.query.labels.catalog import IDS, KEYS, SLIDE, Catalog
from tilebank.query.labels.tile_labels import TileLabels
from tilebank.store.bank import Bank
from tilebank.store.published.table import republish
from tilebank.store.records import Computation, Grid
from tilebank.store.write.tile_columns import write_tile_columns

CHUNK_ROWS = 1 << 20  # tiles evaluated at a time
COMMAND = "derive"


def reads_tiles(catalog: Catalog, expression: str) -> bool:
    return not words(expression).isdisjoint({"x", "y", *catalog.names("tile")})


def derive_tiles(bank: Bank, name: str, expression: str, cohorts: Collection[str]) -> None:
    """Evaluate an expression on every tile of these cohorts, and store the values. A window sees one tiling."""
    if name in words(expression):
        raise QueryError(f"A label cannot be derived from itself: {name}. Choose another name.")
    tables = (each for cohort in cohorts for each in _evaluated(Catalog(bank.snapshot, [cohort]), name, expression))
    write_tile_columns(bank, name, cohorts, tables, {"command": COMMAND, "expression": expression})


@contextmanager
def computing(bank: Bank, command: str, cohorts: Collection[str], names: Collection[str]) -> Iterator[None]:
    """Surround the writing of tile columns. Afterwards, those that are derived from them follow, and `tiles.lance`."""
    with bank.run(f"{command} {' '.join(names)}"):
        before = bank.snapshot
        yield
        for cohort in cohorts if bank.snapshot.version > before.version else ():
            made = [each for at in (before, bank.snapshot) for each in at.find(Computation, cohort=cohort, name=names)]
            _follow(bank, cohort, {column for each in made for column in each.columns}, set(names))
        republish(bank)


def _follow(bank: Bank, cohort: str, changed: set[str], above: set[str]) -> None:
    """Derive again what reads the `changed` columns. `above` are those that led here, which ends a circle."""
    for made in bank.snapshot.find(Computation, cohort=cohort):
        expression = made.made_by.get("expression") if made.made_by["command"] == COMMAND else None
        if expression and made.name not in above and words(expression) & changed:
            try:
                derive_tiles(bank, made.name, expression, [cohort])
            except TilebankError as error:
                write_tile_columns(bank, made.name, [cohort], [], made.made_by)
                log.warning(f"Dropped {made.name} ({expression}), whose values no longer hold. {error}")
            _follow(bank, cohort, {made.name}, {*above, made.name})


def _evaluated(catalog: Catalog, name: str, expression: str) -> Iterator[tuple[Grid, pa.Table]]:
    """Each grid of the catalog's one cohort, with the expression's values."""
    snapshot, used = catalog.snapshot, words(expression)
    labels = TileLabels(catalog)
    of_tiles = sorted(used & {"x", "y", *catalog.names("tile")})
    of_slides = {*catalog.all_slides.columns, *(each for level in KEYS for each in catalog.names(level))}
    slides = catalog.of_slides(catalog.all_slides.select(IDS), sorted(used & of_slides))
    grids = sorted(snapshot.find(Grid, cohort=catalog.cohorts), key=lambda grid: (grid.tiling, grid.key))
    ends = np.cumsum([grid.rows for grid in grids]) // CHUNK_ROWS * used.isdisjoint({"over", "select"})
    for _, group in groupby(zip(ends, grids, strict=True), lambda item: (item[0], item[1].tiling)):
        chunk = [grid for _, grid in group]
        sizes = [grid.rows for grid in chunk]
        ids = pl.DataFrame([grid.key[:3] for grid in chunk], [*SLIDE, "tiling"], orient="row")
        ids = ids.join(slides, on=SLIDE, maintain_order="left")
        rows = ids.select("slide_id", *sorted(used & set(ids.columns) - {"slide_id"}))
        rows = rows[np.repeat(np.arange(len(chunk)), sizes)]
        if of_tiles:
            keys = [(grid.cohort, grid.slide_id, grid.tiling, grid.grid) for grid in chunk]
            parts = (labels.read(key, snapshot.locate(vars(g)), of_tiles) for key, g in zip(keys, chunk, strict=True))
            rows = rows.hstack(pl.concat(parts))
        values = _values(name, expression, rows, [*of_slides, *catalog.names("tile")])
        for grid, end in zip(chunk, np.cumsum(sizes), strict=True):
            yield grid, pa.table({name: values.slice(int(end) - grid.rows, grid.rows).to_arrow()})


def _values(name: str, expression: str, rows: pl.DataFrame, known: list[str]) -> pl.Series:
    """The expression's value for each row. As for other derived labels, a condition gives 1 or 0."""
    from tilebank.query.engine.session import SqlEngine  # DataFusion is slow to import

    query = f'select (\n{expression}\n) as value, "#" from tiles'
    if "/" in code(query):  # or a ratio of whole numbers would be cut short
        rows = rows.cast({pl.Int64: pl.Float64})
    engine = SqlEngine({"tiles": rows.with_row_index("#")})
    engine.columns = {"tiles": sorted({"x", "y", *known})}
    try:
        result = engine.frame(query).sort("#")
    except QueryError as error:
        raise QueryError(f"The tile column {name} cannot be derived. {error}") from None
    values = result.to_series()
    if result.shape != (len(rows), 2) or values.dtype.is_nested():
        raise QueryError(f"The tile column {name} must be one text or number for each tile.")
    if values.dtype.is_float() or values.dtype.is_decimal():
        values = values.cast(pl.Float64)
        return values.set(~values.is_finite().fill_null(True), None)
    return values.cast(pl.Int64) if values.dtype == pl.Boolean else values
