"""Small synthetic slides for tests, and an oracle for their tiles."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from tilebank.demo.synthetic import GLASS, draw_tissue, write_slide
from tilebank.ingest.readers import open_slide
from tilebank.ingest.tiles.cutting import TileBatch, TilePlan, cut_tiles, plan_tiles
from tilebank.ingest.tiles.tissue import QUALITY
from tilebank.ingest.tiling import Tiling


def make_slide(path, *, seed=0, tiles=(3, 2), mpp=1.0, stated_mpp=..., margin=0.0, nuclei=2500, **options):
    """A slide with room for (columns, rows) tiles of 256 µm, all tissue unless it has a `margin` of glass.

    `stated_mpp` is what the header claims: the truth by default, or None for nothing.
    """
    width, height = (int(np.ceil(count * 256 / mpp)) + 8 for count in tiles)
    image = draw_tissue(width, height, mpp, seed, nuclei=nuclei, margin=margin)
    return save(path, image, mpp if stated_mpp is ... else stated_mpp, **options)


def make_blank(path, *, seed=0, size=800, mpp=1.0):
    """Bare glass with faint noise."""
    return save(path, glass(size, size, seed), mpp)


def glass(width, height, seed=0, colour=GLASS):
    noise = np.random.default_rng(seed).integers(-2, 3, (height, width, 1), np.int16)
    return np.clip(noise + np.array(colour, np.int16), 0, 255).astype(np.uint8)


def save(path, image, mpp=1.0, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_slide(path, image, mpp, **options)
    return Path(path)


def reference_tile(path, x, y, mpp, tile_um=256, tile_px=224):
    """The oracle: OpenSlide's level 0 through Pillow's bicubic filter, with the exact box."""
    with openslide.OpenSlide(path) as slide:
        box = np.array([x, y, x + tile_um, y + tile_um]) / mpp
        corner = np.maximum(box[:2] - 16, 0).astype(int)
        size = np.minimum(box[2:] + 16, slide.dimensions).astype(int) - corner
        region = slide.read_region(corner.tolist(), 0, size.tolist()).convert("RGB")
    return np.asarray(region.resize((tile_px, tile_px), Image.BICUBIC, box=(box - np.tile(corner, 2)).tolist()))


def cut(path, tiling=None, mpp=None, xy=None):
    """All of a slide's tiles as one batch, with what the plan dropped too."""
    tiling = tiling or Tiling()
    with open_slide(path, mpp) as slide:
        plan = plan_tiles(slide, tiling) if xy is None else TilePlan(np.array(xy, float))
        batches = list(cut_tiles(slide, tiling, plan))
    dropped = defaultdict(set)
    for part in (plan, *batches):
        for reason, positions in part.dropped.items():
            dropped[reason] |= set(map(tuple, positions.tolist()))
    return TileBatch(
        np.concatenate([np.empty((0, 2)), *(batch.xy for batch in batches)]),
        np.concatenate(
            [np.empty((0, tiling.tile_px, tiling.tile_px, 3), np.uint8), *(batch.tiles for batch in batches)]
        ),
        {name: np.concatenate([[], *(batch.quality[name] for batch in batches)]) for name in QUALITY},
        dropped,
    )


def difference(a, b):
    """The mean absolute difference, in grey levels."""
    return np.abs(np.asarray(a, np.int16) - b).mean()
