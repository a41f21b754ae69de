"""The HDF5 files of STAMP 1 and 2, TRIDENT and CLAM, told apart by their content."""

import json
import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilebank.errors import InputError
from tilebank.ingest.importers.formats import matrices
from tilebank.ingest.importers.formats.features import (
    Features,
    commonest_step,
    require_credible_size,
    squeezed,
    squeezed_shape,
)
from tilebank.ingest.importers.formats.hdf5_text import opened
from tilebank.parallel.pool import Process
from tilebank.store.write.entries import MAX_BYTES

PLACES = ("coords", "coords_patching")
STAMP1_STRIDE = 224
MAPPED_FROM = 4 << 20  # bytes; a map holds its file open, and a commit may wait for hundreds of small ones


def describe(path: Path, child: Process) -> list[Features]:
    """The features in an HDF5 file, or nothing for a file of tile positions alone."""
    with opened(path, child) as file:
        root = _attributes(file)
        if rows := _matrix_rows(path, file):
            return rows
        if key := next((key for key in ("feats", "features") if key in file), None):
            features = _describe(path, file, key, root, child)
            return [features.with_export_fields(dict(json.loads(root.get("tilebank", "{}"))))]
        if "coords" in file and len(file) == 1:
            return []
    raise InputError("It has no `feats` or `features` array, nor `embeddings` with `ids`, so it is not a feature file.")


def _matrix_rows(path: Path, file: h5py.File) -> list[Features]:
    """The rows of a matrix of slides. Nothing unless the file has vectors and ids, and no positions."""
    key, id_key = matrices.find_key(file, matrices.VECTOR_NAMES), matrices.find_key(file, matrices.ID_NAMES)
    if not (key and id_key) or any(name in file for name in PLACES):
        return []
    ids = _array(file, id_key)[()]
    if not matrices.lists_slides(path, ids):
        return []
    return matrices.rows_of(path, _array(file, key)[()], id_key, ids)


def _describe(path: Path, file: h5py.File, key: str, root: dict[str, Any], child: Process) -> Features:
    vectors = _array(file, key)
    on_vectors = _attributes(vectors)
    if key == "feats":
        tool = "stamp"
    elif "name" in on_vectors:
        tool = "trident"
    else:
        tool = "clam"
    encoder = str(root.get("extractor") or root.get("encoder") or on_vectors.get("encoder") or "")
    found = Features(path, path.stem, tool, partial(_read, path, key), encoder=encoder, dim=vectors.shape[-1])
    if not vectors.size:  # no tissue
        return replace(found, dim=0)
    shape = squeezed_shape(vectors.shape)
    places = next((name for name in PLACES if name in file), None)
    if root.get("feat_type") == "patient":
        return replace(found, kind="patient")
    on_coords = {name: value for at in PLACES if at in file for name, value in _attributes(_array(file, at)).items()}
    if root.get("feat_type") == "slide" or len(shape) == 1 or ("encoder" in root and not places):
        return replace(found, kind="slide", nominal_um=_nominal_um(on_coords))
    if not places:
        return found
    coords = _array(file, places)
    if squeezed_shape(coords.shape) != (shape[0], 2):
        raise InputError(f"It has {shape[0]:,} vectors, but coordinates shaped {coords.shape}. Extract it again.")
    found = replace(found, corners=partial(_read, path, places))
    if "tile_size_um" in root or root.get("unit") == "um":
        return _stamp2(found, root)
    if "patch_size_level0" in on_coords or "target_magnification" in on_coords:
        return _trident(found, on_coords)
    if "coords_patching" in file:
        # The published UNI2-h features: 256 px of 20x scans and 512 px of 40x scans, which belong in one tiling.
        return replace(found, tiling="clam", **commonest_step(_values(coords)))
    if key == "feats" and ("augmented" in file or encoder.startswith("STAMP-extract-") or _strided(coords)):
        return _stamp1(found, ~_values(_array(file, "augmented")).astype(bool) if "augmented" in file else None)
    return _clam(found, root | on_coords, coords, child)


def _array(file: h5py.File, key: str) -> h5py.Dataset:
    """A dataset that the file itself holds, within the limits on size."""
    array = file[key] if isinstance(file.get(key, getlink=True), h5py.HardLink) else None
    if not isinstance(array, h5py.Dataset) or array.external or array.is_virtual:
        raise InputError(f"Its `{key}` is not an array held in the file itself. Save a plain copy.")
    if array.nbytes > MAX_BYTES:
        raise InputError(f"Its `{key}` passes the limit of {MAX_BYTES >> 30} GiB. Split it by slide.")
    require_credible_size(Path(file.filename), array.nbytes)
    return array


def _attributes(node: Any) -> dict[str, Any]:
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in node.attrs.items()}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in plain.items()}


