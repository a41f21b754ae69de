"""A fast path that is wrong never gives its vectors."""

import dataclasses
import re

import numpy as np
import pytest
import torch

from tests.models.makers import normalised, small, stub, tiles
from tilebank.errors import EncoderError
from tilebank.models.tile import engine, fast_vit
from tilebank.models.tile.loaders import load
from tilebank.models.tile.networks import TileNetwork
from tilebank.models.tile.runner import Runner

FAULTS = {
    "turned": lambda tokens: tokens.roll(1, -1),
    "not finite": lambda tokens: tokens * torch.nan,
    "raises": lambda tokens: tokens.view(7, 7, 7),
    "patch tokens only": lambda tokens: torch.cat([tokens[:, :1], -tokens[:, 1:]], 1),
    "last tile only": lambda tokens: torch.cat([tokens[:-1], -tokens[-1:]]),
}


@pytest.fixture
def vit(tmp_path):
    """A small ViT with registers, and what plain timm makes of some tiles."""
    encoder, model = small("virchow2", tmp_path, img_size=112)
    encoder, batch = dataclasses.replace(encoder, name="vit", input_px=112), tiles(64, 112)
    tokens = model.forward_features(normalised(batch, encoder))
    return encoder, batch, {"vit": tokens[:, 0], "vit_mean": tokens[:, 5:].mean(1)}


def run(encoder, batch, **options):
    return Runner([encoder], device="cpu", mean_token=True, **options).encode([batch])


def assert_right(results, expected, atol=3e-3):
    for name, vectors in expected.items():
        np.testing.assert_allclose(results[name].vectors, vectors, atol=atol)


def spoil_compiled_code(monkeypatch, fault):
    """Returns the list of the compiled code's calls."""
    calls, compile = [], torch.compile

    def backend(graph, _):
        def code(*inputs):
            calls.append(1)
            return [fault(output) for output in graph(*inputs)]

        return code

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda code, **_: compile(code, backend=backend, dynamic=False))
    return calls


