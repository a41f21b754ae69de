"""The run folder of `train`: its tables, and a network for each fold."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import polars as pl

from tilebank.errors import InputError, listing
from tilebank.evaluate.experiment import events
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.objectives import Classes, Objective, Regression, Survival
from tilebank.evaluate.options import AnyRun, TrainOptions
from tilebank.evaluate.presets import Preset
from tilebank.evaluate.runs import folders, records, unhashed
from tilebank.evaluate.runs.folders import RECORD, DamagedRunError, OccupiedError
from tilebank.evaluate.runs.run_folder import RunFolder
from tilebank.models.architecture import Architecture
from tilebank.names import as_list
from tilebank.output.progress import log

if TYPE_CHECKING:
    from tilebank.models.aggregators import Aggregator

FILES = (RECORD, *(f"{name}.csv" for name in ("predictions", "metrics", "summary", "splits", "slides", "left_out")))


def weights_name(fold: int) -> str:
    return f"fold-{fold}/weights.safetensors"


def history_name(fold: int) -> str:
    return f"fold-{fold}/history.csv"


@dataclass(frozen=True, repr=False)
class Run(RunFolder):
    """A folder written by `train`. Each file is checked against its hash as it is read."""

    kind: ClassVar = "train"

    @classmethod
    def of(cls, folder: Path, experiment: Experiment[Objective], options: TrainOptions) -> Self:
        """The run that an experiment is to become. Nothing is written yet."""
        training, *tests = (each.name for each in experiment.participants)
        settings = {name: value for name, value in vars(options).items() if name not in ("out", "device", "splits")}
        settings |= {"cohort": training, "test": tests, "split": "+".join(experiment.split_names) or None}
        settings["covariate"] = as_list(options.covariate)
        settings["positive"] = None if options.positive is None else str(options.positive)
        record = records.heading(experiment.snapshot, cls.kind, folder)
        record |= records.describe(experiment, settings, asdict(options.training()))
        record |= {
            "task": experiment.objective.task,
            "classes": list(experiment.classes),
            "folds": experiment.fold_count,
        }
        return cls(folder, record | {"files": {}})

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
        opened = cls(path, record)
        if not isinstance(run, Run) and (flaw := opened.flaw):
            log.warning(f"{path}: {flaw}")
        return opened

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
            if header.get("__metadata__") != self.description():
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
    def preset(self) -> Preset:
        training: Any = self.training
        try:
            return Preset(**training | {"architecture": Architecture(**training["architecture"])})
        except (KeyError, TypeError):
            raise DamagedRunError.of(self.path / RECORD, "its training settings are damaged or unknown") from None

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

    def description(self) -> dict[str, str]:
        """What each weights file says about itself."""
        parts = {name: self.record[name] for name in ("format", "task", "classes", "models", "tiling")}
        return {name: json.dumps(v) for name, v in (parts | {"architecture": asdict(self.preset.architecture)}).items()}

    def save(self, fold: int, network: "Aggregator") -> None:
        from safetensors.torch import save

        content = save({name: tensor.cpu() for name, tensor in network.state_dict().items()}, self.description())
        self.write({weights_name(fold): content})

    def network(self, fold: int) -> "Aggregator":
        import torch
        from safetensors.torch import load

        from tilebank.models.aggregators import Aggregator

        dim = sum(model["dim"] for model in self.models.values())
        content = self.read(weights_name(fold))
        with torch.random.fork_rng([]):
            network = Aggregator(self.preset.architecture, dim, len(self.objective.columns))
        try:
            network.load_state_dict(load(content))
        except RuntimeError:
            raise DamagedRunError.of(self.weights(fold), "it holds another network") from None
        return network.eval()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})\n{self.summary}"
