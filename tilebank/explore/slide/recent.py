"""A bounded cache for many threads."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

V = TypeVar("V")


class _Entry(NamedTuple, Generic[V]):
    value: V
    weight: int
    made: float


class Recent(Generic[V]):
    """The values that were used last, up to a total weight of `most`, each for at most `seconds`."""

    def __init__(self, most: int, weigh: Callable[[V], int] = lambda _: 1, seconds: float = float("inf")) -> None:
        self.most, self.weight = most, 0
        self._weigh, self._seconds = weigh, seconds
        self._entries: OrderedDict[Hashable, _Entry[V]] = OrderedDict()
        self._making: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        """The value of a key. Of several threads that lack it, one makes it and the others wait."""
        with self._lock:
            making = self._making.setdefault(key, threading.Semaphore())
        with making:
            with self._lock:
                if (held := self._entries.get(key)) and time.monotonic() - held.made < self._seconds:
                    self._entries.move_to_end(key)
                    return held.value
            value = make()
            with self._lock:
                self._put(key, _Entry(value, self._weigh(value), time.monotonic()))
            return value

    def _put(self, key: Hashable, entry: _Entry[V]) -> None:
        if old := self._entries.pop(key, None):
            self.weight -= old.weight
        self._entries[key] = entry
        self.weight += entry.weight
        while self.weight > self.most and len(self._entries) > 1:
            self.weight -= self._entries.popitem(last=False)[1].weight
