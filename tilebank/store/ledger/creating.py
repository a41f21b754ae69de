"""Starting a store, in a place where commits are atomic."""

import os
import secrets
import tempfile
import time
import uuid
from pathlib import Path

import xxhash

from tilebank.errors import StoreError, listing
from tilebank.store.io.clients import cause, endpoint, require_reachable
from tilebank.store.io.files import LANCE_ERRORS
from tilebank.store.io.folder import FILE_NAME, Folder
from tilebank.store.io.permissions import start_permissions
from tilebank.store.ledger.events import encode
from tilebank.store.ledger.heads import read_head
from tilebank.store.ledger.table import Ledger, exists, refuses_stale_commits
from tilebank.store.records import Commit, Setting


def has_remains(folder: Folder) -> bool:
    """Whether a store's data or head is there, whatever has become of its ledger."""
    return bool(read_head(folder)) or any(map(FILE_NAME.fullmatch, folder.names("files")))


def require_vacant(folder: Folder) -> None:
    """Refuse a place that holds anything but a store."""
    if not folder.remote and Path(folder.root).is_file():
        raise StoreError(f"Cannot create a store at {folder.root}, which is a file. Give a new folder.")
    others = [name for name in folder.names() if name not in ("ledger", "lost+found") and not name.startswith(".")]
    if others and not exists(folder):  # last, since a racer may be creating one
        raise StoreError(f"{folder.root} holds other files ({listing(others, 3)}) and no store. Give a new folder.")


def create_store(folder: Folder) -> None:
    """Create an empty store, unless one is there. Any number of processes may race to do it."""
    if exists(folder):
        return
    settings = {"uuid": str(uuid.uuid4()), "secret": secrets.token_hex(16), "oldest": "0"}
    name = uuid.uuid4().hex
    rows = encode([*(Setting(*item) for item in settings.items()), Commit(name, time.time(), name, "create")], 0)
    try:
        prepare(folder)
        Ledger(folder).start(0, rows)
    except LANCE_ERRORS as error:
        require_reachable(folder.root, error)
        raise StoreError(
            f"Cannot create a store at {folder.root} ({cause(error)}). Check the path, its permissions and free space."
        ) from error


def prepare(folder: Folder) -> None:
    """Make a place ready for a ledger, or refuse one where commits would not be atomic."""
    if folder.remote:
        require_conditional_writes(folder)
    else:
        _require_hard_links(folder)
        start_permissions(folder)


def require_conditional_writes(folder: Folder) -> None:
    """Refuse an S3 server on which two racing commits could both succeed.

    Tried once for each server that the store is on, since a store can be copied to another.
    """
    note = f"server-{xxhash.xxh3_64_hexdigest(endpoint().encode())}"
    if note in folder.names("ledger"):
        return
    if not refuses_stale_commits(Folder(folder.uri(f".probe{uuid.uuid4().hex}"))):
        raise StoreError(
            f"The server of {folder.root} ignores conditional writes (If-None-Match), so racing commits would "
            "overwrite each other. Use a server that supports them, or a folder."
        )
    folder.write("ledger", note)


def _require_hard_links(folder: Folder) -> None:
    """Refuse a file system without hard links, since Lance claims a version with one."""
    Path(folder.root).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.root, prefix=".probe") as place:
        Path(place, "a").touch()
        try:
            os.link(Path(place, "a"), Path(place, "b"))
        except OSError as error:
            raise StoreError(
                f"The file system of {folder.root} has no hard links ({error.strerror}), so commits would not be "
                "atomic. Create the store on another one; a finished store can be copied anywhere and read."
            ) from error
