"""A read-only DataFusion session over given tables, with a memory limit and errors that users can act on."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any, ParamSpec, TypeVar

import polars as pl
import pyarrow as pa
from datafusion import DataFrame, RuntimeEnvBuilder, SessionConfig, SessionContext, SQLOptions, udf

from tilebank.errors import QueryError, TilebankError, listing
from tilebank.output.progress import size
from tilebank.parallel.memory import available_memory
from tilebank.query.engine import isolation
from tilebank.query.engine.comparisons import text_read_as_number
from tilebank.query.engine.dates import with_dates
from tilebank.query.engine.isolation import Batches
from tilebank.query.engine.sql_size import measure
from tilebank.query.engine.sql_text import code, count_rounds, qualify_using, quote_names, rename_compared

READ_ONLY = SQLOptions().with_allow_ddl(False).with_allow_dml(False).with_allow_statements(False)
SETTINGS = {
    "datafusion.catalog.information_schema": "true",
    "datafusion.sql_parser.map_string_types_to_utf8view": "false",
    # Plans then hold subqueries as joins, where pruning can see them.
    "datafusion.optimizer.enable_physical_uncorrelated_scalar_subquery": "false",
}
COUNTED = 0.75  # the share of the limit for what DataFusion counts; batches under way take the rest
MAX_ROUNDS = 10_000  # of a recursive query
MAX_PARAMETER_DEPTH = 8
BATCH_OVERHEAD = 2000  # bytes, for each column

P = ParamSpec("P")
T = TypeVar("T")


class MemoryLimitError(QueryError):
    """A query cannot run within its memory limit, at least as it was planned."""

    @classmethod
    def of(cls, memory: int) -> "MemoryLimitError":
        return cls(f"The query needs more than its memory limit of {size(memory)}. Select less, or raise --memory-gb.")


class TextComparedError(QueryError):
    """A query compares text with a number."""

    def __init__(self, expression: str, detail: str = "") -> None:
        super().__init__(
            f"{expression} is text{detail}, and the query compares it with a number. Compare like with like "
            "(patient_id = '007', age = 60), or convert the text with try_cast(... as double)."
        )
        self.expression = expression


class SqlEngine:
    """A read-only SQL session over tables. Runs on one core unless told otherwise, so rows keep their order."""

    def __init__(self, tables: Mapping[str, Any], memory_gb: float | None = None) -> None:
        self.memory = memory_limit(memory_gb)
        self.tables = tables
        runtime = RuntimeEnvBuilder().with_fair_spill_pool(int(self.memory * COUNTED)).with_disk_manager_os()
        self.context = SessionContext(SessionConfig(SETTINGS).with_target_partitions(1), runtime)
        self.columns: dict[str, list[str]] = {}  # of each table, for messages
        self.repeatable = False  # a part of the query has been run, and must give the same rows again
        self.failures: list[BaseException] = []  # of our own code, which DataFusion only passes on as text
        for name, table in tables.items():
            self.register(name, table)

    def register(self, name: str, table: pl.DataFrame | pa.Table) -> None:
        if isinstance(table, pl.DataFrame):
            table = table.to_arrow()
            table = table.cast(
                pa.schema(f.with_type(pa.string()) if f.type == pa.large_string() else f for f in table.schema)
            )
        batches = table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]
        self.context.register_record_batches(name, [batches])
        self.columns[name] = table.schema.names

    def set(self, option: str, value: object) -> None:
        self.context.sql(f"set datafusion.{option} = {value}")

    def watched(self, function: Callable[P, T]) -> Callable[P, T]:
        """Wrap a function that DataFusion will call, so that its errors reach the user as they are."""

        failures = self.failures  # not the engine: Python could not free a cycle that passes through DataFusion

        def call(*args: P.args, **options: P.kwargs) -> T:
            try:
                return function(*args, **options)
            except (TilebankError, OSError) as error:
                failures.append(error)
                raise

        return call

    def parse(self, query: str, params: Any = None) -> DataFrame:
        """The query as DataFusion's frame, after the rewritings that it needs. `plan` also checks it."""
        if re.search(r"[<=>]\s*(any|some|all)\b", code(query)):
            with suppress(QueryError), self.explained(), isolation.planning():
                renamed = self._parse(rename_compared(query), params)
                renamed.optimized_logical_plan()  # fails for a correlated subquery, which stays as it is written
                return renamed
        return self._parse(query, params)

    def _parse(self, query: str, params: Any) -> DataFrame:
        if re.search("<[=-]>", code(query)):  # DataFusion would read <=> as equality
            raise QueryError("<=> and <-> are no distances here. Write cosine_distance(a, b) or array_distance(a, b).")
        query = quote_names(query, {column for columns in self.columns.values() for column in columns})
        if re.search(r"\bwith\s+recursive\b", code(query)):
            query = count_rounds(query, self._round_counter())
        values = bound(params)
        with self.explained(), isolation.planning():
            qualified = None
            try:
                if re.search(r"\b(using|natural)\b", code(query)):
                    return self.context.sql(qualify_using(query), READ_ONLY, values)
            except Exception as error:  # the rewriting may be at fault, so the query as written has its turn
                qualified = error
            try:
                return self.context.sql(query, READ_ONLY, values)
            except ValueError as error:
                raise qualified if qualified and "Ambiguous reference" in str(error) else error from None

    def _round_counter(self) -> str:
        """Register a function that stops a recursive query after too many rounds, and return its name."""
        rounds = count(1)

        def another_round(rows: pa.Array) -> pa.Array:
            if next(rounds) > MAX_ROUNDS:
                raise QueryError(f"The recursive query has not ended after {MAX_ROUNDS:,} rounds. Make it stop sooner.")
            return rows.is_valid()

        self.context.register_udf(
            udf(self.watched(another_round), [pa.float64()], pa.bool_(), "volatile", "another_round")
        )
        return "another_round"

    def _unoptimized(self, query: str, params: Any) -> DataFrame:
        """The query, for which the optimizer only adds the casts that are implied."""
        self.set("optimizer.max_passes", 0)
        try:
            return self.parse(query, params)
        finally:
            self.set("optimizer.max_passes", 3)

    def analyze(self, query: str, params: Any = None) -> str:
        """The query's plan as text, with the casts that are implied, or nothing if it has no plan."""
        with suppress(QueryError), self.explained(), isolation.planning():
            return self._unoptimized(query, params).optimized_logical_plan().display_indent()
        return ""

    def plan(self, query: str, params: Any = None) -> DataFrame:
        """The query, checked and ready to run."""
        unoptimized = self._unoptimized(query, params)
        with self.explained(), isolation.planning():
            shown = unoptimized.logical_plan().display_indent()
            if re.search(r"(?m)^ *Projection: *$", shown):
                raise QueryError("The query selects no column. Write select * from ..., or name the columns.")
            if text := text_read_as_number(self.context, unoptimized):
                raise TextComparedError(text)
            if "using" in code(query) or "natural" in code(query):
                _require_sure_keys(shown, code(query).replace('"', ""))
        return self.parse(query, params)

    def batches(self, plan: DataFrame, renamed: list[str] | None = None) -> Batches:
        """Run a plan. It yields at least one batch, so that an empty result has its columns."""
        with self.explained():
            names: list[str] = []
            for name in renamed or plan.schema().names:  # a join can give one name twice
                while name in names:
                    name += "_right"
                names.append(name)
            if isolation.is_isolated():
                with isolation.planning():
                    plan.execution_plan()
            stream = (batch.to_pyarrow().rename_columns(names) for batch in plan.execute_stream())
            first = next(stream, None)
            yield (
                pa.record_batch([pa.nulls(0, each) for each in plan.schema().types], names) if first is None else first
            )
            yield from stream

    def collect(self, plan: DataFrame) -> pa.Table:
        return collect(self.batches(plan), self.memory)

    def frame(self, query: str, params: Any = None) -> pl.DataFrame:
        """The result of a user's query."""
        if needs_isolation(query, self.memory):
            run = partial(_run, self.tables, self.columns, self.memory, query, bound(params))
            return pl.DataFrame(collect(isolated(run, query, self.memory), self.memory))
        return pl.DataFrame(self.collect(self.plan(*with_dates(self, query, params))))

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn DataFusion's errors within the block into errors that users can act on."""
        try:
            yield
        except (TilebankError, KeyboardInterrupt, GeneratorExit, SystemExit):
            raise
        except BaseException as error:  # DataFusion raises plain Exception, and BaseException when it panics
            if self.failures:
                failure = self.failures[0]
                self.failures.clear()
                raise failure from None
            if re.search("used disk space|No space left|quota exceeded", str(error)):
                raise MemoryLimitError(
                    "The query spills more than 100 GB, or than TMPDIR has room for. Select less, or raise --memory-gb."
                ) from None
            if isinstance(error, MemoryError) or re.search("Resources exhausted|Not enough memory", str(error)):
                raise MemoryLimitError.of(self.memory) from None
            raise QueryError(self._explain(str(error))) from None

    def _explain(self, message: str) -> str:
        if re.search(r"(DDL|DML|Statement) not supported|only supports a single SQL|COPY", message):
            return "SQL is read-only, and takes one SELECT at a time. To save a result, use --output."
        if found := re.search(r"table (?:function )?'(?:datafusion\.public\.)?(.*?)' not found", message):
            return f"There is no table {found[1]!r}, and SQL reads no other files. The tables: {listing(self.columns)}."
        if found := re.search(r'No field named (\S+?|".*?")\.(?:\s|$)', message):
            name = found[1].rpartition(".")[2].strip('"') or "column"
            known = {column: table for table, columns in self.columns.items() for column in columns}
            close = difflib.get_close_matches(name.lower(), known)
            hint = (
                f"Did you mean {listing(f'{c} (in {known[c]})' for c in close)}?"
                if close
                else f"There are: {listing((c for c in known if c != '#'), 40)}."
            )
            quotes = " Text goes in single quotes." if "(in" not in hint or '"' in found[1] else ""
            return f"There is no column {found[1]} here. {hint}{quotes}"
        if found := re.search(r"Ambiguous reference to unqualified field (\S+)", message):
            tables = [t for t, columns in self.columns.items() if found[1] in columns and self.context.table_exist(t)]
            return f"{found[1]} is in several of the tables. Name one, as in {[*tables, 't'][0]}.{found[1]}."
        if re.search(r"'(avg|sum)\((FixedSize)?List", message):
            return "avg and sum take numbers. For the mean of a group's vectors, use mean_vector(model)."
        if re.search(r"received String|arithmetic expression.*Utf8", message):
            return "The query calculates with text. A label is text if any of its values is no number: use try_cast."
        if re.search(
            r"non-boolean predicate|requires a boolean|operation (\w+ [^.]+ Boolean|Boolean \S+ \w+)", message
        ):
            return (
                "A label is a number or text, not a condition. Compare it with a value, as in high = 1, "
                "or convert true/false, yes/no or 1/0 with dead::boolean."
            )
        # A user's condition is run inside brackets, of which the last stands on a line of its own.
        if found := re.search(r"ParserError.*Expected: (.*), found: \) at Line: \d+, Column: 1\b", message):
            return f"The SQL is not valid: it ends too soon. Expected: {found[1]}."
        found = re.search(r"ParserError.*found: (\w+)", message)
        if found and any((name := found[1].lower()) in columns for columns in self.columns.values()):
            cause = re.sub(r'(?s).*ParserError\("(.*)"\).*', r"\1", message)
            return f'The SQL is not valid: {cause}. If {name} is a word of SQL too, write the column as "{name}".'
        if "(Null -->" in message:
            return "The query calculates with a label that the cohorts queried do not have. Check the cohort."
        if "placeholder" in message.lower():
            return "A parameter has no value. Write $1 and pass a list, or write $name and pass a dict."
        message = re.sub(
            r"(DataFusion|Execution|Arrow) error: |Error during planning: |type_coercion\s+caused by", "", message
        )
        message = re.sub(r'(?s)SQL error: ParserError\("(.*)"\)', r"The SQL is not valid: \1", message)
        return " ".join(re.split("Candidate functions|\nThis issue was", message)[0].split())[:600].rstrip(".") + "."


