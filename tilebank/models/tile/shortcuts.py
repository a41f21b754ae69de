"""A CPU's rounded ways to run an encoder, and the checks by which each slide chooses among them.

Every slide starts from the fastest and is judged on its own tiles, so no slide changes the vectors of another.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tilebank.models.devices import is_out_of_memory
from tilebank.models.tile.agreement import CHOSEN_HALF, Agreement
from tilebank.models.tile.networks import TileNetwork
from tilebank.models.tile.placed import PATH_ERRORS, Placed
from tilebank.models.tile.products import CentredProduct
from tilebank.models.tile.synthetic_tiles import synthetic_tiles
from tilebank.output.progress import log

# A slide is checked in stretches. The first is short, so that little is redone; a smaller slide would not repay it.
OPENING_TILES = 32
STRETCH_TILES = 1024
STRETCH_BYTES = 1 << 28
CHECKED_TILES = 4  # of a stretch


@dataclass(frozen=True)
class Shortcut:
    """A precision, and how many of the 16 groups of layers are spared from it, the most sensitive first."""

    precision: str
    spared: int = 0


FASTEST_FIRST = (Shortcut("int8"), Shortcut("int8", 3), Shortcut("int8", 8), Shortcut("bfloat16"))


class Shortcuts:
    """One network's shortcuts. Each is made ready when it is first needed."""

    def __init__(self, exact: TileNetwork, first_width: int | None) -> None:
        self.exact, self.first_width = exact, first_width
        self.plain = Placed(exact, torch.device("cpu"), "float32", lean=False)
        self._placed: dict[str, Placed | None] = {}
        self._told: set[Shortcut] = set()

    def placed(self, precision: str) -> Placed | None:
        """The network at a precision, if it has fast parts for that on this CPU."""
        if precision not in self._placed:
            placed = None
            with self._passing_over(precision):
                placed = Placed(self.exact, torch.device("cpu"), precision)
            self._placed[precision] = placed if placed and placed.has_fast_parts else None
        return self._placed[precision]

    def fastest_first(self) -> Iterator[Shortcut]:
        return (each for each in FASTEST_FIRST if self.placed(each.precision))

    def run(self, shortcut: Shortcut, tiles: Tensor, batch_size: int) -> Tensor:
        """The vectors. They are not finite if the shortcut cannot run."""
        placed = self.placed(shortcut.precision)
        assert placed
        with self._passing_over(shortcut.precision):
            if shortcut.precision == "int8":
                self._spare(self._by_sensitivity[: shortcut.spared] if shortcut.spared else [])
            return placed(tiles, batch_size)
        return self.plain(tiles[:1], 1).expand(len(tiles), -1) * torch.nan

    @contextmanager
    def _passing_over(self, precision: str) -> Iterator[None]:
        try:
            yield
        except PATH_ERRORS as error:
            if is_out_of_memory(error):
                raise
            log.debug(f"{self.exact.encoder.name} fails in {precision}: {error!r}")

    def agrees(self, shortcut: Shortcut, vectors: Tensor, plain: Tensor) -> bool:
        agreement = self._agreement(vectors, plain)
        if not agreement.holds and shortcut not in self._told:
            self._told.add(shortcut)
            spared = f" but for {shortcut.spared} sixteenths of its layers" if shortcut.spared else ""
            name = self.exact.encoder.name
            log.info(f"In {shortcut.precision}{spared}, {name} has {agreement}. Such slides are encoded more finely.")
        return agreement.holds

    def _agreement(self, vectors: Tensor, plain: Tensor) -> Agreement:
        agreement = Agreement(CHOSEN_HALF, self.first_width)
        agreement.add(vectors, plain)
        return agreement

    @cached_property
    def _groups(self) -> list[list[CentredProduct]]:
        """The products of each of a block's four layers, in each quarter of the depth."""
        placed = self.placed("int8")
        assert placed
        products = [part for part in placed.network.modules() if isinstance(part, CentredProduct)]
        groups: list[list[CentredProduct]] = [[] for _ in range(16)]
        for index, product in enumerate(products):
            groups[4 * (4 * index // len(products)) + index % 4].append(product)
        return groups

    def _spare(self, groups: list[int]) -> None:
        for number, group in enumerate(self._groups):
            for product in group:
                product.rounds = number not in groups

    @cached_property
    def _by_sensitivity(self) -> list[int]:
        """The groups, by the harm that rounding each alone does to synthetic tiles."""
        placed = self.placed("int8")
        assert placed
        tiles = torch.from_numpy(synthetic_tiles(self.exact.encoder.least_px or 224))
        self._spare(list(range(16)))
        unrounded = placed(tiles, len(tiles))

        def cosine(number: int) -> float:
            self._spare([other for other in range(16) if other != number])
            return self._agreement(placed(tiles, len(tiles)), unrounded).cosine

        return sorted(range(16), key=cosine)


class CheckedSlide:
    """Encodes one slide by the fastest shortcut that agrees with the plain network on it.

    A stretch's tiles are kept until some of them have been compared. If they disagree, the stretch is redone more
    finely, as is the rest of the slide. `encode` runs tiles by a shortcut or, given None, in float32.
    """

    def __init__(self, shortcuts: Shortcuts, encode: Callable[[Tensor, Shortcut | None], Tensor], least: int) -> None:
        self.shortcuts, self.encode = shortcuts, encode
        self.least = least  # tiles for which a shortcut is tried
        self.parts: list[Tensor] = []
        self.precisions: Counter[str] = Counter()
        self._left = shortcuts.fastest_first()
        self.shortcut: Shortcut | None = None
        self._tiles: list[Tensor] = []  # of the open stretch
        self._vectors: list[Tensor] = []
        self._held = 0
        self._room = OPENING_TILES

    def add(self, tiles: Tensor) -> None:
        while len(tiles):
            part, tiles = tiles.tensor_split([self._room - self._held])
            self._tiles.append(part)
            self._held += len(part)
            if self.parts:
                self._vectors.append(self.encode(part, self.shortcut))
            if self._held == self._room:
                self.settle()
                self._room = max(OPENING_TILES, min(STRETCH_TILES, STRETCH_BYTES // part[0].nbytes))

    def settle(self) -> None:
        """Check the open stretch, and add its vectors to `parts`."""
        if not self._held:
            return
        if not self.parts:
            self.shortcut = next(self._left, None) if self._held >= self.least else None
        vectors = torch.cat(self._vectors) if self._vectors else self._encode_stretch()
        if self.shortcut:
            vectors = self._checked(vectors)
        self.parts.append(vectors)
        self.precisions[self.shortcut.precision if self.shortcut else "float32"] += self._held
        self._tiles, self._vectors, self._held = [], [], 0

    def _encode_stretch(self) -> Tensor:
        return torch.cat([self.encode(part, self.shortcut) for part in self._tiles])

    def _checked(self, vectors: Tensor) -> Tensor:
        tiles = [tile for part in self._tiles for tile in part.split(1)]
        number = min(CHECKED_TILES, -(-len(tiles) // (OPENING_TILES if self.parts else 1)))
        rows = torch.linspace(len(tiles) - 1, 0, number).round().long().tolist()
        plain = torch.cat([self.shortcuts.plain(tiles[row], 1) for row in rows])

        def is_promising(shortcut: Shortcut) -> bool:
            sample = torch.cat([self.encode(tiles[row], shortcut) for row in rows])
            return self.shortcuts.agrees(shortcut, sample, plain)

        while self.shortcut:
            if self.shortcuts.agrees(self.shortcut, vectors[rows], plain) and vectors.isfinite().all():
                break
            self.shortcut = next(filter(is_promising, self._left), None)
            vectors = self._encode_stretch()
        return vectors
