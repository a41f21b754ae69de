"""The run folder of `train`: its tables, and a network for each fold."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import polars as pl

from tilebank.errors import InputError, listing
from tilebank.evaluate.experiment import events
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.objectives import Classes, Learned, Objective, Regression, SeveralLabels, Survival
from tilebank.evaluate.options import SEARCHED, AnyRun, TrainOptions
from tilebank.evaluate.presets import Preset
from tilebank.evaluate.runs import folders, records, unhashed
from tilebank.evaluate.runs.folders import RECORD, DamagedRunError, OccupiedError
from tilebank.evaluate.runs.run_folder import RunFolder
from tilebank.evaluate.settings import candidates, changed
from tilebank.models import own_classes
from tilebank.models.architecture import Architecture, recorded
from tilebank.names import as_list, file_name
from tilebank.output.progress import log

if TYPE_CHECKING:
    from tilebank.models.aggregators import Aggregator

FILES = (RECORD, *(f"{name}.csv" for name in ("predictions", "metrics", "summary", "splits", "slides", "left_out")))


def weights_name(fold: int) -> str:
    return f"fold-{fold}/weights.safetensors"


def history_name(fold: int) -> str:
    return f"fold-{fold}/history.csv"


def search_name(fold: int) -> str:
    return f"fold-{fold}/search.csv"


@dataclass(frozen=True, repr=False)
class Run(RunFolder):
    """A folder written by `train`. Each file is checked against its hash as it is read."""

    kind: ClassVar = "train"
    aggregator: str | type | None = None  # the user's own class, as they have named it. A record is never trusted to.

    @classmethod
    def of(cls, folder: Path, experiment: Experiment[Learned], options: TrainOptions, preset: Preset) -> Self:
        """The run that an experiment is to become. Nothing is written yet."""
        training, *tests = (each.name for each in experiment.participants)
        settings = {name: value for name, value in vars(options).items() if name not in ("out", "device", "splits")}
        settings |= {"cohort": training, "test": tests, "split": "+".join(experiment.split_names) or None}
        settings |= {name: settings[name][0] for name in SEARCHED if len(settings[name] or ()) == 1}
        settings["aggregator"] = options.aggregator and own_classes.name_of(options.aggregator)
        settings["covariate"] = as_list(options.covariate)
        settings["positive"] = None if options.positive is None else str(options.positive)
        record = records.heading(experiment.snapshot, cls.kind, folder)
        record |= records.describe(experiment, settings, recorded(preset))
        record |= {
            "task": experiment.objective.task,
            "classes": list(experiment.classes),
            "folds": experiment.fold_count,
        }
        if isinstance(experiment.objective, SeveralLabels):
            parts = zip(experiment.objective.names, experiment.objective.parts, strict=True)
            record["labels"] = {name: list(part.names) if isinstance(part, Classes) else [] for name, part in parts}
        return cls(folder, record | {"files": {}}, preset.architecture.own_class)

    @classmethod
    def open(cls, run: AnyRun) -> Self:
        path = Path(run if isinstance(run, str | os.PathLike) else run.path).expanduser()
        record = folders.read_record(path)
        if record["kind"] != "train":
            raise InputError(f"{path} holds the results of `{record['kind']}`. Give a folder written by `train`.")
        if not record.get("complete"):
            raise InputError(f"The run in {path} is unfinished. Repeat its `train` command to resume it.")
        if not folders.is_hashed(record) and not unhashed.has_its_keys(record):
            raise DamagedRunError.of(path / RECORD, "it is damaged, or was edited")
        opened = cls(path, record, run.aggregator if isinstance(run, Run) else None)
        if not isinstance(run, Run) and (flaw := opened.flaw):
            log.warning(f"{path}: {flaw}")
        return opened

    @property
    def is_own(self) -> bool:
        """Whether its aggregator is a user's class."""
        return bool(self.training["architecture"].get("code"))

    def given(self, *named: str | type | None) -> Self:
        """The run with the class that the user names for its own aggregator. Of several, that of its name counts."""
        offered = [each for each in named if each is not None]
        fitting = [each for each in offered if len(offered) == 1 or own_classes.name_of(each) == self.method]
        return replace(self, aggregator=fitting[0]) if fitting and self.is_own else self

    def folder_of(self, label: str) -> Path:
        """Where the run of one of several labels is."""
        return self.path / "labels" / file_name(label, set())

    @property
    def labels(self) -> dict[str, "Run"]:
        """Where several labels shared the network, a whole run for each."""
        return {name: Run.open(self.folder_of(name)).given(self.aggregator) for name in self.record.get("labels", ())}

    @property
    def folds(self) -> range:
        return range(self.record["folds"])

    @property
    def status(self) -> events.EventColumn | None:
        """For survival, the column that tells events from censoring."""
        return events.EventColumn.of(self.settings)

    @property
    def method(self) -> str:
        return self.training["architecture"]["kind"]

    @property
    def compared(self) -> dict[str, str]:
        return {"+".join(self.models): ""}

    @property
    def scored_cohorts(self) -> list[str]:
        return list(self.cohorts)

    def scored(self, model: str, cohort: str) -> tuple[pl.DataFrame, Objective]:
        return self.predictions(cohort).with_columns(seed=0), self.objective

    def require_same_as(self, earlier: "Run") -> None:
        """Refuse a folder whose networks would now come out otherwise. The store's version and the tests may differ."""
        changes = records.differences(earlier._terms, self._terms)
        if not changes and earlier.record["data"] != self.record["data"]:
            version = earlier.record["store"]["version"]
            tiles = "chosen tiles, " if self.tile_condition else ""
            changes = [f"its patients, labels, {tiles}vectors or splits differ; it read version {version}"]
            if earlier.status and earlier.status.is_contradicted:
                changes = [f"it took {earlier.status.column} for the event"]
        if changes:
            raise OccupiedError(
                f"{self.path} holds another run ({listing(changes, 4)}). Give another --out, or delete it."
            )

    @property
    def _terms(self) -> dict[str, Any]:
        """The parts of its fingerprint that a message can show."""
        chosen = {"seed": self.settings["seed"], "label": self.label, "model": "+".join(self.models)}
        chosen["tile condition"] = self.tile_condition and self.tile_condition.key
        return chosen | {
            name: self.record[name] for name in ("task", "classes", "folds", "models", "tiling", "training")
        }

    @property
    def flaw(self) -> str | None:
        """Why the results cannot be trusted, if an older tilebank took a column of censoring for the event."""
        status = self.status
        if status is None or not status.is_contradicted:
            return None
        if all(events.meaning_of_words(value) is not None for value in self.table("predictions.csv")["event"].unique()):
            return None
        return (
            f"This run took {status.column} for the event, so by that name it counted the censored as events, and its "
            f"risks and C-index are wrong. Train again with --censored {status.column} and a new --out. If 1 really is "
            "the event, copy the column with `tilebank derive`, and repeat `train` with that as --event: it keeps "
            "the networks."
        )

    def read(self, name: str) -> bytes:
        """The checked content of one of the run's files."""
        content = super().read(name)
        if name.endswith(".safetensors") and not folders.is_hashed(self.record):
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            if header.get("__metadata__") != self.description(0):
                raise DamagedRunError.of(self.path / name, "it belongs to another run")
        return content

    def _current(self, name: str) -> pl.DataFrame:
        """A table as it is now: `train` may have been repeated since this handle was opened."""
        try:
            return self.table(name)
        except DamagedRunError:
            return self.open(self.path).table(name)

    @property
    def objective(self) -> Objective:
        if self.record["task"] == Classes.task:
            return self._as_classes()
        return Regression() if self.record["task"] == Regression.task else Survival()

    @property
    def learned(self) -> Learned:
        """What its networks compute: the objective, or those of several labels."""
        if not (labels := self.record.get("labels")):
            return self.objective
        return SeveralLabels(tuple(labels), tuple(Classes(tuple(c)) if c else Regression() for c in labels.values()))

    @property
    def preset(self) -> Preset:
        training: Any = self.training
        own_class = None if self.aggregator is None else own_classes.load(self.aggregator)
        try:
            shape = training["architecture"] | {"own_class": own_class}
            return Preset(**training | {"architecture": Architecture(**shape)})
        except (KeyError, TypeError):
            raise DamagedRunError.of(self.path / RECORD, "its training settings are damaged or unknown") from None

    def preset_of(self, fold: int) -> Preset:
        """The preset with the settings that a fold chose, if it had a choice."""
        if not (preset := self.preset).search:
            return preset
        return changed(preset, candidates(preset)[self.table(search_name(fold))["chosen"].arg_true()[0]])

    @property
    def search(self) -> pl.DataFrame:
        """Each fold's candidates, with their `validation_loss`, and which was `chosen`."""
        if not self.training.get("search"):
            raise InputError(f"The run in {self.path} made no search. Give a setting several values.")
        return self._current("search.csv")

    def predictions(self, cohort: str | None = None) -> pl.DataFrame:
        """All rows, or those of the training cohort or of one test cohort, named as in `metrics`."""
        frame, cohorts = self._current("predictions.csv"), self.cohorts
        if cohort is not None and cohort not in cohorts:
            raise InputError(f"The run in {self.path} has no cohort {cohort!r}. It has: {listing(cohorts)}.")
        return frame if cohort is None else frame.filter(pl.col("cohort").is_in(cohorts[cohort]["members"]))

    @property
    def metrics(self) -> pl.DataFrame:
        return self._current("metrics.csv")

    @property
    def summary(self) -> pl.DataFrame:
        return self._current("summary.csv")

    @property
    def splits(self) -> pl.DataFrame:
        return self._current("splits.csv")

    @property
    def left_out(self) -> pl.DataFrame:
        return self._current("left_out.csv")

    def weights(self, fold: int) -> Path:
        return self.path / weights_name(fold)

    def description(self, fold: int) -> dict[str, str]:
        """What a weights file says about itself."""
        parts = {name: self.record[name] for name in ("format", "task", "classes", "models", "tiling")}
        parts["architecture"] = recorded(self.preset_of(fold).architecture)
        return {name: json.dumps(value) for name, value in parts.items()}

    def save(self, fold: int, network: "Aggregator") -> None:
        from safetensors.torch import save

        self.write({weights_name(fold): save(network.to_tensors(), self.description(fold))})

    def network(self, fold: int) -> "Aggregator":
        import torch
        from safetensors.torch import load

        from tilebank.models.aggregators import Aggregator

        dim = sum(model["dim"] for model in self.models.values())
        content, shape = self.read(weights_name(fold)), self.preset_of(fold).architecture
        if shape.code and not shape.own_class:
            shape = replace(shape, own_class=own_classes.installed(shape.kind))
        with torch.random.fork_rng([]):
            network = Aggregator(shape, dim, len(self.learned.columns))
        if network.take_tensors(load(content)):
            return network.eval()
        if shape.code:
            raise InputError(
                f"{own_classes.name_of(shape.own_class or shape.kind)} does not compute what the aggregator of "
                f"{self.path} did, given its weights. Restore that code, or train into a new --out."
            )
        raise DamagedRunError.of(self.weights(fold), "it holds another network")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})\n{self.summary}"
