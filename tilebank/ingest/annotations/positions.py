"""Finding the tiles that a table's rows mean, by their positions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import InputError, count, listing
from tilebank.query.bags.pairing import TOLERANCE
from tilebank.store.outlines.coverage import Floats
from tilebank.store.records import Grid
from tilebank.store.snapshot import Snapshot


class Match(NamedTuple):
    """A grid, its positions, and for each of its tiles the table's row, or -1."""

    grid: Grid
    xy: Floats
    rows: NDArray[np.int64]


def placed_grids(snapshot: Snapshot, cohorts: Sequence[str]) -> dict[tuple[str, ...], list[Grid]]:
    """Each slide's grids that have positions."""
    grids = defaultdict(list)
    for grid in snapshot.find(Grid, cohort=cohorts):
        if grid.layout == "tiles":
            grids[grid.key[:2]].append(grid)
    return grids


def match_rows(
    snapshot: Snapshot, slide_id: str, grids: list[Grid], rows: pl.DataFrame, centres: bool = False
) -> list[Match]:
    """Match one slide's rows, by `x` and `y` in µm and by `tiling` if they have one. Each must mean one tile.

    Tiles of one size in one place are the same tile, under whichever tiling.
    """
    if not grids:
        raise InputError(f"The rows of slide {slide_id} have no positions. Store its vectors with their coordinates.")
    places = rows.select("x", "y").to_numpy()
    if "tiling" not in rows.columns:
        return _match(snapshot, grids, places, np.arange(len(rows)), centres)
    matches = []
    for tiling in rows["tiling"].unique().sort():
        if not (own := [grid for grid in grids if grid.tiling == tiling]):
            held = listing(sorted({grid.tiling for grid in grids}))
            raise InputError(f"Slide {slide_id} has no tiling {tiling!r}. It has: {held}.")
        matches += _match(snapshot, own, places, (rows["tiling"] == tiling).arg_true().to_numpy(), centres)
    return matches


def _match(snapshot: Snapshot, grids: list[Grid], places: Floats, wanted: Any, centres: bool) -> list[Match]:
    slide = f"slide {grids[0].slide_id}"
    fitting = []
    fewest = wanted
    for alike in _by_size(grids):
        read = [(grid, snapshot.read(grid)) for grid in alike]
        found = [(g, xy, _tiles_at(xy, places[wanted] - centres * (g.tile_um or 0) / 2, g.tile_um)) for g, xy in read]
        lost = wanted[np.all([tiles < 0 for *_, tiles in found], axis=0)]
        fewest = min(fewest, lost, key=len)
        if not len(lost):
            fitting.append([each for each in found if (each[2] >= 0).any()])
    if not fitting:
        x, y = places[fewest[0]]
        raise InputError(
            f"{count(len(fewest), 'row')} of {len(wanted):,} for {slide} match no tile, the first at x={x:g}, y={y:g}. "
            "Give each tile's top left corner in µm, as x and y of the SQL table `tiles` are."
        )
    if len(fitting) > 1:
        names = listing(sorted({grid.tiling for found in fitting for grid, *_ in found}))
        raise InputError(f"The rows for {slide} fit tiles of several sizes: {names}. Say which, in a column `tiling`.")
    matches = []
    for grid, xy, tiles in fitting[0]:
        if (repeats := np.bincount(tiles[tiles >= 0])).max() > 1:
            x, y = xy[repeats.argmax()]
            raise InputError(
                f"The tile at x={x:g}, y={y:g} of {slide} has {repeats.max()} rows. "
                "Give each tile once, or tell tilings apart in a column `tiling`."
            )
        rows = np.full(grid.rows, -1)
        rows[tiles[tiles >= 0]] = wanted[tiles >= 0]
        matches.append(Match(grid, xy, rows))
    return matches


def _by_size(grids: list[Grid]) -> Iterator[list[Grid]]:
    left = sorted(grids, key=lambda grid: grid.tile_um or 0)
    while left:
        alike = [grid for grid in left if (grid.tile_um or 0) <= (left[0].tile_um or 0) * (1 + TOLERANCE)]
        yield alike
        left = left[len(alike) :]


def _tiles_at(xy: Floats, places: Floats, tile_um: float | None) -> NDArray[np.int64]:
    """The row of a grid at each place, or -1."""
    ordered, asked = (each[:, 1] + 1j * each[:, 0] for each in (xy, places))  # complex numbers sort as grids do
    tiles = ordered.searchsorted(asked).clip(max=len(xy) - 1)
    if (inexact := ordered[tiles] != asked).any():
        from scipy.spatial import KDTree

        tree = KDTree(xy)
        edge = tile_um or (tree.query(xy, [2], p=np.inf)[0].min() if len(xy) > 1 else 1)
        distance, nearest = tree.query(places[inexact], p=np.inf)
        tiles[inexact] = np.where(distance <= TOLERANCE * edge, nearest, -1)
    return tiles
