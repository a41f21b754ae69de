"""A model's one figure, the mean of a metric over its folds, with an interval over patients, and tests between two.

Each patient's influences on the folds' metrics are added up, whatever number of slides, tiles, folds and seeds they
are in, and patients are taken as independent. docs/statistics.md has the method, and how often the intervals hold.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import special

from tilebank.errors import listing
from tilebank.evaluate.experiment import targets
from tilebank.evaluate.experiment.samples import Samples
from tilebank.evaluate.metrics import METRICS, Score
from tilebank.evaluate.objectives import Objective
from tilebank.evaluate.statistics import SIGNIFICANT, p_equals, wilson
from tilebank.query.people import person_key

# In cross-validation each patient also trains the models that score the others. That doubles the variance of a model
# that has learned only noise, and adds little to one that lies many standard errors from chance.
SHARING_AT_CHANCE, SHARING_FAR_FROM_CHANCE, FAR_FROM_CHANCE = 2.0, 1.25, 3.5
UNBOUNDED = (-np.inf, np.inf)
OF_PAIRS = ("auroc", "c_index")
# Columns that a table of predictions has only where it needs them.
ALONE = "patient unknown"  # true for a patch that stands for itself
COUNTED_AS = "counted_as"  # equal for patients who are one person, or have copies of a slide, though no id says so

People = NDArray[np.uint64]


def people_of(samples: pl.DataFrame) -> People:
    """A number for each row, equal for those of one person. It holds only within this process."""
    person = pl.lit(person_key(samples))
    if COUNTED_AS in samples:
        person = pl.coalesce(COUNTED_AS, person)
    if ALONE in samples:
        person = pl.when(ALONE).then(person + pl.col("patch")).otherwise(person)
    return samples.select(person.hash()).to_series().to_numpy()


def with_people(samples: Samples) -> pl.DataFrame:
    """The table of samples, with `COUNTED_AS` if the store joins patients whom their ids do not."""
    people = pl.DataFrame({"own": person_key(samples.table), "group": samples.groups})
    first = people.select(pl.col("own").min().over("group")).to_series()
    first = first.set((first == people["own"]) | pl.Series(samples.anonymous), None).alias(COUNTED_AS)
    return samples.table.with_columns(first) if first.count() else samples.table


def people_of_samples(samples: Samples) -> People:
    alone = [pl.Series(ALONE, samples.anonymous)] if samples.anonymous.any() else []
    return people_of(with_people(samples).hstack(alone))


@dataclass(frozen=True)
class Estimate:
    """A `mean`, and the `influence` of each of the sorted `people` on it. What the data cannot define is NaN."""

    mean: float
    people: People
    influence: NDArray
    chance: float = np.nan
    limits: tuple[float, float] = UNBOUNDED
    cross_validated: bool = False
    informative: float = np.nan  # how many patients it rests on, where a common class counts for less
    least_lead: float | None = None  # over chance, of the weakest class, where it is a mean over classes

    @classmethod
    def without_interval(cls, mean: float) -> "Estimate":
        return cls(mean, np.zeros(0, np.uint64), np.zeros(0))

    @classmethod
    def of_folds(
        cls, metric: str, folds: Sequence[tuple[People, Score]], weights: Sequence[float] | None = None
    ) -> "Estimate":
        """The mean of the folds that have a score. Each comes with the person of each of its samples."""
        weight = np.ones(len(folds)) if weights is None else np.asarray(weights, float)
        defined = np.isfinite([score.value for _, score in folds])
        if not defined.any():
            return cls.without_interval(np.nan)
        members, scores = zip(*(fold for fold, kept in zip(folds, defined, strict=True) if kept), strict=True)
        weight = weight[defined]
        mean, chance = np.average([(score.value, score.chance) for score in scores], 0, weight)
        people, person = np.unique(np.concatenate(members), return_inverse=True)
        row_weights = np.repeat(weight / weight.sum(), list(map(len, members)))
        shares = np.concatenate([score.scarcity / score.scarcity.sum() for score in scores]) * row_weights
        # A fold's distance from the mean is its patients' doing too. With one patient a fold, it is all there is.
        apart = np.repeat([score.value - mean for score in scores], list(map(len, members))) * shares
        influence = np.concatenate([score.influence for score in scores]) * row_weights + apart
        informative = 1 / (np.bincount(person, shares) ** 2).sum()
        if metric in OF_PAIRS:  # by Mann and Whitney's variance, the pairs of a fold are worth so many coin tosses
            tosses = sum(3 * score.pairs / (len(score.influence) + 1) for score in scores)
            informative = min(informative, tosses * len(people) / len(person))
        return cls(
            float(mean),
            people,
            np.bincount(person, influence),
            float(chance),
            METRICS[metric].limits,
            cross_validated=len({np.unique(each).tobytes() for each, _ in folds}) > 1,
            least_lead=min(np.average([score.leads for score in scores], 0, weight), key=abs, default=None),
            informative=informative,
        )

    @classmethod
    def average(cls, parts: Sequence["Estimate"]) -> "Estimate":
        """The mean of several, such as a model's tasks. A patient who is in more than one counts once."""
        lows, highs = zip(*(part.limits for part in parts), strict=True)
        return replace(
            _weighted_sum(parts, [1 / len(parts)] * len(parts)),
            chance=float(np.mean([part.chance for part in parts])),
            limits=(min(lows), max(highs)),
            informative=min(part.informative for part in parts),
        )

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The difference, paired on the patients whom both have."""
        return replace(_weighted_sum([self, other], [1, -1]), chance=0)

    @cached_property
    def standard_error(self) -> float:
        if (patients := len(self.people)) < 2:
            return np.nan
        variance = self.influence @ self.influence * patients / (patients - 1)
        if variance < 1e-24:
            return 0.0
        if self.cross_validated:
            lead = self.mean - self.chance if self.least_lead is None else self.least_lead
            nearness = np.nan_to_num(np.exp(-(lead**2) / variance / FAR_FROM_CHANCE**2))
            variance *= SHARING_FAR_FROM_CHANCE + (SHARING_AT_CHANCE - SHARING_FAR_FROM_CHANCE) * nearness
        return float(np.sqrt(variance))

    @property
    def _degrees_of_freedom(self) -> float:
        """Satterthwaite's: few, where a few patients make most of the variance."""
        squares, patients = self.influence**2, len(self.people)
        unevenness = (squares**2).sum() / squares.sum() ** 2 - 1 / patients
        return 2 / max(unevenness, 2 / (patients - 1))

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% interval. It is even on the logit or log scale, so it keeps within the metric's limits."""
        bottom, top = self.limits
        above, below = self.mean - bottom, top - self.mean
        if np.isnan(self.standard_error):
            return np.nan, np.nan
        if not self.standard_error or min(above, below) <= 0:  # a perfect score, for one, still proves only so much
            share = wilson(above / (top - bottom) * self.informative, self.informative)
            return _within(self.limits, *share) if np.isfinite(top - bottom) else (np.nan, np.nan)
        half = special.stdtrit(self._degrees_of_freedom, 0.975) * self.standard_error * np.array([-1, 1])
        if np.isfinite(top - bottom):
            ends = special.expit(np.log(above / below) + half * (1 / above + 1 / below))
            if self.limits == (0, 1):
                # One or two errors leave t so few degrees of freedom that 99% could be 60%. But no share varies more
                # than tosses of a coin by the rarer class, which has at least a quarter of those who are informative.
                ends = ends.clip(*wilson(above * self.informative / 4, self.informative / 4))
            return _within(self.limits, *ends)
        if np.isfinite(bottom):
            low, high = bottom + above * np.exp(half / above)
        else:
            low, high = top - below * np.exp(-half / below) if np.isfinite(top) else self.mean + half
        return float(low), float(high)

    @property
    def low(self) -> float:
        return self.interval[0]

    @property
    def high(self) -> float:
        return self.interval[1]

    @property
    def doubt(self) -> str | None:
        """Why it shows no skill, if it does not."""
        if self.high < self.chance:
            return "is below chance"
        return "cannot be told from chance" if self.low <= self.chance else None

    def __str__(self) -> str:
        return figure_text(self.mean, self.low, self.high)


