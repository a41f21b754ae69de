"""Who takes part in an experiment, and why everyone else does not."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import polars as pl

from tilebank.errors import QueryError, count, listing
from tilebank.evaluate.experiment import events
from tilebank.names import Names, split_names
from tilebank.output.progress import log
from tilebank.query import normal_tissue
from tilebank.query.bags import pairing
from tilebank.query.cohort import Cohort, Cohorts, Strata, meeting, select
from tilebank.query.engine.conditions import TileCondition, columns_in
from tilebank.query.labels.catalog import IDS, PATIENT, SLIDE
from tilebank.query.labels.tile_filter import NO_TILE, TileFilter
from tilebank.store import tilings
from tilebank.store.records import NONE_CHOSEN, Outcome, Slide
from tilebank.store.snapshot import Snapshot

NO_SLIDE = "no slide"
WITHOUT_TILES = ("no tissue", "failed", "unsupported")


def describe(counts: dict[str, int]) -> str:
    """Counts in words: `MSI: 12, MSS: 30`."""
    return listing((f"{name}: {number:,}" for name, number in counts.items()), 12)


def tally(values: pl.Series) -> dict[str, int]:
    """How often each value occurs, in the values' order."""
    return dict(values.rename("value").value_counts().sort("value").rows())


def name_of(snapshot: Snapshot, cohort: Cohorts) -> str:
    """What a run calls a selection: the names as they were given, or else the cohorts that it draws on."""
    if not isinstance(cohort, Cohort) and not hasattr(cohort, "columns"):
        return "+".join(split_names(cohort))
    if not (names := sorted(set(select(snapshot, cohort).ids["cohort"]))):
        raise QueryError("The selection has no slides. Check its conditions.")
    return "+".join(names)


def _unchosen(snapshot: Snapshot, choice: pairing.ModelChoice) -> pl.DataFrame:
    """The slides that lack a model because its ingest chose none of their tiles. Nothing is missing there."""
    outcomes = snapshot.table(Outcome).filter(
        pl.col("tiling").is_in(tilings.names_in(choice.tiling)), state=NONE_CHOSEN
    )
    return choice.lacking.join(outcomes, on=SLIDE, how="semi")


