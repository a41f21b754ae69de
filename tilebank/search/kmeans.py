"""k-means on a sample that fits in memory.

Several starts compete in the leading principal components, where a step costs little. The best goes on in all
dimensions. scikit-learn's takes longer to import than this takes to run.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from tilebank.query.bags.gather import Array
from tilebank.query.bags.scanning import in_threads

STARTS = 10
START_ROWS = 8192
COMPONENTS = 64
MAX_STEPS = 100
SETTLED = 1e-4  # the share of the inertia that a step must gain


def nearest_to(centres: Array) -> Callable[[Array], Array]:
    """The function that gives each vector the number of its nearest centre. A centre of NaN is passed over."""
    numbers = np.flatnonzero(~np.isnan(centres[:, 0]))
    middle = centres[numbers].mean(0)
    offsets = centres[numbers] - middle  # small, so that vectors far from the origin lose no precision
    directions, levels = np.ascontiguousarray(offsets.T), offsets @ middle + _squares(offsets) / 2
    return lambda vectors: numbers[(vectors @ directions - levels).argmax(1)]


def means(vectors: Array, clusters: Array, k: int) -> Array:
    """Each cluster's mean vector, or NaN where it is empty."""
    sizes = np.bincount(clusters, minlength=k).astype(np.float32)
    return _sums(vectors, clusters, k) / np.where(sizes, sizes, np.nan)[:, None]


def fit(vectors: Array, k: int, seed: int) -> Array:
    """The centres of float32 vectors, the largest cluster's first. They are fewer than `k` if few vectors differ."""
    random = np.random.default_rng(seed)
    some = np.sort(random.permutation(len(vectors))[:START_ROWS])
    reduced = _leading_components(vectors, vectors[some], max(COMPONENTS, k), random)
    starts = in_threads(partial(_from_one_start, reduced[some], k), random.spawn(STARTS))
    centres, _ = min(starts, key=lambda start: start[1])
    centres, _ = _settle(reduced, centres)
    centres, _ = _settle(vectors, means(vectors, nearest_to(centres)(reduced), k))
    sizes = np.bincount(nearest_to(centres)(vectors), minlength=k)
    return centres[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]]


def _squares(vectors: Array) -> Array:
    return np.einsum("ij,ij->i", vectors, vectors)


def _sums(vectors: Array, clusters: Array, k: int) -> Array:
    return np.eye(k, dtype=np.float32)[clusters].T @ vectors


def _leading_components(vectors: Array, some: Array, rank: int, random: np.random.Generator) -> Array:
    """The vectors about their mean, in the `rank` directions in which `some` of them vary most."""
    middle = some.mean(0)
    if vectors.shape[1] <= rank:
        return vectors - middle
    some, basis = some - middle, random.standard_normal((vectors.shape[1], rank), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(some.T @ (some @ basis))[0]
    return vectors @ basis - middle @ basis


def _from_one_start(vectors: Array, k: int, random: np.random.Generator) -> tuple[Array, float]:
    """The centres and inertia that greedy k-means++ leads to: each centre is the best of a few far-away vectors."""
    squares = _squares(vectors)
    distances, chosen = np.full(len(vectors), np.inf, np.float32), list[int]()
    candidates = random.integers(len(vectors), size=1)
    for _ in range(k):
        tried = (squares + squares[candidates, None] - 2 * vectors[candidates] @ vectors.T).clip(0, distances)
        best = tried.sum(1).argmin()
        distances = tried[best]
        chosen.append(candidates[best])
        bounds = distances.cumsum(dtype=np.float64)
        candidates = bounds.searchsorted(random.random(2 + int(np.log(k))) * bounds[-1])
    return _settle(vectors, vectors[chosen])


def _settle(vectors: Array, centres: Array) -> tuple[Array, float]:
    """Lloyd's steps, until they gain next to nothing. Returns the centres and their inertia."""
    k, middle = len(centres), np.nanmean(centres, 0)
    clusters = nearest_to(centres)(vectors)
    sums = _sums(vectors, clusters, k).astype(np.float64)
    blocks = np.array_split(vectors, 1 + vectors.size // (1 << 18))
    total, inertia = sum(float(_squares(block - middle).sum()) for block in blocks), np.inf
    for _ in range(MAX_STEPS):
        sizes = np.bincount(clusters, minlength=k)
        centres = (sums / np.where(sizes, sizes, np.nan)[:, None]).astype(np.float32)
        before, inertia = inertia, total - float(np.nansum(sizes * _squares(centres - middle)))
        if before - inertia <= SETTLED * abs(inertia):
            break
        earlier, clusters = clusters, nearest_to(centres)(vectors)
        moved = np.flatnonzero(clusters != earlier)
        movers = vectors[moved]
        sums += _sums(movers, clusters[moved], k) - _sums(movers, earlier[moved], k)
    return centres, inertia
