"""Planning `train` for labels that share a network: one experiment that trains, and one for each label that scores."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import polars as pl

from tilebank.errors import InputError, QueryError, UsageError
from tilebank.evaluate.experiment import folds, targets
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.experiment.for_training import SharedFolds, assign_folds, placeable, plan_training
from tilebank.evaluate.experiment.participants import Participants, name_of
from tilebank.evaluate.experiment.samples import Samples
from tilebank.evaluate.objectives import Classes, Objective, SeveralLabels, Survival
from tilebank.evaluate.options import TrainOptions
from tilebank.names import split_names
from tilebank.output.progress import log
from tilebank.query.cohort import select
from tilebank.query.labels.catalog import IDS
from tilebank.store.snapshot import Snapshot


def labels_of(snapshot: Snapshot, options: TrainOptions) -> tuple[str, ...]:
    """The labels in `a+b`. A label whose own name has a plus, such as `CD8+ cells`, is one."""
    names = split_names(options.label)
    if len(names) == 1 or not all(name.strip() for name in names):
        return (options.label,)
    catalog = select(snapshot, name_of(snapshot, options.cohort)).catalog
    with suppress(QueryError):
        catalog.label(options.label)
        return (options.label,)
    return tuple(dict.fromkeys(map(catalog.label, names)))


def plan_several(
    snapshot: Snapshot, options: TrainOptions, names: tuple[str, ...]
) -> tuple[Experiment[SeveralLabels], list[Experiment[Objective]]]:
    """Everyone with any of the labels takes part, in folds that all the labels share."""
    _require_supported(options)
    roles = SeveralLabels(names, ()).roles
    labelled = Participants.of(snapshot, options.cohort, options.where, dict(zip(roles, names, strict=True)))
    labelled = labelled.keep(pl.any_horizontal(pl.col(roles).is_not_null()), "no label").with_tiles()
    labelled, given = placeable(labelled, options)
    if options.task != "regression":
        labelled = replace(labelled, given_strata=_rarest_classes(labelled.slides, roles))
    labelled = labelled.subsample(options.patients, options.seed)
    shared = SharedFolds(labelled, assign_folds(labelled, given, SeveralLabels(names, ()), options))

    per = options.per or ("slide" if any(map(labelled.differs_between_slides, roles)) else "patient")
    parts, slides = [], labelled.slides
    for name, role in zip(names, roles, strict=True):
        with _about(name):
            parts.append(plan_training(snapshot, replace(options, label=name, per=per), shared))
        if isinstance(classes := parts[-1].objective, Classes):
            spelled = targets.spelled_as_classes(slides.select(label=role), classes)
            slides = slides.with_columns(spelled["label"].alias(role))
    objective = SeveralLabels(names, tuple(p.objective for p in parts if not isinstance(p.objective, Survival)))
    samples = Samples.of_bags(replace(labelled, slides=slides).with_models(options.model, options.tiling, per))
    rows = folds.carried_over(shared.folds, labelled.slides, samples.table)
    return Experiment(options, samples, objective, rows, parts[0].external, parts[0].split_names), parts


def _require_supported(options: TrainOptions) -> None:
    survival = options.event or options.censored or options.task == Survival.task
    refused = {"survival": survival, "--covariate": options.covariate, "--preset": options.preset != "default"}
    if what := next((name for name, given in refused.items() if given), None):
        raise UsageError(f"Several labels do not go with {what}. Train each label in a run of its own.")


def _rarest_classes(slides: pl.DataFrame, roles: list[str]) -> pl.DataFrame:
    """Each slide's rarest class, over all labels. Folds that balance these give each a share of every rare class."""
    classes = slides.unpivot(roles, index=IDS).drop_nulls().with_columns(size=pl.len().over("variable", "value"))
    rarest = classes.sort("size", "variable", "value").unique(IDS, keep="first")
    return rarest.select(*IDS, rarest=pl.concat_str("variable", "value", separator="\t"))


@contextmanager
def _about(label: str) -> Iterator[None]:
    """Say which label the messages and errors within are about."""
    log.info(f"The label {label}:")
    try:
        yield
    except (InputError, QueryError) as error:
        raise type(error)(f"The label {label}: {error}") from None
