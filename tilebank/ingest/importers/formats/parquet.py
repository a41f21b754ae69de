"""The Parquet files that `export` writes."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from tilebank.ingest.importers.formats.features import Features


def describe(path: Path) -> list[Features]:
    """The features in an exported file, or nothing for any other Parquet file."""
    schema = pq.read_schema(path)
    if b"tilebank" not in (schema.metadata or {}):
        return []
    own = json.loads(schema.metadata[b"tilebank"])
    model = schema.names[-1]
    kind: Any = own["layout"] if own["layout"] in ("slide", "patient") else "tiles"
    corners = partial(_corners, path) if own["layout"] == "tiles" else None
    vectors = partial(_vectors, path, model)
    features = Features(path, path.stem, "parquet", vectors, kind, model, corners=corners, unit="um")
    return [features.with_export_fields(own)]


def _corners(path: Path) -> np.ndarray:
    return np.column_stack(pq.ParquetFile(path).read(["x", "y"]).columns)


def _vectors(path: Path, model: str) -> np.ndarray:
    column = pq.ParquetFile(path).read([model])[model].combine_chunks()
    return np.asarray(column.flatten()).reshape(len(column), -1)
