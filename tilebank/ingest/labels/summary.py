"""What `labels` prints of each label that it loaded."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

import polars as pl

from tilebank.dates import read_dates
from tilebank.errors import listing
from tilebank.ingest.labels.levels import Label
from tilebank.ingest.labels.values import warn_of_labels
from tilebank.names import NUMBER

MAX_CLASSES = 12  # that the summary spells out
LONGEST_CLASS = 100  # characters
SCHEMA = {"label": str, "level": str, "type": str, "known": int, "missing": int, "classes": str, "read_as_missing": str}
_NUMBER = re.compile(NUMBER)


def summarise(labels: Mapping[str, Label], read_as_missing: Mapping[str, Counter[str]]) -> pl.DataFrame:
    """A row about each label, the patients' first, with warnings for what looks like a slip of the keyboard."""
    rows, strays, twins = [], {}, {}
    for name, label in sorted(labels.items(), key=lambda item: item[1].level):
        classes = Counter(label.values.values())
        words = _by_count(classes, (value for value in classes if not _NUMBER.match(value)))
        dates = read_dates(classes) if words else None
        if dates and dates.words:
            strays[name] = f"{name} cannot be compared as dates, because of {listing(map(repr, dates.words), 3)}."
        elif words and len(classes) - len(words) >= min(2 * len(words), MAX_CLASSES):
            strays[name] = f"{name} is text, not numbers, because of {listing(map(repr, words), 3)}."
        if not dates and (alike := _near_equal(words)):
            twins[name] = f"{name} has near-equal spellings, which stay separate classes: {listing(alike, 3)}."
        kind = "text" if words else "number"
        if dates and not dates.doubtful and not dates.words:
            kind = "date"
        shown = _show(classes) if len(classes) <= MAX_CLASSES else f"{len(classes)} different values"
        known = len(label.values)
        rows.append((name, label.level, kind, known, len(label.ids) - known, shown, _show(read_as_missing[name])))
    warn_of_labels(strays, "More columns with stray words")
    warn_of_labels(twins, "More columns with near-equal spellings")
    return pl.DataFrame(rows, SCHEMA, orient="row")


def _by_count(tally: Counter[str], values: Iterable[str]) -> list[str]:
    return sorted(values, key=lambda value: (-tally[value], value))


def _show(tally: Counter[str]) -> str | None:
    def cut(value: str) -> str:
        return value if len(value) <= LONGEST_CLASS else f"{value[:LONGEST_CLASS]}..."

    return "; ".join(f"{cut(value)} ({tally[value]})" for value in _by_count(tally, tally)) or None


def _near_equal(words: list[str]) -> list[str]:
    """The groups of words that differ only in case, spaces or punctuation, each as a phrase."""
    alike: dict[str, list[str]] = {}
    for word in words:
        folded = re.sub(r"[\s_]|(?<=[^\W\d])-(?=\w)|\.$", "", unicodedata.normalize("NFKC", word).casefold())
        alike.setdefault(folded, []).append(word)
    return [" and ".join(map(repr, group)) for group in alike.values() if len(group) > 1]
