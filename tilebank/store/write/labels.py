"""Merging label values into what a cohort has."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tilebank.errors import ConflictError, listing
from tilebank.names import NUMBER, without_uuid
from tilebank.store.records import Column, Deleted, Event, PatientLabels, Slide, SlideLabels
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import Draft

Rows = Mapping[str, Mapping[str, str | None]]

RECORDS: dict[str, Any] = {"patient": PatientLabels, "slide": SlideLabels}
_NUMBER = re.compile(NUMBER)


def merge_labels(
    snapshot: Snapshot,
    cohort: str,
    level: str,
    names: Collection[str],
    rows: Rows,
    overwritten: Counter[str],
    owners: Mapping[str, str] | None = None,
    of_slides: Collection[str] = (),
) -> Iterator[Event]:
    """Give each id in `rows` its values in the columns `names`, clearing those that it lacks.

    `overwritten` counts, by column, the earlier values that change. `owners` names the patients of slides that are
    not stored yet, for when they arrive and so that `forget` finds their labels. A label that is given at both levels
    is a slide label, as are those in `of_slides`: a slide without a value of its own then has its patient's.
    """
    kind = RECORDS[level]
    stored = {record.key[1]: record for record in snapshot.find(kind, cohort=cohort)}
    barcodes = {barcode for key in rows if (barcode := without_uuid(key)) != key}  # they repeat their slide's values
    if level == "slide":
        rows = {**rows, **_outdated(snapshot, cohort, stored, rows, barcodes)}
    for key, cells in rows.items():
        old = stored.get(key) or kind(cohort, key, {})
        merged = old.values | {name: cells.get(name) for name in names}
        values = {name: value for name, value in merged.items() if value is not None}
        owner = {"patient_id": owners[key]} if owners and key in owners else {}
        if (new := replace(old, values=values, **owner)) != old:
            stored[key] = new
            if key not in barcodes:
                overwritten.update(name for name, value in old.values.items() if values.get(name) != value)
            yield new if values or owner else Deleted(old)
    columns = {column.name: column for column in snapshot.find(Column, cohort=cohort)}
    other_level = snapshot.find(RECORDS["patient" if level == "slide" else "slide"], cohort=cohort) if names else []
    records = (*stored.values(), *other_level)
    texts = {name for record in records for name, value in record.values.items() if not _NUMBER.match(value)}
    for name in names:
        held = columns.get(name)
        if held and (held.expression or held.level == "tile"):
            role = "derived" if held.expression else held.level
            raise ConflictError(
                f"{name} is already a {role} label of {cohort}. Use another name, or remove that label."
            )
        is_slides = name in of_slides or (held and held.level == "slide")
        column = Column(cohort, name, "slide" if is_slides else level, numeric=name not in texts)
        if column != held:
            if held and held.level != column.level:
                _require_movable(held, columns.values())
            yield column


def to_slide_level(snapshot: Snapshot, names: Collection[str], but_in: str) -> Iterator[Column]:
    """Make these slide labels in the other cohorts too, since a name has one level in a store. No value changes."""
    columns = snapshot.find(Column) if names else []
    wanted = set(names)
    for column in columns:
        if column.name in wanted and column.cohort != but_in:
            _require_movable(column, columns)
            yield replace(column, level="slide")


def _require_movable(column: Column, columns: Collection[Column]) -> None:
    """Refuse to make a patient label a slide label if a derived label of patients reads it."""
    derived = (c for c in columns if c.expression and c.cohort == column.cohort and c.level == "patient")
    if users := [c.name for c in derived if c == column or column.name in inputs(c)]:
        raise ConflictError(
            f"{column.name} is already a patient label of {column.cohort}, and the table gives it by slide. "
            f"Use another name, or drop {listing(users)} with `tilebank derive` and derive it again afterwards."
        )


def _outdated(
    snapshot: Snapshot, cohort: str, stored: Mapping[str, SlideLabels], rows: Rows, barcodes: set[str]
) -> Rows:
    """The rows of barcodes, without what `rows` corrects for one of their scans: a later scan must not inherit that."""
    waiting = {barcode: stored[barcode].values for barcode in (barcodes & stored.keys()) - rows.keys()}
    for slide in snapshot.find(Slide, cohort=cohort, slide_id=waiting.keys()):
        del waiting[slide.slide_id]
    for key in rows.keys() & stored.keys():
        if (barcode := without_uuid(key)) in waiting:
            waiting[barcode] = {
                n: v for n, v in waiting[barcode].items() if rows[key].get(n) == stored[key].values.get(n)
            }
    return waiting


def inputs(column: Column) -> set[str]:
    """Every word of a derived label's SQL but for functions, and so every column that it could read."""
    return set(re.findall(r"\b\w+\b(?!\s*\()", (column.expression or "").lower()))


def with_dependents(keys: set[tuple[str, ...]], columns: Collection[Column]) -> set[tuple[str, ...]]:
    """The keys of some labels, and of those among `columns` that are derived from them, however indirectly."""
    more = {c.key for c in columns if not keys.isdisjoint((c.cohort, word) for word in inputs(c))}
    return keys if more <= keys else with_dependents(keys | more, columns)


def arriving(draft: Draft, slide: Slide) -> Slide:
    """Give a new slide what tables said beforehand: its patient, and labels under its barcode without the UUID.

    The barcode keeps them, since another scan may have it too.
    """
    if draft.get(Slide, *slide.key):
        return slide
    labels = draft.get(SlideLabels, *slide.key) or SlideLabels(slide.cohort, slide.slide_id, {})
    barcode = (slide.cohort, without_uuid(slide.slide_id))
    if (waiting := draft.get(SlideLabels, *barcode)) and not draft.get(Slide, *barcode):
        labels = replace(labels, values=waiting.values | labels.values)
        labels = replace(labels, patient_id=labels.patient_id or waiting.patient_id)
        draft.put(labels)
    if slide.patient_guessed and labels.patient_id and labels.patient_id != slide.patient_id:
        return replace(slide, patient_id=labels.patient_id, patient_guessed=False)
    return slide
