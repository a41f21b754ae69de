"""Which rows of a table can matter to a query, told from its optimized plan without reading that table."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from datafusion import Expr, LogicalPlan, col

from tilebank.query.engine.session import SqlEngine

# For each kind of join, the inputs whose unmatched rows have no effect, and those whose rows pass through as they are.
_JOINS = {
    "Inner": ({0, 1}, {0, 1}),
    "Left": ({1}, {0}),
    "Right": ({0}, {1}),
    "LeftSemi": ({0, 1}, {0}),
    "RightSemi": ({0, 1}, {1}),
    "LeftAnti": (set(), {0}),
    "RightAnti": (set(), {1}),
}
_VOLATILE = r"\b(random|uuid|now|current_\w+)\("
_ORDER_DEPENDENT = r"fetch=|WindowAggr|DistinctOn|_value\(|_agg\(|approx_"


@dataclass
class _PrunedScan:
    rows: pl.DataFrame  # the candidates that are left
    names: dict[str, str] = field(default_factory=dict)  # a plan's column, and the candidates' that it carries


def scans(plan: LogicalPlan, table: str) -> list[str]:
    """The line of each scan of a table, wherever in the plan it is."""
    return re.findall(rf"(?m)^ *TableScan: (?:\w+\.)*{table}\b(.*)", plan.display_indent())


def not_null(plan: LogicalPlan) -> set[str]:
    """The columns that a filter on a table's own rows requires to have a value."""
    inputs = plan.inputs()
    if plan.display().startswith("Filter") and inputs[0].display().startswith("TableScan"):
        terms = [term for term in _conjuncts(plan.to_variant().predicate()) if term.variant_name() == "IsNotNull"]
        return {(column(term.to_variant().expr()) or "").rpartition(".")[2] for term in terms}
    return {name for below in inputs for name in not_null(below)}


def prune(plan: LogicalPlan, table: str, candidates: pl.DataFrame, engine: SqlEngine | None = None) -> pl.DataFrame:
    """The `candidates` that pass the query's filters on their ids. With an `engine`, its joins too."""
    numbered = candidates.select(pl.col("^(cohort|patient_id|slide_id|tiling)$")).with_row_index("#")
    recursive = "RecursiveQuery" in plan.display_indent()  # a part of that cannot be run alone
    found = _walk(plan, table, numbered, None if recursive else engine)
    if len(found) != len(scans(plan, table)):  # one is in a place that cannot be walked
        return candidates
    return candidates[pl.concat([numbered["#"].clear(), *(scan.rows["#"] for scan in found)]).unique().sort()]


def _walk(plan: LogicalPlan, table: str, candidates: pl.DataFrame, engine: SqlEngine | None) -> list[_PrunedScan]:
    """Find the scans of a table within a plan, each narrowed by the filters and joins above it."""
    inputs = plan.inputs()
    below = [_walk(child, table, candidates, engine) for child in inputs]
    found = [scan for side in below for scan in side]
    kind = plan.display().partition(":")[0]
    if kind == "TableScan" and scans(plan, table):
        names = {name: name.rpartition(".")[2] for name in _columns(plan)}
        return [_PrunedScan(candidates, {name: own for name, own in names.items() if own in candidates.columns})]
    if not found:
        return []
    if kind == "Filter":
        if inputs[0].display().startswith("TableScan"):  # where the optimizer puts all that it can
            found[0].rows = _filter(found[0].rows, table, plan.to_variant().predicate())
    elif (join := kind.removesuffix(" Join")) in _JOINS:
        for side, own in enumerate(below):
            for scan in own:
                if engine and side in _JOINS[join][0] and not scans(inputs[1 - side], table):
                    pairs = [(pair[side], pair[1 - side]) for pair in plan.to_variant().on()]
                    _join(scan, pairs, inputs[1 - side], engine, inner=join == "Inner")
                if side not in _JOINS[join][1]:
                    scan.names = {}
    else:
        sources = _sources(kind, plan)
        for scan in found:
            scan.names = {name: scan.names[source] for name, source in sources if source in scan.names}
    return found


def _sources(kind: str, plan: LogicalPlan) -> list[tuple[str, str | None]]:
    """Each output column, and the input column that it merely passes on."""
    if kind == "SubqueryAlias":
        sources: list[Any] = _columns(plan.inputs()[0])
    elif kind in ("Projection", "Aggregate"):
        node = plan.to_variant()
        sources = [column(each) for each in (node.projections() if kind == "Projection" else node.group_by_exprs())]
    else:
        return []
    return list(zip(_columns(plan), sources, strict=False))


def _filter(rows: pl.DataFrame, table: str, predicate: Any) -> pl.DataFrame:
    """The rows that pass those terms of a predicate that concern their columns."""
    engine = SqlEngine({table: rows})
    frame = engine.context.table(table)
    for term in _conjuncts(predicate):
        if not re.search(_VOLATILE, str(term)):
            with suppress(Exception):  # it is about other columns
                narrower = frame.filter(Expr(term))
                narrower.execution_plan()
                frame = narrower
    return pl.DataFrame(engine.collect(frame))


def _join(scan: _PrunedScan, pairs: list[tuple[Any, Any]], other: LogicalPlan, engine: SqlEngine, inner: bool) -> None:
    """Narrow a scan to the rows that have a match on the other side of a join."""
    keys = {scan.names[name]: Expr(theirs) for ours, theirs in pairs if (name := column(ours)) in scan.names}
    # The query runs that side again, and must get the same rows.
    if not keys or re.search(_VOLATILE, other.display_indent()):
        return
    engine.repeatable |= bool(re.search(_ORDER_DEPENDENT, other.display_indent()))
    # The other side's ids come along, for a later join on them: from tiles to slides, and on to patients.
    carries = inner and any(name.endswith("slide_id") for name in keys)
    ids = [name for name in _columns(other) if carries and re.fullmatch(r"\w+\.(cohort|patient_id|slide_id)", name)]
    carried = {name: f"{len(scan.rows.columns)} {name}" for name in ids}
    columns = [*keys.values(), *map(col, carried)]
    frame = engine.context.create_dataframe_from_logical_plan(other)
    values = engine.collect(frame.select(*(each.alias(f"#{n}") for n, each in enumerate(columns))).distinct())
    scan.rows = scan.rows.join(pl.DataFrame(values.rename_columns([*keys, *carried.values()])), on=list(keys))
    scan.names |= carried


def _conjuncts(predicate: Any) -> Iterator[Any]:
    """The terms that a predicate joins with AND."""
    waiting = [predicate]
    while waiting:
        term = waiting.pop()
        if term.variant_name() == "BinaryExpr" and term.to_variant().op() == "AND":
            waiting += term.rex_call_operands()
        else:
            yield term


def column(expression: Any) -> str | None:
    """The column that an expression merely names."""
    if expression.variant_name() == "Alias":
        return column(expression.to_variant().expr())
    return expression.to_variant().qualified_name() if expression.variant_name() == "Column" else None


def _columns(plan: LogicalPlan) -> list[str]:
    with suppress(Exception):  # not every kind of node has a Python class
        return list(plan.to_variant().schema().field_names())
    return []
