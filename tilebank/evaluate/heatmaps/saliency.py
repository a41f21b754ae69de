"""What each tile of a bag contributes to a network's prediction."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tilebank.evaluate.feed import pass_tiles
from tilebank.models.aggregators import Aggregator


@dataclass(frozen=True)
class Saliency:
    """What a network makes of a bag and of each of its tiles.

    Each has a column per class, or one for a number. All but `bag` have a row per tile.
    """

    bag: NDArray  # the prediction from all tiles
    alone: NDArray  # the prediction from a bag holding this tile alone
    evidence: NDArray  # from -1, against, to 1, for
    attention: NDArray | None  # the network's weights as multiples of an even share; one column, whatever the classes


def best_other(values: NDArray) -> NDArray:
    """For each row and column, the largest value in the row's other columns."""
    return np.stack([np.delete(values, column, 1).max(1) for column in range(values.shape[1])], 1)


def over_largest(values: NDArray, axis: int | None = None) -> NDArray:
    """Divide values by the largest of them, or by the largest along `axis`."""
    return values / np.maximum(values.max(axis), np.finfo(values.dtype).tiny)


def class_evidence(alone: NDArray, importance: NDArray) -> NDArray:
    """The benchmark paper's colour: a tile's own support for a class, weighted by its importance to the slide.

    Only the weights are rescaled. The support is not, so a slide without a positive tile has no positive evidence.
    """
    support = alone - best_other(alone)
    weight = np.where(support > 0, over_largest(importance), over_largest(best_other(importance), 0))
    return support * over_largest(weight, 0)


def explain(network: Aggregator, vectors: NDArray, device: torch.device, xy: NDArray | None = None) -> Saliency:
    """Score a bag and each tile alone, and weigh the tiles by gradient times input."""
    network.to(device).eval().requires_grad_(False)
    corners = torch.tensor(np.zeros((len(vectors), 2)) if xy is None else xy, dtype=torch.float32, device=device)
    parts = [slice(start, start + pass_tiles(device)) for start in range(0, len(vectors), pass_tiles(device))]

    def widened(part: slice) -> Tensor:
        """Only a part of a large bag is held as float32 at a time."""
        return torch.tensor(vectors[None, part], device=device).float()

    def scores(tiles: Tensor, corners: Tensor) -> Tensor:
        outputs = network.of_embedded(tiles, None, corners).double()
        return outputs.softmax(1) if outputs.shape[1] > 1 else outputs

    def gradient_times_input(score: Tensor) -> NDArray:
        [slopes] = torch.autograd.grad(score, tiles, retain_graph=True)
        products = torch.empty(len(vectors), device=device)
        for part in parts:
            inputs = widened(part).requires_grad_()
            [gradient] = torch.autograd.grad(network.embed(inputs), inputs, slopes[:, part])
            products[part] = gradient.mul_(inputs.detach())[0].mean(1)
        return products.abs().double().cpu().numpy()

    tiles = torch.cat([network.embed(widened(part)) for part in parts], 1).requires_grad_()
    with torch.no_grad():
        alone = torch.cat([scores(tiles[0, part, None], corners[part, None]) for part in parts]).cpu().numpy()
        shares = network.pool.attention(tiles, None)
        attention = None if shares is None else shares[0].T.cpu().numpy() * len(vectors)
    bag = scores(tiles, corners[None])[0]
    # Two probabilities have opposite gradients, and the smaller one's is not lost to rounding. Dividing by it
    # keeps the gradient of a confident prediction within float32, and cancels when the weights are rescaled.
    targets = [bag.min() / bag.min().detach().clamp(min=1e-300)] if len(bag) == 2 else list(bag)
    importance = np.stack([gradient_times_input(score) for score in targets], 1)
    if len(bag) > 1:
        evidence = class_evidence(alone, np.broadcast_to(importance, alone.shape))
    else:
        evidence = np.tanh((alone - float(network.offset)) / float(network.spread)) * over_largest(importance)
    return Saliency(bag.detach().cpu().numpy(), alone, evidence, attention)


def average(folds: list[Saliency]) -> Saliency:
    """The mean saliency of several folds."""
    parts = zip(*(vars(fold).values() for fold in folds), strict=True)
    return Saliency(*(None if part[0] is None else np.mean(part, 0) for part in parts))  # type: ignore[arg-type]
