"""Making another store hold exactly one selection, in one version."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilebank.errors import QueryError, StoreError
from tilebank.exchange.transfer import Moved, Transfer, TransferPlan
from tilebank.store.bank import Bank, Erase
from tilebank.store.io.folder import Folder
from tilebank.store.io.permissions import permit
from tilebank.store.ledger.creating import require_vacant
from tilebank.store.ledger.rows import SHARE
from tilebank.store.ledger.table import exists
from tilebank.store.maintain.erasing import condemn_unnamed, delete_dropped
from tilebank.store.maintain.forget import withdrawals
from tilebank.store.maintain.gc import unkept, visible
from tilebank.store.published.table import TABLE
from tilebank.store.records import (
    CONTENT_KINDS,
    UNVERSIONED_KINDS,
    UPKEEP,
    CohortOrigin,
    Column,
    Commit,
    Computation,
    Deleted,
    Event,
    Forgotten,
    Model,
    Reference,
    Setting,
    Slide,
    TileColumns,
    TilingRule,
    Vectors,
    Withdrawal,
)
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import Draft
from tilebank.store.write.labels import RECORDS

CARD = "README.md"
HARMLESS = ("create", "share", *UPKEEP)  # commands that add nothing to a share that an update could lose


def share_folder(source: Folder, destination: str | os.PathLike[str]) -> Folder:
    """The folder for a share. It must lie outside the store, and be empty or a store."""
    target = Folder.at(destination)
    if f"{target.root}/".startswith(f"{source.root}/"):
        raise StoreError(f"{destination} lies inside the store. Share to a folder of its own.")
    require_vacant(target)
    return target


def earlier_share(source: Snapshot, target: Folder) -> Snapshot | None:
    """The share that is at `target` already. Any other store that holds something is refused."""
    if not exists(target):
        return None
    share = Bank(target.root).snapshot
    _require_share_of(source, share)
    return share if share.is_share else None


def withdrawn_tokens(source: Snapshot, share: Snapshot | None) -> frozenset[str]:
    """The withdrawals that a share must carry: its source's, and its own unless they were lifted.

    A source that was restored from a backup may not know of the later ones.
    """
    if share is None:
        return withdrawals(source)
    lifted = {*source.lifted, *source.history(Forgotten)["name"].to_pylist()}
    return withdrawals(source) | {token.name for token in share.find(Withdrawal) if token.name not in lifted}


def send_withdrawals(source: Snapshot, target: Folder) -> int:
    """Take the forgotten out of a share, and change nothing else. Returns how many slides that removes.

    Slides are found by their tokens, so this needs neither the selection nor the key of the pseudonyms.
    """

    def change(share: Snapshot) -> Iterator[Event]:
        _require_share_of(source, share)
        tokens = withdrawals(source)
        slides = share.find(Slide)
        gone = [slide for slide in slides if slide.withdrawn(tokens)]
        draft = Draft(share, {slide.slide_id for slide in gone})
        draft.delete(*(vectors for slide in gone for vectors in draft.of(slide.key, Vectors)))
        yield from draft.events()
        for level, kind in RECORDS.items():
            ids = {(slide.cohort, getattr(slide, f"{level}_id")) for slide in gone}
            ids -= {(slide.cohort, getattr(slide, f"{level}_id")) for slide in slides if not slide.withdrawn(tokens)}
            named = share.find(kind, **{f"{level}_id": {key for _, key in ids}})
            yield from (Deleted(labels) for labels in named if labels.key in ids)
        yield from map(Withdrawal, sorted(tokens - {token.name for token in share.find(Withdrawal)}))

    if not withdrawals(source):
        return 0
    bank = Bank(target.root)
    with bank.run("share"):
        events = bank.commit(change, "share")
        _squash(bank)
    return sum(isinstance(event, Deleted) and isinstance(event.record, Slide) for event in events)


def write_share(
    plan: TransferPlan, target: Folder, card: str, key_id: str | None, settings: Mapping[str, str]
) -> Moved:
    """Purge what left the selection, send what is missing, and erase the history of doing so.

    By the opaque `settings` the source later recalls the selection.
    """
    bank = Bank(target.root, create=True)
    kept = {
        key: slide
        for key, slide in plan.slides.items()
        if not bank.snapshot.has_forgotten(slide, plan.origins[slide.cohort])
    }
    plan = _only(plan, kept)
    purged = set(bank.snapshot.table(Slide).select(Slide.KEY).rows()) - {slide.key for slide in kept.values()}
    with bank.run("share"):
        changed = bank.commit(lambda snapshot: _purge(snapshot, plan, key_id, settings), "share")
        if changed and bank.snapshot.version > 1:
            _squash(bank)  # now, in case the rest fails
        moved = Transfer(plan, bank, "replace").run()
        _squash(bank)
    bank.folder.delete(CARD)  # it may be another member's
    bank.folder.write(CARD, content=card.encode())
    permit(bank.folder, bank.folder.uri(CARD))
    return replace(moved, purged=len(purged))


def empty_selection() -> QueryError:
    return QueryError("The selection holds no vectors, so nothing was shared. Check the cohort, model and condition.")


def _only(plan: TransferPlan, slides: dict[tuple[str, ...], Slide]) -> TransferPlan:
    """The plan, narrowed to these slides and their labels."""
    ids = {(slide.cohort, level, getattr(slide, f"{level}_id")) for slide in slides.values() for level in RECORDS}
    labels = {
        place: (names, {key: values for key, values in rows.items() if (*place, key) in ids})
        for place, (names, rows) in plan.labels.items()
    }
    return replace(plan, slides=slides, labels=labels)


def _require_share_of(source: Snapshot, share: Snapshot) -> None:
    written_to = any(commit.action not in HARMLESS for commit in share.find(Commit))
    if written_to or share.settings.get(SHARE, source.uuid) != source.uuid:
        raise StoreError(
            f"{share.folder.root} is not a share of this store, or was added to since, so sharing would delete "
            "data from it. Share to a new folder."
        )


def _ids(key_id: str | None) -> str:
    return f"pseudonyms of key {key_id}" if key_id else "plain ids"


def require_same_ids(share: Snapshot, key_id: str | None) -> None:
    """Refuse an update whose pseudonym key, or lack of one, is not the share's."""
    if share.settings.get("ids", _ids(key_id)) != _ids(key_id):
        raise StoreError(
            f"{share.folder.root} was shared with {share.settings['ids']}, and this update has {_ids(key_id)}, so only "
            "withdrawals can be sent. Give the same --pseudonym-key as before, or share to a new folder."
        )


