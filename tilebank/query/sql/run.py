"""SQL over one version of a store."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import IO, Any

import polars as pl
import pyarrow as pa

from tilebank.errors import QueryError, count, listing
from tilebank.names import NUMBER
from tilebank.output.progress import log
from tilebank.query.bags.pairing import describe_lacking
from tilebank.query.engine.dates import with_dates
from tilebank.query.engine.isolation import Batches, is_isolated, planning
from tilebank.query.engine.session import (
    SqlEngine,
    TextComparedError,
    bound,
    collect,
    isolated,
    memory_limit,
    needs_isolation,
)
from tilebank.query.engine.sql_text import code, elements_as_float, words
from tilebank.query.labels.catalog import IDS, KEYS, Catalog
from tilebank.query.labels.sample_kinds import BuiltIn
from tilebank.query.sql import formats, pruning
from tilebank.query.sql.tile_query import TileQuery
from tilebank.query.sql.tile_table import BATCH_ROWS, TileTable
from tilebank.query.sql.vector_functions import register_mean_vector
from tilebank.store.snapshot import Snapshot

LABELLED = ("patients", "slides", "tiles")


def sql(
    snapshot: Snapshot,
    query: str,
    params: Any = None,
    *,
    format: str | None = None,
    output: str | os.PathLike[str] | IO[bytes] | None = None,
    memory_gb: float | None = None,
    cohorts: Collection[str] | None = None,
) -> Any:
    """Run a query on this version. `Store.sql` describes the arguments and the result."""
    write = formats.writer(format, output, snapshot.folder.root)
    memory = memory_limit(memory_gb)
    batches = _started(_batches(snapshot, cohorts, query, bound(params), memory))
    if format == "batches":
        return batches
    with closing(batches):
        if write:
            return write(batches)
        table = collect(batches, memory)
    return table if format == "arrow" else pl.DataFrame(table)


def _started(batches: Batches) -> Batches:
    """The same batches, after the first has been made, so that a wrong query is refused by the call itself."""

    def after(first: pa.RecordBatch) -> Batches:
        yield first
        yield from batches

    return after(next(batches))


def _batches(snapshot: Snapshot, cohorts: Collection[str] | None, query: str, params: Any, memory: int) -> Batches:
    """Plan a query and return its batches, from another process if it might crash or overrun this one."""

    def in_own_process() -> Batches:
        return isolated(partial(_batches, snapshot.at(snapshot.version), cohorts, query, params, memory), query, memory)

    if needs_isolation(query, memory):
        return in_own_process()
    whole = Catalog(snapshot, cohorts)
    used = words(query)
    float16_models = [name for name, model in snapshot.models.items() if name in used and model.dtype == "float16"]
    catalogs = _queried(whole, query, params)
    engine = _engine(whole, catalogs, query, memory / 1e9)
    query, params = with_dates(engine, query, params)
    widened = elements_as_float(query, float16_models, partial(engine.analyze, params=params))
    try:
        plan = engine.plan(widened, params)
    except TextComparedError as error:
        raise TextComparedError(error.expression, _why_text(catalogs, error.expression)) from None
    if "tiles" not in used:
        return engine.batches(plan)
    table = TileTable(catalogs["tiles"])
    with engine.explained():
        if re.match(r"\s*explain\b", code(query)):
            table.register(engine, table.grids(), BATCH_ROWS)
            return engine.batches(engine.parse(widened, params))
        with planning():
            optimized = plan.optimized_logical_plan()
        if not (scans := pruning.scans(optimized, "tiles")):
            return engine.batches(plan)
        grids = pruning.prune(optimized, "tiles", table.grids(), engine)
        named = sorted(used & words(" ".join(scans)) & snapshot.models.keys())
        if len(scans) == 1 < len(named):
            grids = table.join_parents(grids, [name for name in named if name in pruning.not_null(optimized)], named)
        table.derive_ahead(grids, words(" ".join(scans)))
        on_tiles = TileQuery(engine, table, grids, optimized, widened, params)
        if not is_isolated() and on_tiles.may_overrun():
            return in_own_process()
        _report_lacking(table, grids, named, optimized.display_indent())
    return on_tiles.batches()


def _engine(whole: Catalog, catalogs: Mapping[str, Catalog], query: str, memory_gb: float | None = None) -> SqlEngine:
    """A session with only the tables and labels that the query could mean, and as yet no tiles."""
    used = words(query)
    everything = used & {"show", "describe", "information_schema"}
    starred = everything or re.search(r"(?<!\()\*\s*(,|from\b|except\b|exclude\b|replace\b|$)", code(query))
    names = {level: [name for name in whole.names(level) if starred or name in used] for level in KEYS}
    tiles = TileTable(catalogs["tiles"]).schema.empty_table()
    tables = {
        "patients": lambda: catalogs["patients"].patients(names["patient"]),
        "slides": lambda: catalogs["slides"].slides(names["slide"]),
        "features": whole.features,
        "tiles": lambda: tiles,
        "models": whole.models,
    }
    engine = SqlEngine({name: build() for name, build in tables.items() if everything or name in used}, memory_gb)
    engine.columns = {name: engine.columns.get(name, []) for name in tables} | {
        "patients": [*KEYS["patient"], *whole.names("patient")],
        "slides": [*whole.all_slides.columns, *whole.names("slide")],
        "tiles": [name for name in tiles.column_names if name not in IDS],
    }
    register_mean_vector(engine)
    engine.context.remove_optimizer_rule("common_sub_expression_eliminate")  # it parts filters from their scans
    return engine


def _queried(whole: Catalog, query: str, params: Any) -> dict[str, Catalog]:
    """For each table with labels, the cohorts that the query's filters leave, since those decide the labels' types."""
    labelled = not all(isinstance(column, BuiltIn) for column in whole.columns)
    if len(whole.cohorts) > 1 and labelled and re.search(r"(?s)\b(where|on|having)\b.*\bcohort\b", code(query)):
        cohorts = pl.DataFrame({"cohort": whole.cohorts})
        # The filters show in any plan, but a plan needs types. Those of all cohorts, or of one, may do.
        for guess in (whole.cohorts, *([name] for name in whole.cohorts)):
            with suppress(QueryError):
                engine = _engine(whole, dict.fromkeys(LABELLED, Catalog(whole.snapshot, guess)), query)
                with engine.explained(), planning():
                    plan = engine.parse(query, params).optimized_logical_plan()
                    left = {table: pruning.prune(plan, table, cohorts)["cohort"] for table in LABELLED}
                return {table: Catalog(whole.snapshot, list(left[table]) or guess) for table in LABELLED}
    return dict.fromkeys(LABELLED, whole)


def _why_text(catalogs: Mapping[str, Catalog], name: str) -> str:
    """The part of a message that shows which values make a label text."""
    level = catalogs["patients"].levels.get(name)
    if level not in KEYS:
        return ""
    values = catalogs[f"{level}s"].text(level, [name]).filter(~pl.col(name).str.contains(NUMBER)).sort("cohort", name)
    examples = (
        f"{value!r} in cohort {cohort}"
        for cohort, value in values.select("cohort", name).unique(maintain_order=True).rows()
    )
    return f" (it holds {listing(examples, 3)})" if len(values) else ""


def _report_lacking(table: TileTable, grids: pl.DataFrame, models: list[str], plan: str) -> None:
    """Say which slides lack a model, unless the query tests for that itself."""
    joined = "array_concat(" in plan
    tested = r"Filter: .*(?<! OR )\b\w+\.{} IS NOT NULL(?! OR )" if joined else r"\b{} IS (NOT )?NULL"
    lacking = table.lacking(grids, [name for name in models if not re.search(tested.format(name), plan)])
    if len(lacking) and joined:
        raise QueryError(
            f"{describe_lacking(lacking)}, where array_concat would give a short vector. "
            f"Add `where {' and '.join(f'{name} is not null' for name in models)}`. "
            "To pair grids that differ, use bags."
        )
    if joined and (apart := table.unpaired(grids, models)):
        log.warning(
            f"The grids of {listing(models)} differ in {count(len(apart), 'slide')} ({listing(apart, 10)}), "
            "so no row has all these models. Bags pair such tiles by position."
        )
    if len(lacking):
        log.warning(f"{describe_lacking(lacking)}, on all or some of their tiles. Those read as NULL.")
