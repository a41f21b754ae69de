"""Networks that turn a bag of tile vectors into one prediction.

Vectors are (bags, tiles, dim) of any float type. A mask is (bags, tiles), true for real tiles, or None without padding.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tilebank.models.architecture import Architecture

HEADS = 8
# Large bags are widened to float32 this many tiles at a time.
CHUNK = 16384


def masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Softmax over the tiles of (bags, tiles, heads) scores."""
    if mask is not None:
        scores = scores.masked_fill(~mask[..., None], -torch.inf)
    return scores.mT.softmax(-1)


class Layer(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        # Start as nn.MultiheadAttention does: Xavier over the three stacked matrices, and no biases.
        for linear in self.query, self.key, self.value:
            nn.init.xavier_uniform_(linear.weight, gain=0.5**0.5)
        for linear in self.query, self.key, self.value, self.out:
            nn.init.zeros_(linear.bias)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        tokens = tokens + self.out(self.attend(self.norm(tokens), mask))
        return tokens + self.mlp(tokens)

    def attend(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (f(tokens).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        if q.is_cuda and not q.requires_grad and torch.get_float32_matmul_precision() == "high":
            q, k, v = q.half(), k.half(), v.half()  # as many digits as TF32, and it has the fast kernels
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=None if mask is None else mask[:, None, None])
        return mixed.transpose(1, 2).flatten(2).to(tokens.dtype)

    def first_token(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """Compute only the first token's output, `forward(...)[:, 0]`, for a thirtieth of the work.

        With one query, the key matrix can be applied to the query and the value matrix to the pooled tokens, so
        neither is applied to every token. The key bias shifts all scores alike, and the softmax cancels it.
        """
        normed = self.norm(tokens)
        first = tokens[:, 0]
        query = self.query(self.norm(first)).unflatten(1, (HEADS, -1))
        key, value = (linear.weight.unflatten(0, (HEADS, -1)) for linear in (self.key, self.value))
        probes = torch.einsum("bhk,hkw->bwh", query * query.shape[-1] ** -0.5, key)
        pooled = masked_softmax(normed @ probes, mask) @ normed
        first = first + self.out(torch.einsum("bhw,hkw->bhk", pooled, value).flatten(1) + self.value.bias)
        return first + self.mlp(first)


class Transformer(nn.Module):
    """Two layers over a class token and the tiles, without positions (Neidlinger et al., arXiv:2408.15823)."""

    def __init__(self, shape: Architecture, dim: int) -> None:
        super().__init__()
        self.width = shape.width
        self.embed = nn.Sequential(nn.Linear(dim, shape.width), nn.GELU())
        self.token = nn.Parameter(torch.randn(shape.width))
        self.first = Layer(shape.width)
        self.last = Layer(shape.width)
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, tiles: Tensor, mask: Tensor | None) -> Tensor:
        tokens = torch.cat([self.token.expand(len(tiles), 1, -1), tiles], 1)
        mask = None if mask is None else F.pad(mask, (1, 0), value=True)
        return self.norm(self.last.first_token(self.first(tokens, mask), mask))


class Abmil(nn.Module):
    """Attention pooling, plain or gated (Ilse et al., arXiv:1802.04712)."""

    def __init__(self, shape: Architecture, dim: int) -> None:
        super().__init__()
        self.width = shape.width
        activation = nn.ReLU() if shape.relu else nn.Identity()
        self.embed = nn.Sequential(nn.Linear(dim, shape.width), activation, nn.Dropout(shape.dropout))
        self.hidden = nn.Linear(shape.width, shape.attention_width)
        self.gate = nn.Linear(shape.width, shape.attention_width) if shape.gated else None
        self.score = nn.Linear(shape.attention_width, 1)

    def attention(self, tiles: Tensor, mask: Tensor | None) -> Tensor:
        hidden = self.hidden(tiles).tanh()
        return masked_softmax(self.score(hidden if self.gate is None else hidden * self.gate(tiles).sigmoid()), mask)

    def forward(self, tiles: Tensor, mask: Tensor | None) -> Tensor:
        return (self.attention(tiles, mask) @ tiles)[:, 0]


class Mean(nn.Module):
    """The mean tile: the baseline that attention has to beat."""

    def __init__(self, shape: Architecture, dim: int) -> None:
        super().__init__()
        self.width = dim
        self.embed = nn.Identity()

    def forward(self, tiles: Tensor, mask: Tensor | None) -> Tensor:
        return tiles.mean(1) if mask is None else (tiles * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


POOLS: dict[str, type[Transformer | Abmil | Mean]] = {"transformer": Transformer, "abmil": Abmil, "mean": Mean}


class Aggregator(nn.Module):
    """Standardise, embed each tile, pool, and apply the head. Outputs are (bags, outputs): logits, or a value."""

    centre: Tensor
    gain: Tensor
    offset: Tensor
    spread: Tensor

    def __init__(self, shape: Architecture, dim: int, outputs: int) -> None:
        super().__init__()
        self.pool = POOLS[shape.kind](shape, dim)
        self.one_logit = shape.one_logit and outputs == 2
        widths = self.pool.width, *shape.head_widths
        self.neck = nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))
        self.head = nn.Linear(widths[-1], 1 if self.one_logit else outputs)
        # The scales of inputs and outputs are saved with the weights. The trainer sets them.
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("gain", torch.ones(dim))
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))

    def embed(self, vectors: Tensor) -> Tensor:
        parts = [self.pool.embed((part - self.centre).mul_(self.gain)) for part in vectors.split(CHUNK, 1)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def forward(self, vectors: Tensor, mask: Tensor | None = None) -> Tensor:
        outputs = self.head(self.neck(self.pool(self.embed(vectors), mask))).float() * self.spread + self.offset
        return F.pad(outputs, (1, 0)) if self.one_logit else outputs
