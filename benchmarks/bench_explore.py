"""The explorer

Pages are timed in headless Chromium, which shares the cores with the server. The first page is of a synthetic store of
10,000 slides with 20 labels, in a new browser and from a new server, until its table and the visible thumbnails show.
The hour of use is not waited out: its requests are sent without pauses, to that server. They are 12 rounds of a sorted
table, a SQL condition, a slide of 20,000 tiles with its look-alikes, 25 screenfuls at random places and zooms, and a
map, of which the first has 50,000 tiles. So it shows growth with use, and not with time. Memory is the proportional set
size of the server and its children. Slide files are mosaics of real tissue, and all vectors are synthetic.
"""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

import tilebank
from benchmarks import explore_map, explore_slide
from benchmarks.explore_slide import CONNECTIONS, EDGE, MPP
from benchmarks.harness import SCRATCH, Figure, within
from benchmarks.mosaics import mosaic
from tests.explore.serving import LAPTOP, Served, chromium
from tilebank.explore.slide.pyramid import Pyramid
from tilebank.store.records import Slide, TilingRule
from tilebank.store.write.batch import WriteBatch
from tilebank.store.write.entries import Embedding, Entry

SLIDES, LABELS, SCANS, TILES, DIM, TILE_UM = 10_000, 20, 4, 20_000, 1024, 64
ROUNDS, SCREENFULS, FIRST_MAP, LATER_MAPS = 12, 25, 50_000, 500
THUMBNAILS_SHOWN = """() => {
    const images = [...document.querySelectorAll('.thumbnail img')];
    const shown = images.filter(image => image.getBoundingClientRect().top < innerHeight);
    return shown.length && shown.every(image => image.naturalWidth);
}"""


def build_store():
    """Small slides in the cohort `many`, and a few with a file in `scans`."""
    store, random = tilebank.open(SCRATCH / "explore.bank", create=True), np.random.default_rng(0)
    path = str(mosaic(MPP, EDGE, codec="rgb"))
    if store.bank.snapshot.labels():
        return store
    xy = np.stack(np.divmod(np.arange(TILES), 150)[::-1], axis=1) * float(TILE_UM)
    tiling, basis = TilingRule("64um", {"tile_um": TILE_UM}), random.standard_normal((32, DIM), "f4")
    patients = [f"p{number:05}" for number in range(SLIDES - SCANS)]
    with WriteBatch(store.bank) as batch:
        for patient in patients:
            places = xy[np.sort(random.choice(TILES, 200, replace=False))]
            small = Embedding("small", random.standard_normal((len(places), 8)).astype("f2"), {})
            batch.add(Entry(Slide("many", f"{patient}-1", patient), tiling, [small], places, TILE_UM))
        for number in range(SCANS):
            slide = Slide("scans", f"s{number}", f"p{number}", path=path, mpp=MPP, width=EDGE, height=EDGE)
            vectors = (random.standard_normal((TILES, 32), "f4") @ basis).astype("f2")
            batch.add(Entry(slide, tiling, [Embedding("m", vectors, {})], xy, TILE_UM))
    labels = {f"label_{number}": random.integers(100, size=len(patients)) for number in range(LABELS)}
    store.labels(pl.DataFrame({"patient_id": patients, **labels}), cohort="many")
    return store


def gigabytes(pid):
    """Of a process and all below it."""
    total = 0
    with suppress(OSError, IndexError):  # it has just ended
        total = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) * 1024 / 1e9
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):
                total += sum(map(gigabytes, children.read_text().split()))
    return total


def open_table(tab, served, **state):
    start = time.perf_counter()
    tab.goto(served.url(**state))
    tab.wait_for_function(THUMBNAILS_SHOWN)
    return time.perf_counter() - start


def one_round(tab, served, number, random):
    """Five minutes' worth of requests. Returns the seconds for a sorted table, and for a condition."""
    label = f"label_{number % 8}"
    seconds = open_table(tab, served, sort=label, page=number + 1), open_table(tab, served, where=f"{label} > {number}")
    x, y = random.uniform(0, 8000, 2)
    tab.goto(served.url("slide", cohort="scans", slide=f"s{number % SCANS}", at=f"{x},{y}"))
    tab.locator(".strip .tiles a").first.wait_for()
    shown = tab.locator(".viewer-tissue img").first.get_attribute("src").partition("&")[0]
    pyramid, squares = Pyramid(MPP, (0, 0, EDGE * MPP, EDGE * MPP)), []
    for zoom in random.integers(-4, 1, SCREENFULS).tolist():
        extent = np.array([*LAPTOP.values()]) * pyramid.mpp_at(zoom)
        corner = random.uniform(0, EDGE * MPP - extent)
        squares += pyramid.squares(zoom, (*corner, *(corner + extent)))
    with ThreadPoolExecutor(CONNECTIONS) as threads:
        addresses = (f"{shown}&zoom={zoom}&column={column}&row={row}" for zoom, column, row in squares)
        assert {answer.status for answer in threads.map(served.get, addresses)} == {200}
    tab.goto(served.url("map", cohort="scans", model="m", size=LATER_MAPS + number if number else FIRST_MAP))
    tab.locator(".scatter canvas.leaflet-tile-loaded").first.wait_for()
    return seconds


def an_hour(tab, served):
    samples, over, random = [], threading.Event(), np.random.default_rng(1)

    def sample():
        while not over.wait(0.25):
            samples.append(gigabytes(served.process.pid))

    threading.Thread(target=sample, daemon=True).start()
    rounds = [(*one_round(tab, served, number, random), gigabytes(served.process.pid)) for number in range(ROUNDS)]
    over.set()
    sorted_tables, conditions, held = zip(*rounds, strict=True)
    yield Figure("a later page, sorted by a label", f"{statistics.median(sorted_tables):.2f} s")
    yield Figure("a page under a new SQL condition", f"{statistics.median(conditions):.2f} s")
    yield Figure("memory after half an hour's requests", f"{held[ROUNDS // 2 - 1]:.2f} GB")
    yield Figure("memory after an hour's requests", f"{held[-1]:.2f} GB", goal="1.5 GB", met=held[-1] < 1.5)
    yield Figure("the most memory meanwhile", f"{max(samples):.2f} GB")


def store_and_hour():
    location = build_store().bank.location
    with chromium() as browser:
        tab = browser.new_page()
        tab.set_default_timeout(explore_map.PATIENCE_MS)
        start = time.perf_counter()
        with Served(location) as served:
            yield Figure("from the command to its address", f"{time.perf_counter() - start:.2f} s")
            yield within(f"the first page of {SLIDES:,} slides, from the address", open_table(tab, served), 3)
            yield from an_hour(tab, served)


def run():
    yield from store_and_hour()
    yield from explore_slide.run()
    yield from explore_map.run()
