"""Cox regression with a ridge penalty, and Efron's rule for events at the same time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# Each weighs half the squared weights of standardised columns against the mean loss of a sample, as in lifelines.
PENALTIES = (1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
UNCHOSEN_PENALTY = 1.0  # for too few events to cross-validate
PATIENCE = 2  # the search ends after this many weaker penalties without gain
SEARCH_TOLERANCE, FINAL_TOLERANCE = 1e-4, 1e-8  # of the gradient, in units in which the curvature is about 1


class RiskSets:
    """Who is at risk at each event."""

    def __init__(self, time: NDArray, event: NDArray) -> None:
        times, self.step = np.unique(time, return_inverse=True)
        self.steps, self.event = len(times), np.asarray(event, bool)
        self.event_step = np.sort(self.step[self.event])
        # Of d events at one time, the j-th finds j/d of each of them gone.
        place = np.arange(len(self.event_step)) - self.event_step.searchsorted(self.event_step)
        self.gone = place / np.bincount(self.event_step)[self.event_step]

    def sums(self, values: NDArray) -> NDArray:
        """For each event, the sum of these values over those at risk."""
        remaining = np.bincount(self.step, values, self.steps)[::-1].cumsum()[::-1]
        tied = np.bincount(self.step, values * self.event, self.steps)
        return remaining[self.event_step] - self.gone * tied[self.event_step]

    def loss(self, risk: NDArray) -> tuple[float, NDArray]:
        """The negative log partial likelihood, and its slope in each sample's risk."""
        risk = (risk - risk.max()).clip(-300)
        hazard = np.exp(risk)
        sums = self.sums(hazard)
        exposure = np.bincount(self.event_step, 1 / sums, self.steps).cumsum()[self.step]
        spared = np.bincount(self.event_step, self.gone / sums, self.steps)[self.step] * self.event
        return np.log(sums).sum() - risk[self.event].sum(), hazard * (exposure - spared) - self.event


@dataclass(frozen=True)
class CoxModel:
    """A risk is the logarithm of the hazard, relative to that of the mean training sample."""

    centre: NDArray
    weights: NDArray
    penalty: float

    def risk(self, x: NDArray) -> NDArray:
        return (x - self.centre) @ self.weights


def fit_cox(x: NDArray, targets: NDArray, penalty: float, *, standardise: bool = True) -> CoxModel:
    """Fit (time, event) rows with a given penalty."""
    basis = _Basis(x, standardise)
    return basis.model(_Fit(basis.rows, targets).solve(penalty, FINAL_TOLERANCE), penalty)


def search_cox(x: NDArray, targets: NDArray, inner: Sequence[NDArray]) -> CoxModel:
    """Fit with the penalty that cross-validates best. `inner` has the training rows of each inner fold.

    A fold's held-out rows are scored by what they add to the likelihood of its training rows (Verweij and van
    Houwelingen), which is defined however few they are.
    """
    basis = _Basis(x, standardise=True)
    whole = _Fit(basis.rows, targets)
    fits = [_Fit(basis.rows[rows], targets[rows]) for rows in inner if targets[rows, 1].any()]
    losses: list[float] = []
    for penalty in PENALTIES if fits else ():
        solved = [(fit, fit.solve(penalty, SEARCH_TOLERANCE)) for fit in fits]
        losses.append(sum(whole.loss(weights) - fit.loss(weights) for fit, weights in solved))
        if len(losses) > np.argmin(losses) + PATIENCE:
            break
    penalty = PENALTIES[np.argmin(losses)] if losses else UNCHOSEN_PENALTY
    return basis.model(whole.solve(penalty, FINAL_TOLERANCE), penalty)


class _Basis:
    """The samples on their principal axes. That changes no ridge solution, and makes the Hessian nearly diagonal."""

    def __init__(self, x: NDArray, standardise: bool) -> None:
        self.centre = x.mean(0, dtype=float)
        self.scale = np.where(standardise & (np.ptp(x, axis=0) > 0), x.std(0, float, ddof=1), 1)
        scaled = (x - self.centre) / self.scale
        is_wide = len(x) < x.shape[1]
        squares, axes = np.linalg.eigh(scaled @ scaled.T if is_wide else scaled.T @ scaled)
        kept = squares > 1e-12 * squares.max(initial=0)
        self.axes = scaled.T @ axes[:, kept] / np.sqrt(squares[kept]) if is_wide else axes[:, kept]
        self.rows = scaled @ self.axes

    def model(self, weights: NDArray, penalty: float) -> CoxModel:
        return CoxModel(self.centre, self.axes @ weights / self.scale, penalty)


class _Fit:
    """One set of training rows. Each solution is where the next one starts."""

    def __init__(self, rows: NDArray, targets: NDArray) -> None:
        self.rows, self.sets = rows, RiskSets(targets[:, 0], targets[:, 1])
        self.curvature = targets[:, 1].mean() * np.square(rows).mean(0)
        self.weights = np.zeros(rows.shape[1])

    def loss(self, weights: NDArray) -> float:
        return self.sets.loss(self.rows @ weights)[0]

    def solve(self, penalty: float, tolerance: float) -> NDArray:
        from scipy.optimize import minimize

        unit = (self.curvature + penalty) ** -0.5

        def objective(position: NDArray) -> tuple[float, NDArray]:
            weights = position * unit
            loss, slope = self.sets.loss(self.rows @ weights)
            gradient = slope @ self.rows / len(slope) + penalty * weights
            return loss / len(slope) + penalty * (weights @ weights) / 2, gradient * unit

        if len(unit):  # constant vectors have no axis
            limits = {"gtol": tolerance, "ftol": 1e-15}
            self.weights = (
                unit * minimize(objective, self.weights / unit, jac=True, method="L-BFGS-B", options=limits).x
            )
        return self.weights
