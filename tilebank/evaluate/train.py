"""`train`: cross-validate an aggregator on a cohort, test it on others, and write a run folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tilebank.errors import listing
from tilebank.evaluate import familiarity
from tilebank.evaluate.clinical import covariates, risk_groups
from tilebank.evaluate.estimates import COUNTED_AS, estimate, headline, people_of, with_people
from tilebank.evaluate.experiment import events, targets
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.experiment.for_several_labels import labels_of, plan_several
from tilebank.evaluate.experiment.for_training import plan_training
from tilebank.evaluate.experiment.samples import Samples
from tilebank.evaluate.feed import pick_device
from tilebank.evaluate.fitting.folds import Folds, scored_rows
from tilebank.evaluate.fitting.resuming import resume
from tilebank.evaluate.objectives import Learned, Objective, SeveralLabels, Survival
from tilebank.evaluate.options import TrainOptions
from tilebank.evaluate.runs import folders
from tilebank.evaluate.runs.folders import RunRecord
from tilebank.evaluate.runs.training_run import Run, history_name, search_name
from tilebank.evaluate.sites import check as sites
from tilebank.options import takes
from tilebank.output.progress import log
from tilebank.query.cohort import version_to_read
from tilebank.query.labels.catalog import PATIENT
from tilebank.store.bank import Bank
from tilebank.store.snapshot import Snapshot


@takes(TrainOptions)
def train(bank: Bank, options: TrainOptions) -> Run:
    """Cross-validate an aggregator by patient, and score each `test` cohort with every fold's network.

    `aggregator` may be a class of your own. A setting that is given a list is searched within each fold. The labels in
    `label="a+b"` share one network. Calling it again with the same `out` does only what is left, or damaged.
    """
    return run_training(version_to_read(bank, options.cohort), options)


def run_training(snapshot: Snapshot, options: TrainOptions) -> Run:
    """`train`, on one version of a store."""
    folder, record = folders.claim(options.out, Run.kind)
    pick_device(options.device)
    if len(names := labels_of(snapshot, options)) > 1:
        shared, parts = plan_several(snapshot, options, names)
        run = _trained(folder, record, shared, options).run
        _score_labels(run, shared, parts, options)
        familiarity.write(run, shared, record)
    else:
        options = replace(options, label=names[0])
        experiment = plan_training(snapshot, options)
        comparison = covariates.Comparison.of(experiment)
        folds = _trained(folder, record, experiment, options)
        run = folds.run
        _score(folds, experiment, comparison)
        familiarity.write(run, experiment, record)
    run.finish()
    return Run.open(run)


def _trained(folder: Path, record: RunRecord | None, experiment: Experiment[Learned], options: TrainOptions) -> Folds:
    """Start a run, or resume the one of that record, and train its folds."""
    run = Run.of(folder, experiment, options, options.training())
    resume(run, record)
    run.write_participants(experiment)
    run.write_tables(splits=experiment.splits)
    folds = Folds(run, experiment)
    folds.train()
    if run.preset.search:
        tried = pl.concat(
            run.table(search_name(n)).select(pl.lit(n, pl.Int64).alias("fold"), pl.all()) for n in run.folds
        )
        run.write_tables(search=tried)
        for row in tried.filter("chosen").drop("chosen", "validation_loss").to_dicts():
            log.info(f"Fold {row.pop('fold')} chose {listing((f'{k} {v:g}' for k, v in row.items()), len(row))}.")
    return folds


def _score(folds: Folds, experiment: Experiment[Objective], comparison: covariates.Comparison | None) -> None:
    """Write the tables of a run whose folds are trained."""
    run = folds.run
    predictions, metrics, summary, by_site = [], [], [], []
    for samples in experiment.samples, *experiment.external:
        by_fold, name = _predictions(folds, experiment, samples), samples.participants[0].name
        rows = [
            {"cohort": name, "fold": n} | targets.score(each, experiment.objective) for n, each in enumerate(by_fold)
        ]
        predictions += by_fold
        metrics += rows
        summary += _summarise(samples, pl.concat(by_fold), rows, experiment.objective)
        by_site.append(_site_check(experiment, samples, by_fold))
    run.write_tables(sites=pl.concat(by_site))
    table = events.as_numbers(pl.concat(predictions, how="diagonal"))
    first = [name for name in (*PATIENT, "fold", "label", "event", *experiment.objective.columns) if name in table]
    table = table.select(*first, *(name for name in table.columns if name not in first))
    run.write_tables(predictions=table, metrics=pl.DataFrame(metrics), summary=pl.DataFrame(summary))
    if isinstance(experiment.objective, Survival):
        risk_groups.write(run, _risk_cuts(folds))
    for stale in covariates.FIGURES, covariates.PREDICTIONS:  # the tables describe the latest command
        (run.path / stale).unlink(missing_ok=True)
    if comparison:
        _compare(folds, experiment, comparison, predictions)


def _score_labels(
    run: Run, shared: Experiment[SeveralLabels], parts: list[Experiment[Objective]], options: TrainOptions
) -> None:
    """Write a whole run for each label, whose networks give only its outputs, and gather their tables.

    Its splits and slides are the shared ones: its networks also learned from those who have only another label.
    """
    objective, preset, tables = shared.objective, options.training(), dict[str, list[pl.DataFrame]]()
    for name, place, experiment in zip(objective.names, objective.places, parts, strict=True):
        log.info(f"The label {name}:")
        shape = replace(preset.architecture, among=(place.start, len(objective.columns)))
        own = Run.of(run.folder_of(name), experiment, replace(options, label=name), replace(preset, architecture=shape))
        own.record["shared_with"] = [other for other in objective.names if other != name]
        own.write_participants(experiment, learned_from=shared)
        own.write_tables(splits=shared.splits)
        for fold in run.folds:
            own.write({file: run.read(file) for file in (history_name(fold), search_name(fold)) if file in run.hashes})
            network = run.network(fold)
            network.offset, network.spread = network.offset[place.start], network.spread[place.start]
            own.save(fold, network)
        if preset.search:
            own.write_tables(search=run.table("search.csv"))
        _score(Folds(own, experiment), experiment, None)
        familiarity.write(own, experiment, None)
        own.finish()
        for table in "predictions", "metrics", "summary":
            tables.setdefault(table, []).append(
                own.table(f"{table}.csv").select(pl.lit(name).alias("target"), pl.all())
            )
    run.write_tables(**{table: pl.concat(each, how="diagonal_relaxed") for table, each in tables.items()})


def _predictions(folds: Folds, experiment: Experiment[Objective], samples: Samples) -> list[pl.DataFrame]:
    """Each fold's predictions for its held-out samples, or for a whole test cohort."""
    objective, table, tables = experiment.objective, with_people(samples), []
    for fold, outputs in zip(experiment.folds, folds.outputs(samples), strict=True):
        columns = dict(zip(objective.columns, objective.scores(outputs).T, strict=True))
        rows = table[scored_rows(experiment, samples, fold)]
        tables.append(rows.with_columns(pl.lit(fold.number, pl.Int64).alias("fold"), **columns))
    return tables


