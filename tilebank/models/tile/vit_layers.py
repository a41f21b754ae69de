"""Finds the transformer blocks of timm's and transformers' ViTs, and reads their layers into one form."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

KNOWN_BLOCKS = {
    "timm": {"Block"},
    "transformers": {"ViTLayer", "Dinov2Layer", "Dinov2WithRegistersLayer", "CLIPEncoderLayer"},
}
# What each layer of a block does, by the names that those classes have given it.
ROLES = {
    "norm1": r"norm1|layernorm_before|layer_norm1",
    "qkv": r"attn\.qkv",
    "q": r".*\.(q_proj|query)",
    "k": r".*\.(k_proj|key)",
    "v": r".*\.(v_proj|value)",
    "inner_norm1": r"attn\.norm",
    "mixed": r"attn\.proj|.*\.(o_proj|out_proj)|attention\.output\.dense",
    "scale1": r"ls1|layer_scale1",
    "norm2": r"norm2|layernorm_after|layer_norm2",
    "widened": r"mlp\.(fc1|gate_proj|weights_in)|intermediate\.dense",
    "gated": r"mlp\.up_proj",
    "activation": r"mlp\.(act|activation|activation_fn|act_fn)|intermediate\.intermediate_act_fn",
    "inner_norm2": r"mlp\.norm",
    "narrowed": r"mlp\.(fc2|down_proj|weights_out)|output\.dense",
    "scale2": r"ls2|layer_scale2",
}
ACTIVATIONS = {
    "GELU": "gelu",
    "GELUActivation": "gelu",
    "QuickGELUActivation": "quick_gelu",
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
}


@dataclass(frozen=True)
class Branch:
    """A block's attention or its MLP: a norm, some linear layers side by side, a mixing step, and a last layer."""

    norm: nn.LayerNorm
    first: list[nn.Linear]
    step: str  # "attention", or an activation
    last: nn.Linear
    scale: Tensor
    heads: int
    inner_norm: nn.LayerNorm | None  # before the last layer, as in BEiT-3


def block_lists(network: nn.Module) -> dict[nn.Module, list[Branch]]:
    """Each list of blocks in a network that are all of a known kind, with their branches in order."""
    found: dict[nn.Module, list[Branch]] = {}
    for blocks in network.modules():
        if isinstance(blocks, nn.Sequential | nn.ModuleList) and len(blocks):
            pairs = [_branches(block) for block in blocks]
            if all(pairs):
                found[blocks] = [branch for pair in pairs for branch in pair]
    return found


def _branches(block: Any) -> list[Branch]:
    """A block's two branches, or none if it has anything else, such as a norm of its queries."""
    if type(block).__name__ not in KNOWN_BLOCKS.get(type(block).__module__.split(".")[0], ()):
        return []
    layers: dict[str, Any] = {}
    for name, part in block.named_modules():
        if not (list(part.children()) or isinstance(part, nn.Identity | nn.Dropout) or "drop_path" in name):
            layers[next((role for role, names in ROLES.items() if re.fullmatch(names, name)), "unknown")] = part
    attention = [layers[role] for role in ("qkv", "q", "k", "v") if role in layers]
    mlp = [layers[role] for role in ("widened", "gated") if role in layers]
    if "unknown" in layers or not (attention and mlp and layers.keys() >= {"norm1", "norm2", "mixed", "narrowed"}):
        return []
    if any(type(layer) is not nn.Linear for layer in (*attention, *mlp, layers["mixed"], layers["narrowed"])):
        return []
    step = _activation(block, layers.get("activation"))
    heads = _heads(block)
    widening = sum(layer.out_features for layer in mlp) / layers["narrowed"].in_features
    norms = [layer for role, layer in layers.items() if "norm" in role]
    usual_norms = all(isinstance(norm, nn.LayerNorm) and norm.bias is not None for norm in norms)
    if not (step and heads and usual_norms and widening == (2 if step == "swiglu" else 1)):
        return []
    return [
        Branch(
            layers[f"norm{n}"],
            first,
            kind,
            layers[last],
            _scale(layers.get(f"scale{n}")),
            heads,
            layers.get(f"inner_norm{n}"),
        )
        for n, first, kind, last in ((1, attention, "attention", "mixed"), (2, mlp, step, "narrowed"))
    ]


def _activation(block: Any, layer: Any) -> str | None:
    mlp = getattr(block, "mlp", None)
    if hasattr(mlp, "weights_in"):  # older transformers call the function, and have no layer for it
        return "swiglu"
    if getattr(layer, "approximate", "none") != "none" or getattr(mlp, "gate_last", False):
        return None
    return ACTIVATIONS.get(type(layer).__name__)


def _heads(block: Any) -> int:
    names = ("num_heads", "num_attention_heads")
    return next((getattr(part, name) for part in block.modules() for name in names if hasattr(part, name)), 0)


def _scale(layer: Any) -> Tensor:
    return torch.ones(1) if layer is None else next(layer.parameters())
