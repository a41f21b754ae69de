"""Every tile encoder of the catalogue, against its published shape and a checkpoint in its upstream layout."""

import dataclasses
import json
import re

import numpy as np
import pytest
import torch
from torch import nn

from tests.models.makers import encode, normalised, randomised, shrunk, tiles
from tilebank.errors import ConflictError, EncoderError
from tilebank.models import Encoder
from tilebank.models.catalogue import builtin
from tilebank.models.tile import loaders
from tilebank.models.tile.networks import AttentionPooled, Projected, Transformers
from tilebank.models.tile.runner import Runner
from tilebank.store.records import Model
from tilebank.store.write.draft import require_same

IMAGENET = (0.485, 0.456, 0.406, 0.229, 0.224, 0.225)
HALF = (0.5,) * 6
CLIP = (0.48145466, 0.4578275, 0.40821073, 0.26862954, 0.26130258, 0.27577711)
LUNIT = (0.70322989, 0.53606487, 0.66096631, 0.21716536, 0.26081574, 0.20723464)
HIBOU = (0.7068, 0.5755, 0.7220, 0.1950, 0.2316, 0.1816)
OPTIMUS = (0.707223, 0.578729, 0.703617, 0.211883, 0.230117, 0.177517)
GELU, SILU, RELU = nn.GELU, nn.SiLU, nn.ReLU

# names: parameters, keys, heads, activation, tokens ahead of the patches, statistics, input, width
TIMM = {
    "resnet18": (11_176_512, 120, None, RELU, None, IMAGENET, 224, 512),
    "resnet50": (23_508_032, 318, None, RELU, None, IMAGENET, 224, 2048),
    "resnet50_clam": (8_543_296, 258, None, RELU, None, IMAGENET, 224, 1024),
    "lunit_bt lunit_mocov2 lunit_swav": (23_508_032, 318, None, RELU, None, LUNIT, 224, 2048),
    "ctranspath chief_ctranspath": (27_520_038, 183, 24, GELU, None, IMAGENET, 224, 768),
    "dino_vits16": (21_665_664, 150, 6, GELU, 1, IMAGENET, 224, 384),
    "dinosslpath": (21_665_664, 150, 6, GELU, 1, LUNIT, 224, 384),
    "lunit_vits8": (21_670_272, 150, 6, GELU, 1, LUNIT, 224, 384),
    "kaiko_vits16": (21_665_664, 150, 6, GELU, 1, HALF, 224, 384),
    "kaiko_vits8": (21_670_272, 150, 6, GELU, 1, HALF, 224, 384),
    "kaiko_vitb16": (85_798_656, 150, 12, GELU, 1, HALF, 224, 768),
    "kaiko_vitb8": (85_807_872, 150, 12, GELU, 1, HALF, 224, 768),
    "kaiko_vitl14": (304_370_688, 343, 16, GELU, 5, HALF, 224, 1024),
    "uni mstar": (303_350_784, 342, 16, GELU, 1, IMAGENET, 224, 1024),
    "uni2_h": (681_394_176, 343, 24, SILU, 9, IMAGENET, 224, 1536),
    "virchow": (631_229_184, 454, 16, SILU, 1, IMAGENET, 224, 1280),
    "virchow2": (631_239_424, 455, 16, SILU, 5, IMAGENET, 224, 1280),
    "gigapath": (1_134_953_984, 566, 24, SILU, 1, IMAGENET, 224, 1536),
    "h_optimus_0 h_optimus_1": (1_134_774_272, 567, 24, SILU, 5, OPTIMUS, 224, 1536),
    "open_midnight": (1_134_774_272, 567, 24, SILU, 5, IMAGENET, 224, 1536),
    "h0_mini": (85_739_520, 175, 12, SILU, 5, OPTIMUS, 224, 768),
    "gpfm": (303_227_904, 342, 16, GELU, 1, IMAGENET, 224, 1024),
    "dinobloom_s": (21_628_800, 174, 6, GELU, 1, IMAGENET, 224, 384),
    "biomedclip": (86_191_872 + 512, 152, 12, GELU, 1, CLIP, 224, 512),  # and a bias of zeros
    "conch": (87_567_104, 163, 12, GELU, 1, CLIP, 448, 512),
    "conch_224": (87_567_104, 163, 12, GELU, 1, CLIP, 224, 512),
    "conch_any_size": (87_567_104, 163, 12, GELU, 1, CLIP, 0, 512),
    "conch_v1_5": (306_711_296, 353, 16, GELU, 1, IMAGENET, 448, 768),
    "musk": (303_936_512, 390, 16, GELU, 1, HALF, 384, 1024),
    "keep": (304_728_576, 346, 16, GELU, 1, IMAGENET, 224, 768),
}
LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
GIANT = {"hidden_size": 1536, "num_hidden_layers": 40, "num_attention_heads": 24, "use_swiglu_ffn": True}
WIDE = {"image_size": 518, "patch_size": 14}
HIBOU_B = {"patch_size": 14, "use_swiglu_ffn": True, "num_register_tokens": 4}
# These take their shape from the checkpoint's config.json. names: that config, parameters, prefix, statistics, width
TRANSFORMERS = {
    "imagenet_vitb16": ({}, 85_798_656, 1, HALF, 768),
    "phikon": ({}, 85_798_656, 1, IMAGENET, 768),
    "phikon_v2": (LARGE | {"patch_size": 16}, 303_351_808, 1, IMAGENET, 1024),
    "midnight": (GIANT | WIDE, 1_136_480_768, 1, HALF, 1536),
    "dinov2_vits14": (WIDE | {"hidden_size": 384, "num_attention_heads": 6}, 22_056_576, 1, IMAGENET, 384),
    "dinov2_vitb14": (WIDE, 86_580_480, 1, IMAGENET, 768),
    "dinov2_vitl14": (LARGE | WIDE, 304_368_640, 1, IMAGENET, 1024),
    "dinov2_vitg14": (GIANT | WIDE, 1_136_480_768, 1, IMAGENET, 1536),
    "hibou_b": (HIBOU_B, 85_741_056, 5, HIBOU, 768),
    "hibou_l": (HIBOU_B | LARGE, 303_659_264, 5, HIBOU, 1024),
    "plip": ({}, 87_849_216, None, CLIP, 512),
}
TIMM = {name: facts for names, facts in TIMM.items() for name in names.split()}


