"""Loading a clinical or slide table into a cohort."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from tilebank.errors import InputError, UsageError, count, listing
from tilebank.ingest.label_keys import LEVELS, Ids, id_columns
from tilebank.ingest.label_summary import summarise
from tilebank.ingest.slide_table import slide_patients
from tilebank.ingest.tables import Table, read_table
from tilebank.names import RESERVED, identifier, tcga_patient
from tilebank.progress import log
from tilebank.store.bank import Bank
from tilebank.store.draft import other_patient
from tilebank.store.editing import reassignment
from tilebank.store.guards import check_cohort_name
from tilebank.store.labels import merge_labels
from tilebank.store.records import Column, Event, Slide, SlideLabels
from tilebank.store.snapshot import Snapshot

# Label names cannot hold a space, so these cannot clash with one.
KEY, ROW = " key", " row"


def add_labels(
    bank: Bank,
    table: Any,
    *,
    cohort: str,
    id_column: str | None = None,
    level: str | None = None,
    columns: Sequence[str] = (),
    missing: Collection[str] = (),
    keep: Collection[str] = (),
    sheet: str | None = None,
    ahead: bool = False,
) -> pl.DataFrame:
    """Load a file or a polars or pandas frame as labels, and return a row about each label.

    Its cells replace what the patients or slides in it had in those columns; an empty cell clears the value.
    `missing` adds words for a missing value, and `keep` takes some off the list. With `ahead`, the table loads even
    if it names none of the cohort's slides so far.
    """
    bank.require_writable()
    check_cohort_name(cohort)
    if level not in (None, *LEVELS):
        raise UsageError(f"level must be patient or slide, not {level!r}.")
    snapshot = bank.refresh()
    table = replace(_stack_splits(read_table(table, sheet=sheet)), missing=_words(missing), keep=_words(keep))
    ids = Ids(snapshot.find(Slide, cohort=cohort))
    keyed_by = id_columns(table, ids, id_column, level)
    if id_column and not level:
        level = next(level for level, column in keyed_by.items() if column == table.require(id_column))
    table = _usable_rows(table, keyed_by, ids, snapshot, cohort)
    assigned = _assignments(table, keyed_by, ids)
    ids = Ids([replace(s, patient_id=assigned.get(s.slide_id, s.patient_id)) for s in ids.slides])
    keys = {at: ids.keys(table.frame[column], at) for at, column in keyed_by.items()}
    if ids.slides and not sum(ids.report(table, keyed_by[at], at, keys[at]) for at in keys) and not ahead:
        raise ids.no_match(table, cohort, *next(iter(keyed_by.items())))

    names = _label_names(table, keyed_by.values(), columns, snapshot)
    values = pl.DataFrame([table.values(column).alias(name) for name, column in names.items()])
    held = {column.name: column.level for column in snapshot.find(Column)}
    labels = _agreed(table, values, {at: rows for at, rows in keys.items() if level in (None, at)}, held)
    if not any(frame.width > 1 for frame in labels.values()) and len(keyed_by) == 1:
        raise InputError(f"{table.name} has no label to load beside {listing(keyed_by.values())}. Correct the table.")
    barcodes = ids.barcodes(table.frame[keyed_by["slide"]]) if "slide" in keys else {}
    overwritten: Counter[str] = Counter()

    def change(snapshot: Snapshot) -> Iterator[Event]:
        overwritten.clear()
        for slide in snapshot.find(Slide, cohort=cohort, slide_id=assigned.keys()):
            if not slide.patient_guessed and slide.patient_id not in (slide.slide_id, assigned[slide.slide_id]):
                raise other_patient(slide, assigned[slide.slide_id])
        yield from reassignment(snapshot, cohort, assigned)
        for level in (level for level in LEVELS if level in keys):
            frame, owners = labels.get(level, pl.DataFrame()), {}
            rows = frame.rows_by_key(KEY, named=True, unique=True) if frame.width > 1 else {}
            if level == "slide":
                owners = _owners(table, keyed_by, keys[level], snapshot, cohort)
                owners |= {barcode: slide.patient_id for barcode, slide in barcodes.items()}
                rows |= {barcode: rows.get(slide.slide_id, {}) for barcode, slide in barcodes.items()}
            rows = {key: {} for key in owners} | rows
            yield from merge_labels(snapshot, cohort, level, frame.columns[1:], rows, overwritten, owners)

    if not bank.started:
        log.warning(f"Starting a new store at {bank.location}. The labels wait there for their slides.")
    elif not ids.slides:
        others = listing(sorted(snapshot.origins.keys() - {cohort}))
        log.warning(f"Cohort {cohort} has no slides yet, so its labels will wait for them. Other cohorts: {others}.")
    if not bank.commit(change, f"labels into {cohort}"):
        log.info("Nothing changed.")
    elif overwritten:
        tally = listing(f"{name} ({number})" for name, number in overwritten.most_common())
        log.warning(f"Changed or cleared earlier values of {tally}. Version {snapshot.version} still has them.")
    return summarise(labels, table, names)


def _words(words: Collection[str]) -> Collection[str]:
    return [words] if isinstance(words, str) else words


def _stack_splits(table: Table) -> Table:
    """CLAM saves a split as three lists of slides side by side. That is one label, `split`."""
    lists = [column for column in table.frame.columns if column != "column_1"]
    if sorted(lists) != ["test", "train", "val"] or table.frame["train"].is_in(["True", "False"]).all():
        return table
    stacked = table.frame.with_columns(row=pl.Series(table.rows)).unpivot(lists, index="row").drop_nulls()
    return Table(table.name, stacked.select(slide_id="value", split="variable"), stacked["row"].to_list())


def _usable_rows(table: Table, keyed_by: Mapping[str, str], ids: Ids, snapshot: Snapshot, cohort: str) -> Table:
    """Without the rows that have no id, and those of forgotten patients."""
    usable = table.frame.select(pl.any_horizontal(table.frame[c].is_not_null() for c in keyed_by.values())).to_series()
    if blank := [row for row, ok in zip(table.rows, usable, strict=True) if not ok]:
        log.warning(f"Left out for an empty {' and '.join(keyed_by.values())}: row {listing(blank, 10)}.")

    def is_forgotten(level: str, key: str) -> bool:
        patient, slide = (key, None) if level == "patient" else (tcga_patient(key), key)
        return snapshot.is_forgotten(cohort, patient_id=patient, slide_id=slide)

    for level, column in keyed_by.items() if snapshot.forgotten else ():
        usable &= pl.Series(
            [not any(is_forgotten(level, k) for k in row) for row in ids.keys(table.frame[column], level)]
        )
    if gone := len(usable) - len(blank) - int(usable.sum()):
        log.warning(f"Skipped {count(gone, 'row')} of forgotten patients.")
    if not usable.any():
        raise InputError(f"{table.name} has no row left to load. Check its {listing(keyed_by.values())}.")
    return replace(table, frame=table.frame.filter(usable), rows=pl.Series(table.rows).filter(usable).to_list())


def _assignments(table: Table, keyed_by: Mapping[str, str], ids: Ids) -> dict[str, str]:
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
    earlier = {labels.slide_id: labels.patient_id for labels in snapshot.find(SlideLabels, cohort=cohort)}
    patients = table.frame[keyed_by["patient"]] if "patient" in keyed_by else [None] * len(table.rows)
    given = {key: patient for row, patient in zip(slide_ids, patients, strict=True) if patient for key in row}
    owners = {key: given.get(key) or earlier.get(key) or tcga_patient(key) for row in slide_ids for key in row}
    return {key: patient for key, patient in owners.items() if patient and key not in stored}


def _label_names(table: Table, ids: Collection[str], chosen: Sequence[str], snapshot: Snapshot) -> dict[str, str]:
    """The table's column behind each SQL name."""
    columns = [table.require(column) for column in _words(chosen)] or table.frame.columns
    names: dict[str, str] = {}
    for column in columns:
        if column in ids or column == "column_1" or not any(map(str.isalnum, column)):  # the last two number the rows
            continue
        name = identifier(column)
        if name in RESERVED or name in snapshot.models:
            log.warning(f"{column} is loaded as {name}_label, since {name} is already a column.")
            name += "_label"
        if names.setdefault(name, column) != column:
            raise InputError(
                f"The columns {names[name]!r} and {column!r} of {table.name} would both be the label {name}. "
                "Rename one, or choose columns with --column."
            )
    return names


