"""Erasing patients from every version and tag."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.names import person, without_uuid
from tilebank.store.bank import Bank, Erase
from tilebank.store.ledger.events import decode
from tilebank.store.ledger.rows import Drop
from tilebank.store.maintain.erasing import ERASING, condemn_unnamed, finish_erasure
from tilebank.store.maintain.mentions import ERASED, Mentions
from tilebank.store.records import (
    SLIDE_KINDS,
    Deleted,
    Event,
    Forgotten,
    Grid,
    Lifted,
    Outcome,
    PatientLabels,
    R,
    Record,
    Selection,
    Setting,
    Slide,
    SlideLabels,
    Tag,
    Vectors,
    Withdrawal,
)
from tilebank.store.snapshot import Snapshot, keyed_hash, marks

OUT_OF_REACH = (
    "Out of reach: the slide files and clinical tables, copies of the folder and file-system snapshots, S3 object "
    "versions, exports, pictures, preview pages, reports and trained models. Reached later: a backup by the next "
    "`tilebank backup`, a share when you share again, and another machine's cache when that machine next reads the "
    "ledger."
)


@dataclass(frozen=True)
class Receipt:
    cohort: str
    patients: list[str]
    slides: list[str]  # all that they ever owned
    passed_on: list[str]  # those of them that now belong to someone else
    tags: list[str]
    copies: list[str]  # "cohort/slide", with the same content, that stay
    namesakes: list[str]  # other cohorts that have slides or labels under one of the ids, which stay
    done: bool = False
    elsewhere: dict[str, list[str]] = field(default_factory=dict)  # the same people's ids in other cohorts, erased too
    reworded: list[str] = field(default_factory=list)  # what becomes of other text that holds one of the ids
    mentions: list[str] = field(default_factory=list)  # where such text stays

    def __str__(self) -> str:
        verb = "Erased" if self.done else "This will erase"
        who = f"patient {listing(self.patients, 20)}" if self.patients else "withdrawn slides"
        lines = [
            f"{verb} {who} of cohort {self.cohort} from every version and tag: "
            f"ids, labels, paths, coordinates and vectors of {count(len(self.slides), 'slide')} "
            f"({listing(self.slides, 50)})."
        ]
        notes: dict[str, Collection[str]] = {
            "That includes the same person's labels and slides in the cohorts": self.elsewhere,
            "Slides among them that now have another patient": self.passed_on,
            "Tags that lose the patient": self.tags,
            "Other text that holds one of the ids": self.reworded,
            "One of the ids stays, as part of": self.mentions,
            "Copies of these slides that stay, under another patient or cohort": self.copies,
            "Other cohorts with slides or labels under the same id, which stay": self.namesakes,
        }
        lines += [f"{note}: {listing(names, 50)}." for note, names in notes.items() if names]
        return "\n".join([*lines, OUT_OF_REACH])


class RowIds(NamedTuple):
    """The ids of a slide, a failed slide or a row of labels."""

    cohort: str
    patient_id: str | None
    slide_id: str | None


def forget(
    bank: Bank, cohort: str, patients: list[str], confirm: Callable[[Receipt], bool], *, lift: bool
) -> Receipt | None:
    """Erase these patients from the store, or with `lift` let them be ingested again. `Store.forget` has the rules."""
    bank.require_writable()
    snapshot = bank.refresh()
    snapshot.require_cohorts(cohort)
    if lift:
        bank.commit(lambda latest: _lifted(latest, cohort, patients), "lift a forget")
        return None
    rows = ids_ever(snapshot)
    unknown = set(patients) - {row.patient_id for row in rows if row.cohort == cohort}
    people = {person(any_id) for row in rows for any_id in row[1:] if any_id} - {None} if unknown else set()
    if absent := [p for p in unknown if person(p) not in people and not snapshot.is_forgotten(cohort, patient_id=p)]:
        raise InputError(
            f"No version of cohort {cohort} has a patient {listing(sorted(absent))}. Ids are text, as typed."
        )
    return erase(bank, cohort, patients, [], confirm, everywhere=True)


def erase(
    bank: Bank,
    cohort: str,
    patients: list[str],
    slides: list[str],
    confirm: Callable[[Receipt], bool],
    everywhere: bool = False,
) -> Receipt | None:
    """Erase patients, and `slides` that are withdrawn though the patient whom they have here is not.

    With `everywhere`, an id that is one person's is erased from every cohort.
    """
    people = {who: patient for patient in patients if everywhere and (who := person(patient))}
    plan = _ForgetPlan(bank.snapshot, cohort, patients, slides, people)
    if plan.drop and not confirm(plan.receipt()):
        return None

    def change(latest: Snapshot) -> list[Event | Erase]:
        nonlocal plan
        plan = _ForgetPlan(latest, cohort, patients, slides, people)
        pending = Setting(ERASING, str(latest.version))
        return [*plan.events(), *condemn_unnamed(latest, plan.drop), pending, Erase(plan.drop)]

    with bank.run("forget"):
        bank.commit(change, "forget")
        finish_erasure(bank)
    return replace(plan.receipt(), done=True)


def withdrawals(snapshot: Snapshot) -> frozenset[str]:
    """The tokens of what a store has forgotten, or of what a share's source has."""
    return snapshot.forgotten | {token.name for token in snapshot.find(Withdrawal)}


