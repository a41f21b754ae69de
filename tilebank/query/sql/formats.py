"""Writing a stream of result rows as CSV, JSON, Parquet or a table for people."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import polars as pl
import pyarrow as pa

from tilebank.errors import QueryError, listing
from tilebank.output.files import replacing
from tilebank.output.progress import log, text_table
from tilebank.output.spreadsheets import escape_formulas

Batches = Iterator[pa.RecordBatch]

TABLE_ROWS = 1000


def writer(format: str | None, output: Any, store: str) -> Callable[[Batches], int] | None:
    """The function that writes batches to `output` and counts the rows, or None if the result is to be returned."""
    if output is None:
        if format not in (None, "polars", "arrow", "batches"):
            raise QueryError(f"Without output=, format must be polars, arrow or batches. Got {format!r}.")
        return None
    path = None if hasattr(output, "write") else Path(output).expanduser()
    suffix = path.suffix.lower()[1:] if path else ""
    if suffix in ("xlsx", "tsv", "gz") and format is None:
        format = suffix
    format = format or (suffix if suffix in WRITERS else "csv")
    if format not in WRITERS:
        raise QueryError(f"Cannot write {format}. The formats are: {listing(WRITERS)}.")
    if path and (path.resolve().is_relative_to(store) or not path.parent.is_dir()):
        raise QueryError(f"Cannot write {path}. Give a file in a folder that exists, outside the store.")
    return partial(_to_file, WRITERS[format], path) if path else partial(WRITERS[format], output)


def _to_file(write: Callable[[IO[bytes], Batches], int], path: Path, batches: Batches) -> int:
    """Write batches to a path.

    A query that fails halfway leaves what was there. A pipe or a device is written directly.
    """
    direct = path.exists() and not path.is_file()
    with nullcontext(path) if direct else replacing(path.resolve()) as part, part.open("wb") as file:
        return write(file, batches)


def _frames(batches: Batches) -> Iterator[pl.DataFrame]:
    """Frames that polars can print: no float16, bytes or durations."""
    for batch in batches:
        columns = [_printable(column) for column in batch.columns]
        yield pl.DataFrame(pa.record_batch(columns, batch.schema.names))


def _printable(column: pa.Array) -> pa.Array:
    if getattr(column.type, "value_type", None) == pa.float16():
        return column.cast(pa.list_(pa.float32()))
    if re.match("binary|large_binary|duration|month_day", str(column.type)):
        return pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string())
    return column.cast(pa.float32()) if column.type == pa.float16() else column


def _csv(file: IO[bytes], batches: Batches) -> int:
    rows = 0
    for number, frame in enumerate(_frames(batches)):
        nested = [pl.nth(i) for i, dtype in enumerate(frame.dtypes) if dtype.is_nested()]
        as_json = (
            pl.when(value.is_not_null())
            .then(pl.struct(v=value).struct.json_encode().str.slice(5).str.head(-1))
            .alias(frame.select(value).columns[0])
            for value in nested
        )
        frame = escape_formulas(frame).with_columns(as_json)
        file.write(frame.write_csv(include_header=not number).encode())
        rows += len(frame)
    return rows


def _json(file: IO[bytes], batches: Batches) -> int:
    rows = 0
    for frame in _frames(batches):
        if len(frame):
            file.write((",\n" if rows else "[").encode() + frame.write_ndjson().rstrip().replace("\n", ",\n").encode())
        rows += len(frame)
    file.write(b"]\n" if rows else b"[]\n")
    return rows


def _parquet(file: IO[bytes], batches: Batches) -> int:
    from pyarrow.parquet import ParquetWriter

    first = next(batches)
    rows = 0
    waiting = []
    held = 0
    schema = pa.schema(field.with_nullable(True) for field in first.schema)
    plain = [field.name for field in schema if not pa.types.is_nested(field.type)]  # on vectors, these are slow
    with ParquetWriter(file, schema, use_dictionary=plain, write_statistics=plain) as parquet:
        for batch in chain([first], batches, [None]):
            if batch is not None:
                waiting.append(pa.table(batch).cast(schema))
                rows = rows + len(batch)
                held = held + batch.nbytes
            if waiting and (batch is None or held > 1 << 25):
                parquet.write_table(pa.concat_tables(waiting))
                waiting, held = [], 0
    return rows


def _table(file: IO[bytes], batches: Batches) -> int:
    rows: list[dict[str, str]] = []
    for batch in batches:
        rows += [
            {k: _cell(v) for k, v in row.items()} for row in batch.slice(0, TABLE_ROWS + 1 - len(rows)).to_pylist()
        ]
        if len(rows) > TABLE_ROWS:
            log.warning(f"These are the first {TABLE_ROWS:,} rows. For all, use --format csv or --output.")
            break
    file.write(f"{text_table(rows[:TABLE_ROWS]) or '  '.join(batch.schema.names)}\n".encode())
    return len(rows[:TABLE_ROWS])


def _cell(value: Any) -> str:
    """A value as a table for people shows it."""
    if isinstance(value, list):
        shown = ", ".join(
            f"{item:.4g}" if isinstance(item, float) else _cell(item) for item in value[: 3 if len(value) > 6 else 6]
        )
        return f"[{shown}, ... {len(value):,} values]" if len(value) > 6 else f"[{shown}]"
    if value is None:
        return "NULL"
    text = f"{value:.10g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else json.dumps(text)


WRITERS = {"csv": _csv, "json": _json, "parquet": _parquet, "table": _table}
