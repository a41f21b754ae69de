"""Makes labels that hold dates compare, sort and subtract as dates in a query.

Such a label is text. A query that compares it gets ISO text, which sorts as dates do. One that takes it apart, as with
`substr`, gets it as it is stored. Only a query that has no plan on text gets SQL's own type.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

import polars as pl

from tilebank.dates import ISO, SHAPE, Dates, dates_among, parse, read_dates
from tilebank.errors import QueryError, listing
from tilebank.names import RESERVED
from tilebank.query.engine.sql_text import Edit, edited, qualified_start, tokens

TABLES = ("patients", "slides", "labels")
# How a query uses a label. EQUAL groups by it, or looks for a value as it is stored.
AS_DATE, CAST, EQUAL, AS_TEXT = "date", "cast", "equal", "text"

_TEXT_FUNCTION = re.compile(
    r"substr\w*|left|right|split_part|regexp_\w+|replace|translate|reverse|concat\w*|\w*length|strpos|instr|position"
    r"|starts_with|ends_with|contains|string_to_\w+|[lr]pad|overlay|md5"
)
_READS_A_FORMAT = re.compile(r"to_(date|timestamp\w*|unixtime)")
_LITERAL = r'Utf8(?:View)?\("(?P<text>.*?)"\)'
_PLAN_TOKEN = re.compile(rf"{_LITERAL}|(?P<opening>\w*[(\[])|(?P<closing>[)\]])|(?:\w+\.)?(?P<name>\w+)(?![\w.])")
_EQUALS = re.compile(rf" (?:!?= |(?:NOT )?IN \(\[){_LITERAL}")
_MATCHES = re.compile(r" ((NOT )?(I?LIKE|SIMILAR TO) |!?~|\|\|)")
_ITEM_ENDS = re.compile(r"(?: AS (?P<alias>\w+))?(,|\]|$)")
_YEAR_OR_MONTH = re.compile(r"\d{4}(-\d\d)?")
_BOUND = re.compile(r"(\d{4}(-.*)?)?")  # text that falls in its place among ISO dates
_COLUMN = r"\b(?:\w+\.)?(?P<name>\w+)"
_TEXT = r'Utf8(?:View)?\("(?P<text>[^"]*)"\)'
_RANKED = [
    re.compile(rf"{_COLUMN} (?:[<>]=?|(?:NOT )?BETWEEN) {_TEXT}"),
    re.compile(rf"{_COLUMN} (?:NOT )?BETWEEN \S+ AND {_TEXT}"),
    re.compile(rf"{_TEXT} [<>]=? {_COLUMN}"),
]
_CAST_AS_DATE = re.compile(rf"CAST\({_COLUMN} AS (?:Date|Timestamp)")


class DateEngine(Protocol):
    """What is used here of a `SqlEngine`, which passes each of its queries through `with_dates`."""

    tables: Mapping[str, Any]
    columns: dict[str, list[str]]
    context: Any

    def analyze(self, query: str, params: Any = None) -> str: ...

    def register(self, name: str, table: pl.DataFrame) -> None: ...


@dataclass(frozen=True)
class _DateLabel:
    """A label that holds dates. Each cohort's are read on their own."""

    table: str
    name: str
    cohorts: Mapping[str, Dates]

    @property
    def stored(self) -> set[str]:
        return {text for dates in self.cohorts.values() for text in (*dates.iso, *dates.doubtful, *dates.words)}

    @property
    def is_certain(self) -> bool:
        return not any(dates.doubtful for dates in self.cohorts.values())

    @property
    def is_iso(self) -> bool:
        return self.is_certain and all(ISO.match(text) for dates in self.cohorts.values() for text in dates.iso)

    @property
    def has_times(self) -> bool:
        return any(" " in iso for dates in self.cohorts.values() for iso in dates.iso.values())

    def as_iso(self, frame: pl.DataFrame) -> pl.Series:
        rows = zip(frame["cohort"].to_list(), frame[self.name].to_list(), strict=True)
        return pl.Series(self.name, [text and self.cohorts[at].iso.get(text, text) for at, text in rows], pl.String)

    def as_dates(self, frame: pl.DataFrame) -> pl.Series:
        known = {iso: datetime.fromisoformat(iso) for dates in self.cohorts.values() for iso in dates.iso.values()}
        moments = pl.Series(self.name, list(map(known.get, self.as_iso(frame))), pl.Datetime("us"))
        return moments if self.has_times else moments.dt.date()


