"""Running a command under `ulimit -v` or `ulimit -d`, which count the memory that is reserved, used or not."""

import os
import re
import resource
import signal
import sys
from contextlib import suppress

from tilebank.errors import TilebankError
from tilebank.stopping import TERMINATING, end_with_parent

LIMITS = {"-v": (resource.RLIMIT_AS, 1.5e9), "-d": (resource.RLIMIT_DATA, 0.5e9)}  # and the least that can work
NO_MEMORY = re.compile(
    "(can't|cannot|failed to|unable to) allocate|failed to map segment|cannot map zero-fill|bad_alloc|out of memory"
    "|(start|spawn|launch|create)[^:]* thread|ThreadPoolBuildError|MemoryError"
    "|without (exception set|setting an exception)",  # native code that got no memory, and did not say so
    re.IGNORECASE,
)
_M_ARENA_MAX = -8


def limits() -> dict[str, int]:
    """The memory ulimits that are set, in bytes by flag."""
    found = {flag: resource.getrlimit(kind)[0] for flag, (kind, _) in LIMITS.items()}
    return {flag: limit for flag, limit in found.items() if limit != resource.RLIM_INFINITY}


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error comes from a lack of memory. Each library has its own words for it."""
    if isinstance(error, TilebankError):
        return False
    return isinstance(error, MemoryError) or bool(limits() and NO_MEMORY.search(str(error)))


def out_of_memory() -> str:
    """The message for a lack of memory, which names any ulimit."""
    named = " and ".join(f"{limit / 1e9:.1f} GB (ulimit {flag})" for flag, limit in limits().items())
    if not named:
        return "There is not enough memory. Select less, or give the job more."
    return (
        f"There is not enough memory under the limit of {named}, which counts libraries too. Raise it, or select less."
    )


def prepare() -> None:
    """Under a limit, make the allocators reserve little. Call it before any library is loaded."""
    if not (found := limits()) or sys.platform != "linux":
        return
    import ctypes

    if any(limit < LIMITS[flag][1] for flag, limit in found.items()):
        raise TilebankError(out_of_memory())
    os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "32MiB")  # Arrow and DataFusion would take a GB each
    arenas = os.environ.setdefault("MALLOC_ARENA_MAX", "2")  # and the C library 64 MB for each thread
    with suppress(AttributeError, ValueError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, int(arenas))
    _go_on_in_a_child()


def _go_on_in_a_child() -> None:
    """Fork, and return only in the child. Native code aborts when it gets no memory, so the parent stays to say why."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a launcher may leave it ignored, and the status would be lost
    if not (child := os.fork()):
        end_with_parent()
        return
    for number in signal.SIGINT, *TERMINATING:
        signal.signal(number, lambda received, _: os.kill(child, received))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status in (-signal.SIGABRT, -signal.SIGSEGV, 127):  # the last is the dynamic loader's
        os.write(2, f"Error: The command crashed, most likely for this reason. {out_of_memory()}\n".encode())
        status = 1
    os._exit(status if status >= 0 else 128 - status)
