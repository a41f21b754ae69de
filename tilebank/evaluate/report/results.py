"""A study's folder as tables. A single run is read as a study of one task."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import InputError, listing
from tilebank.evaluate.estimates import Estimate, People, people_of, rows_by_fold
from tilebank.evaluate.experiment import targets
from tilebank.evaluate.experiment.samples import SAMPLE_KEYS
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.objectives import Objective
from tilebank.evaluate.runs import folders, local_paths
from tilebank.evaluate.runs.opening import finished_run, run_of
from tilebank.evaluate.runs.probe_run import ProbeRun
from tilebank.evaluate.runs.run_folder import RunFolder
from tilebank.evaluate.runs.training_run import Run
from tilebank.names import split_names

SCHEMA: dict[str, Any] = dict.fromkeys(("task", "kind", "cancer", "model", "tokens", "method", "metric"), pl.String)
SCHEMA |= dict.fromkeys(("cell", "size", "seed", "fold"), pl.Int64) | dict.fromkeys(("score", *METRICS), pl.Float64)
CHECKS: dict[str, Any] = dict.fromkeys(("low", "high", "site_alone", "within_sites"), pl.Float64)
Record = dict[str, Any]


@dataclass(frozen=True)
class Predictions:
    """One model's predictions for one cohort: a row for each sample, seed and fold, in that order."""

    rows: pl.DataFrame
    objective: Objective

    @cached_property
    def keys(self) -> list[str]:
        return [name for name in SAMPLE_KEYS if name in self.rows]

    @cached_property
    def starts(self) -> NDArray:
        """The first row of each sample."""
        return np.flatnonzero(np.diff(self.rows.select(pl.struct(self.keys).rle_id()).to_series(), prepend=-1))

    @cached_property
    def samples(self) -> pl.DataFrame:
        """One row for each sample."""
        return self.rows[self.starts]

    @cached_property
    def truth(self) -> NDArray:
        return targets.encode(self.samples, self.objective)

    @cached_property
    def scores(self) -> NDArray:
        return targets.predicted(self.rows, self.objective)

    def averaged(self, values: NDArray) -> NDArray:
        """Average a value of each row over the rows of each sample."""
        return np.add.reduceat(values, self.starts) / np.diff(self.starts, append=len(values))[:, None]

    @cached_property
    def mean(self) -> NDArray:
        """Each sample's scores, averaged over its seeds and folds."""
        return self.averaged(self.scores)

    @cached_property
    def votes(self) -> NDArray:
        """The class that most folds give each sample. A tie goes to the higher mean probability."""
        return (self.averaged(np.eye(self.scores.shape[1])[self.scores.argmax(1)]) + 1e-6 * self.mean).argmax(1)

    def by_fold(self) -> list[tuple[NDArray, NDArray]]:
        """The truth and the scores of each seed and fold."""
        return [(self.truth[samples], scores) for samples, scores in self.folds]

    @cached_property
    def folds(self) -> list[tuple[NDArray, NDArray]]:
        """The numbers and the scores of each seed and fold's samples."""
        sample = np.repeat(np.arange(len(self.starts)), np.diff(self.starts, append=len(self.rows)))
        return [(sample[rows], self.scores[rows]) for rows in rows_by_fold(self.rows)]

    @cached_property
    def people(self) -> People:
        return people_of(self.samples)

    def estimate(self, metric: str) -> Estimate:
        score = self.objective.score
        return Estimate.of_folds(metric, [(self.people[at], score(metric, self.truth[at], p)) for at, p in self.folds])

    @classmethod
    def average(cls, members: list[Self]) -> Self:
        """Average several models' scores, fold by fold. The members must have the same rows."""
        first = members[0]
        scores = np.mean([each.scores for each in members], axis=0)
        return replace(first, rows=first.rows.with_columns(**dict(zip(first.objective.columns, scores.T, strict=True))))


def paired(models: dict[str, Predictions]) -> dict[str, Predictions]:
    """Cut each model's predictions to the rows that all have. The result is empty if they have none in common."""
    first, *others = models.values()
    keys = [*first.keys, "seed", "fold"]
    if any((each.keys, each.objective) != (first.keys, first.objective) for each in others):
        return {}
    if all(each.rows[keys].equals(first.rows[keys]) for each in others):
        return models
    everywhere = pl.concat(each.rows[keys] for each in models.values()).filter(pl.len().over(keys) == len(models))
    kept = {n: each.rows.join(everywhere, on=keys, how="semi", maintain_order="left") for n, each in models.items()}
    return {name: replace(first, rows=rows) for name, rows in kept.items() if len(rows)}


