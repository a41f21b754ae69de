"""Balanced L2 logistic regression with a cross-validated strength: scikit-learn's objective, solved faster.

Every fold and strength shares one eigendecomposition of the covariance. In that basis the Hessian is nearly
diagonal, so L-BFGS needs a few passes over the data, and several fits share each pass.
"""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import check_cv
from sklearn.utils.class_weight import compute_sample_weight

from tilebank.output.progress import log

Array = NDArray[Any]

# np.logspace(-8, 4, 15), written out: its last bit depends on the processor, and these are part of a run's identity.
STRENGTHS = (
    *(1e-08, 7.196856730011513e-08, 5.179474679231213e-07, 3.727593720314938e-06, 2.6826957952797274e-05),
    *(0.00019306977288832496, 0.001389495494373136, 0.01, 0.07196856730011514, 0.5179474679231202),
    *(3.727593720314938, 26.826957952797272, 193.06977288832456, 1389.4954943731361, 10000.0),
)
# A fit ends when its next step promises to lower the mean loss by less than this, per logit.
SEARCH_TOLERANCE, REFIT_TOLERANCE = 1e-6, 1e-8
# In a small set one sample's side can decide the search, so the leading strengths are solved more closely.
SMALL_SET = 10_000
LEADERS = 3
LEADER_TOLERANCE = 1e-10
MAX_STEPS = 1000
MEMORY = 10  # the steps that L-BFGS remembers
TINY_LOGIT = 1e-3
# A matrix product with fewer columns than this waits for memory, so more fits ride along for free.
COLUMNS = 24


class LogisticProbe(ClassifierMixin, BaseEstimator):
    """Does what `GridSearchCV(LogisticRegression(class_weight="balanced"), scoring="balanced_accuracy")` does.

    `strengths` are values of C. Fitting sets `C_`, `scores_` (folds x strengths), `coef_` and `intercept_`.
    """

    def __init__(self, strengths: Iterable[float] = STRENGTHS, cv: Any = 5) -> None:
        self.strengths = strengths
        self.cv = cv

    def fit(self, x: Array, y: Array, groups: Array | None = None) -> Self:
        self.classes_, y = np.unique(y, return_inverse=True)
        data = _Problem(x, y)
        strengths = np.sort(np.array(list(self.strengths), float))
        start = np.zeros((1, *data.shape), np.float32)
        self.C_ = float(strengths[0])
        if len(strengths) > 1:
            folds = list(check_cv(self.cv, y, classifier=True).split(x, y, groups))
            self.scores_, path = _search(data, folds, strengths)
            best = int(self.scores_.mean(0).round(12).argmax())  # a tie goes to the stronger penalty
            self.C_, start = float(strengths[best]), path[best][None]
        weights = _balanced(y, np.arange(len(y)))[None]
        penalty = np.array([1 / (self.C_ * len(y))])
        (solution,), _ = _minimise(data, weights, penalty, start, data.logits(start), REFIT_TOLERANCE)
        self.coef_ = solution[:, :-1] @ data.basis.T
        self.intercept_ = solution[:, -1] - self.coef_.astype(float) @ data.centre
        return self

    def decision_function(self, x: Array) -> Array:
        logits = np.asarray(x, np.float32) @ self.coef_.T + self.intercept_
        return logits[:, 0] if len(self.coef_) == 1 else logits

    def predict_proba(self, x: Array) -> Array:
        p = _probabilities(self.decision_function(x).reshape(len(x), -1).T[None])[0].T
        return np.hstack([1 - p, p]) if p.shape[1] == 1 else p

    def predict(self, x: Array) -> Array:
        return self.classes_[self.predict_proba(x).argmax(1)]


