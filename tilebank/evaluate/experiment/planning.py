"""Everything about a training run that can be decided and checked before a vector is read."""

import json
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import InputError, UsageError, count, listing
from tilebank.evaluate import presets
from tilebank.evaluate.experiment import events, targets
from tilebank.evaluate.experiment.cases import Cases, describe
from tilebank.evaluate.objectives import Classes, Objective, Survival
from tilebank.evaluate.runs import run_folder
from tilebank.names import split_names
from tilebank.output.progress import log
from tilebank.query import splits
from tilebank.query.cohort import Cohort
from tilebank.query.labels.catalog import PATIENT
from tilebank.store.bank import Bank
from tilebank.store.scales import require_one_scale

PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
PARTS |= dict.fromkeys(["val", "valid", "validation"], "validation")
# Stopping by fewer patients, or fewer of a class, mostly follows noise, and they are of more use in training.
FEWEST_VALIDATING, FEWEST_OF_A_CLASS = 20, 3
STAMP_SEED = 1337
SMALL_COHORT = 50


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `train`. Those left as None follow the preset or the data."""

    cohort: str
    label: str
    model: Any
    where: str | None = None
    test: Any = ()
    test_where: str | None = None
    tiling: str | None = None
    patients: int | None = None
    task: str | None = None
    event: str | None = None
    censored: str | None = None
    positive: str | None = None
    folds: int = 5
    group: str | None = None
    split: str | None = None
    seed: int = 0
    preset: str = "default"
    aggregator: str | None = None
    epochs: int | None = None
    patience: int | None = None
    bag_size: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None

    def training(self) -> presets.Preset:
        tunable = "epochs", "patience", "bag_size", "batch_size", "learning_rate"
        changes = {name: value for name in tunable if (value := getattr(self, name)) is not None}
        for name, value in changes.items():
            if not isinstance(value, int | float if name == "learning_rate" else int) or not 0 < value < math.inf:
                kind = "number" if name == "learning_rate" else "whole number"
                raise UsageError(f"--{name.replace('_', '-')} must be a {kind} above 0. Got {value!r}.")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**31:
            raise UsageError(f"--seed must be a whole number from 0 to {2**31 - 1}. Got {self.seed!r}.")
        if self.batch_size:
            changes["min_batches"] = 1
        return replace(presets.preset(self.preset, self.aggregator), **changes)


@dataclass(frozen=True)
class Plan:
    """`splits` has each patient's part in each fold, and `record` is the content of run.json."""

    settings: Settings
    preset: presets.Preset
    objective: Objective
    train: Cases
    tests: list[Cases]
    splits: pl.DataFrame
    record: dict[str, Any]

    def bags(self, fold: int, part: str) -> NDArray:
        """The numbers of the training cohort's bags in one part of a fold."""
        chosen = self.splits.filter(fold=fold, part=part)
        return self.train.table.with_row_index().join(chosen, on=PATIENT)["index"].sort().to_numpy().astype(int)


def supplied_folds(cohort: Cohort, column: str) -> list[dict[str, Cohort]]:
    """A label of train, validation and test makes one fold. Any other names the fold that tests each patient."""
    sides = cohort.split(column)
    if len(sides) > 1 and not any(name.lower() in PARTS for name in sides):
        order = sorted(sides, key=float if targets.are_numbers(sides) else str)
        rest = {name: cohort.ids.join(sides[name].ids, on=PATIENT, how="anti", maintain_order="left") for name in order}
        return [{"train": replace(cohort, ids=rest[name]), "test": sides[name]} for name in order]
    parts = {PARTS.get(name.lower(), ""): side for name, side in sides.items()}
    if "" in parts or len(parts) < len(sides) or not {"train", "test"} <= parts.keys():
        raise InputError(f"{column} has {listing(sides)}. A split has train, test and maybe val, or fold numbers.")
    return [parts]


