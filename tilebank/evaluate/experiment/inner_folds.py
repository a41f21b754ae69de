"""Folds within a fold's training patients, for whatever is chosen or stacked on top of a method."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tilebank.errors import InputError
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.experiment.folds import FoldRows, sklearn_folds
from tilebank.evaluate.experiment.samples import Rows, patient_groups
from tilebank.evaluate.objectives import Classes, Survival

INNER_FOLDS = 3


def inner_folds(experiment: Experiment, folds: Sequence[FoldRows], purpose: str) -> Iterator[list[FoldRows]]:
    """Folds within each fold's training patients: by `group` if that leaves every class to learn, or by patient."""
    samples, options, objective = experiment.samples, experiment.options, experiment.objective
    groupings = [patient_groups(samples.cohort, samples.table, options.group)] if options.group else []
    strata = experiment.targets if isinstance(objective, Classes) else np.zeros(len(samples.table), int)
    if isinstance(objective, Survival):
        strata = experiment.targets[:, 1].astype(int)

    def can_learn(inner: FoldRows, fold: FoldRows) -> bool:
        needed = {1} if isinstance(objective, Survival) else set(strata[fold.train])
        return len(inner.train) > 1 and needed <= set(strata[inner.train])

    def by(groups: Rows, fold: FoldRows) -> list[FoldRows]:
        rows = fold.learning
        if min(len(np.unique(groups[rows])), np.bincount(strata[rows]).max()) < INNER_FOLDS:
            return []
        held = [rows[each.test] for each in sklearn_folds(strata[rows], groups[rows], INNER_FOLDS, options.seed)]
        inner = [
            replace(fold, train=np.setdiff1d(fold.train, out), validation=np.setdiff1d(fold.validation, out), test=out)
            for out in held
        ]
        return inner if all(can_learn(each, fold) for each in inner) else []

    for fold in folds:
        if not (inner := next(filter(None, (by(groups, fold) for groups in (*groupings, samples.groups))), None)):
            raise InputError(
                f"{purpose} splits each fold's training patients in {INNER_FOLDS}, and fold {fold.number} has too "
                "few of a class or with an event for that. Add patients, or leave out rare classes with --where."
            )
        yield inner


def for_search(experiment: Experiment, fold: FoldRows) -> list[FoldRows]:
    """The folds that judge a search's candidates. A fold with validation patients needs none."""
    return [] if len(fold.validation) else next(inner_folds(experiment, [fold], "A search among settings"))
