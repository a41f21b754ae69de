"""Tables as people save them, read as text: CSV and TSV (also packed), Excel, Parquet, or a data frame."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile, zip_longest
from pathlib import Path
from typing import Any

import polars as pl

from tilebank.errors import InputError, UsageError, listing
from tilebank.ingest.table_files import TableFile, decode, unpack
from tilebank.progress import log
from tilebank.spreadsheets import unescape_formulas

# The usual names of id columns, likeliest first, without case, spaces and punctuation.
PATIENT_COLUMNS = (
    *("patientid", "patient", "casessubmitterid", "casesubmitterid", "submitterid", "bcrpatientbarcode"),
    *("caseid", "patientidentifier", "subjectid", "participantid", "case", "subject"),
)
SLIDE_COLUMNS = ("filename", "slideid", "slide", "slidename", "wsi", "wsiid", "imageid", "file", "slidepath", "path")
# Compared without case and square brackets. `None` and `negative` are findings, so they are not here.
MISSING = (
    *("NA", "N/A", "NaN", "NULL", "-", "--", "'--", "?", ".", "missing", "unknown", "not available"),
    *("not applicable", "not reported", "not provided", "not evaluated", "discrepancy"),
    *("#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"),
)
_POSITIVE, _NEGATIVE = r"^(\(?[1-4]?\++(/-)?\)?|pos(\.|itive?)?)$", r"^(0|neg(\.|ative?)?)$"
HEADER_WITHIN = 50  # rows
_ID_COLUMNS = frozenset(PATIENT_COLUMNS + SLIDE_COLUMNS)
_FOOTERS = ("total", "totals", "grand total", "sum", "```")
_MINUS = "\N{MINUS SIGN}"


@dataclass(frozen=True)
class Table:
    """Every column of `frame` is trimmed text, null where the cell is empty. `rows` has their numbers in the file."""

    name: str
    frame: pl.DataFrame
    rows: Sequence[int]
    missing: Collection[str] = ()  # more words for a missing value
    keep: Collection[str] = ()  # words of `MISSING` that are values

    def find(self, *names: str) -> str | None:
        """The first of `names` that is a column, whatever its case, spaces and punctuation."""
        columns = {_bare(column): column for column in reversed(self.frame.columns)}
        found = (name if name in self.frame else columns.get(_bare(name)) for name in names)
        return next(filter(None, found), None)

    def require(self, *names: str) -> str:
        if column := self.find(*names):
            return column
        wanted = " or ".join(map(repr, names[:3]))
        raise InputError(f"{self.name} has no column {wanted}. Its columns are {listing(self.frame.columns, 12)}.")

    def is_missing(self, column: str) -> pl.Series:
        """Where a cell is empty or holds a word for "missing"."""
        cells = self.frame[column].str.to_lowercase().str.strip_chars("[]")
        words = _folded(MISSING)
        if "+" in cells or (cells.str.contains(_POSITIVE).any() and not cells.str.contains(_NEGATIVE).any()):
            words.remove("-")  # it means negative
        return cells.is_in(list((words | _folded(self.missing)) - _folded(self.keep))).fill_null(True)

    def text(self, column: str) -> pl.Series:
        """A column as typed, with null for missing values."""
        return self.frame[column].set(self.is_missing(column), None)

    def values(self, column: str) -> pl.Series:
        """A column of labels: missing values are null, and numbers with a decimal comma get a point."""
        values = self.text(column)
        return _plain_numbers(values) if values.str.contains(rf"[,{_MINUS}]|\d\s\d").any() else values

    def numbers(self, column: str) -> pl.Series:
        """A column as floats, null where missing. Anything else is refused with its row."""
        values = self.values(column)
        numbers = values.cast(pl.Float64, strict=False)
        for index in (values.is_not_null() & ~numbers.is_finite().fill_null(False)).arg_true():
            raise InputError(f"{self.name}, row {self.rows[index]}: {column} is {values[index]!r}. Write a number.")
        return numbers


def read_table(source: Any, *, sheet: str | None = None) -> Table:
    """Read a file or a polars or pandas frame. Titles, `#` lines above the header and empty rows are passed over."""
    if not isinstance(source, str | os.PathLike):
        return _from_frame("the table", source)
    path = Path(source)
    file = unpack(path, sheet)
    if file.is_workbook:
        return _from_rows(path.name, _read_sheet(file))
    if file.sheet:
        raise UsageError(f"{path} is no workbook, so it has no sheets. Leave out --sheet.")
    if file.is_parquet:
        try:
            return _from_frame(path.name, pl.read_parquet(file.data))
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{path} is not a whole Parquet file ({error}). Save it again.") from error
    rows = _read_text(file)
    table = _from_rows(path.name, rows)
    return replace(table, frame=unescape_formulas(table.frame)) if any("'" in "".join(row) for row in rows) else table


def _plain_numbers(typed: pl.Series) -> pl.Series:
    """`1.234,5` and `61,5` as SQL reads them, if the whole column is numbers and leaves no doubt."""
    values = typed.str.replace(_MINUS, "-").str.replace_all("\N{NARROW NO-BREAK SPACE}", " ")
    for group, point in (",.", ".,", " ,", " ."):
        grouped = rf"[1-9]\d{{0,2}}([{group}]\d{{3}})+"
        fits = values.str.contains(rf"^-?(\d+|{grouped})([{point}]\d+)?$").all()
        if fits and values.str.contains(grouped if group == " " else f"{grouped}[{point}]").any():
            return values.str.replace_many([group, point], ["", "."])
    if not values.str.contains(r"^-?\d+([.,]\d+)?$").all():
        return typed
    commas, points = (values.filter(values.str.contains(mark, literal=True)) for mark in ",.")
    for marked in (commas, points) if len(commas) else ():
        if len(marked) and marked.str.contains(r"^-?[1-9]\d{0,2}.\d{3}$").all():
            advice = "Write the column with decimal points and no thousands marks."
            log.warning(f"{typed.name} stays text: {marked[0]} could be a decimal or thousands. {advice}")
            return typed
    if len(commas):
        log.info(f"{typed.name} has decimal commas: {commas[0]} is read as {commas[0].replace(',', '.')}.")
    return values.str.replace(",", ".")


def _folded(words: Collection[str]) -> set[str]:
    return {word.lower().strip("[]") for word in words}


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _text(value: object) -> str:
    """A cell as its owner would type it: the whole number 7 is `7` even where it is held as a float."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return _tidy(str(value)).strip()


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").replace("\0", "")


