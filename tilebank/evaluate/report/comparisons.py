"""The sections that set models' predictions against each other: DeLong's tests, kappa and ensembles."""

from itertools import combinations

import numpy as np
import polars as pl

from tilebank.errors import count
from tilebank.evaluate.estimates import p_value
from tilebank.evaluate.report import figures
from tilebank.evaluate.report.findings import Findings
from tilebank.evaluate.report.overview import Overview, matrix
from tilebank.evaluate.statistics import SIGNIFICANT, holm, p_text

MAX_TESTS_SHOWN = 21  # more are folded
MIN_TASKS_TALLIED = 4
TALLIES = ("wins", "losses", "holm wins", "holm losses")


def differences(overview: Overview, findings: Findings) -> None:
    """Add the section that tests each pair of models, over all tasks and, by DeLong's test, in each."""
    page = overview.page
    if len(pairs := list(combinations(overview.overall_figures.items(), 2))):
        page.heading("Which differences are real")
        page.text(
            f"Each pair of models is compared on the same patients. A difference with P < {SIGNIFICANT} is unlikely to "
            "be chance. The corrected P allows for the number of pairs, by Holm's method."
        )
        p = np.array([p_value(a, b) for (_, a), (_, b) in pairs])
        gaps = [a - b for (_, a), (_, b) in pairs]
        names = pl.DataFrame([(a, b) for (a, _), (b, _) in pairs], ["model", "against"], orient="row")
        numbers = [(gap.mean, *gap.interval, *own) for gap, *own in zip(gaps, p, holm(p), strict=True)]
        columns = ["difference", "low", "high", "p", "p holm"]
        page.save("differences", names.hstack(pl.DataFrame(numbers, columns, orient="row")))
        shown = {f"lead in {overview.metric}": map(str, gaps), "P": map(p_text, p), "corrected P": map(p_text, holm(p))}
        with page.folded(f"Every pair of models ({len(pairs):,})", shown=len(pairs) <= MAX_TESTS_SHOWN):
            page.table(names.hstack([pl.Series(name, list(texts)) for name, texts in shown.items()]))
    if len(tests := findings.table("delong")):
        page.save("delong", tests)
        page.save("wins", wins := _wins(tests))
        if tests["task"].n_unique() >= MIN_TASKS_TALLIED:
            _tallies(overview, findings, tests, wins)


def _tallies(overview: Overview, findings: Findings, tests: pl.DataFrame, wins: pl.DataFrame) -> None:
    page = overview.page
    page.heading("Which differences are real")
    page.text(
        f"Of {count(tests['task'].n_unique(), 'task')} with two classes, the number in which the row's model beats "
        "the column's by DeLong's test, on each patient's score averaged over the folds. A row holds a model's wins, "
        "and a column its losses."
    )
    names = [name for name in (*overview.models, *findings.averages) if name in wins["model"]]
    most = max(wins["wins"])
    with page.box("beside"):
        for column, caption in ("wins", "Uncorrected."), ("holm wins", "Corrected by Holm's method."):
            values = matrix(wins["model", "against", column], names, names)
            figure = figures.grid(values, names, names, "{:.0f}".format, values / max(1, most))
            page.figure(figure, caption, column.replace(" ", "-"))


def agreement(overview: Overview, findings: Findings) -> None:
    """Add the section on Cohen's kappa, between models and between the folds of each."""
    page, models = overview.page, overview.models
    pairs, folds = findings.table("kappa"), findings.table("fold-kappa")
    page.save("kappa", pairs)
    page.save("fold-kappa", folds)
    if pairs.is_empty():
        return
    page.heading("Agreement")
    page.text("Cohen's kappa is 1 where two sets of calls are the same, and 0 where they agree only by chance.")
    values = matrix(_both_ways(pairs).group_by("model a", "model b").agg(pl.mean("kappa")), models, models)
    with page.box("beside"):
        figure = figures.grid(values, models, models, "{:.2f}".format, values.clip(0))
        page.figure(figure, "Between models, each by the majority of its folds. Mean over the tasks.", "kappa")
        if len(folds):
            frame = folds.group_by("model").agg(value=pl.mean("kappa"), panel=pl.lit(""))
            caption = "Between the folds or seeds of one model, on the same patients."
            page.figure(figures.dots(frame, "kappa", models), caption, "fold-kappa")


def ensembles(overview: Overview, findings: Findings) -> None:
    """Add the section that sets averaged and joined models against the best single one."""
    if (found := findings.table("ensembles")).is_empty():
        return
    page, leader = overview.page, findings.leader
    tests, kappas = findings.table("delong"), findings.table("kappa")
    wins = {row["model"]: row for row in _wins(tests).filter(against=leader).to_dicts()} if len(tests) else {}
    rows = []
    for (name,), part in found.drop_nulls("score").partition_by("ensemble", as_dict=True).items():
        members = dict(part.group_by("member").agg(pl.mean("member score")).rows())
        [mean] = part.unique("task").select(pl.exclude("task", "ensemble", "member").cast(float).mean()).to_dicts()
        among = pl.all_horizontal(pl.col("model a", "model b").is_in(list(members)))
        row = {
            "ensemble": name,
            "tasks": part["task"].n_unique(),
            overview.metric: mean["score"],
            "best member": max((score for score in members.values() if score is not None), default=None),
            f"gain on {leader}": mean["score"] - mean["leader score"],
            "share of errors saved": 1 - mean["errors"] / mean["leader errors"] if mean["leader errors"] else None,
            "members' kappa": kappas.filter(among)["kappa"].mean() if len(kappas) else None,
        }
        rows.append(row | {key: wins.get(name, {}).get(key) for key in TALLIES})
    page.heading("Ensembles")
    text = (
        "avg(a, b) averages two models' predictions, fold by fold. a+b is one model on both sets of features. "
        f"Errors, wins and losses are counted against {leader}, the best single model."
    )
    if overview.results.record["averages"] is None:
        text += " The averages take the best models by these same results, which flatters them."
    page.text(text)
    page.save("ensembles-by-task", found)
    if rows:
        page.save("ensembles", frame := pl.DataFrame(rows).sort(overview.metric, descending=True))
        page.table(frame.rename(lambda name: name.replace("holm ", "corrected ")))


def _both_ways(pairs: pl.DataFrame) -> pl.DataFrame:
    """Each pair of models in both orders."""
    swapped = pairs.with_columns(**{"model a": "model b", "model b": "model a"})
    return pl.concat([pairs, swapped.with_columns(-pl.col("z")) if "z" in pairs else swapped])


def _wins(tests: pl.DataFrame) -> pl.DataFrame:
    """In how many tasks each model is significantly better and worse than each other."""
    outcomes = [(pl.col(p) < SIGNIFICANT) & (sign * pl.col("z") > 0) for p in ("p", "p holm") for sign in (1, -1)]
    counts = {name: outcome.sum() for name, outcome in zip(TALLIES, outcomes, strict=True)}
    return _both_ways(tests).group_by(model="model a", against="model b", maintain_order=True).agg(**counts)
