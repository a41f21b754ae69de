"""The folder in TMPDIR that a query spills to."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = "tilebank-spill-"


@contextmanager
def spill_folder() -> Iterator[str]:
    """A folder that only this user can enter. It goes at the end, or after a kill with the user's next query."""
    _sweep()
    with tempfile.TemporaryDirectory(prefix=_prefix(), ignore_cleanup_errors=True) as folder, _opened(folder) as held:
        with suppress(OSError):  # where nothing can be locked, nothing is swept
            fcntl.flock(held, fcntl.LOCK_SH)
        yield folder


def _prefix() -> str:
    """The start of a spill folder's name. It names the host, since other nodes may not see a lock on a shared disk."""
    return f"{PREFIX}{os.uname().nodename}-{os.getuid()}-"


def _sweep() -> None:
    """Delete the spill folders that this user's killed queries left."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        with suppress(OSError):
            if any(folder.iterdir()) or folder.stat().st_mtime < time.time() - 60:  # a new one is not locked yet
                with _opened(folder) as held:
                    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


@contextmanager
def _opened(folder: str | Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
