"""Seeded folds, subsamples, bags, tiles and predictions are what they were. Studies rest on them, so they never drift.

`golden.json` holds the values. After a change that the changelog states, TILEBANK_WRITE_GOLDEN=1 rewrites it.
"""

import json
import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xxhash

import tilebank
from tilebank.ingest.readers import open_slide
from tilebank.ingest.tiles.cutting import cut_tiles
from tilebank.ingest.tiling import Tiling

FILE = Path(__file__).with_name("golden.json")
QUICK = {"aggregator": "mean", "epochs": 2, "learning_rate": 0.05, "folds": 3}
TRAININGS = {
    "classes": {"label": "msi", "test": "away"},
    "three classes": {"label": "grade", "seed": 3},
    "by site": {"label": "msi", "group": "site"},
    "subsample": {"label": "msi", "patients": 40, "where": "site != 's0'"},
    "stamp": {"label": "msi", "preset": "stamp", "aggregator": "abmil", "epochs": 1, "bag_size": 8},
    "given parts": {"label": "msi", "split": "part"},
    "given folds": {"label": "msi", "split": "quarter"},
    "by slide": {"label": "stain"},
    "numbers": {"label": "months", "task": "regression"},
    "survival": {"label": "months", "event": "died"},
}
PROBES = {
    "patients": {"label": "msi", "models": ["m", "m+n"]},
    "three classes": {"label": "grade", "seed": 3},
    "slides": {"label": "msi", "per": "slide"},
    "by slide": {"label": "stain"},
    "tiles": {"label": "kind", "where": "site = 's1'"},
    "given parts": {"label": "msi", "splits": "part"},
    "given folds": {"label": "msi", "splits": "quarter"},
    "external": {"label": "msi", "test": "away", "shots": [4]},
    "sgd": {"label": "msi", "protocol": "sgd", "steps": 20},
    "abmil": {"label": "msi", "protocol": "abmil", "epochs": 1, "bag_size": 8},
    "ridge": {"label": "months", "protocol": "ridge"},
}


@pytest.fixture(scope="module")
def golden():
    known = json.loads(FILE.read_text())

    def check(name, exact, close=()):
        found = {"exact": xxhash.xxh3_64_hexdigest(json.dumps(exact).encode()), "close": [round(x, 5) for x in close]}
        if os.environ.get("TILEBANK_WRITE_GOLDEN"):
            known[name] = found
            FILE.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in known.items()) + "\n}\n")
        assert found["exact"] == known[name]["exact"]
        assert found["close"] == pytest.approx(known[name]["close"], abs=2e-3, rel=2e-3)

    return check


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Every fifth patient has two slides, and every eleventh no MSI status."""
    store, random = tilebank.open(tmp_path_factory.mktemp("golden") / "s.bank", create=True), np.random.RandomState(0)
    xy = [(256.0 * (tile % 4), 256.0 * (tile // 4)) for tile in range(12)]
    for cohort, size in ("home", 180), ("away", 30):
        slides = [(patient, number) for patient in range(size) for number in range(1 + (patient % 5 == 0))]
        with store.batch():
            for patient, number in slides:
                ids = {"cohort": cohort, "patient_id": f"p{patient}", "slide_id": f"p{patient}-{number}"}
                kinds = {"kind": ["stroma", "tumor", "tumor"] * 4}
                for model in "m", "n":
                    vectors = random.normal(size=(12, 4)) + np.array([patient % 2, patient % 3, number, 0]) / 3
                    store.add(**ids, model=model, vectors=vectors, xy=xy, tile_um=256, tile_labels=kinds)
        rows = [
            {"patient_id": f"p{n}", "msi": ["MSS", "MSI"][n % 2] if n % 11 else None, "grade": 1 + n % 3}
            | {"site": f"s{n % 7}", "part": ["train", "train", "train", "val", "test"][n // 2 % 5]}
            | {"quarter": n // 6 % 4, "months": 1.5 + n * 7 % 50, "died": int(n % 4 > 0)}
            for n in range(size)
        ]
        store.add_labels(pl.DataFrame(rows), cohort=cohort)
        stains = [{"slide_id": f"p{patient}-{number}", "stain": ["he", "ihc"][number]} for patient, number in slides]
        store.add_labels(pl.DataFrame(stains), cohort=cohort)
    return store


def test_folds_and_subsamples(store, golden):
    cohort = store.cohort("home+away")
    folds = [cohort.folds(4, "msi", 1), cohort.folds(3, "months"), cohort.folds(3, "msi", group="site")]
    golden("folds", [fold.test.ids.rows() for each in folds for fold in each])
    golden("subsamples", [cohort.subsample(size, "grade", seed).ids.rows() for size in (10, 75) for seed in (0, 1)])


def test_sampled_bags(store, golden):
    bags = store.cohort("away").bags("m+n", size=5, seed=2)
    first = [(bag.xy.tolist(), list(bag.slide_ids), bag.vectors.tolist()) for bag in bags]
    bags.set_epoch(3)
    golden("bags", [first, [bag.xy.tolist() for bag in bags]])


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
def test_tiles(name, data, golden):
    with open_slide(data / "slides" / name, mpp=0.5) as slide:
        batches = list(cut_tiles(slide, Tiling(256, 224)))
    pixels = np.concatenate([batch.tiles for batch in batches])
    golden(f"tiles of {name}", [batch.xy.tolist() for batch in batches], pixels[:5, :56, :56].mean((1, 2, 3)).tolist())


def _scores(predictions):
    values = predictions.select(pl.selectors.float()).to_numpy()[:, -1]
    return values[:: len(values) // 5].tolist()


@pytest.mark.parametrize("name", TRAININGS)
def test_train(name, store, golden, tmp_path):
    run = store.train(cohort="home", model="m", out=tmp_path, **QUICK | TRAININGS[name])
    rows = run.predictions()
    exact = [run.splits.rows(), rows.columns, rows.select(~pl.selectors.float()).rows(), run.left_out.rows()]
    golden(f"train, {name}", exact, _scores(rows))


@pytest.mark.parametrize("name", PROBES)
def test_probe(name, store, golden, tmp_path):
    summary = store.probe(cohort="home", out=tmp_path, folds=3, seeds=2, **{"models": "m"} | PROBES[name])
    rows = pl.read_csv(tmp_path / ("genes.csv" if name == "ridge" else "predictions.csv"), infer_schema_length=None)
    exact = [(tmp_path / "folds.csv").read_text(), rows.columns, rows.select(~pl.selectors.float()).rows()]
    golden(f"probe, {name}", [*exact, summary.drop("low", "high").columns], _scores(rows))
