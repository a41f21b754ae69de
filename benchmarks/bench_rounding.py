"""Encoding in int8.

All with DINOv2-S's real weights. `tilebank ingest` runs with default settings on a mosaic of real H&E, start-up,
reading and checks included. Its baseline is only eager timm's forward pass, on the same cores, at the rate of 64 tiles.
Then the IDC patches and the her2st spots are ingested in int8 and in float32. scikit-learn fits a logistic probe on
IDC, over five folds of patients, and a ridge regression from each her2st section to the other's 50 most variable genes.
Each row shows the pairing of training and test vectors that is furthest from float32 on both sides.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tilebank
from benchmarks.bench_encoders import encoder_and_peer, real_tiles
from benchmarks.bench_probes import BY_PATIENT, HER2ST, IDC, agreement
from benchmarks.encoder_race import PEER_BATCH, peer_loop
from benchmarks.harness import HAS_VNNI, SCRATCH, Figure, race, speedup
from benchmarks.mosaics import mosaic
from tilebank.api import Store

MODEL = "dinov2_vits14"
PRECISIONS = ("float32", "int8")
SECTIONS = {"BT10737_D2_HE": "B4", "5714_HE_BT_C2": "C2"}


def whole_ingests(folder: Path) -> Iterator[Figure]:
    encoder, model = encoder_and_peer(MODEL)
    peers = peer_loop(model, encoder, real_tiles(PEER_BATCH), "cpu")
    peers(4)
    seconds_per_tile = race({"peers": peers}, repeats=1)["peers"] / PEER_BATCH
    for across, goal in ((51, 3 if HAS_VNNI else None), (23, None)):
        slide, store = mosaic(256 / 224, 224 * across), folder / f"{across}.bank"
        start = time.perf_counter()
        command = [sys.executable, "-m", "tilebank", "ingest", store, slide, "--cohort", "c", "--model", MODEL]
        subprocess.run(command, check=True, capture_output=True)
        seconds = time.perf_counter() - start
        tiles = len(tilebank.open(store).cohort("c").tiles(MODEL).vectors)
        yield speedup(f"`ingest` of {tiles:,} tiles", seconds, "eager timm", tiles * seconds_per_tile, goal)


def furthest(work: str, score: Callable[[np.ndarray, np.ndarray], float], vectors: dict[str, np.ndarray]) -> Figure:
    scores = {pair: score(*(vectors[side] for side in pair)) for pair in itertools.product(PRECISIONS, repeat=2)}
    exact = scores.pop(("float32", "float32"))
    (train, test), worst = max(scores.items(), key=lambda item: abs(item[1] - exact))
    return agreement(f"{work}, trained on {train} and scored on {test}", worst, "float32", exact, 0.003)


def neighbours(work: str, vectors: dict[str, np.ndarray]) -> Figure:
    exact, rounded = (
        NearestNeighbors(n_neighbors=10, metric="cosine").fit(vectors[precision]).kneighbors()[1]
        for precision in PRECISIONS
    )
    kept = np.mean([np.isin(ours, theirs) for ours, theirs in zip(rounded, exact, strict=True)])
    units = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in vectors.values()]
    cosine = np.multiply(*units).sum(1).mean()
    title = f"{work}, ten nearest neighbours (mean cosine {cosine:.5f})"
    return Figure(title, f"{kept:.1%} the same", goal="95%", met=bool(kept >= 0.95))


def stored(store: Store, cohort: str, column: str) -> tuple[dict[str, np.ndarray], pl.DataFrame]:
    matrices = {precision: store.cohort(cohort).tiles(f"in_{precision}", [column]) for precision in PRECISIONS}
    assert matrices["int8"].frame.equals(matrices["float32"].frame)
    return {name: matrix.vectors.astype(float) for name, matrix in matrices.items()}, matrices["int8"].frame


def idc(store: Store) -> Iterator[Figure]:
    for precision in PRECISIONS:
        model = f"in_{precision}={MODEL}"
        store.ingest_patches(IDC, cohort="idc", models=model, pattern=BY_PATIENT, precision=precision)
    vectors, frame = stored(store, "idc", "label")
    y = frame["label"].cast(int).to_numpy()

    def auroc(seen: np.ndarray, unseen: np.ndarray) -> float:
        scores = []
        for train, test in GroupKFold(5).split(y, groups=frame["patient_id"]):
            probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
            scores.append(roc_auc_score(y[test], probe.fit(seen[train], y[train]).decision_function(unseen[test])))
        return float(np.mean(scores))

    yield furthest("IDC, AUROC", auroc, vectors)
    yield neighbours("IDC", vectors)


def her2st(store: Store) -> Iterator[Figure]:
    images, spots = sorted(HER2ST.glob("*/*.jpg")), sorted(HER2ST.glob("*/*_selection.tsv"))
    for precision in PRECISIONS:
        model = f"in_{precision}={MODEL}"
        store.ingest_spots(images, spots=spots, cohort="her2st", models=model, mpp=0.69, precision=precision)
    vectors, frame = stored(store, "her2st", "spot")
    tables = [
        pl.read_csv(HER2ST / name / f"{name}.tsv.gz", separator="\t")
        .rename({"": "spot"})
        .with_columns(slide_id=pl.lit(slide))
        for slide, name in SECTIONS.items()
    ]
    genes = sorted(set(tables[0].columns) & set(tables[1].columns) - {"spot", "slide_id"})
    counts = pl.concat([table.select("slide_id", "spot", *genes) for table in tables])
    keys = frame.select("slide_id", "spot")
    y = np.log1p(keys.join(counts, on=keys.columns, how="left", maintain_order="left").select(genes).to_numpy())
    y = y[:, np.argsort(-y.var(0))[:50]]

    def pearson(seen: np.ndarray, unseen: np.ndarray) -> float:
        scores = []
        for slide in SECTIONS:
            test = (frame["slide_id"] == slide).to_numpy()
            probe = make_pipeline(StandardScaler(), PCA(64, svd_solver="full"), Ridge(100))
            predicted = probe.fit(seen[~test], y[~test]).predict(unseen[test])
            scores += [np.corrcoef(*pair)[0, 1] for pair in zip(predicted.T, y[test].T, strict=True)]
        return float(np.nanmean(scores))

    yield furthest("her2st, Pearson r", pearson, vectors)
    yield neighbours("her2st", vectors)


def run() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        yield from whole_ingests(Path(folder))
        store = tilebank.open(Path(folder) / "both.bank", create=True)
        yield from idc(store)
        yield from her2st(store)
