"""The training loop of every aggregator."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tilebank.errors import InputError
from tilebank.evaluate.feed import Feed, Pass
from tilebank.evaluate.objectives import Classes, Learned, Survival
from tilebank.evaluate.presets import Preset
from tilebank.evaluate.trainer.crew import each, is_shared, with_crew
from tilebank.evaluate.trainer.optimiser import AdamW, rates
from tilebank.evaluate.trainer.passes import Passes, fixed_rows, gpu_settings, predict_outputs
from tilebank.models.aggregators import Aggregator
from tilebank.models.aggregators.chance import drawing_from
from tilebank.output.progress import progress

# Cox's loss compares the patients of a batch with each other.
SMALLEST_COX_BATCH = 16
# Features are standardised from about this many training tiles.
SCALING_TILES = 16384
# The default preset judges an epoch on this many tiles of each bag. Whole bags would cost more than the training.
VALIDATION_TILES = 2048
# In a running average of the weights, that of the latest epoch.
NEWEST_SHARE = 0.25
_generator_lock = threading.Lock()


@dataclass(frozen=True)
class Fitted:
    """The network as it was after `best_epoch`, counted from 0, and a row of losses for each epoch run."""

    network: Aggregator
    history: list[dict[str, float]]
    best_epoch: int


def batches(bags: NDArray, preset: Preset, smallest: int) -> list[NDArray]:
    """Cut an epoch's bags into batches. No batch is made smaller than `smallest` to reach `min_batches`."""
    size = preset.batch_size
    if preset.min_batches > 1:  # even sizes, so that no step rests on a leftover patient
        return np.array_split(bags, max(math.ceil(len(bags) / size), min(preset.min_batches, len(bags) // smallest)))
    end = len(bags) - len(bags) % size if preset.drop_last and len(bags) > size else len(bags)
    return [bags[start : start + size] for start in range(0, end, size)]


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's generators, and restore them afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.set_rng_state(torch.Generator(gpu).manual_seed(seed).get_state(), gpu)
        yield


class Trainer:
    """One network in training. Class weights and scales come from the training bags alone."""

    def __init__(self, feed: Feed, targets: NDArray, train: NDArray, objective: Learned, preset: Preset, seed: int):
        self.feed = feed
        self.targets = targets
        self.train = train
        self.objective = objective
        self.preset = preset
        self.seed = seed
        self.is_shared = is_shared(feed, preset.architecture)
        with _generator_lock, seeded(feed.device, seed) if self.is_shared else nullcontext():
            self.network = Aggregator(preset.architecture, feed.dim, len(objective.columns)).to(feed.device)
        self.passes = Passes(self.network, feed, preset)
        self.weights = objective.weights(targets, train, preset.balance_classes)
        self.network.offset, self.network.spread = map(feed.tensor, objective.scale(targets[train]))
        if preset.standardise:
            self.standardise()
        self.parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        self.optimiser = AdamW(self.parameters, preset.weight_decay)

    def standardise(self) -> None:
        """Set the network's centre and gain of each feature from a sample of the training tiles."""
        rows = self.feed.sample(self.train, math.ceil(SCALING_TILES / len(self.train)), self.seed)
        tiles = torch.cat(list(each(self.feed.packed, self.feed.packed_passes(self.train, rows)))).float()
        # Taken from one tile, so that a constant feature has no deviation at all.
        first = tiles[0].clone()
        shift = tiles.sub_(first).mean(0)
        deviation, mean = tiles.sub_(shift).square_().mean(0).sqrt(), first + shift
        # A feature that hardly varies here must not swamp the others where it does.
        varying = deviation[deviation > 0]
        self.network.centre.copy_(mean)
        self.network.gain.copy_(1 / deviation.clamp(min=varying.median() / 2 if len(varying) else 1))

    def forward(self, part: Pass, step: int) -> tuple[Tensor, Tensor | float]:
        """The outputs for these bags, and the sum of any losses that the network takes from their tiles."""
        with drawing_from(self.seed, step, int(part.places[0])):
            if not (self.network.pool.learns_from_tiles and isinstance(self.objective, Classes)):
                return self.passes.outputs(part), 0.0
            outputs, losses = self.passes.with_tile_losses(part, self.targets[part.bags])
        return outputs, (losses * self.feed.tensor(self.weights[part.bags])).sum()

    def loss(self, outputs: Tensor, bags: NDArray) -> Tensor:
        """The weighted sum of these bags' losses."""
        losses = self.objective.losses(outputs, self.feed.tensor(self.targets[bags].astype(np.float32)))
        return (losses * self.feed.tensor(self.weights[bags])).sum()

    def backward(self, bags: NDArray, rows: list[NDArray | None], step: int = 0) -> Tensor:
        """Add the gradient of a batch's mean loss, a few bags at a time, and return their summed loss."""
        plan = self.passes.plan(bags, rows, 0 if self.preset.mask_padding else self.preset.bag_size)

        def learn(part: Pass) -> tuple[Tensor, Sequence[Tensor | None]]:
            outputs, tile_losses = self.forward(part, step)
            loss = self.loss(outputs, part.bags) + tile_losses
            return loss.detach(), self._gradients(loss / len(bags))

        if isinstance(self.objective, Survival):  # Cox's loss needs the whole batch at once
            return self._backward_together(plan, step)
        total = torch.zeros((), device=self.feed.device)
        for loss, gradients in each(learn, plan):
            total += loss
            self._add(gradients)
        return total

    def _backward_together(self, plan: list[Pass], step: int) -> Tensor:
        pieces = list(each(lambda part: self.forward(part, step)[0], plan))
        outputs = torch.cat(pieces).detach().requires_grad_()
        loss = self.loss(outputs, np.concatenate([part.bags for part in plan]))
        [slopes] = torch.autograd.grad(loss / len(outputs), outputs)
        shares = [(piece * slope).sum() for piece, slope in zip(pieces, slopes.split([*map(len, pieces)]), strict=True)]
        for gradients in each(self._gradients, shares):
            self._add(gradients)
        return loss.detach()

    def _gradients(self, loss: Tensor) -> Sequence[Tensor | None]:
        """What is still to be added to the parameters' gradients. Threads must not add theirs as they come."""
        if self.is_shared:
            return torch.autograd.grad(loss, self.parameters, allow_unused=True)
        loss.backward()
        return ()

    def _add(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self.parameters, gradients, strict=False):
            if gradient is None:
                continue
            if parameter.grad is None:  # AdamW's kernel needs the parameter's own layout
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
            else:
                parameter.grad += gradient

    def run_epoch(self, epoch: int) -> float:
        """Train for one epoch, and return its mean loss."""
        feed, preset = self.feed, self.preset
        shuffled = np.random.default_rng([self.seed, epoch]).permutation(self.train)
        groups = batches(shuffled, preset, SMALLEST_COX_BATCH if isinstance(self.objective, Survival) else 1)
        # Half a bag has its class, but not its amount of anything.
        draw = feed.halves if preset.is_steadied and isinstance(self.objective, Classes) else feed.sample
        self.network.train()
        total = torch.zeros((), device=feed.device)
        with gpu_settings(feed.device):
            for step, bags in enumerate(groups, epoch * len(groups)):
                if preset.fixed_tiles:
                    rows = fixed_rows(feed, bags, preset.bag_size)
                else:
                    rows = draw(bags, preset.bag_size, self.seed, epoch, step + 1)
                total += self.backward(bags, rows, step)
                self.optimiser.step(*rates(preset, step, len(groups)))
        loss = total.item() / sum(map(len, groups))
        if not math.isfinite(loss):
            raise InputError("Training diverged. Lower --learning-rate, and check the scale of the vectors and labels.")
        return loss

    def validate(self, network: Aggregator, bags: NDArray) -> dict[str, float]:
        """The mean loss of some bags, and the metric that the preset stops on."""
        most_tiles = max(VALIDATION_TILES, self.preset.bag_size) if self.preset.half_precision else None
        outputs = predict_outputs(network, self.feed, bags, self.preset, most_tiles)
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
    start = partial(Trainer, feed, np.asarray(targets), np.asarray(train), objective, preset, seed)
    with nullcontext() if is_shared(feed, preset.architecture) else seeded(feed.device, seed):
        return with_crew(lambda: _best_epoch(start(), np.asarray(validation), title), feed, preset.architecture)


@torch.no_grad()
def _move_towards(average: Aggregator, network: Aggregator, share: float) -> None:
    for mean, newest in zip(average.parameters(), network.parameters(), strict=True):
        mean.lerp_(newest, share)


def _best_epoch(trainer: Trainer, validation: NDArray, title: str) -> Fitted:
    preset, history = trainer.preset, []
    network = deepcopy(trainer.network) if preset.is_steadied else trainer.network
    with progress(unit="epoch", total=preset.epochs, desc=title) as bar:
        best, best_epoch, best_state = math.inf, 0, None
        for epoch in range(preset.epochs):
            row = {"train_loss": trainer.run_epoch(epoch)}
            if preset.is_steadied:
                _move_towards(network, trainer.network, max(NEWEST_SHARE, 1 / (epoch + 1)))
            if len(validation):
                row |= trainer.validate(network, validation)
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
    if isinstance(trainer.objective, Survival):
        # Cox's loss leaves the level of the risks free. Centring it lets the folds be compared and averaged.
        network.head.bias.data -= float(predict_outputs(network, trainer.feed, trainer.train, preset).mean())
    return Fitted(network.eval(), history, best_epoch)
