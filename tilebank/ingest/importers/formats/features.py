"""What a feature file of another tool says about itself, in that tool's own units."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from tilebank.errors import InputError
from tilebank.ingest.tables.unpacking import most_unpacked

_EXPORT_FIELDS: dict[str, Any] = {"name": str, "tiling": str, "rule": dict, "mpp": float, "tile_um": float}


@dataclass(frozen=True, slots=True)
class Features:
    """One slide's (or patient's) features. Only `vectors()` reads much."""

    path: Path
    name: str  # the slide's id, or the patient's where `kind` is "patient"
    tool: str
    vectors: Callable[[], np.ndarray]
    kind: Literal["tiles", "slide", "patient"] = "tiles"
    encoder: str = ""
    dim: int | None = None
    # (n, 2) top-left corners as (x, y) in µm or level-0 pixels. STAMP 1 counts tiles, in either order.
    corners: Callable[[], np.ndarray] | None = None
    unit: Literal["um", "px", "tile"] = "px"
    axes: str | None = None  # of STAMP 1, if the user knows
    tiling: str = ""
    rule: dict[str, Any] | None = None  # known only for our own exports
    tile_um: float | None = None
    nominal_um: float | None = None  # the tile size that the tool aimed at, which `tiling` states
    edge_px: float | None = None  # at level 0
    edge_steps: int | None = None  # where no edge is stated: how many steps between rows have that length
    mpp: float | None = None
    magnification: float | None = None
    size: tuple[int, int] | None = None  # width and height at level 0
    row: int | None = None  # its number, from 1, in a matrix of several slides
    patient: str | None = None  # where the file names the slide's
    shown: str = ""  # the user's name for a file that was unpacked
    digest: str = ""  # of the content, where a file's size and date say nothing about it

    @property
    def label(self) -> str:
        """The file's name in messages, with the row if it is a matrix."""
        file = self.shown or str(self.path)
        return file if self.row is None else f"{file}, row {self.row} ({self.name})"

    def with_export_fields(self, own: dict[str, Any]) -> Self:
        """A copy with the fields that tilebank's exports note, where their format has no place for them."""
        fields = {name: kind(own[name]) for name, kind in _EXPORT_FIELDS.items() if own.get(name) is not None}
        return replace(self, **fields)


def squeezed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """An array's shape without the axes of length one that a data loader adds: (1, N, D) gives (N, D)."""
    if len(shape) in (1, 2):
        return tuple(shape)
    rows = [length for length in shape[:-1] if length != 1]
    if not shape or len(rows) > 1:
        raise InputError(f"It holds an array shaped {tuple(shape)}. Save one row for each tile or slide.")
    return (rows[0] if rows else 1, shape[-1])


def squeezed(array: np.ndarray) -> np.ndarray:
    """An array in its `squeezed_shape`."""
    return array.reshape(squeezed_shape(array.shape))


def require_credible_size(path: Path, nbytes: int) -> None:
    """Refuse a file that would grow far more than vectors do, before any of that is written or held."""
    if nbytes > (most := most_unpacked(path.stat().st_size)):
        raise InputError(
            f"It unpacks to more than {most // 10**6:,} MB, the limit for a file of its size. "
            "If it is sound, give it without compression."
        )


@contextmanager
def refusing_objects() -> Iterator[None]:
    """Put NumPy's refusal to unpickle an array in the user's terms."""
    try:
        yield
    except ValueError as error:
        if "objects in dtype" not in str(error) and "Object arrays" not in str(error):
            raise
        raise InputError(
            "It holds pickled Python objects, and loading them could run code. Save ids with `.astype(str)`."
        ) from error


def commonest_step(corners: np.ndarray) -> dict[str, Any]:
    """`edge_px` and `edge_steps` for tiles of no stated size: the commonest step along a row."""
    xy = corners.astype(np.float64)
    if not np.isfinite(xy).all():
        raise InputError("Its coordinates hold NaN or infinity. Extract it again.")
    moves = np.diff(xy[np.lexsort(xy.T)], axis=0)
    steps, times = np.unique(moves[(moves[:, 1] == 0) & (moves[:, 0] > 0), 0], return_counts=True)
    if not len(steps):
        return {"edge_steps": 0}
    return {"edge_px": float(steps[times.argmax()]), "edge_steps": int(times.max())}