def ids_ever(snapshot: Snapshot) -> list[RowIds]:
    """The ids that any version holds, with or without vectors."""
    kinds = (Slide, Grid, Outcome, SlideLabels, PatientLabels)
    frames = [pl.DataFrame(snapshot.history(kind).select(list(RowIds._fields))) for kind in kinds]
    return list(map(RowIds._make, pl.concat(frames).unique(maintain_order=True).rows()))


def _lifted(snapshot: Snapshot, cohort: str, patients: list[str]) -> list[Event]:
    """The events that let forgotten patients be stored again."""
    origin = snapshot.origins[cohort]
    keys = snapshot.secrets_of(origin)
    owner_of = {record.name: record.patient for record in snapshot.erasures}
    owners = [marks(keys, origin, patient_id=patient) for patient in patients]
    for patient, names in zip(patients, owners, strict=True):  # one person may have been forgotten in any cohort
        if who := person(patient):
            hashes = [keyed_hash(key, "person", who) for key in keys]
            names.update(owner_of[name] for name in hashes if name in owner_of)
    everyone = set[str]().union(*owners)
    lifted = [record for record in snapshot.erasures if record.patient in everyone]
    found = {record.patient for record in lifted}
    if any(found.isdisjoint(names) for names in owners):
        raise InputError(
            f"Patient {listing(patients)} of cohort {cohort} was not forgotten, so there is nothing to lift."
        )
    counted = [Lifted(name, snapshot.lifted.get(name, 0) + 1) for name in {record.name for record in lifted}]
    # A share's condition may have kept this very patient out, by the id that it has lost.
    closed = [replace(each, closed=True) for each in snapshot.find(Selection) if ERASED in (each.where or "")]
    return [*map(Deleted, lifted), *counted, *closed]


def _fingerprint(record: Record) -> str | None:
    return getattr(record, "fingerprint", None)


