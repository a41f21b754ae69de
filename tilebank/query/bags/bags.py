"""Bags of tiles, as a sequence that any DataLoader can use."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

import numpy as np

from tilebank.errors import MissingDataError, count, listing
from tilebank.options import require_known
from tilebank.parallel.threads import run_in_threads
from tilebank.query.bags.gather import Array, SlideTiles
from tilebank.query.bags.maps import require_present
from tilebank.query.bags.reader import Bag, BagReader

if TYPE_CHECKING:
    from tilebank.query.bags.loader import Loader

GROUP_BYTES = 1 << 23  # of the bags that a pass reads at a time


class LoaderOptions(TypedDict, total=False):
    shuffle: bool
    drop_last: bool
    pin_memory: bool
    num_workers: int
    multiprocessing_context: Any
    rank: int | None
    world_size: int | None


class Bags(BagReader, Sequence[Bag]):
    """A sequence of bags, ordered by their ids. A sample depends only on the seed, the epoch and those ids."""

    @overload
    def __getitem__(self, index: int) -> Bag: ...
    @overload
    def __getitem__(self, index: slice) -> list[Bag]: ...
    def __getitem__(self, index: int | slice) -> Bag | list[Bag]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        bag, fill = self._allocate(range(len(self))[index])
        fill()
        return bag

    def __iter__(self) -> Iterator[Bag]:
        """Yield the bags in order, reading ahead.

        A bag that was read ahead is used only if indexing would give it: not erased since, and of this epoch.
        """
        epoch = self.epoch
        done = 0
        with suppress(MissingDataError):  # the bag at fault raises it again, in its turn
            for bag in self._read_ahead():
                if self.epoch != epoch:
                    break
                for slide in self.pieces[done]:
                    require_present(slide.vectors[0].ref, self._kept)
                yield bag
                done += 1
        yield from map(self.__getitem__, range(done, len(self)))

    def _read_ahead(self) -> Iterator[Bag]:
        """Yield the bags while threads copy a group at a time, or yield none where that gains nothing.

        Tiny bags gain nothing, and large ones are split among threads anyway.
        """
        largest = min(self.size or self.sizes.max(), self.sizes.max()) * self.dim * self.dtype.itemsize
        step = GROUP_BYTES // largest
        unfilled = map(self._allocate, range(len(self)))
        following = list(islice(unfilled, step)) if 2 <= step <= 32 else []
        while following:
            bags, fills = zip(*following, strict=True)
            following = []
            run_in_threads([partial(following.extend, islice(unfilled, step)), *fills])
            yield from bags

    def _allocate(self, index: int) -> tuple[Bag, Callable[[], None]]:
        """A bag whose vectors are not read yet, and the function that fills them in."""
        if "torch" in sys.modules and "tilebank.query.bags.loader" not in sys.modules:
            from tilebank.query.bags import loader  # noqa: F401 (teaches torch's default collation to pad bags)
        rows, unchecked_before = self.draw(index, self.epoch)
        tiles = self.sizes[index] if rows is None else len(rows)
        vectors = np.empty((tiles, self.dim), self.dtype)
        xy = np.empty((tiles, 2))
        slide_ids = np.empty(tiles, object)

        def place(slide: SlideTiles, part: slice, own: Array | None) -> None:
            self._place(slide, own, xy[part], unchecked_before)
            slide_ids[part].fill(slide.slide_id)

        self._read(index, rows, place)
        first = self.pieces[index][0]
        label = self.labels[index] if self.labels else None
        bag = Bag(vectors, xy, slide_ids, first.cohort, first.patient_id, label, self.targets[index])
        return bag, partial(self.fill, index, rows, vectors, unchecked_before)

    def loader(self, batch_size: int = 1, **options: Unpack[LoaderOptions]) -> "Loader":
        """Padded, masked, prefetched torch batches. `options` are the fields of `Loader`."""
        from tilebank.query.bags.loader import Loader

        require_known(options, LoaderOptions.__annotations__, "`loader`")
        return Loader(self, batch_size, **options)

    def __repr__(self) -> str:
        drawn = "whole" if self.size is None else f"sampled to {self.size:,} (seed {self.seed}, epoch {self.epoch})"
        return (
            f"{count(len(self), f'{self.per} bag')} of {'+'.join(self.models)} ({self.dim:,} {self.dtype}, "
            f"{self.tiling}): {self.sizes.min():,} to {count(self.sizes.max(), 'tile')}, {drawn}"
            + (f"; classes {listing(self.classes, 10)}" if self.classes else "")
        )
