"""Which samples train, validate and test. A person, or a copy of their slide, is never on two sides.

There are three ways to assign folds, each of which published results rest on. All return `FoldRows`s.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from tilebank.errors import InputError, listing
from tilebank.evaluate.experiment.participants import Participants
from tilebank.evaluate.experiment.samples import Rows, patient_groups
from tilebank.evaluate.objectives import Classes, Learned
from tilebank.query.cohort import Cohort, draw_folds
from tilebank.query.labels.catalog import IDS, PATIENT, SLIDE
from tilebank.query.people import person_key

NO_ROWS = np.arange(0)
STAMP_SEED = 1337
# Stopping by fewer patients, or fewer of a class, mostly follows noise, and they are of more use in training.
MIN_VALIDATING, MIN_VALIDATING_OF_A_CLASS = 20, 3


@dataclass(frozen=True)
class FoldRows:
    """The row numbers of each part. `shots` is the number of training samples a class, where they were cut down."""

    number: int
    train: Rows
    validation: Rows
    test: Rows
    seed: int = 0
    shots: int | None = None
    leaks: pl.DataFrame | None = field(default=None, compare=False)  # the ids of slides taken out, and their `part`

    @property
    def parts(self) -> dict[str, Rows]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def learning(self) -> Rows:
        """The rows that anything is learned or chosen from."""
        return np.r_[self.train, self.validation]


def hashed_folds(participants: Participants, k: int, seed: int, group: str | None) -> list[FoldRows]:
    """`Cohort.folds`, in which a patient's place depends on a hash of their id. Rows are the participants' slides."""
    pairs = draw_folds(participants.cohort, k, participants.strata, seed, group)
    slides = participants.slides
    return [
        FoldRows(n, _rows(slides, train.ids), NO_ROWS, _rows(slides, test.ids)) for n, (train, test) in enumerate(pairs)
    ]


def stamp_folds(participants: Participants, k: int, seed: int) -> list[FoldRows]:
    """The benchmark paper's own splits, 60 / 20 / 20 for five folds. Seed 0 gives its patients."""
    from sklearn.model_selection import StratifiedKFold, train_test_split

    slides, patients = participants.slides, participants.patients.sort("patient_id", "cohort")
    if slides.n_unique([*PATIENT, "label"]) > len(patients):
        raise InputError("The stamp preset needs one label per patient. Use the default preset.")
    patients = patients.with_columns(person_key(patients, participants.cohort.snapshot))
    people = patients.unique("person", keep="first", maintain_order=True)
    labels, state, folds = people["label"].to_numpy(), STAMP_SEED + seed, list[FoldRows]()
    try:
        for rest, test in StratifiedKFold(k, shuffle=True, random_state=state).split(labels, labels):
            parts = *train_test_split(rest, stratify=labels[rest], random_state=state), test
            train, validation, test = (_rows(slides, patients.join(people[part], on="person")) for part in parts)
            folds.append(FoldRows(len(folds), train, validation, test))
    except ValueError as error:
        raise InputError(f"STAMP's splits do not fit this cohort ({error}) Use the default preset.") from None
    require_apart(folds, patient_groups(participants.cohort, slides), slides, "STAMP's split")
    return folds


def sklearn_folds(classes: Rows | None, groups: Rows, k: int, seed: int | None) -> list[FoldRows]:
    """scikit-learn's folds, stratified by any `classes`. Too few groups give fewer folds; no seed, no shuffling."""
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold

    distinct, options = len(np.unique(groups)), {"shuffle": seed is not None, "random_state": seed}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of classes too rare to be in every fold
        if classes is None:
            pairs = GroupKFold(min(k, distinct), **options).split(groups, groups=groups)
        elif distinct == len(groups):
            pairs = StratifiedKFold(min(k, np.bincount(classes).max()), **options).split(classes, classes)
        else:
            k = min(k, distinct, np.bincount(classes).max())
            pairs = StratifiedGroupKFold(k, **options).split(classes, classes, groups)
        filled = [(train, test) for train, test in pairs if len(test)]
    return [FoldRows(number, train, NO_ROWS, test, seed or 0) for number, (train, test) in enumerate(filled)]


def with_validation(fold: FoldRows, participants: Participants, objective: Learned, seed: int) -> FoldRows:
    """Set a fifth of the training patients aside for early stopping, if the fold has none and they are enough."""
    slides = participants.slides
    training: Cohort = replace(participants.cohort, ids=participants.cohort.ids[fold.train])
    if len(fold.validation) or len(training) < 5 * MIN_VALIDATING:
        return fold
    train, validation = draw_folds(training, 5, participants.strata, seed)[0]
    if isinstance(objective, Classes):
        labels = participants.patients.join(validation.patient_ids, on=PATIENT)["label"]
        if any((labels == name).sum() < MIN_VALIDATING_OF_A_CLASS for name in objective.names):
            return fold
    return replace(fold, train=_rows(slides, train.ids, SLIDE), validation=_rows(slides, validation.ids, SLIDE))


