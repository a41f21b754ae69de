"""The ledger: a series of Lance tables `ledger/N`, appended to by compare-and-swap.

Left alone, a Lance table keeps files for every commit. So a generation is sealed after a few hundred, its rows are
copied to the next, and it is deleted whole. The seal lists rows to leave behind, which is how they are erased.

Nothing is taken from a ledger that is damaged, lacks its newest versions, or is not the one that was read before.
"""

import os
import random
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from errno import ENOENT, ENOTDIR
from itertools import takewhile
from typing import NamedTuple

import lance
import numpy as np
import pyarrow as pa
from lance.commit import CommitConflictError
from lance.fragment import DataFile, FragmentMetadata
from pyarrow.fs import FileInfo

from tilebank.errors import LedgerError, StoreError
from tilebank.store.io.clients import cause, lance_options, open_uncached, require_reachable
from tilebank.store.io.files import LANCE_ERRORS
from tilebank.store.io.folder import Folder
from tilebank.store.io.permissions import make_folder, permit_tree
from tilebank.store.ledger import row_files
from tilebank.store.ledger.events import FORMAT, SCHEMA, encode_seal
from tilebank.store.ledger.heads import manifests_written, read_head
from tilebank.store.ledger.row_files import DATA, SPARE, DamagedRowsError, panics_as_errors
from tilebank.store.ledger.rows import (
    SHARE,
    Drop,
    Events,
    by_kind,
    continues,
    extend,
    holds,
    newest_head,
    require_whole,
    setting,
)

COMMITS_PER_GENERATION = 400
SMALL_FRAGMENT = 128  # rows; the next commit rewrites so small a one with its own, and a larger one gets a spare
RECENT_ROWS = 8192  # at least so many stay in memory for that
PATIENCE = 8  # failures in a row that no rival writer explains


class _GenerationState(NamedTuple):
    """A generation as of one manifest."""

    generation: int
    dataset: lance.LanceDataset | None
    files: list[tuple[str, int]]  # each one's name and rows
    events: Events
    sealed: bool
    recent: pa.Table  # its last rows, in their order

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.files)


_UNREAD = _GenerationState(-1, None, [], {}, False, SCHEMA.empty_table())


class _ReplacedError(ValueError):
    """Raised when the ledger on the disk does not continue the one that was read."""


def back_off(attempt: int) -> None:
    """Sleep for a random time that grows with the attempt, up to a quarter of a second."""
    time.sleep(random.uniform(0, min(0.004 * 2 ** min(attempt, 10), 0.25)))


