"""`benchmark`: check a study, run the cells that are left, and report."""

import os
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.evaluate.options import BenchmarkOptions
from tilebank.evaluate.runs import folders, local_paths, records
from tilebank.evaluate.runs.folders import DamagedRunError
from tilebank.evaluate.study.cells import Cell, CellRunner
from tilebank.evaluate.study.spec import Study, read_study, stored_name
from tilebank.names import as_list, split_names
from tilebank.options import takes
from tilebank.output.files import write_file
from tilebank.output.progress import log, progress, text_table
from tilebank.parallel.cluster import Cluster
from tilebank.parallel.memory import available_memory
from tilebank.parallel.pool import WorkerLost
from tilebank.store.bank import Bank

if TYPE_CHECKING:
    from tilebank.evaluate.study.planning import StudyPlanner

PathLike = str | os.PathLike[str]
CHECKING_THREADS = 8  # they mostly wait for a shared file system
RECORDED_OF_TASK = ("name", "label", "positive", "kind", "cancer", "metric", "heatmaps")
RECORDED_OF_CELL = ("task", "model", "stored", "tokens", "command", "method", "patients", "cohorts", "folder", "marker")


@takes(BenchmarkOptions)
def benchmark(bank: Bank, options: BenchmarkOptions) -> pl.DataFrame:
    """Run a study file, or an example by name, and write its report. A second call does only what is new or damaged.

    Returns a row for each task, model and method, with its score. With `dry_run`, or while other shards are at work,
    it returns a row for each cell and its state instead. `models` replace the file's. `downloads` is a folder of public
    data sets, which are ingested first. The numbers do not depend on `shard`, `ray` or `workers`.
    """
    from tilebank.evaluate.study.downloads import ingest_downloads, with_splits
    from tilebank.evaluate.study.planning import StudyPlanner
    from tilebank.parallel.shards import Shard

    downloads, device = options.downloads, options.device
    spec, text = read_study(options.study, as_list(options.models))
    shard = Shard.parse(options.shard)
    folder = _claim(options.out)
    failures = {} if downloads is None else ingest_downloads(bank, spec, Path(downloads), options.dry_run, device)
    if downloads is not None and not (bank.started or failures or options.dry_run):
        raise InputError(f"None of the study's data sets is in {downloads}. Give the folder that holds them.")
    if failures and not bank.refresh().origins:
        raise InputError(f"No data set could be ingested. {next(iter(failures.values()))}")
    if downloads is not None:
        spec = with_splits(spec, Path(downloads))
    location = f"{bank.folder.root}@{bank.refresh().version}"
    plan = StudyPlanner(spec, (Bank(location) if bank.started else bank).snapshot, folder)
    plan.check(may_be_empty=options.dry_run and downloads is not None)
    mine = [cell for cell in plan.cells if cell.name in shard]
    left = _unfinished(mine, folder)
    _announce(plan, mine, left)
    if options.dry_run:
        return _states(mine, left)

    folders.write_record(folder, _record(plan))
    _keep_copy(spec, text, Path(options.study).expanduser(), folder)
    for cell in left:  # a damaged one must not pass for finished, with other shards or in the report
        (folder / cell.folder / cell.marker).unlink(missing_ok=True)
    failures |= _run(
        plan, left, partial(CellRunner, location, folder, spec.threads, device), device, options.workers, options.ray
    )

    result = _states(mine, [cell for cell in left if not cell.finished(folder)])
    finished = [cell.finished(folder) for cell in plan.cells]
    if all(finished) or (shard.count == 1 and any(finished)):
        from tilebank.evaluate.report.build import write_report

        try:
            result = write_report(folder, bank, spec.own_aggregators).public()
        except DamagedRunError as error:
            if shard.count == 1:
                raise
            log.warning(f"{error.finding} The shard that has this run makes it again, and then writes the report.")
    elif not failures:
        log.info("This shard is done. The one that finishes last writes the report.")
    if failures:
        causes = listing((f"{name} ({cause})" for name, cause in failures.items()), 3)
        raise InputError(f"{len(failures):,} failed, and the rest is done. Mend these and run it again: {causes}")
    return result


def _unfinished(cells: list[Cell], folder: Path) -> list[Cell]:
    """The cells that never finished, and those with a damaged file."""
    finished = [cell for cell in cells if cell.finished(folder)]
    with ThreadPoolExecutor(CHECKING_THREADS) as pool:
        found = pool.map(lambda cell: cell.damage(folder), finished)
        damage = list(progress(found, total=len(finished), unit="run", desc="Checking files"))
    for finding in filter(None, damage):
        log.warning(f"{finding} It is to be made again.")
    sound = {cell.folder for cell, finding in zip(finished, damage, strict=True) if not finding}
    return [cell for cell in cells if cell.folder not in sound]


