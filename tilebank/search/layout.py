"""Vectors in two dimensions: principal components, then t-SNE if there are more than a few.

On one core, so that a seed gives one picture however many there are.
"""

from collections.abc import Generator, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from tilebank.query.bags.gather import Array, SlideTiles
from tilebank.query.bags.scanning import in_threads, map_tiles
from tilebank.search.samples import Sample

COMPONENTS = 50
FITTED_ON = 8192  # tiles that the components are found from
PERPLEXITY = 10
TREES = 12  # these find nine in ten of the true neighbours
FEW = 5_000  # up to here neighbours are exact, and Barnes-Hut is faster than the interpolation grid
# Steps, and how much attraction is exaggerated in them. Easing it off keeps the kinds of tissue apart.
SCHEDULE = ((60, 12.0), (70, 2.0), (70, 1.5), (50, 1.0))
STEPS_AT_ONCE = 10
READING = 0.2  # of the whole time, roughly


class Step(NamedTuple):
    """How far the work is, from 0 to 1. The last step has the `places`."""

    doing: str
    done: float
    places: Array | None = None


Steps = Generator[Step, None, None]


def lay_out(slides: Sequence[SlideTiles], per: str, seed: int) -> Steps:
    """Place these tiles, or these slides' means, as (points, 2) within -1 and 1. It can run in any process."""
    yield Step("Reading vectors", 0)
    if per == "tile":  # each block is reduced as it is read, so memory does not grow with the model's width
        centre, basis = _components(Sample.of(slides, seed, FITTED_ON).vectors, seed)

    def read(slide: SlideTiles) -> Array:
        if per == "tile":
            return map_tiles(slide, lambda block: (block - centre) @ basis)
        sums = map_tiles(slide, lambda block: block.sum(0, np.float64, keepdims=True))
        return (sums.sum(0, keepdims=True) / slide.tiles).astype(np.float32)

    parts = []
    for number, part in enumerate(in_threads(read, slides)):
        parts.append(part)
        if number % (1 + len(slides) // 50) == 0:
            yield Step("Reading vectors", READING * number / len(slides))
    points = np.concatenate(parts)
    if per == "slide":
        centre, basis = _components(points, seed)
        points = (points - centre) @ basis
    yield from _embed(points, seed)


def _components(vectors: Array, seed: int) -> tuple[Array, Array]:
    """The mean, and the leading principal axes as columns."""
    from sklearn.utils.extmath import randomized_svd

    centre = vectors.mean(0, np.float64).astype(np.float32)
    with threadpool_limits(1):
        axes = randomized_svd(vectors - centre, min(COMPONENTS, *vectors.shape), n_iter=4, random_state=seed)[2]
    return centre, np.ascontiguousarray(axes.T)


def _embed(points: Array, seed: int) -> Steps:
    places = np.pad(points[:, :2].astype(float), [(0, 0), (0, max(0, 2 - points.shape[1]))])
    if len(points) > 3 * PERPLEXITY and np.ptp(places[:, 0]) > 0:  # t-SNE would pile fewer on each other
        yield Step("Finding neighbours", READING)
        points = points / places[:, 0].std()
        start = 1e-4 * places / places[:, 0].std() + np.random.default_rng(seed).normal(0, 1e-6, places.shape)
        with threadpool_limits(1):
            if find_spec("openTSNE"):
                places = yield from _open_tsne(points, start, seed)
            else:  # it has no wheel for Linux on ARM
                from sklearn.manifold import TSNE

                places = TSNE(perplexity=PERPLEXITY, init=start, max_iter=500, random_state=seed).fit_transform(points)
    places = places - (places.min(0) + places.max(0)) / 2
    yield Step("Done", 1, (places / (np.abs(places).max() or 1)).astype(np.float32))


def _open_tsne(points: Array, start: Array, seed: int) -> Generator[Step, None, Array]:
    from openTSNE import TSNEEmbedding, affinity, nearest_neighbors

    few, k = len(points) <= FEW, 3 * PERPLEXITY
    if few:
        index = nearest_neighbors.Sklearn(points, k)
    else:
        index = nearest_neighbors.Annoy(points, k, random_state=seed, knn_kwargs={"n_trees": TREES})
    affinities = affinity.PerplexityBasedNN(knn_index=index, perplexity=PERPLEXITY)
    embedding = TSNEEmbedding(start, affinities, negative_gradient_method="bh" if few else "fft")
    rounds = [exaggeration for steps, exaggeration in SCHEDULE for _ in range(steps // STEPS_AT_ONCE)]
    for number, exaggeration in enumerate(rounds):
        yield Step("Placing points", np.interp(number, [-6, len(rounds)], [READING, 1]).item())
        embedding.optimize(STEPS_AT_ONCE, exaggeration=exaggeration, momentum=0.8, inplace=True)
    return np.array(embedding)
