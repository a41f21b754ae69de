"""Rounded products against float64, and how each slide chooses among them."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.models.makers import cosines, normalised, randomised, small, stub, tiles
from tilebank.errors import EncoderError
from tilebank.ingest.service import estimate
from tilebank.models.catalogue import resolve
from tilebank.models.devices import has_onednn
from tilebank.models.tile import fast_vit, loaders, products, shortcuts
from tilebank.models.tile.engine import EncoderEngine
from tilebank.models.tile.networks import TileNetwork, Transformers
from tilebank.models.tile.placed import Placed, has_fast_parts
from tilebank.models.tile.runner import Runner

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not has_onednn(), reason="needs oneDNN's x86 kernels")


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    encoder, model = small("virchow2", tmp_path_factory.mktemp("vit"), img_size=56, depth=4, embed_dim=48)
    return dataclasses.replace(encoder, name="vit", input_px=56), model


def encode(runner, batch):
    result = runner.encode([batch])["vit"]
    return result.vectors, result.provenance["precision"]


@pytest.mark.parametrize("seed", range(5))
def test_a_rounded_product_withstands_large_channels_large_tokens_and_offsets(seed):
    torch.manual_seed(seed)
    width = (32, 48, 64, 100, 384)[seed]
    x, weight, bias = torch.randn(3, 40, width), torch.randn(24, width), torch.randn(24)
    x[:, :, 1] *= 30
    x[:, 6] *= 100
    exact = (x.double() + 5) @ weight.double().T + bias
    product = products.CentredProduct(weight, bias, rounds=True)
    product(torch.randn(40, width), 1)  # calibrated on tokens that have none of them
    ours = product(x.flatten(0, 1) + 5, 3).view(exact.shape)
    assert 1e-4 < ((ours - exact).norm(dim=2) / exact.norm(dim=2)).mean() < 0.025


def test_tokens_that_are_all_alike_and_weights_of_zero_stay_finite():
    product = products.CentredProduct(torch.zeros(8, 32), torch.ones(8), rounds=True)
    for _ in range(2):
        assert torch.equal(product(torch.ones(10, 32), 2), torch.ones(10, 8))


def test_without_vnni_the_largest_products_do_not_saturate():
    script = """