def build(encoder):
    if encoder.loader == "attention_pooled":
        trunk = loaders.create_timm(encoder, img_size=448, dynamic_img_size=True)
        return AttentionPooled(trunk, encoder.dim, encoder.name == "conch_v1_5")
    size = {"img_size": encoder.input_px} if encoder.loader == "timm_converted" else {}
    trunk = loaders.create_timm(encoder, **size)
    return Projected(trunk, encoder.dim) if encoder.loader == "projected" else trunk


def test_the_contract_covers_the_whole_catalogue():
    assert {name for name, e in builtin().items() if isinstance(e, Encoder)} == {*TIMM, *TRANSFORMERS, "mean_rgb"}


@pytest.mark.parametrize("name", TIMM)
def test_a_timm_encoder_has_its_published_shape(name):
    encoder = builtin()[name]
    with torch.device("meta"):
        model = build(encoder)
    parts = [part for path, part in model.named_modules() if "pool" not in path and "head" not in path]
    assert (
        sum(tensor.numel() for tensor in model.parameters()),
        len(model.state_dict()),
        next((part.num_heads for part in reversed(parts) if hasattr(part, "num_heads")), None),
        next(type(part) for part in reversed(parts) if isinstance(part, GELU | SILU | RELU)),
        getattr(model, "num_prefix_tokens", None),
        (*encoder.mean, *encoder.std),
        encoder.input_px,
        encoder.dim,
    ) == TIMM[name]


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformers_encoder_has_its_published_shape(name):
    encoder, (settings, *facts) = builtin()[name], TRANSFORMERS[name]
    kind, config, options = loaders.transformers_class(encoder.architecture, settings)
    with torch.device("meta"):
        model = Transformers(kind(config, **options))
    parameters = sum(tensor.numel() for tensor in model.parameters())
    assert [parameters, model.num_prefix_tokens, (*encoder.mean, *encoder.std), encoder.dim] == facts


def renamed(state, *rules):
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    return state


def others(*names):
    return {name: torch.zeros(1) for name in names}


