"""Real weights of each loader family, against the libraries' own loading."""

import dataclasses
import os
from functools import cache

import numpy as np
import pytest
import torch

from tests.models.makers import cosines, encode, normalised, tiles
from tilebank.errors import EncoderError
from tilebank.models import weights
from tilebank.models.catalogue import resolve
from tilebank.models.devices import has_fast_bfloat16
from tilebank.models.tile.runner import Runner

BATCH = tiles(2)
# They have the layer scales, registers and outlying activations of the pathology models.
DINOV2_BASE, DINOV2_REGISTERS = "dinov2_vitb14", "timm:vit_small_patch14_reg4_dinov2.lvd142m"
SLOW = bool(os.environ.get("TILEBANK_SLOW_TESTS"))
slow = pytest.mark.skipif(not SLOW, reason="takes minutes; set TILEBANK_SLOW_TESTS=1")


def downloaded(spec):
    try:
        encoder = resolve(spec)
        weights.fetch(encoder)
    except EncoderError as error:
        pytest.skip(str(error))
    return encoder


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=5e-4)


@pytest.mark.parametrize(
    ("name", "tagged"),
    [("resnet18", "resnet18.a1_in1k"), ("resnet50", "resnet50.a1_in1k"), ("dino_vits16", "vit_small_patch16_224.dino")],
)
def test_a_timm_encoder_equals_plain_timm_however_it_is_spelled(name, tagged):
    import timm

    encoder = downloaded(name)
    model = timm.create_model(tagged, num_classes=0, pretrained=True, pretrained_cfg_overlay=local(encoder)).eval()
    runner = Runner([encoder, resolve(f"other=timm:{tagged}")], device="cpu")
    assert runner.outputs["other"].recipe == runner.outputs[name].recipe
    with torch.no_grad():
        expected = model(normalised(BATCH, encoder))
    for result in runner.encode([BATCH]).values():
        close(result.vectors, expected)


def local(encoder):
    return {"file": weights.fetch(encoder)}


def test_clams_resnet_stops_after_its_third_stage():
    import timm

    encoder = downloaded("resnet50_clam")
    model = timm.create_model("resnet50.tv_in1k", pretrained=True, pretrained_cfg_overlay=local(encoder)).eval()
    with torch.no_grad():
        stages = model.forward_intermediates(normalised(BATCH, encoder), intermediates_only=True)
    close(encode(encoder, BATCH, device="cpu")["resnet50_clam"], stages[3].mean((2, 3)))


@pytest.mark.parametrize(
    ("repository", "name"),
    [
        ("facebook/dinov2-small", "dinov2_vits14"),
        ("google/vit-base-patch16-224", "imagenet_vitb16"),
        ("microsoft/resnet-50", None),
    ],
)
def test_a_hub_repository_equals_plain_transformers(repository, name):
    from transformers import AutoModel

    encoder = downloaded(f"hub=hf:{repository}")
    runner = Runner([encoder, *map(resolve, filter(None, [name]))], mean_token=True, device="cpu")
    results = runner.encode([BATCH[:1]], ["hub", "hub_mean"] if name else None)
    with torch.no_grad():
        hidden = AutoModel.from_pretrained(weights.fetch(encoder).parent)(normalised(BATCH[:1], encoder))[0]
    close(results["hub"].vectors, hidden[:, 0] if name else hidden.mean((2, 3)))
    if name:
        close(results["hub_mean"].vectors, hidden[:, 1:].mean(1))
        assert runner.outputs["hub"].recipe == runner.outputs[name].recipe


@cache
def real_tiles(slide, number):
    """From a grid over the slide: its palest tile, and the darkest ones."""
    from openslide import OpenSlide

    with OpenSlide(slide) as opened:
        pixels = np.asarray(opened.read_region((0, 0), 0, (9 * 224, 13 * 224)).convert("RGB"))
    grid = pixels.reshape(13, 224, 9, 224, 3).swapaxes(1, 2).reshape(-1, 224, 224, 3)
    return grid[np.roll(grid.mean((1, 2, 3)).argsort(), 1)[:number]]


@cache
def library_tokens(spec, slide, number):
    """The class token and the mean patch token, as transformers or timm gives them."""
    import timm
    from transformers import AutoModel

    encoder = resolve(spec)
    images = normalised(real_tiles(slide, number), encoder)
    with torch.no_grad():
        if spec == DINOV2_BASE:
            tokens = AutoModel.from_pretrained(weights.fetch(encoder).parent)(images).last_hidden_state
        else:
            options = {"pretrained": True, "pretrained_cfg_overlay": local(encoder), "img_size": 224}
            tokens = timm.create_model(spec.removeprefix("timm:"), **options).eval().forward_features(images)
    return tokens[:, 0], tokens[:, -256:].mean(1)


@pytest.mark.parametrize("mean_token", [True, False])
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", pytest.param("float16", marks=slow)])
@pytest.mark.parametrize("spec", [DINOV2_BASE, DINOV2_REGISTERS])
def test_each_fast_path_of_a_real_dinov2_equals_its_library(spec, precision, compile, mean_token, data):
    if spec == DINOV2_BASE and not (SLOW or (precision == "float32" and mean_token)):
        pytest.skip("slow; set TILEBANK_SLOW_TESTS=1")
    slide, number = data / "slides" / "CMU-1-Small-Region.svs", 16 if SLOW else 2  # 16 reach the compiled kernels
    encoder = dataclasses.replace(downloaded(spec), name="dino", input_px=224)
    options = {"precision": precision, "compile": compile, "mean_token": mean_token, "batch_size": number}
    runner = Runner([encoder], device="cpu", **options)
    results = runner.encode([real_tiles(slide, number)])
    engine = runner._engines["dino"]
    assert engine.lean and bool(engine.sound_code) == compile, "it fell back"
    assert engine.placed.lean or (precision == "bfloat16" and not has_fast_bfloat16(engine.device))
    for (name, result), expected in zip(results.items(), library_tokens(spec, slide, number), strict=False):
        worst = cosines(result.vectors, expected).min()
        print(f"{spec} {options} {name}: worst cosine {worst:.7f}")
        assert result.provenance["precision"] == precision
        assert worst > {"float32": 0.999999, "float16": 0.9999, "bfloat16": 0.996}[precision]
