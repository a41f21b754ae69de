"""Who takes part in a run, and why everyone else does not."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import polars as pl
import xxhash

from tilebank.errors import QueryError, count, listing
from tilebank.progress import log
from tilebank.query import pairing
from tilebank.query.bags import Bags
from tilebank.query.catalog import IDS, PATIENT, SLIDE
from tilebank.query.cohort import Cohort, select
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

    @classmethod
    def of(cls, snapshot: Snapshot, name: str, where: str | None, **labels: str | None) -> Self:
        """`labels` names the store's column for `label` and for `event`."""
        everyone = select(snapshot, name)
        catalog, stored = everyone.catalog, snapshot.table(Slide)
        columns = {role: catalog.label(label) for role, label in labels.items() if label is not None}
        if per_tile := [column for column in columns.values() if everyone.level(column) == "tile"]:
            raise QueryError(f"{per_tile[0]} is a label of tiles, not of patients or slides. Use `tilebank probe`.")
        slides = everyone.labels(*columns.values(), text=True).select(*IDS, **columns).cast(pl.String)
        unstored = snapshot.table(Outcome).filter(pl.col("cohort").is_in(catalog.cohorts))
        unstored = unstored.join(stored, on=SLIDE, how="anti").unique(SLIDE).select(*IDS, reason="state")
        listed = catalog.text("patient", [c for c in columns.values() if catalog.levels.get(c) == "patient"])
        waiting = listed.drop_nulls().select(PATIENT).join(pl.concat([everyone.ids, unstored[IDS]]), PATIENT, "anti")
        dropped = pl.concat([unstored, waiting.with_columns(reason=pl.lit("no slide"))], how="diagonal")
        cases = cls(name, everyone, slides, dropped)
        return cases if where is None else cases.keep(everyone.where(where).ids, "not selected by the condition")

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
            raise QueryError(f"No patient of {self.name} is left ({why}). Check the selection, label and model.")
        return cases

    def labelled(self) -> Self:
        return self.keep(self.slides.drop_nulls(), "no label")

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
        files = snapshot.table(Vectors).filter(pl.col("model").is_in(self.models), tiling=self.tiling)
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
        return {
            "patients": self.slides.n_unique(PATIENT),
            "slides": len(self.slides),
            "per": "slide" if self.per_slide else "patient",
            "left_out": tally(out["reason"]),
            "slides_left_out": tally(self.dropped.join(self.slides, on=PATIENT, how="semi")["reason"]),
        }

    def report(self, classes: dict[str, int] | None = None) -> None:
        counts = self.counts
        text = f"{self.name}: {count(counts['patients'], 'patient')}, {count(counts['slides'], 'slide')}"
        text += (", scored per slide" if self.per_slide else "") + (f" ({describe(classes)})." if classes else ".")
        for key, noun in ("left_out", "patient"), ("slides_left_out", "other slide"):
            if counts[key]:
                text += f" Left out: {count(sum(counts[key].values()), noun)} ({describe(counts[key])})."
        if len(unread := self.dropped.filter(pl.col("reason").is_in(["no tissue", "failed", "unsupported"]))):
            text += f" Slides without tiles: {listing(unread['slide_id'].sort())}."
        log.info(text)
