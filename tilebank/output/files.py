"""Writing a file whole or not at all, so that a failure leaves what was there, and one that exists can be trusted.

Work in progress lies in a hidden folder, which its writer keeps locked. So the next writer can tell what a killed one
has left, and delete it.
"""

import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from tilebank.stopping import clean_ups

PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial|\.partial\w{8}")  # the second is an export's of release 0.2.0
LOCK = ".lock"  # holds the machine's name once it is locked
ABANDONED_SECONDS = 86_400  # untouched for so long, where a lock cannot tell

_next_sweep: dict[Path, float] = {}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a hidden path, which replaces `path` when the block ends.

    A link at `path` is not followed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_in(path.parent) as scratch:
        part = scratch / "partial"
        yield part
        with part.open("rb") as file:
            os.fsync(file.fileno())
        part.replace(path)


def write_file(path: Path, content: bytes) -> None:
    """Write a file whole or not at all."""
    with replacing(path) as part:
        part.write_bytes(content)


@contextmanager
def scratch_in(folder: Path, mode: int = 0o777) -> Iterator[Path]:
    """Make a hidden folder, which is deleted when the block ends or the command is stopped.

    After a kill, the next call for the same `folder` deletes it.
    """
    _sweep(folder)
    scratch = _hidden_in(folder.absolute())
    remove = partial(_remove, scratch)
    with ExitStack() as stack:
        clean_ups.add(remove)
        stack.callback(clean_ups.discard, remove)
        stack.callback(remove)
        try:
            scratch.mkdir(mode)
        except OSError as error:
            error.filename = str(folder)  # the name that the user knows
            raise
        lock = stack.enter_context((scratch / LOCK).open("xb", buffering=0))
        with suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(_machine())
        yield scratch


@contextmanager
def own_temporary_folder() -> Iterator[None]:
    """Make a private scratch folder the place for this process's temporary files, those of libraries included."""
    usual = os.environ.get("TMPDIR") or "/tmp"
    with ExitStack() as stack:
        with suppress(OSError):  # most commands then do without
            os.environ["TMPDIR"] = str(stack.enter_context(scratch_in(Path(usual), 0o700)))
            stack.callback(os.environ.update, TMPDIR=usual)
        yield


def remove_unlocked(folder: Path) -> None:
    """Delete all work in progress that no lock protects, for a writer that must have the folder to itself."""
    for name in filter(PARTIAL.fullmatch, os.listdir(folder)):
        if _last_owner(folder / name) is not None:
            _remove(folder / name)


def _sweep(folder: Path) -> None:
    """Delete what killed writers left. Many writes into one large folder do not each list it."""
    if (began := time.monotonic()) < _next_sweep.get(folder, 0):
        return
    names: list[str] = []
    with suppress(OSError):
        names = os.listdir(folder)
    for name in filter(PARTIAL.fullmatch, names):
        with suppress(OSError):
            # Some file systems keep each machine's locks apart.
            owner = _last_owner(folder / name)
            if owner == _machine() or (owner is not None and _seconds_untouched(folder / name) > ABANDONED_SECONDS):
                _remove(folder / name)
    if len(names) > 100:
        _next_sweep[folder] = began + 100 * (time.monotonic() - began)


def _last_owner(scratch: Path) -> bytes | None:
    """The machine that held the lock, which may be unknown, or None while it is held."""
    try:
        with open(os.open(scratch / LOCK, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as lock:  # noqa: PTH123
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return lock.read(256)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def _seconds_untouched(scratch: Path) -> float:
    return time.time() - max(path.lstat().st_mtime for path in [scratch, *scratch.glob("*")])


def _remove(scratch: Path) -> None:
    """Delete a scratch folder.

    It is moved away first, so that a writer that is still at work fails, and cannot finish with files missing.
    """
    with suppress(OSError):
        moved = scratch.rename(_hidden_in(scratch.parent))
        shutil.rmtree(moved, ignore_errors=True)
        moved.unlink(missing_ok=True)  # release 0.2.0 left plain files


def _hidden_in(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}.partial"


def _machine() -> bytes:
    return os.fsencode(os.uname().nodename or "?")
