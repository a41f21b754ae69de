"""Choosing what a share holds. Whatever is not picked here does not leave."""

import hashlib
import html
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.names import split_names
from tilebank.progress import log, size, text_table
from tilebank.query.cohort import Cohort, select
from tilebank.store.bank import Bank
from tilebank.store.folder import Folder
from tilebank.store.ledger import exists
from tilebank.store.records import Forgotten, Slide, Vectors
from tilebank.store.share import empty_selection, share_folder, write_share
from tilebank.store.transfer import Cargo, Labels, Moved, travelling

CAUTION = (
    "Embeddings are pseudonymous, not anonymous: whoever holds a slide can find its vectors, and vectors can reveal "
    "what the tissue looks like. Treat them as patient data."
)
SHORTEST_TELLING_ID = 5  # a shorter id may turn up in a label by chance


@dataclass(frozen=True)
class Shared:
    contents: pl.DataFrame  # cohort, tiling, model, dim, patients, slides, tiles, bytes, licence
    labels: list[str]
    ids: pl.DataFrame  # each slide's ids here, and in the share
    pseudonymous: bool
    withdrawn: int  # forgotten patients
    moved: Moved | None = None  # None for a dry run

    @property
    def facts(self) -> list[str]:
        ids = "replaced with keyed pseudonyms" if self.pseudonymous else "as they are in the source"
        return [
            f"Labels: {listing(self.labels, 1000)}.",
            f"Patient and slide ids: {ids}.",
            "Each slide's size and scale, each model's recipe, and opaque tokens for withdrawals are included.",
            "History, file paths, previews and scanner text are not.",
        ]

    @property
    def plan(self) -> str:
        rows = [row | {"bytes": size(row["bytes"])} for row in self.contents.to_dicts()]
        return "\n".join([text_table(rows) or "No slides.", *self.facts, CAUTION])

    @property
    def card(self) -> str:
        rows = [self.contents.columns, ["---"] * self.contents.width]
        rows += [list(map(_markdown, row)) for row in self.contents.rows()]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        use = (
            "Query it in place with `tilebank sql FOLDER QUERY`, check it with `tilebank verify FOLDER`, or copy it "
            "into your own store with `tilebank pull STORE FOLDER`. Pull each update: it carries withdrawals."
        )
        terms = "An encoder's licence may also cover its vectors and the models trained on them."
        facts = "\n".join(f"- {fact}" for fact in self.facts)
        return "\n\n".join(["# Tile embeddings shared with tilebank", table, facts, f"{CAUTION} {terms}", use]) + "\n"

    def __str__(self) -> str:
        if self.moved is None:
            return self.plan
        sent = f"Sent {self.moved.slides:,} ({size(self.moved.bytes)})."
        parts = [f"The share holds {count(len(self.ids), 'slide')}.", sent]
        if self.moved.purged:
            parts.append(f"Removed {self.moved.purged:,}.")
        if self.withdrawn:
            parts.append(f"It carries the withdrawal of {count(self.withdrawn, 'patient')}.")
        return " ".join(parts)


def share(
    bank: Bank,
    destination: str | os.PathLike[str],
    *,
    cohort: str | Iterable[str] | None = None,
    model: str | Iterable[str] | None = None,
    where: str | None = None,
    labels: str | Iterable[str] = (),
    pseudonym_key: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
) -> Shared:
    """Write a self-contained store of a selection, or bring an earlier share at `destination` up to date.

    Only the `labels` named go with it. `pseudonym_key` is a file, made if missing, whose key replaces the ids.
    """
    snapshot, target = bank.refresh(), share_folder(bank.folder, destination)
    chosen = select(snapshot, cohort)
    chosen = chosen.where(where) if where else chosen
    models = [snapshot.model(name).model for name in split_names(model)] if model else list(snapshot.models)
    vectors = snapshot.table(Vectors).filter(pl.col("model").is_in(models)).join(chosen.ids, on=["cohort", "slide_id"])
    for name in models if model else ():
        if len(lacking := chosen.ids.join(vectors.filter(model=name), on=["cohort", "slide_id"], how="anti")):
            log.warning(f"{count(len(lacking), 'selected slide')} without {name}: {listing(lacking['slide_id'])}.")
    if vectors.is_empty() and not exists(target):  # withdrawals may empty an earlier share
        raise empty_selection()
    chosen = replace(chosen, ids=chosen.ids.join(vectors, on=["cohort", "slide_id"], how="semi", maintain_order="left"))

    names = sorted({chosen.catalog.label(name) for name in ([labels] if isinstance(labels, str) else labels)})
    levels = {name: chosen.catalog.levels[name] for name in names if name in chosen.catalog.levels}
    key = _key(Path(pseudonym_key), target, dry_run) if pseudonym_key else None
    selected = set(chosen.ids.select("cohort", "slide_id").rows())
    slides = {
        slide.key: _disguised(travelling(snapshot, slide), key)
        for slide in snapshot.find(Slide, cohort=chosen.catalog.cohorts)
        if slide.key in selected
    }
    # Under pseudonyms it is another cohort: pulling it beside the plain one must not merge the two.
    key_id = _pseudonym(key, "origin") if key else None
    suffix = f"#{key_id}" if key_id else ""
    cargo = Cargo(
        snapshot,
        slides,
        models={name: name for name in models},
        tile_columns={name: name for name, level in levels.items() if level == "tile"},
        origins={name: snapshot.origins[name] + suffix for name in sorted(set(chosen.ids["cohort"]))},
        labels=_labels(chosen, levels, slides),
    )
    if key:
        _refuse_telling_labels(chosen, cargo)

    twins = [slides[place] for place in chosen.ids.select("cohort", "slide_id").rows()]
    ids = chosen.ids.with_columns(
        pl.Series(f"shared_{name}", [getattr(slide, name) for slide in twins], pl.String)
        for name in ("patient_id", "slide_id")
    )
    withdrawn = len({record.patient for record in snapshot.find(Forgotten)})
    shared = Shared(_contents(cargo, vectors), list(levels), ids, key is not None, withdrawn)
    if dry_run:
        return shared
    log.info(f"This leaves the store:\n{shared.plan}")
    return replace(shared, moved=write_share(cargo, target, shared.card, key_id))


