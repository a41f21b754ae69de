"""Dropping the tiles that were read and show only glass or ink, and measuring the quality of the others.

Most glass never comes here: `glass.find_glass` has dropped it by its look on a thumbnail.
"""

import math
from collections.abc import Iterator
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from tilebank.ingest.readers.scan import Pixels
from tilebank.ingest.tiling import Tiling

QUALITY = ("tissue_share", "sharpness", "ink_share")

# The rule of STAMP 1: Canny's thresholds, and the least share of edge pixels.
CANNY_LOW = 40
CANNY_HIGH = 100
MIN_EDGES = 0.02

STRIPS = 8
QUICK_STRIPS = 3

# Shares are counted on cells about as wide as a small nucleus.
CELL_UM = 4.6

TEXTURE = 12  # the range of grey among neighbouring cells that glass stays below
INK_GRAIN = 28  # the range that ink's grain stays below
STAINED = 170  # a cell of a darker grey counts as tissue

# Tissue too pale or blurred for the edge test: cells with this tint and this range of grey, over this share of a tile.
FAINT_TINT = 8
FAINT_TEXTURE = 4
MIN_FAINT = 0.5

# Ink on bare glass: a tile with no more tissue than this away from the ink.
STRAY_TISSUE = 0.03

# Sparse tissue is darker than its SURROUNDINGS by a depth, in grey levels, and has more red or blue than green.
NUCLEUS_DEPTH = 30
NUCLEUS_TINT = 15
CYTOPLASM_DEPTH = 12
DARK_INK = 130
NUCLEUS_MASS = 60  # the least sum of a nucleus's depths
MIN_CYTOPLASM = 8  # the least area of its cytoplasm, in cells
BARE_NUCLEI = 3  # how many nuclei a tile needs if they have no cytoplasm

# Fat: membranes over this share of most parts of a tile, with a tint of this share of their depth.
MEMBRANE_DEPTH = 4
ABOVE_NOISE = 3
MIN_MEMBRANE = 0.03
MEMBRANE_TINT = 0.1

PART_CELLS = 14

# Classes of colour: see `_pen_colours`.
DULL = 1
VIVID = 2

NEIGHBOURS = np.ones((3, 3), np.uint8)
SURROUNDINGS = np.ones((5, 5), np.uint8)

# Tiles that are measured in one go: enough to share the cost of each call, and few enough to stay in the cache.
GROUP = 8

# Tiles are too small to share out, and OpenCV's idle threads would burn the other workers' CPU time.
cv2.setNumThreads(0)


def judge_tiles(tiles: Pixels, tiling: Tiling, background: str) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Yield each tile's verdict ("kept", "few_edges" or "ink") and, for a kept one, its values for QUALITY."""
    for first in range(0, len(tiles), GROUP):
        group = tiles[first : first + GROUP]
        greys = _grey(group)
        passes = [True] * len(group) if background == "none" else have_edges(greys)
        shares = _shares(group, tiling)
        for tile, grey, edges, (tissue, ink, ink_alone) in zip(group, greys, passes, shares, strict=True):
            verdict = "kept"
            if background == "stamp" and not edges:
                verdict = "few_edges"
            elif not edges or tissue < MIN_FAINT:
                # Sensor noise averages out within a cell.
                cells = cv2.resize(tile, (_cells_across(tiling),) * 2, interpolation=cv2.INTER_AREA)
                if (faint := _faint_share(cells)) >= MIN_FAINT:
                    tissue = max(tissue, faint)
                elif background == "tissue" and (ink_alone or not edges) and not _is_sparse_tissue(cells):
                    verdict = "ink" if ink_alone else "few_edges"
            sharpness = (
                cv2.norm(cv2.Laplacian(grey, cv2.CV_16S), cv2.NORM_L2SQR) / grey.size if verdict == "kept" else 0
            )
            yield verdict, (tissue, sharpness, ink)


