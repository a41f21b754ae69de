"""The random numbers of the built-in networks on a CPU.

Each pass has its own generator, so threads do not disturb each other's. It is also ten times as fast as torch's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn

_generator: ContextVar[np.random.Generator | None] = ContextVar("generator", default=None)


@contextmanager
def drawing_from(*seed: int) -> Iterator[None]:
    """Seed the networks that this thread runs."""
    token = _generator.set(np.random.Generator(np.random.SFC64(seed)))
    try:
        yield
    finally:
        _generator.reset(token)


def generator() -> np.random.Generator:
    """That of `drawing_from`, or else one that torch's seeds."""
    return _generator.get() or np.random.default_rng(int(torch.randint(1 << 62, ())))


def survivors(shape: torch.Size, dropout: float) -> Tensor:
    """Zeros with a probability of `dropout`, and otherwise ones, as bytes."""
    bits = 8 if (dropout * 256).is_integer() else 16
    words = generator().bit_generator.random_raw(-(-shape.numel() * bits // 64))
    draws = words.view(f"u{bits // 8}")[: shape.numel()]
    return torch.from_numpy((draws >= min(round(dropout * 2**bits), 2**bits - 1)).view(np.uint8)).view(shape)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        return input * survivors(input.shape, self.p).to(input.dtype).div_(1 - self.p)


def use_own_dropout(network: nn.Module) -> None:
    """Put this dropout in the place of torch's."""
    for module in list(network.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Dropout:
                setattr(module, name, Dropout(child.p))
