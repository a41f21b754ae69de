"""A forgotten patient's ids in text that is not theirs: tags, the log, derived labels, shares' conditions, errors."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from tilebank.errors import listing
from tilebank.names import SHORTEST_TELLING_ID, person
from tilebank.store.ledger.events import ARGUMENTS, decode
from tilebank.store.ledger.rows import Drop
from tilebank.store.records import (
    CohortOrigin,
    Column,
    Commit,
    Computation,
    Model,
    Outcome,
    PatientLabels,
    R,
    Record,
    Selection,
    Slide,
    SlideLabels,
    Tag,
    TilingRule,
)
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.labels import with_dependents

ERASED = "'(erased)'"  # stands in SQL where a forgotten id stood
MAX_WORDS_IN_AN_ID = 12  # a TCGA slide's has 11

_STRING = r"'(?:[^']|'')*'"
_ID_COLUMN = r'"?\b(?:patient|slide)_id\b"?'
# Where an id can give way to one that nobody has, without changing the answer for anyone else.
_COMPARISON = re.compile(
    rf"{_ID_COLUMN}\s*(?:==?|!=|<>)\s*(?:{_STRING}|\d+\b)"
    rf"|{_ID_COLUMN}\s+(?:not\s+)?in\s*\((?:{_STRING}|[\d\s,])*\)"
    rf"|{_STRING}\s*(?:==?|!=|<>)\s*{_ID_COLUMN}",
    re.IGNORECASE,
)
# What can hold an id and cannot be reworded: how the receipt names it, and where to look.
_FIXED: dict[type[Record], tuple[str, tuple[str, ...]]] = {
    Model: ("the name or recipe of model", ("model", "data")),
    TilingRule: ("the tiling", ("tiling", "data")),
    CohortOrigin: ("the name of cohort", ("cohort",)),
    Column: ("the name or definition of label", ("name", "data")),
    Slide: ("the id, patient or path of slide", ("slide_id", "patient_id", "data")),
    Outcome: ("the id of failed slide", ("slide_id",)),
    PatientLabels: ("the labels of patient", ("patient_id", "data")),
    SlideLabels: ("the labels of slide", ("slide_id", "data")),
}


def without_ids(sql: str, is_id: Callable[[str], bool], holds_id: Callable[[str], bool]) -> str | None:
    """SQL that no longer compares with some ids, or None if its other strings or comments still hold one."""

    def value(match: re.Match[str]) -> str:
        text = match[0][1:-1].replace("''", "'") if match[0].startswith("'") else match[0]
        return ERASED if is_id(text) else match[0]

    sql = _COMPARISON.sub(lambda comparison: re.sub(rf"{_STRING}|\d+", value, comparison[0]), sql)
    others = re.findall(rf"(?s){_STRING}|--[^\n]*|/\*.*?\*/", _COMPARISON.sub("", sql))
    return None if any(map(holds_id, others)) else sql


def without_forgotten(snapshot: Snapshot, sql: str, origins: Collection[str]) -> str | None:
    """SQL without the ids of anyone forgotten in these cohorts, or None: see `without_ids`."""

    def is_id(text: str) -> bool:
        return any(snapshot.is_forgotten_in(origin, patient_id=text, slide_id=text) for origin in origins)

    def holds_id(text: str) -> bool:
        """Whether a text holds a forgotten id. Only hashes are left of those, so each run of words is tried."""
        words = list(re.finditer(r"[^\W_]+", text))
        runs = (text[a.start() : b.end()] for at, a in enumerate(words) for b in words[at : at + MAX_WORDS_IN_AN_ID])
        return any(map(is_id, filter(_is_code, runs)))

    return without_ids(sql, is_id, holds_id) if snapshot.forgotten else sql


def reworded(selection: Selection, where: str | None) -> Selection:
    """A selection whose condition has lost an id. It is closed wherever that could let another slide in."""
    if where == selection.where:
        return selection
    lost = set(re.findall(_STRING, selection.where or "")) - set(re.findall(_STRING, where or ""))
    namesakes = len(selection.cohorts) > 1 and not (lost and all(person(text[1:-1]) for text in lost))
    if where is None or namesakes:
        return replace(selection, where=None, closed=True)
    return replace(selection, where=where)


def _is_code(any_id: str) -> bool:
    """Whether an id cannot be taken for a label's value, as `normal` or `T1` could."""
    return len(any_id) >= SHORTEST_TELLING_ID and any(map(str.isdigit, any_id))


