"""A survey with gaps, so that a slide without a pyramid is not decoded twice.

Such a slide's survey comes from the same blocks as its tiles, and costs almost as much. But it has only to tell which
tiles look flat, and a small patch proves that most tissue does not. The blocks under such tiles are left out, so
`glass.find_glass` gives exactly the answer of the whole survey. The tiles fill the preview's gaps when they are read.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tilebank.ingest.readers import OpenedSlide
from tilebank.ingest.readers.sampler import Sampler
from tilebank.ingest.readers.scan import WHITE, Pixels
from tilebank.ingest.tiles.glass import MAX_GLASS_SPREAD, is_dark, is_grey, survey_edge, tile_window, window_starts
from tilebank.ingest.tiling import Tiling

Mask = NDArray[np.bool_]

PATCH = 3  # its edge, in pixels of the survey
# The patches' blocks are held until the survey is done, and must be few enough to leave something to gain.
MAX_HELD_BLOCKS = 150_000
MAX_HELD_SHARE = 0.5


class Miniature(NamedTuple):
    """A tile at the scale of a preview, and where it goes."""

    top: int
    left: int
    pixels: Pixels


@dataclass(frozen=True)
class Gaps:
    """What a thumbnail leaves out. Masks are (rows, columns)."""

    tiles: Mask
    blocks: Mask
    colour: Pixels  # that stands in for them
    preview_mpp: float | None = None  # of the picture that the tiles are to complete, if any

    def thumbnail(self, slide: OpenedSlide, longest: int) -> Pixels:
        """Read a finer thumbnail with the same gaps."""
        return _GappedThumbnail(slide, longest).without(self.blocks, self.colour)

    def miniatures(self, tiling: Tiling, corners: NDArray, tiles: Pixels) -> list[Miniature]:
        """Those of the tiles that lie in a gap, shrunk to fill it."""
        if not self.preview_mpp:
            return []
        columns, rows = np.rint(corners / tiling.stride_um).astype(int).T
        boxes = np.rint(np.hstack([corners, corners + tiling.tile_um]) / self.preview_mpp).astype(int).tolist()
        miniatures = []
        for at in np.flatnonzero(self.tiles[rows, columns]):
            left, top, right, bottom = boxes[at]
            width, height = max(right - left, 1), max(bottom - top, 1)
            sample = cv2.resize(tiles[at], (4 * width, 4 * height))  # far quicker than the mean of every pixel
            miniatures.append(Miniature(top, left, cv2.resize(sample, (width, height), interpolation=cv2.INTER_AREA)))
        return miniatures


def fill(thumbnail: Pixels, miniatures: Iterable[Miniature]) -> None:
    for top, left, pixels in miniatures:
        gap = thumbnail[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        gap[:] = pixels[: gap.shape[0], : gap.shape[1]]


def survey_with_gaps(slide: OpenedSlide, tiling: Tiling, shape: tuple[int, int]) -> tuple[Pixels, Gaps] | None:
    """The survey for a (columns, rows) grid, or None if it is better read whole by `glass.survey`."""
    if tiling.max_tiles or tiling.colour != "raw":  # the tiles could not fill the gaps
        return None
    reader = _GappedThumbnail(slide, survey_edge(slide, tiling))
    if reader.level is not slide.sampler(tiling.mpp).level or tiling.tile_um < (PATCH + 0.5) * reader.mpp:
        return None
    across, down = (_lay_patches(reader, tiling, axis, count) for axis, count in enumerate(shape))
    under_patches = np.outer(down.blocks, across.blocks)
    if under_patches.sum() > min(MAX_HELD_BLOCKS, MAX_HELD_SHARE * under_patches.size):
        return None
    sample = reader.without(~under_patches, np.full(3, WHITE, np.uint8), hold=True)[np.ix_(down.pixels, across.pixels)]
    if is_grey(sample) or is_dark(sample):  # only the whole survey refuses a slide
        return None
    patches = sample.reshape(shape[1], PATCH, shape[0], PATCH, 3).swapaxes(1, 2)
    varied = np.ptp(patches, axis=(2, 3)).max(axis=2) > MAX_GLASS_SPREAD
    # One more row and column stand for the rim that no tile covers.
    doubtful = np.pad(~varied, (0, 1), constant_values=True)
    needed = _any_between(_any_between(doubtful, *down.tiles).T, *across.tiles).T
    colour = patches[varied if varied.any() else ~varied].mean(axis=(0, 1, 2))
    gaps = Gaps(varied, ~(needed | under_patches), colour.astype(np.uint8))
    return reader.without(gaps.blocks, gaps.colour), gaps


class _GappedThumbnail(Sampler):
    """Reads a slide's thumbnail without some of its blocks. Pixels that depend on none of those are exact."""

    def __init__(self, slide: OpenedSlide, longest: int) -> None:
        mpp, self.edges = slide.thumbnail_scale(longest)
        super().__init__(slide.path.name, slide.levels, slide.mpp_xy, mpp)
        self._held: dict[tuple[int, int], Pixels] = {}

    def without(self, blocks: Mask, colour: Pixels, *, hold: bool = False) -> Pixels:
        """Read it with a colour in place of `blocks`. With `hold`, the others serve the next call too."""
        self._left_out = blocks
        self._stand_in = np.full((*self.block[::-1], 3), colour)
        self._hold = hold
        self.rows = {}
        return self.read_large(*self.edges)

    def _block(self, column: int, row: int) -> Pixels:
        if self._left_out[row, column]:
            return self._stand_in
        if (block := self._held.get((column, row))) is None:
            block = self._decode(column, row)
            if self._hold:
                self._held[column, row] = block
        return block


class _Patches(NamedTuple):
    """One axis of a grid of patches, one in each tile."""

    pixels: NDArray  # of the survey, PATCH for each tile
    blocks: Mask  # those that the pixels depend on
    tiles: tuple[NDArray, NDArray]  # for each block, the start and stop of the run of tiles whose windows depend on it


def _lay_patches(reader: _GappedThumbnail, tiling: Tiling, axis: int, count: int) -> _Patches:
    """Put each tile's patch where it depends on the fewest blocks."""
    edge = reader.edges[axis]
    stride, window = tile_window(tiling, reader.mpp)
    starts = window_starts(count, stride, edge)
    first, last = reader.blocks_under(axis, np.arange(edge))
    options = np.minimum(starts[:, None] + np.arange(window - PATCH + 1), edge - PATCH)
    chosen = options[np.arange(count), (last[options + PATCH - 1] - first[options]).argmin(axis=1)]
    blocks = np.arange(-(-reader.level.size[axis] // reader.level.block[axis]))

    def runs(low: NDArray, high: NDArray) -> tuple[NDArray, NDArray]:
        """For each block, the run of these spans of pixels that depend on it."""
        return np.searchsorted(last[high], blocks), np.searchsorted(first[low], blocks, side="right")

    ends = np.minimum(starts + window, edge) - 1
    tiles = runs(np.append(starts, ends[-1] - 1), np.append(ends, edge - 1))
    pixels = (chosen[:, None] + np.arange(PATCH)).ravel()
    return _Patches(pixels, np.less(*runs(np.sort(pixels), np.sort(pixels))), tiles)


def _any_between(mask: Mask, starts: NDArray, stops: NDArray) -> Mask:
    """For each run of rows, whether a column has any true value in it."""
    counts = np.pad(mask.cumsum(axis=0), ((1, 0), (0, 0)))
    return counts[stops] > counts[starts]
