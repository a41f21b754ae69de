"""The few loaders that every tile encoder's record goes through. All of them load strictly."""

import sys
from collections.abc import Callable, Mapping
from math import isqrt
from typing import Any

import torch
from torch import Tensor, nn

from tilebank.errors import EncoderError, listing
from tilebank.models import weights
from tilebank.models.encoder import Encoder, EncoderRecord
from tilebank.models.tile.networks import AttentionPooled, ConvStem, Projected, TileNetwork, Transformers

State = dict[str, Tensor]


def load(encoder: Encoder) -> tuple[TileNetwork, str]:
    """The float32 network on the CPU, and the hash of its weights."""
    body, digest = load_module(encoder, LOADERS)
    return TileNetwork(encoder, body).eval(), digest


def load_module(record: EncoderRecord, loaders: Mapping[str, Callable[..., nn.Module]]) -> tuple[nn.Module, str]:
    """A record's float32 module, built by its loader or its `build`, and the hash of its weights."""
    state = weights.read(record) if record.weights else {}
    if record.build:
        module = fill(record, record.build(), state) if record.weights else record.build()
    elif record.loader not in loaders:
        raise EncoderError(f"{record.name} has an unknown loader. Choose among {listing(loaders, 20)}.")
    else:
        module = loaders[record.loader](record, dict(state))
    digest = weights.digest(state or module.state_dict())
    return module.float().eval().requires_grad_(False), digest


def fill(record: EncoderRecord, module: nn.Module, state: State) -> nn.Module:
    """Load tensors into a module. Missing, extra and misshapen ones are refused."""
    own = module.state_dict()
    misshapen = [key for key in own if key in state and own[key].shape != state[key].shape]
    missing = [key for key in own if key not in state and not key.endswith("num_batches_tracked")]
    _refuse_misfits(record, missing=missing, extra=state.keys() - own.keys(), misshapen=misshapen)
    module.load_state_dict(state, assign=True)
    return module


def _refuse_misfits(record: EncoderRecord, **misfits: Any) -> None:
    if found := "; ".join(f"{kind}: {listing(sorted(keys), 3)}" for kind, keys in misfits.items() if keys):
        raise EncoderError(f"The weights do not fit {record.name} ({found}). Check the file and the record.")


def create_timm(record: EncoderRecord, **options: Any) -> Any:
    """The record's architecture, with no weights yet."""
    import timm

    arguments = {"num_classes": 0, **options, **record.arguments}
    if arguments.pop("swiglu", False):  # the activation has no tensors, so a strict load cannot catch a wrong one
        arguments |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    if arguments.pop("conv_stem", False):
        arguments["embed_layer"] = ConvStem
    try:
        if record.architecture.startswith(("vit_", "beit3_")):
            with torch.device("meta"):  # drawing a billion random weights takes longer than loading them
                module = timm.create_model(record.architecture, **arguments)
            if type(module) is timm.models.VisionTransformer and not list(module.buffers()):
                return module
        return timm.create_model(record.architecture, **arguments)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise EncoderError(
            f"timm cannot build {record.name}: {error}. Check its architecture and arguments."
        ) from error


def _timm(record: Encoder, state: State) -> nn.Module:
    return _fill_but_classifier(record, create_timm(record), state)


def _timm_converted(record: Encoder, state: State) -> nn.Module:
    """Load through timm's conversion of other layouts: DINOv2's, BEiT-3's, OpenCLIP's and its own older ones."""
    size = record.input_px or 224
    module = create_timm(record, pretrained_cfg_overlay={"input_size": (3, size, size)})
    if convert := getattr(sys.modules[type(module).__module__], "checkpoint_filter_fn", None):
        try:
            state = convert(state, module)
        except (KeyError, RuntimeError) as error:
            _refuse_misfits(record, unusable=[str(error)])
    return _fill_but_classifier(record, module, state)


def _fill_but_classifier(record: EncoderRecord, module: Any, state: State) -> nn.Module:
    own = module.state_dict()
    heads = module.pretrained_cfg.get("classifier") or ()
    paths = [heads] if isinstance(heads, str) else heads
    kept = {key.split(".")[0] for key in own}
    prefixes = tuple(f"{path if path.split('.')[0] in kept else path.split('.')[0]}." for path in paths)
    return fill(record, module, {key: state[key] for key in state if key in own or not key.startswith(prefixes)})


def _attention_pooled(record: Encoder, state: State) -> nn.Module:
    second_version = "pool.to_kv.weight" in state
    if second_version:
        state["pool.k_proj_weight"], state["pool.v_proj_weight"] = state.pop("pool.to_kv.weight").chunk(2)
    grid = isqrt(state["trunk.pos_embed"].shape[1] - 1) if "trunk.pos_embed" in state else 1
    trunk = create_timm(record, img_size=16 * grid, dynamic_img_size=True)
    return fill(record, AttentionPooled(trunk, record.dim or trunk.num_features, second_version), state)


def _projected(record: Encoder, state: State) -> nn.Module:
    trunk = create_timm(record)
    return fill(record, Projected(trunk, record.dim or trunk.num_features), state)


def transformers_class(model_type: str, settings: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The vision model's class, its config and the options to build it with."""
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        raise EncoderError(f"transformers has no model type {model_type!r}. Upgrade it, or give a TOML record.")
    config = transformers.CONFIG_MAPPING[model_type].from_dict({**settings, "model_type": model_type})
    if model_type == "clip":
        config.vision_config.projection_dim = config.projection_dim
        return transformers.CLIPVisionModelWithProjection, config.vision_config, {}
    config = getattr(config, "vision_config", config)
    if model_type == "vit_mae":
        config.mask_ratio = 0.0
    # Their pooler is a dense layer that self-supervised training leaves random.
    options = {"add_pooling_layer": False} if model_type in ("vit", "deit") else {}
    return transformers.MODEL_MAPPING[type(config)], config, options


def _transformers(record: Encoder, state: State) -> nn.Module:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    common = {"output_loading_info": True, "ignore_mismatched_sizes": True, "dtype": torch.float32}
    try:
        if record.remote_code:
            folder = weights.fetch(record).parent
            model, report = transformers.AutoModel.from_pretrained(folder, trust_remote_code=True, **common)
        else:
            settings = {**weights.config(record), **record.arguments}
            kind, config, options = transformers_class(record.architecture, settings)
            # Names in memory differ from those on disk, and only from_pretrained knows how.
            model, report = kind.from_pretrained(None, config=config, state_dict=state, **options, **common)
    except (KeyError, ValueError, RuntimeError, ImportError, OSError) as error:
        raise EncoderError(f"transformers cannot load {record.name}: {error!r}. Check its config.json.") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    _refuse_misfits(record, missing=report["missing_keys"], extra=report["unexpected_keys"], misshapen=misshapen)
    return Transformers(model)


LOADERS: dict[str, Callable[..., nn.Module]] = {
    "timm": _timm,
    "timm_converted": _timm_converted,
    "transformers": _transformers,
    "attention_pooled": _attention_pooled,
    "projected": _projected,
}
