"""Taking a condition apart into its terms on patients and slides, and those on tiles."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from typing import Any, Self

from tilebank.errors import QueryError
from tilebank.query.engine.sql_text import closing, edited, tokens


@dataclass(frozen=True)
class TileCondition:
    """A condition that chooses tiles. It may name labels of patients and slides too, as within an OR."""

    text: str
    columns: tuple[str, ...]  # those of tiles that it reads

    @classmethod
    def of(cls, text: str, tile_columns: Collection[str]) -> Self:
        return cls(text, tuple(sorted(columns_in(text) & {*tile_columns})))

    @property
    def key(self) -> str:
        """Equal for conditions that differ only in spaces, comments, letter case or the order of their terms."""
        spelled = ([_plain(token[0]) for token in tokens(term)] for term in terms(self.text))
        return "\n".join(sorted({" ".join(term) for term in spelled}))

    def also(self, other: "TileCondition") -> "TileCondition":
        text = _joined(list(dict.fromkeys([*terms(self.text), *terms(other.text)])))
        return TileCondition(text, tuple(sorted({*self.columns, *other.columns})))


def split(condition: str, tile_columns: Collection[str], params: Any = None) -> tuple[str | None, TileCondition | None]:
    """The terms that name no tile column, and the others. Those hold their parameters' values, for a run to keep."""
    if columns_in(condition).isdisjoint(tile_columns):
        return condition, None
    coarse: list[str] = []
    fine: list[str] = []
    for term in terms(condition):
        is_drawn = any(token[0].lower() == "random" for token in tokens(term))  # for each tile, as SQL would
        (fine if is_drawn or not columns_in(term).isdisjoint(tile_columns) else coarse).append(term)
    return _joined(coarse) or None, TileCondition.of(_with_values(_joined(fine), params), tile_columns)


def columns_in(condition: str) -> set[str]:
    """The words that stand where a column may, outside subqueries."""
    texts = ["", *(_plain(token[0]) for token in tokens(condition)), ""]
    found = set()
    place = 1
    while place < len(texts) - 1:
        before, text, after = texts[place - 1 : place + 2]
        if text == "(" and after in ("select", "with"):
            place = closing(texts, place)
        elif before not in ("as", ":", "$") and after not in ("(", ".") and not after.startswith("'"):
            found.add(text)
        place += 1
    return found


def terms(condition: str) -> list[str]:
    """The parts of a condition that must all hold, without the brackets around each."""
    found = tokens(condition)
    texts = [token[0].lower() for token in found]
    parts = []
    waiting = [(0, len(texts))]
    while waiting:
        start, end = waiting.pop()
        if start == end:  # the SQL engine says what is wrong
            return [condition]
        if _is_bracketed(texts, start, end):
            waiting.append((start + 1, end - 1))
            continue
        places = list(_connectives(texts, start, end))
        if not places or any(texts[place] == "or" for place in places):
            parts.append(condition[found[start].start() : found[end - 1].end()])
        else:
            waiting += reversed(list(zip([start, *(place + 1 for place in places)], [*places, end], strict=True)))
    return parts


def _is_bracketed(texts: list[str], start: int, end: int) -> bool:
    if (texts[start], texts[end - 1]) != ("(", ")"):
        return False
    return closing(texts, start) == end - 1 and texts[start + 1] not in ("select", "with")


def _connectives(texts: list[str], start: int, end: int) -> Iterator[int]:
    """The places of each AND and OR that lies in no bracket, CASE or BETWEEN."""
    depth = 0
    betweens = 0
    for place in range(start, end):
        text = texts[place]
        depth += (text in ("(", "[", "case")) - (text in (")", "]") or (text == "end" and depth > 0))
        if depth:
            continue
        if text == "between":
            betweens += 1
        elif text == "and" and betweens:
            betweens -= 1
        elif text in ("and", "or"):
            yield place


def _joined(parts: list[str]) -> str:
    def has_or(part: str) -> bool:
        return any(token[0].lower() == "or" for token in tokens(part))

    return " and ".join(f"({part})" if len(parts) > 1 and has_or(part) else part for part in parts)


def _plain(token: str) -> str:
    return token if token.startswith("'") else token.lower().strip('"')


def _with_values(condition: str, params: Any) -> str:
    """The condition with each parameter's value in its place."""
    from tilebank.query.engine.session import bound  # DataFusion is slow to import

    values, found = bound(params) or {}, tokens(condition)
    named = ((sign, name) for sign, name in pairwise(found) if sign[0] == "$" and name[0] in values)
    return edited(condition, (((sign.start(), name.end()), _literal(values[name[0]].as_py())) for sign, name in named))


def _literal(value: Any) -> str:
    match value:
        case None:
            return "null"
        case str():
            return "'" + value.replace("'", "''") + "'"
        case float() if not math.isfinite(value):
            return f"cast('{value}' as double)"
        case int() | float():
            return f"({value!r})" if repr(value).startswith("-") else repr(value)
        case date():
            return f"'{value.isoformat()}'"
        case list():
            return f"[{', '.join(map(_literal, value))}]"
    raise QueryError(f"A parameter of a condition on tiles is a number, a text, a date or a list. Got {value!r}.")
