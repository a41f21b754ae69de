"""Asking what the system's page cache holds of a file, and telling it what to read."""

import ctypes
import mmap
import os
import platform
import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilebank.query.bags.guarded_map import GuardedMap, libc
from tilebank.store.io.flat_arrays import ArrayRef

WORTH_SKIPPING = 1 << 12  # bytes between two rows, from which a disk is asked for each on its own
_MADV_HUGEPAGE = 14
_MADV_POPULATE_READ = 22
_SYS_PROCESS_MADVISE = 440
_IOV_MAX = 1024
# Before, a map was read ahead less far than a plain read, whatever it was advised.
_READS_HUGE_PAGES = sys.platform == "linux" and [*map(int, re.findall(r"\d+", platform.release())[:2])] >= [5, 18]


def read_in_huge_pages(mapped: GuardedMap) -> bool:
    """Have what is missing of a file read 2 MB at a time. Returns whether this system can.

    The cache keeps such a piece whole, and mapping it again takes one fault where small pages take 32. That decides
    the speed of every later sample of a file that does not stay mapped.
    """
    return _READS_HUGE_PAGES and libc.madvise(mapped.address, mapped.size, _MADV_HUGEPAGE) == 0


def drop_scraps(file: Any) -> None:
    """Drop the few cached pages of a file that is about to be read whole: they would split its reads and huge pages."""
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(mapped: GuardedMap) -> None:
    """Bring in the whole file with one call."""
    if sys.platform == "linux":
        read_in_huge_pages(mapped)
        libc.madvise(mapped.address, mapped.size, _MADV_POPULATE_READ)


def in_memory(file: Any, ref: ArrayRef, rows: NDArray[Any] | range) -> bool | None:
    """Whether rows are in the page cache, judged by a few of them. None where the file system cannot tell."""
    descriptor, width, scrap = file.fileno(), ref.width, [bytearray(1)]
    try:
        for place in range(len(rows) - 1, -1, -(len(rows) // 4 + 1)):
            os.preadv(descriptor, scrap, ref.offset + int(rows[place]) * width, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    except (OSError, AttributeError):
        return None
    return True


def prefetch(file: Any, ref: ArrayRef, array: NDArray[Any], rows: NDArray[Any]) -> None:
    """Ask for the rows all at once, so that they come side by side and without the others."""
    places = np.sort(rows).astype(np.int64) * ref.width + ref.offset
    gaps = np.flatnonzero(np.diff(places) > ref.width + WORTH_SKIPPING)
    starts = places[np.r_[0, gaps + 1]] // mmap.PAGESIZE * mmap.PAGESIZE
    lengths = places[np.r_[gaps, -1]] + ref.width - starts
    if not _advise_all(np.stack([starts + array.ctypes.data - ref.offset, lengths], axis=1)):
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_WILLNEED)


def _advise_all(ranges: NDArray[np.int64]) -> bool:
    """Ask for many ranges of memory with one system call. Returns whether this kernel has it and lets us."""
    try:
        process = os.pidfd_open(os.getpid())
    except (OSError, AttributeError):
        return False
    parts = (ranges[first : first + _IOV_MAX] for first in range(0, len(ranges), _IOV_MAX))
    calls = ((_SYS_PROCESS_MADVISE, process, part.ctypes.data, len(part), mmap.MADV_WILLNEED, 0) for part in parts)
    advised = all(libc.syscall(*map(ctypes.c_long, call)) >= 0 for call in calls)
    os.close(process)
    return advised
