"""The patients of a survival run as two risk groups, and how these fared."""

from typing import Any

import numpy as np
import polars as pl
from scipy import special

from tilebank.errors import count
from tilebank.evaluate.estimates import SHARING_AT_CHANCE, figure_text, people_of, rows_by_fold
from tilebank.evaluate.experiment import targets
from tilebank.evaluate.objectives import Survival
from tilebank.evaluate.runs.run_folder import RunFolder
from tilebank.evaluate.statistics import p_text
from tilebank.evaluate.survival import curves
from tilebank.output.progress import log
from tilebank.query.labels.catalog import PATIENT

GROUPS = ("high", "low")


def write(run: RunFolder, cuts: pl.DataFrame) -> None:
    """Add the tables of the risk groups to a run that has its predictions, and say what they show.

    `cuts` has a `cut` for each `model`, `seed` and `fold`: the median risk of that fold's training samples.
    """
    members, steps, tests = [], [], []
    for model in run.compared:
        for cohort in run.scored_cohorts:
            scored = run.scored(model, cohort)
            assert scored is not None
            keys = pl.DataFrame({"model": [model], "scored": [cohort]})
            patients = grouped(scored[0], cuts.filter(model=model))
            members.append(keys.join(patients, how="cross", maintain_order="right"))
            steps.append(keys.join(_curves(patients), how="cross", maintain_order="right"))
            is_cross_validated = len(set(people_of(scored[0])[rows_by_fold(scored[0])[0]])) < len(patients)
            tests.append(keys.row(0, named=True) | _compared(patients, is_cross_validated))
            log.info(f"{cohort}, {model}: {describe(tests[-1])}")
    tables = {"risk_groups": pl.concat(members), "kaplan_meier": pl.concat(steps), "survival": pl.DataFrame(tests)}
    run.write_tables(risk_cuts=cuts, **tables)


def grouped(predictions: pl.DataFrame, cuts: pl.DataFrame) -> pl.DataFrame:
    """A row for each person, however many slides, folds or cohorts have them. `margin` is their mean risk over the cut.

    Each fold's risks have an offset of their own, so they compare only with that fold's cut.
    """
    rows = predictions.join(cuts.select("seed", "fold", "cut"), on=["seed", "fold"], maintain_order="left")
    rows = rows.with_columns(person=people_of(rows))
    patients = rows.group_by("person", maintain_order=True).agg(
        pl.col(*PATIENT, "label", "event").first(), margin=(pl.col("risk") - pl.col("cut")).mean()
    )
    group = pl.when(pl.col("margin") > 0).then(pl.lit("high")).otherwise(pl.lit("low"))
    return patients.drop("person").with_columns(group=group).sort(PATIENT)


def _curves(patients: pl.DataFrame) -> pl.DataFrame:
    return pl.concat(
        curves.kaplan_meier(*targets.encode(own, Survival()).T).select(pl.lit(name).alias("group"), pl.all())
        for name in GROUPS
        if len(own := patients.filter(group=name))
    )


def _compared(patients: pl.DataFrame, is_cross_validated: bool) -> dict[str, Any]:
    time, event = targets.encode(patients, Survival()).T
    is_high = (patients["group"] == "high").to_numpy()
    row: dict[str, Any] = {"patients": len(patients), "events": int(event.sum())}
    for name, own in zip(GROUPS, (is_high, ~is_high), strict=True):
        row |= {f"{name}_risk_patients": int(own.sum()), f"{name}_risk_events": int(event[own].sum())}
    ratio, low, high = curves.hazard_ratio(time, event, is_high)
    statistic, p = curves.log_rank(time, event, is_high)
    row |= {"hazard_ratio": ratio, "low": low, "high": high, "log_rank": statistic, "log_rank_p": p}
    # Both take the groups as given, but in cross-validation each patient's outcome helped to group the others.
    sharing = SHARING_AT_CHANCE if is_cross_validated else np.nan
    reach = (high / ratio) ** sharing**0.5
    corrected_p = float(special.chdtrc(1, statistic / sharing))
    return row | {"corrected_p": corrected_p, "corrected_low": ratio / reach, "corrected_high": ratio * reach}


def describe(test: dict[str, Any]) -> str:
    """A row of `survival.csv`, in words."""
    high, low = (
        f"{count(test[f'{name}_risk_events'], 'event')} in {count(test[f'{name}_risk_patients'], 'patient')}"
        for name in GROUPS
    )
    text = f"{high} of high risk, and {low} of low risk."
    if not _is_defined(test["log_rank_p"]):
        return f"{text} These groups cannot be compared."
    ratio, p = to_quote(test)
    text += f" Hazard ratio with 95% interval: {ratio}. Log-rank P: {p}."
    return f"{text} Both allow for cross-validation." if is_corrected(test) else text


def is_corrected(test: dict[str, Any]) -> bool:
    return _is_defined(test["corrected_p"])


def uncorrected(test: dict[str, Any]) -> tuple[str, str]:
    """The hazard ratio with its interval, and the log-rank P, if the groups are taken as given."""
    p = np.nan if test["log_rank_p"] is None else test["log_rank_p"]
    return figure_text(test["hazard_ratio"], test["low"], test["high"], 2), p_text(p)


def to_quote(test: dict[str, Any]) -> tuple[str, str]:
    """The same, corrected where the groups were cross-validated."""
    if not is_corrected(test):
        return uncorrected(test)
    interval = test.get("corrected_low"), test.get("corrected_high")
    return figure_text(test["hazard_ratio"], *interval, 2), p_text(test["corrected_p"])


def _is_defined(value: float | None) -> bool:
    return value is not None and not np.isnan(value)
