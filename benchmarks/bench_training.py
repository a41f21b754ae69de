"""Training on a CPU

The benchmark paper's transformer under the `stamp` preset, on synthetic slides of 3,000 to 12,000 tiles x 1,024. An
epoch is 64 bags of 512 tiles. tilebank reads a store. The baseline is STAMP's method in plain torch:
`nn.MultiheadAttention` in both layers, on whole HDF5 files from a warm cache. Both compute in float32 from the same
weights, and their outputs and gradients are compared. The default preset takes several steps for those bags, and
trains in bfloat16 if the CPU has it. Memory is the peak of a fresh process, torch included.
"""

import subprocess
import sys

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader

import tilebank
from benchmarks import stamp_loop
from benchmarks.harness import HAS_BFLOAT16, SCRATCH, Figure, into_cache, race, speedup
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.presets import preset
from tilebank.evaluate.trainer import Trainer, predict_outputs
from tilebank.evaluate.trainer.crew import with_crew

SLIDES = 64
LARGE_BAG = """
import numpy as np
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.presets import preset
from tilebank.evaluate.trainer import predict_outputs
from tilebank.models.aggregators import Aggregator

bag = np.tile(np.random.default_rng(0).standard_normal((1000, 1024)).astype(np.float16), (50, 1))
predict_outputs(Aggregator(preset().architecture, 1024, 2), Feed.of([bag], "cpu"), [0], preset())
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def stored_bags(files):
    store = tilebank.open(SCRATCH / "training.bank", create=True)
    if not store.bank.snapshot.models:
        with store.batch():
            for path in files:
                with h5py.File(path) as file:
                    store.add(cohort="c", patient_id=path.stem, slide_id=path.stem, model="m", vectors=file["feats"][:])
    return store.cohort().bags("m")


def gradient_gap(trainer, plain, bags):
    rows = trainer.feed.sample(bags, 512, 0)
    trainer.backward(bags, rows)
    vectors = torch.from_numpy(np.stack(list(map(trainer.feed.read, bags, rows)))).float()
    targets = torch.eye(2)[trainer.targets[bags]]
    torch.nn.functional.cross_entropy(plain(vectors), targets, weight=torch.full((2,), 0.5)).backward()
    ours = stamp_loop.in_plain_names(trainer.network, lambda parameter: parameter.grad)
    return max((ours[name] - parameter.grad).abs().max().item() for name, parameter in plain.named_parameters())


def epoch(trainer):
    """An epoch with the threads that `fit` gives it."""
    with_crew(lambda: trainer.run_epoch(0), trainer.feed, trainer.preset.architecture)


def run():
    files, labels = stamp_loop.synthetic_files(SLIDES), np.arange(SLIDES) % 2
    bags = stored_bags(files)
    feed = Feed(bags.sizes, bags.read, "cpu")
    trainer = Trainer(feed, labels, np.arange(SLIDES), Classes(("a", "b")), preset("stamp"), seed=0)
    plain, outputs = stamp_loop.plain_twin(trainer.network), {}
    gradients = gradient_gap(trainer, plain, np.arange(8))

    whole = DataLoader(stamp_loop.FileBags(files[:1], labels[:1]))
    seconds = race(
        {
            "ours": lambda: outputs.update(ours=predict_outputs(trainer.network, feed, [0], trainer.preset)),
            "plain": lambda: outputs.update(plain=stamp_loop.evaluate(plain, whole, "cpu")),
        },
        repeats=1,
    )
    yield speedup(f"a whole bag of {bags.sizes[0]:,} tiles", seconds["ours"], "STAMP", seconds["plain"], 4)

    default = Trainer(feed, labels, np.arange(SLIDES), Classes(("a", "b")), preset("default", "transformer"), seed=0)
    optimiser = torch.optim.AdamW(plain.parameters(), 1e-4)
    batches = DataLoader(stamp_loop.FileBags(files, labels, 512), 64, shuffle=True)
    into_cache([*files, *(SCRATCH / "training.bank" / "files").iterdir()])
    seconds = race(
        {
            "ours": lambda: epoch(trainer),
            "default": lambda: epoch(default),
            "plain": lambda: stamp_loop.train_epoch(plain, optimiser, batches, "cpu"),
        },
        repeats=2,
    )
    yield speedup("an epoch", seconds["ours"], "STAMP", seconds["plain"], 3, amount=SLIDES, unit="bags/s")
    work, goal = "an epoch of the default preset", 6 if HAS_BFLOAT16 else None
    yield speedup(work, seconds["default"], "STAMP", seconds["plain"], goal, amount=SLIDES, unit="bags/s")

    for name, gap in ("outputs", np.abs(outputs["ours"] - outputs["plain"]).max()), ("gradients", gradients):
        yield Figure(f"largest difference in {name}", f"{gap:.1e}", goal="1e-5", met=bool(gap < 1e-5))
    peak = int(subprocess.run([sys.executable, "-c", LARGE_BAG], capture_output=True, check=True).stdout) * 1024 / 1e9
    yield Figure("memory for a bag of 50,000 tiles", f"{peak:.2f} GB", goal="2 GB", met=peak < 2)
