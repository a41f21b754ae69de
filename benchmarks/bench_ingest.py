"""Whole-slide ingest

An ingest is timed from the call to the published table, into a new store: loading the network, starting the readers,
finding tissue, previews and commits are all included, and importing torch is not. The bare forward pass is plain timm
on tiles that are already normalised in memory, at its best batch size, on the same cores. Slides are mosaics of real
H&E. Memory is the peak of the whole command, summed over its processes, with `mean_rgb` as the encoder.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import tilebank
from benchmarks.harness import SCRATCH, Figure, race
from benchmarks.mosaics import mosaic
from tilebank.demo.synthetic import draw_tissue, write_slide
from tilebank.models import Encoder


def run() -> Iterator[Figure]:
    yield against_the_forward_pass()
    yield five_encoders()
    yield from memory()


def ingest(paths: list[Path], models: list) -> int:
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        store = tilebank.open(folder, create=True)
        return store.ingest(paths, cohort="c", models=models, device="cpu")["tiles"].sum()


def against_the_forward_pass() -> Figure:
    import timm
    import torch

    slides = [mosaic(0.5, 7680, seed=seed) for seed in range(3)]
    network = timm.create_model("vit_small_patch16_224.dino", pretrained=True, num_classes=0).eval()
    tiles = torch.randn(32, 3, 224, 224)

    @torch.inference_mode()
    def forward(batch: int, total: int) -> None:
        for first in range(0, total, batch):
            network(tiles[: min(batch, total - first)])

    forward(8, 8)
    trials = race({str(batch): partial(forward, batch, 32) for batch in (4, 8, 16, 32)}, repeats=1)
    best, counts = int(min(trials, key=trials.__getitem__)), []
    seconds = race(
        {"ingest": lambda: counts.append(ingest(slides, ["dino_vits16"])), "bare": lambda: forward(best, counts[0])}, 1
    )
    share, rates = seconds["bare"] / seconds["ingest"], {name: counts[0] / taken for name, taken in seconds.items()}
    work, baseline = (
        f"`dino_vits16` on {counts[0]:,} tiles of 3 slides",
        f"bare forward pass: {rates['bare']:.1f} tiles/s",
    )
    return Figure(work, f"{rates['ingest']:.1f} tiles/s", baseline, f"{share:.0%}", "90%", share >= 0.9)


def five_encoders() -> Figure:
    import torch

    def build() -> torch.nn.Module:
        return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1, stride=56), torch.nn.Flatten())

    models = [Encoder(name=f"tiny{n}", build=build, mean=(0, 0, 0), std=(1, 1, 1), input_px=None) for n in range(5)]
    slides = [mosaic(0.5)]
    seconds = race(
        {"one": partial(ingest, slides, models[:1]), "five": partial(ingest, slides, models)},
        clock=lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]),
    )
    ratio = seconds["five"] / seconds["one"]
    work, baseline = "readers' CPU time for five encoders", f"for one: {seconds['one']:.2f} s"
    return Figure(work, f"{seconds['five']:.2f} s", baseline, f"{ratio:.2f} decodes", "1 decode", ratio < 1.15)


def memory() -> Iterator[Figure]:
    folder = SCRATCH / "thousand-slides"
    for number in range(1000):
        if not (path := folder / str(number // 100) / f"{number}.tif").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_slide(path, draw_tissue(780, 520, seed=number, margin=0), 1.0)
    few, many, huge = (peak_megabytes(path) for path in (folder / "0", folder, mosaic(0.5, 100_000, tissue=0.1)))
    yield Figure(
        "memory over 1,000 small slides",
        f"{many:.0f} MB",
        f"over 100: {few:.0f} MB",
        f"{many / few:.2f}x",
        "flat",
        many < 1.2 * few,
    )
    yield Figure("memory on a slide of 100,000 x 100,000 px", f"{huge:.0f} MB", goal="under 1 GB", met=huge < 1000)


def peak_megabytes(path: Path) -> float:
    peaks: dict[str, int] = {}
    with tempfile.TemporaryDirectory(dir=SCRATCH) as store:
        command = [sys.executable, "-m", "tilebank", "ingest", store, path, "--cohort", "c", "--model", "mean_rgb"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            for status in Path("/proc").glob("[0-9]*/status"):
                with suppress(OSError, KeyError):
                    fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
                    if process.pid in (int(fields["Pid"]), int(fields["PPid"])):
                        peaks[fields["Pid"]] = int(fields["VmHWM"].split()[0])
            time.sleep(0.1)
    assert process.returncode == os.EX_OK
    return sum(peaks.values()) * 1024 / 1e6
