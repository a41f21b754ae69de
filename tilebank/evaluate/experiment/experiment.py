"""An experiment: samples, what is learned from them, and the folds. It is planned before any vector is read."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np
import polars as pl
import xxhash

from tilebank.evaluate.experiment import targets
from tilebank.evaluate.experiment.expression import Expression
from tilebank.evaluate.experiment.folds import FoldRows
from tilebank.evaluate.experiment.participants import Participants
from tilebank.evaluate.experiment.samples import Rows, Samples
from tilebank.evaluate.objectives import Classes, Learned, SeveralNumbers
from tilebank.evaluate.options import ExperimentOptions, ProbeOptions
from tilebank.query.labels.catalog import IDS, PATIENT
from tilebank.store import tilings
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import without_paths

Goal = TypeVar("Goal", bound=Learned | SeveralNumbers, covariant=True)


def short_hash(*parts: Any) -> str:
    """A hash of JSON values that is short enough to name a folder."""
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())[:12]


def features(snapshot: Snapshot, models: tuple[str, ...], tiling: str) -> dict[str, Any]:
    """The recipes and the tiling that a result is pinned to."""
    terms = ("dim", "dtype", "recipe", "origin")
    return {
        "models": {m.model: {t: without_paths(getattr(m, t)) for t in terms} for m in map(snapshot.model, models)},
        "tiling": {"name": tiling, "rule": tilings.rule_of(snapshot, tiling)},
    }


@dataclass(frozen=True)
class Experiment(Generic[Goal]):
    """What `train` and `probe` fit, and what a study is a list of.

    The `folds` number the rows of `samples`. A probe has its test cohorts among those rows. An aggregator has them
    apart, as `external`, and each fold's network scores them all.
    """

    options: ExperimentOptions
    samples: Samples
    objective: Goal
    folds: list[FoldRows]
    external: tuple[Samples, ...] = ()
    split_names: tuple[str, ...] = ()  # of the columns that gave the folds, if they were not drawn
    expression: Expression | None = None

    @property
    def snapshot(self) -> Snapshot:
        return self.samples.cohort.snapshot

    @property
    def participants(self) -> list[Participants]:
        """The training cohort, and then the test cohorts."""
        return [each for samples in (self.samples, *self.external) for each in samples.participants]

    @property
    def models(self) -> tuple[str, ...]:
        return self.samples.participants[0].models

    @property
    def classes(self) -> tuple[str, ...]:
        return self.objective.names if isinstance(self.objective, Classes) else ()

    @property
    def positive(self) -> str | None:
        """The positive one of two classes."""
        is_binary = isinstance(self.objective, Classes) and len(self.classes) == 2
        return self.objective.names[self.objective.positive] if is_binary else None  # type: ignore[union-attr]

    @cached_property
    def targets(self) -> Rows:
        """What is to be predicted for each sample."""
        return self.expression.read() if self.expression else targets.encode(self.samples.table, self.objective)

    @cached_property
    def splits(self) -> pl.DataFrame:
        """Each patient's part in each fold."""
        patients = self.samples.table.select(PATIENT)
        parts = [
            patients[rows].unique().with_columns(fold=pl.lit(fold.number, pl.Int64), part=pl.lit(part))
            for fold in self.folds
            for part, rows in fold.parts.items()
        ]
        return pl.concat(parts).sort("fold", *PATIENT, "part")

    @cached_property
    def leaks(self) -> pl.DataFrame:
        """The slides that `drop_leaks` took out of a `part` of a `fold`."""
        none = pl.DataFrame(schema=dict.fromkeys([*IDS, "part"], pl.String) | {"fold": pl.Int64})
        gone = {fold.number: fold.leaks for fold in self.folds if fold.leaks is not None}
        return pl.concat([none, *(rows.with_columns(fold=pl.lit(n, pl.Int64)) for n, rows in gone.items())])

    @cached_property
    def data_hash(self) -> str:
        """A hash of the samples, their vectors, their labels as text, and the folds."""
        if self.is_by_patient:
            return self.samples.digest(self.samples.table, self.splits)
        counts = [self.expression.hashes] if self.expression else []
        rows = [(fold.seed, fold.number, fold.shots, *map(_hash_of, fold.parts.values())) for fold in self.folds]
        return self.samples.digest(self.samples.table, pl.DataFrame({"fold": list(map(str, rows))}), *counts)

    @property
    def is_by_patient(self) -> bool:
        """Whether `splits` says all about the folds: it has no place for tiles, repeats or few-shot samples."""
        numbers = [fold.number for fold in self.folds]
        if self.samples.per == "tile" or len(set(numbers)) < len(numbers):
            return False
        # A given split may leave one of a patient's slides out of a fold.
        placed = sum(len(rows) for fold in self.folds for rows in fold.parts.values())
        return placed == len(self.splits.join(self.samples.table.select(PATIENT), on=PATIENT))

    @property
    def fold_count(self) -> int:
        return 1 + max(fold.number for fold in self.folds)

    def fingerprint(self, method: dict[str, Any], patients: int | None = None) -> str:
        """A hash of everything that a result depends on, given the settings of its `method`.

        With `patients` it stands for a subsample of this experiment, which need not be planned for that. It holds text
        and numbers that were typed or stored, never a computed float, so every processor agrees. Studies name their
        folders by it, so the order of its parts is fixed.
        """
        pinned = features(self.snapshot, self.models, self.samples.tiling)
        names = self.objective.names if isinstance(self.objective, SeveralNumbers) else self.classes
        data = [self.objective.task, names, self.fold_count, pinned["models"], pinned["tiling"], self.data_hash]
        if isinstance(self.options, ProbeOptions):
            method = method | {"protocol": self.options.protocol, "positive": self.positive}
        if isinstance(self.objective, SeveralNumbers) and self.objective.choose_most_variable:
            method = method | {"genes": "most variable"}
        return short_hash(data, self.options.label, self.options.seed, patients, method)

    def with_models(self, models: tuple[str, ...]) -> Self:
        """The same experiment for other models that lie on the same grids, as far as its fingerprint goes."""
        external = tuple(samples.with_models(models) for samples in self.external)
        return replace(self, samples=self.samples.with_models(models), external=external)

    def class_counts(self, participants: Participants) -> dict[str, int]:
        """How many samples of each class one of the cohorts has."""
        samples = next(s for s in (self.samples, *self.external) if any(p is participants for p in s.participants))
        return targets.class_counts(samples.table[samples.rows_of(participants)], self.objective)


def _hash_of(rows: Rows) -> str:
    return xxhash.xxh3_64_hexdigest(rows.astype(np.int64).tobytes())
