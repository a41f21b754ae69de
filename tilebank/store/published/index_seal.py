"""The hashes of a vector index's files, kept in its folder. Lance has none, and a damaged index misses neighbours."""

import json
from contextlib import suppress
from typing import Any

from tilebank.store.io import files
from tilebank.store.io.files import LANCE_ERRORS
from tilebank.store.io.folder import Folder
from tilebank.store.published.table import TABLE

SEAL = "tilebank.json"


def seal(folder: Folder, segment: str, fragments: dict[int, str]) -> None:
    """Record an index as it was just built. `fragments` has the vector file behind each fragment id."""
    with files.create_output(folder.uri(TABLE, "_indices", segment, SEAL)) as stream:
        stream.write(json.dumps({"files": _checksums(folder, segment), "fragments": fragments}).encode())


def sealed_fragments(folder: Folder, segment: str) -> dict[int, str]:
    """The vector file behind each fragment id of an index, or nothing if it changed since it was sealed."""
    with suppress(*LANCE_ERRORS, KeyError):
        with files.open_input(folder.uri(TABLE, "_indices", segment, SEAL)) as stream:
            held = json.loads(stream.read())
        if held["files"] == _checksums(folder, segment):
            return {int(fragment): file for fragment, file in held["fragments"].items()}
    return {}


def listing(folder: Folder, segment: str) -> list[Any]:
    """The names, sizes and times of an index's files, which change when one is rewritten."""
    return sorted((e.base_name, e.size, e.mtime_ns) for e in folder.entries(TABLE, "_indices", segment))


def _checksums(folder: Folder, segment: str) -> dict[str, str]:
    names = set(folder.names(TABLE, "_indices", segment)) - {SEAL}
    return {name: files.measure(folder.uri(TABLE, "_indices", segment, name))[1] for name in names}
