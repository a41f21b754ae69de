"""Checking every file against its record."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from tilebank.errors import StoreError, count
from tilebank.progress import progress, size
from tilebank.store import files
from tilebank.store.bank import Bank
from tilebank.store.clients import cause
from tilebank.store.erasing import ERASING
from tilebank.store.events import altered
from tilebank.store.ledger import LANCE_ERRORS
from tilebank.store.records import FILE_KINDS, Damaged, Deleted, Event, Tag
from tilebank.store.snapshot import Snapshot

DAMAGE_COLUMNS = ("cohort", "slide_id", "tiling", "model", "kind", "file", "problem", "used_by")
PAST = "past versions"


@dataclass(frozen=True)
class Verification:
    files: int
    bytes: int
    damage: pl.DataFrame  # a row per damaged file; `used_by` is this version, a tag, or only past versions
    unfinished: bool  # a `forget` was interrupted

    @property
    def ok(self) -> bool:
        return not self.unfinished and (self.damage["used_by"] == PAST).all()

    def __str__(self) -> str:
        lines = [f"Checked {count(self.files, 'file')} ({size(self.bytes)}): {len(self.damage) or 'none'} damaged."]
        users = set(self.damage["used_by"])
        if "this version" in users:
            lines.append("Ingest, import or pull the slides named again, which repairs them.")
        if any(user.startswith("tag") for user in users):
            lines.append("For a tag, copy the file back from a backup, or delete the tag.")
        if PAST in users:
            lines.append("Files of past versions harm nothing else, and gc frees them in time.")
        if self.unfinished:
            lines.append("An erasure is unfinished: run that `tilebank forget` again, or `tilebank gc`.")
        return " ".join(lines)


def verify(bank: Bank, *, quick: bool = False) -> Verification:
    """Check each file's size, hash and shape; with `quick`, its size alone.

    Damage is recorded where the store is writable. Reads then refuse those files, and ingest writes them anew.
    """
    snapshot = bank.refresh()
    if not quick:
        require_sound_ledger(snapshot)
    records = stored_files(snapshot, everything=not bank.ref)
    # Asking Lance costs more than hashing a small file, and files of one size and model have one shape.
    shape = pl.struct("kind", "model", "rows", "size")
    records, known = records.with_columns(ask=shape.is_first_distinct()), snapshot.damaged
    problems = _problems(snapshot, records, quick)
    if problems and not quick:  # a file with a problem vouches for no other
        failed = pl.col("file").is_in(list(problems))
        doubted = records.filter((failed & pl.col("ask")).any().over(shape) & ~failed)
        problems |= _problems(snapshot, doubted.with_columns(ask=True), quick)

    def record_findings(latest: Snapshot) -> Iterator[Event]:
        # gc and forget delete files beside a long check.
        for file in problems.keys() - set(stored_files(latest)["file"]):
            del problems[file]
        yield from (Damaged(file) for file in problems.keys() - latest.damaged)
        yield from (Deleted(Damaged(file)) for file in known.intersection(records["file"]) - problems.keys())

    if problems or known:
        with suppress(StoreError):  # a read-only store can be checked all the same
            bank.commit(record_findings, "verify")
    damage = _describe(bank.snapshot, records, problems)
    return Verification(len(records), int(records["size"].sum()), damage, ERASING in bank.latest.settings)


def require_sound_ledger(snapshot: Snapshot) -> None:
    if rows := sum(altered(events) for events in snapshot.events.values()):
        raise StoreError(f"{snapshot.folder.uri('ledger')} is damaged in {count(rows, 'row')}. Get a fresh copy of it.")


def stored_files(snapshot: Snapshot, everything: bool = True) -> pl.DataFrame:
    """A row per file that this version names, or that any version up to it does."""
    columns = ["kind", "cohort", "slide_id", "tiling", "model", "file", "size", "checksum", "rows"]
    frames = []
    for kind in FILE_KINDS:
        events = pl.DataFrame(snapshot.history(kind).select([*columns, "deleted"])).filter(~pl.col("deleted"))
        frames.append(events if everything else events.join(snapshot.table(kind), on="file", how="semi"))
    return pl.concat(frames).select(columns).unique("file", maintain_order=True)


def _problems(snapshot: Snapshot, records: pl.DataFrame, quick: bool) -> dict[str, str]:
    problems, remote, sizes = {}, snapshot.folder.remote, snapshot.folder.sizes(records["file"])
    with (
        ThreadPoolExecutor(16 if remote else 4) as pool,
        progress(unit="B", total=int(records["size"].sum()), unit_scale=True) as bar,
    ):
        for start in range(0, len(records), 1024):
            rows, found = records.slice(start, 1024).to_dicts(), sizes[start : start + 1024]
            check = partial(_problem, snapshot, quick)
            threaded = not quick and (remote or sum(row["size"] for row in rows) > len(rows) << 17)
            for row, problem in zip(rows, (pool.map if threaded else map)(check, rows, found), strict=True):
                bar.update(row["size"])
                if problem:
                    problems[row["file"]] = problem
    return problems


def _problem(snapshot: Snapshot, quick: bool, row: dict[str, Any], found: int | None) -> str | None:
    uri = snapshot.folder.file(row["file"])
    if found != row["size"]:
        return "missing" if found is None else f"{found} bytes, not {row['size']}"
    if quick:
        return "damaged at an earlier check" if row["file"] in snapshot.damaged else None
    try:
        if files.measure(uri) != (row["size"], row["checksum"]):
            return "its hash differs"
        if row["ask"] and row["rows"] is not None and (rows := files.reader(uri).num_rows()) != row["rows"]:
            return f"{rows} rows, not {row['rows']}"
    except PermissionError:
        raise
    except LANCE_ERRORS as error:
        return f"unreadable: {cause(error)}"
    return None


def _describe(snapshot: Snapshot, records: pl.DataFrame, problems: dict[str, str]) -> pl.DataFrame:
    users = {f"tag {tag.name}": snapshot.at(tag.target) for tag in snapshot.find(Tag)} | {"this version": snapshot}
    used_by: dict[str, str] = {}
    for name, version in users.items() if problems else ():
        used_by |= dict.fromkeys(problems.keys() & set(stored_files(version, everything=False)["file"]), name)
    rows = [(file, problem, used_by.get(file, PAST)) for file, problem in problems.items()]
    found = pl.DataFrame(rows, dict.fromkeys(("file", "problem", "used_by"), pl.String), orient="row")
    return records.join(found, on="file").select(DAMAGE_COLUMNS).sort("cohort", "slide_id", "model")
