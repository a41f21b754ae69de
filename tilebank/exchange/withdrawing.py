"""What a pull learns from its source's erasures.

A token withdraws the slides that came with it. A copy of this store has its secret, so its `forget` counts as one made
here. Any other store that is pulled whole hands on its hashes and the secret that tests them, for its own cohorts only.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from tilebank.errors import listing
from tilebank.store.bank import Bank
from tilebank.store.ledger.events import decode
from tilebank.store.ledger.rows import SHARE
from tilebank.store.maintain.forget import RowIds, ids_ever, withdrawals
from tilebank.store.records import CohortOrigin, Deleted, Event, Forgotten, Inherited, Lifted, Slide, SourceKeys
from tilebank.store.snapshot import Snapshot, marks

Ids = dict[str, set[str]]  # under `patient_id` and `slide_id`


def unheard_erasures(ours: Snapshot, theirs: Snapshot) -> set[str]:
    """The source's erasures that this store has not heard of, and has not lifted since."""
    unknown = withdrawals(theirs) - ours.forgotten
    return {name for name in unknown if ours.lifted.get(name, 0) <= theirs.lifted.get(name, 0)}


def withdrawn(ours: Snapshot, theirs: Snapshot) -> dict[str, Ids]:
    """By cohort, our ids of any version that the source withdraws."""
    found: dict[str, Ids] = defaultdict(lambda: defaultdict(set))
    if tokens := withdrawals(theirs):
        for slide, _ in decode(Slide, ours.history(Slide)):
            for name in slide.withdrawn(tokens):
                found[slide.cohort][name].add(getattr(slide, name))
    if ours.is_copy_of(theirs) and (unheard := unheard_erasures(ours, theirs)):
        for row in ids_ever(ours):
            for name in ("patient_id", "slide_id"):
                if unheard & marks([ours.secret], ours.origins[row.cohort], **{name: getattr(row, name)}):
                    found[row.cohort][name].add(getattr(row, name))
    return found


def catch_up(ours: Snapshot, theirs: Snapshot, unheard: set[str]) -> Iterator[Event]:
    """Drop the inherited hashes that the source has lifted, and take over those that a copy of this store made."""
    for record in ours.find(Inherited, name=theirs.lifted.keys() - theirs.forgotten):
        yield from (Deleted(record), Lifted(record.name, theirs.lifted[record.name]))
    if ours.is_copy_of(theirs):
        yield from theirs.find(Forgotten, name=unheard)


def inherit(bank: Bank, theirs: Snapshot, origins: Mapping[str, str], everything: bool) -> list[str]:
    """Keep the source's forgotten out of the cohorts that were pulled. Returns a note on those whom it cannot reach."""
    staying: list[RowIds] = []

    def change(ours: Snapshot) -> Iterator[Event]:
        unheard = unheard_erasures(ours, theirs)
        hits = _held(ours, theirs, unheard)
        staying[:] = hits
        if theirs.is_share:
            return
        pulled = set(origins.values()).intersection(ours.origins.values())
        if everything and theirs.forgotten:  # `forget` may have emptied a cohort
            for cohort, origin in theirs.origins.items():
                if cohort not in ours.origins and origin not in ours.origins.values():
                    yield CohortOrigin(cohort, origin)
                    pulled.add(origin)
            pulled |= set(theirs.origins.values()).intersection(ours.origins.values())
        for origin in sorted(origin for origin in pulled if not ours.is_home(origin)):
            if new := sorted(set(theirs.secrets_of(origin)) - set(ours.secrets_of(origin))):
                yield SourceKeys(origin, [*ours.source_keys.get(origin, ()), *new])
        # A hash of someone who stays here would lock their records, and withdraw them from this store's shares.
        records = [record for record in theirs.erasures if record.name in unheard]
        locking = set[str]().union(*hits.values())
        spared = {record.patient for record in records if record.name in locking}
        yield from (Inherited(record.name, record.patient) for record in records if record.patient not in spared)

    bank.commit(change, "pull")
    if not staying:
        return []
    names = sorted({f"{row.cohort}/{row.patient_id or row.slide_id}" for row in staying})
    return [
        f"The source has forgotten {listing(names, 20)}, but cannot withdraw what did not come from it. "
        "If that holds here too, run `tilebank forget`."
    ]


def _held(ours: Snapshot, theirs: Snapshot, unheard: set[str]) -> dict[RowIds, set[str]]:
    """Our ids that the source has forgotten, each with the hashes that would bar it here if they were inherited."""
    if not unheard or (theirs.is_share and theirs.settings[SHARE] != ours.uuid):
        return {}
    found = {}
    shared = set(theirs.origins.values())
    for row in ids_ever(ours):
        origin = ours.origins[row.cohort]
        ids = {"patient_id": row.patient_id, "slide_id": row.slide_id}
        under_ours = unheard & marks(ours.secrets_of(origin), origin, **ids)
        under_theirs = unheard & marks(theirs.secrets_of(origin), origin, **ids) if origin in shared else set()
        if under_ours or under_theirs:
            found[row] = under_ours if ours.is_home(origin) else under_ours | under_theirs
    return found
