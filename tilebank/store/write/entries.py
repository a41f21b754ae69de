"""What a writer hands to the store, and the checks that need no store."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import ArrayLike, NDArray

from tilebank.errors import ConflictError, InputError
from tilebank.names import NUMBER, identifier, model_name
from tilebank.store.checks import check_cohort_name
from tilebank.store.records import Column, Reference, Slide, TilingRule

MAX_BYTES = 1 << 34  # of one model's vectors for one slide
MAX_DIMENSIONS = 1 << 18


@dataclass(frozen=True)
class Embedding:
    """One model's vectors in an `Entry`, and what is known of their making."""

    model: str
    vectors: Any  # (rows, dim); float16 stays float16, and all else is stored as float32
    recipe: Mapping[str, Any] = field(default_factory=dict)
    licence: str | None = None
    provenance: Mapping[str, Any] = field(default_factory=dict)  # such as device and precision: no ids or paths
    origin: str | None = None  # of a model without a recipe that was made in another store
    file: Any = None  # the bytes of another store's file of these vectors
    reference: Reference | None = None  # what their encoder gives for the synthetic inputs


@dataclass(frozen=True)
class Entry:
    """Some models' vectors on one grid of one slide. Rows may come in any order."""

    slide: Slide
    tiling: TilingRule
    embeddings: Sequence[Embedding]
    xy: Any = None  # (rows, 2) top-left corners in µm; None for unplaced rows
    tile_um: float | None = None
    layout: str | None = None  # "slide" or "patient" for one pooled row; otherwise told from xy
    row_names: Sequence[str] | None = None  # what unplaced rows are, so that other models' rows can pair with them
    sides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # group, then column, then its values
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    origin: str | None = None  # of a cohort that was made in another store
    grid: str | None = None  # the identity that rows without coordinates already have


def normalised(entry: Entry) -> Entry:
    """The entry as it is stored: checked, sorted by (y, x), with SQL names and `xy` NaN where it is unplaced."""
    slide = entry.slide
    for name in ("cohort", "patient_id", "slide_id"):
        value = getattr(slide, name)
        if not isinstance(value, str) or not value.strip():
            raise InputError(f"{name} must be text that is not empty, so that 007 stays 007. Got {value!r}.")
    check_cohort_name(slide.cohort)
    if entry.tile_um is not None and not 0 < entry.tile_um < np.inf:
        raise InputError(f"tile_um must be a positive number of µm. Got {entry.tile_um}.")
    if not entry.embeddings and not entry.sides:
        raise InputError(f"Slide {slide.slide_id} has no vectors to store.")
    arrays = [_matrix(item.vectors, f"The {item.model} vectors of slide {slide.slide_id}") for item in entry.embeddings]
    groups = {name: column_table(columns, slide.slide_id) for name, columns in entry.sides.items() if len(columns)}
    rows = len([*arrays, *groups.values()][0])
    xy = np.full((rows, 2), np.nan) if entry.xy is None else coordinates(entry.xy, slide.slide_id)
    lengths = {len(part) for part in (xy, *arrays, *groups.values(), entry.row_names or xy)}
    if len(lengths) > 1:
        raise InputError(f"The vectors, coordinates and labels of slide {slide.slide_id} differ in rows: {lengths}.")
    order = np.lexsort(xy.T)
    if (order != np.arange(rows)).any():
        xy = xy[order]
        arrays = [array[order] for array in arrays]
        entry = replace(entry, embeddings=[replace(item, file=None) for item in entry.embeddings])
        groups = {name: group.take(order) for name, group in groups.items()}
    twice = (xy[1:] == xy[:-1]).all(axis=1)
    if twice.any():
        x, y = xy[1:][twice][0]
        raise InputError(f"Slide {slide.slide_id} has two tiles at x={x:g}, y={y:g}. Give each position once.")
    return replace(
        entry,
        tiling=TilingRule(entry.tiling.tiling, as_json(entry.tiling.rule)),
        slide=replace(slide, details=as_json(slide.details)),
        embeddings=[
            replace(
                item,
                model=model_name(item.model),
                vectors=array,
                recipe=as_json(item.recipe),
                provenance=as_json(item.provenance),
            )
            for item, array in zip(entry.embeddings, arrays, strict=True)
        ],
        xy=xy,
        tile_um=None if entry.tile_um is None else float(entry.tile_um),
        layout=entry.layout or ("unplaced" if entry.xy is None else "tiles"),
        sides={name: dict(zip(group.column_names, group.columns, strict=True)) for name, group in groups.items()},
    )


