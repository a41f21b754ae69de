"""What is known about files, as a byte for each key, in memory that a process shares with those that it starts.

A DataLoader's workers are made anew for each epoch, and would otherwise check the same files in every one. There is no
lock: a mark can be lost in a race or in a full table, which costs only another check.
"""

import mmap
import os
import sys
import tempfile
from typing import Any

import xxhash

SLOTS = 1 << 20  # of 8 bytes: a key's upper seven, and its mark. Only the pages that are used take memory.
PROBES = 8


def key_of(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


class Marks:
    """A hash table of one byte for each key, in shared memory. An unknown key reads as 0."""

    def __init__(self) -> None:
        self._slots = memoryview(mmap.mmap(-1, SLOTS * 8)).cast("Q")
        self._descriptor: int | None = None

    def __getitem__(self, key: int) -> int:
        held = self._slots[self._place(key)]
        return held & 255 if held >> 8 == key >> 8 else 0

    def __setitem__(self, key: int, mark: int) -> None:
        self._slots[self._place(key)] = key >> 8 << 8 | mark

    def _place(self, key: int) -> int:
        for step in range(PROBES):
            place = (key + step) % SLOTS
            held = self._slots[place]
            if not held or held >> 8 == key >> 8:
                return place
        return key % SLOTS

    def clear(self) -> None:
        self._slots.cast("B")[:] = bytes(SLOTS * 8)

    def __reduce__(self) -> tuple[Any, ...]:
        """Hand the table to a process that is being spawned. Unlike a forked one, it needs a (nameless) file."""
        from multiprocessing.reduction import DupFd

        if (descriptor := self._descriptor) is None:
            descriptor = _nameless_file()
            os.ftruncate(descriptor, SLOTS * 8)
            os.pwrite(descriptor, self._slots, 0)
            self._move_to(descriptor)
        return _adopt, (DupFd(descriptor),)

    def _move_to(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._slots = memoryview(mmap.mmap(descriptor, SLOTS * 8)).cast("Q")
        self._descriptor = descriptor


def _nameless_file() -> int:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return os.memfd_create("tilebank")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _adopt(handle: Any) -> Marks:
    marks._move_to(handle.detach())
    return marks


marks = Marks()
