"""Run folders: the record of what made a result, its tables and its weights. docs/training.md has the format."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars import selectors

from tilebank.errors import InputError, listing
from tilebank.evaluate.objectives import Classes, Objective, Regression, Survival
from tilebank.outfiles import write_file
from tilebank.spreadsheets import escape_formulas, unescape_formulas
from tilebank.store.draft import without_paths
from tilebank.store.records import TilingRule
from tilebank.store.snapshot import Snapshot

if TYPE_CHECKING:
    from tilebank.evaluate.presets import Preset
    from tilebank.models.aggregators import Aggregator

FORMAT = 1
RECORD = "run.json"
FILES = (RECORD, *(f"{name}.csv" for name in ("predictions", "metrics", "summary", "splits", "slides", "left_out")))
IDS = "cohort", "patient_id", "slide_id", "patch", "model", "content", "fingerprint"
COLUMN_TYPES = (
    dict.fromkeys([*IDS, "label", "event", "predicted", "part"], pl.String)
    | dict.fromkeys(["fold", "seed", "shots"], pl.Int64)
    | dict.fromkeys(["prediction", "risk"], pl.Float64)
)


def write_csv(frame: pl.DataFrame, path: Path) -> None:
    """Undefined numbers become empty cells, and text never becomes a formula."""
    write_file(path, escape_formulas(frame).with_columns(selectors.float().fill_nan(None)).write_csv().encode())


def read_csv(path: Path) -> pl.DataFrame:
    """Read what `write_csv` wrote. Ids and labels stay text."""
    try:
        content = path.read_bytes()
        header = pl.read_csv(content, infer_schema=False, n_rows=0).columns
        types = {name: pl.Float64 if name.startswith("p_") else COLUMN_TYPES.get(name) for name in header}
        known = {name: dtype for name, dtype in types.items() if dtype}
        frame = pl.read_csv(content, schema_overrides=known, infer_schema_length=0 if known == types else None)
    except (FileNotFoundError, pl.exceptions.PolarsError):
        raise InputError(f"{path} is missing or damaged. Repeat the command that made the folder.") from None
    empty = [column.name for column in frame if column.name not in known and column.null_count() == len(frame)]
    frame = unescape_formulas(frame.cast(dict.fromkeys(empty, pl.Float64)))
    return frame.rename(lambda name: name.replace('""', '"'))  # polars leaves a header's quotes doubled


def scores(predictions: pl.DataFrame, objective: Objective) -> NDArray:
    """The (rows, classes) probabilities of a table of predictions, or its one column of values."""
    return np.column_stack([predictions[name] for name in objective.columns])


def features(snapshot: Snapshot, models: Iterable[str], tiling: str) -> dict[str, Any]:
    """What a trained network is pinned to."""
    rule, terms = snapshot.get(TilingRule, tiling), ("dim", "dtype", "recipe", "origin")
    return {
        "models": {m.model: {t: without_paths(getattr(m, t)) for t in terms} for m in map(snapshot.model, models)},
        "tiling": {"name": tiling, "rule": rule.rule if rule else {}},
    }


def provenance(
    snapshot: Snapshot, kind: str, models: Iterable[str], tiling: str, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The part of `run.json` that every kind of run has."""
    store = {"location": snapshot.folder.root, "uuid": snapshot.uuid, "version": snapshot.version}
    head = {"format": FORMAT, "kind": kind, "tilebank": version("tilebank"), "store": store}
    return head | features(snapshot, models, tiling) | {"settings": dict(settings)}


def write_record(folder: Path, record: Mapping[str, Any]) -> None:
    write_file(folder / RECORD, json.dumps(record, indent=2, ensure_ascii=False, default=str).encode() + b"\n")


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        newer, _ = record["format"] > FORMAT, record["kind"]
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{folder} is no run folder: it has no {RECORD}. Give the --out folder of a run.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / RECORD} is damaged or not tilebank's. Use another folder.") from None
    if newer:
        raise InputError(f"{folder} has run format {record['format']}, and this tilebank reads {FORMAT}. Upgrade it.")
    return record


