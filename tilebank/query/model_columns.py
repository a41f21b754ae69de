"""Storing what a model of tiles gives as a tile column. `predict` and `cluster` share this."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tilebank.errors import ConflictError
from tilebank.output.progress import progress
from tilebank.query.bags.gather import SlideTiles
from tilebank.query.bags.scanning import in_threads
from tilebank.store import tilings
from tilebank.store.bank import Bank
from tilebank.store.published.table import republish
from tilebank.store.records import Column, Computation, Grid
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.tile_columns import require_free, write_tile_columns


def require_replaceable(bank: Bank, name: str, cohorts: Collection[str], command: str) -> None:
    """Refuse to write over a column that came from anything but this command, such as a pathologist's outlines."""
    bank.require_writable()
    snapshot = bank.snapshot
    require_free(snapshot, name, cohorts)
    for column in snapshot.find(Column, cohort=cohorts, name=name):
        made = snapshot.get(Computation, *column.key)
        if made is None or made.made_by.get("command") != command:
            raise ConflictError(
                f"The cohort {column.cohort} has a tile column {name!r} that `{command}` did not make here. Give "
                f"another --column, or take it out with `tilebank remove --cohort {column.cohort} --label {name}`."
            )


def grids_of(snapshot: Snapshot, slides: Sequence[SlideTiles], tiling: str) -> list[Grid]:
    """The grid that each slide's tiles are rows of."""
    grids = snapshot.find(Grid, cohort={slide.cohort for slide in slides}, tiling=tilings.names_in(tiling))
    by_key = {(grid.cohort, grid.slide_id, grid.grid): grid for grid in grids}
    return [by_key[slide.cohort, slide.slide_id, slide.grid] for slide in slides]


def store_column(
    bank: Bank,
    name: str,
    cohorts: Collection[str],
    slides: Sequence[SlideTiles],
    grids: Sequence[Grid],
    values: Callable[[SlideTiles], pa.Table],
    made_by: Mapping[str, Any],
    **options: Any,
) -> None:
    """Compute the slides' `values` on all cores, and store them as one version. A tile that is not chosen is null."""

    def for_whole_grid(slide: SlideTiles) -> pa.Table:
        if slide.xy.rows is None:
            return values(slide)
        places = np.full(slide.xy.ref.rows, -1)
        places[slide.xy.rows] = np.arange(slide.tiles)
        return values(slide).take(pa.array(places, mask=places < 0))

    tables = progress(in_threads(for_whole_grid, slides), unit="slide", total=len(slides))
    write_tile_columns(bank, name, cohorts, zip(grids, tables, strict=True), made_by, **options)
    republish(bank)
