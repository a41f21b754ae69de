"""A probe's tables: scores by fold, their summary, predictions, and who was on which side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tilebank.errors import count
from tilebank.evaluate import metrics
from tilebank.evaluate.probes.protocols import Result, Task
from tilebank.evaluate.probes.samples import Samples
from tilebank.evaluate.probes.splits import Fold
from tilebank.evaluate.runs import folders, run_folder
from tilebank.output.progress import log


def describe(task: Task) -> dict[str, Any]:
    """What `run.json` says of the samples and their target."""
    named = task.samples.ids.filter(~task.samples.anonymous)
    counts: dict[str, Any] = {"samples": len(task.y), "patients": named.n_unique(["cohort", "patient_id"])}
    if task.samples.normal_left_out["slides"]:
        counts["normal_left_out"] = task.samples.normal_left_out
    if task.y.ndim == 2:
        return {"metric": "pearson", **counts}
    classes = dict(zip(task.names, np.bincount(task.y).tolist(), strict=True))
    positive = task.names[task.objective.positive] if len(classes) == 2 else None
    return {"metric": "balanced_accuracy", **counts, "classes": classes, "positive": positive}


def write(
    folder: Path, record: dict[str, Any], task: Task, folds: Sequence[Fold], fitted: dict[str, list[Result]]
) -> pl.DataFrame:
    """Write the run folder from each model's result on each fold, and return the summary."""
    scored = [_score(task, model, *pair) for model, found in fitted.items() for pair in zip(folds, found, strict=True)]
    scores, details = (pl.concat(frames, how="vertical_relaxed") for frames in zip(*scored, strict=True))
    if undefined := scores[record["metric"]].null_count():
        log.warning(f"The means leave out {count(undefined, 'fold')} whose test samples all have the same label.")
    tables = {"metrics": scores, "genes" if task.y.ndim == 2 else "predictions": details}
    tables |= {"summary": summarise(scores, record["metric"]), "folds": _sides(task.samples, folds)}
    record = record | {"files": {}}
    run_folder.write_tables(folder, record, **tables)
    folders.write_record(folder, record | {"complete": True})
    positive = record.get("positive")
    log.info(f"Wrote {folder}." + (f" The positive class is {positive}." if positive else ""))
    return tables["summary"]


def _keys(fold: Fold, **first: str) -> pl.DataFrame:
    numbers = {"shots": fold.shots, "seed": fold.seed, "fold": fold.number}
    return pl.DataFrame(first | numbers, schema_overrides=dict.fromkeys(numbers, pl.Int64))


def _score(task: Task, model: str, fold: Fold, result: Result) -> tuple[pl.DataFrame, pl.DataFrame]:
    """One row of metrics, and its details: a row for each test sample, or for each gene."""
    truth, values = task.y[fold.test], dict[str, Any]()
    if result.columns is None:
        values |= task.objective.metrics(truth, result.scores)
        values["balanced_accuracy"] = metrics.balanced_accuracy(truth, result.scores.argmax(1))
        scores = pl.DataFrame(result.scores, task.objective.columns, orient="row")
        details = task.samples.ids[fold.test].with_columns(label=pl.Series(task.names)[truth]).hstack(scores)
    else:
        r = metrics.pearson(truth[:, result.columns], result.scores)
        values["pearson"] = np.nan if np.isnan(r).all() else np.nanmean(r)  # a constant gene has no r
        details = pl.DataFrame({"gene": pl.Series(task.names)[result.columns], "pearson": r})
    keys = _keys(fold, model=model)
    row = keys.with_columns(train=len(fold.train), test=len(fold.test), **values, **result.chosen)
    return row.fill_nan(None), keys.join(details, how="cross", maintain_order="right")


def summarise(scores: pl.DataFrame, metric: str) -> pl.DataFrame:
    """The mean over folds, then over seeds with its standard error. A model with both token rules gets `better` too."""
    value = pl.col(metric)
    seeds = scores.group_by("model", "shots", "seed", maintain_order=True).agg(
        value.mean(), fold_sd=pl.when(value.count() > 1).then(value.std(ddof=0)), folds=value.count()
    )
    summary = seeds.group_by("model", "shots", maintain_order=True).agg(
        metric=pl.lit(metric),
        mean=value.mean(),
        standard_error=(value.std() / value.count().sqrt()).round(12),
        fold_sd=pl.col("fold_sd").mean(),
        seeds=value.count(),
        folds=pl.col("folds").min(),
    )
    names = summary["model"].unique(maintain_order=True).to_list()
    pairs = {name: with_mean_token(name) for name in names if with_mean_token(name) in names}
    tokens = dict.fromkeys(pairs, "cls") | dict.fromkeys(pairs.values(), "cls+mean")
    summary = summary.insert_column(1, pl.Series("tokens", [tokens.get(name) for name in summary["model"]], pl.String))
    better = [
        summary.filter(pl.col("model").is_in(pair))
        .sort("mean", descending=True, nulls_last=True, maintain_order=True)
        .unique("shots", keep="first")
        .sort("shots", nulls_last=True)
        .with_columns(tokens=pl.lit("better"))
        for pair in pairs.items()
    ]
    return pl.concat([summary, *better])


def with_mean_token(model: str) -> str:
    return "+".join(f"{name}+{name}_mean" for name in model.split("+"))


def _sides(samples: Samples, folds: Sequence[Fold]) -> pl.DataFrame:
    """A row for each patient in each fold. Patches without a patient are listed one by one, unless they only train."""
    ids = samples.ids.select("cohort", "patient_id")
    if samples.anonymous.any():
        ids = ids.with_columns(patch=samples.ids["patch"].set(pl.Series(~samples.anonymous), None))
    frames = []
    for fold in folds:
        train = fold.train if fold.shots else fold.train[~samples.anonymous[fold.train]]
        for part, rows in (("train", train), ("validation", fold.validation), ("test", fold.test)):
            members = ids[rows].unique(maintain_order=True).with_columns(part=pl.lit(part))
            frames.append(_keys(fold).join(members, how="cross", maintain_order="right"))
    return pl.concat(frames)
