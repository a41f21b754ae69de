"""Kaplan-Meier curves, and the comparison of two groups. What the data cannot define is NaN."""

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import special

from tilebank.evaluate.statistics import Z_95
from tilebank.evaluate.survival.cox import RiskSets

MAX_LOG_RATIO = 50  # far beyond what any cohort can give


def kaplan_meier(time: NDArray, event: NDArray) -> pl.DataFrame:
    """A row for time 0 and each other time, with the share that survives it and Greenwood's log-log 95% band."""
    times = np.union1d(time, [0.0])
    at_risk, events, leaving = _counts(times, time, event)
    survival = np.cumprod(1 - events / at_risk)
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = Z_95 * np.sqrt(np.cumsum(events / (at_risk * (at_risk - events)))) / -np.log(survival)
    spread = np.nan_to_num(spread)  # at 1 and at 0 the band has no width
    counts = {"time": times, "at_risk": at_risk, "events": events, "censored": leaving - events}
    band = {"low": survival ** np.exp(spread), "high": survival ** np.exp(-spread)}
    return pl.DataFrame(counts | {"survival": survival} | band)


def log_rank(time: NDArray, event: NDArray, group: NDArray) -> tuple[float, float]:
    """The chi-squared statistic of the log-rank test between those in `group` and the others, and its P."""
    times = np.unique(time)
    at_risk, events, _ = _counts(times, time, event)
    own_at_risk, own_events, _ = _counts(times, time[group], event[group])
    share = own_at_risk / at_risk
    variance = np.sum(events * share * (1 - share) * (at_risk - events) / (at_risk - 1).clip(1))
    statistic = np.sum(own_events - events * share) ** 2 / variance if variance else np.nan
    return float(statistic), float(special.chdtrc(1, statistic))


def hazard_ratio(time: NDArray, event: NDArray, group: NDArray) -> tuple[float, float, float]:
    """Cox's hazard ratio of those in `group` to the others, and Wald's 95% interval. Each side needs an event."""
    from scipy.optimize import brentq

    sets = RiskSets(time, event)
    own, others = sets.sums(group), sets.sums(~group)
    observed = np.sum(sets.event & group)

    def shares(log_ratio: float) -> NDArray:
        return own / (own + others * np.exp(-log_ratio))

    if not np.sum(others == 0) < observed < np.sum(own > 0):
        return np.nan, np.nan, np.nan
    log_ratio = brentq(lambda value: observed - shares(value).sum(), -MAX_LOG_RATIO, MAX_LOG_RATIO)
    half = Z_95 / np.sqrt(np.sum(shares(log_ratio) * (1 - shares(log_ratio))))
    return float(np.exp(log_ratio)), float(np.exp(log_ratio - half)), float(np.exp(log_ratio + half))


def _counts(times: NDArray, time: NDArray, event: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """At each of `times`, how many are at risk, have the event, and leave for either reason."""
    step = times.searchsorted(time)
    leaving = np.bincount(step, minlength=len(times))
    return leaving[::-1].cumsum()[::-1], np.bincount(step[event.astype(bool)], minlength=len(times)), leaving
