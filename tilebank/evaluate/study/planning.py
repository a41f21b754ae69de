"""From a study and a store to its cells, with everything checked before a vector is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilebank.errors import InputError, QueryError, TilebankError, count
from tilebank.evaluate.experiment import events, planning, targets
from tilebank.evaluate.experiment.for_probing import with_mean_token
from tilebank.evaluate.experiment.participants import Participants, describe
from tilebank.evaluate.objectives import Objective, Survival
from tilebank.evaluate.study.cells import Cell, warnings_kept, with_rules
from tilebank.evaluate.study.designs import Designer
from tilebank.evaluate.study.released import as_released
from tilebank.evaluate.study.spec import Study, stored_name
from tilebank.evaluate.study.task import Task
from tilebank.names import file_name, identifier, split_names
from tilebank.output.progress import log, progress
from tilebank.query import normal_tissue
from tilebank.query.cohort import select
from tilebank.query.labels.catalog import PATIENT
from tilebank.store.snapshot import Snapshot


@dataclass
class StudyPlanner:
    """`left_out` and `notes` go into the report. Any of `problems` stops the study before it starts."""

    study: Study
    snapshot: Snapshot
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
            more = f"\n- and {len(causes) - 20:,} more" if len(causes) > 20 else ""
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
        task.check_options()
        if status := events.EventColumn.of(task.train):
            status.require_fitting_name()
        if task.download and self.study.skip_missing and task.cohort not in self.snapshot.origins:
            self.left_out[task.name] = (
                f"It is not in the store. Get {task.download.get('source', 'it')}, for --downloads."
            )
            return
        if task.lacks_splits:
            causes = self.left_out if self.study.skip_missing else self.problems
            causes[task.name] = "Its published splits were not found. Give --downloads their folder."
            return
        usable = self._cohorts(task)
        tests = [name for name in task.test if name in usable]
        if task.cohort not in usable or (task.test and not tests):
            return
        rules = {member: rule for own in usable.values() for member, rule in own.items()}
        designer = Designer(task, with_rules(self.snapshot, task.label, rules), tests, self.left_out)
        cells = []
        for model, stored, tokens in self._models(task):
            place = "/".join(file_name(identifier(name), set()) for name in (task.name, stored))
            with self._trying(f"{task.name}, {stored}", QueryError):
                for design in designer.designs(stored):
                    cell = Cell(**vars(design), task=task.name, model=model, stored=stored, tokens=tokens, rules=rules)
                    cells.append(replace(cell, folder=f"runs/{place}/{design.folder}"))
        self.cells += self._with_released(cells, task, designer.snapshot)
        if experiment := designer.first_experiment:
            for participants in experiment.participants:
                if participants.status or normal_tissue.REASON in participants.dropped["reason"]:
                    self.counted.append(f"{task.name}, {participants.summary()}")

    def _with_released(self, cells: list[Cell], task: Task, snapshot: Snapshot) -> list[Cell]:
        """The cells, with the probes that release 0.2.0 finished in place of new ones.

        Beside an aggregator they had folds of their own. Those stay only while all the task's probes have them.
        """
        probes = {cell.folder: as_released(cell, task, snapshot, self.out) for cell in cells if cell.command == "probe"}
        if any(cell.aggregator_options for cell in cells):
            if not all(probes.values()):
                return cells
            log.warning(
                "Its probes were made by tilebank 0.2.0, on folds of their own. "
                "For the aggregators' folds, delete their folders and run the study again."
            )
        return [probes.get(cell.folder) or cell for cell in cells]

    def _models(self, task: Task) -> Iterator[tuple[str, str, str]]:
        """Each one's name in the study, its name in the store, and its tokens."""
        swap = {stored_name(old): stored_name(new) for old, new in task.swap.items()}
        for model in dict.fromkeys(map(stored_name, task.models)):
            stored = "+".join(swap.get(part, part) for part in split_names(model))
            yield model, stored, "cls" if task.mean_token else ""
            if task.mean_token and set(split_names(with_mean_token(stored))) <= self.snapshot.models.keys():
                yield model, with_mean_token(stored), "cls+mean"
            elif task.mean_token:
                self.left_out[f"CLS+mean of {model}"] = "The store has no mean token of it."

    def _cohorts(self, task: Task) -> dict[str, dict[str, str]]:
        """The cohorts that have the label and enough cases of every class, each with its members' label rules."""
        usable: dict[str, dict[str, str]] = {}
        counter = _CaseCounter(task)
        for name in task.cohort, *task.test:
            what = task.name if name == task.cohort else f"{task.name}, {name}"
            with self._trying(what, TilebankError):
                select(self.snapshot, name)
                rules = {member: rule for member in split_names(name) if (rule := task.rule_for(member))}
                counts = counter.count(with_rules(self.snapshot, task.label, rules), name)
                if any(number < task.fewest_cases for number in counts.values()):
                    cause = f"A class has under {count(task.fewest_cases, 'case')} ({describe(counts)})."
                    self.left_out[what] = f"{cause} `fewest_cases` sets this limit."
                else:
                    usable[name] = rules
            if not usable:
                break
        return usable


@dataclass
class _CaseCounter:
    """Counts the patients of each class in a task's cohorts. The training cohort comes first, and gives the classes."""

    task: Task
    objective: Objective | None = None
    training: Participants | None = None

    def count(self, snapshot: Snapshot, cohort: str) -> dict[str, int]:
        """Count one cohort, unless the label is of tiles. A patient whose slides differ counts in each class."""
        task, options = self.task, self.task.train_options("", [])
        if task.probes == ["ridge"] or select(snapshot, cohort).level(task.label) == "tile":
            return {}
        where = options["test_where"] if self.objective else task.where or None
        labelled = planning.selected(
            snapshot,
            cohort,
            where,
            {"label": task.label},
            status=events.EventColumn.of(options),
            without_normal=self.training.keeps_normal_out if self.training else None,
            of_tiles=task.probe.get("per") == "tile",
            like=self.training,
        )
        if self.objective is None:
            kind = options.get("task", "classification" if task.probes else None)
            kind = Survival.task if "cox" in task.probes else kind
            self.objective = targets.choose_objective(labelled, kind, options.get("positive"))
            self.training = labelled
        once = targets.respelled(labelled, self.objective).slides.unique([*PATIENT, "label"])
        counts = targets.class_counts(once, self.objective)
        return {name: number for name, number in counts.items() if name in getattr(self.objective, "names", ())}
