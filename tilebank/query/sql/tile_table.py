"""The `tiles` table for DataFusion. It opens a file only when the query gets to a column that is in it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset
from datafusion import functions

from tilebank.query.bags.gather import ArrayRows
from tilebank.query.engine.session import SqlEngine
from tilebank.query.labels.catalog import IDS, SLIDE, Catalog
from tilebank.query.labels.tile_filter import grid_key
from tilebank.query.labels.tile_labels import TileLabels
from tilebank.query.sql.vector_references import References
from tilebank.store import tilings
from tilebank.store.io.flat_arrays import LOCATION
from tilebank.store.records import Grid, Vectors

KEY = [*IDS, "tiling"]
BATCH_ROWS = 8192
BATCH_BYTES = 1 << 22


class TileTable:
    """The `tiles` table of a catalog's cohorts."""

    def __init__(self, catalog: Catalog) -> None:
        self.snapshot = catalog.snapshot
        self.catalog = catalog
        self.labels = TileLabels(catalog)
        models = sorted(self.snapshot.models.items())
        vectors = [(name, pa.list_(pa.type_for_alias(model.dtype), model.dim)) for name, model in models]
        self.schema = pa.schema([*((name, pa.string()) for name in KEY), *self.labels.types.items(), *vectors])

    @cached_property
    def files(self) -> pl.DataFrame:
        """Where each grid's vectors lie."""
        return self.snapshot.table(Vectors).select(*Grid.KEY, "model", location=pl.struct(*LOCATION), lender=None)

    def grids(self) -> pl.DataFrame:
        grids = self.snapshot.table(Grid).filter(pl.col("cohort").is_in(self.catalog.cohorts))
        return grids.select(*KEY, "grid", "file", "size", "checksum", "offset", "rows").sort(*KEY, "grid")

    def join_parents(self, grids: pl.DataFrame, required: list[str], models: list[str]) -> pl.DataFrame:
        """Give chosen tiles their parent's vectors, in a query for tiles that have the `required` models.

        Returns the grids that are left. Only a grid whose parent's rows are out of the query is joined, so that no
        vector counts twice.
        """
        pairs = [(name, parent) for name, above in tilings.ancestors(self.snapshot).items() for parent in above]
        if not pairs or not required:
            return grids
        held = self.files.filter(pl.col("model").is_in(models))
        parents = pl.DataFrame(pairs, ["chosen", "tiling"], orient="row")
        places = self.snapshot.table(Grid).select(*Grid.KEY, lender=pl.struct(*LOCATION))
        lent = held.drop("lender").join(places, on=Grid.KEY).join(parents, on="tiling")
        chosen = held.filter(pl.col("model").is_in(required)).select(*SLIDE, "grid", "model", chosen="tiling")
        chosen = chosen.join(lent, on=[*SLIDE, "chosen", "model"], how="anti").drop("model").unique()
        lent = lent.drop("tiling", "grid").join(chosen, on=[*SLIDE, "chosen"]).rename({"chosen": "tiling"})
        key = [*Grid.KEY, "model"]
        lent = lent.join(held, on=key, how="anti").unique(key).select(self.files.columns)
        if lent.is_empty():
            return grids
        self.files = pl.concat([self.files, lent], how="vertical_relaxed")
        complete = self.files.filter(pl.col("model").is_in(required)).filter(pl.len().over(Grid.KEY) == len(required))
        return grids.join(complete, on=Grid.KEY, how="semi", maintain_order="left")

    def lacking(self, grids: pl.DataFrame, models: list[str]) -> pl.DataFrame:
        """The slides with tiles that one of these models has no vectors for."""
        wanted = grids.join(pl.DataFrame({"model": models}, {"model": str}), how="cross")
        return wanted.join(self.files, on=[*Grid.KEY, "model"], how="anti").select(*SLIDE, "model")

    def unpaired(self, grids: pl.DataFrame, models: list[str]) -> list[str]:
        """The slides that hold these models on different grids, and so in different rows."""
        files = self.snapshot.table(Vectors).filter(pl.col("model").is_in(models)).join(grids, on=Grid.KEY, how="semi")
        apart = files.filter(pl.col("grid").n_unique().over(*SLIDE, "tiling") > 1)
        return sorted({"/".join(ids) for ids in apart.select(SLIDE).rows()})

    def derive_ahead(self, grids: pl.DataFrame, scanned: set[str]) -> None:
        """Evaluate the derived columns that a query reads. A scan cannot, as DataFusion would then wait for itself."""
        if names := {name for _, name in self.labels.derived} & scanned:
            for grid in grids.iter_rows(named=True):
                self.labels.untyped(grid_key(grid), self.snapshot.locate(grid), names)

    def width(self, models: list[str]) -> int:
        """The bytes of a tile's vectors."""
        return sum(
            self.snapshot.models[name].dim * np.dtype(self.snapshot.models[name].dtype).itemsize for name in models
        )

    def references(self, grids: pl.DataFrame, model: str) -> References:
        files = [self._rows(file, model) for file in self._files(grids, model)]
        return References(model, self.schema.field(model).type, files, grids["rows"].to_numpy())

    def register(
        self,
        engine: SqlEngine,
        grids: pl.DataFrame,
        batch_rows: int,
        *,
        sorts: bool = False,
        references: Mapping[str, References] | None = None,
    ) -> None:
        """Give the engine these grids as `tiles`. The models among `references` hold those instead of vectors."""
        references = references or {}
        schema = pa.schema(f.with_type(references[f.name].type) if f.name in references else f for f in self.schema)
        scan = partial(self._batches, grids, batch_rows, references)
        table = engine.context.read_table(_Dataset(schema, scan, engine.failures))
        # The limit drops no row. It tells the planner the table's size, so that joins hash the other side, and it
        # keeps filters in DataFusion: as Arrow expressions, they would treat NULL differently.
        table = table.limit(int(grids["rows"].sum()))
        if sorts:  # a sort that meets a limit becomes a top-k, which cannot spill; this filter parts them
            table = table.filter(functions.random() < 2.0)
        engine.context.deregister_table("tiles")
        engine.context.register_view("tiles", table)

    def _files(self, grids: pl.DataFrame, model: str) -> list[dict[str, Any]]:
        """Each grid, with the `location` of its vectors, and the grid of the parent that they belong to, if any."""
        return grids.join(self.files.filter(model=model), on=Grid.KEY, how="left", maintain_order="left").to_dicts()

    def _rows(self, grid: dict[str, Any], model: str) -> ArrayRows | None:
        if grid["location"] is None:
            return None
        ref = self.snapshot.locate(grid["location"], model)
        if grid["lender"] is None:
            return ArrayRows(ref)
        rows = tilings.rows_at(self.snapshot.locate(grid["lender"]).read(), self.snapshot.locate(grid).read())
        return None if rows is None else ArrayRows(ref, rows)

    def _batches(
        self, grids: pl.DataFrame, step: int, references: Mapping[str, References], schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        models = [name for name in schema.names if name in self.snapshot.models]
        files = {name: self._files(grids, name) for name in models if name not in references}
        labels = [name for name in schema.names if name in self.labels.types]
        for number, grid in enumerate(grids.iter_rows(named=True)):
            tiles = grid["rows"]
            label_arrays = {}
            if labels:
                label_arrays = self.labels.arrays(grid_key(grid), self.snapshot.locate(grid), labels)
            vectors = {name: self._rows(files[name][number], name) for name in files}
            for start in range(0, tiles, step):
                rows = min(step, tiles - start)
                columns = {name: values.slice(start, rows) for name, values in label_arrays.items()}
                columns |= {
                    name: pa.repeat(pa.scalar(grid[name], pa.string()), rows) for name in KEY if name in schema.names
                }
                for name in models:
                    if name in references:
                        columns[name] = references[name].of(number, start, rows)
                    else:
                        columns[name] = self._vectors(vectors[name], name, start, rows)
                yield pa.record_batch(columns, schema) if columns else pa.record_batch({"": pa.nulls(rows)}).select([])

    def _vectors(self, file: ArrayRows | None, model: str, start: int, rows: int) -> pa.Array:
        dtype = self.schema.field(model).type
        if file is None:
            return pa.nulls(rows, dtype)
        ref = file.ref
        if file.rows is not None:
            values = pa.allocate_buffer(rows * ref.width)
            file.read_into(np.frombuffer(values, ref.dtype).reshape(rows, -1), np.arange(start, start + rows))
        elif rows == ref.rows:
            values = pa.py_buffer(ref.read().view(np.uint8))
        else:
            if not start:
                ref.check()
            values = pa.allocate_buffer(rows * ref.width)
            ref.read_into(np.frombuffer(values, ref.dtype), start)
        flattened = pa.Array.from_buffers(dtype.value_type, rows * ref.dim, [None, values])
        return pa.FixedSizeListArray.from_arrays(flattened, type=dtype)


class _Dataset(pyarrow.dataset.Dataset):
    """As much of an Arrow dataset as DataFusion calls. It is its own only fragment."""

    def __init__(
        self, schema: pa.Schema, scan: Callable[[pa.Schema], Iterator[pa.RecordBatch]], failures: list[BaseException]
    ) -> None:
        self.columns, self.scan, self.failures = schema, scan, failures

    @property
    def schema(self) -> pa.Schema:
        return self.columns

    def get_fragments(self, filter: Any = None) -> list["_Dataset"]:
        return [self]

    def scanner(self, schema: Any = None, *, columns: list[str] | None, filter: Any, **_: Any) -> "_Scanner":
        assert filter is None, "the limit keeps filters out"
        return _Scanner(self, self.schema if columns is None else pa.schema(map(self.schema.field, columns)))


@dataclass(frozen=True)
class _Scanner:
    dataset: _Dataset
    projected_schema: pa.Schema

    def to_batches(self) -> Iterator[pa.RecordBatch]:
        try:
            yield from self.dataset.scan(self.projected_schema)
        except Exception as error:
            self.dataset.failures.append(error)
            raise
