"""A store in which each model holds a known amount of signal."""

import numpy as np
import polars as pl

import tilebank

# `left` and `right` each see half of what decides the label.
SIGNAL = {"strong": (2.0, 2.0), "weak": (0.4, 0.4), "noise": (0.0, 0.0), "left": (2.0, 0.0), "right": (0.0, 2.0)}
QUICK = """
aggregators = ["mean"]
folds = 2
train = { epochs = 3, learning_rate = 0.2, batch_size = 32 }
"""
TASK = """
[[task]]
name = "MSI"
cohort = "home"
test = ["away"]
label = "msi"
"""


def make_store(path, sizes, models=SIGNAL):
    store, xy = tilebank.open(path, create=True), [(0, 0), (256, 0)]
    for cohort, size in sizes.items():
        random, ids = np.random.default_rng(list(cohort.encode())), [f"{n:03}" for n in range(size)]
        causes = random.standard_normal((size, 2))
        with store.batch():
            for model in models:
                for patient, cause in zip(ids, causes, strict=True):
                    vectors = random.standard_normal((2, 2)) + cause * SIGNAL[model]
                    store.add(
                        cohort=cohort,
                        patient_id=patient,
                        slide_id=patient,
                        model=model,
                        vectors=vectors,
                        xy=xy,
                        tile_um=256,
                    )
        total = causes.sum(1)
        msi = np.where(total > np.median(total), "MSI", "MSS")
        labels = {
            "msi": msi,
            "burden": total,
            "site": np.where((msi == "MSI") ^ (np.arange(size) % 10 == 0), "north", "south"),
        }
        store.add_labels(pl.DataFrame({"patient_id": ids, **labels}), cohort=cohort)
    return store


def write(folder, models, more="", task=TASK, quick=QUICK):
    (path := folder / "study.toml").write_text(f"models = {list(models)}\n{quick}\n{more}\n{task}")
    return path


def table(out, name):
    return pl.read_csv(out / "report" / "tables" / f"{name}.csv", schema_overrides={"patient_id": pl.String})


def weights(out):
    """When each network was written."""
    return {path: path.stat().st_mtime_ns for path in out.rglob("weights.safetensors")}
