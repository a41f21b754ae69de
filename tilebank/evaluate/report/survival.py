"""A survival task's risk groups: their Kaplan-Meier curves, hazard ratio and log-rank test."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tilebank.evaluate.clinical import risk_groups
from tilebank.evaluate.report import figures
from tilebank.evaluate.report.page import Page
from tilebank.evaluate.runs.run_folder import RunFolder

COLOURS = {"high": "#b2182b", "low": "#2166ac"}
LACKING = (
    "There are no Kaplan-Meier curves: this run did not record its training patients' risks, which the risk groups are "
    "cut by. Repeat its `train` command, or in a study delete its file finished-… and repeat `benchmark`. Either keeps "
    "the networks."
)


def add(page: Page, runs: Mapping[str, tuple[RunFolder, str]], cohort: str, slug: str) -> None:
    """Add the first model's curves, and every model's test. `runs` has each one's run, and its name there."""
    tests = {
        model: run.table("survival.csv").filter(model=name, scored=cohort).row(0, named=True)
        for model, (run, name) in runs.items()
        if "survival.csv" in run.hashes
    }
    if len(tests) < len(runs):
        page.text(LACKING)
    if not tests:
        return
    best = next(iter(tests))
    run, name = runs[best]
    steps = run.table("kaplan_meier.csv").filter(model=name, scored=cohort)
    caption = (
        f"Kaplan-Meier curves of the risk groups of {best}, with 95% bands and a tick for each censoring. Each fold "
        f"cuts at the median risk of its training patients. {risk_groups.describe(tests[best])}"
    )
    page.figure(curves(steps, run.label), caption, f"kaplan-meier-{slug}")
    caption = "High against low risk. Each patient counts once."
    if risk_groups.is_corrected(tests[best]):
        caption += " The uncorrected values take the groups as given, as other software does, and are too sure."
    page.table(pl.DataFrame([_row(*each) for each in tests.items()], infer_schema_length=None), caption)
    page.save(f"kaplan-meier-{slug}", steps)
    page.save(f"survival-{slug}", pl.DataFrame(list(tests.values()), infer_schema_length=None))


def _row(model: str, test: dict[str, Any]) -> dict[str, str]:
    row = {"model": model}
    for group in risk_groups.GROUPS:
        row[f"events, {group} risk"] = f"{test[f'{group}_risk_events']:,} of {test[f'{group}_risk_patients']:,}"
    row["hazard ratio (95% interval)"], row["log-rank P"] = risk_groups.to_quote(test)
    if risk_groups.is_corrected(test):
        row["uncorrected"], row["uncorrected P"] = risk_groups.uncorrected(test)
    return row


def curves(steps: pl.DataFrame, time: str) -> Figure:
    """Draw each `group`'s curve, and under the axis how many are at risk."""
    figure = Figure((4.6, 2.7))
    axes = figure.add_axes((0, 0, 1, 1))
    end = steps["time"].to_numpy().max() or 1
    ticks = [tick for tick in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, end) if 0 <= tick <= end]

    def below(line: int, text: str, x: float | None = None, colour: str = "black") -> None:
        """Write on a line of the table under the axis: at a time, or else as the line's heading."""
        place = ((0, 0), "axes fraction", (-18, -46 - 12 * line), "right")
        if x is not None:
            place = ((x, 0), ("data", "axes fraction"), (0, -46 - 12 * line), "center")  # type: ignore[assignment]
        xy, system, offset, side = place
        axes.annotate(text, xy, offset, system, "offset points", ha=side, color=colour)

    below(0, "At risk")
    for line, ((group,), own) in enumerate(steps.partition_by("group", as_dict=True).items(), 1):
        colour, x = COLOURS[group], own["time"].to_numpy()
        dashes = "-" if group == "high" else "--"  # for a page that is printed in grey
        axes.step([0, *x], [1, *own["survival"]], dashes, where="post", color=colour, lw=1.4, label=f"{group} risk")
        axes.fill_between(x, own["low"], own["high"], step="post", color=colour, alpha=0.14, lw=0)
        censored = own.filter(pl.col("censored") > 0)
        axes.plot(censored["time"], censored["survival"], "|", color=colour, ms=5, mew=0.6)
        below(line, f"{group} risk", colour=colour)
        for tick, number in zip(ticks, np.append(own["at_risk"], 0)[x.searchsorted(ticks)], strict=True):
            below(line, f"{number:,}", tick, colour)
    axes.set(xlabel=figures.short(time), ylabel="Share without the event", ylim=(0, 1.03), xticks=ticks)
    axes.set_xlim(0, 1.02 * end)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    return figure
