"""The runner against the loop that other tools run. Imports no Lance."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Figure, race, speedup
from tilebank.models import Encoder
from tilebank.models.tile.loaders import create_timm
from tilebank.models.tile.runner import Runner

PEER_BATCH = 64
Loop = Callable[..., np.ndarray]  # encodes all the tiles, or the first so many


def random_model(encoder: Encoder, device: str) -> torch.nn.Module:
    """With layer scales at 1, so that every block counts in the cosine."""
    model = create_timm(encoder).to_empty(device=device)
    for name, tensor in model.state_dict().items():
        if name.endswith(("gamma", "norm.weight", "norm1.weight", "norm2.weight")):
            tensor.fill_(1)
        else:
            tensor.normal_(0, 0.02)
    return model


def peer_loop(model: torch.nn.Module, encoder: Encoder, tiles: np.ndarray, device: str) -> Loop:
    """Eager timm in batches of 64. Normalising is left out of its time, since a DataLoader's workers do that."""
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (encoder.mean, encoder.std))
    images = (torch.from_numpy(tiles).permute(0, 3, 1, 2).contiguous() / 255 - mean) / std
    images, model = images.pin_memory() if device == "cuda" else images, model.eval().to(device)

    def run(count: int | None = None) -> np.ndarray:
        batches = images[:count].split(PEER_BATCH)
        with torch.inference_mode(), torch.autocast(device, torch.float16, enabled=device == "cuda"):
            return torch.cat([model(batch.to(device, non_blocking=True)).half().cpu() for batch in batches]).numpy()

    return run


def runner_loop(encoder: Encoder, tiles: np.ndarray, device: str, **options: Any) -> Loop:
    runner = Runner([encoder], device=device, **options)

    def run(count: int | None = None) -> np.ndarray:
        batches = (tiles[:count][start : start + PEER_BATCH] for start in range(0, count or len(tiles), PEER_BATCH))
        return runner.encode(batches)[encoder.name].vectors

    return run


def compare(
    work: str, loops: dict[str, Loop], repeats: int, warm_up: int, clock: Callable[[], float] = time.perf_counter
) -> list[Figure]:
    """A figure for each loop but `peers`, the baseline. A first pass over `warm_up` tiles compiles, untimed."""
    vectors, figures = {}, []

    def keep(name: str) -> None:
        vectors[name] = loops[name]()

    for loop in loops.values():
        loop(warm_up)
    seconds = race({name: partial(keep, name) for name in loops}, repeats, clock)
    expected = torch.from_numpy(vectors.pop("peers")).float()
    for name, ours in vectors.items():
        cosine = torch.cosine_similarity(torch.from_numpy(ours).float(), expected).mean()
        assert cosine >= 0.999, f"{work} {name}: cosine {cosine}"
        title, amount = f"{work}, {name} (cosine {cosine:.5f})", len(ours)
        figures.append(speedup(title, seconds[name], "eager timm", seconds["peers"], 2, amount=amount, unit="tiles/s"))
    return figures
