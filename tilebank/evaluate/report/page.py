"""An HTML page with no script and no link to the outside, and the same figures and tables as files."""

import io
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any

import polars as pl
from matplotlib.figure import Figure

from tilebank.evaluate.runs.tables import write_csv
from tilebank.names import identifier
from tilebank.output.files import write_file

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Page:
    """Every text that it is given is escaped."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.headings: list[str] = []
        self.files: dict[str, pl.DataFrame | bytes] = {}

    def heading(self, title: str) -> None:
        if title not in self.headings:
            self.parts.append(f'<h2 id="{identifier(title)}">{escape(title)}</h2>')
            self.headings.append(title)

    def text(self, text: str, style: str = "text") -> None:
        self.parts.append(f'<p class="{style}">{escape(text)}</p>')

    def items(self, texts: Iterable[str], style: str = "plain") -> None:
        if items := "".join(f"<li>{escape(text)}</li>" for text in texts):
            self.parts.append(f'<ul class="{style}">{items}</ul>')

    @contextmanager
    def folded(self, title: str, shown: bool = False) -> Iterator[None]:
        self.parts.append(f"<details{' open' * shown}><summary>{escape(title)}</summary>")
        yield
        self.parts.append("</details>")

    @contextmanager
    def box(self, style: str) -> Iterator[None]:
        self.parts.append(f'<div class="{style}">')
        yield
        self.parts.append("</div>")

    def table(self, frame: pl.DataFrame, caption: str = "", name: str = "", ranked: Sequence[str] = ()) -> None:
        """In each row, the best score among `ranked` is bold and the second underlined. A `name` saves it."""
        if frame.is_empty():
            return
        self.save(name, frame)
        upright, rows = len(ranked) > 8, []  # many models' names fit only upright
        kinds = {c.name: "n" if c.dtype.is_numeric() else "t" for c in frame}
        head = "".join(
            f'<th class="{"up" if upright and c in ranked else k}"><span>{escape(c)}</span>' for c, k in kinds.items()
        )
        for row in frame.iter_rows(named=True):
            values = sorted({round(row[c], 3) for c in ranked if row[c] is not None}, reverse=True)
            tags = dict(zip([v for v in values if isinstance(v, float)][: len(ranked) - 1], "bu", strict=False))
            cells = ""
            for column, value in row.items():
                tag = column in ranked and value is not None and tags.get(round(value, 3))
                cells += f'<td class="{kinds[column]}">' + (f"<{tag}>{_shown(value)}</{tag}>" if tag else _shown(value))
            rows.append(f"<tr>{cells}")
        self.parts.append(
            f'<figure>{_caption(caption)}<div class="wide"><table><tr>{head}{"".join(rows)}</table></div></figure>'
        )

    def save(self, name: str, frame: pl.DataFrame) -> None:
        if name and len(frame):
            self.files[f"tables/{name}.csv"] = frame

    def figure(self, figure: Figure, caption: str, name: str, kind: str = "svg") -> None:
        """A picture of tissue is kept as `jpeg`."""
        buffer = io.BytesIO()
        options: Any = {"metadata": {"Date": None}, "bbox_inches": "tight"} if kind == "svg" else {"dpi": 100}
        figure.savefig(buffer, format=kind, **options)
        content = buffer.getvalue()
        if kind == "svg":  # XML forbids control characters
            content = re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]", b"", content)
        self.files[f"figures/{name}.{kind}"] = content
        source = f"data:image/{kind}{'+xml' * (kind == 'svg')};base64,{b64encode(content).decode()}"
        self.parts.append(f'<figure>{_caption(caption)}<img alt="{escape(caption or name)}" src="{source}"></figure>')

    def write(self, folder: Path, title: str, notice: str) -> Path:
        for name, content in self.files.items():
            path = folder / "report" / name
            write_file(path, content) if isinstance(content, bytes) else write_csv(content, path)
        # What an earlier report wrote and this one lacks would pass for current.
        listed = folder / "report" / "files.txt"
        for stale in set(listed.read_text("utf-8").splitlines() if listed.exists() else ()) - self.files.keys():
            if re.fullmatch(r"(figures|tables)/[\w-]+\.(svg|jpeg|csv)", stale):
                (folder / "report" / stale).unlink(missing_ok=True)
        write_file(listed, "\n".join(self.files).encode())
        links = "".join(f'<a href="#{identifier(heading)}">{escape(heading)}</a>' for heading in self.headings)
        html = (
            f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}"><title>{escape(title)}</title>'
            f"<style>{Path(__file__).with_name('report.css').read_text('utf-8')}</style>"
            f'<header><h1>{escape(title)}</h1><p class="notice">{escape(notice)}</p><nav>{links}</nav></header>'
            f"<main>{chr(10).join(self.parts)}</main></html>"
        )
        write_file(folder / "report.html", html.encode())
        return folder / "report.html"


def _caption(text: str) -> str:
    return f"<figcaption>{escape(text)}</figcaption>" if text else ""


def _shown(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
    return "&ndash;" if value is None else escape(str(value))
