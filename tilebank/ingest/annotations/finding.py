"""Which annotation file belongs to which slide."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tilebank.errors import InputError
from tilebank.ingest.annotations.placing import DRAWINGS, MASKS
from tilebank.ingest.tables.slide_table import slide_name
from tilebank.names import without_uuid
from tilebank.walk import walk

TABLES = (".csv", ".tsv", ".parquet", ".xlsx", ".csv.gz", ".tsv.gz")
# Only these may follow a slide's id. With any ending allowed, the file of a slide `S1_2` would go to `S1`.
_ENDING = re.compile(
    r"[-_. ]+(masks?|annotations?|outlines?|contours?|regions?|rois?|label(s|l?ed)?|coordinates|tissue|tumou?r"
    r"|seg(mentation)?|classification|ome)$",
    re.IGNORECASE,
)


class AnnotationFile(NamedTuple):
    path: Path
    named: bool  # by the user, and not just found in a folder

    @property
    def is_table(self) -> bool:
        return self.path.suffix.lower() not in (*DRAWINGS, *MASKS)


def find_files(paths: Iterable[Path], endings: tuple[str, ...] = (*DRAWINGS, *MASKS, *TABLES)) -> list[AnnotationFile]:
    """The files named, and those of a known kind in the folders named."""
    found: dict[Path, AnnotationFile] = {}
    for path in (path.expanduser() for path in paths):
        if path.is_dir():
            inside = (Path(entry.path) for listing in walk(path) for entry in listing.files)
            files = [AnnotationFile(file, False) for file in inside if file.name.lower().endswith(endings)]
        elif path.is_file():
            files = [AnnotationFile(path, True)]
        else:
            raise InputError(f"{path} is neither a file nor a folder. Check the path.")
        if not files:
            raise InputError(f"{path} holds no annotations. Give files that end in {', '.join(endings)}.")
        found |= {file.path.resolve(): file for file in files}
    return list(found.values())


class SlideIds:
    """Finds the slide that a file or a table's entry names."""

    def __init__(self, slide_ids: Collection[str]) -> None:
        self._named: dict[str, list[str]] = defaultdict(list)
        for slide_id in slide_ids:
            self._named[without_uuid(slide_id)].append(slide_id)
        self._named |= {unicodedata.normalize("NFC", slide_id): [slide_id] for slide_id in slide_ids}

    def of_entry(self, entry: str) -> str | None:
        return self._first([entry, slide_name(entry)])

    def of_file(self, path: Path) -> str | None:
        return self._first(_spellings(Path(path.name.removesuffix(".gz")).stem))

    def _first(self, names: Iterable[str]) -> str | None:
        for name in names:
            match self._named.get(unicodedata.normalize("NFC", name), []):
                case [slide_id]:
                    return slide_id
                case [first, second, *_]:
                    raise InputError(f"{name} could be slide {first} or {second}. Name it in full.")
        return None


def _spellings(name: str) -> Iterator[str]:
    """A name, and what is left as a slide's extension and words such as `_mask` come off its end."""
    yield name
    shorter = slide_name(name) if slide_name(name) != name else _ENDING.sub("", name)
    if shorter != name:
        yield from _spellings(shorter)
