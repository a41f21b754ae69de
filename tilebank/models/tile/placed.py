"""A copy of a network on a device, at one precision, with fast parts in place of those that have them."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilebank.models.devices import has_fast_bfloat16, has_onednn
from tilebank.models.tile.fast_resnet import is_plain_resnet, lean_resnet_parts
from tilebank.models.tile.fast_swin import is_swin, lean_swin_parts
from tilebank.models.tile.fast_vit import LeanBlocks, lean_vit_parts
from tilebank.models.tile.networks import TileNetwork
from tilebank.models.tile.products import integer_weight_limit
from tilebank.models.tile.synthetic_tiles import synthetic_tiles
from tilebank.models.tile.vit_layers import block_lists

# How a network fails where a library's new release calls a replaced part in another way, or a precision is lacking.
PATH_ERRORS = (RuntimeError, AttributeError, TypeError, IndexError)


class Family(NamedTuple):
    """Networks of one kind. `parts` gives their modules' fast replacements for a device and a precision, or none.

    A replacement takes and gives float32, or float16 at that precision.
    """

    knows: Callable[[nn.Module], object]
    parts: Callable[[TileNetwork, torch.device, str], dict[nn.Module, nn.Module]]


FAMILIES = [
    Family(block_lists, lean_vit_parts),
    Family(is_plain_resnet, lean_resnet_parts),
    Family(is_swin, lean_swin_parts),
]


def is_foreign(network: TileNetwork) -> bool:
    """Whether a network runs other people's code, which may rely on how its tensors are laid out."""
    return bool(network.encoder.build or network.encoder.remote_code)


def fast_parts(exact: TileNetwork, device: torch.device, precision: str) -> dict[nn.Module, nn.Module]:
    """The fast replacements of a network's modules, where the device has the units for them."""
    if is_foreign(exact) or (precision == "bfloat16" and not has_fast_bfloat16(device)):
        return {}
    if precision == "int8" and not (device.type == "cpu" and integer_weight_limit()):
        return {}
    return {old: new for family in FAMILIES for old, new in family.parts(exact, device, precision).items()}


def has_fast_parts(exact: TileNetwork) -> bool:
    """Whether a network has any on this CPU, found without building them."""
    return has_onednn() and not is_foreign(exact) and any(family.knows(exact.body) for family in FAMILIES)


class Placed:
    """A copy of a network on a device, at one precision. With `lean` it is rearranged for speed."""

    def __init__(self, exact: TileNetwork, device: torch.device, precision: str, lean: bool = True) -> None:
        dtype = torch.float16 if precision == "float16" else torch.float32
        lean = lean and not is_foreign(exact)
        parts = fast_parts(exact, device, precision) if lean else {}
        if parts and device.type == "cpu":
            # glibc then keeps up to twice this much freed memory. Otherwise page faults take a third of the time.
            torch.empty(31 << 20, dtype=torch.uint8)
        self.device = device
        self.has_fast_parts = bool(parts)
        # bfloat16 is too coarse for the residual stream, so plain layers run under autocast on float32 weights.
        self.autocast = precision == "bfloat16" and not parts
        self.network: Any = exact
        self.compiled: Any = None
        self.lean = [part for new in parts.values() for part in new.modules() if isinstance(part, LeanBlocks)]
        if device.type == "cpu" and dtype == torch.float32 and not lean:
            return
        copies: dict[int, Any] = {id(exact.encoder): exact.encoder} | {id(old): new for old, new in parts.items()}
        replaced = {tensor for old in parts for tensor in old.parameters()}
        for tensor in {*exact.body.parameters(), *exact.body.buffers()} - replaced:
            layout = torch.channels_last if tensor.ndim == 4 and lean else torch.preserve_format
            moved = tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True, memory_format=layout)
            copies[id(tensor)] = nn.Parameter(moved, False) if isinstance(tensor, nn.Parameter) else moved
        self.network = copy.deepcopy(exact, copies).to(device)
        self.network.dtype = dtype
        if precision == "int8" and parts:  # calibrates, on what is the same in every run
            self(torch.from_numpy(synthetic_tiles(exact.encoder.least_px or 224)), 2)

    def __call__(self, tiles: Tensor, batch_size: int, network: Any = None) -> Tensor:
        with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, self.autocast):
            network = self.network if network is None else network
            parts = [network(part.to(self.device)) for part in tiles.split(batch_size)]
        return torch.cat(parts).half()

    def run_compiled(self, tiles: Tensor, batch_size: int) -> tuple[Tensor, Hashable | None]:
        """The vectors, and which compiled code gave them. A small batch uses none."""
        from torch._dynamo import config as dynamo
        from torch._inductor import config as inductor

        if self.compiled is None:
            self.compiled = self.network if self.lean else torch.compile(self.network, dynamic=False)
            for blocks in self.lean:
                blocks.compile_kernels()
        # All encoders share their code, so each counts as a recompilation. Freezing folds batch norms.
        with dynamo.patch(recompile_limit=256), inductor.patch(freezing=self.device.type == "cpu" and not self.lean):
            if self.lean:
                calls = sum(blocks.compiled_calls for blocks in self.lean)
                vectors = self(tiles, batch_size)
                return vectors, "kernels" if sum(blocks.compiled_calls for blocks in self.lean) > calls else None
            if 4 * len(tiles) < 3 * batch_size:  # a short rest is quicker than a padded one
                return self(tiles, batch_size), None
            padded = torch.cat([tiles, tiles[:1].expand(batch_size - len(tiles), -1, -1, -1)])
            return self(padded, batch_size, self.compiled)[: len(tiles)], padded.shape  # each shape has its own
