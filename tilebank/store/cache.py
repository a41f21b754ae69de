"""Local copies of an S3 store's files, so that bags can be mapped. The least recently used go first."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tilebank.store.clients import filesystem

_unchecked = float("inf")  # bytes fetched since this process last measured the cache


@cache
def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "tilebank", "stores")
    return Path(os.environ.get("TILEBANK_CACHE", default)).expanduser()


def open_cached(uri: str, size: int) -> Any:
    """Every bag comes through here, so a copy that is at hand costs one open and one stat."""
    store, _, name = uri.rpartition("/files/")
    try:
        file = open(f"{_folder(store)}/{name}", "rb", buffering=0)  # noqa: SIM115, PTH123
    except FileNotFoundError:
        return _fetch(uri, _folder(store) / name)
    if (held := os.fstat(file.fileno())).st_size != size:  # a crash can leave a copy short
        file.close()
        return _fetch(uri, _folder(store) / name)
    if (now := time.time()) - held.st_atime > 60:
        os.utime(file.fileno(), (now, held.st_mtime))
    return file


def _fetch(uri: str, path: Path) -> Any:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    system, key = filesystem(uri)
    with system.open_input_stream(key, compression=None) as remote:
        partial = path.with_name(uuid.uuid4().hex)
        with partial.open("wb") as writer:
            file = partial.open("rb", buffering=0)  # open, it outlives its eviction
            shutil.copyfileobj(remote, writer, 32 << 20)
    with suppress(FileNotFoundError):
        partial.replace(path)
    _make_room(os.fstat(file.fileno()).st_size)
    return file


def copies(store: str) -> list[str]:
    """The names of a store's files that this machine holds."""
    try:
        return os.listdir(_folder(store))
    except FileNotFoundError:
        return []


def drop(store: str, names: Iterable[str]) -> None:
    for name in names:
        (_folder(store) / name).unlink(missing_ok=True)


def clear(store: str) -> None:
    shutil.rmtree(_folder(store), ignore_errors=True)


@cache
def _folder(store: str) -> Path:
    return root() / f"store-{hashlib.blake2b(store.encode(), digest_size=12).hexdigest()}"


def _make_room(fetched: int) -> None:
    global _unchecked
    limit = float(os.environ.get("TILEBANK_CACHE_GB", 50)) * 1e9
    _unchecked += fetched
    if _unchecked < limit / 100:
        return
    _unchecked, used = 0, []
    for path in root().glob("store-*/*"):
        with suppress(FileNotFoundError):
            used.append((path.stat().st_atime, path.stat().st_size, path))
    for _, size, path in sorted(used, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