class Ledger:
    """Reads a store's ledger, and appends to it."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._read = _UNREAD

    @property
    def events(self) -> Events:
        return self._read.events

    @property
    def generation(self) -> int:
        return self._read.generation

    @property
    def sealed(self) -> bool:
        return self._read.sealed

    @property
    def position(self) -> tuple[int, int]:
        """The generation and the number of the manifest that were last read."""
        return self.generation, self._read.dataset.version if self._read.dataset is not None else 0

    @property
    def version(self) -> int:
        return newest_head(self.events).version

    def generations(self) -> list[int]:
        return sorted(int(name) for name in self.folder.names("ledger") if name.isdecimal())

    def newest(self) -> int | None:
        """The highest generation that has a manifest."""
        return next(filter(self._has_manifest, reversed(self.generations())), None)

    def has_moved(self) -> bool:
        """Whether the generation that was read has ended, or its files are gone. This reads no file."""
        return not self.last_file().is_file or self._overtaken(self._read)

    def last_file(self) -> FileInfo:
        """The file with the newest rows that were read."""
        return self.folder.stat("ledger", self.generation, DATA, self._read.files[-1][0])

    def refresh(self, listed: Iterable[str] = (), ask_head: bool = True) -> None:
        """Read what others have committed, or raise `LedgerError`.

        A fresh listing of `ledger/` improves the first guess at the generation.
        """
        guess = max([self.generation, *(int(name) for name in listed if name.isdecimal())])
        failures: Counter[int | None] = Counter()  # by generation, since a roll explains one
        while True:
            generation = None
            try:
                head = read_head(self.folder) if ask_head else None
                generation = self.newest() if failures or self.sealed or guess < 0 else guess
                if generation is None:
                    raise ValueError("it has no manifest")
                with panics_as_errors():
                    read = self._open(generation, self._read, headless=ask_head and not head)
                # Afterwards, since a paused writer can bring a deleted generation back for a moment.
                if self._overtaken(read):
                    raise ValueError("its newest manifests are missing, or a repair is unfinished")
                if not self.events:
                    self._require_highest_is_newest(read)
                elif not continues(read.events, self.events):
                    raise _ReplacedError
                if head and not holds(read.events, head, squashed=True):
                    raise ValueError(f"it lacks version {head.version}, which this store once had")
                self._read = read
                return
            except LANCE_ERRORS as error:
                require_reachable(self.folder.root, error)
                failures[generation] += 1
                certain = isinstance(error, DamagedRowsError) and generation == self.newest()
                if certain or failures[generation] == PATIENCE:
                    raise self._refusal(error) from None
            back_off(failures[generation])

    def require_sound_spares(self) -> None:
        """Raise `LedgerError` for a second copy that is damaged. Nothing else reads one until it is needed."""
        for name, _ in self._read.files:
            path = f"ledger/{self.generation}/{SPARE}/{name}"
            try:
                row_files.require_sound(self.folder, path, row_files.read_rows(self.folder, path))
            except LANCE_ERRORS as error:
                require_reachable(self.folder.root, error)
                if self.folder.stat(path).is_file:
                    raise self._refusal(error) from None

    def append(self, rows: pa.Table, drop: Drop | None = None, seal: bool = False) -> None:
        """Commit on top of exactly what was last read, or raise one of `LANCE_ERRORS`. Rows to `drop` are erased."""
        read = self._read
        assert read.dataset is not None and not read.sealed
        # A small ledger is cheap to copy, and on S3 a short generation is quicker to list and to delete.
        full = read.dataset.version >= min(COMMITS_PER_GENERATION, 100 + read.rows // 50)
        outdated = not all(row_files.has_digest(name) for name, _ in read.files)
        if seal or drop or full or outdated:
            rows = pa.concat_tables([rows, encode_seal(drop or {})])
        # Each fragment is over twice the next, so whoever catches up reads a few files, not one for each commit.
        kept = [fragment.metadata for fragment in read.dataset.get_fragments()]
        folded = 0
        while kept and (last := kept[-1].physical_rows) <= max(SMALL_FRAGMENT, 2 * (folded + len(rows))):
            if folded + last > len(read.recent):
                break
            folded += kept.pop().physical_rows
        tail = pa.concat_tables([read.recent.slice(len(read.recent) - folded), rows])
        dataset, name = self._commit(read.generation, read.dataset, kept, tail)
        written = _extended(read, dataset, [*read.files[: len(kept)], (name, len(tail))], rows)
        if self._overtaken(read):
            raise CommitConflictError("the generation was replaced")
        self._read = written

    def start(self, generation: int, rows: pa.Table) -> bool:
        """Write a generation's first version. Of any number of racers one wins, and the others get False."""
        try:
            self.make_room(generation)
            self._commit(generation, None, [], rows)
        except LANCE_ERRORS as error:
            require_reachable(self.folder.root, error)
            if not any(self._has_manifest(later) for later in self.generations() if later >= generation):
                raise
            return False
        return True

    def make_room(self, generation: int) -> None:
        """Create a generation's folders."""
        make_folder(self.folder, "ledger", generation, children=(DATA, SPARE, "_versions", "_transactions"))

    def roll(self) -> None:
        """Copy a sealed generation's rows to the next and delete it, whoever wrote the seal."""
        while self.sealed:
            following = self.generation + 1
            won = self.start(following, pa.concat_tables(self.events.values()))
            self.refresh()
            if won or self.generation != following:  # a late loser has written into a deleted generation's place
                self.sweep()

    def older(self) -> list[int]:
        """The older generations that still hold a file."""
        return [old for old in self.generations() if old < self.generation and self.folder.holds_files("ledger", old)]

    def sweep(self) -> list[int]:
        """Delete older generations. Returns those that still hold a file."""
        for generation in self.generations():
            if generation < self.generation:
                self.folder.delete_tree("ledger", generation)
        return self.older()

    def _has_manifest(self, generation: int) -> bool:
        return any(name.endswith(".manifest") for name in self.folder.names("ledger", generation, "_versions"))

    def _overtaken(self, read: _GenerationState) -> bool:
        """Whether a later generation counts. Only a sealed one may be followed by one that is still being written."""
        later = [generation for generation in self.generations() if generation > read.generation]
        if any(self._has_manifest(n) if read.sealed else self.folder.holds_files("ledger", n) for n in later):
            return True
        # Those may have been deleted in their turn since they were listed.
        return bool(later) and self.generations()[-1:] != later[-1:]

    def _open(self, generation: int, known: _GenerationState, headless: bool) -> _GenerationState:
        """Read and check a generation's files, apart from those that are `known`."""
        if generation != known.generation:
            known = _UNREAD._replace(generation=generation)
        expected = 0 if known.files else manifests_written(self.folder, generation)
        listed = self.folder.names("ledger", generation, DATA) if headless and not known.files else []
        dataset = open_uncached(self.folder.uri("ledger", generation))
        _require_format(self.folder, dataset.schema)
        if dataset.base_paths() or not dataset.schema.equals(SCHEMA):
            raise ValueError("its newest manifest is altered")
        if dataset.version < expected:
            raise ValueError("its newest manifests are missing")
        files = files_of(dataset)
        if files == known.files:
            return known._replace(dataset=dataset)  # the old one's connections may be a parent process's
        shared = len(list(takewhile(known.files.__contains__, files)))
        first = sum(rows for _, rows in files[:shared])
        rows = dataset.to_table(offset=first or None, batch_size=1 << 20)
        start = 0
        for name, number in files[shared:]:
            row_files.require_sound(self.folder, f"ledger/{generation}/{DATA}/{name}", rows.slice(start, number))
            start += number
        again = known.rows - first  # the rows that a later commit has rewritten with its own
        if again and (
            again > len(known.recent) or not rows["row_hash"][:again].equals(known.recent["row_hash"][-again:])
        ):
            return self._open(generation, _UNREAD, headless)  # it may be another ledger
        read = _extended(known, dataset, files, rows.slice(again))
        require_whole(read.events)
        if len(listed) > dataset.version:
            self._require_nothing_later(read, listed)
        return read

    def _require_highest_is_newest(self, read: _GenerationState) -> None:
        """Refuse a ledger in which a lower generation holds a later version.

        A backup numbers its own generations. Copied over its store, or the other way, it may hide later versions.
        """
        for generation in self.generations():
            if generation < read.generation and self._has_manifest(generation):
                try:
                    with panics_as_errors():
                        name, _ = files_of(open_uncached(self.folder.uri("ledger", generation)))[-1]
                except LANCE_ERRORS:  # it is being deleted
                    continue
                highest = row_files.highest_version(self.folder, [f"ledger/{generation}/{DATA}/{name}"])
                if highest > newest_head(read.events).version:
                    raise ValueError(f"an older copy was put over its version {highest}")

    def _require_nothing_later(self, read: _GenerationState, listed: list[str]) -> None:
        """Refuse a ledger without a head if files that no manifest names hold later versions."""
        version = newest_head(read.events).version
        # A killed writer leaves the next version. That is the likelier cause where there never was a head.
        expects_head = version > 0 and row_files.has_digest(read.files[-1][0]) and not setting(read.events, SHARE)
        paths = [f"ledger/{read.generation}/{DATA}/{name}" for name in set(listed) - dict(read.files).keys()]
        if row_files.highest_version(self.folder, paths) > (version if expects_head else version + 1):
            raise ValueError("its newest manifests are missing")

    def _refusal(self, error: BaseException) -> StoreError:
        """The error to show for a ledger that could not be read."""
        root = self.folder.root
        if isinstance(error, _ReplacedError):
            return LedgerError(
                f"{root} was restored, repaired or made anew since this handle read its version {self.version}, so "
                "nothing more is done with it. Open the store again, or start the command again."
            )
        if not is_damage(error):
            return unreadable(self.folder, error)
        return LedgerError(
            f"The ledger is damaged in {root}: {cause(error)}. If a copy of the store was cut short, finish it. "
            "Otherwise `tilebank repair` shows what can be saved."
        )

    def _commit(
        self, generation: int, base: lance.LanceDataset | None, kept: list[FragmentMetadata], rows: pa.Table
    ) -> tuple[lance.LanceDataset, str]:
        """Write `rows` as a file, and commit it after the fragments `kept`. Returns the table and the file's name."""
        rows = rows.combine_chunks()
        name = row_files.new_name(rows)
        columns = list(range(len(SCHEMA)))
        if base is None or len(rows) > SMALL_FRAGMENT:
            row_files.write_rows(self.folder, f"ledger/{generation}/{SPARE}/{name}", rows)
        size, other_umask = row_files.write_rows(self.folder, f"ledger/{generation}/{DATA}/{name}", rows)
        added = FragmentMetadata(0, [DataFile(name, columns, columns, 2, 2, size)], len(rows))
        # Overwrite without retries is the one Lance commit that never rebases onto a rival's.
        operation = lance.LanceOperation.Overwrite(SCHEMA, [*kept, added])
        place, version = (self.folder.uri("ledger", generation), 0) if base is None else (base, base.version)
        try:
            options = lance_options(self.folder.root)
            dataset = lance.LanceDataset.commit(place, operation, version, max_retries=0, storage_options=options)
        finally:
            if other_umask:
                permit_tree(self.folder, "ledger", generation, "_versions")
                permit_tree(self.folder, "ledger", generation, "_transactions")
        return dataset, name


