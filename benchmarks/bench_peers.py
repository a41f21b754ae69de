"""Tile supply against the fastest peers.

Tiles per CPU-second from the file to normalised 224 px batches, tissue detection included, with a mean over pixels as
the encoder. Each tool runs its own pipeline and keeps tiles by its own rule; the baseline is the best of slide2vec
with cuCIM (batches of 32 and of 64) and LazySlide with fastslide. Imports and a warm-up slide are not timed.
The slides are mosaics of real H&E in Aperio's layout, in the page cache: 20,160 px square (JPEG 2000: 10,080 px at
20x). At 0.5 mpp from 20x no tool resamples; with a scanner's 0.499 mpp, tilebank does and the peers round.
The tools take turns, up to three times while a case has run for under 12 seconds, and the median counts. tilebank runs
in one process here, and normalises as it does for the catalogue's timm and transformers encoders; each tool's mean is
summed in its own memory order, at about the same cost. Beside its rate are two ceilings: that of the decoding library
alone, and with resampling.

The peers are not dependencies. Install each in an environment of its own (`pip install slide2vec`,
`pip install lazyslide fastslide`), and name its Python in `TILEBANK_SLIDE2VEC_PYTHON` and `TILEBANK_LAZYSLIDE_PYTHON`.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Figure, cpu_time, speedup
from benchmarks.mosaics import mosaic
from benchmarks.peer_tiles import MEAN, STD
from tilebank.ingest.readers import open_slide
from tilebank.ingest.tiles.cutting import cut_tiles, plan_tiles
from tilebank.ingest.tiling import Tiling
from tilebank.models.encoder import Encoder
from tilebank.models.tile.loaders import LOADERS
from tilebank.models.tile.runner import Runner

PEERS = {"slide2vec": (32, 64), "LazySlide": (32,)}
ROUNDS, SECONDS_A_CASE = 3, float(os.environ.get("TILEBANK_BENCH_PEER_SECONDS", 12))
CASES = (
    ("256 µm, 40x", partial(mosaic, 0.25), 256, 3),
    ("256 µm, 20x", partial(mosaic, 0.5), 256, 4),
    ("0.5 mpp, 40x", partial(mosaic, 0.25), 112, 3),
    ("0.5 mpp, 20x", partial(mosaic, 0.5), 112, 2),
    ("JPEG 2000, 256 µm, 20x", partial(mosaic, 0.5, 10_080, codec="jpeg2000"), 256, 2),
    ("JPEG 2000, 256 µm, 40x", partial(mosaic, 0.25, codec="jpeg2000"), 256, 2),
    ("256 µm, 20x, 85% glass", partial(mosaic, 0.5, tissue=0.15), 256, 4),
    ("0.5 mpp, 20x at 0.499 mpp, 85% glass", partial(mosaic, 0.499, tissue=0.15), 112, 2),
)


class MeanColour(torch.nn.Module):
    """The peers' encoder, summed in the order that suits tilebank's batches, whose channels come last in memory."""

    def forward(self, images):
        return images.permute(0, 2, 3, 1).mean(1).mean(1)


def ours(runner, path, tiling):
    start = cpu_time()
    with open_slide(path) as slide:
        encoded = runner.encode(batch.tiles for batch in cut_tiles(slide, tiling))
    return len(encoded["mean"].vectors), cpu_time() - start


def ceilings(path, tiling, tiles, mpp=None):
    """The rates if nothing took time but the decoder, or but reading, on the positions that are not plainly glass."""
    decoding = []

    def timed(decode, *block):
        start = time.thread_time()
        pixels = decode(*block)
        decoding.append(time.thread_time() - start)
        return pixels

    with open_slide(path, mpp) as slide:
        sampler, tile = slide.sampler(tiling.mpp), np.empty((224, 224, 3), np.uint8)
        sampler.level = replace(sampler.level, decode=partial(timed, sampler.level.decode))
        corners, start = plan_tiles(slide, tiling).xy.tolist(), time.thread_time()
        for x, y in corners:
            sampler.read(x, y, tile)
        reading = time.thread_time() - start
    return f"decoding alone {tiles / sum(decoding):,.0f}, with resampling {tiles / reading:,.0f}"


def theirs(process, batch_size, path, tiling):
    print(json.dumps({"path": str(path), "mpp": tiling.mpp, "batch_size": batch_size}), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def our_runner():
    """Through a loader, so that tiles are normalised as they are for the catalogue's encoders."""
    torch.set_num_threads(1)
    LOADERS["mean"] = lambda record, weights: MeanColour()
    return Runner([Encoder(name="mean", loader="mean", mean=MEAN, std=STD, input_px=224)], device="cpu")


def run(cases=CASES):
    tools = {"tilebank": partial(ours, our_runner())}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # cuCIM leaves a log where it runs
        for peer, batch_sizes in PEERS.items():
            if python := os.environ.get(f"TILEBANK_{peer.upper()}_PYTHON"):
                command = [python, "-P", Path(__file__).with_name("peer_tiles.py"), peer.lower()]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                process = stack.enter_context(subprocess.Popen(command, cwd=folder, **pipes))
                tools |= {f"{peer}, batch {size}": partial(theirs, process, size) for size in batch_sizes}
        for tool in tools.values():
            tool(mosaic(0.5, 3840), Tiling())
        for work, make_slide, tile_um, goal in cases:
            path, tiling, rounds = make_slide().absolute(), Tiling(tile_um), defaultdict(list)
            for _ in range(ROUNDS):
                for name, tool in tools.items():
                    rounds[name].append(tool(path, tiling))
                if sum(seconds for runs in rounds.values() for _, seconds in runs) > SECONDS_A_CASE:
                    break
            pace = {
                name: statistics.median(seconds / tiles for tiles, seconds in runs) for name, runs in rounds.items()
            }
            own, tiles = pace.pop("tilebank"), rounds["tilebank"][0][0]
            shown = f"{1 / own:,.0f} tiles/s ({ceilings(path, tiling, tiles)})"
            if best := min(pace, key=pace.get, default=None):
                yield replace(speedup(work, own, best, pace[best], goal, amount=1, unit="tiles/s"), tilebank=shown)
            else:
                yield Figure(work, shown, "no peer is installed")
