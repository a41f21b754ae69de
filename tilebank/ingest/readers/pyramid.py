"""Checking where each level of a pyramid lies on level 0.

The header proposes places: the ratio of the sizes, the stated spacing and origin, and the whole steps that padding
could hide. A few patches, compared with the next finer level, decide. Lengths are in pixels of level 0.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np

from tilebank.errors import SlideError
from tilebank.ingest.readers.sampler import Sampler
from tilebank.ingest.readers.scan import Level, Pixels, Placement

Point = tuple[float, float]

# In pixels of the level under test: a patch's edge, how far it is searched for, and how far rounding may move it.
MIN_PATCH = 16
MAX_PATCH = 112
SEARCH = 4
ROUNDING = 1

PATCHES = 4
SCATTERED = 24
MAX_STEPS = 8

# The standard deviation of grey below which a patch shows nothing, and how far two levels' mean colours may differ.
FEATURELESS = 3
BRIGHTNESS_DRIFT = 32
HUE_DRIFT = 20

# Correlations: enough for one patch to confirm a consistent header, the least for a lone patch, and a tie.
CLEAR_MATCH = 0.8
MIN_MATCH = 0.5
TIE = 0.02

# An overview's edge, how many parts of it are searched along each side, and the range of grey that makes a landmark.
OVERVIEW_PX = 1024
OVERVIEW_PARTS = 4
LANDMARK = 40
MAX_OVERVIEW_PIXELS = 64_000_000  # that may be decoded for it


class LevelPatch(NamedTuple):
    """A square of the finer level, at the scale of the level under test."""

    corner: Point
    step: float
    pixels: Pixels


def verified(levels: Sequence[Level]) -> tuple[Level, ...]:
    """Level 0, and the levels whose place is confirmed. One that lies as its size says is returned as it came."""
    kept = [levels[0]]
    landmarks = cache(lambda: _landmarks(levels[-1], levels[0].size))
    for level in levels[1:]:
        if placed := _place(level, kept[-1], levels[0].size, landmarks):
            kept.append(placed)
    return tuple(kept)


def _place(level: Level, finer: Level, base: tuple[int, int], landmarks: Callable[[], list[Point]]) -> Level | None:
    """The level at its confirmed place, or None if no place fits."""
    stated = level.stated if level.stated and _covers(level, level.stated, base) else None
    agrees = stated is not None and _same(stated, level.placement, base)
    whole = level.downsample[0] == level.downsample[1] == round(level.downsample[0])
    consistent = agrees or (whole and stated is None)
    if level.vouched and (whole or agrees):
        return level
    step = max(level.downsample)
    if min(base) < (MIN_PATCH + 2 * SEARCH) * step:  # too small to compare
        return level if consistent else None
    found = _patches(finer, step, base, _places(finer, base, landmarks))
    if (first := next(found, None)) is None:
        # Either the slide is bare, or the finer level shows nothing where the coarsest shows something.
        return level if consistent and not landmarks() else None
    if consistent and whole and _match(level, [first]) >= CLEAR_MATCH:
        return level
    patches = [first, *islice(found, PATCHES - 1)]
    scores = [_match(level, patches)]
    options = [level]
    if consistent and scores[0] > 0:
        return level
    for placement in _proposals(level, finer, stated, base):
        if _covers(level, placement, base) and not any(_same(placement, other.placement, base) for other in options):
            options.append(_moved(level, placement, base))
            scores.append(_match(options[-1], patches))
    if max(scores) <= 0:
        return None
    return level if whole and scores[0] >= max(scores) - TIE else options[int(np.argmax(scores))]


def _proposals(level: Level, finer: Level, stated: Placement | None, base: tuple[int, int]) -> Iterator[Placement]:
    """Yield the places where a level may lie. Whole steps come first, since a stated spacing is often rounded."""
    likely = [round(finer.downsample[0] * factor) for factor in (2, 4)]
    least = max(2, math.floor(max(level.downsample)))
    if stated:
        yield Placement((round(stated.step[0]),) * 2, stated.origin)
        yield stated
    # Padding adds less than a block to each side.
    most = min(full / max(edge - block, 1) for full, edge, block in zip(base, level.size, level.block, strict=True))
    for step in (*likely, *range(least, min(math.ceil(most) + 1, least + MAX_STEPS))):
        if step > finer.downsample[0]:
            yield Placement((step, step))


def _covers(level: Level, placement: Placement, base: tuple[int, int]) -> bool:
    """Whether the level, so placed, shows all of level 0."""
    return all(
        1 < step < full and origin < step and origin + (edge + 1) * step > full
        for step, origin, edge, full in zip(*placement, level.size, base, strict=True)
    )


def _same(one: Placement, other: Placement, base: tuple[int, int]) -> bool:
    """Whether no point of the slide moves by a pixel of the level."""
    return all(
        abs((at - one.origin[axis]) / one.step[axis] - (at - other.origin[axis]) / other.step[axis]) < 1
        for axis in (0, 1)
        for at in (0, base[axis])
    )


def _moved(level: Level, placement: Placement, base: tuple[int, int]) -> Level:
    """The level in another place, without the padding that lies beyond level 0."""
    width, height = (
        max(1, min(edge, math.floor((full - origin) / step)))
        for step, origin, edge, full in zip(*placement, level.size, base, strict=True)
    )
    return replace(level, size=(width, height), downsample=placement.step, origin=placement.origin)


def _patches(finer: Level, step: float, base: tuple[int, int], places: Iterator[Point]) -> Iterator[LevelPatch]:
    """Patches that show something. Each lies within one block where it can, so that little is decoded."""
    room = [math.floor(full / step) for full in base]
    window = round(min(finer.block) * finer.downsample[0] / step)
    window = min(max(window, MIN_PATCH + 2 * SEARCH), MAX_PATCH + 2 * SEARCH, *room)
    edge = window - 2 * SEARCH
    sampler = Sampler("", [finer], (1, 1), step)
    seen = set()
    for centre in places:
        x, y = (
            (min(max(round(at / step - window / 2), 0), most - window) + SEARCH) * step
            for at, most in zip(centre, room, strict=True)
        )
        if (x, y) not in seen:
            seen.add((x, y))
            with suppress(SlideError):  # damage is reported if a tile needs that block
                pixels = sampler.read(x, y, np.empty((edge, edge, 3), np.uint8))
                if _fixes_a_place(_grey(pixels)):
                    yield LevelPatch((x, y), step, pixels)


def _fixes_a_place(grey: np.ndarray) -> bool:
    """Whether a patch varies along both axes. The straight edge of some padding looks the same all along."""
    return all(grey.var(axis=axis).mean() >= FEATURELESS**2 for axis in (0, 1))


def _places(level: Level, base: tuple[int, int], landmarks: Callable[[], list[Point]]) -> Iterator[Point]:
    """Where to look for patches, the cheap ways first. Scattered places miss a small biopsy."""
    yield from _busy_places(level) or _scattered_places(base)
    yield from landmarks()


def _landmarks(coarsest: Level, base: tuple[int, int]) -> list[Point]:
    """The point of most contrast along both axes in each part of an overview that has one, the clearest first."""
    if math.prod(coarsest.size) > MAX_OVERVIEW_PIXELS:
        return []
    step = max(*coarsest.downsample, max(base) / OVERVIEW_PX)
    try:
        overview = Sampler("", [coarsest], (1, 1), step).read_large(*(max(1, int(full / step)) for full in base))
    except SlideError:  # damage is reported if a tile needs that block
        return []
    # Blurring removes specks, and the rim is left out since a filter runs over it.
    grey = cv2.medianBlur(_grey(overview), 3)
    across, down = (cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones(shape, np.uint8)) for shape in ((1, 3), (3, 1)))
    contrast = np.minimum(across, down)[:-2, :-2]
    rows, columns = np.nonzero(contrast >= LANDMARK)
    order = np.argsort(contrast[rows, columns], kind="stable")[::-1]
    parts = rows * OVERVIEW_PARTS // len(grey) * OVERVIEW_PARTS + columns * OVERVIEW_PARTS // grey.shape[1]
    best = order[np.sort(np.unique(parts[order], return_index=True)[1])]
    return [((int(columns[at]) + 0.5) * step, (int(rows[at]) + 0.5) * step) for at in best]


def _busy_places(level: Level) -> list[Point]:
    """The centres of blocks that compress badly, the far ones first: a wrong step shows most there."""
    sizes = np.asarray(level.block_bytes)
    if len(sizes) < 2:
        return []
    least = sizes.min()
    most = sizes.max()
    if least == most:
        return []
    busy = np.flatnonzero(sizes >= (int(least) + int(most)) / 2)
    rows, columns = np.divmod(busy, math.ceil(level.size[0] / level.block[0]))
    picks = [int(measure.argmax()) for measure in (rows + columns, sizes[busy], -rows - columns, columns, rows)]
    (width, height) = level.block
    (step, origin) = level.placement
    return [
        (origin[0] + (int(columns[at]) + 0.5) * width * step[0], origin[1] + (int(rows[at]) + 0.5) * height * step[1])
        for at in picks
    ]


def _scattered_places(base: tuple[int, int]) -> list[Point]:
    """Points that fill the slide evenly however few are taken (the R2 sequence)."""
    return [((0.6 + n * 0.754878) % 1 * base[0], (0.6 + n * 0.569840) % 1 * base[1]) for n in range(SCATTERED)]


def _match(level: Level, patches: list[LevelPatch]) -> float:
    """The mean correlation with the patches, or 0 if one of them is not where it should be."""
    sampler = Sampler("", [level], (1, 1), patches[0].step)
    scores = []
    # A level of every nth pixel correlates weakly, but several patches do not all peak in their places by chance.
    least = MIN_MATCH / len(patches)
    for (x, y), step, pixels in patches:
        window = np.empty((len(pixels) + 2 * SEARCH,) * 2 + (3,), np.uint8)
        try:
            sampler.read(x - SEARCH * step, y - SEARCH * step, window)
        except SlideError:  # damage is reported if a tile needs that block
            continue
        likeness = cv2.matchTemplate(_grey(window), _grey(pixels), cv2.TM_CCOEFF_NORMED)
        near = slice(SEARCH - ROUNDING, SEARCH + ROUNDING + 1)
        best = likeness[near, near].max()
        if best < max(least, likeness.max() - TIE) or not _same_colour(window[SEARCH:-SEARCH, SEARCH:-SEARCH], pixels):
            return 0
        scores.append(float(best + likeness[SEARCH, SEARCH]) / 2)
    return sum(scores) / len(scores) if scores else 0


def _same_colour(one: Pixels, other: Pixels) -> bool:
    drifts = [a - b for a, b in zip(cv2.mean(one)[:3], cv2.mean(other)[:3], strict=True)]
    return max(map(abs, drifts)) <= BRIGHTNESS_DRIFT and max(drifts) - min(drifts) <= HUE_DRIFT


def _grey(pixels: Pixels) -> np.ndarray:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