def with_dates(engine: DateEngine, query: str, params: Any) -> tuple[str, Any]:
    """Give the engine's labels the form that this query needs, and return the query and parameters to run."""
    literals = _literals(query, params)
    asked = _taken_for_dates(engine, query, params, literals)
    labels = {label.name: label for label in _date_labels(engine.tables, asked)}
    if not labels:
        return query, params
    dated = edited(query, _arithmetic(query, labels))
    needs_type = False
    if not (plan := engine.analyze(dated, params)):
        _register(engine, list(labels.values()), as_dates=True)
        plan, needs_type = engine.analyze(dated, params), True
    uses = _uses(plan, labels)
    _require_date_bounds(plan, labels)
    changed = [label for label in labels.values() if _needs_iso(label, uses[label.name], literals, needs_type)]
    if changed or needs_type:
        _register(engine, changed, as_dates=needs_type)
    if not changed:
        return query, params
    kept = {text for name, label in labels.items() if uses[name] and label not in changed for text in label.stored}
    iso = {text: _iso_literal(text, changed) for text in literals - kept}
    return _with_literals(dated, iso), _with_parameters(params, iso)


def _rankings(plan: str) -> list[tuple[str, str]]:
    """Each column that a printed plan finds greater or less than a text, with that text."""
    return [(found["name"], found["text"]) for form in _RANKED for found in form.finditer(plan)]


def _taken_for_dates(engine: DateEngine, query: str, params: Any, literals: set[str]) -> set[str]:
    """The columns that a query holds against a date or casts to one, whatever they contain."""
    dates = {text for text in literals if (written := parse(text)) and not written.short_year}
    if not dates and not re.search(r"(?i)\b(date|timestamp)\b", query):
        return set()
    plan = engine.analyze(query, params)
    return {name for name, text in _rankings(plan) if text in dates} | set(_CAST_AS_DATE.findall(plan))


def _require_date_bounds(plan: str, labels: Mapping[str, _DateLabel]) -> None:
    for name, text in _rankings(plan):
        if name in labels and not _BOUND.fullmatch(text) and not parse(text):
            raise QueryError(f"{name} holds dates, and {text!r} cannot be compared with them. Write it as YYYY-MM-DD.")


def _date_labels(tables: Mapping[str, Any], asked: Collection[str]) -> Iterator[_DateLabel]:
    """The labels that are mostly dates, and those in `asked`."""
    for table in (table for table in TABLES if isinstance(tables.get(table), pl.DataFrame)):
        frame = tables[table]
        for column in frame.iter_columns():
            if column.dtype != pl.String or column.name in RESERVED or "cohort" not in frame:
                continue
            if column.name in asked or column.str.contains(SHAPE).any():
                by_cohort = frame.select("cohort", column.name).drop_nulls().group_by("cohort", maintain_order=True)
                values = dict(by_cohort.agg(pl.col(column.name).unique(maintain_order=True)).rows())
                read = {cohort: read_dates(texts) for cohort, texts in values.items()}
                if column.name in asked or any(read.values()):
                    yield _DateLabel(table, column.name, {at: read[at] or dates_among(values[at]) for at in read})


def _register(engine: DateEngine, labels: list[_DateLabel], as_dates: bool) -> None:
    """Replace the engine's tables with its first ones, in which these labels are ISO text or dates."""
    named = dict(engine.columns)
    for table in (table for table in TABLES if table in engine.tables):
        frame = engine.tables[table]
        own = [label for label in labels if label.table == table]
        engine.context.deregister_table(table)
        engine.register(
            table, frame.with_columns(label.as_dates(frame) if as_dates else label.as_iso(frame) for label in own)
        )
    engine.columns = named


def _arithmetic(query: str, labels: Mapping[str, _DateLabel]) -> Iterator[Edit]:
    """Cast the dates that stand beside a plus or a minus. A difference is then a number of days."""
    found = tokens(query)
    texts = [token[0].lower().strip('"') for token in found] + [""] * 3
    if labels.keys().isdisjoint(texts):
        return
    for place, text in enumerate(texts):
        is_literal = text.startswith("'") and texts[place - 1] not in ("date", "timestamp") and parse(text[1:-1])
        if not (is_literal or (text in labels and texts[place + 1] not in ("(", "."))):
            continue
        first = qualified_start(texts, place)
        if texts[first - 1] in ("+", "-") or texts[place + 1] in ("+", "-"):
            keeps_time = text in labels and labels[text].has_times and texts[place + 2] == "interval"
            start, end = found[first].start(), found[place].end()
            yield (start, start), " cast("
            yield (end, end), " as timestamp) " if keeps_time else " as date) "


def _uses(plan: str, labels: Mapping[str, _DateLabel]) -> dict[str, set[str]]:
    """How a printed plan uses each label, under its own name or another."""
    uses: dict[str, set[str]] = defaultdict(set)
    meanings = {name: {name} for name in labels}
    stored = {name: label.stored for name, label in labels.items()}
    merges_rows = re.search(r"(?m)^ *(Union|Distinct:)", plan)
    for line in (line.strip() for line in reversed(plan.splitlines())):
        if line.startswith(("TableScan", "SubqueryAlias")):
            continue
        around: list[str] = []  # the functions and brackets that are open
        for token in _PLAN_TOKEN.finditer(line):
            if token["opening"]:
                around.append(token["opening"][:-1].lower())
            elif token["closing"]:
                del around[-1:]
            elif token["name"] in meanings and not line.endswith(" AS ", 0, token.start()):
                names = set(meanings[token["name"]])
                item = _whole_item(line, token, around)
                if item and item["alias"]:
                    meanings.setdefault(item["alias"], set()).update(names)
                if item and not merges_rows and line.startswith("Projection"):
                    continue
                for name in names:
                    uses[name].update([EQUAL] if item else _use(line, token, around, stored[name]))
    return uses


