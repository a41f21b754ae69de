"""What a dry run expects: the tile of each encoder, how many tiles, disk and time."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tilebank.errors import count
from tilebank.ingest.service.jobs import SlideJob
from tilebank.ingest.service.meter import duration
from tilebank.ingest.tiling import Tiling
from tilebank.models.encoder import Encoder, EncoderRecord
from tilebank.models.tile.runner import Runner
from tilebank.output.progress import size

TRIAL_SECONDS = 0.5
READ_PER_CORE = 1000  # tiles a second, roughly
BYTES_PER_TILE = 45  # of coordinates and quality


def describe_tiles(records: Sequence[EncoderRecord], chosen: Mapping[str, Sequence[Tiling]]) -> str:
    """A table of the tile that each encoder gets, beside the one that its makers used."""
    rows = [("encoder", "gets", "its makers' tile", "")]
    for record in records:
        least = record.least_px if isinstance(record, Encoder) else 0
        for tiling in chosen[record.name]:
            enlarged = f"enlarged to {least} px" if tiling.tile_px < least else ""
            rows.append((record.name, _tile(tiling), _tile(record), enlarged))
        if not chosen[record.name]:
            rows.append((record.name, "the stored tiles", _tile(record), ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _tile(sizes: Tiling | EncoderRecord) -> str:
    tile_um = sizes.tile_um
    tile_px = sizes.tile_px
    if not tile_um:
        return f"{tile_px} px" if tile_px else "none stated"
    return f"{tile_um:g} µm in {tile_px} px ({tile_um / tile_px:.2f} mpp)" if tile_px else f"{tile_um:g} µm"


def estimate(jobs: Sequence[SlideJob], runner: Runner, absent: Sequence[Encoder], readers: int) -> str:
    """Describe the tiles, disk and time that these jobs need at most.

    Upper bounds, since a header does not tell tissue from glass. `absent` encoders are yet to be downloaded.
    """
    tiles: Counter[tuple[str, int]] = Counter()  # by model and edge
    for job in jobs:
        tiles.update({(model, job.target.tiling.tile_px): job.most_tiles for model in job.target.models})
    total = sum(job.most_tiles for job in jobs)
    dims = {encoder.name: encoder.dim or 0 for encoder in absent} | {n: o.dim for n, o in runner.outputs.items()}
    disk = total * BYTES_PER_TILE + sum(2 * dims.get(model, 0) * number for (model, _), number in tiles.items())
    encoding = 0.0
    for (model, edge), number in tiles.items():
        # One forward pass gives an encoder's mean token too.
        with_another = model.endswith("_mean") and (model.removesuffix("_mean"), edge) in tiles
        if number and model in runner.outputs and not with_another:
            encoding += number * _seconds_per_tile(runner, model, edge)
    taken = duration(max(encoding, total / READ_PER_CORE / readers, 1))
    slides = len({job.slide.slide_id for job in jobs})
    lines = [
        f"To do: {count(slides, 'slide')}. If all were tissue: {count(total, 'tile')}, {size(disk)} of disk, "
        f"and up to {taken} of time for one worker on this machine. Glass is not stored, and takes little time."
    ]
    lines += [f"The weights of {e.name} can be had, and will be downloaded; its time is not counted." for e in absent]
    return "\n".join(lines)


def _seconds_per_tile(runner: Runner, name: str, edge: int) -> float:
    tile = np.random.default_rng(0).integers(0, 256, (1, edge, edge, 3), np.uint8)
    runner.rehearse(tile, name)  # loads it
    tiles = 1
    seconds = 0.0
    while seconds < TRIAL_SECONDS and tiles < 1024:
        tiles = tiles * 4
        began = time.perf_counter()
        runner.rehearse(tile.repeat(tiles, 0), name)
        seconds = time.perf_counter() - began
    return seconds / tiles