class _Problem:
    """The centred vectors and the targets that all fits share.

    Coefficients are (fits, logits, rank + 1): the covariance's eigenbasis, then the intercept.
    """

    def __init__(self, x: Array, y: Array) -> None:
        weights = _balanced(y, np.arange(len(y)))
        self.x = np.array(x, np.float32, order="C")
        self.centre = weights @ self.x
        self.x -= self.centre
        self.y = y
        one_hot = (y == np.arange(y.max() + 1)[:, None]).astype(np.float32)
        self.targets = one_hot[1:] if len(one_hot) == 2 else one_hot
        roots = np.sqrt(weights)[:, None]
        if len(y) < self.x.shape[1]:  # the solution lies in the span of the rows
            span = np.linalg.qr(self.x.T)[0]
            scaled = self.x @ span * roots
            variances, basis = np.linalg.eigh(scaled.T @ scaled)
            self.basis = span @ basis
        else:
            blocks = (self.x[i : i + 4096] * roots[i : i + 4096] for i in range(0, len(y), 4096))
            variances, self.basis = np.linalg.eigh(sum(block.T @ block for block in blocks))
        # Float32 cannot tell smaller eigenvalues from zero.
        self.variances = np.append(variances.clip(1e-7 * variances[-1]), np.float32(1))
        self.penalised = np.append(np.ones_like(variances), np.float32(0))
        self.shape = (len(self.targets), len(self.variances))

    def logits(self, coefficients: Array) -> Array:
        flat = coefficients.reshape(-1, self.shape[1])
        logits = flat[:, :-1] @ self.basis.T @ self.x.T
        logits += flat[:, -1:]
        return logits.reshape(len(coefficients), -1, len(self.x))

    def gradient(self, residuals: Array) -> Array:
        flat = residuals.reshape(-1, len(self.x))
        return np.hstack([flat @ self.x @ self.basis, flat.sum(1, keepdims=True)]).reshape(-1, *self.shape)


def _balanced(y: Array, rows: Array) -> Array:
    """Weights that sum to 1, give each class among `rows` an equal share, and are 0 elsewhere."""
    weights = np.zeros(len(y), np.float32)
    weights[rows] = compute_sample_weight("balanced", y[rows]) / len(rows)
    return weights


