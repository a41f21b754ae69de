"""Choosing what a share holds. Whatever is not picked here does not leave."""

import hashlib
import html
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from tilebank.errors import ConflictError, InputError, QueryError, count, listing
from tilebank.exchange.identifiers import refuse_identifiers
from tilebank.exchange.options import ShareOptions
from tilebank.exchange.parts import GridParts, added_tiles
from tilebank.exchange.pseudonyms import pseudonym, pseudonymised, with_site_tokens
from tilebank.exchange.selections import TILES, ShareRequest
from tilebank.exchange.sending import (
    earlier_share,
    empty_selection,
    require_same_ids,
    send_withdrawals,
    share_folder,
    withdrawn_tokens,
    write_share,
)
from tilebank.exchange.transfer import Labels, Moved, TransferPlan, for_transfer
from tilebank.options import takes
from tilebank.output.progress import log, size, text_table
from tilebank.query.cohort import Cohort, select
from tilebank.query.labels.catalog import SLIDE
from tilebank.query.labels.sample_kinds import SAMPLE_KIND, BuiltIn, is_built_in
from tilebank.query.labels.sites import SITE
from tilebank.query.normal_tissue import normal_slides
from tilebank.store.bank import Bank
from tilebank.store.io.folder import Folder
from tilebank.store.records import Selection, Slide, Vectors
from tilebank.store.snapshot import Snapshot

CAUTION = (
    "Embeddings are pseudonymous, not anonymous: whoever holds a slide can find its vectors, and vectors can reveal "
    "what the tissue looks like. Treat them as patient data."
)


@dataclass(frozen=True)
class Widening:
    """What an update would send that the share's earlier selection does not cover."""

    slides: pl.DataFrame  # cohort, patient_id, slide_id
    models: list[str]
    labels: list[str]
    tiles: int = 0  # of slides that the share has a part of

    def __bool__(self) -> bool:
        return bool(len(self.slides) or self.models or self.labels or self.tiles)

    def __str__(self) -> str:
        added = [
            f"{count(len(rows), 'slide')} of {count(rows['patient_id'].n_unique(), 'patient')} in cohort {cohort} "
            f"({listing(rows['slide_id'])})"
            for (cohort,), rows in self.slides.group_by("cohort", maintain_order=True)
        ]
        added += [*(f"the model {name}" for name in self.models), *(f"the label {name}" for name in self.labels)]
        if self.tiles:
            added.append(f"{count(self.tiles, 'more tile')} of the slides that it holds")
        return f"This widens the share by {'; '.join(added)}."


@dataclass(frozen=True)
class Shared:
    contents: pl.DataFrame  # cohort, tiling, model, dim, patients, slides, tiles, bytes, licence
    labels: list[str]
    ids: pl.DataFrame  # each slide's ids here, and in the share
    pseudonymous: bool
    withdrawn: int  # forgotten patients
    moved: Moved | None = None  # None for a dry run
    widening: Widening | None = None

    @property
    def facts(self) -> list[str]:
        ids = "replaced with keyed pseudonyms" if self.pseudonymous else "as they are in the source"
        of_slide = "size and scale" if self.pseudonymous else "size, scale and file fingerprint"
        return [
            f"Labels: {listing(self.labels, 1000)}.",
            f"Patient and slide ids: {ids}.",
            f"Each slide's {of_slide}, each model's recipe, and opaque tokens for withdrawals are included.",
            "History, file paths, previews and scanner text are not.",
        ]

    @property
    def plan(self) -> str:
        rows = [row | {"bytes": size(row["bytes"])} for row in self.contents.to_dicts()]
        lines = [text_table(rows) or "No slides.", *self.facts, CAUTION]
        return "\n".join([*lines, str(self.widening)] if self.widening else lines)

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


