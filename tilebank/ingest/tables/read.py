"""Tables as people save them, read as text: CSV and TSV (also packed), Excel, Parquet, or a data frame."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tilebank.errors import InputError, UsageError, listing
from tilebank.ingest.tables.cells import frame_grid, parquet_grid, text_grid
from tilebank.ingest.tables.grid import CellGrid, require_size, too_large
from tilebank.ingest.tables.header import HEADER_WITHIN, bare, find_header, id_header
from tilebank.ingest.tables.header import MISSING as MISSING
from tilebank.ingest.tables.header import PATIENT_COLUMNS as PATIENT_COLUMNS
from tilebank.ingest.tables.header import SLIDE_COLUMNS as SLIDE_COLUMNS
from tilebank.ingest.tables.rows import data_rows
from tilebank.ingest.tables.unpacking import TableFile, unpack
from tilebank.ingest.tables.workbooks import read_sheets
from tilebank.output.progress import log

MAX_UNWRITTEN = 20_000_000  # cells that short rows leave out
_POSITIVE = r"^(\(?[1-4]?\++(/-)?\)?|pos(\.|itive?)?)$"
_NEGATIVE = r"^(0|neg(\.|ative?)?)$"
_MINUS = "\N{MINUS SIGN}"
_NUMERAL = re.compile(rf"[-{_MINUS}]?[\d.,\s]+")
_GEOJSON = re.compile(rb'(?s)\W{0,20}\{\s*".*?\bFeature(Collection)?"')
MAX_REMARKS = 20  # on the numbers of one table


class _ColumnScan(NamedTuple):
    """Where a column's values are missing, and whether any has a comma, a space or a minus sign as numbers may."""

    missing: np.ndarray
    has_marks: bool


