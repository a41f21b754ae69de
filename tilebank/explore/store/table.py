"""The table of a store's slides: which are shown, with which columns, and in which order."""

import re
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from tilebank.explore.limited import limited
from tilebank.explore.slide.recent import Recent
from tilebank.ingest import preview
from tilebank.query.cohort import select
from tilebank.query.engine.sql_text import code
from tilebank.query.labels.catalog import IDS, KEYS, SLIDE
from tilebank.store.records import Grid, Outcome, Slide, TileColumns, Vectors
from tilebank.store.snapshot import Snapshot

USUAL_LABELS = 8
# A label's name has only lower-case letters, digits and `_`, so these are no label's.
TILES, TILING, MODELS, MPP = "Tiles", "Tiling", "Models", "µm/px"
QUALITY = {preview.TISSUE: "Tissue mm²", preview.SHARPNESS: "Sharpness", preview.INK: "Ink %"}


@dataclass(frozen=True)
class Choice:
    """What the address says of the table. `sql` is a condition, or a whole query that lists slides or patients."""

    cohort: str | None = None
    find: str = ""
    sql: str = ""
    labels: tuple[str, ...] | None = None
    sort: str | None = None
    descending: bool = False

    @property
    def is_query(self) -> bool:
        return bool(re.match(r"\s*(select|with)\b", code(self.sql)))


class SlideTable:
    """The slides of one version. Their quality lies in a file for each, so it is read for those that need it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._chosen: Recent[pl.DataFrame] = Recent(8)
        self._quality: dict[tuple[str, str], dict[str, float]] = {}

    @cached_property
    def cohorts(self) -> dict[str, int]:
        """How many slides each cohort has."""
        return dict(self.snapshot.table(Slide)["cohort"].value_counts().sort("cohort").rows())

    @cached_property
    def not_stored(self) -> pl.DataFrame:
        """The slides that failed or were blank."""
        return self.snapshot.table(Outcome).select(SLIDE).unique().join(self.facts, on=SLIDE, how="anti")

    @cached_property
    def facts(self) -> pl.DataFrame:
        """Each slide's scale, models, and tiles under the commonest tiling that it has."""
        snapshot = self.snapshot
        judged = snapshot.table(TileColumns).filter(name="quality").select(*SLIDE, "tiling", "grid", judged=True)
        grids = snapshot.table(Grid).filter(pl.col("layout").is_in(["tiles", "unplaced"]))
        grids = grids.join(judged, on=[*SLIDE, "tiling", "grid"], how="left")
        grids = grids.sort(
            pl.len().over("tiling"), "tiling", "judged", "grid", descending=[True, False, True, False], nulls_last=True
        )
        grids = grids.unique(SLIDE, keep="first").select(*SLIDE, "grid", "judged", "rows", "tiling")
        models = snapshot.table(Vectors).group_by(SLIDE).agg(pl.col("model").unique().sort().str.join(", "))
        facts = snapshot.table(Slide).select(*SLIDE, "mpp").join(grids, on=SLIDE, how="left")
        names = {"rows": TILES, "tiling": TILING, "model": MODELS, "mpp": MPP}
        return facts.join(models, on=SLIDE, how="left").rename(names)

    def labels(self, cohort: str | None) -> list[str]:
        """The patient and slide labels that can be shown."""
        catalog = select(self.snapshot, cohort).catalog
        return [name for level in KEYS for name in catalog.names(level)]

    def shown_labels(self, choice: Choice) -> list[str]:
        known = self.labels(choice.cohort)
        return known[:USUAL_LABELS] if choice.labels is None else [name for name in known if name in choice.labels]

    def rows(self, choice: Choice) -> pl.DataFrame:
        """Every chosen slide, in order."""
        whole = select(self.snapshot, choice.cohort)
        ids = whole.ids
        if choice.sql:
            key = choice.cohort, choice.sql
            ids = self._chosen.get(key, lambda: limited(_meeting, self.snapshot.at(self.snapshot.version), choice))
        rows = whole.catalog.of_slides(ids, self.shown_labels(choice))
        if choice.find:
            texts = pl.all().cast(pl.String).str.to_lowercase()
            rows = rows.filter(pl.any_horizontal(texts.str.contains(choice.find.lower(), literal=True)))
        rows = rows.join(self.facts, on=SLIDE, how="left", maintain_order="left")
        if choice.sort in QUALITY.values():
            rows = self.with_quality(rows)
        if choice.sort and choice.sort in rows.columns:
            rows = rows.sort(choice.sort, descending=choice.descending, nulls_last=True, maintain_order=True)
        return rows

    def columns(self, choice: Choice) -> list[str]:
        """The columns after the slide's id. Those that say nothing in these cohorts are left out."""
        facts = self.facts.filter(pl.col("cohort").is_in(select(self.snapshot, choice.cohort).catalog.cohorts))
        varied = [name for name in ("cohort", TILING, MODELS) if facts[name].n_unique() > 1]
        known = [name for name in (TILES, MPP) if facts[name].count()]
        quality = QUALITY.values() if facts["judged"].any() else ()
        ids = [name for name in ("cohort", "patient_id") if name in (*varied, "patient_id")]
        return [*ids, *self.shown_labels(choice), *known, *quality, *(name for name in varied if name not in IDS)]

    def with_quality(self, rows: pl.DataFrame) -> pl.DataFrame:
        for (cohort, tiling), part in rows.filter("judged").group_by("cohort", TILING):
            if unread := [slide for slide in part["slide_id"] if (cohort, slide) not in self._quality]:
                measures = preview.measures_of(self.snapshot, cohort, tiling, unread)
                self._quality |= {(cohort, slide): measures.get(slide, {}) for slide in unread}
        found = [self._quality.get(key, {}) for key in rows.select(SLIDE).rows()]
        return rows.with_columns(
            pl.Series(title, [each.get(name) for each in found], pl.Float64) for name, title in QUALITY.items()
        )


def _meeting(snapshot: Snapshot, choice: Choice) -> pl.DataFrame:
    """The ids of the slides that the SQL chooses."""
    from tilebank.query.sql.run import sql  # DataFusion is slow to import

    whole = select(snapshot, choice.cohort)
    return (whole.keep(sql(snapshot, choice.sql)) if choice.is_query else whole.where(choice.sql)).ids
