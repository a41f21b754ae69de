"""`report`: putting the sections of the page together."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from tilebank.errors import InputError, StoreError
from tilebank.evaluate.report import comparisons, factors, figures, maps
from tilebank.evaluate.report.findings import Findings
from tilebank.evaluate.report.overview import ALL_TASKS, Overview
from tilebank.evaluate.report.page import Page
from tilebank.evaluate.report.provenance import provenance
from tilebank.evaluate.report.results import Results
from tilebank.evaluate.report.summary import summary
from tilebank.evaluate.report.tasks import TaskSections
from tilebank.evaluate.runs import local_paths
from tilebank.output.progress import log, progress
from tilebank.store.bank import Bank
from tilebank.store.snapshot import Snapshot

NOTICE = "For research only. Not for diagnosis or treatment."
MAX_NAMED = 200  # of those left out


def report(folder: str | os.PathLike[str], *, store: Any = None, aggregator: str | type | None = None) -> Path:
    """Write `report.html` into the folder of a study, or of one `train` or `probe` run, and return its path.

    Heatmaps and results by site need the store: the one that the run read, if it is a local folder, or `store`.
    """
    bank = None
    if store is not None:
        bank = getattr(store, "bank", None) or Bank(store)
    return write_report(Path(folder).expanduser(), bank, [aggregator] if aggregator else []).folder / "report.html"


def write_report(folder: Path, bank: Bank | None, aggregators: Sequence[str | type] = ()) -> Results:
    """Write the report of a folder, section by section, and return the results that it shows."""
    results = Results.open(folder)
    page = Page()
    overview = Overview(results, page)
    singles = overview.singles
    averages = results.record["averages"]
    if averages is None:
        averages = [singles[:size] for size in (2, 4) if size <= len(singles)]
    findings = Findings({f"avg({', '.join(members)})": members for members in averages}, singles[0])
    tasks = TaskSections(overview, findings, _snapshot(folder, results.record["store"], bank))
    names = overview.main["task"].unique(maintain_order=True)
    with figures.styled(overview.models):
        for task in progress(names, unit="task", desc="Reporting"):
            tasks.add(task, shown=len(names) <= 3)
        each_task, page.parts = page.parts, []
        summary(overview, tasks)
        several = len(overview.models) > 1 and overview.everything[ALL_TASKS]
        if several or (overview.everything[ALL_TASKS] and len(results.cells) > 1):
            page.heading("Ranking")
            with page.box("beside" if len(names) == 1 else "stacked"):
                overview.ranking(tasks.rare)
        page.heading("Each task")
        page.parts += each_task
        _people(page, tasks)
        maps.heatmaps(overview, findings, tasks.snapshot, aggregators)
        if several:
            comparisons.differences(overview, findings)
            comparisons.agreement(overview, findings)
            comparisons.ensembles(overview, findings)
            factors.slide_encoders(overview)
            factors.pretraining(overview)
        factors.scarce_data(overview)
        factors.methods(overview)
    for name in "scores", "folds":
        page.save(name, results.public(name))
    for name in "calls", "errors", "cases", "sites", "site-check":
        page.save(name, findings.table(name))
    provenance(page, results)
    path = page.write(folder, results.record["title"], NOTICE)
    log.info(f"Wrote {path}.")
    return results


def _snapshot(folder: Path, recorded: dict[str, Any], bank: Bank | None) -> Snapshot | None:
    """The store that the runs read, if it is at hand: its newest version, so that no forgotten patient is drawn."""
    location = local_paths.found_from(folder, recorded["location"])
    if bank and bank.refresh().uuid != recorded["uuid"]:
        raise InputError(f"{bank.location} is not the store that these runs read, which was {location}.")
    try:
        bank = bank or (Bank(location) if Path(location).is_dir() else None)
    except StoreError:
        return None
    return bank.snapshot if bank and bank.snapshot.uuid == recorded["uuid"] else None


def _people(page: Page, tasks: TaskSections) -> None:
    """Add the section on who took part and who was left out."""
    page.heading("Who took part")
    people = pl.DataFrame(list(tasks.people.values()), infer_schema_length=None)
    with page.folded("Patients, classes and exclusions of every cohort", shown=len(people) <= 12):
        page.table(people, "", "patients")
    if tasks.left_out and len(left_out := pl.concat(tasks.left_out).unique(maintain_order=True)):
        page.save("left-out", left_out)
        with page.folded("Those left out, by name"):
            caption = f"The first {MAX_NAMED} of {len(left_out):,}. report/tables/left-out.csv has them all."
            page.table(left_out.head(MAX_NAMED), caption if len(left_out) > MAX_NAMED else "")
