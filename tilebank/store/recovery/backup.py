"""Making another place hold the same store: every version, its tags, its secret and its erasures."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from tilebank.errors import LedgerError, MissingDataError, StoreError, UsageError, count, listing
from tilebank.output.progress import progress, size
from tilebank.store.bank import Bank, named_files
from tilebank.store.io import files
from tilebank.store.io.clients import cause, require_reachable
from tilebank.store.io.files import COPY_THREADS, LANCE_ERRORS
from tilebank.store.io.folder import Folder
from tilebank.store.io.permissions import make_folder, start_permissions_like
from tilebank.store.ledger.creating import has_remains, prepare, require_vacant
from tilebank.store.ledger.events import SCHEMA, encode
from tilebank.store.ledger.heads import HEAD, Head, read_head, write_head
from tilebank.store.ledger.rows import Events, holds, newest_head
from tilebank.store.ledger.table import Ledger, exists
from tilebank.store.maintain.erasing import ERASING, delete_dropped, leftovers, purge
from tilebank.store.published import table
from tilebank.store.records import UPKEEP, Commit, Condemned, Damaged, Forgotten, Lost, Setting
from tilebank.store.recovery.verify import describe_damage, find_problems, harmless, require_sound_ledger, stored_files
from tilebank.store.snapshot import Snapshot

KEPT = "Nothing was changed. Pull from it what you need, back up to a new place, and delete it: no `forget` reaches it."
ROUNDS = 20  # in which gc or forget may delete files that were about to be copied


@dataclass(frozen=True)
class Backup:
    destination: str
    version: int
    files: int  # that were copied
    bytes: int
    deleted: int  # files that gc or forget have taken out of the store since the last backup

    def __str__(self) -> str:
        copied = f"Copied {count(self.files, 'file')} ({size(self.bytes)})"
        deleted = f", and deleted {self.deleted:,} that gc or forget had removed" if self.deleted else ""
        return f"{self.destination} holds the store up to version {self.version}. {copied}{deleted}."


def backup(bank: Bank, destination: str | os.PathLike[str]) -> Backup:
    """Copy the whole store, with its history, tags, secret and erasures, or bring an earlier backup up to date.

    A backup is a store. To restore one, back it up to a new place.
    """
    if bank.ref:
        raise UsageError(f"A backup holds every version. Leave out @{bank.ref}.")
    source = bank.folder
    target = Folder.at(destination)
    if f"{target.root}/".startswith(f"{source.root}/") or f"{source.root}/".startswith(f"{target.root}/"):
        raise StoreError(f"{destination} and the store lie one within the other. Back up to a place of its own.")
    try:
        return _back_up(bank, target)
    except LANCE_ERRORS as error:
        require_reachable(target.root if target.remote else source.root, error)
        raise StoreError(
            f"Cannot back up {source.root} to {target.root} ({cause(error)}). Check the permissions, the free space "
            "and that no other backup is at work, and run it again."
        ) from error


def _back_up(bank: Bank, folder: Folder) -> Backup:
    target = _BackupTarget(folder)  # first, so that whatever it holds is no newer than the version that is copied
    snapshot = bank.refresh()
    target.claim(snapshot)
    sound = target.sound_files(snapshot)
    copied: dict[str, int] = {}
    failed: set[str] = set()
    for _ in range(ROUNDS):
        wanted = stored_files(snapshot).filter(~pl.col("file").is_in([*sound, *copied, *failed]))
        copied |= _copy(snapshot.folder, folder, wanted)
        failed |= set(wanted["file"]) - copied.keys()
        latest = bank.refresh()
        if latest.forgotten == snapshot.forgotten and failed & named_files(snapshot) <= named_files(latest):
            break
        snapshot = latest
    else:
        raise StoreError(f"gc or forget kept changing {snapshot.folder.root} during the backup. Run it again later.")

    needed = named_files(snapshot)
    dropped = (target.files | copied.keys()) - needed
    lacking = failed & needed
    if copied or dropped or not target.ledger or newest_head(target.ledger.events) != newest_head(snapshot.events):
        target.install(snapshot, _rows(snapshot, dropped, lacking))
    copy = Bank(folder.root)
    if not target.earlier or target.earlier.forgotten != snapshot.forgotten or leftovers(copy):
        purge(copy)
    else:
        table.republish(copy)
        delete_dropped(copy)

    damage = describe_damage(snapshot, stored_files(snapshot), dict.fromkeys(lacking, "damaged")).filter(~harmless())
    if slides := sorted({"/".join(ids) for ids in damage["cohort", "slide_id"].rows()}):
        raise MissingDataError(
            f"All else is backed up, but files of {listing(slides)} are damaged or missing, and the backup has no "
            "sound copy. Run `tilebank repair` on the store."
        )
    return Backup(folder.root, snapshot.version, len(copied), sum(copied.values()), len(dropped))


class _BackupTarget:
    """The place of a backup, as it was found. It has no `ledger` if it is new, unfinished or damaged."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.files = set(folder.names("files"))
        self.head = read_head(folder)
        self.generation = max(Ledger(folder).generations(), default=-1) + 1
        self.ledger: Ledger | None = None
        self.earlier: Snapshot | None = None
        if not exists(folder) and not has_remains(folder):
            require_vacant(folder)
            return
        try:
            self.ledger = require_sound_ledger(folder)
        except LedgerError as error:
            if not self.head:  # which would tell whose it is, and how far it got
                raise StoreError(f"{error} Or back up to a new place.") from None
        else:
            self.earlier = Snapshot(folder, self.ledger.events, self.ledger.version)
            self.generation = self.ledger.generation + 1

    def claim(self, source: Snapshot) -> None:
        """Refuse a place that holds anything which the store lacks, and mark a new one as this store's."""
        root = self.folder.root
        if self.earlier:
            self._require_part_of(self.earlier, source)
        elif self.head and (not holds(source.events, self.head) or source.is_lost(self.head.version)):
            raise StoreError(
                f"{root} is a damaged store with commits that this one lacks. Run `tilebank repair` on it, or back up "
                "to a new place."
            )
        if not self.folder.remote and not source.folder.remote:
            start_permissions_like(self.folder, source.folder)
        prepare(self.folder)
        if not self.earlier and not self.head:  # nothing opens it until it has a ledger, but the next backup goes on
            write_head(self.folder, newest_head(source.events))

    def sound_files(self, source: Snapshot) -> set[str]:
        """The files that need no copying. Those that a finished backup has vouched for are judged by their size."""
        records = stored_files(source).filter(pl.col("file").is_in(list(self.files)))
        vouched = pl.col("file").is_in(list(named_files(self.earlier) - self.earlier.damaged) if self.earlier else [])
        here = Snapshot(self.folder, {}, 0)
        problems = find_problems(here, records.filter(vouched), quick=True)
        return set(records["file"]).difference(problems, find_problems(here, records.filter(~vouched)))

    def install(self, source: Snapshot, rows: pa.Table) -> None:
        """Write the ledger as the next generation. Killed at any step, the place holds the old backup or the new."""
        if self.ledger and not self.ledger.sealed:
            self.ledger.append(SCHEMA.empty_table(), seal=True)  # fails if anyone has written to it meanwhile
        if self.head and not holds(source.events, self.head):  # it must name a commit that both ledgers hold
            write_head(self.folder, Head(*source.table(Commit)["version", "name"].row(0)))
        if not Ledger(self.folder).start(self.generation, rows):
            raise StoreError(f"Something else wrote to {self.folder.root} during the backup. Run it again.")
        for older in Ledger(self.folder).generations():
            if older < self.generation:
                self.folder.delete_tree("ledger", older)
        if source.is_share:
            self.folder.delete(HEAD)
        else:
            write_head(self.folder, newest_head(source.events))

    def _require_part_of(self, earlier: Snapshot, source: Snapshot) -> None:
        """Refuse an earlier backup that is another store's, or holds commits that the store lacks."""
        if earlier.uuid != source.uuid:
            raise StoreError(f"{self.folder.root} is another store, and no backup of this one. Give a new place.")
        if any(lost.first <= earlier.version for lost in set(source.find(Lost)).difference(earlier.find(Lost))):
            raise StoreError(
                f"{self.folder.root} holds versions that a repair of {source.folder.root} has lost. {KEPT}"
            )
        commits = source.table(Commit)
        own = earlier.table(Commit).filter(pl.col("version") >= commits["version"][0])  # a share keeps only its last
        own = own.join(commits, on="name", how="anti")
        erasures = earlier.table(Forgotten).join(own, on="version", how="semi")["name"]
        if not own["action"].is_in(UPKEEP).all() or not source.forgotten.issuperset(erasures):
            raise StoreError(
                f"{self.folder.root} has {count(len(own), 'commit')} that {source.folder.root} lacks "
                f"({listing(own['action'].unique().sort())}): it was written to, or the store went back in time. {KEPT}"
            )


