"""Which row of a table is its header, and the words by which cells tell what they are."""

import re
from collections.abc import Sequence
from itertools import takewhile

from tilebank.errors import InputError

# The usual names of id columns, likeliest first, without case, spaces and punctuation.
PATIENT_COLUMNS = (
    *("patientid", "patient", "casessubmitterid", "casesubmitterid", "submitterid", "bcrpatientbarcode"),
    *("caseid", "patientidentifier", "subjectid", "participantid", "case", "subject"),
)
SLIDE_COLUMNS = ("filename", "slideid", "slide", "slidename", "wsi", "wsiid", "imageid", "file", "slidepath", "path")
ID_COLUMNS = frozenset(PATIENT_COLUMNS + SLIDE_COLUMNS)
_ALSO_VALUES = ("patient", "case", "subject", "slide", "wsi", "file", "path")
# Compared without case and square brackets. `None` and `negative` are findings, so they are not here.
MISSING = (
    *("NA", "N/A", "NaN", "NULL", "-", "--", "'--", "?", ".", "missing", "unknown", "not available"),
    *("not applicable", "not reported", "not provided", "not evaluated", "discrepancy"),
    *("#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"),
)
HEADER_WITHIN = 50  # rows
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_PUNCTUATION = re.compile(r"[\W_]")


def bare(name: str) -> str:
    """A name without case, spaces and punctuation."""
    return _PUNCTUATION.sub("", name.lower())


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def has_numbers(row: Sequence[str]) -> bool:
    return any(map(_NUMBER.fullmatch, row))


def has_digit(cell: str) -> bool:
    return bool(re.search(r"\d", cell))


def is_comment(row: Sequence[str]) -> bool:
    return bool(row) and row[0].startswith("#") and row[0] != "#"


def id_header(rows: Sequence[list[str]]) -> int | None:
    """The first row that names an id column. A word like `case` is a value where it recurs in its column."""
    top = rows[:HEADER_WITHIN]
    for index, row in enumerate(top):
        if is_comment(row) or sum(map(bool, row)) < 2 or has_numbers(row):
            continue
        for at, cell in enumerate(row):
            if bare(cell) in ID_COLUMNS and not (bare(cell) in _ALSO_VALUES and _is_column_value(top, index, at)):
                return index
    return None


def _is_column_value(rows: Sequence[list[str]], index: int, at: int) -> bool:
    """Whether a cell such as `case` is a value of its column, rather than the column's name."""
    row = rows[index]
    if any(other[at : at + 1] == [row[at]] and other != row for other in rows):
        return True
    # Under a row that could be the header, only what looks like ids below makes it a name.
    headed = any(not is_comment(above) and _count_names(above) >= _count_names(row) for above in rows[:index])
    return headed and not any(has_digit(below[at]) for below in rows[index + 1 :] if len(below) > at)


def _count_names(row: list[str]) -> int:
    return len(set(row) - {""})


def find_header(name: str, top: list[list[str]]) -> tuple[int, list[str]]:
    """The header's index among a table's first rows, and its cells. Titles and `#` lines may stand above it."""
    by_id = id_header(top)
    last = sum(1 for _ in takewhile(is_comment, top)) - 1
    if last >= 0 and by_id is None and not ID_COLUMNS.isdisjoint(map(bare, top[last])):  # written as a comment
        top = [*top[:last], [top[last][0].lstrip("# "), *top[last][1:]], *top[last + 1 :]]
        by_id = id_header(top)
    named = [0 if is_comment(row) else _count_names(row) for row in top]
    if not any(named):
        raise InputError(f"{name} is empty. Export the table again.")
    header = next(index for index, cells in enumerate(named) if cells > max(named) / 2)
    if by_id is not None and named[by_id] >= named[header]:
        header = by_id
    return header, top[header]
