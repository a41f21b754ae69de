"""Getting a damaged store back to one that verifies, and saying what that costs."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import polars as pl
import pyarrow as pa

from tilebank.errors import StoreError, UnreachableError, count, listing
from tilebank.store import checks
from tilebank.store.bank import Bank, require_writable
from tilebank.store.io import files
from tilebank.store.io.clients import cause
from tilebank.store.io.files import LANCE_ERRORS
from tilebank.store.io.folder import Folder
from tilebank.store.ledger.creating import has_remains, prepare
from tilebank.store.ledger.events import encode
from tilebank.store.ledger.heads import Head, read_head, write_head
from tilebank.store.ledger.table import Ledger
from tilebank.store.maintain.erasing import ERASING, finish_erasure, leftovers
from tilebank.store.maintain.gc import gc
from tilebank.store.published import table
from tilebank.store.records import (
    SLIDE_KINDS,
    Commit,
    Deleted,
    Event,
    Lost,
    PatientLabels,
    Record,
    Setting,
    Slide,
    Tag,
)
from tilebank.store.recovery.mending import Mending
from tilebank.store.recovery.salvage import Salvage, salvage
from tilebank.store.recovery.verify import find_problems, findings, given_up, require_sound_ledger, stored_files
from tilebank.store.snapshot import Snapshot

SHOWN = 50


@dataclass(frozen=True)
class Repair:
    """What a repair saves and what is lost. `done` is false for a plan, and where nothing was wrong."""

    slides: int  # that the store holds afterwards
    ledger_damaged: bool = False
    lost_versions: range = range(0)  # they can no longer be opened
    open_ended: bool = False  # there may have been later versions, of which no trace is left
    mixed: bool = False  # the folder also held a copy that went another way
    lost_changes: list[str] = field(default_factory=list)
    lost_tags: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)  # "cohort/slide (model)": it leaves the current version
    damaged_tags: list[str] = field(default_factory=list)  # they stay, and refuse the slides that they have lost
    from_backup: int = 0  # files
    erased: bool = False  # erased data is on the disk
    table_damaged: bool = False
    done: bool = False

    @property
    def needed(self) -> bool:
        return replace(self, done=False) != Repair(self.slides)

    def __str__(self) -> str:
        if not self.needed:
            return f"Nothing needs repair. The store holds {count(self.slides, 'slide')}."
        lines = []
        if self.ledger_damaged:
            whole = "" if self.lost_versions or self.open_ended or self.mixed else ", with every version"
            lines.append(f"The ledger {'was' if self.done else 'will be'} rebuilt{whole}.")
        if self.lost_versions:
            first, last = self.lost_versions[0], self.lost_versions[-1]
            lines.append(f"Lost: version {first}." if first == last else f"Lost: versions {first} to {last}.")
            lines += [f"- {change}" for change in self.lost_changes]
            lines.append("Repeat the commands that made what is lost, any `forget` first.")
        if self.open_ended:
            lines.append("No sign is left of where the ledger ended. Compare `tilebank log` with your last commands.")
        if self.mixed:
            lines.append(
                "The folder mixes two copies that went different ways. The commits of the shorter one are lost."
            )
        if self.from_backup:
            lines.append(
                f"From the backup: {count(self.from_backup, 'damaged or missing file')}. "
                "Slides that an earlier repair took out come back with `tilebank pull STORE BACKUP`."
            )
        notes = {
            "Tags of lost versions, which go": self.lost_tags,
            "Lost to damage, until you ingest, import or pull them again": self.lost,
            "Tags that refuse the slides which they have lost": self.damaged_tags,
        }
        lines += [f"{note}: {listing(names, SHOWN)}." for note, names in notes.items() if names]
        if self.lost and not self.done:
            lines.append("If a backup has those files, give it with --from.")
        if self.erased:
            lines.append(f"Erased data that is still on the disk {'was' if self.done else 'will be'} deleted.")
        if self.table_damaged:
            lines.append(f"{table.TABLE} {'was' if self.done else 'will be'} published anew, without its indexes.")
        held = "The store holds" if self.done else "The store will hold"
        return "\n".join([*lines, f"{held} {count(self.slides, 'slide')}."])


def repair_open(
    bank: Bank,
    *,
    backup: str | os.PathLike[str] | None = None,
    confirm: Callable[[Repair], bool] = lambda plan: True,
) -> Repair:
    """Rebuild a damaged ledger, and take damaged files from `backup` or else out of the current version.

    `confirm` sees the plan first; if it declines, nothing changes. No sound data file is deleted.
    """
    bank.require_writable()
    result = repair(bank.folder, backup, confirm)
    if result.done:
        bank.reopen()
    return result


def repair(folder: Folder, backup: str | os.PathLike[str] | None, confirm: Callable[[Repair], bool]) -> Repair:
    """Plan a repair of the store in a folder, which need not open, and make it if `confirm` agrees."""
    source = None if backup is None else Folder.at(backup)
    if source and not source.names("files"):
        raise StoreError(f"There are no data files in {backup}. Give a backup or a copy of this store.")
    backed_up = _ledger_of(source) if source else None
    saved = _salvage_if_damaged(folder, backed_up)
    snapshot = _latest(folder, saved) if saved else Bank(folder.root).snapshot
    records = stored_files(snapshot)
    damaged = set(find_problems(snapshot, records))
    spare = records.filter(pl.col("file").is_in(list(damaged) if source else []))
    if source:
        spare = spare.filter(~pl.col("file").is_in(list(find_problems(Snapshot(source, {}, 0), spare))))
    plan = replace(_plan(snapshot, saved, damaged.difference(spare["file"])), from_backup=len(spare))
    if not plan.needed or not confirm(plan):
        return plan

    require_writable(folder)
    for file, size, checksum in spare["file", "size", "checksum"].rows():
        if source and files.copy_checked(source, folder, file, size, checksum):
            damaged.remove(file)
    mended = set(records["file"]) - damaged
    if saved:
        _rebuild_ledger(folder, backed_up, damaged, mended)
    bank = Bank(folder.root)
    if plan.table_damaged:
        folder.delete_tree(table.TABLE)
    with bank.run("repair"):
        if not saved:
            bank.commit(lambda latest: _events(Mending(latest, damaged), mended), "repair")
        finish_erasure(bank)
    if leftovers(bank, unnamed=True):
        gc(bank)
    if plan.table_damaged:
        table.publish(bank)
    else:
        table.republish(bank)
    return replace(plan, slides=len(bank.snapshot.table(Slide)), done=True)


def _ledger_of(backup: Folder) -> Snapshot | None:
    """A backup's newest version, or None if its ledger is damaged. Its files can help even so."""
    try:
        return Bank(backup.root).snapshot
    except UnreachableError:
        raise
    except StoreError:
        return None


