"""The runs of one task and model, each checked, and named by a hash of all that its result rests on."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import polars as pl
import xxhash

from tilebank.errors import InputError, listing
from tilebank.evaluate.experiment import planning
from tilebank.evaluate.metrics import CLASSIFICATION
from tilebank.evaluate.probes.protocols import PROTOCOLS, checked_protocol, spellings
from tilebank.evaluate.runs import run_folder
from tilebank.evaluate.study.cells import Design
from tilebank.evaluate.study.spec import Task
from tilebank.names import identifier, split_names
from tilebank.output.progress import log
from tilebank.query.cohort import Cohort, select
from tilebank.query.engine.sql_text import words
from tilebank.query.labels.catalog import SLIDE
from tilebank.store import tilings
from tilebank.store.bank import Bank
from tilebank.store.records import Side, Vectors

COMMON = ("cohort", "label", "where", "tiling", "folds", "seed")
PROBE_KEYS: dict[str, Any] = {"per": str, "splits": str, "seeds": int, "shots": list[int]}
METRICS = {
    "classification": CLASSIFICATION,
    "regression": ("pearson", "r2"),
    "survival": ("c_index",),
    "ridge": ("pearson",),
}
PROCESS_BYTES = 1_500_000_000


def digest(*parts: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())[:12]


@dataclass
class Designer:
    """`bank` has the task's label rules, and `tests` are its usable cohorts. `left_out` is the study's."""

    task: Task
    bank: Bank
    tests: list[str]
    left_out: dict[str, str]
    plans: dict[frozenset[int | None], planning.Plan] = field(default_factory=dict)

    def trainings(self, model: str) -> Iterator[Design]:
        task, methods = self.task, [method for command, method in self.task.methods if command == "train"]
        if not methods:
            return
        options = self._options(*COMMON, "positive")
        options |= {"model": model, "test": self.tests, "test_where": task.where or None} | task.train
        first, plan = not self.plans, self._plan(options | {"aggregator": methods[0]})
        self._require_metric(plan.record["task"])
        everyone = len(plan.train.cohort)
        sizes = sorted({size for size in task.patients if size < everyone})
        if large := sorted(set(task.patients) - set(sizes)):
            self.left_out[f"{task.name}, {listing(large)} patients"] = f"It has only {everyone:,} to draw from."
        for drawn in sizes if first else ():  # every model draws the same patients
            planning.plan(self.bank, **options | {"test": []}, aggregator=methods[0], patients=drawn)
        data = [plan.record[name] for name in ("task", "classes", "folds", "models", "tiling", "data")]
        scored = [plan.record["positive"], [(cases.name, cases.digest(cases.table)) for cases in plan.tests]]
        cohorts = [cases.name for cases in plan.tests or [plan.train]]
        for method, size in product(methods, [None, *sizes]):
            own: dict[str, Any] = options | {"aggregator": method, "patients": size}
            trained = digest(data, task.label, task.seed, size, asdict(planning.Settings(**own).training()))
            folder, marker = f"{method}-{size or 'all'}-{trained}", f"finished-{digest(trained, scored)}"
            yield Design("train", method, size, cohorts, folder, marker, PROCESS_BYTES, own)

    def _plan(self, options: dict[str, Any]) -> planning.Plan:
        """Models that lie on the same grids have the same patients, folds and faults, so only the first is planned."""
        snapshot = self.bank.snapshot
        models = tuple(snapshot.model(name).model for name in split_names(options["model"]))
        grids = frozenset(map(self._grids.get, models))
        if (plan := self.plans.get(grids)) is None:
            return self.plans.setdefault(grids, planning.plan(self.bank, **options))
        if any(cases.dropped["reason"].str.ends_with(" vectors").any() for cases in (plan.train, *plan.tests)):
            log.warning(f"{'+'.join(models)} is missing for the same slides as {'+'.join(plan.train.models)}.")
        train, *tests = (replace(cases, models=models) for cases in (plan.train, *plan.tests))
        record = plan.record | run_folder.features(snapshot, models, plan.record["tiling"]["name"])
        return replace(plan, train=train, tests=tests, record=record | {"data": train.digest(train.table, plan.splits)})

    @cached_property
    def _grids(self) -> dict[str, int]:
        """For each model, a hash of the grids that it covers in the task's cohorts."""
        snapshot, cohorts = self.bank.snapshot, split_names([self.task.cohort, *self.tests])
        place = pl.struct(*SLIDE, "tiling", "grid", pl.col("file").is_in(snapshot.damaged))
        files = snapshot.table(Vectors).filter(pl.col("cohort").is_in(cohorts))
        return dict(files.group_by("model").agg(place.hash().sum()).rows())

    def probes(self, model: str, place: Path) -> Iterator[Design]:
        """A probe pools its test cohorts, so each gets a run of its own. One that is in `place` keeps its name."""
        task = self.task
        for method, test in product(dict.fromkeys(task.probes), self.tests or [""]):
            self._require_metric("ridge" if method == "ridge" else "classification")
            own = {name: value for name, value in task.probe.items() if name in PROTOCOLS[method].options}
            repeats = {"seeds": task.probe.get("seeds", 1), "shots": task.probe.get("shots", [])}
            training = checked_protocol(method, own, folds=task.folds, seed=task.seed, **repeats).describe(own)
            options = self._options(*COMMON) | ({} if method == "ridge" else self._options("positive")) | own
            options |= {name: value for name, value in task.probe.items() if name in PROBE_KEYS}
            options |= {"models": [model], "protocol": method, "test": [test] if test else []}
            data, numbers = _probed_data(task, select(self.bank.snapshot, [task.cohort, *options["test"]]), model)
            # A file counts by its content, which `data` has. tilebank 0.2.0 named runs by its path too.
            portable = options | {name: "file" for name in task.files if name in options}
            names = [digest(given, each, data) for given in (portable, options) for each in spellings(training)]
            begun = [name for name in names if (place / f"{method}-{name}").is_dir()]
            finished = [name for name in begun if (place / f"{method}-{name}/finished-{name}").exists()]
            fitted = (finished or begun or names)[0]
            memory = PROCESS_BYTES + 16 * numbers * (method != "abmil")
            cohorts = ["+".join(split_names(test or task.cohort))]
            yield Design("probe", method, None, cohorts, f"{method}-{fitted}", f"finished-{fitted}", memory, options)

    def _options(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self.task, name)) != ""}

    def _require_metric(self, kind: str) -> None:
        if (metric := self.task.metric) not in ("", *METRICS[kind]):
            raise InputError(f"A {kind} task has no {metric}. Choose a `metric` from {listing(METRICS[kind])}.")


