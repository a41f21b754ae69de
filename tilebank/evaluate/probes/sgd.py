"""eva's linear probe: one linear layer trained on mini-batches, with several fits side by side."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils.class_weight import compute_sample_weight
from threadpoolctl import threadpool_limits

from tilebank.errors import InputError
from tilebank.evaluate.presets import SgdSchedule
from tilebank.evaluate.probes.sgd_steps import MOMENTUM, SingleSteps, StackedSteps, table_of
from tilebank.output.progress import progress
from tilebank.parallel.threads import run_in_threads

Array = NDArray[Any]

# The batches of this many fits fit in a processor's cache.
RUNS_TOGETHER = 5
LARGE_BATCH = 1 << 17  # values, from which a CPU gains more from a core for each fit than from stacking them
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
    x = np.ascontiguousarray(x, np.float16 if x.dtype == np.float16 else np.float32)
    longest = min(schedule.batch_size, max(len(fit.train) for fit in fits))
    if torch.device(device).type == "cpu" and longest * x.shape[1] >= LARGE_BATCH:
        with progress(unit="step", total=len(fits) * schedule.steps) as bar:
            parts = _fit_side_by_side(x, y, fits, schedule, bar)
    else:
        stacked = partial(StackedSteps, table_of(x).to(device))
        groups = [fits[first : first + RUNS_TOGETHER] for first in range(0, len(fits), RUNS_TOGETHER)]
        with progress(unit="step", total=len(groups) * schedule.steps) as bar:
            parts = [_fit_together(x, y, group, schedule, stacked, bar.update) for group in groups]
    weights = torch.cat(parts).contiguous()
    if not weights.isfinite().all():
        raise InputError("The linear probe diverged. Lower --learning-rate.")
    return weights.cpu().numpy()


def predict_proba(weights: Array, x: Array) -> Array:
    """Class probabilities (rows, classes) from one fit's weights."""
    logits = torch.from_numpy(np.asarray(x, np.float32) @ weights[:, :-1].T + weights[:, -1])
    return (torch.nn.functional.pad(logits, (1, 0)) if len(weights) == 1 else logits).softmax(1).numpy()


class _BestEpoch:
    """Keeps the weights of highest balanced accuracy on a fit's validation rows."""

    def __init__(self, x: Array, y: Array, patience: int | None, device: torch.device) -> None:
        self.x, self.y = table_of(x)[:-1].to(device).float(), torch.tensor(y, device=device)
        self.shares = torch.as_tensor(compute_sample_weight("balanced", y) / len(y), dtype=torch.float32)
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


def _fit_side_by_side(x: Array, y: Array, fits: Sequence[Fit], schedule: SgdSchedule, bar: Any) -> list[torch.Tensor]:
    """Train each fit on one core, so that its weights do not depend on how many there are."""
    weights: dict[int, torch.Tensor] = {}
    waiting, threads, stopping = iter(range(len(fits))), torch.get_num_threads(), threading.Event()

    def after_step() -> None:
        if stopping.is_set():
            raise CancelledError
        bar.update()

    def train() -> None:
        torch.set_num_threads(1)
        try:
            with suppress(CancelledError):
                for index in waiting:
                    weights[index] = _fit_together(x, y, [fits[index]], schedule, partial(SingleSteps, x), after_step)
        except BaseException:  # such as Ctrl-C, which reaches one thread only
            stopping.set()
            raise

    with ExitStack() as stack:
        stack.callback(stopping.set)
        stack.callback(torch.set_num_threads, threads)
        stack.enter_context(threadpool_limits(1, "blas"))
        run_in_threads([train] * min(threads, len(fits)))
    return [weights[index] for index in range(len(fits))]


@torch.inference_mode()
@np.errstate(all="ignore")  # divergence is reported at the end
def _fit_together(
    x: Array,
    y: Array,
    fits: Sequence[Fit],
    schedule: SgdSchedule,
    make_steps: Callable[[Array, Array, Array, Array], StackedSteps | SingleSteps],
    after_step: Callable[[], object],
) -> torch.Tensor:
    """Train several fits in step, by SGD with momentum or by AdamW, and return their weights."""
    logits = 1 if y.max() == 1 else int(y.max()) + 1
    starts, rows = zip(*(draw(fit, (logits, x.shape[1] + 1), schedule) for fit in fits), strict=True)
    longest = min(schedule.batch_size, max(len(fit.train) for fit in fits))
    per_epoch = [-(-len(fit.train) // schedule.batch_size) for fit in fits]
    ticks = np.arange(schedule.steps)[:, None] // (per_epoch if schedule.cosine_by_epoch else [1] * len(fits))
    rates = schedule.learning_rate / 2 * (1 + np.cos(np.pi * ticks / schedule.steps))
    steps = make_steps(y, np.stack([own[:, :longest] for own in rows], 1), np.stack(starts), rates)
    weights = steps.weights
    watched = {
        index: _BestEpoch(x[fit.validation], y[fit.validation], schedule.patience, weights.device)
        for index, fit in enumerate(fits)
        if len(fit.validation)
    }

    velocity, squares = torch.zeros_like(weights), torch.zeros_like(weights)
    adamw_rates = weights.new_tensor(rates)[..., None, None]
    for step in range(1, schedule.steps + 1):
        if schedule.adamw:
            gradient = steps.gradient(step - 1)
            velocity.lerp_(gradient, 1 - MOMENTUM)
            squares.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
            spread = torch.div(squares, 1 - BETA2**step, out=gradient).sqrt_().add_(EPSILON)
            update = torch.div(velocity, spread, out=spread).mul_(1 / (1 - MOMENTUM**step))
            weights.addcmul_(update.add_(weights, alpha=WEIGHT_DECAY), adamw_rates[step - 1], value=-1)
        else:
            steps.descend(step - 1)
        after_step()
        for index, best in watched.items():
            if (step % per_epoch[index] == 0 or step == schedule.steps) and not best.stopped:
                best.offer(weights[index])
        if len(watched) == len(fits) and all(best.stopped for best in watched.values()):
            break
    for index, best in watched.items():
        weights[index] = best.weights
    return weights
