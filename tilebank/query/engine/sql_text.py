"""What is read from the text of a query before DataFusion sees it."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from tilebank.names import NUMBER

QUOTED = r""""[^"]*"|'[^']*'"""
COMMENT = r"--[^\n]*|/\*.*?(?:\*/|\Z)"
_CLAUSE = re.compile(r"(?i)\s*(by\b|\(|--|/\*)")  # what follows GROUP or ORDER as a keyword
# Likely names of labels that the parser takes for the start of a clause, in a list of columns.
_KEYWORDS = {"view", "top", "lateral", "exclude", "offset", "limit", "interval", "end", "minus", "returning"}
_JOIN_WORDS = {"join", "inner", "left", "cross", "natural"}
_TAKES_VALUES = r"unnest|(?:array|list)_(?:element|extract|max|min|any_value)"

Edit = tuple[tuple[int, int], str]  # a span of the query, and what takes its place


def code(sql: str) -> str:
    """SQL in lower case, without its strings and comments."""
    return re.sub(rf"(?s){QUOTED}|{COMMENT}", lambda found: found[0] if found[0][0] == '"' else " ", sql).lower()


def words(sql: str) -> set[str]:
    """Every word of a query, in lower case, that could be an identifier."""
    return set(re.findall(r"\w+", code(sql)))


def column_words(sql: str) -> set[str]:
    """The words that could be columns: all but the names of functions."""
    return set(re.findall(r"\b\w+\b(?!\s*\()", code(sql)))


def tokens(sql: str) -> list[re.Match[str]]:
    """Words, quoted names, strings and single signs, without the comments."""
    return [token for token in re.finditer(rf"(?s)({COMMENT})|{QUOTED}|\w+|\S", sql) if not token[1]]


def edited(sql: str, edits: Iterable[Edit]) -> str:
    """The query with these edits made."""
    pieces, done = [], 0
    for (start, end), text in sorted(edits):
        pieces += [sql[done:start], text]
        done = end
    return "".join(pieces) + sql[done:]


def closing(texts: list[str], opening: int) -> int:
    """The place of the token that closes a bracket, or of the last token."""
    depth = 0
    for place in range(opening, len(texts)):
        depth += (texts[place] in ("(", "[")) - (texts[place] in (")", "]"))
        if not depth:
            return place
    return len(texts) - 1


def qualified_start(texts: list[str], place: int) -> int:
    """The place where a column's name starts, with that of its table."""
    while place > 1 and texts[place - 1] == ".":
        place -= 2
    return place


def without_limit(sql: str) -> tuple[str, range | None]:
    """A query without its final LIMIT and OFFSET, and the numbers of the rows that those keep."""
    found = [token for token in tokens(sql) if token[0] != ";"]
    match [token[0].lower() for token in found[-4:]]:
        case ["limit", rows, "offset", start] | ["offset", start, "limit", rows] if (rows + start).isdecimal():
            return sql[: found[-4].start()], range(int(start), int(start) + int(rows))
        case [*_, "limit", rows] if rows.isdecimal():
            return sql[: found[-2].start()], range(int(rows))
    return sql, None


def count_rounds(sql: str, function: str) -> str:
    """Make each round of a recursive CTE call `function`, a condition that takes a number."""
    found = tokens(sql)
    texts = [token[0].lower().strip('"') for token in found]
    edits: list[Edit] = []
    for start in (place for place in range(1, len(texts)) if texts[place - 1 : place + 1] == ["as", "("]):
        end = closing(texts, start)
        place = start + 1
        union = None
        while place < end:
            if texts[place] == "union":
                union = place
            place = closing(texts, place) + 1
        name = start - 2
        if texts[name] == ")":  # a list of its columns
            name = max((place for place in range(name) if texts[place] == "("), default=1) - 1
        if union and texts[name] in texts[union:end]:
            step = found[union + 1 + (texts[union + 1] in ("all", "distinct"))].start()
            edits += [((step, step), "select * from ("), (found[end].span(), f") where {function}(random()))")]
        elif union:  # DataFusion would take it for a recursive one, and drop its ORDER BY and LIMIT
            edits += [(found[start].span(), "(select * from ("), (found[end].span(), "))")]
    return edited(sql, edits)


def rename_compared(sql: str) -> str:
    """Give each subquery of ANY or ALL a name of its own. DataFusion confuses its table with the outer one."""
    found = tokens(sql)
    texts = [token[0].lower() for token in found]
    edits: list[Edit] = []
    for place in range(len(texts)):
        match texts[place : place + 4]:
            case ["=" | "<" | ">", "any" | "some" | "all", "(", "select" | "with"]:
                end = found[closing(texts, place + 2)]
                edits += [(found[place + 2].span(), "(select * from ("), (end.span(), f') "#{place}")')]
    return edited(sql, edits)


def elements_as_float(sql: str, models: Collection[str], analyze: Callable[[str], str]) -> str:
    """Cast to float the single values that are taken out of these float16 models' vectors.

    A model's name may also be given to something else. So `analyze` is asked for the plan of a query in which each
    such place stands beside a NULL, since the plan shows the type that the NULL is cast to.
    """
    places = list(_taken_values(sql, models)) if models and re.search(rf"\[|{_TAKES_VALUES}", code(sql)) else []
    if not places:
        return sql
    numbers: dict[str, int] = {}  # what is written alike gets one number, so that GROUP BY still matches it
    probes: list[Edit] = []
    for start, end, _ in places:
        number = numbers.setdefault(_spelling(sql[start:end]), len(numbers))
        probes += [((start, start), f" case when '#{number}' is null then null else "), ((end, end), " end ")]
    types = defaultdict(set)
    plan = analyze(edited(sql, probes))
    for shown, dtype in re.findall(r'"#(\d+)"\) IS NULL THEN CAST\(NULL AS (.*?)\) ELSE', plan):
        types[int(shown)].add(dtype)
    edits: list[Edit] = []
    for start, end, is_value in places:
        fitting = "Float(16|32)$" if is_value else r"\w*List\([^(]*Float(16|32)"
        if all(re.match(fitting, dtype) for dtype in types[numbers[_spelling(sql[start:end])]]):
            edits += [((start, start), " cast("), ((end, end), " as float)" if is_value else " as float[])")]
    return edited(sql, edits)


