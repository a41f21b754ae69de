"""Taking off the disk what the ledger has let go of. Each step can be killed and run again."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow.compute as pc

from tilebank.errors import StoreError
from tilebank.store.bank import Bank, named_files
from tilebank.store.io import cache
from tilebank.store.ledger.rows import Drop
from tilebank.store.ledger.table import back_off
from tilebank.store.published import table
from tilebank.store.records import FILE_KINDS, Condemned, Deleted, Event, Forgotten, Lost, Setting
from tilebank.store.snapshot import Snapshot

ERASING = "erasing"  # a setting that stands from the commit of a `forget` until its last byte is gone


def condemn_unnamed(snapshot: Snapshot, drop: Drop) -> list[Condemned]:
    """The files that only the rows in `drop` name, and every orphan: it may hold the same patient's vectors."""
    needed: set[str] = set()
    for kind in FILE_KINDS:
        rows = snapshot.history(kind)
        dropped = set(drop.get(kind.KIND, ()))
        needed.update(file for position, file in enumerate(rows["file"].to_pylist()) if position not in dropped)
    return [Condemned(file) for file in snapshot.folder.data_files().keys() - needed]


def delete_dropped(bank: Bank) -> None:
    """Delete condemned files and older ledger generations."""
    bank.commit(lambda _: [], "gc")  # finishes a roll that failed
    names = {record.file for record in bank.snapshot.find(Condemned)}.intersection(bank.folder.names("files"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: bank.folder.delete("files", name), names))
    for attempt in range(12):
        if not bank.ledger.sweep():
            return
        back_off(attempt)
    raise StoreError(
        f"Cannot delete old generations in {bank.folder.uri('ledger')}. Check their permissions and rerun."
    )


def finish_erasure(bank: Bank) -> None:
    """Take off the disk what a `forget` has committed to erase, or what a copy has brought back since."""
    pending = bank.refresh().get(Setting, ERASING)

    def finished(snapshot: Snapshot) -> list[Event]:
        return [Deleted(pending)] if pending and snapshot.get(Setting, ERASING) == pending else []

    if pending:
        purge(bank)
        bank.commit(finished, "forget")
    elif leftovers(bank):
        purge(bank)


def has_erased(snapshot: Snapshot) -> bool:
    """Whether rows were ever erased for a person's sake: by `forget`, or by the update of a share."""
    return snapshot.is_share or len(snapshot.history(Forgotten)) > 0


def erased_files(snapshot: Snapshot) -> set[str]:
    """The names of the data files that such erasures have condemned. `gc` keeps them, to know a file that is back."""
    rows = snapshot.history(Condemned)
    if not snapshot.is_share:
        rows = rows.filter(pc.is_in(rows["version"], snapshot.history(Forgotten)["version"]))
    return set(rows["file"].to_pylist())


def lost_since(snapshot: Snapshot, version: int) -> bool:
    """Whether a later repair may have lost rows, so that an orphan may be a sound file which they named."""
    return any(written > version for written in snapshot.history(Lost)["version"].to_pylist())


def leftovers(bank: Bank, unnamed: bool = False) -> list[str]:
    """What was erased and is on the disk all the same, as when a newer copy was unpacked over an older one.

    With `unnamed`, also any other file that a share does not name. Those are for `gc`, as an update may be under way.
    """
    snapshot = bank.latest
    if not has_erased(snapshot):
        return []
    held = set(bank.folder.names("files"))
    if unnamed and snapshot.is_share and not lost_since(snapshot, int(snapshot.settings["oldest"])):
        files = held - named_files(snapshot)
    else:
        files = held & erased_files(snapshot)
    return [*(f"files/{name}" for name in sorted(files)), *(f"ledger/{old}" for old in bank.ledger.older())]


def purge(bank: Bank) -> None:
    """Delete every copy of what the ledger has let go of: files, this machine's cache, and `tiles` with its indexes."""
    delete_dropped(bank)
    cache.clear(bank.folder.root)
    if bank.folder.names(table.TABLE):
        table.rebuild(bank)
