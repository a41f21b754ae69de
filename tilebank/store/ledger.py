"""The ledger: a series of Lance tables `ledger/N`, appended to by compare-and-swap.

Left alone, a Lance table keeps files for every commit. So a generation is sealed after a few hundred, its rows are
copied to the next, and it is deleted whole. The seal lists rows to leave behind, which is how they are erased.
"""

import json
import random
import time
import uuid
from collections.abc import Iterable

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lance.commit import CommitConflictError
from lance.fragment import DataFile, FragmentMetadata

from tilebank.errors import StoreError
from tilebank.store.clients import cause, lance_files, lance_options, open_uncached, require_reachable
from tilebank.store.events import FORMAT, SCHEMA
from tilebank.store.folder import LANCE_FORMAT, Folder

COMMITS_PER_GENERATION = 400
SMALL_FRAGMENT = 128  # rows; the next commit rewrites so small a one with its own
RECENT_ROWS = 8192  # at least so many stay in memory for that
PATIENCE = 8  # failures in a row that no rival writer explains

# How Lance reports a lost race or a generation that vanished, but also a full disk.
LANCE_ERRORS = (CommitConflictError, OSError, ValueError, RuntimeError)

Events = dict[str, pa.Table]  # rows by kind, oldest first
Drop = dict[str, list[int]]  # positions in those tables


def back_off(attempt: int) -> None:
    time.sleep(random.uniform(0, min(0.004 * 2 ** min(attempt, 10), 0.25)))


