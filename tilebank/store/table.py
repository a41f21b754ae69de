"""The wide `tiles` table: a fragment per grid and a column per model, over the files that the ledger names."""

import re
import uuid
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from typing import Any

import lance
import polars as pl
import pyarrow as pa
from lance import LanceOperation
from lance.fragment import DataFile, FragmentMetadata
from lance.schema import LanceSchema

from tilebank.errors import StoreError
from tilebank.store import flat
from tilebank.store.bank import Bank
from tilebank.store.clients import lance_options
from tilebank.store.files import GRID_COLUMNS
from tilebank.store.folder import Folder
from tilebank.store.ledger import LANCE_ERRORS, back_off, cause
from tilebank.store.records import Column, Grid, Side, Vectors
from tilebank.store.snapshot import Snapshot

TABLE = "tiles.lance"
GRID_KEY = list(Grid.KEY)
KEEP_MANIFESTS = timedelta(hours=1)  # for readers who are still at work on an older one

Part = tuple[str, int, dict[str, int]]  # a file, its size, and where in it each of the table's columns is
Fragment = tuple[int, list[Part]]  # rows and files, the grid's first


def schema(snapshot: Snapshot, columns: Collection[str] | None = None) -> pa.Schema:
    """The fixed columns, then tile labels and models: all of them, or those among `columns`."""
    labels = {
        column.name: pa.type_for_alias(column.dtype) for column in snapshot.find(Column) if column.level == "tile"
    }
    models = {name: pa.list_(pa.type_for_alias(model.dtype), model.dim) for name, model in snapshot.models.items()}
    fixed = [(name, pa.float64() if name in ("x", "y") else pa.string()) for name in GRID_COLUMNS]
    optional = [*sorted(labels.items()), *sorted(models.items())]
    return pa.schema(fixed + [(name, dtype) for name, dtype in optional if columns is None or name in columns])


def in_memory(
    snapshot: Snapshot, grids: pl.DataFrame | None = None, columns: Collection[str] | None = None
) -> lance.LanceDataset:
    """The table of any version, written nowhere. `grids` is rows of `snapshot.table(Grid)`, in the order wanted."""
    fields = schema(snapshot, columns)
    fragments = _fragments(snapshot, fields, grids)
    _require_whole(snapshot, [part for _, parts in fragments for part in parts])
    return _overwrite(f"memory://{uuid.uuid4().hex}", None, snapshot.folder, fields, fragments)


def open_published(folder: Folder) -> lance.LanceDataset | None:
    """The table as it was last published, which may be behind the ledger."""
    if any(name.endswith(".manifest") for name in folder.names(TABLE, "_versions")):
        return lance.dataset(folder.uri(TABLE), storage_options=lance_options())
    return None


def is_current(dataset: lance.LanceDataset, snapshot: Snapshot) -> bool:
    """Whether a published table holds exactly this version."""
    fields = schema(snapshot)
    if set(dataset.schema) != set(fields):
        return False
    return _update(dataset, snapshot.folder, _fragments(snapshot, fields)) is None


def publish(bank: Bank) -> lance.LanceDataset:
    """Bring `tiles.lance` up to date, keeping its indexes. Any number of publishers may race."""
    bank.require_writable()
    folder, problem = bank.folder, "other publishers kept changing it"
    for attempt in range(20):
        try:
            dataset = open_published(folder)  # before the ledger, so that a rival's newer table is never undone
            snapshot = bank.refresh()
            if dataset is not None and is_current(dataset, snapshot):
                if attempt:
                    dataset.cleanup_old_versions(KEEP_MANIFESTS, error_if_tagged_old_versions=False)
                return dataset
            _advance(dataset, snapshot)
        except LANCE_ERRORS as error:
            problem = cause(error)
            back_off(attempt)
    raise StoreError(
        f"Cannot publish {folder.uri(TABLE)} ({problem}). Nothing is lost: delete it and run `tilebank publish`."
    )


def _advance(dataset: lance.LanceDataset | None, snapshot: Snapshot) -> None:
    """One commit towards the snapshot."""
    folder, fields = snapshot.folder, schema(snapshot)
    if dataset is not None and _base(dataset, folder) is None:  # the store was moved or copied
        number = max(dataset.base_paths(), default=0) + 1
        dataset.add_bases([lance.DatasetBasePath(folder.uri("files"), name=f"files{number}", id=number)])
    elif dataset is None or not dataset.has_index:
        _overwrite(folder.uri(TABLE), dataset, folder, fields, _fragments(snapshot, fields))
    elif stale := [field.name for field in dataset.schema if field not in list(fields)]:
        dataset.drop_columns(stale)
    elif added := [field for field in fields if field.name not in dataset.schema.names]:
        dataset.add_columns(added)
    elif operation := _update(dataset, folder, _fragments(snapshot, fields)):  # Overwrite would drop the indexes
        options = lance_options()
        lance.LanceDataset.commit(dataset.uri, operation, dataset.version, max_retries=0, storage_options=options)


