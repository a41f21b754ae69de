"""Keeping the tile columns that a grid has from its twin or parent, when that one loses its last model."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tilebank.store import tilings
from tilebank.store.io import files
from tilebank.store.records import Grid, TileColumns, Vectors
from tilebank.store.write.draft import Draft


def hand_down_columns(draft: Draft, slides: Iterable[tuple[str, ...]]) -> None:
    """Give the grids that stay in a draft their own copy of what they had from those that go."""
    snapshot = draft.snapshot
    twins, ancestors = tilings.first_twins(snapshot), tilings.ancestors(snapshot)
    for slide in slides:
        used = {(vectors.tiling, vectors.grid) for vectors in draft.of(slide, Vectors)}
        grids = {(grid.tiling, grid.grid): grid for grid in draft.of(slide, Grid)}
        groups = draft.of(slide, TileColumns)
        for heir in (grids[place] for place in used):
            held = {name for group in groups if group.key[:4] == heir.key for name in group.columns}
            for tiling in heir.tiling, *ancestors.get(heir.tiling, ()):  # the nearest one's values count
                for group in (group for group in groups if twins[group.tiling] == twins[tiling]):
                    lender, names = grids[group.tiling, group.grid], [n for n in group.columns if n not in held]
                    if not names or (rows := _rows(draft, lender, heir, tiling == heir.tiling)) is None:
                        continue
                    held.update(names)
                    if (group.tiling, group.grid) not in used and not draft.get(TileColumns, *heir.key, group.name):
                        written = files.write_table(snapshot.folder, snapshot.read_side(group).select(names).take(rows))
                        snapshot.scratch.append(written["file"])
                        draft.put(
                            replace(group, tiling=heir.tiling, grid=heir.grid, rows=heir.rows, columns=names, **written)
                        )


def _rows(draft: Draft, lender: Grid, heir: Grid, is_twin: bool) -> NDArray[np.intp] | None:
    """The lender's row for each of the heir's tiles, if it has them all."""
    if lender.grid == heir.grid:
        return np.arange(heir.rows)
    return None if is_twin else tilings.rows_at(draft.snapshot.read(lender), draft.snapshot.read(heir))
