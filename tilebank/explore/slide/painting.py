"""The transparent pictures that lie over a slide: a map's tiles in their colours, or outlines."""

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tilebank.evaluate.heatmaps.drawing import Panel, patchwork
from tilebank.evaluate.heatmaps.ground import Ground
from tilebank.explore.slide.pyramid import EDGE_PX, Box

LINE_PX = 2
POINT_PX = 4
HALO = (255, 255, 255, 190)
FRACTION_BITS = 4  # of the positions that OpenCV draws at
_CANVAS = Image.new("L", (EDGE_PX, EDGE_PX))


def paint_tiles(panel: Panel, box: Box) -> NDArray[np.uint8]:
    """The part of a map within a square box, in RGBA."""
    (x, y), (left, top, right, bottom) = panel.xy.T, box
    reach = panel.tile_um - min(panel.tile_um, (right - left) / EDGE_PX) / 2  # less would not fill half a pixel
    near = (x > left - reach) & (x < right) & (y > top - reach) & (y < bottom)
    part = Panel(panel.title, panel.xy[near], panel.tile_um, panel.values[near], panel.scale)
    cells, (heights, widths) = patchwork(part, Ground(box, _CANVAS, ""))
    known = ~np.isnan(cells)
    colours = np.zeros((*cells.shape, 4), np.uint8)
    colours[known, :3], colours[known, 3] = panel.scale.rgb(cells[known]), 255
    return colours.repeat(widths, axis=1).repeat(heights, axis=0)


def paint_lines(pixels: NDArray[np.uint8], edges: NDArray, points: NDArray, colour: NDArray, box: Box) -> None:
    """Draw edges, each a row of (x, y, x, y) in µm, and points into the RGBA picture of a square box."""
    rgba = (*colour.tolist(), 255)
    for shapes, width in ((edges, LINE_PX), (np.tile(points, 2), 2 * POINT_PX)):
        ends = (shapes.reshape(-1, 2, 2) - box[:2]) * (EDGE_PX / (box[2] - box[0])) - 0.5
        low, high = np.minimum(ends[:, 0], ends[:, 1]), np.maximum(ends[:, 0], ends[:, 1])
        ends = ends[((high > -width) & (low < EDGE_PX + width)).all(axis=1)]
        # Seen from afar, a mask's millions of edges are dots, which are set at once.
        short = (np.abs(ends[:, 1] - ends[:, 0]) < 1).all(axis=1)
        dots = np.zeros((EDGE_PX + 4 * width,) * 2, np.uint8)
        dots[tuple((np.rint(ends[short, 0]).astype(int) + 2 * width).T[::-1])] = 1
        dots = cv2.dilate(dots, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (width + 1,) * 2))  # type: ignore[assignment]
        pixels[dots[2 * width : -2 * width, 2 * width : -2 * width] > 0] = rgba
        if not short.all():
            fixed = np.rint(ends[~short] * 2**FRACTION_BITS).clip(-(2**30), 2**30).astype(np.int32)
            cv2.polylines(pixels, list(fixed), False, rgba, width, cv2.LINE_8, FRACTION_BITS)


def with_halo(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Lines with a pale rim, by which they show on dark tissue too."""
    drawn = np.ascontiguousarray(pixels[..., 3])
    pixels[cv2.dilate(drawn, np.ones((3, 3), np.uint8)) > drawn] = HALO
    return pixels


def as_png(pixels: NDArray[np.uint8]) -> bytes:
    return bytes(imagecodecs.png_encode(pixels, level=1, filter=imagecodecs.PNG.FILTER.UP))
