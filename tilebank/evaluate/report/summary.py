"""The report's first section: the result, whether the lead is real, the site check, and the warnings."""

from tilebank.errors import count, listing
from tilebank.evaluate.estimates import lead_of_best
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.report.overview import ALL_TASKS, Overview
from tilebank.evaluate.report.tasks import TaskSections
from tilebank.evaluate.sites import check
from tilebank.output.progress import log

MAX_WARNINGS = 5
MAX_TOLD = 16  # tasks of a single model


def summary(overview: Overview, tasks: TaskSections) -> None:
    page, record = overview.page, overview.results.record
    page.heading("Summary")
    found, by_site = _results(overview, tasks), _sites(tasks)
    for text in found:
        page.text(text, "lead" if len(found) <= 4 else "")
    page.text(by_site)
    log.info("\n".join([*found, by_site]))
    meanings = [metric.meaning for name, metric in METRICS.items() if name in overview.main["metric"]]
    if overview.metric == "score" and len(overview.models) > 1:
        meanings.insert(0, "The tasks have different metrics. A score is each task's own, and a mean mixes them.")
    meanings.insert(0, "A figure is the mean over the folds, with its 95% interval over patients.")
    page.text(" ".join(filter(None, meanings)))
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


def _results(overview: Overview, tasks: TaskSections) -> list[str]:
    """The best models and the lead. A single model has none, and a mean would hide how its tasks differ."""
    scored, model = overview.everything[ALL_TASKS], overview.models[0]
    if not scored:
        return [f"The {overview.metric} of {listing(overview.models)} is undefined."]
    if len(overview.models) == 1:
        methods = dict(overview.main["task", "method"].rows())
        told = [
            f"{task}: the {overview.metric_of(task)} of {model} ({methods[task]}) is {overview.figures[task][model]}, "
            f"on {tasks.who[task]}."
            for task in scored[:MAX_TOLD]
        ]
        return told + [f"The ranking has all {len(scored):,} tasks."] * (len(scored) > MAX_TOLD)
    if not (ranked := [f"{model}, at {figure}" for model, figure in overview.overall_figures.items()]):
        return ["No model has a score in every task."]
    basis = tasks.who[scored[0]] if len(scored) == 1 else count(len(scored), "task")
    text = f"Of {count(len(overview.models), 'model')} scored on {basis}, the highest mean {overview.metric} is that of"
    text += f" {ranked[0]}." + (f" Next: {'; '.join(ranked[1:4])}." if ranked[1:] else "")
    return [text, *filter(None, [lead_of_best(overview.overall_figures)])]


def _sites(tasks: TaskSections) -> str:
    """The best model's site check, or for many tasks how many have one."""
    checked = {task: rows for task, rows in tasks.site_checks.items() if len(rows)}
    if not checked:
        return check.NOT_CHECKED
    if len(tasks.site_checks) == 1:
        [rows] = checked.values()
        best = rows.filter(model=rows["model"][0]).to_dicts()
        return " ".join(
            [f"Site check of {best[0]['model']}:", *(text for row in best for text in check.sentences(row))]
        )
    text = f"Sites were checked in {len(checked):,} of {count(len(tasks.site_checks), 'task')}"
    text += "; the others know no site." if len(checked) < len(tasks.site_checks) else "."
    if not tasks.confounded:
        return f"{text} Nothing shows that they explain a score."
    return f"{text} They may explain a part of the score in {listing(dict.fromkeys(tasks.confounded), MAX_TOLD)}."