def claim(out: str | os.PathLike[str], kind: str) -> tuple[Path, dict[str, Any] | None]:
    """The folder for a run, and the record of an earlier run of that kind in it. Anything else there is refused."""
    folder = Path(out).expanduser()
    if (folder / RECORD).exists():
        if (record := read_record(folder))["kind"] != kind:
            raise InputError(f"{folder} holds the results of `{record['kind']}`. Give another --out.")
        return folder, record
    if folder.exists() and (not folder.is_dir() or any(not p.name.startswith(".") for p in folder.iterdir())):
        raise InputError(f"{folder} exists and is no run folder. Give a new or empty folder as --out.")
    return folder, None


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """Where two JSON values differ, as `training.epochs: 32, now 8`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [d for key in old | new for d in differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))]
    return [] if json.dumps(old, sort_keys=True) == json.dumps(new, sort_keys=True) else [f"{name}: {old}, now {new}"]


@dataclass(frozen=True, repr=False)
class Run:
    """A folder written by `train`."""

    path: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, run: "str | os.PathLike[str] | Self") -> Self:
        path = run.path if isinstance(run, Run) else Path(run).expanduser()
        record = read_record(path)
        if record["kind"] != "train":
            raise InputError(f"{path} holds the results of `{record['kind']}`. Give a folder written by `train`.")
        if not record.get("complete"):
            raise InputError(f"The run in {path} is unfinished. Repeat its `train` command to resume it.")
        return cls(path, record)

    @property
    def objective(self) -> Objective:
        if self.record["task"] == Classes.task:
            names = tuple(self.record["classes"])
            return Classes(names, names.index(self.record["positive"] or names[1]))
        return Regression() if self.record["task"] == Regression.task else Survival()

    @property
    def preset(self) -> "Preset":
        from tilebank.evaluate.presets import Architecture, Preset

        training = self.record["training"]
        return Preset(**training | {"architecture": Architecture(**training["architecture"])})

    def predictions(self, cohort: str | None = None) -> pl.DataFrame:
        """All rows, or those of the training cohort or of one test cohort, named as in `metrics`."""
        frame, cohorts = read_csv(self.path / "predictions.csv"), self.record["cohorts"]
        if cohort is not None and cohort not in cohorts:
            raise InputError(f"The run in {self.path} has no cohort {cohort!r}. It has: {listing(cohorts)}.")
        return frame if cohort is None else frame.filter(pl.col("cohort").is_in(cohorts[cohort]["members"]))

    @property
    def metrics(self) -> pl.DataFrame:
        return read_csv(self.path / "metrics.csv")

    @property
    def summary(self) -> pl.DataFrame:
        return read_csv(self.path / "summary.csv")

    @property
    def splits(self) -> pl.DataFrame:
        return read_csv(self.path / "splits.csv")

    @property
    def left_out(self) -> pl.DataFrame:
        return read_csv(self.path / "left_out.csv")

    def weights(self, fold: int) -> Path:
        return self.path / f"fold-{fold}" / "weights.safetensors"

    def description(self) -> dict[str, str]:
        """What each weights file says about itself."""
        parts = {name: self.record[name] for name in ("format", "task", "classes", "models", "tiling")}
        return {name: json.dumps(v) for name, v in (parts | {"architecture": asdict(self.preset.architecture)}).items()}

    def save(self, fold: int, network: "Aggregator") -> None:
        from safetensors.torch import save

        write_file(self.weights(fold), save({k: v.cpu() for k, v in network.state_dict().items()}, self.description()))

    def network(self, fold: int) -> "Aggregator":
        import torch
        from safetensors import SafetensorError, safe_open

        from tilebank.models.aggregators import Aggregator

        dim = sum(model["dim"] for model in self.record["models"].values())
        try:
            with safe_open(self.weights(fold), "pt") as file, torch.random.fork_rng([]):
                if file.metadata() != self.description():
                    raise ValueError("it belongs to another run")
                network = Aggregator(self.preset.architecture, dim, len(self.objective.columns))
                network.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except (OSError, SafetensorError, RuntimeError, ValueError) as error:
            remedy = "Delete that fold's folder and repeat the `train` command."
            raise InputError(f"{self.weights(fold)} cannot be loaded ({error}). {remedy}") from None
        return network.eval()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})\n{self.summary}"
