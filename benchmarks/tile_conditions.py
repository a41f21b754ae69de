"""Bags under a condition on tiles, against the same without."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import tilebank
from benchmarks.harness import SCRATCH, Figure, into_cache, race

SLIDES, TILES, DIM, SIZE = 100, 8000, 768, 512
LIMIT = 1.3
# Scattered tiles are the worst case, and so is a condition that saves next to no copying.
CONDITIONS = {"half": "region = 'tumor'", "95%": "ink < 0.95"}


def build(slides: int) -> Path:
    folder = SCRATCH / f"conditions-{slides}"
    if not (folder / "done").exists():
        store, random = tilebank.open(folder / "store", create=True), np.random.default_rng(0)
        pool = random.standard_normal((TILES + slides, DIM), np.float32).astype(np.float16)
        xy = np.stack(np.divmod(np.arange(TILES), 150)[::-1], axis=1) * 256.0
        names = [f"{slide:05}" for slide in range(slides)]
        with store.batch():
            for slide, name in enumerate(names):
                labels = {"region": random.choice(["tumor", "stroma"], TILES), "ink": random.random(TILES)}
                ids = {"cohort": "c", "patient_id": name, "slide_id": name}
                store.add(**ids, model="m", vectors=pool[slide:][:TILES], xy=xy, tile_um=256, tile_labels=labels)
        store.add_labels(pl.DataFrame({"patient_id": names, "msi": np.arange(slides) % 2}), cohort="c")
        os.sync()
        (folder / "done").touch()
    return folder


def drain(items: Iterable[object]) -> None:
    for _ in items:
        pass


def compared(work: str, seconds: dict[str, float]) -> Iterator[Figure]:
    for share in CONDITIONS:
        ratio = seconds[share] / seconds["all"]
        yield Figure(
            f"{work}, on {share} of the tiles",
            f"{seconds[share]:.3g} s",
            f"all tiles: {seconds['all']:.3g} s",
            f"{ratio:.2f}x the time",
            f"at most {LIMIT}x",
            ratio <= LIMIT,
        )


def measure() -> Iterator[Figure]:
    folder = build(SLIDES)
    whole = tilebank.open(folder / "store").cohort("c")
    cohorts = {"all": whole} | {share: whole.where(condition) for share, condition in CONDITIONS.items()}
    warm = partial(into_cache, sorted((folder / "store/files").iterdir()))
    for work, size in (f"an epoch of {SLIDES} bags of {SIZE}", SIZE), (f"an epoch of {SLIDES} whole bags", None):
        runners = {name: partial(drain, cohort.bags("m", size)) for name, cohort in cohorts.items()}
        race(runners, 21 if size else 2)  # until every file is checked and mapped
        yield from compared(work, race(runners, 9, before=warm))

    def train(condition: str) -> None:
        shutil.rmtree(folder / "run", ignore_errors=True)
        options = ["--cohort=c", "--label=msi", "--model=m", "--aggregator=mean", "--epochs=2", "--folds=2"]
        command = [sys.executable, "-m", "tilebank", "train", folder / "store", *options, f"--out={folder / 'run'}"]
        subprocess.run([*command, *([f"--where={condition}"] if condition else [])], check=True, capture_output=True)

    runners = {name: partial(train, condition) for name, condition in ({"all": ""} | CONDITIONS).items()}
    yield from compared("`tilebank train` for 2 epochs, with its planning", race(runners, 3, before=warm))
