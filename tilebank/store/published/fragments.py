"""A version as a wide Lance table: a fragment per grid and a column per model, over the files that the ledger names."""

import uuid
from collections.abc import Collection
from functools import cache, partial
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

import lance
import polars as pl
import pyarrow as pa
from lance.fragment import DataFile, FragmentMetadata
from lance.schema import LanceSchema

from tilebank.store.io import flat_arrays
from tilebank.store.io.clients import is_remote, lance_options, watched
from tilebank.store.io.files import GRID_COLUMNS
from tilebank.store.io.folder import FILE_NAME, Folder
from tilebank.store.records import Column, Grid, TileColumns, Vectors
from tilebank.store.snapshot import Snapshot


class _DataFile(DataFile):
    """A `DataFile` with a quick `path`. Lance's defines a class at each read, which would be half of a publish."""

    path = property(attrgetter("_path"))


def schema(snapshot: Snapshot, columns: Collection[str] | None = None) -> pa.Schema:
    """The fixed columns, then tile labels and models: all of them, or those among `columns`."""
    stored = (column for column in snapshot.find(Column) if column.level == "tile" and not column.expression)
    labels = {column.name: pa.type_for_alias(column.dtype) for column in stored}
    models = {name: pa.list_(pa.type_for_alias(model.dtype), model.dim) for name, model in snapshot.models.items()}
    fixed = [(name, pa.float64() if name in ("x", "y") else pa.string()) for name in GRID_COLUMNS]
    optional = [*sorted(labels.items()), *sorted(models.items())]
    return pa.schema(fixed + [(name, dtype) for name, dtype in optional if columns is None or name in columns])


def in_memory(
    snapshot: Snapshot, grids: pl.DataFrame | None = None, columns: Collection[str] | None = None
) -> lance.LanceDataset:
    """The table of any version, written nowhere. `grids` is rows of `snapshot.table(Grid)`, in the order wanted."""
    fields = schema(snapshot, columns)
    folder = snapshot.folder
    parts = parts_of(snapshot, fields, grids)
    # Lance checks nothing, and can take a short file for a whole one.
    for (file, size, *slide), found in zip(
        parts["file", "size", "cohort", "slide_id"].rows(), folder.sizes(parts["file"]), strict=True
    ):
        if found != size or file in snapshot.damaged:
            raise (flat_arrays.missing if found is None else flat_arrays.damaged)(folder.file(file), "/".join(slide))
    return overwrite(f"memory://{uuid.uuid4().hex}", None, folder, fields, parts)


def parts_of(snapshot: Snapshot, fields: pa.Schema, grids: pl.DataFrame | None = None) -> pl.DataFrame:
    """A row per file: its fragment's `number` and `rows`, `file`, `size`, `columns` (with commas) and its slide.

    Each fragment's grid comes first.
    """
    grids = snapshot.table(Grid).sort(Grid.KEY) if grids is None else grids
    grids = grids.with_columns(number=pl.int_range(pl.len()))
    frames = [grids.with_columns(columns=pl.lit(",".join(["", *GRID_COLUMNS])))]  # after the flat coordinates
    numbered = grids.select("number", *Grid.KEY)
    models = snapshot.models.keys() & fields.names
    if labels := set(fields.names).difference(models, GRID_COLUMNS):
        names = pl.col("data").str.json_decode(pl.Struct({"columns": pl.List(pl.String)})).struct.field("columns")
        groups = snapshot.table(TileColumns).join(numbered, on=Grid.KEY).with_columns(names)
        wanted = pl.col("columns").list.eval(pl.element().is_in(list(labels))).list.any()
        frames.append(groups.filter(wanted).with_columns(pl.col("columns").list.join(",")))
    if models:
        vectors = snapshot.table(Vectors).filter(pl.col("model").is_in(list(models)))
        frames.append(vectors.join(numbered, on=Grid.KEY).with_columns(columns="model"))
    parts = pl.concat(
        frame.select("number", "rows", "file", "size", "columns", "cohort", "slide_id") for frame in frames
    )
    for name in parts.filter(~pl.col("file").str.contains(f"^{FILE_NAME.pattern}$"))["file"]:
        snapshot.folder.file(name)  # refuses a name that leads out of the store
    return parts.sort("number", maintain_order=True)


def fragments_of(parts: pl.DataFrame, lance_schema: Any, base: int | None) -> list[FragmentMetadata]:
    """Lance's fragments for the rows of `parts_of`. Lance numbers them itself."""
    ids = {field.name(): field.id() for field in lance_schema.fields()}

    @cache
    def layout(columns: str) -> tuple[list[int], list[int]]:
        positions = {ids[name]: position for position, name in enumerate(columns.split(",")) if name in ids}
        return list(positions), list(positions.values())

    fragments = []
    for _, group in groupby(parts.drop("cohort", "slide_id").iter_rows(), itemgetter(0)):
        members = list(group)
        files: list[DataFile] = [_DataFile(f, *layout(columns), 2, 2, size, base) for _, _, f, size, columns in members]
        fragments.append(FragmentMetadata(0, files, members[0][1]))
    return fragments


def base_of(dataset: lance.LanceDataset, folder: Folder) -> int | None:
    """The number by which a table knows `files/`."""
    return next((number for number, base in dataset.base_paths().items() if base.path == folder.uri("files")), None)


def overwrite(
    uri: str, dataset: lance.LanceDataset | None, folder: Folder, fields: pa.Schema, parts: pl.DataFrame
) -> lance.LanceDataset:
    """Create a table over these parts, or replace all that it holds."""
    lance_schema = LanceSchema.from_pyarrow(fields)
    # A base path keeps the files out of the table's folder, where an outsider's cleanup would delete them.
    bases = [lance.DatasetBasePath(folder.uri("files"), name="files", id=1)] if dataset is None else None
    base, version = (1, 0) if dataset is None else (base_of(dataset, folder), dataset.version)
    operation = lance.LanceOperation.Overwrite(lance_schema, fragments_of(parts, lance_schema, base), bases)
    return commit(uri, folder, operation, version)


def commit(uri: str, folder: Folder, operation: Any, version: int) -> lance.LanceDataset:
    """Commit to a table over a store's files, on exactly this version. Its manifest may take long to upload."""
    options = lance_options(folder.root, uploads=is_remote(uri))
    return watched(
        uri, partial(lance.LanceDataset.commit, uri, operation, version, max_retries=0, storage_options=options)
    )
