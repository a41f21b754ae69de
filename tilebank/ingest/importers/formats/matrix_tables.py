"""Tables with a vector for each slide: an id column, and a column of lists or numbered columns."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tilebank.errors import InputError, listing
from tilebank.ingest.importers.formats.features import Features, require_credible_size
from tilebank.ingest.importers.formats.matrices import ID_NAMES, VECTOR_NAMES, find_key, rows_of
from tilebank.ingest.tables.header import PATIENT_COLUMNS
from tilebank.ingest.tables.read import Table, read_table
from tilebank.ingest.tables.slide_table import slide_patients

MIN_COLUMNS = 3  # `marker1` and `marker2` are no vector
INDEXES = ("column_1", "Unnamed: 0", "__index_level_0__")  # what pandas's unnamed index is called


def describe_text(path: Path) -> list[Features]:
    """The features in a CSV or TSV table, or nothing if it has no vectors."""
    table = read_table(path)
    frame = table.frame
    if numbered := _numbered(frame.columns):
        numbers = pl.DataFrame([table.values(name) for name in numbered]).cast(pl.Float32, strict=False)
        return _rows(path, frame.drop(numbered).to_arrow(), numbers.to_numpy(order="c"))
    bracketed = [name for name in frame.columns if re.match(r"\[\s*[-+.\d]", frame[name][0] or "")]
    if not (column := _list_column(bracketed)):
        return []
    lists = frame[column].str.extract_all(r"[^\s,;\[\]]+").cast(pl.List(pl.Float32), strict=False)
    return _rows(path, frame.to_arrow(), _stacked(lists.to_arrow()))


def describe_parquet(path: Path) -> list[Features]:
    """The features in a Parquet table, or nothing if it has no vectors."""
    with pq.ParquetFile(path) as file:
        fields = list(file.schema_arrow)
        numbered = _numbered([field.name for field in fields if _is_number(field.type)])
        column = _list_column([field.name for field in fields if _is_list(field.type)])
        if not (numbered or column):
            return []
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
        require_credible_size(path, sum(max(4 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks))
        table = file.read(use_threads=False)
    table.validate(full=True)
    if column:
        return _rows(path, table, _stacked(table[column].combine_chunks()))
    return _rows(path, table, np.column_stack([table[name].to_numpy() for name in numbered]))


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and _is_number(kind.value_type)


def _numbered(columns: list[str]) -> list[str]:
    """The columns `0`, `1`, … or `feat_1`, `feat_2`, …, in the order of their numbers."""
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for column in columns:
        if match := re.fullmatch(r"(.*?)([0-9]{1,9})", column):
            series[match[1]][int(match[2])] = column
    found = [run for run in series.values() if len(run) >= MIN_COLUMNS and min(run) <= 1]
    longest = max(found, key=len, default={})
    if len(rivals := [run[min(run)] for run in found if len(run) == len(longest)]) > 1:
        raise InputError(f"It has several series of numbered columns, from {listing(rivals)}. Save each in a file.")
    numbers = sorted(longest)
    for expected, number in enumerate(numbers, min(numbers, default=0)):
        if number != expected:
            raise InputError(f"Its numbered columns lack number {expected}. Export the table again.")
    return [longest[number] for number in numbers]


def _list_column(columns: list[str]) -> str | None:
    usual = find_key(columns, VECTOR_NAMES)
    if len(columns) > 1 and not usual:
        raise InputError(f"It has several columns of vectors: {listing(columns)}. Name the right one `embedding`.")
    return usual or next(iter(columns), None)


def _stacked(lists: pa.Array) -> np.ndarray:
    lengths = lists.value_lengths().fill_null(0).to_numpy()
    if not len(lengths):
        raise InputError("It has no rows. Export the table again.")
    for row in np.flatnonzero(lengths != lengths[0]):
        raise InputError(f"Its row {row + 1} has {lengths[row]} values, and row 1 has {lengths[0]}. Correct the table.")
    return lists.flatten().to_numpy(zero_copy_only=False).reshape(len(lengths), lengths[0])


def _rows(path: Path, table: pa.Table, matrix: np.ndarray) -> list[Features]:
    columns = table.column_names
    index = next((name for name in INDEXES if name in columns and not _counts_rows(table[name])), None)
    if not (ids := find_key(columns, ID_NAMES) or index):
        raise InputError("It has vectors, but no column of ids. Add one named slide_id.")
    patients = None
    if (column := find_key(columns, PATIENT_COLUMNS)) and column != ids:
        patients = _patients(path, table, ids, column)
    return rows_of(path, matrix, ids, table[ids].to_pylist(), patients)


def _counts_rows(column: pa.ChunkedArray) -> bool:
    return all(str(value).isdigit() for value in column.to_pylist())


def _patients(path: Path, table: pa.Table, ids: str, column: str) -> list[str | None]:
    """Each row's patient, read as from a slide table, so that `NA` does not make strangers one patient."""
    slides, patients = ([None if v is None else str(v).strip() for v in table[c].to_pylist()] for c in (ids, column))
    frame = pl.DataFrame({ids: slides, column: patients}, dict.fromkeys((ids, column), pl.String))
    listed = slide_patients(Table(path.name, frame, range(1, len(frame) + 1)), ids, column)
    return [listed.get(slide or "") for slide in slides]