def _whole_item(line: str, token: re.Match[str], around: list[str]) -> re.Match[str] | None:
    """What follows a column that is selected, or grouped by, as it is."""
    listed = (
        line.startswith(("Projection", "Aggregate")) and not any(around) and "ORDER BY" not in line[: token.start()]
    )
    listed |= line.startswith("Projection") and not around
    starts = line.endswith((": ", ", ", "["), 0, token.start())
    return _ITEM_ENDS.match(line, token.end()) if listed and starts else None


def _use(line: str, token: re.Match[str], around: list[str], stored: set[str]) -> list[str]:
    """The use that the place of a column in a plan's line shows, if any."""
    inner = around[-1] if around else ""
    end = token.end()
    if inner == "count" or line.startswith((" IS NULL", " IS NOT NULL"), end):
        return []
    is_joined = line.endswith("|| ", 0, token.start())
    has_format = _READS_A_FORMAT.fullmatch(inner) and line.startswith(",", end)
    if is_joined or has_format or _MATCHES.match(line, end) or any(map(_TEXT_FUNCTION.fullmatch, around)):
        return [AS_TEXT]
    if (equal := _EQUALS.match(line, end)) and (equal["text"] in stored or not parse(equal["text"])):
        return [EQUAL]
    return [CAST if inner == "try_cast" and line.startswith((" AS Date", " AS Timestamp"), end) else AS_DATE]


def _needs_iso(label: _DateLabel, uses: set[str], literals: set[str], needs_type: bool) -> bool:
    """Whether the query needs a label's dates in ISO form. It is refused where it might then be wrong."""
    if not uses & {AS_DATE, CAST}:
        return EQUAL in uses and AS_TEXT not in uses and label.is_certain
    for cohort, dates in label.cohorts.items():
        if dates.doubtful:
            raise QueryError(
                f"The dates of {label.name} in cohort {cohort} cannot be compared: {dates.doubt()}. "
                "Load the table with --dates dmy, mdy or ymd."
            )
        # Text puts a year or a month in its place, and a query that names a word has taken care of it.
        words = [word for word in dates.words if needs_type or not (word in literals or _YEAR_OR_MONTH.fullmatch(word))]
        if words and AS_DATE in uses:
            raise QueryError(
                f"{label.name} holds {listing(map(repr, words), 3)} in cohort {cohort}, which is no date such as "
                f"2019-03-24. Correct the table, or write try_cast({label.name} as date), which gives NULL for it."
            )
    if AS_TEXT in uses and not label.is_iso:
        raise QueryError(
            f"The query takes {label.name} both as a date and as the text that was typed. "
            f"Take its parts with date_part('year', {label.name}) or to_char({label.name}, '%Y-%m')."
        )
    return True


def _literals(query: str, params: Any) -> set[str]:
    """Every text that a query holds, in quotes or as a parameter."""
    values = params.values() if isinstance(params, Mapping) else params or ()
    given = {value for value in map(_plain, values) if isinstance(value, str)}
    return given | {token[0][1:-1] for token in tokens(query) if token[0].startswith("'")}


def _plain(value: Any) -> Any:
    """A parameter that Arrow holds as text, as Python's own."""
    return value.as_py() if str(getattr(value, "type", "")) == "string" else value


def _iso_literal(text: str, labels: list[_DateLabel]) -> str:
    """A text of the query as ISO, if it is a date."""
    read = {dates.iso[text] for label in labels for dates in label.cohorts.values() if text in dates.iso}
    if len(read) == 1:
        return read.pop()
    dates = read_dates([text]) or Dates()
    if dates.doubtful:
        raise QueryError(f"The date {dates.doubt()}. Write it as YYYY-MM-DD.")
    return dates.iso.get(text, text)


def _with_literals(query: str, iso: Mapping[str, str]) -> str:
    """The query, with its quoted dates in ISO form."""
    found = tokens(query)
    texts = [token[0] for token in found] + [""]
    edits = []
    for place, text in enumerate(texts):
        has_format = place > 1 and texts[place - 1] == "(" and _READS_A_FORMAT.fullmatch(texts[place - 2].lower())
        if text.startswith("'") and text[1:-1] in iso and not (has_format and texts[place + 1] == ","):
            edits.append((found[place].span(), f"'{iso[text[1:-1]]}'"))
    return edited(query, edits)


def _with_parameters(params: Any, iso: Mapping[str, str]) -> Any:
    """The parameters, with their dates in ISO form."""

    def read(value: Any) -> Any:
        return iso.get(text, text) if isinstance(text := _plain(value), str) else value

    if isinstance(params, Mapping):
        return {name: read(value) for name, value in params.items()}
    return params and list(map(read, params))
