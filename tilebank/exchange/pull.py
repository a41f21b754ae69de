"""Bringing another store's slides into this one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import cast

import polars as pl

from tilebank.errors import InputError, StoreError, UsageError, count, listing
from tilebank.exchange import withdrawing
from tilebank.exchange.merging import Merge
from tilebank.exchange.options import PullOptions
from tilebank.exchange.transfer import Moved, Transfer, TransferPlan, for_transfer
from tilebank.names import RESERVED, cohort_names, identifier, split_names
from tilebank.options import takes
from tilebank.output.progress import log, size
from tilebank.store.bank import Bank
from tilebank.store.checks import check_cohort_name
from tilebank.store.maintain.erasing import leftovers, purge
from tilebank.store.maintain.forget import Receipt, erase
from tilebank.store.published.table import publish
from tilebank.store.records import (
    EVERY_TILING,
    Attachment,
    Column,
    Computation,
    Outcome,
    Slide,
    Tag,
    TilingRule,
    Vectors,
)
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.batch import Existing

OUTLINES = "outline file"


@dataclass(frozen=True)
class Pulled:
    moved: Moved
    offered: int  # slides
    forgotten: int  # slides left out, since their patients are forgotten here
    withdrawn: list[Receipt]
    notes: list[str] = field(default_factory=list)  # what did not arrive or could not be merged; also logged

    @property
    def summary(self) -> str:
        moved = self.moved
        lines = [
            f"Pulled {count(moved.slides, 'slide')} ({size(moved.bytes)}); {self.offered - moved.slides:,} were here."
        ]
        if moved.labels_changed:
            lines.append(f"{count(moved.labels_changed, 'label value')} changed to the source's; `diff` lists them.")
        if self.forgotten:
            lines.append(f"Left out {count(self.forgotten, 'slide')} of forgotten patients.")
        return "\n".join(lines)

    def __str__(self) -> str:
        return "\n".join([self.summary, *self.notes])


@dataclass(frozen=True)
class _Offer:
    """What a pull is about to take, and what it leaves out."""

    plan: TransferPlan
    forgotten: int  # slides
    notes: list[str]


@takes(PullOptions)
def pull(bank: Bank, options: PullOptions) -> Pulled:
    """Copy what this store lacks from a share or any other store. `rename` maps cohorts, models, tilings and labels.

    Patients whom the source has withdrawn are erased here first, if `confirm` agrees to the plan. A written copy of
    this store also brings its labels and corrections; where both have changed one, `on_clash="replace"` takes its.
    """
    bank.require_writable()
    other = Bank(options.source)
    theirs = other.snapshot
    ours = bank.refresh()
    if theirs.is_share and leftovers(other):
        _purge_share(other)
    if not bank.started:
        _offer(theirs, ours, options)  # a mistyped option leaves no empty store
    with bank.run("pull"):
        # First, so that no clash or mistyped option can hold a withdrawal up.
        unheard = withdrawing.unheard_erasures(ours, theirs)
        receipts = [
            _withdraw(bank, name, ids, options.confirm) for name, ids in withdrawing.withdrawn(ours, theirs).items()
        ]
        bank.commit(lambda latest: withdrawing.catch_up(latest, theirs, unheard), "pull")
        offer = _offer(theirs, bank.snapshot, options)
        transfer = Transfer(offer.plan, bank, cast(Existing, options.on_clash))
        moved = transfer.run()
        notes = [
            *offer.notes,
            *transfer.notes,
            *withdrawing.inherit(bank, theirs, offer.plan.origins, not options.cohort),
        ]
        publish(bank)
    for note in notes:
        log.warning(note)
    return Pulled(moved, len(offer.plan.slides), offer.forgotten, receipts, notes)


def _purge_share(share: Bank) -> None:
    """Delete what a share has withdrawn, and still holds because an update was unpacked over an older copy."""
    try:
        purge(share)
        log.warning(f"Deleted from {share.location} what its updates had removed, and an older copy had left there.")
    except (StoreError, OSError):
        log.warning(f"{share.location} still holds what its updates removed. Its owner must run `tilebank gc` on it.")


def _withdraw(bank: Bank, cohort: str, ids: dict[str, set[str]], confirm: Callable[[Receipt], bool]) -> Receipt:
    """Erase what the source has withdrawn from one cohort, or refuse the pull unless `confirm` agrees."""
    receipt = erase(bank, cohort, sorted(ids["patient_id"]), sorted(ids["slide_id"]), confirm)
    if receipt is None:
        raise StoreError(
            f"The source has withdrawn {listing(sorted(ids['patient_id'] or ids['slide_id']))} of cohort {cohort}, so "
            "nothing was pulled. To erase them here too, pull with `confirm=lambda plan: True`."
        )
    log.warning(receipt)
    return receipt


def _offer(theirs: Snapshot, ours: Snapshot, options: PullOptions) -> _Offer:
    """What to pull under which names, and what is left out."""
    cohort = options.cohort
    model = options.model
    rename = options.rename or {}
    on_clash = cast(Existing, options.on_clash)
    if not theirs.origins:  # withdrawals have emptied it
        cohort = None
        model = None
        rename = {}
    own_copy = ours.is_copy_of(theirs)
    filled = {*theirs.table(Slide)["cohort"], *(theirs.table(Column)["cohort"] if own_copy else ())}
    chosen = cohort_names(cohort) if cohort else sorted(filled)
    theirs.require_cohorts(*chosen)
    columns = theirs.find(Column, cohort=chosen)
    identifiers = theirs.models.keys() | {column.name for column in columns}
    names = {*theirs.origins, *(rule.tiling for rule in theirs.find(TilingRule))}
    if unknown := [old for old in rename if old not in names and identifier(old) not in identifiers]:
        raise InputError(f"The source has no cohort, model, tiling or label {listing(unknown)} to rename.")
    renamed = {identifier(old): identifier(new) for old, new in rename.items() if identifier(old) in identifiers}
    for made in theirs.find(Computation, cohort=chosen, name=renamed.keys()):  # companions follow their column
        renamed = {name: renamed[made.name] + name.removeprefix(made.name) for name in made.columns} | renamed
    if reserved := RESERVED.intersection(renamed.values()):
        raise UsageError(f"{listing(sorted(reserved))} is a fixed column's name. Rename to another.")

    # What was renamed in an earlier pull is found again by its origin.
    here = {origin: name for name, origin in ours.origins.items()}
    cohorts = {name: rename.get(name) or here.get(theirs.origins[name], name) for name in chosen}
    here = {record.origin: name for name, record in ours.models.items() if record.origin}
    wanted = [theirs.model(name) for name in split_names(model)] if model else theirs.models.values()
    models = {
        record.model: renamed.get(record.model) or here.get(record.origin or "", record.model) for record in wanted
    }
    labels = {column.name: renamed.get(column.name, column.name) for column in columns}
    for mapping in (cohorts, models, labels):
        if len(set(mapping.values())) < len(mapping):
            raise InputError(f"These renames would merge two of {listing(mapping, 20)}. Give each its own name.")
    for name in cohorts.values():
        check_cohort_name(name)

    origins = {new: theirs.origins[old] for old, new in cohorts.items()}
    encoded = {vectors.key[:2] for vectors in theirs.find(Vectors, cohort=chosen, model=models.keys())}
    offered = {
        slide.key: slide if own_copy else for_transfer(theirs, slide)
        for slide in theirs.find(Slide, cohort=chosen)
        if slide.key in encoded
    }
    kept = {key: slide for key, slide in offered.items() if not ours.has_forgotten(slide, theirs.origins[slide.cohort])}
    merge = Merge(ours, theirs, cohorts, labels, prefer_theirs=on_clash == "replace")
    slides = merge.slides(kept)
    tile_columns = {c.name: labels[c.name] for c in columns if c.level == "tile"}
    values = merge.labels(slides)
    derived = merge.derived_labels(slides)
    plan = TransferPlan(
        theirs,
        slides,
        models=models,
        tile_columns=tile_columns,
        origins=origins,
        labels=values,
        tilings=dict(rename),
        derived=derived,
        owners=merge.owners,
        own_copy=own_copy,
    )
    notes = [*merge.notes, *_left_behind(ours, theirs, cohorts, everything=not cohort)]
    if own_copy:
        notes += _returning(ours, slides.values())
    return _Offer(plan, len(offered) - len(slides), notes)


def _returning(ours: Snapshot, slides: Iterable[Slide]) -> Iterator[str]:
    """A note on the slides that were removed here, and that a copy still has."""
    removed = set(pl.DataFrame(ours.history(Slide).select(list(Slide.KEY))).rows())
    removed -= set(ours.table(Slide).select(Slide.KEY).rows())
    if names := ["/".join(slide.key) for slide in slides if slide.key in removed]:
        yield f"These were removed here, and have come back from the copy: {listing(names, 20)}."


def _left_behind(ours: Snapshot, theirs: Snapshot, cohorts: Mapping[str, str], everything: bool) -> Iterator[str]:
    """What only the source has and no pull brings, and the slides that it no longer has."""
    stay = []
    for noun, kind in (("failed or blank slide", Outcome), ("preview", Attachment), (OUTLINES, Attachment)):
        here = set(ours.table(kind).select(kind.KEY).rows())
        rows = (
            theirs.table(kind).filter((pl.col("tiling") == EVERY_TILING) == (noun == OUTLINES)).select(kind.KEY).rows()
        )
        keys = [(cohorts.get(row[0], row[0]), *row[1:]) for row in rows if everything or row[0] in cohorts]
        if missing := {key[:2] for key in keys if key not in here}:
            stay.append(count(len(missing), noun))
    if tags := sorted({tag.name for tag in theirs.find(Tag)} - {tag.name for tag in ours.find(Tag)}):
        stay.append(f"{count(len(tags), 'tag')} ({listing(tags)})")
    if stay:
        yield f"These stay in the source: {listing(stay)}."

    offered = {(cohorts.get(cohort), slide_id) for cohort, slide_id in theirs.table(Slide).select(Slide.KEY).rows()}
    followed = [new for old, new in cohorts.items() if ours.origins.get(new) == theirs.origins[old]]
    gone = [slide for slide in ours.find(Slide, cohort=followed) if slide.key not in offered]
    if ours.is_copy_of(theirs):
        removed = set(theirs.history(Slide)["slide_id"].to_pylist())
        gone = [slide for slide in gone if slide.slide_id in removed]
    else:
        gone = [slide for slide in gone if slide.tokens]
    if gone:
        yield (
            f"The source no longer has {count(len(gone), 'slide')}, and has not withdrawn them, so they stay here: "
            f"{listing('/'.join(slide.key) for slide in gone)}. Take them out with `tilebank remove`."
        )
