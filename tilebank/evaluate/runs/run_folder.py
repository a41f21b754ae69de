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
from tilebank.evaluate.experiment import events
from tilebank.evaluate.objectives import Classes, Objective, Regression, Survival
from tilebank.evaluate.options import AnyRun
from tilebank.evaluate.runs import folders, local_paths, unhashed
from tilebank.evaluate.runs.folders import FORMAT, RECORD, DamagedRunError, Record
from tilebank.output.files import write_file
from tilebank.output.progress import log
from tilebank.output.spreadsheets import escape_formulas, unescape_formulas
from tilebank.store import tilings
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import without_paths

if TYPE_CHECKING:
    from tilebank.evaluate.presets import Preset
    from tilebank.models.aggregators import Aggregator

FILES = (RECORD, *(f"{name}.csv" for name in ("predictions", "metrics", "summary", "splits", "slides", "left_out")))
LEFT_OUT = "left out"  # a record's `normal_tissue`. An older one has none, and kept it.
IDS = "cohort", "patient_id", "slide_id", "patch", "model", "content", "fingerprint"
COLUMN_TYPES = (
    dict.fromkeys([*IDS, "label", "event", "predicted", "part"], pl.String)
    | dict.fromkeys(["fold", "seed", "shots"], pl.Int64)
    | dict.fromkeys(["prediction", "risk"], pl.Float64)
)


def csv_bytes(frame: pl.DataFrame) -> bytes:
    """Undefined numbers become empty cells, and text never becomes a formula."""
    return escape_formulas(frame).with_columns(selectors.float().fill_nan(None)).write_csv().encode()


def write_csv(frame: pl.DataFrame, path: Path) -> None:
    write_file(path, csv_bytes(frame))


def write_tables(folder: Path, record: Record, **tables: pl.DataFrame) -> None:
    """Write tables of an unfinished run, and add their hashes to `record`."""
    folders.write_files(folder, record, {f"{name}.csv": csv_bytes(frame) for name, frame in tables.items()})


def read_csv(path: Path, content: bytes | None = None) -> pl.DataFrame:
    """Read what `write_csv` wrote, or parse its `content`. Ids and labels stay text. `Run.table` also checks it."""
    try:
        content = path.read_bytes() if content is None else content
        header = pl.read_csv(content, infer_schema=False, n_rows=0).columns
        types = {name: pl.Float64 if name.startswith("p_") else COLUMN_TYPES.get(name) for name in header}
        known = {name: dtype for name, dtype in types.items() if dtype}
        frame = pl.read_csv(content, schema_overrides=known, infer_schema_length=0 if known == types else None)
    except (FileNotFoundError, pl.exceptions.PolarsError):
        raise DamagedRunError.of(path, "it is missing or damaged") from None
    empty = [column.name for column in frame if column.name not in known and column.null_count() == len(frame)]
    frame = unescape_formulas(frame.cast(dict.fromkeys(empty, pl.Float64)))
    return frame.rename(lambda name: name.replace('""', '"'))  # polars leaves a header's quotes doubled


def scores(predictions: pl.DataFrame, objective: Objective) -> NDArray:
    """The (rows, classes) probabilities of a table of predictions, or its one column of values."""
    return np.column_stack([predictions[name] for name in objective.columns])


def features(snapshot: Snapshot, models: Iterable[str], tiling: str) -> dict[str, Any]:
    """What a trained network is pinned to."""
    terms = ("dim", "dtype", "recipe", "origin")
    return {
        "models": {m.model: {t: without_paths(getattr(m, t)) for t in terms} for m in map(snapshot.model, models)},
        "tiling": {"name": tiling, "rule": tilings.rule_of(snapshot, tiling)},
    }


def heading(snapshot: Snapshot, kind: str) -> Record:
    """How every `run.json` begins. `placed` adds where the store is."""
    store = {"uuid": snapshot.uuid, "version": snapshot.version}
    return {"format": FORMAT, "kind": kind, "tilebank": version("tilebank"), "store": store}


def placed(record: Record, snapshot: Snapshot, folder: Path) -> Record:
    """The record with the way from its folder to the store."""
    return record | {"store": {"location": local_paths.relative_to(folder, snapshot.folder.root)} | record["store"]}


def provenance(
    snapshot: Snapshot,
    kind: str,
    models: Iterable[str],
    tiling: str,
    settings: Mapping[str, Any],
    cohorts: Iterable[str],
) -> Record:
    """The part of `run.json` that `train` and `probe` share."""
    conditions = {name: local_paths.shortened(settings[name]) for name in ("where", "test_where") if name in settings}
    origins = {cohort: snapshot.origins[cohort] for cohort in cohorts}
    record = heading(snapshot, kind) | features(snapshot, models, tiling)
    return record | {"settings": dict(settings) | conditions, "origins": origins}


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """Where two JSON values differ, as `training.epochs: 32, now 8`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [d for key in old | new for d in differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))]
    return [] if json.dumps(old, sort_keys=True) == json.dumps(new, sort_keys=True) else [f"{name}: {old}, now {new}"]


def weights_name(fold: int) -> str:
    return f"fold-{fold}/weights.safetensors"


def history_name(fold: int) -> str:
    return f"fold-{fold}/history.csv"


@dataclass(frozen=True, repr=False)
class Run:
    """A folder written by `train`. Each file is checked against its hash as it is read."""

    path: Path
    record: dict[str, Any]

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
    def flaw(self) -> str | None:
        """Why the results cannot be trusted, if an older tilebank took a column of censoring for the event."""
        status = events.Status.of(self.record["settings"])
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
        content = folders.read_file(self.path, self.record, name)
        if folders.is_hashed(self.record):
            return content
        if not unhashed.looks_whole(name, content):
            raise DamagedRunError.of(self.path / name, "it is cut short or damaged")
        if name.endswith(".safetensors"):
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            if header.get("__metadata__") != self.description():
                raise DamagedRunError.of(self.path / name, "it belongs to another run")
        return content

    def table(self, name: str) -> pl.DataFrame:
        """One of the run's tables, checked."""

        def parsed(name: str) -> pl.DataFrame:
            return read_csv(self.path / name, self.read(name))

        frame = parsed(name)
        if not folders.is_hashed(self.record) and not unhashed.has_its_rows(name, frame, self.record, parsed):
            raise DamagedRunError.of(self.path / name, f"its rows are not those that {RECORD} counts")
        return frame

    def check(self) -> None:
        """Check every file of a finished run."""
        hashed = folders.is_hashed(self.record)
        for name in self.record["files"] if hashed else unhashed.files_of(self.record):
            if name.endswith(".csv") and not hashed:
                self.table(name)
            else:
                self.read(name)

    def _current(self, name: str) -> pl.DataFrame:
        """A table as it is now: `train` may have been repeated since this handle was opened."""
        try:
            return self.table(name)
        except DamagedRunError:
            return self.open(self.path).table(name)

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
        try:
            return Preset(**training | {"architecture": Architecture(**training["architecture"])})
        except (KeyError, TypeError):
            raise DamagedRunError.of(self.path / RECORD, "its training settings are damaged or unknown") from None

    def predictions(self, cohort: str | None = None) -> pl.DataFrame:
        """All rows, or those of the training cohort or of one test cohort, named as in `metrics`."""
        frame, cohorts = self._current("predictions.csv"), self.record["cohorts"]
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
        folders.write_files(self.path, self.record, {weights_name(fold): content})

    def network(self, fold: int) -> "Aggregator":
        import torch
        from safetensors.torch import load

        from tilebank.models.aggregators import Aggregator

        dim = sum(model["dim"] for model in self.record["models"].values())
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
