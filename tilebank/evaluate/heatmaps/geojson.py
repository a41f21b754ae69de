"""Tiles as QuPath reads them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilebank.ingest.readers.qupath import QuPathFrame


def tiles_as_geojson(frame: QuPathFrame, xy: NDArray, tile_um: float, properties: Iterable[Mapping[str, Any]]) -> bytes:
    """A square for each tile, with its `properties`: a `color`, `measurements` or a `classification`."""
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * tile_um
    rings = frame.to_pixels(xy[:, None] + square).round(2)
    # One at a time: as objects, the features take ten times the memory of their text.
    features = ", ".join(
        json.dumps(
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring.tolist()]},
                "properties": {"objectType": "tile", **own},
            }
        )
        for ring, own in zip(rings, properties, strict=True)
    )
    return f'{{"type": "FeatureCollection", "features": [{features}]}}'.encode()
