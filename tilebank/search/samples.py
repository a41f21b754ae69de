"""A seeded sample of tiles in memory, and the typical ones of each cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from tilebank.errors import count
from tilebank.names import Names
from tilebank.output.progress import log, progress
from tilebank.query.bags import pairing
from tilebank.query.bags.gather import Array, SlideTiles
from tilebank.query.bags.matrices import TileMatrix
from tilebank.query.bags.scanning import in_threads, widen
from tilebank.query.cohort import Cohort
from tilebank.query.labels.catalog import IDS, PATIENT, SLIDE
from tilebank.query.model_columns import grids_of
from tilebank.search.kmeans import nearest_to
from tilebank.store.records import Slide
from tilebank.store.snapshot import Snapshot

MAX_TILES = 1 << 15
MAX_VALUES = 1 << 27  # so that very wide vectors fit in memory too


def with_vectors(everyone: Cohort, models: Names, tiling: str | None) -> tuple[Cohort, TileMatrix]:
    """The selected slides that have the model, and their tiles. The others are named."""
    choice = pairing.choose(everyone.snapshot, everyone.ids, models, tiling)
    chosen = everyone
    if len(choice.lacking) and len(choice.complete):
        log.warning(f"{pairing.describe_lacking(choice.lacking)} under the tiling {choice.tiling}. These are left out.")
        chosen = replace(everyone, ids=choice.complete)
    return chosen, chosen.tiles(models, tiling=tiling)


@dataclass(frozen=True, eq=False)
class Sample:
    """Tiles of some slides, with their `vectors` as float32."""

    slides: list[SlideTiles]
    vectors: Array

    @classmethod
    def of(cls, slides: Sequence[SlideTiles], seed: int, most: int | None = None) -> Self:
        """Draw evenly from all the tiles. The slides come sorted, so only their ids and the seed count."""
        files = [array.ref for array in slides[0].vectors]
        dim, dtype = sum(file.dim for file in files), np.result_type(*(file.dtype for file in files))
        starts = np.cumsum([0, *(slide.tiles for slide in slides)])
        size = min(starts[-1], most or MAX_TILES, MAX_VALUES // dim)
        drawn = np.sort(np.random.default_rng(seed).choice(starts[-1], size, replace=False))
        bounds, vectors = drawn.searchsorted(starts), np.empty((size, dim), np.float32)

        def read(number: int) -> SlideTiles:
            part = slice(bounds[number], bounds[number + 1])
            slide = slides[number].only(drawn[part] - starts[number])
            stored = np.empty((slide.tiles, dim), dtype)
            slide.read_into(stored, None)
            vectors[part] = widen(stored, vectors[part])
            return slide

        numbers = np.flatnonzero(np.diff(bounds)).tolist()
        return cls(list(progress(in_threads(read, numbers), unit="slide", total=len(numbers))), vectors)


def draw_typical(snapshot: Snapshot, sample: Sample, tiling: str, centres: Array, column: str, path: Path) -> None:
    """Draw a row for each cluster: the tiles nearest its centre, each of another patient as far as there are any."""
    grids = grids_of(snapshot, sample.slides, tiling)
    paths = {(cohort, slide_id): file for cohort, slide_id, file in snapshot.table(Slide)[[*SLIDE, "path"]].rows()}
    placed = np.array([grid.layout == "tiles" and bool(grid.tile_um) for grid in grids])
    at_hand = np.array([bool(file := paths[grid.cohort, grid.slide_id]) and Path(file).exists() for grid in grids])
    if not (placed & at_hand).any():
        why = "no slide's file is at hand" if placed.any() else "these tiles have no place and size on a slide"
        return log.warning(f"There is no sheet of typical tiles, as {why}.")
    if lost := int((~(placed & at_hand)).sum()):
        log.info(f"The sheet passes over {count(lost, 'slide')} whose file is not at hand.")
    from tilebank.search.sheet import COLUMNS, draw_sheet, read_tiles

    clusters = nearest_to(centres)(sample.vectors)
    distances = [np.square(vector - centres[at]).sum() for vector, at in zip(sample.vectors, clusters, strict=True)]
    owners = np.repeat(np.arange(len(grids)), [slide.tiles for slide in sample.slides])
    tiles = pl.DataFrame([slide[:3] for slide in sample.slides], IDS, orient="row")[owners]
    tiles = tiles.with_columns(cluster=clusters, distance=np.array(distances), owner=owners)
    distance = pl.col("distance")
    is_far = distance > distance.median().over("cluster")  # another patient is no reason to show an outlier
    typical = (
        tiles.with_columns(row=pl.int_range(pl.len()).over("owner"))
        .filter((placed & at_hand)[owners])
        .sort(is_far, distance.rank("ordinal").over("cluster", *PATIENT), distance, maintain_order=True)
        .filter(pl.int_range(pl.len()).over("cluster") < COLUMNS)
    )
    shown: list[dict[str, Any]] = typical.with_columns(place=pl.int_range(pl.len()).over("cluster")).to_dicts()
    for tile in shown:
        xy = np.empty((1, 2))
        sample.slides[tile["owner"]].xy.read_into(xy, np.array([tile["row"]]))
        tile |= {"x": xy[0, 0], "y": xy[0, 1], "tile_um": grids[tile["owner"]].tile_um}
    pictures: list[Any] = [None] * (len(centres) * COLUMNS)
    captions = [(f"{column} = {cluster}", "") for cluster in range(len(centres)) for _ in range(COLUMNS)]
    for tile, picture in zip(shown, read_tiles(snapshot, shown), strict=True):
        slot = tile["cluster"] * COLUMNS + tile["place"]
        pictures[slot] = picture
        captions[slot] = f"{column} = {tile['cluster']}, at {tile['x']:.0f}, {tile['y']:.0f}", tile["slide_id"]
    draw_sheet(pictures, captions, path)
    log.info(f"Wrote {path}, with a row of typical tiles for each cluster.")
