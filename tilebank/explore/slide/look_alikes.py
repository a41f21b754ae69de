"""The tiles of a slide that can be clicked, and those of other patients that are most like one."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl
from numpy.typing import NDArray

from tilebank.evaluate.heatmaps.columns import edge_of
from tilebank.explore.models import likeliest_first
from tilebank.explore.slide.overlays import tile_at
from tilebank.explore.slide.pictures import placed_grids
from tilebank.output.progress import log
from tilebank.search.options import SimilarOptions
from tilebank.search.similar import nearest_tiles
from tilebank.store.bank import Bank
from tilebank.store.published import neighbours
from tilebank.store.records import Slide, Vectors
from tilebank.store.snapshot import Snapshot

SHOWN = 12


class Tile(NamedTuple):
    """One row of a model's vectors, and its square in µm."""

    row: int
    x: float
    y: float
    tile_um: float


@dataclass(frozen=True, eq=False)
class ModelTiles:
    """Where the tiles of one model and tiling lie on a slide."""

    model: str
    tiling: str
    xy: NDArray
    tile_um: float

    def at(self, x: float, y: float) -> Tile | None:
        row = tile_at(self.xy, self.tile_um, x, y)
        return None if row is None else Tile(row, float(self.xy[row, 0]), float(self.xy[row, 1]), self.tile_um)


def tiles_by_model(snapshot: Snapshot, slide: Slide) -> list[ModelTiles]:
    found = []
    vectors = snapshot.find(Vectors, cohort=slide.cohort, slide_id=slide.slide_id)
    for grid in placed_grids(snapshot, slide):
        xy = snapshot.read(grid)
        models = [each.model for each in vectors if (each.tiling, each.grid) == (grid.tiling, grid.grid)]
        found += [ModelTiles(model, grid.tiling, xy, edge_of(grid, xy)) for model in models]
    if len(found) > 1:
        order = likeliest_first(snapshot)
        found.sort(key=lambda each: order.index((each.model, each.tiling)))
    return found


def query_of(slide: Slide, tiles: ModelTiles, tile: Tile) -> SimilarOptions:
    names = {"slide": slide.slide_id, "slide_cohort": slide.cohort, "model": tiles.model, "tiling": tiles.tiling}
    return SimilarOptions(**names, at=(tile.x, tile.y), k=SHOWN)  # type: ignore[arg-type]


def look_alikes(bank: Bank, snapshot: Snapshot, query: SimilarOptions, edit: bool) -> tuple[pl.DataFrame, list[str]]:
    """The result of `similar` with each tile's size, and its warnings. Only with `edit` is an index built."""
    with _warnings() as said:
        found = nearest_tiles(bank, snapshot, query, may_write=edit)
    if bank.ref and neighbours.searcher(snapshot, query.model).total >= neighbours.INDEX_FROM:
        said.append(f"This search is slow, as a past version uses no index. Explore the store without @{bank.ref}.")
    return found, said


@contextmanager
def _warnings() -> Iterator[list[str]]:
    said: list[str] = []
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if mine := record.thread == thread and record.levelno >= logging.WARNING:
            said.append(record.getMessage())
        return not mine

    log.addFilter(note)
    try:
        yield said
    finally:
        log.removeFilter(note)
