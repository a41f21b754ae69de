"""How deep and how large a query is, told from its text before DataFusion recurses over it."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf
from typing import NamedTuple

from tilebank.errors import QueryError
from tilebank.query.engine.sql_text import COMMENT, QUOTED

MAX_CHARACTERS = 10_000_000
MAX_CHAINED = 2000  # operators or set operations, each of which takes the result of the last
MAX_JOINS = 200  # or EXCEPTs and INTERSECTs in a chain
MAX_NESTED = 50  # brackets and CASEs
MAX_STACKED = 30  # casts, subscripts and comparisons of one value
MAX_TERMS = 100_000
MAX_SELECTS = 2001  # as many as the longest chain of unions
MAX_VALUES = 1_000_000_000  # of one `range` or `repeat`
MAX_GROWTH = 1_000_000  # of a value that is joined to itself again and again

_LITERAL = r"(?:'+|-?\d[\d.]*+(?:e[-+]?\d+)?|null)"
_LIST = rf"(?<=[(\[])\s*+(?:{_LITERAL}\s*+,\s*+){{8,}}+"
_ROWS = rf"(?:\(\s*+{_LITERAL}\s*+(?:,\s*+{_LITERAL}\s*+)*+\)\s*+,\s*+){{8,}}+"
_TOKEN = re.compile(rf"""(?P<list>{_LIST}|{_ROWS})|"[^"]*"|'+|\d[\d.]*(?:e[-+]?\d+)?|\w+|::|\|[|>]|[<>!=]=|<>|\S""")
# DataFusion knows more ways to quote than `QUOTED`, so with these the measures cannot be trusted.
_ODD_QUOTING = re.compile(r"\w'|\$\w*\$|`")

_SEPARATORS = {",", "when", "then", "else", "select", "from", "where", "having", "by", "as", "on"}
_SET_OPERATIONS = {"union", "except", "intersect", "minus", "join", "|>"}
_ARITHMETIC = {"+", "-", "*", "/", "%", "||", "div"}
_WORD_OPERATORS = {"is", "not", "in", "between", "like", "ilike", "rlike", "regexp", "similar", "at", "collate", "xor"}
_PREFIXES = {"explain", "interval"}  # each may stand before another
_EXPANDED = {"coalesce", "ifnull", "nvl", "nvl2"}  # DataFusion writes their arguments out twice
_CONCATENATING = re.compile(r"\[|concat(_ws)?|(named_)?struct|row|map|make_\w+|overlay|encode|\w+_(con)?cat|\w+_zip")
_APPENDING = re.compile(r"(array|list)_(append|prepend|push_\w+|union|to_string|join)")
_REPEATING = re.compile(r"repeat|[lr]pad|(array|list)_(repeat|resize)")
_SERIES = {"range", "generate_series"}
_GATHERING = {"unnest", "string_agg", "array_agg"}  # with many rows, these make batches of any size


class QuerySize(NamedTuple):
    """What `measure` finds out about a query."""

    written: float  # terms, not counting what CTEs repeat
    largest: float  # the bytes of the largest value that the query spells out with `repeat` or the like
    ordinary: bool  # DataFusion surely plans it at once, and builds nothing large that its limit does not count


@dataclass
class _Scope:
    """What stands between two brackets, or in a CASE."""

    function: str = ""
    cte: str = ""
    name: str = ""  # the last in it that could be a CTE's
    terms: float = 0
    selects: float = 0
    depth: int = 0  # of the deepest chain that has ended
    inner_depth: int = 0  # of the deepest part in the present chain
    sets: int = 0
    joins: int = 0
    in_between: bool = False  # the next AND belongs to a BETWEEN
    logical: int = 0  # ANDs and ORs in the present chain
    run: int = 0  # other operators since the last of those
    longest_run: int = 0
    stacked: int = 0  # casts, comparisons and the like since the last arithmetic
    copies: float = 1  # how many columns one expression here joins into one value
    operands: float = 0
    tests: int = 0  # INs and BETWEENs since the last AND or OR
    concatenates: bool = False
    growth: float = 1  # of the values that come from its parts and CTEs
    clause: str = ""
    mentions: int = 0  # of columns, in the present chain
    all_mentions: int = 0
    most_mentions: int = 1  # in one selected column
    spread: float = 1  # how often its parts and CTEs repeat a column, if a filter is moved down through them
    arguments: list[list[str]] = field(default_factory=lambda: [[]])

    def end_chain(self) -> None:
        """Close the present chain of operators, as at a comma or a keyword."""
        self.depth = max(self.depth, self.logical + self.longest_run + self.inner_depth)
        self.logical = self.run = self.longest_run = self.stacked = self.inner_depth = self.tests = 0
        self.copies = max(self.copies, self.operands if self.concatenates else 1)
        self.operands, self.concatenates = 0, False
        self.most_mentions = max(self.most_mentions, self.mentions if self.clause == "select" else 1)
        self.all_mentions, self.mentions = self.all_mentions + self.mentions, 0

    def take(self, inner: "_Scope") -> None:
        """Add the measures of a part, or of a CTE, that stands in this one."""
        self.terms += inner.terms
        self.selects += inner.selects
        self.mentions += 1 if inner.selects else inner.all_mentions - inner.function.isidentifier()
        self.spread = max(self.spread, inner.spread * inner.most_mentions)
        self.inner_depth = max(self.inner_depth, inner.depth + inner.sets + 1)
        self.growth = max(self.growth, inner.growth * (inner.copies if inner.selects else 1))

    def number(self, place: int) -> float | None:
        """An argument, if it is written as a number."""
        text = "".join(self.arguments[place]) if place < len(self.arguments) else ""
        return float(text) if re.fullmatch(r"-?\d+(\.\d*)?(e[-+]?\d+)?", text) else None


