"""Checking every file against its record."""

import errno
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from tilebank.errors import StoreError, count, listing
from tilebank.output.progress import progress, size
from tilebank.store.bank import Bank, named_files
from tilebank.store.io import files
from tilebank.store.io.clients import cause, require_reachable
from tilebank.store.io.files import LANCE_ERRORS
from tilebank.store.io.folder import Folder
from tilebank.store.ledger.rows import newest_head
from tilebank.store.ledger.table import PATIENCE, Ledger, back_off, is_damage
from tilebank.store.maintain.erasing import ERASING, leftovers
from tilebank.store.records import FILE_KINDS, Commit, Damaged, Deleted, Event, Tag
from tilebank.store.snapshot import Snapshot

DAMAGE_COLUMNS = ("cohort", "slide_id", "tiling", "model", "kind", "file", "problem", "used_by")
NOW = "this version"
PAST = "past versions"
GIVEN_UP = " (given up by repair)"  # after a tag's name


@dataclass(frozen=True)
class Verification:
    files: int
    bytes: int
    damage: pl.DataFrame  # a row per damaged file; `used_by` is this version, a tag, or only past versions
    unfinished: bool  # a `forget` was interrupted
    leftovers: list[str]  # files and folders that were erased, and that a copy has brought back

    @property
    def ok(self) -> bool:
        return not self.unfinished and not self.leftovers and self.damage.filter(~harmless()).is_empty()

    def __str__(self) -> str:
        lines = [f"Checked {count(self.files, 'file')} ({size(self.bytes)}): {len(self.damage) or 'none'} damaged."]
        users = set(self.damage["used_by"])
        if NOW in users:
            lines.append("Ingest, import or pull the slides named again, which repairs them.")
        if users - {PAST}:
            lines.append("`tilebank repair` takes the files from a backup (--from), or else gives them up.")
        if PAST in users:
            lines.append("Files of past versions harm nothing else, and gc frees them in time.")
        if self.unfinished:
            lines.append("An erasure is unfinished: run that `tilebank forget` again, or `tilebank gc`.")
        elif self.leftovers:
            lines.append(
                f"Erased data is on the disk ({listing(self.leftovers, 3)}), as when an update is copied over an older "
                "copy. `tilebank gc` deletes it."
            )
        return " ".join(lines)


def verify(bank: Bank, *, quick: bool = False) -> Verification:
    """Check each file's size, hash and shape; with `quick`, its size alone.

    Damage is recorded where the store is writable. Reads then refuse those files, and ingest writes them anew.
    """
    require_sound_ledger(bank.folder)
    snapshot = bank.refresh()
    records = stored_files(snapshot, everything=not bank.ref)
    problems = find_problems(snapshot, records, quick)
    if problems or snapshot.damaged:
        bank.refresh()  # gc and forget delete files beside a long check
        problems = {file: problems[file] for file in problems.keys() & named_files(bank.latest)}
        mended = snapshot.damaged.intersection(records["file"]) - problems.keys()
        with suppress(StoreError):  # a read-only store can be checked all the same
            bank.commit(lambda latest: findings(latest, problems, mended), "verify")
    damage = describe_damage(bank.snapshot, records, problems)
    erased = _lasting_leftovers(bank)
    return Verification(len(records), int(records["size"].sum()), damage, ERASING in bank.latest.settings, erased)


def harmless() -> pl.Expr:
    """An expression for the rows of `describe_damage` that need nothing done."""
    return (pl.col("used_by") == PAST) | pl.col("used_by").str.ends_with(GIVEN_UP)


def require_sound_ledger(folder: Folder) -> Ledger:
    """Read the ledger afresh, spares included: an open handle holds rows that may have been damaged since."""
    ledger = Ledger(folder)
    ledger.refresh()
    ledger.require_sound_spares()
    return ledger


def find_problems(snapshot: Snapshot, records: pl.DataFrame, quick: bool = False) -> dict[str, str]:
    """What is wrong with each of these `stored_files` that is not as recorded."""
    # Asking Lance costs more than hashing a small file, and files of one size and model have one shape.
    shape = pl.struct("kind", "model", "rows", "size")
    records = records.with_columns(ask=shape.is_first_distinct())
    problems = _problems(snapshot, records, quick)
    if problems and not quick:  # a file with a problem vouches for no other
        failed = pl.col("file").is_in(list(problems))
        doubted = records.filter((failed & pl.col("ask")).any().over(shape) & ~failed)
        problems |= _problems(snapshot, doubted.with_columns(ask=True), quick)
    return problems


