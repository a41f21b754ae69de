"""Ingest on several workers

The whole command is timed with `dino_vits16` on the CPU and one thread for each worker. The slides
are mosaics of real H&E. A single worker has the other core for its readers, and two workers have none to spare.
Start-up is what the same command takes on two slides of one tile each, and a long job does not notice it.
The last row is the machine's own ceiling: two processes that only multiply matrices, against one.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import SCRATCH, Figure, race, speedup
from benchmarks.mosaics import mosaic
from tilebank.demo.synthetic import draw_tissue, write_slide

SLIDES = 4
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
MULTIPLY = """
import time, numpy as np
a, done, end = np.ones((768, 768), np.float32), 0, time.monotonic() + 4
while time.monotonic() < end:
    a @ a
    done += 1
print(done)
"""


def ingest(slides: list[Path], workers: int) -> None:
    with tempfile.TemporaryDirectory(dir=SCRATCH) as store:
        options = f"--cohort c --model dino_vits16 --device cpu --no-compile --workers {workers}".split()
        command = [sys.executable, "-m", "tilebank", "ingest", store, *slides, *options]
        subprocess.run(command, env=os.environ | ONE_THREAD, check=True, capture_output=True)


def products(processes: int) -> int:
    command = [sys.executable, "-c", MULTIPLY]
    running = [subprocess.Popen(command, env=os.environ | ONE_THREAD, stdout=subprocess.PIPE) for _ in range(processes)]
    return sum(int(process.communicate()[0]) for process in running)


def run() -> Iterator[Figure]:
    slides = [mosaic(0.5, 7680, seed=seed) for seed in range(SLIDES)]
    tiny = [SCRATCH / f"one-tile-{seed}.tif" for seed in range(2)]
    for seed, path in enumerate(tiny):
        write_slide(path, draw_tissue(264, 264, seed=seed, margin=0), 1.0)
    start, whole = (race({str(n): partial(ingest, paths, n) for n in (2, 1)}, repeats=1) for paths in (tiny, slides))
    net = {workers: whole[workers] - start[workers] for workers in whole}
    yield speedup(f"two workers on {SLIDES} slides, after start-up", net["2"], "one worker", net["1"], 1.8)
    yield Figure(
        "the same, with start-up",
        f"{whole['2']:.3g} s",
        f"one worker: {whole['1']:.3g} s",
        f"{whole['1'] / whole['2']:.2f}x",
    )
    yield Figure("two cores against one, on this machine", "", result=f"{products(2) / products(1):.2f}x")