def unreadable(folder: Folder, error: BaseException) -> StoreError:
    return StoreError(
        f"Cannot read the ledger of {folder.root} ({cause(error)}). "
        "Check its permissions and the disk. If another user's write was killed, run `tilebank repair`."
    )


def is_damage(error: BaseException) -> bool:
    """Whether an error tells of a file's content or absence, and not of permissions, memory or the disk."""
    system_errors = {os.strerror(number) for number in range(1, 134) if number not in (ENOENT, ENOTDIR)}
    return cause(error) not in system_errors


def _require_format(folder: Folder, schema: pa.Schema) -> None:
    found = (schema.metadata or {}).get(b"tilebank_format", b"")
    if not found.isdigit():
        raise ValueError("it states no format")
    if int(found) != FORMAT:
        raise LedgerError(
            f"{folder.root} has store format {int(found)}, and this tilebank reads format {FORMAT}. "
            "Upgrade tilebank to open it. If no newer one has written to it, run `tilebank repair`."
        )


def files_of(dataset: lance.LanceDataset) -> list[tuple[str, int]]:
    """The name and the rows of each file that a manifest names."""
    fragments = [fragment.metadata for fragment in dataset.get_fragments()]
    if not fragments or any(len(fragment.files) != 1 or fragment.deletion_file for fragment in fragments):
        raise ValueError("a manifest is altered")
    return [(fragment.files[0].path, fragment.physical_rows) for fragment in fragments]


def _extended(
    read: _GenerationState, dataset: lance.LanceDataset, files: list[tuple[str, int]], rows: pa.Table
) -> _GenerationState:
    """A generation's state after further rows."""
    events, sealed = by_kind(rows, read.events)
    recent = extend(read.recent, rows)
    if len(recent) > 2 * RECENT_ROWS:
        recent = recent.take(np.arange(len(recent) - RECENT_ROWS, len(recent)))  # a slice would keep them all
    return _GenerationState(read.generation, dataset, files, events, sealed, recent)


def exists(folder: Folder) -> bool:
    """Whether a store is there, even one that is between two generations at this moment."""
    return any(Ledger(folder).newest() is not None for _ in range(3))


def refuses_stale_commits(scratch: Folder) -> bool:
    """Whether two commits on one version cannot both succeed there."""
    ledger = Ledger(scratch)
    rows = pa.Table.from_pylist([{"kind": "probe"}], SCHEMA)
    try:
        first, _ = ledger._commit(0, None, [], rows)
        ledger._commit(0, first, [], rows)
        with suppress(CommitConflictError):
            ledger._commit(0, first, [], rows)
            return False
        return True
    finally:
        scratch.delete_tree()
