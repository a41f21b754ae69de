"""Scores of predictions. A metric that the data cannot define is NaN, never 0 or 0.5.

Each metric also gives every sample's influence on it, from which `estimates` makes intervals and tests. To add one,
write a function that returns a `Score`, and give it a row in `METRICS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilebank.evaluate.statistics import outscored

PAIRS_AT_ONCE = 2**22


class Score(NamedTuple):
    """A metric on some samples."""

    value: float
    influence: NDArray  # how far each sample moves it, to first order. These sum to 0.
    scarcity: NDArray  # each sample's expected part of its variance: more for one of a rare class
    chance: float = np.nan  # what guessing would score
    pairs: float = 1  # for a metric of ranks, the pairs that it compares
    leads: tuple[float, ...] = ()  # for a mean over classes, how far each lies above chance

    @classmethod
    def undefined(cls, samples: int) -> "Score":
        return cls(np.nan, np.zeros(samples), np.ones(samples), pairs=0)

    @classmethod
    def mean(cls, scores: Sequence["Score"]) -> "Score":
        means: list[Any] = [sum(values) / len(scores) for values in zip(*(each[:-1] for each in scores), strict=True)]
        return cls._make([*means, tuple(each.value - each.chance for each in scores)])


def _rarity(own: NDArray) -> NDArray:
    return np.where(own, own.sum(), (~own).sum()) ** -2.0


def auroc(own: NDArray, scores: NDArray) -> Score:
    """The AUROC of the samples that are `own` against the others. Its influences are DeLong's placements."""
    cases, controls = scores[own], scores[~own]
    if not len(cases) or not len(controls):
        return Score.undefined(len(own))
    placements = outscored(cases, controls)
    value, influence = placements.mean(), np.empty(len(own))
    influence[own] = (placements - value) / len(cases)
    influence[~own] = (1 - outscored(controls, cases) - value) / len(controls)
    return Score(float(value), influence, _rarity(own), 0.5, len(cases) * len(controls))


def average_precision(own: NDArray, scores: NDArray) -> Score:
    """The mean precision at the scores of the samples that are `own`."""
    level = np.unique(-scores, return_inverse=True)[1]
    cases, called = np.bincount(level, own), np.bincount(level).cumsum()
    precision = cases.cumsum() / called
    value = cases @ precision / own.sum()

    def from_here_on(values: NDArray) -> NDArray:
        return values[::-1].cumsum()[::-1][level]

    # A sample moves the precision at every case that scores no higher, and a case adds its own.
    influence = own * (precision[level] - value + from_here_on(cases / called))
    influence -= from_here_on(cases * precision / called)
    return Score(float(value), influence / own.sum(), _rarity(own), own.mean())


def f1(own: NDArray, called: NDArray) -> Score:
    both, either = 2.0 * (own & called), own.astype(float) + called
    value = both.sum() / either.sum()
    chance = 2 * own.mean() * called.mean() / either.mean()
    return Score(float(value), (both - value * either) / either.sum(), _rarity(own), chance)


def balanced_accuracy(truth: NDArray, probabilities: NDArray, positive: int = 1) -> Score:
    """Mean recall of the classes that occur. Undefined with fewer than two."""
    classes, own, sizes = np.unique(truth, return_inverse=True, return_counts=True)
    if len(classes) < 2:
        return Score.undefined(len(truth))
    right = probabilities.argmax(1) == truth
    recalls = np.bincount(own, right) / sizes
    influence = (right - recalls[own]) / sizes[own] / len(classes)
    return Score(float(recalls.mean()), influence, sizes[own] ** -2.0, 1 / probabilities.shape[1])


def _against_the_rest(
    metric: Callable[[NDArray, NDArray], Score], truth: NDArray, probabilities: NDArray, positive: int = 1
) -> Score:
    """A metric of `positive` among two classes, or the mean of each class against the rest.

    It is undefined unless all classes occur: an average over fewer is another measure.
    """
    classes = probabilities.shape[1]
    if len(np.unique(truth)) < classes:
        return Score.undefined(len(truth))
    if metric is f1:  # the likeliest class is the decision
        probabilities = probabilities.argmax(1)[:, None] == np.arange(classes)
    scored = [positive] if classes == 2 else range(classes)
    return Score.mean([metric(truth == each, probabilities[:, each]) for each in scored])


