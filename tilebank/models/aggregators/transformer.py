"""The benchmark paper's transformer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tilebank.models.aggregators.pool import Pool, masked_softmax
from tilebank.models.architecture import HEADS, Architecture


class Layer(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        # Start as nn.MultiheadAttention does: Xavier over the three stacked matrices, and no biases.
        for linear in self.query, self.key, self.value:
            nn.init.xavier_uniform_(linear.weight, gain=0.5**0.5)
        for linear in self.query, self.key, self.value, self.out:
            nn.init.zeros_(linear.bias)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        tokens = tokens + self.dropout(self.out(self.attend(self.norm(tokens), mask)))
        return tokens + self.dropout(self.mlp(tokens))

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
        mixed = torch.einsum("bhw,hkw->bhk", pooled, value).flatten(1) + self.value.bias
        first = first + self.dropout(self.out(mixed))
        return first + self.dropout(self.mlp(first))


class Transformer(Pool):
    """Two layers over a class token and the tiles, without positions (Neidlinger et al., arXiv:2408.15823)."""

    def __init__(self, shape: Architecture, dim: int, outputs: int) -> None:
        super().__init__(shape, dim, outputs)
        self.width = shape.width
        self.embed = nn.Sequential(nn.Linear(dim, shape.width), nn.GELU())
        self.token = nn.Parameter(torch.randn(shape.width))
        self.first = Layer(shape.width, shape.dropout)
        self.last = Layer(shape.width, shape.dropout)
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, tiles: Tensor, mask: Tensor | None) -> Tensor:
        tokens = torch.cat([self.token.expand(len(tiles), 1, -1), tiles], 1)
        mask = None if mask is None else F.pad(mask, (1, 0), value=True)
        return self.norm(self.last.first_token(self.first(tokens, mask), mask))
