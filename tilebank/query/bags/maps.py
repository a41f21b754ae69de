"""A file's array through a memory map, and whether what was copied from it can be trusted."""

import ctypes
import math
import mmap
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilebank.query.bags.guarded_map import GuardedMap, libc
from tilebank.store.io.flat_arrays import ArrayRef, Reading, bytes_of
from tilebank.store.io.stamps import CHANGED, INODE, stamp_of, was_hashed

MAX_MAPS = 8192  # in one process; the kernel allows about 65,000
LARGE_SLIDE = 1000  # tiles
SMALL_FILE = 1 << 16  # bytes, up to which reading it all is quicker than mapping it once
WORTH_SKIPPING = 1 << 12  # bytes between two rows, from which a disk is asked for each on its own
KEPT_SECONDS = 60  # then the file is opened again: its pages may have left memory, and the S3 cache notes the use
_MADV_POPULATE_READ, _SYS_PROCESS_MADVISE, _IOV_MAX = 22, 440, 1024

_alive: "weakref.WeakValueDictionary[tuple[ArrayRef, int], GuardedMap]" = weakref.WeakValueDictionary()


class Source:
    """An array to copy rows from. This kind was read and checked already."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array, self.dim = array, array.shape[1]

    def copy(self, rows: NDArray[Any] | None, part: slice, out: NDArray[Any]) -> None:
        """Copy a part of these `rows`, or of all."""
        if rows is None:
            out[:] = self.array[part]
        elif out.flags.c_contiguous and out.dtype == self.array.dtype:
            self.array.take(rows[part], 0, out, "clip")  # any other mode copies twice
        else:
            out[:] = self.array.take(rows[part], 0)

    def holds(self) -> bool:
        """Whether the copies are right. Asked after the last, since a file can be overwritten at any moment."""
        return True

    def close(self) -> None:
        pass


class _Warm(Source):
    """A map that is all in place, and is kept between reads."""

    def __init__(self, fresh: "_Fresh") -> None:
        self.array, self.dim, self.map, self.sound = fresh.array, fresh.dim, fresh.map, fresh.sound
        self.uri, self.path, self.stamp = fresh.reading.flat.uri, fresh.reading.file.name, fresh.reading.stamp
        self.until = time.monotonic() + KEPT_SECONDS

    def copy(self, rows: NDArray[Any] | None, part: slice, out: NDArray[Any]) -> None:
        self.map.guard(Source.copy, self, rows, part, out)

    def holds(self) -> bool:
        try:
            if not self.map.cut and stamp_of(self.uri, os.stat(self.path)) == self.stamp:  # noqa: PTH116
                return True
        except OSError:
            pass
        self.until = 0
        return False


class _Positions(Source):
    """A checked copy of a large slide's (x, y): small beside its vectors, and it spares each bag a look at a file."""

    sound, until = True, math.inf


Kept = dict[
    str, _Warm | _Positions | None
]  # maps live while one of these holds them; None marks a file that was read once


class _Opened(Source):
    reading: Reading

    def close(self) -> None:
        self.reading.file.close()


class _Streamed(_Opened):
    """All rows of a file by plain reads. For a single pass that is quicker than a map, by about what the hash costs."""

    def __init__(self, reading: Reading, kept: Kept | None) -> None:
        self.reading, self.kept, self.dim = reading, kept, reading.flat.dim
        self._unhashed: dict[int, NDArray[Any]] = {}  # by their place in the file
        self._spare: list[NDArray[Any]] = []  # fresh memory costs as much as filling it
        self._hashing = threading.Lock()

    def copy(self, rows: NDArray[Any] | None, part: slice, out: NDArray[Any]) -> None:
        reading, flat = self.reading, self.reading.flat
        direct = out.flags.c_contiguous and out.dtype == flat.dtype
        block, start = out if direct else self._scratch(len(out)), flat.offset + (part.start or 0) * flat.width
        reading.fill(bytes_of(block), start)
        if not direct:
            out[:] = block
        done = [block]
        if reading.digest is not None:
            self._unhashed[start] = block
            done = self._hash_waiting()
        if not direct:
            self._spare += done

    def _scratch(self, rows: int) -> NDArray[Any]:
        with suppress(IndexError):
            if len(block := self._spare.pop()) >= rows:
                return block[:rows]
        return np.empty((rows, self.dim), self.reading.flat.dtype)

    def _hash_waiting(self) -> list[NDArray[Any]]:
        """Hash the blocks that are next in the file, and return them. Any others are left to a later call."""
        done = []
        if self._hashing.acquire(blocking=False):
            while (following := self._unhashed.pop(self.reading.hashed, None)) is not None:
                self.reading.hash(bytes_of(following))
                done.append(following)
            self._hashing.release()
        return done

    def holds(self) -> bool:
        if self.kept is not None:
            self.kept[self.reading.flat.uri] = None
        self._hash_waiting()
        return self.reading.holds()


