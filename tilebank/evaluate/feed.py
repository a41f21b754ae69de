"""Bags as padded or packed tensors on a device."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tilebank.errors import InputError
from tilebank.models.devices import choose_device, free_memory
from tilebank.output.progress import progress
from tilebank.parallel.memory import available_memory

# Bags stay on a GPU if they take no more than this share of its free memory.
RESIDENT_SHARE = 0.6
# Reading a small bag takes longer than its arithmetic, so those are kept, in up to this share of the memory.
SMALL_BAG_BYTES, KEPT_SHARE = 1 << 20, 1 / 16
# On a CPU, a pass of this many tiles ends where the next bag would be over a fifth padding.
FULL_ENOUGH = 384
FEWEST_TILES = 8  # a bag is not halved below this

Read = Callable[[int, NDArray | None], NDArray]


def pass_tiles(device: torch.device) -> int:
    """The most tiles in one pass through a network, padding included. A CPU is fastest within its caches."""
    return 65536 if device.type == "cuda" else 2048


class Pass(NamedTuple):
    """Bags that go through a network together."""

    places: NDArray  # in their batch
    bags: NDArray
    rows: list[NDArray | None]
    counts: NDArray  # of those rows
    fill_to: int = 0  # bags are filled to this size with zeros that count as tiles

    @property
    def length(self) -> int:
        return max(self.fill_to, int(self.counts.max()))

    def only(self, places: NDArray) -> "Pass":
        return Pass(places, self.bags[places], [self.rows[at] for at in places], self.counts[places], self.fill_to)


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The device to train and predict on."""
    return choose_device(name, mps=False)  # Apple's GPUs lack float64


