"""A cell is one `train` or `probe` run of a study. This is all that a worker needs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from tilebank.errors import InputError, LedgerError, TilebankError, UnreachableError
from tilebank.evaluate.options import ProbeOptions, TrainOptions
from tilebank.evaluate.runs import folders
from tilebank.evaluate.runs.folders import DamagedRunError, OccupiedError
from tilebank.evaluate.runs.opening import finished_run
from tilebank.names import identifier
from tilebank.output.files import write_file
from tilebank.output.progress import log
from tilebank.query.derived import define
from tilebank.query.labels.catalog import Catalog
from tilebank.store.bank import Bank
from tilebank.store.records import Column
from tilebank.store.snapshot import Snapshot


@dataclass(frozen=True)
class Design:
    """`folder` is named by a hash of what was trained, so new settings or labels never overwrite old results.

    `marker` is an empty file in it, written last. Its name also covers what was scored, so a new test cohort is
    predicted without training. The run's record names the marker too, which ties the run to its place in the study.
    """

    command: str
    method: str
    patients: int | None
    cohorts: list[str]  # whose scores are reported
    folder: str
    marker: str
    memory: int  # bytes, roughly
    options: dict[str, Any]
    aggregator_options: dict[str, Any] | None  # of the `train` run whose patients and folds a probe takes
    sites: str | None  # a hash of its samples' sites, unless these are drawn when it runs


@dataclass(frozen=True)
class Cell(Design):
    task: str
    model: str  # its name in the study
    stored: str  # and in the store, after any swap and with its mean token
    tokens: str
    rules: dict[str, str]  # by cohort

    @property
    def name(self) -> str:
        return f"{self.task}, {self.stored}, {self.method}" + (f", {self.patients} patients" if self.patients else "")

    def finished(self, out: Path) -> bool:
        return (out / self.folder / self.marker).exists()

    def damage(self, out: Path) -> str | None:
        """What is wrong with the files of a finished cell, if anything."""
        try:
            run = finished_run(out / self.folder, self.marker)
            run.check()
        except DamagedRunError as error:
            return error.finding
        if self.sites and run.record.get("sites", self.sites) != self.sites:
            return f"The sites of {self.task} have changed since its site check."
        return None

    @property
    def wants_gpu(self) -> bool:
        return self.command == "train" or self.method == "abmil"


def with_rules(snapshot: Snapshot, label: str, rules: dict[str, str]) -> Snapshot:
    """The version with a task's label, as each cohort's rule derives it. Nothing is written to the store."""
    columns = [
        column
        for cohort, rule in rules.items()
        for column in define(Catalog(snapshot, [cohort]), identifier(label), rule)
        if isinstance(column, Column)
    ]
    return snapshot.with_label_rules(columns) if columns else snapshot


@contextmanager
def warnings_kept() -> Iterator[list[str]]:
    """Thousands of runs would each describe their cohorts. Their warnings are collected, and nothing is shown."""
    kept: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            kept.append(record.getMessage())
        return False

    log.addFilter(keep)
    try:
        yield kept
    finally:
        log.removeFilter(keep)


class CellRunner:
    """Runs cells, in this process or in a worker."""

    def __init__(self, location: str, out: Path, threads: int, device: str | None) -> None:
        if not (out / folders.RECORD).exists():
            raise InputError(f"A worker cannot see {out}. Give an --out that every node shares.")
        self.snapshot, self.out, self.threads, self.device = Bank(location).snapshot, out, threads, device

    def __call__(self, cell: Cell) -> tuple[str | None, list[str]]:
        """Run a cell. Returns the cause of its failure, if any, and its warnings."""
        folder = self.out / cell.folder
        for stale in folder.glob("finished-*"):
            stale.unlink(missing_ok=True)
        with warnings_kept() as warnings, ExitStack() as stack:
            command = self._command(cell, folder)  # its libraries are loaded before their threads are limited
            if cell.wants_gpu or cell.method == "sgd":
                import torch

                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            # Sums round differently when more threads share them, so the number is fixed, whatever the machine.
            stack.enter_context(threadpool_limits(self.threads))
            try:
                _run_in(
                    folder, cell.command, partial(command, with_rules(self.snapshot, cell.options["label"], cell.rules))
                )
                folders.write_record(folder, folders.read_record(folder) | {"marker": cell.marker})
            except (UnreachableError, LedgerError):  # every other cell would fail too
                raise
            except TilebankError as error:
                return str(error), warnings
            except (MemoryError, RuntimeError) as error:  # torch's, when a GPU is full
                return repr(error), warnings
        write_file(folder / cell.marker, b"")
        return None, warnings

    def _command(self, cell: Cell, folder: Path) -> Callable[[Snapshot], object]:
        """What runs a cell on a version of the store."""
        place: dict[str, Any] = {"out": folder, "device": self.device}
        if cell.command == "train":
            from tilebank.evaluate.train import run_training

            return partial(run_training, options=TrainOptions(**cell.options, **place))
        from tilebank.evaluate.experiment.for_training import plan_training
        from tilebank.evaluate.probes.probe import run_probe

        def probe(snapshot: Snapshot) -> object:
            shared = cell.aggregator_options
            aggregators = plan_training(snapshot, TrainOptions(**shared, **place)) if shared else None
            return run_probe(snapshot, ProbeOptions(**cell.options, **place), aggregators)

        return probe


def _run_in(folder: Path, kind: str, command: Callable[[], object]) -> None:
    """A cell's folder is named by its run. So a record of any other run there is damage, and the cell starts afresh."""
    try:
        command()
    except (DamagedRunError, OccupiedError):
        folders.write_record(folder, {"format": folders.FORMAT, "kind": kind, "files": {}, "complete": False})
        command()
