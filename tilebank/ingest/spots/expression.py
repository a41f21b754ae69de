"""Spot tables and expression counts: delimited text, or AnnData's `.h5ad`."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tilebank.errors import InputError, listing
from tilebank.ingest.patches.labels import column_names
from tilebank.ingest.patches.sources import texts
from tilebank.ingest.tables.cells import text_lines
from tilebank.ingest.tables.read import PATIENT_COLUMNS, SLIDE_COLUMNS, read_table
from tilebank.ingest.tables.slide_table import slide_name
from tilebank.ingest.tables.unpacking import most_unpacked, unpack

LONGEST_GENE_LIST = 20_000_000  # bytes
NAME_COLUMNS = ("spot", "spot_id", "barcode", "name", "row.names")
# In pixels of the image: her2st's spelling, then Space Ranger's.
CENTRE_COLUMNS = (("pixel_x", "pxl_col_in_fullres", "x"), ("pixel_y", "pxl_row_in_fullres", "y"))


@dataclass(frozen=True)
class Counts:
    """A section's expression counts. `values` is (spots, genes), dense or SciPy sparse."""

    spots: list[str]
    genes: list[str]
    values: Any


def is_anndata(source: Any) -> bool:
    return isinstance(source, Path) and source.suffix.lower() == ".h5ad"


def read_spots(source: Any, slide_id: str, shared: bool = False) -> pl.DataFrame:
    """One slide's spots under tissue: `spot`, the centre `x` and `y` in pixels, perhaps `patient_id`, and labels."""
    if shared and (is_anndata(source) or not read_table(source).find(*SLIDE_COLUMNS)):
        raise InputError(
            "One --spots table is given for several images, and does not say which spot is whose. "
            "Give a table for each image, or add a slide_id column."
        )
    if is_anndata(source):
        with _anndata(source) as file:
            x, y = _array(file, "obsm/spatial")[:, :2].astype(float).T
            return pl.DataFrame({"spot": _index(file, "obs"), "x": x, "y": y})
    table = read_table(source)
    across, down = (table.require(*names) for names in CENTRE_COLUMNS)
    name = table.find(*NAME_COLUMNS)
    patient = table.find(*PATIENT_COLUMNS)
    slide = table.find(*SLIDE_COLUMNS)
    selected = table.find("selected", "in_tissue")
    column = table.find("x")
    row = table.find("y")
    if not name and column and row and column != across:  # the first arrays' spots are named by place: 10x14
        names = table.frame[column] + "x" + table.frame[row]
    else:
        name = name or table.find("column_1")
        names = table.frame[name] if name else pl.Series(table.rows).cast(pl.String)
    used = (across, down, name, patient, slide, selected)
    labels = column_names([other for other in table.frame.columns if other not in used], "spot")
    columns = {"spot": names, "x": table.numbers(across), "y": table.numbers(down)}
    columns |= {labels[other]: table.values(other) for other in labels}
    frame = pl.DataFrame(columns | ({"patient_id": table.text(patient)} if patient else {}))
    keep = np.ones(len(frame), bool)
    if slide:
        keep &= [slide_id in (entry, slide_name(entry or "")) for entry in table.frame[slide]]
    if selected:
        keep &= ~table.frame[selected].str.contains(r"(?i)^(0(\.0*)?|false)$").fill_null(False).to_numpy()
    frame = frame.filter(keep)
    if frame.is_empty():
        raise InputError(f"{table.name} has no spot under tissue for the slide {slide_id}. Check its columns.")
    if len(frame.drop_nulls(["spot", "x", "y"])) < len(frame):
        raise InputError(f"{table.name} has spots without a name or a position. Fill them in, or delete their rows.")
    _require_unique(frame["spot"].to_list(), table.name)
    return frame