def as_dinov2(state):
    state = renamed(state, ("reg_token", "register_tokens")) | others("mask_token")
    if "register_tokens" in state:
        state["pos_embed"] = nn.functional.pad(state["pos_embed"], (0, 0, 1, 0))
    return state


def as_old_swin(state):
    moves = [(f"layers.{stage + 1}.downsample", f"layers.{stage}.downsample") for stage in range(3)]
    buffers = others("layers.0.blocks.1.attn_mask", "layers.0.blocks.0.attn.relative_position_index")
    return renamed(state, *moves) | buffers


def as_conch(state):
    state = renamed(state, (r"^pool\.", "attn."), (r"^(attn\.|query|ln_[qk])", r"attn_pool_contrast.\1"))
    extras = others("text.proj", "text_decoder.x", "logit_scale", "visual.proj_contrast", "visual.ln_caption.bias")
    return renamed(state, ("^", "visual.")) | extras


def as_conch_v1_5(state):
    state["to_kv.weight"] = torch.cat([state.pop("pool.k_proj_weight"), state.pop("pool.v_proj_weight")])
    state = renamed(state, ("pool.q_proj_weight", "to_q.weight"), ("pool.out_proj", "to_out"))
    return renamed(state, (r"^(to_|query|ln_[qk])", r"attn_pool_contrast.\1"))


def as_open_clip(state):
    state.pop("head.bias").zero_()
    return renamed(state, ("^", "visual.trunk."), ("trunk.head", "head.proj")) | others("text.proj", "logit_scale")


def as_beit3(state):
    for key in [key for key in state if "qkv" in key]:
        state |= {key.replace("qkv", f"{n}_proj"): t for n, t in zip("qkv", state.pop(key).chunk(3), strict=True)}
    state["encoder.embed_positions.A.weight"] = nn.functional.pad(state.pop("pos_embed")[0], (0, 0, 2, 0))
    names = [("attn.norm", "attn.inner_attn_ln"), ("attn.proj", "attn.out_proj"), (r"attn\.(\w+)", r"self_attn.\1.A")]
    names += [("mlp.norm", "mlp.ffn_layernorm"), ("mlp", "ffn.A"), ("norm1", "self_attn_layer_norm.A")]
    names += [("norm2", "final_layer_norm.A"), ("^blocks", "encoder.layers"), ("^norm", "encoder.layer_norm.A")]
    names += [("^patch_embed", "vision_embed"), ("^cls", "vision_embed.cls"), ("^", "beit3.")]
    return renamed(state, *names) | others("vision_head.weight", "beit3.encoder.layer_norm.B.bias")


LAYOUTS = {
    "ctranspath": as_old_swin,
    "chief_ctranspath": as_old_swin,
    "resnet18": lambda state: state | others("fc.weight", "fc.bias"),
    "resnet50_clam": lambda state: state | others("layer4.0.conv1.weight", "fc.weight"),
    "open_midnight": lambda state: renamed(as_dinov2(state), ("fc1", "w12"), ("fc2", "w3")),
    "dinobloom_s": lambda state: renamed(as_dinov2(state), ("^", "backbone.")) | others("dino_head.mlp.0.bias"),
    **dict.fromkeys(["conch", "conch_224", "conch_any_size"], as_conch),
    "conch_v1_5": as_conch_v1_5,
    "biomedclip": as_open_clip,
    "musk": as_beit3,
    "keep": lambda state: renamed(state, ("gamma", "weight")) | others("text.pooler.dense.bias", "logit_scale"),
}
WRAPPERS = {"ctranspath": "model", "chief_ctranspath": "model", "dinobloom_s": "teacher"}


def refuses_misfits(encoder, state, save):
    last = [key for key in state if re.search(r"(fc2|conv2|w3|weights_out|output\.dense)\.weight", key)][-1]
    without = {key: tensor for key, tensor in state.items() if key != last}
    extra = state | others(last.replace("weight", "surplus"))
    for kind, wrong in {"missing": without, "extra": extra, "misshapen": without | {last: state[last][1:]}}.items():
        save(wrong)
        with pytest.raises(EncoderError, match=kind):
            Runner([encoder])


