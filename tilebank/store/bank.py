"""An open store: the version that it reads, and the one way to write a new one."""

import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from tilebank.errors import StoreError, TilebankError, count, listing
from tilebank.output.progress import log
from tilebank.store import checks
from tilebank.store.io import cache
from tilebank.store.io.clients import cause, require_reachable
from tilebank.store.io.files import LANCE_ERRORS
from tilebank.store.io.folder import CLOCK_DRIFT, FILE_NAME, Folder
from tilebank.store.ledger.creating import create_store, has_remains, require_conditional_writes, require_vacant
from tilebank.store.ledger.events import encode
from tilebank.store.ledger.heads import Head, write_head
from tilebank.store.ledger.queue import Turn
from tilebank.store.ledger.rows import Drop, newest_head
from tilebank.store.ledger.table import PATIENCE, Ledger, back_off, exists
from tilebank.store.records import FILE_KINDS, Commit, Deleted, Event, Forgotten, Tag
from tilebank.store.snapshot import Snapshot


class Erase(NamedTuple):
    """A request, among a commit's events, to erase ledger rows from every version."""

    rows: Drop


Change = Callable[[Snapshot], Iterable[Event | Erase]]


class Bank:
    """An open store, which reads one version and commits new ones.

    `snapshot` advances on this handle's own commits and on `refresh()`. Safe to share between threads.
    With `create="later"` a missing store reads as empty until `start()`, so a command that is refused leaves none.
    """

    def __init__(self, location: str | os.PathLike[str], create: bool | Literal["later"] = False) -> None:
        self.folder, self.ref = _parse(os.fspath(location))
        self.ledger = Ledger(self.folder)
        self.started = exists(self.folder)
        self._server_checked = False
        self._cache_checked: tuple[int, bool] | None = None
        self._lock = threading.RLock()
        self._run: tuple[str, str] | None = None
        if not self.started and has_remains(self.folder):
            self.started = True  # and reading its ledger will say what is wrong
        if not self.started:
            if not create:
                raise StoreError(
                    f"There is no store at {location}. Check the path; ingest, import, pull and labels --ahead "
                    "create one."
                )
            require_vacant(self.folder)
        self.refresh()
        if create and create != "later":
            self.start()

    def __reduce__(self) -> tuple[type["Bank"], tuple[str]]:
        return Bank, (self.location,)

    @property
    def location(self) -> str:
        return self.folder.root + (f"@{self.ref}" if self.ref else "")

    @property
    def latest(self) -> Snapshot:
        """The newest version that this handle has read, even if it was opened at an older one."""
        return Snapshot(self.folder, self.ledger.events, self.ledger.version if self.ledger.events else 0)

    def refresh(self) -> Snapshot:
        """Read what others have committed, and return this handle's version: the newest, or the one of `@REF`."""
        with self._lock:
            self.started = self.started or exists(self.folder)
            if self.started:
                self._read_ledger()
            self.snapshot = self.resolve(self.ref) if self.ref else self.latest
            return self.snapshot

    def current(self) -> Snapshot:
        """This handle's version, less any patient who has been erased since."""
        with self._lock:
            held = self.snapshot
            if latest := self.erased_since(held):
                freed = held.version < int(latest.settings["oldest"])
                if self.ref:
                    self.snapshot = self.resolve(self.ref)
                else:
                    self.snapshot = latest if freed else latest.at(held.version)
            return self.snapshot

    def erased_since(self, earlier: Snapshot) -> Snapshot | None:
        """The newest version, if anyone has been erased since `earlier` was read. A replaced ledger is refused.

        That costs two looks at the folder, and more only where the generation has ended.
        """
        with self._lock:
            if self.started and self.ledger.has_moved():
                self._read_ledger()
            latest = self.latest
        if not earlier.events or earlier.events is latest.events:
            return None
        if latest.is_share:  # any update may have withdrawn someone
            return latest if latest.settings["oldest"] != earlier.settings["oldest"] else None
        return None if latest.history(Forgotten).equals(earlier.history(Forgotten)) else latest

    def reopen(self) -> None:
        """Read the ledger as a new handle would, whatever was read before."""
        with self._lock:
            self.ledger = Ledger(self.folder)
            self.refresh()

    def start(self) -> None:
        """Create the store, unless it is there."""
        with self._lock:
            if not self.started:
                create_store(self.folder)
                self.refresh()

    def resolve(self, ref: str | int) -> Snapshot:
        """The version that a tag or a number names."""
        latest = self.latest
        tags_by_name = {tag.name: tag for tag in latest.find(Tag)}
        tags = {name: tag.target for name, tag in tags_by_name.items()}
        version = int(ref) if str(ref).isdecimal() else tags.get(str(ref))
        if version is None or version > latest.version:
            raise StoreError(
                f"{self.folder.root} has no tag or version {ref!r}. "
                f"Its newest version is {latest.version}, and its tags are: {listing(sorted(tags), 20)}."
            )
        if (tag := tags_by_name.get(str(ref))) and tag.lost:
            log.warning(f"The tag {ref} has lost {count(tag.lost, 'patient')} to forget since it was made.")
        if latest.is_lost(version):
            raise StoreError(f"Version {version} was lost to damage, and `repair` could not save it. Open another.")
        if version < (oldest := int(latest.settings["oldest"])) and version not in tags.values():
            raise StoreError(f"gc has freed version {version}. Open a tag, or a version from {oldest} on.")
        return latest.at(version)

    def require_writable(self) -> None:
        if self.ref:
            raise StoreError(f"{self.location} is a past version, so it is read-only. Leave out @{self.ref} to write.")
        if self.started:
            require_writable(self.folder)

    @contextmanager
    def run(self, action: str, name: str | None = None) -> Iterator[tuple[str, str]]:
        """Show the commits made inside as one line of `log`. `action` must hold no patient or slide id.

        Yields the arguments with which another process joins the same line.
        """
        self.require_writable()
        self.start()
        outer = self._run
        self._run = outer or (action, name or uuid.uuid4().hex)
        try:
            yield self._run
        finally:
            self._run = outer

    def commit(self, change: Change, action: str) -> list[Event]:
        """Commit the events that `change` derives from the newest version, and return them. None make no version.

        When a rival commits first, `change` runs again on the rival's version, so it must check its own
        preconditions there.
        """
        self.require_writable()
        self.start()
        with self._lock:
            self._check_server()
            turn = Turn(self.folder)
            try:
                events, head = self._commit(change, action, turn)
            finally:
                turn.release()
            # The commit stands without these, and the next writer would do them. A share has one version, and no head.
            with suppress(*LANCE_ERRORS):
                if head and not self.latest.is_share:
                    write_head(self.folder, head)
            with suppress(*LANCE_ERRORS):
                self.ledger.roll()
            self.snapshot = self.latest
        return events

    def _commit(self, change: Change, action: str, turn: Turn) -> tuple[list[Event], Head | None]:
        """Try `change` on the newest version until it lands. Returns its events, and the new head if any."""
        commit_id = uuid.uuid4().hex
        failures = 0
        action, run = self._run or (action, commit_id)
        events: list[Event] = []
        lost = None
        seconds = None
        while True:
            turn.wait(seconds)
            started = time.monotonic()
            snapshot = self._unsealed(turn.listed)
            if lost is not None:
                if snapshot.get(Commit, commit_id):  # reported as lost, but it landed
                    return events, Head(lost.version + 1, commit_id)
                if snapshot.version > lost.version:  # until then, a request that timed out may yet land
                    self._discard(lost)
            try:
                wanted = list(change(snapshot))
                events = checks.checked(snapshot, [event for event in wanted if not isinstance(event, Erase)])
            except TilebankError:
                self._discard(snapshot)
                raise
            erased = {kind: rows for e in wanted if isinstance(e, Erase) for kind, rows in e.rows.items() if rows}
            if not events and not erased:
                return events, None
            commit = Commit(commit_id, self._date(snapshot), run, action, **_counts(events))
            position = self.ledger.position
            try:
                # A commit builds on files that were read, so the store must not have been restored since.
                if (not self.folder.remote or time.monotonic() - started > 1) and self.ledger.has_moved():
                    raise OSError("the ledger has changed")
                self.ledger.append(encode([*events, commit], snapshot.version + 1), erased)
                return events, Head(snapshot.version + 1, commit_id)
            except LANCE_ERRORS as error:
                require_reachable(self.folder.root, error)
                lost = snapshot
                seconds = time.monotonic() - started
                self._read_ledger()
                if self.ledger.generation != position[0]:
                    self.ledger.sweep()  # the attempt may have left rows in a deleted generation's place
                failures = failures + 1 if self.ledger.position == position else 0
                if failures == PATIENCE:
                    raise self._unwritable(error) from error
                back_off(failures)

    def _date(self, snapshot: Snapshot) -> float:
        """The time of a commit on this version: no earlier than the last, plus what the storage has seen pass since.

        By a slow clock, `gc` would take the version for long replaced. S3 itself refuses such a clock.
        """
        now = time.time()
        stored = None if self.folder.remote else self.folder.clock()
        if stored is None or now > stored - CLOCK_DRIFT:
            return now
        last = snapshot.get(Commit, newest_head(snapshot.events).commit)
        written = self.ledger.last_file().mtime_ns
        if not last or not written or last.time > stored + CLOCK_DRIFT:
            return now
        return max(now, last.time + stored - written / 1e9)

    def _check_server(self) -> None:
        if self.folder.remote and not self._server_checked:
            try:
                require_conditional_writes(self.folder)
            except LANCE_ERRORS as error:
                raise self._unwritable(error) from error
            self._server_checked = True

    def _discard(self, attempt: Snapshot) -> None:
        """Delete the files that a failed attempt wrote."""
        for file in attempt.scratch:
            self.folder.delete("files", file)

    def _read_ledger(self, listed: Iterable[str] = (), ask_head: bool = True) -> None:
        """Refresh the ledger. A new generation may have erased files, so this machine drops its copies of those."""
        self.ledger.refresh(listed, ask_head)
        # A seal erases too, and its generation keeps its number.
        state = (self.ledger.generation, self.ledger.sealed)
        if self.folder.remote and self._cache_checked != state:
            if cached := set(filter(FILE_NAME.fullmatch, cache.copies(self.folder.root))):
                cache.drop(self.folder.root, cached - named_files(self.latest))
            self._cache_checked = state

    def _unsealed(self, listed: list[str]) -> Snapshot:
        """The newest version, in a generation that can take a commit."""
        self._read_ledger(listed, ask_head=not self.folder.remote)  # others wait for each request
        try:
            self.ledger.roll()
            # A writer that was paused across a `forget`, and then killed, has left erased rows in an old generation.
            older = any(name.isdecimal() and int(name) < self.ledger.generation for name in listed)
            if older and Forgotten.KIND in self.ledger.events:
                with suppress(OSError):
                    self.ledger.sweep()
        except LANCE_ERRORS as error:
            raise self._unwritable(error) from error
        return self.latest

    def _unwritable(self, error: BaseException) -> StoreError:
        require_reachable(self.folder.root, error)
        return StoreError(
            f"Cannot commit to {self.folder.root} ({cause(error)}). Check its permissions and free space."
        )


def require_writable(folder: Folder) -> None:
    if not folder.remote and not os.access(folder.uri("ledger"), os.W_OK):
        raise StoreError(
            f"{folder.root} is read-only. Ask its owner for `chmod -R g+w`, or pull it into a store of your own."
        )


def named_files(snapshot: Snapshot) -> set[str]:
    """The data files that any version up to this one names."""
    return {name for kind in FILE_KINDS for name in snapshot.history(kind)["file"].to_pylist()}


def _counts(events: list[Event]) -> dict[str, int]:
    """How many slide, vector and label records a commit changes, for `log`."""
    kinds = Counter((event.record if isinstance(event, Deleted) else event).KIND for event in events)
    labels = kinds["patient_labels"] + kinds["slide_labels"]
    return {"slides": kinds["slide"], "features": kinds["vectors"], "labels": labels}


def _parse(location: str) -> tuple[Folder, str | None]:
    """Split off `@REF`, unless the `@` is part of the folder's name."""
    folder = Folder.at(location)
    root, _, ref = location.rpartition("@")
    if root and ref and "/" not in ref and not exists(folder) and exists(Folder.at(root)):
        return Folder.at(root), ref
    return folder, None