@dataclass(frozen=True)
class Table:
    """A table that was read. `frame` holds trimmed text, null where empty, and `rows` the file's row numbers."""

    name: str
    frame: pl.DataFrame
    rows: Sequence[int]
    missing: Collection[str] = ()  # more words for a missing value
    keep: Collection[str] = ()  # words of `MISSING` that are values

    def find(self, *names: str) -> str | None:
        """The first of `names` that is a column, whatever its case, spaces and punctuation."""
        found = (self._columns.get(name) or self._columns.get(bare(name)) for name in names)
        return next(filter(None, found), None)

    @cached_property
    def _columns(self) -> dict[str, str]:
        """Each column under its bare name, and under its own."""
        names = self.frame.columns
        return {bare(name): name for name in reversed(names)} | dict(zip(names, names, strict=True))

    def require(self, *names: str) -> str:
        """The column that `find` gives. A table without one is refused."""
        if column := self.find(*names):
            return column
        wanted = " or ".join(map(repr, names[:3]))
        raise InputError(f"{self.name} has no column {wanted}. Its columns are {listing(self.frame.columns, 12)}.")

    def is_missing(self, column: str) -> pl.Series:
        """Where a cell is empty or holds a word for "missing"."""
        return pl.Series(column, self._scan(column).missing)

    def text(self, column: str) -> pl.Series:
        """A column as typed, with null for missing values."""
        cells = self.frame[column]
        missing = self._scan(column).missing
        return cells.set(pl.Series(missing), None) if missing.sum() > cells.null_count() else cells

    def values(self, column: str) -> pl.Series:
        """A column of labels: missing values are null, and numbers with a decimal comma get a point."""
        typed = self.text(column)
        if not self._scan(column).has_marks:
            return typed
        cells = typed.to_list()
        plain, remark = _plain_numbers(list(filter(None, dict.fromkeys(cells))))
        if remark and column not in self._remarked:
            self._remarked.add(column)
            if len(self._remarked) <= MAX_REMARKS:
                log.log(logging.INFO if plain else logging.WARNING, f"{column} {remark}")
            elif len(self._remarked) == MAX_REMARKS + 1:
                log.warning(f"More columns of {self.name} have numbers with commas, and are treated alike.")
        return pl.Series(column, list(map(plain.get, cells)), pl.String) if plain else typed

    @cached_property
    def _remarked(self) -> set[str]:
        return set()

    @cached_property
    def _scans(self) -> dict[str, _ColumnScan]:
        return {}

    @cached_property
    def _batches(self) -> dict[str, list[str]]:
        """The columns that are scanned along with each: a call of polars costs as much as thousands of cells."""
        names = self.frame.columns
        step = max(1, 100_000 // max(1, self.frame.height))
        batches = (names[first : first + step] for first in range(0, len(names), step))
        return {name: batch for batch in batches for name in batch}

    def _scan(self, column: str) -> _ColumnScan:
        if column not in self._scans:
            names = self._batches[column]
            cells = pl.concat([self.frame[name].cast(pl.String) for name in names], rechunk=True)
            folded = cells.str.to_lowercase().str.strip_chars("[]")

            def by_column(test: pl.Series) -> np.ndarray:
                return test.fill_null(False).to_numpy().reshape(len(names), self.frame.height)

            words = (_folded(MISSING) | _folded(self.missing)) - _folded(self.keep)
            missing = by_column(folded.is_null() | folded.is_in(list(words)))
            if "-" not in _folded(self.missing) and (dashes := by_column(folded == "-")).any():
                positive, negative = (by_column(folded.str.contains(kind)).any(1) for kind in (_POSITIVE, _NEGATIVE))
                means_negative = by_column(folded == "+").any(1) | (positive & ~negative)
                missing = missing & ~(dashes & np.reshape(means_negative, (-1, 1)))
            marks = by_column(cells.str.contains(rf"[,{_MINUS}]|\d\s\d")) & ~missing
            self._scans.update(zip(names, map(_ColumnScan, missing, marks.any(1)), strict=True))
        return self._scans[column]

    def numbers(self, column: str) -> pl.Series:
        """A column as floats, null where missing. Anything else is refused with its row."""
        values = self.values(column)
        numbers = values.cast(pl.Float64, strict=False)
        for index in (values.is_not_null() & ~numbers.is_finite().fill_null(False)).arg_true():
            raise InputError(f"{self.name}, row {self.rows[index]}: {column} is {values[index]!r}. Write a number.")
        return numbers


def read_table(source: Any, *, sheet: str | None = None) -> Table:
    """Read a file or a polars or pandas frame. Titles, notes and rows that describe the columns are passed over.

    `sheet` names a workbook's sheet, or a file in an archive.
    """
    if not isinstance(source, str | os.PathLike):
        return _assemble("the table", frame_grid("the table", source), is_frame=True)
    file = unpack(Path(source), sheet)
    if file.is_workbook:
        return _assemble(file.path.name, _sheet_grid(file))
    if file.suffix == ".geojson" or _GEOJSON.match(file.data, endpos=10_000):
        raise InputError(f"{file.path.name} is GeoJSON, not a table. Load its outlines with `tilebank annotate`.")
    if file.sheet:
        raise UsageError(f"{file.path} is no workbook, so it has no sheets. Leave out --sheet.")
    if file.is_parquet:
        return _assemble(file.path.name, parquet_grid(file), is_frame=True)
    return _assemble(file.path.name, text_grid(file))


def _plain_numbers(typed: list[str]) -> tuple[dict[str, str], str | None]:
    """`1.234,5` and `61,5` as SQL reads them, if a column's values are all numbers and leave no doubt; and a remark."""
    if not all(map(_NUMERAL.fullmatch, typed)):
        return {}, None
    values = {text: text.replace(_MINUS, "-").replace("\N{NARROW NO-BREAK SPACE}", " ") for text in typed}
    for group, point in (",.", ".,", " ,", " ."):
        grouped = rf"[1-9]\d{{0,2}}([{group}]\d{{3}})+"
        fits = re.compile(rf"-?(\d+|{grouped})([{point}]\d+)?")
        shows = re.compile(grouped if group == " " else f"{grouped}[{point}]")
        if all(map(fits.fullmatch, values.values())) and any(map(shows.search, values.values())):
            return {text: value.replace(group, "").replace(point, ".") for text, value in values.items()}, None
    if not all(map(re.compile(r"-?\d+([.,]\d+)?").fullmatch, values.values())):
        return {}, None
    commas, points = ([value for value in values.values() if mark in value] for mark in ",.")
    plain = {text: value.replace(",", ".") for text, value in values.items()}
    if not commas:
        return plain, None
    for marked in commas, points:
        if marked and all(re.fullmatch(r"-?[1-9]\d{0,2}.\d{3}", value) for value in marked):
            advice = "Write the column with decimal points and no thousands marks."
            return {}, f"stays text: {marked[0]} could be a decimal or thousands. {advice}"
    return plain, f"has decimal commas: {commas[0]} is read as {commas[0].replace(',', '.')}."


def _folded(words: Collection[str]) -> set[str]:
    """Words in lower case and without square brackets."""
    return {word.lower().strip("[]") for word in words}


def _top(grid: CellGrid) -> list[list[str]]:
    """The rows among which the header is. Of a wide table, a few will do."""
    rows = max(8, int(np.searchsorted(grid.bounds, 200_000)))
    return [grid.row(index) for index in range(min(len(grid), HEADER_WITHIN, rows))]


def _sheet_grid(file: TableFile) -> CellGrid:
    """The named sheet, or else the first that has an id column, or else the first that is not empty."""
    chosen = ""
    grid = CellGrid.of(file.path, [])
    with closing(read_sheets(file.path, file.data, file.size, file.sheet)) as sheets:
        names = next(sheets)
        for name, rows in zip(names, sheets, strict=False):
            candidate = CellGrid.of(file.path, rows)
            has_ids = id_header(_top(candidate)) is not None
            if has_ids or not grid.filled().any():
                chosen, grid = name, candidate
            if has_ids:
                break
    if len(names) > 1:
        log.info(f"Reading the sheet {chosen!r} of {file.path.name}; it has {listing(names)}.")
    return grid


def _assemble(name: str, grid: CellGrid, *, is_frame: bool = False) -> Table:
    """Build a table from its header and data rows. A frame's header is its first row, and has no number."""
    at, header = (0, grid.row(0)) if is_frame else find_header(name, _top(grid))
    rows = data_rows(name, grid, at, header, is_frame=is_frame)
    if not len(rows):
        raise InputError(f"{name} has a header but no rows. Export the table again.")
    longer = rows[grid.filled(after=len(header))[rows] > 0]
    if len(longer):
        raise InputError(
            f"{name}, row {longer[0] + 1} has more cells than the header in row {at + 1}. "
            "Name every column, and quote values that hold the separator."
        )
    require_size(name, cells=len(rows) * len(header))
    if len(rows) * len(header) - len(grid.cells) > MAX_UNWRITTEN:
        raise too_large(name, f"{MAX_UNWRITTEN:,} cells that its rows leave out")
    columns: dict[str, pl.Series] = {}
    for position, (title, cells) in enumerate(zip(header, grid.columns(rows, range(len(header))), strict=True), 1):
        if title.startswith("^") and title.endswith("$"):  # polars would take it for a pattern
            title = title.lstrip("^")
        if title or cells.null_count() < len(cells):
            first = columns.setdefault(title or f"column_{position}", cells)
            if first is not cells and not first.equals(cells):
                raise InputError(f"{name} has two different columns named {title!r}. Rename one.")
    numbers = rows if is_frame else rows + 1
    return Table(name, pl.DataFrame(columns), numbers.tolist())