class _ForgetPlan:
    """The erasure of some patients of one cohort, and of the `people` among them from all the others.

    `people` maps each such person to their id in this cohort.
    """

    def __init__(
        self, snapshot: Snapshot, cohort: str, patients: list[str], slides: list[str], people: Mapping[str, str]
    ) -> None:
        self.snapshot = snapshot
        self.cohort = cohort
        self.patients = patients
        self.people = {who: snapshot.digests(cohort, patient_id=patient)[0] for who, patient in people.items()}
        self.rows = ids_ever(snapshot)
        patient_ids = defaultdict(set, {cohort: set(patients)})
        slide_ids = defaultdict(set, {cohort: set(slides)})
        if people:
            for row in self.rows:
                if row.patient_id and person(row.patient_id) in people:
                    patient_ids[row.cohort].add(row.patient_id)
                if row.slide_id and person(row.slide_id) in people:
                    slide_ids[row.cohort].add(row.slide_id)
        self.parts = {
            name: _CohortErasure(snapshot, name, sorted(patient_ids[name]), slide_ids[name], self.people)
            for name in sorted({*patient_ids, *slide_ids})
        }
        self.drop: Drop = defaultdict(list)
        for part in self.parts.values():
            for kind, positions in part.drop.items():
                self.drop[kind] += positions
        ids = {name: part.ids for name, part in self.parts.items()}
        self.mentions = Mentions(snapshot, ids, set(people), self.drop)
        for kind, positions in self.mentions.drop.items():
            self.drop[kind] += positions
        self.tags = {tag: lost for tag in snapshot.find(Tag) if (lost := self._present(snapshot.at(tag.target)))}

    def events(self) -> Iterator[Event]:
        """The hashes that keep the patients out, the text that lost their ids, and the tags that lose one."""
        owners = {name: owner for part in self.parts.values() for name, owner in part.owners().items()}
        owners |= {keyed_hash(self.snapshot.secret, "person", who): owner for who, owner in self.people.items()}
        held = {record.name for record in self.snapshot.find(Forgotten)}
        yield from (Forgotten(name, owner) for name, owner in owners.items() if name not in held)
        yield from self.mentions.records
        for tag in self.snapshot.find(Tag):
            if tag in self.tags or tag.name in self.mentions.tags:
                yield Tag(self.mentions.tags.get(tag.name, tag.name), tag.target, tag.lost + self.tags.get(tag, 0))

    def receipt(self) -> Receipt:
        """What the erasure takes and what it leaves, for the user."""
        parts = self.parts.values()
        slides = self.snapshot.table(Slide)
        vectors = self.snapshot.table(Vectors)
        theirs = pl.any_horizontal(part.slides for part in parts)
        named = pl.any_horizontal(pl.col("patient_id").is_in(part.patients) & part.slides for part in parts)
        fingerprints = [value for part in parts for value in map(_fingerprint, part.owned) if value]
        contents = [record.content for part in parts for record in part.ever(Vectors, "slide_id", part.slide_ids)]
        copies = {
            "/".join(key)
            for frame, column, values in ((slides, "fingerprint", fingerprints), (vectors, "content", contents))
            for key in frame.filter(~theirs, pl.col(column).is_in(values)).select("cohort", "slide_id").rows()
        }
        return Receipt(
            self.cohort,
            self.patients,
            sorted({slide_id for part in parts for slide_id in part.slide_ids if slide_id not in part.barcodes}),
            slides.filter(theirs, ~named)["slide_id"].to_list(),
            [self.mentions.tags.get(tag.name, tag.name) for tag in self.tags],
            sorted(copies),
            self._namesakes(),
            elsewhere={name: part.patients for name, part in self.parts.items() if name != self.cohort},
            reworded=self.mentions.changes,
            mentions=self.mentions.staying(),
        )

    def _namesakes(self) -> list[str]:
        """The other cohorts in which something stays under a patient's id, or waits under a slide's."""
        patients = {patient.casefold() for patient in self.patients}
        slides = {slide_id.casefold() for slide_id in self.parts[self.cohort].slide_ids}
        erased: Mapping[str, set[str]] = {name: part.ids for name, part in self.parts.items()}
        found = set()
        for cohort, patient_id, slide_id in self.rows:
            same = patient_id.casefold() in patients if patient_id else (slide_id or "").casefold() in slides
            if same and erased.get(cohort, set()).isdisjoint((patient_id, slide_id)):
                found.add(cohort if cohort != self.cohort else f"{cohort} (as {patient_id or slide_id})")
        return sorted(found)

    def _present(self, version: Snapshot) -> int:
        """How many of the patients a version loses something of."""
        return len({owner for part in self.parts.values() for owner in part.present(version)})


