"""Freeing what no tag, recent version or running writer needs."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import timedelta

import polars as pl

from tilebank.errors import count
from tilebank.options import takes
from tilebank.output.progress import log, size
from tilebank.store.bank import Bank, Erase
from tilebank.store.io.folder import CLOCK_DRIFT, Folder
from tilebank.store.ledger.heads import HEAD
from tilebank.store.ledger.rows import Drop
from tilebank.store.maintain.erasing import delete_dropped, erased_files, finish_erasure, lost_since
from tilebank.store.options import GcOptions
from tilebank.store.published import table
from tilebank.store.records import (
    CONTENT_KINDS,
    FILE_KINDS,
    UNVERSIONED_KINDS,
    Commit,
    Condemned,
    Damaged,
    Event,
    Record,
    Setting,
    Tag,
)
from tilebank.store.snapshot import Snapshot


@dataclass(frozen=True)
class Collected:
    oldest: int  # the oldest version that stays readable without a tag
    files: dict[str, int]  # data files, and their sizes
    orphans: int  # how many of them no version ever named
    metadata_bytes: int = 0  # old Lance manifests and ledger rows
    dry_run: bool = True

    @property
    def bytes(self) -> int:
        return sum(self.files.values()) + self.metadata_bytes

    def __str__(self) -> str:
        manifests = "and old manifests" if self.dry_run else f"and {size(self.metadata_bytes)} of metadata"
        return (
            f"{'Would free' if self.dry_run else 'Freed'} {self.bytes:,} bytes ({size(self.bytes)}): "
            f"{count(len(self.files), 'data file')} ({self.orphans:,} left by unfinished writes) {manifests}. "
            f"Every tag stays, and so do the versions from {self.oldest} on."
        )


@takes(GcOptions)
def gc(bank: Bank, options: GcOptions) -> Collected:
    """Delete the files of versions older than `keep_days`, and files that no commit named within `orphan_hours`."""
    if options.dry_run:
        bank.refresh()
        return _plan(bank.latest, options.keep_days, options.orphan_hours, _clock_lead(bank.folder))[0]
    plans: list[Collected] = []

    def change(snapshot: Snapshot) -> list[Event | Erase]:
        plan, drop = _plan(snapshot, options.keep_days, options.orphan_hours, lead)
        plans.append(plan)
        already = {record.file for record in snapshot.find(Condemned)}
        horizon = [Setting("oldest", str(plan.oldest))] if drop else []
        return [*horizon, *map(Condemned, plan.files.keys() - already), Erase(drop)]

    with bank.run("gc"):
        bank.refresh()
        lead = _clock_lead(bank.folder)
        before = _metadata_bytes(bank)
        held = bank.folder.data_files()
        finish_erasure(bank)
        erased = {name: held[name].size for name in held.keys() & erased_files(bank.latest)}
        bank.commit(change, "gc")
        table.republish(bank)  # so that it names no file that is about to go
        delete_dropped(bank)
        if (published := table.open_published(bank.folder)) is not None:
            keep = min(table.KEEP_MANIFESTS, timedelta(days=min(options.keep_days, 1)))
            table.drop_old_manifests(published, bank.folder, keep)
    metadata_bytes = max(before - _metadata_bytes(bank), 0)
    return replace(plans[-1], files=erased | plans[-1].files, metadata_bytes=metadata_bytes, dry_run=False)


def _clock_lead(folder: Folder) -> float:
    """The seconds by which this machine's clock is ahead of the storage's, or behind, if that is more than a drift."""
    lead = 0 if (stored := folder.clock()) is None else time.time() - stored
    if abs(lead) < CLOCK_DRIFT:
        return 0
    log.warning(f"This machine's clock is {abs(lead) / 3600:,.1f} hours off the store's. gc goes by the earlier one.")
    return lead


def _oldest_kept(snapshot: Snapshot, keep_days: float, clocks: tuple[float, float]) -> int:
    """The version that was current `keep_days` ago: a reader may have opened it just before its successor.

    Only a run of old commits from the first on has expired. One that is dated before an earlier commit came from a
    slow clock, and one dated after both `clocks` from a fast one. Neither tells anything of age.
    """
    if not keep_days:
        return snapshot.version
    first = pl.col("version") == pl.first("version")
    commits = snapshot.table(Commit).filter(first | (pl.col("time") <= max(clocks) + CLOCK_DRIFT))
    latest = pl.col("time").cum_max()
    expired = commits.filter(latest <= min(clocks) - keep_days * 86400, pl.col("time") >= latest - CLOCK_DRIFT)
    return max([int(snapshot.settings["oldest"]), *expired["version"].tail(1)])


def _plan(snapshot: Snapshot, keep_days: float, orphan_hours: float, clock_lead: float) -> tuple[Collected, Drop]:
    """What `gc` would free, and the ledger rows that it would drop."""
    clocks = time.time(), time.time() - clock_lead
    oldest = _oldest_kept(snapshot, keep_days, clocks)
    tags = [tag.target for tag in snapshot.find(Tag)]
    on_disk = snapshot.folder.data_files()
    drop = {}
    named = set()
    needed = set()
    for kind in (*CONTENT_KINDS, *UNVERSIONED_KINDS):
        rows = visible(snapshot, kind, oldest, tags) if kind in CONTENT_KINDS else visible(snapshot, kind)
        if kind in FILE_KINDS:
            named |= set(rows["file"])
            needed |= set(rows.filter("kept", ~pl.col("deleted"))["file"])
        elif kind in (Condemned, Damaged):
            relevant = erased_files(snapshot).union(on_disk) if kind is Condemned else needed
            rows = rows.with_columns(pl.col("kept") & pl.col("file").is_in(list(relevant)))
        if positions := unkept(rows):
            drop[kind.KIND] = positions
    named |= {record.file for record in snapshot.find(Condemned)}
    cutoff = (min(clocks) - orphan_hours * 3600) * 1e9
    if lost_since(snapshot, oldest):  # the files of lost versions stay as long as those versions would have
        cutoff = -math.inf
    elif snapshot.is_share:  # what it does not name is left of an older copy
        cutoff = math.inf
    files = {n: e.size for n, e in on_disk.items() if n not in needed and (n in named or e.mtime_ns <= cutoff)}
    # Tidying the store's own notes is not worth a version, which would leave more of them.
    if not files and not drop.keys() & {kind.KIND for kind in CONTENT_KINDS}:
        drop = {}
        oldest = int(snapshot.settings["oldest"])
    return Collected(oldest, files, len(files.keys() - named)), drop


def visible(
    snapshot: Snapshot, kind: type[Record], oldest: int | None = None, tags: Collection[int] = ()
) -> pl.DataFrame:
    """The events of a kind, with `kept` for those that the tagged versions or any from `oldest` on depend on."""
    rows = pl.DataFrame(snapshot.history(kind).select(list({*kind.KEY, "version", "deleted", "file"})))
    replaced = pl.col("version").shift(-1).over(kind.KEY).fill_null(snapshot.version + 1)
    rows = rows.with_columns(replaced=replaced)
    seen = [pl.col("replaced") > (snapshot.version if oldest is None else oldest)]
    seen += [(pl.col("version") <= version) & (pl.col("replaced") > version) for version in tags]
    rows = rows.with_columns(kept=pl.any_horizontal(seen))
    # A deletion matters only while something that it deleted is kept.
    return rows.with_columns(kept=pl.col("kept") & ((pl.col("kept") & ~pl.col("deleted")).cum_sum().over(kind.KEY) > 0))


def unkept(rows: pl.DataFrame) -> list[int]:
    """The positions of the rows of `visible` that no kept version needs."""
    return (~rows["kept"]).arg_true().to_list()


def _metadata_bytes(bank: Bank) -> int:
    entries = [entry for part in ("ledger", table.TABLE) for entry in bank.folder.entries(part, recursive=True)]
    return sum(entry.size or 0 for entry in (*entries, bank.folder.stat(HEAD)))
