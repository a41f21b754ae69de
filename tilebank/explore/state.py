"""What every page shares: the open store, its runs, and caches that end with a version or with an erasure."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from tilebank.errors import InputError
from tilebank.store.bank import Bank
from tilebank.store.snapshot import Snapshot

if TYPE_CHECKING:
    from tilebank.evaluate.runs.training_run import Run

Kept = TypeVar("Kept")


class _Shelf:
    """Things that are made once and dropped together. Work that is under way then fills a shelf that nobody reads."""

    def __init__(self) -> None:
        self._things: dict[Callable, Future] = {}

    def get(self, make: Callable[..., Kept], *arguments: Any) -> Kept:
        mine: Future[Kept] = Future()
        if (thing := self._things.setdefault(make, mine)) is mine:
            try:
                mine.set_result(make(*arguments))
            except BaseException as error:
                del self._things[make]
                mine.set_exception(error)
        return thing.result()

    def close(self) -> None:
        for thing in list(self._things.values()):
            thing.add_done_callback(_close)


def _close(thing: Future) -> None:
    if not thing.exception() and hasattr(thing.result(), "close"):
        thing.result().close()


class Explorer:
    """One store, as it is served. Safe to share between threads."""

    def __init__(
        self, bank: Bank, runs: Sequence["Run"] = (), edit: bool = False, aggregator: str | type | None = None
    ) -> None:
        self.bank, self._runs, self.edit, self.aggregator = bank, runs, edit, aggregator
        self.erasures = 0  # how often patients have gone since the start
        self._version = (bank.snapshot, _Shelf())
        self._lasting = _Shelf()
        self._lock = threading.Lock()

    @property
    def snapshot(self) -> Snapshot:
        """The version that is shown."""
        return self._version[0]

    @property
    def runs(self) -> list["Run"]:
        return self.kept(self._reopened_runs)

    def _reopened_runs(self) -> list["Run"]:
        """`forget` rewrites run folders, and an open run holds patients' ids."""
        return [run.open(run) for run in self._runs]

    def kept(self, make: Callable[[], Kept]) -> Kept:
        """`make()`, made once. It is dropped, and closed if it can be, when a patient is forgotten."""
        return self._lasting.get(make)

    def of_version(self, make: Callable[[Snapshot], Kept]) -> Kept:
        """`make(snapshot)`, made once. It is dropped, and closed if it can be, whenever the store changes."""
        snapshot, shelf = self._version
        return shelf.get(make, snapshot)

    def refresh(self) -> None:
        """Catch up with what has been committed. A tag stays where it is."""
        if not self.bank.ref:
            self.bank.refresh()
        self.heed_erasures()

    def heed_erasures(self) -> None:
        """Drop all that is kept, if anyone has been forgotten. That takes two looks at the folder."""
        with self._lock:
            shown, shelf = self._version
            erased = self.bank.erased_since(shown) is not None
            if not erased and self.bank.snapshot.version == shown.version:
                self.bank.snapshot = shown  # which has its tables built
                return
            self._version = (self.bank.current(), _Shelf())
            dropped = [shelf]
            if erased:
                dropped.append(self._lasting)
                self._lasting = _Shelf()
                self.erasures += 1
        for shelf in dropped:
            shelf.close()

    def require_edit(self) -> None:
        """Call this before anything that writes."""
        if not self.edit:
            raise InputError("This explorer is read-only. Start `tilebank explore` with --edit to save.")

    def close(self) -> None:
        self._version[1].close()
        self._lasting.close()
