"""Putting a ledger's rows together again from whatever files are left of it.

A commit rewrites the last small files with its own rows, and a larger file has a spare. So every commit but the
newest stands in two files, and each row carries its own hash.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import lance
import pyarrow as pa
import pyarrow.compute as pc

from tilebank.errors import LedgerError
from tilebank.store.clients import lance_options, require_reachable
from tilebank.store.events import SCHEMA, SEAL, encode, sound_rows
from tilebank.store.folder import Folder
from tilebank.store.heads import Head, manifests_written, read_head
from tilebank.store.ledger import (
    LANCE_ERRORS,
    SMALL_FRAGMENT,
    Events,
    Ledger,
    by_kind,
    files_of,
    is_damage,
    unreadable,
)
from tilebank.store.ledger_files import DATA, SPARE, as_named, panics_as_errors, read_rows
from tilebank.store.records import LOST_COMMIT, Commit
from tilebank.store.snapshot import Snapshot

FIRST_MANIFEST = 2**64 - 1  # Lance names each after this less its number

Manifests = dict[int, dict[str, int]]  # newest first: the files that each names, with their rows; none if it is damaged


@dataclass(frozen=True)
class Salvage:
    events: Events  # with a stand-in for each commit that is lost, so that no version's number is used twice
    lost: range  # from the first version that lacks a row; those after it are not as they were either
    lost_commits: list[int]  # of which nothing is saved
    lost_rows: int  # from commits of which the rest is saved
    remains: Events  # what can still be read of lost commits
    open_ended: bool  # nothing shows where the ledger ended, so there may have been later versions


class _File(NamedTuple):
    """The sound rows of one file, by version."""

    name: str
    versions: dict[int, pa.Table]
    commits: dict[int, str]  # their ids, where that row is sound
    seal: pa.Table
    size: int  # its rows but the seal, sound or not

    @property
    def last(self) -> int:
        return max(self.versions)

    @property
    def whole(self) -> bool:
        return sum(map(len, self.versions.values())) == self.size


def salvage(folder: Folder) -> Salvage:
    """The newest ledger that can be put together. Nothing is written."""
    followed = False
    for generation in reversed(Ledger(folder).generations()):
        # In this order, so that the rows are seen of each commit that is known to have landed.
        manifests = _manifests(folder, generation)
        files = list(_read_files(folder, generation, manifests))
        if found := _salvage(folder, manifests, files, followed):
            return found
        followed |= bool(folder.names("ledger", generation, DATA) or manifests)
    raise LedgerError(
        f"Too little is left of the ledger of {folder.root} to repair it, and nothing was changed. If a copy or a "
        "backup was cut short, finish it. Otherwise restore a backup with `tilebank backup BACKUP NEW_STORE`."
    )


def _salvage(folder: Folder, manifests: Manifests, files: list[_File], followed: bool) -> Salvage | None:
    """One generation's ledger, if it has the store's identity. `followed` says that a later generation is lost."""
    head = read_head(folder) or Head(0, "")
    newest = max(_reached(manifests, files), head.version)
    # One version further may be a killed writer's. More than that, or any without a head, is not.
    if (furthest := max((file.last for file in files), default=0)) > newest + 1 or not head.commit:
        newest = max(newest, furthest)
    chosen = _winners(files, manifests, head, newest)
    if not chosen:
        return None
    gaps = _gaps(chosen)
    doubtful = {version for version, file in chosen.items() if file.name in gaps or version not in file.commits}
    doubtful -= {version for version, file in chosen.items() if file.whole}  # a share keeps only its last commit's row
    first = min((version for version, file in chosen.items() if version in file.commits), default=min(chosen))
    last = max(chosen)
    seal = chosen[last].seal if chosen[last].last == last else SCHEMA.empty_table()
    torn = doubtful == {last} and len(chosen[last].versions[last]) <= SMALL_FRAGMENT
    # A seal lists rows by their positions, which a lost row shifts. Nothing has been deleted on its word yet.
    shifted = len(seal) and (doubtful or any(version not in chosen for version in range(first, last)))
    remains: Events = {}
    if len(chosen) > 1 and (torn or shifted):
        remains, seal = by_kind(chosen.pop(last).versions[last])[0], SCHEMA.empty_table()
        doubtful.discard(last)

    events = by_kind(pa.concat_tables([*(chosen[version].versions[version] for version in sorted(chosen)), seal]))[0]
    if not {"uuid", "secret"} <= Snapshot(folder, events, newest).settings.keys():
        return None
    commits = events.get(Commit.KIND, SCHEMA.empty_table())
    held = commits["version"].to_pylist()
    absent = sorted(set(range(min(held, default=first), newest + 1)).difference(held))
    events[Commit.KIND] = pa.concat_tables([commits, *map(_stand_in, absent)]).sort_by("version")
    lost = range(min([*doubtful, *absent], default=newest + 1), newest + 1)
    lost_rows = sum(gaps.values()) if doubtful else 0
    lost_commits = [version for version in absent if version not in chosen]
    return Salvage(events, lost, lost_commits, lost_rows, remains, open_ended=followed or not head.commit)


def _gaps(chosen: dict[int, _File]) -> dict[str, int]:
    """How many rows of each damaged file no other file makes up for."""
    damaged = {file.name: file for file in chosen.values() if not file.whole}
    saved = {version: len(file.versions[version]) for version, file in chosen.items()}
    gaps = {name: file.size - sum(saved.get(v, 0) for v in file.versions) for name, file in damaged.items()}
    return {name: gap for name, gap in gaps.items() if gap > 0}


def _stand_in(version: int) -> pa.Table:
    return encode([Commit(uuid.uuid4().hex, time.time(), "lost", LOST_COMMIT)], version)


def _manifests(folder: Folder, generation: int) -> Manifests:
    written = manifests_written(folder, generation)
    stems = (name.removesuffix(".manifest") for name in folder.names("ledger", generation, "_versions"))
    numbers = [FIRST_MANIFEST - int(stem) for stem in stems if stem.isdecimal()]
    manifests: Manifests = {number: {} for number in sorted({*numbers, written}, reverse=True) if number}
    uri, session = folder.uri("ledger", generation), lance.Session(0, 0)
    for number in numbers:
        try:
            with panics_as_errors():
                dataset = lance.dataset(uri, number, storage_options=lance_options(folder.root), session=session)
                manifests[number] = dict(files_of(dataset))
        except LANCE_ERRORS as error:  # it holds no rows, so none is given up
            require_reachable(folder.root, error)
    return manifests


def _read_files(folder: Folder, generation: int, manifests: Manifests) -> Iterator[_File]:
    sizes = {name: rows for files in manifests.values() for name, rows in files.items()}
    for part in DATA, SPARE:
        for name in folder.names("ledger", generation, part):
            try:
                rows = read_rows(folder, f"ledger/{generation}/{part}/{name}")
            except LANCE_ERRORS as error:
                require_reachable(folder.root, error)
                if name.endswith(".lance") and not is_damage(error):  # what cannot be read now is not lost
                    raise unreadable(folder, error) from None
                continue
            if rows.schema.metadata != SCHEMA.metadata:  # a newer format, whose rows may mean something else
                continue
            size = len(rows)
            if not as_named(rows, name):
                size, rows = max(size, sizes.get(name, 0)), rows.filter(sound_rows(rows))
            seal, ids = (rows.filter(pc.equal(rows["kind"], kind)) for kind in (SEAL, Commit.KIND))
            if versions := _by_version(rows.filter(pc.not_equal(rows["kind"], SEAL))):
                commits = dict(zip(ids["version"].to_pylist(), ids["name"].to_pylist(), strict=True))
                yield _File(name, versions, commits, seal, size - len(seal))


def _reached(manifests: Manifests, files: list[_File]) -> int:
    """The newest version that a generation is known to have had. Each of its manifests is one more."""
    lasts = {file.name: file.last for file in files if file.whole}
    for number, named in manifests.items():
        if named and (name := list(named)[-1]) in lasts:
            return lasts[name] + max(manifests) - number
    # Of all the files, that of the first manifest ends at the lowest version.
    return min((file.last for file in files), default=0) + max(manifests, default=1) - 1


def _by_version(rows: pa.Table) -> dict[int, pa.Table]:
    rows, found, start = rows.sort_by("version"), {}, 0  # a stable sort
    for item in pc.value_counts(rows["version"]).to_pylist():
        found[item["values"]] = rows.slice(start, item["counts"])
        start += item["counts"]
    return found


def _winners(files: list[_File], manifests: Manifests, head: Head, newest: int) -> dict[int, _File]:
    """For each version, the file with most of its rows. Others hold commits that lost a race, or never landed."""
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys(chain(*manifests.values())))}
    files = sorted(files, key=lambda file: (ranks.get(file.name, len(ranks)), -file.last))
    ids: dict[int, str] = {}
    claims: dict[int, set[str]] = defaultdict(set)
    for file in files:
        # A writer copies only commits that have landed, so just its own last one may be in doubt.
        landed = {
            v: name for v, name in file.commits.items() if v < file.last or file.name in ranks or name == head.commit
        }
        if all(ids.get(version, name) == name for version, name in landed.items()):
            ids |= landed
            if file.last in file.commits and file.last <= newest:
                claims[file.last].add(file.commits[file.last])
    landed_later = {name: version for version, name in ids.items()}
    for version in sorted(claims.keys() - ids.keys(), reverse=True):
        if len(rivals := claims[version] - landed_later.keys()) == 1:
            ids[version] = rivals.pop()
            landed_later[ids[version]] = version

    chosen: dict[int, _File] = {}
    for file in files:
        for version in file.versions:
            name = file.commits.get(version)
            won = ids.get(version) == name if name else file.name in ranks or version < file.last
            if won and (version not in chosen or _worth(file, version) > _worth(chosen[version], version)):
                chosen[version] = file
    return chosen


def _worth(file: _File, version: int) -> tuple[int, bool, int]:
    return len(file.versions[version]), file.whole, len(file.seal)
