"""A study's report

`tilebank report` on synthetic run folders in the shape of the benchmark paper's study: its 31 tasks, cohorts of
about its sizes, 19 models and 5 folds. The time is the whole command's: start, every analysis, figure and table.
The larger study adds three concatenations, ABMIL and three smaller cohorts. Heatmaps need a store, and are left out.
The single run is ABMIL on 60 synthetic slides of 5,000 tiles x 384, with its heatmaps.
"""

import shutil
import subprocess
import sys
import time
from dataclasses import asdict
from itertools import product

import numpy as np
import polars as pl
from scipy.special import softmax

import tilebank
from benchmarks.harness import SCRATCH, Figure, cpu_time
from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.presets import preset
from tilebank.evaluate.runs import folders
from tilebank.evaluate.study.spec import read_study
from tilebank.models.architecture import recorded

PATIENTS = {"dachs": 2448, "ieo": 451, "bern": 307, "kiel": 320, "tcga_brca": 1041, "tcga_crc": 558, "tcga_stad": 326}
PATIENTS |= {"tcga_luad": 461, "tcga_luad+tcga_lusc": 923, "cptac_luad+cptac_lusc": 214}  # other cohorts have 110


def write_run(folder, task, model, skill):
    """Scores are the label's signal, plus noise of the patient, of the model and of the fold."""
    classes = ["diffuse", "intestinal", "mixed"] if "Lauren" in task.name else ["negative", "positive"]
    ease = np.random.default_rng(list(task.name.encode())).uniform(0.2, 1.6)
    own, parts, metrics, cohorts = np.random.default_rng(list(f"{task.name}{model}{skill}".encode())), [], [], {}
    for name in task.cohort, *task.test:
        shared, size, members = np.random.default_rng(list(name.encode())), PATIENTS.get(name, 110), name.split("+")
        truth = shared.choice(len(classes), size, p=[0.7, 0.3] if len(classes) == 2 else None)
        logits = ease * skill * np.eye(len(classes))[truth] + 0.6 * shared.standard_normal((size, len(classes)))
        logits += 0.5 * own.standard_normal(logits.shape)
        ids = pl.DataFrame({"cohort": members[0], "patient_id": [f"{name[:4].upper()}-{n:04}" for n in range(size)]})
        for fold in range(5):
            rows = np.arange(fold, size, 5) if name == task.cohort else np.arange(size)
            p = softmax(logits[rows] + 0.4 * own.standard_normal((len(rows), len(classes))), axis=1)
            metrics.append((name, fold, *Classes(tuple(classes)).metrics(truth[rows], p).values()))
            columns = {f"p_{label}": p[:, number] for number, label in enumerate(classes)}
            parts.append(ids[rows].with_columns(fold=fold, label=pl.Series(classes)[truth[rows]], **columns))
        counts = {"patients": size, "slides": size, "left_out": {"no label": 12}, "members": members}
        counts |= {"classes": dict(zip(classes, np.bincount(truth).tolist(), strict=True))}
        cohorts[name] = counts | {"role": "train" if name == task.cohort else "test"}
    folder.mkdir(parents=True)
    names = ["cohort", "fold", "auroc", "auprc", "balanced_accuracy", "f1"]
    pl.DataFrame(metrics, names, orient="row").write_csv(folder / "metrics.csv")
    (folder / "left_out.csv").write_text("cohort,patient_id,slide_id,reason\n")
    pl.concat(parts).write_csv(folder / "predictions.csv")
    record = {"format": 1, "kind": "train", "complete": True, "task": "classification", "classes": classes}
    record |= {
        "positive": classes[1] if len(classes) == 2 else None,
        "cohorts": cohorts,
        "tiling": {"name": "synthetic"},
    }
    record |= {"models": {model: {"dim": 768}}, "training": recorded(preset("stamp"))}
    finish(folder, record | {"settings": {"cohort": task.cohort, "label": task.label, "seed": 0}})


def finish(folder, record):
    hashes = {path.name: folders.content_hash(path.read_bytes()) for path in folder.glob("*.csv")}
    folders.write_record(folder, record | {"files": hashes, "marker": "finished-0"})
    (folder / "finished-0").touch()


