"""Scores of predictions. A metric that the data cannot define is NaN, never 0 or 0.5.

To add a metric, give it a row in `METRICS` and return it from `classification`, `regression` or `Survival.metrics`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from tilebank.evaluate.statistics import outscored


@dataclass(frozen=True)
class Metric:
    """What `train`, studies and reports know about a metric."""

    label: str  # its name in a report
    tasks: tuple[str, ...]  # the `task` of each objective that returns it
    limits: tuple[float, float] = (0, 1)  # an interval is cut to this range
    higher_is_better: bool = True  # otherwise no study or report ranks by it
    meaning: str = ""  # for the summary of a report that ranks by it


# The key names the metric in tables and study files.
METRICS = {
    "auroc": Metric(
        "AUROC",
        ("classification",),
        meaning="AUROC is the chance that a case of a class scores above a case without it: "
        "0.5 is a guess, 1 is perfect.",
    ),
    "auprc": Metric("AUPRC", ("classification",)),
    "balanced_accuracy": Metric(
        "balanced accuracy",
        ("classification",),
        meaning="Balanced accuracy is the share called right, averaged over the classes.",
    ),
    "f1": Metric("F1", ("classification",)),
    "pearson": Metric(
        "Pearson r",
        ("regression", "ridge"),
        limits=(-1, 1),
        meaning="Pearson r is 1 where predictions follow the measured values exactly, and 0 where they are unrelated.",
    ),
    "r2": Metric("R²", ("regression",), limits=(-np.inf, 1)),
    "mae": Metric("MAE", ("regression",), limits=(0, np.inf), higher_is_better=False),
    "c_index": Metric(
        "C-index",
        ("survival",),
        meaning="The C-index is the chance that the patient who fails first has the higher risk: 0.5 is a guess.",
    ),
}


def metrics_of(task: str) -> list[str]:
    """The names of the metrics that score a kind of task."""
    return [name for name, metric in METRICS.items() if task in metric.tasks]


def balanced_accuracy(truth: ArrayLike, predicted: ArrayLike) -> float:
    """Mean recall of the classes that occur. Undefined with fewer than two."""
    from sklearn import metrics

    classes = np.unique(np.asarray(truth))
    if len(classes) < 2:
        return np.nan
    return float(metrics.recall_score(truth, predicted, labels=classes, average="macro"))


def auroc(truth: NDArray, probabilities: NDArray, positive: int = 1) -> float:
    """The AUROC of `positive` among two classes, or the mean of each against the rest. Undefined unless all occur."""
    classes = probabilities.shape[1]
    if len(np.unique(truth)) < classes:
        return np.nan
    scored = [positive] if classes == 2 else range(classes)
    return float(
        np.mean([outscored(probabilities[truth == c, c], probabilities[truth != c, c]).mean() for c in scored])
    )


def classification(truth: ArrayLike, probabilities: ArrayLike, positive: int = 1) -> dict[str, float]:
    """Score (n, classes) probabilities against class numbers. The likeliest class is the decision.

    Two classes are scored for `positive`. More are averaged one against the rest, and are undefined unless all occur:
    an average over fewer classes is another measure.
    """
    from sklearn import metrics

    truth, probabilities = np.asarray(truth), np.asarray(probabilities)
    classes = probabilities.shape[1]
    if len(np.unique(truth)) < classes:
        return dict.fromkeys(metrics_of("classification"), np.nan)
    scored = [positive] if classes == 2 else list(range(classes))
    predicted = probabilities.argmax(1)
    return {
        "auroc": auroc(truth, probabilities, positive),
        "auprc": float(np.mean([metrics.average_precision_score(truth == c, probabilities[:, c]) for c in scored])),
        "balanced_accuracy": balanced_accuracy(truth, predicted),
        "f1": float(metrics.f1_score(truth, predicted, labels=scored, average="macro")),
    }


def pearson(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """Pearson's r of each pair of columns, or of two vectors. Undefined where either is constant."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    constant = (np.ptp(a, axis=0) == 0) | (np.ptp(b, axis=0) == 0)
    a, b = a - a.mean(0), b - b.mean(0)
    return (a * b).sum(0) / np.where(constant, np.nan, np.linalg.norm(a, axis=0) * np.linalg.norm(b, axis=0))


def regression(truth: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """Score predicted numbers against the measured ones."""
    from sklearn import metrics

    return {
        "pearson": float(pearson(truth, predicted)),
        "r2": float(metrics.r2_score(truth, predicted)) if np.ptp(np.asarray(truth)) else np.nan,
        "mae": float(metrics.mean_absolute_error(truth, predicted)),
    }


def concordance(time: ArrayLike, event: ArrayLike, risk: ArrayLike) -> float:
    """Harrell's C: how often, of two patients, the one known to fail first has the higher risk. Equal risks count half.

    A patient censored at the time of another's event outlived them. Undefined without a comparable pair.
    """
    time, event, risk = np.asarray(time), np.asarray(event, bool), np.asarray(risk)
    agreement = pairs = 0
    for failed in np.flatnonzero(event):
        later = risk[(time > time[failed]) | ((time == time[failed]) & ~event)]
        agreement += np.sign(risk[failed] - later).sum()
        pairs += len(later)
    return float(0.5 + agreement / pairs / 2) if pairs else np.nan


def mean_interval(values: ArrayLike) -> tuple[float, float, float]:
    """The mean of the defined values, and its 95% Student t interval, which needs two."""
    values = np.asarray(values, np.float64)
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return float(values[0]) if len(values) else np.nan, np.nan, np.nan
    mean = values.mean()
    half = special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5
    return float(mean), float(mean - half), float(mean + half)