@takes(ShareOptions)
def share(bank: Bank, options: ShareOptions) -> Shared:
    """Write a self-contained store of a selection, or bring an earlier share at `destination` up to date.

    Only the `labels` named go with it. `pseudonym_key` is a file, made if missing, whose key replaces the ids.
    As that hides a barcode, its `site` then goes as a token, and `sample_kind` if some slide is normal tissue.
    In an update, an argument that is left out keeps its earlier value, and `confirm` must agree to a wider selection.
    """
    snapshot = bank.refresh()
    target = share_folder(bank.folder, options.destination)
    earlier = earlier_share(snapshot, target)
    # First, so that no refusal or mistyped option can hold a withdrawal up.
    removed = send_withdrawals(snapshot, target) if earlier and not options.dry_run else 0
    request = ShareRequest(bank, earlier, options)
    chosen, wanted = request.choose()
    if not earlier and _with_vectors(chosen, wanted.models)[1].is_empty():  # withdrawals may empty an earlier share
        raise empty_selection()
    key = _key(Path(wanted.key_file), target, earlier is not None) if wanted.key_file else None
    key_id = pseudonym(key, "origin") if key else None
    if earlier:
        require_same_ids(earlier, key_id)
    held = set(earlier.table(Slide).select(SLIDE).rows()) if earlier else set()
    slides = _slides(_with_vectors(chosen, wanted.models)[0], key, earlier, held if wanted.closed else None)
    if options.model:
        for name in wanted.models:
            _warn_of_gaps(chosen, name)
    if chosen.tile_filter:
        _warn_of_unchosen(chosen, wanted.models)
    chosen, vectors = _with_vectors(_only(chosen, slides), wanted.models)
    parts = GridParts(chosen.tile_filter, _vectors_of(chosen, wanted.models)) if chosen.tile_filter else None

    known = {name for level in ("patient", "slide", "tile") for name in chosen.catalog.names(level)}
    levels = {name: chosen.catalog.levels[name] for name in wanted.labels if name in known}
    if not key and all(isinstance(c, BuiltIn) for c in chosen.catalog.columns if c.name == SITE):
        levels.pop(SITE, None)  # the barcodes go, and tell it
    if key and _hides_normal_tissue(chosen):
        levels[SAMPLE_KIND] = "slide"
    # Under pseudonyms it is another cohort: pulling it beside the plain one must not merge the two.
    suffix = f"#{key_id}" if key_id else ""
    plan = TransferPlan(
        snapshot,
        slides,
        models={name: name for name in wanted.models},
        tile_columns={name: name for name, level in levels.items() if level == "tile"},
        origins={name: snapshot.origins[name] + suffix for name in sorted(set(chosen.ids["cohort"]))},
        labels=_labels(chosen, levels, slides),
        derived_as_values=True,
        parts=parts,
    )
    if key:
        plan = replace(plan, labels=with_site_tokens(snapshot, plan.labels, slides, key, levels.get(SITE)))
        if any(SITE in names for names, _ in plan.labels.values()):
            levels.setdefault(SITE, "patient")
        refuse_identifiers(chosen, plan)

    as_shared = [slides[place] for place in chosen.ids.select(SLIDE).rows()]
    ids = chosen.ids.with_columns(
        pl.Series(f"shared_{name}", [getattr(slide, name) for slide in as_shared], pl.String)
        for name in ("patient_id", "slide_id")
    )
    new = chosen.ids.filter(pl.Series([slide.key not in held for slide in as_shared], dtype=pl.Boolean))
    widening = _widening(request, chosen, wanted, new, vectors)
    withdrawn = len({record.patient for record in snapshot.erasures})
    shared = Shared(_contents(plan, vectors), list(levels), ids, key is not None, withdrawn, widening=widening)
    if options.dry_run:
        return shared
    if widening and not options.confirm(widening):
        raise ConflictError(f"{widening} Nothing was added. To send it, share with `confirm=lambda added: True`.")
    log.info(f"This leaves the store:\n{shared.plan}")
    moved = write_share(
        plan, target, shared.card, key_id, request.remember(wanted, vectors) | request.tile_mark(chosen)
    )
    return replace(shared, moved=replace(moved, purged=moved.purged + removed))


def _hides_normal_tissue(chosen: Cohort) -> bool:
    """Whether pseudonyms would hide normal tissue, so that a partner needs the built-in `sample_kind`.

    A user's own label of that name goes only if it is named.
    """
    built_in = {column.cohort for column in chosen.catalog.columns if is_built_in(column, SAMPLE_KIND)}
    normal = chosen.ids.join(normal_slides(chosen.catalog), on=SLIDE, how="semi")
    return len(normal) > 0 and set(chosen.ids["cohort"]) <= built_in


def _with_vectors(chosen: Cohort, models: list[str]) -> tuple[Cohort, pl.DataFrame]:
    """The slides that have one of these models, and their vectors' records. Only chosen tiles count."""
    vectors = _vectors_of(chosen, models)
    if chosen.tile_filter:
        vectors = GridParts(chosen.tile_filter, vectors).vectors
    return replace(chosen, ids=chosen.ids.join(vectors, on=SLIDE, how="semi", maintain_order="left")), vectors


def _vectors_of(chosen: Cohort, models: list[str]) -> pl.DataFrame:
    return chosen.snapshot.table(Vectors).filter(pl.col("model").is_in(models)).join(chosen.ids, on=SLIDE)


def _warn_of_unchosen(chosen: Cohort, models: list[str]) -> None:
    """Name the models that stay behind under a condition on tiles, such as those with one vector for a whole slide."""
    if lost := set(_vectors_of(chosen, models)["model"]) - set(_with_vectors(chosen, models)[1]["model"]):
        log.warning(f"The condition chooses no tile of {listing(sorted(lost))}, so those vectors stay here.")


def _only(chosen: Cohort, slides: Mapping[tuple[str, ...], Slide]) -> Cohort:
    kept = pl.Series([place in slides for place in chosen.ids.select(SLIDE).rows()], dtype=pl.Boolean)
    return replace(chosen, ids=chosen.ids.filter(kept))


