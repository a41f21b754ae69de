"""TransMIL, and the Nyström attention that keeps its cost in step with the tiles."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tilebank.models.aggregators.pool import Pool
from tilebank.models.architecture import HEADS, Architecture

LANDMARKS = 256
INVERSE_STEPS = 6
NEIGHBOURS = 16  # on each side of a token, in the convolution of the values
KERNELS = 7, 5, 3  # of the position encoding


def pseudo_inverse(matrices: Tensor, steps: int) -> Tensor:
    """Approach the Moore-Penrose inverse of matrices whose rows sum to 1, by the Nyströmformer's iteration."""
    identity = torch.eye(matrices.shape[-1], device=matrices.device)
    # Each matrix has its own scale. One for the whole batch would let a bag's neighbours change its score.
    inverse = matrices.mT / matrices.sum(-2, keepdim=True).amax(-1, keepdim=True)
    for _ in range(steps):
        product = matrices @ inverse
        inverse = inverse @ (13 * identity - product @ (15 * identity - product @ (7 * identity - product))) / 4
    return inverse


def nystrom_attention(
    q: Tensor, k: Tensor, v: Tensor, first: int | None = None, landmarks: int = LANDMARKS, steps: int = INVERSE_STEPS
) -> Tensor:
    """Attention of (bags, heads, tokens, width) through the means of runs of tokens (Xiong et al., arXiv:2102.03902).

    Only the `first` tokens' outputs are computed.
    """
    run = math.ceil(q.shape[2] / landmarks)
    if run == 1:  # every token is a landmark, and the formula reduces to exact attention
        return F.scaled_dot_product_attention(q[:, :, :first], k, v)
    q_means, k_means = (F.avg_pool2d(each, (run, 1), ceil_mode=True).contiguous() for each in (q, k))
    gathered = F.scaled_dot_product_attention(q_means, k, v)
    with torch.autocast(q.device.type, enabled=False):  # the iteration needs more digits than half precision has
        between = (q_means.float() @ k_means.float().mT * q.shape[3] ** -0.5).softmax(3)
        values = pseudo_inverse(between, steps) @ gathered.float()
    return F.scaled_dot_product_attention(q[:, :, :first], k_means, values.to(v.dtype))


class NystromLayer(nn.Module):
    """Pre-norm attention with a convolution of the values beside it, and no MLP."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.nearby = nn.Conv2d(HEADS, HEADS, (2 * NEIGHBOURS + 1, 1), padding="same", groups=HEADS, bias=False)
        self.out = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))

    def forward(self, tokens: Tensor, first: int | None = None) -> Tensor:
        """The outputs of all tokens, or of the `first` few."""
        q, k, v = self.qkv(self.norm(tokens)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        nearby = self.nearby(v[:, :, : first and first + NEIGHBOURS])[:, :, :first]
        return tokens[:, :first] + self.out((nystrom_attention(q, k, v, first) + nearby).transpose(1, 2).flatten(2))


class Positions(nn.Module):
    """PPEG: the tiles are laid in a square, and three convolutions of each feature are added to them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(width, width, k, padding="same", groups=width) for k in KERNELS)

    def forward(self, tokens: Tensor) -> Tensor:
        square = tokens[:, 1:].unflatten(1, (math.isqrt(tokens.shape[1] - 1), -1)).permute(0, 3, 1, 2)
        square = sum((convolution(square) for convolution in self.convolutions), square)
        return torch.cat([tokens[:, :1], square.flatten(2).mT], 1)


class TransMil(Pool):
    """Two layers over a class token and the tiles, with PPEG between them (Shao et al., arXiv:2106.00908).

    As in the paper, the square is filled in the bag's order, and not by the tiles' places on the slide.
    """

    def __init__(self, shape: Architecture, dim: int, outputs: int) -> None:
        super().__init__(shape, dim, outputs)
        self.width = shape.width
        self.embed = nn.Sequential(nn.Linear(dim, shape.width), nn.ReLU())
        self.token = nn.Parameter(torch.randn(shape.width))
        self.first = NystromLayer(shape.width, shape.dropout)
        self.positions = Positions(shape.width)
        self.last = NystromLayer(shape.width, shape.dropout)
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, tiles: Tensor, mask: Tensor | None) -> Tensor:
        sizes = torch.full((len(tiles),), tiles.shape[1]) if mask is None else mask.sum(1).cpu()
        sides = sizes.double().sqrt().ceil().long()
        # Bags whose squares are equal go through together, so no layer ever sees padding.
        groups = {side: (sides == side).nonzero() for side in sides.unique().tolist()}
        # A square is completed with the bag's first tiles.
        pooled = [self._pool(tiles[bags, torch.arange(side**2) % sizes[bags]]) for side, bags in groups.items()]
        return torch.cat(pooled)[torch.cat(list(groups.values()))[:, 0].argsort()]

    def _pool(self, squares: Tensor) -> Tensor:
        tokens = torch.cat([self.token.expand(len(squares), 1, -1), squares], 1)
        return self.norm(self.last(self.positions(self.first(tokens)), first=1)[:, 0])