def read_counts(source: Any, spots: Collection[str]) -> Counts:
    """Read expression counts from AnnData or from a table.

    A table has a row for each spot, named in the first column, and a column for each gene; or the other way round.
    """
    if is_anndata(source):
        from scipy import sparse

        with _anndata(source) as file:
            name = source.name
            rows = _index(file, "obs")
            genes = _index(file, "var")
            stored = _member(file, "X")
            if hasattr(stored, "shape"):
                values = _array(file, "X")[()]
            else:
                layout = {"csr_matrix": sparse.csr_array, "csc_matrix": sparse.csc_array}[stored.attrs["encoding-type"]]
                parts = tuple(_array(file, f"X/{part}")[()] for part in ("data", "indices", "indptr"))
                values = layout(parts, shape=(len(rows), len(genes)))
                values.check_format()  # SciPy would follow an index out of its arrays
                values = values.tocsr()
            if values.shape != (len(rows), len(genes)) or values.dtype.kind not in "biuf":
                raise ValueError(f"X does not hold numbers for {len(rows):,} spots and {len(genes):,} genes")
    else:
        table = read_table(source)
        first = table.find(*NAME_COLUMNS) or table.frame.columns[0]
        numbers = table.frame.drop(first)
        name = table.name
        rows = table.frame[first].to_list()
        genes = numbers.columns
        values = numbers.cast(pl.Float32, strict=False).to_numpy(writable=True)
        for column in np.flatnonzero(np.isnan(values).any(0)):
            values[:, column] = table.numbers(genes[column]).to_numpy()
        if set(spots).isdisjoint(rows):
            rows, genes, values = genes, [str(gene) for gene in rows], values.T
    if set(spots).isdisjoint(rows):
        raise InputError(f"{name} has counts for none of the spots, which have names like {listing(spots, 2)}.")
    _require_unique(rows, name)
    given = values if isinstance(values, np.ndarray) else values.data
    if not ((given >= 0) & np.isfinite(given)).all():
        raise InputError(f"{name} has empty or negative counts. Give the counts as they were measured.")
    return Counts(rows, genes, values)


def read_genes(source: Any) -> list[str]:
    """A list of names as it is, or from HEST's JSON, or from a file with a name a line."""
    if not isinstance(source, str | os.PathLike):
        return list(dict.fromkeys(source))
    advice = f'{source} is no gene list. Write a name a line, or JSON like {{"genes": [...]}}.'
    if not Path(source).exists():
        raise InputError(f"{source} does not exist. Check the path after --genes.")
    file = unpack(Path(source))
    if len(file.data) > LONGEST_GENE_LIST:
        raise InputError(f"{advice} The limit is {LONGEST_GENE_LIST // 10**6} MB.")
    text = "".join(text_lines(file))
    try:
        names = json.loads(text) if file.suffix == ".json" else text.split()
        names = names["genes"] if isinstance(names, dict) else names
    except (ValueError, KeyError, RecursionError) as error:
        raise InputError(advice) from error
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(advice)
    return list(dict.fromkeys(names))


def _require_unique(names: list[str], source: str) -> None:
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise InputError(f"{source} names the spots {listing(twice, 3)} more than once. Give each one row.")


@contextmanager
def _anndata(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path) as file:
            yield file
    except (OSError, LookupError, ValueError, TypeError, RuntimeError, pl.exceptions.ShapeError) as error:
        raise InputError(
            f"{path} is not AnnData with X, obs, var and obsm/spatial ({error}). Save it again."
        ) from error


def _member(file: Any, path: str) -> Any:
    """A group or an array of the file itself: HDF5 can link to other files."""
    import h5py

    for name in path.split("/"):
        if not isinstance(file, h5py.Group) or not isinstance(file.get(name, getlink=True), h5py.HardLink):
            raise KeyError(f"it has no {path}")
        file = file[name]
    return file


def _array(file: Any, path: str) -> Any:
    """An array that is safe to read whole."""
    array = _member(file, path)
    if not hasattr(array, "shape") or array.external or array.is_virtual:
        raise ValueError(f"{path} is no array of its own")
    if array.nbytes > (most := most_unpacked(file.id.get_filesize())):
        raise InputError(
            f"{file.filename}: {path} unpacks to more than {most // 10**6:,} MB, the limit for a file of its size. "
            "If it is sound, save it as a sparse matrix or without compression."
        )
    return array


def _index(file: Any, group: str) -> list[str]:
    path = f"{group}/{np.asarray(_member(file, group).attrs['_index']).astype(str)}"
    index = _member(file, path)
    if hasattr(index, "shape"):
        return texts(_array(file, path))
    if "values" in index:
        return texts(_array(file, f"{path}/values"))
    return [*np.array(texts(_array(file, f"{path}/categories")), object)[_array(file, f"{path}/codes")[()]]]
