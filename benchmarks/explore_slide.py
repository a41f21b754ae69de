"""The explorer's slide page: pictures beside OpenSlide's DeepZoomGenerator, overlays, and look-alikes."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from openslide import OpenSlide
from openslide.deepzoom import DeepZoomGenerator

import tilebank
from benchmarks.harness import SCRATCH, Figure, into_cache, speedup
from benchmarks.mosaics import mosaic
from tilebank.evaluate.heatmaps.drawing import Panel
from tilebank.explore.slide.painting import as_png, paint_tiles
from tilebank.explore.slide.pictures import Pictures
from tilebank.explore.slide.pyramid import EDGE_PX, Pyramid
from tilebank.explore.slide.reading import QUALITY
from tilebank.store.records import Slide

SCREEN = np.array([1920, 1080])
CONNECTIONS = 6  # that a browser opens to one host
MPP, EDGE = 0.25, 40_320


def screenfuls(pyramid, zooms, each):
    """The pictures of screens at random places. None comes twice, so no cache helps."""
    random, seen = np.random.default_rng(0), set()
    for zoom in list(zooms) * each:
        extent = np.minimum(SCREEN * pyramid.mpp_at(zoom), pyramid.box[2:])
        for _ in range(100):
            corner = random.uniform(0, pyramid.box[2:] - extent)
            if seen.isdisjoint(squares := pyramid.squares(zoom, (*corner, *(corner + extent)))):
                seen.update(squares)
                yield squares
                break


def seconds(threads, fetch, squares):
    start = time.perf_counter()
    list(threads.map(fetch, squares))
    return time.perf_counter() - start


def pictures_against_deep_zoom(codec, name):
    path = mosaic(MPP, EDGE, codec=codec)
    into_cache([path])
    snapshot = tilebank.open(SCRATCH / "explore-empty.bank", create=True).bank.snapshot
    slide, pictures = Slide("c", "s", "p", path=str(path)), Pictures()
    backdrop = pictures.backdrop(snapshot, slide)
    pyramid = backdrop.pyramid
    deep_zoom = DeepZoomGenerator(OpenSlide(path), EDGE_PX, overlap=0)

    def theirs(square):
        tile = deep_zoom.get_tile(deep_zoom.level_count - 1 + square.zoom, square[1:])
        tile.save(io.BytesIO(), "jpeg", quality=QUALITY)

    servers = partial(pictures.picture, backdrop), theirs
    first, *screens = screenfuls(pyramid, range(0, pyramid.least_zoom - 1, -1), 3 if codec != "jpeg2000" else 1)
    with ThreadPoolExecutor(CONNECTIONS) as threads:
        ours, baseline = np.array([[seconds(threads, s, each) for s in servers] for each in (first, *screens)])[1:].T
    pictures.close()
    work, amount = f"{EDGE_PX} px pictures at every zoom, {name}", sum(map(len, screens))
    yield speedup(work, ours.sum(), "DeepZoomGenerator", baseline.sum(), 2, amount=amount, unit="pictures/s")
    yield within(f"a screenful of 1920 x 1080 px, {name}: the median", np.median(ours), 0.5)
    yield within(f"a screenful of 1920 x 1080 px, {name}: the slowest", ours.max(), 0.5)


def overlay():
    xy = np.stack(np.divmod(np.arange(100_000), 400)[::-1], axis=1) * 64.0
    panel = Panel.of("score", xy, 64, np.random.default_rng(0).random(len(xy)))
    pyramid = Pyramid(MPP, (0, 0, *(xy.max(0) + 64)))

    def paint(square):
        as_png(paint_tiles(panel, pyramid.box_of(square)))

    with ThreadPoolExecutor(CONNECTIONS) as threads:
        taken = [seconds(threads, paint, each) for each in screenfuls(pyramid, range(pyramid.least_zoom, 1), 1)]
    yield within("a screenful of an overlay of 100,000 tiles: the slowest", max(taken), 0.5)


def within(work, taken, goal):
    return Figure(work, f"{taken:.3g} s", goal=f"{goal:g} s", met=bool(taken <= goal))


def run():
    yield from pictures_against_deep_zoom("rgb", "Aperio JPEG")
    yield from overlay()
