"""Sampling and reading bags of tiles. A reader holds only file names and numbers, so it is safe in any worker."""

import json
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from tilebank.errors import MissingDataError, QueryError, count, listing
from tilebank.parallel.memory import available_memory
from tilebank.query.bags.check_schedule import CheckSchedule
from tilebank.query.bags.epochs import Epoch
from tilebank.query.bags.gather import Array, SlideTiles
from tilebank.query.bags.maps import MAX_MAPS, Kept

if TYPE_CHECKING:
    import polars as pl

POSITIONS_SHARE = 1 / 64  # of the memory, up to which a reader keeps copies of the positions that it samples


@dataclass(frozen=True, eq=False, repr=False)
class Bag:
    """The tiles of one patient or slide.

    `vectors`, `xy` (top-left corners in µm, NaN if unplaced) and `slide_ids` have a row per tile.
    """

    vectors: Array
    xy: Array
    slide_ids: Array
    cohort: str
    patient_id: str
    label: Any = None
    target: int | float | None = None  # the label as a batch holds it

    def __repr__(self) -> str:
        tiles, dim = self.vectors.shape
        return (
            f"Bag of patient {self.patient_id} ({self.cohort}): {count(tiles, 'tile')} x {dim:,} {self.vectors.dtype} "
            f"from {listing(dict.fromkeys(self.slide_ids))}{'' if self.label is None else f', label {self.label!r}'}"
        )


