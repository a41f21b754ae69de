"""Publishing `tiles.lance`, the table that plain lancedb opens and that indexes live on."""

import re
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import lance
import polars as pl
import pyarrow as pa
from lance.fragment import FragmentMetadata

from tilebank.errors import StoreError
from tilebank.store.bank import Bank
from tilebank.store.io.clients import cause, lance_options, require_reachable
from tilebank.store.io.files import LANCE_ERRORS
from tilebank.store.io.folder import Folder
from tilebank.store.io.permissions import make_folder, permit_tree
from tilebank.store.ledger.row_files import panics_as_errors
from tilebank.store.ledger.table import back_off
from tilebank.store.published.fragments import base_of, commit, fragments_of, overwrite, parts_of, schema

TABLE = "tiles.lance"
KEEP_MANIFESTS = timedelta(hours=1)  # for readers who are still at work on an older one


def open_published(folder: Folder) -> lance.LanceDataset | None:
    """The table as it was last published, which may be behind the ledger."""
    if any(name.endswith(".manifest") for name in folder.names(TABLE, "_versions")):
        with panics_as_errors():
            return lance.dataset(folder.uri(TABLE), storage_options=lance_options(folder.root))
    return None


def open_for_uploads(folder: Folder, version: int) -> lance.LanceDataset:
    """Open the table with long timeouts for large writes. Calls that make those must be `watched`."""
    return lance.dataset(folder.uri(TABLE), version, storage_options=lance_options(folder.root, uploads=True))


def is_readable(folder: Folder) -> bool:
    """Whether the table's newest manifest can be read, if it has one."""
    try:
        if (dataset := open_published(folder)) is not None:
            with panics_as_errors():
                dataset.schema, [fragment.metadata for fragment in dataset.get_fragments()]
    except LANCE_ERRORS as error:
        require_reachable(folder.root, error)
        return False
    return True


def publish(bank: Bank) -> lance.LanceDataset:
    """Bring `tiles.lance` up to date, keeping its indexes. Any number of publishers may race."""
    bank.require_writable()
    bank.start()
    try:
        return _publish(bank)
    finally:
        permit_tree(bank.folder, TABLE)


def _publish(bank: Bank) -> lance.LanceDataset:
    folder = bank.folder
    problem = "other publishers kept changing it"
    for attempt in range(20):
        try:
            make_folder(folder, TABLE, children=("_versions", "_transactions", "_indices"))
            dataset = open_published(folder)  # before the ledger, so that a rival's newer table is never undone
            snapshot = bank.refresh()
            generation = bank.ledger.generation
            fields = schema(snapshot)
            if dataset is not None and _reshape(dataset, folder, fields):
                continue
            parts = parts_of(snapshot, fields)
            if dataset is None or set(dataset.schema) != set(fields):
                dataset = overwrite(folder.uri(TABLE), dataset, folder, fields, parts)
            elif change := _update(dataset, folder, parts, reshaped=dataset.has_index):
                dataset = commit(dataset.uri, folder, change, dataset.version)
                if _update(dataset, folder, parts):  # it landed on a table that was made anew meanwhile
                    continue
            bank.refresh()
            if bank.ledger.generation == generation:  # or else files that it names may have been erased
                drop_old_manifests(dataset, folder, KEEP_MANIFESTS)
                return dataset
        except LANCE_ERRORS as error:
            require_reachable(folder.root, error)
            problem = cause(error)
            back_off(attempt)
    raise StoreError(
        f"Cannot publish {folder.uri(TABLE)} ({problem}). Nothing is lost: delete it and run `tilebank publish`."
    )


def drop_old_manifests(dataset: lance.LanceDataset, folder: Folder, age: timedelta) -> None:
    """Delete the table's manifests that are older than `age`.

    Lance's cleanup reads every manifest, so it runs only when one is old enough.
    """
    written = sorted(e.mtime_ns for e in folder.entries(TABLE, "_versions") if e.base_name.endswith(".manifest"))
    if len(written) > 1 and written[0] / 1e9 <= time.time() - age.total_seconds():
        dataset.cleanup_old_versions(age, error_if_tagged_old_versions=False)


def _reshape(dataset: lance.LanceDataset, folder: Folder, fields: pa.Schema) -> bool:
    """Make one change that must precede the fragments', if there is any."""
    if base_of(dataset, folder) is None:  # the store was moved or copied
        number = max(dataset.base_paths(), default=0) + 1
        dataset.add_bases([lance.DatasetBasePath(folder.uri("files"), name=f"files{number}", id=number)])
    elif set(dataset.schema) == set(fields) or not dataset.has_index:  # without an index, Overwrite loses nothing
        return False
    elif stale := [field.name for field in dataset.schema if field not in list(fields)]:
        dataset.drop_columns(stale)
    else:
        dataset.add_columns([field for field in fields if field.name not in dataset.schema.names])
    return True


def _update(dataset: lance.LanceDataset, folder: Folder, parts: pl.DataFrame, reshaped: bool = False) -> Any:
    """The operation that turns the table's fragments into these, or None if they are equal.

    Files never change, so a grid is settled if the table names all of its files, unless it may have been
    `reshaped`: a file of several columns stays when one of them is dropped, and is not bound to it again by itself.
    """
    named = pl.DataFrame(dataset.tracked_files(min_version=dataset.version).read_all()).filter(
        pl.col("version") == dataset.version, pl.col("type").cast(str).is_in(["data file", "deletion file"])
    )
    ours = named.filter(pl.col("base_uri").cast(str) == folder.uri("files"))["path"]
    grids = parts.with_columns(named=pl.col("file").is_in(ours.implode()))
    grids = grids.group_by("number").agg(pl.first("file"), pl.len(), pl.col("named").all())
    settled = {} if reshaped else dict(grids.filter("named").select("file", "len").rows())
    base = base_of(dataset, folder)
    removed = []
    unsettled = []
    intact = set(settled)
    if (len(named), len(dataset.fragment_ids())) != (sum(settled.values()), len(settled)):  # not just new slides
        intact.clear()
        for held in (fragment.metadata for fragment in dataset.get_fragments()):
            grid = held.files[0].path
            if held.deletion_file or grid in intact or any(file.base_id != base for file in held.files):
                removed.append(held.id)
            elif settled.get(grid) == len(held.files):
                intact.add(grid)
            else:
                unsettled.append(held)
    parts = parts.join(
        grids.filter(~pl.col("file").is_in(list(intact))), on="number", how="semi", maintain_order="left"
    )
    wanted = {fragment.files[0].path: fragment for fragment in fragments_of(parts, dataset.lance_schema, base)}
    updated = []
    modified = set()
    for held in unsettled:
        if (fragment := wanted.pop(held.files[0].path, None)) is None:
            removed.append(held.id)
        elif changed := _bindings(held) ^ _bindings(fragment):
            updated.append(replace(fragment, id=held.id))
            modified |= {field for field, _ in changed}
    if not (removed or updated or wanted):
        return None
    modified &= {field.id() for field in dataset.lance_schema.fields()}
    return lance.LanceOperation.Update(removed, updated, list(wanted.values()), fields_modified=sorted(modified))


def _bindings(fragment: FragmentMetadata) -> set[tuple[int, str]]:
    """Each field id of a fragment, with the file that holds it."""
    return {(field, file.path) for file in fragment.files for field in file.fields}


def lancedb_table(bank: Bank) -> Any:
    """Publish `tiles`, and open it with lancedb."""
    import lancedb

    publish(bank)
    return lancedb.connect(bank.folder.root, storage_options=lance_options(bank.folder.root)).open_table("tiles")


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
    permit_tree(bank.folder, TABLE)