@dataclass(frozen=True)
class Participants:
    """One cohort of an experiment, narrowed step by step. Each step returns another, and notes who it left out."""

    name: str
    everyone: Cohort
    slides: pl.DataFrame  # the ids of those still in, and each label as text, under its role
    dropped: pl.DataFrame  # ids and a reason
    labels: Mapping[str, str] = field(default_factory=dict)  # the store's column for each role, such as `event`
    steps: tuple[str, ...] = ()  # by which a `Cohort` that was given had been selected
    tile_filter: TileFilter | None = None
    models: tuple[str, ...] = ()
    tiling: str | None = None
    per: str = "patient"
    status: events.EventColumn | None = None
    meanings: dict[str, bool] = field(default_factory=dict)  # of the status column's values, once they are read
    without_normal: bool = False  # normal tissue stays out unless it is asked for
    given_strata: pl.DataFrame | None = None  # in place of the first label's

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        cohort: Cohorts,
        where: str | None = None,
        labels: Mapping[str, str] | None = None,
        status: events.EventColumn | None = None,
        without_normal: bool | None = None,
        among: Cohort | None = None,
    ) -> Self:
        """Those who are selected and meet the condition. By default the labels decide about normal tissue.

        The condition may name the labels of the cohorts that these are `among`.
        """
        name = name_of(snapshot, cohort)
        everyone = select(snapshot, name)
        roles = dict(labels or {}) | ({"event": status.column} if status else {})
        found = cls(name, everyone, everyone.ids, pl.DataFrame(), status=status).with_labels(roles)
        if without_normal is None:
            without_normal = normal_tissue.describes_tumor(everyone.catalog, found.labels.values())
        selected = everyone if isinstance(cohort, str) else select(snapshot, cohort)
        found = replace(found, dropped=found._without_slides(), steps=selected.steps, without_normal=without_normal)
        for emptied in selected.emptied:
            found = found.keep(found.slides.join(emptied, on=SLIDE, how="anti"), NO_TILE)
        if len(selected.ids) < len(everyone.ids):
            found = found.keep(selected.ids, "not selected")
        if where is not None:
            if among is None:
                selected = meeting(selected, where)
            else:
                selected = replace(meeting(replace(selected, catalog=among.catalog), where), catalog=among.catalog)
            found = found.keep(selected.ids, "not selected by the condition")
        if without_normal and len(gone := normal_tissue.unasked(selected.catalog, selected.ids, selected.selections)):
            found = found.keep(found.slides.join(gone, on=SLIDE, how="anti"), normal_tissue.REASON)
        if selected.tile_filter and "path" in columns_in(selected.tile_filter.condition.text):
            raise QueryError(
                "A run keeps its condition on tiles and passes it on, so that cannot name path. "
                "Join that part with AND, or `derive` a label from it."
            )
        return replace(found, tile_filter=selected.tile_filter)

    @property
    def tile_condition(self) -> TileCondition | None:
        return self.tile_filter.condition if self.tile_filter else None

    def pinned_to(self, condition: TileCondition | None) -> Self:
        """The same slides under the tile condition that a model learns with, or learned with. Any other is refused."""
        own = self.tile_condition
        if own and own.key != (condition and condition.key):
            pinned = f"the tiles where {condition.text}" if condition else "all tiles"
            raise QueryError(
                f"The model is pinned to {pinned}, so it cannot score {self.name} on those where {own.text}. "
                "Leave that out of the condition, or train with it."
            )
        if condition is None:
            return self
        tiles = self.tile_filter or TileFilter(self.everyone.catalog, condition)
        for cohort in self.slides["cohort"].unique().sort():
            tiles.require_columns([cohort])
        return replace(self, tile_filter=tiles)

    def with_tiles(self) -> Self:
        """Leave out the slides that have no chosen tile of any model, so that every model gets the same folds."""
        return self.keep(self.tile_filter.with_tiles(self.slides), NO_TILE) if self.tile_filter else self

    def with_labels(self, labels: Mapping[str, str]) -> Self:
        """The same slides with these labels of patients or slides, by role."""
        columns = {role: self.everyone.catalog.label(name) for role, name in labels.items()}
        if per_tile := [column for column in columns.values() if self.everyone.level(column) == "tile"]:
            raise QueryError(f"{per_tile[0]} is a label of tiles, not of patients or slides. Use `tilebank probe`.")
        slides = self.cohort.labels(*columns.values(), text=True).select(*IDS, **columns).cast(pl.String)
        return replace(self, slides=slides, labels=columns)

    def _without_slides(self) -> pl.DataFrame:
        """The slides that could not be stored, and the labelled patients who have none, each with that reason."""
        catalog, snapshot = self.everyone.catalog, self.everyone.snapshot
        unstored = snapshot.table(Outcome).filter(pl.col("cohort").is_in(catalog.cohorts))
        unstored = unstored.join(snapshot.table(Slide), on=SLIDE, how="anti").unique(SLIDE).select(*IDS, reason="state")
        of_patients = [column for column in self.labels.values() if catalog.levels.get(column) == "patient"]
        labelled = catalog.text("patient", of_patients).drop_nulls().select(PATIENT)
        waiting = labelled.join(pl.concat([self.everyone.ids, unstored[IDS]]), on=PATIENT, how="anti")
        return pl.concat([unstored, waiting.with_columns(reason=pl.lit(NO_SLIDE))], how="diagonal")

    @cached_property
    def cohort(self) -> Cohort:
        """Those who are still in."""
        return replace(self.everyone, ids=self.slides.select(IDS), tile_filter=self.tile_filter)

    @cached_property
    def patients(self) -> pl.DataFrame:
        """A row per patient, with the labels of their first slide that has any."""
        return self.slides.drop("slide_id").group_by(PATIENT, maintain_order=True).agg(pl.all().drop_nulls().first())

    def keep(self, kept: pl.DataFrame | pl.Expr, reason: str) -> Self:
        """Go on with the slides that a frame lists or that meet a condition, and give the others this reason."""
        kept = self.slides.filter(kept) if isinstance(kept, pl.Expr) else kept
        gone = self.slides.join(kept, on=SLIDE, how="anti").select(*IDS, reason=pl.lit(reason))
        slides = self.slides.join(kept, on=SLIDE, how="semi", maintain_order="left")
        rest = replace(self, slides=slides, dropped=pl.concat([self.dropped, gone]))
        if slides.is_empty():
            is_normal = reason == normal_tissue.REASON
            step = normal_tissue.HOW_TO_ASK if is_normal else "Check the selection, label and model."
            if reason == NO_TILE and (tiles := self.tile_filter):
                step = (
                    f"Check the condition on tiles, {tiles.condition.text}, or select other slides.{tiles.values_seen}"
                )
            raise QueryError(f"No patient of {self.name} is left ({describe(rest.counts['left_out'])}). {step}")
        return rest

    def labelled(self) -> Self:
        return self.keep(self.slides.drop_nulls(), "no label")

    def with_events(self) -> Self:
        """Read the status column, so that `events.happened` tells who had the event."""
        if self.status is None:
            return self
        column = self.labels["event"]
        meanings = self.status.meanings(self.slides["event"], self.everyone.labels(column, text=True)[column])
        slides = self.slides.with_columns(pl.col("event").replace(events.spellings(meanings)))
        return replace(self, slides=slides, meanings=meanings)

    def subsample(self, patients: int | None, seed: int) -> Self:
        if patients is None:
            return self
        return self.keep(self.cohort.subsample(patients, self.strata, seed).ids, "not in the subsample")

    @property
    def strata(self) -> Strata:
        """What folds and subsamples balance. A column of censoring gives those of its opposite."""
        if self.given_strata is not None:
            return self.given_strata
        if self.status is None:
            return next(iter(self.labels.values()), None)
        return self.slides.select(*IDS, "event") if events.spellings(self.meanings) else self.status.column

    @property
    def keeps_normal_out(self) -> bool:
        """Whether a model of these is for tumours alone: normal tissue is left out, and none was asked for."""
        normal = normal_tissue.normal_slides(self.everyone.catalog)
        return self.without_normal and self.slides.join(normal, on=SLIDE, how="semi").is_empty()

    def with_models(self, models: Names, tiling: str | None, per: str | None, *, leave_out: bool = True) -> Self:
        """Choose the vectors, and what a sample is: by default a patient, unless a label differs between their slides.

        Slides that lack a model are left out. Without `leave_out` they stay, and `Samples` refuses them.
        """
        choice = pairing.choose(self.everyone.snapshot, self.cohort.ids, models, tiling)
        rest = self
        if len(unchosen := _unchosen(self.everyone.snapshot, choice)):
            rest = self.keep(self.slides.join(unchosen, on=SLIDE, how="anti"), NO_TILE)
            choice = pairing.choose(self.everyone.snapshot, rest.cohort.ids, models, choice.tiling)
        if leave_out:
            if len(choice.lacking) and len(choice.complete):
                log.warning(f"{pairing.describe_lacking(choice.lacking)}. These are left out.")
            rest = rest.keep(choice.complete, f"no {'+'.join(choice.models)} vectors")
        if self.tile_filter and (leave_out or choice.lacking.is_empty()):
            rest = rest.keep(pairing.slides_with_tiles(self.tile_filter, rest.slides, choice), NO_TILE)
        return replace(rest, models=choice.models, tiling=choice.tiling or None).sampled_per(
            per or self._natural_unit()
        )

    def sampled_per(self, per: str) -> Self:
        """Choose what a sample is. A patient cannot be one if their slides differ in a label."""
        if per == "patient" and len(mixed := self._mixed_patients()):
            raise QueryError(
                f"{listing(self.labels.values())} differs between the slides of patient {listing(mixed)}. "
                "Give --per slide, or select slides that agree."
            )
        return replace(self, per=per)

    def differs_between_slides(self, role: str) -> bool:
        """Whether any patient has two values of a label."""
        return bool(len(replace(self, slides=self.slides.select(*IDS, role))._mixed_patients()))

    def _natural_unit(self) -> str:
        return "slide" if len(self._mixed_patients()) else "patient"

    def _mixed_patients(self) -> pl.Series:
        distinct = self.slides.drop("slide_id").drop_nulls().unique()
        return distinct.filter(pl.struct(PATIENT).is_duplicated())["patient_id"].unique().sort()

    @property
    def counts(self) -> dict[str, Any]:
        """What a run records of them. A patient who is out counts once, for the reason that took their last slide."""
        out = self.dropped.join(self.slides, on=PATIENT, how="anti", maintain_order="left").unique(PATIENT, keep="last")
        counts = {
            "patients": self.slides.n_unique(PATIENT),
            "slides": len(self.slides),
            "per": self.per,
            "left_out": tally(out["reason"]),
            "slides_left_out": tally(self.dropped.join(self.slides, on=PATIENT, how="semi")["reason"]),
        }
        return counts | (self.status.counts(self.slides, self.meanings) if self.status and self.meanings else {})

    def summary(self, classes: dict[str, int] | None = None) -> str:
        """Who takes part and who does not, in words."""
        counts = self.counts
        text = f"{self.name}: {count(counts['patients'], 'patient')}, {count(counts['slides'], 'slide')}"
        if self.per != "patient":
            text += f", scored per {self.per}"
        text += f" ({describe(classes)})." if classes else "."
        if "events" in counts:
            text += f" {events.describe(counts)}."
        waiting = counts["left_out"].pop(NO_SLIDE, 0)  # they are in a table, and were never of the cohort
        for key, noun in ("left_out", "patient"), ("slides_left_out", "other slide"):
            if counts[key]:
                text += f" Left out: {count(sum(counts[key].values()), noun)} ({describe(counts[key])})."
        if waiting:
            text += f" The labels also name {count(waiting, 'patient')} with no slide here."
        if len(unread := self.dropped.filter(pl.col("reason").is_in(WITHOUT_TILES))):
            text += f" Slides without tiles: {listing(unread['slide_id'].sort())}."
        return text
