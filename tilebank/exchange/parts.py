"""The tiles that a share holds under a condition on tiles: a part of each grid, under a tiling of its own."""

from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import xxhash
from numpy.typing import NDArray

from tilebank.query.labels.catalog import SLIDE
from tilebank.query.labels.tile_filter import OF_TILES, ChosenRows, TileFilter, grid_key
from tilebank.store.records import Grid, TileColumns, TilingRule, Vectors


class GridParts:
    """The chosen tiles of the grids of some records of vectors."""

    def __init__(self, tiles: TileFilter, vectors: pl.DataFrame) -> None:
        self.tiles, self.source = tiles, tiles.catalog.snapshot
        self._offered = vectors
        self._grids = self.source.table(Grid).filter(OF_TILES).join(vectors, on=Grid.KEY, how="semi")
        self._ids: dict[tuple[str, ...], str] = {}

    @cached_property
    def masks(self) -> ChosenRows:
        return self.tiles.of_grids(self._grids)

    @cached_property
    def vectors(self) -> pl.DataFrame:
        """The records that have a chosen tile, with the `rows` and about the `size` of those."""
        counts = pl.Series([int(self.masks[grid_key(row)].sum()) for row in self._grids.to_dicts()], dtype=pl.Int64)
        kept = self._grids.select(*Grid.KEY, chosen=counts).filter(pl.col("chosen") > 0)
        vectors = self._offered.join(kept, on=Grid.KEY, maintain_order="left")
        return vectors.with_columns(rows="chosen", size=pl.col("size") * pl.col("chosen") // pl.col("rows"))

    @cached_property
    def tilings(self) -> dict[str, TilingRule]:
        """The share's tiling for each of the source's."""
        rules = self.source.find(TilingRule, tiling=set(self.vectors["tiling"]))
        for rule in rules:  # or `region is distinct from 'ink'` would send every tile of one that lacks the column
            self.tiles.require_columns(self.tiles.catalog.cohorts, rule.tiling)
        return {rule.tiling: self.tiles.tiling_of(rule) for rule in rules}

    def mask(self, record: Grid | Vectors | TileColumns) -> NDArray[np.bool_]:
        return self.masks[grid_key(vars(record))]

    def has(self, record: Vectors) -> bool:
        key = grid_key(vars(record))
        return key in self._by_key and self.masks.any(key)

    def grid_id(self, record: Grid | Vectors | TileColumns) -> str:
        """The identity that the part of a record's grid gets in a store."""
        if (key := grid_key(vars(record))) not in self._ids:
            grid, mask = self._by_key[key], self.mask(record)
            if grid["layout"] == "tiles":
                self._ids[key] = xxhash.xxh3_128_hexdigest(self.source.locate(grid).read()[mask].data)
            else:
                self._ids[key] = xxhash.xxh3_128_hexdigest(record.grid.encode() + mask.tobytes())
        return self._ids[key]

    def content(self, record: Vectors) -> str:
        """The hash that the chosen vectors get in a store."""
        return xxhash.xxh3_128_hexdigest(self.source.read(record)[self.mask(record)].data)

    @cached_property
    def _by_key(self) -> dict[tuple[str, ...], dict[str, Any]]:
        return {grid_key(row): row for row in self._grids.to_dicts()}


def added_tiles(vectors: pl.DataFrame, wanted: TileFilter | None, before: TileFilter | None) -> int:
    """How many tiles of these vectors are `wanted`, or all, that were not chosen `before`, where that is known."""
    grids = vectors.unique(Grid.KEY)
    if before is None:
        return int(grids["rows"].sum())
    grids = before.catalog.snapshot.table(Grid).filter(OF_TILES).join(grids, on=Grid.KEY, how="semi")
    known = grids.join(before.catalog.all_slides, on=SLIDE, how="semi")
    old, new = before.of_grids(known), wanted.of_grids(known) if wanted else None
    return sum(int((~old[key] if new is None else new[key] & ~old[key]).sum()) for key in old)
