"""A ViT rearranged for inference, so that little but matrix products is left. One form serves all precisions."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilebank.models.tile.networks import TileNetwork, Transformers
from tilebank.models.tile.products import half_type, mean_token, product_of
from tilebank.models.tile.vit_layers import Branch, block_lists

ALIGNMENT = 64  # tensor cores are slower on other widths, such as Virchow's 3416
SCORES_BYTES = 1 << 20  # of attention scores at a time for each thread, so that they stay in its cache
HIDDEN_BYTES = 1 << 24  # on a CPU: larger tensors go back to the system, and each of their pages then faults anew
POOLED_BY_CLASS_TOKEN = ("vit", "dinov2", "dinov2_with_registers", "clip_vision_model")


def lean_vit_parts(network: TileNetwork, device: torch.device, precision: str) -> dict[nn.Module, nn.Module]:
    """The fast replacement of each part of a network's ViTs. Any other network has none."""
    body = network.body
    of_transformers = isinstance(body, Transformers)
    lists = block_lists(body)
    has_inner_norms = any(branch.inner_norm for branches in lists.values() for branch in branches)
    if device.type != "cpu" and (of_transformers or has_inner_norms or precision == "bfloat16"):
        return {}  # these were never measured on a GPU
    parts: dict[nn.Module, nn.Module] = {}
    for owner in body.modules():
        if of_transformers and owner in lists:
            class_only = body.model.config.model_type in POOLED_BY_CLASS_TOKEN and network.prefix != 0
            blocks = LeanBlocks(lists[owner], device, precision, class_only and not network.mean_token)
            parts[owner] = nn.ModuleList([blocks])
        elif type(owner).__name__ == "VisionTransformer" and getattr(owner, "blocks", None) in lists:
            class_only = owner is body and owner.global_pool == "token" and not network.mean_token
            parts[owner.blocks] = LeanBlocks(lists[owner.blocks], device, precision, class_only)
    for layer in body.modules() if parts else ():
        if type(layer) is nn.Conv2d and layer.stride == layer.kernel_size and _cuts_patches(layer):
            parts[layer] = PatchProduct(layer, device, "float16" if precision == "float16" else "float32")
    return parts


def _cuts_patches(conv: nn.Conv2d) -> bool:
    return conv.in_channels == 3 and conv.groups == 1 and conv.padding == (0, 0) and conv.dilation == (1, 1)


