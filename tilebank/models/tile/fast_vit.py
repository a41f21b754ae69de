"""The blocks of a plain timm ViT, rearranged for inference so that little but matrix products is left."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ALIGNMENT = 64  # tensor cores are slower on other widths, such as Virchow's 3416
PLAIN_PARTS = {"norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.act", "mlp.fc2"}


def plain_vits(network: nn.Module) -> list[Any]:
    """The timm ViTs in a network whose blocks `LeanBlocks` can replace."""
    from timm.layers import GluMlp, Mlp
    from timm.models.vision_transformer import Attention, Block, VisionTransformer

    def is_plain(block: Any) -> bool:
        leaves = {name: part for name, part in block.named_modules() if not list(part.children())}
        parts = {name for name, part in leaves.items() if not isinstance(part, nn.Identity | nn.Dropout)}
        if type(block) is not Block or parts - {"ls1", "ls2"} != PLAIN_PARTS:
            return False
        mlp = block.mlp
        gelu = type(mlp) is Mlp and type(mlp.act) is nn.GELU and mlp.act.approximate == "none"
        swiglu = type(mlp) is GluMlp and type(mlp.act) is nn.SiLU and not mlp.gate_last
        usual = type(block.attn) is Attention and isinstance(block.norm1, nn.LayerNorm)
        return usual and (gelu or swiglu) and all(leaves[name].bias is not None for name in PLAIN_PARTS - {"mlp.act"})

    vits: list[Any] = [module for module in network.modules() if type(module) is VisionTransformer]
    return [vit for vit in vits if all(map(is_plain, vit.blocks))]


def _norm(x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(x + offset, weight.shape, weight, bias, eps)


def _swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return functional.silu(gate) * value


class LeanBlocks(nn.Module):
    """A ViT's blocks for fast inference. Layer scales are folded into the weights.

    Each branch's last product adds straight into the residual stream. That leaves out the branch's bias, so the sum
    of those so far is added wherever the stream is read.
    With `class_only`, the last block computes the class token alone.
    """

    def __init__(self, blocks: Any, device: torch.device, dtype: torch.dtype, class_only: bool) -> None:
        super().__init__()
        self.class_only = class_only
        self.heads = blocks[0].attn.num_heads
        self.eps = blocks[0].norm1.eps
        self.gated = isinstance(blocks[0].mlp.act, nn.SiLU)
        self.norm: Callable[..., Tensor] = _norm
        self.swiglu: Callable[..., Tensor] = _swiglu
        self.compiled_calls = 0
        self.branches: list[list[Tensor]] = []  # attention and MLP in turn
        offset = torch.zeros_like(blocks[0].norm1.bias)
        for block in blocks:
            for norm, first, last, scale in (
                (block.norm1, block.attn.qkv, block.attn.proj, block.ls1),
                (block.norm2, block.mlp.fc1, block.mlp.fc2, block.ls2),
            ):
                gamma = getattr(scale, "gamma", torch.ones(1))
                weight = first.weight.to(device)
                bias = first.bias
                out = last.weight.to(device) * gamma.to(device)[:, None]
                if last is block.mlp.fc2 and (gap := -last.in_features % ALIGNMENT):
                    weight = functional.pad(weight.unflatten(0, (-1, last.in_features)), (0, 0, 0, gap)).flatten(0, 1)
                    bias = functional.pad(bias.view(-1, last.in_features), (0, gap)).flatten()
                    out = functional.pad(out, (0, gap))
                tensors = (offset, norm.weight, norm.bias, weight, bias, out)
                self.branches.append([tensor.detach().to(device, dtype, copy=True) for tensor in tensors])
                offset = offset + gamma * last.bias
        self.offset = offset.to(device, dtype)

    def compile_kernels(self) -> None:
        """Compile the norm and the activation. That takes seconds, and serves any batch size."""

        def compiled(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
            fast = torch.compile(kernel, dynamic=False, options={"coordinate_descent_tuning": True})

            def run(x: Tensor, *others: Any) -> Tensor:
                if len(x) < 4096:
                    return kernel(x, *others)
                self.compiled_calls += 1
                torch._dynamo.mark_dynamic(x, 0)
                return fast(x, *others)

            return run

        self.norm, self.swiglu = compiled(_norm), compiled(_swiglu)

    def forward(self, tokens: Tensor) -> Tensor:
        tiles, length, width = tokens.shape
        x = tokens.reshape(-1, width).clone()
        for index, (offset, gain, shift, weight, bias, out) in enumerate(self.branches):
            normed = self.norm(x, offset, gain, shift, self.eps)
            if index % 2 == 0:
                qkv = functional.linear(normed, weight, bias).view(tiles, length, 3, self.heads, -1)
                q, k, v = qkv.permute(2, 0, 3, 1, 4)
                if self.class_only and index == len(self.branches) - 2:
                    q, x = q[:, :, :1], x[::length].contiguous()
                hidden = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(x), -1)
            elif self.gated:
                hidden = self.swiglu(functional.linear(normed, weight, bias))
            elif x.is_cuda and x.dtype == torch.float16:  # cuBLAS's GELU is as exact as float16 is
                hidden = torch._addmm_activation(bias, normed, weight.T, use_gelu=True)
            else:
                hidden = functional.gelu(functional.linear(normed, weight, bias))
            x.addmm_(hidden, out.T)
        return (x + self.offset).view(tiles, -1, width)


class PatchProduct(nn.Module):
    """A patch embedding as the matrix product that it is; cuDNN is slow on three channels."""

    def __init__(self, conv: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.size = conv.kernel_size
        self.weight = conv.weight.permute(0, 2, 3, 1).flatten(1).to(device, dtype, copy=True)
        self.gap = -self.weight.shape[1] % 8
        self.weight = functional.pad(self.weight, (0, self.gap))
        self.bias = None if conv.bias is None else conv.bias.to(device, dtype, copy=True)

    def forward(self, images: Tensor) -> Tensor:
        high, wide = self.size
        patches = images.unfold(2, high, high).unfold(3, wide, wide).permute(0, 2, 3, 4, 5, 1).flatten(3)
        return functional.linear(functional.pad(patches, (0, self.gap)), self.weight, self.bias).permute(0, 3, 1, 2)
