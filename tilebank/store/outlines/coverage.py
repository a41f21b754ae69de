"""How much of each tile a shape covers: exactly, and for all tiles at once.

The tiles' sides form a lattice. A shape's edges are cut where they cross it, and each piece adds the signed area to its
left (Green's theorem). So the time grows with the edges plus the tiles, and not with their product.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Edges = Floats  # (n, 4): x and y of the start, then of the end. The inside lies at smaller x where y grows.

DECIMALS = 8  # of a µm, so that neighbours share a side whatever the rounding
SMALL_LATTICE = 1 << 16  # cells
CELLS_A_TILE = 16  # where tiles lie off any common grid, they are taken in parts


def covered(shapes: Sequence[Edges], xy: Floats, tile_um: float) -> Floats:
    """The share of each tile that lies within each shape, as (shapes, tiles). A shape's edges form closed outlines."""
    shares = _areas(shapes, np.ascontiguousarray(xy.T), tile_um) / tile_um**2
    return shares.round(7).clip(0, 1) + 0.0


def enclosed(edges: Edges) -> float:
    """The area within the edges."""
    return float(((edges[:, 0] + edges[:, 2]) * (edges[:, 3] - edges[:, 1])).sum() / 2)


def counted(points: Floats, xy: Floats, tile_um: float) -> NDArray[np.int64]:
    """The number of points on each tile. Its top and left sides belong to it."""
    from scipy.spatial import KDTree

    centres = xy + (tile_um / 2 - 10.0**-DECIMALS)
    return np.asarray(KDTree(points).query_ball_point(centres, tile_um / 2, p=np.inf, return_length=True), np.int64)


def _areas(shapes: Sequence[Edges], corners: Floats, tile_um: float) -> Floats:
    """Each shape's area on each tile. `corners` is (2, tiles)."""
    (xs, left, right), (ys, upper, lower) = (_sides(axis, tile_um) for axis in corners)
    shapes = [_between(edges, ys[0], ys[-1]) for edges in shapes]
    areas = np.zeros((len(shapes), len(left)))
    if len(xs) * len(ys) > max(SMALL_LATTICE, CELLS_A_TILE * len(left)):
        for part in np.array_split(np.argsort(corners[1], kind="stable"), 2):
            areas[:, part] = _areas(shapes, corners[:, part], tile_um)
        return areas
    upper, lower = upper * len(xs), lower * len(xs)
    for edges, area in zip(shapes, areas, strict=True):
        if len(edges):
            before = np.zeros((len(ys), len(xs)))  # the area above and left of each crossing of the lattice
            before[1:, 1:] = _cell_areas(edges, xs, ys).cumsum(0).cumsum(1)
            at = before.take
            area[:] = at(lower + right) - at(upper + right) - at(lower + left) + at(upper + left)
    return areas


def _sides(starts: Floats, tile_um: float) -> tuple[Floats, NDArray[np.intp], NDArray[np.intp]]:
    """The lattice's lines along one axis, and the numbers of those at which each tile starts and ends."""
    distinct = np.unique(starts)
    lines, numbers = np.unique(np.stack([distinct, distinct + tile_um]).round(DECIMALS).ravel(), return_inverse=True)
    which = distinct.searchsorted(starts)
    return lines, numbers[which], numbers[len(distinct) :][which]


def _between(edges: Edges, top: float, bottom: float) -> Edges:
    """The edges that rise or fall somewhere in a band."""
    low, high = np.minimum(edges[:, 1], edges[:, 3]), np.maximum(edges[:, 1], edges[:, 3])
    return edges.compress((high > top) & (low < bottom) & (low < high), axis=0)


def _cell_areas(edges: Edges, xs: Floats, ys: Floats) -> Floats:
    """The enclosed area in each cell of a lattice, as (rows, columns)."""
    pieces = _cut(_cut(edges, 1, ys), 0, xs)
    x, y = ((pieces[:, axis] + pieces[:, axis + 2]) / 2 for axis in (0, 1))
    within = (y > ys[0]) & (y < ys[-1])
    x, y, rise = x[within].clip(xs[0], xs[-1]), y[within], (pieces[:, 3] - pieces[:, 1])[within]
    shape = (len(ys) - 1, len(xs) - 1)
    column = np.maximum(xs.searchsorted(x) - 1, 0)
    cell = (ys.searchsorted(y) - 1) * shape[1] + column
    own, rises = (np.bincount(cell, by, shape[0] * shape[1]).reshape(shape) for by in ((x - xs[column]) * rise, rise))
    to_the_right = rises.sum(1, keepdims=True) - rises.cumsum(1)
    return np.asarray(own + to_the_right * np.diff(xs))


def _cut(edges: Edges, axis: int, lines: Floats) -> Edges:
    """The edges in pieces, none of which crosses one of the sorted `lines` along an axis."""
    start, end = edges[:, axis], edges[:, axis + 2]
    first = lines.searchsorted(np.minimum(start, end), "right")
    crossings = np.maximum(lines.searchsorted(np.maximum(start, end)) - first, 0)
    edge = np.repeat(np.arange(len(edges)), crossings)
    earlier = crossings.cumsum() - crossings
    step = np.arange(len(edge)) - earlier[edge]
    at = lines[first[edge] + np.where(end[edge] > start[edge], step, crossings[edge] - 1 - step)]
    along = (at - start[edge]) / (end - start)[edge]
    cuts = edges[edge, :2] + along[:, None] * (edges[edge, 2:] - edges[edge, :2])
    cuts[:, axis] = at
    pieces = np.repeat(edges, crossings + 1, axis=0)
    ending = np.arange(len(edge)) + edge  # the piece that ends at each cut
    pieces[ending, 2:] = pieces[ending + 1, :2] = cuts
    return pieces
