"""A frame laid out for the page: its cells as text, and its columns in blocks that fit on paper."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import polars as pl
from matplotlib import colormaps
from matplotlib.colors import to_hex
from numpy.typing import NDArray

UPRIGHT_FROM = 9  # this many models' names fit only upright
# Widths are in digits. At the size of print, a line of A4 holds this many in the widest of the usual fonts.
PAPER = 108
PADDING = 1
LONG_WORD = 16  # a longer word may be broken
WRITTEN_NUMBER = re.compile(r"[<>] ?[\d.]+|[-+]?\d[\d,]*(\.\d+)?( \([^()]{1,24}\))?")
IDS = ("cohort", "patient_id", "slide_id")


@dataclass(frozen=True)
class Cell:
    text: str
    style: str  # `n` for a number, `t` for text
    tag: str | None = None
    link: str | None = None
    tint: str | None = None


@dataclass(frozen=True)
class Column:
    """`least` is the width below which the column cannot be read."""

    name: str
    style: str  # as a cell's, or `up` for numbers under an upright name
    least: float


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    rows: list[list[Cell]]

    @classmethod
    def of(cls, frame: pl.DataFrame, ranked: Sequence[str], links: Mapping[str, str], digits: int = 3) -> Self:
        """In each row the best among `ranked` is bold and the second underlined. `links` are for the first column."""
        styles = {column.name: "n" if _holds_numbers(column) else "t" for column in frame}
        rows = []
        for row in frame.iter_rows(named=True):
            tags = _emphasis({column: row[column] for column in ranked}, digits)
            first, *rest = (Cell(_shown(value, digits), styles[name], tags.get(name)) for name, value in row.items())
            rows.append([replace(first, link=links.get(first.text)), *rest])
        upright = ranked if len(ranked) >= UPRIGHT_FROM else ()
        columns = [
            _column(name, "up" if name in upright else style, [cell.text for cell in cells])
            for (name, style), cells in zip(styles.items(), zip(*rows, strict=True), strict=True)
        ]
        return cls(columns, rows)

    def tinted(self, shades: NDArray) -> Self:
        """Tint the last columns by `shades` from 0 to 1, with NaN for none. Black text stays easy to read."""
        rows = []
        for row, own in zip(self.rows, shades, strict=True):
            tints = [None if shade != shade else to_hex(colormaps["Blues"](0.5 * shade)) for shade in own]
            start = len(row) - len(tints)
            rows.append(row[:start] + [replace(cell, tint=tint) for cell, tint in zip(row[start:], tints, strict=True)])
        return replace(self, rows=rows)

    @cached_property
    def blocks(self) -> list[Self]:
        """If the table is too wide for paper, its parts. Each repeats the first columns, which name the rows."""
        widths = [column.least + PADDING for column in self.columns]
        if sum(widths) <= PAPER:
            return []
        keys = 1
        while self.columns[keys].style == "t" and sum(widths[: keys + 1]) <= PAPER / 2:
            keys += 1
        room, rest = PAPER - sum(widths[:keys]), sum(widths[keys:])
        even = rest / -(-rest // room)
        parts: list[list[int]] = [[]]
        for number in range(keys, len(widths)):
            used = sum(widths[each] for each in parts[-1])
            if parts[-1] and (used >= even or used + widths[number] > room):
                parts.append([])
            parts[-1].append(number)
        return [self._select([*range(keys), *part]) for part in parts]

    def _select(self, numbers: list[int]) -> Self:
        rows = [[row[number] for number in numbers] for row in self.rows]
        return replace(self, columns=[self.columns[number] for number in numbers], rows=rows)


def _holds_numbers(column: pl.Series) -> bool:
    """Also if they are written with an interval, or as `< 0.001`."""
    if column.dtype != pl.String or column.name in IDS:
        return column.dtype.is_numeric()
    texts = column.drop_nulls()
    return all(map(WRITTEN_NUMBER.fullmatch, texts)) and texts.str.contains(r"[.<>(]").any()


def _column(name: str, style: str, texts: list[str]) -> Column:
    if style == "t":
        longest_word = max((len(word) for text in texts for word in text.split()), default=1)
        least = max(min(longest_word * 1.1, LONG_WORD), min(max(map(len, texts)) * 0.9, 20))
    else:
        least = max(len(text) - 0.45 * len(re.findall(r"[ .,()]", text)) for text in texts)
    if style != "up":  # a header is bold
        least = max([least, *(1.15 * min(len(word), LONG_WORD) for word in name.split())])
    return Column(name, style, round(least, 1))


def _emphasis(scores: dict[str, Any], digits: int) -> dict[str, str]:
    """The tag of the best and of the second-best score, by column, as they are shown. The last gets none."""
    shown = {column: round(score, digits) for column, score in scores.items() if isinstance(score, float)}
    best_first = sorted(set(shown.values()), reverse=True)[: len(scores) - 1]
    tags = dict(zip(best_first, ("b", "u"), strict=False))
    return {column: tags[score] for column, score in shown.items() if score in tags}


def _shown(value: Any, digits: int) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.{digits}f}"
    return "\N{EN DASH}" if value is None else str(value)
