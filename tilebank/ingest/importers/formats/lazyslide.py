"""LazySlide's SpatialData stores, as folders or zipped. One store may hold several models."""

import re
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tilebank.errors import InputError
from tilebank.ingest.importers.formats.features import Features, require_credible_size

MAX_CHUNKS = 100_000  # of one array; zarr visits each, whether it exists or not
_WKB_HEADER = 13  # bytes: order, type, number of rings, number of points


def describe(path: Path) -> list[Features]:
    """The features of each model in a store."""
    root = _open(path)
    slide = root.attrs.get("slide_properties", {})
    if "tables" not in root:
        return []
    found = []
    for name, table in root["tables"].groups():
        tiles = str(np.ravel(table.attrs.get("region", ""))[0])
        spec = root.attrs.get("tile_spec", {}).get(tiles)
        if not spec or "X" not in table:
            continue
        scale = f"{spec['mpp']:g}mpp-" if spec.get("mpp") else ""
        stride = f"-stride{spec['stride_width']}" if spec.get("stride_width") not in (None, spec["width"]) else ""
        found.append(
            Features(
                path,
                re.sub(r"(?i)\.zarr(\.zip)?$", "", path.name),
                "lazyslide",
                partial(_read, path, f"tables/{name}/X"),
                encoder=name.removesuffix(f"_{tiles}"),
                corners=partial(_corners, path, name, tiles),
                tiling=f"lazyslide-{scale}{spec['width']}px{stride}",
                nominal_um=spec["mpp"] * spec["width"] if spec.get("mpp") else None,
                edge_px=int(spec["width"] * spec.get("base_downsample", 1)),
                mpp=slide.get("mpp"),
                size=tuple(slide["shape"][::-1]) if "shape" in slide else None,
            )
        )
    return found


def _folder(path: Path) -> Path | zipfile.Path:
    """The store's own folder, which in a zip file may lie one level down."""
    if path.is_dir():
        return path
    top = zipfile.Path(path)
    for folder in top, *top.iterdir():
        if (folder / "shapes").exists():
            return folder
    raise InputError("It has no `shapes` folder, so it is not a whole LazySlide store. Zip the store again.")


def _open(path: Path) -> Any:
    import zarr

    folder = _folder(path)
    if isinstance(folder, Path):
        return zarr.open_group(folder, mode="r", use_consolidated=False)
    return zarr.open_group(zarr.storage.ZipStore(path), path=folder.at, mode="r", use_consolidated=False)


def _read(path: Path, key: str) -> np.ndarray:
    array = _open(path)[key]
    if array.nchunks > MAX_CHUNKS:
        raise InputError(f"Its `{key}` has more than {MAX_CHUNKS:,} chunks, the limit. Save it in larger ones.")
    if path.is_file():
        require_credible_size(path, array.nbytes)
    return np.asarray(array[:])


def _corners(path: Path, table: str, tiles: str) -> np.ndarray:
    """The tiles' top-left corners in level-0 pixels, from the squares that the table's tile ids lead to."""
    shapes = (_folder(path) / "shapes" / Path(tiles).name / "shapes.parquet").read_bytes()
    squares = dict(pl.read_parquet(shapes, columns=["tile_id", "geometry"]).select("tile_id", "geometry").iter_rows())
    points = b"".join(squares[tile][_WKB_HEADER:] for tile in _read(path, f"tables/{table}/obs/tile_id").tolist())
    return np.frombuffer(points, "<f8").reshape(-1, 5, 2).min(axis=1)
