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
from tilebank.progress import log
from tilebank.store import guards
from tilebank.store.clients import cause, require_reachable
from tilebank.store.creating import create_store, require_conditional_writes, require_vacant
from tilebank.store.events import encode
from tilebank.store.folder import Folder
from tilebank.store.ledger import LANCE_ERRORS, PATIENCE, Drop, Ledger, back_off, exists
from tilebank.store.records import Commit, Deleted, Event, Forgotten, Tag
from tilebank.store.snapshot import Snapshot
from tilebank.store.turns import Turn


class Erase(NamedTuple):
    """Among a commit's events: ledger rows to erase from every version."""

    rows: Drop


Change = Callable[[Snapshot], Iterable[Event | Erase]]


class Bank:
    """`snapshot` advances on this handle's own commits and on `refresh()`. Safe to share between threads.

    With `create="later"` a missing store reads as empty until `start()`, so a command that is refused leaves none.
    """

    def __init__(self, location: str | os.PathLike[str], create: bool | Literal["later"] = False) -> None:
        self.folder, self.ref = _parse(os.fspath(location))
        self.ledger = Ledger(self.folder)
        self.started = exists(self.folder)
        self._server_checked = False
        self._lock = threading.RLock()
        self._run: tuple[str, str] | None = None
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
        with self._lock:
            self.started = self.started or exists(self.folder)
            if self.started:
                self.ledger.refresh()
            self.snapshot = self.resolve(self.ref) if self.ref else self.latest
            return self.snapshot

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
        if version < (oldest := int(latest.settings["oldest"])) and version not in tags.values():
            raise StoreError(f"gc has freed version {version}. Open a tag, or a version from {oldest} on.")
        return latest.at(version)

    def require_writable(self) -> None:
        if self.ref:
            raise StoreError(f"{self.location} is a past version, so it is read-only. Leave out @{self.ref} to write.")
        if self.started and not self.folder.remote and not os.access(self.folder.uri("ledger"), os.W_OK):
            raise StoreError(f"{self.folder.root} is read-only. Pull it into a store of your own to change it.")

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
                events = self._commit(change, action, turn)
            finally:
                turn.release()
            with suppress(*LANCE_ERRORS):  # the commit stands, and the next writer would finish the roll
                self.ledger.roll()
            self.snapshot = self.latest
        return events

    def _commit(self, change: Change, action: str, turn: Turn) -> list[Event]:
        commit_id, failures = uuid.uuid4().hex, 0
        action, run = self._run or (action, commit_id)
        events: list[Event] = []
        lost, seconds = None, None
        while True:
            turn.wait(seconds)
            started = time.monotonic()
            snapshot = self._unsealed(turn.listed)
            if lost is not None:
                if snapshot.get(Commit, commit_id):  # reported as lost, but it landed
                    return events
                if snapshot.version > lost.version:  # until then, a request that timed out may yet land
                    self._discard(lost)
            try:
                wanted = list(change(snapshot))
                events = guards.checked(snapshot, [event for event in wanted if not isinstance(event, Erase)])
            except TilebankError:
                self._discard(snapshot)
                raise
            erased = {kind: rows for e in wanted if isinstance(e, Erase) for kind, rows in e.rows.items() if rows}
            if not events and not erased:
                return events
            commit = Commit(commit_id, time.time(), run, action, **_counts(events))
            position = self.ledger.position
            try:
                self.ledger.append(encode([*events, commit], snapshot.version + 1), erased)
                return events
            except LANCE_ERRORS as error:
                lost, seconds = snapshot, time.monotonic() - started
                self.ledger.refresh()
                if self.ledger.generation != position[0]:
                    self.ledger.sweep()  # the attempt may have left rows in a deleted generation's place
                failures = failures + 1 if self.ledger.position == position else 0
                if failures == PATIENCE:
                    raise self._unwritable(error) from error
                back_off(failures)

    def _check_server(self) -> None:
        if self.folder.remote and not self._server_checked:
            try:
                require_conditional_writes(self.folder)
            except LANCE_ERRORS as error:
                raise self._unwritable(error) from error
            self._server_checked = True

    def _discard(self, attempt: Snapshot) -> None:
        for file in attempt.scratch:
            self.folder.delete("files", file)

    def _unsealed(self, listed: list[str]) -> Snapshot:
        self.ledger.refresh(listed)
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


def _counts(events: list[Event]) -> dict[str, int]:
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
