"""Finds where DataFusion would silently read text as a number, so that `patient_id = 7` cannot match `007`.

Its Python API does not reach into subqueries or aggregate filters, so this reads the plan as it is printed.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from datafusion import DataFrame, SessionContext

_NUMBER = r"U?Int\d+|Float\d+|Decimal\d+\(\d+, \d+\)"
_TEXT = r"Utf8(?:View)?|LargeUtf8"
_LITERAL = rf'(?s)(?:{_TEXT})\("(.*?)"\)'


def text_read_as_number(context: SessionContext, query: DataFrame) -> str | None:
    """The first text expression that is cast to a number although the query does not say so."""
    implied = Counter(_text_casts(context, query.optimized_logical_plan().display_indent_schema()))
    written = Counter(_text_casts(context, query.logical_plan().display_indent_schema())) if implied else implied
    return next(iter(implied - written)) if implied.total() > written.total() else None


def _text_casts(context: SessionContext, plan: str) -> Iterator[str]:
    plan = re.sub(_LITERAL, lambda found: "'" + re.sub(r"[^\w .+-]", "?", found[1]) + "'", plan)
    is_text: dict[str, bool] = {}
    for line in (line.start() for line in re.finditer("(?m)^", plan)):
        end = plan.find("\n", line) % (len(plan) + 1)
        for operand in _operands(plan[line:end]):
            # A column's type is in the schema of the nearest node below, or above for a correlated subquery.
            sql = _as_constant(operand, plan[end:] + plan[:end])
            if sql not in is_text:
                is_text[sql] = False
                with suppress(Exception):  # what cannot be typed alone is let through
                    is_text[sql] = "string" in str(context.sql(f"select {sql}").schema().field(0).type)
            if is_text[sql]:
                yield re.sub(r"(?:outer_ref|Int64|Float64)\((.*?)\)|\b[^\W\d]\w*\.(?=\w)", r"\1", operand)


def _operands(line: str) -> Iterator[str]:
    """The `E` of each `CAST(E AS a number)`, unless it is plainly a number."""
    opened = []
    for token in re.finditer(rf"\b(CAST)?\(|\(|( AS (?:{_NUMBER}))?\)", line):
        if token[0].endswith("("):
            opened.append(token)
        elif opened and (start := opened.pop())[1] and token[2]:
            operand = line[start.end() : token.start()]
            if not re.fullmatch(rf"(?:{_NUMBER})\([^()]*\)|NULL", operand):
                yield operand


def _as_constant(expression: str, schemas: str) -> str:
    """SQL of the same type as a printed expression, with a typed NULL for each column."""

    def constant(token: re.Match[str]) -> str:
        column = token["column"] and re.search(rf"[\[ ]{re.escape(token['column'])}:(\w+)", schemas)
        if dtype := column[1] if column else token["literal"]:
            return f"arrow_cast(null, '{dtype}')"
        return f" AS {'text' if re.fullmatch(_TEXT, token['cast']) else 'double'})" if token["cast"] else token[0]

    expression = expression.replace("outer_ref(", "(")
    tokens = (
        rf"'[^']*'|\b(?P<literal>{_NUMBER}|Boolean|{_TEXT})\([^()]*\)| AS (?P<cast>{_NUMBER}|{_TEXT})\)"
        r"|(?:\b\w+\.)?\b(?P<column>\w+)\b(?!\()"
    )
    return re.sub(tokens, constant, expression)
