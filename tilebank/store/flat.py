"""Reading a flat page of a data file. Needs NumPy alone, so it is safe in a forked worker."""

import os
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilebank.errors import MissingDataError
from tilebank.store.cache import open_cached
from tilebank.store.clients import is_remote

LOCATION = ("cohort", "slide_id", "file", "size", "checksum", "offset", "rows")  # what `Snapshot.locate` needs
BLOCK = 1 << 20

_sound: dict[str, tuple[int, int]] = {}  # the files that this process has checked, with their inode and mtime then


class Flat(NamedTuple):
    """Where a (rows, dim) array lies in a file. Small, and holds no open file or credential."""

    uri: str
    size: int
    offset: int
    rows: int
    dim: int
    dtype: str
    checksum: str
    slide: str  # cohort/slide_id, for errors

    def open(self) -> Any:
        """The file, unbuffered, after checking its size. A file on S3 comes through the local cache."""
        try:
            # pathlib would be a tenth of a sampled bag.
            file = open_cached(self.uri, self.size) if is_remote(self.uri) else open(self.uri, "rb", 0)  # noqa: SIM115, PTH123
        except FileNotFoundError:
            raise missing(self.uri, self.slide) from None
        if file.seek(0, 2) != self.size or self.offset + self.nbytes > self.size:
            file.close()
            raise damaged(self.uri, self.slide)
        return file

    def check(self) -> None:
        """Refuse the file unless its hash is as recorded. A process does that once, unless the file is replaced."""
        with self.open() as file:
            held = os.fstat(file.fileno())
            if _sound.get(self.uri) == (held.st_ino, held.st_mtime_ns):
                return
            digest = xxhash.xxh3_128()
            file.seek(0)
            while block := file.read(BLOCK):
                digest.update(block)
        if digest.hexdigest() != self.checksum:
            raise damaged(self.uri, self.slide)
        _sound[self.uri] = held.st_ino, held.st_mtime_ns

    @property
    def width(self) -> int:
        """The bytes of a row."""
        return self.dim * np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.width

    def read(self) -> NDArray[Any]:
        """The whole array, checked, and owned by the caller."""
        self.check()
        return self.read_into(np.empty((self.rows, self.dim), self.dtype))

    def read_into(self, out: NDArray[Any], first: int = 0) -> NDArray[Any]:
        """Fill `out` with the rows from `first` on."""
        with BufferedReader(self.open(), 1) as file:  # which reads on until the array is full
            file.seek(self.offset + first * self.width)
            if file.readinto(out.data) != out.nbytes:
                raise damaged(self.uri, self.slide)
        return out


def missing(uri: str, slide: str) -> MissingDataError:
    return MissingDataError(
        f"A file of slide {slide} is gone ({uri}): it was erased by forget or gc, or lost. "
        "Select again from the current version, or run `tilebank verify`."
    )


def damaged(uri: str, slide: str) -> MissingDataError:
    return MissingDataError(
        f"A file of slide {slide} is damaged ({uri}). Run `tilebank repair`, or `tilebank verify` and ingest it again."
    )
