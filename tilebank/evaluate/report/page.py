"""An HTML page that needs no script and nothing from outside, and the same figures and tables as files."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import polars as pl
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from tilebank.evaluate.report.tables import Table
from tilebank.evaluate.runs.tables import csv_bytes
from tilebank.names import identifier
from tilebank.output.files import write_file
from tilebank.output.pages import data_url, write_page
from tilebank.output.pictures import jpeg

LEAST_TEXT_PX = 10


class Page:
    """The parts of a report, which `page.html` lays out, and the files that go beside it."""

    def __init__(self) -> None:
        self.parts: list[dict[str, Any]] = []
        self.headings: dict[str, str] = {}  # by anchor
        self.files: dict[str, pl.DataFrame | bytes] = {}
        self._section = "table"

    def heading(self, title: str) -> None:
        """Start a section, unless one has this title already."""
        if (anchor := identifier(title)) not in self.headings:
            self._add("heading", anchor=anchor, title=title)
            self.headings[anchor] = title
        self._section = anchor

    def subheading(self, title: str, level: int = 3) -> None:
        self._add("subheading", title=title, level=level)

    def text(self, text: str, style: str = "text") -> None:
        self._add("text", text=text, style=style)

    def items(self, texts: Iterable[str], style: str = "plain") -> None:
        if texts := list(texts):
            self._add("list", texts=texts, style=style)

    def folded(self, title: str, shown: bool = False, anchor: str = "") -> AbstractContextManager[None]:
        """Put the parts that are added inside behind a title that opens them."""
        self._section = anchor or self._section
        return self._inside("folded", title=title, shown=shown, anchor=anchor)

    def box(self, style: str) -> AbstractContextManager[None]:
        """Lay out the parts that are added inside by a style of `report.css`."""
        return self._inside("box", style=style)

    def table(
        self,
        frame: pl.DataFrame,
        caption: str = "",
        name: str = "",
        ranked: Sequence[str] = (),
        links: Mapping[str, str] | None = None,
    ) -> None:
        """Add a table. In each row the best among `ranked` is bold and the second underlined. A `name` saves it.

        `links` gives the anchor that a text of the first column leads to.
        """
        if len(frame):
            self.save(name, frame)
            self.laid_out(Table.of(frame, ranked, links or {}), caption, name)

    def laid_out(self, table: Table, caption: str, name: str) -> None:
        """Add a table as it is. Without a `name`, it is saved from the page under that of its section."""
        self._add("table", table=table, caption=caption, name=name or self._section)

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

    def figure(self, figure: Figure, caption: str, name: str) -> None:
        """Add a chart, and keep it for `report/figures`."""
        content = self.keep_figure(name, figure)
        source = data_url(content, "image/svg+xml")
        self._add("figure", caption=caption, name=name, alt=caption or name, source=source, least=_least_width(content))

    def keep_figure(self, name: str, figure: Figure) -> bytes:
        """Keep a chart for `report/figures`, and return its SVG."""
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None}, bbox_inches="tight")
        content = re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]", b"", buffer.getvalue())  # XML forbids them
        self.files[f"figures/{name}.svg"] = content
        return content

    def picture(self, picture: Image.Image | NDArray, caption: str, subject: str) -> None:
        """Add a picture of tissue. Where it is enlarged or saved, it is named by its `subject` and caption."""
        alt = f"{subject}: {caption}".replace("\n", ". ")
        source = data_url(jpeg(picture if isinstance(picture, Image.Image) else Image.fromarray(picture)), "image/jpeg")
        self._add("picture", caption=caption, name=identifier(alt)[:120], alt=alt, source=source)

    def keep_picture(self, name: str, picture: Image.Image) -> None:
        """Keep a picture of tissue for `report/figures`."""
        self.files[f"figures/{name}.jpeg"] = jpeg(picture)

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


def _least_width(svg: bytes) -> int:
    """The width in pixels at which a chart's smallest text can still be read. A narrower window scrolls."""
    width = float(re.findall(rb'<svg [^>]*?width="([\d.]+)pt"', svg)[0])
    sizes = re.findall(rb'<text style="[^"]*?font(?:-size)?: [^"]*?([\d.]+)px', svg)
    return round(width * min(LEAST_TEXT_PX / min(map(float, sizes), default=math.inf), 4 / 3))