def memory_limit(memory_gb: float | None) -> int:
    """A query's memory limit in bytes: as given, or else a quarter of what is available."""
    if memory_gb is not None and not 0 < memory_gb < 1e6:
        raise QueryError(f"The memory limit must be a positive number of GB. Got {memory_gb}.")
    return round(memory_gb * 1e9) if memory_gb else available_memory() // 4


def needs_isolation(query: str, memory: int) -> bool:
    """Whether a query might crash DataFusion, or pass the limit unseen. One that surely would is refused."""
    measured = measure(query)
    if measured.largest > memory:
        raise MemoryLimitError.of(memory)
    return not measured.ordinary and not isolation.is_isolated()


def isolated(run: Callable[[], Batches], query: str, memory: int) -> Batches:
    """The batches of `run`, from a process of its own."""
    seconds = 1 + measure(query).written / 2000
    return isolation.batches(run, seconds, isolation.Limit(memory, MemoryLimitError.of(memory)))


def collect(batches: Batches, memory: int) -> pa.Table:
    """Gather batches into a table. One that passes the memory limit is refused."""
    kept = []
    held = 0
    for batch in batches:
        kept.append(batch)
        held += batch.nbytes + BATCH_OVERHEAD * batch.num_columns
        if held > memory:
            batches.close()
            raise QueryError(
                f"The result passes the memory limit of {size(memory)}. "
                "Stream it to a file with output=, select less, or raise memory_gb."
            )
    return pa.concat_tables((pa.table(batch) for batch in kept), promote_options="default")


