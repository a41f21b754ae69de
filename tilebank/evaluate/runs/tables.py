"""The CSV tables of run folders, which are safe in a spreadsheet and read back as they were written."""

from pathlib import Path

import polars as pl
from polars import selectors

from tilebank.evaluate.runs.folders import DamagedRunError
from tilebank.output.files import write_file
from tilebank.output.spreadsheets import escape_formulas, unescape_formulas

IDS = "cohort", "patient_id", "slide_id", "patch", "model", "content", "fingerprint", "link_hash"
COLUMN_TYPES = (
    dict.fromkeys([*IDS, "label", "event", "predicted", "part", "scored", "target", "by", "counted_as"], pl.String)
    | dict.fromkeys(["fold", "seed", "shots"], pl.Int64)
    | dict.fromkeys(["prediction", "risk"], pl.Float64)
)


def csv_bytes(frame: pl.DataFrame) -> bytes:
    """A table as CSV. Undefined numbers become empty cells, and text never becomes a formula."""
    return escape_formulas(frame).with_columns(selectors.float().fill_nan(None)).write_csv().encode()


def write_csv(frame: pl.DataFrame, path: Path) -> None:
    write_file(path, csv_bytes(frame))


def read_csv(path: Path, content: bytes | None = None) -> pl.DataFrame:
    """Read what `write_csv` wrote, or parse its `content`. Ids and labels stay text. Nothing is checked."""
    try:
        content = path.read_bytes() if content is None else content
        header = pl.read_csv(content, infer_schema=False, n_rows=0).columns
        types = {name: pl.Float64 if name.startswith("p_") else COLUMN_TYPES.get(name) for name in header}
        known = {name: dtype for name, dtype in types.items() if dtype}
        frame = pl.read_csv(content, schema_overrides=known, infer_schema_length=0 if known == types else None)
    except (FileNotFoundError, pl.exceptions.PolarsError):
        raise DamagedRunError.of(path, "it is missing or damaged") from None
    empty = [column.name for column in frame if column.name not in known and column.null_count() == len(frame)]
    frame = unescape_formulas(frame.cast(dict.fromkeys(empty, pl.Float64)))
    return frame.rename(lambda name: name.replace('""', '"'))  # polars leaves a header's quotes doubled
