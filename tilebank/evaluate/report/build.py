"""`report`: putting the sections of the page together."""

import json
import os
from pathlib import Path
from typing import Any

import polars as pl

from tilebank.errors import InputError, StoreError, count, listing
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.report import comparisons, factors, figures, maps
from tilebank.evaluate.report.findings import Findings
from tilebank.evaluate.report.overview import ALL_TASKS, Overview
from tilebank.evaluate.report.page import Page
from tilebank.evaluate.report.results import Results
from tilebank.evaluate.report.tasks import TaskSections
from tilebank.evaluate.runs import local_paths
from tilebank.output.progress import log, progress
from tilebank.store.bank import Bank
from tilebank.store.snapshot import Snapshot

NOTICE = "For research only. Not for diagnosis or treatment."
MAX_WARNINGS = 5


def report(folder: str | os.PathLike[str], *, store: Any = None) -> Path:
    """Write `report.html` into the folder of a study, or of one `train` or `probe` run, and return its path.

    Heatmaps and results by site need the store: the one that the run read, if it is a local folder, or `store`.
    """
    bank = None
    if store is not None:
        bank = getattr(store, "bank", None) or Bank(store)
    return write_report(Path(folder).expanduser(), bank).folder / "report.html"


def write_report(folder: Path, bank: Bank | None) -> Results:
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
        _summary(overview, tasks)
        several = len(overview.models) > 1 and overview.everything[ALL_TASKS]
        if several or (overview.everything[ALL_TASKS] and len(results.cells) > 1):
            page.heading("Ranking")
            with page.box("beside" if len(names) == 1 else "stacked"):
                overview.ranking(tasks.rare)
        page.heading("Each task")
        page.parts += each_task
        _people(page, tasks)
        maps.heatmaps(overview, findings, tasks.snapshot)
        if several:
            comparisons.differences(overview, findings)
            comparisons.agreement(overview, findings)
            comparisons.ensembles(overview, findings)
            factors.slide_encoders(overview)
            factors.pretraining(overview)
        factors.scarce_data(overview)
        factors.methods(overview)
    _provenance(overview, findings)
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


def _summary(overview: Overview, tasks: TaskSections) -> None:
    """Add the section that names the best models, with the warnings."""
    page, record, scored = overview.page, overview.results.record, overview.everything[ALL_TASKS]
    page.heading("Summary")
    overall = {model: value for model, value in overview.overall.items() if value is not None}
    if len(overview.models) == 1 and len(scored) <= 3:
        rows = overview.main.drop_nulls("score")["task", "score"].rows()
        found = listing((f"{score:.3f} for {task} on {tasks.who[task]}" for task, score in rows), 4)
        page.text(f"The {overview.metric} of {overview.models[0]} is {found if rows else 'undefined'}.", "lead")
    elif ranked := [f"{model} ({overall[model]:.3f})" for model in overview.models if model in overall]:
        basis = tasks.who[scored[0]] if len(scored) == 1 else count(len(scored), "task")
        text = f"Of {count(len(overview.models), 'model')} scored on {basis}, the highest mean "
        follow = f" Next: {', '.join(ranked[1:4])}." if ranked[1:] else ""
        page.text(f"{text}{overview.metric} is that of {ranked[0]}.{follow}", "lead")
    if overview.metric == "score":
        page.text("The tasks have different metrics. A score is each task's own, and a mean mixes them.")
    used = [metric for name, metric in METRICS.items() if name in overview.main["metric"]]
    page.text(" ".join(metric.meaning for metric in used if metric.meaning))
    notes = [*tasks.warnings, *record["notes"]]
    if unfinished := len(record["cells"]) - len(overview.results.cells):
        notes.insert(
            0, f"This study is unfinished: {unfinished:,} of {count(len(record['cells']), 'run')} are missing."
        )
    page.items(notes[:MAX_WARNINGS], "warnings")
    for title, rest in (
        ("More warnings", notes[MAX_WARNINGS:]),
        ("Left out of the study", [f"{what}: {why}" for what, why in record["left_out"].items()]),
    ):
        if rest:
            with page.folded(f"{title} ({len(rest):,})"):
                page.items(rest)


def _people(page: Page, tasks: TaskSections) -> None:
    """Add the section on who took part and who was left out."""
    page.heading("Who took part")
    people = pl.DataFrame(list(tasks.people.values()), infer_schema_length=None)
    with page.folded("Patients, classes and exclusions of every cohort", shown=len(people) <= 12):
        page.table(people, "", "patients")
    if tasks.left_out and len(left_out := pl.concat(tasks.left_out).unique(maintain_order=True)):
        page.save("left-out", left_out)
        with page.folded("Those left out, by name"):
            page.table(left_out.head(200), f"Up to 200 of {len(left_out):,}. report/tables/left-out.csv has them all.")


def _provenance(overview: Overview, findings: Findings) -> None:
    """Save the full tables, and add the section on the store, the models and the settings."""
    page, results, record = overview.page, overview.results, overview.results.record
    for name in "scores", "folds":
        page.save(name, results.public(name))
    for name in "calls", "errors", "cases", "sites":
        page.save(name, findings.table(name))
    page.heading("Provenance")
    store = record["store"]
    store_name = local_paths.last_part(store["location"])
    page.text(
        f"tilebank {record['tilebank']} read version {store['version']} of the store {store_name} "
        f"({store['uuid']}). Beside this page, report/figures has each figure and report/tables all the numbers."
    )
    rows: dict[tuple[str, str], None] = {}
    cells = results.cells
    examples: dict[Any, int] = {}  # a run of each model, and of each task and method
    for number, cell in enumerate(cells):
        examples.setdefault(cell["stored"], number)
        examples.setdefault((cell["task"], cell["command"], cell["method"]), number)
    for number in set(examples.values()):
        run, own = results.run(number), cells[number]
        settings = {k: v for k, v in run.settings.items() if v not in (None, []) and k not in ("model", "models")}
        parts = {f"model {name}": model for name, model in run.models.items()}
        parts |= {"tiling": run.tiling, f"method {own['method']}": run.training}
        parts |= {f"task {own['task']}": {k: v for k, v in settings.items() if k not in ("aggregator", "patients")}}
        rows |= dict.fromkeys(
            (what, json.dumps(value, ensure_ascii=False)) for what, value in local_paths.shortened(parts).items()
        )
    for task in (task for task in record["tasks"] if task["rule"]):
        rule, values = local_paths.shortened([task["rule"], task["values"]])
        rows[f"task {task['name']}", f"{task['label']} = {rule} {values or ''}"] = None
    with page.folded("Recipes, tilings, selections, label rules and seeds"):
        page.table(pl.DataFrame(sorted(rows), ["what", "settings"], orient="row"), "", "provenance")
