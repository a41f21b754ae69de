"""Unpacking an archive of feature files into a scratch folder."""

import errno
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tilebank.errors import InputError, count, listing
from tilebank.ingest.importers.formats.features import require_credible_size
from tilebank.ingest.patches.sources import tidy_path
from tilebank.output.progress import log, progress

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
MIN_BYTES = 4096  # what an entry costs on a disk, however empty
_BLOCK = 1 << 20


class _Member(NamedTuple):
    name: str
    size: int
    is_folder: bool
    open: Callable[[], Any] | None  # None for all but a plain file


def unpack(archive: Path, folder: Path) -> None:
    """Write an archive's plain files under `folder`, and nothing anywhere else."""
    total = 0
    links = []
    folder.mkdir(parents=True)
    for member in progress(_zip(archive) if archive.suffix.lower() == ".zip" else _tar(archive), unit="file"):
        total += max(member.size, MIN_BYTES)
        require_credible_size(archive, total)
        parts = tidy_path(member.name).split("/")
        if ".." in parts:
            raise InputError(f"Its entry {member.name!r} leads out of the archive. Pack the files again without `..`.")
        if member.open:
            _write(member.open, folder.joinpath(*parts))
        elif not member.is_folder:
            links.append(tidy_path(member.name))
    if links:
        log.warning(f"Passing over {count(len(links), 'link')} in {archive}: {listing(links, 3)}.")


def digest(path: Path) -> str:
    """A hash of a file or a folder. Dates in an archive are often all the same, and tell no change."""
    content = xxhash.xxh3_128()
    for file in filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path]):
        with file.open("rb") as stream:
            while block := stream.read(_BLOCK):
                content.update(block)
    return content.hexdigest()


def _write(opener: Callable[[], Any], target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with opener() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, _BLOCK)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise InputError("There is no room to unpack it. Set TMPDIR to a folder on a larger disk.") from error
        raise


def _zip(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        require_credible_size(path, sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.infolist():
            if entry.flag_bits & 1:
                raise InputError("It is locked with a password. Unpack it, and give the folder.")
            is_folder = tidy_path(entry.filename).endswith("/")
            is_file = not is_folder and not stat.S_ISLNK(entry.external_attr >> 16)
            yield _Member(entry.filename, entry.file_size, is_folder, partial(archive.open, entry) if is_file else None)


def _tar(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for entry in archive:
            opener = partial(archive.extractfile, entry) if entry.isfile() else None
            yield _Member(entry.name, entry.size, entry.isdir(), opener)
        _require_end(path, archive.fileobj, archive.offset)


def _require_end(path: Path, stream: Any, offset: int) -> None:
    """tarfile takes a damaged header for the end, and stops before gzip's checksum."""
    stream.seek(offset)
    while (block := stream.read(_BLOCK)) and not block.strip(b"\0"):
        require_credible_size(path, stream.tell())
    if block or stream.tell() == offset:
        raise InputError("It is cut short or damaged, so some of its files are missing. Copy it again.")