def _search(data: _Problem, folds: list[tuple[Array, Array]], strengths: Array) -> tuple[Array, Array]:
    """Balanced accuracy (folds x strengths), and for each strength the mean of its folds' coefficients."""
    weights = np.stack([_balanced(data.y, train) for train, _ in folds])
    sizes = np.array([len(train) for train, _ in folds])
    scores = np.zeros((len(strengths), len(folds)))
    path = np.zeros((*scores.shape, *data.shape), np.float32)

    def solve(chosen: Array, start: Array, logits: Array, tolerance: float) -> Array:
        fold = np.tile(np.arange(len(folds)), len(chosen))
        penalties = 1 / np.outer(strengths[chosen], sizes).ravel()
        fits, logits = _minimise(data, weights[fold], penalties, start, logits, tolerance)
        path[chosen] = fits.reshape(len(chosen), *path.shape[1:])
        held = (folds[index][1] for index in fold)
        found = [_balanced_accuracy(data.y[rows], z[:, rows]) for rows, z in zip(held, logits, strict=True)]
        scores[chosen] = np.reshape(found, (len(chosen), -1))
        return logits[-len(folds) :]

    together = -(-COLUMNS // (len(folds) * data.shape[0]))
    last = path[0].copy()
    logits = np.zeros((len(folds), *data.targets.shape), np.float32)
    for wave in np.split(np.arange(len(strengths)), range(together, len(strengths), together)):
        # A fold starts only from its own last solution: another's has seen its held-out rows.
        logits = solve(wave, np.concatenate([last] * len(wave)), np.concatenate([logits] * len(wave)), SEARCH_TOLERANCE)
        last = path[wave[-1]]
    if len(data.y) <= SMALL_SET:
        leaders = np.argsort(-scores.mean(1), kind="stable")[:LEADERS]
        start = np.concatenate(path[leaders])
        solve(leaders, start, data.logits(start), LEADER_TOLERANCE)
    return scores.T, path.mean(1)


def _balanced_accuracy(y: Array, logits: Array) -> float:
    """The balanced accuracy of logits. scikit-learn's function checks its input for longer than a small fit takes."""
    sizes, hits = np.bincount(y), np.bincount(y, y == (logits[0] > 0 if len(logits) == 1 else logits.argmax(0)))
    return float(np.mean(hits[sizes > 0] / sizes[sizes > 0]))


def _probabilities(logits: Array) -> Array:
    """Softmax over axis 1, or the sigmoid of a single logit."""
    if logits.shape[1] == 1:
        return 0.5 + 0.5 * np.tanh(0.5 * logits)
    p = logits - logits.max(1, keepdims=True)
    np.exp(np.maximum(p, -40, out=p), out=p)  # denormal numbers would slow the products a hundredfold
    p /= p.sum(1, keepdims=True)
    return p


def _dot(a: Array, b: Array) -> Array:
    """One inner product for each fit, shaped to scale its arrays."""
    return np.vecdot(a, b).sum(1)[:, None, None]


def _direction(gradient: Array, hessian: Array, history: list[tuple[Array, Array, Array]]) -> Array:
    """The direction of the next step, by L-BFGS's two loops around a diagonal guess at the Hessian."""
    direction, shares = -gradient, []
    for step, change, scale in reversed(history):
        shares.append(scale * _dot(step, direction))
        direction -= shares[-1] * change
    direction /= hessian
    if history:
        _, change, scale = history[-1]
        direction /= (scale * _dot(change, change / hessian)).clip(0.1, 10)
    for step, change, scale in history:
        direction += (shares.pop() - scale * _dot(change, direction)) * step
    return direction


def _levelled(w: Array, z: Array, weights: Array) -> tuple[Array, Array]:
    """Set the intercepts of fits with tiny logits, where float32's rounding would outweigh the vectors.

    The softmax is linear there and the classes weigh the same, so at the optimum each logit's weighted mean is 0.
    """
    level = np.vecdot(weights, z) * (np.abs(z).max((1, 2)) < TINY_LOGIT)[:, None]
    w[..., -1] -= level
    return w, z - level[..., None]


def _minimise(
    data: _Problem, weights: Array, penalties: Array, start: Array, logits: Array, tolerance: float
) -> tuple[Array, Array]:
    """Minimise `weights . loss + penalty |w|² / 2` for each fit. Overwrites and returns `start` and its `logits`."""
    active = np.arange(len(start))
    w, z, p = start.copy(), logits.copy(), _probabilities(logits)
    weights = weights[:, None]
    ridge = penalties.astype(np.float32)[:, None, None] * data.penalised
    gradient = data.gradient((p - data.targets) * weights) + ridge * w
    history: list[tuple[Array, Array, Array]] = []
    for _ in range(MAX_STEPS):
        weighted = p * weights
        curvature = np.vecdot(weighted, 1 - p).mean(1)[:, None, None].clip(1e-9)
        direction = _direction(gradient, curvature * data.variances + ridge, history)
        slope = _dot(gradient, direction)
        # Under a heavy penalty all logits are tiny, and must be right in proportion, as far as float32 can tell.
        enough = (tolerance * _dot(w * data.variances, w)).clip(1e-14, tolerance) * data.shape[0]
        going = (-slope / 2 > enough).ravel()
        if not going.all():
            start[active[~going]], logits[active[~going]] = _levelled(w[~going], z[~going], weights[~going])
            if not going.any():
                return start, logits
            state = active, w, z, p, weights, weighted, ridge, gradient, direction, slope
            active, w, z, p, weights, weighted, ridge, gradient, direction, slope = (a[going] for a in state)
            history = [(step[going], change[going], scale[going]) for step, change, scale in history]

        # Along a line the logits are linear, so choosing the step's length takes no pass over the vectors.
        shift = data.logits(direction)
        pull = p * shift
        bend = _dot(weighted * shift, shift - pull.sum(1, keepdims=True)).clip(0) + _dot(ridge * direction, direction)
        length = -slope / bend.clip(-slope / 100)
        for _ in range(20):
            moved, moved_logits = w + length * direction, z + length * shift
            p = _probabilities(moved_logits)
            residuals = (p - data.targets) * weights
            new_slope = _dot(residuals, shift) + _dot(ridge * moved, direction)
            overshot = new_slope > -0.3 * slope
            if not overshot.any():
                break
            length = length * np.where(overshot, slope / (slope - new_slope.clip(0)), 1).clip(0.1, None)
        new_gradient = data.gradient(residuals) + ridge * moved
        step, change = moved - w, new_gradient - gradient
        agreement = _dot(step, change)
        history = [*history[1 - MEMORY :], (step, change, (agreement > 1e-30) / agreement.clip(1e-30))]
        w, z, gradient = moved, moved_logits, new_gradient
    log.warning(f"Logistic regression stopped after {MAX_STEPS} steps, short of its tolerance.")
    start[active], logits[active] = w, z
    return start, logits
