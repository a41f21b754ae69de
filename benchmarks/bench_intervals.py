"""How often the 95% intervals hold

Each figure is the share of 1,000 synthetic studies whose interval holds the truth, so it is itself good to 1.4 points.
A study has 200 patients from 20 sites, with 12 numbers each. Sites differ in their vectors and in their labels. A ridge
regression is fitted in each of five folds. The truth is the mean score of those five models on thousands of new
patients: of the same sites, of the sites that each fold held out, or of the external cohort, which has 40 patients.
"At new sites" is the interval over sites, with 400 patients from 40, whose truth is the score on sites never drawn.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from benchmarks.harness import Figure
from tilebank.evaluate.estimates import Estimate
from tilebank.evaluate.objectives import Classes, Regression, Survival
from tilebank.query.splits import assign_folds

WIDTH, FOLDS, EXTERNAL, NEW_PATIENTS = 12, 5, 40, 1500
TASKS = {
    "two classes": Classes(("a", "b")),
    "three classes": Classes(("a", "b", "c")),
    "a number": Regression(),
    "survival": Survival(),
}
DESIGNS = ("cross-validation", "folds by site", "external cohort", "at new sites")
SIGNALS = {"no signal": 0, "weak": 0.5, "strong": 1.2}


@dataclass
class World:
    objective: object
    signal: float
    random: np.random.Generator
    sites: int

    def __post_init__(self):
        self.stains = 0.4 * self.random.standard_normal((self.sites, WIDTH))
        self.levels = 0.3 * self.random.standard_normal(self.sites)

    def draw(self, sites):
        """The vectors and the truth of patients from these sites."""
        biology = self.random.standard_normal((len(sites), WIDTH))
        vectors, cause = biology + self.stains[sites], self.signal * biology[:, 0] + self.levels[sites]
        if isinstance(self.objective, Survival):
            event, lost = self.random.exponential(np.exp(-0.7 * cause)), self.random.exponential(0.7, len(sites))
            return vectors, np.c_[np.minimum(event, lost), event < lost]
        value = cause + self.random.standard_normal(len(sites))
        if isinstance(self.objective, Classes):
            return vectors, np.digitize(value, [0.6] if len(self.objective.names) == 2 else [-0.5, 0.7])
        return vectors, value

    def fit(self, vectors, truth):
        """Weights from vectors to scores."""
        if isinstance(self.objective, Classes):
            wanted = truth[:, None] == np.arange(len(self.objective.names))
        elif isinstance(self.objective, Survival):  # events beyond those expected
            wanted = truth[:, 1:] - truth[:, :1] * truth[:, 1].sum() / truth[:, 0].sum()
        else:
            wanted = truth[:, None]
        centred = vectors - vectors.mean(0)
        return np.linalg.solve(centred.T @ centred + 0.3 * len(vectors) * np.eye(WIDTH), centred.T @ wanted)

    def score(self, weights, vectors, truth):
        return self.objective.score(self.objective.headline, truth, vectors @ weights)


def holds(objective, design, signal, random):
    """Whether one study's interval holds its truth."""
    known = 40 if design == "at new sites" else 20
    world = World(objective, signal, random, known + NEW_PATIENTS)
    sites = np.repeat(np.arange(known), 10)
    vectors, truth = world.draw(sites)
    patients, by_site = np.arange(len(sites)), design in ("folds by site", "at new sites")
    strata = truth[:, 1] if truth.ndim == 2 else truth * isinstance(objective, Classes)
    fold_of = assign_folds(FOLDS, strata.astype(int), sites if by_site else patients, random.permutation(patients))
    if design == "external cohort":
        external = world.draw(np.full(EXTERNAL, known))
    folds, truths = [], []
    for held_out in (fold_of == fold for fold in range(FOLDS)):
        weights = world.fit(vectors[~held_out], truth[~held_out])
        if design == "external cohort":
            folds.append((np.arange(EXTERNAL), world.score(weights, *external)))
            later = np.full(NEW_PATIENTS, known)
        else:
            units = sites if design == "at new sites" else patients
            folds.append((units[held_out], world.score(weights, vectors[held_out], truth[held_out])))
            later = random.choice(sites[held_out] if by_site else sites, NEW_PATIENTS)
        if design == "at new sites":
            later = known + np.arange(NEW_PATIENTS)
        truths.append(world.score(weights, *world.draw(later)).value)
    low, high = Estimate.of_folds(objective.headline, folds).interval
    return low <= np.mean(truths) <= high


def coverage(task, design, signal, studies, seed=0):
    random = np.random.default_rng(seed)
    return np.mean([holds(TASKS[task], design, signal, random) for _ in range(studies)])


def run():
    for task, design in product(TASKS, DESIGNS):
        shares = {name: coverage(task, design, signal, 1000) for name, signal in SIGNALS.items()}
        found = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
        yield Figure(f"{task}, {design}", found, goal="92 to 98%", met=all(0.92 <= s <= 0.98 for s in shares.values()))