class _CohortErasure:
    """Everything that any version holds about some patients of one cohort."""

    def __init__(
        self, snapshot: Snapshot, cohort: str, patients: list[str], slides: Collection[str], people: Mapping[str, str]
    ) -> None:
        self.snapshot = snapshot
        self.cohort = cohort
        self.patients = patients
        self.people = people
        self.owned: list[Any] = [
            record
            for column, ids in (("patient_id", patients), ("slide_id", slides))
            for kind in (Slide, Grid, Outcome, SlideLabels)  # a grid outlives a slide's row that was lost to damage
            for record in self.ever(kind, column, ids)
        ]
        self.slide_ids = sorted({record.slide_id for record in self.owned})
        # While a slide stood for its own patient, labels could be filed under its id.
        aliases = {s.slide_id for s in self.ever(Slide, "slide_id", self.slide_ids) if s.patient_id == s.slide_id}
        aliases -= {s.patient_id for s in self.ever(Slide, "patient_id", aliases) if s.slide_id not in self.slide_ids}
        self.aliases = aliases
        # Tables name a TCGA slide by its barcode alone, and its labels are filed under that too.
        barcodes = {without_uuid(slide_id) for slide_id in self.slide_ids if without_uuid(slide_id) != slide_id}
        self.barcodes = barcodes - {slide.slide_id for slide in self.ever(Slide, "slide_id", barcodes)}
        self.ids = {*patients, *self.slide_ids, *self.barcodes}
        self.slides = (pl.col("cohort") == cohort) & pl.col("slide_id").is_in(self.slide_ids)
        rows = {kind: self._positions(kind, "slide_id", self.slide_ids) for kind in SLIDE_KINDS}
        rows[SlideLabels] = self._positions(SlideLabels, "slide_id", {*self.slide_ids, *self.barcodes})
        rows[PatientLabels] = self._positions(PatientLabels, "patient_id", {*patients, *aliases})
        self.drop: Drop = {kind.KIND: positions for kind, positions in rows.items() if positions}

    def owners(self) -> dict[str, str]:
        """The hashes to leave, each with that of its patient."""
        digests = partial(self.snapshot.digests, self.cohort)
        owners = {name: self._owner(patient) for patient in self.patients for name in digests(patient_id=patient)}
        for slide in self.owned:
            alias = slide.slide_id if slide.slide_id in self.aliases else None
            short = without_uuid(slide.slide_id)
            barcode = digests(slide_id=short) if short in self.barcodes else []
            own = digests(slide_id=slide.slide_id, fingerprint=_fingerprint(slide), patient_id=alias)
            for name in (*own, *barcode, *self._source_tokens(slide)):
                owners.setdefault(name, self._owner(slide.patient_id, slide.slide_id))
        return owners

    def present(self, version: Snapshot) -> set[str]:
        """The hashes of the patients whom a version has something of."""
        slides = {slide.slide_id for slide in version.find(Slide, cohort=self.cohort, slide_id=self.slide_ids)}
        labelled = version.find(PatientLabels, cohort=self.cohort, patient_id=self.patients)
        found = {self._owner(r.patient_id, r.slide_id) for r in self.owned if r.slide_id in slides}
        return found | {self._owner(r.patient_id) for r in labelled}

    def ever(self, kind: type[R], column: str, ids: Collection[str]) -> list[R]:
        """The cohort's records, of any version, that have one of these ids in `column`."""
        positions = self._positions(kind, column, ids)
        return [record for record, _ in decode(kind, self.snapshot.history(kind).take(positions))] if positions else []

    def _owner(self, *ids: str | None) -> str:
        """The hash of a patient's id or else a slide's, which for one of the people is the same in every cohort."""
        given = list(filter(None, ids))
        if known := [self.people[who] for who in map(person, given) if who and who in self.people]:
            return known[0]
        return self.snapshot.digests(self.cohort, patient_id=given[0])[0]

    def _source_tokens(self, record: Record) -> set[str]:
        """A slide's tokens from the stores that were pulled whole, by which their partners know it.

        No token is made anew with such a secret, since its owner could then test guesses of this store's own ids.
        """
        origin = self.snapshot.origins[self.cohort]
        if not isinstance(record, Slide) or origin not in self.snapshot.source_keys:
            return set()
        patient_id = record.patient_id if record.patient_id in self.patients else None
        possible = marks(self.snapshot.source_keys[origin], origin, patient_id=patient_id, slide_id=record.slide_id)
        return possible.intersection(token.partition(":")[2] for token in record.tokens)

    def _positions(self, kind: type[Record], column: str, ids: Collection[str]) -> list[int]:
        """The places in a kind's history of the cohort's rows that have one of these ids in `column`."""
        rows = pl.DataFrame(self.snapshot.history(kind).select(["cohort", column]))
        return ((rows["cohort"] == self.cohort) & rows[column].is_in(list(ids))).arg_true().to_list() if ids else []
