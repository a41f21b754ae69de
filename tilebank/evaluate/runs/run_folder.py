"""A run folder, as `train` and `probe` both write it and as a report reads it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import polars as pl

from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.objectives import Classes, Objective
from tilebank.evaluate.runs import folders, records, unhashed
from tilebank.evaluate.runs.folders import RECORD, DamagedRunError, RunRecord
from tilebank.evaluate.runs.tables import csv_bytes, read_csv
from tilebank.evaluate.sites.check import SCHEMA
from tilebank.output.progress import log
from tilebank.query import people
from tilebank.query.engine.conditions import TileCondition
from tilebank.query.labels.catalog import IDS

PEOPLE = "people.csv"
LEAKS = "leaks in"  # starts the reason of a slide that one fold leaves out


@dataclass(frozen=True, repr=False)
class RunFolder(ABC):
    """The folder of one run, and its `run.json` as `record`. Each file is checked against its hash as it is read."""

    path: Path
    record: RunRecord
    kind: ClassVar[str]  # the command that writes it

    @property
    def settings(self) -> dict[str, Any]:
        """The options that it was made with."""
        return self.record["settings"]

    @property
    def label(self) -> str:
        return self.settings["label"]

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """Each stored model's width, type and recipe."""
        return self.record["models"]

    @property
    def tiling(self) -> dict[str, Any]:
        """The tiling's `name` and `rule`."""
        return self.record["tiling"]

    @property
    def tile_condition(self) -> TileCondition | None:
        """The condition that chose the tiles which it learned from."""
        kept = self.record.get("tile_condition")
        return TileCondition(kept["text"], tuple(kept["columns"])) if kept else None

    @property
    def training(self) -> dict[str, Any]:
        """Every setting of its aggregator or protocol."""
        return self.record["training"]

    @property
    def cohorts(self) -> dict[str, dict[str, Any]]:
        """The role and counts of each cohort, the training one first."""
        return self.record["cohorts"]

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.record.get("classes", ()))

    @property
    def positive(self) -> str | None:
        """The positive one of two classes."""
        return self.record.get("positive")

    @property
    def leaves_normal_out(self) -> bool:
        return self.record.get("normal_tissue") == records.LEFT_OUT

    @property
    def hashes(self) -> dict[str, str]:
        """The hash of each of its files, by name. A folder of tilebank 0.2.0 has none."""
        return self.record.get("files", {})

    @property
    def is_complete(self) -> bool:
        return bool(self.record.get("complete"))

    @property
    def flaw(self) -> str | None:
        return None

    @property
    def left_out(self) -> pl.DataFrame:
        return self.table("left_out.csv")

    @property
    def sites(self) -> pl.DataFrame | None:
        """The site check, which has no row if no site was known. A folder of tilebank 0.2.0 has none."""
        return self.table("sites.csv").cast(SCHEMA) if "sites.csv" in self.hashes else None  # type: ignore[arg-type]

    @property
    @abstractmethod
    def method(self) -> str:
        """The name of its aggregator or protocol."""

    @property
    @abstractmethod
    def compared(self) -> dict[str, str]:
        """The models or concatenations that it scores, each with its tokens (`cls`, `cls+mean` or nothing)."""

    @property
    @abstractmethod
    def scored_cohorts(self) -> list[str]:
        """The cohorts that have scores."""

    @abstractmethod
    def scored(self, model: str, cohort: str) -> tuple[pl.DataFrame, Objective] | None:
        """One model's predictions for one cohort, a row for each sample, seed and fold, if it keeps any."""

    def _as_classes(self) -> Classes:
        return Classes(self.classes, self.classes.index(self.positive or self.classes[1]))

    def read(self, name: str) -> bytes:
        """The checked content of one of the run's files."""
        content = folders.read_file(self.path, self.record, name)
        if not folders.is_hashed(self.record) and not unhashed.looks_whole(name, content):
            raise DamagedRunError.of(self.path / name, "it is cut short or damaged")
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
        for name in self.hashes if hashed else unhashed.files_of(self.record):
            if name.endswith(".csv") and not hashed:
                self.table(name)
            else:
                self.read(name)

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write files of an unfinished run, and note their hashes."""
        folders.write_files(self.path, self.record, files)

    def write_tables(self, **tables: pl.DataFrame) -> None:
        self.write({f"{name}.csv": csv_bytes(frame) for name, frame in tables.items()})

    def write_participants(self, experiment: Experiment, learned_from: Experiment | None = None) -> None:
        """Write which slides were used, and who was left out."""
        slides = (learned_from or experiment).samples.files
        leaks = experiment.leaks.select(*IDS, reason=pl.format(LEAKS + " the {} part of fold {}", "part", "fold"))
        left_out = pl.concat([*(each.dropped for each in experiment.participants), leaks]).sort(
            IDS, maintain_order=True
        )
        self.write_tables(slides=slides, left_out=left_out)
        if len(links := people.hashed_links(experiment.snapshot, slides)):
            self.write({PEOPLE: csv_bytes(links)})
        else:
            (self.path / PEOPLE).unlink(missing_ok=True)

    def finish(self) -> None:
        folders.write_record(self.path, self.record | {"complete": True})
        log.info(f"Wrote {self.path}." + (f" The positive class is {self.positive}." if self.positive else ""))