def _from_frame(name: str, frame: Any) -> Table:
    if isinstance(frame, pl.DataFrame):
        # A float32 0.1 would turn into 0.10000000149 as a Python float.
        frame = frame.with_columns(pl.col(pl.Float32).cast(pl.String).cast(pl.Float64))
        header, rows = frame.columns, frame.iter_rows()
    elif hasattr(frame, "reset_index") and hasattr(frame, "columns"):
        frame = frame.reset_index(drop=not any(frame.index.names))
        header, rows = frame.columns, frame.astype(object).where(frame.notna(), None).itertuples(index=False)
    else:
        raise InputError(f"A table is a file, or a polars or pandas DataFrame, not a {type(frame).__name__}.")
    return _assemble(name, [_text(cell) for cell in header], enumerate((list(map(_text, row)) for row in rows), 1))


def _read_text(file: TableFile) -> list[list[str]]:
    path, text = file.path, _tidy(decode(file))

    def parse(separator: str, strict: bool = False) -> Any:
        return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)

    def fit(separator: str) -> tuple[bool, int]:
        """Whether it sets an id column's name apart, and how many rows it splits into the commonest number of cells."""
        rows = list(islice(parse(separator), 2 * HEADER_WITHIN))
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return _id_header(rows) is not None, max(widths.values(), default=0)

    try:
        separator = max("\t;,|", key=fit)
        # Strict, or an unclosed quote would swallow the rows below it.
        rows = list(parse(separator, strict=text.count('"') % 2 == 1))
    except csv.Error as error:
        raise InputError(f"{path} cannot be split into cells ({error}). Look for a stray quote.") from error
    return [list(map(str.strip, row)) for row in rows]


