"""NumPy's `.npy` files: a matrix of slides with a file of ids beside it, or one slide's bare vectors."""

import re
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tilebank.errors import InputError, listing
from tilebank.ingest.importers.formats import matrices
from tilebank.ingest.importers.formats.features import Features, refusing_objects, squeezed, squeezed_shape
from tilebank.ingest.importers.formats.matrices import ID_NAMES, find_key
from tilebank.ingest.importers.formats.matrix_tables import INDEXES
from tilebank.ingest.tables.header import has_digit
from tilebank.ingest.tables.read import read_table

ID_STEMS = ("ids", "slide_ids", "slides", "filenames", "names", "patient_ids")
ID_SUFFIXES = (".npy", ".txt", ".csv", ".tsv")


def describe(path: Path) -> list[Features]:
    """The features in a `.npy` file, or nothing for a file of ids."""
    if _holds_ids(path):
        return []
    array = _mapped(path)
    if listed := _ids_file(path):
        try:
            id_name, ids = _read_ids(listed)
        except InputError as error:
            raise InputError(f"Its ids in {listed.name} cannot be read. {error}") from error
        return matrices.rows_of(path, np.array(array), id_name, ids)
    is_alone = len(list(islice(path.parent.glob("*.npy"), 2))) == 1
    if is_alone and matrices.is_named_like_a_matrix(path):
        raise InputError(
            f"No ids lie beside it. Put them in {path.stem}_ids.txt, one a line. "
            "If it holds one slide's tiles, name it after that slide."
        )
    kind: Any = "slide" if len(squeezed_shape(array.shape)) == 1 else "tiles"
    return [Features(path, path.stem, "npy", partial(_read, path), kind, dim=array.shape[-1] if array.size else 0)]


def _mapped(path: Path) -> np.ndarray:
    with refusing_objects():
        return np.lib.format.open_memmap(path, "r")


def _read(path: Path) -> np.ndarray:
    return squeezed(np.array(_mapped(path)))


def _holds_ids(path: Path) -> bool:
    return bool(re.search(rf"(^|[_.-])({'|'.join(ID_STEMS)})$", path.stem)) and not _holds_vectors(path)


def _holds_vectors(path: Path) -> bool:
    try:
        return _mapped(path).dtype.kind == "f"
    except InputError:  # the matrix says so, when it asks for its ids
        return False


def _ids_file(path: Path) -> Path | None:
    """The file with a matrix's ids. One that is named after the matrix comes before one that serves the folder."""
    stem = path.stem
    common = re.sub(r"(?i)embeddings?|features|feats|vectors", "ids", stem)
    for name in (*(stem + joint + ids for ids in ID_STEMS for joint in "_.-"), common, stem, *ID_STEMS):
        for file in (path.with_name(name + suffix) for suffix in ID_SUFFIXES):
            if file != path and file.is_file():
                return file
    return None


def _read_ids(path: Path) -> tuple[str, Any]:
    """What the ids are called, and the ids."""
    if path.suffix == ".npy":
        return path.stem, np.array(_mapped(path))
    if path.suffix == ".txt":
        lines = path.read_text(encoding="utf-8-sig").strip().splitlines()
        return (lines[0], lines[1:]) if find_key(lines[:1], ID_NAMES) else (path.stem, lines)
    frame = read_table(path).frame
    if column := find_key(frame.columns, ID_NAMES):
        return column, frame[column].to_list()
    columns = [name for name in frame.columns if name not in INDEXES]
    if len(columns) != 1:
        raise InputError(f"Its columns are {listing(frame.columns)}. Name one slide_id.")
    [column] = columns
    is_an_id = has_digit(column) and column != "0"  # pandas heads an unnamed column with 0
    ids = frame[column].to_list()
    return path.stem, [column, *ids] if is_an_id else ids