@dataclass(eq=False, repr=False)
class BagReader:
    """Samples and reads the tiles of numbered bags. A sample depends only on the seed, the epoch and the ids."""

    pieces: list[list[SlideTiles]]
    models: tuple[str, ...]
    tiling: str
    per: str
    size: int | None
    seed: int
    labels: list[Any] | None
    classes: list[Any] | None

    def __post_init__(self) -> None:
        self.seed = operator.index(self.seed)
        files = [array.ref for array in self.pieces[0][0].vectors]
        self.dim, self.dtype = sum(file.dim for file in files), np.result_type(*(file.dtype for file in files))
        self.sizes = np.array([sum(slide.tiles for slide in bag) for bag in self.pieces])  # of the whole bags
        self.targets = self.labels or [None] * len(self)
        if self.classes is not None:
            numbers = {name: number for number, name in enumerate(self.classes)}
            if unknown := set(self.targets) - {None, *numbers}:
                raise QueryError(
                    f"classes lacks {listing(sorted(unknown))}. List every value, or select fewer patients."
                )
            self.targets = [numbers.get(label) for label in self.targets]
        self._epoch = Epoch()
        self._epoch_used = False
        self._checks = CheckSchedule(self.pieces)
        # Sampling is quickest from maps that are kept. They count as memory, so a large cohort keeps none.
        sizes = [array.ref.size for bag in self.pieces for slide in bag for array in (slide.xy, *slide.vectors)]
        memory = available_memory()
        self._kept: Kept | None = {} if len(sizes) <= MAX_MAPS and sum(sizes) <= memory / 3 else None
        # Positions are small beside vectors, and a copy spares each sample a second file.
        fit = sum(slide.xy.ref.nbytes for bag in self.pieces for slide in bag) <= memory * POSITIONS_SHARE
        self._positions: dict[str, Array] | None = {} if fit else None

    def __getstate__(self) -> dict[str, Any]:
        emptied: dict[str, Any] = {name: {} for name in ("_kept", "_positions") if vars(self)[name] is not None}
        return vars(self) | emptied | {"_epoch": self._epoch.for_copy()}

    @property
    def epoch(self) -> int:
        return self._epoch.get()

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch.set(epoch)

    @property
    def ids(self) -> "pl.DataFrame":
        """A row per bag: cohort, patient_id and, for bags per slide, slide_id."""
        import polars as pl

        names = SlideTiles._fields[: 2 if self.per == "patient" else 3]
        return pl.DataFrame([bag[0][: len(names)] for bag in self.pieces], names, orient="row")

    def set_epoch(self, epoch: int) -> None:
        """Draw another sample of each bag."""
        self.epoch, self._epoch_used = operator.index(epoch), False

    def start_pass(self) -> int:
        """The epoch for a loader's next pass: the one that was set, and then each later one."""
        self.epoch += 1 if self._epoch_used else 0
        self._epoch_used = True
        return self.epoch

    def random(self, *context: Any) -> np.random.Generator:
        return np.random.default_rng(xxhash.xxh3_64_intdigest(json.dumps([self.seed, *context]).encode()))

    def sample(self, index: int, epoch: int) -> Array | None:
        """The sorted rows of a bag that an epoch sees, or None for all."""
        tiles = self.sizes.item(index)
        if self.size is None or tiles <= self.size:
            return None
        random = self.random(epoch, *self.pieces[index][0][: 2 if self.per == "patient" else 3])
        rows = random.choice(tiles, self.size, replace=False, shuffle=False)
        rows.sort()
        return rows

    def read(self, index: int, rows: Array | None = None) -> Array:
        """The vectors at the sorted `rows` of a whole bag, or all. Each file that is read is checked."""
        if rows is not None:
            rows = np.asarray(rows, np.intp)
            if len(rows) and not (rows[0] >= 0 and rows[-1] < self.sizes[index] and (rows[1:] >= rows[:-1]).all()):
                raise QueryError(f"rows must be sorted, from 0 to {self.sizes[index] - 1}.")
        vectors = np.empty((self.sizes[index] if rows is None else len(rows), self.dim), self.dtype)
        if len(vectors):
            self.fill(index, rows, vectors)
        return vectors

    def positions(self, index: int, rows: Array | None = None) -> Array:
        """The top-left corners in µm of the tiles that `read` gives, NaN if they are unplaced."""
        xy = np.empty((self.sizes[index] if rows is None else len(rows), 2))
        self.fill_positions(index, rows, xy)
        return xy

    def draw(self, index: int, epoch: int) -> tuple[Array | None, int]:
        """A bag's `sample`, and the `unchecked_before` to read it with."""
        rows = self.sample(index, epoch)
        return rows, 0 if rows is None else self._checks.visit(index, epoch)

    def fill(self, index: int, rows: Array | None, vectors: Array, unchecked_before: int = 0) -> None:
        """Read into the first rows of `vectors`."""
        kept = self._kept
        self._read(index, rows, lambda slide, part, own: slide.read_into(vectors[part], own, kept, unchecked_before))

    def fill_positions(self, index: int, rows: Array | None, xy: Array, unchecked_before: int = 0) -> None:
        """Read positions into the first rows of `xy`."""
        self._read(index, rows, lambda slide, part, own: self._place(slide, own, xy[part], unchecked_before))

    def _place(self, slide: SlideTiles, rows: Array | None, xy: Array, unchecked_before: int) -> None:
        if rows is None or self._positions is None:
            slide.xy.read_into(xy, rows, self._kept, unchecked_before)
            return
        ref = slide.xy.ref
        if (whole := self._positions.get(ref.uri)) is None:
            whole = self._positions[ref.uri] = ref.read()
        xy[:] = whole.take(rows if slide.xy.rows is None else slide.xy.rows[rows], 0)

    def _read(self, index: int, rows: Array | None, read: Callable[[SlideTiles, slice, Array | None], None]) -> None:
        """Call `read` with each slide that has some of a bag's `rows`, their place among those, and its own rows."""
        pieces = self.pieces[index]
        start = 0
        first = 0
        try:
            if len(pieces) == 1:
                read(pieces[0], slice(pieces[0].tiles if rows is None else len(rows)), rows)
                return
            for slide in pieces:
                end = start + slide.tiles
                last = end if rows is None else int(rows.searchsorted(end))
                if last > first:
                    read(slide, slice(first, last), None if rows is None else rows[first:last] - start)
                start, first = end, last
        except MissingDataError:
            (self._kept or {}).clear()  # or the maps would keep an erased file's blocks on the disk
            (self._positions or {}).clear()
            raise

    def __len__(self) -> int:
        return len(self.pieces)
