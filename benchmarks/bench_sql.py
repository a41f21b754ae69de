"""SQL and many slides

A store of 10,000 synthetic slides with two models, 5,000 patients and 20 patient labels. Each SQL figure is the whole
`tilebank sql` command, start-up included: the median of five. The last row reads every bag, sampled and whole, in a
process that may open 256 files, and shows how its peak memory grows after the first 1,000 slides.
"""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import tilebank
from benchmarks.harness import SCRATCH, Figure, race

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


def python(*arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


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
