"""Who takes part in a run, and why everyone else does not."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import polars as pl
import xxhash

from tilebank.errors import QueryError, count, listing
from tilebank.evaluate.experiment import events
from tilebank.output.progress import log
from tilebank.query import normal_tissue
from tilebank.query.bags import pairing
from tilebank.query.bags.bags import Bags
from tilebank.query.cohort import Cohort, Strata, select
from tilebank.query.labels.catalog import IDS, PATIENT, SLIDE
from tilebank.store import tilings
from tilebank.store.records import Outcome, Slide, Vectors
from tilebank.store.snapshot import Snapshot


def describe(counts: dict[str, int]) -> str:
    return listing((f"{name}: {number:,}" for name, number in counts.items()), 12)


def tally(values: pl.Series) -> dict[str, int]:
    return dict(values.rename("value").value_counts().sort("value").rows())


@dataclass(frozen=True)
class Cases:
    """A cohort that is narrowed step by step. `slides` has the ids, label and event of those still in, as text."""

    name: str
    everyone: Cohort
    slides: pl.DataFrame
    dropped: pl.DataFrame  # ids and a reason
    models: tuple[str, ...] = ()
    tiling: str | None = None
    per_slide: bool = False
    status: events.Status | None = None
    meanings: dict[str, bool] = field(default_factory=dict)  # of the status column's values, once they are read
    without_normal: bool = False  # normal tissue stays out unless it is asked for

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        name: str,
        where: str | None,
        label: str | None = None,
        status: events.Status | None = None,
        without_normal: bool | None = None,
    ) -> Self:
        """Those who meet the condition. By default the labels decide whether normal tissue is left out."""
        everyone = select(snapshot, name)
        catalog, stored = everyone.catalog, snapshot.table(Slide)
        labels = {"label": label, "event": status.column if status else None}
        columns = {role: catalog.label(given) for role, given in labels.items() if given is not None}
        if per_tile := [column for column in columns.values() if everyone.level(column) == "tile"]:
            raise QueryError(f"{per_tile[0]} is a label of tiles, not of patients or slides. Use `tilebank probe`.")
        slides = everyone.labels(*columns.values(), text=True).select(*IDS, **columns).cast(pl.String)
        unstored = snapshot.table(Outcome).filter(pl.col("cohort").is_in(catalog.cohorts))
        unstored = unstored.join(stored, on=SLIDE, how="anti").unique(SLIDE).select(*IDS, reason="state")
        listed = catalog.text("patient", [c for c in columns.values() if catalog.levels.get(c) == "patient"])
        waiting = listed.drop_nulls().select(PATIENT).join(pl.concat([everyone.ids, unstored[IDS]]), PATIENT, "anti")
        dropped = pl.concat([unstored, waiting.with_columns(reason=pl.lit("no slide"))], how="diagonal")
        if without_normal is None:
            without_normal = normal_tissue.describes_tumor(catalog, columns.values())
        cases, selected = cls(name, everyone, slides, dropped, status=status, without_normal=without_normal), everyone
        if where is not None:
            selected = everyone.where(where)
            cases = cases.keep(selected.ids, "not selected by the condition")
        if without_normal and len(gone := normal_tissue.unasked(selected.catalog, selected.ids, selected.selections)):
            cases = cases.keep(cases.slides.join(gone, on=SLIDE, how="anti"), normal_tissue.REASON)
        return cases

    @cached_property
    def cohort(self) -> Cohort:
        return replace(self.everyone, ids=self.slides.select(IDS))

    def keep(self, kept: pl.DataFrame | pl.Expr, reason: str) -> Self:
        """Go on with the slides that a frame lists or that meet a condition, and give the others this reason."""
        kept = self.slides.filter(kept) if isinstance(kept, pl.Expr) else kept
        gone = self.slides.join(kept, on=SLIDE, how="anti").select(*IDS, reason=pl.lit(reason))
        slides = self.slides.join(kept, on=SLIDE, how="semi", maintain_order="left")
        cases = replace(self, slides=slides, dropped=pl.concat([self.dropped, gone]))
        if slides.is_empty():
            why = describe(cases.counts["left_out"])
            step = (
                normal_tissue.HOW_TO_ASK if reason == normal_tissue.REASON else "Check the selection, label and model."
            )
            raise QueryError(f"No patient of {self.name} is left ({why}). {step}")
        return cases

    def labelled(self) -> Self:
        return self.keep(self.slides.drop_nulls(), "no label")

    def with_events(self) -> Self:
        """With the status column read, so that `events.happened` tells who had the event."""
        if self.status is None:
            return self
        column = self.everyone.catalog.label(self.status.column)
        meanings = self.status.meanings(self.slides["event"], self.everyone.labels(column, text=True)[column])
        slides = self.slides.with_columns(pl.col("event").replace(events.spellings(meanings)))
        return replace(self, slides=slides, meanings=meanings)

    def strata(self, label: str) -> Strata:
        """What folds and subsamples balance. A column of censoring gives those of its opposite."""
        if self.status is None:
            return label
        return self.slides.select(*IDS, "event") if events.spellings(self.meanings) else self.status.column

    @property
    def keeps_normal_out(self) -> bool:
        """Whether a model of these cases is for tumours alone: normal tissue is left out, and none was asked for."""
        normal = normal_tissue.normal_slides(self.everyone.catalog)
        return self.without_normal and self.slides.join(normal, on=SLIDE, how="semi").is_empty()

    def having(self, models: Any, tiling: str | None, per_slide: bool = False) -> Self:
        """Those with vectors. There is a bag per slide if a patient's slides differ in their label."""
        choice = pairing.choose(self.everyone.snapshot, self.cohort.ids, models, tiling)
        if len(choice.lacking) and len(choice.complete):
            log.warning(f"{pairing.describe_lacking(choice.lacking)}. These are left out.")
        cases = self.keep(choice.complete, f"no {'+'.join(choice.models)} vectors")
        labels = self.slides.drop("slide_id").drop_nulls().unique()
        per_slide = per_slide or len(labels) > labels.n_unique(PATIENT)
        return replace(cases, models=choice.models, tiling=choice.tiling, per_slide=per_slide)

    @cached_property
    def bags(self) -> Bags:
        return self.cohort.bags(self.models, per="slide" if self.per_slide else "patient", tiling=self.tiling)

    @cached_property
    def table(self) -> pl.DataFrame:
        """A row per bag."""
        if self.per_slide:
            return self.slides
        return self.slides.drop("slide_id").group_by(PATIENT, maintain_order=True).agg(pl.all().drop_nulls().first())

    @cached_property
    def files(self) -> pl.DataFrame:
        """A row per slide and model, with hashes of the slide's file and of its vectors."""
        snapshot = self.everyone.snapshot
        files = snapshot.table(Vectors).filter(pl.col("model").is_in(self.models))
        files = files.filter(pl.col("tiling").is_in(tilings.names_in(self.tiling or "")))
        files = files.join(self.slides.select(IDS), on=SLIDE).select(*IDS, "model", "content")
        return files.join(snapshot.table(Slide).select(*SLIDE, "fingerprint"), on=SLIDE).sort(*IDS, "model")

    def digest(self, *frames: pl.DataFrame) -> str:
        """A hash of the bags' vectors and of these frames."""
        parts = self.files.drop("fingerprint"), self.table.select(pl.exclude("label", "event")), *frames
        return xxhash.xxh3_64_hexdigest("\n".join(part.write_csv() for part in parts).encode())

    @property
    def counts(self) -> dict[str, Any]:
        """A patient who is out counts once, for the reason that took their last slide."""
        out = self.dropped.join(self.slides, on=PATIENT, how="anti", maintain_order="left").unique(PATIENT, keep="last")
        counts = {
            "patients": self.slides.n_unique(PATIENT),
            "slides": len(self.slides),
            "per": "slide" if self.per_slide else "patient",
            "left_out": tally(out["reason"]),
            "slides_left_out": tally(self.dropped.join(self.slides, on=PATIENT, how="semi")["reason"]),
        }
        return counts | (self.status.counts(self.slides, self.meanings) if self.status and self.meanings else {})

    def summary(self, classes: dict[str, int] | None = None) -> str:
        """Who takes part and who does not, in words."""
        counts = self.counts
        text = f"{self.name}: {count(counts['patients'], 'patient')}, {count(counts['slides'], 'slide')}"
        text += (", scored per slide" if self.per_slide else "") + (f" ({describe(classes)})." if classes else ".")
        if "events" in counts:
            text += f" {events.describe(counts)}."
        for key, noun in ("left_out", "patient"), ("slides_left_out", "other slide"):
            if counts[key]:
                text += f" Left out: {count(sum(counts[key].values()), noun)} ({describe(counts[key])})."
        if len(unread := self.dropped.filter(pl.col("reason").is_in(["no tissue", "failed", "unsupported"]))):
            text += f" Slides without tiles: {listing(unread['slide_id'].sort())}."
        return text
