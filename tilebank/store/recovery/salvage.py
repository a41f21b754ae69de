"""Putting a ledger together again from whatever files are left of it.

A commit rewrites the last small files with its own rows, and a larger file has a spare. So every commit but the
newest stands in two files, and each row carries its own hash.
"""

import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain

import pyarrow as pa

from tilebank.errors import LedgerError
from tilebank.store.io.folder import Folder
from tilebank.store.ledger.events import SCHEMA, encode
from tilebank.store.ledger.heads import Head, read_head
from tilebank.store.ledger.row_files import DATA
from tilebank.store.ledger.rows import Events, by_kind, holds, newest_head
from tilebank.store.ledger.table import SMALL_FRAGMENT, Ledger
from tilebank.store.records import LOST_COMMIT, Commit
from tilebank.store.recovery.remains import DamagedRow, Manifests, RowFile, read_files, read_manifests
from tilebank.store.snapshot import Snapshot


@dataclass(frozen=True)
class Salvage:
    """A ledger that was put together from its remains, and what it lacks."""

    events: Events  # with a stand-in for each commit that is lost, so that no version's number is used twice
    last: Head  # the newest commit of which anything is saved
    lost: range  # from the first version that lacks a row; those after it are not as they were either
    lost_commits: list[int]  # of which nothing is saved
    lost_rows: list[DamagedRow] = field(default_factory=list)  # from commits of which the rest is saved
    remains: Events = field(default_factory=dict)  # what can still be read of lost commits
    open_ended: bool = False  # nothing shows where the ledger ended, so there may have been later versions
    mixed: bool = False  # the folder also holds commits of a copy that went another way


def salvage(folder: Folder, backup: Snapshot | None = None) -> Salvage:
    """The newest ledger that can be put together, with the help of a backup's. Nothing is written."""
    head = read_head(folder)
    found = []
    followed = False
    spare_rows = pa.concat_tables(backup.events.values()) if backup else SCHEMA.empty_table()
    for generation in reversed(Ledger(folder).generations()):
        # In this order, so that the rows are seen of each commit that is known to have landed.
        manifests = read_manifests(folder, generation)
        files = list(read_files(folder, generation, manifests, spare_rows))
        if saved := _salvage(folder, manifests, files, head):
            found.append(replace(saved, open_ended=followed or not head))
        else:
            followed |= bool(folder.names("ledger", generation, DATA) or manifests)
    if not found:
        raise LedgerError(
            f"Too little is left of the ledger of {folder.root} to repair it, and nothing was changed. If a copy or a "
            "backup was cut short, finish it. Otherwise restore a backup with `tilebank backup BACKUP NEW_STORE`."
        )
    # Not simply the highest generation: a backup numbers its own, and may have been copied over the store.
    best = max(found, key=lambda saved: (saved.last.version, -len(saved.lost)))
    if backup and backup.version >= best.lost.start and holds(backup.events, best.last):
        best = _completed(backup.events, newest_head(backup.events), max(best.lost.stop - 1, backup.version))
    ends = [saved.last for saved in found] + ([head] if head else [])
    return replace(best, mixed=any(end.version not in best.lost and not holds(best.events, end, True) for end in ends))


def _salvage(folder: Folder, manifests: Manifests, files: list[RowFile], head: Head | None) -> Salvage | None:
    """One generation's ledger, if it has the store's identity."""
    newest = max(_reached(manifests, files), head.version if head else 0)
    # One version further may be a killed writer's. More than that, or any without a head, is not.
    furthest = max((file.last for file in files), default=0)
    if furthest > newest + 1 or not head:
        newest = max(newest, furthest)
    chosen = _winners(files, manifests, head, newest)
    if not chosen:
        return None
    gapped = _with_gaps(chosen)
    last = max(chosen)
    doubtful = {version for version, file in chosen.items() if file.name in gapped}
    first = min((version for version, file in chosen.items() if version in file.commits), default=min(chosen))
    seal = chosen[last].seal if chosen[last].last == last else SCHEMA.empty_table()
    torn = doubtful == {last} and len(chosen[last].versions[last]) <= SMALL_FRAGMENT
    # A seal lists rows by their positions, which a lost row shifts. Nothing has been deleted on its word yet.
    shifted = len(seal) and (doubtful or any(version not in chosen for version in range(first, last)))
    remains: Events = {}
    if len(chosen) > 1 and (torn or shifted):
        remains = by_kind(chosen.pop(last).versions[last])[0]
        seal = SCHEMA.empty_table()

    rows = pa.concat_tables([chosen[version].versions[version] for version in sorted(chosen)])
    events = by_kind(pa.concat_tables([rows, seal]))[0]
    if not {"uuid", "secret"} <= Snapshot(folder, events, newest).settings.keys():
        return None
    saved = _completed(events, Head(max(chosen), chosen[max(chosen)].commits.get(max(chosen), "")), newest)
    damaged = [row for file in gapped.values() for row in file.damaged] if doubtful & chosen.keys() else []
    held = set(rows["row_hash"].to_pylist()) if damaged else set()
    lost_rows = [row for row in damaged if held.isdisjoint(row.hashes)]
    start = min([saved.lost.start, *(max(row.earliest, min(doubtful)) for row in lost_rows)])
    lost_commits = [version for version in saved.lost_commits if version not in chosen]
    return replace(
        saved, lost=range(start, newest + 1), lost_commits=lost_commits, lost_rows=lost_rows, remains=remains
    )