def _keep_copy(study: Study, text: str, source: Path, folder: Path) -> None:
    """Copy the study's file into its folder, without absolute paths. A file that is run from there stays as it is."""
    copy = folder / "study.toml"
    if source.is_file() and source.resolve() == copy.resolve():
        return
    for path in {path for task in study.task for path in task.files.values() if Path(path).is_absolute()}:
        for quote in "'\"":
            text = text.replace(f"{quote}{path}{quote}", f"{quote}{local_paths.relative_to(folder, path)}{quote}")
    if (short := local_paths.shortened(text)) != text:
        short = f"# In this copy, ... stands for the folders of a path. Put them back before you run it.\n{short}"
    write_file(copy, short.encode())


def _run(
    plan: "StudyPlanner", left: list[Cell], make: Any, device: str | None, workers: int | None, ray: str | None
) -> dict[str, str]:
    """Run the cells, first those that want a GPU, and return the cause for each that failed."""
    failures = {}
    warned = set(plan.notes)
    with progress(total=len(left), unit="run") as bar:
        for gpus in True, False:
            cells = [cell for cell in left if (cell.wants_gpu and device != "cpu") == gpus]
            if not cells:
                continue
            fitting = len(cells) if ray or workers else available_memory() // max(cell.memory for cell in cells)
            most = max(1, min(len(cells), fitting))
            with Cluster(make, workers=workers, gpus=gpus, ray=ray, cores=plan.study.threads, most=most) as cluster:
                for cell, result in cluster.run(cells):
                    cause, warnings = (f"Its worker {result}.", []) if isinstance(result, WorkerLost) else result
                    for warning in sorted({f"{cell.task}: {warning}" for warning in warnings} - warned):
                        warned.add(warning)
                        log.warning(warning)
                    if cause:
                        failures[cell.name] = cause
                        log.warning(f"{cell.name}: {cause}")
                    elif bar.disable:
                        log.info(f"{cell.name}: done")
                    bar.update()
    return failures


def _claim(out: PathLike) -> Path:
    """The study's folder. Its record is written anew each time, so one that is damaged or lost is no obstacle."""
    folder = Path(out).expanduser().absolute()
    with suppress(InputError):  # another shard may write its record between two looks at the folder
        folders.claim(folder, "study")
        return folder
    try:
        folders.claim(folder, "study")
    except (DamagedRunError, folders.OccupiedError):
        if not any(folder.glob("runs/*/*/*/finished-*")):
            raise
    return folder


def _announce(plan: "StudyPlanner", cells: list[Cell], left: list[Cell]) -> None:
    """Log the plan: each task's runs, what is left out, and the notes."""
    rows = []
    by_task = defaultdict(list)
    to_do = Counter(cell.task for cell in left)
    for cell in cells:
        by_task[cell.task].append(cell)
    for task in plan.study.task:
        if own := by_task[task.name]:
            tests = dict.fromkeys(name for cell in own for name in cell.cohorts) if task.test else ["its own folds"]
            rows.append(
                {"task": task.name, "trained on": task.cohort, "scored on": listing(tests)}
                | {"models": len({cell.model for cell in own}), "methods": listing(name for _, name in task.methods)}
                | {"runs": len(own), "to do": to_do[task.name]}
            )
    total = [] if len(rows) == 1 else [f"{count(len(cells), 'run')}, of which {len(left):,} to do."]
    log.info("\n".join([text_table(rows), *total, *plan.counted]).strip())
    for what, cause in plan.left_out.items():
        log.warning(f"Left out {what}: {cause}")
    for note in plan.notes:
        log.warning(note)


def _states(cells: list[Cell], left: list[Cell]) -> pl.DataFrame:
    """A row for each cell, saying whether it is done."""
    to_do = {cell.folder for cell in left}
    rows = [(c.task, c.stored, c.method, c.patients, "to do" if c.folder in to_do else "done", c.folder) for c in cells]
    schema = {"task": str, "model": str, "method": str, "patients": int, "state": str, "folder": str}
    return pl.DataFrame(rows, schema, orient="row")


def _record(plan: "StudyPlanner") -> dict[str, Any]:
    """The content of the study's `run.json`."""
    study, snapshot = plan.study, plan.snapshot
    averages = study.averages and [list(map(stored_name, members)) for members in study.averages]
    cohorts = split_names(name for task in study.task for name in (task.cohort, *task.test))
    return records.heading(snapshot, "study", plan.out) | {
        "title": study.title,
        "origins": {name: snapshot.origins[name] for name in cohorts if name in snapshot.origins},
        "tasks": [
            {name: getattr(task, name) for name in RECORDED_OF_TASK}
            | {"cohort": "+".join(split_names(task.cohort)), "method": task.methods[0]}
            | {"low_prevalence": task.low_prevalence}
            | local_paths.shortened({"rule": task.rule, "values": task.values})
            for task in study.task
        ],
        "facts": {stored_name(name): facts for name, facts in study.model.items()},
        "averages": averages,
        **local_paths.shortened({"left_out": plan.left_out, "notes": list(plan.notes)}),
        "cells": [{name: getattr(cell, name) for name in RECORDED_OF_CELL} for cell in plan.cells],
    }