def _purge(snapshot: Snapshot, plan: TransferPlan, key_id: str | None, settings: Mapping[str, str]) -> Iterator[Event]:
    """The events that take out of a share all that the plan lacks, and update its settings and withdrawals."""
    _require_share_of(plan.source, snapshot)
    require_same_ids(snapshot, key_id)
    tokens = withdrawn_tokens(plan.source, snapshot)
    if not plan.slides and not all(slide.withdrawn(tokens) for slide in snapshot.find(Slide)):
        raise empty_selection()
    settings = {SHARE: plan.source.uuid, "ids": _ids(key_id), **settings}
    yield from (Setting(name, value) for name, value in settings.items() if snapshot.settings.get(name) != value)

    # A name that now means something else takes its slides with it.
    wanted = {*map(repr, plan.definitions.values()), *(repr(CohortOrigin(*item)) for item in plan.origins.items())}
    kinds = (Model, Reference, TilingRule, CohortOrigin)
    stale = [r for kind in kinds for r in snapshot.find(kind) if repr(r) not in wanted]
    gone = {(record.KIND, record.key[0]) for record in stale}
    slides = {slide.key: slide for slide in plan.slides.values()}
    vectors = {(record.key, record.grid) for record in map(plan.place, plan.vectors)}
    groups = {
        plan.place(group).key: [c for c in group.columns if c in plan.tile_columns] for group in plan.column_groups
    }
    types = {column.name: column.dtype for column in plan.source.find(Column)}
    retyped = {column.name for column in snapshot.find(Column) if types.get(column.name) != column.dtype}
    groups = {key: names for key, names in groups.items() if retyped.isdisjoint(names)}  # the others are sent anew
    draft = Draft(snapshot, set(snapshot.table(Slide)["slide_id"]))
    for held in snapshot.find(Slide):
        given = slides.get(held.key)
        same = given is not None and (held.fingerprint, held.mpp) == (given.fingerprint, given.mpp)
        for record in draft.of(held.key, Vectors):
            names = {("cohort", record.cohort), ("model", record.model), ("tiling", record.tiling)}
            if not same or (record.key, record.grid) not in vectors or names & gone:
                draft.delete(record)
        draft.delete(*(group for group in draft.of(held.key, TileColumns) if group.columns != groups.get(group.key)))
        if same:
            draft.put(slides[held.key])
    yield from draft.events()
    yield from map(Deleted, stale)

    columns = {(cohort, name, level) for (cohort, level), (names, _) in plan.labels.items() for name in names}
    columns |= {(key[0], name, "tile") for key, names in groups.items() for name in names}
    yield from (Deleted(c) for c in snapshot.find(Column) if (c.cohort, c.name, c.level) not in columns)
    computations = list(plan.computations(whole=False))
    yield from (Deleted(made) for made in snapshot.find(Computation) if made not in computations)
    for level, kind in RECORDS.items():
        for labels in snapshot.find(kind):
            values = plan.labels.get((labels.cohort, level), ([], {}))[1].get(labels.key[1])
            if values != labels.values:
                yield Deleted(labels)
    held_tokens = {record.name for record in snapshot.find(Withdrawal)}
    yield from (Withdrawal(token) for token in sorted(tokens - held_tokens))
    yield from (Deleted(Withdrawal(token)) for token in held_tokens - tokens)


def _squash(bank: Bank) -> None:
    """Leave one version, and no file or ledger row of any other."""

    def change(snapshot: Snapshot) -> list[Event | Erase]:
        commits = len(snapshot.history(Commit))
        if commits == 1 and not condemn_unnamed(snapshot, {}):
            return []
        drop = {kind.KIND: unkept(visible(snapshot, kind)) for kind in (*CONTENT_KINDS, *UNVERSIONED_KINDS)}
        drop[Commit.KIND] = list(range(commits))
        return [Setting("oldest", str(snapshot.version + 1)), *condemn_unnamed(snapshot, drop), Erase(drop)]

    bank.folder.delete_tree(TABLE)  # it names files by an absolute path
    bank.commit(change, "share")
    delete_dropped(bank)
