"""`add_tile_labels`: a frame of values for tiles, such as a SQL result."""

from collections.abc import Iterator
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from tilebank.errors import InputError, count, listing
from tilebank.ingest.annotations.positions import Match, match_rows, placed_grids
from tilebank.names import RESERVED, Frame, identifier
from tilebank.query.cohort import Cohorts, select
from tilebank.query.labels.catalog import SLIDE
from tilebank.query.listed_ids import as_frame, key_columns
from tilebank.store.bank import Bank
from tilebank.store.published.table import republish
from tilebank.store.records import TileColumns
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.entries import group_of, plain
from tilebank.store.write.tile_columns import ColumnWriter


def add_tile_labels(bank: Bank, frame: Frame, *, cohort: "Cohorts | None" = None, replace: bool = False) -> int:
    """Store a frame's columns as tile columns, in one version, which is returned. No vector is touched.

    `slide_id`, `x` and `y` say which tile a row means, as in the SQL table `tiles`; so do `cohort` and `tiling`, where
    the frame has them. A tile without a row keeps its value, or with `replace` is NULL.
    """
    if not hasattr(frame, "columns"):
        raise InputError(f"Give a polars or pandas frame, not a {type(frame).__name__}. `annotate` reads files.")
    return write_frame(bank, as_frame(frame), cohort, {"command": "add_tile_labels"}, replace)


def write_frame(
    bank: Bank, frame: pl.DataFrame, cohort: "Cohorts | None", made_by: dict[str, Any], replace: bool = False
) -> int:
    """`add_tile_labels`, on behalf of any command."""
    bank.require_writable()
    snapshot = bank.refresh()
    chosen = select(snapshot, cohort)
    frame = _checked(frame, chosen.ids)
    names = [name for name in frame.columns if name not in RESERVED]
    cohorts = sorted(set(frame["cohort"]) | set(chosen.catalog.cohorts if replace and cohort is not None else ()))
    grids = placed_grids(snapshot, cohorts)
    if any(len(own) > 1 for own in grids.values()):  # SQL gives a chosen tile twice, with its parent's row
        frame = frame.unique(maintain_order=True)
    slides = frame.select(pl.col(name) for name in frame.columns if name in (*SLIDE, "tiling", "x", "y"))
    groups = slides.with_row_index("#").group_by(SLIDE, maintain_order=True)

    def matches() -> Iterator[tuple[Match, pa.Table]]:
        for key, rows in groups:
            values = frame.select(names)[rows["#"]].to_arrow()
            yield from ((match, values) for match in match_rows(snapshot, str(key[1]), grids[key], rows))

    held = {group.key: group for group in snapshot.find(TileColumns, cohort=cohorts, name=list(map(group_of, names)))}
    if held and not replace:  # where no earlier value stays, the type may change
        whole = {(*match.grid.key[:2], match.grid.grid) for match, _ in matches() if match.rows.min() >= 0}
        replace = all((*group.key[:2], group.grid) in whole for group in held.values())
    with ColumnWriter(bank, names, cohorts, made_by, keep_others=not replace) as writer:
        for match, values in matches():
            given = values.take(pa.array(match.rows, mask=match.rows < 0))
            for name in names:
                column = writer.typed(name, given[name])
                if not replace and (earlier := held.get((*match.grid.key, group_of(name)))):
                    column = _over(snapshot, earlier, name, column, match)
                writer.add(name, match.grid, pa.table({name: column}))
    republish(bank)
    return bank.snapshot.version


def _over(snapshot: Snapshot, earlier: TileColumns, name: str, given: pa.ChunkedArray, match: Match) -> Any:
    """The given values, and the earlier ones on the tiles that have no row."""
    if match.rows.min() >= 0 or name not in earlier.columns:
        return given
    return pc.if_else(match.rows >= 0, given, plain(snapshot.read_side(earlier)[name], name))


def _checked(frame: pl.DataFrame, ids: pl.DataFrame) -> pl.DataFrame:
    """The frame with SQL's names, each row's cohort, and positions as floats."""
    names = [identifier(name) for name in frame.columns]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two of the frame's columns would both be named {twice[0]!r}. Rename one.")
    frame = frame.rename(dict(zip(frame.columns, names, strict=True)))
    if not {"slide_id", "x", "y"} < set(names) or set(names) <= RESERVED:
        raise InputError(f"The frame needs slide_id, x, y and a column of values. It has: {listing(names, 20)}.")
    if frame.is_empty():
        raise InputError("The frame has no rows, so nothing was written. Check the query that made it.")
    frame = frame.with_columns(
        pl.col("x", "y").cast(pl.Float64, strict=False), pl.col(pl.Decimal).exclude("x", "y").cast(pl.Float64)
    )
    frame = frame.with_columns(pl.col(pl.Float32, pl.Float64).fill_nan(None))
    place = [name for name in (*SLIDE, "tiling", "x", "y") if name in names]
    lacking = frame.select(pl.any_horizontal(pl.col(place).is_null(), pl.col("x", "y").is_infinite())).to_series()
    if lacking.any():
        raise InputError(
            f"{count(int(lacking.sum()), 'row')} of the frame, the first at index {lacking.arg_max()}, lack one of "
            f"{listing(place)}. Rows without a position, such as patches, take their labels from `derive` or `ingest`."
        )
    listed = frame.select(name for name in SLIDE if name in names).unique(maintain_order=True)
    key = key_columns(listed, ids)
    if len(unknown := listed.join(ids, on=key, how="anti", maintain_order="left")):
        raise InputError(
            f"Cohort {listing(ids['cohort'].unique().sort())} has no slide {listing(unknown['slide_id'])} among those "
            "selected. Look ids up in the SQL table `slides`."
        )
    return frame if "cohort" in key else frame.join(ids.select(SLIDE), on=key, maintain_order="left")
