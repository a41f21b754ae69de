"""What the site alone would score, and what a model scores among the samples of one site."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilebank.evaluate import metrics
from tilebank.evaluate.estimates import Estimate, People
from tilebank.evaluate.objectives import Classes, Scored, Survival

PRIOR_SAMPLES = 1  # a site's figure starts from the cohort's, with this weight


class SiteFold(NamedTuple):
    """One fold's samples whose site is known. Sites are numbered from 0."""

    learned_truth: NDArray
    learned_sites: NDArray
    truth: NDArray
    sites: NDArray
    people: People
    scores: NDArray


def overall(objective: Scored, folds: Sequence[SiteFold]) -> Estimate:
    """The model's score on these samples."""
    metric = objective.headline
    return Estimate.of_folds(metric, [(f.people, objective.score(metric, f.truth, f.scores)) for f in folds])


def at_new_sites(objective: Scored, folds: Sequence[SiteFold]) -> Estimate:
    """The same with an interval over sites, which allows for how much they differ."""
    return overall(objective, [fold._replace(people=fold.sites.astype(np.uint64)) for fold in folds])


def site_alone(objective: Scored, folds: Sequence[SiteFold]) -> Estimate:
    """The score of knowing only each sample's site, and what the fold's training samples of that site were like."""
    return overall(objective, [fold._replace(scores=_by_site(objective, fold)) for fold in folds])


def _by_site(objective: Scored, fold: SiteFold) -> NDArray:
    """For each test sample, its site's share of each class, mean value, or rate of events."""
    values, weights = fold.learned_truth.reshape(len(fold.learned_sites), -1), np.ones(len(fold.learned_sites))
    if isinstance(objective, Classes):
        values = values == np.arange(len(objective.names))
    elif isinstance(objective, Survival):
        values, weights = values[:, 1:], values[:, 0] / (values[:, 0].mean() or 1)
    sites = 1 + max(fold.sites.max(), fold.learned_sites.max())
    sums = np.column_stack([np.bincount(fold.learned_sites, column, sites) for column in values.T])
    totals = np.bincount(fold.learned_sites, weights, sites)[:, None]
    return ((sums + PRIOR_SAMPLES * values.mean(0)) / (totals + PRIOR_SAMPLES))[fold.sites]


def within_sites(objective: Scored, folds: Sequence[SiteFold]) -> Estimate:
    """The model's score where only samples of one site and fold are compared with each other."""
    metric = objective.headline
    if not isinstance(objective, Classes | Survival):
        return overall(objective, [centred for fold in folds if len((centred := _centred(fold)).sites)])
    cells = [(fold.people[rows], score) for fold in folds for rows, score in _ranked_by_site(objective, fold)]
    # Van Elteren's weights: a site counts by its size, and not by its pairs.
    found = Estimate.of_folds(metric, cells, [score.pairs / len(people) for people, score in cells])
    return replace(found, cross_validated=overall(objective, folds).cross_validated)


def _ranked_by_site(objective: Classes | Survival, fold: SiteFold) -> Iterator[tuple[NDArray, metrics.Score]]:
    for site in np.flatnonzero(np.bincount(fold.sites) > 1):
        rows = np.flatnonzero(fold.sites == site)
        truth, scores = fold.truth[rows], fold.scores[rows]
        if isinstance(objective, Survival):
            yield rows, metrics.concordance(truth, scores)
        else:
            classes = [objective.positive] if len(objective.names) == 2 else np.unique(truth)
            yield from ((rows, metrics.auroc(truth == each, scores[:, each])) for each in classes)


def _centred(fold: SiteFold) -> SiteFold:
    """The fold with each site's mean taken off the truth and the scores. A site's only sample says nothing."""
    rows = np.flatnonzero(np.bincount(fold.sites)[fold.sites] > 1)
    truth, scores, sites = fold.truth[rows].astype(float), fold.scores[rows].astype(float), fold.sites[rows]
    for site in np.unique(sites):
        for values in truth, scores:
            values[sites == site] -= values[sites == site][0]  # so that equal values leave exactly 0
            values[sites == site] -= values[sites == site].mean(0)
    return fold._replace(truth=truth, sites=sites, people=fold.people[rows], scores=scores)
