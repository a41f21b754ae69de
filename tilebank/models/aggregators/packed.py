"""ABMIL on a CPU, for bags that lie one after another without padding.

The outputs are those of `Abmil`. The gradient is an unbiased estimate from a sample of the tiles: most have little
attention, or are in a bag that is already predicted well, and would add next to nothing for three fifths of the work.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from tilebank.models.aggregators.abmil import Abmil
from tilebank.models.aggregators.chance import generator, survivors

# The gradient is taken from at most this many tiles for each bag of a pass, or this share of its tiles if that is more.
TILES_A_BAG, SHARE = 16, 1 / 8
CHUNK = 2048  # tiles of a whole bag that are scored at a time, within the processor's cache
ROW_STEP = 64


def pool_packed(pool: Abmil, vectors: Tensor, counts: NDArray, standardised: Callable[[Tensor], Tensor]) -> Tensor:
    """The pooled tiles of each bag."""
    first, _, dropout = pool.embed.children()
    # tanh(x) = 2 sigmoid(2x) - 1 is three times as fast, and lets one product and one sigmoid serve the gate too.
    gates = [] if pool.gate is None else [pool.gate]
    inner = torch.cat([2 * pool.hidden.weight, *(gate.weight for gate in gates)])
    inner_bias = torch.cat([2 * pool.hidden.bias, *(gate.bias for gate in gates)])
    weights: Any = first.weight, first.bias, inner, inner_bias, 2 * pool.score.weight[0]
    if pool.training:
        return _Pooling.apply(standardised(vectors), counts, dropout.p, *weights)
    tiles, scores = [], []
    for part in vectors.split(CHUNK):
        embedded, _, score = _scored(standardised(part), 0, *weights)
        tiles.append(embedded)
        scores.append(score)
    return _pooled(tiles[0] if len(tiles) == 1 else torch.cat(tiles), torch.cat(scores), counts)[0]


def _scored(
    vectors: Tensor, dropout: float, first: Tensor, bias: Tensor, inner: Tensor, inner_bias: Tensor, score: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each tile embedded, the sigmoids of its attention, and its score but for a constant."""
    scale, rows = 1 / (1 - dropout), len(vectors)
    tiles = torch.addmm(bias, _for_products(vectors), first.T, beta=scale, alpha=scale).relu_()
    if dropout:
        tiles[:rows].mul_(survivors(tiles[:rows].shape, dropout))
    sigmoids = F.linear(tiles, inner, inner_bias).float().sigmoid_()
    return tiles[:rows].float(), sigmoids[:rows], torch.mv(_gated(sigmoids, len(score)), score)[:rows].float()


def _for_products(vectors: Tensor) -> Tensor:
    """In bfloat16, filled up with zero rows: oneDNN compiles and keeps a kernel for each number of rows."""
    if not torch.is_autocast_enabled("cpu"):
        return vectors
    rows, dim = vectors.shape
    filled = torch.empty(rows + -rows % ROW_STEP, dim, dtype=torch.bfloat16)
    filled[:rows], filled[rows:] = vectors, 0
    return filled


def _gated(sigmoids: Tensor, width: int) -> Tensor:
    """Half of the tanh, times any gate."""
    half = sigmoids[:, :width] - 0.5
    return half if sigmoids.shape[1] == width else half.mul_(sigmoids[:, width:])


def _pooled(tiles: Tensor, scores: Tensor, counts: NDArray) -> tuple[Tensor, NDArray]:
    """Each bag's tiles averaged by the softmax of their scores, and those shares."""
    starts, values = np.cumsum(counts) - counts, scores.numpy()
    with np.errstate(invalid="ignore"):  # a network that diverged is reported by its loss
        shares = np.exp(values - np.maximum.reduceat(values, starts).repeat(counts))
    shares /= np.add.reduceat(shares, starts).repeat(counts)
    rows, offsets, weights = torch.arange(len(tiles)), torch.from_numpy(starts), torch.from_numpy(shares)
    return F.embedding_bag(rows, tiles, offsets, mode="sum", per_sample_weights=weights), shares


def sample(sizes: NDArray, most: float, start: float) -> tuple[NDArray, NDArray]:
    """Draw terms of a sum in proportion to their sizes. Returns their places and their chances.

    The draws are evenly spaced from `start`, a random number under 1, so every bag gets its share.
    """
    total = sizes.sum(dtype=np.float64)
    if most >= len(sizes) or not 0 < total < np.inf:
        return np.arange(len(sizes)), np.ones(len(sizes), np.float32)
    chances = np.minimum(sizes.astype(np.float64) / total * most, 1)
    places = np.flatnonzero(np.diff(np.floor(np.cumsum(chances) + start), prepend=0))
    return places, chances[places].astype(np.float32)


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, vectors: Tensor, counts: NDArray, dropout: float, *weights: Tensor) -> Tensor:
        tiles, sigmoids, scores = _scored(vectors, dropout, *weights)
        pooled, context.shares = _pooled(tiles, scores, counts)
        context.save_for_backward(vectors, tiles, sigmoids, pooled, weights[2], weights[4])
        context.counts, context.dropout, context.start = counts, dropout, generator().random()
        return pooled

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        vectors, tiles, sigmoids, pooled, inner, score = context.saved_tensors
        counts, width = context.counts, len(score)
        sizes = context.shares * slopes.norm(dim=1).numpy().repeat(counts)
        places, chances = sample(sizes, max(TILES_A_BAG * len(counts), SHARE * len(sizes)), context.start)
        rows, bags = torch.from_numpy(places), torch.from_numpy(np.arange(len(counts)).repeat(counts)[places])
        vectors, tiles, sigmoids = (each.index_select(0, rows) for each in (vectors, tiles, sigmoids))

        of_tiles = slopes.index_select(0, bags).mul_(torch.from_numpy(context.shares[places] / chances)[:, None])
        of_scores = (tiles - pooled.index_select(0, bags)).mul_(of_tiles).sum(1)
        of_score = of_scores @ _gated(sigmoids, width)
        of_gated = torch.outer(of_scores, score)
        of_inner = torch.addcmul(sigmoids, sigmoids, sigmoids, value=-1)
        if sigmoids.shape[1] > width:
            of_inner[:, width:].mul_(sigmoids[:, :width] - 0.5).mul_(of_gated)
            of_gated.mul_(sigmoids[:, width:])
        of_inner[:, :width].mul_(of_gated)
        # A tile's number is zero where the ReLU or the dropout cut it.
        scale = 1 / (1 - context.dropout)
        of_first = of_tiles.addmm_(of_inner, inner, beta=scale, alpha=scale).mul_(tiles.sign())
        return None, None, None, of_first.T @ vectors, of_first.sum(0), of_inner.T @ tiles, of_inner.sum(0), of_score