class _Measurer:
    """Takes a query's tokens one by one, and keeps its measures."""

    def __init__(self) -> None:
        self.open = [_Scope()]
        self.ctes: dict[str, _Scope] = {}
        self.written, self.largest, self.repeats, self.series = 0.0, 0.0, 1.0, 0.0
        self.nested = self.longest_run = self.stacked = self.joins = 0

    def read(self, token: str, before: str) -> None:
        part = self.open[-1]
        part.terms += 1
        self.written += 1
        if token in (")", "]") or (token == "end" and part.function == "case"):
            self.close()
            return
        if token == ",":
            part.arguments.append([])
        elif len(part.arguments[-1]) < 4:
            part.arguments[-1].append(token)
        if token == "[" and re.match(r'[\w")\]]', before) and before not in {"array", *_SEPARATORS}:
            self.operator(token)
            self.open.append(_Scope())
        elif token in ("(", "[", "case"):
            self.open.append(
                _Scope(before if token == "(" else token, part.name if before in ("as", "materialized") else "")
            )
        elif token in _SEPARATORS or token in _SET_OPERATIONS:
            if token != "," or not _concatenates(part.function):
                part.end_chain()
            part.selects += token == "select"
            if token in ("select", "from", "where", "by", "having"):
                part.clause = token
            part.joins += token == "," and part.clause == "from"
            part.sets += token in _SET_OPERATIONS
            part.joins += token in _SET_OPERATIONS and token != "union"
            if token == "union":
                part.joins = 0
        elif token == "and" and part.in_between:
            part.in_between = False
        elif token in ("and", "or"):
            part.logical, part.run, part.stacked, part.tests = part.logical + 1, 0, 0, 0
        elif token in _WORD_OPERATORS or token in _PREFIXES or not re.match(r"""[\w'"$]""", token):
            self.operator(token)
        elif token[0] not in "'0123456789":
            part.operands += before != "."
            part.mentions += before not in (".", "::")
            if before in ("with", "recursive", ","):
                part.name = token.strip('"')
            if before in ("from", "join", ",", "table", "(") and (cte := self.ctes.get(token.strip('"'))):
                part.take(cte)
        self.nested, self.joins = max(self.nested, len(self.open) - 1), max(self.joins, part.joins)

    def operator(self, token: str) -> None:
        part = self.open[-1]
        part.run += token != "."
        if token in ("between", "in"):
            if part.tests:  # DataFusion writes out the test before it for each bound
                part.terms *= 2
            part.tests += 1
        part.longest_run = max(part.longest_run, part.run)
        part.stacked = 0 if token in _ARITHMETIC else part.stacked + 1
        part.concatenates |= token == "||"
        part.in_between |= token == "between"
        self.longest_run, self.stacked = max(self.longest_run, part.run), max(self.stacked, part.stacked)

    def close(self) -> None:
        if len(self.open) == 1:
            return
        inner = self.open.pop()
        self.open[-1].tests += bool(inner.tests and not inner.selects)
        inner.concatenates |= _concatenates(inner.function)
        inner.end_chain()
        if inner.function in _EXPANDED and "(" in inner.arguments[0]:
            inner.terms *= 2
        self.measure_call(inner)
        if inner.cte:  # it counts where it is used
            self.ctes[inner.cte] = inner
            return
        outer = self.open[-1]
        outer.take(inner)
        outer.operands += 1 if inner.selects else inner.copies - inner.function.isidentifier()
        outer.concatenates |= inner.copies > 1 and not inner.selects

    def measure_call(self, call: _Scope) -> None:
        if call.function == "cube":
            call.terms *= 2.0 ** min(len(call.arguments), 64)
        elif _REPEATING.fullmatch(call.function):
            times = call.number(1)
            if times is None:
                self.repeats *= inf
            elif "pad" in call.function:
                self.repeats *= 1 + times / 100
            else:
                self.repeats *= max(times, 1)
            self.largest = max(self.largest, (times or 0) * (8 if "_" in call.function else 1))
        elif call.function in ("replace", "regexp_replace") and len(call.arguments) > 2:
            text = "".join(call.arguments[2])
            self.repeats *= max(len(text) - 2, 1) if set(text) == {"'"} else inf
        elif call.function in _SERIES:
            bounds = [call.number(place) for place in range(len(call.arguments))]
            known = [number for number in bounds if number is not None]
            start, stop, step = [0, *known, 1] if len(known) == 1 else [*known, 1, 1, 1][:3]
            values = abs((stop - start) / (step or 1))
            if len(known) == len(bounds) and values > MAX_VALUES:
                raise _too_large(f"asks {call.function} for over {MAX_VALUES:,} values", "Ask for fewer")
            self.series = max(self.series, values if len(known) == len(bounds) else inf)

    def require_limits(self) -> None:
        part = self.open[-1]
        if self.nested > MAX_NESTED:
            raise _too_large(f"nests over {MAX_NESTED} brackets", "Write it more simply")
        if self.stacked > MAX_STACKED:
            raise _too_large(f"chains over {MAX_STACKED} casts or comparisons", "Write it more simply")
        if part.joins > MAX_JOINS:
            raise _too_large(f"chains over {MAX_JOINS} joins, EXCEPTs or INTERSECTs", "Make several queries")
        if part.sets + max(part.depth, part.logical + part.longest_run + part.inner_depth) > MAX_CHAINED:
            raise _too_large(f"chains over {MAX_CHAINED:,} operators", "Use `in (...)`, or a list as a parameter")
        if max(part.terms, self.written) > MAX_TERMS or part.selects > MAX_SELECTS:
            raise _too_large(
                f"has over {MAX_TERMS:,} terms or {MAX_CHAINED:,} SELECTs, once each CTE is written out where it is "
                "used",
                "Use each CTE once, or make several queries",
            )
        if part.growth > MAX_GROWTH:
            raise _too_large("joins values to themselves again and again", "Concatenate in fewer steps")
        if self.largest > 8 * MAX_VALUES:
            raise _too_large(f"repeats a value over {MAX_VALUES:,} times", "Ask for fewer")


