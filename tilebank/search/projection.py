"""`project`: a map of a seeded sample of tiles, or of slides, on which alike ones lie together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
import xxhash

from tilebank.errors import QueryError
from tilebank.names import as_list
from tilebank.options import takes
from tilebank.output.progress import progress
from tilebank.query.bags.matrices import TileMatrix
from tilebank.query.cohort import Cohort, select, version_to_read
from tilebank.query.labels.catalog import IDS
from tilebank.search.layout import lay_out
from tilebank.search.options import ProjectOptions
from tilebank.search.samples import with_vectors
from tilebank.store.bank import Bank
from tilebank.store.snapshot import Snapshot


@takes(ProjectOptions)
def project(bank: Bank, options: ProjectOptions) -> pl.DataFrame:
    """Lay out a seeded sample of tiles, or each slide's mean, in two dimensions by t-SNE. Nothing is stored.

    Returns a row per point: its ids, a tile's `x` and `y`, the `labels`, and its place as `map_x` and `map_y`.
    Neighbours on the map are alike. The sizes of its islands, and the gaps between them, mean little.
    """
    points = Points.of(version_to_read(bank, options.cohort), options)
    frame = points.frame(as_list(options.labels))
    with progress(unit="%", total=100) as bar:
        for step in lay_out(points.tiles.pieces, options.per, options.seed):
            bar.update(round(100 * step.done) - bar.n)
    assert step.places is not None
    return frame.with_columns(map_x=step.places[:, 0], map_y=step.places[:, 1])


@dataclass(frozen=True, eq=False)
class Points:
    """The tiles or slides of a map, drawn from `total` of them. No vector is read here."""

    cohort: Cohort
    tiles: TileMatrix
    per: str
    seed: int
    total: int
    left_out: int  # selected slides that lack the model

    @classmethod
    def of(cls, snapshot: Snapshot, options: ProjectOptions) -> Self:
        everyone = select(snapshot, options.cohort, options.where)
        chosen, tiles = with_vectors(everyone, options.model, options.tiling)
        total = len(tiles) if options.per == "tile" else len(tiles.pieces)
        if total > options.size:
            drawn = np.sort(np.random.default_rng(options.seed).choice(total, options.size, replace=False))
            tiles = (
                tiles.only(drawn) if options.per == "tile" else replace(tiles, pieces=[tiles.pieces[n] for n in drawn])
            )
        return cls(chosen, tiles, options.per, options.seed, total, len(everyone.ids) - len(chosen.ids))

    @cached_property
    def fingerprint(self) -> str:
        """Equal where the layout is, such as in versions that differ only in labels."""
        digest = xxhash.xxh3_128(f"{self.per} {self.seed}".encode())
        for array in (array for slide in self.tiles.pieces for array in slide.vectors):
            digest.update(array.ref.checksum.encode() + (b"" if array.rows is None else array.rows.tobytes()))
        return digest.hexdigest()

    @cached_property
    def owners(self) -> np.ndarray:
        """For each point, the number of its slide among the `tiles.pieces`."""
        sizes = [slide.tiles if self.per == "tile" else 1 for slide in self.tiles.pieces]
        return np.repeat(np.arange(len(sizes)), sizes)

    def values(self, label: str) -> pl.Series:
        """Each point's value of a label, a tile column or an id."""
        name = self.cohort.catalog.label(label)
        if self.cohort.level(name) != "tile":
            return self.cohort.catalog.of_slides(self._slides, [name])[name].gather(self.owners)
        if self.per == "slide":
            raise QueryError(f"{name} is a column of tiles, so it cannot describe whole slides. Map tiles instead.")
        return pl.concat(self.tiles.read_labels(slide, [name])[name] for slide in self.tiles.pieces)

    def frame(self, labels: Sequence[str] = ()) -> pl.DataFrame:
        """A row per point, with its ids, a tile's position, and these labels."""
        rows = self.tiles.frame if self.per == "tile" else self._slides
        return rows.with_columns(self.values(name) for name in dict.fromkeys(map(self.cohort.catalog.label, labels)))

    @cached_property
    def _slides(self) -> pl.DataFrame:
        return pl.DataFrame([slide[:3] for slide in self.tiles.pieces], IDS, orient="row")
