"""Which rows of a clinical table count: those with an id, and in an export of the GDC those of the primary disease."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.ingest.labels.keys import CohortIds
from tilebank.ingest.tables.read import PATIENT_COLUMNS, SLIDE_COLUMNS, Table
from tilebank.ingest.tables.rewritten_ids import NumberIds
from tilebank.names import PARTS, identifier, tcga_patient
from tilebank.output.progress import log
from tilebank.store.snapshot import Snapshot

_IS_PRIMARY = ("diagnoses.diagnosis_is_primary_disease", "diagnosis_is_primary_disease")
_CLASSIFICATION = ("diagnoses.classification_of_tumor", "classification_of_tumor")
_OF_A_DIAGNOSIS = (
    *("diagnoses", "treatment", "ajcc_", "figo_", "ann_arbor_", "gleason_", "tumor_", "age_at_diagnosis", "morphology"),
    *("primary_diagnosis", "year_of_diagnosis", "days_to_diagnosis", "icd_10_", "site_of_resection", "tissue_or_organ"),
)
_OTHER, _UNMARKED, _PRIMARY = range(3)
_FLAGS = dict.fromkeys(("true", "yes", "1"), _PRIMARY) | dict.fromkeys(("false", "no", "0"), _OTHER)
# A metastasis or a recurrence stays unmarked: it may be the tumour that was studied.
_KINDS = {"primary": _PRIMARY} | dict.fromkeys(("prior primary", "synchronous primary", "subsequent primary"), _OTHER)


def filter_rows(table: Table, kept: pl.Series) -> Table:
    """The table with the rows where `kept` is true."""
    if kept.all():
        return table
    return replace(table, frame=table.frame.filter(kept), rows=pl.Series(table.rows).filter(kept).to_list())


def stack_splits(table: Table, slides: Collection[str], patients: Collection[str]) -> Table:
    """Turn lists of ids side by side into one label, `split`. CLAM lists slides so, and MCAT patients.

    `slides` and `patients` are the stored ids, which tell whose lists they are.
    """
    lists = [name for name in map(table.find, PARTS) if name]
    if len(lists) < 2 or table.find(*PATIENT_COLUMNS, *SLIDE_COLUMNS):
        return table
    stacked = table.frame.select(*lists, row=pl.Series(table.rows)).unpivot(lists, index="row").drop_nulls()
    entries = set(stacked["value"])
    if 2 * len(entries) <= len(stacked) or entries <= {"True", "False"}:  # flags or findings, not ids
        return table

    def hits(known: Collection[str]) -> int:
        return len(entries.intersection(known)) + len(NumberIds(known).match(entries)[0])

    are_barcodes = all(tcga_patient(entry) == entry for entry in entries)
    key = "patient_id" if are_barcodes or hits(patients) > hits(slides) else "slide_id"
    frame = stacked.select(pl.col("value").alias(key), split="variable")
    return Table(table.name, frame, stacked["row"].to_list())


def usable_rows(table: Table, keyed_by: Mapping[str, str], ids: CohortIds, snapshot: Snapshot, cohort: str) -> Table:
    """The table without the rows that have no id, and without those of forgotten patients."""
    usable = table.frame.select(pl.any_horizontal(table.frame[c].is_not_null() for c in keyed_by.values())).to_series()
    if blank := [row for row, ok in zip(table.rows, usable, strict=True) if not ok]:
        log.warning(f"Left out for an empty {' and '.join(keyed_by.values())}: row {listing(blank, 10)}.")

    def is_forgotten(level: str, key: str) -> bool:
        patient, slide = (key, None) if level == "patient" else (tcga_patient(key), key)
        return snapshot.is_forgotten(cohort, patient_id=patient, slide_id=slide)

    if snapshot.forgotten:
        for level, column in keyed_by.items():
            rows = ids.keys(table.frame[column], level)
            meant = ([name for key in row for name in ids.spellings(key, level)] for row in rows)
            usable &= pl.Series([not any(is_forgotten(level, name) for name in names) for names in meant])
    if gone := len(usable) - len(blank) - int(usable.sum()):
        log.warning(f"Skipped {count(gone, 'row')} of forgotten patients.")
    if not usable.any():
        raise InputError(f"{table.name} has no row left to load. Check its {listing(keyed_by.values())}.")
    return filter_rows(table, usable)


def primary_disease(table: Table, ids: Sequence[str], asked: Collection[str]) -> Table:
    """The table without the rows that the GDC adds for earlier cancers, recurrences and metastases.

    A patient with no row marked as primary keeps the unmarked ones. One who has only rows of other tumours keeps what
    these say of the patient. Nothing is left out if the user's own condition reads the marks: `asked` has its words.
    """
    flag = table.find(*_IS_PRIMARY)
    kind = table.find(*_CLASSIFICATION)
    marks = [column for column in (flag, kind) if column]
    if not marks or any(identifier(column) in asked for column in marks):
        return table
    flags, kinds = (table.text(c).str.to_lowercase().to_list() if c else [None] * len(table.rows) for c in (flag, kind))
    rank = [_FLAGS.get(f or "", _KINDS.get(k or "", _UNMARKED)) for f, k in zip(flags, kinds, strict=True)]
    patient = table.frame[ids[0]]
    ranks = pl.DataFrame({"id": patient, "rank": rank}).with_columns(best=pl.max("rank").over("id"))
    kept = ranks["rank"] == ranks["best"]
    others = ranks["best"] == _OTHER
    if left := len(kept) - int(kept.sum()):
        log.info(
            f"Reading the primary disease, as {marks[0]} marks it: {count(left, 'row')} of other tumours left out. "
            f"To choose other rows, name {identifier(marks[0])} in --where."
        )
    if others.any():
        named = patient.filter(others).unique(maintain_order=True)
        log.warning(
            f"No primary disease is listed for {count(len(named), 'patient')} ({listing(named)}). "
            "They are loaded without the diagnoses of their other tumours."
        )
        columns = [c for c in table.frame.columns if c.lower().startswith(_OF_A_DIAGNOSIS) and c not in {*marks, *ids}]
        table = replace(table, frame=table.frame.with_columns(table.frame[c].set(others, None) for c in columns))
    return filter_rows(table, kept)
