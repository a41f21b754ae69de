"""The `tiles` table for DataFusion. It opens a file only when the query gets to a column that is in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset

from tilebank.query.catalog import IDS, SLIDE, Catalog
from tilebank.query.engine import Engine
from tilebank.query.tile_labels import TileLabels
from tilebank.store.flat import LOCATION
from tilebank.store.records import Grid, Vectors

KEY = [*IDS, "tiling"]
BATCH_ROWS, BATCH_BYTES = 8192, 1 << 22


class TileTable:
    def __init__(self, catalog: Catalog) -> None:
        self.snapshot, self.catalog, self.labels = catalog.snapshot, catalog, TileLabels(catalog)
        models = sorted(self.snapshot.models.items())
        vectors = [(name, pa.list_(pa.type_for_alias(model.dtype), model.dim)) for name, model in models]
        self.schema = pa.schema([*((name, pa.string()) for name in KEY), *self.labels.types.items(), *vectors])

    def grids(self) -> pl.DataFrame:
        grids = self.snapshot.table(Grid).filter(pl.col("cohort").is_in(self.catalog.cohorts))
        return grids.select(*KEY, "grid", "file", "size", "checksum", "offset", "rows").sort(*KEY, "grid")

    def lacking(self, grids: pl.DataFrame, models: list[str]) -> pl.DataFrame:
        """The slides with tiles that one of these models has no vectors for."""
        wanted = grids.join(pl.DataFrame({"model": models}, {"model": str}), how="cross")
        return wanted.join(self.snapshot.table(Vectors), on=[*Grid.KEY, "model"], how="anti").select(*SLIDE, "model")

    def unpaired(self, grids: pl.DataFrame, models: list[str]) -> list[str]:
        """The slides that hold these models on different grids, and so in different rows."""
        files = self.snapshot.table(Vectors).filter(pl.col("model").is_in(models)).join(grids, on=Grid.KEY, how="semi")
        apart = files.filter(pl.col("grid").n_unique().over(*SLIDE, "tiling") > 1)
        return sorted({"/".join(ids) for ids in apart.select(SLIDE).rows()})

    def register(self, engine: Engine, grids: pl.DataFrame) -> None:
        engine.context.deregister_table("tiles")
        table = engine.context.read_table(_Dataset(self, grids, engine.failures))
        # The limit drops no row. It tells the planner the table's size, so that joins hash the other side, and it
        # keeps filters in DataFusion: as Arrow expressions, they would treat NULL differently.
        engine.context.register_view("tiles", table.limit(int(grids["rows"].sum())))

    def batches(self, grids: pl.DataFrame, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        models = {name: self.snapshot.models[name] for name in schema.names if name in self.snapshot.models}
        labels = [name for name in schema.names if name in self.labels.types]
        step = max(1, BATCH_BYTES // max(BATCH_BYTES // BATCH_ROWS, 2 * sum(model.dim for model in models.values())))
        for name in models:
            files = self.snapshot.table(Vectors).filter(model=name)
            files = files.select(*Grid.KEY, pl.struct(*LOCATION, "model").alias(f"#{name}"))
            grids = grids.join(files, on=Grid.KEY, how="left", maintain_order="left")
        for grid in grids.iter_rows(named=True):
            tiles, small = grid["rows"], {}
            if labels:
                xy = self.snapshot.locate(grid)
                small = self.labels.arrays((grid["cohort"], grid["slide_id"], grid["tiling"], grid["grid"]), xy, labels)
            for start in range(0, tiles, step):
                rows = min(step, tiles - start)
                columns = {name: values.slice(start, rows) for name, values in small.items()}
                columns |= {
                    name: pa.repeat(pa.scalar(grid[name], pa.string()), rows) for name in KEY if name in schema.names
                }
                columns |= {
                    name: self._vectors(grid[f"#{name}"], start, rows, schema.field(name).type) for name in models
                }
                yield pa.record_batch(columns, schema) if columns else pa.record_batch({"": pa.nulls(rows)}).select([])

    def _vectors(self, file: dict[str, Any] | None, start: int, rows: int, dtype: pa.DataType) -> pa.Array:
        if file is None:
            return pa.nulls(rows, dtype)
        flat = self.snapshot.locate(file, file["model"])
        values = pa.allocate_buffer(rows * flat.width)
        flat.read_into(np.frombuffer(values, flat.dtype), start)
        flattened = pa.Array.from_buffers(dtype.value_type, rows * flat.dim, [None, values])
        return pa.FixedSizeListArray.from_arrays(flattened, type=dtype)


class _Dataset(pyarrow.dataset.Dataset):
    """As much of an Arrow dataset as DataFusion calls. It is its own only fragment."""

    def __init__(self, table: TileTable, grids: pl.DataFrame, failures: list[BaseException]) -> None:
        self.table, self.grids, self.failures = table, grids, failures

    @property
    def schema(self) -> pa.Schema:
        return self.table.schema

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
            yield from self.dataset.table.batches(self.dataset.grids, self.projected_schema)
        except Exception as error:
            self.dataset.failures.append(error)
            raise
