"""An epoch number that a DataLoader's workers follow, even those that outlive a pass."""

import ctypes
import os
import sys
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any

_alive: "weakref.WeakValueDictionary[int, Epoch]" = weakref.WeakValueDictionary()


class Epoch:
    """The number goes into shared memory only when a process is started. Any copy but a worker's is on its own."""

    def __init__(self, number: int = 0, shared: Any = None, owner: int | None = None) -> None:
        self._number, self._shared, self._owner = number, shared, owner
        _alive[id(self)] = self

    def get(self) -> int:
        if self._shared is None or self._owner == os.getpid() or not _in_worker():
            return self._number
        shared: int = self._shared.value
        return self._number if shared == ctypes.c_int64(self._number).value else shared  # it may not fit 64 bits

    def set(self, number: int) -> None:
        self._number = number
        if self._owner == os.getpid():
            self._shared.value = number
        else:
            self._shared = None

    def share(self) -> None:
        if self._owner != os.getpid() and not _in_worker():
            from multiprocessing.sharedctypes import RawValue

            self._shared, self._owner = RawValue(ctypes.c_int64, self._number), os.getpid()

    def for_copy(self) -> "Epoch":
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
