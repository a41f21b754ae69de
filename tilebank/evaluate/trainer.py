"""The training loop of every aggregator. It sees numbered bags and arrays, and knows nothing of the store."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tilebank.errors import InputError
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.objectives import Classes, Learned, Survival
from tilebank.evaluate.presets import Preset
from tilebank.models.aggregators import Aggregator
from tilebank.models.devices import has_fast_bfloat16
from tilebank.output.progress import progress

# Cox's loss compares the patients of a batch with each other.
SMALLEST_COX_BATCH = 16
# Features are standardised from about this many training tiles.
SCALING_TILES = 16384


@dataclass(frozen=True)
class Fitted:
    """The network as it was after `best_epoch`, counted from 0, and a row of losses for each epoch run."""

    network: Aggregator
    history: list[dict[str, float]]
    best_epoch: int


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


def half_precision(device: torch.device, preset: Preset, dtype: torch.dtype) -> AbstractContextManager:
    """Compute in `dtype`, if the preset asks for half precision and the GPU is fast at it.

    Gradients need the range of bfloat16, which GPUs have from Ampere on; predictions, the finer steps of float16.
    """
    wanted = preset.half_precision and device.type == "cuda" and has_fast_bfloat16(device)
    return torch.autocast("cuda", dtype) if wanted else nullcontext()


def fixed_rows(feed: Feed, bags: NDArray, preset: Preset) -> list[NDArray | None]:
    """The sample of each bag that depends on its size alone."""
    return [feed.sample(bag, preset.bag_size, 42)[0] for bag in bags[:, None]]


def inputs(
    network: Aggregator, feed: Feed, bags: NDArray, rows: Sequence[NDArray | None], fill_to: int = 0
) -> Iterator[tuple[NDArray, Tensor, Tensor | None, Tensor | None]]:
    """The feed's passes, with the tiles' positions if the network takes them."""
    for group, vectors, mask in feed.passes(bags, rows, fill_to):
        xy = feed.xy(bags[group], [rows[i] for i in group], vectors.shape[1]) if network.pool.wants_xy else None
        yield group, vectors, mask, xy


def predict_outputs(network: Aggregator, feed: Feed, bags: ArrayLike, preset: Preset) -> NDArray[np.float32]:
    """The network's outputs for whole bags, a row each."""
    bags = np.asarray(bags)
    rows = fixed_rows(feed, bags, preset) if preset.fixed_tiles else [None] * len(bags)
    network.to(feed.device).eval()
    order, parts = [], []
    bar = progress(unit="bag", total=len(bags), desc="Scoring")
    with bar, torch.no_grad(), gpu_settings(feed.device), half_precision(feed.device, preset, torch.float16):
        for group, *tensors in inputs(network, feed, bags, rows):
            order.append(group)
            parts.append(network(*tensors))
            bar.update(len(group))
    outputs = torch.cat(parts).cpu().numpy()[np.argsort(np.concatenate(order))]
    if not np.isfinite(outputs).all():
        raise InputError("The network's scores overflowed. Check the scale of the vectors, and the learning rate.")
    return outputs


