"""Which columns of a clinical table hold ids, and which of the cohort's patients and slides they name."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.ingest.options import LEVELS
from tilebank.ingest.tables.read import PATIENT_COLUMNS, SLIDE_COLUMNS, Table
from tilebank.ingest.tables.rewritten_ids import NumberIds, restore_ids
from tilebank.ingest.tables.slide_table import SlideNames, patient_column, slide_name
from tilebank.names import NUMBER, without_uuid
from tilebank.output.progress import log
from tilebank.store.records import Slide

_SURELY_SLIDES = ("filename", "slide_id", "slide_name")  # `path` or `slide` may be a finding


class CohortIds:
    """The ids that a cohort holds at each level."""

    def __init__(self, slides: Sequence[Slide]) -> None:
        self.slides = slides
        self.known = {"patient": {s.patient_id for s in slides}, "slide": {s.slide_id for s in slides}}

    @cached_property
    def _numbers(self) -> dict[str, NumberIds]:
        return {level: NumberIds(known) for level, known in self.known.items()}

    def hits(self, entries: pl.Series, level: str) -> int:
        """How many different entries name a stored id, as they are or rewritten as numbers."""
        if not self.slides:
            return 0
        return len(self.resolve(entries, level).keys() | self._numbers[level].match(entries.to_list())[0].keys())

    def restored(self, table: Table, keyed_by: Mapping[str, str]) -> Table:
        """The table with the stored id for each that was rewritten as a number."""
        frame = table.frame
        known = dict(self.known)
        if len(keyed_by) == 2:  # a slide that stands for its own patient says nothing of how the table's are spelled
            alike = frame[keyed_by["slide"]].equals(frame[keyed_by["patient"]])
            known["patient"] = {s.patient_id for s in self.slides if alike or s.patient_id != s.slide_id}
        for level, column in keyed_by.items():
            if matched := restore_ids(frame[column].to_list(), known[level], f"{column} of {table.name}"):
                frame = frame.with_columns(frame[column].replace(matched))
        return replace(table, frame=frame)

    def spellings(self, key: str, level: str) -> list[str]:
        """An id, and if no stored one has it, what it may have been before it was rewritten as a number."""
        whole = re.fullmatch(r"([1-9]\d*)(\.0)?", key)
        if not whole or key in self.known[level]:
            return [key]
        return [key, whole[1], *(whole[1].zfill(width) for width in self._padded_widths[level])]

    @cached_property
    def _padded_widths(self) -> dict[str, set[int]]:
        return {at: {len(name) for name in known if re.fullmatch(r"0\d+", name)} for at, known in self.known.items()}

    def resolve(self, entries: pl.Series, level: str) -> dict[str, list[str]]:
        """The stored ids that each entry names. A barcode without its UUID may name several slides."""
        found: dict[str, list[str]] = {}
        if level == "patient":
            typed = set(entries)
            return {e: [p] for p in self.known[level] if (e := unicodedata.normalize("NFC", p)) in typed}
        names = SlideNames(entries.drop_nulls())
        for slide_id in sorted(self.known[level]):
            for entry in names.naming(slide_id):
                found.setdefault(entry, []).append(slide_id)
        return found

    def keys(self, entries: pl.Series, level: str) -> list[list[str]]:
        """For each row, the ids to store it under. An id that has no slide yet is kept for when it has."""
        found = self.resolve(entries, level)
        keys: list[list[str]] = []
        for entry in entries:
            if entry:
                keys.append(found.get(entry) or [entry if level == "patient" else slide_name(entry)])
            else:
                keys.append([])
        return keys

    def barcodes(self, entries: pl.Series) -> dict[str, Slide]:
        """A stored slide for each entry that lacks its UUID. Another scan with that barcode may be still to come."""
        by_id = {slide.slide_id: slide for slide in self.slides}
        found = self.resolve(entries, "slide")
        named = {slide_name(entry): by_id[slide_ids[0]] for entry, slide_ids in found.items()}
        return {
            name: slide for name, slide in named.items() if name not in by_id and name == without_uuid(slide.slide_id)
        }

    def no_match(self, table: Table, cohort: str, level: str, column: str) -> InputError:
        """The error for a table that names none of the cohort's patients or slides."""
        return InputError(
            f"{table.name} matches nothing in cohort {cohort}: its {column} has "
            f"{listing(table.frame[column].unique(maintain_order=True), 3)}, and the cohort's {level}s are "
            f"{listing(sorted(self.known[level]), 3)}. Load a slide table first, or name another column with "
            "--id-column; if the slides are still to come, add --ahead."
        )

    def report(self, table: Table, column: str, level: str, keys: Iterable[Iterable[str]]) -> int:
        """Say what matched and what did not, on both sides, and return how many did."""
        given = {key for row in keys for key in row}
        known = self.known[level]
        spare = sorted(given - known)
        unlisted = sorted(known - given)
        log.info(f"{column} matches {len(given & known):,} of the cohort's {count(len(known), level)}.")
        if spare:
            log.info(f"  Only in {table.name}: {count(len(spare), level)} ({listing(spare)}).")
        if unlisted:
            log.warning(f"  Only in the cohort: {count(len(unlisted), level)} ({listing(unlisted)}).")
        loose = {_loosely(key): key for key in unlisted}
        if near := [f"{key} and {loose[_loosely(key)]}" for key in spare if _loosely(key) in loose]:
            log.warning(f"  These differ only in case, punctuation or leading zeros: {listing(near, 3)}.")
        return len(given & known)


