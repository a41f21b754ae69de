"""The runs of one task and model: an experiment each, checked, and named by its fingerprint."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import polars as pl

from tilebank.errors import InputError, listing
from tilebank.evaluate.clinical.covariates import Comparison
from tilebank.evaluate.experiment.experiment import Experiment, short_hash
from tilebank.evaluate.experiment.for_probing import ProbeExperiment, plan_probe
from tilebank.evaluate.experiment.for_training import plan_training
from tilebank.evaluate.metrics import METRICS, metrics_of
from tilebank.evaluate.objectives import Objective
from tilebank.evaluate.options import ProbeOptions, TrainOptions
from tilebank.evaluate.probes.protocols import PROTOCOLS
from tilebank.evaluate.sites.check import sites_hash
from tilebank.evaluate.study.cells import Design
from tilebank.evaluate.study.task import Task
from tilebank.models.architecture import recorded
from tilebank.names import file_name, split_names
from tilebank.output.progress import log
from tilebank.query.labels.catalog import SLIDE
from tilebank.store.records import Vectors
from tilebank.store.snapshot import Snapshot

PROCESS_BYTES = 1_500_000_000


Grids = frozenset[int | None]


@dataclass
class Designer:
    """Plans one task. `snapshot` has its label rules, and `tests` are its usable cohorts. `left_out` is the study's.

    Models that lie on the same grids have the same samples, folds and faults, so only the first of them is planned.
    """

    task: Task
    snapshot: Snapshot
    tests: list[str]
    left_out: dict[str, str]
    trainings: dict[Grids, Experiment[Objective]] = field(default_factory=dict)
    _probes: dict[tuple[Grids, str, str], ProbeExperiment] = field(default_factory=dict)
    _site_hashes: dict[int, str] = field(default_factory=dict)

    @property
    def first_experiment(self) -> Experiment | None:
        """An experiment that tells who takes part: the aggregators', or else that of a survival probe."""
        survival = (each for (_, method, _), each in self._probes.items() if method == "cox")
        return next(iter([*self.trainings.values(), *survival]), None)

    def designs(self, model: str) -> list[Design]:
        """All the runs of one model."""
        if not (aggregators := [method for command, method in self.task.methods if command == "train"]):
            return list(self._probe_designs(model, None, None))
        options: dict[str, Any] = self.task.train_options(model, self.tests) | {"aggregator": aggregators[0]}
        is_first, experiment = not self.trainings, self._training(model, options)
        sizes = self._sizes(experiment)
        if is_first:  # every model draws the same patients
            for size in sizes:
                plan_training(self.snapshot, replace(TrainOptions(**options, out=""), test=(), patients=size))
        return [
            *(
                self._train_design(experiment, options | {"aggregator": method}, size)
                for method, size in product(aggregators, [None, *sizes])
            ),
            *self._probe_designs(model, experiment, options),
        ]

    def _training(self, model: str, options: dict[str, Any]) -> Experiment[Objective]:
        models, grids = self._stored(model)
        if (planned := self.trainings.get(grids)) is None:
            planned = plan_training(self.snapshot, TrainOptions(**options, out=""))
            self._require_metric(planned.objective.task)
            return self.trainings.setdefault(grids, planned)
        if any(each.dropped["reason"].str.ends_with(" vectors").any() for each in planned.participants):
            log.warning(f"{'+'.join(models)} is missing for the same slides as {'+'.join(planned.models)}.")
        return planned.with_models(models)

    def _sizes(self, experiment: Experiment[Objective]) -> list[int]:
        """The task's cohort sizes that there are enough patients for."""
        everyone = len(experiment.samples.cohort)
        if large := sorted({size for size in self.task.patients if size >= everyone}):
            self.left_out[f"{self.task.name}, {listing(large)} patients"] = f"It has only {everyone:,} to draw from."
        return sorted({size for size in self.task.patients if size < everyone})

    def _train_design(self, experiment: Experiment[Objective], options: dict[str, Any], size: int | None) -> Design:
        method, options = options["aggregator"], options | {"patients": size}
        trained = experiment.fingerprint(recorded(TrainOptions(**options, out="").training()), size)
        scored = [
            experiment.positive,
            [(test.participants[0].name, test.labelled_hash) for test in experiment.external],
            *_covariates(experiment),
        ]
        cohorts = [each.name for each in experiment.participants[1:] or experiment.participants]
        name = file_name(method.replace(":", "."), set())
        folder, marker = f"{name}-{size or 'all'}-{trained}", f"finished-{short_hash(trained, scored)}"
        sites = None if size else self._sites(experiment)
        return Design("train", method, size, cohorts, folder, marker, PROCESS_BYTES, options, None, sites)

    def _probe_designs(
        self, model: str, aggregators: Experiment[Objective] | None, aggregator_options: dict[str, Any] | None
    ) -> Iterator[Design]:
        """A probe pools its test cohorts, so each gets a run of its own."""
        for method, test in product(dict.fromkeys(self.task.probes), self.tests or [""]):
            self._require_metric({"ridge": "ridge", "cox": "survival"}.get(method, "classification"))
            tests = [test] if test else []
            options = self.task.probe_options(model, method, tests)
            checked, (models, grids) = ProbeOptions(**options, out=""), self._stored(model)
            if (grids, method, test) not in self._probes:
                like = aggregators and replace(aggregators, external=self._external(aggregators, test))
                self._probes[grids, method, test] = plan_probe(self.snapshot, checked, like)
            experiment = self._probes[grids, method, test].with_models(models)
            fitted = experiment.fingerprint(PROTOCOLS[method].settings(checked))
            if compared := _covariates(experiment):
                fitted = short_hash(fitted, compared)
            numbers = len(experiment.samples.table) * sum(self.snapshot.models[name].dim for name in models)
            memory = PROCESS_BYTES + (0 if method == "abmil" else 16 * numbers)  # abmil reads a batch at a time
            cohorts = ["+".join(split_names(test or self.task.cohort))]
            shared = aggregator_options and aggregator_options | {"test": tests}
            folder, marker = f"{method}-{fitted}", f"finished-{fitted}"
            yield Design(
                "probe", method, None, cohorts, folder, marker, memory, options, shared, self._sites(experiment)
            )

    def _sites(self, experiment: Experiment) -> str:
        """The hash of an experiment's sites. Those of several models share their table of samples."""
        if (table := id(experiment.samples.table)) not in self._site_hashes:
            self._site_hashes[table] = sites_hash(experiment)
        return self._site_hashes[table]

    def _external(self, aggregators: Experiment[Objective], test: str) -> tuple[Any, ...]:
        return (aggregators.external[self.tests.index(test)],) if test else ()

    def _stored(self, model: str) -> tuple[tuple[str, ...], Grids]:
        """The stored models of a concatenation, and what tells the grids that they cover."""
        models = tuple(self.snapshot.model(name).model for name in split_names(model))
        return models, frozenset(map(self._grids.get, models))

    @cached_property
    def _grids(self) -> dict[str, int]:
        """For each model, a hash of the grids that it covers in the task's cohorts."""
        cohorts = split_names([self.task.cohort, *self.tests])
        place = pl.struct(*SLIDE, "tiling", "grid", pl.col("file").is_in(self.snapshot.damaged))
        files = self.snapshot.table(Vectors).filter(pl.col("cohort").is_in(cohorts))
        return dict(files.group_by("model").agg(place.hash().sum()).rows())

    def _require_metric(self, kind: str) -> None:
        choices = [name for name in metrics_of(kind) if METRICS[name].higher_is_better]
        if (metric := self.task.metric) not in ("", *choices):
            raise InputError(f"A {kind} task has no {metric}. Choose a `metric` from {listing(choices)}.")


def _covariates(experiment: Experiment) -> list[str]:
    """A hash of the experiment's covariates, which are checked. Nothing, if it has none."""
    return [comparison.digest] if (comparison := Comparison.of(experiment)) else []