def stamp_folds(cases: Cases, k: int, seed: int) -> list[dict[str, Cohort]]:
    """The benchmark paper's own splits, 60 / 20 / 20 for five folds. Seed 0 gives its patients."""
    from sklearn.model_selection import StratifiedKFold, train_test_split

    table, folds = cases.table.sort("patient_id", "cohort"), []
    labels, state = table["label"].to_numpy(), STAMP_SEED + seed
    try:
        for rest, test in StratifiedKFold(k, shuffle=True, random_state=state).split(labels, labels):
            train, validation = train_test_split(rest, stratify=labels[rest], random_state=state)
            parts = {"train": train, "validation": validation, "test": test}
            folds.append({part: cases.cohort.keep(table[rows]) for part, rows in parts.items()})
            splits.require_apart(cases.cohort.snapshot, {part: side.ids for part, side in folds[-1].items()})
    except ValueError as error:
        raise InputError(f"STAMP's splits do not fit this cohort ({error}) Use the default preset.") from None
    return folds


def make_splits(cases: Cases, settings: Settings, objective: Objective) -> pl.DataFrame:
    stratify = cases.strata(settings.label)
    if settings.split:
        folds = supplied_folds(cases.cohort, settings.split)
    elif settings.preset == "stamp" and isinstance(objective, Classes) and not settings.group:
        if cases.slides.n_unique([*PATIENT, "label"]) > len(cases.table):
            raise InputError("The stamp preset needs one label per patient. Use the default preset.")
        folds = stamp_folds(cases, settings.folds, settings.seed)
    else:
        folds = [f._asdict() for f in cases.cohort.folds(settings.folds, stratify, settings.seed, settings.group)]
    for parts in folds:
        if "validation" not in parts and len(parts["train"]) >= 5 * FEWEST_VALIDATING:
            train, validation = parts["train"].folds(5, stratify, settings.seed)[0]
            held = cases.table.join(validation.patient_ids, on=PATIENT)
            if not isinstance(objective, Classes) or all(
                (held["label"] == name).sum() >= FEWEST_OF_A_CLASS for name in objective.names
            ):
                parts.update(train=train, validation=validation)
    return pl.concat(
        side.patient_ids.with_columns(fold=pl.lit(fold, pl.Int64), part=pl.lit(part))
        for fold, parts in enumerate(folds)
        for part, side in parts.items()
    ).sort("fold", *PATIENT)


def external_cases(train: Cases, name: str, settings: Settings, objective: Objective) -> Cases:
    snapshot = train.everyone.snapshot
    cases = Cases.of(
        snapshot, name, settings.test_where, settings.label, train.status, train.keeps_normal_out
    ).labelled()
    cases = targets.respelled(cases, objective, settings.label.lower())
    if isinstance(objective, Classes):
        cases = cases.keep(pl.col("label").is_in(objective.names), f"label is none of {listing(objective.names)}")
    copies = splits.copies(snapshot, pl.concat([train.everyone.ids, cases.everyone.ids]))
    seen = copies.join(copies.join(train.slides, on=PATIENT, how="semi"), on="link", how="semi")
    cases = cases.keep(cases.slides.join(seen, on=PATIENT, how="anti"), "has a copy of a training slide")
    cases = cases.having(train.models, train.tiling, train.per_slide).with_events()
    require_one_scale(snapshot, pl.concat([train.cohort.ids, cases.cohort.ids]), train.models, train.bags.tiling)
    targets.encode(cases.table, objective)
    return cases