def _probed_data(task: Task, cohort: Cohort, model: str) -> tuple[list[Any], int]:
    """All that a probe's result rests on, and the size of its matrix. From the ledger, so no tile is listed."""
    snapshot, splits = cohort.snapshot, task.probe.get("splits", "split")
    if task.where and not words(task.where) & {*cohort.catalog.names("tile"), "x", "y"}:
        cohort = cohort.where(task.where)
    coarse = {*cohort.catalog.names("patient"), *cohort.catalog.names("slide")}
    named = {*map(identifier, split_names([task.label, splits])), *words(task.where)}
    cohort = cohort.described_by(name for name in split_names(task.label) if identifier(name) in {*coarse, "cohort"})
    labels = cohort.labels(*sorted(named & coarse), text=True)
    if per_bag := identifier(task.label) in coarse:
        cohort = cohort.keep(labels := labels.drop_nulls(identifier(task.label)))
    bags = cohort.bags(model, per="slide", tiling=task.tiling or None)
    models = [*bags.models, *(name for name, each in snapshot.models.items() if "genes" in each.recipe)]
    data: list[Any] = [run_folder.features(snapshot, bags.models, bags.tiling), labels.write_csv()]
    own, first = tilings.names_in(bags.tiling), tilings.first_twins(snapshot)
    twins = [name for name in first if first[name] == first[own[0]]]
    for kind, wanted, column in (
        (Vectors, pl.col("model").is_in(models) & pl.col("tiling").is_in(own), "content"),
        (Side, (pl.col("name") == "labels") & pl.col("tiling").is_in(twins), "checksum"),
    ):
        files = snapshot.table(kind).filter(wanted).join(cohort.ids, on=SLIDE, how="semi")
        data.append(files[*SLIDE, column].sort(pl.all()).write_csv())
    data += [xxhash.xxh3_64_hexdigest(Path(path).read_bytes()) for path in task.files.values()]
    return data, bags.dim * (len(bags) if per_bag and task.probe.get("per") != "tile" else int(sum(bags.sizes)))