def _agreed(
    table: Table, values: pl.DataFrame, keys: Mapping[str, list[list[str]]], held: Mapping[str, str]
) -> dict[str, pl.DataFrame]:
    """A row per id at each level. A column is the patient's if their rows agree on it, or else the slide's."""
    waiting = [name for name in values.columns if values[name].is_not_null().any()]
    if empty := [name for name in values.columns if name not in waiting]:
        log.info(f"{count(len(empty), 'column')} without any value: {listing(empty, 3)}.")
    labels, disputes = {}, {}
    for level in (level for level in LEVELS if level in keys and waiting):
        frame = values.with_columns(pl.Series(KEY, keys[level], pl.List(pl.String)), pl.Series(ROW, table.rows))
        frame = frame.filter(pl.col(KEY).list.len() > 0).explode(KEY)
        here = [name for name in waiting if held.get(name) not in keys.keys() - {level}]
        distinct = frame.group_by(KEY, maintain_order=True).agg(pl.col(here).drop_nulls().n_unique())
        for name in here:
            if len(torn := distinct[KEY].filter(distinct[name] > 1)):
                rows = frame.filter(pl.col(KEY) == torn[0]).drop_nulls(name).unique(name, maintain_order=True)
                first = listing(f"{value!r} in row {row}" for value, row in rows.select(name, ROW).rows())
                disputes[name] = f"rows disagree for {count(len(torn), level)}; {torn[0]} has {first}"
        agreed = [name for name in here if distinct[name].le(1).all()]
        labels[level] = frame.group_by(KEY, maintain_order=True).agg(pl.col(agreed).drop_nulls().first())
        gaps = frame.group_by(KEY).agg(pl.col(agreed).n_unique())
        if patchy := [name for name in agreed if gaps[name].gt(1).any()]:
            log.warning(f"Given in only some rows of a {level}, and taken from those: {listing(patchy, 20)}.")
        waiting = [name for name in waiting if name not in agreed]
    for name in waiting:
        log.warning(f"{name} is not loaded: {disputes[name]}.")
    return labels
