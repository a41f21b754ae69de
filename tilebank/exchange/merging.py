"""Which patients and labels a pull takes from its source, and a note on each that it does not.

A pulled cohort follows its source, and one that was made here follows nobody. Between two copies of one store, a value
wins if its side once had the other's and has moved on, which the two histories tell.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tilebank.errors import count, listing
from tilebank.exchange.transfer import Labels, SlideKey
from tilebank.names import without_uuid
from tilebank.store.ledger.events import decode
from tilebank.store.maintain.mentions import without_forgotten
from tilebank.store.records import Column, Record, Slide
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.labels import RECORDS, inputs, with_dependents

Rows = dict[str, dict[str, str]]

# Why something is not taken. The examples follow.
BOTH_CHANGED = "These differ between the two stores, and stay as they are here; --on-clash replace takes the source's"
NEWER_HERE = "These were changed here since the source had them, and stay so"
CLEARED = "The source has cleared these labels, which stay here"
MADE_HERE = "A cohort that was made here takes no labels from others, so these stay in the source"
WAITING = "These have labels but no slide in this pull, so the labels stay in the source"
FORGOTTEN = "The labels of patients who are forgotten here stay out, in"
NOT_DERIVED = "These derived labels stay behind, as a name or a column that they need is not the same here"


class Merge:
    """Decides which of the source's patients and labels a pull takes, and notes what it leaves.

    `cohorts` and `names` map the source's cohorts and labels to ours.
    """

    def __init__(
        self,
        ours: Snapshot,
        theirs: Snapshot,
        cohorts: Mapping[str, str],
        names: Mapping[str, str],
        prefer_theirs: bool,
    ) -> None:
        self.ours = ours
        self.theirs = theirs
        self.cohorts = cohorts
        self.names = names
        self.prefer_theirs = prefer_theirs
        self.own_copy = ours.is_copy_of(theirs)
        self.home = {old for old in cohorts if ours.is_home(theirs.origins[old]) and not self.own_copy}
        self.columns = theirs.find(Column, cohort=cohorts.keys())
        self.owners: dict[str, dict[str, str]] = defaultdict(dict)  # the patients of slides that are still to come
        self._left: dict[str, dict[str, None]] = defaultdict(dict)
        self._histories: dict[tuple[int, type[Record]], dict[tuple[str, ...], list[Any]]] = {}

    @property
    def notes(self) -> list[str]:
        return [f"{reason}: {listing(what, 10)}." for reason, what in self._left.items()]

    def slides(self, offered: Mapping[SlideKey, Slide]) -> dict[SlideKey, Slide]:
        """The slides as they are to be stored. Without tokens, one takes no corrections or withdrawals."""
        slides = {
            key: replace(slide, cohort=self.cohorts[key[0]], tokens=[] if key[0] in self.home else slide.tokens)
            for key, slide in offered.items()
        }
        if self.own_copy:
            held = {slide.key: slide for slide in self.ours.find(Slide, cohort=self.cohorts.values())}
            slides |= {key: self._slide(key, held[s.key], s) for key, s in slides.items() if s.key in held}
        return slides

    def labels(self, slides: Mapping[SlideKey, Slide]) -> Labels:
        """The loaded labels of patients and slides."""
        labels = {}
        for old, new in self.cohorts.items():
            pulled = [slide for key, slide in slides.items() if key[0] == old]
            for level, kind in RECORDS.items():
                records = self._allowed(old, self.theirs.find(kind, cohort=old))
                given = {name for record in records for name in record.values}  # a slide label may be given by patient
                loaded = [c for c in self.columns if c.cohort == old and not c.expression]
                chosen = [c.name for c in loaded if c.level == level or (c.level == "slide" and c.name in given)]
                if self.own_copy:
                    names, rows = self._merged(old, kind, chosen, records)
                else:
                    names, rows = self._followed(old, level, chosen, records, pulled)
                if rows:
                    labels[new, level] = (names, rows)
        return labels

    def derived_labels(self, slides: Mapping[SlideKey, Slide]) -> list[Column]:
        """The definitions that are new here, and read the same columns as in the source."""
        here = {column.key: column for column in self.ours.find(Column)}
        roles = {column.name: column.level for column in here.values()} | dict.fromkeys(self.ours.models, "model")
        filled = {key[0] for key in slides}
        wanted = {}
        barred = set()
        for column in (column for column in self.columns if column.expression):
            placed = replace(column, cohort=self.cohorts[column.cohort], name=self.names[column.name])
            held = here.get(placed.key)
            if held == placed or not (self.own_copy or column.cohort in filled):
                continue
            taken = (held and not held.expression) or roles.get(placed.name, placed.level) != placed.level
            if column.cohort in self.home:
                self._leave(MADE_HERE, "/".join(placed.key))
            elif taken or not self._reads_the_same(column):
                barred.add(column.key)
            elif self._takes_definition(column, placed, held):
                wanted[column.key] = placed
            elif not held:
                barred.add(column.key)
        barred = with_dependents(barred, [column for column in self.columns if column.key in wanted])
        for key in sorted(barred):
            self._leave(NOT_DERIVED, "/".join(key))
        return [placed for key, placed in wanted.items() if key not in barred]

    def _leave(self, reason: str, what: str) -> None:
        """Note that something is not taken, under its reason."""
        self._left[reason][what] = None

    def _ever(self, snapshot: Snapshot, kind: type[Record], key: tuple[str, ...]) -> list[Any]:
        """A record in each version that had it."""
        if (id(snapshot), kind) not in self._histories:
            found = self._histories[id(snapshot), kind] = defaultdict(list)
            for record, _ in decode(kind, snapshot.history(kind)):
                found[record.key].append(record)
        return self._histories[id(snapshot), kind].get(key, [])

    def _takes(
        self, what: str, ours: Any, theirs: Any, ours_ever: Collection[Any], theirs_ever: Collection[Any]
    ) -> bool:
        """Whether the source's value replaces ours, which differs. None is no value."""
        they_moved_on = ours in theirs_ever
        we_moved_on = theirs in ours_ever
        if theirs is not None and not we_moved_on and (ours is None or they_moved_on):
            return True
        if theirs is None and not they_moved_on:  # it is only new here
            return False
        newer_here = we_moved_on and not they_moved_on
        if self.prefer_theirs and not newer_here:
            return True
        if newer_here:
            reason = NEWER_HERE
        elif theirs is None:
            reason = CLEARED
        else:
            reason = BOTH_CHANGED
        here, there = ("nothing" if value is None else repr(value) for value in (ours, theirs))
        self._leave(reason, f"{what} ({here} here, {there} there)")
        return False

    def _slide(self, key: SlideKey, held: Slide, given: Slide) -> Slide:
        """A slide that both copies have, as it is to be stored: with its path here, and the later of two patients."""
        given = replace(given, path=None, details={})
        if held.patient_id == given.patient_id or (held.patient_guessed and not given.patient_guessed):
            return given
        ours = {slide.patient_id for slide in self._ever(self.ours, Slide, held.key)}
        theirs = {slide.patient_id for slide in self._ever(self.theirs, Slide, key)}
        if self._takes(f"the patient of {'/'.join(held.key)}", held.patient_id, given.patient_id, ours, theirs):
            return given
        return replace(given, patient_id=held.patient_id, patient_guessed=held.patient_guessed, tokens=held.tokens)

    def _allowed(self, cohort: str, records: list[Any]) -> list[Any]:
        """The source's label records, less those of patients who are forgotten here."""
        origin = self.theirs.origins[cohort]
        allowed = [
            record
            for record in records
            if not self.ours.is_forgotten_in(
                origin, patient_id=record.patient_id, slide_id=getattr(record, "slide_id", None)
            )
        ]
        if len(allowed) < len(records):
            self._leave(FORGOTTEN, f"{count(len(records) - len(allowed), 'row')} of {cohort}")
        return allowed

    def _followed(
        self, cohort: str, level: str, chosen: list[str], records: list[Any], slides: list[Slide]
    ) -> tuple[list[str], Rows]:
        """Another store's values for the slides that are pulled."""
        ids = {getattr(slide, f"{level}_id") for slide in slides}
        rows: Rows = {key: {} for key in ids}
        stored = set(self.theirs.table(Slide).filter(cohort=cohort)[f"{level}_id"])
        stored |= set(map(without_uuid, stored))
        for record in records:
            if record.key[1] in ids:
                rows[record.key[1]] = {
                    self.names[name]: record.values[name] for name in chosen if name in record.values
                }
            elif record.values and record.key[1] not in stored:
                self._leave(WAITING, "/".join(record.key))
        if cohort in self.home:
            held = {r.key[1]: r.values for r in self.ours.find(RECORDS[level], cohort=self.cohorts[cohort])}
            other = {n for key, row in rows.items() for n in row if held.get(key, {}).get(n) != row[n]}
            for name in sorted(other):
                self._leave(MADE_HERE, f"{self.cohorts[cohort]}/{name}")
            return [], {}
        return [self.names[name] for name in chosen], rows if chosen else {}

    def _merged(self, cohort: str, kind: Any, chosen: list[str], records: list[Any]) -> tuple[list[str], Rows]:
        """A copy's values, where they are new or later than ours, with or without a slide."""
        new = self.cohorts[cohort]
        held = {record.key[1]: record for record in self.ours.find(kind, cohort=new)}
        given = {record.key[1]: record for record in records}
        rows: Rows = {}
        taken: set[str] = set()
        for key in sorted(given.keys() | held.keys()):
            ours = held[key].values if key in held else {}
            theirs = given[key].values if key in given else {}
            changes = {}
            for name in chosen:
                here = self.names[name]
                if ours.get(here) == theirs.get(name):
                    continue
                ours_ever = {r.values.get(here) for r in self._ever(self.ours, kind, (new, key))} - {None}
                theirs_ever = {r.values.get(name) for r in self._ever(self.theirs, kind, (cohort, key))} - {None}
                if self._takes(f"{here} of {new}/{key}", ours.get(here), theirs.get(name), ours_ever, theirs_ever):
                    changes[here] = theirs.get(name)
            owner = given[key].patient_id if key in given and kind is RECORDS["slide"] else None
            if new_owner := owner and not (key in held and held[key].patient_id):
                self.owners[new][key] = str(owner)
            if changes or new_owner:
                rows[key] = {name: value for name, value in (ours | changes).items() if value is not None}
                taken |= changes.keys()
        return [self.names[name] for name in chosen if self.names[name] in taken], rows

    def _reads_the_same(self, column: Column) -> bool:
        """Whether a derived label's SQL means here what it does in the source, and names nobody who is forgotten."""
        changed = {old for old, new in self.names.items() if old != new}
        if self.cohorts[column.cohort] != column.cohort:
            changed.add("cohort")
        if not self.own_copy:
            changed.add("path")
        sql = column.expression or ""
        origin = self.theirs.origins[column.cohort]
        clean = without_forgotten(self.ours, sql, [origin]) == sql
        return clean and not self.theirs.is_share and changed.isdisjoint(inputs(column))

    def _takes_definition(self, column: Column, placed: Column, held: Column | None) -> bool:
        """Whether the source's SQL for a derived label replaces ours."""
        ours = {each.expression for each in self._ever(self.ours, Column, placed.key)} - {None}
        theirs = {each.expression for each in self._ever(self.theirs, Column, column.key)} - {None}
        what = f"the derived label {'/'.join(placed.key)}"
        return self._takes(what, held.expression if held else None, column.expression, ours, theirs)
