"""Tile encoders on one CPU core.

The runner's default path, from uint8 tiles to float16 vectors, against eager timm on tiles that are already normalised.
DINOv2's baseline is timm's network of that shape. Real H&E tiles, CPU time. The path is the one that a slide of those
tiles chooses, and each rate includes the 8 plain tiles that check a slide of 1,000. The shapes of ViT-L (UNI), ViT-H
(Virchow2) and CTransPath have random weights. The share of the limit is the time that the network's matrix products
would take at the rate of one large oneDNN product of that precision, over the time taken.
On a processor with VNNI the ViTs' goals are 4x to 6x, and the rows "without VNNI" hold oneDNN and torch to AVX2, for
the baseline too. On any other their goal is 1.5x.
"""

import dataclasses
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.encoder_race import peer_loop, random_model
from benchmarks.harness import DATA, HAS_BFLOAT16, HAS_VNNI, SCRATCH, Figure, race, speedup
from tilebank.models import Encoder
from tilebank.models.catalogue import resolve
from tilebank.models.tile import products
from tilebank.models.tile.loaders import create_timm
from tilebank.models.tile.runner import Runner
from tilebank.models.tile.shortcuts import CHECKED_TILES, CheckedSlide

CHECKED_SHARE = 2 * CHECKED_TILES / 1000
WITHOUT_VNNI = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
# The title, the tiles that are timed and the goal.
CASES = {
    "resnet50": ("ResNet-50", 32, 3),
    "ctranspath": ("CTransPath's shape", 32, 2),
    "dino_vits16": ("DINO ViT-S/16", 32, 4),
    "dinov2_vits14": ("DINOv2-S", 32, 4),
    "dinov2_vitb14": ("DINOv2-B", 16, 4),
    "uni": ("ViT-L/16's shape", 8, 6),
    "virchow2": ("ViT-H/14's shape", 4, 6),
}
NOT_ROUNDED, GOAL_WITHOUT_VNNI = ("resnet50", "ctranspath"), 1.5
IN_TIMM = {"dinov2_vits14": "vit_small_patch14_dinov2", "dinov2_vitb14": "vit_base_patch14_dinov2"}


def real_tiles(number: int) -> np.ndarray:
    image = np.asarray(Image.open(DATA / "slides" / "CMU-1-Small-Region.svs").convert("RGB"))
    corners = np.random.default_rng(0).integers((600, 800), (2600, 1400), (number, 2))
    return np.stack([image[y : y + 224, x : x + 224] for y, x in corners])


def encoder_and_peer(name: str) -> tuple[Encoder, torch.nn.Module]:
    encoder = resolve(name)
    if name in IN_TIMM:
        return encoder, timm.create_model(IN_TIMM[name], img_size=224, num_classes=0)
    if encoder.weights.startswith("hf:timm/"):
        return encoder, timm.create_model(encoder.weights.removeprefix("hf:timm/"), pretrained=True, num_classes=0)
    encoder = dataclasses.replace(encoder, weights=SCRATCH / f"{name}-cpu.safetensors", sha256="", entry="", rename=())
    model = create_timm(encoder) if name == "ctranspath" else random_model(encoder, "cpu")
    save_file(model.state_dict(), encoder.weights)
    return encoder, model


@cache
def limit(precision: str) -> float:
    """Operations a second of one large product."""
    x, weight = torch.rand(1024, 1024), torch.rand(4096, 1024)
    if precision == "int8":
        x, product = (255 * x).to(torch.uint8), products.RoundedProduct(weight, x[0]).product
    else:
        x, product = x.to(dtype := getattr(torch, precision)), products.PackedProduct(weight, None, dtype)
    return 2 * 1024 * weight.numel() / race({"": lambda: product(x)}, repeats=15, clock=time.process_time)[""]


def operations(model: torch.nn.Module) -> float:
    """Of a tile's matrix products and convolutions, with attention spelt out so that it is counted."""
    math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math, FlopCounterMode(display=False) as counter:
        model.requires_grad_(False)(torch.zeros(1, 3, 224, 224))
    return counter.get_total_flops()


def measure(name: str, number: int, goal: float, suffix: str = "") -> Figure:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    encoder, model = encoder_and_peer(name)
    tiles = real_tiles(number)
    engine = Runner([encoder], device="cpu")._engine(encoder)
    slide: CheckedSlide = engine.new_slide(0)
    slide.least = 1  # as if it were long enough
    slide.add(torch.from_numpy(tiles))
    slide.settle()
    (precision,) = slide.precisions
    plain = engine.shortcuts.plain(torch.from_numpy(tiles[1:3]), 1)
    cosine = torch.cosine_similarity(slide.parts[0][1:3].double(), plain.double()).mean()
    peers = peer_loop(model, encoder, tiles, "cpu")
    peers(1)
    seconds = race({"peers": peers}, repeats=1, clock=time.process_time)
    seconds |= race({"ours": partial(slide.encode, torch.from_numpy(tiles), slide.shortcut)}, 3, time.process_time)
    ours = seconds["ours"] + CHECKED_SHARE * seconds["peers"]
    share = number * operations(model) / limit(precision) / ours
    title = f"{CASES[name][0]}{suffix}: {precision}, cosine {cosine:.5f}, {share:.0%} of the limit"
    return speedup(title, ours, "eager timm", seconds["peers"], goal, amount=number, unit="tiles/s")


def run() -> Iterator[Figure]:
    for name, (_, number, goal) in CASES.items():
        yield measure(name, number, goal if HAS_VNNI or name in NOT_ROUNDED else GOAL_WITHOUT_VNNI)
    if HAS_VNNI:
        command = [sys.executable, "-m", __name__]
        for line in subprocess.check_output(command, env=os.environ | WITHOUT_VNNI, text=True).splitlines():
            yield Figure(*json.loads(line))
    for precision in ("int8", *["bfloat16"] * HAS_BFLOAT16, "float32"):
        yield Figure(f"the limit in {precision}", f"{limit(precision) / 1e9:,.0f} G operations/s")


if __name__ == "__main__":
    for name in ("dino_vits16", "dinov2_vits14"):
        print(json.dumps(dataclasses.astuple(measure(name, 16, GOAL_WITHOUT_VNNI, " without VNNI"))))