@lru_cache(4)  # a query is parsed several times
def measure(sql: str) -> QuerySize:
    """The size of a query. One that is past the limits is refused."""
    if len(sql) > MAX_CHARACTERS:
        raise _too_large(f"has over {MAX_CHARACTERS:,} characters", "Pass long values as parameters")
    measurer = _Measurer()
    before = ""
    seen = set()
    longest = 0
    blanked = re.sub(rf"(?s){QUOTED}|{COMMENT}", _blank, sql).lower()
    for found in _TOKEN.finditer(blanked):
        token = found[0]
        if found["list"]:
            measurer.written += len(token) / 300
            measurer.open[-1].terms += len(token) / 1000
            longest = max(longest, len(token) // 50 if measurer.open[-1].function not in ("in", "") else 0)
            continue
        measurer.read(token, before)
        measurer.require_limits()
        seen.add(token)
        before = token
        longest = max(longest, len(token))
    whole = measurer.open[0]
    whole.end_chain()
    many_rows = "tiles" in seen or measurer.series > 1000
    ordinary = (
        max(whole.terms, measurer.written) <= 6000
        and all(cte.terms <= 6000 and cte.depth + cte.sets <= 300 for cte in measurer.ctes.values())
        and whole.selects <= 100
        and measurer.joins <= 30
        and whole.depth + whole.sets <= 300
        and measurer.longest_run <= 100
        and max(measurer.nested, measurer.stacked) <= 8
        and whole.growth * whole.copies * measurer.repeats <= 256
        and whole.spread <= 2000
        and max(longest, measurer.series) <= 2000
        and "recursive" not in seen
        and not (many_rows and seen & _GATHERING)
        and not _ODD_QUOTING.search(blanked)
    )
    return QuerySize(measurer.written, measurer.largest, ordinary)


def _blank(found: re.Match[str]) -> str:
    """Blank out a string, as one quote for each of its characters, or a comment, as a space."""
    text = found[0]
    if text.startswith("/*") and ("/*" in text[2:] or text[2:3] in ("!", "+")):
        return "`"  # DataFusion nests comments, and reads hints in them
    return {'"': text, "'": "'" * len(text)}.get(text[0], " ")


def _concatenates(function: str) -> bool:
    return bool(function and (_CONCATENATING.fullmatch(function) or _APPENDING.fullmatch(function)))


def _too_large(cause: str, step: str) -> QueryError:
    return QueryError(f"The query is too large: it {cause}. {step}.")