@dataclass(frozen=True)
class Results:
    """The scores and predictions of a study. A `task` here is one task of the study file, scored on one cohort."""

    folder: Path
    record: Record
    cells: list[Record]  # those that are finished
    _estimates: dict[tuple[str, int], Estimate] = field(default_factory=dict, init=False)
    _sites: dict[int, pl.DataFrame | None] = field(default_factory=dict, init=False)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read the folder of a study, or of one `train` or `probe` run."""
        record = folders.read_record(folder)
        if record["kind"] != "study":
            run = run_of(folder, record)
            record = _as_study_of_labels(run) if isinstance(run, Run) and run.record.get("labels") else _as_study(run)
        if outside := [c["folder"] for c in record["cells"] if Path(c["folder"]).anchor or ".." in c["folder"]]:
            raise InputError(f"{folder / folders.RECORD} is damaged: {outside[0]} lies outside the study.")
        if not (cells := [cell for cell in record["cells"] if (folder / cell["folder"] / cell["marker"]).exists()]):
            raise InputError(f"No run in {folder} has finished. Repeat its `benchmark` command.")
        texts = {name: record[name] for name in ("left_out", "notes")}  # an older folder's may hold paths
        return cls(folder, record | local_paths.shortened(texts), cells)

    @cached_property
    def tasks(self) -> dict[str, Record]:
        """Each task's entry in the study's record, with the cohort that is `scored`."""
        pairs = ((cell["task"], cohort) for cell in self.cells for cohort in cell["cohorts"])
        return {self._name(task, cohort): self._entries[task] | {"scored": cohort} for task, cohort in pairs}

    @cached_property
    def _entries(self) -> dict[str, Record]:
        return {task["name"]: task for task in self.record["tasks"]}

    def _name(self, task: str, cohort: str) -> str:
        return task if self._entries[task]["cohort"] == cohort else f"{task} ({cohort})"

    @cached_property
    def folds(self) -> pl.DataFrame:
        """Every metric of every fold. `size` is the patients drawn, or a probe's samples of each class."""
        rows = []
        for number, cell in enumerate(self.cells):
            for row in self.run(number).table("metrics.csv").iter_rows(named=True):
                cohort = row.get("cohort", cell["cohorts"][0])
                if cohort in cell["cohorts"] and row.get("model", cell["stored"]) == cell["stored"]:
                    name = self._name(cell["task"], cohort)
                    task = self.tasks[name]
                    usual = "auroc" if task["method"][0] == "train" else "balanced_accuracy"
                    metric = next(m for m in (task["metric"], usual, "pearson", "c_index") if m in row)
                    method = _method_name(cell["command"], cell["method"])
                    own = {"task": name, "method": method, "metric": metric, "score": row[metric], "cell": number}
                    rows.append(task | row | cell | own | {"size": cell["patients"] or row.get("shots")})
        return pl.DataFrame([[row.get(name) for name in SCHEMA] for row in rows], SCHEMA, orient="row")

    @cached_property
    def scores(self) -> pl.DataFrame:
        """The means over folds and seeds."""
        keys = "task", "kind", "cancer", "model", "tokens", "method", "size", "metric", "cell"
        score = pl.col("score")
        others = [name for name in METRICS if self.folds[name].count()]
        return self.folds.group_by(keys, maintain_order=True).agg(
            score.mean(), score.std().alias("sd"), score.count().alias("folds"), pl.col(others).mean()
        )

    @cached_property
    def better(self) -> pl.DataFrame:
        """The rows of `scores`, keeping of the class token and CLS+mean the one that scored higher."""
        ranked = self.scores.with_row_index().sort("score", descending=True, nulls_last=True, maintain_order=True)
        return ranked.unique(["task", "model", "method", "size"], keep="first").sort("index").drop("index")

    def public(self, name: str = "scores") -> pl.DataFrame:
        """The table `scores` or `folds`, as users get it."""
        frame = getattr(self, name)
        if name == "scores":
            frame = frame.hstack(pl.DataFrame(list(map(self._checks, frame.to_dicts())), CHECKS, orient="row"))
        return frame.drop("cell").fill_nan(None).with_columns(pl.col(pl.String).replace("", None))

    def _checks(self, score: Record) -> list[float | None]:
        """A row's `CHECKS`, if it was trained on everyone."""
        if score["size"] is not None:
            return [None] * len(CHECKS)
        rows = self.sites(score["cell"], self.tasks[score["task"]]["scored"])
        by_site = rows["site_alone", "within_sites"].row(0) if rows is not None and len(rows) else (None, None)
        return [*self.estimate(score).interval, *by_site]

    def estimate(self, score: Record, predictions: Predictions | None = None) -> Estimate:
        """A row of `scores`, with what its interval and tests need. Its `predictions` may be at hand already."""
        task, cell = key = score["task"], score["cell"]
        if key not in self._estimates:
            mean = np.nan if score["score"] is None else score["score"]
            if score["size"] is not None:  # of an unfinished study
                return Estimate.without_interval(mean)
            if predictions := predictions or self.predictions(cell, self.tasks[task]["scored"]):
                self._estimates[key] = predictions.estimate(score["metric"])
            elif isinstance(run := self.run(cell), ProbeRun):
                self._estimates[key] = run.ridge_estimate(self.cells[cell]["stored"], mean)
        return self._estimates[key]

    def sites(self, cell: int, cohort: str) -> pl.DataFrame | None:
        """A cell's site check of a cohort, or None if its run made none."""
        if cell not in self._sites:
            self._sites[cell] = self.run(cell).sites
        rows = self._sites[cell]
        return None if rows is None else rows.filter(cohort=cohort, model=self.cells[cell]["stored"])

    def main(self, scores: pl.DataFrame) -> pl.DataFrame:
        """The rows of each task's first method, trained on everyone."""
        first = {name: _method_name(*task["method"]) for name, task in self.tasks.items()}
        return scores.filter(pl.col("size").is_null(), method=pl.col("task").replace_strict(first))

    def run(self, cell: int) -> RunFolder:
        """Open the run folder of the finished cell of this number."""
        if "labels" in self.record:
            return Run.open(self.folder / self.cells[cell]["folder"])
        if self.record["kind"] != "study":
            return run_of(self.folder, self.record)
        return finished_run(self.folder / self.cells[cell]["folder"], self.cells[cell]["marker"])

    def predictions(self, cell: int, cohort: str) -> Predictions | None:
        """A cell's predictions for a cohort, or None if its run keeps none."""
        if (scored := self.run(cell).scored(self.cells[cell]["stored"], cohort)) is None:
            return None
        rows, objective = scored
        return Predictions(rows.sort(*(name for name in SAMPLE_KEYS if name in rows), "seed", "fold"), objective)


