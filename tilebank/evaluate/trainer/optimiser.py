"""AdamW, and the schedules of its rates."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from tilebank.evaluate.presets import Preset


class AdamW:
    """The kernel of `torch.optim.AdamW(fused=True)`. That class imports torch's compiler, which takes over a second."""

    def __init__(self, parameters: Iterable[nn.Parameter], weight_decay: float) -> None:
        self.weight_decay = weight_decay
        self.states = {
            each: (torch.zeros_like(each), torch.zeros_like(each), torch.zeros((), device=each.device))
            for each in parameters
        }

    @torch.no_grad()
    def step(self, rate: float, beta: float) -> None:
        """Move the parameters that have a gradient, and clear it."""
        for dtype in dict.fromkeys(each.dtype for each in self.states if each.grad is not None):
            rows = [(p, p.grad, *state) for p, state in self.states.items() if p.grad is not None and p.dtype == dtype]
            parameters, gradients, means, squares, steps = map(list, zip(*rows, strict=True))
            torch._foreach_add_(steps, 1)
            settings = {"lr": rate, "beta1": beta, "beta2": 0.999, "weight_decay": self.weight_decay, "eps": 1e-8}
            torch._fused_adamw_(  # type: ignore[call-overload]
                parameters, gradients, means, squares, [], steps, amsgrad=False, maximize=False, **settings
            )
        for parameter in self.states:
            parameter.grad = None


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