def _contents(cargo: Cargo, vectors: pl.DataFrame) -> pl.DataFrame:
    rows = [(name, model.dim, model.licence or "not recorded") for name, model in cargo.source.models.items()]
    models = pl.DataFrame(rows, {"model": str, "dim": int, "licence": str}, orient="row")
    keys = ["cohort", "tiling", "model", "dim"]
    totals = {
        "patients": pl.n_unique("patient_id"),
        "slides": pl.len(),
        "tiles": pl.sum("rows"),
        "bytes": pl.sum("size"),
    }
    return vectors.join(models, on="model").group_by(keys).agg(**totals, licence=pl.first("licence")).sort(keys)


def _labels(chosen: Cohort, levels: Mapping[str, str], slides: Mapping[tuple[str, ...], Slide]) -> Labels:
    """The values of the labels named, derived ones included, under the share's ids."""
    labels: dict[tuple[str, str], tuple[list[str], dict[str, dict[str, str]]]] = {}
    held = {column.key for column in chosen.catalog.columns}
    for level in ("patient", "slide"):
        names = [name for name in levels if levels[name] == level]
        for row in chosen.labels(*names, text=True).iter_rows(named=True) if names else ():
            slide = slides[row["cohort"], row["slide_id"]]
            _, rows = labels.setdefault((slide.cohort, level), ([n for n in names if (slide.cohort, n) in held], {}))
            rows[getattr(slide, f"{level}_id")] = {name: row[name] for name in names if row[name] is not None}
    return labels


def _key(path: Path, target: Folder, dry_run: bool) -> bytes:
    if path.resolve().is_relative_to(target.root):
        raise InputError(f"The key {path} would travel with the share. Keep it somewhere else.")
    if not path.exists():
        if exists(target) and not dry_run:
            raise InputError(
                f"There is no key at {path}, and a new one would rename everyone in {target.root}. "
                "Check the path, or share to a new folder."
            )
        path.touch(0o600, exist_ok=False)
        try:
            path.write_text(secrets.token_hex(32) + "\n")
        except OSError:
            path.unlink()
            raise
        log.info(f"Made the key {path}. Keep it at home: updates need it.")
    if len(key := path.read_bytes().strip()) < 16:
        raise InputError(f"{path} is too short for a key. Name a file that does not exist yet, and one is made.")
    return hashlib.blake2b(key).digest()


def _pseudonym(key: bytes, *parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(), key=key, digest_size=10).hexdigest()


def _disguised(slide: Slide, key: bytes | None) -> Slide:
    if key is None:
        return slide
    patient = "P" + _pseudonym(key, "patient", slide.cohort, slide.patient_id)
    name = "S" + _pseudonym(key, "slide", slide.cohort, slide.slide_id)
    return replace(slide, patient_id=patient, slide_id=name, patient_guessed=False, fingerprint=None)


def _refuse_telling_labels(chosen: Cohort, cargo: Cargo) -> None:
    """A label such as a patch's file name would undo the pseudonyms."""
    ids = pl.concat([chosen.ids["patient_id"], chosen.ids["slide_id"]]).unique()
    telling = ids.filter(ids.str.len_chars() >= SHORTEST_TELLING_ID).to_list()

    def check(values: pl.DataFrame) -> None:
        for column in values.select(pl.col(pl.String)).iter_columns():
            if len(found := column.filter(column.str.contains_any(telling))):
                raise InputError(f"The label {column.name} holds a real id ({found[0]!r}). Leave it out of the share.")

    for names, rows in cargo.labels.values() if telling else ():
        check(pl.DataFrame(list(rows.values()), dict.fromkeys(names, pl.String)))
    tables = (cargo.source.read_side(side).select(cargo.tile_columns.keys() & side.columns) for side in cargo.sides)
    if telling and (frames := [pl.DataFrame(table) for table in tables]):
        check(pl.concat(frames, how="diagonal"))


def _markdown(value: object) -> str:
    return re.sub(r"([\\`*\[\]|])", r"\\\1", html.escape(" ".join(str(value).split()), quote=False))
