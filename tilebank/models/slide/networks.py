"""The slide encoders' networks, on plain torch.

Each takes one slide's (n, dim) tile vectors and their (n, 2) positions in tile edges, x then y. It returns the slide
vector and its encoded tiles or latents, if it has any.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilebank.models import weights
from tilebank.models.encoder import SlideEncoder
from tilebank.models.tile.loaders import fill

Encoding = tuple[Tensor, Tensor | None]
SCORES_AT_ONCE = 1 << 24  # bounds attention's memory on any slide


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Callable[[slice], Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Attention over (..., tokens, width), and the log of each query's softmax denominator."""
    step = max(1, SCORES_AT_ONCE // k[..., 0].numel())
    values, totals = [], []
    for rows in (slice(start, start + step) for start in range(0, q.shape[-2], step)):
        scores = q[..., rows, :] * q.shape[-1] ** -0.5 @ k.mT
        if bias:
            scores.add_(bias(rows))
        largest = scores.amax(-1, keepdim=True)
        total = scores.sub_(largest).exp_().sum(-1, keepdim=True)
        values.append(scores @ v / total)
        totals.append(largest + total.log())
    return torch.cat(values, -2), torch.cat(totals, -2)


def _dilate(x: Tensor, segment: int, ratio: int) -> Tensor:
    """Every `ratio`-th token of each segment: (n, heads, width) to (segments, ratio, heads / ratio, m, width).

    Each group of heads starts at its own offset. The zeros that pad a segment are attended to, as they are upstream.
    """
    x = functional.pad(x, (0, 0, 0, 0, 0, -len(x) % segment)).unflatten(0, (-1, segment))
    x = functional.pad(x, (0, 0, 0, 0, 0, -segment % ratio)).unflatten(2, (ratio, -1))
    return torch.stack([x[:, offset::ratio, offset] for offset in range(ratio)], 1).transpose(2, 3)


def _undilate(x: Tensor, segment: int, tokens: int, gap: float) -> Tensor:
    """The inverse of `_dilate`, with `gap` where a head skipped a token."""
    segments, ratio, heads, length, width = x.shape
    dense = x.new_full((segments, length * ratio, ratio, heads, width), gap)
    for offset in range(ratio):
        dense[:, offset::ratio, offset] = x[:, offset].transpose(1, 2)
    return dense[:, :segment].reshape(-1, ratio * heads, width)[:tokens]


class DilatedLayer(nn.Module):
    """A layer of LongNet: attention within segments of several lengths, each at its own dilation."""

    HEADS = 16
    BRANCHES = ((1024, 1), (5792, 2), (32768, 4), (185363, 8), (1048576, 16))  # segment, dilation

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.self_attn_layer_norm, self.inner_attn_ln, self.final_layer_norm = (nn.LayerNorm(width) for _ in range(3))
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.ffn_layernorm = nn.LayerNorm(4 * width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.self_attn_layer_norm(x)
        qkv = [linear(normed).unflatten(1, (self.HEADS, -1)) for linear in (self.q_proj, self.k_proj, self.v_proj)]
        values, totals = [], []
        for longest, ratio in self.BRANCHES:
            segment = min(longest, len(x))
            q, k, v = (_dilate(part, segment, ratio) for part in qkv)
            value, total = map(torch.stack, zip(*map(attend, q, k, v), strict=True))
            values.append(_undilate(value, segment, len(x), 0))
            totals.append(_undilate(total, segment, len(x), -torch.inf))
        mixed = torch.stack(values).mul_(torch.stack(totals).softmax(0)).sum(0)
        x = x + self.out_proj(self.inner_attn_ln(mixed.flatten(1)))
        return x + self.fc2(self.ffn_layernorm(functional.gelu(self.fc1(self.final_layer_norm(x)))))


class LongNet(nn.Module):
    """Prov-GigaPath's slide encoder. It averages its tiles, since its class token was not pretrained."""

    def __init__(self, tile_dim: int = 1536, width: int = 768, depth: int = 12) -> None:
        super().__init__()
        self.proj = nn.Linear(tile_dim, width)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.layers = nn.Sequential(*(DilatedLayer(width) for _ in range(depth)))
        self.layer_norm = nn.LayerNorm(width)
        self.norm = nn.LayerNorm(width, eps=1e-6)

    def forward(self, vectors: Tensor, positions: Tensor) -> Encoding:
        quarter = self.proj.out_features // 4
        angles = positions.flip(1).floor()[:, :, None] / 10000 ** (torch.arange(quarter).to(positions) / quarter)
        tiles = self.proj(vectors) + torch.cat([angles.sin(), angles.cos()], 2).flatten(1)
        tiles = self.layer_norm(self.layers(torch.cat([self.cls_token[0], tiles])))[1:]
        return self.norm(tiles.mean(0)), tiles


class GatedScore(nn.Module):
    """A gated attention score for each tile."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.a, self.b, self.c = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.c(self.a(x).tanh() * self.b(x).sigmoid())[:, 0]


class Madeleine(nn.Module):
    """MADELEINE's slide encoder: gated attention pooling with several heads."""

    def __init__(self, width: int = 512, heads: int = 4) -> None:
        super().__init__()
        self.pre_attn = nn.Sequential()
        for outer in (width, width, heads * width):
            self.pre_attn += nn.Sequential(nn.Linear(width, outer), nn.LayerNorm(outer), nn.GELU(), nn.Identity())
        self.attn = nn.ModuleList(GatedScore(width, width) for _ in range(heads))
        self.projector = nn.Linear(heads * width, width)

    def forward(self, vectors: Tensor, positions: Tensor) -> Encoding:
        tiles = self.pre_attn(vectors)
        heads = tiles.unflatten(1, (-1, len(self.attn))).unbind(2)
        pooled = [score(head).softmax(0) @ head for score, head in zip(self.attn, heads, strict=True)]
        return self.projector(torch.stack(pooled, 1).flatten()), tiles


class Chief(nn.Module):
    """CHIEF's slide encoder: the tile vectors, weighted by gated attention."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(768, 512)
        self.score = GatedScore(512, 256)

    def forward(self, vectors: Tensor, positions: Tensor) -> Encoding:
        tiles = self.hidden(vectors).relu()
        return self.score(tiles).softmax(0) @ vectors, tiles


class Eagle(Chief):
    """The second model's mean over the 25 tiles that CHIEF scores highest by the first."""

    def choose(self, vectors: Tensor) -> Tensor:
        return self.score(self.hidden(vectors[:, :768]).relu()).topk(min(25, len(vectors))).indices

    def forward(self, vectors: Tensor, positions: Tensor) -> Encoding:
        return vectors[self.choose(vectors), 768:].mean(0), None


class GatedFeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.net = nn.ModuleDict({"0": nn.Linear(width, 2 * width), "2": nn.Linear(width, width)})

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.net["0"](self.norm(x)).chunk(2, -1)
        return x + self.net["2"](value * functional.gelu(gate))


class Perceiver(nn.Module):
    """PRISM's image half: latents read the tiles `rounds` times. The first latent is the slide vector."""

    def __init__(self, tile_dim: int = 2560, width: int = 1280, latents: int = 512, depth: int = 6, rounds: int = 8):
        super().__init__()
        self.rounds = rounds
        self.latents = nn.Parameter(torch.zeros(1 + latents, width))
        self.cls_norm = nn.LayerNorm(width)
        self.img_norm = nn.LayerNorm(width)
        self.cross: Any = nn.ModuleList()  # the first round has its own, and the others share one
        for _ in range(2):
            shapes = {"to_q": (width, width), "to_kv": (tile_dim, 2 * width), "to_out": (width, width)}
            linears = {name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
            self.cross.append(nn.ModuleDict({"x_norm": nn.LayerNorm(width), "ff": GatedFeedForward(width), **linears}))
        self.blocks: Any = nn.ModuleList()
        for _ in range(depth):
            mha = nn.MultiheadAttention(width, 8, bias=False)
            self.blocks.append(nn.ModuleDict({"norm": nn.LayerNorm(width), "mha": mha, "ff": GatedFeedForward(width)}))

    def forward(self, vectors: Tensor, positions: Tensor) -> Encoding:
        x: Tensor = self.latents
        for turn in range(self.rounds):
            if turn < len(self.cross):
                cross = self.cross[turn]
                keys, values = cross.to_kv(vectors).chunk(2, -1)
            x = cross.ff(x + cross.to_out(attend(cross.to_q(cross.x_norm(x)), keys, values)[0]))
            for block in self.blocks:
                normed = block.norm(x)
                x = block.ff(x + block.mha(normed, normed, normed, need_weights=False)[0])
        return self.cls_norm(x[0]), self.img_norm(x[1:])


class QueryPool(nn.Module):
    """Pools tokens by attention from learned queries."""

    def __init__(self, width: int, queries: int, heads: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(queries, width))
        self.attn = nn.MultiheadAttention(width, heads)
        self.ln_q, self.ln_k = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        keys = self.ln_k(tokens)
        return self.attn(self.ln_q(self.query), keys, keys, need_weights=False)[0]


class Titan(nn.Module):
    """A ViT over tiles whose attention falls off with distance (ALiBi). Its arguments are those of its config.json."""

    # ALiBi's slopes for 12 heads: those for 8, then every other one of those for 16.
    SLOPES = tuple(2.0**-power for power in (1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5))

    def __init__(self, attentional_pool: str, embed_dim: int = 768, depth: int = 6, **config: Any) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        self.cascade = attentional_pool == "cascade"
        heads = config.get("attn_pooler_heads", 8)
        self.patch_embed = nn.Sequential(nn.Linear(768, embed_dim), nn.GELU())
        self.cls_token = nn.Parameter(torch.zeros(1, 1, embed_dim))
        self.norm = nn.LayerNorm(embed_dim, eps=1e-6)
        options = {"qkv_bias": True, "norm_layer": lambda width, **_: nn.LayerNorm(width, eps=1e-6)}
        self.blocks: Any = nn.ModuleList(Block(embed_dim, len(self.SLOPES), **options) for _ in range(depth))
        self.attn_pool = QueryPool(embed_dim, config.get("attn_pooler_queries", 128), heads)
        self.attn_pool_contrastive = QueryPool(embed_dim, 1, heads)

    def forward(self, vectors: Tensor, positions: Tensor) -> Encoding:
        cells = functional.pad((positions - positions.amin(0) + 1e-3).floor(), (0, 0, 1, 0))
        slopes = -vectors.new_tensor(self.SLOPES)[:, None, None]

        def bias(rows: slice) -> Tensor:
            distances = torch.hypot(*(axis[rows, None] - axis for axis in cells.T))
            distances[:, 0] = 0  # the class token is near every tile
            if rows.start == 0:
                distances[0] = 0
            return slopes * distances

        x = torch.cat([self.cls_token[0], self.patch_embed(vectors)])
        for block in self.blocks:
            q, k, v = block.attn.qkv(block.norm1(x)).unflatten(1, (3, len(slopes), -1)).permute(1, 2, 0, 3).contiguous()
            x = x + block.attn.proj(attend(q, k, v, bias)[0].transpose(0, 1).flatten(1))
            x = x + block.mlp(block.norm2(x))
        x = self.norm(x)
        return self.attn_pool_contrastive(self.attn_pool(x) if self.cascade else x)[0], None


NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "longnet": LongNet,
    "madeleine": Madeleine,
    "perceiver": Perceiver,
    "chief": Chief,
    "eagle": Eagle,
    "titan": Titan,
}


def _load(record: SlideEncoder, state: dict[str, Tensor]) -> nn.Module:
    with torch.device("meta"):
        network = NETWORKS[record.loader](**{**weights.config(record).get("vision_config", {}), **record.arguments})
    return fill(record, network, state)


LOADERS = dict.fromkeys(NETWORKS, _load)
