"""Starting a store, in a place where commits are atomic."""

import os
import secrets
import tempfile
import time
import uuid
from pathlib import Path

import xxhash

from tilebank.errors import StoreError, listing
from tilebank.store.clients import cause
from tilebank.store.events import encode
from tilebank.store.files import create_output
from tilebank.store.folder import Folder
from tilebank.store.ledger import LANCE_ERRORS, Ledger, exists, refuses_stale_commits
from tilebank.store.records import Commit, Setting


def require_vacant(folder: Folder) -> None:
    """Or a store already."""
    if not folder.remote and Path(folder.root).is_file():
        raise StoreError(f"Cannot create a store at {folder.root}, which is a file. Give a new folder.")
    others = [name for name in folder.names() if name not in ("ledger", "lost+found") and not name.startswith(".")]
    if others and not exists(folder):  # last, since a racer may be creating one
        raise StoreError(f"{folder.root} holds other files ({listing(others, 3)}) and no store. Give a new folder.")


def create_store(folder: Folder) -> None:
    """Any number of processes may race to do it."""
    if exists(folder):
        return
    settings = {"uuid": str(uuid.uuid4()), "secret": secrets.token_hex(16), "oldest": "0"}
    name = uuid.uuid4().hex
    rows = encode([*(Setting(*item) for item in settings.items()), Commit(name, time.time(), name, "create")], 0)
    try:
        require_conditional_writes(folder) if folder.remote else _require_hard_links(folder)
        Ledger(folder).start(0, rows)
    except LANCE_ERRORS as error:
        raise StoreError(
            f"Cannot create a store at {folder.root} ({cause(error)}). Check the path, its permissions and free space."
        ) from error


def require_conditional_writes(folder: Folder) -> None:
    """Tried once for each server that the store is on, since a store can be copied to another."""
    note = f"server-{xxhash.xxh3_64_hexdigest(os.environ.get('AWS_ENDPOINT_URL', '').encode())}"
    if note in folder.names("ledger"):
        return
    if not refuses_stale_commits(Folder(folder.uri(f".probe{uuid.uuid4().hex}"))):
        raise StoreError(
            f"The server of {folder.root} ignores conditional writes (If-None-Match), so racing commits would "
            "overwrite each other. Use a server that supports them, or a folder."
        )
    create_output(folder.uri("ledger", note)).close()


def _require_hard_links(folder: Folder) -> None:
    """Lance claims a version with one."""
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