def _spelling(expression: str) -> str:
    """An expression without its spaces, quotes and tables' names."""
    return re.sub(r"[a-z_]\w*\.", "", re.sub(r'[\s"]', "", expression.lower()))


def _taken_values(sql: str, models: Collection[str]) -> Iterator[tuple[int, int, bool]]:
    """The spans that are a value of a model's vector (true), or a vector from which a function takes values."""
    found = tokens(sql)
    texts = [token[0].lower().strip('"') for token in found] + [""] * 3
    names = set(models)
    for place, text in enumerate(texts):  # and the names that they are given, as in `select conch as v`
        alias = place + 1 + (texts[place + 1 : place + 2] == ["as"])
        is_item = text in names and texts[place - 1] in ("select", "distinct", ",", ".")
        if is_item and texts[alias].isidentifier() and texts[alias + 1] in (",", "from"):
            names.add(texts[alias])
    for place, text in enumerate(texts):
        is_call = text == "array_concat" and texts[place + 1] == "("
        last = closing(texts, place + 1) if is_call else place
        if names.isdisjoint(texts[place : last + 1]):
            continue
        first = qualified_start(texts, place)
        is_value = False
        while last < len(found) and texts[last + 1] == "[" and not is_value:
            opening, last = last + 1, closing(texts, last + 1)
            signs = "".join(text for text in texts[opening:last] if len(text) == 1)
            is_value = ":" not in signs.replace("::", "")
        is_argument = texts[first - 1] == "(" and re.fullmatch(_TAKES_VALUES, texts[first - 2])
        if last < len(found) and (is_value or is_argument):
            yield found[first].start(), found[last].end(), is_value


def quote_names(sql: str, columns: Collection[str]) -> str:
    """Quote the columns that SQL would misread: `1p19q` is the number 1 named p19q, and `Ä` is not lowered."""

    items = re.finditer(r"(?i)(?:,|\bselect\s)\s*(\w+)(?=\s*(?:,|from\b|as\b))", sql)
    item_starts = {item.start(1) for item in items}

    def quoted(token: re.Match[str]) -> str:
        name = token[0].lower()
        awkward = not name.isascii() or (name[0].isdigit() and not re.match(NUMBER, name))
        awkward |= name in ("group", "order", "cluster", "sort", "distribute") and not _CLAUSE.match(sql, token.end())
        awkward |= name in _KEYWORDS and token.start() in item_starts
        return f'"{name}"' if awkward and name in columns else token[0]

    return re.sub(rf"(?s){QUOTED}|{COMMENT}|\w+", quoted, sql)


@dataclass
class _Select:
    depth: int
    tokens: list[re.Match[str]] = field(default_factory=list)  # without those of its subqueries
    start: int | None = None  # of its FROM clause, among the tokens


def qualify_using(sql: str) -> str:
    """Take the columns of a USING list from the first table. DataFusion takes either side's, or refuses them."""
    selects = [_Select(0)]
    open_selects = selects[:]
    depth = 0
    for token in tokens(sql):
        text = token[0].lower()
        depth += (text == "(") - (text == ")")
        while len(open_selects) > 1 and open_selects[-1].depth > depth - (text == "select"):
            open_selects.pop()
        if text == "select":
            selects.append(_Select(depth))
            open_selects.append(selects[-1])
        select = open_selects[-1]
        select.tokens.append(token)
        if text == "from" and depth == select.depth and select.tokens[-2:][0][0].lower() != "distinct":
            select.start = select.start or len(select.tokens)
    return edited(sql, [edit for select in selects for edit in _using_edits(select)])


def _using_edits(select: _Select) -> list[Edit]:
    """The edits that give one SELECT's shared columns the name of its first table."""
    texts = [token[0].lower() for token in select.tokens] + [""]
    joins = [place for place, text in enumerate(texts) if text in _JOIN_WORDS and place > (select.start or len(texts))]
    if not joins or re.search(r"\b(right|full)( outer)? join", " ".join(texts)):  # there, the first may be NULL
        return []
    lists = [range(place, texts.index(")", place)) for place, text in enumerate(texts) if text == "using"]
    shared = {texts[place] for places in lists for place in places[2::2]}
    if "natural" in texts:
        shared |= {"cohort", "patient_id", "slide_id"}
    first = select.tokens[joins[0] - 1][0]
    edits = [
        (token.span(), f"{first}.{token[0]}")
        for place, token in enumerate(select.tokens)
        if texts[place] in shared
        and texts[place - 1] not in (".", "as")
        and ("order", "by") not in pairwise(texts[select.start : place])
        and not any(place in places for places in lists)
    ]
    around = texts[select.start : joins[0]] + [text for at in lists for text in texts[at.stop + 1 : at.stop + 3]]
    if texts.count("join") == len(lists) and "," not in around:  # each table but the first stands before a USING
        others = (f"{select.tokens[at[0] - 1][0]}.* exclude {' '.join(texts[at[1] : at.stop])})" for at in lists)
        star = ", ".join([f"{first}.*", *others])
        edits += [
            (token.span(), star)
            for place, token in enumerate(select.tokens[: select.start])
            if texts[place] == "*" and texts[place - 1] in ("select", "distinct", ",")
        ]
    return edits
