"""Progress and messages, both on stderr, and the wording that they share."""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger("tilebank")


def progress(items: Iterable[Any] | None = None, *, unit: str, total: int | None = None, **options: Any) -> Any:
    """A tqdm bar that shows only on a terminal, and only for work that takes over a second."""
    return tqdm(items, unit=unit, total=total, disable=None, delay=1, leave=False, dynamic_ncols=True, **options)


def size(nbytes: float) -> str:
    """A number of bytes as text, such as `1.50 GB`."""
    return f"{nbytes:.0f} B" if abs(nbytes) < 1000 else re.sub(r"(\w)$", r" \1B", tqdm.format_sizeof(nbytes))


def rounded(value: Any) -> str:
    """A cell for people to read: a number keeps at least two digits, and text stays on its line."""
    if isinstance(value, float):
        return format(value, ".3g" if 0 < abs(value) < 0.01 else ".3f" if abs(value) < 100 else ".1f")
    text = "" if value is None else str(value)
    return text if text.isprintable() else json.dumps(text)


def text_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows under a header, in aligned columns."""
    if not rows:
        return ""
    columns = []
    for name in rows[0]:
        numbers = isinstance(rows[0][name], int)
        cells = [name, *(f"{row[name]:,}" if numbers else str(row[name]) for row in rows)]
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if numbers else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
