"""SQL and many slides

A store of 10,000 synthetic slides with two models, 5,000 patients and 20 patient labels. Each SQL figure is the whole
`tilebank sql` command, start-up included: the median of five. The last row reads every bag, sampled and whole, in a
process that may open 256 files, and shows how its peak memory grows after the first 1,000 slides.

The rows on 4 GB use a second synthetic store, of 2 million tiles of 1,024 float16 values, under `--memory-gb 1`. Each
query runs once in a process that checks every row of the result. The peak includes about 0.3 GB of libraries.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import tilebank
from benchmarks.harness import ROOT, SCRATCH, Figure, race

SLIDES = 10_000
JOINED = "join patients using (cohort, patient_id)"
QUERIES = {
    "slides by label": f"select cohort, msi, count(*) from slides {JOINED} where age > 50 group by 1, 2",
    "tiles by label and model": f"select msi, model, sum(tiles) from features {JOINED} group by 1, 2",
    "one patient's mean vector": f"select mean_vector(a) from tiles {JOINED} where code = 'code 77'",
}
READ_ALL = """
import os, resource, sys, tilebank
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
cohort = tilebank.open(sys.argv[1]).cohort()
for number, _ in enumerate(zip(cohort.bags("a+b", 64, per="slide"), cohort.bags("a", per="slide")), 1):
    if number in (1000, len(cohort.ids)):
        peak = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
        print(int(peak) // 1024, len(os.listdir("/dev/fd")))
"""


LARGE_SLIDES, LARGE_TILES, DIM = 200, 10_000, 1024
MEANS = "with c as (select patient_id, mean_vector(m) v from tiles group by 1)"
DISTANCES = f"{MEANS} select patient_id, avg(cosine_distance(m, v)) distance from {{}} using (patient_id) group by 1"
DRAWN = "select *, row_number() over (partition by slide_id order by random()) n from tiles"
LARGE_QUERIES = {
    "sort": "select slide_id, x, y, m from tiles order by x",
    "sample by a window": f"select slide_id, x, y, m from ({DRAWN}) where n <= 100",
    "tiles joined with their patients' means": DISTANCES.format("tiles join c"),
    "those means joined with tiles": DISTANCES.format("c join tiles"),
}


def build() -> Path:
    folder = SCRATCH / "sql-10000"
    if not (folder / "done").exists():
        store, random = tilebank.open(folder / "store", create=True), np.random.default_rng(0)
        xy = np.stack(np.divmod(np.arange(300), 20)[::-1], axis=1) * 256.0
        with store.batch():
            for slide in range(SLIDES):
                ids = {"cohort": f"site{slide // 2500}", "patient_id": f"P{slide // 2}", "slide_id": f"S{slide}"}
                for model, dim in (("a", 128), ("b", 8)):
                    vectors = random.random((len(xy), dim), np.float32).astype(np.float16)
                    store.add(**ids, model=model, vectors=vectors, xy=xy, tile_um=256)
        for site, numbers in enumerate(np.split(np.arange(SLIDES // 2), 4)):
            labels = {"patient_id": [f"P{n}" for n in numbers], "code": [f"code {n}" for n in numbers]}
            labels |= {
                "msi": random.choice(["MSI-H", "MSS"], len(numbers)),
                "age": random.integers(30, 90, len(numbers)),
            }
            labels |= {f"score{n}": random.random(len(numbers)) for n in range(17)}
            store.add_labels(pl.DataFrame(labels), cohort=f"site{site}")
        (folder / "done").touch()
    return folder / "store"


def shared_vectors() -> np.ndarray:
    """What every slide of the large store holds, but for each vector's first value, which is the slide's number."""
    return np.random.default_rng(0).standard_normal((LARGE_TILES, DIM), np.float32).astype(np.float16)


def build_large() -> Path:
    folder = SCRATCH / f"sql-large-{LARGE_SLIDES}"
    if not (folder / "done").exists():
        store, vectors = tilebank.open(folder / "store", create=True), shared_vectors()
        xy = np.stack(np.divmod(np.arange(LARGE_TILES), 100)[::-1], axis=1) * 256.0
        for slide in range(LARGE_SLIDES):
            vectors[:, 0] = slide
            ids = {"cohort": "c", "patient_id": str(slide), "slide_id": str(slide)}
            store.add(**ids, model="m", vectors=vectors, xy=xy, tile_um=256)
        (folder / "done").touch()
    return folder / "store"


def check_tiles(batches: Iterator[pl.DataFrame], per_slide: int, ordered: bool) -> None:
    shared, seen, last = shared_vectors().view(np.uint16), np.zeros((LARGE_SLIDES, LARGE_TILES), np.uint8), 0.0
    for batch in batches:
        slides, vectors = batch["slide_id"].cast(int).to_numpy(), batch["m"].to_numpy()
        tiles = ((batch["y"] * 100 + batch["x"]) / 256).cast(int).to_numpy()
        assert (vectors[:, 0] == slides).all() and (vectors.view(np.uint16)[:, 1:] == shared[tiles, 1:]).all()
        assert not ordered or (batch["x"].is_sorted() and batch["x"][0] >= last)
        np.add.at(seen, (slides, tiles), 1)
        last = batch["x"][-1]
    assert seen.max() == 1 and (seen.sum(1) == per_slide).all()


def check_distances(batches: Iterator[pl.DataFrame]) -> None:
    rest = shared_vectors()[:, 1:].astype(np.float32)
    mean = rest.mean(0)
    products, squares = rest @ mean, np.einsum("ij,ij->i", rest, rest)
    found = dict(pl.concat(batches).rows())
    for slide in range(LARGE_SLIDES):
        cosines = (products + slide**2) / np.sqrt((squares + slide**2) * (mean @ mean + slide**2))
        assert abs(found[str(slide)] - (1 - cosines.mean())) < 1e-4


def run_large(store: str, name: str) -> None:
    """Run and check one query, and print its seconds, without the checks, and the process's peak in MB."""
    seconds = 0.0

    def batches() -> Iterator[pl.DataFrame]:
        nonlocal seconds
        start = time.perf_counter()
        for batch in tilebank.open(store).sql(LARGE_QUERIES[name], format="batches", memory_gb=1):
            seconds += time.perf_counter() - start
            yield pl.DataFrame(batch)
            start = time.perf_counter()

    if "mean" in name:
        check_distances(batches())
    else:
        check_tiles(batches(), LARGE_TILES if name == "sort" else 100, ordered=name == "sort")
    print(seconds, int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) // 1000)


def large_figures() -> Iterator[Figure]:
    store = build_large()
    for name in LARGE_QUERIES:
        script = "import sys; from benchmarks.bench_sql import run_large; run_large(*sys.argv[1:])"
        seconds, peak = map(float, python("-c", script, store, name).split())
        shown = f"{seconds:.1f} s, {peak:,.0f} MB"
        yield Figure(f"4 GB: {name}", shown, goal="under 1.5 GB", met=peak < 1500)


def python(*arguments: object) -> str:
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, check=True, capture_output=True, text=True
    ).stdout


def run() -> Iterator[Figure]:
    store = build()
    commands = {name: partial(python, "-m", "tilebank", "sql", store, query) for name, query in QUERIES.items()}
    for name, seconds in race(commands, repeats=5).items():
        yield Figure(f"SQL: {name}", f"{seconds:.2f} s", goal="under 1 s", met=seconds < 1)
    early, early_files, late, late_files = map(int, python("-c", READ_ALL, store).split())
    grown = f"{early:,} to {late:,} MB, {early_files} to {late_files} open files"
    yield Figure(
        "every bag, from slide 1,000 to 10,000",
        grown,
        goal="flat",
        met=late < 1.1 * early and late_files <= early_files,
    )
    yield from large_figures()
