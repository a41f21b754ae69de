"""New files take their permissions and group from the store, so that no writer's umask locks the others out.

Lance creates files under the process's umask, which other threads share. So each is put right afterwards.
"""

import os
import shutil
import stat
import uuid
from contextlib import suppress
from pathlib import Path

from tilebank.store.folder import Folder


def start_permissions(folder: Folder) -> None:
    """Create `ledger/`, whose permissions all else follows: the umask's, and the group's if the folder is a group's."""
    root, ledger = Path(folder.root), Path(folder.uri("ledger"))
    root.mkdir(parents=True, exist_ok=True)
    ledger.mkdir(exist_ok=True)
    if root.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP:
        with suppress(OSError):
            os.chown(ledger, -1, root.stat().st_gid)
            ledger.chmod(ledger.stat().st_mode | stat.S_IRWXG)


def permit(folder: Folder, uri: str) -> bool:
    """Give a file or folder of the store the store's permissions. Returns whether it had others."""
    if folder.remote:
        return False
    try:
        wanted, held = Path(folder.uri("ledger")).stat(), os.lstat(uri)
    except OSError:
        return False
    mode = wanted.st_mode & (0o2777 if stat.S_ISDIR(held.st_mode) else 0o666)
    owner = wanted.st_uid if os.geteuid() == 0 else held.st_uid  # what root writes must not shut the owner out
    same = (stat.S_IMODE(held.st_mode), held.st_uid, held.st_gid) == (mode, owner, wanted.st_gid)
    if same or stat.S_ISLNK(held.st_mode):
        return False
    # It may be another member's, or on a file system without owners.
    with suppress(OSError):
        os.chown(uri, owner, wanted.st_gid, follow_symlinks=False)
    with suppress(OSError):
        Path(uri).chmod(mode)
    return True


def permit_tree(folder: Folder, *parts: object) -> None:
    """The same for everything below a folder of the store."""
    if folder.remote:
        return
    for place, folders, files in os.walk(folder.uri(*parts)):
        for name in (*folders, *files):
            permit(folder, f"{place}/{name}")


def make_folder(folder: Folder, *parts: object, children: tuple[str, ...] = ()) -> None:
    """Create a folder of the store and its `children`. They appear at once, with the store's permissions."""
    path = Path(folder.uri(*parts))
    if folder.remote or path.is_dir():
        return
    staged = path.with_name(f".{uuid.uuid4().hex}")
    try:
        for place in (staged, *(staged / child for child in children)):
            place.mkdir()
            permit(folder, str(place))
        staged.rename(path)
    except OSError:
        shutil.rmtree(staged, ignore_errors=True)
        if not path.is_dir():  # or else a rival has made it
            raise