def have_edges(greys: NDArray) -> list[bool]:
    """Whether each grey tile has enough Canny edges to be tissue.

    The answer is exactly the Canny rule's, but most tissue is proved to meet it by a part of the tile.

    A strong edge counts whatever it is linked to, and depends only on the pixels within two rows.
    """
    needed = math.ceil(MIN_EDGES * greys[0].size)
    rows = greys.shape[1] // STRIPS

    def passes(grey: NDArray, found: int) -> bool:
        for strip in range(QUICK_STRIPS, STRIPS):
            if found >= needed or found * STRIPS < needed * (strip - QUICK_STRIPS):
                break
            found += cv2.countNonZero(cv2.Canny(grey[strip * rows : (strip + 1) * rows], CANNY_HIGH, CANNY_HIGH)[2:-2])
        return found >= needed or cv2.countNonZero(cv2.Canny(grey, CANNY_LOW, CANNY_HIGH)) >= needed

    return list(map(passes, greys, _straight_edges(greys[:, : QUICK_STRIPS * rows])))


def _straight_edges(greys: NDArray) -> list[int]:
    """How many of Canny's strong edges run down or across each picture. Without branches, that is far quicker."""
    width = greys.shape[2]
    slopes = cv2.spatialGradient(greys.reshape(-1, width), borderType=cv2.BORDER_REPLICATE)
    dx, dy = (np.abs(slope, out=slope).ravel() for slope in slopes)
    strength = dx + dy
    edges = np.zeros(len(strength), bool)
    for along, aside, step in ((dx, dy, 1), (dy, dx, width)):
        peak = strength[step:-step] > np.maximum(strength[: -2 * step], strength[2 * step :])
        edges[step:-step] |= peak & (2 * along > 5 * aside)[step:-step]  # within 22.5 degrees
    edges &= strength > CANNY_HIGH
    return [int(np.count_nonzero(found[2:-2])) for found in edges.reshape(greys.shape)]


def _shares(tiles: Pixels, tiling: Tiling) -> Iterator[tuple[float, float, bool]]:
    """Yield each tile's share of tissue, its share in pen colours, and whether that is ink on bare glass."""
    half = tiling.tile_px // 2
    edge = _cells_across(tiling)
    cells = np.stack([cv2.resize(cv2.resize(tile, (half, half)), (edge, edge)) for tile in tiles])
    grey = _as_channels(_grey(cells))
    pen = _as_channels(_pen(cells))
    texture = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, NEIGHBOURS)
    tissue = (texture >= TEXTURE) | (grey < STAINED)
    # A stroke is wider than a blue nucleus or a red cell.
    core = cv2.erode(pen, NEIGHBOURS)
    inside = cv2.erode(core, NEIGHBOURS) > 0
    ink = cv2.dilate(core, NEIGHBOURS)
    beside = tissue & (cv2.dilate(ink, NEIGHBOURS, iterations=3) == 0)
    masks = (tissue, beside, pen > 0, inside, inside & (texture > INK_GRAIN), ink > 0, ink == VIVID)
    area = edge**2
    for stained, clear, coloured, solid, grainy, inked, vivid in zip(*map(_count_by_channel, masks), strict=True):
        # Dense nuclei, blue collagen and tissue under ink have structure. Ink on glass is solid and smooth.
        if not inked or 4 * solid < coloured or 5 * grainy > solid:
            yield stained / area, vivid / area, False
        else:
            yield clear / area, inked / area, clear / area <= STRAY_TISSUE < inked / area


def _as_channels(planes: NDArray) -> NDArray:
    """One picture with a channel for each tile, so that one call filters them all."""
    return cv2.transpose(planes.reshape(len(planes), -1)).reshape(*planes.shape[1:], -1).squeeze()


def _count_by_channel(mask: NDArray) -> list[int]:
    return cv2.reduce(mask.view(np.uint8).reshape(len(mask) ** 2, -1), 0, cv2.REDUCE_SUM, dtype=cv2.CV_32S)[0].tolist()


def _grey(tiles: Pixels) -> NDArray:
    return cv2.cvtColor(tiles.reshape(-1, *tiles.shape[2:]), cv2.COLOR_RGB2GRAY).reshape(tiles.shape[:3])


def _faint_share(cells: Pixels) -> float:
    """The share of a tile that is stained and has some structure."""
    grey = cv2.cvtColor(cells, cv2.COLOR_RGB2GRAY)
    (red, green, blue) = cv2.split(cells)
    tint = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    textured = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, NEIGHBOURS) >= FAINT_TEXTURE
    # Heavy DAB or melanin leaves no contrast at all.
    dark_brown = (red > green) & (green > blue) & (tint >= 30) & (grey < 128)
    return np.count_nonzero((tint >= FAINT_TINT) & (textured | dark_brown) & (_pen(cells) == 0)) / grey.size


