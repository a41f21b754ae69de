"""A cell is one `train` or `probe` run of a study. This is all that a worker needs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from threadpoolctl import threadpool_limits

from tilebank.errors import InputError, LedgerError, TilebankError, UnreachableError
from tilebank.evaluate.runs import folders
from tilebank.evaluate.runs.folders import DamagedRunError, OccupiedError
from tilebank.evaluate.runs.run_folder import Run
from tilebank.names import identifier
from tilebank.output.files import write_file
from tilebank.output.progress import log
from tilebank.query.derived import define
from tilebank.query.labels.catalog import Catalog
from tilebank.store.bank import Bank
from tilebank.store.ledger.events import encode
from tilebank.store.records import Column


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
            cell_run(out / self.folder, self.marker).check()
        except DamagedRunError as error:
            return error.finding
        return None

    @property
    def wants_gpu(self) -> bool:
        return self.command == "train" or self.method == "abmil"


def cell_run(folder: Path, marker: str) -> Run:
    """The run of a finished cell. Of a probe, only its record and tables serve."""
    if not (folder / folders.RECORD).exists():
        raise DamagedRunError.of(folder / folders.RECORD, "it is missing")
    record = folders.read_record(folder)
    if not record.get("complete") or (folders.is_hashed(record) and record.get("marker") != marker):
        raise DamagedRunError.of(folder / folders.RECORD, "it is not of the run that the study finished here")
    return Run(folder, record)


class View:
    """One version of a store, with a task's label rules laid over it in memory. Nothing is written to the store."""

    def __init__(self, bank: Bank) -> None:
        self._bank, self.snapshot = bank, bank.snapshot

    def ruled(self, label: str, rules: dict[str, str]) -> Bank:
        base = self.snapshot
        self._bank.snapshot = snapshot = copy(
            base
        )  # shares the tables that it builds; a catalog finds its columns afresh
        if events := [e for c, rule in rules.items() for e in define(Catalog(base, [c]), identifier(label), rule)]:
            columns = pa.concat_tables([base.history(Column), encode(events, base.version)])
            snapshot.events = {**base.events, Column.KIND: columns}
        return self._bank


@contextmanager
def warnings_kept() -> Iterator[list[str]]:
    """Thousands of runs would each describe their cohorts. Their warnings are collected, and nothing is shown."""
    kept: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        kept.extend([record.getMessage()] * (record.levelno >= logging.WARNING))
        return False

    log.addFilter(keep)
    try:
        yield kept
    finally:
        log.removeFilter(keep)


class Worker:
    def __init__(self, location: str, out: Path, threads: int, device: str | None) -> None:
        if not (out / folders.RECORD).exists():
            raise InputError(f"A worker cannot see {out}. Give an --out that every node shares.")
        self.view, self.out, self.threads, self.device = View(Bank(location)), out, threads, device

    def __call__(self, cell: Cell) -> tuple[str | None, list[str]]:
        """The cause of its failure, if any, and its warnings."""
        from tilebank.evaluate.probes.probing import probe

        folder, command = self.out / cell.folder, probe
        for stale in folder.glob("finished-*"):
            stale.unlink(missing_ok=True)
        with warnings_kept() as warnings, ExitStack() as stack:
            if cell.wants_gpu or cell.method == "sgd":
                import torch

                from tilebank.evaluate.train import train

                command = train if cell.command == "train" else probe  # type: ignore[assignment]
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            # Sums round differently when more threads share them, so the number is fixed, whatever the machine.
            stack.enter_context(threadpool_limits(self.threads))
            try:
                bank = self.view.ruled(cell.options["label"], cell.rules)
                _run_in(folder, cell.command, partial(command, bank, out=folder, device=self.device, **cell.options))
                folders.write_record(folder, folders.read_record(folder) | {"marker": cell.marker})
            except (UnreachableError, LedgerError):  # every other cell would fail too
                raise
            except TilebankError as error:
                return str(error), warnings
            except (MemoryError, RuntimeError) as error:  # torch's, when a GPU is full
                return repr(error), warnings
        write_file(folder / cell.marker, b"")
        return None, warnings


def _run_in(folder: Path, kind: str, command: Callable[[], object]) -> None:
    """A cell's folder is named by its run. So a record of any other run there is damage, and the cell starts afresh."""
    try:
        command()
    except (DamagedRunError, OccupiedError):
        folders.write_record(folder, {"format": folders.FORMAT, "kind": kind, "files": {}, "complete": False})
        command()
