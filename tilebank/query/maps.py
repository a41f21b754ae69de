"""Memory maps that hold no file descriptor, as those of Python's `mmap` do, so that thousands can be kept."""

import ctypes
import errno
import mmap
import os
import sys
import time
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilebank.store.flat import Flat, damaged

MOST_MAPS = 8192  # in one process; the kernel allows about 65,000
SMALL_FILE = 1 << 16  # bytes, up to which reading it all is quicker than mapping it once
WORTH_SKIPPING = 1 << 12  # bytes between two rows, from which a disk is asked for each on its own
KEPT_SECONDS = 60  # then the file is opened again: its pages may have left memory, and the S3 cache notes the use
_MADV_POPULATE_READ, _SYS_PROCESS_MADVISE, _IOV_MAX = 22, 440, 1024

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_alive: "weakref.WeakValueDictionary[tuple[Flat, int], NDArray[Any]]" = weakref.WeakValueDictionary()


class _Map:
    def __init__(self, descriptor: int, flat: Flat) -> None:
        address = _libc.mmap(None, flat.size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), flat.uri)
        weakref.finalize(self, _libc.munmap, address, flat.size).atexit = False
        shape, data = (flat.rows, flat.dim), (address + flat.offset, True)
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": np.dtype(flat.dtype).str, "data": data}


class _Warm(NamedTuple):
    array: NDArray[Any]
    path: str
    until: float


Kept = dict[str, _Warm | None]  # maps live while one of these holds them; None marks a file that was read once


def mapped(flat: Flat, rows: NDArray[Any] | None, kept: Kept | None) -> tuple[NDArray[Any], bool]:
    """A file's array, and whether it is all in place. Otherwise any `rows` are on their way.

    An erased or shortened file is an error, also if its map was kept.
    """
    if warm := _current(flat, kept):
        return warm.array, True
    if flat.size <= SMALL_FILE and (kept is None or rows is None):
        return flat.read(), True
    with flat.open() as file:
        present = _in_memory(file, flat, range(flat.rows) if rows is None else rows)
        if rows is None and present is False:  # the system reads further ahead for a plain read than for a map
            return flat.read(), True
        key = flat, os.fstat(file.fileno()).st_ino
        if (array := _alive.get(key)) is None:
            array = _alive[key] = np.asarray(_Map(file.fileno(), flat))
        if kept is not None and present is not False and len(_alive) <= MOST_MAPS:
            if rows is not None or flat.uri in kept:
                kept[flat.uri] = _Warm(loaded(array, flat), file.name, time.monotonic() + KEPT_SECONDS)
                return array, True
            kept[flat.uri] = None  # a single pass over whole bags keeps nothing
        if rows is not None and not present and sys.platform == "linux":
            _prefetch(file, flat, array, rows)
    return array, False


def require_present(flat: Flat, kept: Kept | None) -> None:
    if not _current(flat, kept):
        flat.open().close()


def _current(flat: Flat, kept: Kept | None) -> _Warm | None:
    try:
        warm = kept.get(flat.uri) if kept else None
        return warm if warm and time.monotonic() < warm.until and os.stat(warm.path).st_size == flat.size else None  # noqa: PTH116
    except OSError:
        return None


def loaded(run: NDArray[Any], flat: Flat) -> NDArray[Any]:
    """Bring in a run of mapped rows with one call. A disk that fails is then an error here, and no signal later."""
    start, slack = run.ctypes.data, run.ctypes.data % mmap.PAGESIZE
    failed = sys.platform == "linux" and _libc.madvise(start - slack, run.nbytes + slack, _MADV_POPULATE_READ)
    if failed and ctypes.get_errno() == errno.EFAULT:
        raise damaged(flat.uri, flat.slide)
    return run


def _in_memory(file: Any, flat: Flat, rows: NDArray[Any] | range) -> bool | None:
    """Judged by a few of the rows. None where the file system cannot tell."""
    try:
        for row in rows[:: -(len(rows) // 4 + 1)]:
            os.preadv(file.fileno(), [bytearray(1)], flat.offset + int(row) * flat.width, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    except (OSError, AttributeError):
        return None
    return True


def _prefetch(file: Any, flat: Flat, array: NDArray[Any], rows: NDArray[Any]) -> None:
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
    advised = all(_libc.syscall(*map(ctypes.c_long, call)) >= 0 for call in calls)
    os.close(process)
    return advised