def correlations(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """Pearson's r of each pair of columns, or of two vectors. Undefined where either is constant."""
    return (_standardised(a) * _standardised(b)).mean(0)


def _standardised(values: ArrayLike) -> NDArray[np.float64]:
    values = np.asarray(values, np.float64)
    return (values - values.mean(0)) / np.where(np.ptp(values, axis=0) == 0, np.nan, values.std(0))


def pearson(truth: NDArray, predicted: NDArray, positive: int = 1) -> Score:
    """Pearson's r. Of several columns, such as genes, it is the mean over those that have one."""
    a, b = _standardised(truth.reshape(len(truth), -1)), _standardised(predicted)
    if not (defined := np.isfinite(a[0] + b[0])).any():
        return Score.undefined(len(truth))
    a, b = a[:, defined], b[:, defined]
    r, others = (a * b).mean(0), len(a) - 1
    # What leaving a sample out changes, less the excess that this has in a small fold.
    with np.errstate(divide="ignore", invalid="ignore"):
        without = (others * r - a * b) / np.sqrt((others - a**2) * (others - b**2))
    influence = (r - np.nan_to_num(without).clip(-1, 1)).mean(1) * (len(a) - 2) / len(a)
    return Score(float(r.mean()), influence - influence.mean(), np.ones(len(a)), 0)


def r2(truth: NDArray, predicted: NDArray, positive: int = 1) -> Score:
    if not np.ptp(truth):
        return Score.undefined(len(truth))
    missed, spread = (truth - predicted[:, 0]) ** 2, (truth - truth.mean()) ** 2
    ratio = missed.sum() / spread.sum()
    return Score(float(1 - ratio), (ratio * spread - missed) / spread.sum(), np.ones(len(truth)))


def mean_absolute_error(truth: NDArray, predicted: NDArray, positive: int = 1) -> Score:
    errors = abs(truth - predicted[:, 0])
    return Score(float(errors.mean()), (errors - errors.mean()) / len(errors), np.ones(len(errors)))


def concordance(truth: NDArray, risks: NDArray, positive: int = 1) -> Score:
    """Harrell's C: how often, of two patients, the one known to fail first has the higher risk. Equal risks count half.

    `truth` has (time, event) rows. A patient censored at the time of another's event outlived them. Undefined without
    a comparable pair.
    """
    time, event, risk = truth[:, 0], truth[:, 1].astype(bool), risks[:, 0]
    agreeing, pairs = np.zeros((2, len(time)))
    for failed in np.array_split(np.flatnonzero(event), 1 + event.sum() * len(time) // PAIRS_AT_ONCE):
        then = time[failed, None]
        later = (time > then) | ((time == then) & ~event)
        agrees = later * (1 + np.sign(risk[failed, None] - risk)) / 2
        for total, each_pair in (agreeing, agrees), (pairs, later):
            total += each_pair.sum(0)
            total[failed] += each_pair.sum(1)
    if not pairs.any():
        return Score.undefined(len(time))
    value, compared = agreeing.sum() / pairs.sum(), pairs.sum() / 2
    return Score(float(value), (agreeing - value * pairs) / compared, pairs**2, 0.5, compared)


@dataclass(frozen=True)
class Metric:
    """What `train`, studies and reports know about a metric."""

    label: str  # its name in a report
    score: Callable[[NDArray, NDArray, int], Score]  # of the truth, (samples, columns) scores and the positive class
    tasks: tuple[str, ...]  # the `task` of each objective that returns it
    limits: tuple[float, float] = (0, 1)  # of its values
    higher_is_better: bool = True  # otherwise no study or report ranks by it
    meaning: str = ""  # for the summary of a report that ranks by it


# The key names the metric in tables and study files.
METRICS = {
    "auroc": Metric(
        "AUROC",
        partial(_against_the_rest, auroc),
        ("classification",),
        meaning="AUROC is the chance that a case of a class scores above a case without it: "
        "0.5 is a guess, 1 is perfect.",
    ),
    "auprc": Metric("AUPRC", partial(_against_the_rest, average_precision), ("classification",)),
    "balanced_accuracy": Metric(
        "balanced accuracy",
        balanced_accuracy,
        ("classification",),
        meaning="Balanced accuracy is the share called right, averaged over the classes.",
    ),
    "f1": Metric("F1", partial(_against_the_rest, f1), ("classification",)),
    "pearson": Metric(
        "Pearson r",
        pearson,
        ("regression", "ridge"),
        limits=(-1, 1),
        meaning="Pearson r is 1 where predictions follow the measured values exactly, and 0 where they are unrelated.",
    ),
    "r2": Metric("R²", r2, ("regression",), limits=(-np.inf, 1)),
    "mae": Metric("MAE", mean_absolute_error, ("regression",), limits=(0, np.inf), higher_is_better=False),
    "c_index": Metric(
        "C-index",
        concordance,
        ("survival",),
        meaning="The C-index is the chance that the patient who fails first has the higher risk: 0.5 is a guess.",
    ),
}


def metrics_of(task: str) -> list[str]:
    """The names of the metrics that score a kind of task."""
    return [name for name, metric in METRICS.items() if task in metric.tasks]
