"""Planning the experiment of `train`."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tilebank.errors import InputError, UsageError, count, listing
from tilebank.evaluate.experiment import events, folds, given_splits, inner_folds, planning, targets
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.experiment.folds import FoldRows
from tilebank.evaluate.experiment.participants import Participants, describe
from tilebank.evaluate.experiment.planning import GivenSplit
from tilebank.evaluate.experiment.samples import Samples
from tilebank.evaluate.objectives import Classes, Learned, Objective, Survival
from tilebank.evaluate.options import TrainOptions
from tilebank.output.progress import log
from tilebank.query import splits
from tilebank.query.cohort import Cohorts
from tilebank.store.scales import require_one_scale
from tilebank.store.snapshot import Snapshot

SMALL_COHORT = 50


@dataclass(frozen=True)
class SharedFolds:
    """Everyone who has any of several labels, and the folds over their slides."""

    labelled: Participants
    folds: list[FoldRows]


def plan_training(
    snapshot: Snapshot, options: TrainOptions, shared: SharedFolds | None = None
) -> Experiment[Objective]:
    """Check the options of `train` against the store. Nothing is trained or written."""
    if options.per == "tile":
        raise UsageError("An aggregator learns from bags, so --per is slide or patient. For tiles use `probe`.")
    preset, tests = options.training(), planning.external_cohorts(snapshot, options)
    if status := events.EventColumn.of(vars(options)):
        status.require_fitting_name()
    labelled = planning.selected(
        snapshot,
        options.cohort,
        options.where,
        {"label": options.label},
        status=status,
        without_normal=shared.labelled.without_normal if shared else None,
    )
    labelled, given = placeable(labelled, options)
    if shared:
        labelled = labelled.keep(shared.labelled.slides, "not in the subsample")
    else:
        labelled = labelled.with_events().subsample(options.patients, options.seed)

    objective = targets.choose_objective(labelled, options.task, options.positive)
    if preset.stop_on != "loss" and not isinstance(objective, Classes):
        raise InputError(f"The {options.preset} preset is for classes. Use the default preset for {objective.task}.")
    labelled = targets.respelled(labelled, objective)
    training = labelled.with_models(options.model, options.tiling, options.per)
    shared = shared or SharedFolds(labelled, assign_folds(labelled, given, objective, options))

    samples = Samples.of_bags(training)
    experiment = Experiment(
        options,
        samples,
        objective,
        folds.carried_over(shared.folds, shared.labelled.slides, samples.table),
        external=tuple(_external(snapshot, test, training, options, objective) for test in tests),
        split_names=tuple(given.columns.columns) if given else (),
    )
    for participants in experiment.participants:
        log.info(participants.summary(experiment.class_counts(participants)))
    planning.warn_of_overlaps(experiment.participants, options.group)
    planning.tell_of_leaks(experiment)
    _check_folds(experiment)
    if preset.search:
        for fold in experiment.folds:
            inner_folds.for_search(experiment, fold)
    return experiment


def placeable(labelled: Participants, options: TrainOptions) -> tuple[Participants, GivenSplit | None]:
    """Those whom the folds can place, and the user's split if there is one."""
    labelled = planning.with_known_group(labelled, options.group)
    if (source := planning.split_source(options)) is None:
        return labelled, None
    given = GivenSplit.read(source, labelled)
    return given.narrow(labelled), given


def assign_folds(
    labelled: Participants, given: GivenSplit | None, objective: Learned, options: TrainOptions
) -> list[FoldRows]:
    """Folds over all who are labelled, with vectors or not, so that every model gets the same ones."""
    if given:
        assigned = given.folds(labelled, given_splits.by_value, options.drop_leaks)
        folds.require_group_untrained(assigned, labelled.cohort, labelled.slides, options.group)
    elif options.preset == "stamp" and isinstance(objective, Classes) and not options.group:
        assigned = folds.stamp_folds(labelled, options.folds, options.seed)
    else:
        assigned = folds.hashed_folds(labelled, options.folds, options.seed, options.group)
    return [folds.with_validation(fold, labelled, objective, options.seed) for fold in assigned]


def _external(
    snapshot: Snapshot, cohort: Cohorts, training: Participants, options: TrainOptions, objective: Objective
) -> Samples:
    """The samples of a test cohort, chosen as the training cohort's were."""
    test = planning.selected(
        snapshot,
        cohort,
        options.test_where,
        {"label": options.label},
        status=training.status,
        without_normal=training.keeps_normal_out,
        like=training,
    )
    test = planning.without_training_people(planning.of_known_classes(test, objective), training)
    test = planning.without_copies(test, training)
    per = "slide" if training.per == "slide" else options.per
    samples = Samples.of_bags(test.with_models(training.models, training.tiling, per).with_events())
    require_one_scale(snapshot, pl.concat([training.cohort.ids, samples.cohort.ids]), training.models, samples.tiling)
    targets.encode(samples.table, objective)  # labels that cannot be scored are refused before any training
    return samples


def _check_folds(experiment: Experiment[Objective]) -> None:
    """Refuse folds that cannot be trained, and say now which cannot be scored."""
    training, values, unscored = experiment.participants[0], experiment.targets, 0
    counts = experiment.class_counts(training)
    for fold in experiment.folds:
        if not len(fold.train) or not len(fold.test):
            raise InputError(
                f"Fold {fold.number} has nobody with vectors on one side. Use fewer folds, or add patients."
            )
        if counts and len(np.unique(values[fold.train])) < len(counts):
            raise InputError(
                f"Fold {fold.number} would train without a class ({describe(counts)}). Each class needs patients in "
                "two folds: leave rare ones out with --where, or merge them with `tilebank derive`."
            )
        if isinstance(experiment.objective, Survival) and not values[fold.train, 1].any():
            raise InputError(
                f"Fold {fold.number} would train without an event. {events.describe(training.counts)}. Add patients."
            )
        if counts and len(np.unique(values[fold.test])) < len(counts):
            unscored += 1
    if unscored:
        fewest = min(counts.values())
        choice = f"--folds {fewest}" if fewest < len(experiment.folds) else "Fewer folds"
        log.warning(
            f"{unscored} of {count(len(experiment.folds), 'test fold')} will lack a class ({describe(counts)}), so "
            f"their metrics are undefined. {choice} would let each fold have every class."
        )
    if len(training.cohort) < SMALL_COHORT:
        log.warning(f"{count(len(training.cohort), 'patient')} prove little: mind the width of the intervals.")
    copies = splits.copies(experiment.snapshot, training.cohort.ids)
    if names := [" = ".join(ids) for ids in copies.group_by("link").agg("slide_id")["slide_id"]]:
        log.warning(f"Copies of one slide under several patients stay in one fold: {listing(sorted(set(names)))}.")