def _loosely(key: str) -> str:
    """An id without case, punctuation and leading zeros."""
    return re.sub(r"[\W_]|(?<!\d)0+", "", key.casefold())


def id_columns(table: Table, ids: CohortIds, id_column: str | None, level: str | None) -> dict[str, str]:
    """The id column of each level that the table has. One that has both also says whose each slide is."""

    def hits(column: str, level: str) -> int:
        return ids.hits(table.frame[column], level)

    def best(names: Collection[str], level: str) -> str | None:
        return max(filter(None, map(table.find, names)), key=lambda column: hits(column, level), default=None)

    patients = best(PATIENT_COLUMNS, "patient")
    slides = best(SLIDE_COLUMNS, "slide")
    if not (patients and hits(patients, "patient")):
        patients = patient_column(table)
    if slides and patients and not hits(slides, "slide"):
        slides = table.find(*_SURELY_SLIDES)
    named = {level: column for level, column in zip(LEVELS, (patients, slides), strict=True) if column}

    def level_of(column: str) -> str:
        return max(LEVELS, key=lambda level: (hits(column, level), named.get(level) == column))

    if id_column is not None:
        column = table.require(id_column)
        if len(named) == 2 and column in named.values():
            return named
        if not (level or column in named.values() or any(hits(column, level) for level in LEVELS)):
            log.info(f"Taking {column} for patient ids. If they are slides', add --level slide.")
        return {level or level_of(column): column}
    if any(hits(column, level) for column in named.values() for level in LEVELS):
        return named if len(named) == 2 else {level or level_of(column): column for column in named.values()}

    def plausible(column: str) -> bool:
        values = table.frame[column].drop_nulls().unique()
        if named and values.str.contains(NUMBER).all():  # an age or a row number, matching by chance
            return False
        return any(hits(column, level) > min(len(values), len(ids.known[level])) / 2 for level in LEVELS)

    matching = list(filter(plausible, table.frame.columns)) if ids.known["slide"] else []
    if len(matching) == 1:
        return {level or level_of(matching[0]): matching[0]}
    if named and not matching:
        return named
    doubt = f"{listing(matching)} all hold ids" if matching else f"its columns are {listing(table.frame.columns, 12)}"
    raise InputError(f"Cannot tell which column of {table.name} holds the ids: {doubt}. Name it with --id-column.")
