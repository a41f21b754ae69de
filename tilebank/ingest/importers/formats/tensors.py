"""`.pt` and `.npz` files: slide2vec's, with their JSON companions, the bare tensors of CLAM, and matrices with ids."""

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilebank.errors import InputError
from tilebank.ingest.importers.formats import matrices
from tilebank.ingest.importers.formats.features import Features, refusing_objects, require_credible_size, squeezed

_BARE_TENSOR = b"\x80\x02ctorch._utils\n"  # how its pickle starts, within the file's first kilobyte


def describe(path: Path) -> list[Features]:
    """The features in a `.pt` or `.npz` file, or nothing for a file of coordinates."""
    if path.name.endswith(".coordinates.npz"):
        return []
    found = Features(path, path.stem, "clam", partial(_read, path))
    meta = path.with_suffix(".meta.json")
    if not meta.is_file():
        return _matrix_rows(path) or [found]
    stated = json.loads(meta.read_bytes())
    found = replace(found, tool="slide2vec", encoder=str(stated.get("encoder_name") or ""))
    match stated["artifact_type"]:
        case "slide_embeddings":
            return [replace(found, kind="slide")]
        case "patient_embeddings":
            return [replace(found, kind="patient")]
        case other if other != "tile_embeddings":
            raise InputError(f"It holds slide2vec's {other}. Import its tile, slide or patient embeddings.")
    # The paths in the JSON are those of the day of the run, so look where the files lie now.
    folder = path.absolute().parent
    tiles = folder.parent / "tiles" if not stated.get("annotation") else folder.parent.parent / "tiles" / folder.name
    positions = tiles / f"{path.stem}.coordinates.npz"
    if not positions.is_file():
        positions = folder.parent / "tiles" / positions.name
    if not positions.is_file():
        return [found]
    geometry = json.loads(positions.with_suffix(".meta.json").read_bytes())
    slide = geometry["slide"]
    tiling = geometry["tiling"]
    overlap = f"-overlap{tiling['overlap']:g}" if tiling.get("overlap") else ""
    return [
        replace(
            found,
            corners=partial(_corners, path, positions),
            tiling=f"slide2vec-{tiling['requested_spacing_um']:g}mpp-{tiling['requested_tile_size_px']}px{overlap}",
            nominal_um=tiling["requested_spacing_um"] * tiling["requested_tile_size_px"],
            edge_px=tiling["tile_size_lv0"],
            mpp=slide["base_spacing_um"],
            size=tuple(slide["dimensions"]),
        )
    ]


def _corners(path: Path, positions: Path) -> np.ndarray:
    with _npz(positions) as grid:
        corners = np.column_stack([grid["x"], grid["y"]])[np.argsort(grid["tile_index"])]
    if path.suffix.lower() == ".npz":
        with _npz(path) as arrays:
            return corners[arrays["tile_index"]] if "tile_index" in arrays else corners
    return corners


def _matrix_rows(path: Path) -> list[Features]:
    """The rows of a matrix of slides, if the file has vectors and ids. One slide's tiles are not loaded here."""
    if path.suffix.lower() == ".npz":
        with _npz(path) as arrays:
            return _rows_with_ids(path, arrays)
    with path.open("rb") as file:
        if _BARE_TENSOR in file.read(1024):
            return []
    content = _load(path)
    if isinstance(content, list | tuple) and len(content) == 2:
        matrix, ids = sorted(content, key=lambda part: isinstance(part, list | tuple))
        content = {"features": matrix, "ids": ids} if isinstance(ids, list | tuple) else {}
    return _rows_with_ids(path, content) if isinstance(content, dict) else []


def _rows_with_ids(path: Path, parts: Any) -> list[Features]:
    key, id_key = matrices.find_key(parts, matrices.VECTOR_NAMES), matrices.find_key(parts, matrices.ID_NAMES)
    if not (key and id_key) or "coords" in parts:
        return []
    ids = parts[id_key]
    if not matrices.lists_slides(path, ids):
        return []
    return matrices.rows_of(path, _as_array(path, parts[key]), id_key, ids)


def _read(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npz":
        with _npz(path) as arrays:
            if "features" not in arrays:
                raise InputError("It has no `features` array, nor `embeddings` with `ids`. Save it under those names.")
            return squeezed(arrays["features"])
    return squeezed(_as_array(path, _load(path)))


@contextmanager
def _npz(path: Path) -> Iterator[Any]:
    with zipfile.ZipFile(path) as packed:
        require_credible_size(path, sum(entry.file_size for entry in packed.infolist()))
    with refusing_objects(), np.load(path) as arrays:
        yield arrays


def _load(path: Path) -> Any:
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            "It holds more than tensors and text, and loading it could run code. Save it as .h5 or .npz."
        ) from error


def _as_array(path: Path, tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise InputError(
            f"It holds a {type(tensor).__name__}, not a tensor. Save the features alone, or `embeddings` with `ids`."
        )
    require_credible_size(path, tensor.numel() * tensor.element_size())  # a view may repeat one value without end
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()
