"""Writing computed tile columns: files first, a slide at a time, then one commit. No vector is touched.

    tables = ((grid, pa.table({"type": nearest(snapshot.read(vectors))})) for grid, vectors in ...)
    made_by = {"command": "cluster", "version": snapshot.version, "model": "uni", "k": 12, "seed": 0}
    write_tile_columns(bank, "type", ["luad"], tables, made_by, blobs={"centres": centres.tobytes()})
    centres = np.frombuffer(read_blob(bank.snapshot, "luad", "type", "centres"), np.float32)

A column may have companions, such as `type_tumor`, which are written, replaced and removed with it.
"""

import base64
import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from tilebank.errors import ConflictError, InputError
from tilebank.names import RESERVED, identifier
from tilebank.store import tilings
from tilebank.store.bank import Bank
from tilebank.store.io import files
from tilebank.store.records import (
    EVERY_TILING,
    Attachment,
    Column,
    Computation,
    Deleted,
    Event,
    Grid,
    StoredFile,
    TileColumns,
)
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import Draft
from tilebank.store.write.entries import as_json, group_of, joined, plain, tile_column
from tilebank.store.write.outlined import apply_outlines

MAX_BLOB_BYTES = 16 << 20  # they lie in the ledger, which every command reads


def write_tile_columns(
    bank: Bank,
    name: str,
    cohorts: Collection[str],
    tables: Iterable[tuple[Grid, pa.Table]],
    made_by: Mapping[str, Any],
    *,
    blobs: Mapping[str, bytes] | None = None,
    keep_others: bool = False,
) -> int:
    """Store the tile column `name` and its companions as one version, and return that version.

    `tables` gives grids of `cohorts`, each with a row per tile in the grid's order, null where a tile has no value.
    It is read one table at a time, and only after `name` was found free. Twin tilings get the same values.
    `made_by` is JSON that holds at least the `command`; `version` is this handle's unless it is given.
    `blobs` are small named bytes that belong to the column. They are never shared, and `forget` erases them.
    What the column held in these cohorts is replaced; with `keep_others`, only on the grids that are given.
    """
    with ColumnWriter(bank, [name], cohorts, made_by, blobs=blobs, keep_others=keep_others) as writer:
        for grid, table in tables:
            writer.add(identifier(name), grid, table)
    return bank.snapshot.version


def read_blob(snapshot: Snapshot, cohort: str, name: str, blob: str) -> bytes | None:
    """A blob that was written with a column, unless `forget` has erased it."""
    computation = snapshot.get(Computation, cohort, identifier(name))
    return base64.b64decode(computation.blobs[blob]) if computation and blob in computation.blobs else None


def require_free(snapshot: Snapshot, name: str, cohorts: Collection[str], companions: Collection[str] = ()) -> None:
    """Refuse a tile column if it, or a companion, has a name that means something else."""
    wanted = {name, *companions}
    uses = dict.fromkeys(RESERVED, "a fixed column") | dict.fromkeys(snapshot.models, "a model")
    columns = snapshot.find(Column, name=wanted)
    uses |= {column.name: "a derived label" for column in columns if column.expression and column.cohort in cohorts}
    uses |= {column.name: f"a {column.level} label" for column in columns if column.level != "tile"}
    if any(column.level == "tile" and column.cohort in cohorts for column in columns):
        for group in snapshot.find(TileColumns, cohort=cohorts):
            if group.name != group_of(name):
                owner = group.name.removeprefix(group_of(""))
                uses |= {c: "a tile column" if c == owner else f"one of the {owner} columns" for c in group.columns}
    if taken := sorted(wanted & uses.keys()):
        raise ConflictError(f"{taken[0]!r} is already {uses[taken[0]]} in this store. Choose another column name.")


