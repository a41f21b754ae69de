"""Copying rows out of data files. Needs NumPy alone and keeps no file open, so it is safe in any worker."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilebank.parallel.threads import run_in_threads
from tilebank.query.bags.maps import Kept, Source, source_of
from tilebank.store.io.flat_arrays import TRIES, ArrayRef, damaged

Array = NDArray[Any]

JOB_BYTES = 1 << 21  # of a large slide, which one thread fills while they are in the processor's cache


class ArrayRows(NamedTuple):
    """Some rows of a file's array, or for None all of them."""

    ref: ArrayRef
    rows: Array | None = None

    @staticmethod
    def compact(rows: Array, total: int) -> Array | None:
        """Row numbers in the smallest type that holds them, or None if they are all rows in order."""
        return None if np.array_equal(rows, np.arange(total)) else rows.astype(np.min_scalar_type(total))

    def only(self, rows: Array) -> "ArrayRows":
        return ArrayRows(self.ref, self.compact(rows if self.rows is None else self.rows[rows], self.ref.rows))

    def in_file(self, rows: Array | None) -> Array | None:
        """The file's numbers of these rows."""
        if self.rows is None:
            return rows
        return self.rows if rows is None else self.rows[rows]

    def read_into(self, out: Array, rows: Array | None, kept: Kept | None = None, unchecked_before: int = 0) -> None:
        """Copy these `rows`, or all. The file is checked, unless it last changed before `unchecked_before`, in ns."""
        rows = self.in_file(rows)
        for _ in range(TRIES):
            source = source_of(self.ref, rows, kept, unchecked_before)
            try:
                source.copy(rows, slice(None), out)
                if source.holds():
                    return
            finally:
                source.close()
            unchecked_before = 0
        raise damaged(self.ref.uri, self.ref.slide)


class SlideTiles(NamedTuple):
    """One slide's tiles: their positions, and each model's vectors in the same order."""

    cohort: str
    patient_id: str
    slide_id: str
    grid: str
    xy: ArrayRows
    vectors: Sequence[ArrayRows]

    @property
    def tiles(self) -> int:
        return self.xy.ref.rows if self.xy.rows is None else len(self.xy.rows)

    def only(self, rows: Array) -> "SlideTiles":
        return self._replace(xy=self.xy.only(rows), vectors=[array.only(rows) for array in self.vectors])

    def read_into(self, out: Array, rows: Array | None, kept: Kept | None = None, unchecked_before: int = 0) -> None:
        """Concatenate the models' vectors, as `ArrayRows.read_into` reads them. Threads share a large slide."""
        if len(self.vectors) == 1 and out.nbytes <= JOB_BYTES:
            self.vectors[0].read_into(out, rows, kept, unchecked_before)
            return
        self.read_with(partial(_concatenate, out=out), rows, kept, unchecked_before)

    def read_with(
        self,
        consume: Callable[[list[Source], list[Array | None]], None],
        rows: Array | None,
        kept: Kept | None = None,
        unchecked_before: int = 0,
    ) -> None:
        """Give `consume` each model's source and its own numbers of these rows, until what it copied proves sound."""
        own_rows = [array.in_file(rows) for array in self.vectors]
        for _ in range(TRIES):
            sources: list[Source] = []
            try:
                for array, own in zip(self.vectors, own_rows, strict=True):
                    sources.append(source_of(array.ref, own, kept, unchecked_before))
                consume(sources, own_rows)
                failed = [array.ref for array, source in zip(self.vectors, sources, strict=True) if not source.holds()]
            finally:
                for source in sources:
                    source.close()
            if not failed:
                return
            unchecked_before = 0
        raise damaged(failed[0].uri, failed[0].slide)


def copy_part(sources: list[Source], rows: list[Array | None], part: slice, out: Array) -> None:
    """Copy a part of each source's rows, side by side."""
    start = 0
    for source, own in zip(sources, rows, strict=True):
        end = start + source.dim
        source.copy(own, part, out[:, start:end])
        start = end


def _concatenate(sources: list[Source], rows: list[Array | None], out: Array) -> None:
    step = 1 + JOB_BYTES // out[0].nbytes
    parts = (slice(start, start + step) for start in range(0, len(out), step))
    run_in_threads([partial(copy_part, sources, rows, part, out[part]) for part in parts])
