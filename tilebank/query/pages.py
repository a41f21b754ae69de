"""Copying rows out of data files. Needs NumPy alone and keeps no file open, so it is safe in any worker."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilebank.query.maps import Kept, loaded, mapped
from tilebank.query.threads import side_by_side
from tilebank.store.flat import Flat

Array = NDArray[Any]

JOB_BYTES = 1 << 21  # of a large piece, which one thread fills while they are in the processor's cache


class Page(NamedTuple):
    """Some rows of a file's array, or for None all of them."""

    flat: Flat
    rows: Array | None = None

    @staticmethod
    def compact(rows: Array, total: int) -> Array | None:
        return None if np.array_equal(rows, np.arange(total)) else rows.astype(np.min_scalar_type(total))

    def only(self, rows: Array) -> "Page":
        return Page(self.flat, self.compact(rows if self.rows is None else self.rows[rows], self.flat.rows))

    def read_into(self, out: Array, rows: Array | None, kept: Kept | None = None) -> None:
        self.copier(rows, kept)(slice(None), out)

    def copier(self, rows: Array | None, kept: Kept | None) -> Callable[[slice, Array], None]:
        """Open the file. The result copies a part of these `rows`, or of all, into an array."""
        if self.rows is not None:
            rows = self.rows if rows is None else self.rows[rows]
        array, in_place = mapped(self.flat, rows, kept)

        def copy(part: slice, out: Array) -> None:
            if rows is None:
                out[:] = array[part] if in_place else loaded(array[part], self.flat)
            elif out.flags.c_contiguous and out.dtype == array.dtype:
                array.take(rows[part], 0, out, "clip")  # any other mode copies twice
            else:
                out[:] = array.take(rows[part], 0)

        return copy


class Piece(NamedTuple):
    """One slide's tiles: their positions, and each model's vectors in the same order."""

    cohort: str
    patient_id: str
    slide_id: str
    grid: str
    xy: Page
    vectors: Sequence[Page]

    @property
    def tiles(self) -> int:
        return self.xy.flat.rows if self.xy.rows is None else len(self.xy.rows)

    def only(self, rows: Array) -> "Piece":
        return self._replace(xy=self.xy.only(rows), vectors=[page.only(rows) for page in self.vectors])

    def read_into(self, out: Array, rows: Array | None, kept: Kept | None = None) -> None:
        """Concatenate the models' vectors. Threads share a large piece."""
        if len(self.vectors) == 1 and out.nbytes <= JOB_BYTES:
            return self.vectors[0].read_into(out, rows, kept)
        copiers = [(page.copier(rows, kept), page.flat.dim) for page in self.vectors]

        def copy(part: slice) -> None:
            start = 0
            for copier, dim in copiers:
                copier(part, out[part, start : start + dim])
                start += dim

        step = 1 + JOB_BYTES // out[0].nbytes
        side_by_side([partial(copy, slice(start, start + step)) for start in range(0, len(out), step)])