def _salvage_if_damaged(folder: Folder, backup: Snapshot | None) -> Salvage | None:
    """What can be saved of the ledger, or None if it is sound."""
    if not Ledger(folder).generations() and not has_remains(folder):
        raise StoreError(f"There is no store at {folder.root}. Check the path, and leave out any @REF.")
    try:
        require_sound_ledger(folder)
    except UnreachableError:
        raise
    except StoreError:  # also for a manifest that we may not read, since the rows do without it
        return salvage(folder, backup)
    return None


def _latest(folder: Folder, saved: Salvage) -> Snapshot:
    return Snapshot(folder, saved.events, saved.lost.stop - 1)


def _plan(snapshot: Snapshot, saved: Salvage | None, damaged: set[str]) -> Repair:
    mending = Mending(snapshot, damaged, saved.lost_rows if saved else ())
    tags = snapshot.find(Tag)
    news = damaged - given_up(snapshot)
    lost_tags = [tag.name for tag in tags if saved and tag.target in saved.lost]
    hurt = [tag.name for tag in tags if news and news & set(stored_files(snapshot.at(tag.target), False)["file"])]
    plan = Repair(
        mending.slides_left,
        lost=mending.lost,
        damaged_tags=sorted(set(hurt).difference(lost_tags)),
        table_damaged=not table.is_readable(snapshot.folder),
        erased=ERASING in snapshot.settings,
    )
    if saved:
        changes = list(_lost_changes(snapshot, saved))
        plan = replace(plan, ledger_damaged=True, open_ended=saved.open_ended, mixed=saved.mixed)
        return replace(plan, lost_versions=saved.lost, lost_changes=changes, lost_tags=lost_tags)
    return replace(plan, erased=plan.erased or bool(leftovers(Bank(snapshot.folder.root), unnamed=True)))


