"""`probe`: several models on the same samples and folds, written to one folder."""

from dataclasses import replace

import polars as pl
import xxhash

from tilebank.errors import count, listing
from tilebank.evaluate.clinical import covariates, risk_groups
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.experiment.folds import FoldRows
from tilebank.evaluate.experiment.for_probing import ProbeExperiment, compared_models, plan_probe
from tilebank.evaluate.objectives import Objective
from tilebank.evaluate.options import ProbeOptions
from tilebank.evaluate.probes import results
from tilebank.evaluate.probes.protocols import PROTOCOLS, FoldScores
from tilebank.evaluate.runs import folders
from tilebank.evaluate.runs.probe_run import ProbeRun
from tilebank.options import takes
from tilebank.output.progress import log, progress
from tilebank.query.cohort import version_to_read
from tilebank.store.bank import Bank
from tilebank.store.snapshot import Snapshot


@takes(ProbeOptions)
def probe(bank: Bank, options: ProbeOptions) -> pl.DataFrame:
    """Score frozen vectors with a small model, the `protocol`. Writes a run folder and returns its summary.

    Each of `models` is scored on its own, and may be a concatenation; `mean_token` adds each one's CLS+mean. A sample
    is a tile, a slide or a patient (`per`), by default as the label is. `splits` is a label, a table, or "none"; by
    default the label `split` is used if there is one, and otherwise `folds` folds by patient for each seed. `test`
    names cohorts to report on instead. `shots` adds fits on that many samples a class.

    Options of one protocol: `preset` and `steps` (sgd); `epochs` and `bag_size` (abmil); `learning_rate`, `batch_size`
    and `patience` (both); `genes` (ridge, whose label is "expression" or numeric labels joined by +); `k` (knn);
    `event` or `censored` (cox, whose label is the time).
    """
    return run_probe(version_to_read(bank, options.cohort), options)


def run_probe(
    snapshot: Snapshot, options: ProbeOptions, aggregators: Experiment[Objective] | None = None
) -> pl.DataFrame:
    """`probe`, on one version of a store. In a study it takes the `aggregators`' patients and folds."""
    folder, record = folders.claim(options.out, ProbeRun.kind)
    experiment, models = plan_probe(snapshot, options, aggregators), compared_models(snapshot, options)
    comparison = covariates.Comparison.of(experiment)
    run = ProbeRun.of(folder, experiment, options, models, PROTOCOLS[options.protocol].settings(options))
    if record and (earlier := ProbeRun(folder, record)).is_complete:
        run.require_same_as(earlier)
    samples = count(len(experiment.samples.table), experiment.samples.per)
    each = "each of " * (len(models) > 1)
    log.info(f"{options.protocol} on {samples}: {count(len(experiment.folds), 'fold')} for {each}{listing(models)}.")
    fitted = {model: _fit(experiment, options, model) for model in models}
    tables = results.tables(experiment, fitted, run.metric)
    run.write_participants(experiment)
    run.write_tables(**tables)
    run.save(experiment.folds, {model: [fit.classifier for fit in fits] for model, fits in fitted.items()})
    if "cut" in tables["metrics"]:
        risk_groups.write(run, tables["metrics"].select("model", "seed", "fold", "cut"))
    if comparison:
        scores = {model: _slide_scores(comparison, options, model, fitted[model]) for model in models}
        comparison.write(run, scores, run.metric)
    run.finish()
    return tables["summary"]


def _slide_scores(
    comparison: covariates.Comparison, options: ProbeOptions, model: str, fitted: list[FoldScores]
) -> covariates.SlideScores:
    experiment = comparison.experiment
    alone = [fit.scores for fold, fit in zip(experiment.folds, fitted, strict=True) if not fold.shots]
    inner = _fit(replace(experiment, folds=comparison.inner_fits), options, model)
    return covariates.SlideScores(alone, [fit.scores for fit in inner])


def _fit(experiment: ProbeExperiment, options: ProbeOptions, model: str) -> list[FoldScores]:
    """The scores of each fold. Those that would come out the same are fitted once."""
    protocol = PROTOCOLS[options.protocol]

    def identity(fold: FoldRows) -> tuple[int, ...]:
        sides = (xxhash.xxh3_128_intdigest(rows.tobytes()) for rows in fold.parts.values())
        return (*sides, fold.seed if protocol.seeded else 0)

    distinct = {identity(fold): fold for fold in experiment.folds}
    fitted = protocol.fit(experiment, options, model, list(distinct.values()))
    found = dict(zip(distinct, progress(fitted, unit="fold", total=len(distinct), desc=model), strict=True))
    return [found[identity(fold)] for fold in experiment.folds]
