"""Planning the experiment of `probe`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from tilebank.errors import InputError, QueryError, count, listing
from tilebank.evaluate.experiment import events, folds, given_splits, planning, targets
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.experiment.expression import EXPRESSION, Expression
from tilebank.evaluate.experiment.folds import FoldRows
from tilebank.evaluate.experiment.participants import Participants
from tilebank.evaluate.experiment.planning import GivenSplit
from tilebank.evaluate.experiment.samples import Samples, patient_groups
from tilebank.evaluate.objectives import Classes, Objective, SeveralNumbers, Survival
from tilebank.evaluate.options import UNITS, ProbeOptions
from tilebank.names import as_list, identifier, split_names
from tilebank.output.progress import log
from tilebank.query.cohort import Cohort, Cohorts
from tilebank.store.snapshot import Snapshot

ProbeExperiment = Experiment[Classes | SeveralNumbers | Survival]
AUTOMATIC_SPLIT = "split"  # a label of this name is used unless something else is asked for
OF_THE_AGGREGATORS = "the aggregators' folds"


def with_mean_token(model: str) -> str:
    """The name of a model's CLS+mean: `a+a_mean`."""
    return "+".join(f"{name}+{name}_mean" for name in model.split("+"))


def compared_models(snapshot: Snapshot, options: ProbeOptions) -> list[str]:
    """The models to score, as the store spells them, each followed by its CLS+mean if that is asked for."""
    names = []
    for model in as_list(options.models):
        name = "+".join(snapshot.model(part).model for part in split_names(model))
        names += [name, with_mean_token(name)] if options.mean_token else [name]
    return list(dict.fromkeys(names))


def plan_probe(
    snapshot: Snapshot, options: ProbeOptions, aggregators: Experiment[Objective] | None = None
) -> ProbeExperiment:
    """Check the options of `probe` against the store. In a study, it takes the `aggregators`' patients and folds."""
    tests = planning.external_cohorts(snapshot, options)
    question = _Question.of(planning.pooled(snapshot, [options.cohort, *tests]), options)
    experiment = _like(aggregators, question, options) if aggregators else _alone(snapshot, question, options, tests)
    for participants in experiment.participants:
        log.info(participants.summary(experiment.class_counts(participants)))
    planning.warn_of_overlaps(experiment.participants, options.group)
    planning.tell_of_leaks(experiment)

    is_classes = isinstance(experiment.objective, Classes)
    for fold in experiment.folds:
        if len(fold.train) < 2 or (is_classes and np.ptp(experiment.targets[fold.train]) == 0):
            raise InputError(f"Fold {fold.number} has only one class or sample to train on. Check the split.")
        if options.protocol == "cox" and not experiment.targets[fold.train, 1].any():
            counts = events.describe(experiment.participants[0].counts)
            raise InputError(f"Fold {fold.number} would train without an event. {counts}. Add patients.")
        if options.protocol == "knn" and len(fold.train) <= options.neighbours:
            raise InputError(
                f"Fold {fold.number} has only {len(fold.train)} samples to train on, so all would be everyone's "
                f"neighbours. Lower -k from {options.neighbours}."
            )
    shots = sorted(set(options.shots))
    few = [folds.few_shot(fold, experiment.targets, number) for number in shots for fold in experiment.folds]
    return replace(experiment, folds=[*few, *experiment.folds])


@dataclass(frozen=True)
class _Question:
    """What a probe is to predict, from which models, and for what kind of sample."""

    models: list[str]
    labels: dict[str, str]  # the column for each role. Expression has none.
    per: str
    of_tiles: bool  # whether the target is a tile's own, so that it is known only once tiles are listed
    status: events.EventColumn | None

    @classmethod
    def of(cls, everyone: Cohort, options: ProbeOptions) -> "_Question":
        models, columns = compared_models(everyone.snapshot, options), _columns(everyone, options)
        levels = [everyone.level(name) for name in columns] or ["tile"]
        per = options.per or next(unit for unit in UNITS if unit in levels)
        if "tile" in levels and per != "tile":
            raise InputError(
                f"{listing(columns or [EXPRESSION])} cannot be probed per {per}. "
                "A tile label needs tiles; others also take slide or patient."
            )
        if options.protocol == "abmil" and per == "tile":
            raise InputError(
                "abmil learns from bags, so it needs a label of patients or slides. For tiles use logistic."
            )
        if status := events.EventColumn.of(vars(options)):
            status.require_fitting_name()
            if per == "tile":
                raise InputError("cox predicts the survival of patients, so it takes no tiles. Use a patient's label.")
        roles = SeveralNumbers(tuple(columns)).roles if options.protocol == "ridge" else ["label"]
        return cls(models, dict(zip(roles, columns, strict=True)), per, "tile" in levels, status)

    @property
    def slide_labels(self) -> dict[str, str]:
        return {} if self.of_tiles else self.labels

    def asked_of(self, participants: Participants) -> Participants:
        """An aggregator's participants, with this question's labels and samples."""
        if not self.status:  # a survival task has the same labels for both
            participants = replace(participants, status=None).with_labels(self.slide_labels)
        return participants.sampled_per(self.per)

    def samples(self, *participants: Participants) -> Samples:
        if self.per == "tile":
            return Samples.of_tiles(*participants, labels=self.labels)
        return Samples.of_bags(*participants, models=self.models)


