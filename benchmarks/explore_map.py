"""The explorer's map and teaching, as headless Chromium sees them. `bench_explore` runs this.

The store has 200,000 synthetic float16 vectors of 1,024 numbers, on 10 slides.
"""

import statistics
import time

import numpy as np

import tilebank
from benchmarks.harness import SCRATCH, within
from tests.explore.serving import Served, chromium

SLIDES, TILES, DIM, POINTS = 10, 20_000, 1024, 50_000
COLUMNS, MARKS = 160, 8
PATIENCE_MS = 300_000


def build_store():
    store = tilebank.open(SCRATCH / f"explore-map-{SLIDES}x{TILES}.bank", create=True)
    if not store.version:
        random = np.random.default_rng(0)
        basis = random.standard_normal((96, DIM), "f4") * np.arange(1, 97, dtype="f4")[:, None] ** -0.5
        types = random.standard_normal((40, 96), "f4")
        xy = np.stack(np.divmod(np.arange(TILES), COLUMNS)[::-1], axis=1) * 256.0
        with store.batch():
            for number in range(SLIDES):
                latent = types[random.choice(40, TILES)] + 0.7 * random.standard_normal((TILES, 96), "f4")
                vectors = ((latent + 0.4 * random.standard_normal(96, "f4")) @ basis).astype("f2")
                ids = {"cohort": "c", "patient_id": f"p{number}", "slide_id": f"s{number}"}
                store.add(**ids, model="m", vectors=vectors, xy=xy, tile_um=256)
    return store


def open_map(tab, served):
    start = time.perf_counter()
    tab.goto(served.url("map", size=POINTS))
    tab.locator(".scatter canvas.leaflet-tile-loaded").first.wait_for()
    return time.perf_counter() - start


def guesses(tab, served):
    """The seconds from each click on a tile until the new guess covers the whole slide."""
    tab.goto(served.url("slide", cohort="c", slide="s0", teach="kind"))
    tab.locator(".viewer-tissue img").first.wait_for()
    box = tab.locator(".viewer").bounding_box()
    shown = "document.querySelector('.viewer-overlay img')?.src.split('&')[0]"
    for number, kind in enumerate(["tumor", "stroma", *["fat"] * MARKS]):
        if number < 3:
            tab.get_by_label("Add a kind").fill(kind)
            tab.get_by_label("Add a kind").press("Enter")
            tab.locator(".map-entry[aria-pressed=true]", has_text=kind).wait_for()
        before, start = tab.evaluate(shown), time.perf_counter()
        tab.mouse.click(box["x"] + box["width"] / 3 + 20 * number, box["y"] + box["height"] / 2)
        if not number:
            tab.locator(".map-entry", has_text="1 mark").wait_for()
            continue
        loaded = "!document.querySelector('.viewer-overlay img:not(.leaflet-tile-loaded)')"
        tab.wait_for_function(f"before => ({shown} ?? before) != before && {loaded}", arg=before)
        yield time.perf_counter() - start


def run():
    with Served(build_store().bank.location, "--edit") as served, chromium() as browser:
        tab = browser.new_page()
        tab.set_default_timeout(PATIENCE_MS)
        yield within(f"a map of {POINTS:,} tiles x {DIM:,}, from its address to its points", open_map(tab, served), 30)
        yield within("the same map again", statistics.median(open_map(tab, served) for _ in range(3)), 2)
        seconds = statistics.median(guesses(tab, served))
        yield within(f"a taught guess for {TILES:,} tiles x {DIM:,}, from the click to the colours", seconds, 1)
