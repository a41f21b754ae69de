"""Keeping local paths out of run folders and reports, which are passed on to others."""

import os
import re
from pathlib import Path
from typing import Any

from tilebank.store.io.clients import is_remote

# The folders of an absolute path in a text. A URL's slashes follow a colon or a word, so they are left alone.
_FOLDERS = re.compile(r"""(?:file://|(?<![\w.:/~)\]*%$<-]))~?/(?:[^/\s'"\\]++/)++""")


def relative_to(folder: Path, location: str) -> str:
    """A location as `folder` records it. It starts with `~` if the way from there would spell the home directory."""
    if is_remote(location):
        return location
    path, start, home = Path(location).resolve(), folder.resolve(), _home().resolve()
    if path.is_relative_to(home) and not start.is_relative_to(home):
        return f"~/{path.relative_to(home)}"
    return os.path.relpath(path, start)


def found_from(folder: Path, recorded: str) -> str:
    """The location that `relative_to` recorded, or that an older folder holds whole."""
    if is_remote(recorded):
        return recorded
    return str(_home() / recorded[2:] if recorded.startswith("~/") else folder / recorded)


def last_part(location: str) -> str:
    """The name by which a report calls a store: its folder's name, or its whole URL."""
    return location if is_remote(location) else Path(location).name


def shortened(value: Any) -> Any:
    """A text, or JSON values, with `.../` in place of the folders of each absolute path."""
    if isinstance(value, dict):
        return {key: shortened(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(shortened, value))
    if not isinstance(value, str) or "/" not in value:
        return value
    if len((home := _home()).parts) > 1:  # it may hold a space, or be the whole path
        value = re.sub(rf"(?<![\w.]){re.escape(str(home))}(?![\w.-])", "~", value)
    return _FOLDERS.sub(".../", value)


def _home() -> Path:
    return Path(os.path.expanduser("~"))  # noqa: PTH111 (pathlib raises for a user without a home)
