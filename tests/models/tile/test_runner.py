import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests.models.makers import cosines, encode, normalised, small, stub, tiles
from tilebank.errors import EncoderError, InputError, SlideError
from tilebank.models import Encoder
from tilebank.models.catalogue import resolve
from tilebank.models.tile import engine, pipeline
from tilebank.models.tile.runner import Runner

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def colour(images):
    return images.mean((2, 3))


def test_tiles_reach_a_network_as_rgb_scaled_once_with_its_own_statistics():
    batch = np.full((1, 32, 32, 3), (255, 51, 0), np.uint8)
    vectors = encode(stub(colour, mean=(0.5, 0.1, 0.3), std=(0.25, 0.5, 0.1), input_px=48), batch)
    np.testing.assert_allclose(vectors["stub"], [[2, 0.2, -3]], rtol=1e-3)


def test_mean_rgb_is_the_mean_colour():
    batch = tiles(3, 32)
    np.testing.assert_allclose(encode(resolve("mean_rgb"), batch)["mean_rgb"], batch.mean((1, 2)) / 255, atol=5e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "px"), [("gigapath", 224), ("uni", 512), ("virchow", 256)])
def test_resizing_and_cropping_match_torchvision_on_pillow(name, px, device):
    from torchvision import transforms

    fields = {key: getattr(resolve(name), key) for key in ("input_px", "resize_px", "interpolation")}
    batch = tiles(1, px + 64)[:, :px]  # wider than high
    mode = transforms.InterpolationMode("bilinear" if name == "uni" else "bicubic")
    steps = [transforms.Resize(256 if name == "gigapath" else 224, mode), transforms.CenterCrop(224)]
    expected = transforms.Compose([*steps, transforms.ToTensor()])(Image.fromarray(batch[0]))
    pixels = encode(stub(lambda images: images.flatten(1), **fields), batch, device=device)["stub"]
    assert np.abs(pixels - expected.flatten().numpy()).mean() < 0.5 / 255


