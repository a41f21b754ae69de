"""What every commit is checked for, against the very version that it lands on."""

from collections.abc import Iterator, Sequence
from itertools import compress

from tilebank.errors import ConflictError, ForgottenError, MissingDataError
from tilebank.names import RESERVED
from tilebank.store.records import (
    CohortOrigin,
    Column,
    Condemned,
    Deleted,
    Event,
    Model,
    Outcome,
    PatientLabels,
    Record,
    Slide,
    SlideLabels,
    StoredFile,
)
from tilebank.store.snapshot import Snapshot


class CondemnedError(MissingDataError):
    """Raised when `gc` or `forget` took files before their commit. Their writer can write them again."""

    def __init__(self, files: set[str]) -> None:
        super().__init__("gc or forget removed files that this write needs, so nothing was changed. Run it again.")
        self.files = files


def checked(snapshot: Snapshot, events: Sequence[Event]) -> list[Event]:
    """Refuse events that break a rule of the store. Returns them, with an origin for each new cohort."""
    records = [event for event in events if isinstance(event, Record)]
    _refuse_forgotten(snapshot, records)
    _refuse_condemned(snapshot, records)
    if any(isinstance(record, Model | Column) for record in records):
        _refuse_shadowing(snapshot, events)
    return [*events, *_new_cohorts(snapshot, records)]


def _refuse_forgotten(snapshot: Snapshot, records: list[Record]) -> None:
    if not snapshot.forgotten:
        return
    for record in records:
        if isinstance(record, Slide | Outcome | PatientLabels | SlideLabels):
            ids = {name: getattr(record, name, None) for name in ("patient_id", "slide_id", "fingerprint")}
            if ids["fingerprint"] and snapshot.is_forgotten(record.cohort, fingerprint=ids["fingerprint"]):
                # A copy that was already in another cohort is that cohort's to keep or forget.
                held = snapshot.get(Slide, record.cohort, str(ids["slide_id"]))
                if held and held.fingerprint == ids["fingerprint"]:
                    del ids["fingerprint"]
            if snapshot.is_forgotten(record.cohort, **ids):
                raise ForgottenError.of(record.cohort, record.key[1])


def _refuse_condemned(snapshot: Snapshot, records: list[Record]) -> None:
    """Refuse records whose files `gc` or `forget` has deleted, or is about to."""
    # A file's condemnation is dropped only once it is deleted, so these two checks leave no gap.
    if names := [record.file for record in records if isinstance(record, StoredFile)]:
        gone = set(compress(names, (size is None for size in snapshot.folder.sizes(names))))
        if lost := gone | {record.file for record in snapshot.find(Condemned, file=names)}:
            raise CondemnedError(lost)


def _refuse_shadowing(snapshot: Snapshot, events: Sequence[Event]) -> None:
    """Refuse a name that would mean two things among the fixed columns, models and labels."""
    columns = {column.key: column for column in snapshot.find(Column)}
    models = set(snapshot.models)
    for event in events:
        record = event.record if isinstance(event, Deleted) else event
        deleted = isinstance(event, Deleted)
        if isinstance(record, Model) and deleted:
            models.discard(record.model)
        elif isinstance(record, Model):
            models.add(record.model)
        elif isinstance(record, Column):
            columns.pop(record.key, None)
            if not deleted:
                columns[record.key] = record
    uses = dict.fromkeys(RESERVED, "a fixed column")
    roles = [(name, "a model") for name in models]
    for column in columns.values():
        of_type = "" if column.dtype == "string" else f" of type {column.dtype}"
        roles.append((column.name, f"a {column.level} label{of_type}"))
    for name, role in roles:
        if uses.setdefault(name, role) != role:
            raise ConflictError(f"{name!r} cannot be both {uses[name]} and {role} in one store. Choose another name.")


def _new_cohorts(snapshot: Snapshot, records: list[Record]) -> Iterator[CohortOrigin]:
    named = {record.key[0] for record in records if record.KEY[0] == "cohort"}
    given = {record.cohort for record in records if isinstance(record, CohortOrigin)}
    for cohort in sorted(named - snapshot.origins.keys()):
        check_cohort_name(cohort)
        if cohort not in given:
            yield CohortOrigin(cohort, snapshot.new_origin())


def check_cohort_name(cohort: str) -> None:
    if not cohort.strip() or "+" in cohort:
        raise ConflictError(f"{cohort!r} cannot name a cohort: it must not be empty, and + is for pooling cohorts.")
