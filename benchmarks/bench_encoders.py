"""Tile encoders on one CPU core.

The runner, from uint8 tiles to float16 vectors, against eager timm in batches of 64 on tiles that are already
normalised. Real weights, 64 H&E tiles, CPU time. A long job may compile, which is not timed.
The last row is the limit that float32 matrix products set on this core. Only bfloat16 units, which the runner uses
where a CPU has them, get past it.
"""

import time
from collections.abc import Iterator

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks.encoder_race import PEER_BATCH, compare, peer_loop, runner_loop
from benchmarks.harness import DATA, Figure, race
from tilebank.models.catalogue import resolve

VIT_S_FLOPS = 9.2e9  # a tile


def real_tiles(number: int) -> np.ndarray:
    image = np.asarray(Image.open(DATA / "slides" / "CMU-1-Small-Region.svs").convert("RGB"))
    corners = np.random.default_rng(0).integers((600, 800), (2600, 1400), (number, 2))
    return np.stack([image[y : y + 224, x : x + 224] for y, x in corners])


def run() -> Iterator[Figure]:
    torch.set_num_threads(1)
    tiles = real_tiles(PEER_BATCH)
    for work, name in (("ResNet-50", "resnet50"), ("ViT-S/16", "dino_vits16")):
        encoder = resolve(name)
        model = timm.create_model(encoder.weights.removeprefix("hf:timm/"), pretrained=True, num_classes=0)
        loops = {
            "peers": peer_loop(model, encoder, tiles, "cpu"),
            "short job": runner_loop(encoder, tiles, "cpu", compile=False),
            "long job": runner_loop(encoder, tiles, "cpu", compile=True),
        }
        yield from compare(work, loops, repeats=1, warm_up=4, clock=time.process_time)
    a, b = torch.rand(1024, 1024), torch.rand(1024, 1024)
    rate = 2 * 1024**3 / race({"product": lambda: a @ b}, repeats=9, clock=time.process_time)["product"]
    yield Figure("ViT-S/16, if it ran at the speed of a large matrix product", f"{rate / VIT_S_FLOPS:.1f} tiles/s")