def _run(tables: Mapping[str, Any], columns: dict[str, list[str]], memory: int, query: str, params: Any) -> Batches:
    engine = SqlEngine(tables, memory / 1e9)
    engine.columns = columns
    return engine.batches(engine.plan(*with_dates(engine, query, params)))


def _require_sure_keys(plan: str, query: str) -> None:
    """Refuse a query that uses an outer join's USING column without naming its table.

    DataFusion may take such a column from the side that has no match.
    """
    for join in re.finditer("(Left|Right|Full) Join: Using (.*)", plan):
        kind, pairs = join.groups()
        rest = re.sub("Join: Using.*", "", plan[: join.start()])
        for left, right in re.findall(r"(\w+\.\w+) = (\w+\.\w+)", pairs):
            for key in {"Left": [right], "Right": [left], "Full": [left, right]}[kind]:
                table, name = key.split(".")
                is_patients = re.search(
                    rf"(SubqueryAlias: {table}\n *|(?=TableScan: {table}\b))TableScan: patients", plan
                )
                asked = re.search(rf"\b{table}\s*\.\s*(\*|{name}\b)", query)
                if re.search(rf"\b{key}\b", rest) and not asked and not (kind == "Left" and is_patients):
                    raise QueryError(
                        f"After this outer join, {name} could be NULL on either side. "
                        f"Say which you mean: {left}, or coalesce({left}, {right})."
                    )


