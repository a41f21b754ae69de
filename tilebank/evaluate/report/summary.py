"""The report's first section: the result, whether the lead is real, the site check, and the warnings."""

from tilebank.errors import count, listing
from tilebank.evaluate.estimates import p_value
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.report.overview import ALL_TASKS, Overview
from tilebank.evaluate.report.tasks import TaskSections
from tilebank.evaluate.sites import check
from tilebank.evaluate.statistics import SIGNIFICANT, p_equals

MAX_WARNINGS = 5
FEW_TASKS = 3  # these are told one by one


def summary(overview: Overview, tasks: TaskSections) -> None:
    page, record = overview.page, overview.results.record
    page.heading("Summary")
    page.text(_result(overview, tasks), "lead")
    if lead := _lead(overview):
        page.text(lead, "lead")
    page.text(_sites(tasks))
    meanings = [metric.meaning for name, metric in METRICS.items() if name in overview.main["metric"]]
    if overview.metric == "score":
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


def _result(overview: Overview, tasks: TaskSections) -> str:
    scored, model = overview.everything[ALL_TASKS], overview.models[0]
    if not scored:
        return f"The {overview.metric} of {listing(overview.models)} is undefined."
    if len(overview.models) == 1 and len(scored) <= FEW_TASKS:
        found = [f"{overview.figures[task][model]} for {task} on {tasks.who[task]}" for task in scored]
        return f"The {overview.metric} of {model} is {'; '.join(found)}."
    if not (ranked := [f"{model}, at {figure}" for model, figure in overview.overall_figures.items()]):
        return "No model has a score in every task."
    basis = tasks.who[scored[0]] if len(scored) == 1 else count(len(scored), "task")
    text = f"Of {count(len(overview.models), 'model')} scored on {basis}, the highest mean {overview.metric} is that of"
    return f"{text} {ranked[0]}." + (f" Next: {'; '.join(ranked[1:4])}." if ranked[1:] else "")


def _lead(overview: Overview) -> str | None:
    """Whether the best model beats every other. As it must pass all these tests, they need no correction."""
    if len(overview.overall_figures) < 2:
        return None
    (best, figure), *others = overview.overall_figures.items()
    tests = {name: p_value(figure, other) for name, other in others}
    if any(p != p for p in tests.values()):
        return f"The lead of {best} cannot be tested: the runs have too few patients, or do not keep what that needs."
    closest = max(tests, key=tests.__getitem__)
    evidence = f"it is ahead of {closest} by {figure - overview.overall_figures[closest]}, {p_equals(tests[closest])}"
    if not (tied := [name for name, p in tests.items() if p >= SIGNIFICANT]):
        return f"The lead of {best} is significant: {evidence}."
    also = f" It cannot be told from {listing(tied, 6)}." if len(tied) > 1 else ""
    return f"The lead of {best} is not significant: {evidence}.{also}"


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
    flagged = [task for task, rows in checked.items() if check.warning_of(rows.row(0, named=True))]
    text = f"Sites were checked in {len(checked):,} of {count(len(tasks.site_checks), 'task')}"
    text += "; the others know no site." if len(checked) < len(tasks.site_checks) else "."
    return f"{text} They may explain a part of the best score in {listing(flagged) or 'none'}."
