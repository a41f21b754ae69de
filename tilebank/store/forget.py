"""Erasing patients from every version and tag."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.names import without_uuid
from tilebank.store.bank import Bank, Erase
from tilebank.store.editing import require_cohort
from tilebank.store.erasing import ERASING, condemn_unnamed, finish_erasure
from tilebank.store.events import decode
from tilebank.store.ledger import Drop
from tilebank.store.records import (
    SLIDE_KINDS,
    Deleted,
    Event,
    Forgotten,
    Outcome,
    PatientLabels,
    R,
    Record,
    Setting,
    Slide,
    SlideLabels,
    Tag,
    Vectors,
    Withdrawal,
)
from tilebank.store.snapshot import Snapshot

OUT_OF_REACH = (
    "Out of reach: the slide files and clinical tables, backups and file-system snapshots, S3 object versions, caches "
    "on other machines, exports, preview pages, reports, trained models, and earlier shares (share again to send the "
    "withdrawal)."
)


@dataclass(frozen=True)
class Receipt:
    cohort: str
    patients: list[str]
    slides: list[str]  # all that they ever owned
    passed_on: list[str]  # those of them that now belong to someone else
    tags: list[str]
    copies: list[str]  # "cohort/slide", with the same content, that stay
    namesakes: list[str]  # other cohorts that have a patient with one of the ids
    done: bool = False

    def __str__(self) -> str:
        verb = "Erased" if self.done else "This will erase"
        who = f"patient {listing(self.patients, 20)}" if self.patients else "withdrawn slides"
        lines = [
            f"{verb} {who} of cohort {self.cohort} from every version and tag: "
            f"ids, labels, paths, coordinates and vectors of {count(len(self.slides), 'slide')} "
            f"({listing(self.slides, 50)})."
        ]
        notes = {
            "Slides among them that now have another patient": self.passed_on,
            "Tags that lose the patient": self.tags,
            "Copies of these slides that stay, under another patient or cohort": self.copies,
            "Other cohorts with a patient of the same id, who stays": self.namesakes,
        }
        lines += [f"{note}: {listing(names, 50)}." for note, names in notes.items() if names]
        return "\n".join([*lines, OUT_OF_REACH])


def forget(
    bank: Bank,
    *,
    cohort: str,
    patient: str | Collection[str],
    confirm: Callable[[Receipt], bool] = lambda plan: True,
    lift: bool = False,
) -> Receipt | None:
    """Erase a patient for good. Only keyed hashes stay, so that nothing brings them back unasked.

    `confirm` sees the plan first; if it declines, nothing changes and None is returned. `lift` erases nothing: it
    removes those hashes, so that the patient may be ingested again.
    """
    bank.require_writable()
    patients = [patient] if isinstance(patient, str) else list(patient)
    snapshot = bank.refresh()
    require_cohort(snapshot, cohort)
    if lift:
        bank.commit(lambda latest: _lifted(latest, cohort, patients), "lift a forget")
        return None
    found = _Erasure(snapshot, cohort, patients).found
    if unknown := [p for p in patients if p not in found and not snapshot.is_forgotten(cohort, patient_id=p)]:
        raise InputError(f"No version of cohort {cohort} has a patient {listing(unknown)}. Ids are text, as typed.")
    return erase(bank, cohort, patients, [], confirm)


def erase(
    bank: Bank, cohort: str, patients: list[str], slides: list[str], confirm: Callable[[Receipt], bool]
) -> Receipt | None:
    """Erase patients, and `slides` that are withdrawn though the patient whom they have here is not."""
    plan = _Erasure(bank.snapshot, cohort, patients, slides)
    if plan.drop and not confirm(plan.receipt()):
        return None

    def change(latest: Snapshot) -> list[Event | Erase]:
        nonlocal plan
        plan = _Erasure(latest, cohort, patients, slides)
        pending = Setting(ERASING, str(latest.version))
        return [*plan.marks(), *condemn_unnamed(latest, plan.drop), pending, Erase(plan.drop)]

    with bank.run("forget"):
        bank.commit(change, "forget")
        finish_erasure(bank)
    return replace(plan.receipt(), done=True)


def withdrawals(snapshot: Snapshot) -> frozenset[str]:
    """The tokens of what a store has forgotten, or of what a share's source has."""
    return snapshot.forgotten | {token.name for token in snapshot.find(Withdrawal)}


def _lifted(snapshot: Snapshot, cohort: str, patients: list[str]) -> list[Event]:
    digests = {digest for patient in patients for digest in snapshot.digests(cohort, patient_id=patient)}
    lifted = [record for record in snapshot.find(Forgotten) if record.patient in digests]
    if digests - {record.patient for record in lifted}:
        raise InputError(
            f"Patient {listing(patients)} of cohort {cohort} was not forgotten, so there is nothing to lift."
        )
    return [Deleted(record) for record in lifted]


def _fingerprint(record: Record) -> str | None:
    return getattr(record, "fingerprint", None)


