"""Probes and patch sets.

Agreement on the real IDC patches (the first two of five folds by patient) and her2st sections, with `dino_vits16`.
Speed on synthetic vectors, one thread each by CPU time; the next section has the Atlas paper's size. Patch ingest is
256 IDC patches from a folder into a new store, in float32, beside timm's bare forward pass over ready tensors at its
best batch size.
"""

import tarfile
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold

import tilebank
from benchmarks import probe_races
from benchmarks.harness import DATA, SCRATCH, Figure, cpu_time, race, speedup
from tests.evaluate.probes import oracles
from tilebank.evaluate.runs.tables import read_csv

IDC, HER2ST = DATA / "patches/idc/idc_70_patients.tar.gz", DATA / "spatial/her2st"
MODEL, BY_PATIENT = "dino_vits16", r"^(?P<patient>\d+)/"
FOLDS = 2  # that the baselines repeat


def real_store():
    store = tilebank.open(SCRATCH / "probes.bank", create=True)
    if "her2st" not in store.bank.snapshot.origins:
        store.ingest_patches(IDC, cohort="idc", models=MODEL, pattern=BY_PATIENT)
        images, spots = sorted(HER2ST.glob("*/*.jpg")), sorted(HER2ST.glob("*/*_selection.tsv"))
        store.ingest_spots(images, spots=spots, cohort="her2st", models=MODEL, mpp=0.69)
    return store


def agreement(work, ours, baseline, theirs, goal):
    gap = abs(ours - theirs)
    return Figure(work, f"{ours:.4f}", f"{baseline}: {theirs:.4f}", f"{gap:.5f} apart", f"{goal:g}", gap <= goal)


def idc(store, folder):
    matrix = store.cohort("idc").tiles(MODEL, ["label"])
    x, y = matrix.vectors.astype(float), matrix.frame["label"].cast(int).to_numpy()
    patients = matrix.frame["patient_id"].to_numpy()

    def grid_search(train, test):
        search = oracles.grid_search(StratifiedGroupKFold(5), solver="newton-cholesky", tol=1e-8)
        return search.fit(x[train], y[train], groups=patients[train]).predict(x[test])

    def torch_loop(train, test):
        return oracles.layer_predictions(oracles.torch_loop(x[train], y[train], data_loader=False), x[test])

    for protocol, name, baseline, goal in [
        ("logistic", "`GridSearchCV` at tolerance 1e-8", grid_search, 0.005),
        ("sgd", "plain torch loop", torch_loop, 0.01),
    ]:
        out = folder / protocol
        store.probe(cohort="idc", label="label", models=MODEL, protocol=protocol, seeds=1, out=out)
        ours = read_csv(out / "metrics.csv")["balanced_accuracy"][:FOLDS].mean()
        tested = read_csv(out / "folds.csv").filter(part="test").partition_by("fold")[:FOLDS]
        tests = [np.isin(patients, fold["patient_id"].to_numpy()) for fold in tested]
        theirs = np.mean([balanced_accuracy_score(y[test], baseline(~test, test)) for test in tests])
        yield agreement(f"`{protocol}` on IDC, balanced accuracy", ours, name, theirs, goal)


def her2st(store, folder):
    store.probe(cohort="her2st", label="expression", models=MODEL, protocol="ridge", out=folder / "ridge")
    scores = oracles.her2st_scores(store, "her2st", MODEL, HER2ST, folder / "ridge")
    ours, theirs = max(scores, key=lambda pair: abs(pair[0] - pair[1]))
    yield agreement("`ridge` on her2st, Pearson r of the fold that agrees least", ours, "scikit-learn", theirs, 0.001)


def patch_ingest(folder, patches=256):
    with tarfile.open(IDC) as tar:
        tar.extractall(folder / "idc", tar.getmembers()[:patches], filter="data")

    def load():
        return timm.create_model("vit_small_patch16_224.dino", pretrained=True, num_classes=0).eval()

    def forward(batch_size, tiles=patches):
        with torch.inference_mode():
            for batch in torch.zeros(tiles, 3, 224, 224).add_(0.5).split(batch_size):
                network(batch)

    def ingest():
        store = tilebank.open(tempfile.mkdtemp(dir=folder), create=True)
        store.ingest_patches(folder / "idc", cohort="idc", models=MODEL, pattern=BY_PATIENT, precision="float32")

    network = load()
    trials = race({size: lambda size=size: forward(size, 16) for size in (2, 4, 16)}, 1, cpu_time)
    seconds = race({"ours": ingest, "bare": lambda: forward(min(trials, key=trials.get))}, 1, cpu_time)
    work = "Patch ingest, loading the model included"
    yield speedup(work, seconds["ours"], "forward pass", seconds["bare"], 0.9, amount=patches, unit="patches/CPU s")


def run():
    with tempfile.TemporaryDirectory(dir=SCRATCH) as name:
        store = real_store()
        yield from idc(store, Path(name))
        yield from her2st(store, Path(name))
        yield from patch_ingest(Path(name))
    yield probe_races.logistic(8000, 512, 2)