def check_folds(plan: Plan) -> None:
    """Refuse folds that cannot be trained, and say now which cannot be scored."""
    objective, folds = plan.objective, plan.record["folds"]
    values = targets.encode(plan.train.table, objective)
    counts, unscored = targets.class_counts(plan.train, objective), 0
    for fold in range(folds):
        train, test = plan.bags(fold, "train"), plan.bags(fold, "test")
        if not len(train) or not len(test):
            raise InputError(f"Fold {fold} has nobody with vectors on one side. Use fewer folds, or add patients.")
        if counts and len(set(values[train])) < len(counts):
            raise InputError(
                f"Fold {fold} would train without a class ({describe(counts)}). Each class needs patients in two "
                "folds: leave rare ones out with --where, or merge them with `tilebank derive`."
            )
        if isinstance(objective, Survival) and not values[train, 1].any():
            raise InputError(
                f"Fold {fold} would train without an event. {events.describe(plan.train.counts)}. Add patients."
            )
        unscored += len(set(values[test])) < len(counts) if counts else 0
    if unscored:
        choice = f"--folds {min(counts.values())}" if min(counts.values()) < folds else "Fewer folds"
        log.warning(
            f"{unscored} of {count(folds, 'test fold')} will lack a class ({describe(counts)}), so their metrics are "
            f"undefined. {choice} would let each fold have every class."
        )
    if len(plan.train.cohort) < SMALL_COHORT:
        log.warning(f"{count(len(plan.train.cohort), 'patient')} prove little: mind the width of the intervals.")
    copies = splits.copies(plan.train.everyone.snapshot, plan.train.cohort.ids)
    if names := [" = ".join(ids) for ids in copies.group_by("link").agg("slide_id")["slide_id"]]:
        log.warning(f"Copies of one slide under several patients stay in one fold: {listing(sorted(set(names)))}.")


def plan(bank: Bank, **options: Any) -> Plan:
    """Check the options of `train`, and say who takes part. Nothing is trained or written."""
    settings, snapshot = Settings(**options), bank.snapshot
    preset = settings.training()
    others = [settings.test] if isinstance(settings.test, str) else settings.test or ()
    name, *others = ("+".join(split_names(cohorts)) for cohorts in (settings.cohort, *others))
    members = split_names([name, *others])
    if twice := sorted({member for member in members if members.count(member) > 1}):
        raise InputError(f"The cohort {twice[0]} is named twice. A cohort is either trained on or tested, and once.")

    if status := events.Status.of(vars(settings)):
        status.require_fitting_name()
    cases = Cases.of(snapshot, name, settings.where, settings.label, status).labelled()
    if settings.split:
        cases = cases.keep(cases.cohort.labels(settings.split).drop_nulls(), "not in the split")
    cases = cases.with_events()
    if settings.patients is not None:
        drawn = cases.cohort.subsample(settings.patients, cases.strata(settings.label), settings.seed)
        cases = cases.keep(drawn.ids, "not in the subsample")
    objective = targets.choose_objective(cases, settings.label, settings.task, settings.positive)
    if preset.stop_on != "loss" and not isinstance(objective, Classes):
        raise InputError(f"The {settings.preset} preset is for classes. Use the default preset for {objective.task}.")
    # The folds are dealt before the model is looked at, so that every model gets the same ones.
    cases = targets.respelled(cases, objective, settings.label.lower())
    train = cases.having(settings.model, settings.tiling)
    dealt = make_splits(cases, settings, objective)
    parts = dealt.join(train.slides, on=PATIENT, how="semi", maintain_order="left")
    tests = [external_cases(train, other, settings, objective) for other in others]

    record = run_folder.provenance(snapshot, "train", train.models, train.bags.tiling, asdict(settings), members)
    names = objective.names if isinstance(objective, Classes) else ()
    record |= {
        "task": objective.task,
        "classes": names,
        "positive": names[objective.positive] if isinstance(objective, Classes) and len(names) == 2 else None,
        "folds": dealt["fold"].n_unique(),
        "training": asdict(preset),
        "data": train.digest(train.table, parts),
        "normal_tissue": run_folder.LEFT_OUT if train.keeps_normal_out else "kept",
        "cohorts": {},
    }
    for each in train, *tests:
        classes = targets.class_counts(each, objective)
        log.info(each.summary(classes))
        role = {"role": "train" if each is train else "test", "members": split_names(each.name)}
        record["cohorts"][each.name] = role | {"classes": classes} | each.counts
        each.bags  # noqa: B018 (grids that cannot be paired are refused here)
    record = json.loads(json.dumps(record, default=lambda value: np.asarray(value).tolist()))
    result = Plan(settings, preset, objective, train, tests, parts, record)
    check_folds(result)
    return result
