"""Running a query on `tiles` within its memory limit: as written where that fits, and else with references."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from typing import Any

import polars as pl
import pyarrow as pa
from datafusion import DataFrame, LogicalPlan
from datafusion.expr import Aggregate, Join, RecursiveQuery, Sort, TableScan, WindowExpr

from tilebank.errors import QueryError
from tilebank.parallel.pool import cpus
from tilebank.query.engine.isolation import Batches
from tilebank.query.engine.session import MemoryLimitError, SqlEngine
from tilebank.query.engine.spill import spill_folder
from tilebank.query.engine.sql_text import tokens, without_limit
from tilebank.query.sql import pruning
from tilebank.query.sql.tile_table import BATCH_BYTES, BATCH_ROWS, TileTable
from tilebank.query.sql.vector_references import References, rewritings

ROW_BYTES = 200  # that an operator holds for a tile, besides its vectors
CORE_BYTES = 1 << 27  # of the limit for each core, since each sorts and groups on its own
BATCHES_IN_LIMIT = 400  # merging spilled runs needs room for a few batches of each
MERGES_IN_LIMIT = 16  # a sort sets one such part aside, to merge its rows before it spills them


class TileQuery:
    """A query that reads `tiles`, with the plans to try for it."""

    def __init__(
        self, engine: SqlEngine, table: TileTable, grids: pl.DataFrame, plan: LogicalPlan, query: str, params: Any
    ) -> None:
        """Size up the query. `plan` is the query's optimized plan, and `grids` are those that it needs."""
        self.engine, self.table, self.grids, self.query, self.params = engine, table, grids, query, params
        self.nodes = list(_nodes(plan))
        scans = (node for node, step in self.nodes if isinstance(step, TableScan) and pruning.scans(node, "tiles"))
        read = {name for node in scans for name in self._schema(node).names}
        self.models = sorted(read & table.snapshot.models.keys())
        self.width = table.width(self.models)
        self.rows = int(grids["rows"].sum())
        self.large = self.rows * (self.width + ROW_BYTES) > engine.memory // 4

    def may_overrun(self) -> bool:
        """Whether the query might pass the limit unseen. DataFusion counts little of what windows and groups hold."""
        if self._has(WindowExpr) and self.rows * ROW_BYTES > self.engine.memory:
            return True
        return self.large and self._holds_vectors() and not self._rewritten

    def batches(self) -> Batches:
        """The rows of the first plan that does not run out of memory before it gives one."""
        with ExitStack() as stack:
            if self.large and self._has(Sort | WindowExpr | Aggregate | Join):
                folder = stack.enter_context(spill_folder()).replace("'", "''")
                self.engine.set("runtime.temp_directory", f"'{folder}'")
            refusal = ""
            for batches in self._plans():
                try:
                    first = next(batches)
                except MemoryLimitError as error:
                    refusal = str(error)  # the error itself would keep the plan's memory
                    continue
                stack.callback(batches.close)
                yield first
                yield from batches
                return
            raise MemoryLimitError(refusal)

    def _plans(self) -> Iterator[Batches]:
        """Yield the ways to run the query, from the quickest to the one that needs least memory."""
        engine = self.engine
        batch_bytes = min(BATCH_BYTES, engine.memory // BATCHES_IN_LIMIT)
        batch_rows = min(BATCH_ROWS, max(16, batch_bytes // (self.width + ROW_BYTES)))
        engine.set("execution.batch_size", batch_rows)
        cores = max(1, min(cpus(), engine.memory // CORE_BYTES))
        engine.set("execution.sort_spill_reservation_bytes", engine.memory // (MERGES_IN_LIMIT * max(cores, 2)))
        if self._has(Aggregate | Sort) and not engine.repeatable:
            engine.set("execution.target_partitions", cores)
        sorts = self._has(WindowExpr) or any(
            isinstance(step, Sort) and step.get_fetch_val() is None for _, step in self.nodes
        )
        if not (self.large and self._holds_vectors() and self._rewritten):
            yield self._run(self.query, None, batch_rows, sorts)
        if self._rewritten:
            yield self._run(self.query, self._rewritten, batch_rows, sorts)
        if self._has(Join) and not engine.repeatable:  # a merge join spills, but is planned only for several cores
            engine.set("optimizer.prefer_hash_join", "false")
            engine.set("execution.target_partitions", 2)
            yield self._run(self.query, self._rewritten, batch_rows, sorts=True)
        if self._has(Sort | WindowExpr):  # a whole sort, which spills as a top-k does not, with more room to merge
            engine.set("execution.target_partitions", 1)
            engine.set("execution.sort_spill_reservation_bytes", engine.memory // 6)
            unlimited, rows = without_limit(self.query)
            if self._rewritten:
                yield _only(rows, self._run(unlimited, without_limit(self._rewritten)[0], batch_rows, sorts=True))
            if not (self._rewritten and self._holds_vectors()):  # references are no help where vectors are the key
                yield _only(rows, self._run(unlimited, None, batch_rows, sorts=True))

    def _run(self, query: str, rewritten: str | None, batch_rows: int, sorts: bool) -> Batches:
        engine = self.engine
        engine.failures.clear()
        self.table.register(engine, self.grids, batch_rows, sorts=sorts)
        plan = engine.parse(query, self.params)
        if not rewritten:
            yield from engine.batches(plan)
            return
        self.table.register(engine, self.grids, batch_rows, sorts=sorts, references=self._references)
        readers = {each.type: each.read for each in self._references.values()}
        for batch in engine.batches(engine.parse(rewritten, self.params), plan.schema().names):
            for start in range(0, len(batch) or 1, batch_rows):  # a window may give all its rows at once
                columns = batch.slice(start, batch_rows).columns
                columns = [readers[each.type](each) if each.type in readers else each for each in columns]
                yield pa.record_batch(columns, batch.schema.names)

    def _has(self, kind: Any) -> bool:
        return any(isinstance(step, kind) for _, step in self.nodes)

    def _schema(self, node: LogicalPlan) -> pa.Schema:
        return self.engine.context.create_dataframe_from_logical_plan(node).schema()

    def _holds_vectors(self) -> bool:
        """Whether a step would keep many vectors without spilling them."""

        def has_vectors(node: LogicalPlan) -> bool:
            return any(map(pa.types.is_fixed_size_list, self._schema(node).types))

        for node, step in self.nodes:
            match step:
                case WindowExpr() | Aggregate() if has_vectors(node):
                    return True
                case Sort() if has_vectors(node) and (step.get_fetch_val() or 0) * self.width > self.engine.memory // 8:
                    return True
                case Join() if any(map(has_vectors, node.inputs())):
                    if all(pruning.scans(side, "tiles") for side in node.inputs()):
                        return True
        return False

    @cached_property
    def _references(self) -> dict[str, References]:
        references = {model: self.table.references(self.grids, model) for model in self.models}
        for each in references.values():
            each.register(self.engine)
        return references

    @cached_property
    def _rewritten(self) -> str | None:
        """The query for references, if there is one that gives the same result."""
        if not self.models or self._has(RecursiveQuery):
            return None
        self.table.register(self.engine, self.grids, BATCH_ROWS)
        types = self.engine.parse(self.query, self.params).schema().types
        self.table.register(self.engine, self.grids, BATCH_ROWS, references=self._references)
        names, queries = rewritings(self.query, self.models)
        for query in queries:
            with suppress(QueryError), self.engine.explained():
                return query if self._is_faithful(self.engine.parse(query, self.params), types, names) else None
        return None

    def _is_faithful(self, plan: DataFrame, types: list[pa.DataType], names: Mapping[str, str]) -> bool:
        """Whether references go only by their own model's `names`, and are never ordered or cast.

        Those that are compared get `by_value`.
        """
        written = {token[0].lower().strip('"') for token in tokens(self.query)}
        by_type = {each.type: each for each in self._references.values()}
        if [by_type[each].vector if each in by_type else each for each in plan.schema().types] != types:
            return False
        for node, step in _nodes(plan.optimized_logical_plan()):
            shown = node.display()
            if 'AS Struct("#' in shown:  # one model's references meet another's
                return False
            for field in (field for below in node.inputs() for field in self._schema(below) if field.type in by_type):
                references = by_type[field.type]
                name = field.name.lower()
                bare = rf"(?<!\w){re.escape(field.name)}(?![\w)])"  # and so not read
                is_named = name in written or not re.fullmatch(r"\w+|\w+\(.*", name)  # as DataFusion names its own
                is_ordered = re.search(f"{bare} (ASC|DESC|[<>])", shown)
                if is_ordered or (is_named and names.get(name) != references.model):
                    return False
                is_key = isinstance(step, Join) and re.search(bare, shown)
                is_counted = isinstance(step, Aggregate | WindowExpr) and "DISTINCT" in shown
                if is_key or is_counted or field.type in self._group_types(node, step):
                    references.by_value = True
        return True

    def _group_types(self, node: LogicalPlan, step: Any) -> list[pa.DataType]:
        if not isinstance(step, Aggregate):
            return []
        types = self._schema(node).types
        return types[: len(types) - len(step.aggregate_exprs())]


def _only(rows: range | None, batches: Batches) -> Batches:
    """The rows of these numbers, or all, in at least one batch."""
    if rows is None:
        yield from batches
        return
    passed = 0
    with closing(batches):
        for batch in batches:
            yield batch[max(rows.start - passed, 0) : rows.stop - passed]
            if (passed := passed + len(batch)) >= rows.stop:
                return


def _nodes(plan: LogicalPlan) -> Iterator[tuple[LogicalPlan, Any]]:
    """Each node of a plan, and what it does."""
    waiting = [plan]
    while waiting:
        node = waiting.pop()
        yield node, node.to_variant()
        waiting += node.inputs()
