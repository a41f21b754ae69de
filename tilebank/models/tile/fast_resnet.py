"""A timm ResNet for a CPU: a convolution, its batch norm, its ReLU and the shortcut's sum are one oneDNN call."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from tilebank.models.devices import has_onednn
from tilebank.models.tile.networks import TileNetwork


def is_plain_resnet(body: nn.Module) -> bool:
    """Whether a network is timm's ResNet or ResNeXt, or its first stages, with nothing added to it."""
    from timm.models import ResNet
    from timm.models._features import FeatureListNet

    if type(body) not in (ResNet, FeatureListNet) or not hasattr(body, "layer1"):
        return False
    conv, norm, activation = (getattr(body, name, None) for name in ("conv1", "bn1", "act1"))
    plain_stem = _can_fold(conv, norm) and type(activation) is nn.ReLU
    return plain_stem and all(_is_plain(block) for stage in _stages(body) for block in stage.children())


def lean_resnet_parts(network: TileNetwork, device: torch.device, precision: str) -> dict[nn.Module, nn.Module]:
    """The fast replacement of each part of a ResNet on a CPU.

    The stem and the first stage stay in float32: they cause most of bfloat16's error, in a fifth of the work.
    """
    body = network.body
    if device.type != "cpu" or precision not in ("float32", "bfloat16") or not (has_onednn() and is_plain_resnet(body)):
        return {}
    first, *later = _stages(body)
    parts: dict[nn.Module, nn.Module] = {
        body.conv1: FoldedConv(body.conv1, body.bn1, torch.float32),
        body.bn1: nn.Identity(),
        body.act1: nn.Identity(),
        first: LeanStage(first, torch.float32),
    }
    return parts | {stage: LeanStage(stage, getattr(torch, precision)) for stage in later}


def _stages(body: nn.Module) -> list[nn.Module]:
    return [stage for name, stage in body.named_children() if name.startswith("layer")]


def _can_fold(conv: Any, norm: Any) -> bool:
    usual = type(conv) is nn.Conv2d and conv.padding_mode == "zeros"
    return usual and type(norm) is nn.BatchNorm2d and norm.track_running_stats


def _is_plain(block: Any) -> bool:
    """Whether a block has only convolutions with batch norms and ReLUs, and at most one more on its shortcut."""
    from timm.models.resnet import BasicBlock, Bottleneck

    if type(block) not in (BasicBlock, Bottleneck):
        return False
    layers = _layers(block)
    if len(layers) % 3 or any(type(activation) is not nn.ReLU for activation in layers[2::3]):
        return False
    plain_shortcut = block.downsample is None or (len(block.downsample) == 2 and _can_fold(*block.downsample))
    return plain_shortcut and all(map(_can_fold, layers[::3], layers[1::3]))


def _layers(block: Any) -> list[Any]:
    return [part for part in block.children() if part is not block.downsample and type(part) is not nn.Identity]


class FoldedConv(nn.Module):
    """A convolution and its batch norm, followed by a ReLU unless `relu` is off."""

    def __init__(self, conv: Any, norm: Any, dtype: torch.dtype, relu: bool = True) -> None:
        super().__init__()
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        self.geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        self.activation = "relu" if relu else "none"
        self.weight = weight.detach().to(dtype, memory_format=torch.channels_last)
        self.bias = bias.detach().to(dtype)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """A shortcut is added before the ReLU, and is overwritten with the result."""
        onednn = torch.ops.mkldnn
        if not self.weight.is_mkldnn:  # the best layout depends on the input's size
            self.weight = onednn._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
        layer = (x, self.weight, self.bias, *self.geometry)
        if shortcut is None:
            return onednn._convolution_pointwise(*layer, self.activation, [], None)
        return onednn._convolution_pointwise_.binary(shortcut, *layer, "add", None, self.activation, [], None)


class LeanStage(nn.Module):
    """Residual blocks that compute in `dtype`, between a float32 input and output."""

    def __init__(self, blocks: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.blocks: list[tuple[list[FoldedConv], nn.Module]] = []
        for block in blocks:
            layers = _layers(block)
            branch = [FoldedConv(conv, norm, dtype) for conv, norm in zip(layers[::3], layers[1::3], strict=True)]
            down = block.downsample
            self.blocks.append((branch, FoldedConv(down[0], down[1], dtype, relu=False) if down else nn.Identity()))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype, memory_format=torch.channels_last)
        for (*inner, last), shortcut in self.blocks:
            hidden = x
            for conv in inner:
                hidden = conv(hidden)
            x = last(hidden, shortcut(x))
        return x.float()