def bound(params: Any) -> dict[str, Any] | None:
    """Values for `$name` from a dict, or for `$1`, `$2`, ... from a list, as Arrow holds them."""
    if params is None:
        return None
    if not isinstance(params, Mapping | list | tuple):
        raise QueryError(f"Parameters must be a dict or a list. Got {type(params).__name__}.")
    items = params.items() if isinstance(params, Mapping) else enumerate(params, 1)
    plain = {str(name): value.to_list() if hasattr(value, "to_list") else value for name, value in items}
    plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in plain.items()}
    _require_shallow(plain)
    try:
        return {name: value if isinstance(value, pa.Scalar) else pa.scalar(value) for name, value in plain.items()}
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise QueryError(f"A parameter must be a number, a text or a list of one kind. {error}.") from None


def _require_shallow(params: Any) -> None:
    """Refuse lists that are nested so deeply that Arrow would overflow its stack."""
    level = [params]
    for _ in range(MAX_PARAMETER_DEPTH + 2):
        distinct = {id(each): each for each in level if isinstance(each, dict | list | tuple)}.values()
        if not distinct:
            return
        level = [item for each in distinct for item in (each.values() if isinstance(each, dict) else each)]
    raise QueryError(f"A parameter nests over {MAX_PARAMETER_DEPTH} lists. Pass a value, or a list of values.")
