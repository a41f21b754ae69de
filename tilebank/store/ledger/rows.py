"""A ledger's rows in memory, sorted by kind, and whether one ledger continues another."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tilebank.store.ledger.events import ARGUMENTS, SCHEMA, SEAL, without_argument
from tilebank.store.ledger.heads import Head

SHARE = "share of"  # the setting that makes a store a share

Events = dict[str, pa.Table]  # rows by kind, oldest first
Drop = dict[str, list[int]]  # positions in those tables


def by_kind(rows: pa.Table, events: Events | None = None) -> tuple[Events, bool]:
    """Sort rows into `events`, and say whether they end in a seal. The rows that it lists are left out."""
    events = dict(events or {})  # snapshots keep the old one
    for kind in pc.unique(rows["kind"]).to_pylist():
        added = rows.filter(pc.equal(rows["kind"], kind))
        events[kind] = extend(events[kind], added) if kind in events else added.combine_chunks()
    if SEAL not in events:
        return events, False
    for kind, positions in json.loads(events.pop(SEAL)["data"][0].as_py()).items():
        if kind == ARGUMENTS:
            events["commit"] = without_argument(events["commit"], positions)
        else:
            events[kind] = events[kind].take(np.delete(np.arange(len(events[kind])), positions))
    return events, True


def extend(table: pa.Table, rows: pa.Table) -> pa.Table:
    """Append without copying the large first chunk, and without letting small ones pile up."""
    table = pa.concat_tables([table, rows])
    chunks = table["version"].chunks
    if len(chunks) <= 8:
        return table
    return pa.concat_tables([table.slice(0, len(chunks[0])), table.slice(len(chunks[0])).combine_chunks()])


def newest_head(events: Events) -> Head:
    commits = events["commit"]
    return Head(commits["version"][-1].as_py(), commits["name"][-1].as_py())


def holds(events: Events, head: Head, squashed: bool = False) -> bool:
    """Whether a commit is among these. A share keeps only its last: `squashed` is the answer for earlier ones."""
    commits = events["commit"]
    place = head.version - commits["version"][0].as_py()
    return squashed if place < 0 else place < len(commits) and commits["name"][place].as_py() == head.commit


def continues(events: Events, earlier: Events) -> bool:
    """Whether a ledger is an earlier one, with or without further commits."""
    head = newest_head(earlier)
    if holds(events, head):
        return True
    return holds(events, head, squashed=True) and setting(events, "uuid") == setting(earlier, "uuid")


def require_whole(events: Events) -> None:
    """Refuse a ledger that lacks a version or the store's UUID.

    Each file may be sound while a damaged manifest leaves one out.
    """
    versions = events.get("commit", SCHEMA.empty_table())["version"]
    consecutive = len(versions) and versions[-1].as_py() - versions[0].as_py() + 1 == len(versions)
    if not consecutive or not setting(events, "uuid"):
        raise ValueError("some of its versions are missing")


def setting(events: Events, name: str) -> list[str]:
    """The `data` of every row of one setting, oldest first."""
    settings = events.get("setting", SCHEMA.empty_table())
    return list(settings["data"].filter(pc.equal(settings["name"], name)).to_pylist())