def coordinates(xy: ArrayLike, slide_id: str) -> NDArray[np.float64]:
    """Tile positions as a checked (tiles, 2) array of float64."""
    array = _numbers(xy, f"The coordinates of slide {slide_id}").astype(np.float64, order="C")
    if array.ndim != 2 or array.shape[1] != 2 or not np.isfinite(array).all():
        raise InputError(f"The coordinates of slide {slide_id} must be finite, shaped (tiles, 2). Got {array.shape}.")
    return array + 0.0  # -0.0 would hash apart from 0.0


def positions_id(xy: Any) -> str:
    """The id of the grid of these positions, which are sorted by (y, x)."""
    return xxhash.xxh3_128_hexdigest(xy)


def grid_id(entry: Entry) -> str:
    """A hash that is equal for entries whose rows pair up. Unplaced rows without names pair with nothing else."""
    if entry.layout == "tiles":
        return positions_id(entry.xy)
    if entry.grid:
        return entry.grid
    if entry.layout == "unplaced" and entry.row_names is None:
        digest = xxhash.xxh3_128(entry.embeddings[0].model.encode())
        digest.update(entry.embeddings[0].vectors)
        return digest.hexdigest()
    return xxhash.xxh3_128_hexdigest(json.dumps([entry.layout, len(entry.xy), list(entry.row_names or ())]).encode())


def as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """A dict as it will read back from JSON, so that a tuple equals the list that it becomes."""
    try:
        return dict(json.loads(json.dumps(dict(values), sort_keys=True, allow_nan=False, default=lambda v: v.tolist())))
    except (TypeError, ValueError, AttributeError):
        raise InputError(f"{values!r} must be a dict of text, finite numbers, lists and dicts.") from None


def plain(values: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """A tile column as it is stored: numbers and truth values stay as they are, and all else becomes text."""
    if pa.types.is_nested(values.type):
        raise InputError(f"The tile column {name!r} must hold text or numbers. Store lists as a model's vectors.")
    stays = pa.types.is_integer(values.type) or pa.types.is_floating(values.type) or values.type == pa.bool_()
    return values if stays else values.cast(pa.string())


def tile_column(cohort: str, name: str, values: pa.ChunkedArray) -> Column:
    """The definition of a tile label with these `plain` values."""
    if values.type != pa.string():
        return Column(cohort, name, "tile", True, str(values.type))
    distinct = values.unique()
    numeric, whole = (
        pc.all(pc.match_substring_regex(distinct, pattern), min_count=0).as_py()
        for pattern in (NUMBER, "^-?[0-9]{1,18}$")
    )
    return Column(cohort, name, "tile", numeric, whole=whole)


def joined(held: Column | None, given: Column) -> Column:
    """The definition of a column that holds the values of both."""
    if held is None:
        return given
    if held.dtype != given.dtype:
        raise ConflictError(f"The tile column {held.name!r} became {held.dtype} while this ran. Run it again.")
    return replace(given, numeric=given.numeric and held.numeric, whole=given.whole and held.whole)


def group_of(name: str) -> str:
    """The name of the `TileColumns` that hold a column and its companions."""
    return f"label {name}"


def column_table(columns: Mapping[str, Any], slide_id: str) -> pa.Table:
    try:
        return pa.table({identifier(name): values for name, values in columns.items()})
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"The tile labels of slide {slide_id} must be a text or a number for each tile: {error}."
        ) from None


def _numbers(values: Any, what: str) -> NDArray[Any]:
    if hasattr(values, "detach"):  # a torch tensor, on any device; NumPy has no bfloat16
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{what} must have rows of equal length.") from None
    if array.dtype.kind not in "fiub":
        raise InputError(f"{what} must be numbers. Got {array.dtype}.")
    return array


def _matrix(vectors: Any, what: str) -> NDArray[Any]:
    """Vectors as a checked, contiguous (tiles, dim) array of float16 or float32."""
    array = _numbers(vectors, what)
    if array.ndim != 2 or not array.size:
        raise InputError(f"{what} must be shaped (tiles, dim), with at least one of each. Got {array.shape}.")
    if array.nbytes > MAX_BYTES or array.shape[1] > MAX_DIMENSIONS:
        raise InputError(f"{what} pass the limit of {MAX_BYTES >> 30} GiB or {MAX_DIMENSIONS:,} values a tile.")
    half = array.dtype.kind == "f" and array.itemsize == 2
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float16 if half else np.float32)
    # NumPy tests float16 one value at a time. Its NaNs and infinities are the largest bit patterns of either sign.
    if half:
        finite = array.view(np.int16).max() < 0x7C00 and array.view(np.uint16).max() < 0xFC00
    else:
        finite = np.isfinite([array.min(), array.max()]).all()
    if not finite:
        row = np.flatnonzero(~np.isfinite(array).all(axis=1))[0]
        raise InputError(f"{what} hold NaN or infinity, first in row {row}. Compute them in higher precision.")
    return array
