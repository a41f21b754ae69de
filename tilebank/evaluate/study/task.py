"""A task of a study, and the options of `train` and `probe` that it stands for."""

import os
from dataclasses import dataclass, field
from string import Template
from typing import Any, TypeGuard

from tilebank.errors import InputError
from tilebank.evaluate.options import PROTOCOL_OPTIONS, ExperimentOptions, ProbeOptions, TrainOptions
from tilebank.evaluate.study import limits
from tilebank.options import check, declared, require_known

FILE_OPTIONS = ("splits", "split", "genes")
# These say who takes part and how they are split, so they hold for every method of a task.
SHARED_OPTIONS = ("splits", "drop_leaks", "group", "test_where")
STATUS_OPTIONS = ("event", "censored")
# The options that a task, or the study, sets by keys of its own.
OF_THE_TASK = {"cohort", "label", "where", "tiling", "folds", "seed", "test", "patients", "out", "device"}
OF_THE_TASK |= {"model", "models", "aggregator", "protocol", "mean_token", "metric"}


def is_path(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and os.path.exists(value)  # noqa: PTH110 (pathlib raises for a long text)


@dataclass(frozen=True, kw_only=True)
class Task:
    """One `[[task]]` of a study file, with what it inherits. docs/studies.md has the keys."""

    name: str
    cohort: str
    label: str
    models: list[str]
    test: list[str] = field(default_factory=list)
    rule: str | dict[str, str] = ""
    where: str = ""
    tiling: str = ""
    positive: str = ""
    kind: str = ""
    cancer: str = ""
    aggregators: list[str] = field(default_factory=list)
    probes: list[str] = field(default_factory=list)
    patients: list[int] = field(default_factory=list)
    swap: dict[str, str] = field(default_factory=dict)
    mean_token: bool = False
    folds: int = ExperimentOptions.folds
    seed: int = ExperimentOptions.seed
    train: dict[str, Any] = field(default_factory=dict)
    probe: dict[str, Any] = field(default_factory=dict)
    metric: str = ""
    fewest_cases: int = 10
    low_prevalence: list[str] = field(default_factory=list)
    heatmaps: bool = False
    values: dict[str, str | float] = field(default_factory=dict)
    download: dict[str, Any] = field(default_factory=dict)
    download_splits: str = ""

    @property
    def methods(self) -> list[tuple[str, str]]:
        """(command, method). The first gives the task's main result."""
        pairs = [("train", name) for name in self.aggregators] + [("probe", name) for name in self.probes]
        return list(dict.fromkeys(pairs)) or [("train", "transformer")]

    @property
    def files(self) -> dict[str, str]:
        """The paths among the options of its methods, by option."""
        return {name: path for name in FILE_OPTIONS if is_path(path := (self.train | self.probe).get(name))}

    @property
    def lacks_splits(self) -> bool:
        """Whether its splits lie in a download that was not found."""
        return bool(self.download_splits) and "splits" not in self._shared()

    def check_options(self) -> None:
        """Refuse a wrong key or value in its tables `train` and `probe`, whether or not any run uses it."""
        require_known(self.probes, PROTOCOL_OPTIONS, "`probes`", "key")
        for table, kind, where in (self.train, TrainOptions, "[train]"), (self.probe, ProbeOptions, "[probe]"):
            known = {each.name: option for each, option in declared(kind) if each.name not in OF_THE_TASK}
            known["split"] = known["splits"]
            require_known(table, known, where, "key")
            for name, value in table.items():
                check(f"{where}: `{name}`", known[name], value)
        for name in self._shared_names():
            if len({str(table[name]) for table in self._used_tables() if name in table}) > 1:
                raise InputError(f"[train] and [probe] differ in `{name}`, but a task has one set of folds. Give one.")

    def train_options(self, model: str, tests: list[str]) -> dict[str, Any]:
        """The options of `train` for one model, but for the aggregator and the cohort size."""
        options = self._own("positive") | {"model": model, "test": tests, "test_where": self.where or None}
        return options | self._shared() | self._tables()[0]

    def probe_options(self, model: str, protocol: str, tests: list[str]) -> dict[str, Any]:
        """The options of `probe` for one model, without those that only other protocols take."""
        of_others = {name for names in PROTOCOL_OPTIONS.values() for name in names} - {*PROTOCOL_OPTIONS[protocol]}
        options = self._own() if protocol in ("ridge", "cox") else self._own("positive", "metric")
        options |= {name: value for name, value in self._tables()[1].items() if name not in of_others}
        return options | self._shared() | {"models": [model], "protocol": protocol, "test": tests}

    def _own(self, *more: str) -> dict[str, Any]:
        """The options that are keys of the task itself, as far as they are given."""
        values = {name: getattr(self, name) for name in ("cohort", "label", "where", "tiling", "folds", "seed", *more)}
        return {name: value for name, value in values.items() if value != ""}

    def _tables(self) -> list[dict[str, Any]]:
        """`train` and `probe`, with `split` under its other name."""
        return [{"splits" if k == "split" else k: v for k, v in table.items()} for table in (self.train, self.probe)]

    def _used_tables(self) -> list[dict[str, Any]]:
        """The tables of the commands that it runs. It may inherit the other from the study, for other tasks' sake."""
        commands = {command for command, _ in self.methods}
        return [table for command, table in zip(("train", "probe"), self._tables(), strict=True) if command in commands]

    def _shared(self) -> dict[str, Any]:
        return {name: table[name] for table in self._used_tables() for name in self._shared_names() if name in table}

    def _shared_names(self) -> tuple[str, ...]:
        return (*SHARED_OPTIONS, "covariate", *(STATUS_OPTIONS if "cox" in self.probes else ()))

    def filled(self, text: str) -> str:
        """With each `$name` replaced by its value."""
        template = Template(text)
        names = [name for match in template.pattern.finditer(text) if (name := match["named"] or match["braced"])]
        if unset := [name for name in names if name not in self.values]:
            raise InputError(f"It needs a value for ${unset[0]}. Set `{unset[0]}` under [values].")
        lengths = {name: len(str(self.values[name])) for name in set(names)}
        limits.require(sum(lengths[name] for name in names), limits.MAX_BYTES, "characters of `values` in one text")
        return template.safe_substitute(self.values)

    def rule_for(self, cohort: str) -> str:
        rules = self.rule if isinstance(self.rule, dict) else {"default": self.rule}
        return self.filled(rules.get(cohort, rules.get("default", "")))
