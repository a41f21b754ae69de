"""Each sample's site, by every label that tells one."""

import polars as pl

from tilebank.names import identifier
from tilebank.query.cohort import Cohort
from tilebank.query.labels.catalog import IDS, PATIENT, SLIDE
from tilebank.query.labels.sites import SITE, SITE_LABELS, of_another_kind, source_sites

SOURCE = "TCGA source site"  # where the label `site` means something else


def of_slides(cohort: Cohort, predicted: str, group: str | None) -> pl.DataFrame:
    """The slides' ids, and a column of text for each label of sites but the one that is `predicted`."""
    known = {*cohort.catalog.names("patient"), *cohort.catalog.names("slide")} - {identifier(predicted)}
    names = [name for name in dict.fromkeys([*SITE_LABELS, identifier(group or SITE)]) if name in known]
    rows = cohort.labels(*names, text=True).select(*IDS, *(name for name in names if name not in IDS)).cast(pl.String)
    if SITE in names:
        sources = rows.select(*IDS, SITE).join(source_sites(cohort.snapshot), on=IDS)
        if of_another_kind(sources):
            rows = rows.join(sources.select(*IDS, pl.col("source").alias(SOURCE)), IDS, "left", maintain_order="left")
    return rows.select(column for column in rows if column.count())


def of_samples(slides: pl.DataFrame, samples: pl.DataFrame) -> pl.DataFrame:
    """The same columns, with a row for each sample. A patient whose slides differ has the mix for a site."""
    key, names = SLIDE if "slide_id" in samples else PATIENT, slides.drop(IDS).columns
    mixed = slides.group_by(key).agg(pl.col(names).drop_nulls().unique().sort().str.join(" + ").replace("", None))
    return samples.select(key).join(mixed, on=key, how="left", maintain_order="left").select(names)
