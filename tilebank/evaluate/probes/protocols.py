"""The protocols. Each takes one model and some folds of an experiment, and yields the scores of each fold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tilebank.evaluate.classifiers import layer
from tilebank.evaluate.experiment.folds import NO_ROWS, FoldRows, groups_by_class, sklearn_folds
from tilebank.evaluate.experiment.for_probing import ProbeExperiment
from tilebank.evaluate.experiment.samples import Rows
from tilebank.evaluate.objectives import Classes, SeveralNumbers
from tilebank.evaluate.options import ProbeOptions
from tilebank.evaluate.probes.logistic import STRENGTHS, LogisticProbe
from tilebank.evaluate.probes.ridge import COMPONENTS, ridge_pipeline, variable_genes
from tilebank.evaluate.sites.check import HeldOut
from tilebank.evaluate.survival.cox import PENALTIES, search_cox
from tilebank.models.architecture import recorded
from tilebank.output.progress import log

INNER_FOLDS = 5


@dataclass(frozen=True)
class FoldScores:
    """Scores for a fold's test rows: a column for each class, or for each of the targets numbered `columns`."""

    scores: Rows
    columns: Rows | None = None
    chosen: dict[str, float] = field(default_factory=dict)  # what the fit chose for itself
    classifier: Rows | None = None  # a linear one, as `classifiers.layer` gives it

    def held_out(self, fold: FoldRows) -> HeldOut:
        return HeldOut(np.concatenate([fold.train, fold.validation]), fold.test, self.scores, self.columns)


def _logistic(
    experiment: ProbeExperiment, options: ProbeOptions, model: str, folds: Sequence[FoldRows]
) -> Iterator[FoldScores]:
    x = experiment.samples.vectors(model)
    for fold in folds:
        rows = np.concatenate([fold.train, fold.validation])
        y, groups = experiment.targets[rows], experiment.samples.groups[rows]
        if len(fold.validation):
            probe = LogisticProbe(cv=[np.split(np.arange(len(rows)), [len(fold.train)])])
        elif (fewest := groups_by_class(y, groups)[np.unique(y)].min()) > 1:
            inner = sklearn_folds(y, groups, min(INNER_FOLDS, fewest), None)
            probe = LogisticProbe(cv=[(each.train, each.test) for each in inner])
        else:  # a class with one patient cannot be cross-validated
            probe = LogisticProbe(strengths=[1.0])
        probe.fit(x[rows], y)
        scores = np.zeros((len(fold.test), len(experiment.classes)))
        scores[:, probe.classes_] = probe.predict_proba(x[fold.test])
        classifier = layer(probe.coef_, probe.intercept_, probe.classes_, len(experiment.classes))
        yield FoldScores(scores, chosen={"c": probe.C_}, classifier=classifier)


def _sgd(
    experiment: ProbeExperiment, options: ProbeOptions, model: str, folds: Sequence[FoldRows]
) -> Iterator[FoldScores]:
    from tilebank.evaluate.feed import pick_device
    from tilebank.evaluate.probes import sgd

    as_eva = options.preset == "eva"
    if as_eva and not all(len(fold.validation) for fold in folds):
        log.warning("As in eva, the best epoch is chosen on the split that is reported, which flatters the score.")
    fits = [sgd.Fit(f.train, f.test if as_eva and not len(f.validation) else f.validation, f.seed) for f in folds]
    x, device = experiment.samples.vectors(model), pick_device(options.device or "cpu")
    layers = sgd.fit_linear(x, experiment.targets, fits, options.sgd_schedule(), device)
    for fold, weights in zip(folds, layers, strict=True):
        classes = len(experiment.classes)
        classifier = layer(weights[:, :-1], weights[:, -1], np.arange(classes), classes)
        yield FoldScores(sgd.predict_proba(weights, x[fold.test]), classifier=classifier)


def _ridge(
    experiment: ProbeExperiment, options: ProbeOptions, model: str, folds: Sequence[FoldRows]
) -> Iterator[FoldScores]:
    assert isinstance(experiment.objective, SeveralNumbers)
    x, y, ids = experiment.samples.vectors(model), experiment.targets, experiment.samples.ids
    sections = (
        ids.select("cohort", "slide_id" if "slide_id" in ids else "patient_id").to_struct().rank("dense").to_numpy()
    )
    for fold in folds:
        train = np.concatenate([fold.train, fold.validation])
        columns = (
            variable_genes(y, train, sections) if experiment.objective.choose_most_variable else np.arange(y.shape[1])
        )
        pipeline = ridge_pipeline(len(train), x.shape[1], len(columns))
        pipeline.fit(x[train].astype(float), y[np.ix_(train, columns)].astype(float))
        yield FoldScores(pipeline.predict(x[fold.test].astype(float)).reshape(len(fold.test), -1), columns)


