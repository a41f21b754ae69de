"""New files take their permissions and group from the store, so that no writer's umask locks the others out.

Lance creates files under the process's umask, which other threads share. So each is put right afterwards.
"""

import os
import shutil
import stat
import struct
import uuid
from contextlib import suppress
from pathlib import Path

from tilebank.store.io.folder import Folder


def start_permissions(folder: Folder) -> None:
    """Create `ledger/`, whose permissions all else follows: the umask's, and the group's if the folder is a group's."""
    root = Path(folder.root)
    ledger = Path(folder.uri("ledger"))
    root.mkdir(parents=True, exist_ok=True)
    try:
        ledger.mkdir()
    except FileExistsError:
        return
    if root.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP:
        with suppress(OSError):
            os.chown(ledger, -1, root.stat().st_gid)
            ledger.chmod(ledger.stat().st_mode | stat.S_IRWXG)


def start_permissions_like(folder: Folder, source: Folder) -> None:
    """Create `ledger/` for a backup, open to nobody who cannot read its store."""
    root = Path(folder.root)
    ledger = Path(folder.uri("ledger"))
    if ledger.exists():
        return
    home = Path(source.root).stat()
    wanted = Path(source.uri("ledger")).stat()
    for place in (ledger,) if root.exists() else (root, ledger):
        place.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        with suppress(OSError):
            os.chown(place, -1, wanted.st_gid)
        mode = (home.st_mode & wanted.st_mode & 0o2775) | stat.S_IRWXU
        if not place.stat().st_gid == wanted.st_gid == home.st_gid:  # another group gets what everyone gets
            mode = (mode & ~stat.S_IRWXG) | (mode & stat.S_IRWXO) << 3
        with suppress(OSError):
            place.chmod(mode)


def permit(folder: Folder, uri: str) -> bool:
    """Give a file or folder of the store the store's permissions. Returns whether it had others."""
    if folder.remote:
        return False
    try:
        wanted = Path(folder.uri("ledger")).stat()
        held = os.lstat(uri)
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
    """Give everything below a folder of the store the store's permissions."""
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
        for child in children:
            _pass_on_permissions(staged / child)
        staged.rename(path)
    except OSError:
        shutil.rmtree(staged, ignore_errors=True)
        if not path.is_dir():  # or else a rival has made it
            raise


def _pass_on_permissions(path: Path) -> None:
    """Have the system give a folder's new files its permissions and group, where it has access control lists.

    A manifest is then never unreadable, not even if its writer is killed before it can put it right.
    """
    name = "system.posix_acl_default"
    mode = path.stat().st_mode
    entries = [(0x01, mode >> 6 & 7), (0x04, mode >> 3 & 7), (0x20, mode & 7)]  # owner, group, others
    with suppress(OSError, AttributeError):
        if name not in os.listxattr(path):  # an administrator's own list stays
            os.setxattr(path, name, struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *e, -1) for e in entries))