def _completed(events: Events, last: Head, newest: int) -> Salvage:
    """A ledger with a stand-in for each commit up to `newest` that it lacks."""
    commits = events.get(Commit.KIND, SCHEMA.empty_table())
    held = commits["version"].to_pylist()
    absent = sorted(set(range(min(held, default=last.version), newest + 1)).difference(held))
    stand_ins = [encode([Commit(uuid.uuid4().hex, time.time(), "lost", LOST_COMMIT)], version) for version in absent]
    events = events | {Commit.KIND: pa.concat_tables([commits, *stand_ins]).sort_by("version")}
    return Salvage(events, last, range(min(absent, default=newest + 1), newest + 1), absent)


def _with_gaps(chosen: dict[int, RowFile]) -> dict[str, RowFile]:
    """The damaged files for whose rows other files do not make up, by name."""
    damaged = {file.name: file for file in chosen.values() if file.damaged}
    saved = {version: len(file.versions[version]) for version, file in chosen.items()}
    return {name: file for name, file in damaged.items() if file.size > sum(saved.get(v, 0) for v in file.versions)}


def _reached(manifests: Manifests, files: list[RowFile]) -> int:
    """The newest version that a generation is known to have had. Each of its manifests is one more."""
    lasts = {file.name: file.last for file in files if not file.damaged}
    for number, named in manifests.items():
        if named and (name := list(named)[-1]) in lasts:
            return lasts[name] + max(manifests) - number
    # Of all the files, that of the first manifest ends at the lowest version.
    return min((file.last for file in files), default=0) + max(manifests, default=1) - 1


def _winners(files: list[RowFile], manifests: Manifests, head: Head | None, newest: int) -> dict[int, RowFile]:
    """For each version, the file with most of its rows. Others hold commits that lost a race, or never landed."""
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys(chain(*manifests.values())))}
    files = sorted(files, key=lambda file: (ranks.get(file.name, len(ranks)), -file.last))
    ids: dict[int, str] = {}
    claims: dict[int, set[str]] = defaultdict(set)
    for file in files:
        # A writer copies only commits that have landed, so just its own last one may be in doubt.
        landed = {
            v: name for v, name in file.commits.items() if v < file.last or file.name in ranks or (v, name) == head
        }
        if all(ids.get(version, name) == name for version, name in landed.items()):
            ids |= landed
            if file.last in file.commits and file.last <= newest:
                claims[file.last].add(file.commits[file.last])
    for version in sorted(claims.keys() - ids.keys(), reverse=True):
        if len(rivals := claims[version].difference(ids.values())) == 1:  # a loser lands later, under the same id
            ids[version] = rivals.pop()

    chosen: dict[int, RowFile] = {}
    for file in files:
        for version in file.versions:
            name = file.commits.get(version)
            won = ids.get(version) == name if name else file.name in ranks or version < file.last
            if won and (version not in chosen or _worth(file, version) > _worth(chosen[version], version)):
                chosen[version] = file
    return chosen


def _worth(file: RowFile, version: int) -> tuple[int, bool, int]:
    """A sort key for the files that hold a version: the more complete, the higher."""
    return len(file.versions[version]), not file.damaged, len(file.seal)