def _columns(everyone: Cohort, options: ProbeOptions) -> list[str]:
    """The labels to predict, or none for the spots' expression."""
    is_ridge = options.protocol == "ridge"
    try:
        return list(
            dict.fromkeys(map(everyone.catalog.label, split_names(options.label) if is_ridge else [options.label]))
        )
    except QueryError as error:
        if is_ridge and identifier(options.label) == EXPRESSION:
            return []
        if "spot" in everyone.catalog.names("tile"):
            raise QueryError(f"{error} For genes, give --label {EXPRESSION} --protocol ridge.") from None
        raise


def _alone(snapshot: Snapshot, question: _Question, options: ProbeOptions, tests: list[Cohorts]) -> ProbeExperiment:
    """A probe's own experiment. A slide that lacks a model, or a copy in a test cohort, is refused, not left out."""
    of_tiles, members = question.per == "tile", tuple(dict.fromkeys(split_names(question.models)))
    among = planning.pooled(snapshot, [options.cohort, *tests]) if tests and not options.test_where else None
    select = partial(planning.selected, snapshot, labels=question.slide_labels, of_tiles=of_tiles, among=among)
    select = partial(select, status=question.status)
    training = select(options.cohort, options.where or None)
    training = planning.with_known_group(training, None if tests else options.group)
    source, is_automatic = _split_source(options, training)
    given = None
    if source is not None and not of_tiles:
        given = GivenSplit.read(source, training)
        if is_automatic and _says_nothing(given.columns):
            given = None
    training = (given.narrow(training) if given else training).with_events().subsample(options.patients, options.seed)
    training = training.with_models(members, options.tiling, question.per, leave_out=False)

    where = options.test_where or options.where or None
    external = [select(test, where, without_normal=training.keeps_normal_out, like=training) for test in tests]
    external = [planning.without_training_people(test, training).with_events() for test in external]
    external = [test.with_models(members, training.tiling, question.per, leave_out=False) for test in external]
    experiment = _with_objective(question, options, training, external)
    samples = experiment.samples

    # A split of tiles is read once they are listed. One of slides is carried over to the samples.
    ids, columns = training.slides, given.columns_for(training) if given else None
    if source is not None and of_tiles:
        own = samples.rows_of(samples.participants[0])
        ids, columns = samples.ids[own], given_splits.of_tiles(source, samples)[own]
        if is_automatic and _says_nothing(columns):
            columns = None
    if external:
        fixed = [_fold_for_tests(samples, ids, columns, options.drop_leaks)]
    elif columns is None:
        return replace(experiment, folds=_drawn(experiment, options))
    elif given:
        fixed = folds.carried_over(
            given.folds(training, given_splits.by_length, options.drop_leaks), ids, samples.table
        )
    else:
        fixed = given_splits.given_folds(columns, samples.groups, ids, given_splits.by_length, options.drop_leaks)
    if not external:
        folds.require_group_untrained(fixed, samples.cohort, samples.table, options.group)
    if unused := len(samples.table) - len(np.unique(np.concatenate([r for f in fixed for r in f.parts.values()]))):
        log.warning(f"The split leaves out {count(unused, samples.per)}.")
    names = () if columns is None else tuple(columns.columns)
    return replace(experiment, folds=_for_each_seed(fixed, options), split_names=names)


def _like(aggregators: Experiment[Objective], question: _Question, options: ProbeOptions) -> ProbeExperiment:
    """The experiment with the aggregators' patients and folds. If it has test cohorts, each fold is scored on those."""
    training, *external = map(question.asked_of, aggregators.participants)
    experiment = _with_objective(question, options, training, external)
    samples = experiment.samples
    fixed = folds.carried_over(aggregators.folds, aggregators.samples.table, samples.table)
    if external:
        tested = np.setdiff1d(np.arange(len(samples.table)), samples.rows_of(training))
        fixed = [replace(fold, test=tested) for fold in fixed]
    return replace(experiment, folds=_for_each_seed(fixed, options), split_names=(OF_THE_AGGREGATORS,))