def _abmil(
    experiment: ProbeExperiment, options: ProbeOptions, model: str, folds: Sequence[FoldRows]
) -> Iterator[FoldScores]:
    from tilebank.evaluate.feed import Feed
    from tilebank.evaluate.trainer import fit, predict_outputs
    from tilebank.evaluate.trainer.crew import side_by_side

    bags, preset, objective = experiment.samples.bags(model), options.abmil_training(), experiment.objective
    assert isinstance(objective, Classes)
    feed = Feed(bags.sizes, bags.read, options.device)

    def scored(fold: FoldRows, train: Rows, validation: Rows) -> FoldScores:
        fitted = fit(feed, experiment.targets, train, validation, objective, preset, seed=fold.seed)
        scores = objective.scores(predict_outputs(fitted.network, feed, fold.test, preset))
        return FoldScores(scores, chosen={"epoch": fitted.best_epoch})

    jobs = [partial(scored, fold, *_with_quarter_aside(experiment, fold)) for fold in folds]
    ended = dict(side_by_side(jobs, feed, preset.architecture))
    yield from (ended[number] for number in range(len(folds)))


def _with_quarter_aside(experiment: ProbeExperiment, fold: FoldRows) -> tuple[Rows, Rows]:
    """The rows to train and validate on. A fold without the latter gives a quarter, if every class can spare one."""
    if len(fold.validation):
        return fold.train, fold.validation
    y, groups = experiment.targets[fold.train], experiment.samples.groups[fold.train]
    if groups_by_class(y, groups)[np.unique(y)].min() < 4:
        return fold.train, NO_ROWS
    inner = sklearn_folds(y, groups, 4, fold.seed)[0]
    return fold.train[inner.train], fold.train[inner.test]


def _knn(
    experiment: ProbeExperiment, options: ProbeOptions, model: str, folds: Sequence[FoldRows]
) -> Iterator[FoldScores]:
    from sklearn.neighbors import KNeighborsClassifier

    x = experiment.samples.vectors(model).astype(np.float32, copy=False)  # float16 would take gigabytes of distances
    for fold in folds:
        k = min(options.neighbours, fold.shots or len(fold.train))  # more than the shots would outvote a whole class
        # It takes the distances a block at a time, so memory does not grow with their number.
        probe = KNeighborsClassifier(k).fit(x[fold.train], experiment.targets[fold.train])
        scores = np.zeros((len(fold.test), len(experiment.classes)))
        scores[:, probe.classes_] = probe.predict_proba(x[fold.test])
        yield FoldScores(scores, chosen={"k": k})


def _cox(
    experiment: ProbeExperiment, options: ProbeOptions, model: str, folds: Sequence[FoldRows]
) -> Iterator[FoldScores]:
    x = experiment.samples.vectors(model)
    for fold in folds:
        rows = np.concatenate([fold.train, fold.validation])
        y, groups = experiment.targets[rows], experiment.samples.groups[rows]
        has_enough = len(np.unique(groups[y[:, 1] > 0])) > 1
        inner = sklearn_folds(y[:, 1].astype(int), groups, INNER_FOLDS, None) if has_enough else []
        probe = search_cox(x[rows], y, [each.train for each in inner])
        chosen = {"penalty": probe.penalty, "cut": float(np.median(probe.risk(x[rows])))}
        yield FoldScores(probe.risk(x[fold.test])[:, None], chosen=chosen)


@dataclass(frozen=True)
class Protocol:
    """How a probe is fitted, and its `settings` for the record. Unless it is `seeded`, a split is fitted once."""

    fit: Callable[[ProbeExperiment, ProbeOptions, str, Sequence[FoldRows]], Iterator[FoldScores]]
    settings: Callable[[ProbeOptions], dict[str, Any]]
    seeded: bool = False


PROTOCOLS = {
    "logistic": Protocol(_logistic, lambda _: {"strengths": STRENGTHS, "inner_folds": INNER_FOLDS}),
    "sgd": Protocol(_sgd, lambda options: asdict(options.sgd_schedule()), seeded=True),
    "ridge": Protocol(_ridge, lambda _: {"components": COMPONENTS}),
    "abmil": Protocol(_abmil, lambda options: recorded(options.abmil_training()), seeded=True),
    "knn": Protocol(_knn, lambda options: {"k": options.neighbours}),
    "cox": Protocol(_cox, lambda _: {"penalties": PENALTIES, "inner_folds": INNER_FOLDS}),
}
