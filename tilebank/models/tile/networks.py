"""A tile encoder as one module, and the parts that timm and transformers lack."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilebank.errors import EncoderError
from tilebank.models.encoder import MEAN_TOKEN, Encoder


class TileNetwork(nn.Module):
    """Turns uint8 NHWC tiles into vectors. With `mean_token`, each is followed by its tile's mean patch token."""

    scale: Tensor
    shift: Tensor

    def __init__(self, encoder: Encoder, body: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.body = body
        self.mean_token = False
        self.dtype = torch.float32  # of the body
        given = encoder.prefix_tokens
        self.prefix = getattr(body, "num_prefix_tokens", None) if given is None else given
        mean, std = (torch.tensor(v, dtype=torch.float32).view(3, 1, 1) for v in (encoder.mean, encoder.std))
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("shift", -mean / std)

    def prepare(self, tiles: Tensor) -> Tensor:
        """Resize the short side, crop the centre and normalise."""
        images = tiles.permute(0, 3, 1, 2)
        encoder = self.encoder
        short = min(images.shape[2:])
        crop = encoder.input_px or short
        resize = encoder.resize_px or crop
        if short != resize:
            size = [edge * resize // short for edge in images.shape[2:]]
            images = functional.interpolate(images.float(), size, mode=encoder.interpolation, antialias=True)
            images = images.clamp_(0, 255)
        top, left = (round((edge - crop) / 2) for edge in images.shape[2:])
        images = images[:, :, top : top + crop, left : left + crop]
        if encoder.build or encoder.remote_code:  # other people's code may `view` it
            return images.to(torch.float32, memory_format=torch.contiguous_format).mul_(self.scale).add_(self.shift)
        # A row at a time, since a CPU is slow to broadcast over three values. The result stays channels-last.
        scale, shift = self.scale.view(3).repeat(crop), self.shift.view(3).repeat(crop)
        rows = images.permute(0, 2, 3, 1).flatten(2).float().mul_(scale).add_(shift)
        return rows.unflatten(2, (crop, 3)).permute(0, 3, 1, 2)

    def features(self, tiles: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tiles' vectors and, from a transformer, all their tokens."""
        images = self.prepare(tiles).to(self.dtype)
        if hasattr(self.body, "forward_head") and _is_timms(type(self.body)):
            tokens = self.body.forward_features(images)
            vector = self.body.forward_head(tokens)
        else:
            vector = tokens = self.body(images)
        if isinstance(vector, tuple):
            vector, tokens = vector
        elif isinstance(vector, list):  # timm's features_only
            vector = tokens = vector[-1]
        if vector.ndim == 3 and self.prefix is None:
            raise EncoderError(f"{self.encoder.name} returns tokens. Set prefix_tokens: its class token and registers.")
        if vector.ndim == 3:
            vector = vector[:, 0] if self.prefix else vector.float().mean(1)
        elif vector.ndim == 4:
            vector = vector.float().mean((2, 3))
        return vector.float(), tokens if tokens.ndim == 3 and self.prefix is not None else None

    def describe(self) -> list[tuple[str, int]]:
        """The pooling and width of each output, found by encoding one tile."""
        size = self.encoder.input_px or 224
        try:
            with torch.no_grad():
                vector, tokens = self.features(torch.full((1, size, size, 3), 128, dtype=torch.uint8))
            _, dim = vector.shape
        except (RuntimeError, AssertionError, ValueError, TypeError, AttributeError, KeyError) as error:
            raise EncoderError(
                f"{self.encoder.name} must turn (n, 3, {size}, {size}) images into a tensor of vectors, tokens or"
                f" feature maps, but failed with {error!r}. Check its record."
            ) from error
        if tokens is None:
            return [("the network's own", dim)]
        first = "class token" if torch.equal(vector, tokens[:, 0]) else "the network's own"
        return [(first, dim), (f"{MEAN_TOKEN}, after {self.prefix} others", tokens.shape[2])]

    def forward(self, tiles: Tensor) -> Tensor:
        vector, tokens = self.features(tiles)
        if self.mean_token and tokens is not None:
            vector = torch.cat([vector, tokens[:, self.prefix :].mean(1, dtype=torch.float32)], 1)
        return vector


def _is_timms(kind: Any) -> bool:
    """Whether `forward` is timm's own, which is forward_features and then forward_head."""
    return bool(kind.forward.__module__.startswith("timm."))


class ConvStem(nn.Module):
    """CTransPath's patch embedding: two strided convolutions where Swin has one."""

    def __init__(self, img_size: tuple[int, int], embed_dim: int, norm_layer: Any, **_: Any) -> None:
        super().__init__()
        self.grid_size = (img_size[0] // 4, img_size[1] // 4)
        layers: list[nn.Module] = []
        for inner, outer in ((3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)):
            layers += [nn.Conv2d(inner, outer, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(outer), nn.ReLU()]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = norm_layer(embed_dim)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.proj(images).permute(0, 2, 3, 1))


class AttentionPooled(nn.Module):
    """CONCH: a ViT at any input size, pooled by one learned query."""

    num_prefix_tokens = 1

    def __init__(self, trunk: Any, dim: int, second_version: bool) -> None:
        super().__init__()
        width = trunk.num_features
        self.second_version = second_version
        self.trunk = trunk
        self.query = nn.Parameter(torch.zeros(1, dim))
        self.ln_q, self.ln_k, self.ln_contrast = nn.LayerNorm(dim), nn.LayerNorm(width), nn.LayerNorm(dim)
        self.pool = nn.MultiheadAttention(dim, 8, bias=not second_version, kdim=width, vdim=width, batch_first=True)

    def positions(self, edge: int) -> Tensor:
        """The position embeddings, resampled as each version does upstream; timm's way gives other vectors."""
        stored = self.trunk.pos_embed
        grid = stored[:, 1:].float().unflatten(1, self.trunk.patch_embed.grid_size).permute(0, 3, 1, 2)
        grid = functional.interpolate(grid, 14 if self.second_version else edge, mode="bilinear")
        if grid.shape[-1] != edge:
            grid = functional.interpolate(grid, scale_factor=(edge + 0.1) / 14, mode="bicubic")
        return torch.cat([stored[:, :1], grid.flatten(2).mT.to(stored.dtype)], 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        trunk = self.trunk
        patches = self.trunk.patch_embed(images)
        positions = self.positions(patches.shape[1])
        tokens = torch.cat([trunk.cls_token.expand(len(images), -1, -1), patches.flatten(1, 2)], 1) + positions
        tokens = trunk.norm(trunk.blocks(tokens))
        query = self.ln_q(self.query).expand(len(images), -1, -1)
        keys = self.ln_k(tokens)
        return self.ln_contrast(self.pool(query, keys, keys, need_weights=False)[0][:, 0]), tokens


class Projected(nn.Module):
    """KEEP: a ViT's class token through an MLP, at unit length."""

    num_prefix_tokens = 1

    def __init__(self, trunk: Any, dim: int) -> None:
        super().__init__()
        self.visual = trunk
        self.visual_head = nn.Sequential(nn.Linear(trunk.num_features, dim), nn.GELU(), nn.Linear(dim, dim))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.visual.forward_features(images)
        return functional.normalize(self.visual_head(tokens[:, 0]), dim=-1), tokens


class Transformers(nn.Module):
    """A transformers vision model, giving its projected or pooled vector where it has one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        names = ("cls_token", "register_tokens", "distillation_token")
        tokens = [tensor.shape[-2] for name, tensor in model.named_parameters() if name.endswith(names)]
        self.num_prefix_tokens = sum(tokens) or None
        if "pixel_values" not in inspect.signature(model.forward).parameters:
            raise EncoderError(f"{type(model).__name__} takes no images. Name a vision model.")

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        result = self.model(pixel_values=images)
        tokens = result["last_hidden_state"]
        return result.get("image_embeds", result.get("pooler_output", tokens)), tokens
