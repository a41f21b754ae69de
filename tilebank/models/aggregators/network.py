"""A whole aggregator: the scales of its inputs and outputs, its pool and its head."""

from itertools import pairwise

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from tilebank.models.aggregators.abmil import Abmil
from tilebank.models.aggregators.chance import use_own_dropout
from tilebank.models.aggregators.kinds import POOLS
from tilebank.models.aggregators.own import Own, Shift
from tilebank.models.aggregators.packed import pool_packed
from tilebank.models.architecture import Architecture

# Large bags are widened to float32 this many tiles at a time.
CHUNK = 16384
SAMPLE = "sample_outputs"


class Aggregator(nn.Module):
    """Standardise, embed each tile, pool, and apply the head. Outputs are (bags, outputs): logits, or a value."""

    centre: Tensor
    gain: Tensor
    offset: Tensor
    spread: Tensor

    def __init__(self, shape: Architecture, dim: int, outputs: int) -> None:
        super().__init__()
        first, computed = shape.among or (0, outputs)
        self.own_outputs = slice(first, first + outputs)
        self.pool = (Own if shape.own_class else POOLS[shape.kind])(shape, dim, computed)
        if not shape.own_class:
            use_own_dropout(self.pool)
        self.takes_packed = type(self.pool) is Abmil and shape.relu
        self.gains_from_bfloat16 = shape.kind in ("abmil", "transformer")  # in training on a CPU
        self.one_logit = shape.one_logit and outputs == 2
        widths = self.pool.width, *shape.head_widths
        self.neck = nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))
        self.head = Shift(computed) if self.pool.has_head else nn.Linear(widths[-1], 1 if self.one_logit else computed)
        # The scales of inputs and outputs are saved with the weights. The trainer sets them.
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("gain", torch.ones(dim))
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))

    def standardised(self, vectors: Tensor) -> Tensor:
        if vectors.dtype == torch.float16:  # quicker than subtracting across types
            return vectors.float().sub_(self.centre).mul_(self.gain)
        return (vectors - self.centre).mul_(self.gain)

    def embed(self, vectors: Tensor) -> Tensor:
        parts = [self.pool.embed(self.standardised(part)) for part in vectors.split(CHUNK, 1)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def forward(self, vectors: Tensor, mask: Tensor | None = None, xy: Tensor | None = None) -> Tensor:
        """`xy` is needed only if the pool `wants_xy`."""
        return self.of_embedded(self.embed(vectors), mask, xy)

    def of_embedded(self, tiles: Tensor, mask: Tensor | None, xy: Tensor | None) -> Tensor:
        return self._outputs(self.pool(tiles, mask, *([xy] if self.pool.wants_xy else [])))

    def packed(self, vectors: Tensor, counts: NDArray) -> Tensor:
        """`forward` for bags of `counts` tiles, one after another on a CPU, if it `takes_packed`."""
        assert isinstance(self.pool, Abmil)
        return self._outputs(pool_packed(self.pool, vectors, counts, self.standardised))

    def with_tile_losses(self, vectors: Tensor, mask: Tensor | None, classes: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and each bag's further loss, of a pool that `learns_from_tiles`."""
        pooled, losses = self.pool.with_tile_losses(self.embed(vectors), mask, classes)
        return self._outputs(pooled), losses

    def to_tensors(self) -> dict[str, Tensor]:
        """Its weights on the CPU, to which it moves. A user's network adds its outputs for a fixed bag."""
        tensors = {name: each.clone().contiguous() for name, each in self.cpu().state_dict().items()}
        return tensors | ({SAMPLE: self.pool.sample_outputs().contiguous()} if isinstance(self.pool, Own) else {})

    def take_tensors(self, tensors: dict[str, Tensor]) -> bool:
        """Load what `to_tensors` gave, and say whether it is of this network."""
        try:
            # Several labels have a scale for each output.
            self.offset, self.spread = tensors["offset"], tensors["spread"]
            self.load_state_dict({name: each for name, each in tensors.items() if name != SAMPLE})
            return not isinstance(self.pool, Own) or self.pool.repeats(tensors[SAMPLE])
        except (KeyError, RuntimeError):
            return False

    def _outputs(self, pooled: Tensor) -> Tensor:
        outputs = self.head(self.neck(pooled))[:, self.own_outputs].float() * self.spread + self.offset
        return F.pad(outputs, (1, 0)) if self.one_logit else outputs
