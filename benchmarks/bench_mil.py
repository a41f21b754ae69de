"""ABMIL on classic multiple-instance data

Accuracy in 10-fold cross-validation on Musk1 (standardised) and Elephant, through `store.add` and `train` with
`--aggregator abmil` and every other default. Each figure is for seeds 0, 1 and 2, which change the folds too.
"""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from joblib import Parallel, delayed, parallel_config

import tilebank
from benchmarks.harness import DATA, Figure

GOAL = 0.84
FILES = {"Musk1": "musk1.csv", "Elephant": "elephant.csv.gz"}


def load(store, path):
    """Each row of the file is a bag's label, its number and one instance."""
    rows = np.loadtxt(path, delimiter=",", dtype=np.float32)
    labels, bags, vectors = rows[:, 0] > 0, rows[:, 1].astype(int), rows[:, 2:]
    if "musk" in path.name:
        vectors = (vectors - vectors.mean(0)) / vectors.std(0)
    with store.batch():
        for bag in np.unique(bags):
            store.add(cohort="mil", patient_id=str(bag), slide_id=str(bag), model="m", vectors=vectors[bags == bag])
    store.add_labels(pl.DataFrame({"patient_id": bags.astype(str), "kind": labels.astype(int)}).unique(), cohort="mil")


def accuracy(path, seed):
    with tempfile.TemporaryDirectory() as folder:
        store = tilebank.open(Path(folder, "mil.bank"), create=True)
        load(store, path)
        options = {"aggregator": "abmil", "folds": 10, "seed": seed, "out": Path(folder, "run")}
        predictions = store.train(cohort="mil", label="kind", model="m", **options).predictions()
    return predictions.select(((pl.col("p_1") > 0.5) == (pl.col("label") == "1")).mean()).item()


def run():
    with parallel_config("loky", n_jobs=-1, inner_max_num_threads=1):
        runs = Parallel()(delayed(accuracy)(DATA / "mil" / file, seed) for file in FILES.values() for seed in range(3))
    for name, values in zip(FILES, np.reshape(runs, (len(FILES), -1)), strict=True):
        shown = ", ".join(f"{value:.3f}" for value in values)
        yield Figure(name, shown, result=f"mean {values.mean():.3f}", goal=str(GOAL), met=bool(values.min() >= GOAL))
