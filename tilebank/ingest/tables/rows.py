"""Which rows under a header are data: not those that describe columns, repeat the header, or are totals and notes.

A row is passed over only on evidence from its id cell, so one patient's odd values never cost their row.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilebank.errors import InputError, listing
from tilebank.ingest.tables.grid import CellGrid
from tilebank.ingest.tables.header import HEADER_WITHIN, ID_COLUMNS, MISSING, bare, has_digit, is_number
from tilebank.output.progress import log

MAX_DESCRIBING = 5  # rows
_SAMPLE = 100  # rows, and columns, by which a row is judged
_TYPES = (
    "str(ing)?|text|char(acter)?|chr|varchar|object|factor|fct|categor(y|ical)|nominal|ordinal|discrete|continuous|enum"
    "|num(ber|eric(al)?)?|int(eger)?|float|double|dbl|decimal|real|bool(ean)?|logical|lgl|binary|date(time)?|time"
    "|id|identifier|key|types?|units?|radio|dropdown|checkbox|yesno|calc"
)
_UNITS = (
    r"years?|yrs?|months?|weeks?|days?|hours?|[cmµμun]m[2²3³]?|[kmµμn]?g|[md]l|gy|px|pixels?|%|percent"
    r"|[mµμnpk]?(g|mol|i?u|m)/([mdµμ]?l|m[2²]|px|pixel)|[ymd]{2,4}[-./][ymd]{2}[-./][ymd]{2,4}"
)
# A type or a unit; Biotab's and Qualtrics' codes; a rule, as under Markdown's header.
_MARK = re.compile(
    rf"#?[(\[<]?(in )?(({_TYPES})(8|16|32|64|\(\d+\))?|{_UNITS})[)\]>]?|CDE_ID:.*|\{{\"ImportId\".*|[-=:+]{{3,}}",
    re.IGNORECASE,
)
_ID_WORDS = re.compile(
    r"(?i:((\b|_)(ids?|identifi(er|ant)|barcode|uuid|mrn|pseudonym|number|n[uú]m[eé]ro|nr|name|code)|nummer)\b)"
    r"|[a-z]ID\b"
)
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|mean|median|average)\W*(\(?n ?= ?\d+\)?)?", re.IGNORECASE)
_NOTE = re.compile(
    r"(notes?|sources?|abbreviations?|legend|key|comments?)\s*:|(exported|generated|printed|created|end of|page \d+)\b"
    r"|[*†‡]+\s*\w+ |#+ |```|\(?\d+ (rows?|records?|patients|cases)\b",
    re.IGNORECASE,
)
_MISSING = frozenset(word.lower() for word in MISSING)


@dataclass(frozen=True)
class _Column:
    """A column's name, and some of its values."""

    name: str
    values: list[str]

    def singles_out(self, cell: str, test: Callable[[str], object]) -> bool:
        """Whether a test holds for the cell, and for none of the values."""
        return bool(test(cell)) and not any(map(test, self.values))

    def echoes(self, cell: str) -> bool:
        """Whether a cell has a word of the name, as `Age at diagnosis` has of `age_dx`."""
        return bare(cell) == bare(self.name) or not self._words.isdisjoint(_words(cell))

    @cached_property
    def _words(self) -> set[str]:
        return _words(self.name)

    def is_described_by(self, cell: str) -> bool:
        return self.singles_out(cell, _MARK.fullmatch) or self.singles_out(cell, self.echoes)

    def holds(self, cell: str) -> bool:
        """Whether a cell is plainly a value: a number, a date, or a word that the column has elsewhere."""
        return cell != self.name and (cell in self.values or bool(re.fullmatch(r"[-+.]?\d[-+\d.,:/ eT]*", cell)))

    def is_no_id(self, cell: str) -> bool:
        """Whether a cell lacks the digits that all ids have, or has more words than any."""
        if self.singles_out(cell, lambda text: not has_digit(text)):
            return True
        return len(cell.split()) > max((len(value.split()) for value in self.values), default=1) + 1

    @property
    def is_numeric(self) -> bool:
        return bool(self.values) and all(map(is_number, self.values))


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]{3,}", text.lower()))


def _count_words(cell: str) -> int:
    """Words of letters alone. A file's name has none."""
    if re.search(r"\.\w{2,5}$", cell) and "http" not in cell:
        return 0
    return sum(word.strip(".,:;()").isalpha() for word in cell.split(" "))


def _is_value(cell: str) -> bool:
    return bool(cell) and cell.lower().strip("[]") not in _MISSING


