"""A linear layer's matrix product, by each kernel and at each precision that the fast networks use.

Rows are tokens: those of one tile, and then those of the next. No row's result depends on another tile.

The CPU's kernels are torch's own oneDNN. On ViT layers in int8 (one thread of an AMD EPYC with VNNI, torch 2.14),
torchao 0.18, ONNX Runtime 1.32 and OpenVINO 2026.5 were no faster. OpenVINO gained a sixth on ViT-S's whole blocks,
but would need each network a second time, as a graph.
"""

from collections.abc import Callable
from functools import cache, cached_property
from math import gcd

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilebank.models.devices import has_fast_bfloat16, has_onednn

USUAL_ROWS = 1024  # oneDNN lays weights out for a number of rows, and then takes any
ROTATED_TOGETHER = 32  # channels; more take longer and gain nothing


class Product(nn.Module):
    """torch's own product, on any device. Adding into a stream leaves out the bias, which the caller must carry."""

    adds_bias = False

    def __init__(self, weight: Tensor, bias: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = (tensor.detach().to(device, dtype, copy=True) for tensor in (weight, bias))

    def forward(self, x: Tensor, tiles: int, gelu: bool = False) -> Tensor:
        if gelu and x.is_cuda and x.dtype == torch.float16:  # cuBLAS's GELU is as exact as float16 is
            return torch._addmm_activation(self.bias, x, self.weight.T, use_gelu=True)
        y = functional.linear(x, self.weight, self.bias)
        return functional.gelu(y) if gelu else y

    def add_to(self, stream: Tensor, x: Tensor, tiles: int) -> None:
        stream.addmm_(x, self.weight.T)


class PackedProduct(nn.Module):
    """oneDNN's product on a CPU, with the weights laid out once. torch's own is MKL's, which is slow on AMD."""

    adds_bias = True

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), USUAL_ROWS)
        self.bias = None if bias is None else bias.to(dtype)

    def forward(self, x: Tensor, tiles: int = 0, gelu: bool = False) -> Tensor:
        after: tuple[str, list[float], str] = ("gelu", [], "none") if gelu else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise(x.to(self.weight.dtype), self.weight, self.bias, *after)

    def add_to(self, stream: Tensor, x: Tensor, tiles: int) -> None:
        stream.add_(self(x))


class CentredProduct(nn.Module):
    """A product on a CPU in bfloat16 or, while `rounds` is set, in int8. It gives float32, and may overwrite its input.

    Only each token's difference from its tile's mean token is rounded. An error in the mean would be the same in all
    tokens, and so would survive attention's averaging. So the mean stays in float32, as does the first token, which
    becomes the tile's vector. int8 is calibrated on the input of its first call, which stays in float32.
    """

    adds_bias = True

    def __init__(self, weight: Tensor, bias: Tensor, rounds: bool) -> None:
        super().__init__()
        self.exact = PackedProduct(weight, bias)
        self.rounded: RoundedProduct | None = None
        self.rounds = rounds

    @cached_property
    def _halved(self) -> PackedProduct:
        return PackedProduct(self.exact.weight.to_dense(), None, half_type())

    def forward(self, x: Tensor, tiles: int, gelu: bool = False) -> Tensor:
        if len(x) == tiles:
            return self.exact(x, gelu=gelu)
        x = x.float().view(tiles, -1, x.shape[1])
        mean = mean_token(x, 1)
        if self.rounds and not self.rounded:
            self.rounded = RoundedProduct(self.exact.weight.to_dense(), (x - mean).square().mean((0, 1)).sqrt())
            return self.exact(x.flatten(0, 1), gelu=gelu)
        of_mean, of_first = self.exact(torch.cat([mean, x[:, :1]], 1)).split(1, 1)
        if self.rounds and self.rounded:
            y = self.rounded(x, mean, of_mean)
        else:
            y = self._halved(x.sub_(mean)).float().add_(of_mean)
        y[:, :1] = of_first
        return (torch.ops.aten.gelu_(y) if gelu else y).flatten(0, 1)

    def add_to(self, stream: Tensor, x: Tensor, tiles: int) -> None:
        stream.add_(self(x, tiles))


