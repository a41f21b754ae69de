"""ResNets and Swin, rearranged for a CPU, against timm's own forward pass."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.models.makers import SHRUNK, cosines, normalised, randomised, tiles
from tilebank.models.catalogue import resolve
from tilebank.models.devices import has_fast_bfloat16, has_onednn
from tilebank.models.tile.loaders import create_timm, load
from tilebank.models.tile.placed import Placed, has_fast_parts
from tilebank.models.tile.runner import Runner

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not has_onednn(), reason="needs oneDNN's x86 kernels")


def shrunk(folder, architecture, **arguments):
    """A small encoder of any tile size, and timm's model with its random weights and batch statistics."""
    if architecture == "ctranspath":
        encoder = resolve(architecture)
        arguments = encoder.arguments | SHRUNK["swin_t"] | {"img_size": (64, 64), "window_size": 4} | arguments
        encoder = dataclasses.replace(encoder, input_px=64, rename=(), entry=None, sha256=None)
    else:
        encoder = dataclasses.replace(resolve("resnet18"), architecture=architecture, input_px=None)
        arguments = SHRUNK["resnet"] | {"layers": (2, 2, 1, 1)} | arguments
    encoder = dataclasses.replace(encoder, dim=None, weights=folder / "weights.pth", arguments=arguments)
    model = randomised(create_timm(encoder))
    for name, statistic in model.named_buffers():
        if name.endswith("running_var"):
            statistic.uniform_(0.5, 1.5)
        elif name.endswith("running_mean"):
            statistic.normal_(0, 0.2)
    torch.save(model.state_dict(), encoder.weights)
    return encoder, model


def timms(encoder, model, batch):
    vectors = model(normalised(batch, encoder))
    return vectors[-1].mean((2, 3)) if isinstance(vectors, list) else vectors


@pytest.mark.parametrize(
    ("architecture", "arguments", "is_known"),
    [
        ("resnet18", {}, True),
        ("resnet50", {"output_stride": 8}, True),
        ("resnet50", {"features_only": True, "out_indices": [3]}, True),
        ("resnext50_32x4d", {"cardinality": 2, "base_width": 32}, True),
        ("resnet50d", {}, False),
        ("resnetblur18", {}, False),
        ("seresnet18", {}, False),
        ("resnet18", {"act_layer": "silu"}, False),
        ("resnet18", {"norm_layer": "groupnorm1"}, False),
        ("ctranspath", {}, True),
    ],
)
def test_known_networks_are_rearranged_and_all_keep_their_vectors(tmp_path, architecture, arguments, is_known):
    encoder, model = shrunk(tmp_path, architecture, **arguments)
    exact, _ = load(encoder)
    placed = Placed(exact, CPU, "float32")
    assert has_fast_parts(exact) == placed.has_fast_parts == is_known
    for batch in (tiles(2, 64), tiles(1, encoder.input_px or 40)):  # weights packed for one size serve another
        vectors = placed.network(torch.from_numpy(batch))
        torch.testing.assert_close(vectors, timms(encoder, model, batch), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not has_fast_bfloat16(CPU), reason="needs bfloat16 units")
@pytest.mark.parametrize("architecture", ["resnet50", "ctranspath"])
def test_bfloat16_is_the_default_and_gives_a_tile_one_vector_in_any_batch(tmp_path, architecture):
    encoder, model = shrunk(tmp_path, architecture)
    batch = tiles(40, 64)
    first = Runner([encoder], device="cpu").encode([batch])[encoder.name]
    second = Runner([encoder], device="cpu", batch_size=7).encode([batch[::-1].copy()])[encoder.name]
    assert first.provenance["precision"] == "bfloat16"
    assert cosines(first.vectors, timms(encoder, model, batch)).mean() > 0.9995
    np.testing.assert_allclose(first.vectors, second.vectors[::-1], rtol=1e-3, atol=1e-3)


def test_asking_to_compile_leaves_a_rearranged_resnet_as_it_is(tmp_path, monkeypatch):
    encoder, model = shrunk(tmp_path, "resnet18")
    monkeypatch.setattr(torch, "compile", None)
    batch = tiles(8, 32)
    result = Runner([encoder], device="cpu", compile=True).encode([batch])[encoder.name]
    assert cosines(result.vectors, timms(encoder, model, batch)).min() > 0.9999
