"""Laying a grid of tiles over an open slide, dropping the background, and reading the rest in uint8 batches."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from tilebank.errors import SlideError
from tilebank.ingest.readers import OpenedSlide
from tilebank.ingest.readers.scan import Pixels
from tilebank.ingest.tiles.gaps import Gaps, Miniature, survey_with_gaps
from tilebank.ingest.tiles.glass import find_glass, survey, survey_edge
from tilebank.ingest.tiles.tissue import QUALITY, judge_tiles
from tilebank.ingest.tiling import Tiling

Positions = NDArray[np.float64]  # (n, 2): x and y of top left corners, in µm
MAX_TILES = 5_000_000
MAX_ENLARGEMENT = 2.5


@dataclass(frozen=True)
class TilePlan:
    """Positions to read. Any run of them is a plan too, so several processes can share one slide."""

    xy: Positions
    # Whether the tiles have yet to pass the background rule.
    screen: bool = False
    dropped: dict[str, Positions] = field(default_factory=dict)
    # The `OpenedSlide.thumbnail` that planning read, if any, which spares a preview a second pass.
    thumbnail: Pixels | None = None
    # The tiling whose tiles the background rule judges, if it is not the one that is cut.
    guide: Tiling | None = None
    # What the thumbnail leaves out.
    gaps: Gaps | None = None


@dataclass(frozen=True)
class TileBatch:
    """The kept tiles of a run of positions, which may be none, and why the others were dropped."""

    xy: Positions
    tiles: Pixels  # (n, px, px, 3), RGB
    quality: dict[str, NDArray[np.float32]]
    dropped: dict[str, Positions]
    miniatures: Sequence[Miniature] = ()  # for the gaps in the plan's thumbnail


def grid_shape(slide: OpenedSlide, tiling: Tiling) -> tuple[int, int]:
    """Columns and rows of whole tiles, from the header alone. Refuses a tiling that does not suit the slide."""
    if max(slide.mpp_xy) > tiling.mpp * MAX_ENLARGEMENT:
        raise SlideError(
            f"{slide.path.name} has an mpp of {max(slide.mpp_xy):.4g}, too coarse for tiles of {tiling.mpp:.4g} mpp. "
            "Use a finer scan or a larger --tile-um, or correct its scale with --mpp."
        )
    # A slide's size is rounded to whole pixels, so a tile may pass its edge by half of one.
    columns, rows = (
        max(0, math.floor((edge + pixel / 2 - tiling.tile_um) / tiling.stride_um) + 1)
        for edge, pixel in zip(slide.size_um, slide.mpp_xy, strict=True)
    )
    if columns * rows > MAX_TILES:
        raise SlideError(
            f"{slide.path.name} has room for {columns * rows:,} tiles, past the limit of {MAX_TILES:,} a slide. "
            "Use a larger --tile-um or less --overlap."
        )
    return columns, rows


def plan_tiles(
    slide: OpenedSlide,
    tiling: Tiling,
    *,
    earlier: Pixels | None = None,
    within: NDArray[np.bool_] | None = None,
    whole: bool = False,
) -> TilePlan:
    """The positions that may hold tissue, sorted by (y, x). Tiles that would overhang the slide are left out.

    `earlier` is the thumbnail of another plan of this slide, which may spare reading one. `within` tells, by row and
    column, which places lie within the tiling's outlines. Unless it has to be `whole`, the thumbnail may have gaps.
    """
    columns, rows = grid_shape(slide, tiling)
    xy: Positions = np.indices((rows, columns), np.float64)[::-1].reshape(2, -1).T * tiling.stride_um
    if not len(xy):
        return TilePlan(xy, thumbnail=slide.thumbnail(256))  # which also tells a damaged slide from a small one
    read = _tile_reader(slide, tiling)

    def verdict(at: int) -> str:
        if tiling.background == "none":
            return "kept"
        return next(judge_tiles(read(xy[[at]]), tiling, tiling.background))[0]

    glass = np.zeros(len(xy), bool)
    thumbnail = gaps = None
    if tiling.background == "tissue":
        gapped = None if whole or within is not None else survey_with_gaps(slide, tiling, (columns, rows))
        thumbnail, gaps = gapped or (survey(slide, tiling, earlier), None)
        glass = find_glass(slide, thumbnail, tiling, (columns, rows), lambda at: verdict(at) == "few_edges")
    outside = {}
    if within is not None:
        inside = within[:rows, :columns].ravel()
        xy, glass, outside = xy[inside], glass[inside], {"outside": xy[~inside]}
    if tiling.max_tiles is None:
        return TilePlan(xy[~glass], screen=True, dropped={"glass": xy[glass]} | outside, thumbnail=thumbnail, gaps=gaps)
    # Tiles are judged in seeded order until enough are kept, so that a small cap reads little of the slide.
    verdicts = np.where(glass, "glass", "over_cap").astype(object)
    queue = np.random.default_rng(tiling.seed).permutation(len(xy))
    queue = queue[~glass[queue]]
    wanted = tiling.max_tiles
    while wanted and len(queue):
        turn = np.sort(queue[:wanted])
        queue = queue[wanted:]
        verdicts[turn] = [verdict(at) for at in turn]
        wanted -= int(np.count_nonzero(verdicts[turn] == "kept"))
    return TilePlan(xy[verdicts == "kept"], screen=False, dropped=_dropped(xy, verdicts) | outside, thumbnail=thumbnail)


def was_misread(slide: OpenedSlide, tiling: Tiling) -> bool:
    """Whether release 0.2.0, which checked no level and read the first layer, saw other pixels under this tiling."""
    if not slide.scan.first_layer:
        return True
    scales = [] if tiling.background == "stamp" else [tiling.mpp]  # that reads level 0
    if tiling.background == "tissue":
        scales.append(max(slide.size_um) / survey_edge(slide, tiling))
    return any(map(slide.is_corrected_at, scales))


def cut_tiles(
    slide: OpenedSlide, tiling: Tiling, xy: Positions | TilePlan | None = None, *, batch_size: int = 64
) -> Iterator[TileBatch]:
    """Yield the slide's tissue tiles, sorted by (y, x), in batches that the caller owns.

    Given corners `xy`, it yields exactly those tiles in that order, with the pixels that any other pass gives there.
    """
    if xy is None:
        xy = plan_tiles(slide, tiling)
    plan = xy if isinstance(xy, TilePlan) else TilePlan(np.asarray(xy, np.float64).reshape(-1, 2))
    cut = _cutter(slide, tiling, plan)
    for first in range(0, len(plan.xy), batch_size):
        yield cut(plan.xy[first : first + batch_size])


def cut_together(
    slide: OpenedSlide, plans: Sequence[tuple[Tiling, TilePlan]], batch_bytes: int
) -> Iterator[tuple[int, TileBatch]]:
    """Yield the batches of several tilings, each with its tiling's number, in one pass from top to bottom.

    They advance a row at a time, so a block that two of them need at one scale is decoded once.
    """
    in_step = len(plans) > 1 or any(plan.guide for _, plan in plans)
    batches = []
    for number, (tiling, plan) in enumerate(plans):
        size = max(1, batch_bytes // (3 * tiling.tile_px**2))
        runs = [plan.xy]
        if in_step:  # one run for each row of tiles
            runs = np.split(plan.xy, np.flatnonzero(np.diff(plan.xy[:, 1])) + 1)
        for run in runs:
            batches += [(number, run[first : first + size]) for first in range(0, len(run), size)]
    if in_step:
        batches.sort(key=lambda batch: batch[1][0, 1])
    cutters = [_cutter(slide, tiling, plan) for tiling, plan in plans]
    for number, corners in batches:
        yield number, cutters[number](corners)


def _cutter(slide: OpenedSlide, tiling: Tiling, plan: TilePlan) -> Callable[[Positions], TileBatch]:
    """A function that reads and judges the tiles at some of a plan's positions."""
    read = _tile_reader(slide, tiling)
    background = tiling.background if plan.screen and not plan.guide else "none"

    def cut(corners: Positions) -> TileBatch:
        tiles = read(corners)
        miniatures = plan.gaps.miniatures(tiling, corners, tiles) if plan.gaps else ()
        judged = list(judge_tiles(tiles, tiling, background))
        verdicts = np.array([verdict for verdict, _ in judged], str)
        kept = np.flatnonzero(verdicts == "kept")
        for to, at in enumerate(kept):  # in place, so that only the tiles after a dropped one are copied
            tiles[to] = tiles[at]
        values = np.array([values for _, values in judged], np.float32).reshape(-1, len(QUALITY))
        quality = dict(zip(QUALITY, values[kept].T.copy(), strict=True))
        return TileBatch(corners[kept], tiles[: len(kept)], quality, _dropped(corners, verdicts), miniatures)

    if not (plan.guide and plan.screen):
        return cut
    screen = _cutter(slide, plan.guide, replace(plan, guide=None))

    def cut_screened(corners: Positions) -> TileBatch:
        screened = screen(corners)
        return replace(cut(screened.xy), dropped=screened.dropped)

    return cut_screened


def _dropped(xy: Positions, verdicts: NDArray) -> dict[str, Positions]:
    """The positions of the dropped tiles, by drop reason."""
    return {verdict: xy[verdicts == verdict] for verdict in sorted(set(verdicts.tolist()) - {"kept"})}


def _tile_reader(slide: OpenedSlide, tiling: Tiling) -> Callable[[Positions], Pixels]:
    """A function that reads the tiles at some corners, in the tiling's colours."""
    sampler = slide.sampler(tiling.mpp, pyramid=tiling.background != "stamp")
    profile = slide.scan.icc_profile() if tiling.colour == "srgb" else None
    to_srgb = None
    try:
        if profile:
            to_srgb = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except ImageCms.PyCMSError as error:
        raise SlideError(f"{slide.path.name} has a broken ICC profile ({error}). Use --colour raw.") from error

    def read(corners: Positions) -> Pixels:
        tiles = np.empty((len(corners), tiling.tile_px, tiling.tile_px, 3), np.uint8)
        for (x, y), tile in zip(corners.tolist(), tiles, strict=True):
            sampler.read(x, y, tile)
            if to_srgb:
                tile[:] = np.asarray(to_srgb.apply(Image.fromarray(tile)))
        return tiles

    return read