def _read(path: Path, key: str) -> np.ndarray:
    with h5py.File(path, "r", locking=False) as file:
        return _values(_array(file, key))


def _values(array: h5py.Dataset) -> np.ndarray:
    return squeezed(_stored_values(array))


def _stored_values(array: h5py.Dataset) -> np.ndarray:
    """Read a dataset, straight from the file where its layout allows.

    TRIDENT and CLAM write a chunk a row. HDF5 reads those four times slower than a gather from the file does.
    """
    is_raw = array.id.get_type() == h5py.h5t.py_create(array.dtype) and array.dtype.kind in "fiu" and array.size
    is_raw = is_raw and not array.file.userblock_size
    if is_raw and array.nbytes > MAPPED_FROM and (offset := array.id.get_offset()):  # sorting copies the rows anyway
        return np.asarray(np.memmap(array.file.filename, array.dtype, "r", offset, array.shape))
    if is_raw and array.chunks and array.chunks[1:] == array.shape[1:]:
        offsets: dict[int, int] = {}  # of each chunk, by its first row
        if not array.id.get_create_plist().get_nfilters():
            array.id.chunk_iter(lambda chunk: offsets.update({chunk.chunk_offset[0]: chunk.byte_offset}))
        if list(offsets) == list(range(0, len(array), array.chunks[0])):
            size = math.prod(array.chunks) * array.dtype.itemsize
            windows = sliding_window_view(np.memmap(array.file.filename, np.uint8, "r"), size)
            rows = windows[list(offsets.values())].view(array.dtype)
            return rows.reshape(-1, *array.shape[1:])[: len(array)]
    return np.asarray(array[()])


def _stamp2(found: Features, root: dict[str, Any]) -> Features:
    tile_um = float(root.get("tile_size_um") or root.get("tile_size", 0)) or None
    tiling = f"stamp-{tile_um:g}um-{root.get('tile_size_px', STAMP1_STRIDE)}px" if tile_um else "stamp"
    encoder = re.sub(r"-[0-9a-f]{8}$", "", found.encoder)  # 2.0 and 2.1 append a hash of their code
    return replace(found, tool="stamp", unit="um", tile_um=tile_um, tiling=tiling, encoder=encoder)


def _strided(coords: h5py.Dataset) -> bool:
    return not coords.attrs and not (coords[()] % STAMP1_STRIDE).any()


def _stamp1(found: Features, original: np.ndarray | None) -> Features:
    rows = slice(None) if original is None or original.all() else original
    info = found.path.with_name("info.json")
    tile_um = json.loads(info.read_bytes()).get("microns") if info.is_file() else None
    encoder = re.sub(r"^STAMP-extract-\d+_[\d-]+_", "", found.encoder)
    return replace(
        found,
        tool="stamp1",
        vectors=lambda: found.vectors()[rows],
        corners=lambda: _read(found.path, "coords")[rows] / STAMP1_STRIDE,
        unit="tile",
        tile_um=tile_um,
        encoder=encoder,
    )


def _trident(found: Features, stated: dict[str, Any]) -> Features:
    target = stated.get("target_magnification")
    level0 = stated.get("level0_magnification")
    edge = (
        stated.get("patch_size_level0")
        or stated["patch_size"] * stated["level0_magnification"] / stated["target_magnification"]
    )
    rule = f"{target:g}x-{stated['patch_size']}px" if target and "patch_size" in stated else f"{edge:g}px"
    overlap = f"-overlap{stated['overlap']}" if stated.get("overlap") else ""
    size = (stated["level0_width"], stated["level0_height"]) if "level0_width" in stated else None
    found = replace(found, tool="trident", tiling=f"trident-{rule}{overlap}", nominal_um=_nominal_um(stated))
    return replace(found, edge_px=edge, magnification=level0, size=size)


def _nominal_um(stated: dict[str, Any]) -> float | None:
    """The tile size that TRIDENT aims at, taking 10x for 1 µm/px."""
    target = stated.get("target_magnification")
    return float(10 * stated["patch_size"] / target) if target and "patch_size" in stated else None


def _clam(found: Features, stated: dict[str, Any], coords: h5py.Dataset, child: Process) -> Features:
    """Add the tile size to CLAM's features.

    The tile size is in the tiling step's `patches/` folder, or else it is the commonest step along a row.
    """
    for patches in (folder / "patches" / found.path.name for folder in found.path.absolute().parents[1:3]):
        if "patch_size" not in stated and patches.is_file():
            with opened(patches, child) as file:
                if np.array_equal(_values(_array(file, "coords")), _values(coords)):
                    stated = _attributes(file["coords"])
    if "patch_size" in stated:
        return replace(found, edge_px=round(stated["patch_size"] * np.ravel(stated.get("downsample", 1))[0]))
    return replace(found, **commonest_step(_values(coords)))