def test_the_mean_token_skips_registers_and_comes_from_the_same_pass():
    passes = []

    def numbered(images):
        passes.append(len(images))
        return torch.arange(9.0).view(1, 9, 1).expand(len(images), 9, 2)

    runner = Runner([stub(numbered, prefix_tokens=5)], mean_token=True, device="cpu")
    passes.clear()
    results = runner.encode([tiles(3, 16)])
    assert (results["stub"].vectors[0, 0], results["stub_mean"].vectors[0, 0], passes) == (0, 6.5, [3])
    with pytest.raises(EncoderError, match="prefix_tokens"):
        Runner([stub(numbered)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_size", [None, 1, 7])
@pytest.mark.parametrize("name", ["uni", "virchow2"])
def test_vectors_keep_their_order_at_any_batch_size_while_the_caller_reuses_its_buffer(
    name, batch_size, device, tmp_path
):
    encoder, model = small(name, tmp_path, img_size=112, drop_rate=0.5, proj_drop_rate=0.5)
    encoder, batch = dataclasses.replace(encoder, input_px=112), tiles(30, 112)

    def reusing():
        buffer = np.empty_like(batch)
        for start, stop in [(0, 1), (1, 1), (1, 20), (20, 30)]:
            buffer[: stop - start] = batch[start:stop]
            yield buffer[: stop - start]

    results = Runner([encoder, resolve("mean_rgb")], batch_size=batch_size, device=device).encode(reusing())
    atol = 3e-3 if device == "cpu" else 3e-2
    np.testing.assert_allclose(results[name].vectors, model(normalised(batch, encoder)), atol=atol)
    np.testing.assert_allclose(results["mean_rgb"].vectors, batch.mean((1, 2)) / 255, atol=5e-4)
    assert results[name].provenance["precision"] == ("float32" if device == "cpu" else "float16")


def test_only_the_named_outputs_run_and_an_empty_slide_gives_no_rows():
    runner = Runner([stub(colour, "a"), stub(colour, "b")])
    assert list(runner.encode([tiles(2, 16)], ["b"])) == ["b"]
    assert runner.encode([])["a"].vectors.shape == (0, 3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_reader_that_fails_leaves_the_runner_usable(device):
    def failing():
        yield tiles(9, 16, seed=1)
        raise OSError("cut short")

    runner, batch = Runner([stub(colour)], batch_size=4, device=device), tiles(2, 16)
    with pytest.raises(OSError, match="cut short"):
        runner.encode(failing())
    np.testing.assert_allclose(runner.encode([batch])["stub"].vectors, batch.mean((1, 2)) / 255, atol=1e-3)


def overflowing(images):
    """Its sum overflows float16 for a white tile."""
    return colour(images) * 40000 * 2 / 40000


def shades(*values):
    return np.stack([np.full((8, 8, 3), value, np.uint8) for value in values])


@pytest.mark.parametrize("device", DEVICES)
def test_tiles_that_overflow_half_precision_are_redone_and_that_is_recorded(device):
    result = Runner([stub(overflowing)], precision="float16", device=device).encode([shades(51, 255, 102)])["stub"]
    np.testing.assert_allclose(result.vectors[:, 0], [0.4, 2, 0.8], rtol=2e-3)
    assert result.provenance["precision"] == "float16+float32"


@pytest.mark.parametrize("value", [float("nan"), 1e5])
def test_values_that_float16_cannot_store_fail_the_slide(value):
    runner = Runner([stub(lambda images: torch.where(colour(images) > 0.9, value, 1.0))])
    with pytest.raises(SlideError, match="not finite in float16 for 1 tile"):
        runner.encode([shades(0, 255)])


def test_a_long_job_on_a_capable_cpu_takes_bfloat16_only_where_it_agrees(monkeypatch):
    class Cancelling(torch.nn.Linear):
        def forward(self, images):
            return super().forward(colour(images) + self.lift) - self.lift

    def linear(lift):
        module = Cancelling(3, 3, bias=False)
        module.weight.data, module.lift = torch.eye(3), lift
        return Encoder(name=f"lift_{lift}", build=lambda: module, mean=(0, 0, 0), std=(1, 1, 1), input_px=None)

    monkeypatch.setattr(engine, "has_fast_bfloat16", lambda device: True)
    runner = Runner([linear(0), linear(100)], device="cpu", compile=False, batch_size=4)
    assert {result.provenance["precision"] for result in runner.encode([tiles(12, 8)]).values()} == {"float32"}
    runner.expected_tiles = 10**12
    assert [result.provenance["precision"] for result in runner.encode([tiles(4, 8)]).values()] == [
        "bfloat16",
        "float32",
    ]


def test_the_batch_shrinks_until_it_fits_in_memory():
    def greedy(images):
        torch.empty(2**50 if len(images) > 3 else 1)
        return colour(images)

    batch = tiles(20, 16)
    vectors = encode(stub(greedy), batch, batch_size=16, device="cpu")["stub"]
    np.testing.assert_allclose(vectors, batch.mean((1, 2)) / 255, atol=5e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_encoders_that_do_not_fit_together_take_turns_on_one_reading(device, tmp_path, monkeypatch):
    encoders = [dataclasses.replace(small(n, tmp_path, img_size=32)[0], input_px=32) for n in ("uni", "kaiko_vits8")]
    batch, most_placed = tiles(22, 32), []
    together = Runner(encoders, batch_size=4, device=device).encode([batch])
    runner = Runner(encoders, batch_size=4, device=device)
    runner._pipeline.weight_budget = 1
    monkeypatch.setattr(pipeline, "WINDOW_BYTES", batch[:4].nbytes)

    def watched():
        for tile in batch:
            most_placed.append(sum(bool(each.placed) for each in runner._engines.values()))
            yield tile[None]

    apart = runner.encode(watched())
    assert max(most_placed) == 1
    for name in together:
        np.testing.assert_array_equal(apart[name].vectors, together[name].vectors)


def test_without_a_compiler_a_compiled_run_still_finishes(monkeypatch):
    def no_compiler(*_):
        raise OSError("no C++ compiler")

    compile, batch = torch.compile, tiles(4, 16)
    monkeypatch.setattr(torch, "compile", lambda network, **_: compile(network, backend=no_compiler))
    vectors = encode(stub(colour), batch, compile=True, batch_size=4, device="cpu")["stub"]
    np.testing.assert_allclose(vectors, batch.mean((1, 2)) / 255, atol=5e-4)


def test_a_compiled_network_sees_one_batch_shape(monkeypatch):
    shapes = []

    def noting(graph, inputs):
        shapes.append(len(max(inputs, key=torch.numel)))
        return graph

    compile, batch = torch.compile, tiles(23, 16)
    monkeypatch.setattr(torch, "compile", lambda network, **options: compile(network, backend=noting, **options))
    runner = Runner([stub(colour)], compile=True, batch_size=8, device="cpu")
    for size in (23, 9):
        vectors = runner.encode([batch[:size]])["stub"].vectors
        np.testing.assert_allclose(vectors, batch[:size].mean((1, 2)) / 255, atol=5e-4)
    assert shapes == [8]


def test_a_recipe_follows_the_tensors_and_not_their_file_or_the_device(tmp_path):
    from safetensors.torch import save_file

    encoder, model = small("uni", tmp_path)
    recipe = Runner([encoder]).outputs["uni"].recipe
    save_file(model.state_dict(), tmp_path / "same.safetensors")
    moved = dataclasses.replace(encoder, name="moved", weights=tmp_path / "same.safetensors")
    assert Runner([moved], precision="bfloat16", batch_size=1).outputs["moved"].recipe == recipe
    small("uni", tmp_path, seed=1)
    assert [key for key, value in Runner([encoder]).outputs["uni"].recipe.items() if recipe[key] != value] == [
        "weights"
    ]
    assert Runner([dataclasses.replace(moved, std=(1, 1, 1))]).outputs["moved"].recipe != recipe


def test_known_recipes_and_mean_rgb_need_no_torch(tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    small("dino_vits16", tmp_path)
    path = tmp_path / "mine.toml"
    path.write_text(
        'base = "dino_vits16"\ndim = 48\nweights = "dino_vits16.pth"\n'
        "arguments = { depth = 2, embed_dim = 48, num_heads = 2 }"
    )
    digest = Runner([resolve(path)]).outputs["mine"].recipe["weights"]
    script = f"""
import sys, numpy
from tilebank.models import catalogue
from tilebank.models.tile import runner
runner = runner.Runner(catalogue.resolve_all([{str(path)!r}, "mean_rgb"])[0])
runner.encode([numpy.zeros((1, 8, 8, 3), "uint8")], ["mean_rgb"])
print(runner.outputs["mine"].recipe["weights"], {{"torch", "lance", "polars"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [digest, "set()"]


def test_bad_input_is_refused_by_name():
    with pytest.raises(InputError, match="uint8"):
        encode(stub(colour), tiles(1, 16) / 255)
    with pytest.raises(InputError, match="no device 'tpu'"):
        encode(stub(colour), tiles(1, 16), device="tpu")
    with pytest.raises(EncoderError, match="declares dim = 4 but gives 3"):
        Runner([stub(colour, dim=4)])
    with pytest.raises(EncoderError, match="tensor of vectors"):
        Runner([stub(lambda images: {"features": images})])
    with pytest.raises(EncoderError, match="cannot encode these tiles"):
        encode(stub(lambda images: images.reshape(-1, 3 * 224 * 224)), tiles(1, 16))


@needs_cuda
@pytest.mark.parametrize("name", ["uni", "virchow2", "resnet18"])
def test_a_compiled_gpu_run_agrees_with_plain_timm(name, tmp_path):
    encoder, model = small(name, tmp_path)
    batch = tiles(64 + 50)
    results = Runner([encoder], compile=True, batch_size=64, mean_token=True).encode([batch])
    assert cosines(results[name].vectors, model(normalised(batch, encoder))).min() > 0.9995


@needs_cuda
def test_a_gpu_that_runs_out_of_memory_backs_off(tmp_path):
    encoder, model = small("uni", tmp_path, embed_dim=1024, num_heads=16)
    batch, total = tiles(600), torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (500 << 20)) / total)
    try:
        runner = Runner([encoder])
        vectors = runner.encode([batch])["uni"].vectors
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert runner._engines["uni"].batch_size < 256
    assert cosines(vectors, model.cuda()(normalised(batch, encoder).cuda()).cpu()).min() > 0.9995


@pytest.mark.parametrize("device", DEVICES)
def test_a_gpu_gives_up_a_precision_that_keeps_overflowing(device):
    runner = Runner([encoder := stub(overflowing)], device=device, batch_size=16)
    runner._engine(encoder).precisions = ["float16", "bfloat16", "float32"]  # as on a GPU
    slides = [shades(*range(51, 67)), *[shades(51, 255)] * 4]
    results = [runner.encode([slide])["stub"] for slide in slides]
    assert [result.provenance["precision"] for result in results] == ["float16", *["float16+float32"] * 3, "bfloat16"]
    np.testing.assert_allclose(results[-1].vectors[:, 0], [0.4, 2], rtol=2e-3)