def findings(snapshot: Snapshot, damaged: Iterable[str], mended: Iterable[str]) -> Iterator[Event]:
    """The events that make reads refuse the `damaged` files, and take the `mended` ones again."""
    yield from (Damaged(file) for file in named_files(snapshot).intersection(damaged) - snapshot.damaged)
    yield from (Deleted(Damaged(file)) for file in snapshot.damaged.intersection(mended))


def _lasting_leftovers(bank: Bank) -> list[str]:
    """The erased files that are still there after a short wait: a writer at work leaves some briefly."""
    for attempt in range(PATIENCE):
        if not (found := leftovers(bank, unnamed=True)):
            break
        back_off(2 * attempt)
        bank.refresh()
    return found


def stored_files(snapshot: Snapshot, everything: bool = True) -> pl.DataFrame:
    """A row per file that this version names, or that any version up to it does."""
    columns = ["kind", "cohort", "slide_id", "tiling", "model", "file", "size", "checksum", "rows"]
    frames = []
    for kind in FILE_KINDS:
        events = pl.DataFrame(snapshot.history(kind).select([*columns, "deleted"])).filter(~pl.col("deleted"))
        frames.append(events if everything else events.join(snapshot.table(kind), on="file", how="semi"))
    return pl.concat(frames).select(columns).unique("file", maintain_order=True)


def _problems(snapshot: Snapshot, records: pl.DataFrame, quick: bool) -> dict[str, str]:
    problems = {}
    remote = snapshot.folder.remote
    sizes = snapshot.folder.sizes(records["file"])
    with (
        ThreadPoolExecutor(16 if remote else 4) as pool,
        progress(unit="B", total=int(records["size"].sum()), unit_scale=True) as bar,
    ):
        for start in range(0, len(records), 1024):
            rows = records.slice(start, 1024).to_dicts()
            found = sizes[start : start + 1024]
            check = partial(_problem, snapshot, quick)
            threaded = not quick and (remote or sum(row["size"] for row in rows) > len(rows) << 17)
            results = pool.map(check, rows, found) if threaded else map(check, rows, found)
            for row, problem in zip(rows, results, strict=True):
                bar.update(row["size"])
                if problem:
                    problems[row["file"]] = problem
    return problems


def _problem(snapshot: Snapshot, quick: bool, row: dict[str, Any], found: int | None) -> str | None:
    """What is wrong with one file, if anything. `found` is its size on the disk."""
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
    except LANCE_ERRORS as error:
        require_reachable(snapshot.folder.root, error)
        if not is_damage(error) and cause(error) != os.strerror(errno.EIO):  # such as permissions
            raise StoreError(f"Cannot read {uri} ({cause(error)}), so nothing is known of it.") from None
        return f"unreadable: {cause(error)}"
    return None


def describe_damage(snapshot: Snapshot, records: pl.DataFrame, problems: dict[str, str]) -> pl.DataFrame:
    """A row for each damaged file, with its slide and what needs it."""
    users = {f"tag {tag.name}": snapshot.at(tag.target) for tag in snapshot.find(Tag)} | {NOW: snapshot}
    used_by: dict[str, str] = {}
    if problems:
        for name, version in users.items():
            used_by |= dict.fromkeys(problems.keys() & set(stored_files(version, everything=False)["file"]), name)
    for file in given_up(snapshot).intersection(used_by):
        if used_by[file] != NOW:
            used_by[file] += GIVEN_UP
    rows = [(file, problem, used_by.get(file, PAST)) for file, problem in problems.items()]
    found = pl.DataFrame(rows, dict.fromkeys(("file", "problem", "used_by"), pl.String), orient="row")
    return records.join(found, on="file").select(DAMAGE_COLUMNS).sort("cohort", "slide_id", "model")


def given_up(snapshot: Snapshot) -> set[str]:
    """The files that were known to be damaged at the last repair."""
    if not snapshot.damaged:
        return set()
    repairs = snapshot.at(newest_head(snapshot.events).version).table(Commit).filter(action="repair")
    return set(snapshot.table(Damaged).filter(pl.col("version") <= max(repairs["version"], default=-1))["file"])