def _copy(source: Folder, target: Folder, records: pl.DataFrame) -> dict[str, int]:
    """Copy files in threads. Returns the sizes of those that were sound."""
    rows = records["file", "size", "checksum"].rows()
    copied = {}
    make_folder(target, "files")  # or the threads would replace each other's, while it is empty
    pool = ThreadPoolExecutor(COPY_THREADS)
    try:
        with progress(unit="B", total=int(records["size"].sum()), unit_scale=True) as bar:
            results = pool.map(lambda row: files.copy_checked(source, target, *row), rows)
            for (name, nbytes, _), sound in zip(rows, results, strict=True):
                bar.update(nbytes)
                if sound:
                    copied[name] = nbytes
    finally:
        pool.shutdown(cancel_futures=True)
    if copied:
        files.sync(target, target.uri("files"))
    return copied


def _rows(snapshot: Snapshot, dropped: set[str], lacking: set[str]) -> pa.Table:
    """The store's ledger, with its notes on the state of files made true of the backup."""
    events: Events = dict(snapshot.events)
    settings = snapshot.history(Setting)
    damaged = snapshot.history(Damaged)
    events[Setting.KIND] = settings.filter(pc.not_equal(settings["name"], ERASING))
    events[Damaged.KIND] = damaged.filter(pc.is_in(damaged["file"], pa.array(lacking, pa.string())))
    unmarked = dropped.difference(snapshot.history(Condemned)["file"].to_pylist())
    return pa.concat_tables([*events.values(), encode(map(Condemned, sorted(unmarked)), snapshot.version)])
