"""`.pt` and `.npz` files: slide2vec's, with their JSON companions, and the bare tensors of CLAM."""

import json
import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tilebank.errors import InputError
from tilebank.ingest.importers.features import Features, plain


def describe(path: Path) -> list[Features]:
    if path.name.endswith(".coordinates.npz"):
        return []
    found = Features(path, path.stem, "clam", partial(_read, path))
    meta = path.with_suffix(".meta.json")
    if not meta.is_file():
        return [found]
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
    slide, tiling = geometry["slide"], geometry["tiling"]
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
    with np.load(positions) as grid:
        corners = np.column_stack([grid["x"], grid["y"]])[np.argsort(grid["tile_index"])]
    if path.suffix.lower() == ".npz":
        with np.load(path) as arrays:
            return corners[arrays["tile_index"]] if "tile_index" in arrays else corners
    return corners


def _read(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npz":
        with np.load(path) as arrays:
            return plain(arrays["features"])
    import torch

    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError("It is not a plain tensor, and loading it could run code. Import the .h5 file.") from error
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"It holds a {type(tensor).__name__}, not a tensor. Save the features alone.")
    return plain((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy())