def write_weaker_run(folder, main, share, size):
    """Of a smaller cohort, the report reads only the metrics."""
    folder.mkdir(parents=True)
    if size is None:
        shutil.copy(main / "predictions.csv", folder)
    metrics = pl.read_csv(main / "metrics.csv")
    metrics.with_columns((pl.col(pl.Float64) - 0.5) * share + 0.5).write_csv(folder / "metrics.csv")
    finish(folder, folders.read_record(main))


def write_study(folder, whole):
    study, cells = read_study("benchmark-paper", [])[0], []
    models = [model for model in study.task[0].models if whole or "+" not in model]
    skills = dict(zip(models, np.random.default_rng(1).uniform(0.6, 1.1, len(models)), strict=True))
    random = np.random.default_rng(2)
    variants = product(["transformer", "abmil"], [None, 75, 150, 300]) if whole else [("transformer", None)]
    for (method, size), task, model in product(variants, study.task, models):
        cell = {"task": task.name, "model": model, "stored": model, "tokens": "", "command": "train", "method": method}
        cells.append(
            cell | {"patients": size, "cohorts": task.test, "folder": f"runs/{len(cells)}", "marker": "finished-0"}
        )
        path, main = folder / cells[-1]["folder"], folder / f"runs/{(len(cells) - 1) % (len(study.task) * len(models))}"
        if path == main:
            write_run(path, task, model, skills[model] + 0.2 * ("+" in model))
        else:
            write_weaker_run(path, main, ((size or 500) / 500) ** random.uniform(0.1, 0.4), size)
    tasks = [asdict(task) | {"method": ["train", "transformer"]} for task in study.task]
    shares = {model: {"share": {"CRC": 0.05 * n, "BRCA": 0.3 / n}} for n, model in enumerate(models[:6], 1)}
    record = {"format": 1, "kind": "study", "tilebank": "0.1.0", "title": "A synthetic study", "tasks": tasks}
    record |= {"store": {"location": "none", "uuid": "none", "version": 1}, "averages": study.averages}
    folders.write_record(folder, record | {"facts": shares, "left_out": {}, "notes": [], "cells": cells})


def write_single_run(folder):
    store, random = tilebank.open(folder / "store", create=True), np.random.default_rng(0)
    xy = 256.0 * np.indices((100, 50)).reshape(2, -1).T
    with store.batch():
        for number in range(60):
            vectors = random.standard_normal((len(xy), 384), np.float32) + 0.01 * (number % 2)
            ids = {"patient_id": f"TCGA-A{number % 3}-{number:04}", "slide_id": f"{number}"}
            store.add(cohort="c", **ids, model="m", vectors=vectors.astype(np.float16), xy=xy, tile_um=256)
    store.derive_label("kind", "cast(slide_id as int) % 2", cohort="c")
    store.train(cohort="c", label="kind", model="m", aggregator="abmil", epochs=1, out=folder / "run")


def timed(work, folder, goal=None):
    start, cpu = time.perf_counter(), cpu_time()
    subprocess.run([sys.executable, "-m", "tilebank", "report", folder], check=True, capture_output=True)
    seconds, size = time.perf_counter() - start, (folder / "report.html").stat().st_size / 1e6
    found = f"{seconds:.1f} s ({cpu_time() - cpu:.1f} s of CPU), {size:.1f} MB"
    return Figure(work, found, goal=f"under {goal} s", met=seconds < goal) if goal else Figure(work, found)


def run():
    for whole, work in (False, "31 tasks x 19 models x 5 folds"), (True, "31 x 22 x 2 methods x 4 sizes x 5 folds"):
        folder = SCRATCH / f"study-{'whole' if whole else 'main'}"
        if not (folder / "run.json").exists():
            write_study(folder, whole)
        yield timed(work, folder, None if whole else 30)
    shutil.rmtree(folder := SCRATCH / "single-run", ignore_errors=True)
    write_single_run(folder)
    yield timed("one run, with heatmaps", folder / "run", 5)
