"""What every aggregator has between the standardised tiles and its head."""

import torch
from torch import Tensor, nn

from tilebank.models.architecture import Architecture


def masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Softmax over the tiles of (bags, tiles, heads) scores."""
    if mask is not None:
        scores = scores.masked_fill(~mask[..., None], -torch.inf)
    return scores.mT.softmax(-1)


class Pool(nn.Module):
    """`embed` maps each tile alone, and `forward` pools the embedded tiles to (bags, width)."""

    width: int
    embed: nn.Module
    wants_xy = False  # `forward` takes the tiles' positions too
    learns_from_tiles = False  # it has `with_tile_losses`
    has_head = False  # `forward` gives the outputs themselves

    def __init__(self, shape: Architecture, dim: int, outputs: int) -> None:
        super().__init__()

    def attention(self, tiles: Tensor, mask: Tensor | None) -> Tensor | None:
        """Each tile's share of the bag, as (bags, 1, tiles), if it has one."""
        return None

    def with_tile_losses(self, tiles: Tensor, mask: Tensor | None, classes: Tensor) -> tuple[Tensor, Tensor]:
        """`forward`, and a further loss for each bag from its tiles and the number of its class."""
        raise NotImplementedError


class Mean(Pool):
    """The mean tile: the baseline that attention has to beat."""

    def __init__(self, shape: Architecture, dim: int, outputs: int) -> None:
        super().__init__(shape, dim, outputs)
        self.width = dim
        self.embed = nn.Identity()

    def forward(self, tiles: Tensor, mask: Tensor | None) -> Tensor:
        return tiles.mean(1) if mask is None else (tiles * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
