"""Judging tiles: which are tissue, and of what quality?"""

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
CANNY_LOW, CANNY_HIGH, MIN_EDGES = 40, 100, 0.02
STRIPS, QUICK_STRIPS = 8, 3
# Shares are counted on cells about as wide as a small nucleus.
CELL_UM = 4.6
# The range of grey among neighbouring cells: glass stays below the first, and ink's grain below the second.
TEXTURE, INK_GRAIN = 12, 28
STAINED = 170
# Tissue too pale or blurred for the edge test: cells with this tint and this range of grey, over this share of a tile.
FAINT_TINT, FAINT_TEXTURE, MIN_FAINT = 8, 4, 0.5
# Ink on bare glass: a tile with no more tissue than this away from the ink.
STRAY_TISSUE = 0.03
DULL, VIVID = 1, 2
NEIGHBOURS = np.ones((3, 3), np.uint8)
# Tiles that are measured in one go: enough to share the cost of each call, and few enough to stay in the cache.
GROUP = 8

# Tiles are too small to share out, and OpenCV's idle threads would burn the other workers' CPU time.
cv2.setNumThreads(0)


def judge(tiles: Pixels, tiling: Tiling, background: str) -> Iterator[tuple[str, tuple[float, ...]]]:
    """For each tile, "kept" or why the background rule drops it, and a kept tile's values for QUALITY."""
    for first in range(0, len(tiles), GROUP):
        group = tiles[first : first + GROUP]
        greys = _grey(group)
        passes = [True] * len(group) if background == "none" else have_edges(greys)
        shares = _shares(group, tiling)
        for tile, grey, edges, (tissue, ink, ink_alone) in zip(group, greys, passes, shares, strict=True):
            fate = "kept"
            if background == "stamp" and not edges:
                fate = "few_edges"
            elif (not edges or tissue < MIN_FAINT) and (faint := _faint_share(tile, tiling)) >= MIN_FAINT:
                tissue = max(tissue, faint)
            elif background == "tissue" and (ink_alone or not edges):
                fate = "ink" if ink_alone else "few_edges"
            sharpness = cv2.norm(cv2.Laplacian(grey, cv2.CV_16S), cv2.NORM_L2SQR) / grey.size if fate == "kept" else 0
            yield fate, (tissue, sharpness, ink)


def have_edges(greys: NDArray) -> list[bool]:
    """Exactly the Canny rule, which most tissue is proved to meet by a part of the tile.

    A strong edge counts whatever it is linked to, and depends only on the pixels within two rows.
    """
    needed, rows = math.ceil(MIN_EDGES * greys[0].size), greys.shape[1] // STRIPS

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
    """Of each tile: the share of tissue, the share in pen colours, and whether that is ink on bare glass."""
    half, edge = tiling.tile_px // 2, _cells_across(tiling)
    cells = np.stack([cv2.resize(cv2.resize(tile, (half, half)), (edge, edge)) for tile in tiles])
    grey, pen = _as_channels(_grey(cells)), _as_channels(_pen(cells))
    texture = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, NEIGHBOURS)
    tissue = (texture >= TEXTURE) | (grey < STAINED)
    # A stroke is wider than a blue nucleus or a red cell.
    core = cv2.erode(pen, NEIGHBOURS)
    inside, ink = cv2.erode(core, NEIGHBOURS) > 0, cv2.dilate(core, NEIGHBOURS)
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


def _faint_share(tile: Pixels, tiling: Tiling) -> float:
    """The share that is stained and has some structure. Sensor noise averages out within a cell."""
    cells = cv2.resize(tile, (_cells_across(tiling),) * 2, interpolation=cv2.INTER_AREA)
    grey, (red, green, blue) = cv2.cvtColor(cells, cv2.COLOR_RGB2GRAY), cv2.split(cells)
    tint = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    textured = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, NEIGHBOURS) >= FAINT_TEXTURE
    # Heavy DAB or melanin leaves no contrast at all.
    dark_brown = (red > green) & (green > blue) & (tint >= 30) & (grey < 128)
    return np.count_nonzero((tint >= FAINT_TINT) & (textured | dark_brown) & (_pen(cells) == 0)) / grey.size


def _cells_across(tiling: Tiling) -> int:
    return min(max(round(tiling.tile_um / CELL_UM), 8), tiling.tile_px // 2)


def _pen(cells: NDArray) -> NDArray[np.uint8]:
    colours = cv2.cvtColor(cells.reshape(1, -1, 3), cv2.COLOR_RGB2BGR555).view(np.uint16)
    return _pen_colours().take(colours).reshape(cells.shape[:-1])


@cache
def _pen_colours() -> NDArray[np.uint8]:
    """For each 15-bit colour: VIVID if only pens have it, DULL if haematoxylin may too, else 0."""
    rgb = (np.indices((32, 32, 32)).reshape(3, 1, -1).transpose(1, 2, 0) * 8 + 4).astype(np.float32) / 255
    hue, saturation, value = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV)[0].T
    green = (hue > 70) & (hue <= 195) & (saturation > 0.2)
    blue = (hue > 195) & (hue < 250) & (saturation > 0.25)
    red = ((hue > 345) | (hue < 12)) & (saturation > 0.55)
    black = (saturation * value < 0.1) & (value < 0.5)
    vivid = green | red | blue & (saturation * value > 0.4)
    return np.select([vivid, blue | black], [VIVID, DULL]).astype(np.uint8)
