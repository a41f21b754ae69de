"""`store.add`: the user's own arrays as an entry."""

from typing import Any

import numpy as np
import pyarrow as pa

from tilebank.errors import InputError
from tilebank.names import identifier
from tilebank.store import tilings
from tilebank.store.records import Slide, TilingRule
from tilebank.store.write.batch import WriteBatch
from tilebank.store.write.entries import Embedding, Entry, column_table, coordinates, group_of


def add_arrays(
    batch: WriteBatch,
    slide: Slide,
    embedding: Embedding,
    *,
    xy: Any,
    tile_um: float | None,
    tiling: str | None,
    tile_labels: Any,
    replace: bool,
) -> None:
    """Add a user's vectors, positions and tile labels for one slide to a batch."""
    xy = None if xy is None else coordinates(xy, slide.slide_id)
    tiling = tiling or _tiling_of(batch, slide, xy, tile_um)
    rule = batch.bank.snapshot.get(TilingRule, tiling) or TilingRule(tiling, {"tile_um": tile_um} if tile_um else {})
    edge = rule.rule.get("tile_um", tile_um)
    if tile_um not in (None, edge):
        raise InputError(f"The tiling {tiling!r} has tiles of {edge:g} µm, not {tile_um:g}. Name another tiling.")
    names = () if tile_labels is None else getattr(tile_labels, "columns", tile_labels)
    # A file for each, so that a later call leaves the other columns alone.
    groups = {group_of(identifier(name)): {name: _as_text_or_number(tile_labels, name, slide)} for name in names}
    batch.add(Entry(slide, rule, [embedding], xy, edge, sides=groups), "replace" if replace else "refuse")


def _as_text_or_number(tile_labels: Any, name: str, slide: Slide) -> pa.ChunkedArray:
    values = column_table({name: tile_labels[name]}, slide.slide_id)[0]
    return values.cast(pa.string()) if values.type == pa.bool_() else values


def _tiling_of(batch: WriteBatch, slide: Slide, xy: Any, tile_um: float | None) -> str:
    """The tiling for arrays that were given without one.

    Tiles that the slide already has keep their tiling, so that the new model pairs with the old ones.
    """
    if xy is None:
        return "unplaced"
    own = "placed" if tile_um is None else f"{tile_um:g}um"
    grids = [
        g for g in batch.grids(slide.cohort, slide.slide_id) if g.layout == "tiles" and tile_um in (None, g.tile_um)
    ]
    if all(grid.tiling != own for grid in grids):
        places = xy.view(np.complex128)
        names = {g.tiling for g in grids if np.isin(places, batch.bank.snapshot.read(g).view(np.complex128)).all()}
        first = tilings.first_twins(batch.bank.snapshot) if len(names) > 1 else {}
        families = {first.get(name, name) for name in names}
        if len(families) == 1:
            return min(families & names or names)
    return own
