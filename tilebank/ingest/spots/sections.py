"""The sections of a spatial transcriptomics study: each image with its table of spots and its counts."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from tilebank.errors import InputError, listing
from tilebank.ingest.patches.sources import ARRAYS
from tilebank.ingest.readers import SlideFile, find_slides
from tilebank.ingest.spots.expression import is_anndata, read_spots
from tilebank.names import Paths, as_paths

TABLES = (".tsv", ".csv", ".tsv.gz", ".csv.gz", ".h5ad", ".parquet", ".xlsx")
SPOT_SUFFIX = r"_(selection|spots|positions)$"


class Section(NamedTuple):
    """One image with its spots and counts. Each of those is a file or a frame, and there may be no counts."""

    image: SlideFile
    spots: Any
    counts: Any


def find_sections(paths: Paths, spots: Any, counts: Any) -> list[Section]:
    """Find the images, and pair each with its spots and counts."""
    images = _images(paths)
    tables = _pair(images, spots, "--spots")
    matrices = _pair(images, counts, "--counts") if counts is not None else list(map(_counts_beside, tables))
    sections = list(map(Section, images, tables, matrices))
    _require_own_rows(sections)
    return sections


def _images(paths: Paths) -> list[SlideFile]:
    """The images in the order given, so that tables can be given in the same order."""
    sections = []
    for path in as_paths(paths):
        images = [file for file in find_slides([path]) if not file.path.name.lower().endswith(ARRAYS)]
        arrays = [file for file in sorted(path.rglob("*")) or [path] if file.name.lower().endswith(ARRAYS)]
        sections += images or [SlideFile(_stem(file), file.absolute(), (file,)) for file in arrays]
    if not sections:
        raise InputError(
            f"There is no slide, image or HDF5 file of patches in {listing(as_paths(paths))}. Check the path."
        )
    if len({section.slide_id for section in sections}) < len(sections):
        raise InputError("Two of the images have the same name, which is their slide id. Rename one.")
    return sections


def _stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _pair(sections: list[SlideFile], given: Any, option: str) -> list[Any]:
    """Each section's table: the only one, or the one of its name, or in its folder, or at its place in the list."""
    if not isinstance(given, str | os.PathLike | list | tuple):
        return [given] * len(sections)
    named = as_paths(given)
    if absent := [path for path in named if not path.exists()]:
        raise InputError(f"{listing(absent)} does not exist. Check the path after {option}.")
    if len(named) == 1 and not named[0].is_dir():
        return named * len(sections)
    files = [file for path in named for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    files = [file for file in files if file in named or file.name.lower().endswith(TABLES)]
    by_name = [[f for f in files if re.sub(SPOT_SUFFIX, "", _stem(f)) == s.slide_id] for s in sections]
    by_folder = [[f for f in files if f.parent.resolve() == s.path.parent.resolve()] for s in sections]
    by_place = [[file] for file in files] if files == named else []
    for choices in by_name, by_folder, by_place:
        if len(choices) == len(sections) and all(len(choice) == 1 for choice in choices):
            return [choice[0] for choice in choices]
    lacking = [section.slide_id for section, choice in zip(sections, by_name, strict=True) if len(choice) != 1]
    raise InputError(f"{option} has no single table for {listing(lacking)}. Give one for each image, in their order.")


def _require_own_rows(sections: list[Section]) -> None:
    """Refuse a table that serves several sections and does not tell their spots apart.

    The same barcodes occur on every array.
    """

    def key(source: Any) -> Any:
        return source if isinstance(source, Path) else id(source)

    placing = Counter(key(s.spots) for s in sections)
    counting = Counter(key(s.counts) for s in sections if s.counts is not None)
    owners: dict[tuple[Any, str], str] = {}
    for section, table, matrix in sections:
        shared = placing[key(table)] > 1
        if shared or counting[key(matrix)] > 1:
            for spot in read_spots(table, section.slide_id, shared)["spot"]:
                first = owners.setdefault((key(matrix), spot), section.slide_id)
                if matrix is not None and first != section.slide_id:
                    raise InputError(
                        f"{first} and {section.slide_id} both have a spot {spot}, and would get the same counts. "
                        "Give --counts for each image."
                    )


def _counts_beside(table: Any) -> Any:
    if is_anndata(table):
        return table
    if not isinstance(table, Path):
        return None
    beside = (table.with_name(re.sub(SPOT_SUFFIX, "", _stem(table)) + suffix) for suffix in TABLES)
    return next((path for path in beside if path != table and path.exists()), None)