class _RowClassifier:
    """Tells data rows from the others under one header, by the id columns and the first other columns."""

    def __init__(self, grid: CellGrid, at: int, header: list[str], rows: np.ndarray) -> None:
        self.grid, self.at, self.header = grid, at, header
        self.named = [at for at, name in enumerate(header) if bare(name) in ID_COLUMNS][:_SAMPLE]
        self.positions = sorted({*self.named, *range(min(len(header), _SAMPLE))})
        self.keys = self.named or self._likely_ids(rows)

    def _likely_ids(self, rows: np.ndarray) -> list[int]:
        """The first column whose values all differ, and rather one of words than of numbers."""
        columns = self.columns(rows[min(MAX_DESCRIBING, len(rows) // 2) :])
        named = [at for at, column in columns.items() if _ID_WORDS.search(column.name)]
        distinct = [at for at, column in columns.items() if len(set(column.values)) == len(column.values) > 0]
        named_and_distinct = [at for at in named if at in distinct]
        return (named_and_distinct or sorted(distinct, key=lambda at: columns[at].is_numeric) or named or [0])[:1]

    def cells(self, rows: Sequence[int] | np.ndarray) -> list[dict[int, str]]:
        """The cells of each row that are not empty, by position."""
        columns = [column.to_list() for column in self.grid.columns(np.asarray(rows, int), self.positions)]
        return [
            {at: cell for at, cell in zip(self.positions, row, strict=True) if cell}
            for row in zip(*columns, strict=True)
        ]

    def columns(self, rows: np.ndarray) -> dict[int, _Column]:
        cells = self.grid.columns(rows[:_SAMPLE], self.positions)
        return {
            at: _Column(self.header[at], list(filter(_is_value, column.to_list())))
            for at, column in zip(self.positions, cells, strict=True)
        }

    def describes(self, row: dict[int, str], columns: dict[int, _Column]) -> bool:
        """Whether a row holds names, labels, types or units for the columns."""
        cells = {at: cell for at, cell in row.items() if _is_value(cell)}
        if not cells:  # dashes for units
            return bool(row) and not "".join(row.values()).strip("-")
        if any(columns[at].holds(cell) for at, cell in cells.items()):
            return False
        telling = {at for at, cell in cells.items() if columns[at].is_described_by(cell)}
        words_over_numbers = {at for at in cells if columns[at].is_numeric}
        others = cells.keys() - self.keys
        mostly = 2 * len(telling & others) >= len(others) > 0

        def names_ids(cell: str, column: _Column) -> bool:
            if cell == column.name or cell.startswith(("CDE_ID:", '{"ImportId"')):
                return True
            if has_digit(cell) and not _MARK.fullmatch(cell):
                return False
            if len(cell) > 3 and (bare(cell) in ID_COLUMNS or column.singles_out(cell, _ID_WORDS.search)):
                return True
            if column.is_described_by(cell):
                return mostly
            spaced = column.singles_out(cell, lambda text: " " in text)
            plainly = len(others) > 1 and others <= telling
            different_words = len({cells[at] for at in words_over_numbers})
            return column.is_no_id(cell) and (plainly or different_words >= (2 if spaced else 3))

        ids = [at for at in self.keys if at in cells]
        if not ids:
            return mostly or (bool(words_over_numbers) and not any(at in row for at in self.keys))
        return any(names_ids(cells[at], columns[at]) for at in ids) and not any(
            has_digit(cells[at]) and not columns[at].is_described_by(cells[at]) for at in ids
        )

    def count_describing(self, rows: np.ndarray) -> int:
        """How many of the first rows describe the columns, going by the rows below them."""
        top = self.cells(rows[:MAX_DESCRIBING])
        most = next((n for n, row in enumerate(top) if self._has_numbers(row)), len(top))
        for number in range(min(most, len(rows) - 1), 0, -1):
            columns = self.columns(rows[number:])
            if all(self.describes(row, columns) for row in top[:number]):
                return number
        return 0

    def _has_numbers(self, row: dict[int, str]) -> bool:
        return any(is_number(cell) and cell != self.header[at] for at, cell in row.items())

    def count_footer(self, rows: np.ndarray) -> int:
        """How many of the last rows are totals and notes."""
        last = rows[1:][-HEADER_WITHIN:]
        cells = self.cells(last)
        for first, row in enumerate(cells):
            start = next(iter(row.values()), "")
            above = rows[: len(rows) - len(last) + first]
            apart = last[first] > above[-1] + 1
            # The less a row stands out by its place and its shape, the more it must read like a sentence.
            if len(row) > 1 or len(self.header) == 1:
                least_words = 5
            elif apart:
                least_words = 2
            else:
                least_words = 4
            if not (_TOTAL.fullmatch(start) or _NOTE.match(start) or _count_words(start) >= least_words):
                continue
            columns = self.columns(above[::-1])
            if all(self._is_no_record(row, columns) for row in cells[first:]):
                return len(last) - first
        return 0

    def _is_no_record(self, row: dict[int, str], columns: dict[int, _Column]) -> bool:
        """Whether a row is a total or a note, rather than a patient's or a slide's record."""
        if not row:
            return False
        first, start = next(iter(row.items()))
        if start in columns[first].values:
            return False
        marked = _TOTAL.fullmatch(start) or columns[first].singles_out(start, _NOTE.match)
        for at in self.keys:
            if at in row and not (marked and at == first) and not columns[at].is_no_id(row[at]):
                counted = _TOTAL.fullmatch(start) and row[at].isdigit() and not any(map(is_number, columns[at].values))
                if not counted:
                    return False
        if _TOTAL.fullmatch(start):
            return True
        return not any(
            cell in columns[at].values or (is_number(cell) and columns[at].is_numeric and not marked)
            for at, cell in row.items()
        )

    def comments(self, rows: np.ndarray) -> list[int]:
        """Lines such as `# second batch` among the rows. `#12` and `#N/A` are values."""
        [starts] = self.grid.columns(rows, [0])
        marked = starts.str.contains(r"^(#+ +\p{L}|##|#\p{L}+ )").fill_null(False).to_numpy()
        if not marked.any() or marked.all() or marked.sum() > 1000:
            return []
        columns = self.columns(rows[~marked])
        found = rows[marked]
        return [
            index
            for index, row in zip(found, self.cells(found), strict=True)
            if len(row) < max(2, len(self.header)) and self._is_no_record(row, columns)
        ]

    def repeats(self, name: str, rows: np.ndarray) -> list[int]:
        """Where the header stands again, as in joined files. One with other columns is refused."""
        title = next((self.header[at] for at in [*self.keys, *self.positions] if bare(self.header[at])), None)
        if title is None or is_number(title):
            return []
        found = _copies(self.grid, rows, [self.at])
        names = [bare(cell) for cell in _trimmed(self.header)]
        holding = np.setdiff1d(self.grid.rows_holding(title), found)
        holding = holding[np.isin(holding, rows, kind="table")]
        for index in holding:
            row = _trimmed(self.grid.row(index))
            if list(map(bare, row)) == names:
                found.append(index)
                continue
            shared = len(set(map(bare, row)) & set(names) - {""})
            rare = bool(self.named) and len(holding) <= len(rows) / 3
            if any(map(is_number, row)) or not (shared > max(1, len(row) / 2) or (rare and self._heads(index, rows))):
                return found
            raise InputError(
                f"{name}, row {index + 1} is a second header, with other columns: {listing(row)}. "
                "Load each part as a file of its own."
            )
        return found

    def _heads(self, index: int, rows: np.ndarray) -> bool:
        """Whether a row has the id column's name where the others have ids."""
        [row] = self.cells([index])
        columns = self.columns(rows[rows != index])
        key = self.keys[0]
        if row.get(key) != self.header[key] or len(row) < 2 or not columns[key].is_no_id(row[key]):
            return False
        return not any(columns[at].holds(cell) for at, cell in row.items())


def _trimmed(row: list[str]) -> list[str]:
    """A row without its empty cells at the end."""
    return row[: max((at + 1 for at, cell in enumerate(row) if cell), default=0)]


def data_rows(name: str, grid: CellGrid, at: int, header: list[str], *, is_frame: bool = False) -> np.ndarray:
    """The indices of the rows that hold data, under the header in row `at`. Says which others it passes over."""
    rows = np.flatnonzero(grid.filled())
    above = rows[rows < at]
    rows = rows[rows > at]
    if not len(rows):
        return rows
    if len(above):
        log.info(f"{name}: the header is row {at + 1}. What stands above it is not read.")

    def pass_over(found: Sequence[int] | np.ndarray, what: str) -> np.ndarray:
        if len(found):
            numbers = listing(index if is_frame else index + 1 for index in found)
            start = next(filter(None, grid.row(found[0])))[:40]
            log.warning(f"{name}: not read as data, {what}: row {numbers} ({start!r}).")
        return rows[~np.isin(rows, found)]

    classifier = _RowClassifier(grid, at, header, rows)
    # Each of several joined files brings its own titles and describing rows, so the first file is judged alone.
    second = min((index for index in _copies(grid, rows, [at]) if index > rows[0]), default=len(grid))
    describing = rows[: classifier.count_describing(rows[rows < second])]
    rows = pass_over(describing, "since it describes the columns")
    if repeats := classifier.repeats(name, rows):
        copies = _copies(grid, rows, [*above, *describing])
        rows = pass_over(np.union1d(repeats, copies).astype(int), "since it repeats the header")
    if len(rows) and not is_frame:
        rows = pass_over(rows[len(rows) - classifier.count_footer(rows) :], "since it is a total or a note")
        rows = pass_over(classifier.comments(rows), "since it is a comment")
    return rows


def _copies(grid: CellGrid, rows: np.ndarray, originals: Sequence[int]) -> list[int]:
    """The indices among `rows` whose cells equal those of a row in `originals`."""
    found = []
    filled = grid.filled()
    for original in originals:
        cells = _trimmed(grid.row(original))
        alike = rows[filled[rows] == filled[original]]
        for at in [at for at, cell in enumerate(cells) if cell][:3]:
            [column] = grid.columns(alike, [at])
            alike = alike[(column == cells[at]).fill_null(False).to_numpy()]
        found += [index for index in alike if _trimmed(grid.row(index)) == cells]
    return found
