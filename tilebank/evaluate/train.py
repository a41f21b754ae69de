"""`train`: cross-validate an aggregator on a cohort, test it on others, and write a run folder."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import count, listing
from tilebank.evaluate import familiarity
from tilebank.evaluate.clinical import covariates, risk_groups
from tilebank.evaluate.estimates import COUNTED_AS, estimate, headline, people_of, with_people
from tilebank.evaluate.experiment import events, targets
from tilebank.evaluate.experiment.experiment import Experiment, short_hash
from tilebank.evaluate.experiment.folds import FoldRows
from tilebank.evaluate.experiment.for_training import plan_training
from tilebank.evaluate.experiment.samples import Samples
from tilebank.evaluate.feed import Feed, pick_device
from tilebank.evaluate.objectives import Objective, Survival
from tilebank.evaluate.options import TrainOptions
from tilebank.evaluate.runs import folders
from tilebank.evaluate.runs.folders import DamagedRunError
from tilebank.evaluate.runs.tables import csv_bytes
from tilebank.evaluate.runs.training_run import Run, history_name, weights_name
from tilebank.evaluate.sites import check as sites
from tilebank.evaluate.trainer import fit, predict_outputs
from tilebank.options import takes
from tilebank.output.progress import log
from tilebank.query.cohort import version_to_read
from tilebank.query.labels.catalog import PATIENT
from tilebank.store.bank import Bank
from tilebank.store.snapshot import Snapshot


@takes(TrainOptions)
def train(bank: Bank, options: TrainOptions) -> Run:
    """Cross-validate an aggregator by patient, and score each `test` cohort with every fold's network.

    Calling it again with the same `out` does only what is left, or damaged.
    """
    return run_training(version_to_read(bank, options.cohort), options)


def run_training(snapshot: Snapshot, options: TrainOptions) -> Run:
    """`train`, on one version of a store."""
    folder, record = folders.claim(options.out, Run.kind)
    pick_device(options.device)
    experiment = plan_training(snapshot, options)
    comparison = covariates.Comparison.of(experiment)
    run = Run.of(folder, experiment, options)
    if record and _has_networks(earlier := Run(folder, record)):
        run.require_same_as(earlier)
        run.hashes.update(_sound_folds(earlier))
    run.write_participants(experiment)
    run.write_tables(splits=experiment.splits)

    predictions, metrics, summary, by_site = [], [], [], []
    for samples in experiment.samples, *experiment.external:
        by_fold, name = _predictions(run, experiment, samples), samples.participants[0].name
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
        risk_groups.write(run, _risk_cuts(run, experiment))
    for stale in covariates.FIGURES, covariates.PREDICTIONS:  # the tables describe the latest command
        (folder / stale).unlink(missing_ok=True)
    if comparison:
        _compare(run, experiment, comparison, predictions)
    familiarity.write(run, experiment, record)
    run.finish()
    return Run.open(folder)


def _predictions(run: Run, experiment: Experiment[Objective], samples: Samples) -> list[pl.DataFrame]:
    """Each fold's predictions for its held-out samples, or for a whole test cohort. Missing folds are trained first."""
    feed, objective, tables = _feed(samples, experiment), experiment.objective, []
    table = with_people(samples)
    for fold in experiment.folds:
        if weights_name(fold.number) not in run.hashes:
            _train_fold(run, experiment, fold, feed())
        rows = _scored_rows(experiment, samples, fold)
        scores = objective.scores(_saved_outputs(run, fold.number, samples, rows, feed))
        columns = dict(zip(objective.columns, scores.T, strict=True))
        tables.append(table[rows].with_columns(pl.lit(fold.number, pl.Int64).alias("fold"), **columns))
    return tables


def _scored_rows(experiment: Experiment[Objective], samples: Samples, fold: FoldRows) -> NDArray:
    return fold.test if samples is experiment.samples else np.arange(len(samples.table))


def _site_check(experiment: Experiment[Objective], samples: Samples, by_fold: list[pl.DataFrame]) -> pl.DataFrame:
    folds = [
        sites.HeldOut(
            fold.train, _scored_rows(experiment, samples, fold), targets.predicted(table, experiment.objective)
        )
        for fold, table in zip(experiment.folds, by_fold, strict=True)
    ]
    return sites.check(experiment, samples, samples.participants[0].name, {"+".join(experiment.models): folds})


def _train_fold(run: Run, experiment: Experiment[Objective], fold: FoldRows, feed: Feed) -> None:
    title, seed = f"Fold {fold.number}", experiment.options.seed << 16 | fold.number
    fitted = fit(
        feed, experiment.targets, fold.train, fold.validation, experiment.objective, run.preset, seed=seed, title=title
    )
    for stale in run.weights(fold.number).parent.glob("outputs-*.npy"):
        stale.unlink()
    history = pl.DataFrame(fitted.history).with_columns(kept=pl.col("epoch") == fitted.best_epoch)
    run.write({history_name(fold.number): csv_bytes(history)})
    run.save(fold.number, fitted.network)
    stopping = f"; epoch {fitted.best_epoch} did best on {len(fold.validation):,} more" if len(fold.validation) else ""
    log.info(f"{title}: {count(len(history), 'epoch')} on {count(len(fold.train), 'bag')}{stopping}.")


