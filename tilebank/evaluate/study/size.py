"""Counting a study's runs. A few lines of lists multiply, so they are counted before anything is planned."""

from dataclasses import dataclass
from typing import Any

from tilebank.evaluate.study.limits import (
    MAX_BAG_TILES,
    MAX_EPOCHS,
    MAX_FITS,
    MAX_INHERITED_BYTES,
    MAX_JOINED,
    MAX_RUNS,
    require,
)
from tilebank.evaluate.study.task import Task


@dataclass
class StudySize:
    """The runs and fits of a study's tasks. A run counts once for each test cohort; a fit is one fold of one seed."""

    runs: int = 0
    fits: int = 0
    characters: int = 0

    def add(self, task: Task) -> None:
        """Count a task, and refuse what is too large already, since each further task may inherit all of it."""
        swapped = max((name.count("+") + 1 for name in task.swap.values()), default=1)
        joined = [(name.count("+") + 1) * swapped for name in task.models]
        joined += [name.count("+") + 1 for name in (task.cohort, *task.test)]
        require(max(joined), MAX_JOINED, f"names joined by + in task {task.name!r}", "Join fewer.")
        require(_number(task.train, "epochs"), MAX_EPOCHS, f"epochs in task {task.name!r}", "Give fewer.")
        if task.train.get("preset", "default") != "default":  # which fill short bags up to that size
            require(_number(task.train, "bag_size"), MAX_BAG_TILES, f"tiles a bag in task {task.name!r}", "Give fewer.")

        scored = len(set(task.models)) * (2 if task.mean_token else 1) * max(1, len(task.test))
        commands = [command for command, _ in task.methods]
        trainings = scored * commands.count("train") * (1 + len(set(task.patients)))
        probes = scored * commands.count("probe")
        shots = task.probe.get("shots")
        repeats = _number(task.probe, "seeds") * (1 + (len(shots) if isinstance(shots, list) else 0))
        self.runs += trainings + probes
        self.fits += (trainings + probes * repeats) * max(1, task.folds)
        self.characters += len(repr(task))
        if self.characters > MAX_INHERITED_BYTES:
            self.require_few_runs()
            require(self.characters, MAX_INHERITED_BYTES, "characters or more in its tasks, with what they inherit")

    def require_few_runs(self) -> None:
        require(self.runs, MAX_RUNS, "runs (tasks x test cohorts x models x methods x sizes)")
        require(self.fits, MAX_FITS, "fits (runs x folds x seeds x shots)")


def _number(options: dict[str, Any], name: str) -> int:
    """An option that counts something, or 1. The planner names one of the wrong type."""
    value = options.get(name)
    return max(1, value) if isinstance(value, int) else 1
