"""The Parquet files that `export` writes."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from tilebank.ingest.importers.formats.features import Features


def describe(path: Path) -> list[Features]:
    schema = pq.read_schema(path)
    if b"tilebank" not in (schema.metadata or {}):
        return []
    own, model = json.loads(schema.metadata[b"tilebank"]), schema.names[-1]
    kind: Any = own["layout"] if own["layout"] in ("slide", "patient") else "tiles"
    corners = partial(_corners, path) if own["layout"] == "tiles" else None
    vectors = partial(_vectors, path, model)
    return [Features(path, path.stem, "parquet", vectors, kind, model, corners=corners, unit="um").told(own)]


def _corners(path: Path) -> np.ndarray:
    return np.column_stack(pq.ParquetFile(path).read(["x", "y"]).columns)


def _vectors(path: Path, model: str) -> np.ndarray:
    column = pq.ParquetFile(path).read([model])[model].combine_chunks()
    return np.asarray(column.flatten()).reshape(len(column), -1)
