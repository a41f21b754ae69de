import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl

import tilebank
from tilebank.store.records import Grid, Vectors

MODELS = {"a": (160, np.float16), "b": (5, np.float16), "c": (3, np.float32)}


def lattice(tiles):
    return np.stack(np.divmod(np.arange(tiles), 30)[::-1], axis=1) * 256.0


def add(store, patient, slide=None, model="a", xy=None, *, cohort="x", vectors=None, **options):
    """By default a tile's vector is its position, then a number that is the slide's own."""
    slide, xy = slide or patient, lattice(6) if xy is None else xy
    if vectors is None:
        own = np.random.default_rng(list(f"{cohort}{slide}{model}".encode())).random()
        vectors = np.c_[xy, np.full(len(xy), own)]
    options = {"tile_um": 256} | options
    store.add(cohort=cohort, patient_id=patient, slide_id=slide, model=model, vectors=vectors, xy=xy, **options)


def make_study(path):
    """Two cohorts that share ids. In `east`, odd patients have two slides, and `age` is a number."""
    store, random = tilebank.open(path, create=True), np.random.default_rng(0)
    slides = [("east", f"{p:03}", f"s{p}-{k}") for p in range(8) for k in range(1 + p % 2)]
    with store.batch():
        for cohort, patient, slide in [*slides, ("west", "007", "s7-0"), ("west", "7", "it's")][::-1]:
            tiles = {"s0-0": 1, "s2-0": 7}.get(slide) or random.integers(220, 400)
            xy = random.permutation(lattice(tiles))
            labels = {"ink": (xy[:, 0] > 2000).astype(int), "kind": [None if x == 256 else "t" for x in xy[:, 0]]}
            for model, (dim, dtype) in MODELS.items():
                if cohort == "east" or model == "a":
                    vectors = random.normal(size=(tiles, dim)).astype(dtype)
                    add(store, patient, slide, model, xy, cohort=cohort, vectors=vectors, tile_labels=labels)
    ids = [f"{p:03}" for p in range(8)]
    east = {"patient_id": ids, "MSIStatus": ["MSS", "MSI-H", "MSS", "MSI-L"] * 2, "age": range(5, 85, 10)}
    store.add_labels(pl.DataFrame(east), cohort="east")
    store.add_labels(pl.DataFrame({"patient_id": ["007", "7"], "age": [">89", "40"]}), cohort="west")
    stains = {"slide_id": [s for *_, s in slides], "stain": ["he" if s[-1] == "0" else "ihc" for *_, s in slides]}
    store.add_labels(pl.DataFrame(stains), cohort="east")
    return store


def copy_of(store, folder):
    return tilebank.open(shutil.copytree(store.bank.folder.root, folder / "copy.bank"))


def files_of(store, keep=lambda record: True, kinds=(Grid, Vectors)):
    snapshot = store.bank.snapshot
    return [Path(snapshot.folder.file(r.file)) for kind in kinds for r in snapshot.find(kind) if keep(r)]


def flip(path, at=1001):
    """Change one bit in place, and leave the mtime as it was."""
    held = path.stat()
    with path.open("r+b") as file:
        file.seek(at % held.st_size)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 0x20]))
    os.utime(path, ns=(held.st_atime_ns, held.st_mtime_ns))
