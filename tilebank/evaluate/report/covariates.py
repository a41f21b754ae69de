"""What a task's slides add to its clinical columns."""

from collections.abc import Mapping

import polars as pl

from tilebank.errors import listing
from tilebank.evaluate.clinical.covariates import FIGURES, INPUTS, p_with_direction
from tilebank.evaluate.estimates import figure_text
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.report.page import Page
from tilebank.evaluate.runs.run_folder import RunFolder
from tilebank.names import as_list


def add(page: Page, runs: Mapping[str, tuple[RunFolder, str]], cohort: str, metric: str, slug: str) -> None:
    """Add a row for each model that was run with covariates. `runs` has each one's run, and its name there."""
    found = {
        model: run.table(FIGURES).filter(model=name, scored=cohort)
        for model, (run, name) in runs.items()
        if FIGURES in run.hashes
    }
    if not found:
        return
    rows = []
    for model, table in found.items():
        own = table.filter(metric=metric)
        figures = {INPUTS[name]: figure_text(*values) for name, *values in own["inputs", "mean", "low", "high"].rows()}
        rows.append({"model": model, **figures, "P, both against clinical": p_with_direction(own)})
    columns = listing(as_list(runs[next(iter(found))][0].settings["covariate"]), 20)
    page.table(
        pl.DataFrame(rows),
        f"What the slides add to {columns}: {METRICS[metric].label} with its 95% interval, on the same folds.",
    )
    page.save(f"covariates-{slug}", pl.concat(found.values(), how="vertical_relaxed"))