class RoundedProduct(nn.Module):
    """A product in int8, with a scale for each token and for each row of the weights.

    Channels are first balanced against their weights (SmoothQuant, arXiv:2211.10438) and mixed by a rotation, so that
    none stands out (QuaRot, arXiv:2404.00456). `spread` is each channel's usual size.
    """

    def __init__(self, weight: Tensor, spread: Tensor) -> None:
        super().__init__()
        of_weights, of_inputs = (each + 0.05 * each.mean() + 1e-12 for each in (weight.square().mean(0).sqrt(), spread))
        # In coarse steps, so that the last bits of a calibration seldom matter.
        self.balance = (of_weights / of_inputs).log2().round().div(2).exp2()
        self.zero_level = torch.full_like(spread, 128.5)
        self.together = gcd(weight.shape[1], ROTATED_TOGETHER)
        self.rotation = PackedProduct(_hadamard(self.together), None)
        self.product = IntegerProduct(self._rotated(weight / self.balance), integer_weight_limit() or _largest_pair)

    def _rotated(self, x: Tensor) -> Tensor:
        return self.rotation(x.reshape(-1, self.together)).view(x.shape)

    def forward(self, x: Tensor, mean: Tensor, of_mean: Tensor) -> Tensor:
        """The product of (tiles, tokens, width), given that of each tile's mean."""
        x = self._rotated(torch.addcmul(-mean * self.balance, x, self.balance, out=x))
        step = torch.maximum(x.amax(2, keepdim=True), -x.amin(2, keepdim=True)).clamp_(min=1e-20).div_(127)
        # Cutting off the fraction then rounds. torch is five times as slow to make unsigned bytes as to wrap round.
        levels = torch.addcmul(self.zero_level, x, step.reciprocal(), out=x).to(torch.int8).view(torch.uint8)
        y = self.product(levels)
        return torch.addcmul(of_mean, y, step, out=y)


class IntegerProduct:
    """Unsigned bytes, of which 128 is zero, times weights that are rounded so that `limit` of each row is 127."""

    def __init__(self, weight: Tensor, limit: Callable[[Tensor], Tensor]) -> None:
        self.steps = limit(weight).clamp(min=1e-20) / 127
        self.zeros = torch.zeros(len(weight), dtype=torch.int64)
        levels = (weight / self.steps[:, None]).round_().to(torch.int8)
        self.weight = torch.ops.onednn.qlinear_prepack(levels, [USUAL_ROWS, weight.shape[1]])

    def __call__(self, levels: Tensor) -> Tensor:
        # Signed bytes would take oneDNN's reference kernel, which is thousands of times slower.
        layer = (self.weight, self.steps, self.zeros, None)
        return torch.ops.onednn.qlinear_pointwise(levels, 1.0, 128, *layer, 1.0, 0, torch.float32, "none", [], "")


def _largest(weight: Tensor) -> Tensor:
    return torch.maximum(weight.amax(1), -weight.amin(1))


def _largest_pair(weight: Tensor) -> Tensor:
    """Without VNNI, the products of two neighbours are summed in 16 bits, which hold 255 times 128."""
    pairs = functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
    return torch.maximum(_largest(weight), _largest(pairs[..., 0] + pairs[..., 1]))


@cache
def integer_weight_limit() -> Callable[[Tensor], Tensor] | None:
    """How finely weights can be rounded before this CPU's int8 products saturate. None if they always do."""
    weight = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    for limit in (_largest, _largest_pair) if has_onednn() else ():
        product = IntegerProduct(weight, limit)
        exact = 127 * (weight / product.steps[:, None]).round().sum(1) * product.steps
        if torch.allclose(product(torch.full((64, 128), 255, dtype=torch.uint8)), exact, atol=1e-2):
            return limit
    return None


def mean_token(x: Tensor, dim: int) -> Tensor:
    """Near enough the mean along a dimension of tokens to centre them on: that of every fifth."""
    return x.movedim(dim, 0)[min(3, x.shape[dim] - 1) :: 5].mean(0).unsqueeze(dim)


def half_type() -> torch.dtype:
    """What this CPU computes in where int8 is too coarse."""
    return torch.bfloat16 if has_fast_bfloat16(torch.device("cpu")) else torch.float32


def product_of(weight: Tensor, bias: Tensor, device: torch.device, precision: str) -> nn.Module:
    """The fastest product for a device at a precision."""
    if device.type != "cpu" or precision == "float16" or not has_onednn():
        return Product(weight, bias, device, getattr(torch, precision))
    if precision == "float32":
        return PackedProduct(weight, bias)
    return CentredProduct(weight, bias, rounds=precision == "int8")


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5
