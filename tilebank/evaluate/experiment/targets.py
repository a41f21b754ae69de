"""From labels as typed to what a network learns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import InputError, UsageError, listing
from tilebank.evaluate.experiment import events
from tilebank.evaluate.experiment.cases import Cases, describe, tally
from tilebank.evaluate.objectives import Classes, Objective, Regression, Survival
from tilebank.names import NUMBER, identifier
from tilebank.output.progress import log

# A numeric label with more values than this is taken for classes only on request.
MOST_GRADES, MOST_CLASSES = 10, 100
NEGATIVE = {spelling for spelling, event in events.KEPT_SPELLINGS.items() if not event}
NEGATIVE |= {"-", "neg", "negative", "low", "normal", "control", "wt", "wildtype", "wild type", "wild-type"}
NEGATIVE |= {"mss", "nonmsih", "non-msi-h", "unmethylated"}


def are_numbers(values: Iterable[str]) -> bool:
    return all(re.match(NUMBER, value) for value in values)


def classes(names: Sequence[str]) -> Classes:
    """Of two, the second is the positive one, unless its name says otherwise."""
    return Classes(tuple(names), 0 if len(names) == 2 and names[1].lower() in NEGATIVE else 1)


def choose_objective(cases: Cases, label: str, task: str | None, positive: str | None) -> Objective:
    tasks = Classes.task, Regression.task, Survival.task
    if task not in (None, *tasks):
        raise UsageError(f"There is no task {task!r}. Choose from {listing(tasks)}.")
    if "event" in cases.slides.columns or task == Survival.task:
        if "event" not in cases.slides.columns or task not in (None, Survival.task):
            raise UsageError("Survival, and no other task, needs --event or --censored. Give the time as --label.")
        return Survival()
    names = sorted(set(cases.slides["label"]))
    if numeric := are_numbers(names):  # 1 and 1.0 are one class
        names = sorted({float(name): name for name in reversed(names)}.values(), key=float)
    if len(names) < 2:
        raise InputError(
            f"{label} is {names[0]!r} for everyone in {cases.name} (left out: {describe(cases.counts['left_out'])}). "
            "Select patients who differ in it."
        )
    if task == Regression.task:
        return Regression()
    graded = len(names) <= MOST_GRADES and numeric and (len(names) == 2 or all(float(n).is_integer() for n in names))
    if len(names) > MOST_CLASSES or (numeric and not graded and task is None):
        raise InputError(
            f"{label} has {len(names):,} values ({listing(names)}), which do not look like classes. "
            "Give --task regression, or --event or --censored for survival, or make classes of it with "
            "`tilebank derive`."
        )
    if positive is None:
        return classes(names)
    if len(names) > 2 or str(positive) not in names:
        raise InputError(f"--positive must name one of two classes. {label} has {listing(names, 20)}.")
    return Classes(tuple(names), names.index(str(positive)))


def class_spellings(values: Iterable[str], names: tuple[str, ...], by_cohort: bool) -> dict[str, str]:
    """The class that each value stands for, where there is one.

    Numbers match by value. Where the cohort is the label, `cptac_luad` stands for `tcga_luad` if `luad` is a word of
    that class and of no other.
    """

    def words(name: str) -> set[str]:
        return set(identifier(name).split("_"))

    own = {name: words(name).difference(*(words(n) for n in names if n != name)) for name in names if by_cohort}
    numbers = {float(name): name for name in names} if are_numbers(names) else {}
    spellings = {}
    for value in values:
        if value in names:
            spellings[value] = value
        elif len(matches := [name for name in own if own[name] & words(value)]) == 1:
            log.info(f"The cohort {value} is taken as the class {matches[0]}.")
            spellings[value] = matches[0]
        elif are_numbers([value]) and float(value) in numbers:
            spellings[value] = numbers[float(value)]
    return spellings


def respelled(cases: Cases, objective: Objective, label: str) -> Cases:
    """With each label that stands for a class spelled as that class."""
    if not isinstance(objective, Classes):
        return cases
    spellings = class_spellings(cases.slides["label"].drop_nulls().unique(), objective.names, label == "cohort")
    return replace(cases, slides=cases.slides.with_columns(pl.col("label").replace(spellings)))


def class_counts(cases: Cases, objective: Objective) -> dict[str, int]:
    if not isinstance(objective, Classes):
        return {}
    return dict.fromkeys(objective.names, 0) | tally(cases.table["label"].drop_nulls())


def encode(table: pl.DataFrame, objective: Objective) -> NDArray:
    """The targets of a table's rows."""
    labels = table["label"]
    if isinstance(objective, Classes):
        return labels.replace_strict(objective.names, range(len(objective.names))).to_numpy()
    numbers = labels.cast(pl.Float64, strict=False)
    wrong = ~numbers.is_finite().fill_null(False) | ((numbers < 0) & isinstance(objective, Survival))
    if wrong.any():
        need = "a time of 0 or more" if isinstance(objective, Survival) else "a number"
        found = listing(f"{row[0]!r} for patient {row[1]}" for row in table.filter(wrong)["label", "patient_id"].rows())
        raise InputError(f"For {objective.task} the label must be {need}, but it is {found}. Correct or clear these.")
    if isinstance(objective, Regression):
        return numbers.to_numpy()
    return np.c_[numbers.to_numpy(), events.happened(table["event"]).to_numpy()]
