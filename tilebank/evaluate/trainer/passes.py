"""A few bags at a time through a network, and the scores of whole bags."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tilebank.errors import InputError
from tilebank.evaluate.feed import Feed, Pass
from tilebank.evaluate.presets import Preset
from tilebank.evaluate.trainer.crew import each, with_crew
from tilebank.models.aggregators import Aggregator
from tilebank.models.devices import has_fast_bfloat16
from tilebank.output.progress import progress


@contextmanager
def gpu_settings(device: torch.device) -> Iterator[None]:
    """Turn on TF32 products and repeatable attention gradients, and restore the caller's settings afterwards."""
    if device.type != "cuda":
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older versions of torch insist on it
    precision, mode = torch.get_float32_matmul_precision(), torch.get_deterministic_debug_mode()
    fill = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.set_float32_matmul_precision("high")
    torch.set_deterministic_debug_mode("error")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.set_deterministic_debug_mode(mode)
        torch.utils.deterministic.fill_uninitialized_memory = fill  # type: ignore[attr-defined]


def fixed_rows(feed: Feed, bags: NDArray, size: int) -> list[NDArray | None]:
    """The sample of each bag that depends on its size alone."""
    return [feed.sample(bag, size, 42)[0] if feed.sizes[bag[0]] > size else None for bag in bags[:, None]]


@dataclass(frozen=True)
class Passes:
    """How a network takes the bags of a feed. A preset without `half_precision` gets no shortcut."""

    network: Aggregator
    feed: Feed
    preset: Preset

    @property
    def is_packed(self) -> bool:
        shortcuts = self.preset.half_precision and self.preset.mask_padding
        return shortcuts and self.feed.device.type == "cpu" and self.network.takes_packed

    def plan(self, bags: NDArray, rows: Sequence[NDArray | None], fill_to: int = 0) -> list[Pass]:
        return self.feed.packed_passes(bags, rows) if self.is_packed else self.feed.passes(bags, rows, fill_to)

    def outputs(self, part: Pass) -> Tensor:
        with self._precision():
            if self.is_packed:
                return self.network.packed(self.feed.packed(part), part.counts)
            return self.network(*self.feed.padded(part), self.feed.xy(part) if self.network.pool.wants_xy else None)

    def with_tile_losses(self, part: Pass, classes: NDArray) -> tuple[Tensor, Tensor]:
        with self._precision():
            return self.network.with_tile_losses(*self.feed.padded(part), self.feed.tensor(classes))

    def _precision(self) -> AbstractContextManager:
        """Half precision, if the preset asks for it and the device is fast at it.

        Gradients need the range of bfloat16. Predictions need the finer steps of float16, or on a CPU of float32.
        """
        device, training = self.feed.device, self.network.training
        is_offered = device.type == "cuda" or (training and self.network.gains_from_bfloat16)
        if self.preset.half_precision and is_offered and has_fast_bfloat16(device):
            return torch.autocast(device.type, torch.bfloat16 if training else torch.float16)
        return nullcontext()


def predict_outputs(
    network: Aggregator, feed: Feed, bags: ArrayLike, preset: Preset, most_tiles: int | None = None
) -> NDArray[np.float32]:
    """The network's outputs for whole bags, or for a fixed sample of `most_tiles` of each. A row for each bag."""
    bags = np.asarray(bags)
    passes = Passes(network.to(feed.device).eval(), feed, preset)
    size = preset.bag_size if preset.fixed_tiles else most_tiles
    plan = passes.plan(bags, fixed_rows(feed, bags, size) if size else [None] * len(bags))

    def score() -> list[Tensor]:
        parts = []
        with progress(unit="bag", total=len(bags), desc="Scoring") as bar, gpu_settings(feed.device):
            for part in each(torch.no_grad()(passes.outputs), plan):
                parts.append(part)
                bar.update(len(part))
        return parts

    # A few bags would leave most of a crew idle, and torch's own threads can share each.
    parts = score() if len(plan) < torch.get_num_threads() else with_crew(score, feed, preset.architecture)
    outputs = torch.cat(parts).cpu().numpy()[np.argsort(np.concatenate([part.places for part in plan]))]
    if not np.isfinite(outputs).all():
        raise InputError("The network's scores overflowed. Check the scale of the vectors, and the learning rate.")
    return outputs
