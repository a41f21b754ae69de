"""What `labels` prints of each label that it loaded."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import polars as pl

from tilebank.errors import listing
from tilebank.ingest.tables import Table
from tilebank.names import NUMBER
from tilebank.progress import log

MOST_CLASSES = 12  # that the summary spells out
SCHEMA = {"label": str, "level": str, "type": str, "known": int, "missing": int, "classes": str, "read_as_missing": str}


def summarise(labels: Mapping[str, pl.DataFrame], table: Table, columns: Mapping[str, str]) -> pl.DataFrame:
    """`labels` has a frame for each level, and `columns` the table's column behind each label."""
    rows = [
        _describe(frame[name], level, table, columns[name])
        for level, frame in labels.items()
        for name in frame.columns
        if name in columns
    ]
    return pl.DataFrame(rows, SCHEMA, orient="row")


def _describe(values: pl.Series, level: str, table: Table, column: str) -> tuple[Any, ...]:
    """A row of the summary, with a warning for what looks like a slip of the keyboard."""

    def tally(values: pl.Series) -> list[tuple[str, int]]:
        return sorted(values.drop_nulls().alias("value").value_counts().rows(), key=lambda item: (-item[1], item[0]))

    def show(items: list[tuple[str, int]]) -> str | None:
        return "; ".join(f"{value} ({times})" for value, times in items) or None

    classes = tally(values)
    words = [value for value, _ in classes if not re.match(NUMBER, value)]
    if words and len(classes) - len(words) >= min(2 * len(words), MOST_CLASSES):
        log.warning(f"{values.name} is text, not numbers, because of {listing(map(repr, words), 3)}.")
    alike: dict[str, list[str]] = {}
    for word in words:
        folded = re.sub(r"[\s_]|(?<=[^\W\d])-(?=\w)|\.$", "", unicodedata.normalize("NFKC", word).casefold())
        alike.setdefault(folded, []).append(word)
    if twins := [" and ".join(map(repr, group)) for group in alike.values() if len(group) > 1]:
        log.warning(f"{values.name} has near-equal spellings, which stay separate classes: {listing(twins, 3)}.")
    shown = show(classes) if len(classes) <= MOST_CLASSES else f"{len(classes)} different values"
    read_as_missing = show(tally(table.frame[column].filter(table.is_missing(column))))
    nulls = values.null_count()
    return values.name, level, "text" if words else "number", len(values) - nulls, nulls, shown, read_as_missing
