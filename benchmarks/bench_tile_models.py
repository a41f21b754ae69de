"""Tile models

2 million synthetic float16 vectors x 1,024 on 200 slides: 24 tissue types of unequal shares with a decaying spectrum,
plus a shift for each slide and noise in every dimension. Both sides are commands, timed from start to end with their
files in the page cache. The baselines read an HDF5 file a slide, as float32.

The probe has three classes, and learned from 20 other slides with the default five seeds of five folds. `predict`
stores the mean of those 25 classifiers. The baseline applies just one `LogisticRegression`, and writes a CSV a slide
with pandas. `MiniBatchKMeans` starts on tiles of all slides, takes one pass of `partial_fit` in batches of 1,024, and a
second pass to assign. Inertia is a tile's squared distance to the mean of its cluster, averaged over all tiles.
"""

import os
import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np

import tilebank
from benchmarks.harness import SCRATCH, Figure, into_cache, race, speedup

SLIDES = int(os.environ.get("TILEBANK_BENCH_SLIDES", 200))
TILES, DIM, TYPES, K = 10_000, 1024, 24, 16
TRAINING_SLIDES, TRAINING_TILES = 20, 100
FOLDER = SCRATCH / f"tile-models-{SLIDES}"

SCORE = """
import pathlib, pickle, sys
import h5py, pandas
folder = pathlib.Path(sys.argv[1])
model = pickle.loads((folder / "classifier.pickle").read_bytes())
for path in sorted(folder.glob("h5/*.h5")):
    with h5py.File(path) as file:
        vectors, xy = file["features"][:].astype("f4"), file["coords"][:]
    scores = model.predict_proba(vectors)
    table = pandas.DataFrame(scores, columns=model.classes_)
    table = table.assign(x=xy[:, 0], y=xy[:, 1], tissue=model.classes_[scores.argmax(1)])
    table.to_csv(folder / "out" / f"{path.stem}.csv", index=False)
"""
CLUSTER = """
import pathlib, sys
import h5py, numpy
from sklearn.cluster import MiniBatchKMeans
folder = pathlib.Path(sys.argv[1])
paths = sorted(folder.glob("h5/*.h5"))
def read(path, rows=slice(None)):
    with h5py.File(path) as file:
        return file["features"][rows].astype("f4")
model = MiniBatchKMeans(int(sys.argv[2]), random_state=0, compute_labels=False, reassignment_ratio=0)
model.partial_fit(numpy.concatenate([read(path, slice(1 + 3072 // len(paths))) for path in paths]))
for path in paths:
    vectors = read(path)
    for start in range(0, len(vectors), 1024):
        model.partial_fit(vectors[start : start + 1024])
for path in paths:
    numpy.save(folder / "out" / path.stem, model.predict(read(path)))
"""
# A child's peak counts its parent's memory at the fork, so a small process stands between.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def drawn_slides(first, slides, tiles):
    """Each slide's vectors, positions and three classes of tissue."""
    shared = np.random.default_rng(0)
    basis = shared.standard_normal((96, DIM), "f4") * np.arange(1, 97, dtype="f4")[:, None] ** -0.5
    types, noise = shared.standard_normal((TYPES, 96), "f4"), shared.standard_normal((4 * tiles, DIM), "f4")
    xy = np.stack(np.divmod(np.arange(tiles), 100)[::-1], axis=1) * 256.0
    for number in range(first, first + slides):
        own = np.random.default_rng([1, number])
        mix = own.choice(TYPES, tiles, p=own.dirichlet(np.linspace(0.1, 1, TYPES)))
        latent = types[mix] + 0.4 * own.standard_normal(96, "f4") + 0.7 * own.standard_normal((tiles, 96), "f4")
        vectors = latent @ basis + 0.5 * noise[own.choice(len(noise), tiles)]
        yield f"s{number:03}", vectors.astype("f2"), xy, np.array(["fat", "stroma", "tumour"])[mix % 3]


