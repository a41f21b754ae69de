"""One matrix with the vectors of many slides, and their ids."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tilebank.errors import InputError
from tilebank.ingest.importers.formats.features import Features, squeezed
from tilebank.ingest.tables.header import PATIENT_COLUMNS, SLIDE_COLUMNS, bare
from tilebank.ingest.tables.slide_table import slide_name

VECTOR_NAMES = ("feats", "features", "embeddings", "embedding", "vectors", "vector", "x")
# A bare `id` or `name` is a slide's, unless something says so more plainly.
ID_NAMES = (*SLIDE_COLUMNS, "id", "name", *PATIENT_COLUMNS)


def find_key(keys: Iterable[Any], names: Sequence[str]) -> str | None:
    """The key that is the first of `names`, or its plural, whatever its case and punctuation."""
    spelt = {bare(key): key for key in keys if isinstance(key, str)}
    return next((spelt[form] for name in names for form in (name, name + "s") if form in spelt), None)


def as_ids(values: Any) -> list[str]:
    """A list or an array of ids as text."""
    values = np.ravel(values).tolist() if hasattr(values, "shape") else values
    ids = []
    for row, value in enumerate(values, 1):
        text = value
        if isinstance(value, bytes):
            text = value.decode()
        elif type(value) is int:
            text = str(value)
        if not isinstance(text, str) or not text.strip() or re.search(r"[\0\ud800-\udfff]", text):
            raise InputError(f"The id of row {row} is {value!r:.40}. Give every row an id, as text.")
        ids.append(text.strip())
    return ids


def lists_slides(path: Path, ids: Any) -> bool:
    """Whether these are a matrix's ids. A file of one slide's tiles may name that slide, once or for each row."""
    return (isinstance(ids, list | tuple) or np.ndim(ids) > 0) and set(map(slide_name, as_ids(ids))) != {path.stem}


def rows_of(
    path: Path, matrix: np.ndarray, id_name: str, ids: Any, patients: Sequence[str | None] | None = None
) -> list[Features]:
    """A slide for each row, or a patient where the ids are named for patients."""
    matrix = np.atleast_2d(squeezed(matrix))
    names = [slide_name(entry) for entry in as_ids(ids)]
    if matrix.dtype.kind not in "fiu" or not matrix.size:
        raise InputError(f"Its matrix holds {matrix.dtype}, shaped {matrix.shape}. Save a row of numbers for each id.")
    if len(names) != len(matrix):
        raise InputError(f"It has {len(matrix):,} vectors, but {len(names):,} ids. Save one id for each row.")
    kind: Any = "patient" if find_key([id_name], PATIENT_COLUMNS) else "slide"
    rows: dict[str, int] = {}
    for row, name in enumerate(names, 1):
        if (first := rows.setdefault(name, row)) != row:
            raise InputError(f"Its rows {first} and {row} have the same id, {name}. Keep one row for each {kind}.")
    return [
        Features(
            path,
            name,
            "matrix",
            partial(_finite, vector),
            kind,
            dim=len(vector),
            row=rows[name],
            patient=patient,
            digest=xxhash.xxh3_128_hexdigest(vector.tobytes()),
        )
        for name, vector, patient in zip(names, matrix, patients or [None] * len(names), strict=True)
    ]


def is_named_like_a_matrix(path: Path) -> bool:
    return bool(re.search(r"(?i)embed|feat|vector|matrix|^x$", path.stem))


def refuse_pickle(path: Path) -> list[Features]:
    raise InputError(
        "It is a pickle, and loading one could run code. If you trust it, load it in Python and save it with "
        '`numpy.savez("slides.npz", embeddings=matrix, ids=list(ids))`.'
    )


def _finite(vector: np.ndarray) -> np.ndarray:
    if not np.isfinite(vector).all():
        raise InputError("It holds NaN, infinity or something that is no number. Correct the row, or remove it.")
    return vector
