"""Reading a flat page of a data file. Needs NumPy alone, so it is safe in a forked worker."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilebank.errors import MissingDataError
from tilebank.store.io import cache
from tilebank.store.io.clients import is_remote
from tilebank.store.io.stamps import SIZE, Stamp, is_sound, note_hashed, stamp_of

LOCATION = ("cohort", "slide_id", "file", "size", "checksum", "offset", "rows")  # what `Snapshot.locate` needs
BLOCK = 1 << 20
TRIES = 3  # of a read: a file may have been copied anew meanwhile, and a damaged cached copy is fetched again


class ArrayRef(NamedTuple):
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
            if is_remote(self.uri):
                file = cache.open_cached(self.uri, self.size, self.checksum)
            else:
                file = open(self.uri, "rb", 0)  # noqa: SIM115, PTH123 (pathlib would be a tenth of a sampled bag)
        except FileNotFoundError:
            raise missing(self.uri, self.slide) from None
        if file is None:
            raise damaged(self.uri, self.slide)
        if file.seek(0, 2) != self.size or self.offset + self.nbytes > self.size:
            file.close()
            raise damaged(self.uri, self.slide)
        return file

    def check(self) -> None:
        """Refuse the file unless its hash is as recorded. A process does that once, unless the file is rewritten."""
        self._until_it_holds(Reading.hash_rest)

    def sound_stamp(self) -> Stamp | None:
        """A local file's stamp, if it was checked and has not changed since."""
        with suppress(OSError):
            stamp = stamp_of(self.uri, os.stat(self.uri))  # noqa: PTH116
            if is_sound(self.uri, self.checksum, stamp):
                return stamp
        return None

    @property
    def width(self) -> int:
        """The bytes of a row."""
        return self.dim * np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.width

    def read(self) -> NDArray[Any]:
        """The whole array, checked, and owned by the caller."""
        out = np.empty((self.rows, self.dim), self.dtype)
        self._until_it_holds(lambda reading: reading.fill_and_hash(bytes_of(out), self.offset))
        return out

    def read_rows(self, rows: Iterable[int]) -> NDArray[Any]:
        """Read a few rows, after checking the whole file."""
        starts = [self.offset + int(row) * self.width for row in rows]
        parts = list[bytes]()

        def read(reading: Reading) -> None:
            parts[:] = [os.pread(reading.file.fileno(), self.width, start) for start in starts]

        self._until_it_holds(read)
        return np.frombuffer(b"".join(parts), self.dtype).reshape(-1, self.dim)

    def _until_it_holds(self, read: "Callable[[Reading], None]") -> None:
        """Run `read` until the file proves sound and unchanged, or raise after `TRIES`."""
        for _ in range(TRIES):
            reading = Reading(self)
            with reading.file:
                read(reading)
                if reading.holds():
                    return
        raise damaged(self.uri, self.slide)

    def read_into(self, out: NDArray[Any], first: int = 0) -> NDArray[Any]:
        """Fill `out` with the rows from `first` on. The hash is not checked."""
        with BufferedReader(self.open(), 1) as file:  # which reads on until the array is full
            file.seek(self.offset + first * self.width)
            if file.readinto(out.data) != out.nbytes:
                raise damaged(self.uri, self.slide)
        return out


class Reading:
    """One read of a file, which the caller closes. Its bytes count only if `holds` says so afterwards.

    There is a `digest` if the file has yet to be checked. It has taken in the first `hashed` bytes.
    """

    def __init__(self, flat: ArrayRef) -> None:
        self.flat = flat
        self.file = flat.open()
        self.hashed = 0
        self.short = False
        self.stamp = stamp_of(flat.uri, os.fstat(self.file.fileno()))
        self.digest = None if is_sound(flat.uri, flat.checksum, self.stamp) else xxhash.xxh3_128()

    def hash(self, block: Any) -> None:
        """Add the file's next block to the digest, if it is being checked."""
        if self.digest is not None:
            self.digest.update(block)
            self.hashed += len(block)

    def fill(self, out: memoryview, start: int) -> None:
        """Fill `out` with the file's bytes from `start` on, and note if it ends too soon."""
        while len(out) and (read := os.preadv(self.file.fileno(), [out], start)):
            out = out[read:]
            start = start + read
        if len(out):
            self.short = True

    def fill_and_hash(self, out: memoryview, start: int) -> None:
        """Fill `out` from `start` on, and hash each block while it is in the processor's cache."""
        self._hash_to(start)
        for done in range(0, len(out), BLOCK):
            block = out[done : done + BLOCK]
            self.fill(block, start + done)
            self.hash(block)

    def hash_rest(self) -> None:
        self._hash_to(self.flat.size)

    def _hash_to(self, end: int) -> None:
        if self.digest is not None and self.hashed < end:
            block = np.empty(min(BLOCK, end - self.hashed), np.uint8).data
            while read := os.preadv(self.file.fileno(), [block[: end - self.hashed]], self.hashed):
                self.hash(block[:read])

    def holds(self) -> bool:
        """Whether the file stayed as it was, and has the right hash if that was in doubt."""
        flat = self.flat
        self.hash_rest()
        now = stamp_of(flat.uri, os.fstat(self.file.fileno()))
        if self.short or now != self.stamp or now[SIZE] != flat.size:
            return False
        if self.digest is None:
            return True
        sound = self.digest.hexdigest() == flat.checksum
        note_hashed(flat.uri, flat.checksum, self.stamp, sound)
        if not sound and is_remote(flat.uri):
            store, _, name = flat.uri.rpartition("/files/")
            cache.drop(store, [name])
        return sound


def bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def missing(uri: str, slide: str) -> MissingDataError:
    """The error for a data file that is gone."""
    return MissingDataError(
        f"A file of slide {slide} is gone ({uri}): it was erased by forget or gc, or lost. "
        "Select again from the current version, or run `tilebank verify`."
    )


def damaged(uri: str, slide: str) -> MissingDataError:
    """The error for a data file that is not as it was written."""
    return MissingDataError(
        f"A file of slide {slide} is damaged ({uri}). Run `tilebank repair`, or `tilebank verify` and ingest it again."
    )
