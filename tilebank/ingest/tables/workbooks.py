"""A workbook's sheets as rows of text, read in a process with little memory.

calamine sets memory aside for every cell up to the farthest, and ends its process if it cannot. The child imports
this module, which therefore stays light.
"""

import io
import os
import resource
import unicodedata
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tilebank.errors import InputError, listing
from tilebank.parallel.pool import Process, WorkerLost

# Memory for any workbook, and for each byte of its unpacked parts.
BASE_MEMORY = 400_000_000
MEMORY_PER_BYTE = 20
SILENT_SECONDS = 600


def tidy(text: str) -> str:
    """Text with composed letters and plain spaces, and without the byte order marks that joined files keep."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").replace("\ufeff", "")


def cell_text(value: object) -> str:
    """A cell as its owner would type it: the whole number 7 is `7` even where it is held as a float."""
    if value is None or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    text = str(value)
    return text if text.isascii() else tidy(text)


def read_sheets(path: Path, data: bytes, size: int, sheet: str | None) -> Generator[Any, None, None]:
    """The names of the sheets to read, the visible first; then the rows of each. `size` is the unpacked size."""
    process = Process({"MALLOC_ARENA_MAX": "1"}, SILENT_SECONDS)
    names = None
    try:
        for kind, value in process.messages(partial(_serve, path, data, BASE_MEMORY + MEMORY_PER_BYTE * size, sheet)):
            if kind == "error":
                raise value
            if kind == "item":
                names = list(value) if names is None else names[1:]
                yield value
    except WorkerLost as lost:
        raise _too_sparse(path, names[0] if names else None) from lost
    finally:
        process.stop()


def _too_sparse(path: Path, sheet: str | None) -> InputError:
    where = f"{path}, sheet {sheet!r}," if sheet else str(path)
    return InputError(
        f"{where} takes more memory than the limit for a workbook of its size. "
        "It is damaged, or has a stray cell far from the table, which Ctrl+End finds. "
        "Delete that, or copy the table into a new file."
    )


def _serve(path: Path, data: bytes, room: int, sheet: str | None) -> Generator[Any, None, None]:
    """Yield the sheets' names and then each one's rows. Runs in the child process, within `room` bytes."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # what Rust says of a crash is no use to the user
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold patients' data
    with suppress(ValueError):  # a lower limit is set already
        resource.setrlimit(resource.RLIMIT_DATA, (room, room))
    name = None
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        if sheet is not None and sheet not in book.sheet_names:
            raise InputError(f"{path} has no sheet {sheet!r}. It has {listing(book.sheet_names)}.")
        sheets = sorted(book.sheets_metadata, key=lambda each: each.visible != SheetVisibleEnum.Visible)
        names = [sheet] if sheet else [each.name for each in sheets if each.typ != SheetTypeEnum.ChartSheet]
        yield names
        for name in names:
            cells = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            yield [list(map(cell_text, row)) if row.count("") < len(row) else [] for row in cells]
    except (InputError, GeneratorExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        if isinstance(error, MemoryError) or "Cell limit exceeded" in str(error):
            raise _too_sparse(path, name) from None
        raise InputError(f"{path} is not a readable workbook ({error}). Save it again as XLSX or CSV.") from None
