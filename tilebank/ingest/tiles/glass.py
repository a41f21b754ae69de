"""Dropping tiles as glass by their look on a thumbnail, so that they are never decoded in full.

`cutting.plan_tiles` calls this. The tiles that remain are read, and `tissue.judge_tiles` may still drop them.
"""

import math
from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from tilebank.ingest.readers import OpenedSlide, UnsupportedSlideError
from tilebank.ingest.readers.masks import is_mask
from tilebank.ingest.readers.scan import Pixels
from tilebank.ingest.tiling import Tiling

THUMBNAIL_MPP = 16.5
THUMBNAIL_EDGE = 6000

# The most by which a channel varies over a tile of glass, in the thumbnail.
MAX_GLASS_SPREAD = 8

# A group of at most this many tiles is not worth probing, and is read in full.
PROBES = 3

# By how much red less green must exceed its group's mean for the pinkest tile to be probed too.
PINK_MARGIN = 2


def survey_edge(slide: OpenedSlide, tiling: Tiling) -> int:
    """The longest edge of the survey, in pixels."""
    return min(math.ceil(max(slide.size_um) / min(THUMBNAIL_MPP, tiling.tile_um / 4)), THUMBNAIL_EDGE)


def survey(slide: OpenedSlide, tiling: Tiling, earlier: Pixels | None = None) -> Pixels:
    """A thumbnail fine enough to show a small fragment. Refuses a slide that is not brightfield.

    The `earlier` survey, for another tiling, serves again if it has the right size.
    """
    longest = survey_edge(slide, tiling)
    if earlier is not None and max(earlier.shape[:2]) == longest:
        return earlier
    thumbnail = slide.thumbnail(longest)
    sample = thumbnail[::4, ::4]
    if is_grey(sample[::2, ::2]) and is_mask(slide.path):
        raise UnsupportedSlideError(
            f"{slide.path.name} is a mask, not a picture of tissue. Leave it out, or tile it with --background none."
        )
    if is_dark(sample):
        raise UnsupportedSlideError(
            f"{slide.path.name} has a black background, as fluorescence has, and tissue detection is for brightfield. "
            "To tile it all the same, use --background none."
        )
    return thumbnail


def is_grey(sample: Pixels) -> bool:
    return not np.ptp(sample, axis=2).any()


def is_dark(sample: Pixels) -> bool:
    """Glass lets all colours through, so even a slide full of tissue is nowhere near black."""
    return bool(np.median(sample.max(axis=2)) < 64 and np.mean(sample.min(axis=2) > 100) < 0.002)


def find_glass(
    slide: OpenedSlide, thumbnail: Pixels, tiling: Tiling, shape: tuple[int, int], is_bare: Callable[[int], bool]
) -> NDArray[np.bool_]:
    """Which tiles of a (columns, rows) grid are glass, row by row. `is_bare` reads and judges one in full.

    No brightness is assumed, since one slide's glass is darker than another's palest tissue. Tiles that look flat
    are grouped by colour, and a group is glass only if the likeliest of its tiles turn out to be bare.
    """
    darkest, brightest = extremes(thumbnail, shape, *tile_window(tiling, max(slide.size_um) / max(thumbnail.shape[:2])))
    spread = (brightest - darkest).max(axis=1)
    uniform = np.flatnonzero(spread <= MAX_GLASS_SPREAD)
    groups = (darkest[uniform] // MAX_GLASS_SPREAD) @ np.array([1 << 16, 1 << 8, 1])
    glass = np.zeros(len(spread), bool)
    for group in np.unique(groups):
        members = uniform[groups == group]
        if len(members) > PROBES:
            probes = {spread[members].argmax(), brightest[members].sum(axis=1).argmin(), len(members) // 2}
            # Membranes of pale fat may vary no more than dust does, but they are pink.
            pink = darkest[members, 0].astype(int) - darkest[members, 1]
            if pink.max() >= pink.mean() + PINK_MARGIN:
                probes.add(pink.argmax())
            glass[members] = all(is_bare(members[probe]) for probe in probes)
    return glass


def tile_window(tiling: Tiling, mpp: float) -> tuple[float, int]:
    """In pixels of a survey: the tiles' stride, and the edge of the square that is looked at for each."""
    return tiling.stride_um / mpp, math.ceil(tiling.tile_um / mpp) + 1


def window_starts(count: int, stride: float, edge: int) -> NDArray:
    return np.minimum((np.arange(count) * stride).astype(int), edge - 1)


def extremes(thumbnail: Pixels, shape: tuple[int, int], stride: float, window: int) -> tuple[NDArray, NDArray]:
    """The least and the greatest value of each channel under each tile."""
    lefts, tops = (
        window_starts(count, stride, edge) for count, edge in zip(shape, thumbnail.shape[1::-1], strict=True)
    )
    kernel = np.ones((1, window), np.uint8)
    darkest = np.stack([thumbnail[top : top + window].min(axis=0) for top in tops])
    brightest = np.stack([thumbnail[top : top + window].max(axis=0) for top in tops])
    return (
        cv2.erode(darkest, kernel, anchor=(0, 0))[:, lefts].reshape(-1, 3),
        cv2.dilate(brightest, kernel, anchor=(0, 0))[:, lefts].reshape(-1, 3),
    )
