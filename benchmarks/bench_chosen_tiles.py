"""Encoding chosen tiles

`ingest --tiling` runs `dino_vits16` on the CPU over the stored tiles of one slide, a mosaic of real H&E: on all of
them, and with `--where` on the twentieth that is sharpest. The whole command is timed, start-up included.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import tilebank
from benchmarks.harness import SCRATCH, Figure, into_cache, race, speedup
from benchmarks.mosaics import mosaic

EDGE_PX = int(os.environ.get("TILEBANK_BENCH_EDGE_PX", "28160"))  # 14 mm at 20x


def run() -> Iterator[Figure]:
    slide = mosaic(0.5, EDGE_PX)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        tiled, copy = Path(folder, "tiled"), Path(folder, "copy")
        store = tilebank.open(tiled, create=True)
        store.ingest(slide, cohort="c", models="mean_rgb")
        sharpness = store.sql("select sharpness from tiles order by sharpness desc")["sharpness"]
        condition = f"sharpness > {sharpness[len(sharpness) // 20]}"
        chosen = store.sql(f"select count(*) from tiles where {condition}").item()

        def fresh_store() -> None:
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(tiled, copy)
            into_cache([slide])

        def ingest(*more: str) -> None:
            options = ["--cohort", "c", "--model", "dino_vits16", "--tiling", "256um-224px", "--device", "cpu", *more]
            subprocess.run(
                [sys.executable, "-m", "tilebank", "ingest", copy, *options], check=True, capture_output=True
            )

        few = race({"chosen": partial(ingest, "--where", condition)}, repeats=1, before=fresh_store)["chosen"]
        everything = race({"all": ingest}, repeats=1, before=fresh_store)["all"]
    yield speedup(f"`dino_vits16` on {chosen:,} chosen tiles", few, f"on all {len(sharpness):,}", everything, 12)
