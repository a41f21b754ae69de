"""How closely a fast way of running an encoder repeats the plain float32 network."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Bar:
    """The cosine that a fast path must reach, and on how many tiles."""

    cosine: float
    tiles: int
    by_mean: bool  # or else each tile must reach it


# float32 has almost no noise, so a few tiles show a fault. A half precision has a little in every tile.
FLOAT32 = Bar(0.9999, 4, by_mean=False)
CHOSEN_HALF = Bar(0.9995, 16, by_mean=True)
GIVEN_HALF = Bar(0.995, 16, by_mean=True)  # who asks for bfloat16 accepts its usual noise: 0.998 on DINOv2


class Agreement:
    """The cosines between a fast path's vectors and the plain network's, on the tiles compared so far.

    `width` is that of the first output, where a mean token follows it. Each is judged alone.
    With `skip_overflows`, vectors that are not finite do not count, since they are redone in float32.
    """

    def __init__(self, bar: Bar, width: int | None, skip_overflows: bool = False) -> None:
        self.bar, self.width, self.skip_overflows = bar, width, skip_overflows
        self.cosines = torch.empty(0, 2 if width else 1, dtype=torch.float64)

    def rows(self, tiles: int) -> list[int]:
        """Which tiles of a batch are still to be compared, spread from its first to its last."""
        return torch.linspace(0, tiles - 1, min(tiles, self.bar.tiles - len(self.cosines))).round().long().tolist()

    def add(self, vectors: Tensor, plain: Tensor) -> None:
        counted = plain.isfinite().all(1)
        if self.skip_overflows:
            counted &= vectors.isfinite().all(1)
        ours, theirs = (each[counted].tensor_split([self.width] if self.width else [], 1) for each in (vectors, plain))
        self.cosines = torch.cat([self.cosines, torch.stack(list(map(_cosine, ours, theirs)), 1)])

    @property
    def cosine(self) -> float:
        """The cosine of the output that agrees least."""
        if not len(self.cosines):
            return 1.0
        return float((self.cosines.mean(0) if self.bar.by_mean else self.cosines).min())

    @property
    def holds(self) -> bool:
        return self.cosine >= self.bar.cosine

    @property
    def is_complete(self) -> bool:
        return self.holds and len(self.cosines) >= self.bar.tiles

    def __str__(self) -> str:
        kind = "mean cosine" if self.bar.by_mean else "cosine"
        return f"a {kind} of {self.cosine:.5f} with the plain float32 network, where {self.bar.cosine} is needed"


def _cosine(ours: Tensor, theirs: Tensor) -> Tensor:
    """The cosine of rows of equal length. It is lower where their lengths differ, and 0 where ours is not finite."""
    ours, theirs = ours.double(), theirs.double()
    squares = (ours.square().sum(1) + theirs.square().sum(1)).clamp(min=1e-30)
    return (1 - (ours - theirs).square().sum(1) / squares).nan_to_num(0)
