"""Which files were found to match their hash, and how to tell that one was rewritten since."""

import os

from tilebank.store.io.clients import is_remote
from tilebank.store.io.marks import key_of, marks

Stamp = tuple[int, int, int, int]  # a plain tuple, as every bag makes two
INODE, SIZE, MODIFIED, CHANGED = range(4)


def stamp_of(uri: str, held: os.stat_result) -> Stamp:
    """The inode, size and times of a file, which change when it is rewritten.

    `cp -p` puts the mtime back, but not the ctime. That of a cached copy changes whenever its use is noted.
    """
    return held.st_ino, held.st_size, held.st_mtime_ns, held.st_mtime_ns if is_remote(uri) else held.st_ctime_ns


def is_sound(uri: str, checksum: str, stamp: Stamp) -> bool:
    """Whether the file was found to match this checksum while it had this stamp."""
    return bool(marks[key_of(uri, checksum, stamp)])


def was_hashed(uri: str) -> bool:
    """Whether the file was ever compared with its hash, whatever the result and whatever it holds now."""
    return bool(marks[key_of(uri)])


def note_hashed(uri: str, checksum: str, stamp: Stamp, sound: bool) -> None:
    """Remember that a file was compared with its checksum, and whether it matched."""
    marks[key_of(uri)] = 1
    if sound:
        marks[key_of(uri, checksum, stamp)] = 1
