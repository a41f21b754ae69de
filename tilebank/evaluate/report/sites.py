"""A task's site check in the report, and the best model's results at each site."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from tilebank.errors import QueryError
from tilebank.evaluate.experiment import events
from tilebank.evaluate.experiment.participants import describe, tally
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.objectives import Classes, Survival
from tilebank.evaluate.report.page import Page
from tilebank.evaluate.report.results import Predictions
from tilebank.evaluate.runs.run_folder import RunFolder
from tilebank.evaluate.sites import check, labels
from tilebank.names import TCGA_SITE
from tilebank.query.cohort import select
from tilebank.query.labels.sites import SITE
from tilebank.store.snapshot import Snapshot

MIN_AT_A_SITE = 10  # patients, to be listed


def of_samples(scored: Predictions, run: RunFolder, snapshot: Snapshot | None) -> pl.DataFrame:
    """Each scored sample's site, by each label that tells one. Without the store only barcodes tell."""
    if snapshot and (stored := set(scored.samples["cohort"]) & snapshot.origins.keys()):
        with suppress(QueryError):  # a derived label may have broken since
            slides = labels.of_slides(select(snapshot, stored), run.label, run.settings.get("group"))
            return labels.of_samples(slides, scored.samples)
    sites = scored.samples["patient_id"].str.extract(TCGA_SITE).str.to_uppercase().alias(SITE)
    return sites.to_frame() if sites.count() and run.label != SITE else pl.DataFrame()


def checked_now(scored: Predictions | None, run: RunFolder, snapshot: Snapshot | None) -> pl.DataFrame:
    """The site check of a run that made none, as far as its predictions allow."""
    if scored is None or (sites := of_samples(scored, run, snapshot)).is_empty():
        return check.table([])
    everyone = np.arange(len(scored.samples))
    folds = [check.HeldOut(np.setdiff1d(everyone, at), at, scores) for at, scores in scored.folds]
    sides = [check.Side(scored.truth, column) for column in sites]
    rows = (check.figures(scored.objective, side, side, scored.people, folds) for side in sides)
    return check.table([row for row in rows if row])


def show(page: Page, checks: pl.DataFrame) -> None:
    """Add each model's site check."""
    if checks.is_empty():
        return page.text(check.NOT_CHECKED)

    def by_chance(row: dict[str, Any], name: str) -> str | None:
        return None if row[name] is None else f"{row[name]:.2f} ({row[f'{name}_chance']:.2f})"

    rows = [
        {"model": row["model"], "by": f"{row['by']} ({row['sites']:,})"}
        | {"site alone": check.shown(row, "site_alone"), "within sites": check.shown(row, "within_sites")}
        | {"robustness index": by_chance(row, "robustness"), "neighbours of one site": by_chance(row, "same_site")}
        for row in checks.to_dicts()
    ]
    caption = (
        f"The {METRICS[checks['metric'][0]].label} of knowing only the site, and the model's among the patients of one "
        "site. The robustness index is 1 if the vectors group by the label, and 0 if by the site. Beside it is the "
        "share of nearest neighbours that are of the same site. After each of these two stands what chance would give."
    )
    frame = pl.DataFrame(rows)
    if checks["new_sites_low"].count():
        frame = frame.insert_column(
            4, pl.Series("at new sites", [check.shown(r, "new_sites") for r in checks.to_dicts()])
        )
        caption += " No site was trained on, and the interval at new sites is over sites."
    page.table(frame, caption)


def at_each_site(scored: Predictions, sites: pl.DataFrame) -> Iterator[dict[str, Any]]:
    """The patients and the score of each site that has enough of them, with its folds taken together."""
    objective = scored.objective
    for column in sites:
        members = column.to_frame("site").with_row_index().drop_nulls().group_by("site").agg("index").sort("site")
        for site, rows in members.rows():
            if (patients := len(np.unique(scored.people[rows]))) < MIN_AT_A_SITE or len(members) < 2:
                continue
            row = {"by": column.name, "site": site, "patients": patients}
            if isinstance(objective, Classes):
                row["classes"] = describe(tally(scored.samples["label"][rows]))
                row["right"] = (scored.mean[rows].argmax(1) == scored.truth[rows]).mean()
            elif isinstance(objective, Survival):
                row["classes"] = describe(events.patient_counts(scored.samples[rows]))
            metric = objective.headline
            yield row | {metric: objective.score(metric, scored.truth[rows], scored.mean[rows]).value}
