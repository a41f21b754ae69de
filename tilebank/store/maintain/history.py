"""Versions: the log, tags, the difference between two, and going back."""

import re
from collections.abc import Iterator
from typing import Any

import polars as pl
import pyarrow.compute as pc

from tilebank.errors import ConflictError, UsageError
from tilebank.store.bank import Bank
from tilebank.store.maintain.status import describe_tag
from tilebank.store.published.table import republish
from tilebank.store.records import (
    CONTENT_KINDS,
    EVERY_TILING,
    Attachment,
    CohortOrigin,
    Column,
    Commit,
    Computation,
    Deleted,
    Event,
    Model,
    Outcome,
    PatientLabels,
    Record,
    Slide,
    SlideLabels,
    Tag,
    TileColumns,
    Vectors,
)
from tilebank.store.snapshot import Snapshot

DIFF_COLUMNS = ("change", "kind", "cohort", "id", "name", "before", "after")

# How `diff` shows each kind: its word, the field that names the part, and the fields whose values it gives.
_SHOWN: dict[type[Record], tuple[str, str | None, tuple[str, ...]]] = {
    Model: ("model", "model", ("dim", "dtype", "recipe")),
    Slide: ("slide", None, ("patient_id", "mpp", "fingerprint")),
    Vectors: ("features", "model", ("tiling", "rows", "content")),
    TileColumns: ("tile columns", "name", ("columns", "checksum")),
    Outcome: ("not stored", "tiling", ("state",)),
    Column: ("label column", "name", ("level", "expression")),
    Computation: ("computed column", "name", ("made_by",)),
    Attachment: ("outlines", "name", ("checksum",)),
}


def log(bank: Bank) -> pl.DataFrame:
    """A row per command, newest first: its last version, its UTC time, and how many records it changed."""
    time = pl.from_epoch(pl.max("time").cast(pl.Int64)).dt.to_string("%F %T")
    commits = bank.snapshot.table(Commit)
    tags = {tag.name: (tag.target, describe_tag(tag)) for tag in bank.snapshot.find(Tag)}
    tagged = pl.DataFrame(list(tags.values()), {"version": pl.Int64, "tag": pl.String}, orient="row")
    tagged = tagged.group_by("version").agg(pl.col("tag").str.join("; "))
    runs = commits.join(tagged, on="version", how="left").group_by("run")
    summary = runs.agg(
        pl.max("version"),
        time,
        pl.first("action").alias("command"),
        pl.sum("slides", "features", "labels"),
        pl.col("tag").str.join("; ").replace("", None).alias("tags"),
    )
    return summary.drop("run").sort("version", descending=True)


def tag(bank: Bank, name: str, *, delete: bool = False) -> int:
    """Name the version that this handle reads, which `gc` then keeps. Returns that version."""
    if not re.fullmatch(r"[\w.-]+", name) or name.isdecimal():
        raise UsageError(f"{name!r} cannot name a tag. Use letters, digits, '.', '_' and '-', and not digits alone.")
    target = bank.snapshot.version
    writer = Bank(bank.folder.root) if bank.ref else bank

    def change(snapshot: Snapshot) -> list[Event]:
        held = snapshot.get(Tag, name)
        writer.resolve(name if delete else target)
        if held is None:
            return [Tag(name, target)]
        if delete:
            return [Deleted(held)]
        if any(changes(snapshot.at(held.target), snapshot.at(target), kind) for kind in CONTENT_KINDS):
            raise ConflictError(
                f"The tag {name!r} names version {held.target}. Choose another name, or delete it first."
            )
        return []

    writer.commit(change, f"{'delete tag' if delete else 'tag'} {name}")
    return target if delete else writer.resolve(name).version


def restore(bank: Bank, ref: str | int) -> int:
    """Make a new version equal to an old one, less any patient forgotten since. Returns the new version."""

    def change(snapshot: Snapshot) -> Iterator[Event]:
        old = bank.resolve(ref)
        for kind in CONTENT_KINDS:
            if kind is CohortOrigin:  # a cohort's name keeps its origin: `forget` needs it for the versions in between
                continue
            for now, then in changes(snapshot, old, kind):
                yield Deleted(now) if then is None else then

    bank.commit(change, f"restore {ref}")
    republish(bank)
    return bank.snapshot.version


def diff(bank: Bank, before: str | int, after: str | int | None = None) -> pl.DataFrame:
    """A row for each slide, model and label value that differs between two tags or versions, or since one."""
    old = bank.resolve(before)
    new = bank.snapshot if after is None else bank.resolve(after)
    rows = []
    for kind, (word, part, fields) in _SHOWN.items():
        for pair in changes(old, new, kind):
            values = vars(pair[0] or pair[1])
            if kind is Attachment and values["tiling"] != EVERY_TILING:  # a preview
                continue
            place = (values.get("cohort"), values.get("slide_id"), values.get(part or ""))
            rows.append((word, *place, *(record and _describe(record, fields) for record in pair)))
    for kind in (PatientLabels, SlideLabels):
        for was, now in changes(old, new, kind):
            a, b = was.values if was else {}, now.values if now else {}
            rows += [(kind.KIND[:-1].replace("_", " "), *(was or now).key, n, a.get(n), b.get(n)) for n in a | b]
    table = [(_change_word(a, b), *row, a, b) for *row, a, b in rows if a != b]
    return pl.DataFrame(table, dict.fromkeys(DIFF_COLUMNS, pl.String), orient="row")


def changes(a: Snapshot, b: Snapshot, kind: type[Record]) -> list[tuple[Any, Any]]:
    """The records that differ, each as it is in `a` and in `b`, with None for one that is absent."""
    early, late = sorted((a, b), key=lambda snapshot: snapshot.version)
    rows = late.history(kind)
    field = kind.KEY[:2][-1]
    touched = pc.unique(rows[field].filter(pc.greater(rows["version"], early.version))).to_pylist()
    left, right = ({record.key: record for record in side.find(kind, **{field: touched})} for side in (a, b))
    return [(left.get(key), right.get(key)) for key in sorted(left | right) if left.get(key) != right.get(key)]


def _change_word(before: object, after: object) -> str:
    if before is None:
        return "added"
    return "removed" if after is None else "changed"


def _describe(record: Record, fields: tuple[str, ...]) -> str:
    return " ".join(f"{name}={value}" for name in fields if (value := getattr(record, name)) is not None)
