"""Walking a user's folders, for slides, patches and feature files alike."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tilebank.errors import InputError


class Listing(NamedTuple):
    """What a folder holds, in name order. Take an entry out of `folders`, and the walk does not enter it."""

    path: Path
    folders: list[os.DirEntry[str]]
    files: list[os.DirEntry[str]]


def list_folder(path: Path) -> Listing:
    """A folder's entries, without hidden ones such as the `._` files that macOS leaves on copies."""
    try:
        with os.scandir(path) as found:
            entries = sorted((entry for entry in found if not entry.name.startswith(".")), key=lambda e: e.name)
    except OSError as error:
        raise InputError(f"{path} cannot be listed ({error.strerror}). Check its permissions.") from error
    return Listing(path, [e for e in entries if e.is_dir()], [e for e in entries if not e.is_dir()])


def walk(top: Path, *, once: bool = True) -> Iterator[Listing]:
    """List `top` and every folder below it, following links but never a loop of them.

    A folder that several links lead to is listed `once`, or else under each of its names.
    """
    seen: set[Path] = set()

    def visit(path: Path) -> Iterator[Listing]:
        if (real := path.resolve()) in seen:
            return
        seen.add(real)
        yield (listing := list_folder(path))
        for entry in listing.folders:
            yield from visit(path / entry.name)
        if not once:
            seen.remove(real)

    return visit(top)
