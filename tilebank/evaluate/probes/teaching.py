"""`teach`: a logistic probe learns from a few marked tiles, and guesses the kind of all others in those slides."""

from collections.abc import Mapping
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
from tilebank.query.bags import pairing
from tilebank.query.bags.gather import SlideTiles
from tilebank.query.bags.scanning import map_tiles
from tilebank.query.cohort import Cohort, select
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


def teach(bank: Bank, marks: Frame, *, model: str, column: str, tiling: str | None = None) -> int:
    """Learn kinds of tiles from marks, and store the marks and the guesses in one version, which is returned.

    `marks` has `slide_id`, `x`, `y` and `kind`, and `cohort` if an id needs it. They join the column's earlier marks.
    A row with no `kind` takes a mark back; so any tile's row brings in a slide that has none. Each slide, named now or
    before, gets `COLUMN` (the mark, or else the likeliest kind), `COLUMN_KIND` (probabilities) and `COLUMN_marked`.
    """
    if not hasattr(marks, "columns"):
        raise InputError(f"Give the marks as a polars or pandas frame, not a {type(marks).__name__}.")
    bank.require_writable()
    lesson = Lesson.saved(bank.refresh(), column, model, tiling).with_marks(as_frame(marks))
    cohorts = sorted({cohort for cohort, _ in lesson.marks})
    sizes = dict(zip(lesson.kinds, np.bincount(lesson.targets).tolist(), strict=True))
    recipe = without_paths(lesson.snapshot.model(model).recipe)
    made_by: dict[str, Any] = {"command": COMMAND, "model": lesson.model, "tiling": lesson.tiling, "cohorts": cohorts}
    made_by |= {"marks": sizes, "recipe": recipe, "protocol": "logistic", "strength": STRENGTH}
    with _LessonWriter(bank, [lesson.column], cohorts, made_by) as writer:
        writer.snapshot = lesson.snapshot
        for slide, (grid, _) in lesson.slides.items():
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
    tiling: str | None  # None until a slide tells
    marks: Marks

    @classmethod
    def saved(cls, snapshot: Snapshot, column: str, model: str, tiling: str | None = None) -> Self:
        """A column's stored marks, or none if it is new. Any model of its tiling can learn from them."""
        name = identifier(column)
        require_teachable(snapshot, name, [])
        taught = lessons(snapshot).get(name, {}).get("tiling", tiling)
        if tiling not in (None, taught):
            raise ConflictError(f"{name} was taught on the tiling {taught}, not {tiling}. Choose another column name.")
        marks = {}
        for group in snapshot.find(TileColumns, name=group_of(name), tiling=taught or ()):
            kinds = pl.Series(snapshot.read_side(group)[f"{name}_{MARKED}"])
            marks[group.cohort, group.slide_id] = dict(
                zip(kinds.is_not_null().arg_true(), kinds.drop_nulls(), strict=True)
            )
        return cls(snapshot, name, snapshot.model(model).model, taught, marks)

    def with_rows(self, changes: Mapping[SlideKey, Mapping[int, str | None]]) -> Self:
        """With further marks, by their rows in the grid. None takes one back."""
        merged = {slide: {**self.marks.get(slide, {}), **changes.get(slide, {})} for slide in {*self.marks, *changes}}
        marks = {slide: {row: kind for row, kind in own.items() if kind is not None} for slide, own in merged.items()}
        lesson = replace(self, marks=marks)
        if lesson.tiling is None:
            lesson = replace(lesson, tiling=pairing.choose(self.snapshot, lesson._cohort.ids, self.model, None).tiling)
        return lesson

    def with_marks(self, frame: pl.DataFrame) -> Self:
        """With the marks of a frame, as `teach` takes it."""
        if not {"slide_id", "x", "y", "kind"} <= set(frame.columns) or frame.is_empty():
            raise InputError(
                f"The marks need rows of slide_id, x, y and kind. They have: {listing(frame.columns, 20)}."
            )
        ids = select(self.snapshot).ids
        key = key_columns(frame.select(name for name in SLIDE if name in frame.columns), ids)
        frame = frame.select(*key, pl.col("x", "y").cast(pl.Float64, strict=False), pl.col("kind").cast(pl.String))
        if len(unknown := frame.join(ids, on=key, how="anti")):
            raise InputError(f"The store has no slide {listing(unknown['slide_id'].unique())}. Check the marks' ids.")
        if not frame.select(pl.all_horizontal(pl.col("x", "y").is_finite().fill_null(False)).all()).item():
            raise InputError("A mark lacks its x or y. Give each tile's top left corner in µm.")
        parts: dict[Any, pl.DataFrame] = (
            frame.unique().join(ids.select(SLIDE), on=key).partition_by(SLIDE, as_dict=True)
        )
        lesson, changes = self.with_rows({slide: {} for slide in parts}), {}
        for slide, own in parts.items():
            [match] = match_rows(self.snapshot, slide[1], [lesson.slides[slide][0]], own)
            changes[slide] = {int(row): own["kind"][int(match.rows[row])] for row in np.flatnonzero(match.rows >= 0)}
        return lesson.with_rows(changes)

    @cached_property
    def _cohort(self) -> Cohort:
        return select(self.snapshot, pl.DataFrame(list(self.marks), SLIDE, orient="row"))

    @cached_property
    def slides(self) -> dict[SlideKey, tuple[Grid, SlideTiles]]:
        """Each slide's grid and tiles, in the order of their ids."""
        tiles = self._cohort.tiles(self.model, tiling=self.tiling)
        grids = grids_of(self.snapshot, tiles.pieces, tiles.tiling)
        if unplaced := [grid.slide_id for grid in grids if grid.layout != "tiles"]:
            raise InputError(f"The rows of {listing(unplaced)} have no positions to mark. Store them with coordinates.")
        return {(grid.cohort, grid.slide_id): (grid, own) for grid, own in zip(grids, tiles.pieces, strict=True)}

    @cached_property
    def kinds(self) -> list[str]:
        return sorted({kind for own in self.marks.values() for kind in own.values()})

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


class _LessonWriter(ColumnWriter):
    """Refuses to commit over marks that someone else saved after these were read."""

    def _change(self, snapshot: Snapshot) -> list[Event]:
        def files(version: Snapshot) -> set[str]:
            return {group.file for group in version.find(TileColumns, name=group_of(self.names[0]))}

        if files(snapshot) != files(self.snapshot):
            raise ConflictError(f"{self.names[0]} changed meanwhile, so nothing was saved. Save again to add to it.")
        return super()._change(snapshot)