def build():
    from sklearn.linear_model import LogisticRegression

    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "h5").mkdir(parents=True)
    store = tilebank.open(FOLDER / "clean.bank", create=True)
    training = list(drawn_slides(SLIDES, TRAINING_SLIDES, TRAINING_TILES))
    with store.batch():
        for name, vectors, xy, classes in training:
            ids = {"cohort": "annotated", "patient_id": name, "slide_id": name}
            store.add(**ids, model="m", vectors=vectors, xy=xy, tile_um=256, tile_labels={"region": classes})
        for name, vectors, xy, _ in drawn_slides(0, SLIDES, TILES):
            store.add(cohort="c", patient_id=name, slide_id=name, model="m", vectors=vectors, xy=xy, tile_um=256)
            with h5py.File(FOLDER / "h5" / f"{name}.h5", "w") as file:
                file["features"], file["coords"] = vectors, xy.astype(int)
    store.probe(cohort="annotated", label="region", models="m", out=FOLDER / "run")
    x, y = (np.concatenate([slide[part] for slide in training]) for part in (1, 3))
    (FOLDER / "classifier.pickle").write_bytes(pickle.dumps(LogisticRegression(C=0.01).fit(x.astype("f4"), y)))


def against(baseline, *arguments):
    """Race a script and a command. Returns their seconds, and the command's peak memory in GB."""
    peaks = []

    def peak_of(*command):
        done = subprocess.run([sys.executable, "-c", PEAK, sys.executable, *map(str, command)], capture_output=True)
        assert not done.returncode, done.stderr.decode()
        return int(done.stdout) / 1e9

    def reset():
        """Each turn gets a store without the column, whose data files are links to the clean store's."""
        shutil.rmtree(FOLDER / "study.bank", ignore_errors=True)
        shutil.copytree(FOLDER / "clean.bank", FOLDER / "study.bank", copy_function=link_data)
        (FOLDER / "out").mkdir(exist_ok=True)
        into_cache([*FOLDER.glob("h5/*"), *FOLDER.glob("study.bank/**/files/*")])

    runners = {
        "theirs": lambda: peak_of("-c", baseline, FOLDER, K),
        "ours": lambda: peaks.append(peak_of("-m", "tilebank", *arguments)),
    }
    seconds = race(runners, before=reset)
    return seconds["ours"], seconds["theirs"], max(peaks)


def link_data(source, target):
    return (os.link if os.path.getsize(source) > 1 << 20 else shutil.copy2)(source, target)  # noqa: PTH202


def inertias(*assignments):
    """Each assignment's inertia for a tile. An assignment has a row of cluster numbers for each slide."""
    sums, squares = np.zeros((len(assignments), K, DIM)), 0.0
    for number, path in enumerate(sorted(FOLDER.glob("h5/*.h5"))):
        with h5py.File(path) as file:
            vectors = file["features"][:].astype("f4")
        squares += np.einsum("ij,ij->i", vectors, vectors).sum(dtype=float)
        for own, clusters in zip(sums, assignments, strict=True):
            own += np.eye(K, dtype="f4")[clusters[number]].T @ vectors
    sizes = np.array([np.bincount(clusters.ravel(), minlength=K) for clusters in assignments]).clip(1)
    return (squares - (np.square(sums).sum(2) / sizes).sum(1)) / (SLIDES * TILES)


def run():
    if not (FOLDER / "classifier.pickle").exists():
        build()
    store, size = FOLDER / "study.bank", f"{SLIDES * TILES:,} tiles x {DIM:,}"

    ours, theirs, peak = against(SCORE, "predict", FOLDER / "run", store, "--cohort", "c", "--column", "tissue")
    assert tilebank.open(store).sql("select count(tissue_tumour) from tiles").item() == SLIDES * TILES
    yield speedup(f"score and store {size}", ours, "h5py and scikit-learn", theirs, 3)
    yield Figure("its peak memory", f"{peak:.2f} GB", goal="under 1 GB", met=peak < 1)

    options = ["--model", "m", "--cohort", "c", "--column", "kind", "-k", K, "--sheet", FOLDER / "out" / "kind.png"]
    ours, theirs, peak = against(CLUSTER, "cluster", store, *options)
    yield speedup(f"cluster {size}, k = {K}", ours, "MiniBatchKMeans over h5py", theirs, 3)
    yield Figure("its peak memory", f"{peak:.2f} GB", goal="under 1.5 GB", met=peak < 1.5)
    found = tilebank.open(store).sql("select kind from tiles where cohort = 'c' order by slide_id, y, x")["kind"]
    baseline = np.array([np.load(path) for path in sorted(FOLDER.glob("out/*.npy"))])
    own, other = inertias(found.to_numpy().reshape(SLIDES, TILES), baseline).tolist()
    yield Figure(
        "its inertia", f"{own:,.1f}", f"MiniBatchKMeans: {other:,.1f}", f"{own / other:.3f}", "1", own <= other
    )
