"""A user's own network as a pool: `Class(dim, outputs)`, called with `(vectors, mask)` and perhaps `xy`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from tilebank.errors import InputError, TilebankError
from tilebank.models.aggregators.pool import Pool
from tilebank.models.architecture import Architecture
from tilebank.models.devices import is_out_of_memory
from tilebank.models.own_classes import failure_in_words

SAMPLE_SIDE, SAMPLE_TILE_UM = 8, 256.0  # of the drawn bag that a network is tried on


class Shift(nn.Module):
    """The head of a network that has its own. Only the centring of risks moves it."""

    bias: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.register_buffer("bias", torch.zeros(outputs))

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs + self.bias


class Own(Pool):
    """It gets float32 vectors whose padding is zero, and always a mask."""

    has_head = True

    def __init__(self, shape: Architecture, dim: int, outputs: int) -> None:
        super().__init__(shape, dim, outputs)
        assert shape.own_class is not None
        self.name, self.dim, self.width = shape.kind, dim, outputs
        self.embed = nn.Identity()
        with self._blamed(f"cannot be built as Class({dim}, {outputs})"):
            self.network = shape.own_class(dim, outputs, **dict(shape.arguments))
        self.wants_xy = "xy" in inspect.signature(self.network.forward).parameters
        self._tried(padding=0)  # this also gives lazy layers their weights
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError(f"The aggregator {self.name} has no weights to train. Make its layers in __init__.")
        is_unchanged = partial(torch.allclose, self._tried(padding=0), rtol=1e-4, atol=1e-6)
        self.heeds_mask = is_unchanged(self._tried(padding=24))
        self.keeps_bags_apart = is_unchanged(self._tried(padding=0, singly=True))

    def forward(self, tiles: Tensor, mask: Tensor | None, xy: Tensor | None = None) -> Tensor:
        if mask is None:
            mask = tiles.new_ones(tiles.shape[:2], dtype=torch.bool)
            return self._call(tiles, mask, xy) if self.keeps_bags_apart else self._singly(tiles, mask, xy)
        if self.training and self.heeds_mask and self.keeps_bags_apart:
            return self._call(tiles * mask[..., None], mask, xy)
        return self._singly(tiles, mask, xy)

    def _singly(self, tiles: Tensor, mask: Tensor, xy: Tensor | None) -> Tensor:
        """A score must not depend on the bags beside it, even if the network lets them or the padding in."""
        bags = [(slice(bag, bag + 1), slice(size)) for bag, size in enumerate(mask.sum(1).tolist())]
        return torch.cat([self._call(tiles[at], mask[at], None if xy is None else xy[at]) for at in bags])

    def sample_outputs(self) -> Tensor:
        """Its outputs for a fixed bag, which tell whether the class still computes what it did."""
        return self._tried(padding=0)

    def repeats(self, sample_outputs: Tensor) -> bool:
        """Whether it gives these, but for another processor's rounding."""
        return bool((self.sample_outputs() - sample_outputs).abs().max() <= 1e-3 * sample_outputs.abs().max() + 1e-5)

    def _call(self, tiles: Tensor, mask: Tensor, xy: Tensor | None) -> Tensor:
        bags = len(tiles)
        # Copies, since the network may change what it is given.
        placed = {"xy": xy.clone()} if self.wants_xy and xy is not None else {}
        with (
            self._blamed(f"failed on vectors of shape {tuple(tiles.shape)}"),
            torch.autocast(tiles.device.type, enabled=False),
        ):
            outputs = self.network(tiles.to(torch.float32, copy=True), mask.clone(), **placed)
        if not isinstance(outputs, Tensor) or outputs.shape != (bags, self.width):
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise InputError(
                f"The aggregator {self.name} returned {found}. It must return one tensor of (bags, outputs), "
                f"here ({bags}, {self.width})."
            )
        return outputs

    def _tried(self, padding: int, singly: bool = False) -> Tensor:
        """Its outputs for two drawn bags. It must be on the CPU."""
        tiles, was_training = SAMPLE_SIDE**2, self.training
        steps = torch.arange(2 * tiles * self.dim, dtype=torch.float64)
        vectors = (steps * steps % 9973 / 9973 * 4 - 2).float().view(2, tiles, self.dim)
        xy = torch.cartesian_prod(*[torch.arange(SAMPLE_SIDE) * SAMPLE_TILE_UM] * 2).expand(2, -1, -1)
        vectors, xy = (nn.functional.pad(each, (0, 0, 0, padding)) for each in (vectors, xy))
        mask = (torch.arange(tiles + padding) < tiles).repeat(2, 1)
        with torch.no_grad(), torch.random.fork_rng([]):
            if not any(map(nn.parameter.is_lazy, self.parameters())):  # those draw their weights from the run's seed
                torch.default_generator.manual_seed(0)
            self.eval()
            outputs = (self._singly if singly else self._call)(vectors, mask, xy).float()
        self.train(was_training)
        return outputs

    @contextmanager
    def _blamed(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, TilebankError) or is_out_of_memory(error):
                raise
            raise InputError(f"The aggregator {self.name} {what}: {failure_in_words(error)}") from error
