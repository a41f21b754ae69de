"""A timm Swin for a CPU, such as CTransPath. Its linear layers are most of its time, so only they are replaced."""

import torch
from torch import Tensor, nn

from tilebank.models.devices import has_onednn
from tilebank.models.tile.networks import TileNetwork
from tilebank.models.tile.products import PackedProduct


def is_swin(body: nn.Module) -> bool:
    from timm.models import SwinTransformer

    return type(body) is SwinTransformer


def lean_swin_parts(network: TileNetwork, device: torch.device, precision: str) -> dict[nn.Module, nn.Module]:
    """The fast replacement of each linear layer of a Swin on a CPU. All else stays in float32."""
    body = network.body
    if device.type != "cpu" or precision not in ("float32", "bfloat16") or not (has_onednn() and is_swin(body)):
        return {}
    dtype = getattr(torch, precision)
    parts: dict[nn.Module, nn.Module] = {}
    for stage in body.layers:
        if merging := getattr(stage.downsample, "reduction", None):
            parts[merging] = PackedLayers([merging], torch.float32)
        for block in stage.blocks:
            parts |= {layer: PackedLayers([layer], dtype) for layer in (block.attn.qkv, block.attn.proj)}
            parts[block.mlp] = PackedLayers([block.mlp.fc1, block.mlp.fc2], dtype)
    return parts


class PackedLayers(nn.Module):
    """Linear layers with GELUs between them, which compute in `dtype` and give float32."""

    def __init__(self, layers: list[nn.Linear], dtype: torch.dtype) -> None:
        super().__init__()
        self.products = [PackedProduct(layer.weight, layer.bias, dtype) for layer in layers]

    def forward(self, x: Tensor) -> Tensor:
        for product in self.products[:-1]:
            x = product(x, gelu=True)
        return self.products[-1](x).float()
