"""A file's array through a memory map, and whether what was copied from it can be trusted."""

import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilebank.query.bags import page_cache
from tilebank.query.bags.guarded_map import GuardedMap
from tilebank.store.io.flat_arrays import ArrayRef, Reading, bytes_of
from tilebank.store.io.stamps import CHANGED, INODE, stamp_of, was_hashed

MAX_MAPS = 8192  # in one process; the kernel allows about 65,000
SMALL_FILE = 1 << 16  # bytes, up to which reading it all is quicker than mapping it once
KEPT_SECONDS = 60  # then the file is opened again: its pages may have left memory, and the S3 cache notes the use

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


class _KeptMap(Source):
    """A map that is all in place, and is kept between reads."""

    def __init__(self, new_map: "_NewMap") -> None:
        self.array, self.dim, self.map, self.checked = new_map.array, new_map.dim, new_map.map, new_map.checked
        self.uri, self.path, self.stamp = new_map.reading.flat.uri, new_map.reading.file.name, new_map.reading.stamp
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


# The sources that a reader keeps, by URI. A map lives while one of these holds it.
# None marks a file that was read once.
Kept = dict[str, _KeptMap | None]


class _OpenFile(Source):
    reading: Reading

    def close(self) -> None:
        self.reading.file.close()


class _Streamed(_OpenFile):
    """All rows of a file by plain reads. For a single pass that is quicker than a map, by about what the hash costs."""

    def __init__(self, reading: Reading, kept: Kept | None) -> None:
        self.reading, self.kept, self.dim = reading, kept, reading.flat.dim
        self._unhashed: dict[int, NDArray[Any]] = {}  # by their place in the file
        self._spare: list[NDArray[Any]] = []  # fresh memory costs as much as filling it
        self._hashing = threading.Lock()

    def copy(self, rows: NDArray[Any] | None, part: slice, out: NDArray[Any]) -> None:
        reading, ref = self.reading, self.reading.flat
        direct = out.flags.c_contiguous and out.dtype == ref.dtype
        block = out if direct else self._scratch(len(out))
        start = ref.offset + (part.start or 0) * ref.width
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


class _NewMap(_OpenFile):
    """The map of a file that was just opened. If it must be checked, the hash follows the copies."""

    def __init__(self, reading: Reading, checked: bool, kept: Kept | None) -> None:
        ref = reading.flat
        found = GuardedMap(reading.file, ref.size) if kept is None else _shared_map(reading)
        self.reading, self.checked, self.kept, self.map, self.bytes = reading, checked, kept, found, np.asarray(found)
        self.array = np.ndarray((ref.rows, ref.dim), ref.dtype, self.bytes, ref.offset)
        self.dim = ref.dim
        self._hashing = threading.Lock()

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
        if not self.reading.holds() or self.map.cut:
            return False
        if self.kept is not None:
            self.kept[self.reading.flat.uri] = _KeptMap(self)
        return True


def _shared_map(reading: Reading) -> GuardedMap:
    """The file's map that another reader keeps, or else a new one for them to find."""
    key = (reading.flat, reading.stamp[INODE])
    if (found := _alive.get(key)) is None or found.cut:
        found = _alive[key] = GuardedMap(reading.file, reading.flat.size)
    return found


def source_of(ref: ArrayRef, rows: NDArray[Any] | None, kept: Kept | None, unchecked_before: int) -> Source:
    """Where to copy these `rows` of a file from, or all. The caller closes it.

    The file is checked, unless only some rows are read and it last changed before `unchecked_before`, a time in ns.
    """
    held = kept.get(ref.uri) if kept else None
    if held and time.monotonic() < held.until and (held.checked or (unchecked_before and rows is not None)):
        return held
    if ref.size <= SMALL_FILE and (kept is None or rows is None):
        return Source(ref.read())
    reading = Reading(ref)
    try:
        present = page_cache.in_memory(reading.file, ref, range(ref.rows) if rows is None else rows)
        waits = rows is not None and reading.digest is not None and _check_may_wait(reading, unchecked_before)
        if waits:
            reading.digest = None
        if present is False:
            return _from_disk(reading, rows, not waits)
        keep = kept is not None and len(_alive) <= MAX_MAPS
        if rows is None and not (keep and ref.uri in (kept or ())):  # a single pass over whole bags keeps nothing
            return _Streamed(reading, kept if keep else None)
        new_map = _NewMap(reading, not waits, kept if keep else None)
        if keep or (present and reading.digest is not None):
            page_cache.load(new_map.map)
        elif reading.digest is not None:
            reading.hash_rest()
        elif rows is not None and not present and sys.platform == "linux":
            page_cache.prefetch(reading.file, ref, new_map.array, rows)
    except BaseException:
        reading.file.close()
        raise
    return new_map


def _from_disk(reading: Reading, rows: NDArray[Any] | None, checked: bool) -> Source:
    """The source for a file that is not in memory. Only the `rows` are read, unless it must be checked."""
    ref = reading.flat
    new_map = _NewMap(reading, checked, None)
    if rows is not None and reading.digest is None:
        page_cache.prefetch(reading.file, ref, new_map.array, rows)
    elif page_cache.read_in_huge_pages(new_map.map):
        if reading.digest is not None:
            page_cache.drop_scraps(reading.file)
    elif rows is None:
        reading.file.close()
        return Source(ref.read())
    else:
        reading.hash_rest()
    return new_map


def _check_may_wait(reading: Reading, unchecked_before: int) -> bool:
    """Whether a file shows no sign of being rewritten. A copy that first takes up its full size ends in zeros."""
    ref = reading.flat
    return (
        ref.size > SMALL_FILE
        and reading.stamp[CHANGED] < unchecked_before
        and not was_hashed(ref.uri)
        and os.pread(reading.file.fileno(), 4, ref.size - 4) == b"LANC"
    )


def require_present(ref: ArrayRef, kept: Kept | None) -> None:
    """Raise MissingDataError if an array's file is gone."""
    held = kept.get(ref.uri) if kept else None
    if not (held and time.monotonic() < held.until and os.access(held.path, os.F_OK)):
        ref.open().close()
