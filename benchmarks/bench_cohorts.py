"""Training whole cohorts, against release 0.2.0

Whole commands in fresh processes, from start-up to the finished run folder or report, timed once each on one store. The
network is `abmil`, in five folds. The real cohorts are HIPT's vectors of TCGA: lung (862 patients, LUAD or LUSC) and
breast (837, IDC or ILC), with about 40 vectors of 192 numbers a patient. Each release has its own defaults. The
synthetic slides are trained for four epochs on both sides. AUROCs are the means of five seeds.
"""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl

import tilebank
from benchmarks.harness import DATA, HAS_BFLOAT16, ROOT, SCRATCH, Figure, into_cache, speedup

RELEASE = "d7e2bc5"
FOLDER = SCRATCH / "cohorts"
SEEDS, SLIDES, EPOCHS = 5, 200, 4
COHORTS = {"lung": ["--cohort", "lung"], "breast": ["--cohort", "brca", "--where", "oncotree_code in ('IDC', 'ILC')"]}
GENES = "TP53", "TTN", "MUC16", "CSMD3", "RYR2", "LRP1B", "USH2A", "ZFHX4", "SPTA1", "XIRP2"


def made(path, make):
    """A path that `make` fills once."""
    if not path.exists():
        shutil.rmtree(part := path.with_suffix(".tmp"), ignore_errors=True)
        part.parent.mkdir(parents=True, exist_ok=True)
        make(part)
        part.rename(path)
    return path


def extract_release(folder):
    folder.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE, "tilebank"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def command(tree, *words, **variables):
    """Run a command of the tilebank in that folder, and return its seconds."""
    start, line = time.perf_counter(), [sys.executable, "-m", "tilebank", *map(str, words)]
    done = subprocess.run(
        line, cwd=tree, env=os.environ | variables | {"PYTHONPATH": str(tree)}, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - start


def timed(tree, *words):
    shutil.rmtree(FOLDER / "out", ignore_errors=True)
    return command(tree, *words, "--out", FOLDER / "out")


def auroc(run):
    return pl.read_csv(run / "summary.csv").filter(metric="auroc")["mean"].item()


def real_store():
    def make(path):
        for name in "lung", "brca":
            command(ROOT, "import", path, DATA / f"tcga/{name}_vectors.tar.gz", "--cohort", name, "--model", "v")
            command(ROOT, "labels", path, DATA / f"tcga/tcga_{name}_subset.csv.zip", "--cohort", name)

    return made(FOLDER / "tcga.bank", make)


def synthetic_store(path):
    random, store = np.random.default_rng(0), tilebank.open(path, create=True)
    pool, ids = random.standard_normal((24000, 1024), np.float32).astype(np.float16), [f"p{n}" for n in range(SLIDES)]
    with store.batch():
        for name, (start, tiles) in zip(ids, random.integers(3000, 12001, (SLIDES, 2)), strict=True):
            store.add(cohort="c", patient_id=name, slide_id=name, model="m", vectors=pool[start : start + tiles])
    store.add_labels(pl.DataFrame({"patient_id": ids, "kind": ["a", "b"] * (SLIDES // 2)}), cohort="c")


def subtypes(release, store, name):
    train = "train", store, *COHORTS[name], "--label", "oncotree_code", "--model", "v", "--aggregator", "abmil"
    seconds, ours, released = {}, [], []
    for tree, aurocs in (release, released), (ROOT, ours):
        seconds[tree] = timed(tree, *train)
        aurocs.append(auroc(FOLDER / "out"))
    yield speedup(f"the {name} cohort", seconds[ROOT], "0.2.0", seconds[release], 5)

    def of_seed(tree, seed):
        out = FOLDER / f"{name}-{seed}"
        shutil.rmtree(out, ignore_errors=True)
        command(tree, *train, "--seed", seed, "--out", out, OMP_NUM_THREADS="1")
        return auroc(out)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for tree, aurocs in (release, released), (ROOT, ours):
            aurocs += threads.map(partial(of_seed, tree), range(1, SEEDS))
    gap, baseline = np.mean(ours) - np.mean(released), f"0.2.0: {np.mean(released):.4f}"
    yield Figure("its AUROC", f"{np.mean(ours):.4f}", baseline, f"{gap:+.4f}", "-0.003", bool(gap >= -0.003))


def large_slides(release):
    store = made(FOLDER / f"synthetic-{SLIDES}.bank", synthetic_store)
    train = "train", store, "--cohort", "c", "--label", "kind", "--model", "m", "--aggregator", "abmil"
    seconds = []
    for tree in release, ROOT:
        into_cache((store / "files").iterdir())
        seconds.append(timed(tree, *train, "--epochs", EPOCHS, "--patience", EPOCHS))
    work = f"{SLIDES} synthetic slides of 3,000 to 12,000 tiles x 1,024"
    return speedup(work, seconds[1], "0.2.0", seconds[0], 3 if HAS_BFLOAT16 else 1.5)


def mutations(release, store):
    tasks = (f'[[task]]\nname = "{gene}"\ncohort = "lung"\nlabel = "{gene}_mut"\n' for gene in GENES)
    (study := FOLDER / "mutations.toml").write_text('models = ["v"]\naggregators = ["abmil"]\n' + "".join(tasks))
    theirs, ours = (timed(tree, "benchmark", store, study) for tree in (release, ROOT))
    return speedup(f"a study of {len(GENES)} mutations on the lung cohort", ours, "0.2.0", theirs, 8)


def run():
    release = made(FOLDER / "release", extract_release)
    for tree in release, ROOT:  # neither side is timed while Python compiles it
        subprocess.run([sys.executable, "-m", "compileall", "-q", tree / "tilebank"], check=True)
    store = real_store()
    for name in COHORTS:
        yield from subtypes(release, store, name)
    yield large_slides(release)
    yield mutations(release, store)