class _Fresh(_Opened):
    """The map of a file that was just opened. If it must be checked, the hash follows the copies."""

    def __init__(self, reading: Reading, sound: bool, kept: Kept | None) -> None:
        flat, key = reading.flat, (reading.flat, reading.stamp[INODE])
        if (found := _alive.get(key)) is None or found.cut:
            found = _alive[key] = GuardedMap(reading.file, flat.size)
        self.reading, self.sound, self.kept, self.map, self.bytes = reading, sound, kept, found, np.asarray(found)
        self.array = self.bytes[flat.offset : flat.offset + flat.nbytes].view(flat.dtype).reshape(flat.rows, flat.dim)
        self.dim, self._hashing = flat.dim, threading.Lock()

    def load(self) -> None:
        """Bring in the whole file with one call."""
        if sys.platform == "linux":
            libc.madvise(self.map.address, self.map.size, _MADV_POPULATE_READ)

    def copy(self, rows: NDArray[Any] | None, part: slice, out: NDArray[Any]) -> None:
        self.map.guard(Source.copy, self, rows, part, out)
        # A thread that finds another one hashing leaves its share to the next.
        if self.reading.digest is not None and self._hashing.acquire(blocking=False):
            total = len(self.array if rows is None else rows)
            end = self.reading.flat.nbytes * part.indices(total)[1] // total
            self.map.guard(self.reading.hash, self.bytes[self.reading.hashed : end])
            self._hashing.release()

    def holds(self) -> bool:
        if self.reading.digest is not None:
            self.map.guard(self.reading.hash, self.bytes[self.reading.hashed :])
        flat, positions = self.reading.flat, None
        if self.kept is not None and self.sound and flat.dtype == "float64" and flat.rows >= LARGE_SLIDE:
            self.map.guard(np.copyto, positions := np.empty_like(self.array), self.array)
        if not self.reading.holds() or self.map.cut:
            return False
        if self.kept is not None:
            self.kept[flat.uri] = _Warm(self) if positions is None else _Positions(positions)
        return True


def source_of(flat: ArrayRef, rows: NDArray[Any] | None, kept: Kept | None, unchecked_before: int) -> Source:
    """Where to copy these `rows` of a file from, or all. The caller closes it.

    The file is checked, unless only some rows are read and it last changed before `unchecked_before`, a time in ns.
    """
    warm = kept.get(flat.uri) if kept else None
    if warm and time.monotonic() < warm.until and (warm.sound or (unchecked_before and rows is not None)):
        return warm
    if flat.size <= SMALL_FILE and (kept is None or rows is None):
        return Source(flat.read())
    reading = Reading(flat)
    try:
        present = _in_memory(reading.file, flat, range(flat.rows) if rows is None else rows)
        if rows is None and present is False:  # the system reads further ahead for a plain read than for a map
            reading.file.close()
            return Source(flat.read())
        keep = kept is not None and present is not False and len(_alive) <= MAX_MAPS
        if rows is None and not (keep and flat.uri in (kept or ())):  # a single pass over whole bags keeps nothing
            return _Streamed(reading, kept if keep else None)
        waits = rows is not None and reading.digest is not None and _may_wait(reading, unchecked_before)
        if waits:
            reading.digest = None
        fresh = _Fresh(reading, not waits, kept if keep else None)
        if keep or (present and reading.digest is not None):
            fresh.load()
        elif reading.digest is not None:
            reading.hash_rest()
        elif rows is not None and not present and sys.platform == "linux":
            _prefetch(reading.file, flat, fresh.array, rows)
    except BaseException:
        reading.file.close()
        raise
    return fresh


def _may_wait(reading: Reading, unchecked_before: int) -> bool:
    """Whether a file shows no sign of being rewritten. A copy that first takes up its full size ends in zeros."""
    flat = reading.flat
    return (
        flat.size > SMALL_FILE
        and reading.stamp[CHANGED] < unchecked_before
        and not was_hashed(flat.uri)
        and os.pread(reading.file.fileno(), 4, flat.size - 4) == b"LANC"
    )


def require_present(flat: ArrayRef, kept: Kept | None) -> None:
    warm = kept.get(flat.uri) if kept else None
    if not (isinstance(warm, _Warm) and time.monotonic() < warm.until and os.access(warm.path, os.F_OK)):
        flat.open().close()


def _in_memory(file: Any, flat: ArrayRef, rows: NDArray[Any] | range) -> bool | None:
    """Judged by a few of the rows. None where the file system cannot tell."""
    try:
        for row in rows[:: -(len(rows) // 4 + 1)]:
            os.preadv(file.fileno(), [bytearray(1)], flat.offset + int(row) * flat.width, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    except (OSError, AttributeError):
        return None
    return True


def _prefetch(file: Any, flat: ArrayRef, array: NDArray[Any], rows: NDArray[Any]) -> None:
    """Ask for the rows all at once, so that they come side by side and without the others."""
    places = np.sort(rows).astype(np.int64) * flat.width + flat.offset
    gaps = np.flatnonzero(np.diff(places) > flat.width + WORTH_SKIPPING)
    starts = places[np.r_[0, gaps + 1]] // mmap.PAGESIZE * mmap.PAGESIZE
    lengths = places[np.r_[gaps, -1]] + flat.width - starts
    if not _advise_all(np.stack([starts + array.ctypes.data - flat.offset, lengths], axis=1)):
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_WILLNEED)


def _advise_all(ranges: NDArray[np.int64]) -> bool:
    """One system call for many ranges of memory, if this kernel has it and lets us."""
    try:
        process = os.pidfd_open(os.getpid())
    except (OSError, AttributeError):
        return False
    parts = (ranges[first : first + _IOV_MAX] for first in range(0, len(ranges), _IOV_MAX))
    calls = ((_SYS_PROCESS_MADVISE, process, part.ctypes.data, len(part), mmap.MADV_WILLNEED, 0) for part in parts)
    advised = all(libc.syscall(*map(ctypes.c_long, call)) >= 0 for call in calls)
    os.close(process)
    return advised
