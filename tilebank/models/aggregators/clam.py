"""Clustering-constrained attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tilebank.models.aggregators.abmil import Abmil
from tilebank.models.aggregators.pool import masked_softmax
from tilebank.models.architecture import Architecture

EXTREME_TILES = 8  # the paper's B
TILE_LOSS_WEIGHT = 0.3 / 0.7  # it weighs the bag's loss by 0.7, and the tiles' by 0.3


class Clam(Abmil):
    """CLAM with a single branch (Lu et al., arXiv:2004.09666): gated attention, and a loss on its extreme tiles.

    Each class has a classifier of tiles. That of the bag's class learns to tell the most attended tiles from the least.
    Classes exclude each other, so the others learn to reject the most attended.
    """

    learns_from_tiles = True

    def __init__(self, shape: Architecture, dim: int, outputs: int) -> None:
        super().__init__(shape, dim, outputs)
        self.dropout = nn.Dropout(shape.dropout)
        self.clusters = nn.Linear(shape.width, 2 * outputs)  # a negative and a positive score for each class

    def attention(self, tiles: Tensor, mask: Tensor | None) -> Tensor:
        assert self.gate is not None
        gated = self.dropout(self.hidden(tiles).tanh()) * self.dropout(self.gate(tiles).sigmoid())
        return masked_softmax(self.score(gated), mask)

    def with_tile_losses(self, tiles: Tensor, mask: Tensor | None, classes: Tensor) -> tuple[Tensor, Tensor]:
        shares = self.attention(tiles, mask)
        mask = torch.ones_like(shares[:, 0], dtype=torch.bool) if mask is None else mask
        most = min(EXTREME_TILES, tiles.shape[1] // 2)
        # No tile of a small bag may be at both ends, so a bag of one tile has no loss.
        taken = torch.arange(most, device=tiles.device) < mask.sum(1, keepdim=True) // 2

        def margins(ranks: Tensor) -> Tensor:
            """Each class's positive less its negative score, for the tiles that rank highest."""
            chosen = ranks.masked_fill(~mask, -torch.inf).topk(most).indices
            return (
                self.clusters(tiles.take_along_dim(chosen[..., None], 1)).float().unflatten(2, (-1, 2)).diff()[..., 0]
            )

        high, low = margins(shares[:, 0].detach()), margins(-shares[:, 0].detach())
        own = torch.arange(high.shape[2], device=tiles.device) == classes[:, None, None]
        # The smooth SVM loss of two scores, at a margin and a temperature of 1.
        losses = torch.where(own, (F.softplus(1 - high) + F.softplus(1 + low)) / 2, F.softplus(1 + high)).mean(2)
        return (shares @ tiles)[:, 0], TILE_LOSS_WEIGHT * (losses * taken).sum(1) / taken.sum(1).clamp(min=1)
