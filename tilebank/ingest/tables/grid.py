"""Rows of text cells, held so that a wide table costs what a long one does, and the limits on their number."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from tilebank.errors import InputError

MAX_ROWS = 20_000_000
MAX_COLUMNS = 250_000
MAX_CELLS = 200_000_000
_BATCH = 1 << 18  # cells


def too_large(name: object, what: str) -> InputError:
    return InputError(f"{name} has more than {what}, the limit for a table. Keep only the rows and columns you need.")


def require_size(name: object, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    """Refuse a table with more rows, columns or cells than the limits."""
    for number, most, what in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (cells, MAX_CELLS, "cells"),
    ):
        if number > most:
            raise too_large(name, f"{most:,} {what}")


@dataclass(frozen=True)
class CellGrid:
    """All rows' cells end to end, trimmed, and null where empty. Row `n` is `cells[bounds[n] : bounds[n + 1]]`."""

    cells: pl.Series
    bounds: np.ndarray

    @classmethod
    def of(cls, name: object, rows: Iterable[Sequence[str]]) -> "CellGrid":
        batches = []
        widths = array("q", [0])
        waiting: list[str] = []

        def pack() -> None:
            cells = pl.Series(waiting, dtype=pl.String).str.strip_chars()
            batches.append(cells.set(cells == "", None))
            waiting.clear()

        for row in rows:
            widths.append(len(row))
            waiting += row
            if len(waiting) > _BATCH:
                require_size(name, columns=len(row))
                pack()
        pack()
        require_size(name, columns=max(widths))
        return cls(pl.concat(batches, rechunk=True), np.cumsum(widths))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def row(self, index: int) -> list[str]:
        """One row's cells, with `""` for an empty one."""
        start, end = self.bounds[index : index + 2]
        return [cell or "" for cell in self.cells.slice(start, end - start).to_list()]

    @cached_property
    def _filled_before(self) -> np.ndarray:
        running = np.zeros(len(self.cells) + 1, np.int32)
        np.cumsum(self.cells.is_not_null().to_numpy(), out=running[1:])
        return running

    def filled(self, after: int = 0) -> np.ndarray:
        """For each row, how many of its cells are not empty, the first `after` aside."""
        starts, ends = self.bounds[:-1], self.bounds[1:]
        return self._filled_before[ends] - self._filled_before[np.minimum(starts + after, ends)]

    def rows_holding(self, text: str) -> np.ndarray:
        """The indices of the rows that have a cell equal to `text`."""
        return np.unique(np.searchsorted(self.bounds, (self.cells == text).arg_true().to_numpy(), "right") - 1)

    def columns(self, rows: np.ndarray, positions: Sequence[int]) -> Iterator[pl.Series]:
        """The cells of some rows at each position. Short rows give nulls."""
        starts, ends = self.bounds[rows], self.bounds[rows + 1]
        step = max(1, _BATCH // max(1, len(rows)))
        for first in range(0, len(positions), step):
            at = np.array(positions[first : first + step])[:, None] + starts
            block = self.cells.gather(pl.Series(at.ravel(), dtype=pl.UInt32).set(pl.Series((at >= ends).ravel()), None))
            yield from (block.slice(number * len(rows), len(rows)) for number in range(len(at)))