def _lost_changes(snapshot: Snapshot, saved: Salvage) -> Iterator[str]:
    """Lines that tell what the lost rows and commits held."""
    if saved.lost_rows:
        named = ("cohort", "patient_id", "slide_id", "model")
        rows = (row.values for row in saved.lost_rows if row.values)
        seen = sorted({" ".join(str(row[name]) for name in ("kind", *named) if row[name]) for row in rows})
        yield (
            f"{count(len(saved.lost_rows), 'row')} of the ledger. As far as they can be read: {listing(seen, SHOWN)}. "
            "What any other had replaced or removed is back."
        )
    if saved.lost_commits:
        yield f"all that {count(len(saved.lost_commits), 'commit')} changed ({listing(saved.lost_commits)})"
    remains = Snapshot(snapshot.folder, saved.remains, snapshot.version)
    actions = [commit.action for commit in remains.find(Commit)]
    kinds: list[type[Record]] = [*SLIDE_KINDS, PatientLabels]
    ids = {"/".join(key) for kind in kinds for key in pl.DataFrame(remains.history(kind))[kind.KEY[:2]].rows()}
    if actions or ids:
        yield f"the last of them was {f'`{actions[0]}`' if actions else 'a change'}, of: {listing(sorted(ids), SHOWN)}"


def _events(mending: Mending, mended: set[str]) -> list[Event]:
    events = [*mending.events(), *findings(mending.snapshot, mending.damaged, mended)]
    # `verify` passes over a tag's damage once a repair has seen it, so there must be a commit.
    return [*events, Setting("repaired", str(mending.snapshot.version))] if mending.damaged else events


def _rebuild_ledger(folder: Folder, backup: Snapshot | None, damaged: set[str], mended: set[str]) -> None:
    """Write what can be saved as a new generation, with the repair as its last commit."""
    ledger = Ledger(folder)
    generation = max(ledger.generations()) + 1
    try:
        prepare(folder)
        # A writer that read the ledger before the damage may be at work. Once this file is there, none can commit.
        ledger.make_room(generation)
        folder.write("ledger", generation, "repair")
        saved = salvage(folder, backup)
        snapshot = _latest(folder, saved)
        head = Head(snapshot.version + 1, uuid.uuid4().hex)
        events = _events(Mending(snapshot, damaged, saved.lost_rows), mended)
        if saved.lost or saved.open_ended or saved.mixed:
            events.append(Lost(head.commit, saved.lost.start, saved.lost.stop - 1))
            events += [Deleted(tag) for tag in snapshot.find(Tag) if tag.target in saved.lost]
        commit = Commit(head.commit, time.time(), head.commit, "repair")
        rows = encode([*checks.checked(snapshot, events), commit], head.version)
        if not ledger.start(generation, pa.concat_tables([*saved.events.values(), rows])):
            raise StoreError(f"Another process has rewritten the ledger of {folder.root}. Run `tilebank repair` again.")
        if not snapshot.is_share or read_head(folder):
            write_head(folder, head)
        ledger.refresh()
    except LANCE_ERRORS as error:
        raise StoreError(
            f"Cannot write to {folder.root} ({cause(error)}). Check its permissions and free space, and repair again."
        ) from error
    with suppress(OSError):
        ledger.sweep()
