"""Giving a slide's new tiles the columns of the outlines that are kept for it."""

from collections.abc import Mapping

from tilebank.errors import MissingDataError
from tilebank.output.progress import log
from tilebank.store.checks import CondemnedError
from tilebank.store.io import files
from tilebank.store.records import EVERY_TILING, Attachment, Column, Computation, Grid, TileColumns
from tilebank.store.write.draft import Draft
from tilebank.store.write.entries import group_of, joined, tile_column


def outlines_of(draft: Draft, slide: tuple[str, ...]) -> list[Attachment]:
    return [kept for kept in draft.of(slide, Attachment) if kept.tiling == EVERY_TILING]


def apply_outlines(draft: Draft, slide: tuple[str, ...], columns: Mapping[str, list[str]] | None = None) -> None:
    """Add to a draft the columns that a slide's outlines give to those of its grids which lack them.

    `columns` has the names for a column that is being written, whose `Computation` is not there yet.
    """
    for kept in outlines_of(draft, slide):
        if draft.get(Column, kept.cohort, kept.name):
            for grid in draft.of(slide, Grid):
                if grid.layout == "tiles" and not draft.get(TileColumns, *grid.key, group_of(kept.name)):
                    _apply(draft, kept, grid, (columns or {}).get(kept.name))


def _apply(draft: Draft, kept: Attachment, grid: Grid, names: list[str] | None) -> None:
    from tilebank.store.outlines.outlines import Outlines  # shapely loads only where there are outlines

    snapshot, name = draft.snapshot, kept.name
    if snapshot.folder.sizes([grid.file]) == [None]:
        raise CondemnedError({grid.file})
    try:
        outlines = Outlines.from_bytes(snapshot.read_attachment(kept))
        xy = snapshot.read(grid)
    except MissingDataError as error:  # that must not cost the new vectors
        log.warning(f"{error} Until it is annotated again, {name} is NULL on its tiles of {grid.tiling}.")
        return
    if not outlines.fits(grid.tile_um):
        return
    made = draft.get(Computation, grid.cohort, name)
    companions = [each for each in names or (made.columns if made else outlines.column_names(name)) if each != name]
    table = outlines.columns(name, companions, xy, grid.tile_um)
    written = files.write_table(snapshot.folder, table)
    snapshot.scratch.append(written["file"])
    draft.put(
        TileColumns(
            grid.cohort, grid.slide_id, grid.tiling, grid.grid, group_of(name), grid.rows, table.column_names, **written
        )
    )
    for column in (tile_column(grid.cohort, each, table[each]) for each in table.column_names):
        draft.put(joined(draft.get(Column, *column.key), column))
