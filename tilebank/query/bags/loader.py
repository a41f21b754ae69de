"""Bags as padded, masked torch batches."""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torch.utils.data._utils.collate import default_collate_fn_map

from tilebank.errors import QueryError, TilebankError, count, listing
from tilebank.parallel.threads import run_in_threads
from tilebank.query.bags.gather import Array
from tilebank.query.bags.reader import Bag, BagReader

AHEAD = 2  # batches


class Batch(NamedTuple):
    """Several bags, padded to the same number of tiles."""

    vectors: torch.Tensor  # (bags, tiles, dim), padded with zeros
    mask: torch.Tensor  # (bags, tiles), true for real tiles
    labels: torch.Tensor | None  # numbers as they are; text as its place in `bags.classes`
    cohorts: list[str]
    patient_ids: list[str]
    indices: torch.Tensor | None = None  # each bag's place in `bags`
    xy: torch.Tensor | None = None  # (bags, tiles, 2), float32 top-left corners in µm, padded with zeros


@dataclass(frozen=True)
class Loader:
    """Iterates over bags in padded, masked torch batches. Each pass draws a new sample and a new order.

    Threads read the batches, unless `num_workers` asks for processes.

    `rank` and `world_size` default to those of `torch.distributed`.
    """

    bags: BagReader
    batch_size: int = 1
    _: KW_ONLY
    shuffle: bool = True
    drop_last: bool = False
    pin_memory: bool = False
    num_workers: int = 0
    multiprocessing_context: Any = None
    rank: int | None = None
    world_size: int | None = None
    _spare: deque[Array] = field(default_factory=lambda: deque(maxlen=AHEAD + 2), init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        rank, ranks = self._rank_and_world_size()
        if self.batch_size < 1 or not 0 <= rank < ranks:
            raise QueryError(
                f"batch_size must be at least 1, and rank below world_size. Got {self.batch_size}, {rank} and {ranks}."
            )
        if self.bags.labels:
            _require_labels([bag[0].patient_id for bag in self.bags.pieces], self.bags.labels)

    def __len__(self) -> int:
        ranks = self._rank_and_world_size()[1]
        step = ranks * self.batch_size
        return len(self.bags) // step if self.drop_last else -(-len(self.bags) // step)

    def __iter__(self) -> Iterator[Batch]:
        epoch = self.bags.start_pass()
        reader = _Pass(self.bags, epoch, self._batches(epoch), deque(maxlen=1) if self.num_workers else self._spare)
        return self._in_processes(reader) if self.num_workers else reader.in_threads(self.pin_memory)

    def _in_processes(self, reader: Any) -> Iterator[Batch]:
        options = {name: getattr(self, name) for name in ("num_workers", "multiprocessing_context", "pin_memory")}
        for batch in DataLoader(reader, batch_size=None, generator=torch.Generator(), **options):
            if isinstance(batch, TilebankError):
                raise batch
            yield batch

    def _rank_and_world_size(self) -> tuple[int, int]:
        group = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank, ranks = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if group else (0, 1)
        return rank if self.rank is None else self.rank, ranks if self.world_size is None else self.world_size

    def _batches(self, epoch: int) -> list[Array]:
        """This rank's batches. Every rank has as many, since one that stops early hangs the others."""
        rank, ranks = self._rank_and_world_size()
        size = self.batch_size
        bags = len(self.bags)
        order = self.bags.random("order", epoch).permutation(bags) if self.shuffle else np.arange(bags)
        own = order[rank::ranks]
        batches = [own[start : start + size] for start in range(0, len(own), size)][: len(self)]
        if len(batches) < len(self):
            if batches and size > 1:
                batches[-1:] = np.array_split(batches[-1], 2)
            else:
                batches.append(order[:1])
        return batches


@dataclass(frozen=True)
class _Pass:
    """One pass, as a dataset of batches."""

    bags: BagReader
    epoch: int
    batches: list[Array]
    spare: deque[Array]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Batch | TilebankError:
        try:
            return self._filled(self._allocate(self.batches[number], pin_memory=False))
        except TilebankError as error:  # returned, so that it arrives without a worker's traceback
            return error

    def in_threads(self, pin_memory: bool) -> Iterator[Batch]:
        ahead = ThreadPoolExecutor(1)
        pinned = pin_memory and torch.cuda.is_available()
        # Memory is pinned in the caller's thread, which has chosen its GPU.
        started = (ahead.submit(self._filled, self._allocate(indices, pinned)) for indices in self.batches)
        try:
            waiting = deque(islice(started, AHEAD))
            while waiting:
                batch = waiting.popleft().result()
                waiting.extend(islice(started, 1))
                yield batch
        finally:
            ahead.shutdown(cancel_futures=True)

    def _allocate(self, indices: Array, pin_memory: bool) -> Batch:
        bags = self.bags
        sizes = np.minimum(bags.sizes[indices], bags.size or bags.sizes.max())
        vectors = torch.from_numpy(self._recycled((len(indices), int(sizes.max()), bags.dim)))
        xy = torch.from_numpy(np.zeros((*vectors.shape[:2], 2), np.float32))
        if pin_memory:
            vectors, xy = torch.empty_like(vectors, pin_memory=True), xy.pin_memory()
        labels = torch.tensor([bags.targets[index] for index in indices]) if bags.labels else None
        cohorts, patients = zip(*(bags.pieces[index][0][:2] for index in indices), strict=True)
        return Batch(vectors, _mask(sizes), labels, list(cohorts), list(patients), torch.tensor(indices), xy)

    def _recycled(self, shape: tuple[int, ...]) -> Array:
        """An array in the memory of a batch that nobody uses any more. Fresh memory costs as much as filling it."""
        size = math.prod(shape) * self.bags.dtype.itemsize
        memory = self.spare.pop() if self.spare else None
        if memory is None or len(memory) < size:
            memory = np.empty(size, np.uint8)
        owner = np.frombuffer(memory.data[:size], self.bags.dtype)  # every view and tensor of it keeps it alive
        weakref.finalize(owner, self.spare.append, memory)
        return owner.reshape(shape)

    def _filled(self, batch: Batch) -> Batch:
        assert batch.indices is not None and batch.xy is not None
        fills, places = [], []
        for index, vectors, xy in zip(batch.indices.tolist(), batch.vectors.numpy(), batch.xy.numpy(), strict=True):
            rows, unchecked_before = self.bags.draw(index, self.epoch)
            vectors[self.bags.sizes[index] if rows is None else len(rows) :] = 0
            fills.append(partial(self.bags.fill, index, rows, vectors, unchecked_before))
            places.append(partial(self.bags.fill_positions, index, rows, xy, unchecked_before))
        # Positions take more Python than copying, so one thread has them all.
        run_in_threads([lambda: [place() for place in places], *fills])
        return batch


def collate(bags: Sequence[Bag], **_: Any) -> Batch:
    """Pad bags into a batch. A DataLoader does this by default."""
    vectors = pad_sequence([torch.from_numpy(bag.vectors) for bag in bags], batch_first=True)
    xy = pad_sequence([torch.from_numpy(bag.xy.astype(np.float32)) for bag in bags], batch_first=True)
    patients, targets = [bag.patient_id for bag in bags], [bag.target for bag in bags]
    labelled = any(target is not None for target in targets)
    labels = torch.tensor(_require_labels(patients, targets)) if labelled else None
    mask = _mask(np.array([len(bag.vectors) for bag in bags]))
    return Batch(vectors, mask, labels, [bag.cohort for bag in bags], patients, xy=xy)


def _mask(sizes: Array) -> torch.Tensor:
    return torch.from_numpy(np.arange(sizes.max()) < sizes[:, None])


def _require_labels(patients: list[str], labels: list[Any]) -> list[Any]:
    """Return the labels, or refuse them if one is missing."""
    if missing := [patient for patient, label in zip(patients, labels, strict=True) if label is None]:
        raise QueryError(
            f"The label is missing for {count(len(missing), 'bag')} ({listing(missing)}). "
            "Select the others with .where('LABEL is not null')."
        )
    return labels


default_collate_fn_map[Bag] = collate  # torch's documented way to extend its default collation
