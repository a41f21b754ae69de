"""From labels as typed to what a network learns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import InputError, UsageError, listing
from tilebank.evaluate.experiment import events
from tilebank.evaluate.experiment.participants import Participants, describe, tally
from tilebank.evaluate.objectives import (
    Classes,
    Learned,
    Objective,
    Regression,
    SeveralLabels,
    SeveralNumbers,
    Survival,
)
from tilebank.names import NUMBER, identifier
from tilebank.output.progress import log

# A numeric label with more values than this is taken for classes only on request.
MAX_GRADES = 10
MAX_CLASSES, MAX_PROBE_CLASSES = 100, 1000
NEGATIVE = {spelling for spelling, event in events.KEPT_SPELLINGS.items() if not event}
NEGATIVE |= {"-", "neg", "negative", "low", "normal", "control", "wt", "wildtype", "wild type", "wild-type"}
NEGATIVE |= {"mss", "nonmsih", "non-msi-h", "unmethylated"}


def are_numbers(values: Iterable[str]) -> bool:
    return all(re.match(NUMBER, value) for value in values)


def named_by_value(values: Iterable[str]) -> dict[str, str]:
    """Each value's plainest spelling, such as `2.5` for `2.50` and `1` for `01`. Nothing, unless all are numbers."""
    if not are_numbers(values := list(values)):
        return {}
    return {value: str(_number(value)).removesuffix(".0") for value in values}


def _number(text: str) -> int | float:
    """Whole numbers stay exact, however long."""
    return int(text) if re.fullmatch(r"[+-]?[0-9]{1,100}", text) else float(text)


def _distinct(labels: pl.Series) -> list[str]:
    """The values in order. Numbers are ordered by value, and 1 and 1.0 are one."""
    names = sorted(labels.drop_nulls().unique())
    if are_numbers(names):
        return sorted({_number(name): name for name in reversed(names)}.values(), key=_number)
    return names


def _classes(label: str, names: Sequence[str], positive: str | float | None) -> Classes:
    """Of two classes the second is the positive one, unless its name or `positive` says otherwise."""
    if positive is None:
        return Classes(tuple(names), 0 if len(names) == 2 and names[1].lower() in NEGATIVE else 1)
    meant = class_spellings([str(positive)], tuple(names), by_cohort=False).get(str(positive))
    if len(names) != 2 or meant is None:
        raise InputError(f"--positive must name one of two classes. {label} has {listing(names, 20)}.")
    return Classes(tuple(names), names.index(meant))


def choose_objective(participants: Participants, task: str | None, positive: str | float | None) -> Objective:
    """What an aggregator learns from the participants' labels. Classes keep the spelling that they were typed in."""
    label = participants.labels["label"]
    if participants.status or task == Survival.task:
        if not participants.status or task not in (None, Survival.task):
            raise UsageError("Survival, and no other task, needs --event or --censored. Give the time as --label.")
        return Survival()
    names = _distinct(participants.slides["label"])
    if len(names) < 2:
        left_out = describe(participants.counts["left_out"])
        raise InputError(
            f"{label} is {names[0]!r} for everyone in {participants.name} (left out: {left_out}). "
            "Select patients who differ in it."
        )
    if task == Regression.task:
        return Regression()
    if len(names) > MAX_CLASSES or (task is None and are_numbers(names) and not _are_grades(names)):
        raise InputError(
            f"{label} has {len(names):,} values ({listing(names)}), which do not look like classes. "
            "Give --task regression, or --event or --censored for survival, or make classes of it with "
            "`tilebank derive`."
        )
    return _classes(label, names, positive)


def _are_grades(numbers: Sequence[str]) -> bool:
    return len(numbers) == 2 or (len(numbers) <= MAX_GRADES and all(float(each).is_integer() for each in numbers))


def probe_classes(label: str, values: pl.Series, positive: str | float | None) -> Classes:
    """The classes that a probe learns from these values. Those that are numbers are named by their value."""
    names = _distinct(values)
    if not 2 <= len(names) <= MAX_PROBE_CLASSES:
        raise InputError(
            f"{label} has the values {listing(names)}, and a probe of classes needs 2 to {MAX_PROBE_CLASSES:,}. "
            "Check the selection; for a number, use --protocol ridge."
        )
    return _classes(label, list(named_by_value(names).values()) or names, positive)