def _norm(x: Tensor, offset: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(x if offset is None else x + offset, weight.shape, weight, bias, eps)


def _swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return functional.silu(gate).mul_(value)


def _attention(qkv: Tensor, queries: int) -> Tensor:
    """From (tiles, tokens, 3, heads, width) to (tiles, heads, queries, width), for the first so many queries."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(q[:, :, :queries], k, v)


def _attention_in_bfloat16(qkv: Tensor, queries: int) -> Tensor:
    """The same on a CPU, where plain products are over twice as fast as torch's fused attention."""
    tiles, length, _, heads, width = qkv.shape
    # Taking off the mean key changes no weight. Without that, DINOv2's scores are too large for bfloat16.
    keys = qkv[:, :, 1].flatten(2)
    keys.sub_(mean_token(keys, 1)).mul_(width**-0.5 / math.log(2))
    q, k, v = qkv.bfloat16().permute(2, 0, 3, 1, 4).contiguous().flatten(1, 2)
    mixed, totals = q.new_empty(len(q), queries, width), q.new_empty(len(q), queries, 1)
    together = torch.get_num_threads() * max(1, SCORES_BYTES // (2 * queries * length))
    for start in range(0, len(q), together):
        some = slice(start, start + together)
        # Scores are centred, so a softmax need not look for the largest: that halves its time.
        weights = torch.bmm(q[some, :queries], k[some].mT).exp2_()
        torch.sum(weights, 2, keepdim=True, out=totals[some])
        torch.bmm(weights, v[some], out=mixed[some])
    for head in (totals.amax((1, 2)) > 2.0**100).nonzero()[:, 0]:  # unless it nearly overflows
        weights = (q[head, :queries].float() @ k[head].float().T * math.log(2)).softmax(1)
        mixed[head], totals[head] = weights @ v[head].float(), 1
    by_token = torch.empty(tiles, queries, heads, width).transpose(1, 2)
    return by_token.copy_(mixed.view(by_token.shape)).div_(totals.view(tiles, heads, queries, 1).float())


class LeanBranch(nn.Module):
    """A branch with its first layers joined, its layer scale folded into the last, and its hidden width aligned."""

    def __init__(self, branch: Branch, offset: Tensor | None, device: torch.device, precision: str) -> None:
        super().__init__()
        self.step, self.heads, self.eps = branch.step, branch.heads, branch.norm.eps
        weight = torch.cat([layer.weight.to(device) for layer in branch.first])
        bias = torch.cat([_bias(layer) for layer in branch.first])
        out = branch.last.weight.to(device) * branch.scale.to(device)[:, None]
        hidden = branch.last.in_features
        if self.step != "attention" and not branch.inner_norm and (gap := -hidden % ALIGNMENT):
            weight = functional.pad(weight.unflatten(0, (-1, hidden)), (0, 0, 0, gap)).flatten(0, 1)
            bias = functional.pad(bias.view(-1, hidden), (0, gap)).flatten()
            out = functional.pad(out, (0, gap))
        out_bias = branch.scale * _bias(branch.last)
        self.first: Any = product_of(weight, bias, device, precision)
        self.last: Any = product_of(out, out_bias, device, precision)
        self.inner_norm = copy.deepcopy(branch.inner_norm or nn.Identity()).to(device, _stream_type(precision))
        self.next_offset = None
        if not self.last.adds_bias:
            offset = torch.zeros_like(out_bias) if offset is None else offset
            self.next_offset = offset + out_bias
        self.offset, self.gain, self.shift = (
            None if tensor is None else tensor.detach().to(device, _stream_type(precision), copy=True)
            for tensor in (offset, branch.norm.weight, branch.norm.bias)
        )


def _bias(layer: Any) -> Tensor:
    return torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _stream_type(precision: str) -> torch.dtype:
    """Anything coarser than float16 is too coarse for the residual stream."""
    return torch.float16 if precision == "float16" else torch.float32


class LeanBlocks(nn.Module):
    """A ViT's blocks for fast inference.

    Each branch's last product adds straight into the residual stream. Where that leaves out the branch's bias, the sum
    of those so far is added wherever the stream is read.
    With `class_only`, the last block computes the class token alone.
    """

    def __init__(self, branches: list[Branch], device: torch.device, precision: str, class_only: bool) -> None:
        super().__init__()
        self.class_only = class_only
        self.norm: Callable[..., Tensor] = _norm
        self.swiglu: Callable[..., Tensor] = _swiglu
        self.attention: Callable[..., Tensor] = _attention
        self.is_rounded = precision in ("int8", "bfloat16")
        if self.is_rounded and half_type() == torch.bfloat16:
            self.attention = _attention_in_bfloat16
        self.compiled_calls = 0
        self.hidden = sum(layer.out_features for layer in branches[1].first)
        self.branches: Any = nn.ModuleList()  # attention and MLP in turn
        offset: Any = None
        for branch in branches:
            self.branches.append(LeanBranch(branch, offset, device, precision))
            offset = self.branches[-1].next_offset
        self.offset: Tensor | None = None if offset is None else offset.to(device, _stream_type(precision))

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

    def forward(self, tokens: Tensor, *_masks: None, **_options: Any) -> Tensor:
        if not self.is_rounded:
            return self._run(tokens)
        at_once = max(4, torch.get_num_threads(), HIDDEN_BYTES // (4 * tokens.shape[1] * self.hidden))
        return torch.cat([self._run(part) for part in tokens.tensor_split(math.ceil(len(tokens) / at_once))])

    def _run(self, tokens: Tensor) -> Tensor:
        tiles, length, width = tokens.shape
        x = tokens.reshape(-1, width).clone()
        for index, branch in enumerate(self.branches):
            normed = self.norm(x, branch.offset, branch.gain, branch.shift, branch.eps)
            hidden = branch.first(normed, tiles, gelu=branch.step == "gelu")
            if branch.step == "attention":
                if self.class_only and index == len(self.branches) - 2:
                    x = x[::length].contiguous()
                hidden = self.attention(hidden.view(tiles, length, 3, branch.heads, -1), len(x) // tiles)
                hidden = hidden.transpose(1, 2).reshape(len(x), -1)
            elif branch.step == "swiglu":
                hidden = self.swiglu(hidden)
            elif branch.step == "quick_gelu":
                hidden = hidden.mul_((1.702 * hidden).sigmoid_())
            branch.last.add_to(x, branch.inner_norm(hidden.to(x.dtype)), tiles)
        return (x if self.offset is None else x + self.offset).view(tiles, -1, width)


class PatchProduct(nn.Module):
    """A patch embedding as the matrix product that it is; cuDNN is slow on three channels."""

    def __init__(self, conv: Any, device: torch.device, precision: str) -> None:
        super().__init__()
        self.size = conv.kernel_size
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        self.gap = -weight.shape[1] % 8
        self.product: Any = product_of(functional.pad(weight, (0, self.gap)), _bias(conv), device, precision)
        self.weight = self.product.weight  # transformers reads its dtype

    def forward(self, images: Tensor) -> Tensor:
        high, wide = self.size
        patches = images.unfold(2, high, high).unfold(3, wide, wide).permute(0, 2, 3, 4, 5, 1).flatten(3)
        return self.product(functional.pad(patches, (0, self.gap)), len(images)).permute(0, 3, 1, 2)
