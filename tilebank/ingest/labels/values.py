"""A table's columns as labels: their names, and their values as they are stored."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from tilebank.dates import ISO, read_dates
from tilebank.errors import InputError, listing
from tilebank.ingest.tables.read import Table
from tilebank.names import RESERVED, identifier
from tilebank.output.progress import log

Values = list[str | None]
MAX_REMARKS = 20  # of one kind, however many columns there are


def warn_of_labels(remarks: Mapping[str, str], rest: str) -> None:
    """Warn of each label in `remarks`. Beyond the first few, they are only listed after the words `rest`."""
    for text in list(remarks.values())[:MAX_REMARKS]:
        log.warning(text)
    if more := list(remarks)[MAX_REMARKS:]:
        log.warning(f"{rest}: {listing(more, MAX_REMARKS)}.")


def label_name(column: str, models: Collection[str]) -> str:
    """A column's name in SQL. It ends in `_label` where a fixed column or a model has that name."""
    name = identifier(column)
    return f"{name}_label" if name in RESERVED or name in models else name


def label_columns(columns: Iterable[str], ids: Collection[str]) -> list[str]:
    """The columns that can be labels: not the ids, and not what only numbers the rows."""
    return [c for c in columns if c not in ids and c != "column_1" and any(map(str.isalnum, c))]


def label_names(table: Table, ids: Collection[str], chosen: Sequence[str], models: Collection[str]) -> dict[str, str]:
    """The table's column behind each SQL name."""
    present = set(table.frame.columns)
    columns = [column if column in present else table.require(column) for column in chosen] or table.frame.columns
    names: dict[str, str] = {}
    for column in label_columns(columns, ids):
        if (name := label_name(column, models)) != identifier(column):
            log.warning(f"{column} is loaded as {name}, since {identifier(column)} is already a column.")
        if names.setdefault(name, column) != column:
            raise InputError(
                f"The columns {names[name]!r} and {column!r} of {table.name} would both be the label {name}. "
                "Rename one, or choose columns with --column."
            )
    return names


def label_values(table: Table, names: Mapping[str, str], order: str | None) -> dict[str, Values]:
    """Each label's value in each row. Dates become ISO where they leave no doubt, or where `order` settles it."""
    values: dict[str, Values] = {name: table.values(column).to_list() for name, column in names.items()}
    rewritten = []
    doubts = {}
    for name, cells in values.items():
        if not (dates := read_dates(filter(None, cells), order)):
            continue
        if dates.misfits:
            row = table.rows[cells.index(dates.misfits[0])]
            raise InputError(
                f"{table.name}, row {row}: {names[name]} is {dates.misfits[0]!r}, "
                f"which is no date in the order {order}. Correct the table or --dates."
            )
        if dates.doubtful:
            doubts[name] = (
                f"{name} cannot be compared as dates: {dates.doubt()}. Load it again with --dates dmy, mdy or ymd."
            )
        if iso := {text: read for text, read in dates.iso.items() if not ISO.match(text)}:
            values[name] = [cell and iso.get(cell, cell) for cell in cells]
            earliest = min(iso, key=iso.__getitem__)
            rewritten.append(f"{name} ({earliest} as {iso[earliest]})")
    if rewritten:
        log.info(f"Dates are stored with the year first: {listing(rewritten, MAX_REMARKS)}.")
    warn_of_labels(doubts, "More dates in doubt")
    return values