class _Erasure:
    """Everything that any version holds about some patients of one cohort."""

    def __init__(self, snapshot: Snapshot, cohort: str, patients: list[str], slides: Collection[str] = ()) -> None:
        self.snapshot, self.cohort, self.patients = snapshot, cohort, patients
        self.owned: list[Any] = [
            record for kind in (Slide, Outcome, SlideLabels) for record in self._ever(kind, "patient_id", patients)
        ]
        self.owned += self._ever(Slide, "slide_id", slides)
        self.slide_ids = sorted({record.slide_id for record in self.owned})
        self.found = {record.patient_id for record in (*self.owned, *self._ever(PatientLabels, "patient_id", patients))}
        # While a slide stood for its own patient, labels could be filed under its id.
        aliases = {s.slide_id for s in self._ever(Slide, "slide_id", self.slide_ids) if s.patient_id == s.slide_id}
        aliases -= {s.patient_id for s in self._ever(Slide, "patient_id", aliases) if s.slide_id not in self.slide_ids}
        self.aliases = aliases
        # Tables name a TCGA slide by its barcode alone, and its labels are filed under that too.
        barcodes = {without_uuid(slide_id) for slide_id in self.slide_ids if without_uuid(slide_id) != slide_id}
        self.barcodes = barcodes - {slide.slide_id for slide in self._ever(Slide, "slide_id", barcodes)}
        rows = {kind: self._positions(kind, "slide_id", self.slide_ids) for kind in SLIDE_KINDS}
        rows[SlideLabels] = self._positions(SlideLabels, "slide_id", {*self.slide_ids, *self.barcodes})
        rows[PatientLabels] = self._positions(PatientLabels, "patient_id", {*patients, *aliases})
        self.drop: Drop = {kind.KIND: positions for kind, positions in rows.items() if positions}
        self.tags = {tag: lost for tag in snapshot.find(Tag) if (lost := self._present(snapshot.at(tag.target)))}

    def marks(self) -> Iterator[Event]:
        """The hashes that keep the patients out, and the notes on tags that lose one."""
        digests = partial(self.snapshot.digests, self.cohort)
        owners = {name: name for patient in self.patients for name in digests(patient_id=patient)}
        for slide in self.owned:
            alias = slide.slide_id if slide.slide_id in self.aliases else None
            barcode = digests(slide_id=short) if (short := without_uuid(slide.slide_id)) in self.barcodes else []
            for name in digests(slide_id=slide.slide_id, fingerprint=_fingerprint(slide), patient_id=alias) + barcode:
                owners.setdefault(name, *digests(patient_id=slide.patient_id))
        yield from (Forgotten(name, owner) for name, owner in owners.items() if name not in self.snapshot.forgotten)
        yield from (replace(tag, lost=tag.lost + lost) for tag, lost in self.tags.items())

    def receipt(self) -> Receipt:
        slides, vectors = self.snapshot.table(Slide), self.snapshot.table(Vectors)
        theirs = (pl.col("cohort") == self.cohort) & pl.col("slide_id").is_in(self.slide_ids)
        named = pl.col("patient_id").is_in(self.patients)
        fingerprints = list(filter(None, map(_fingerprint, self.owned)))
        contents = [record.content for record in self._ever(Vectors, "slide_id", self.slide_ids)]
        copies = {
            "/".join(key)
            for frame, column, values in ((slides, "fingerprint", fingerprints), (vectors, "content", contents))
            for key in frame.filter(~theirs, pl.col(column).is_in(values)).select("cohort", "slide_id").rows()
        }
        passed_on = slides.filter(theirs, ~named)["slide_id"].to_list()
        namesakes = sorted(set(slides.filter(named)["cohort"]) - {self.cohort})
        tags = [tag.name for tag in self.tags]
        erased = [slide_id for slide_id in self.slide_ids if slide_id not in self.barcodes]
        return Receipt(self.cohort, self.patients, erased, passed_on, tags, sorted(copies), namesakes)

    def _present(self, version: Snapshot) -> int:
        """How many of the patients a version loses something of."""
        slides = {slide.slide_id for slide in version.find(Slide, cohort=self.cohort, slide_id=self.slide_ids)}
        labelled = version.find(PatientLabels, cohort=self.cohort, patient_id=self.patients)
        return len({r.patient_id for r in self.owned if r.slide_id in slides} | {r.patient_id for r in labelled})

    def _positions(self, kind: type[Record], column: str, ids: Collection[str]) -> list[int]:
        rows = pl.DataFrame(self.snapshot.history(kind).select(["cohort", column]))
        return ((rows["cohort"] == self.cohort) & rows[column].is_in(list(ids))).arg_true().to_list() if ids else []

    def _ever(self, kind: type[R], column: str, ids: Collection[str]) -> list[R]:
        positions = self._positions(kind, column, ids)
        return [record for record, _ in decode(kind, self.snapshot.history(kind).take(positions))] if positions else []