import torch
from tilebank.models.tile.products import IntegerProduct, integer_weight_limit
weight = torch.ones(16, 64) * torch.tensor([[1.0], [-1.0]]).repeat(8, 1)
sums = IntegerProduct(weight, integer_weight_limit())(torch.full((8, 64), 255, dtype=torch.uint8))
print(float((sums / (127 * weight.sum(1)) - 1).abs().max()))
"""
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    assert float(subprocess.check_output([sys.executable, "-c", script], env=limited)) < 0.01


@pytest.mark.parametrize("size", [1, 40])
def test_attention_in_bfloat16_withstands_large_keys_and_scores(size):
    torch.manual_seed(0)
    qkv = torch.randn(2, 20, 3, 2, 16)
    qkv[:, :, 1] += 100
    qkv[0, 4, :2, 1] = qkv[0, 4, :2, 1] + size  # a token whose score for itself may overflow
    q, k, v = qkv.double().permute(2, 0, 3, 1, 4)
    exact = (q @ k.mT / 4).softmax(3) @ v
    assert (fast_vit._attention_in_bfloat16(qkv, 20) - exact).abs().mean() < 0.005


def of_transformers(name, **settings):
    tiny = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
    tiny |= {"image_size": 56, "patch_size": 14} | settings
    encoder = dataclasses.replace(resolve(name), input_px=56)
    kind, config, options = loaders.transformers_class(
        encoder.architecture, {"vision_config": tiny} if name == "plip" else tiny
    )
    return TileNetwork(encoder, Transformers(randomised(kind(config, **options)))).eval()


def of_timm(name, **arguments):
    encoder = resolve(name)
    arguments = {**encoder.arguments, "depth": 2, "embed_dim": 64, "num_heads": 2, "img_size": 56} | arguments
    encoder = dataclasses.replace(encoder, input_px=56, arguments=arguments | {"patch_size": 14})
    return TileNetwork(encoder, randomised(loaders.create_timm(encoder))).eval()


@pytest.mark.parametrize(
    ("make", "name", "settings"),
    [
        (of_timm, "uni", {}),
        (of_timm, "uni2_h", {"embed_dim": 48}),
        (of_timm, "musk", {}),
        (of_timm, "dino_vits16", {"qkv_bias": False}),
        (of_transformers, "phikon", {}),
        (of_transformers, "midnight", {"use_swiglu_ffn": True}),
        (of_transformers, "hibou_b", {"num_register_tokens": 4}),
        (of_transformers, "plip", {}),
    ],
)
def test_each_kind_of_vit_has_lean_blocks_that_give_its_librarys_vectors(make, name, settings):
    exact, batch = make(name, **settings), torch.from_numpy(tiles(3, 56))
    for exact.mean_token in (False, True):
        for precision, least in (("float32", 0.999999), ("int8", 0.9995)):
            placed = Placed(exact, CPU, precision)
            assert placed.lean and cosines(placed(batch, 2), exact(batch)).min() > least


@pytest.mark.parametrize("arguments", [{"qk_norm": True}, {"act_layer": "relu"}, {"act_layer": "gelu_tanh"}])
def test_a_vit_with_anything_else_is_left_alone(arguments):
    exact, batch = of_timm("uni", **arguments), torch.from_numpy(tiles(2, 56))
    engine = EncoderEngine(exact, CPU, "int8", None, False)
    assert not has_fast_parts(exact) and engine.new_slide(0) is None
    torch.testing.assert_close(engine(batch).float(), exact(batch), rtol=2e-3, atol=2e-3)


def test_a_resnet_says_that_it_has_no_int8_form_and_runs_as_by_default(caplog):
    encoder = resolve("resnet18")
    exact = TileNetwork(encoder, loaders.create_timm(encoder).requires_grad_(False)).eval()
    slide = EncoderEngine(exact, CPU, "int8", None, False).new_slide(0)
    assert "resnet18 has no int8 form" in caplog.text and slide.least == shortcuts.OPENING_TILES


def test_a_dry_run_times_int8_on_however_few_tiles(vit, monkeypatch):
    precisions = []
    run = shortcuts.Shortcuts.run
    monkeypatch.setattr(shortcuts.Shortcuts, "run", lambda *args: precisions.append(args[1].precision) or run(*args))
    monkeypatch.setattr(estimate, "TRIAL_SECONDS", 1e-9)
    estimate._seconds_per_tile(Runner([vit[0]], device="cpu"), "vit", 56)
    assert precisions == ["int8", "int8"]


def test_int8_is_refused_on_a_gpu():
    with pytest.raises(EncoderError, match="only on a CPU"):
        EncoderEngine(loaders.load(stub(lambda images: images))[0], torch.device("cuda"), "int8", None, None)


def test_int8_is_the_default_for_a_slide_that_repays_its_check_and_ignores_the_batch(vit):
    encoder, model = vit
    batch, runner = tiles(45, 56), Runner([encoder], device="cpu")
    vectors, precision = encode(runner, batch)
    assert precision == "int8" and cosines(vectors, model(normalised(batch, encoder))).mean() > 0.9995
    assert encode(runner, batch[:31])[1] == "float32"
    again, precision = encode(Runner([encoder], device="cpu", precision="int8", batch_size=7), batch[30::-1].copy())
    assert precision == "int8"
    np.testing.assert_array_equal(again[::-1], vectors[:31])


def spoil(monkeypatch, is_spoilt):
    """Make rounded products wrong wherever `is_spoilt(product, tiles)`."""
    run, forward, current = Placed.__call__, products.RoundedProduct.forward, []
    monkeypatch.setattr(Placed, "__call__", lambda self, batch, size: current.append(batch) or run(self, batch, size))

    def wrong(self, *tensors):
        return forward(self, *tensors) * (-3 if is_spoilt(self, current[-1]) else 1)

    monkeypatch.setattr(products.RoundedProduct, "forward", wrong)


def test_a_stain_that_fails_late_is_redone_and_changes_no_other_slide(vit, monkeypatch):
    encoder, model = vit
    usual, odd = tiles(32, 56), np.concatenate([tiles(32, 56, seed=1), tiles(8, 56) // 4])
    before, _ = encode(Runner([encoder], device="cpu"), usual)
    spoil(monkeypatch, lambda _, batch: batch.max() < 64)
    runner = Runner([encoder], device="cpu", batch_size=8)
    vectors, precision = encode(runner, odd)
    assert precision in ("int8+bfloat16", "int8+float32")
    assert cosines(vectors, model(normalised(odd, encoder))).min() > 0.999
    np.testing.assert_array_equal(encode(runner, usual)[0], before)


def test_the_most_sensitive_layers_are_left_unrounded_until_it_passes(vit, monkeypatch):
    encoder, model = vit
    runner, batch = Runner([encoder], device="cpu", batch_size=32), tiles(32, 56)
    (blocks,) = runner._engine(encoder).shortcuts.placed("int8").lean
    sensitive = blocks.branches[3].last
    spoil(monkeypatch, lambda product, _: product is sensitive.rounded)
    vectors, precision = encode(runner, batch)
    assert precision == "int8" and cosines(vectors, model(normalised(batch, encoder))).mean() > 0.9995
    rounding = [part.rounds for part in blocks.modules() if isinstance(part, products.CentredProduct)]
    assert not sensitive.rounds and rounding.count(False) == shortcuts.FASTEST_FIRST[1].spared


def test_int8_vectors_join_a_float32_model_and_each_pseudo_slide_chooses_alone(vit, store, tmp_path):
    from PIL import Image

    def ingest(cohort, sizes, **options):
        for patient, size in sizes.items():
            (folder := tmp_path / cohort / patient).mkdir(parents=True)
            for number, tile in enumerate(tiles(size, 56, seed=size)):
                Image.fromarray(tile).save(folder / f"{number}.png")
        pattern = r"^(?P<patient>\w+)/"
        store.ingest_patches(tmp_path / cohort, cohort=cohort, models=vit[0], pattern=pattern, device="cpu", **options)

    ingest("old", {"a": 33}, precision="float32")
    ingest("new", {"b": 2, "c": 32})
    used = dict(store.sql("select tiles, precision from features").rows())
    assert used == {33: "float32", 2: "float32", 32: "int8"}
