"""The cells of delimited text, a Parquet file or a data frame, as rows of text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import polars as pl

from tilebank.errors import InputError
from tilebank.ingest.tables.grid import CellGrid, require_size, too_large
from tilebank.ingest.tables.header import HEADER_WITHIN, has_numbers, id_header
from tilebank.ingest.tables.unpacking import TableFile, require_unpacked_size
from tilebank.ingest.tables.workbooks import cell_text, tidy
from tilebank.output.spreadsheets import unescape_formulas

LONGEST_LINE = 20_000_000  # characters
_SAMPLE = 2_000_000  # characters that suffice to tell the separator


def text_grid(file: TableFile) -> CellGrid:
    """Split delimited text, by the separator that fits it best."""
    separator = _separator(file)
    lines = max(file.data.count(b"\n"), file.data.count(b"\r"))
    require_size(file.path, rows=lines, cells=lines + file.data.count(separator.encode()))
    rows = _rows(file, separator)
    top = list(islice(rows, 3))
    grid = CellGrid.of(file.path, chain(top, rows))
    if separator in "\t " and _lacks_corner(top, grid):
        grid = CellGrid(pl.concat([pl.Series([None], dtype=pl.String), grid.cells]), np.r_[0, grid.bounds[1:] + 1])
    if b"'" in file.data:
        grid = CellGrid(unescape_formulas(grid.cells.to_frame()).to_series(), grid.bounds)
    return grid


def text_lines(file: TableFile) -> Iterator[str]:
    """A text file's lines, with their ends. Anything but UTF-8 is refused."""
    advice = 'Save it as "CSV UTF-8" or as XLSX.'
    text = io.TextIOWrapper(io.BytesIO(file.data), "utf-8-sig", newline="")
    try:
        for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE), ""), 1):
            if "\0" in line:
                raise InputError(
                    f"{file.path} is not UTF-8 text: line {number} has NUL bytes, as UTF-16 or a damaged file has. "
                    f"{advice}"
                )
            if len(line) == LONGEST_LINE:
                raise too_large(file.path, f"{LONGEST_LINE:,} characters in line {number}")
            yield line if line.isascii() else tidy(line)
    except UnicodeDecodeError as error:
        raise InputError(f"{file.path} is not UTF-8 text. {advice}") from error


def _separator(file: TableFile) -> str:
    """The separator that fits a file's first lines best."""
    sample = []
    size = 0
    for line in islice(text_lines(file), 4 * HEADER_WITHIN):
        sample.append(line[:_SAMPLE])
        size += len(line)
        if size > _SAMPLE and len(sample) > 8:
            break

    def split(separator: str) -> list[list[str]]:
        rows: list[list[str]] = []
        with suppress(csv.Error):  # by the wrong separator, a wide row is one huge cell
            rows.extend(csv.reader(sample, delimiter=separator, skipinitialspace=True))
        return [list(map(str.strip, row)) for row in rows]

    def fit(separator: str) -> tuple[bool, int]:
        """Whether it sets an id column's name apart, and how many rows it splits into the commonest number of cells."""
        rows = split(separator) if any(separator in line for line in sample) else []
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return id_header(rows) is not None, max(widths.values(), default=0)

    if sample and re.fullmatch(r'"[^"]*"( "[^"]*")+\s*', sample[0]):  # R's write.table
        return " "
    return max("\t;,|", key=fit)


def _rows(file: TableFile, separator: str) -> Iterator[list[str]]:
    """Split lines into cells. A stray quote is harmless within a line, but is refused if it swallows the next."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in chain(text_lines(file), ["\n"]):  # so that a quote which the last line leaves open spans two
            if len(line) > 100_000 and '"' not in line:
                require_size(file.path, columns=line.count(separator))
            taken.append(line)
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if len(taken) > 1:
                unpadded = [re.sub(rf'" +(?=[{separator}\r\n]|$)', '"', line) for line in taken]
                next(csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True))
            taken.clear()
            yield row
    except csv.Error as error:
        line = reader.line_num - len(taken) + 1
        if len(taken) == 1 and not taken[0].count('"') % 2:
            raise too_large(file.path, f"{csv.field_size_limit():,} characters in a cell of line {line}") from error
        raise InputError(
            f"{file.path}, line {line}: a cell opens a quote and does not close it. Look for a stray quote."
        ) from error


def _lacks_corner(top: list[list[str]], grid: CellGrid) -> bool:
    """Whether R wrote the table: each row starts with its name, for which the header has no cell."""
    if len(top) < 2 or len(top[0]) < 2 or not all(top[0]) or top[0][0].startswith("#"):
        return False
    below = np.flatnonzero(grid.filled())[1:]
    if not has_numbers(top[1]) or (np.diff(grid.bounds)[below] != len(top[0]) + 1).any():
        return False
    names, last = grid.columns(below, [0, len(top[0])])
    return names.n_unique() == len(names) and last.null_count() < len(last)


def parquet_grid(file: TableFile) -> CellGrid:
    """Read Parquet, once its footer has shown that it is within the limits."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        footer = parquet.read_metadata(pa.BufferReader(file.data))
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        rows = sum(group.num_rows for group in groups)
        require_size(file.path, rows, footer.num_columns, rows * footer.num_columns)
        require_unpacked_size(file.path, sum(group.total_byte_size for group in groups), file.most)
        # As dictionaries, texts are held once, however often they recur.
        texts = [n for n in range(footer.num_columns) if footer.schema.column(n).physical_type == "BYTE_ARRAY"]
        reader = parquet.ParquetFile(pa.BufferReader(file.data), read_dictionary=texts)
        reader.scan_contents()  # it raises on damage for which `group.column` would end the process
        values = sum(group.column(n).num_values for group in groups for n in range(group.num_columns))
        require_size(file.path, cells=values)  # those in lists count too
        table = reader.read(use_threads=False)
        table.validate(full=True)
        expanded = sum(_expanded_bytes(part) for column in table.columns for part in column.chunks)
        require_unpacked_size(file.path, expanded, file.most)
        return frame_grid(str(file.path), pl.DataFrame(table.replace_schema_metadata()))
    except (pa.ArrowException, OSError, ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(f"{file.path} is not a whole Parquet file ({error}). Save it again.") from error


def _expanded_bytes(array: Any) -> int:
    """The bytes of an Arrow array, with each use of a dictionary's entry counted."""
    import pyarrow as pa
    from pyarrow import compute

    if pa.types.is_struct(array.type):
        return sum(map(_expanded_bytes, array.flatten()))
    if hasattr(array, "values"):
        return _expanded_bytes(array.values)
    if pa.types.is_dictionary(array.type):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return array.nbytes


def frame_grid(name: str, frame: Any) -> CellGrid:
    """A polars or pandas frame, with its column names as the first row."""
    if isinstance(frame, pl.DataFrame):
        require_size(name, frame.height, frame.width, frame.height * frame.width)
        # A float32 0.1 would turn into 0.10000000149 as a Python float.
        frame = frame.with_columns(pl.col(pl.Float32).cast(pl.String).cast(pl.Float64))
        rows: Iterable[Iterable[object]] = frame.iter_rows()
    elif hasattr(frame, "reset_index") and hasattr(frame, "columns"):
        frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
        rows = frame.astype(object).where(frame.notna(), None).to_numpy()
    else:
        raise InputError(f"A table is a file, or a polars or pandas DataFrame, not a {type(frame).__name__}.")
    return CellGrid.of(name, (list(map(cell_text, row)) for row in chain([frame.columns], rows)))
