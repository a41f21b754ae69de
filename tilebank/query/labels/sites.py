"""The column `site`: a TCGA barcode's tissue source site, where no label of that name has a value. Never stored."""

import re
from weakref import WeakKeyDictionary

import polars as pl

from tilebank.names import TCGA_SITE
from tilebank.query.labels.sample_kinds import BuiltIn, LabelSource
from tilebank.store.records import Column, Slide
from tilebank.store.snapshot import Snapshot

SITE = "site"
SITE_LABELS = (SITE, "scanner", "centre", "center", "hospital", "institution", "tissue_source_site")

_PATIENT = ["cohort", "patient_id"]
_OF_THE_BODY = re.compile(
    r"\b(left|right|upper|lower|lobe|colon|rect(um|al)|ca?ecum|sigmoid|lung|bronchus|breast|kidney|brain|skin|liver"
    r"|stomach|o?esophagus|pancreas|bladder|prostate|ovary|uterus|cervix|thyroid|lymph|primary|metasta\w+)\b",
    re.IGNORECASE,
)

_known: WeakKeyDictionary[Snapshot, pl.DataFrame] = WeakKeyDictionary()


def source_sites(snapshot: Snapshot) -> pl.DataFrame:
    """The ids and `source` site of each slide whose patient has a TCGA barcode, in their own id or in a slide's."""
    if snapshot not in _known:
        of_patient, of_slide = (pl.col(name).str.extract(TCGA_SITE) for name in ("patient_id", "slide_id"))
        slides = snapshot.table(Slide).select(*_PATIENT, "slide_id", source=pl.coalesce(of_patient, of_slide))
        slides = slides.with_columns(pl.col("source").str.to_uppercase().min().over(_PATIENT))
        _known[snapshot] = slides.drop_nulls("source")
    return _known[snapshot]


def site_columns(snapshot: Snapshot, labels: list[Column]) -> list[Column]:
    """A `site` column for each cohort with barcodes and no such label. A name has one level in a store."""
    namesakes = [column for column in labels if column.name == SITE]
    level = namesakes[-1].level if namesakes else "patient"
    if SITE in snapshot.models or level == "tile":
        return []
    cohorts = set(source_sites(snapshot)["cohort"].unique()) - {column.cohort for column in namesakes}
    return [BuiltIn(cohort, SITE, level) for cohort in sorted(cohorts)]


def of_another_kind(rows: pl.DataFrame) -> set[str]:
    """The cohorts whose `site` is not where tissue came from: it names parts of the body, or divides a `source`."""
    rows = rows.select("cohort", "source", SITE).filter(pl.col(SITE) != pl.col("source")).unique()
    divides = rows.filter(pl.len().over("cohort", "source") > 1)
    anatomical = {cohort for cohort, _, value in rows.rows() if _OF_THE_BODY.search(value.replace("_", " "))}
    return {*divides["cohort"], *anatomical}


def from_barcodes(snapshot: Snapshot, catalog: LabelSource, stored: pl.DataFrame) -> pl.DataFrame:
    """The sites that barcodes add to the `stored` labels. They fill no gap in a label of another kind."""
    key = ["cohort", f"{catalog.levels[SITE]}_id"]
    derived = {column.cohort for column in catalog.columns if column.name == SITE and column.expression}
    rows = source_sites(snapshot).filter(pl.col("cohort").is_in({*catalog.cohorts} - derived))
    rows = rows.select(*key, "source").unique(maintain_order=True).join(stored.select(*key, SITE), on=key, how="left")
    gaps = rows.filter(pl.col(SITE).is_null(), ~pl.col("cohort").is_in(of_another_kind(rows)))
    return gaps.select(*key, pl.col("source").alias(SITE))
