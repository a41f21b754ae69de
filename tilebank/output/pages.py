"""HTML pages, from the package's templates. Every value is escaped, and a page loads nothing from outside."""

import hashlib
from base64 import b64encode
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tilebank.output.files import write_file
from tilebank.output.spreadsheets import FORMULA


def data_url(content: bytes, media_type: str) -> str:
    """A picture as the text that embeds it in a page."""
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def write_page(path: Path, template: str, **values: Any) -> None:
    """Fill in a template, which is named by its path within the package and extends `output/page.html`."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = Path(__file__).with_name("page.js").read_text("utf-8")
    # The page lets the browser run this script, by its hash, and no other.
    values |= {"script": script, "script_hash": b64encode(hashlib.sha256(script.encode()).digest()).decode()}
    values["formula"] = FORMULA
    write_file(path, environment.get_template(template).render(values).encode())
