"""Vectors as one matrix beside a frame of ids and labels, for probes."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from tilebank.errors import QueryError, count
from tilebank.output.progress import progress
from tilebank.parallel.memory import available_memory
from tilebank.query.bags.bags import Bags
from tilebank.query.bags.gather import Array, SlideTiles
from tilebank.query.labels.catalog import IDS, SLIDE


@dataclass(frozen=True, eq=False)
class Matrix:
    """Vectors with their ids and labels. Row `i` of `frame` describes row `i` of `vectors`."""

    vectors: Array
    frame: pl.DataFrame
    models: tuple[str, ...]
    tiling: str


@dataclass(frozen=True, eq=False, repr=False)
class TileMatrix:
    """A row per tile, ordered by ids and then (y, x). `vectors` and `frame` are read when first used."""

    pieces: list[SlideTiles]
    slides: pl.DataFrame
    read_labels: Callable[[SlideTiles, list[str]], pl.DataFrame]  # gives x, y and the named labels of tiles
    tile_labels: list[str]
    models: tuple[str, ...]
    tiling: str

    def __post_init__(self) -> None:
        if not self.pieces:
            raise QueryError("No tile is left. Loosen the condition on tiles.")

    @cached_property
    def vectors(self) -> Array:
        """The tiles' vectors. A matrix that would fill half the memory is mapped from a temporary file."""
        return self._read(self.pieces)

    @cached_property
    def frame(self) -> pl.DataFrame:
        """The tiles' ids, positions and labels."""
        return self._describe(self.pieces)

    def batches(self, rows: int = 65536) -> Iterator[Matrix]:
        """The same rows, at most `rows` at a time."""
        if rows < 1:
            raise QueryError(f"A batch needs at least one row. Got {rows}.")
        ends = np.cumsum([slide.tiles for slide in self.pieces])
        for start in range(0, len(self), rows):
            first, last = ends.searchsorted([start, min(start + rows, len(self)) - 1], "right")
            pieces = [
                slide.only(np.arange(max(start - end, -slide.tiles), min(start + rows - end, 0)) + slide.tiles)
                for slide, end in zip(self.pieces[first : last + 1], ends[first : last + 1], strict=True)
            ]
            yield Matrix(self._read(pieces), self._describe(pieces), self.models, self.tiling)

    def only(self, rows: Array) -> "TileMatrix":
        """Some of the rows, given in rising order."""
        starts = np.cumsum([0, *(slide.tiles for slide in self.pieces)])
        parts = zip(self.pieces, starts, np.split(rows, rows.searchsorted(starts[1:-1])), strict=False)
        return replace(self, pieces=[slide.only(own - start) for slide, start, own in parts if len(own)])

    def _read(self, pieces: list[SlideTiles]) -> Array:
        bag = Bags([pieces], self.models, self.tiling, "patient", None, 0, None, None)
        shape = (int(bag.sizes[0]), bag.dim)
        if shape[0] * bag.dim * bag.dtype.itemsize < available_memory() / 2:
            return bag.read(0)
        with tempfile.TemporaryFile() as file:
            for slide in progress(pieces, unit="slide"):  # written, not mapped: a full disk is then an error
                file.write(Bags([[slide]], self.models, self.tiling, "slide", None, 0, None, None).read(0).data)
            file.flush()
            return np.memmap(file, bag.dtype, shape=shape)

    def _describe(self, pieces: list[SlideTiles]) -> pl.DataFrame:
        ids = pl.DataFrame([(slide.cohort, slide.slide_id) for slide in pieces], SLIDE, orient="row")
        slides = ids.join(self.slides, on=SLIDE, maintain_order="left")
        repeated = slides[np.repeat(np.arange(len(pieces)), [slide.tiles for slide in pieces])]
        tiles = pl.concat([self.read_labels(slide, self.tile_labels) for slide in pieces])
        return repeated.select(IDS).hstack(tiles).hstack(repeated.drop(IDS).get_columns())

    def __len__(self) -> int:
        return sum(slide.tiles for slide in self.pieces)

    def __repr__(self) -> str:
        slides = count(len(self.pieces), "slide")
        return f"{count(len(self), 'tile')} of {'+'.join(self.models)} ({self.tiling}) from {slides}"


def pool(bags: Bags, frame: pl.DataFrame) -> Matrix:
    """Each whole bag's mean, summed in float64 a slide at a time."""
    means = np.empty((len(bags), bags.dim), np.float32)
    for index, size in enumerate(progress(bags.sizes, unit="bag")):
        total = np.zeros(bags.dim)
        for slide in bags.pieces[index]:
            block = np.empty((slide.tiles, bags.dim), bags.dtype)
            slide.read_into(block, None)
            total += block.sum(axis=0, dtype=np.float64)
        means[index] = total / size
    return Matrix(means, frame, bags.models, bags.tiling)