def _within(limits: tuple[float, float], low: float, high: float) -> tuple[float, float]:
    bottom, top = limits
    return float(bottom + (top - bottom) * low), float(bottom + (top - bottom) * high)


def _weighted_sum(parts: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    pairs = list(zip(weights, parts, strict=True))
    people, influences = parts[0].people, [weight * part.influence for weight, part in pairs]
    mean = sum(weight * part.mean for weight, part in pairs)
    if any(len(part.people) < 2 for part in parts):
        return Estimate.without_interval(mean)
    if all(np.array_equal(people, part.people) for part in parts[1:]):
        influence = np.sum(influences, axis=0)
    else:
        people, person = np.unique(np.concatenate([part.people for part in parts]), return_inverse=True)
        influence = np.bincount(person, np.concatenate(influences))
    return Estimate(mean, people, influence, cross_validated=any(part.cross_validated for part in parts))


def p_value(a: Estimate, b: Estimate) -> float:
    """The two-sided P of the difference between two figures."""
    difference = a - b
    if not difference.standard_error > 0:
        return 1.0 if difference.standard_error == 0 and abs(difference.mean) < 1e-12 else np.nan
    return float(2 * special.stdtr(difference._degrees_of_freedom, -abs(difference.mean) / difference.standard_error))


def lead_of_best(figures: Mapping[str, Estimate]) -> str | None:
    """Whether the best model beats every other. As it must pass all these tests, they need no correction."""
    ranked = sorted(
        (name for name in figures if np.isfinite(figures[name].mean)), key=lambda n: -round(figures[n].mean, 12)
    )
    if len(ranked) < 2:
        return None
    best, *others = ranked
    tests = {name: p_value(figures[best], figures[name]) for name in others}
    if np.isnan(list(tests.values())).any():
        return f"The lead of {best} cannot be tested: the runs have too few patients, or do not keep what that needs."
    closest = max(tests, key=tests.__getitem__)
    evidence = f"it is ahead of {closest} by {figures[best] - figures[closest]}, {p_equals(tests[closest])}"
    if not (tied := [name for name, p in tests.items() if p >= SIGNIFICANT]):
        return f"The lead of {best} is significant: {evidence}."
    also = f" It cannot be told from {listing(tied, 6)}." if len(tied) > 1 else ""
    return f"The lead of {best} is not significant: {evidence}.{also}"


def figure_text(mean: float | None, low: float | None, high: float | None, digits: int = 3) -> str:
    """A figure with its interval, as far as they are defined: `0.944 (0.925 to 0.958)`."""
    if mean is None or np.isnan(mean):
        return "undefined"
    around = "" if low is None or np.isnan(low) else f" ({low:z.{digits}f} to {high:z.{digits}f})"
    return f"{mean:z.{digits}f}{around}"


def rows_by_fold(predictions: pl.DataFrame) -> list[NDArray]:
    """The row numbers of each seed and fold."""
    keys = [pl.col(name) for name in ("seed", "fold") if name in predictions] or [pl.lit(0)]
    rows = predictions.with_row_index("row").group_by(*keys, maintain_order=True).agg("row")["row"]
    return [each.to_numpy() for each in rows]


def estimate(predictions: pl.DataFrame, objective: Objective, metric: str) -> Estimate:
    """One metric of a table of ids, labels and predictions, which has a row for each sample, `seed` and `fold`."""
    truth, scores = targets.encode(predictions, objective), targets.predicted(predictions, objective)
    people, folds = people_of(predictions), rows_by_fold(predictions)
    return Estimate.of_folds(metric, [(people[at], objective.score(metric, truth[at], scores[at])) for at in folds])


def headline(who: str, metric: str, figure: Estimate, units: str = "patients") -> str:
    """The sentence that gives a result on the terminal."""
    text = f"{who}: {METRICS[metric].label} {figure}"
    if np.isfinite(figure.low):
        text += f", with a 95% interval over {len(figure.people):,} {units}"
    return f"{text}. That {figure.doubt}." if figure.doubt else f"{text}."
