"""Encoding a few of a slide's tiles again, to tell whether an encoder made the vectors that are said to be theirs."""

from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from tilebank.ingest.readers import SlideFile
from tilebank.ingest.readers.scan import Pixels
from tilebank.ingest.tiles.cutting import Positions
from tilebank.ingest.tiles.prefetch import ReaderPool
from tilebank.ingest.tiling import Tiling
from tilebank.models.tile.runner import Runner

TIMEOUT_S = 600


def spread_rows(rows: int, most: int) -> NDArray[np.intp]:
    """At most `most` row numbers, evenly spread."""
    taken = min(rows, most)
    return (2 * np.arange(taken) + 1) * rows // (2 * taken)


def tiles_at(file: SlideFile, mpp: float | None, tiling: Tiling, xy: Positions) -> Pixels:
    """The tiles with these corners, in µm, read by a child process. `mpp` is the scale that they were placed by."""
    with closing(ReaderPool(1, TIMEOUT_S)) as readers:
        return readers.tiles_at(file, mpp, tiling, xy)


def encode_again(runner: Runner, model: str, tiles: Pixels) -> NDArray[np.float32]:
    """One model's vectors for these tiles."""
    return runner.encode([tiles], [model])[model].vectors.astype(np.float32)


def cosines(first: NDArray, second: NDArray) -> NDArray[np.float64]:
    """The cosine of each row of `first` with each row of `second`. Pairs of the same tile lie on the diagonal."""
    first = first.astype(np.float64)
    second = second.astype(np.float64)
    lengths = np.outer(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    return first @ second.T / np.maximum(lengths, np.finfo(np.float64).tiny)