class Ledger:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.events: Events = {}
        self.generation = -1
        self.sealed = False
        self._dataset: lance.LanceDataset | None = None
        self._rows = 0
        self._recent = SCHEMA.empty_table()

    @property
    def position(self) -> tuple[int, int]:
        return self.generation, self._dataset.version if self._dataset is not None else 0

    @property
    def version(self) -> int:
        return int(self.events["commit"]["version"][-1].as_py())

    def generations(self) -> list[int]:
        return sorted(int(name) for name in self.folder.names("ledger") if name.isdecimal())

    def newest(self) -> int | None:
        """The highest generation that has a manifest."""
        for generation in reversed(self.generations()):
            if generation == self.generation or self._has_manifest(generation):
                return generation
        return None

    def refresh(self, listed: Iterable[str] = ()) -> None:
        """Read what others have committed. A fresh listing of `ledger/` improves the first guess at the generation."""
        guess = max([self.generation, *(int(name) for name in listed if name.isdecimal())])
        problem = "it has no generation with a manifest"
        for attempt in range(PATIENCE):
            try:
                generation = self.newest() if attempt or self.sealed or guess < 0 else guess
                if generation is not None:
                    self._read(generation)
                    # Afterwards, since a paused writer can bring a deleted generation back for a moment.
                    if self.newest() == generation:
                        return
            except LANCE_ERRORS as error:
                require_reachable(self.folder.root, error)
                problem = cause(error)
            back_off(attempt)
        raise StoreError(f"The ledger of {self.folder.root} cannot be read ({problem}). Restore it from a backup.")

    def append(self, rows: pa.Table, drop: Drop | None = None) -> None:
        """Commit on top of exactly what was last read, or raise one of `LANCE_ERRORS`. Rows to `drop` are erased."""
        assert self._dataset is not None and not self.sealed
        # A small ledger is cheap to copy, and on S3 a short generation is quicker to list and to delete.
        if drop or self._dataset.version >= min(COMMITS_PER_GENERATION, 100 + self._rows // 50):
            seal = {"kind": "seal", "data": json.dumps(drop or {})}
            rows = pa.concat_tables([rows, pa.Table.from_pylist([seal], SCHEMA)])
        # Each fragment is over twice the next, so whoever catches up reads a few files, not one for each commit.
        kept, folded = [fragment.metadata for fragment in self._dataset.get_fragments()], 0
        while kept and (last := kept[-1].physical_rows) <= max(SMALL_FRAGMENT, 2 * (folded + len(rows))):
            if folded + last > len(self._recent):
                break
            folded += kept.pop().physical_rows
        tail = pa.concat_tables([self._recent.slice(len(self._recent) - folded), rows])
        dataset = self._commit(self.generation, self._dataset, kept, tail)
        if self.newest() != self.generation:
            raise CommitConflictError("the generation was replaced")
        self._absorb(dataset, rows)

    def start(self, generation: int, rows: pa.Table) -> bool:
        """Write a generation's first version. Of any number of racers one wins, and the others get False."""
        try:
            self._commit(generation, None, [], rows)
        except LANCE_ERRORS:
            if not any(self._has_manifest(later) for later in self.generations() if later >= generation):
                raise
            return False
        return True

    def roll(self) -> None:
        """Finish what a seal began, whoever wrote it."""
        while self.sealed:
            following = self.generation + 1
            won = self.start(following, pa.concat_tables(self.events.values()))
            self.refresh()
            if won or self.generation != following:  # a late loser has written into a deleted generation's place
                self.sweep()

    def sweep(self) -> list[int]:
        """Delete older generations. Returns those that still hold a file."""
        older = [generation for generation in self.generations() if generation < self.generation]
        for generation in older:
            self.folder.delete_tree("ledger", generation)
        return [old for old in older if any(e.is_file for e in self.folder.entries("ledger", old, recursive=True))]

    def _has_manifest(self, generation: int) -> bool:
        return any(name.endswith(".manifest") for name in self.folder.names("ledger", generation, "_versions"))

    def _read(self, generation: int) -> None:
        dataset = open_uncached(self.folder.uri("ledger", generation))
        if (generation, dataset.version) == self.position:
            self._dataset = dataset  # the old one's connections may be a parent process's
            return
        self._check_format(dataset.schema)
        if dataset.base_paths():
            raise OSError("it names files outside the store")
        if generation == self.generation and dataset.version < self.position[1]:
            raise OSError("its newest version is missing")
        known = self._rows if generation == self.generation else 0
        rows = dataset.to_table(offset=known or None, batch_size=1 << 20)
        if generation != self.generation:
            self.generation, self.events, self._rows, self.sealed = generation, {}, 0, False
            self._recent = SCHEMA.empty_table()
        self._absorb(dataset, rows)

    def _check_format(self, schema: pa.Schema) -> None:
        found = (schema.metadata or {}).get(b"tilebank_format", b"unknown").decode()
        if found != str(FORMAT):
            raise StoreError(
                f"{self.folder.root} has store format {found}, and this tilebank reads format {FORMAT}. "
                "Upgrade tilebank to open it."
            )

    def _absorb(self, dataset: lance.LanceDataset, rows: pa.Table) -> None:
        events = dict(self.events)  # snapshots keep the old one
        for kind in pc.unique(rows["kind"]).to_pylist():
            added = rows.filter(pc.equal(rows["kind"], kind))
            events[kind] = _extend(events[kind], added) if kind in events else added.combine_chunks()
        if "seal" in events:
            self.sealed = True
            for kind, positions in json.loads(events.pop("seal")["data"][0].as_py()).items():
                events[kind] = events[kind].take(np.delete(np.arange(len(events[kind])), positions))
        self._dataset, self.events, self._rows = dataset, events, self._rows + len(rows)
        recent = _extend(self._recent, rows)
        if len(recent) > 2 * RECENT_ROWS:
            recent = recent.take(np.arange(len(recent) - RECENT_ROWS, len(recent)))  # a slice would keep them all
        self._recent = recent

    def _commit(
        self, generation: int, base: lance.LanceDataset | None, kept: list[FragmentMetadata], rows: pa.Table
    ) -> lance.LanceDataset:
        name, columns = f"{uuid.uuid4().hex}.lance", list(range(len(SCHEMA)))
        path = f"ledger/{generation}/data/{name}"
        with lance_files(self.folder.root).open_writer(path, schema=SCHEMA, version=LANCE_FORMAT) as file:
            file.write_batch(rows.combine_chunks())
        added = FragmentMetadata(0, [DataFile(name, columns, columns, 2, 2, file.size_bytes)], len(rows))
        # Overwrite without retries is the one Lance commit that never rebases onto a rival's.
        operation = lance.LanceOperation.Overwrite(SCHEMA, [*kept, added])
        place, version = (self.folder.uri("ledger", generation), 0) if base is None else (base, base.version)
        return lance.LanceDataset.commit(place, operation, version, max_retries=0, storage_options=lance_options())


def _extend(table: pa.Table, rows: pa.Table) -> pa.Table:
    """Append without copying the large first chunk, and without letting small ones pile up."""
    table = pa.concat_tables([table, rows])
    chunks = table["version"].chunks
    if len(chunks) <= 8:
        return table
    return pa.concat_tables([table.slice(0, len(chunks[0])), table.slice(len(chunks[0])).combine_chunks()])


def exists(folder: Folder) -> bool:
    """Whether a store is there, even one that is between two generations at this moment."""
    return any(Ledger(folder).newest() is not None for _ in range(3))


def refuses_stale_commits(scratch: Folder) -> bool:
    """Whether two commits on one version cannot both succeed there."""
    ledger, rows = Ledger(scratch), pa.Table.from_pylist([{"kind": "probe"}], SCHEMA)
    try:
        first = ledger._commit(0, None, [], rows)
        ledger._commit(0, first, [], rows)
        try:
            ledger._commit(0, first, [], rows)
        except CommitConflictError:
            return True
        return False
    finally:
        scratch.delete_tree()
