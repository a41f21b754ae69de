"""From a study and a store to its cells, with everything checked before a vector is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tilebank.errors import InputError, QueryError, TilebankError, count
from tilebank.evaluate.experiment import events, targets
from tilebank.evaluate.experiment.cases import Cases, describe
from tilebank.evaluate.experiment.planning import Settings
from tilebank.evaluate.objectives import Objective
from tilebank.evaluate.probes.protocols import PROTOCOLS
from tilebank.evaluate.probes.results import with_mean_token
from tilebank.evaluate.study.cells import Cell, View, warnings_kept
from tilebank.evaluate.study.designs import COMMON, PROBE_KEYS, Designer
from tilebank.evaluate.study.spec import Study, Task, require_known, require_types, stored_name
from tilebank.names import file_name, identifier, split_names
from tilebank.output.progress import progress
from tilebank.query import normal_tissue
from tilebank.query.cohort import select
from tilebank.query.labels.catalog import PATIENT

OF_THE_TASK = (*COMMON, "model", "test", "patients", "aggregator")
TRAIN_KEYS = {each.name: each.type for each in fields(Settings) if each.name not in OF_THE_TASK}
PROTOCOL_KEYS: dict[str, Any] = {key: int for each in PROTOCOLS.values() for key in each.options if key != "device"}
PROTOCOL_KEYS |= {"preset": str, "learning_rate": float, "genes": str | list[str]}


@dataclass
class Planner:
    """`left_out` and `notes` go into the report. Any of `problems` stops the study before it starts."""

    study: Study
    view: View
    out: Path
    cells: list[Cell] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    counted: list[str] = field(default_factory=list)  # the cohorts that have events, or had normal tissue

    def check(self, may_be_empty: bool) -> None:
        for task in progress(self.study.task, unit="task", desc="Checking"):
            with warnings_kept() as warnings, self._trying(task.name):
                self._task(task)
            self.notes |= dict.fromkeys(f"{task.name}: {warning}" for warning in warnings)
        if faults := self.problems or ({} if self.cells or may_be_empty else self.left_out):
            causes = list({cause: f"\n- {what}: {cause}" for what, cause in reversed(faults.items())}.values())[::-1]
            more = f"\n- and {len(causes) - 20:,} more" * (len(causes) > 20)
            raise InputError(f"The study cannot start. Mend the file or the store:{''.join(causes[:20])}{more}")

    @contextmanager
    def _trying(self, what: str, absent: type[TilebankError] | tuple[()] = ()) -> Iterator[None]:
        """An `absent` error says that the store lacks something, which the study may choose to do without."""
        try:
            yield
        except TilebankError as error:
            skipped = self.study.skip_missing and isinstance(error, absent)
            (self.left_out if skipped else self.problems)[what] = str(error)

    def _task(self, task: Task) -> None:
        require_types(TRAIN_KEYS, task.train, "[train]")
        require_types(PROBE_KEYS | PROTOCOL_KEYS, task.probe, "[probe]")
        require_known(task.probes, PROTOCOLS, "`probes`")
        if status := events.Status.of(task.train):
            status.require_fitting_name()
        if task.download and self.study.skip_missing and task.cohort not in self.view.snapshot.origins:
            self.left_out[task.name] = (
                f"It is not in the store. Get {task.download.get('source', 'it')}, for --downloads."
            )
            return
        usable = self._cohorts(task)
        tests = [name for name in task.test if name in usable]
        if task.cohort not in usable or (task.test and not tests):
            return
        rules = {member: rule for own in usable.values() for member, rule in own.items()}
        designer = Designer(task, self.view.ruled(task.label, rules), tests, self.left_out)
        for model, stored, tokens in self._models(task):
            place = "/".join(file_name(identifier(name), set()) for name in (task.name, stored))
            with self._trying(f"{task.name}, {stored}", QueryError):
                for design in [*designer.trainings(stored), *designer.probes(stored, self.out / "runs" / place)]:
                    cell = Cell(**vars(design), task=task.name, model=model, stored=stored, tokens=tokens, rules=rules)
                    self.cells.append(replace(cell, folder=f"runs/{place}/{design.folder}"))
        if plan := next(iter(designer.plans.values()), None):
            for cases in plan.train, *plan.tests:
                if cases.status or normal_tissue.REASON in cases.dropped["reason"]:
                    self.counted.append(f"{task.name}, {cases.summary()}")

    def _models(self, task: Task) -> Iterator[tuple[str, str, str]]:
        """Each one's name in the study, its name in the store, and its tokens."""
        swap = {stored_name(old): stored_name(new) for old, new in task.swap.items()}
        for model in dict.fromkeys(map(stored_name, task.models)):
            stored = "+".join(swap.get(part, part) for part in split_names(model))
            yield model, stored, "cls" if task.mean_token else ""
            if task.mean_token and set(split_names(with_mean_token(stored))) <= self.view.snapshot.models.keys():
                yield model, with_mean_token(stored), "cls+mean"
            elif task.mean_token:
                self.left_out[f"CLS+mean of {model}"] = "The store has no mean token of it."

    def _cohorts(self, task: Task) -> dict[str, dict[str, str]]:
        """The cohorts that have the label and enough cases of every class, each with its members' label rules."""
        usable: dict[str, dict[str, str]] = {}
        objective, without_normal = None, None
        for name in task.cohort, *task.test:
            what = task.name if name == task.cohort else f"{task.name}, {name}"
            with self._trying(what, TilebankError):
                select(self.view.snapshot, name)
                rules = {member: rule for member in split_names(name) if (rule := task.rule_for(member))}
                snapshot, counts = self.view.ruled(task.label, rules).snapshot, {}
                if task.probes != ["ridge"] and select(snapshot, name).level(task.label) != "tile":
                    where = task.train.get("test_where", task.where) if usable else task.where
                    status = events.Status.of(task.train)
                    cases = Cases.of(snapshot, name, where or None, task.label, status, without_normal).labelled()
                    without_normal = without_normal if usable else cases.keeps_normal_out
                    kind = task.train.get("task", "classification" if task.probes else None)
                    objective = objective or targets.choose_objective(cases, task.label, kind, task.positive or None)
                    counts = _patients_by_class(targets.respelled(cases, objective, task.label.lower()), objective)
                if any(counts[each] < task.fewest_cases for each in getattr(objective, "names", ())):
                    cause = f"A class has under {count(task.fewest_cases, 'case')} ({describe(counts)})."
                    self.left_out[what] = f"{cause} `fewest_cases` sets this limit."
                else:
                    usable[name] = rules
            if not usable:
                break
        return usable


def _patients_by_class(cases: Cases, objective: Objective) -> dict[str, int]:
    """A patient whose slides differ in their label counts for each of those classes."""
    once = cases.slides.unique([*PATIENT, "label"])
    return targets.class_counts(replace(cases, slides=once, per_slide=True), objective)