def class_spellings(values: Iterable[str], names: tuple[str, ...], by_cohort: bool) -> dict[str, str]:
    """The class that each value stands for, where there is one.

    Numbers match by value. Where the cohort is the label, `cptac_luad` stands for `tcga_luad` if `luad` is a word of
    that class and of no other.
    """

    def words(name: str) -> set[str]:
        return set(identifier(name).split("_"))

    own = {name: words(name).difference(*(words(n) for n in names if n != name)) for name in names if by_cohort}
    numbers = {_number(name): name for name in names} if are_numbers(names) else {}
    spellings = {}
    for value in values:
        if value in names:
            spellings[value] = value
        elif len(matches := [name for name in own if own[name] & words(value)]) == 1:
            log.info(f"The cohort {value} is taken as the class {matches[0]}.")
            spellings[value] = matches[0]
        elif are_numbers([value]) and _number(value) in numbers:
            spellings[value] = numbers[_number(value)]
    return spellings


def spelled_as_classes(table: pl.DataFrame, objective: Classes, by_cohort: bool = False) -> pl.DataFrame:
    """The table with each label that stands for a class spelled as that class."""
    spellings = class_spellings(table["label"].drop_nulls().unique(), objective.names, by_cohort)
    return table.with_columns(pl.col("label").replace(spellings))


def respelled(participants: Participants, objective: Objective) -> Participants:
    """The participants with their labels spelled as the classes, if the objective has any."""
    if not isinstance(objective, Classes):
        return participants
    by_cohort = participants.labels["label"] == "cohort"
    return replace(participants, slides=spelled_as_classes(participants.slides, objective, by_cohort))


def class_counts(table: pl.DataFrame, objective: Learned | SeveralNumbers) -> dict[str, int]:
    """How many rows of each class a table has. Nothing, if the objective has no classes."""
    if not isinstance(objective, Classes):
        return {}
    return dict.fromkeys(objective.names, 0) | tally(table["label"].drop_nulls())


def predicted(table: pl.DataFrame, objective: Objective) -> NDArray:
    """The (rows, classes) probabilities of a table of predictions, or its one column of values."""
    return np.column_stack([table[name] for name in objective.columns])


def score(table: pl.DataFrame, objective: Objective) -> dict[str, float]:
    """The metrics of a table of labels and predictions."""
    return objective.metrics(encode(table, objective), predicted(table, objective))


def encode(table: pl.DataFrame, objective: Learned | SeveralNumbers) -> NDArray:
    """The targets of a table's rows: class numbers, numbers, or (time, event) pairs."""
    if isinstance(objective, SeveralNumbers):
        columns = table.select(objective.roles).cast(pl.Float64, strict=False).to_numpy()
        if not np.isfinite(columns).all():
            raise InputError("ridge needs numeric labels, or --label expression.")
        return columns
    if isinstance(objective, SeveralLabels):
        columns = np.full((len(table), len(objective.parts)), np.nan)
        for column, role, part in zip(columns.T, objective.roles, objective.parts, strict=True):
            column[table[role].is_not_null().to_numpy()] = encode(
                table.select("patient_id", label=role).drop_nulls(), part
            )
        return columns
    labels = table["label"]
    if isinstance(objective, Classes):
        return labels.replace_strict(objective.names, range(len(objective.names))).to_numpy().astype(int)
    numbers = labels.cast(pl.Float64, strict=False)
    wrong = ~numbers.is_finite().fill_null(False) | ((numbers < 0) & isinstance(objective, Survival))
    if wrong.any():
        need = "a time of 0 or more" if isinstance(objective, Survival) else "a number"
        found = listing(f"{row[0]!r} for patient {row[1]}" for row in table.filter(wrong)["label", "patient_id"].rows())
        raise InputError(f"For {objective.task} the label must be {need}, but it is {found}. Correct or clear these.")
    if isinstance(objective, Regression):
        return numbers.to_numpy()
    return np.c_[numbers.to_numpy(), events.happened(table["event"]).to_numpy()]
