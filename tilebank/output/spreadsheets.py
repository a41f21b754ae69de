"""Text in a CSV file stays text when a spreadsheet opens it."""

import polars as pl
from polars import selectors

# Text that a spreadsheet would run. It is written with one more apostrophe in front.
FORMULA = r"'*\s*(?:[=@]|[+-].*[(|!])"


def escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe before each text that a spreadsheet would run."""
    return frame.with_columns(selectors.string().str.replace(f"^({FORMULA})", "'$1"))


def unescape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Undo `escape_formulas`."""
    return frame.with_columns(selectors.string().str.replace(f"^'({FORMULA})", "$1"))
