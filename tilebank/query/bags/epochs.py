"""An epoch number that a DataLoader's workers follow, even those that outlive a pass."""

import os
import sys
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import Any

WRAP = 1 << 64

_alive: "weakref.WeakValueDictionary[int, Epoch]" = weakref.WeakValueDictionary()


class Epoch:
    """An epoch number that workers can follow.

    The number goes into shared memory only when a process is started. Any copy but a worker's is on its own.
    """

    def __init__(self, number: int = 0, shared: Any = None, owner: int | None = None) -> None:
        self._number, self._shared, self._owner = number, shared, owner
        _alive[id(self)] = self

    def get(self) -> int:
        if self._shared is None or self._owner == os.getpid() or not _in_worker():
            return self._number
        shared: int = self._cell()[0]
        return shared if (shared - self._number) % WRAP else self._number  # it may not fit 64 bits

    def set(self, number: int) -> None:
        self._number = number
        if self._owner == os.getpid():
            self._cell()[0] = (number + WRAP // 2) % WRAP - WRAP // 2
        else:
            self._shared = None

    def share(self) -> None:
        """Move the number into shared memory, before a worker is started."""
        if self._owner != os.getpid() and not _in_worker():
            # A RawValue that is made while a process is being pickled comes too late to register its reducer.
            self._shared, self._owner = BufferWrapper(8), os.getpid()
            self.set(self._number)

    def _cell(self) -> Any:
        return self._shared.create_memoryview().cast("q")

    def for_copy(self) -> "Epoch":
        """The epoch for a copy of its reader: this one for a spawned worker, and else a separate one."""
        return self if get_spawning_popen() else Epoch(self.get())

    def __reduce__(self) -> tuple[Any, ...]:
        if not get_spawning_popen():
            return Epoch, (self.get(),)
        self.share()
        return Epoch, (self.get(), self._shared, self._owner)


def _in_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def _share_all() -> None:
    if "torch.utils.data" in sys.modules:
        for reference in _alive.valuerefs():
            if (epoch := reference()) is not None:
                epoch.share()


os.register_at_fork(before=_share_all)