@pytest.mark.parametrize("name", TIMM)
def test_a_timm_checkpoint_in_its_upstream_layout_loads_strictly_and_pools_as_published(name, tmp_path):
    encoder, path = builtin()[name], tmp_path / "weights.pth"
    dim = encoder.dim if encoder.loader in ("attention_pooled", "projected") else None
    encoder = dataclasses.replace(encoder, weights=path, sha256="", dim=dim, arguments=shrunk(encoder), resize_px=None)
    model = randomised(build(encoder))
    state = LAYOUTS.get(name, dict)(model.state_dict())

    def save(state):
        torch.save({WRAPPERS[name]: state, "epoch": 3} if name in WRAPPERS else state, path)

    save(state)
    batch, prefix = tiles(1, encoder.input_px or 224), TIMM[name][4]
    vectors, images = encode(encoder, batch, mean_token=True), normalised(batch, encoder)
    if dim:
        vector, tokens = model(images)
    elif prefix:
        tokens = model.forward_features(images)
        vector = model.head(tokens[:, 0])
    else:
        vector = model(images)[0].mean((2, 3)) if name == "resnet50_clam" else model(images)
    np.testing.assert_allclose(vectors.pop(name), vector, rtol=2e-3, atol=2e-4)
    if prefix:
        np.testing.assert_allclose(vectors.pop(f"{name}_mean"), tokens[:, prefix:].mean(1), rtol=2e-3, atol=2e-4)
    assert not vectors
    refuses_misfits(encoder, state, save)


@pytest.mark.parametrize("name", ["phikon", "phikon_v2", "midnight", "hibou_b", "plip"])
def test_a_transformers_checkpoint_loads_strictly_and_pools_as_published(name, tmp_path):
    import transformers
    from safetensors.torch import load_file, save_file

    encoder, (settings, _, prefix, *_) = builtin()[name], TRANSFORMERS[name]
    encoder = dataclasses.replace(encoder, weights=tmp_path, dim=None)
    tiny = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    settings = {"vision_config": tiny, "text_config": tiny, "projection_dim": 8} if name == "plip" else settings | tiny
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(encoder.architecture, **settings))
    randomised(model).save_pretrained(tmp_path)
    if name == "hibou_b":  # it names its own code, which is not needed
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "dinov2", "auto_map": {"a": "b.C"}}))
    batch = tiles(1)
    vectors, images = encode(encoder, batch, mean_token=True), normalised(batch, encoder)
    if name == "plip":
        expected = {name: model.visual_projection(model.vision_model(images).pooler_output)}
    else:
        tokens = model(images).last_hidden_state
        expected = {name: tokens[:, 0], f"{name}_mean": tokens[:, prefix:].mean(1)}
    assert vectors.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(vectors[key], expected[key], rtol=2e-3, atol=2e-4)
    path = tmp_path / "model.safetensors"
    state = {key: tensor.clone() for key, tensor in sorted(load_file(path).items())}
    refuses_misfits(encoder, state, lambda state: save_file(state, path))


def test_a_conch_that_0_2_0_stored_goes_on_under_its_recipe_and_refuses_the_others(tmp_path):
    def conch(name):
        record = builtin()[name]
        return dataclasses.replace(record, name="conch", weights=tmp_path / "conch.pth", arguments=shrunk(record))

    torch.save(as_conch(randomised(build(conch("conch"))).state_dict()), tmp_path / "conch.pth")
    runners = {name: Runner([conch(name)]) for name in ("conch", "conch_224", "conch_any_size")}
    released = {"architecture": "vit_base_patch16_224", "arguments": conch("conch").arguments, "dim": 512}
    released |= {"input_px": "the tile's own", "resize_px": "the tile's own", "interpolation": "bicubic"}
    released |= {"mean": list(CLIP[:3]), "std": list(CLIP[3:]), "pooling": "the network's own", "dtype": "float16"}
    released["weights"] = runners["conch"].outputs["conch"].recipe["weights"]
    held = Model("conch", 512, "float16", released)
    given = {name: dataclasses.replace(held, recipe=runner.outputs["conch"].recipe) for name, runner in runners.items()}
    require_same(held, given.pop("conch_any_size"))
    for other in given.values():
        with pytest.raises(ConflictError, match="input_px"):
            require_same(held, other)
    vectors = {name: runner.encode([tiles(1)])["conch"].vectors.tolist() for name, runner in runners.items()}
    assert vectors["conch_any_size"] == vectors["conch_224"] != vectors["conch"]