def rates(preset: Preset, step: int, steps_per_epoch: int) -> tuple[float, float]:
    """The learning rate and Adam's first beta at a step."""

    def cosine(start: float, end: float, share: float) -> float:
        return end + (start - end) * (1 + math.cos(math.pi * share)) / 2

    peak = preset.learning_rate
    done = step / (steps_per_epoch * preset.epochs)
    if preset.schedule == "constant":
        return peak, 0.9
    if preset.schedule == "cosine":
        return cosine(peak, 0, step // steps_per_epoch / preset.epochs), 0.9
    if done < 0.25:
        return cosine(peak / 25, peak, done / 0.25), cosine(0.95, 0.85, done / 0.25)
    return cosine(peak, peak / 1e5, (done - 0.25) / 0.75), cosine(0.85, 0.95, (done - 0.25) / 0.75)


def batches(bags: NDArray, preset: Preset, smallest: int) -> list[NDArray]:
    """Cut an epoch's bags into batches. No batch is made smaller than `smallest` to reach `min_batches`."""
    size = preset.batch_size
    if preset.min_batches > 1:  # even sizes, so that no step rests on a leftover patient
        return np.array_split(bags, max(math.ceil(len(bags) / size), min(preset.min_batches, len(bags) // smallest)))
    end = len(bags) - len(bags) % size if preset.drop_last and len(bags) > size else len(bags)
    return [bags[start : start + size] for start in range(0, end, size)]


class Trainer:
    """One network in training. Class weights and scales come from the training bags alone."""

    def __init__(self, feed: Feed, targets: NDArray, train: NDArray, objective: Learned, preset: Preset, seed: int):
        self.feed = feed
        self.targets = targets
        self.train = train
        self.objective = objective
        self.preset = preset
        self.seed = seed
        self.network = Aggregator(preset.architecture, feed.dim, len(objective.columns)).to(feed.device)
        self.weights = objective.weights(targets, train, preset.balance_classes)
        self.network.offset, self.network.spread = map(feed.tensor, objective.scale(targets[train]))
        if preset.standardise:
            self.standardise()
        parameters = self.network.parameters()
        self.optimiser = torch.optim.AdamW(parameters, weight_decay=preset.weight_decay, fused=True)

    def standardise(self) -> None:
        """Set the network's centre and gain of each feature from a sample of the training tiles."""
        rows = self.feed.sample(self.train, math.ceil(SCALING_TILES / len(self.train)), self.seed)
        passes = self.feed.passes(self.train, rows)
        tiles = torch.cat([vectors.flatten(0, 1) if mask is None else vectors[mask] for _, vectors, mask in passes])
        deviation, mean = torch.std_mean(tiles.float(), dim=0, correction=0)
        # A feature that hardly varies here must not swamp the others where it does.
        varying = deviation[deviation > 0]
        self.network.centre.copy_(mean)
        self.network.gain.copy_(1 / deviation.clamp(min=varying.median() / 2 if len(varying) else 1))

    def forward(
        self, bags: NDArray, vectors: Tensor, mask: Tensor | None, xy: Tensor | None
    ) -> tuple[Tensor, Tensor | float]:
        """The outputs for these bags, and the sum of any losses that the network takes from their tiles."""
        with half_precision(self.feed.device, self.preset, torch.bfloat16):
            if not (self.network.pool.learns_from_tiles and isinstance(self.objective, Classes)):
                return self.network(vectors, mask, xy), 0.0
            outputs, losses = self.network.with_tile_losses(vectors, mask, self.feed.tensor(self.targets[bags]))
        return outputs, (losses * self.feed.tensor(self.weights[bags])).sum()

    def loss(self, outputs: Tensor, bags: NDArray) -> Tensor:
        """The weighted sum of these bags' losses."""
        losses = self.objective.losses(outputs, self.feed.tensor(self.targets[bags].astype(np.float32)))
        return (losses * self.feed.tensor(self.weights[bags])).sum()

    def backward(self, bags: NDArray, rows: list[NDArray | None]) -> Tensor:
        """Add the gradient of a batch's mean loss, a few bags at a time, and return their summed loss."""
        passes = inputs(self.network, self.feed, bags, rows, 0 if self.preset.mask_padding else self.preset.bag_size)
        parts = ((bags[group], *self.forward(bags[group], vectors, mask, xy)) for group, vectors, mask, xy in passes)
        if isinstance(self.objective, Survival):  # Cox's loss needs the whole batch at once
            members, pieces, _ = zip(*parts, strict=True)
            parts = (part for part in [(np.concatenate(members), torch.cat(pieces), 0.0)])
        total = torch.zeros((), device=self.feed.device)
        for passed, outputs, tile_losses in parts:
            loss = self.loss(outputs, passed) + tile_losses
            (loss / len(bags)).backward()
            total += loss.detach()
        return total

    def run_epoch(self, epoch: int) -> float:
        """Train for one epoch, and return its mean loss."""
        feed, preset = self.feed, self.preset
        shuffled = np.random.default_rng([self.seed, epoch]).permutation(self.train)
        groups = batches(shuffled, preset, SMALLEST_COX_BATCH if isinstance(self.objective, Survival) else 1)
        self.network.train()
        total = torch.zeros((), device=feed.device)
        with gpu_settings(feed.device):
            for step, bags in enumerate(groups, epoch * len(groups)):
                rate, beta = rates(preset, step, len(groups))
                self.optimiser.param_groups[0].update(lr=rate, betas=(beta, 0.999))
                if preset.fixed_tiles:
                    rows = fixed_rows(feed, bags, preset)
                else:
                    rows = feed.sample(bags, preset.bag_size, self.seed, epoch, step + 1)
                total += self.backward(bags, rows)
                self.optimiser.step()
                self.optimiser.zero_grad()
        loss = total.item() / sum(map(len, groups))
        if not math.isfinite(loss):
            raise InputError("Training diverged. Lower --learning-rate, and check the scale of the vectors and labels.")
        return loss

    def validate(self, bags: NDArray) -> dict[str, float]:
        """The mean loss of some bags, and the metric that the preset stops on."""
        outputs = predict_outputs(self.network, self.feed, bags, self.preset)
        row = {"validation_loss": self.loss(self.feed.tensor(outputs), bags).item() / len(bags)}
        if (metric := self.preset.stop_on) != "loss":
            scores = self.objective.metrics(self.targets[bags], self.objective.scores(outputs))
            row[f"validation_{metric}"] = scores[metric]
        return row


def fit(
    feed: Feed,
    targets: ArrayLike,
    train: ArrayLike,
    validation: ArrayLike,
    objective: Learned,
    preset: Preset,
    *,
    seed: int = 0,
    title: str = "Training",
) -> Fitted:
    """Train on the bags numbered `train`, and keep the epoch that does best on those numbered `validation`.

    `targets` has a row for every bag of the feed. The same seed on the same device repeats the result.
    """
    train, validation = np.asarray(train), np.asarray(validation)
    gpus = [feed.device] if feed.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), progress(unit="epoch", total=preset.epochs, desc=title) as bar:
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.set_rng_state(torch.Generator(gpu).manual_seed(seed).get_state(), gpu)
        trainer = Trainer(feed, np.asarray(targets), train, objective, preset, seed)
        network = trainer.network
        history = []
        best, best_epoch, best_state = math.inf, 0, None
        for epoch in range(preset.epochs):
            row = {"train_loss": trainer.run_epoch(epoch)}
            if len(validation):
                row |= trainer.validate(validation)
            history.append({"epoch": epoch, **row})
            bar.set_postfix(row, refresh=False)
            bar.update()
            cost = row.get(f"validation_{preset.stop_on}", math.nan)
            if preset.stop_on != "loss":  # a metric is maximised
                cost = -cost
            if cost < best:
                best, best_epoch = cost, epoch
                best_state = {name: value.clone() for name, value in network.state_dict().items()}
            elif best_state is None:  # nothing to judge by, so the latest epoch stands
                best_epoch = epoch
            elif epoch - best_epoch >= preset.patience:
                break
    if best_state is not None:
        network.load_state_dict(best_state)
    if isinstance(objective, Survival):
        # Cox's loss leaves the level of the risks free. Centring it lets the folds be compared and averaged.
        network.head.bias.data -= float(predict_outputs(network, feed, train, preset).mean())
    return Fitted(network.eval(), history, best_epoch)
