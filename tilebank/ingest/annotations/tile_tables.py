"""Tables of `slide_id`, `x` and `y`, with a class or other values for each tile."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from tilebank.errors import InputError, listing
from tilebank.ingest.annotations.drawings import UNCLASSIFIED, NoAnnotationsError
from tilebank.ingest.annotations.finding import SlideIds
from tilebank.ingest.annotations.placing import GIVE_MPP
from tilebank.ingest.annotations.positions import match_rows
from tilebank.ingest.tables.read import PATIENT_COLUMNS, SLIDE_COLUMNS, Table, read_table
from tilebank.names import RESERVED, identifier
from tilebank.output.progress import log
from tilebank.query.labels.catalog import typed
from tilebank.store.outlines.outlines import Outlines
from tilebank.store.records import Grid, Slide
from tilebank.store.snapshot import Snapshot

CLASS_COLUMNS = ("region", "class", "label", "classification", "annotation")


@dataclass(frozen=True)
class TileTable:
    """`rows` has `slide_id`, `x`, `y` and perhaps `tiling`, and then `class` or columns of values."""

    rows: pl.DataFrame
    has_classes: bool
    of_spots: bool  # x and y are centres in pixels, and not corners in µm

    def outlines(self, snapshot: Snapshot, slide: Slide, grids: list[Grid], mpp: float | None) -> Outlines:
        """The classes of one slide's tiles."""
        rows = self.rows.filter(slide_id=slide.slide_id)
        if not (scale := mpp or (slide.mpp if self.of_spots else 1)):
            raise InputError(f"It is in pixels, and slide {slide.slide_id} has no known mpp. So {GIVE_MPP}.")
        rows = rows.with_columns(pl.col("x", "y") * scale)
        matches = match_rows(snapshot, slide.slide_id, grids, rows, centres=self.of_spots)
        if len({match.grid.tile_um for match in matches}) > 1 and "tiling" in rows.columns:
            raise InputError(f"It lists tiles of several sizes for slide {slide.slide_id}. Keep those of one tiling.")
        corners = np.empty((len(rows), 2))
        for match in sorted(matches, key=lambda match: match.grid.rows):
            corners[match.rows[match.rows >= 0]] = match.xy[match.rows >= 0]
        classes = rows["class"].drop_nulls().unique().sort()
        tiles = {name: np.unique(corners[rows["class"].eq_missing(name).to_numpy()], axis=0) for name in classes}
        return Outlines(tiles=tiles, tile_um=max(matches, key=lambda match: match.grid.rows).grid.tile_um)


def read_tile_table(path: Path, column: str, slides: SlideIds, cohort: str) -> TileTable:
    """Read a table of tiles. Without a column of slides, it belongs to the slide of its name."""
    table = read_table(path)
    of_spots = bool(table.find("pixel_x") and table.find("pixel_y"))
    x, y = (table.find(f"pixel_{axis}" if of_spots else axis) for axis in "xy")
    if not x or not y:
        raise NoAnnotationsError(f"It needs the columns slide_id, x and y. It has: {listing(table.frame.columns, 12)}.")
    named = table.find(*SLIDE_COLUMNS)
    place = {
        "slide_id": table.frame[named] if named else pl.lit(path.name),
        "x": table.numbers(x),
        "y": table.numbers(y),
    }
    place |= {name: table.frame[found] for name in ("cohort", "tiling") if (found := table.find(name))}
    others = [name for name in table.frame.columns if name not in (named, x, y, table.find(*PATIENT_COLUMNS))]
    others = [name for name in others if any(map(str.isalnum, name)) and identifier(name) not in RESERVED]
    values = typed(pl.DataFrame({name: table.values(name) for name in others}), others)
    classes = _class_column(table, values, column)
    if classes or not others:
        if unused := [name for name in others if name != classes and not of_spots]:
            log.info(f"{path.name}: the classes are in {classes}, and {listing(unused)} is passed over.")
        values = pl.DataFrame({"class": table.text(classes) if classes else [UNCLASSIFIED] * len(table.frame)})
    elif of_spots:
        raise NoAnnotationsError("It has spots, but no class for them. Name that column `label`.")
    rows = values.with_columns(**place)
    for index in rows.select(pl.any_horizontal(pl.col(list(place)).is_null())).to_series().arg_true():
        raise InputError(f"Row {table.rows[index]} lacks one of {listing(place)}. Fill it in, or delete the row.")
    if "cohort" in place:
        rows = rows.filter(cohort=cohort).drop("cohort")
    if rows.is_empty():
        raise InputError(f"It has no row of cohort {cohort}. Check its column `cohort`.")
    ids = dict(_slide_ids(rows["slide_id"], slides, None if named else path))
    return TileTable(rows.with_columns(pl.col("slide_id").replace_strict(ids)), bool(classes or not others), of_spots)


def _class_column(table: Table, values: pl.DataFrame, column: str) -> str | None:
    """The column that is named for classes, or else the only one, if that is text. Fractions are no classes."""
    named = table.find(column, *CLASS_COLUMNS)
    if named in values.columns and named:
        return None if values[named].dtype.is_float() else named
    return values.columns[0] if values.dtypes == [pl.String] else None


def _slide_ids(entries: pl.Series, slides: SlideIds, path: Path | None) -> Iterator[tuple[str, str]]:
    found = {entry: slides.of_file(path) if path else slides.of_entry(entry) for entry in entries.unique().sort()}
    if unknown := [entry for entry, slide_id in found.items() if slide_id is None]:
        cause = (
            "It has no column slide_id, and its name is no slide's" if path else f"There is no slide {listing(unknown)}"
        )
        raise InputError(f"{cause} in this cohort. Look ids up in the SQL table `slides`.")
    return ((entry, str(slide_id)) for entry, slide_id in found.items())
