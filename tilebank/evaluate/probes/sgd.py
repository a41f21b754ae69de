"""eva's linear probe: one linear layer trained on mini-batches, with several fits in each tensor operation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils.class_weight import compute_sample_weight

from tilebank.errors import InputError
from tilebank.evaluate.presets import SgdSchedule
from tilebank.output.progress import progress

Array = NDArray[Any]

# The batches of this many fits fit in a processor's cache.
RUNS_TOGETHER = 5
MOMENTUM = 0.9
BETA2 = 0.999
EPSILON = 1e-8
WEIGHT_DECAY = 0.01


@dataclass(frozen=True)
class Fit:
    """The row numbers and seed of one fit. With `validation` rows the best epoch on them is kept; without, the last."""

    train: Array
    validation: Array
    seed: int


def draw(fit: Fit, shape: tuple[int, int], schedule: SgdSchedule) -> tuple[Array, Array]:
    """A fit's first weights, as `torch.nn.Linear` draws them, and its (steps, batch) rows, with -1 as padding."""
    rng = np.random.default_rng(fit.seed)
    start = rng.uniform(-1, 1, shape).astype(np.float32) / np.float32(np.sqrt(shape[1] - 1))
    per_epoch = -(-len(fit.train) // schedule.batch_size)
    epochs = np.full((-(-schedule.steps // per_epoch), per_epoch * schedule.batch_size), -1, np.int32)
    for epoch in epochs:
        epoch[: len(fit.train)] = rng.permutation(fit.train)
    return start, epochs.reshape(-1, schedule.batch_size)[: schedule.steps]


def fit_linear(x: Array, y: Array, fits: Sequence[Fit], schedule: SgdSchedule, device: Any = "cpu") -> Array:
    """Train on class numbers `y`. Returns (fits, logits, width + 1), the bias last; two classes share one logit."""
    # A column of ones carries the bias. Padding points at a last row of zeros, which has no gradient.
    table = np.zeros((len(x) + 1, x.shape[1] + 1), np.float16 if x.dtype == np.float16 else np.float32)
    table[:-1, :-1], table[:-1, -1] = x, 1
    vectors = torch.from_numpy(table).to(device)
    groups = [fits[first : first + RUNS_TOGETHER] for first in range(0, len(fits), RUNS_TOGETHER)]
    with torch.inference_mode(), progress(unit="step", total=len(groups) * schedule.steps) as bar:
        weights = torch.cat([_fit_together(vectors, y, group, schedule, bar) for group in groups])
    if not weights.isfinite().all():
        raise InputError("The linear probe diverged. Lower --learning-rate.")
    return weights.cpu().numpy()


def predict_proba(weights: Array, x: Array) -> Array:
    """Class probabilities (rows, classes) from one fit's weights."""
    logits = torch.from_numpy(np.asarray(x, np.float32) @ weights[:, :-1].T + weights[:, -1])
    return (torch.nn.functional.pad(logits, (1, 0)) if len(weights) == 1 else logits).softmax(1).numpy()


class _BestEpoch:
    """Keeps the weights of highest balanced accuracy on a fit's validation rows."""

    def __init__(self, vectors: torch.Tensor, y: Array, rows: Array, patience: int | None) -> None:
        self.x, self.y = vectors[rows.astype(np.int64)].float(), torch.tensor(y[rows], device=vectors.device)
        self.shares = torch.as_tensor(compute_sample_weight("balanced", y[rows]) / len(rows), dtype=torch.float32)
        self.best = -1.0
        self.waited = 0
        self.patience = patience or np.inf

    @property
    def stopped(self) -> bool:
        return self.waited >= self.patience

    def offer(self, weights: torch.Tensor) -> None:
        """Score an epoch's weights, and keep them if they are the best so far."""
        logits = weights @ self.x.T
        predicted = logits[0] > 0 if len(logits) == 1 else logits.max(0).indices
        score = float(self.shares @ (predicted == self.y).float().cpu())
        self.waited += 1
        if score > self.best + 1e-7:
            self.best, self.waited, self.weights = score, 0, weights.clone()


def _fit_together(
    vectors: torch.Tensor, y: Array, fits: Sequence[Fit], schedule: SgdSchedule, bar: Any
) -> torch.Tensor:
    """Train several fits in step, by SGD with momentum or by AdamW, and return their weights."""

    def tensor(array: Array, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.as_tensor(array, dtype=dtype, device=vectors.device)

    logits = 1 if y.max() == 1 else int(y.max()) + 1
    width = vectors.shape[1]
    starts, batches = zip(*(draw(fit, (logits, width), schedule) for fit in fits), strict=True)
    longest = min(schedule.batch_size, max(len(fit.train) for fit in fits))
    rows = np.stack([batch[:, :longest] for batch in batches], 1)
    per_epoch = [-(-len(fit.train) // schedule.batch_size) for fit in fits]
    ticks = np.arange(schedule.steps)[:, None] // (per_epoch if schedule.cosine_by_epoch else [1] * len(fits))
    rates = tensor(schedule.learning_rate / 2 * (1 + np.cos(np.pi * ticks / schedule.steps)))[..., None, None]
    shares = tensor(1 / (rows >= 0).sum(2))[..., None, None]
    rows[rows < 0] = len(y)
    labels = tensor(np.append(y, 0), torch.float32 if logits == 1 else torch.int64)
    watched = {
        index: _BestEpoch(vectors, y, fit.validation, schedule.patience)
        for index, fit in enumerate(fits)
        if len(fit.validation)
    }

    weights = tensor(np.stack(starts))
    velocity, squares = torch.zeros_like(weights), torch.zeros_like(weights)
    batch = weights.new_empty(len(fits), longest, width)
    stored = torch.empty_like(batch[0], dtype=vectors.dtype)
    minus_one = weights.new_full((len(fits), 1, longest), -1)
    for step, (chosen, rate, share) in enumerate(zip(tensor(rows, torch.int32), rates, shares, strict=True), 1):
        for part, indices in zip(batch, chosen, strict=True):
            if vectors.dtype == part.dtype:
                torch.index_select(vectors, 0, indices, out=part)
            else:
                part.copy_(torch.index_select(vectors, 0, indices, out=stored))
        outputs = torch.bmm(weights, batch.mT)
        truth = labels.index_select(0, chosen.view(-1)).view(len(fits), 1, -1)
        errors = outputs.sigmoid_().sub_(truth) if logits == 1 else outputs.softmax(1).scatter_add_(1, truth, minus_one)
        errors.mul_(share)
        if schedule.adamw:
            gradient = torch.bmm(errors, batch)
            velocity.lerp_(gradient, 1 - MOMENTUM)
            squares.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
            spread = torch.div(squares, 1 - BETA2**step, out=gradient).sqrt_().add_(EPSILON)
            update = torch.div(velocity, spread, out=spread).mul_(1 / (1 - MOMENTUM**step))
            update.add_(weights, alpha=WEIGHT_DECAY)
        else:
            update = velocity.baddbmm_(errors, batch, beta=MOMENTUM)
        weights.addcmul_(update, rate, value=-1)
        bar.update()
        for index, best in watched.items():
            if (step % per_epoch[index] == 0 or step == schedule.steps) and not best.stopped:
                best.offer(weights[index])
        if len(watched) == len(fits) and all(best.stopped for best in watched.values()):
            break
    for index, best in watched.items():
        weights[index] = best.weights
    return weights
