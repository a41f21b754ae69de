"""An HTML page with no script and no link to the outside, and the same figures and tables as files."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import polars as pl
from matplotlib.figure import Figure

from tilebank.evaluate.runs.tables import csv_bytes
from tilebank.names import identifier
from tilebank.output.files import write_file
from tilebank.output.pages import data_url, write_page


class Page:
    """The parts of a report, which `page.html` lays out, and the files that go beside it."""

    def __init__(self) -> None:
        self.parts: list[dict[str, Any]] = []
        self.headings: dict[str, str] = {}  # by anchor
        self.files: dict[str, pl.DataFrame | bytes] = {}

    def heading(self, title: str) -> None:
        """Start a section, unless one has this title already."""
        if (anchor := identifier(title)) not in self.headings:
            self._add("heading", anchor=anchor, title=title)
            self.headings[anchor] = title

    def text(self, text: str, style: str = "text") -> None:
        self._add("text", text=text, style=style)

    def items(self, texts: Iterable[str], style: str = "plain") -> None:
        if texts := list(texts):
            self._add("list", texts=texts, style=style)

    def folded(self, title: str, shown: bool = False, anchor: str = "") -> AbstractContextManager[None]:
        """Put the parts that are added inside behind a title that opens them."""
        return self._inside("folded", title=title, shown=shown, anchor=anchor)

    def box(self, style: str) -> AbstractContextManager[None]:
        """Lay out the parts that are added inside by a style of `report.css`."""
        return self._inside("box", style=style)

    def table(self, frame: pl.DataFrame, caption: str = "", name: str = "", ranked: Sequence[str] = ()) -> None:
        """Add a table. In each row the best among `ranked` is bold and the second underlined. A `name` saves it."""
        if frame.is_empty():
            return
        self.save(name, frame)
        styles = {column.name: "n" if column.dtype.is_numeric() else "t" for column in frame}
        upright = ranked if len(ranked) > 8 else ()  # many models' names fit only upright
        columns = [("up" if column in upright else style, column) for column, style in styles.items()]
        rows = []
        for row in frame.iter_rows(named=True):
            tags = _emphasis({column: row[column] for column in ranked})
            rows.append([(styles[column], _shown(value), tags.get(column)) for column, value in row.items()])
        self._add("table", caption=caption, columns=columns, rows=rows)

    def _add(self, kind: str, **values: Any) -> None:
        self.parts.append({"kind": kind, **values})

    @contextmanager
    def _inside(self, kind: str, **values: Any) -> Iterator[None]:
        outer, self.parts = self.parts, []
        try:
            yield
        finally:
            inner, self.parts = self.parts, outer
            self._add(kind, parts=inner, **values)

    def save(self, name: str, frame: pl.DataFrame) -> None:
        """Keep a table for `report/tables`, unless it is empty or has no name."""
        if name and len(frame):
            self.files[f"tables/{name}.csv"] = frame

    def figure(self, figure: Figure, caption: str, name: str, kind: str = "svg") -> None:
        """Add a figure, and keep it for `report/figures`. For a picture of tissue, `kind` is `jpeg`."""
        buffer = io.BytesIO()
        options: Any = {"metadata": {"Date": None}, "bbox_inches": "tight"} if kind == "svg" else {"dpi": 100}
        figure.savefig(buffer, format=kind, **options)
        content = buffer.getvalue()
        if kind == "svg":  # XML forbids control characters
            content = re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]", b"", content)
        self.files[f"figures/{name}.{kind}"] = content
        source = data_url(content, "image/svg+xml" if kind == "svg" else f"image/{kind}")
        self._add("figure", caption=caption, alt=caption or name, source=source)

    def write(self, folder: Path, title: str, notice: str) -> Path:
        """Write `report.html` and the files beside it, and return the page's path."""
        for name, content in self.files.items():
            path = folder / "report" / name
            write_file(path, content if isinstance(content, bytes) else csv_bytes(content))
        # What an earlier report wrote and this one lacks would pass for current.
        listed = folder / "report" / "files.txt"
        for stale in set(listed.read_text("utf-8").splitlines() if listed.exists() else ()) - self.files.keys():
            if re.fullmatch(r"(figures|tables)/[\w-]+\.(svg|jpeg|csv)", stale):
                (folder / "report" / stale).unlink(missing_ok=True)
        write_file(listed, "\n".join(self.files).encode())
        values = {"title": title, "notice": notice, "headings": self.headings, "parts": self.parts}
        write_page(folder / "report.html", "evaluate/report/page.html", **values)
        return folder / "report.html"


def _emphasis(scores: dict[str, Any]) -> dict[str, str]:
    """The tag of the best and of the second-best score, by column, as they are shown. The last gets none."""
    shown = {column: round(score, 3) for column, score in scores.items() if isinstance(score, float)}
    best_first = sorted(set(shown.values()), reverse=True)[: len(scores) - 1]
    tags = dict(zip(best_first, ("b", "u"), strict=False))
    return {column: tags[score] for column, score in shown.items() if score in tags}


def _shown(value: Any) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.3f}"
    return "\N{EN DASH}" if value is None else str(value)