def _is_sparse_tissue(cells: Pixels) -> bool:
    """Whether a tile shows a few cells, or the membranes of fat. Dust, scratches and noise are not stained."""
    red, green, blue = cv2.split(cells.astype(np.int16))
    depth = cv2.morphologyEx((red + green + blue) // 3, cv2.MORPH_BLACKHAT, SURROUNDINGS)
    deepest = depth.max()
    if deepest < MEMBRANE_DEPTH:
        return False
    redder = red - green
    bluer = blue - green
    if deepest >= NUCLEUS_DEPTH and _has_cells(cells, depth, redder, bluer):
        return True
    thin = depth >= max(MEMBRANE_DEPTH, ABOVE_NOISE * _median(depth))
    parts = max(2, round(len(cells) / PART_CELLS))
    spread = cv2.resize(thin.astype(np.float32), (parts, parts), interpolation=cv2.INTER_AREA)
    if np.count_nonzero(spread >= MIN_MEMBRANE) <= spread.size / 2:
        return False
    eosin = MEMBRANE_TINT * depth[thin].mean()
    return bool(
        redder[thin].mean() - redder[~thin].mean() >= 2 * eosin and bluer[thin].mean() - bluer[~thin].mean() >= eosin
    )


def _has_cells(cells: Pixels, depth: NDArray, redder: NDArray, bluer: NDArray) -> bool:
    """Whether a nucleus in its cytoplasm, or several bare ones, lie in the tile.

    A nucleus is a dark spot, from navy to pink. One bare spot may be a speck of stain.
    """
    spots = (depth >= NUCLEUS_DEPTH) & (bluer >= _median(bluer) + NUCLEUS_TINT) & (3 * redder >= -bluer)
    if not spots.any():
        return False
    grey = cv2.cvtColor(cells, cv2.COLOR_RGB2GRAY)
    ink = (grey < DARK_INK) & ((_pen(cells) == VIVID) | (depth < NUCLEUS_DEPTH))  # or too wide for a nucleus
    bodies = spots | (grey < _median(grey) - CYTOPLASM_DEPTH)
    count, body, boxes, _ = cv2.connectedComponentsWithStats(bodies.view(np.uint8))
    corners = boxes[:, :2]
    sizes = boxes[:, 2:4]
    areas = boxes[:, 4]
    within = ((corners > 0) & (corners + sizes < len(cells))).all(axis=1)
    cores = spots & (2 * depth >= cv2.dilate(depth, SURROUNDINGS))
    nuclear, inked = (np.bincount(body[mask], minlength=count) for mask in (cores, ink))
    found = (inked == 0) & (np.bincount(body[spots], depth[spots], count) >= NUCLEUS_MASS)
    # What the tile's edge cuts may be the rim of a section, which has more nuclei for its area.
    least_area = MIN_CYTOPLASM + nuclear * np.where(within, 2, 8)
    return bool((found & within).sum() >= BARE_NUCLEI or (found & (areas >= least_area)).any())


def _median(plane: NDArray) -> int:
    return int(np.sort(plane[::3, ::3], axis=None)[plane[::3, ::3].size // 2])


def _cells_across(tiling: Tiling) -> int:
    return min(max(round(tiling.tile_um / CELL_UM), 8), tiling.tile_px // 2)


def _pen(cells: NDArray) -> NDArray[np.uint8]:
    """The pen class of each cell's colour: VIVID, DULL or 0."""
    colours = cv2.cvtColor(cells.reshape(1, -1, 3), cv2.COLOR_RGB2BGR555).view(np.uint16)
    return _pen_colours().take(colours).reshape(cells.shape[:-1])


@cache
def _pen_colours() -> NDArray[np.uint8]:
    """A table of each 15-bit colour's class: VIVID if only pens have it, DULL if haematoxylin may too, else 0."""
    rgb = (np.indices((32, 32, 32)).reshape(3, 1, -1).transpose(1, 2, 0) * 8 + 4).astype(np.float32) / 255
    hue, saturation, value = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV)[0].T
    green = (hue > 70) & (hue <= 195) & (saturation > 0.2)
    blue = (hue > 195) & (hue < 250) & (saturation > 0.25)
    red = ((hue > 345) | (hue < 12)) & (saturation > 0.55)
    black = (saturation * value < 0.1) & (value < 0.5)
    vivid = green | red | blue & (saturation * value > 0.4)
    return np.select([vivid, blue | black], [VIVID, DULL]).astype(np.uint8)