@pytest.mark.parametrize("precision", [None, "float32", "float16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_lean_blocks_give_way_to_the_plain_ones(fault, precision, vit, monkeypatch):
    encoder, batch, expected = vit
    forward = fast_vit.LeanBlocks.forward
    monkeypatch.setattr(fast_vit.LeanBlocks, "forward", lambda self, tokens: FAULTS[fault](forward(self, tokens)))
    assert_right(run(encoder, batch, precision=precision), expected, 3e-2 if precision == "float16" else 3e-3)


@pytest.mark.parametrize("fault", [lambda x: x * 1.1, lambda x: x.flip(0)], ids=["longer", "out of order"])
def test_a_wrongly_compiled_network_gives_way_though_the_first_slide_was_too_small_for_it(fault, monkeypatch, caplog):
    calls, batch = spoil_compiled_code(monkeypatch, fault), tiles(32, 8)
    encoder = stub(lambda images: images.mean((2, 3)))
    runner = Runner([encoder], precision="float32", compile=True, batch_size=8, device="cpu")
    for size in (1, 32):
        vectors = runner.encode([batch[:size]])["stub"].vectors
        np.testing.assert_allclose(vectors, batch[:size].mean((1, 2)) / 255, atol=5e-4)
    assert len(calls) == 1 and "compiled, it has a cosine of 0." in caplog.text


def test_wrongly_compiled_kernels_give_way_though_only_a_large_batch_uses_them(vit, monkeypatch):
    encoder, batch, expected = vit
    calls = spoil_compiled_code(monkeypatch, lambda x: x.roll(1, -1))
    runner = Runner([encoder], device="cpu", mean_token=True, precision="float32", compile=True, batch_size=64)
    runner.encode([batch[:20]])
    assert not calls
    assert_right(runner.encode([batch]), expected)
    assert calls


@pytest.mark.parametrize(("precision", "checked"), [("float32", 4), ("float16", 16)])
def test_sound_paths_are_kept_and_cost_a_few_plain_tiles_once(precision, checked, vit, monkeypatch):
    encoder, batch, _ = vit
    calls, plain, forward = spoil_compiled_code(monkeypatch, lambda x: x), [], TileNetwork.forward

    def counting(self, tiles):
        plain.append(0 if isinstance(self.body.blocks, fast_vit.LeanBlocks) else len(tiles))
        return forward(self, tiles)

    monkeypatch.setattr(TileNetwork, "forward", counting)
    runner = Runner([encoder], device="cpu", precision=precision, compile=True, batch_size=64)
    for size in (1, 2, 30):
        runner.encode([batch[:size]])
    assert sum(plain) == checked
    for _ in range(2):
        calls.clear()
        runner.encode([batch])
        assert calls and sum(plain) == 2 * checked


def coarse(images):
    """Half precision keeps little of a colour that was added to 300."""
    return images.mean((2, 3)) + 300 - 300


@pytest.mark.parametrize("pinned", [False, True])
def test_a_given_precision_that_disagrees_is_refused_with_its_cosine(pinned):
    batch = tiles(16, 8)
    plain = torch.tensor(batch.mean((1, 2)) / 255).half()
    rough = coarse(plain[..., None, None]).double()
    cosine = (2 * (rough * plain).sum(1) / (rough.square() + plain.double().square()).sum(1)).mean()
    encoder = stub(coarse, precision="float16" if pinned else None)
    runner = Runner([encoder], precision=None if pinned else "float16", batch_size=16)
    for _ in range(2):
        with pytest.raises(EncoderError, match=r"where 0\.995 is needed") as refusal:
            runner.encode([batch])
        measured = re.search(r"mean cosine of (\S+)", str(refusal.value))[1]
        assert float(measured) == pytest.approx(float(cosine), abs=1e-3)
        assert ("--precision" in str(refusal.value)) != pinned


def test_a_first_slide_of_one_easy_tile_does_not_end_the_check():
    runner = Runner([stub(coarse)], precision="float16")
    assert runner.encode([np.full((1, 8, 8, 3), 255, np.uint8)])["stub"].vectors.tolist() == [[1, 1, 1]]
    with pytest.raises(EncoderError, match="mean cosine"):
        runner.encode([tiles(16, 8)])


def test_a_small_mean_token_cannot_hide_behind_a_large_class_token():
    def tokens(images):
        return torch.stack([1000 * images.mean((2, 3)), coarse(images)], 1)

    encoder, batch = stub(tokens, prefix_tokens=1), tiles(16, 8)
    assert Runner([encoder], precision="float16").encode([batch])["stub"].provenance["precision"] == "float16"
    with pytest.raises(EncoderError, match="mean cosine"):
        run(encoder, batch, precision="float16")


def test_a_gpus_precisions_are_tried_in_turn():
    batch = torch.from_numpy(tiles(16, 8))
    for function, chosen in [(coarse, "bfloat16"), (lambda images: images.mean((2, 3)), "float16")]:
        stepping = engine.EncoderEngine(load(stub(function))[0], torch.device("cpu"), None, 16, False)
        stepping.precisions = ["float16", "bfloat16", "float32"]  # autocast leaves sums in float32
        np.testing.assert_allclose(stepping(batch), batch.float().mean((1, 2)) / 255, atol=1e-3)
        assert stepping.precisions[0] == chosen


def test_an_ingest_at_a_precision_that_disagrees_stores_nothing(store, data):
    with pytest.raises(EncoderError, match="mean cosine"):
        slide = data / "slides" / "CMU-1-Small-Region.svs"
        store.ingest(slide, cohort="c", models=[stub(lambda x: x.mean((2, 3)) + 900 - 900)], precision="float16")
    store.refresh()
    assert store.sql("select count(*) as n from models")["n"][0] == 0
