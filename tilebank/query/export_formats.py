"""One slide's features as the files that STAMP, TRIDENT and CLAM read, or as Parquet."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tilebank.store import tilings
from tilebank.store.records import TilingRule

# Paths and contents, the vectors' first. They are made in memory: h5py and torch cannot cope with a full disk.
Files = Iterator[tuple[str, BytesIO]]


@dataclass(frozen=True)
class ExportedSlide:
    """One slide's vectors, and all that a format may write about them."""

    file_name: str
    model: str
    vectors: np.ndarray
    tiles: pl.DataFrame  # the ids, x and y in µm, and the tile labels
    layout: str
    # What the formats have no place for, and `import` reads back: tiling, rule, tile_um, mpp and a changed name.
    own: dict[str, Any]
    size: tuple[int | None, int | None]

    @property
    def xy(self) -> np.ndarray:
        return self.tiles.select("x", "y").to_numpy()

    @property
    def pixels(self) -> np.ndarray:
        return np.rint(self.xy / self.own["mpp"]).astype(np.int64)

    @property
    def edge_px(self) -> int:
        return round(self.own["tile_um"] / self.own["mpp"])

    @property
    def tile_px(self) -> int | None:
        return self.cutting.get("tile_px")

    @property
    def cutting(self) -> dict[str, Any]:
        """The rule that laid the grid, also where only some of its tiles are chosen."""
        return tilings.root_of(TilingRule(self.own["tiling"], self.own["rule"])).rule


@dataclass(frozen=True)
class ExportFormat:
    """How one tool wants a slide's files, and what it calls the id columns of its tables."""

    files: Callable[[ExportedSlide], Files]
    needs: tuple[str, ...]  # of a slide's tiles
    patient_column: str
    slide_column: str
    slide_suffix: str = ""

    def write(self, folder: Path, item: ExportedSlide) -> str:
        """Write a slide's files, and return the path of the vectors' file in the folder."""
        names = []
        for name, content in self.files(item):
            (folder / name).parent.mkdir(exist_ok=True)
            with (folder / name).open("xb") as file:
                file.write(content.getbuffer())
            names.append(name)
        return names[0]


def _h5(item: ExportedSlide, root: dict[str, Any], **arrays: tuple[np.ndarray, dict[str, Any]]) -> BytesIO:
    content = BytesIO()
    with h5py.File(content, "w") as file:
        file.attrs.update(root | {"tilebank": json.dumps(item.own)})
        for key, (values, attributes) in arrays.items():
            known = {name: value for name, value in attributes.items() if value is not None}
            file.create_dataset(key, data=values).attrs.update(known)
    return content


def _stamp(item: ExportedSlide) -> Files:
    name = f"features/{item.file_name}.h5"
    if item.layout == "tiles":
        root = {"extractor": item.model, "feat_type": "tile", "unit": "um", "tile_size_um": float(item.own["tile_um"])}
        if item.tile_px:
            root["tile_size_px"] = item.tile_px
        yield name, _h5(item, root, feats=(item.vectors, {}), coords=(item.xy.astype(np.float32), {}))
    else:
        yield name, _h5(item, {"encoder": item.model, "feat_type": item.layout}, feats=(item.vectors[0], {}))


def _trident(item: ExportedSlide) -> Files:
    about = {"encoder": item.model, "name": item.file_name}
    if item.layout != "tiles":
        yield f"slide_features_{item.model}/{item.file_name}.h5", _h5(item, {}, features=(item.vectors[0], about))
        return
    # TRIDENT cuts patch_size x level0_magnification / target_magnification pixels, so these are not rounded.
    tile_px = item.tile_px or item.edge_px
    magnification = 10 / item.own["mpp"]
    geometry = {
        "patch_size": tile_px,
        "patch_size_level0": item.edge_px,
        "level0_magnification": magnification,
        "target_magnification": magnification * tile_px / item.edge_px,
        "overlap": round(item.cutting.get("overlap", 0) * tile_px),
        "level0_width": item.size[0],
        "level0_height": item.size[1],
        "name": item.file_name,
    }
    coords = (item.pixels, geometry)
    yield f"features_{item.model}/{item.file_name}.h5", _h5(item, {}, features=(item.vectors, about), coords=coords)
    yield f"patches/{item.file_name}_patches.h5", _h5(item, {}, coords=coords)


def _clam(item: ExportedSlide) -> Files:
    import torch

    vectors = torch.from_numpy(item.vectors).float()  # its models need float32
    content = BytesIO()
    torch.save(vectors, content)
    yield f"pt_files/{item.file_name}.pt", content
    if item.layout == "tiles":
        coords = (item.pixels, {"patch_size": item.edge_px, "patch_level": 0})
        yield f"h5_files/{item.file_name}.h5", _h5(item, {}, features=(vectors.numpy(), {}), coords=coords)


def _parquet(item: ExportedSlide) -> Files:
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(item.vectors.ravel()), item.vectors.shape[1])
    table = item.tiles.to_arrow().append_column(item.model, vectors)
    table = table.replace_schema_metadata({"tilebank": json.dumps(item.own | {"layout": item.layout})})
    # Vectors barely compress, and trying takes most of the time.
    plain = item.tiles.columns
    content = BytesIO()
    pq.write_table(table, content, compression="none", use_dictionary=plain, write_statistics=plain)
    yield f"tiles/{item.file_name}.parquet", content


FORMATS = {
    "stamp": ExportFormat(_stamp, ("tile_um",), "PATIENT", "FILENAME", ".h5"),
    "trident": ExportFormat(_trident, ("tile_um", "mpp"), "case_id", "slide_id"),
    "clam": ExportFormat(_clam, ("tile_um", "mpp"), "case_id", "slide_id"),
    "parquet": ExportFormat(_parquet, (), "patient_id", "slide_id"),
}
