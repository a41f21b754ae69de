"""`benchmark`: check a study, run the cells that are left, and report."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from tilebank.errors import InputError, UsageError, count, listing
from tilebank.evaluate import runs
from tilebank.evaluate.study.cells import Cell, View, Worker
from tilebank.evaluate.study.spec import read_study, stored_name
from tilebank.names import split_names
from tilebank.outfiles import write_file
from tilebank.progress import log, progress, text_table
from tilebank.query.memory import available_memory
from tilebank.store.bank import Bank
from tilebank.teams import Team
from tilebank.workers import WorkerLost

if TYPE_CHECKING:
    from tilebank.evaluate.study.planning import Planner

PathLike = str | os.PathLike[str]
RECORDED_OF_TASK = ("name", "label", "positive", "rule", "values", "kind", "cancer", "metric", "heatmaps")
RECORDED_OF_CELL = ("task", "model", "stored", "tokens", "command", "method", "patients", "cohorts", "folder", "marker")


def benchmark(
    bank: Bank,
    study: PathLike,
    *,
    out: PathLike,
    models: str | Iterable[str] = (),
    downloads: PathLike | None = None,
    dry_run: bool = False,
    shard: str | None = None,
    ray: str | None = None,
    workers: int | None = None,
    device: str | None = None,
) -> pl.DataFrame:
    """Run a study file, or an example by name, and write its report. Calling it again does only what is new.

    Returns a row for each task, model and method, with its score. With `dry_run`, or while other shards are at work,
    it returns a row for each cell and its state instead. `models` replace the file's. `downloads` is a folder of public
    data sets, which are ingested first. The numbers do not depend on `shard`, `ray` or `workers`.
    """
    from tilebank.evaluate.study.downloads import ingest_downloads
    from tilebank.evaluate.study.planning import Planner
    from tilebank.ingest.shards import Shard

    spec, text = read_study(study, [models] if isinstance(models, str) else list(models))
    part, folder = Shard.parse(shard), _claim(out)
    if downloads is not None and shard is not None:
        raise UsageError("Shards cannot share the ingest of --downloads. Leave out one of the two options.")
    failures = {} if downloads is None else ingest_downloads(bank, spec, Path(downloads), dry_run, device)
    if downloads is not None and not (bank.started or failures or dry_run):
        raise InputError(f"None of the study's data sets is in {downloads}. Give the folder that holds them.")
    location = f"{bank.folder.root}@{bank.refresh().version}"
    plan = Planner(spec, View(Bank(location) if bank.started else bank), folder)
    plan.check(may_be_empty=dry_run and downloads is not None)
    mine = [cell for cell in plan.cells if cell.name in part]
    left = [cell for cell in mine if not cell.finished(folder)]
    _announce(plan, mine, left)
    if dry_run:
        return _states(mine, folder)

    runs.write_record(folder, _record(plan))
    write_file(folder / "study.toml", text.encode())
    failures |= _run(plan, left, partial(Worker, location, folder, spec.threads, device), device, workers, ray)

    result, finished = _states(mine, folder), [cell.finished(folder) for cell in plan.cells]
    if all(finished) or (part.count == 1 and any(finished)):
        from tilebank.evaluate.report import write_report

        result = write_report(folder, bank).public()
    elif not failures:
        log.info("This shard is done. The one that finishes last writes the report.")
    if failures:
        causes = listing((f"{name} ({cause})" for name, cause in failures.items()), 3)
        raise InputError(f"{len(failures):,} failed, and the rest is done. Mend these and run it again: {causes}")
    return result


def _run(
    plan: "Planner", left: list[Cell], make: Any, device: str | None, workers: int | None, ray: str | None
) -> dict[str, str]:
    """Those that want a GPU go first. Returns the cause for each cell that failed."""
    failures, said = {}, set(plan.notes)
    with progress(total=len(left), unit="run") as bar:
        for gpus in True, False:
            if not (cells := [cell for cell in left if (cell.wants_gpu and device != "cpu") == gpus]):
                continue
            fitting = len(cells) if ray or workers else available_memory() // max(cell.memory for cell in cells)
            most = max(1, min(len(cells), fitting))
            with Team(make, workers=workers, gpus=gpus, ray=ray, cores=plan.study.threads, most=most) as team:
                for cell, result in team.run(cells):
                    cause, warnings = (f"Its worker {result}.", []) if isinstance(result, WorkerLost) else result
                    for warning in sorted({f"{cell.task}: {warning}" for warning in warnings} - said):
                        said.add(warning)
                        log.warning(warning)
                    if cause:
                        failures[cell.name] = cause
                        log.warning(f"{cell.name}: {cause}")
                    elif bar.disable:
                        log.info(f"{cell.name}: done")
                    bar.update()
    return failures


def _claim(out: PathLike) -> Path:
    with suppress(InputError):  # another shard may write its record between two looks at the folder
        return runs.claim(out, "study")[0].absolute()
    return runs.claim(out, "study")[0].absolute()


def _announce(plan: "Planner", cells: list[Cell], left: list[Cell]) -> None:
    rows = []
    for task in plan.study.task:
        if own := [cell for cell in cells if cell.task == task.name]:
            tests = dict.fromkeys(name for cell in own for name in cell.cohorts) if task.test else ["its own folds"]
            rows.append(
                {"task": task.name, "trained on": task.cohort, "scored on": listing(tests)}
                | {"models": len({cell.model for cell in own}), "methods": listing(name for _, name in task.methods)}
                | {"runs": len(own), "to do": sum(cell.task == task.name for cell in left)}
            )
    total = [] if len(rows) == 1 else [f"{count(len(cells), 'run')}, of which {len(left):,} to do."]
    log.info("\n".join([text_table(rows), *total]).strip())
    for what, cause in plan.left_out.items():
        log.warning(f"Left out {what}: {cause}")
    for note in plan.notes:
        log.warning(note)


def _states(cells: list[Cell], folder: Path) -> pl.DataFrame:
    rows = [
        (c.task, c.stored, c.method, c.patients, "done" if c.finished(folder) else "to do", c.folder) for c in cells
    ]
    schema = {"task": str, "model": str, "method": str, "patients": int, "state": str, "folder": str}
    return pl.DataFrame(rows, schema, orient="row")


def _record(plan: "Planner") -> dict[str, Any]:
    study, snapshot = plan.study, plan.view.snapshot
    averages = study.averages and [list(map(stored_name, members)) for members in study.averages]
    return {
        **{"format": runs.FORMAT, "kind": "study", "tilebank": metadata.version("tilebank"), "title": study.title},
        "store": {"location": snapshot.folder.root, "uuid": snapshot.uuid, "version": snapshot.version},
        "tasks": [
            {name: getattr(task, name) for name in RECORDED_OF_TASK}
            | {"cohort": "+".join(split_names(task.cohort)), "method": task.methods[0]}
            | {"low_prevalence": task.low_prevalence}
            for task in study.task
        ],
        "facts": {stored_name(name): facts for name, facts in study.model.items()},
        **{"averages": averages, "left_out": plan.left_out, "notes": list(plan.notes)},
        "cells": [{name: getattr(cell, name) for name in RECORDED_OF_CELL} for cell in plan.cells],
    }