def _with_objective(
    question: _Question, options: ProbeOptions, training: Participants, tests: list[Participants]
) -> ProbeExperiment:
    """The experiment without its folds. Its classes are those of the training cohort."""
    if options.protocol == "ridge":
        return _for_ridge(question, options, question.samples(training, *tests))
    if question.status:
        if options.positive is not None:
            raise InputError("--positive must name one of two classes, and cox predicts a risk. Leave it out.")
        samples = question.samples(training, *tests)
        targets.encode(samples.table, Survival())  # what is no time is refused now
        return Experiment(options, samples, Survival(), [])
    column = question.labels["label"]
    if not question.of_tiles:
        objective = targets.probe_classes(column, training.slides["label"], options.positive)
        tests = [planning.of_known_classes(test, objective) for test in tests]
        return Experiment(options, question.samples(targets.respelled(training, objective), *tests), objective, [])
    samples = question.samples(training, *tests)
    objective = targets.probe_classes(column, samples.table["label"][samples.rows_of(training)], options.positive)
    samples = replace(samples, table=targets.spelled_as_classes(samples.table, objective))
    samples = samples.keep(pl.col("label").is_in(objective.names), f"whose label is none of {listing(objective.names)}")
    return Experiment(options, samples, objective, [])


def _for_ridge(question: _Question, options: ProbeOptions, samples: Samples) -> ProbeExperiment:
    if options.positive is not None:
        raise InputError("--positive must name one of two classes, and ridge predicts numbers. Leave it out.")
    if question.labels:
        objective = SeveralNumbers(tuple(question.labels.values()))
        if options.genes is not None:
            raise InputError(f"--genes goes with --label {EXPRESSION}, not with numeric labels.")
        targets.encode(samples.table, objective)  # text is refused now
        return Experiment(options, samples, objective, [])
    from tilebank.ingest.spots.expression import read_genes

    expression = Expression(samples, None if options.genes is None else read_genes(options.genes))
    objective = SeveralNumbers(tuple(expression.genes), choose_most_variable=options.genes is None)
    return Experiment(options, samples, objective, [], expression=expression)


def _split_source(options: ProbeOptions, training: Participants) -> tuple[Any, bool]:
    """The label or table that gives the split, if any, and whether it is used without being asked for."""
    catalog = training.everyone.catalog
    has_label = any(AUTOMATIC_SPLIT in catalog.names(level) for level in UNITS)
    if options.splits is None and not options.group and has_label:
        return AUTOMATIC_SPLIT, True
    return planning.split_source(options), False


def _says_nothing(split: pl.DataFrame) -> bool:
    """Whether a label has one value at most, as when all patches lie in a folder called train."""
    return split.to_series().drop_nulls().n_unique() < 2


def _fold_for_tests(samples: Samples, ids: pl.DataFrame, split: pl.DataFrame | None, drop_leaks: bool) -> FoldRows:
    """The one fold that reports on the test cohorts. `split` is of the training cohort's `ids`, and may validate."""
    own = samples.rows_of(samples.participants[0])
    fold = FoldRows(0, own, folds.NO_ROWS, folds.NO_ROWS)
    if split is not None and split.width == 1:
        parts = given_splits.parts_of(split.to_series())
        train, validation = (parts.list.contains(part).arg_true().to_numpy() for part in ("train", "validation"))
        if samples.per == "tile":
            fold = replace(fold, train=own[train], validation=own[validation])
        else:
            [fold] = folds.carried_over([replace(fold, train=train, validation=validation)], ids, samples.table)
    fold = replace(fold, test=np.setdiff1d(np.arange(len(samples.table)), own))
    if drop_leaks:
        fold = folds.without_leaks(fold, samples.groups, samples.ids)
    if not len(fold.test):
        names = listing(test.name for test in samples.participants[1:])
        raise InputError(f"No sample of {names} is selected and labelled. Check --where and the label.")
    folds.require_apart([fold], samples.groups, samples.ids, "--test", can_drop=True)
    return fold


def _drawn(experiment: ProbeExperiment, options: ProbeOptions) -> list[FoldRows]:
    """Folds by patient, or by `group`, drawn anew for each seed."""
    samples, unit = experiment.samples, options.group or "patient"
    groups = patient_groups(samples.cohort, samples.table, options.group) if options.group else samples.groups
    classes = experiment.targets if isinstance(experiment.objective, Classes) else None
    if len(np.unique(groups)) < 2:
        need = f"two values of {unit}" if options.group else "two patients"
        raise InputError(f"Folds by {unit} need {need}. Add another, or name a cohort with --test.")
    if classes is not None and len(rare := np.flatnonzero(folds.groups_by_class(classes, groups) < 2)):
        raise InputError(
            f"The classes {listing(experiment.classes[each] for each in rare)} occur in only one {unit} each, so they "
            "cannot be both learned and tested. Leave them out with --where; for a number, use --protocol ridge."
        )
    if isinstance(experiment.objective, Survival):
        classes = experiment.targets[:, 1].astype(int)  # each fold gets its share of the events
    if samples.anonymous.any() and not options.group:
        log.warning("Patches without a patient are split one by one. That flatters if several share a patient.")
    return [fold for seed in options.all_seeds for fold in folds.sklearn_folds(classes, groups, options.folds, seed)]


def _for_each_seed(fixed: list[FoldRows], options: ProbeOptions) -> list[FoldRows]:
    return [replace(fold, seed=seed) for seed in options.all_seeds for fold in fixed]
