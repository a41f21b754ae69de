"""Training on a GPU

The benchmark paper's transformer on 384 synthetic slides of 3,000 to 12,000 tiles x 1,024, in batches of 64 bags of
512 tiles. The baseline is STAMP's method in plain torch: `nn.MultiheadAttention` with TF32 products, fed by a
DataLoader whose workers read whole HDF5 files from a warm cache. It gets the faster of 8 workers (STAMP's default) and
one per core, kept alive between epochs. tilebank reads the same files once and keeps them on the GPU; the last row
includes that and 96 validation bags, beside 32 times the baseline's epoch and validation. The `stamp` preset computes
as the baseline does, except that scoring takes its attention in float16, which has the digits of TF32. The default
uses half precision.
"""

import os
import time
from dataclasses import replace

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import stamp_loop
from benchmarks.harness import Figure, race, speedup
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.presets import preset
from tilebank.evaluate.trainer import Trainer, fit, predict_outputs

SLIDES, HELD_OUT, EPOCHS = 384, 96, 32
OBJECTIVE = Classes(("a", "b"))


def hardware():
    return f"{torch.cuda.get_device_name()} with {os.cpu_count()} cores" if torch.cuda.is_available() else "no GPU"


def file_feed(files):
    def read(index, rows):
        with h5py.File(files[index]) as file:
            return file["feats"][slice(None) if rows is None else rows]

    sizes = []
    for path in files:
        with h5py.File(path) as file:
            sizes.append(len(file["feats"]))
    return Feed(sizes, read, "cuda")


def rounding(trainer, feed, bags):
    """How far each side's outputs lie from those of the same weights in float64."""
    twin, whole = (
        stamp_loop.plain_twin(trainer.network),
        [(torch.tensor(feed.read(bag, None))[None], 0) for bag in bags],
    )
    theirs = stamp_loop.evaluate(twin, [(vectors.float(), 0) for vectors, _ in whole], "cuda")
    exact = stamp_loop.evaluate(twin.double(), [(vectors.double(), 0) for vectors, _ in whole], "cuda")
    ours = predict_outputs(trainer.network, feed, bags, trainer.preset)
    gaps = [f"{np.abs(outputs - exact).max():.1e}" for outputs in (ours, theirs)]
    return Figure(
        "largest difference from float64 in whole bags' outputs, `stamp` preset", gaps[0], f"STAMP: {gaps[1]}"
    )


def run():
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU; its section is left as it was.")
    torch.set_float32_matmul_precision("high")
    files, labels = stamp_loop.synthetic_files(SLIDES + HELD_OUT), np.arange(SLIDES + HELD_OUT) % 2
    train, held_out = np.arange(SLIDES), np.arange(SLIDES, SLIDES + HELD_OUT)
    plain = stamp_loop.PlainTransformer(1024, 2).cuda()
    optimiser = torch.optim.AdamW(plain.parameters(), 1e-4)
    sampled = stamp_loop.FileBags(files[:SLIDES], labels[:SLIDES], 512)
    whole = stamp_loop.FileBags(files[SLIDES:], labels[SLIDES:])
    baselines = []
    for workers in sorted({8, os.cpu_count()}):
        options = {"num_workers": workers, "pin_memory": True, "persistent_workers": True}
        batches, bags = DataLoader(sampled, 64, shuffle=True, **options), DataLoader(whole, 1, **options)
        runners = {
            "epoch": lambda batches=batches: stamp_loop.train_epoch(plain, optimiser, batches, "cuda"),
            "evaluation": lambda bags=bags: stamp_loop.evaluate(plain, bags, "cuda"),
        }
        race(runners, 1)
        baselines.append(race(runners))
    epoch, evaluation = (min(seconds[work] for seconds in baselines) for work in ("epoch", "evaluation"))

    start = time.perf_counter()
    feed = file_feed(files)
    torch.cuda.synchronize()
    loading = time.perf_counter() - start
    for name in "stamp", "default":
        settings = replace(preset(name), min_batches=1)
        trainer = Trainer(feed, labels, train, OBJECTIVE, settings, seed=0)
        runners = {
            "epoch": lambda trainer=trainer: trainer.run_epoch(0),
            "evaluation": lambda t=trainer: predict_outputs(t.network, feed, held_out, t.preset),
        }
        race(runners, 1)
        ours = race(runners, 5)
        yield speedup(f"an epoch, `{name}` preset", ours["epoch"], "STAMP", epoch, 10, amount=SLIDES, unit="bags/s")
        figure = speedup(
            f"whole bags, `{name}` preset", ours["evaluation"], "STAMP", evaluation, 4, amount=HELD_OUT, unit="bags/s"
        )
        yield figure
        if name == "stamp":
            yield rounding(trainer, feed, held_out[:4])

    start = time.perf_counter()
    fit(feed, labels, train, held_out, OBJECTIVE, replace(preset(), epochs=EPOCHS, patience=EPOCHS))
    ours, theirs = loading + time.perf_counter() - start, EPOCHS * (epoch + evaluation)
    work = f"loading, then {EPOCHS} epochs with validation, `default` preset"
    yield Figure(work, f"{ours:.3g} s ({loading:.2g} s loading)", f"STAMP: {theirs:.3g} s", f"{theirs / ours:.2f}x")