def _warn_of_gaps(chosen: Cohort, model: str) -> None:
    lacking = chosen.ids.join(chosen.snapshot.table(Vectors).filter(model=model), on=SLIDE, how="anti")
    if len(lacking):
        log.warning(f"{count(len(lacking), 'selected slide')} without {model}: {listing(lacking['slide_id'])}.")


def _slides(
    chosen: Cohort, key: bytes | None, earlier: Snapshot | None, only: set[tuple[str, ...]] | None
) -> dict[tuple[str, ...], Slide]:
    """The slides as they travel, by their keys here: none that the share has withdrawn, and `only` these if given."""
    snapshot = chosen.snapshot
    selected = set(chosen.ids.select(SLIDE).rows())
    slides = {
        slide.key: for_transfer(snapshot, slide)
        for slide in snapshot.find(Slide, cohort=chosen.catalog.cohorts)
        if slide.key in selected
    }
    slides = pseudonymised(snapshot, slides, key) if key else slides
    tokens = withdrawn_tokens(snapshot, earlier)
    if withdrawn := {place for place, slide in slides.items() if slide.withdrawn(tokens)}:
        log.warning(
            f"The share has withdrawn {listing(sorted(map('/'.join, withdrawn)))}, so they stay out of it. "
            "If this store was restored from a backup, forget their patients here again."
        )
    new = {place for place, slide in slides.items() if only is not None and slide.key not in only} - withdrawn
    if new:
        log.warning(
            "The share takes no new slide, since the condition or version that it was made with is not known here or "
            f"differs. That leaves out {count(len(new), 'slide')}. To choose anew, give --where (`true` for all)."
        )
    return {place: slide for place, slide in slides.items() if place not in withdrawn and place not in new}


def _widening(
    request: ShareRequest, chosen: Cohort, wanted: Selection, new: pl.DataFrame, vectors: pl.DataFrame
) -> Widening | None:
    """What the earlier selection would not send today. `new` are the slides that the share lacks."""
    snapshot, before = chosen.snapshot, request.before
    if before is None or wanted == before:
        return None
    held, covered = vectors.join(new, on=SLIDE, how="anti"), None
    has_other_tiles = bool(request.settings.get(TILES) and request.tile_mark(chosen))
    if has_other_tiles or (len(new) and not before.closed):
        with suppress(QueryError):  # the earlier condition no longer runs, so it covers nothing
            covered = select(snapshot, snapshot.origins.keys() & before.cohorts, before.where)
    if covered is not None and not before.closed:
        new = new.join(_with_vectors(covered, before.models)[0].ids, on=SLIDE, how="anti", maintain_order="left")
    earlier = None if covered is None else covered.tile_filter
    tiles = added_tiles(held, chosen.tile_filter, earlier) if has_other_tiles else 0
    models, labels = set(vectors["model"]) - set(before.models), {*wanted.labels} - {*before.labels}
    return Widening(new, sorted(models), sorted(labels), tiles) or None


def _contents(plan: TransferPlan, vectors: pl.DataFrame) -> pl.DataFrame:
    """A row of totals for each cohort, tiling and model of the share."""
    rows = [(name, model.dim, model.licence or "not recorded") for name, model in plan.source.models.items()]
    models = pl.DataFrame(rows, {"model": str, "dim": int, "licence": str}, orient="row")
    if plan.parts:
        vectors = vectors.with_columns(pl.col("tiling").replace({n: r.tiling for n, r in plan.parts.tilings.items()}))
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
        if not names:
            continue
        for row in chosen.labels(*names, text=True).iter_rows(named=True):
            slide = slides[row["cohort"], row["slide_id"]]
            _, rows = labels.setdefault((slide.cohort, level), ([n for n in names if (slide.cohort, n) in held], {}))
            rows[getattr(slide, f"{level}_id")] = {name: row[name] for name in names if row[name] is not None}
    return labels


def _key(path: Path, target: Folder, is_update: bool) -> bytes:
    """The key in a file, which is made for a new share."""
    if path.resolve().is_relative_to(target.root):
        raise InputError(f"The key {path} would travel with the share. Keep it somewhere else.")
    if not path.exists():
        if is_update:
            raise InputError(
                f"There is no key at {path}, and a new one would rename everyone in {target.root}. "
                "Without it only withdrawals can be sent. Name it with --pseudonym-key, or share to a new folder."
            )
        if not path.parent.is_dir():
            raise InputError(f"The key cannot be made, as there is no folder {path.parent}. Make it, or name another.")
        path.touch(0o600, exist_ok=False)
        try:
            path.write_text(secrets.token_hex(32) + "\n")
        except OSError:
            path.unlink()
            raise
        log.info(f"Made the key {path}. Keep it at home: updates need it.")
    key = path.read_bytes().strip()
    if len(key) < 16:
        raise InputError(f"{path} is too short for a key. Name a file that does not exist yet, and one is made.")
    return hashlib.blake2b(key).digest()


def _markdown(value: object) -> str:
    """A value as the text of a Markdown table's cell."""
    return re.sub(r"([\\`*\[\]|])", r"\\\1", html.escape(" ".join(str(value).split()), quote=False))