def _read_sheet(file: TableFile) -> list[list[str]]:
    """The named sheet, or else the first that has an id column, or else the first."""
    from python_calamine import CalamineError, CalamineWorkbook

    path, sheet = file.path, file.sheet
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(file.data)) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise InputError(f"{path} has no sheet {sheet!r}. It has {listing(book.sheet_names)}.")
            sheets = {}
            for name in [sheet] if sheet else book.sheet_names:
                cells = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                sheets[name] = [list(map(_text, row)) for row in cells]
    except CalamineError as error:
        raise InputError(f"{path} is not a readable workbook ({error}). Save it again as XLSX or CSV.") from error
    chosen = max(sheets, key=lambda name: (_id_header(sheets[name]) is not None, bool(sheets[name])))
    if sum(map(bool, sheets.values())) > 1:
        log.info(f"Reading the sheet {chosen!r} of {path.name}; it has {listing(sheets)}.")
    return sheets[chosen]


def _is_comment(row: list[str]) -> bool:
    return bool(row) and row[0].startswith("#") and row[0] != "#"


def _id_header(rows: list[list[str]]) -> int | None:
    """The first row that names an id column. A word that recurs in its column, like `case`, is a value."""
    top = rows[:HEADER_WITHIN]
    for index, row in enumerate(top):
        if not _is_comment(row) and sum(map(bool, row)) > 1 and not _has_numbers(row):
            for at, cell in enumerate(row):
                if _bare(cell) in _ID_COLUMNS and sum(other[at : at + 1] == [cell] for other in top) == 1:
                    return index
    return None


def _from_rows(name: str, rows: list[list[str]]) -> Table:
    last = sum(1 for _ in takewhile(_is_comment, rows)) - 1
    if last >= 0 and _id_header(rows) is None and _bare(rows[last][0]) in _ID_COLUMNS:  # a header written as a comment
        rows[last][0] = rows[last][0].lstrip("# ")
    named = [0 if _is_comment(row) else len(set(row) - {""}) for row in rows[:HEADER_WITHIN]]
    if not any(named):
        raise InputError(f"{name} is empty. Export the table again.")
    header = next(index for index, cells in enumerate(named) if cells > max(named) / 2)
    by_id = _id_header(rows)
    if by_id is not None and named[by_id] >= named[header]:
        header = by_id
    numbered = [(number, row) for number, row in enumerate(rows, 1) if number > header + 1 and any(row)]
    if numbered and (last_word := next(filter(None, numbered[-1][1]))).lower().rstrip(":") in _FOOTERS:
        log.warning(f"{name}: row {numbered.pop()[0]}, {last_word!r}, is not read as data.")
    for number, row in numbered:
        if any(row[len(rows[header]) :]):
            raise InputError(
                f"{name}, row {number} has more cells than the header in row {header + 1}. "
                "Name every column, and quote values that hold the separator."
            )
    return _assemble(name, rows[header], numbered)


def _has_numbers(row: list[str]) -> bool:
    return any(re.fullmatch(r"-?[\d.,]+", cell) for cell in row)


def _assemble(name: str, header: list[str], rows: Iterable[tuple[int, list[str]]]) -> Table:
    filled = {number: row for number, row in rows if any(row)}
    if not filled:
        raise InputError(f"{name} has a header but no rows. Export the table again.")
    columns: dict[str, tuple[str, ...]] = {}
    for position, cells in enumerate(zip_longest(header, *filled.values(), fillvalue=""), 1):
        title, values = cells[0] or f"column_{position}", cells[1:]
        if any(cells) and columns.setdefault(title, values) != values:
            raise InputError(f"{name} has two different columns named {title!r}. Rename one.")
    series = [pl.Series(title, [value or None for value in values], pl.String) for title, values in columns.items()]
    return Table(name, pl.DataFrame(series), list(filled))
