"""A large store's metadata.

Each slide's files are copies of one synthetic slide's, of 4 tiles x 8 values. Opening and a commit are timed in a
running process, and `status` as a whole command. A commit is one `store.add` of a new slide, synced to disk, taking
turns with the same in an empty store (median of 60). Metadata is all of the store but the vectors' own bytes, published
table included.
"""

import itertools
import os
import subprocess
import sys
import uuid
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tilebank
from benchmarks.harness import SCRATCH, Figure, race
from tests.store.makers import add, places
from tilebank.store.io.files import new_name
from tilebank.store.records import Grid, Slide, StoredFile, TilingRule
from tilebank.store.write.batch import write
from tilebank.store.write.entries import Embedding, Entry

ROWS, DIM = 4, 8


def large_store(slides, models):
    store = tilebank.open(SCRATCH / f"metadata-{slides}x{models}", create=True)
    if store.version:
        return store
    folder, provenance = store.bank.folder, {"device": "cpu", "precision": "float32"}
    items = [Embedding(f"m{n}", np.full((ROWS, DIM), n, "f2"), {"weights": n}, None, provenance) for n in range(models)]
    slide = Slide("first", "first", "first", mpp=0.25, width=100_000, height=80_000)
    events = write(store.bank, Entry(slide, TilingRule("256um", {"tile_um": 256}), items, places(ROWS), 256))
    parts = [(part, Path(folder.file(part.file)).read_bytes()) for part in events if isinstance(part, StoredFile)]

    def copies(numbers):
        for number in numbers:
            patient = f"TCGA-AA-{number:06}"
            ids = {"cohort": f"cohort{number % 13}", "slide_id": f"{patient}-01Z-00-DX1.{uuid.uuid4()}"}
            yield replace(slide, **ids, patient_id=patient, path=f"/slides/{ids['slide_id']}.svs")
            for part, content in parts:
                Path(folder.file(name := new_name("lance"))).write_bytes(content)
                hashes = {field: uuid.uuid4().hex for field in ("checksum", "content") if hasattr(part, field)}
                own = {"patient_id": patient} if isinstance(part, Grid) else {}
                yield replace(part, **ids, **hashes, **own, file=name)

    for start in range(0, slides, 1000):
        records = list(copies(range(start or 1, start + 1000)))
        store.bank.commit(lambda _, records=records: records, "add")
    os.sync()
    return store


def measure(slides, models, goals):
    def figure(work, shown, value, limit, goal, *baseline):
        return Figure(
            f"{slides:,} slides x {models} models: {work}",
            shown,
            *baseline or ("", ""),
            *((goal, value < limit) if goals else ()),
        )

    store = large_store(slides, models)
    location = store.bank.location
    command = [Path(sys.executable).with_name("tilebank"), "status", location]
    seconds = race(
        {
            "open": lambda: tilebank.open(location),
            "status": lambda: subprocess.run(command, check=True, capture_output=True),
        },
        5,
    )
    yield figure("opening", f"{seconds['open']:.2f} s", seconds["open"], 0.3, "under 0.3 s")
    yield figure("`tilebank status`", f"{seconds['status']:.2f} s", seconds["status"], 1, "under 1 s")

    with TemporaryDirectory(dir=SCRATCH) as folder:
        empty, names = tilebank.open(folder, create=True), (f"s{n}" for n in itertools.count(store.version * 2))
        seconds = race({"large": lambda: add(store, next(names)), "empty": lambda: add(empty, next(names))}, 60)
    ratio, baseline = seconds["large"] / seconds["empty"], f"an empty store: {seconds['empty'] * 1e3:.1f} ms"
    yield figure(
        "a commit", f"{seconds['large'] * 1e3:.1f} ms", ratio, 2, "at most 2x", baseline, f"{ratio:.2f}x as long"
    )

    store.bank.folder.delete_tree("tiles.lance")
    seconds = race({"publish": store.publish}, 1)["publish"]
    yield Figure(f"{slides:,} slides x {models} models: publishing", f"{seconds:.1f} s")
    seconds = race({"publish": store.publish}, 3, before=lambda: add(store, next(names)))["publish"]
    yield Figure(f"{slides:,} slides x {models} models: publishing one more slide", f"{seconds:.1f} s")
    store.gc(keep_days=0)
    total = sum(entry.size or 0 for entry in store.bank.folder.entries(recursive=True))
    each = total / (slides * models) - ROWS * DIM * 2
    yield figure("metadata per slide and model", f"{each:,.0f} B", each, 2000, "under 2 kB")


def run():
    yield from measure(10_000, 20, goals=True)
    yield from measure(100_000, 2, goals=False)