def _fragments(snapshot: Snapshot, fields: pa.Schema, grids: pl.DataFrame | None = None) -> list[Fragment]:
    grids = snapshot.table(Grid).sort(GRID_KEY) if grids is None else grids
    numbered = grids.select(GRID_KEY).with_row_index("number")
    fixed = {name: position for position, name in enumerate(GRID_COLUMNS, 1)}
    fragments: list[Fragment] = [(n, [(f, size, fixed)]) for n, f, size in grids.select("rows", "file", "size").rows()]
    wanted = set(fields.names)
    if wanted - snapshot.models.keys() - fixed.keys():
        sides = snapshot.table(Side).join(numbered, on=GRID_KEY)
        names = pl.col("data").str.json_decode(pl.Struct({"columns": pl.List(pl.String)})).struct.field("columns")
        for number, file, size, columns in sides.select("number", "file", "size", names).rows():
            if positions := {name: position for position, name in enumerate(columns) if name in wanted}:
                fragments[number][1].append((file, size, positions))
    if only := {name: {name: 0} for name in wanted & snapshot.models.keys()}:
        vectors = snapshot.table(Vectors).filter(pl.col("model").is_in(list(only))).join(numbered, on=GRID_KEY)
        for number, file, size, model in vectors.select("number", "file", "size", "model").rows():
            fragments[number][1].append((file, size, only[model]))
    for _, parts in fragments:
        for file, _, _ in parts:
            snapshot.folder.file(file)  # refuses a name that leads out of the store
    return fragments


def _require_whole(snapshot: Snapshot, parts: list[Part]) -> None:
    """Lance checks nothing, and can take a short file for a whole one."""
    for (file, size, _), found in zip(parts, snapshot.folder.sizes(part[0] for part in parts), strict=True):
        if found != size or file in snapshot.damaged:
            raise (flat.missing if found is None else flat.damaged)(snapshot.folder.file(file))


def _metadata(number: int, fragment: Fragment, ids: dict[str, int], base: int | None) -> FragmentMetadata:
    rows, parts = fragment
    data = [DataFile(file, [ids[c] for c in at], list(at.values()), 2, 2, size, base) for file, size, at in parts]
    return FragmentMetadata(number, data, rows)


def _field_ids(lance_schema: Any) -> dict[str, int]:
    return {field.name(): field.id() for field in lance_schema.fields()}


def _base(dataset: lance.LanceDataset, folder: Folder) -> int | None:
    return next((number for number, base in dataset.base_paths().items() if base.path == folder.uri("files")), None)


def _overwrite(
    uri: str, dataset: lance.LanceDataset | None, folder: Folder, fields: pa.Schema, fragments: list[Fragment]
) -> lance.LanceDataset:
    lance_schema = LanceSchema.from_pyarrow(fields)
    ids, base = _field_ids(lance_schema), 1 if dataset is None else _base(dataset, folder)
    # A base path keeps the files out of the table's folder, where an outsider's cleanup would delete them.
    bases = [lance.DatasetBasePath(folder.uri("files"), name="files", id=1)] if dataset is None else None
    metadata = [_metadata(number, fragment, ids, base) for number, fragment in enumerate(fragments)]
    operation = LanceOperation.Overwrite(lance_schema, metadata, initial_bases=bases)
    version = 0 if dataset is None else dataset.version
    return lance.LanceDataset.commit(uri, operation, version, max_retries=0, storage_options=lance_options())


def _update(dataset: lance.LanceDataset, folder: Folder, fragments: list[Fragment]) -> Any:
    """The operation that turns the table's fragments into these, or None if they are equal."""
    ids, base = _field_ids(dataset.lance_schema), _base(dataset, folder)
    wanted = {fragment[1][0][0]: fragment for fragment in fragments}
    removed, updated, modified = [], [], set()
    for held in (fragment.metadata for fragment in dataset.get_fragments()):
        ours = base is not None and held.deletion_file is None and all(file.base_id == base for file in held.files)
        fragment = wanted.pop(held.files[0].path, None) if ours else None
        if fragment is None:
            removed.append(held.id)
            continue
        now = {(field, file.path) for file in held.files for field in file.fields}
        if changed := now ^ {(ids[column], file) for file, _, columns in fragment[1] for column in columns}:
            updated.append(_metadata(held.id, fragment, ids, base))
            modified |= {field for field, _ in changed if field in ids.values()}
    if not (removed or updated or wanted):
        return None
    added = [_metadata(0, fragment, ids, base) for fragment in wanted.values()]
    return LanceOperation.Update(removed, updated, added, fields_modified=sorted(modified))


def lancedb_table(bank: Bank) -> Any:
    """Publish `tiles`, and open it with lancedb."""
    import lancedb

    publish(bank)
    return lancedb.connect(bank.folder.root, storage_options=lance_options()).open_table("tiles")


def republish(bank: Bank) -> None:
    """Publish `tiles` if it ever was."""
    if bank.folder.names(TABLE):
        publish(bank)


def rebuild(bank: Bank) -> None:
    """Make `tiles` and its indexes anew: the old indexes, and an outsider's compaction, hold copies of vectors."""
    indexes: list[tuple[str, str, Any, Any]] = []
    with suppress(*LANCE_ERRORS):  # what a killed rebuild left
        if (old := open_published(bank.folder)) is not None:
            indexes = [(i.name, i.field_names[0], i.index_type, i.details) for i in old.describe_indices()]
    held = {entry.path for entry in bank.folder.entries(TABLE, recursive=True) if entry.is_file}
    bank.folder.delete_tree(TABLE)
    # Manifests come back under their old names, but hold no vectors or ids.
    left = held.intersection(entry.path for entry in bank.folder.entries(TABLE, recursive=True))
    if any("/_versions/" not in path for path in left):
        raise StoreError(f"Cannot delete {bank.folder.uri(TABLE)}. Check its permissions and rerun.")
    dataset = publish(bank)
    for name, column, kind, details in indexes:
        if re.fullmatch(rf"{column}_\d+", name):  # `similar` builds its own again when it needs it, and far faster
            continue
        with suppress(*LANCE_ERRORS, KeyError):  # too few rows may be left; searches are then exact
            if column in bank.snapshot.models:
                dataset.create_index(column, kind, name=name, metric=details["metric_type"])
            else:
                dataset.create_scalar_index(column, kind.upper(), name=name)