class ColumnWriter:
    """Tile columns that become one version, or none of it. Use as a context manager; see `write_tile_columns`."""

    def __init__(
        self,
        bank: Bank,
        names: Iterable[str],
        cohorts: Collection[str],
        made_by: Mapping[str, Any],
        *,
        blobs: Mapping[str, bytes] | None = None,
        keep_others: bool = False,
    ) -> None:
        bank.require_writable()
        self.bank = bank
        self.snapshot = bank.snapshot
        self.snapshot.require_cohorts(*cohorts)
        self.names = [identifier(name) for name in names]
        self.cohorts = sorted(cohorts)
        for name in self.names:
            require_free(self.snapshot, name, self.cohorts)
        if sum(map(len, (blobs or {}).values())) > MAX_BLOB_BYTES:
            raise InputError(f"A column can keep {MAX_BLOB_BYTES >> 20} MiB beside its values. Use a smaller model.")
        self.made_by = as_json({"version": self.snapshot.version, **made_by})
        self.blobs = {name: base64.b64encode(content).decode() for name, content in (blobs or {}).items()}
        self.keep_others = keep_others
        staying = [c for c in self.snapshot.find(Column) if keep_others or c.cohort not in self.cohorts]
        self._types = {c.name: pa.type_for_alias(c.dtype) for c in staying if c.level == "tile"}
        self._twins = tilings.first_twins(self.snapshot)
        self._tilings_of: dict[tuple[str, str, str], list[str]] = {}
        for *key, tiling in self.snapshot.table(Grid).select("cohort", "slide_id", "grid", "tiling").rows():
            self._tilings_of.setdefault(tuple(key), []).append(tiling)
        self._groups: dict[tuple[str, ...], TileColumns] = {}
        self._outlines: dict[tuple[str, ...], Attachment] = {}
        self._columns: dict[str, dict[tuple[str, ...], Column]] = {name: {} for name in self.names}
        self._filled: set[tuple[str, ...]] = set()  # the columns that have a value
        self._files: list[str] = []
        self._lock = threading.Lock()

    def __enter__(self) -> "ColumnWriter":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        landed: list[Event] = []
        try:
            if error_type is None:
                landed = self.bank.commit(self._change, f"{self.made_by['command']} {' '.join(self.names)}")
        except BaseException as error:
            if not isinstance(error, ConflictError):
                self._files = []  # the commit may stand, so its files must too
            raise
        finally:
            for file in set(self._files) - {event.file for event in landed if isinstance(event, StoredFile)}:
                with suppress(OSError):  # an orphan, which gc collects
                    self.bank.folder.delete("files", file)

    def add(self, name: str, grid: Grid, table: pa.Table) -> None:
        """Write one grid's values of the column `name` and its companions. Threads may each add their own slides."""
        assert grid.cohort in self.cohorts and len(table) == grid.rows, "a row for each tile of a named cohort's grid"
        names = [identifier(column) for column in table.column_names]
        if twice := [column for column in names if names.count(column) > 1]:
            raise InputError(f"Two columns would both be named {twice[0]!r}. Rename one of them, or its class.")
        table = pa.table([self.typed(*column) for column in zip(names, table.columns, strict=True)], names)
        known = self._columns[name]
        if any((grid.cohort, column) not in known for column in names):
            require_free(self.snapshot, name, [grid.cohort], names)
        for column in (tile_column(grid.cohort, column, table[column]) for column in names):
            with self._lock:
                known[column.key] = joined(known.get(column.key), column)
            if table[column.name].null_count < len(table):
                self._filled.add(column.key)
        for tiling in self._tilings_of.get((grid.cohort, grid.slide_id, grid.grid), ()):
            key = (grid.cohort, grid.slide_id, tiling, grid.grid, group_of(name))
            if tiling == grid.tiling or (self._twins[tiling] == self._twins[grid.tiling] and key not in self._groups):
                written = self._noted(files.write_table(self.bank.folder, table))
                self._groups[key] = TileColumns(*key, grid.rows, names, **written)

    def keep_outlines(self, name: str, cohort: str, slide_id: str, content: bytes) -> None:
        """Keep the outlines that a slide's values came from. They go when anything else overwrites those."""
        written = self._noted(files.write_bytes(self.bank.folder, content))
        self._outlines[cohort, slide_id, name] = Attachment(cohort, slide_id, EVERY_TILING, name, **written)

    def _noted(self, written: files.Written) -> files.Written:
        self._files.append(written["file"])
        return written

    def typed(self, name: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
        """Values in the one type that their column has in the whole store."""
        empty = values.null_count == len(values)
        values = plain(values, name)
        wanted = self._types.setdefault(name, pa.int64() if pa.types.is_integer(values.type) else values.type)
        if empty:
            return pa.chunked_array([pa.nulls(len(values), wanted)])
        kinds = {kind if kind in (pa.string(), pa.bool_()) else "number" for kind in (wanted, values.type)}
        if len(kinds) == 1:
            with suppress(pa.ArrowInvalid):  # such as 0.5 among whole numbers
                return values.cast(wanted)
        raise ConflictError(
            f"The tile column {name!r} is of type {wanted} on other slides, and these values are {values.type}. "
            f"Choose another name, or take it out first with `tilebank remove --label {name}`."
        )

    def _change(self, snapshot: Snapshot) -> list[Event]:
        if snapshot.forgotten - self.snapshot.forgotten:
            raise ConflictError("A patient was forgotten while this ran, so nothing was changed. Run it again.")
        return [event for name in self.names for event in self._events(snapshot, name)]

    def _events(self, snapshot: Snapshot, name: str) -> list[Event]:
        """The events that put one column and its companions into a version."""
        require_free(snapshot, name, self.cohorts, [column.name for column in self._columns[name].values()])
        new = {key: group for key, group in self._groups.items() if group.name == group_of(name)}
        old = {group.key: group for group in snapshot.find(TileColumns, cohort=self.cohorts, name=group_of(name))}
        kept = {key: group for key, group in old.items() if self.keep_others and key not in new}
        gone = [group for key, group in old.items() if key not in new and key not in kept]
        slides = {key[:2] for key in (*new, *old) if key not in kept}
        draft = Draft(snapshot, {slide_id for _, slide_id in slides})
        draft.delete(*gone)
        for group in new.values():
            _put_file(draft, group)
        for cohort, slide_id in slides:
            if outlines := self._outlines.get((cohort, slide_id, name)):
                _put_file(draft, outlines)
            else:
                draft.delete(draft.get(Attachment, cohort, slide_id, EVERY_TILING, name))

        def columns_in(groups: Iterable[TileColumns]) -> set[tuple[str, ...]]:
            return {(group.cohort, column) for group in groups for column in group.columns}

        staying = columns_in(kept.values())
        for key in columns_in(old.values()) - staying - self._columns[name].keys():
            draft.delete(draft.get(Column, *key))
        for key, column in self._columns[name].items():
            if column.dtype == "string" and key not in self._filled and key not in staying:
                column = replace(column, numeric=False, whole=False)
            draft.put(joined(draft.get(Column, *key) if key in staying else None, column))
        for slide in slides:  # a tiling may have arrived meanwhile
            apply_outlines(draft, slide, {name: sorted({column.name for column in self._columns[name].values()})})
        events = draft.events()
        for cohort in self.cohorts:
            held = snapshot.get(Computation, cohort, name)
            columns = sorted({column for at, column in (*staying, *self._columns[name]) if at == cohort})
            made = Computation(cohort, name, columns, self.made_by, self.blobs)
            if not columns:
                events += [Deleted(held)] if held else []
            elif any(key[0] == cohort for key in new) and (events or not _repeats(held, made)):
                events.append(made)
        return events


def _put_file(draft: Draft, record: StoredFile) -> None:
    """Put a file's record into a draft, unless a sound file with the same bytes is there."""
    held = draft.get(type(record), *record.key)
    if not held or held.checksum != record.checksum or held.file in draft.snapshot.damaged:
        draft.put(record)


def _repeats(held: Computation | None, made: Computation) -> bool:
    """Whether the same was computed before, at whichever version."""
    return held is not None and replace(held, made_by=held.made_by | {"version": made.made_by["version"]}) == made
