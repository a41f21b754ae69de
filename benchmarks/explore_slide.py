"""The explorer's slide page, on a 40x mosaic of 40,320 px a side in Aperio's JPEG.

Pictures are raced without HTTP, six at a time as a browser asks, and no picture comes twice. A screenful lasts from
Chromium's first request to its last answer, at each zoom. Look-alikes last from the click until they are listed.
"""

import io
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
from openslide import OpenSlide
from openslide.deepzoom import DeepZoomGenerator
from playwright.sync_api import sync_playwright

import tilebank
from benchmarks import bench_search
from benchmarks.harness import SCRATCH, Figure, into_cache, speedup
from benchmarks.mosaics import mosaic
from tests.explore.marked import add_slide
from tests.explore.serving import LOOPBACK_ONLY, Served
from tilebank.explore.slide.pictures import Pictures
from tilebank.explore.slide.pyramid import EDGE_PX
from tilebank.explore.slide.reading import QUALITY
from tilebank.store.records import Slide

SCREEN = {"width": 1920, "height": 1080}
CONNECTIONS = 6  # that a browser opens to one host
MPP, EDGE, TILES_ACROSS = 0.25, 40_320, 320
LOADED = """layers => !document.querySelector(".viewer-loading, .leaflet-zoom-anim")
    && layers.every(layer => document.querySelector(layer + " img"))"""
SCREENFUL_SECONDS = """() => {
    const asked = performance.getEntriesByType("resource").filter(each => each.name.includes("/square?"));
    performance.clearResourceTimings();
    return (Math.max(...asked.map(each => each.responseEnd)) - Math.min(...asked.map(each => each.startTime))) / 1000;
}"""


def mosaic_store():
    path = mosaic(MPP, EDGE, codec="rgb")
    store = tilebank.open(SCRATCH / "explore-slide.bank", create=True)
    if not store.bank.snapshot.find(Slide):
        tile_um, random = EDGE * MPP / TILES_ACROSS, np.random.default_rng(0)
        xy = np.argwhere(np.ones((TILES_ACROSS, TILES_ACROSS))) * tile_um
        add_slide(store, "s", path, xy, tile_um=tile_um, tile_labels={"score": random.random(len(xy))})
    into_cache([path])
    return store


def screenfuls(pyramid):
    """The pictures of up to three screens at each zoom, at random places."""
    random, seen = np.random.default_rng(0), set()
    for zoom in list(range(0, pyramid.least_zoom - 1, -1)) * 3:
        extent = np.minimum(np.multiply([*SCREEN.values()], pyramid.mpp_at(zoom)), pyramid.box[2:])
        for _ in range(100):
            corner = random.uniform(0, pyramid.box[2:] - extent)
            if seen.isdisjoint(squares := pyramid.squares(zoom, (*corner, *(corner + extent)))):
                seen.update(squares)
                yield squares
                break


def against_deep_zoom(store):
    [slide] = store.bank.snapshot.find(Slide)
    deep_zoom = DeepZoomGenerator(OpenSlide(slide.path), EDGE_PX, overlap=0)

    def theirs(square):
        tile = deep_zoom.get_tile(deep_zoom.level_count - 1 + square.zoom, square[1:])
        tile.save(io.BytesIO(), "jpeg", quality=QUALITY)

    def seconds(fetch, squares):
        start = time.perf_counter()
        list(threads.map(fetch, squares))
        return time.perf_counter() - start

    with closing(Pictures()) as pictures, ThreadPoolExecutor(CONNECTIONS) as threads:
        backdrop = pictures.backdrop(store.bank.snapshot, slide)
        screens, servers = list(screenfuls(backdrop.pyramid)), (partial(pictures.picture, backdrop), theirs)
        ours, baseline = np.sum([[seconds(each, squares) for each in servers] for squares in screens][1:], axis=0)
    work, amount = f"a slide's {EDGE_PX} px pictures, at every zoom", sum(map(len, screens[1:]))
    return speedup(work, ours, "DeepZoomGenerator", baseline, 2, amount=amount, unit="pictures/s")


def zooming(tab, address, layers):
    """The seconds of each screenful, from the whole slide down to its cells."""
    tab.goto(address)
    for step in range(7):
        if step:
            before = tab.evaluate("location.href")
            tab.get_by_label("Zoom in").click()
            tab.wait_for_function("before => location.href != before", arg=before, polling=100)
        tab.wait_for_function(LOADED, arg=layers, polling=100)
        yield tab.evaluate(SCREENFUL_SECONDS)


def clicking(tab, address):
    """The seconds of each click's look-alikes."""
    tab.goto(address)
    tab.wait_for_function(LOADED, arg=[".viewer-tissue"], polling=100)
    for x in range(500, 1300, 100):
        start = time.perf_counter()
        tab.locator(".viewer").click(position={"x": x, "y": 400})
        tab.wait_for_selector(".strip a")
        yield time.perf_counter() - start
        tab.get_by_label("Close").click()
        tab.wait_for_selector(".strip a", state="hidden")


def within(work, seconds, goal=None):
    typical = float(np.median(seconds))
    verdict = {"goal": f"{goal:g} s", "met": typical <= goal} if goal else {}
    return Figure(work, f"{typical:.2f} s (slowest: {max(seconds):.2f} s)", **verdict)


def run():
    store = mosaic_store()
    yield against_deep_zoom(store)
    program = shutil.which("chromium")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program, args=LOOPBACK_ONLY) as browser:
        tab = browser.new_page(viewport=SCREEN)
        with Served(store.bank.location) as served:
            seconds = zooming(tab, served.url("slide", slide="s"), [".viewer-tissue"])
            yield within("a screenful of slide, 1920 x 1080 px", list(seconds), 0.5)
        with Served(store.bank.location) as served:
            address = served.url("slide", slide="s", overlay="column:score")
            seconds = zooming(tab, address, [".viewer-tissue", ".viewer-overlay"])
            yield within(f"the same under an overlay of {TILES_ACROSS**2:,} tiles", list(seconds))
        with Served(bench_search.indexed_store().bank.location) as served:
            seconds = clicking(tab, served.url("slide", slide="s7"))
            yield within("look-alikes among a million indexed tiles", list(seconds), 1)
