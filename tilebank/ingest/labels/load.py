"""Loading a clinical or slide table into a cohort."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.ingest.labels.condition import Condition
from tilebank.ingest.labels.keys import CohortIds, id_columns
from tilebank.ingest.labels.levels import RowsById, report_rows
from tilebank.ingest.labels.merge import LabelMerge
from tilebank.ingest.labels.rows import filter_rows, primary_disease, stack_splits, usable_rows
from tilebank.ingest.labels.summary import summarise
from tilebank.ingest.labels.values import Values, label_columns, label_name, label_names, label_values
from tilebank.ingest.options import LabelOptions
from tilebank.ingest.tables.read import Table, read_table
from tilebank.ingest.tables.slide_table import slide_patients
from tilebank.names import as_list, cohort_name, tcga_patient
from tilebank.options import takes
from tilebank.output.progress import log
from tilebank.store.bank import Bank
from tilebank.store.checks import check_cohort_name
from tilebank.store.maintain.editing import reassignment
from tilebank.store.records import Event, Slide, SlideLabels
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import other_patient


@takes(LabelOptions)
def add_labels(bank: Bank, options: LabelOptions) -> pl.DataFrame:
    """Load a file or a polars or pandas frame as labels, and return a row about each label.

    Its values replace what the patients or slides in it had in those columns. An empty cell changes nothing, unless
    `clear` is set. `where` is a SQL condition on the table's rows, and `dates` the order of their dates: dmy, mdy or
    ymd. `missing` adds words for a missing value, and `keep` takes some off the list. With `ahead`, the table loads
    even if it names none of the cohort's slides so far.
    """
    cohort = cohort_name(options.cohort)
    level = options.level
    where = None if options.where is None else Condition(options.where)
    bank.require_writable()
    check_cohort_name(cohort)
    snapshot = bank.refresh()
    ids = CohortIds(snapshot.find(Slide, cohort=cohort))
    table = stack_splits(read_table(options.table, sheet=options.sheet), ids.known["slide"], ids.known["patient"])
    table = replace(table, missing=as_list(options.missing), keep=as_list(options.keep))
    keyed_by = id_columns(table, ids, options.id_column, level)
    if options.id_column and not level:
        level = next(level for level, column in keyed_by.items() if column == table.require(options.id_column))
    table = usable_rows(ids.restored(table, keyed_by), keyed_by, ids, snapshot, cohort)
    table = primary_disease(table, list(keyed_by.values()), where.words if where else ())
    names = label_names(table, keyed_by.values(), as_list(options.columns), snapshot.models)
    values = label_values(table, names, options.dates)
    if where:
        kept = _rows_meeting(where, table, keyed_by, ids, values, cohort, snapshot.models, options.dates)
        places = kept.arg_true().to_list()
        table = filter_rows(table, kept)
        values = {name: [cells[at] for at in places] for name, cells in values.items()}

    assigned = _assignments(table, keyed_by, ids)
    ids = CohortIds([replace(s, patient_id=assigned[s.slide_id]) if s.slide_id in assigned else s for s in ids.slides])
    keys = {at: ids.keys(table.frame[column], at) for at, column in keyed_by.items()}
    if ids.slides and not sum(ids.report(table, keyed_by[at], at, keys[at]) for at in keys) and not options.ahead:
        raise ids.no_match(table, cohort, *next(iter(keyed_by.items())))
    if empty := [name for name, cells in values.items() if not any(cells)]:
        log.info(f"{count(len(empty), 'column')} without any value: {listing(empty, 3)}.")
    values = {name: cells for name, cells in values.items() if any(cells)}
    rows = {at: RowsById(at, own) for at, own in keys.items() if level in (None, at)}
    barcodes = ids.barcodes(table.frame[keyed_by["slide"]]) if "slide" in keys else {}

    merge = LabelMerge(snapshot, cohort, values, rows, options.clear)
    report_rows(merge.columns, table.rows, could_be_slides="slide" in keys)
    if not merge.labels and len(keyed_by) == 1:
        raise InputError(f"{table.name} has no label to load beside {listing(keyed_by.values())}. Correct the table.")

    def change(snapshot: Snapshot) -> Iterator[Event]:
        nonlocal merge
        if snapshot.events is not merge.snapshot.events:
            merge = LabelMerge(snapshot, cohort, values, rows, options.clear)
        for slide in snapshot.find(Slide, cohort=cohort, slide_id=assigned.keys()):
            if not slide.patient_guessed and slide.patient_id not in (slide.slide_id, assigned[slide.slide_id]):
                raise other_patient(slide, assigned[slide.slide_id])
        yield from reassignment(snapshot, cohort, assigned)
        owners = _owners(table, keyed_by, keys["slide"], snapshot, cohort) if "slide" in keys else {}
        owners |= {barcode: slide.patient_id for barcode, slide in barcodes.items()}
        yield from merge.events(owners, {barcode: slide.slide_id for barcode, slide in barcodes.items()})

    if not bank.started:
        log.warning(f"Starting a new store at {bank.location}. The labels wait there for their slides.")
    elif not ids.slides:
        others = listing(sorted(snapshot.origins.keys() - {cohort}))
        log.warning(f"Cohort {cohort} has no slides yet, so its labels will wait for them. Other cohorts: {others}.")
    if not bank.commit(change, f"labels into {cohort}"):
        log.info("Nothing changed.")
    merge.report()
    return summarise(merge.labels, {name: _read_as_missing(table, names[name], values[name]) for name in merge.labels})


def _read_as_missing(table: Table, column: str, values: Values) -> Counter[str]:
    """Count the words in a column that were read as missing values."""
    if None not in values:
        return Counter()
    return Counter(
        cell for cell, value in zip(table.frame[column].to_list(), values, strict=True) if cell and not value
    )


def _rows_meeting(
    where: Condition,
    table: Table,
    keyed_by: Mapping[str, str],
    ids: CohortIds,
    loaded: Mapping[str, Values],
    cohort: str,
    models: Collection[str],
    dates: str | None,
) -> pl.Series:
    """For each row, whether it meets the condition. That may read any column, under the name that it would have."""
    every = {column: label_name(column, models) for column in label_columns(table.frame.columns, keyed_by.values())}
    further = [column for column, name in every.items() if name in where.words and name not in loaded]
    values = {name: cells for name, cells in loaded.items() if name in where.words}
    if further:
        values |= label_values(table, label_names(table, (), further, models), dates)
    fixed: dict[str, Any] = {"cohort": [cohort] * len(table.rows)}
    for level, column in keyed_by.items():
        fixed[f"{level}_id"] = [row[0] if row else None for row in ids.keys(table.frame[column], level)]
        if (name := label_name(column, ())) not in values and name in where.words:
            fixed[name] = table.frame[column]
    id_frame, label_frame = (pl.DataFrame(each, dict.fromkeys(each, pl.String)) for each in (fixed, values))
    kept = where.holds(id_frame, label_frame, list(every.values()))
    if not kept.any():
        raise InputError(f"None of the {count(len(kept), 'row')} of {table.name} meets the condition. Check --where.")
    log.info(f"The condition keeps {kept.sum():,} of {count(len(kept), 'row')}.")
    return kept


def _assignments(table: Table, keyed_by: Mapping[str, str], ids: CohortIds) -> dict[str, str]:
    """The patient of each stored slide, where the table has a column of each."""
    if len(keyed_by) < 2:
        return {}
    given = slide_patients(table, keyed_by["slide"], keyed_by["patient"])
    stored = ids.resolve(table.frame[keyed_by["slide"]], "slide")
    return {slide_id: patient for entry, patient in given.items() for slide_id in stored.get(entry, ())}


def _owners(
    table: Table, keyed_by: Mapping[str, str], slide_ids: list[list[str]], snapshot: Snapshot, cohort: str
) -> dict[str, str]:
    """The patients of slides that are not stored yet: for when they arrive, and so that `forget` finds their labels."""
    stored = set(snapshot.table(Slide).filter(cohort=cohort)["slide_id"])
    earlier = dict(snapshot.table(SlideLabels).filter(cohort=cohort)["slide_id", "patient_id"].rows())
    patients = table.frame[keyed_by["patient"]] if "patient" in keyed_by else [None] * len(table.rows)
    given = {key: patient for row, patient in zip(slide_ids, patients, strict=True) if patient for key in row}
    owners = {key: given.get(key) or earlier.get(key) or tcga_patient(key) for row in slide_ids for key in row}
    return {key: patient for key, patient in owners.items() if patient and key not in stored}
