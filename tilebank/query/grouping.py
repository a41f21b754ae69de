"""The patients whom a label, such as a site, keeps together in folds."""

import polars as pl

from tilebank.errors import QueryError, count, listing
from tilebank.output.progress import log
from tilebank.query.labels.catalog import IDS, PATIENT, Catalog
from tilebank.query.labels.sites import SITE, SITE_LABELS, of_another_kind, source_sites


def without_site(catalog: Catalog, ids: pl.DataFrame, label: str) -> pl.DataFrame:
    """The patients whose site is unknown, in cohorts that tell sites. They could be of any, so no fold is safe."""
    if label not in SITE_LABELS:
        return ids.select(PATIENT).clear()
    rows = catalog.of_slides(catalog.all_slides.select(IDS), [label], text=True)
    unknown = rows.filter(pl.col(label).count().over(PATIENT) == 0, pl.col(label).count().over("cohort") > 0)
    return unknown.join(ids, on=IDS, how="semi", maintain_order="left").select(PATIENT).unique(maintain_order=True)


def label_links(catalog: Catalog, rows: pl.DataFrame, label: str) -> list[pl.DataFrame]:
    """The links that a label makes among these slides, which have its values."""
    links = [rows.select(*PATIENT, link=label)]
    if label not in SITE_LABELS:
        return links
    if len(unknown := without_site(catalog, rows, label)):
        raise QueryError(
            f"{label} is unknown for {count(len(unknown), 'patient')} ({listing(unknown['patient_id'])}), who could be "
            f"of a site on the other side. Give them one, or leave them out with the condition `{label} is not null`."
        )
    links.append(_in_cohorts_without(rows, label).select(*PATIENT, link="cohort"))
    if label == SITE:  # those whom only a barcode places stay with the others of that source, whatever these are called
        rows = rows.join(source_sites(catalog.snapshot), on=IDS)
        by_barcode = (pl.col(SITE).cast(pl.String) == pl.col("source")).any().over("source")
        rows = rows.filter(~pl.col("cohort").is_in(of_another_kind(rows.cast({SITE: pl.String}))))
        links.append(rows.filter(by_barcode).select(*PATIENT, link="source"))
    return links


def describe(catalog: Catalog, ids: pl.DataFrame, label: str) -> None:
    """Say where grouping by a label does not do just what its name says."""
    rows = catalog.of_slides(ids, [label], text=True)
    if label not in SITE_LABELS:
        if alone := rows.filter(pl.col(label).count().over(PATIENT) == 0).n_unique(PATIENT):
            log.warning(f"{label} is unknown for {count(alone, 'patient')}. Each is a group of their own.")
    elif cohorts := sorted(set(_in_cohorts_without(rows, label)["cohort"])):
        log.warning(f"Cohort {listing(cohorts)} has no {label}. Each such cohort is kept together, as one {label}.")
    if label == SITE and (cohorts := sorted(of_another_kind(rows.join(source_sites(catalog.snapshot), on=IDS)))):
        log.warning(
            f"The label {SITE} of cohort {listing(cohorts)} is not the source site of its barcodes, so hospitals may "
            "be on both sides. To hold those out, derive a label from `substr(patient_id, 6, 2)` and group by it."
        )


def _in_cohorts_without(rows: pl.DataFrame, label: str) -> pl.DataFrame:
    return rows.filter(pl.col(label).count().over("cohort") == 0)
