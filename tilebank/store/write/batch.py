"""Adding slides: files first, durably, then one commit that names them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeVar

import pyarrow as pa

from tilebank.errors import ConflictError, ForgottenError, MissingDataError, StoreError
from tilebank.names import without_uuid
from tilebank.store.bank import Bank
from tilebank.store.checks import CondemnedError
from tilebank.store.io import files
from tilebank.store.records import (
    FILE_KINDS,
    Attachment,
    CohortOrigin,
    Column,
    Event,
    Grid,
    Model,
    Outcome,
    Slide,
    StoredFile,
    TileColumns,
    Vectors,
)
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import Definition, Draft, other_patient
from tilebank.store.write.entries import Entry, grid_id, group_of, normalised, plain, tile_column
from tilebank.store.write.labels import arriving
from tilebank.store.write.outlined import apply_outlines, outlines_of

# What to do where the slide already has other vectors of a model.
Existing = Literal["refuse", "keep", "replace"]
F = TypeVar("F", bound=StoredFile)

# A batch keeps this much in memory, to write files again that `gc` or `forget` took for orphans.
REWRITABLE_BYTES = 256 << 20


@dataclass(frozen=True)
class _Staged:
    """An entry whose files are written, and whose records wait for the commit."""

    slide: Slide
    definitions: list[Definition]
    columns: list[Column]
    grid: Grid
    parts: list[Vectors | TileColumns | Attachment]
    existing: Existing


class WriteBatch:
    """Entries that become one version, or none of it. Use as a context manager; `add` is safe in threads."""

    def __init__(self, bank: Bank, action: str = "add") -> None:
        bank.require_writable()
        bank.start()
        self.bank = bank
        self.action = action
        self._staged: list[_Staged] = []
        self._grids: dict[tuple[str, str], dict[tuple[str, ...], Grid]] = {}
        self._writers: dict[str, Callable[[], files.Written] | None] = {}
        self._rewritten: dict[str, files.Written] = {}
        self._kept_bytes = 0

    def __enter__(self) -> "WriteBatch":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.commit()
        else:
            self._discard_all_but([])

    def add(self, entry: Entry, existing: Existing = "refuse") -> None:
        """Check an entry and write its files. They become part of the store at the commit."""
        self.add_together([entry], existing)

    def add_together(self, entries: Iterable[Entry], existing: Existing) -> None:
        """Write these entries' files. If one of them raises, none is added."""
        staged = [self._stage(entry, existing) for entry in entries]
        self._staged.extend(staged)

    def _stage(self, entry: Entry, existing: Existing) -> _Staged:
        entry = normalised(entry)
        slide = entry.slide
        tiling = entry.tiling.tiling
        folder = self.bank.folder
        place = (slide.cohort, slide.slide_id, tiling)
        grid = self._grid(entry, (*place, grid_id(entry)))
        rows = len(entry.xy)
        definitions: list[Definition] = [entry.tiling]
        if entry.origin:
            definitions.append(CohortOrigin(slide.cohort, entry.origin))
        parts: list[Vectors | TileColumns | Attachment] = []
        columns = []
        for item in entry.embeddings:
            dim = item.vectors.shape[1]
            dtype = item.vectors.dtype.name
            definitions.append(Model(item.model, dim, dtype, dict(item.recipe), item.origin, item.licence))
            if item.reference:
                definitions.append(replace(item.reference, model=item.model))
            written = self._write(partial(files.write_vectors, folder, item.vectors, item.file), item.vectors.nbytes)
            parts.append(Vectors(*place, item.model, grid.grid, rows, provenance=dict(item.provenance), **written))
        for name, values in entry.sides.items():
            table = pa.table({column: plain(array, column) for column, array in values.items()})
            columns += [tile_column(slide.cohort, c, table[c]) for c in values]
            written = self._write(partial(files.write_table, folder, table), table.nbytes)
            parts.append(TileColumns(*place, grid.grid, name, rows, list(values), **written))
        for name, content in entry.attachments.items():
            parts.append(
                Attachment(*place, name, **self._write(partial(files.write_bytes, folder, content), len(content)))
            )
        return _Staged(slide, definitions, columns, grid, parts, existing)

    def commit(self) -> list[Event]:
        """Make everything that was added one version, or raise and store none of it."""
        with self._committing() as events:
            events += self._commit(self._staged)
        return events

    def commit_apart(self) -> tuple[list[Event], dict[tuple[str, ...], StoreError]]:
        """Commit every slide that the store accepts. Returns the events, and by their keys why others were refused."""
        slides: dict[tuple[str, ...], list[_Staged]] = defaultdict(list)
        for staged in self._staged:
            slides[staged.slide.key].append(staged)
        refused: dict[tuple[str, ...], StoreError] = {}
        groups = [list(slides)]
        with self._committing() as events:
            while groups:
                keys = groups.pop()
                try:
                    events += self._commit([staged for key in keys for staged in slides[key]])
                except (ConflictError, MissingDataError) as error:
                    if len(keys) == 1:
                        refused[keys[0]] = error
                    else:  # one slide spoils its commit, so halve until it stands alone
                        groups += [keys[len(keys) // 2 :], keys[: len(keys) // 2]]
        return events, refused

    @contextmanager
    def _committing(self) -> Iterator[list[Event]]:
        """Yields a list for the events that land. Afterwards the files that none of them names are deleted."""
        events: list[Event] = []
        try:
            yield events
        except (ConflictError, CondemnedError):
            raise
        except BaseException:
            self._writers, self._rewritten = {}, {}  # the commit may stand, so its files must too
            raise
        finally:
            self._discard_all_but(events)

    def _commit(self, staged: list[_Staged]) -> list[Event]:
        while staged:
            try:
                return self.bank.commit(partial(self._merge, staged), self.action)
            except CondemnedError as error:
                self._write_again(error)
        return []

    def grids(self, cohort: str, slide_id: str) -> list[Grid]:
        """A slide's grids, stored or in this batch."""
        stored = self.bank.snapshot.find(Grid, cohort=cohort, slide_id=slide_id)
        return [*stored, *self._grids.get((cohort, slide_id), {}).values()]

    def _grid(self, entry: Entry, key: tuple[str, str, str, str]) -> Grid:
        """The entry's grid: the one that is stored or in this batch, or else a newly written one."""
        known = self._grids.setdefault(key[:2], {})
        if key not in known:
            snapshot = self.bank.snapshot
            slide = entry.slide
            ids = (slide.cohort, slide.patient_id, slide.slide_id, entry.tiling.tiling)
            write = partial(files.write_grid, snapshot.folder, entry.xy, ids)
            grid = snapshot.get(Grid, *key)
            if grid is None or grid.file in snapshot.damaged:
                shape = {"rows": len(entry.xy), "layout": entry.layout, "tile_um": entry.tile_um}
                fields: dict[str, Any] = (
                    dict(zip(Grid.KEY, key, strict=True)) | shape | self._write(write, entry.xy.nbytes)
                )
                grid = Grid(patient_id=slide.patient_id, **fields)
            known[key] = grid
        return known[key]

    def _write(self, write: Callable[[], files.Written], nbytes: int) -> files.Written:
        """Write a file, and keep the means to write it again while memory allows."""
        written = write()
        self._kept_bytes += nbytes
        self._writers[written["file"]] = write if not self._staged or self._kept_bytes < REWRITABLE_BYTES else None
        return written

    def _write_again(self, error: CondemnedError) -> None:
        """Write anew the files that `gc` or `forget` took, or raise `error` if they cannot be as they were."""
        originals = {written["file"]: original for original, written in self._rewritten.items()}
        checksums = {part.file: part.checksum for staged in self._staged for part in (staged.grid, *staged.parts)}
        for original in (originals.get(file, file) for file in error.files):
            write = self._writers.get(original)
            written = write() if write else None
            # The caller may have reused its array since.
            if written is None or written["checksum"] != checksums[original]:
                raise error
            self._rewritten[original] = written

    def _current(self, record: F) -> F:
        """A record with its file's new name, if that was written again."""
        return replace(record, **self._rewritten[record.file]) if record.file in self._rewritten else record

    def _discard_all_but(self, events: Iterable[Event]) -> None:
        """Delete the batch's files that these events do not name, and empty it."""
        ours = {*self._writers, *(written["file"] for written in self._rewritten.values())}
        for file in ours - {event.file for event in events if isinstance(event, StoredFile)}:
            with suppress(OSError):  # an orphan, which gc collects
                self.bank.folder.delete("files", file)
        self._staged = []
        self._grids = {}
        self._writers = {}
        self._rewritten = {}
        self._kept_bytes = 0

    def _merge(self, entries: list[_Staged], snapshot: Snapshot) -> list[Event]:
        """The events that add these entries to a version."""
        slide_ids = {staged.slide.slide_id for staged in entries}
        draft = Draft(snapshot, {*slide_ids, *map(without_uuid, slide_ids)})
        for staged in entries:
            slide = arriving(draft, staged.slide)
            if snapshot.is_forgotten(slide.cohort, patient_id=slide.patient_id, slide_id=slide.slide_id):
                raise ForgottenError.of(slide.cohort, slide.slide_id)
            for definition in staged.definitions:
                draft.bind(definition)
            merge_slide(draft, slide, staged.existing)
            for part in (staged.grid, *staged.parts):
                merge_file(draft, self._current(part), staged.existing)
            for column in staged.columns:
                merge_column(draft, column)
            draft.delete(draft.get(Outcome, *staged.grid.key[:3]))
        for key in {staged.slide.key for staged in entries}:
            apply_outlines(draft, key)
        return draft.events()


def write(bank: Bank, entry: Entry, existing: Existing = "refuse", action: str = "add") -> list[Event]:
    """Store one entry as one version. Returns the events, which are none if it was all there already."""
    with WriteBatch(bank, action) as batch:
        batch.add(entry, existing)
        return batch.commit()


def merge_slide(draft: Draft, slide: Slide, existing: Existing) -> None:
    """Put a slide into a draft, over what is known of it. Another file, scale or patient is a conflict."""
    held = draft.get(Slide, *slide.key)
    if held is None:
        draft.put(slide)
        return
    name = f"Slide {slide.slide_id} of cohort {slide.cohort}"
    other_file = held.fingerprint and slide.fingerprint and held.fingerprint != slide.fingerprint
    other_scale = held.mpp and slide.mpp and not math.isclose(held.mpp, slide.mpp, rel_tol=0.01)
    if other_file or other_scale:
        if existing != "replace":
            difference = "from a file with other content" if other_file else f"at {held.mpp:g} µm/px, not {slide.mpp:g}"
            raise ConflictError(f"{name} is already stored, {difference}. Rename it, or ask to replace it.")
        draft.delete(*(record for kind in FILE_KINDS for record in draft.of(slide.key, kind)))
    if slide.patient_guessed:
        slide = replace(slide, patient_id=held.patient_id, patient_guessed=held.patient_guessed)
    elif slide.patient_id != held.patient_id and not held.patient_guessed:
        raise other_patient(held, slide.patient_id)
    known = {field: value for field, value in vars(slide).items() if value is not None}
    known |= {"details": held.details | slide.details, "tokens": sorted({*held.tokens, *slide.tokens})}
    draft.put(replace(held, **known))


def merge_file(draft: Draft, record: Grid | Vectors | TileColumns | Attachment, existing: Existing) -> None:
    """Put a file's record into a draft, unless the same is there or `existing` keeps or refuses another."""
    held: Any = draft.get(type(record), *record.key)
    if held is not None and not _is_lost(draft, held, record):
        if isinstance(record, Grid) or same_content(held, record):
            return
        if isinstance(record, Vectors) and existing == "refuse":
            raise ConflictError(
                f"Slide {record.slide_id} of cohort {record.cohort} already has other {record.model} vectors. "
                "Store these under another model name, or ask to replace them."
            )
        if isinstance(record, Vectors) and existing == "keep":
            return
    if isinstance(record, TileColumns):
        if held is not None and not _is_lost(draft, held, record):  # outlines go with the values that they gave
            draft.delete(*(kept for kept in outlines_of(draft, record.key[:2]) if group_of(kept.name) == record.name))
        others = [
            group
            for group in draft.of(record.key[:2], TileColumns)
            if group.key[:4] == record.key[:4] and group != held
        ]
        if twice := {column for group in others for column in group.columns}.intersection(record.columns):
            raise ConflictError(f"Slide {record.slide_id} already has a tile column {twice.pop()!r}. Rename this one.")
    draft.put(record)


def _is_lost(draft: Draft, held: StoredFile, given: StoredFile) -> bool:
    """Whether a stored file is damaged, or holds vectors whose places are, and which `given` does not share."""
    damaged = draft.snapshot.damaged
    if damaged and isinstance(held, Vectors) and isinstance(given, Vectors) and held.grid != given.grid:
        grid = draft.get(Grid, *held.key[:3], held.grid)
        return held.file in damaged or (grid is not None and grid.file in damaged)
    return held.file in damaged


def same_content(held: StoredFile, given: StoredFile) -> bool:
    """Whether two records hold the same data, whichever version of Lance wrote their vectors."""
    if isinstance(held, Vectors) and isinstance(given, Vectors):
        return (held.grid, held.content) == (given.grid, given.content)
    return held.checksum == given.checksum


def merge_column(draft: Draft, column: Column) -> None:
    """Put a tile label's definition into a draft, or refuse one of another level or type."""
    held = draft.get(Column, *column.key) or column
    if held.expression:
        raise ConflictError(f"{held.name!r} is a derived label of cohort {held.cohort}. Drop it, or use another name.")
    if (held.level, held.dtype) != (column.level, column.dtype):
        raise ConflictError(
            f"{column.name!r} is already a {held.level} label of type {held.dtype}. Choose another name."
        )
    draft.put(replace(column, numeric=column.numeric and held.numeric, whole=column.whole and held.whole))
