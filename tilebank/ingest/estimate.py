"""What a dry run expects: tiles, disk and time."""

import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tilebank.errors import count
from tilebank.ingest.meter import duration
from tilebank.ingest.planning import Job
from tilebank.ingest.tiling import Tiling
from tilebank.models.encoder import Encoder
from tilebank.models.runner import Runner
from tilebank.progress import size

TRIAL_SECONDS = 0.5
READ_PER_CORE = 1000  # tiles a second, roughly
BYTES_PER_TILE = 45  # of coordinates and quality


def estimate(jobs: Sequence[Job], tiling: Tiling, runner: Runner, absent: Sequence[Encoder], readers: int) -> str:
    """Upper bounds, since a header does not tell tissue from glass. `absent` encoders are yet to be downloaded."""
    tiles: Counter[str] = Counter()
    for job in jobs:
        tiles.update(dict.fromkeys(job.models, job.most_tiles(tiling)))
    total = sum(job.most_tiles(tiling) for job in jobs)
    dims = {encoder.name: encoder.dim or 0 for encoder in absent} | {n: o.dim for n, o in runner.outputs.items()}
    disk = total * BYTES_PER_TILE + sum(2 * dims.get(model, 0) * number for model, number in tiles.items())
    # One forward pass gives an encoder's mean token too.
    timed = [name for name in runner.outputs if tiles[name] and name.removesuffix("_mean") not in tiles.keys() - {name}]
    encoding = sum(tiles[name] * _seconds_per_tile(runner, name, tiling.tile_px) for name in timed)
    taken = duration(max(encoding, total / READ_PER_CORE / readers, 1))
    lines = [
        f"To do: {count(len(jobs), 'slide')}. If all were tissue: {count(total, 'tile')}, {size(disk)} of disk, "
        f"and about {taken} of time for one worker on this machine. Glass is not stored, and takes little time."
    ]
    lines += [f"The weights of {e.name} can be had, and will be downloaded; its time is not counted." for e in absent]
    return "\n".join(lines)


def _seconds_per_tile(runner: Runner, name: str, edge: int) -> float:
    tile = np.random.default_rng(0).integers(0, 256, (1, edge, edge, 3), np.uint8)
    runner.encode([tile], [name])  # loads it
    tiles, seconds = 1, 0.0
    while seconds < TRIAL_SECONDS and tiles < 1024:
        tiles, began = tiles * 4, time.perf_counter()
        runner.encode([tile] * tiles, [name])
        seconds = time.perf_counter() - began
    return seconds / tiles
