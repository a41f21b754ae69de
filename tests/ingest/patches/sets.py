"""Small synthetic patch sets, and a plain way to read them back."""

import h5py
import numpy as np
import polars as pl
from PIL import Image
from scipy import sparse

from tilebank.store.records import Slide, TileColumns, Vectors


def write_patches(folder, names, size=(12, 12)):
    """One flat image for each name, with a colour of its own. Returns the colours."""
    colours = {name: (10 + 7 * index, 200 - 3 * index, 90) for index, name in enumerate(sorted(names))}
    for name, colour in colours.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, colour).save(folder / name, "PNG")
    return colours


def write_anndata(path, spots, genes, counts, centres=None):
    with h5py.File(path, "w") as file:
        for group, names in ("obs", spots), ("var", genes):
            file[f"{group}/_index"] = np.array(names, dtype=h5py.string_dtype())
            file[group].attrs["_index"] = "_index"
        matrix = sparse.csr_array(counts)
        for part in "data", "indices", "indptr":
            file[f"X/{part}"] = getattr(matrix, part)
        file["X"].attrs["encoding-type"] = "csr_matrix"
        if centres is not None:
            file["obsm/spatial"] = centres


def stored(store):
    """A row for each patch or spot: its ids, its labels, its `colour` from 0 to 255, and any `expression`."""
    snapshot, parts = store.bank.refresh(), []
    for side in snapshot.find(TileColumns, name="labels"):
        slide = snapshot.get(Slide, side.cohort, side.slide_id)
        part = pl.DataFrame(snapshot.read_side(side))
        for vectors in snapshot.find(Vectors, cohort=side.cohort, slide_id=side.slide_id):
            if vectors.model == "mean_rgb":
                colours = np.round(snapshot.read(vectors).astype(float) * 255).astype(int)
                part = part.with_columns(colour=pl.Series(colours.tolist()))
            elif vectors.model.startswith("expression"):
                part = part.with_columns(expression=pl.Series(snapshot.read(vectors).tolist()))
        parts.append(part.with_columns(patient_id=pl.lit(slide.patient_id), slide_id=pl.lit(slide.slide_id)))
    frame = pl.concat(parts, how="diagonal")
    return frame.sort("patch" if "patch" in frame else "spot")
