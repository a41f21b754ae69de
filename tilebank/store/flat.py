"""Reading a flat page of a data file. Needs NumPy alone, so it is safe in a forked worker."""

from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilebank.errors import MissingDataError
from tilebank.store.cache import open_cached
from tilebank.store.clients import is_remote


class Flat(NamedTuple):
    """Where a (rows, dim) array lies in a file. Small, and holds no open file or credential."""

    uri: str
    size: int
    offset: int
    rows: int
    dim: int
    dtype: str

    def open(self) -> Any:
        """The file, unbuffered, after checking its size. A file on S3 comes through the local cache."""
        try:
            # pathlib would be a tenth of a sampled bag.
            file = open_cached(self.uri, self.size) if is_remote(self.uri) else open(self.uri, "rb", 0)  # noqa: SIM115, PTH123
        except FileNotFoundError:
            raise missing(self.uri) from None
        if file.seek(0, 2) != self.size or self.offset + self.nbytes > self.size:
            file.close()
            raise damaged(self.uri)
        return file

    @property
    def width(self) -> int:
        """The bytes of a row."""
        return self.dim * np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.width

    def read(self) -> NDArray[Any]:
        """The whole array, owned by the caller."""
        return self.read_into(np.empty((self.rows, self.dim), self.dtype))

    def read_into(self, out: NDArray[Any], first: int = 0) -> NDArray[Any]:
        """Fill `out` with the rows from `first` on."""
        with BufferedReader(self.open(), 1) as file:  # which reads on until the array is full
            file.seek(self.offset + first * self.width)
            if file.readinto(out.data) != out.nbytes:
                raise damaged(self.uri)
        return out


def missing(uri: str) -> MissingDataError:
    return MissingDataError(
        f"{uri} is gone: it was erased by forget or gc, or lost. "
        "Select again from the current version, or run `tilebank verify`."
    )


def damaged(uri: str) -> MissingDataError:
    return MissingDataError(f"{uri} is damaged. Run `tilebank verify` to see which slide to ingest again.")