def _method_name(command: str, method: str) -> str:
    return f"{method} probe" if command == "probe" else method


def _as_study(run: RunFolder) -> Record:
    """The record of a study that has only this run."""
    if not run.is_complete:
        raise InputError(f"The run in {run.path} is unfinished. Repeat its `{run.kind}` command.")
    task: Record = {"name": run.label, "label": run.label, "cohort": "+".join(split_names(run.settings["cohort"]))}
    task |= dict.fromkeys(("kind", "cancer", "metric", "rule"), "")
    if isinstance(run, ProbeRun):
        task["metric"] = run.metric
    task |= {"low_prevalence": [], "heatmaps": False, "method": [run.kind, run.method]}
    cell = {
        "task": run.label,
        "command": run.kind,
        "method": run.method,
        "patients": None,
        "cohorts": run.scored_cohorts,
    }
    cells = [
        {"model": "+".join(name.split("+")[::2]) if tokens == "cls+mean" else name, "stored": name}
        | {"tokens": tokens, "folder": ".", "marker": folders.RECORD, **cell}
        for name, tokens in run.compared.items()
    ]
    study = {"title": f"Predicting {run.label}", "tasks": [task], "cells": cells}
    return run.record | study | {"facts": {}, "averages": None, "left_out": {}, "notes": []}


def _as_study_of_labels(run: Run) -> Record:
    """The record of a study with a task for each of the labels that shared a network."""
    study: Record = _as_study(run)
    study |= {"title": f"Predicting {listing(run.record['labels'])}", "tasks": [], "cells": []}
    for part in run.labels.values():
        own = _as_study(part)
        study["tasks"] += own["tasks"]
        study["cells"] += [cell | {"folder": part.path.relative_to(run.path).as_posix()} for cell in own["cells"]]
    return study