def carried_over(folds: Sequence[FoldRows], old: pl.DataFrame, new: pl.DataFrame) -> list[FoldRows]:
    """Folds over the rows of `old`, as folds over those rows of `new` that have the same slides or patients."""
    key = SLIDE if "slide_id" in old and "slide_id" in new else PATIENT
    ids = old.select(key)

    def moved(rows: Rows) -> Rows:
        return _rows(new, ids[rows], key)

    return [replace(f, train=moved(f.train), validation=moved(f.validation), test=moved(f.test)) for f in folds]


def few_shot(fold: FoldRows, classes: Rows, shots: int) -> FoldRows:
    """`shots` training samples of each class, and no validation. A seed's smaller samples lie within its larger."""
    order = np.random.default_rng([fold.seed, fold.number]).permutation(fold.train)
    members = [order[classes[order] == each] for each in np.unique(classes[order])]
    if (fewest := min(map(len, members))) < shots:
        raise InputError(
            f"A class has only {fewest} training samples in fold {fold.number}. Lower --shots from {shots}."
        )
    train = np.sort(np.concatenate([rows[:shots] for rows in members]))
    return replace(fold, train=train, validation=NO_ROWS, shots=shots)


def without_leaks(fold: FoldRows, groups: Rows, ids: pl.DataFrame) -> FoldRows:
    """Keep training as it is. Validation loses whoever trains, and the test loses whoever trains or validates."""
    # Some splits repeat their test list as the validation list. It stays the one that is reported.
    is_repeat = np.array_equal(fold.validation, fold.test)
    seen = fold.train if is_repeat else np.concatenate([fold.train, fold.validation])
    leaking = {
        "validation": np.isin(groups[fold.validation], groups[fold.train]) | is_repeat,
        "test": np.isin(groups[fold.test], groups[seen]),
    }
    slides = ids.select(name if name in ids else pl.lit(None, pl.String).alias(name) for name in IDS)
    gone = (slides[fold.parts[part][rows]].with_columns(part=pl.lit(part)) for part, rows in leaking.items())
    validation, test = (fold.parts[part][~rows] for part, rows in leaking.items())
    return replace(fold, validation=validation, test=test, leaks=pl.concat(gone).unique(maintain_order=True))


def require_apart(
    folds: Sequence[FoldRows], groups: Rows, ids: pl.DataFrame, split: str, can_drop: bool = False
) -> None:
    """Refuse a fold that has one group, which is a patient and the copies of their slides, in two of its parts."""
    for fold in folds:
        sides = np.concatenate([np.unique(groups[rows]) for rows in fold.parts.values()])
        if len(shared := np.flatnonzero(np.bincount(sides) > 1)):
            names = ids["patient_id"].filter(np.isin(groups, shared)).unique(maintain_order=True)
            first = "Take the leaking test samples out with --drop-leaks" if can_drop else "Correct it"
            raise InputError(
                f"{split} puts the patients {listing(names)}, or copies of their slides, on two sides. "
                f"{first}, leave these out with --where, or draw folds by patient with --splits none."
            )


def require_group_untrained(folds: Sequence[FoldRows], cohort: Cohort, rows: pl.DataFrame, group: str | None) -> None:
    """Refuse given folds over these rows that test a value of the label `group` after learning from it."""
    if not group:
        return
    groups = patient_groups(cohort, rows, group)
    for fold in folds:
        if np.isin(groups[fold.test], groups[np.concatenate([fold.train, fold.validation])]).any():
            raise InputError(
                f"--splits has a value of {group} on two sides of fold {fold.number}, which --group forbids. "
                "Leave out one of the two options."
            )


def groups_by_class(classes: Rows, groups: Rows) -> Rows:
    """In how many groups each class occurs."""
    number = classes.max() + 1
    return np.bincount(np.unique(groups * number + classes) % number)


def _rows(frame: pl.DataFrame, chosen: pl.DataFrame, key: list[str] = PATIENT) -> Rows:
    """The numbers of the rows that belong to the chosen patients or slides."""
    found = frame.select(key).with_row_index().join(chosen.select(key), on=key, how="semi")
    return found["index"].sort().to_numpy().astype(int)