def _finder(ids: Collection[str]) -> re.Pattern[str]:
    """A pattern that finds the ids as whole words, the longer ones in any letter case."""
    words = [
        f"(?i:{re.escape(any_id)})" if len(any_id) >= SHORTEST_TELLING_ID else re.escape(any_id)
        for any_id in sorted(ids, key=len, reverse=True)
    ]
    return re.compile(rf"(?<![^\W_])(?:{'|'.join(words) or '(?!)'})(?![^\W_])")


class Mentions:
    """Finds forgotten ids in other text, and plans its rewording.

    `drop` has the rows to erase from every version, `records` and `tags` take their place, and `changes` tells of it.
    `ids` are by cohort, `people` hold in all of them, and `erased` are the rows that go anyway.
    """

    def __init__(self, snapshot: Snapshot, ids: Mapping[str, set[str]], people: set[str], erased: Drop) -> None:
        self._snapshot = snapshot
        self._ids = ids
        self._people = people
        self._erased = {kind: set(positions) for kind, positions in erased.items()}
        everyone = people.union(*ids.values())
        self._long = [any_id for any_id in everyone if len(any_id) >= SHORTEST_TELLING_ID]
        mixed = [any_id for any_id in everyone if re.search(r"\d", any_id) and re.search(r"[^\W\d_]", any_id)]
        self._in_text = _finder({*self._long, *mixed})
        self._in_sql = _finder(list(filter(_is_code, everyone)))
        self.drop: Drop = {}
        self.records: list[Record] = []
        self.tags: dict[str, str] = {}  # old and new names
        self.changes: list[str] = []
        self._rename_tags()
        self._reword_derived_labels()
        self._reword_conditions()
        self._reword_errors()
        self._reword_computations()

    def staying(self) -> list[str]:
        """What holds one of the ids in some version, and is someone else's to correct."""
        found = set()
        pattern = _finder(self._long)
        if not self._long:
            return []
        for kind, (what, columns) in _FIXED.items():
            rows = pl.DataFrame(self._snapshot.history(kind).select(list({*kind.KEY, *columns}))).with_row_index()
            rows = rows.with_columns(text=pl.concat_str(columns, separator=" ", ignore_nulls=True))
            rows = rows.filter(pl.col("text").str.contains_any(self._long, ascii_case_insensitive=True))
            going = {*self._erased.get(kind.KIND, ()), *(self.drop.get(kind.KIND, ()) if kind is Column else ())}
            for position, text, *key in rows.select("index", "text", *kind.KEY[:2]).rows():
                if position not in going and pattern.search(text):
                    found.add(f"{what} {'/'.join(key)}")
        for selection in self._snapshot.find(Selection):
            if pattern.search(self._sql(selection.where, selection.cohorts) or ""):
                found.add(f"the condition of a share of {'+'.join(selection.cohorts)}")
        return sorted(found)

    def _take(self, kind: type[R], mentions: Callable[[R], object]) -> list[R]:
        """Drop every row of the records that ever mentioned an id. Returns those of them that are current."""
        rows = enumerate(decode(kind, self._snapshot.history(kind)))
        kept = {position: row for position, row in rows if position not in self._erased.get(kind.KIND, ())}
        keys = {record.key for record, _ in kept.values() if mentions(record)}
        if keys:
            self.drop[kind.KIND] = [position for position, (record, _) in kept.items() if record.key in keys]
        latest = {record.key: (record, deleted) for record, deleted in kept.values() if record.key in keys}
        return [record for record, deleted in latest.values() if not deleted]

    def _sql(self, sql: str | None, cohorts: Collection[str]) -> str | None:
        """SQL of these cohorts without the ids, or None if it cannot do without them."""

        def is_id(text: str) -> bool:
            return person(text) in self._people or any(text in self._ids.get(cohort, ()) for cohort in cohorts)

        if not sql or not (self._people or self._ids.keys() & cohorts):
            return sql
        return without_ids(sql, is_id, lambda text: bool(self._in_sql.search(text)))

    def _rename_tags(self) -> None:
        """Take the ids out of the names of tags, and out of the log's lines about those."""
        taken = {tag.name for tag in self._snapshot.find(Tag)}
        for tag in self._take(Tag, lambda tag: self._in_text.search(tag.name)):
            name = self._in_text.sub("erased", tag.name)
            while name in taken:
                name += "_"
            taken.add(name)
            self.tags[tag.name] = name
            self.changes.append(f"the tag {tag.name} is renamed {name}")
        actions = pl.Series(self._snapshot.history(Commit)["data"]).str.json_path_match("$.action")
        names = actions.str.extract(r"^(?:tag|delete tag|restore) (.*\D.*)")
        if lines := [position for position, name in enumerate(names) if name and self._in_text.search(name)]:
            self.drop[ARGUMENTS] = lines

    def _reword_derived_labels(self) -> None:
        """Take the ids out of derived labels, or drop those that cannot do without them.

        A past version cannot be rewritten, so it loses the label, and those that are derived from it.
        """
        rows = [column for column, _ in decode(Column, self._snapshot.history(Column))]
        derived = {position: column for position, column in enumerate(rows) if column.expression}
        new = {column: self._sql(column.expression, [column.cohort]) for column in derived.values()}
        touched = with_dependents({column.key for column in new if new[column] != column.expression}, new)
        if not touched:
            return
        self.drop[Column.KIND] = [position for position, column in derived.items() if column.key in touched]
        current = [column for column in self._snapshot.find(Column) if column.expression and column.key in touched]
        dropped = with_dependents({column.key for column in current if new[column] is None}, current)
        for column in current:
            name = f"the derived label {column.cohort}/{column.name}"
            if column.key in dropped:
                self.changes.append(f"{name} is dropped (it was {column.expression})")
            else:
                self.records.append(replace(column, expression=new[column]))
                self.changes.append(f"{name} keeps its values, and is dropped from past versions")

    def _reword_conditions(self) -> None:
        """Take the ids out of the conditions of shares."""
        for selection in self._take(Selection, lambda each: self._sql(each.where, each.cohorts) != each.where):
            new = reworded(selection, self._sql(selection.where, selection.cohorts))
            self.records.append(new)
            outcome = "is dropped, and it takes no new slide until you give one" if new.closed else "loses the id"
            self.changes.append(f"the condition of a share of {'+'.join(selection.cohorts)} {outcome}")

    def _reword_computations(self) -> None:
        """Take the ids out of what made tile columns, and erase what was learned from their cohorts: centres."""

        def clean(value: Any, cohort: str) -> Any:
            if isinstance(value, dict):
                return {clean(name, cohort): clean(item, cohort) for name, item in value.items()}
            if isinstance(value, list):
                return [clean(item, cohort) for item in value]
            if not isinstance(value, str) or not value:
                return value
            return self._in_text.sub("(erased)", self._sql(value, [cohort]) or "(erased)")

        def is_theirs(made: Computation) -> bool:
            named = _finder(self._ids.keys()).search(json.dumps(made.made_by, ensure_ascii=False))
            cohorts = {made.cohort, *made.made_by.get("learned_from", ())}
            return bool(self._erased) and (not cohorts.isdisjoint(self._ids) or bool(named))

        ever = [made for made, _ in decode(Computation, self._snapshot.history(Computation)) if made.blobs]
        learned = {blob for made in filter(is_theirs, ever) for blob in made.blobs.values()}

        def cleaned(made: Computation) -> Computation:
            blobs = {name: blob for name, blob in made.blobs.items() if blob not in learned}
            return replace(made, made_by=clean(made.made_by, made.cohort), blobs=blobs)

        for made in self._take(Computation, lambda made: cleaned(made) != made):
            self.records.append(new := cleaned(made))
            lost = listing(made.blobs.keys() - new.blobs.keys()) if made.blobs != new.blobs else "the id"
            self.changes.append(
                f"the tile column {made.cohort}/{made.name} keeps its values, and its record loses {lost}"
            )

    def _reword_errors(self) -> None:
        """Take the ids out of other slides' errors: one may have failed as a copy of theirs."""
        clean = partial(self._in_text.sub, "(erased)")

        def in_details(outcome: Outcome) -> bool:
            return bool(self._in_text.search(json.dumps(outcome.details, ensure_ascii=False)))

        def mentions(outcome: Outcome) -> bool:
            namesake = self._in_text.search(f"{outcome.slide_id} {outcome.patient_id}")
            return not namesake and (
                bool(self._in_text.search(f"{outcome.cause} {outcome.path}")) or in_details(outcome)
            )

        for outcome in self._take(Outcome, mentions):
            if self._snapshot.is_forgotten(outcome.cohort, fingerprint=outcome.fingerprint):
                continue  # no commit may name it
            path = outcome.path and clean(outcome.path)
            details = {} if in_details(outcome) else outcome.details
            self.records.append(replace(outcome, cause=clean(outcome.cause), path=path, details=details))
            self.changes.append(f"the error of failed slide {outcome.cohort}/{outcome.slide_id} loses the id")
