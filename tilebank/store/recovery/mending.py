"""What must leave a version so that all the rest of it is sound, after files or rows of the ledger were lost."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import polars as pl

from tilebank.errors import listing
from tilebank.store.records import (
    FILE_KINDS,
    Attachment,
    CohortOrigin,
    Event,
    Grid,
    Outcome,
    PatientLabels,
    Record,
    Slide,
    SlideLabels,
    TileColumns,
    TilingRule,
    Vectors,
)
from tilebank.store.recovery.remains import DamagedRow
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import Draft

# Where a lost row may have replaced or removed one of these, the earlier one would be a wrong answer.
REPLACEABLE: tuple[type[Record], ...] = (Vectors, TileColumns, Attachment, PatientLabels, SlideLabels)


class Mending:
    """Plans what a version must drop, given its damaged files and lost ledger rows."""

    def __init__(self, snapshot: Snapshot, damaged: Collection[str], lost_rows: Sequence[DamagedRow] = ()) -> None:
        self.snapshot = snapshot
        self.damaged = damaged
        self.lost_rows = [row.values for row in lost_rows if row.values]

    @cached_property
    def leaving(self) -> list[Record]:
        """The records whose file is damaged, that rest on one which is damaged or lost, or that may be outdated."""
        snapshot = self.snapshot
        grids = snapshot.table(Grid).filter(~pl.col("file").is_in(list(self.damaged)))
        grids = grids.join(snapshot.table(TilingRule), on="tiling", how="semi")
        vectors = snapshot.table(Vectors)
        whole = vectors.filter(pl.col("model").is_in(list(snapshot.models))).join(grids, on=Grid.KEY, how="semi")
        names = {*self.damaged, *set(vectors["file"]).difference(whole["file"])}
        found: list[Record] = list(self._outdated())
        for kind in FILE_KINDS:
            slides = set(snapshot.table(kind).filter(pl.col("file").is_in(list(names)))["slide_id"])
            found += [record for record in snapshot.find(kind, slide_id=slides) if record.file in names]
        return found

    @property
    def lost(self) -> list[str]:
        """What this version loses, as "cohort/id (what)"."""
        names = {_describe(record) for record in self.leaving if not isinstance(record, Grid)}
        bare = self.snapshot.table(Slide).join(self.snapshot.table(Vectors), on=Slide.KEY, how="anti")
        return sorted(names | {f"{cohort}/{slide_id} (its vectors)" for cohort, slide_id in bare[Slide.KEY].rows()})

    @property
    def slides_left(self) -> int:
        """The number of slides that still have vectors afterwards."""
        leaving = [record.file for record in self.leaving if isinstance(record, Vectors)]
        return self.snapshot.table(Vectors).filter(~pl.col("file").is_in(leaving)).n_unique(Slide.KEY)

    def events(self) -> list[Event]:
        """The events that take out what is `leaving`.

        The draft also drops slides and grids that are left without vectors. `status` lists those slides.
        """
        snapshot = self.snapshot
        slides, grids, vectors = map(snapshot.table, (Slide, Grid, Vectors))
        strays = grids.join(slides, on=[*Slide.KEY, "patient_id"], how="anti")
        bare = slides.join(vectors, on=Slide.KEY, how="anti"), grids.join(vectors, on=Grid.KEY, how="anti")
        ids = {record.key[1] for record in self.leaving}.union(*(frame["slide_id"] for frame in (strays, *bare)))
        draft = Draft(snapshot, ids)
        # A grid names its patient too, so a slide whose newer row is lost takes it from there.
        strays = strays.join(slides.select(*Slide.KEY, written="version"), on=Slide.KEY, how="left")
        newer = strays.filter(pl.col("written").fill_null(-1) < pl.col("version"))
        for cohort, slide_id, patient_id in newer[*Slide.KEY, "patient_id"].rows():
            held = draft.get(Slide, cohort, slide_id) or Slide(cohort, slide_id, patient_id)
            draft.put(replace(held, patient_id=patient_id, patient_guessed=False))
        draft.delete(*self.leaving)
        for grid in snapshot.find(Grid, slide_id=ids):
            _note_if_emptied(draft, grid)
        unknown = set(grids["cohort"]) - snapshot.origins.keys()
        return [*draft.events(), *(CohortOrigin(cohort, snapshot.new_origin()) for cohort in sorted(unknown))]

    def _outdated(self) -> Iterator[Record]:
        """The records that a lost row may have replaced or removed."""
        kinds = {kind.KIND: kind for kind in REPLACEABLE}
        for row in self.lost_rows:
            kind = kinds.get(row["kind"])
            if kind is None:
                continue
            key = {name: row[name] for name in kind.KEY}
            if None in key.values():
                continue
            held = self.snapshot.table(kind).filter(**key)
            if len(held) and held["version"][0] <= (row["version"] or self.snapshot.version):
                yield from self.snapshot.find(kind, **key)


def _note_if_emptied(draft: Draft, grid: Grid) -> None:
    """Record a slide as failed if it has lost all its vectors of this grid's tiling."""
    slide = draft.get(Slide, grid.cohort, grid.slide_id)
    left = draft.of(grid.key[:2], Vectors)
    if slide is None or any(vectors.tiling == grid.tiling for vectors in left):
        return
    reason = "Its files were damaged or lost, and repair took it out."
    ids = (slide.cohort, slide.slide_id, grid.tiling, slide.patient_id)
    draft.put(Outcome(*ids, "failed", reason, slide.path, slide.fingerprint))
    if not slide.patient_guessed and not left:  # so that it has that patient when it is back
        labels = draft.get(SlideLabels, *slide.key) or SlideLabels(slide.cohort, slide.slide_id, {})
        draft.put(replace(labels, patient_id=slide.patient_id))


def _describe(record: Record) -> str:
    if isinstance(record, PatientLabels | SlideLabels):
        what = "labels"
    else:
        what = listing(record.columns) if isinstance(record, TileColumns) else record.key[-1]
    return f"{'/'.join(record.key[:2])} ({what})"