def _risk_cuts(run: Run, experiment: Experiment[Objective]) -> pl.DataFrame:
    """The median risk that each fold's network gives the samples that it learned from."""
    samples, cuts = experiment.samples, []
    feed = _feed(samples, experiment)
    for fold in experiment.folds:
        risks = _saved_outputs(run, fold.number, samples, np.r_[fold.train, fold.validation], feed, "training-")
        cuts.append({"model": next(iter(run.compared)), "seed": 0, "fold": fold.number, "cut": float(np.median(risks))})
    return pl.DataFrame(cuts)


def _compare(
    run: Run, experiment: Experiment[Objective], comparison: covariates.Comparison, predictions: list[pl.DataFrame]
) -> None:
    """Compare the slides with the clinical columns. `predictions` has a table for each cohort and fold."""
    objective, folds = experiment.objective, len(experiment.folds)
    alone = [np.vstack([targets.predicted(each, objective) for each in predictions[n::folds]]) for n in range(folds)]
    scores = covariates.SlideScores(alone, list(_inner_scores(run, experiment, comparison.inner_fits)))
    comparison.write(run, dict.fromkeys(run.compared, scores), objective.headline)


def _inner_scores(run: Run, experiment: Experiment[Objective], fits: list[FoldRows]) -> Iterator[NDArray]:
    """Every cohort's scores by a network of each inner fold. Only its outputs are kept."""
    cohorts = experiment.samples, *experiment.external
    feeds, digests = [_feed(each, experiment) for each in cohorts], [each.digest() for each in cohorts]

    def outputs(inner: FoldRows) -> NDArray:
        title, seed = f"Fold {inner.number}, for the covariates", experiment.options.seed << 16 | inner.number
        parts = experiment.targets, inner.train, inner.validation
        network = fit(feeds[0](), *parts, experiment.objective, run.preset, seed=seed, title=title).network
        everyone = (np.arange(len(each.table)) for each in cohorts)
        return np.vstack([predict_outputs(network, f(), r, run.preset) for f, r in zip(feeds, everyone, strict=True)])

    for inner in fits:
        key = short_hash(digests, inner.train.tolist(), inner.validation.tolist())
        name = f"fold-{inner.number}/outputs-inner-{key}.npy"
        yield experiment.objective.scores(_saved(run, name, partial(outputs, inner)))


def _feed(samples: Samples, experiment: Experiment[Objective]) -> Callable[[], Feed]:
    """The samples' feed, made when it is first called for: a finished run needs none."""
    bags = samples.bags()
    return cache(partial(Feed, bags.sizes, bags.read, experiment.options.device))


def _saved_outputs(
    run: Run, fold: int, samples: Samples, rows: NDArray, feed: Callable[[], Feed], part: str = ""
) -> NDArray:
    """A fold's outputs for these samples, computed once for each state of their vectors."""
    name = f"fold-{fold}/outputs-{part}{samples.digest()}.npy"
    return _saved(run, name, lambda: predict_outputs(run.network(fold), feed(), rows, run.preset))


def _saved(run: Run, name: str, compute: Callable[[], NDArray]) -> NDArray:
    """The array that the run has under this name, which is computed first if it has none."""
    if name in run.hashes:
        return np.load(io.BytesIO(run.read(name)))
    outputs, content = compute(), io.BytesIO()
    np.save(content, outputs)
    run.write({name: content.getvalue()})
    return outputs


def _has_networks(run: Run) -> bool:
    names = (path.relative_to(run.path).as_posix() for path in run.path.glob("fold-*/weights.safetensors"))
    return any(not folders.is_hashed(run.record) or name in run.hashes for name in names)


def _sound_folds(earlier: Run) -> dict[str, str]:
    """The hashes of the folds' files that may serve again. Outputs that never had a hash are made anew."""
    kept: dict[str, str] = {}
    hashes = earlier.hashes

    def sound(name: str) -> dict[str, str]:
        try:
            return {name: folders.content_hash(earlier.read(name))}
        except DamagedRunError:
            if (earlier.path / name).exists():
                log.warning(f"{earlier.path / name} is damaged, and is made again.")
            return {}

    for fold in earlier.folds:
        trained = {weights_name(fold), *hashes.keys() & {history_name(fold)}}
        names = {*trained, *(name for name in hashes if name.startswith(f"fold-{fold}/outputs-"))}
        found = {name: digest for each in sorted(names) for name, digest in sound(each).items()}
        if trained <= found.keys():
            with suppress(DamagedRunError):
                if not hashes:
                    earlier.network(fold)
                kept |= found
    return kept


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