def _site_check(experiment: Experiment[Objective], samples: Samples, by_fold: list[pl.DataFrame]) -> pl.DataFrame:
    folds = [
        sites.HeldOut(
            fold.train, scored_rows(experiment, samples, fold), targets.predicted(table, experiment.objective)
        )
        for fold, table in zip(experiment.folds, by_fold, strict=True)
    ]
    return sites.check(experiment, samples, samples.participants[0].name, {"+".join(experiment.models): folds})


def _risk_cuts(folds: Folds) -> pl.DataFrame:
    """The median risk that each fold's network gives the samples that it learned from."""
    model, by_fold = next(iter(folds.run.compared)), zip(folds.experiment.folds, folds.training_outputs(), strict=True)
    return pl.DataFrame(
        {"model": model, "seed": 0, "fold": fold.number, "cut": float(np.median(risks))} for fold, risks in by_fold
    )


def _compare(
    folds: Folds, experiment: Experiment[Objective], comparison: covariates.Comparison, predictions: list[pl.DataFrame]
) -> None:
    """Compare the slides with the clinical columns. `predictions` has a table for each cohort and fold."""
    objective, count = experiment.objective, len(experiment.folds)
    alone = [np.vstack([targets.predicted(each, objective) for each in predictions[n::count]]) for n in range(count)]
    scores = covariates.SlideScores(alone, list(map(objective.scores, folds.inner_outputs(comparison.inner_fits))))
    comparison.write(folds.run, dict.fromkeys(folds.run.compared, scores), objective.headline)


def _summarise(
    samples: Samples, predictions: pl.DataFrame, folds: list[dict[str, Any]], objective: Objective
) -> list[dict]:
    """Each metric's mean over the folds, its interval over patients, and its value on each bag's mean prediction."""
    pooled = predictions.group_by(samples.table.columns, maintain_order=True).agg(pl.exclude(COUNTED_AS).mean())
    name = samples.participants[0].name
    rows, undefined = [], set()
    for metric, together in targets.score(pooled, objective).items():
        values = np.array([fold[metric] for fold in folds])
        figure = estimate(predictions, objective, metric)
        if metric == objective.headline:
            log.info(headline(name, metric, figure))
        undefined |= set(np.flatnonzero(np.isnan(values)).tolist())
        row = {"cohort": name, "metric": metric, "mean": figure.mean, "low": figure.low, "high": figure.high}
        counts = {"folds": int((~np.isnan(values)).sum()), "patients": len(set(people_of(predictions)))}
        rows.append(row | counts | {"pooled": together})
    if undefined:
        log.warning(f"{name}: metrics are undefined in fold {listing(sorted(undefined))}, and left empty.")
    return rows
