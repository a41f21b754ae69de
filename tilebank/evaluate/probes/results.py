"""A probe's tables: scores by fold, their summary, predictions, and who was on which side."""

from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from tilebank.errors import count
from tilebank.evaluate import metrics
from tilebank.evaluate.estimates import COUNTED_AS, Estimate, headline, lead_of_best, people_of_samples, with_people
from tilebank.evaluate.experiment import events
from tilebank.evaluate.experiment.folds import FoldRows
from tilebank.evaluate.experiment.for_probing import ProbeExperiment, with_mean_token
from tilebank.evaluate.experiment.samples import Samples
from tilebank.evaluate.objectives import SeveralNumbers
from tilebank.evaluate.probes.protocols import FoldScores
from tilebank.evaluate.sites import check as sites
from tilebank.output.progress import log
from tilebank.query.labels.catalog import PATIENT

Figures = dict[tuple[str, int | None], Estimate]  # by model and shots


def tables(experiment: ProbeExperiment, fitted: dict[str, list[FoldScores]], metric: str) -> dict[str, pl.DataFrame]:
    """The tables of the run folder, by name, from each model's scores on each fold."""
    table = with_people(experiment.samples)
    scored = [
        _score(experiment, table, model, fold, result)
        for model, results in fitted.items()
        for fold, result in zip(experiment.folds, results, strict=True)
    ]
    scores, details = (pl.concat(frames, how="vertical_relaxed") for frames in zip(*scored, strict=True))
    if undefined := scores[metric].null_count():
        cause = "have no event to compare with" if "risk" in details else "all have the same label"
        log.warning(f"The means leave out {count(undefined, 'fold')} whose test samples {cause}.")
    figures = _estimates(experiment, fitted, metric)
    alone = experiment.samples.anonymous
    units = "patches" if alone.all() else "patients and lone patches" if alone.any() else "patients"
    for model in fitted:
        log.info(headline(model, metric, figures[model, None], units))
    if lead := lead_of_best({model: figures[model, None] for model in fitted}):
        log.info(lead)
    found = {
        "metrics": scores,
        "genes" if isinstance(experiment.objective, SeveralNumbers) else "predictions": events.as_numbers(details),
        "summary": summarise(scores, metric, figures),
        "folds": _sides(experiment.samples, experiment.folds),
        "sites": _site_check(experiment, fitted),
    }
    if isinstance(experiment.objective, SeveralNumbers):  # it keeps no predictions, which a report would compare
        found["influence"] = pl.concat(_influences(experiment.samples, model, figures[model, None]) for model in fitted)
    return found


def _estimates(experiment: ProbeExperiment, fitted: dict[str, list[FoldScores]], metric: str) -> Figures:
    people, folds = people_of_samples(experiment.samples), defaultdict(list)
    for model, results in fitted.items():
        for fold, result in zip(experiment.folds, results, strict=True):
            truth = result.held_out(fold).of(experiment.targets, fold.test)
            score = experiment.objective.score(metric, truth, result.scores)
            folds[model, fold.shots].append((people[fold.test], score))
    return {key: Estimate.of_folds(metric, scored) for key, scored in folds.items()}


def _site_check(experiment: ProbeExperiment, fitted: dict[str, list[FoldScores]]) -> pl.DataFrame:
    training, *tests = (each.name for each in experiment.participants)
    models = {
        model: [fit.held_out(fold) for fold, fit in zip(experiment.folds, fits, strict=True) if not fold.shots]
        for model, fits in fitted.items()
    }
    return sites.check(experiment, experiment.samples, "+".join(tests) or training, models)


def _influences(samples: Samples, model: str, figure: Estimate) -> pl.DataFrame:
    """Each scored patient's influence on a model's figure."""
    table = with_people(samples)
    keys = [*PATIENT, *["patch"] * bool(samples.anonymous.any()), *[COUNTED_AS] * (COUNTED_AS in table)]
    ids = table.select(pl.lit(model).alias("model"), *keys, person=people_of_samples(samples))
    moved = pl.DataFrame({"person": figure.people, "influence": figure.influence})
    ids = ids.unique("person", keep="first", maintain_order=True)
    return ids.join(moved, on="person", maintain_order="left").drop("person")


def _keys(fold: FoldRows, **first: str) -> pl.DataFrame:
    numbers = {"shots": fold.shots, "seed": fold.seed, "fold": fold.number}
    return pl.DataFrame(first | numbers, schema_overrides=dict.fromkeys(numbers, pl.Int64))


def _score(
    experiment: ProbeExperiment, table: pl.DataFrame, model: str, fold: FoldRows, result: FoldScores
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """One row of metrics, and its details: a row for each test sample, or for each gene."""
    truth, objective = result.held_out(fold).of(experiment.targets, fold.test), experiment.objective
    if not isinstance(objective, SeveralNumbers):
        scores = pl.DataFrame(result.scores, objective.columns, orient="row")
        details = table[fold.test].hstack(scores)
    else:
        r = metrics.correlations(truth, result.scores)
        details = pl.DataFrame({"gene": pl.Series(objective.names).gather(result.columns), "pearson": r})  # type: ignore[arg-type]
    values = objective.metrics(truth, result.scores)
    keys = _keys(fold, model=model)
    row = keys.with_columns(train=len(fold.train), test=len(fold.test), **values, **result.chosen)
    return row.fill_nan(None), keys.join(details, how="cross", maintain_order="right")


def summarise(scores: pl.DataFrame, metric: str, figures: Figures) -> pl.DataFrame:
    """The mean over folds and seeds, with its interval. A model with both token rules gets `better` too."""
    value = pl.col(metric)
    seeds = scores.group_by("model", "shots", "seed", maintain_order=True).agg(
        value.mean(), fold_sd=pl.when(value.count() > 1).then(value.std(ddof=0)), folds=value.count()
    )
    summary = seeds.group_by("model", "shots", maintain_order=True).agg(
        metric=pl.lit(metric),
        standard_error=(value.std() / value.count().sqrt()).round(12),
        fold_sd=pl.col("fold_sd").mean(),
        seeds=value.count(),
        folds=pl.col("folds").min(),
    )
    own = [figures[key] for key in summary["model", "shots"].rows()]
    summary = summary.insert_column(3, pl.Series("mean", [each.mean for each in own]))
    summary = summary.hstack([pl.Series(end, [getattr(each, end) for each in own]) for end in ("low", "high")])
    summary = summary.fill_nan(None)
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


def _sides(samples: Samples, folds: Sequence[FoldRows]) -> pl.DataFrame:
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
