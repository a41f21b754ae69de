"""Local copies of an S3 store's files, so that bags can be mapped. The least recently used go first."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from tilebank.store.io.clients import filesystem
from tilebank.store.io.hashing import hash_blocks
from tilebank.store.io.stamps import note_hashed, stamp_of

_unchecked = float("inf")  # bytes fetched since this process last measured the cache


@cache
def root() -> Path:
    """The cache's folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "tilebank", "stores")
    return Path(os.environ.get("TILEBANK_CACHE", default)).expanduser()


def open_cached(uri: str, size: int, checksum: str) -> Any:
    """The open copy of a file, or None if there was none and the one in the bucket is damaged.

    Every bag comes through here, so a copy that is at hand costs one open and one stat.
    """
    store, _, name = uri.rpartition("/files/")
    try:
        file = open(f"{_folder(store)}/{name}", "rb", buffering=0)  # noqa: SIM115, PTH123
    except FileNotFoundError:
        return _fetch(uri, checksum, _folder(store) / name)
    if (held := os.fstat(file.fileno())).st_size != size:  # a crash can leave a copy short
        file.close()
        return _fetch(uri, checksum, _folder(store) / name)
    if (now := time.time_ns()) - held.st_atime_ns > 60e9:
        os.utime(file.fileno(), ns=(now, held.st_mtime_ns))
    return file


def _fetch(uri: str, checksum: str, path: Path) -> Any:
    """Download a file into the cache and return it open, or None if its checksum is wrong."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    system, key = filesystem(uri)
    partial = path.with_name(uuid.uuid4().hex)
    with ExitStack() as unless_kept:
        unless_kept.callback(partial.unlink, missing_ok=True)
        with system.open_input_stream(key, compression=None) as remote, partial.open("wb") as writer:
            file = unless_kept.enter_context(partial.open("rb", buffering=0))  # open, it outlives its eviction
            _, found = hash_blocks(remote.read, 32 << 20, writer.write)
        if found != checksum:
            return None
        held = os.fstat(file.fileno())
        note_hashed(uri, checksum, stamp_of(uri, held), sound=True)
        with suppress(FileNotFoundError):
            partial.replace(path)
        _make_room(held.st_size)
        unless_kept.pop_all()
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
    """Delete the least recently used copies beyond the limit. It looks once for each 1% that is fetched."""
    global _unchecked
    limit = float(os.environ.get("TILEBANK_CACHE_GB", 50)) * 1e9
    _unchecked += fetched
    if _unchecked < limit / 100:
        return
    _unchecked = 0
    used = []
    for path in root().glob("store-*/*"):
        with suppress(FileNotFoundError):
            used.append((path.stat().st_atime, path.stat().st_size, path))
    for _, size, path in sorted(used, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
