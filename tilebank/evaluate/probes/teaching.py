"""`teach`: a logistic probe learns from a few marked tiles, and guesses the kind of all others in those slides."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tilebank.errors import ConflictError, InputError, count, listing
from tilebank.evaluate.classifiers import Array, Ensemble, layer
from tilebank.ingest.annotations.positions import match_rows
from tilebank.names import Frame, identifier
from tilebank.output.progress import progress
from tilebank.query.bags.gather import SlideTiles
from tilebank.query.bags.matrices import TileMatrix
from tilebank.query.bags.scanning import map_tiles
from tilebank.query.cohort import Cohorts, select
from tilebank.query.labels.catalog import SLIDE
from tilebank.query.listed_ids import as_frame, key_columns
from tilebank.query.model_columns import grids_of
from tilebank.store.bank import Bank
from tilebank.store.published.table import republish
from tilebank.store.records import Column, Computation, Event, Grid, TileColumns
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import without_paths
from tilebank.store.write.tile_columns import ColumnWriter, group_of, require_free

COMMAND = "teach"
MARKED = "marked"  # the companion column that holds the marks
MAX_KINDS = 12
# scikit-learn's C, for vectors whose variance is 1 in all. A few marks are too few to search for it.
STRENGTH = 100.0

SlideKey = tuple[str, str]
Marks = Mapping[SlideKey, Mapping[int, str]]  # the kind of each marked row of a slide's grid


def teach(
    bank: Bank, marks: Frame, *, model: str, column: str, cohort: "Cohorts | None" = None, tiling: str | None = None
) -> int:
    """Learn kinds of tiles from marks, and store the marks and the guesses in one version, which is returned.

    `marks` has `slide_id`, `x`, `y` and `kind`, and `cohort` if an id needs it. They join the column's earlier marks,
    and a row with no `kind` takes one back. The marked slides, those that have the column and those of `cohort` get
    `COLUMN` (the mark, or else the likeliest kind), `COLUMN_KIND` (probabilities) and `COLUMN_marked`.
    """
    if not hasattr(marks, "columns"):
        raise InputError(f"Give the marks as a polars or pandas frame, not a {type(marks).__name__}.")
    bank.require_writable()
    snapshot = bank.refresh()
    further = [] if cohort is None else select(snapshot, cohort).ids[SLIDE].rows()
    lesson = Lesson.saved(snapshot, column, model, tiling).with_marks(as_frame(marks), further)
    sizes = np.bincount(lesson.targets).tolist()
    cohorts = sorted({name for name, _ in lesson.marks})
    recipe = without_paths(snapshot.model(model).recipe)
    made_by: dict[str, Any] = {"command": COMMAND, "model": lesson.model, "tiling": lesson.tiles.tiling}
    made_by |= {"kinds": lesson.kinds, "marks": sizes, "protocol": "logistic", "strength": STRENGTH}
    made_by |= {"recipe": recipe, "cohorts": cohorts, "version": snapshot.version}
    with _LessonWriter(bank, [lesson.column], cohorts, made_by) as writer:
        writer.snapshot = snapshot
        for slide, (grid, _) in progress(lesson.slides.items(), unit="slide"):
            writer.add(lesson.column, grid, lesson.guess(slide))
    republish(bank)
    return bank.snapshot.version


def lessons(snapshot: Snapshot) -> dict[str, dict[str, Any]]:
    """The columns that were taught, and how."""
    return {made.name: made.made_by for made in snapshot.find(Computation) if made.made_by.get("command") == COMMAND}


def require_teachable(snapshot: Snapshot, column: str, kinds: list[str]) -> None:
    """Refuse a column that teaching did not make, and kinds that could not each have a column of their own."""
    name, companions = identifier(column), [identifier(kind) for kind in kinds]
    for held in snapshot.find(Column, name=name):
        made = snapshot.get(Computation, *held.key)
        if held.level == "tile" and (made is None or made.made_by.get("command") != COMMAND):
            raise ConflictError(
                f"The cohort {held.cohort} has a column {name!r} that was not taught. Choose another name."
            )
    if MARKED in companions:
        raise InputError(
            f"A kind cannot be called {MARKED!r}, as {name}_{MARKED} holds the marks. Choose another name."
        )
    if alike := [kind for kind, own in zip(kinds, companions, strict=True) if companions.count(own) > 1]:
        raise InputError(f"The kinds {listing(map(repr, alike))} would share one column. Use one spelling.")
    if len(kinds) > MAX_KINDS:
        raise InputError(
            f"A column can be taught {MAX_KINDS} kinds, not {len(kinds)}. Merge some, or teach two columns."
        )
    require_free(snapshot, name, snapshot.origins, [f"{name}_{own}" for own in (*companions, MARKED)])


@dataclass(frozen=True, eq=False)
class Lesson:
    """Marks on some slides, and the probe that they give. A slide may have none, and only be guessed."""

    snapshot: Snapshot
    column: str
    model: str
    tiling: str | None  # None for the only one that fits
    marks: Marks
    order: Sequence[str]  # of the kinds, as they came, so that each keeps its colour

    @classmethod
    def saved(cls, snapshot: Snapshot, column: str, model: str, tiling: str | None = None) -> Self:
        """A column's stored marks, or none if it is new. Any model of its tiling can learn from them."""
        name = identifier(column)
        require_teachable(snapshot, name, [])
        made_by = lessons(snapshot).get(name, {})
        taught = made_by.get("tiling", tiling)
        if tiling not in (None, taught):
            raise ConflictError(f"{name} was taught on the tiling {taught}, not {tiling}. Choose another column name.")
        marks = {}
        for group in snapshot.find(TileColumns, name=group_of(name), tiling=taught or ()):
            if (marked := f"{name}_{MARKED}") not in group.columns:
                raise ConflictError(f"{name} has lost its marks, which were in {marked}. Choose another name.")
            kinds = pl.Series(snapshot.read_side(group)[marked])
            marks[group.cohort, group.slide_id] = dict(
                zip(kinds.is_not_null().arg_true(), kinds.drop_nulls(), strict=True)
            )
        return cls(snapshot, name, snapshot.model(model).model, taught, marks, made_by.get("kinds", []))

    def with_marks(self, frame: pl.DataFrame, further: Iterable[SlideKey] = ()) -> Self:
        """With the marks of a frame, as `teach` takes it, and with `further` slides to guess."""
        frame = _checked(frame, select(self.snapshot).ids)
        parts: dict[Any, pl.DataFrame] = frame.partition_by(SLIDE, as_dict=True)
        marks = {slide: dict(self.marks.get(slide, {})) for slide in (*self.marks, *parts, *further)}
        if not marks:
            raise InputError("The marks have no rows. Mark tiles of at least two kinds.")
        lesson = replace(self, marks=marks, order=list(dict.fromkeys([*self.order, *frame["kind"].drop_nulls()])))
        for slide, own in parts.items():
            [match] = match_rows(self.snapshot, slide[1], [lesson.slides[slide][0]], own)
            for row in np.flatnonzero(match.rows >= 0).tolist():
                if (kind := own["kind"][int(match.rows[row])]) is None:
                    marks[slide].pop(row, None)
                else:
                    marks[slide][row] = kind
        return lesson

    @cached_property
    def tiles(self) -> TileMatrix:
        ids = pl.DataFrame(list(self.marks), SLIDE, orient="row")
        return select(self.snapshot, ids).tiles(self.model, tiling=self.tiling)

    @cached_property
    def slides(self) -> dict[SlideKey, tuple[Grid, SlideTiles]]:
        """Each slide's grid and tiles, in the order of their ids."""
        tiles = self.tiles
        grids = grids_of(self.snapshot, tiles.pieces, tiles.tiling)
        if unplaced := [grid.slide_id for grid in grids if grid.layout != "tiles"]:
            raise InputError(f"The rows of {listing(unplaced)} have no positions to mark. Store them with coordinates.")
        return {(grid.cohort, grid.slide_id): (grid, own) for grid, own in zip(grids, tiles.pieces, strict=True)}

    @cached_property
    def kinds(self) -> list[str]:
        used = {kind for own in self.marks.values() for kind in own.values()}
        return [*(kind for kind in self.order if kind in used), *sorted(used - {*self.order})]

    @cached_property
    def targets(self) -> Array:
        """The number of each mark's kind, by slide and then by row."""
        kinds = (kind for slide in self.slides for _, kind in sorted(self.marks[slide].items()))
        return np.array([self.kinds.index(kind) for kind in kinds], int)

    @cached_property
    def probe(self) -> Ensemble:
        from tilebank.evaluate.probes.logistic import LogisticProbe

        if len(self.kinds) < 2:
            raise InputError(f"The marks are of {count(len(self.kinds), 'kind')}. Mark tiles of at least two.")
        require_teachable(self.snapshot, self.column, self.kinds)
        marked = (
            own.only(np.array(sorted(rows))) for key, (_, own) in self.slides.items() if (rows := self.marks[key])
        )
        vectors = np.concatenate([map_tiles(own, np.copy) for own in marked])
        if not (variance := float(vectors.var(0, np.float64).sum())):
            raise InputError(f"The marked tiles all have the same {self.model} vector. Mark some that differ.")
        fitted = LogisticProbe([STRENGTH / variance]).fit(vectors, self.targets)
        return Ensemble.of(layer(fitted.coef_, fitted.intercept_, fitted.classes_, len(self.kinds))[None], [0])

    def guess(self, slide: SlideKey) -> pa.Table:
        """The column and its companions for one of the slides, with a row for each tile of its grid."""
        scores = map_tiles(self.slides[slide][1], self.probe.probabilities)
        marked = np.full(len(scores), -1)
        marked[list(self.marks[slide])] = [self.kinds.index(kind) for kind in self.marks[slide].values()]
        kinds = pa.array(self.kinds)
        columns = [kinds.take(np.where(marked < 0, scores.argmax(1), marked)), *scores.T]
        columns.append(kinds.take(pa.array(marked, mask=marked < 0)))
        return pa.table(columns, [self.column, *(f"{self.column}_{identifier(own)}" for own in (*self.kinds, MARKED))])


