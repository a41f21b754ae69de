"""Tile encoders on a GPU.

The runner, from uint8 tiles in host memory to float16 vectors there, against eager timm in batches of 64 under
float16 autocast, on tiles that are already normalised and pinned. Random weights in the shapes of UNI and Virchow2,
on synthetic slides of 4,096 tiles. A long job compiles by itself; compiling is not timed. The busy share is the mean
utilisation that nvidia-smi reports over ten seconds of such slides. It needs torch and timm, but no Lance.
Most of the remaining time is float16 matrix products. Float8 is not used: emulated on DINO ViT-S/16's real weights,
it misses the cosine of 0.999.
"""

import dataclasses
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.encoder_race import compare, peer_loop, random_model, runner_loop
from benchmarks.harness import SCRATCH, Figure
from tilebank.models.catalogue import resolve

TILES = 4096


def hardware() -> str:
    return f"one {torch.cuda.get_device_name()}, torch {torch.__version__}"


def busy_share(loop: Callable[[], object]) -> float:
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    loop()
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as sampler:
        end = time.monotonic() + 10
        while time.monotonic() < end:
            loop()
        sampler.terminate()
        return statistics.mean(map(int, sampler.communicate()[0].split()))


def run() -> Iterator[Figure]:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU; its section is left as it was.")
    torch.manual_seed(0)
    tiles = np.random.default_rng(0).integers(0, 256, (TILES, 28, 28, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    for work, name in (("ViT-L/16", "uni"), ("ViT-H/14", "virchow2")):
        encoder = dataclasses.replace(resolve(name), weights=SCRATCH / f"{name}-random.safetensors")
        model = random_model(encoder, "cuda")
        save_file(model.state_dict(), encoder.weights)
        loops = {
            "peers": peer_loop(model, encoder, tiles, "cuda"),
            "uncompiled": runner_loop(encoder, tiles, "cuda", compile=False),
            "compiled": runner_loop(encoder, tiles, "cuda", compile=True),
        }
        yield from compare(work, loops, repeats=3, warm_up=TILES)
        ours, theirs = busy_share(loops["compiled"]), busy_share(loops["peers"])
        yield Figure(f"{work}, GPU busy", f"{ours:.0f}%", f"eager timm: {theirs:.0f}%", "", "90%", ours > 90)