class Feed:
    """Hands numbered bags to a network, as batches on a device.

    Bag `i` has `sizes[i]` tiles, and `read(i, rows)` gives the sorted `rows` of it, or all for None. `positions` gives
    their corners in the same way.
    On a GPU the bags are read once and kept there, if they fit. The batches are the same either way.
    """

    def __init__(
        self, sizes: ArrayLike, read: Read, device: str | torch.device | None = None, positions: Read | None = None
    ) -> None:
        self.sizes = np.asarray(sizes, np.int64)
        self.read, self.positions = read, positions
        self.device = pick_device(device)
        if not len(self.sizes) or self.sizes.min() < 1:
            raise InputError("Every bag needs a tile, and there must be a bag. Leave the empty ones out.")
        self.dim = read(0, np.arange(1)).shape[1]
        self.starts = np.cumsum(self.sizes) - self.sizes
        self._kept: dict[int, NDArray] = {}
        small = np.flatnonzero(self.sizes * self.dim * 4 <= SMALL_BAG_BYTES)
        fits = np.cumsum(self.sizes[small]) * self.dim * 4 <= KEPT_SHARE * available_memory()
        self._to_keep = set(small[fits].tolist() if self.device.type == "cpu" else ())
        self.resident = self.upload() if self.device.type == "cuda" else None

    @classmethod
    def of(cls, bags: Sequence[NDArray], device: str | torch.device | None = None) -> Self:
        """A feed of bags that are in memory."""
        return cls([len(bag) for bag in bags], lambda i, rows: bags[i][slice(None) if rows is None else rows], device)

    def tensor(self, array: NDArray) -> Tensor:
        """Copy an array to the device."""
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        # A copy from pinned memory does not wait for the GPU's queue.
        return tensor if self.device.type == "cpu" else tensor.pin_memory().to(self.device, non_blocking=True)

    def fetch(self, bag: int, rows: NDArray | None) -> NDArray:
        """Read rows of a bag, as float16 if they are stored so and otherwise as float32."""
        if bag not in self._to_keep:
            return self._read_floats(bag, rows)
        if bag not in self._kept:
            self._kept[bag] = self._read_floats(bag, None)
        return self._kept[bag] if rows is None else self._kept[bag].take(rows, 0)

    def _read_floats(self, bag: int, rows: NDArray | None) -> NDArray:
        vectors = self.read(int(bag), rows)
        return vectors if vectors.dtype == np.float16 else vectors.astype(np.float32, copy=False)

    def upload(self) -> Tensor | None:
        """Put all tiles in one tensor on the GPU, with a last row of zeros for padding. None if they do not fit."""
        tiles = int(self.sizes.sum())
        dtype = self.tensor(self.fetch(0, np.arange(1))).dtype
        if tiles * self.dim * dtype.itemsize > RESIDENT_SHARE * free_memory(self.device):
            return None
        resident = torch.zeros(tiles + 1, self.dim, dtype=dtype, device=self.device)
        for bag in progress(range(len(self.sizes)), unit="bag", desc="Loading"):
            resident[self.starts[bag] : self.starts[bag] + self.sizes[bag]] = self.tensor(self.fetch(bag, None))
        return resident

    def sample(self, bags: NDArray, size: int, *seed: int) -> list[NDArray | None]:
        """Draw at most `size` rows of each bag, without replacement. None stands for all of a bag's rows."""
        draw = np.random.default_rng(seed).choice
        return [np.sort(draw(n, size, replace=False, shuffle=False)) if n > size else None for n in self.sizes[bags]]

    def halves(self, bags: NDArray, size: int, *seed: int) -> list[NDArray | None]:
        """`sample`, but of no more than half of a bag, or of FEWEST_TILES if that is more."""
        random = np.random.default_rng(seed)

        def half(tiles: int) -> NDArray | None:
            count = min(size, max(FEWEST_TILES, tiles // 2))
            if count >= tiles:
                return None
            # For a small bag, shuffling all of it is the quicker call.
            rows = (
                random.permutation(tiles)[:count] if tiles < 512 else random.choice(tiles, count, False, shuffle=False)
            )
            rows.sort()
            return rows

        return [half(tiles) for tiles in self.sizes[bags].tolist()]

    def passes(self, bags: NDArray, rows: Sequence[NDArray | None], fill_to: int = 0) -> list[Pass]:
        """Cut a batch into passes of bags of like size, so that little is padding."""
        batch, passes = self._batch(bags, rows, fill_to), []
        lengths = np.maximum(batch.counts, fill_to)
        waiting = np.argsort(-lengths, kind="stable")
        while len(waiting):
            length = int(lengths[waiting[0]])
            # A mask rules out the fastest attention kernels, which matters most for large bags.
            room = max(1, pass_tiles(self.device) // length) if length <= 2048 else 1
            if self.device.type == "cpu":
                room = min(room, max(math.ceil(FULL_ENOUGH / length), (lengths[waiting[:room]] >= 0.8 * length).sum()))
            passes.append(batch.only(waiting[:room]))
            waiting = waiting[room:]
        return passes

    def packed_passes(self, bags: NDArray, rows: Sequence[NDArray | None]) -> list[Pass]:
        """Cut a batch into passes of about as many tiles each, for `packed`."""
        batch = self._batch(bags, rows)
        tiles = int(batch.counts.sum())
        middles = np.cumsum(batch.counts) - batch.counts / 2
        numbers = middles * math.ceil(tiles / pass_tiles(self.device)) // tiles
        return [batch.only(places) for places in np.split(batch.places, np.flatnonzero(np.diff(numbers)) + 1)]

    def _batch(self, bags: NDArray, rows: Sequence[NDArray | None], fill_to: int = 0) -> Pass:
        counts = np.array([self.sizes[bag] if r is None else len(r) for bag, r in zip(bags, rows, strict=True)])
        return Pass(np.arange(len(bags)), bags, list(rows), counts, fill_to)

    def packed(self, part: Pass) -> Tensor:
        """The bags' tiles one after another, as (tiles, dim)."""
        pieces = list(map(self.fetch, part.bags.tolist(), part.rows))
        return self.tensor(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))

    def padded(self, part: Pass) -> tuple[Tensor, Tensor | None]:
        """The bags as (bags, length, dim), and a mask of their tiles if there is padding."""
        lengths, length = np.maximum(part.counts, part.fill_to), part.length
        mask = self.tensor(np.arange(length) < lengths[:, None]) if lengths.min() < length else None
        return self.gather(part.bags, part.rows, part.counts, length), mask

    def xy(self, part: Pass) -> Tensor:
        """The corners in µm of the tiles, as (bags, length, 2), padded with zeros."""
        xy = np.zeros((len(part.bags), part.length, 2), np.float32)
        for slot, bag, chosen in zip(xy, part.bags, part.rows, strict=True):
            corners = self.positions(int(bag), chosen) if self.positions else np.full((1, 2), np.nan)
            slot[: len(corners)] = corners
        if np.isnan(xy).any():
            raise InputError(
                "The aggregator takes xy, but these vectors have no positions. Use a model of placed tiles."
            )
        return self.tensor(xy)

    def gather(self, bags: NDArray, rows: Sequence[NDArray | None], counts: NDArray, length: int) -> Tensor:
        """The chosen rows of some bags as one (bags, length, dim) tensor, padded with zeros."""
        if self.resident is not None:
            if len(bags) == 1 and self.sizes[bags[0]] == length:
                return self.resident.narrow(0, int(self.starts[bags[0]]), length)[None]
            index = np.full((len(bags), length), len(self.resident) - 1)
            for line, start, chosen, count in zip(index, self.starts[bags], rows, counts, strict=True):
                line[:count] = start + (np.arange(count) if chosen is None else chosen)
            return self.resident.index_select(0, self.tensor(index.ravel())).unflatten(0, index.shape)
        parts = [self.fetch(bag, chosen) for bag, chosen in zip(bags, rows, strict=True)]
        if len(parts) == 1 and counts[0] == length:
            return self.tensor(parts[0][None])
        vectors = np.zeros((len(parts), length, self.dim), parts[0].dtype)
        for slot, part in zip(vectors, parts, strict=True):
            slot[: len(part)] = part
        return self.tensor(vectors)