def _checked(marks: pl.DataFrame, ids: pl.DataFrame) -> pl.DataFrame:
    """The marks once each, with their cohorts, and with positions as floats."""
    if not {"slide_id", "x", "y", "kind"} <= set(marks.columns):
        raise InputError(f"The marks need slide_id, x, y and kind. They have: {listing(marks.columns, 20)}.")
    key = key_columns(marks.select(name for name in SLIDE if name in marks.columns), ids)
    marks = marks.select(pl.col(*key, "kind").cast(pl.String), pl.col("x", "y").cast(pl.Float64, strict=False))
    if len(unknown := marks.join(ids, on=key, how="anti")):
        raise InputError(f"The store has no slide {listing(unknown['slide_id'].unique())}. Check the marks' ids.")
    if not np.isfinite(marks["x", "y"].to_numpy()).all():
        raise InputError("A mark lacks its x or y. Give each tile's top left corner in µm.")
    return marks.unique(maintain_order=True).join(ids.select(SLIDE), on=key, maintain_order="left")


class _LessonWriter(ColumnWriter):
    """Refuses to commit over marks that someone else saved after these were read."""

    def _change(self, snapshot: Snapshot) -> list[Event]:
        def files(version: Snapshot) -> set[str]:
            return {group.file for group in version.find(TileColumns, name=group_of(self.names[0]))}

        if files(snapshot) != files(self.snapshot):
            raise ConflictError(f"{self.names[0]} changed meanwhile, so nothing was saved. Save again to add to it.")
        return super()._change(snapshot)
