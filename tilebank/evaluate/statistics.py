"""Tests between models: DeLong's, Cohen's kappa, and Holm's correction. What the data cannot define is NaN."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from tilebank.errors import InputError, listing

Z_95 = special.ndtri(0.975)
SIGNIFICANT = 0.05


@dataclass(frozen=True)
class DeLong:
    """The result of DeLong's test. `p` is two-sided. `low` and `high` bound the 95% interval of `auc_a - auc_b`."""

    auc_a: float
    auc_b: float
    z: float
    p: float
    low: float
    high: float
    variance_a: float
    variance_b: float
    covariance: float


def delong(labels: ArrayLike, scores_a: ArrayLike, scores_b: ArrayLike, positive: Any = None) -> DeLong:
    """The paired test of two AUROCs on the same patients, who must be independent of each other.

    Higher scores stand for `positive`, by default the label that sorts last. With fewer than two patients in a class
    the test is undefined.
    """
    truth = np.asarray(labels)
    try:
        scores = np.array([np.asarray(scores_a, np.float64), np.asarray(scores_b, np.float64)])
        classes = np.unique(truth).tolist()
    except (ValueError, TypeError):
        raise InputError("delong needs a label and two numbers for each patient. Drop the incomplete ones.") from None
    if truth.ndim != 1 or scores.shape != (2, len(truth)) or not np.isfinite(scores).all():
        raise InputError("delong needs a label and two finite scores for each patient. Drop the incomplete ones.")
    if len(classes) != 2 or (truth != truth).any():
        raise InputError(f"delong needs two classes and no missing label, but the labels are {listing(classes)}.")
    if positive is not None and positive not in classes:
        raise InputError(f"positive must be one of the labels: {listing(classes)}.")
    auc, covariance = auc_covariance(truth == (classes[1] if positive is None else positive), scores)
    z, p, error = (matrix[0, 1] for matrix in paired_tests(auc, covariance))
    interval = auc[0] - auc[1] + Z_95 * error * np.array([-1, 1])
    return DeLong(*map(float, (*auc, z, p, *interval, *covariance.diagonal(), covariance[0, 1])))


def outscored(scores: NDArray, others: NDArray) -> NDArray:
    """The share of `others` below each score, where a tie counts half. Its mean is the AUROC."""
    others = np.sort(others)
    return (others.searchsorted(scores, "left") + others.searchsorted(scores, "right")) / (2 * len(others))


def auc_covariance(positive: NDArray, scores: NDArray) -> tuple[NDArray, NDArray]:
    """The AUROC of each row of scores, and DeLong's covariance of them."""
    classes = positive, ~positive
    shares = [np.array([outscored(row[own], row[~own]) for row in scores]) for own in classes]
    if min(own.sum() for own in classes) < 2:
        return shares[0].mean(1), np.full((len(scores),) * 2, np.nan)
    return shares[0].mean(1), sum(np.atleast_2d(np.cov(share)) / share.shape[1] for share in shares)  # type: ignore[return-value]


def paired_tests(auc: NDArray, covariance: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """For each pair of AUROCs, row minus column: z, its two-sided p and the standard error."""
    variance = covariance.diagonal()
    difference = auc[:, None] - auc
    error = np.sqrt((variance[:, None] + variance - 2 * covariance).clip(0))
    with np.errstate(divide="ignore", invalid="ignore"):
        z = np.where((difference == 0) & (error == 0), 0, difference / error)
    return z, 2 * special.ndtr(-abs(z)), error


def holm(p: NDArray) -> NDArray:
    """P values corrected for their number, so that 0.05 bounds the chance of any false finding among them."""
    order = np.argsort(p)
    corrected = np.empty(len(p))
    corrected[order] = np.maximum.accumulate(p[order] * (np.isfinite(p).sum() - np.arange(len(p)))).clip(max=1)
    return corrected


def kappas(calls: NDArray) -> NDArray:
    """Cohen's kappa between all rows of class numbers. Undefined for two raters who give everyone the same class."""
    observed, expected = np.zeros((2, len(calls), len(calls)))
    for each in np.unique(calls):
        chose = (calls == each).astype(np.float64)
        observed += chose @ chose.T / calls.shape[1]
        expected += np.outer(chose.mean(1), chose.mean(1))
    return (observed - expected) / np.where(expected == 1, np.nan, 1 - expected)


def p_text(p: float) -> str:
    """A P value as it is printed, which is never as 0."""
    if np.isnan(p):
        return "undefined"
    return "< 0.001" if p < 0.001 else f"{p:.3f}"


def p_equals(p: float) -> str:
    """The same in a sentence: `P = 0.031`, or `P < 0.001`."""
    return f"P {p_text(p)}" if p < 0.001 else f"P = {p_text(p)}"


def wilson(right: float, total: float) -> tuple[float, float]:
    """Wilson's 95% interval of a share."""
    middle = right + Z_95**2 / 2
    half = Z_95 * np.sqrt(right * (total - right) / total + Z_95**2 / 4)
    low, high = (middle - half) / (total + Z_95**2), (middle + half) / (total + Z_95**2)
    return 0.0 if right <= 0 else low, 1.0 if right >= total else high  # rounding must not leave the share outside
