"""Bringing another store's slides into this one."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilebank.errors import InputError, StoreError, UsageError, count, listing
from tilebank.names import RESERVED, identifier, split_names
from tilebank.progress import log, size
from tilebank.store.bank import Bank
from tilebank.store.editing import require_cohort
from tilebank.store.events import decode
from tilebank.store.forget import Receipt, erase, withdrawals
from tilebank.store.guards import check_cohort_name
from tilebank.store.labels import RECORDS
from tilebank.store.records import Column, Slide, TilingRule, Vectors
from tilebank.store.snapshot import Snapshot
from tilebank.store.table import publish
from tilebank.store.transfer import Cargo, Labels, Moved, Transfer, travelling
from tilebank.store.verify import require_sound_ledger
from tilebank.store.writing import Existing


@dataclass(frozen=True)
class Pulled:
    moved: Moved
    offered: int  # slides
    forgotten: int  # slides left out, since their patients are forgotten here
    withdrawn: list[Receipt]

    def __str__(self) -> str:
        moved = self.moved
        lines = [
            f"Pulled {count(moved.slides, 'slide')} ({size(moved.bytes)}); {self.offered - moved.slides:,} were here."
        ]
        if moved.labels_changed:
            lines.append(f"{count(moved.labels_changed, 'label value')} changed to the source's; `diff` lists them.")
        if self.forgotten:
            lines.append(f"Left out {count(self.forgotten, 'slide')} of forgotten patients.")
        return "\n".join(lines)


def pull(
    bank: Bank,
    source: str | os.PathLike[str],
    *,
    cohort: str | Iterable[str] | None = None,
    model: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    on_clash: Existing = "refuse",
    confirm: Callable[[Receipt], bool] = lambda plan: False,
) -> Pulled:
    """Copy what this store lacks from a share or any other store. `rename` maps cohorts, models, tilings and labels.

    Patients whom the source has withdrawn are erased here first, if `confirm` agrees to the plan.
    """
    bank.require_writable()
    if on_clash not in ("refuse", "keep", "replace"):
        raise UsageError(f"on_clash must be refuse, keep or replace, not {on_clash!r}.")
    theirs, ours = Bank(source).snapshot, bank.refresh()
    require_sound_ledger(theirs)
    if not bank.started:
        _cargo(theirs, ours, cohort, model, rename or {})  # a mistyped option leaves no empty store
    with bank.run("pull"):
        # First, so that no clash or mistyped option can hold a withdrawal up.
        receipts = [_withdraw(bank, name, ids, confirm) for name, ids in _withdrawn(ours, withdrawals(theirs)).items()]
        cargo, forgotten = _cargo(theirs, bank.snapshot, cohort, model, rename or {})
        moved = Transfer(cargo, bank, on_clash).run()
        publish(bank)
    return Pulled(moved, len(cargo.slides), forgotten, receipts)


def _withdrawn(ours: Snapshot, tokens: Collection[str]) -> dict[str, dict[str, set[str]]]:
    """Our patient and slide ids, of any version, that came with one of these tokens. Only their source can make it."""
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for slide, _ in decode(Slide, ours.history(Slide)) if tokens else ():
        for name in slide.withdrawn(tokens):
            found[slide.cohort][name].add(getattr(slide, name))
    return found


def _withdraw(bank: Bank, cohort: str, ids: dict[str, set[str]], confirm: Callable[[Receipt], bool]) -> Receipt:
    receipt = erase(bank, cohort, sorted(ids["patient_id"]), sorted(ids["slide_id"]), confirm)
    if receipt is None:
        raise StoreError(
            f"The source has withdrawn {listing(sorted(ids['patient_id'] or ids['slide_id']))} of cohort {cohort}, so "
            "nothing was pulled. To erase them here too, pull with `confirm=lambda plan: True`."
        )
    log.warning(receipt)
    return receipt


def _cargo(theirs: Snapshot, ours: Snapshot, cohort: Any, model: Any, rename: Mapping[str, str]) -> tuple[Cargo, int]:
    """What to pull under which names, and how many slides are left out as forgotten."""
    if not theirs.origins:  # withdrawals have emptied it
        cohort, model, rename = None, None, {}
    chosen = split_names(cohort) if cohort else sorted(set(theirs.table(Slide)["cohort"]))
    for name in chosen:
        require_cohort(theirs, name)
    columns = theirs.find(Column, cohort=chosen)
    identifiers = theirs.models.keys() | {column.name for column in columns}
    names = {*theirs.origins, *(rule.tiling for rule in theirs.find(TilingRule))}
    if unknown := [old for old in rename if old not in names and identifier(old) not in identifiers]:
        raise InputError(f"The source has no cohort, model, tiling or label {listing(unknown)} to rename.")
    renamed = {identifier(old): identifier(new) for old, new in rename.items() if identifier(old) in identifiers}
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
    home = {name for name, origin in origins.items() if ours.is_home(origin)}
    encoded = {vectors.key[:2] for vectors in theirs.find(Vectors, cohort=chosen, model=models.keys())}
    offered = {
        slide.key: travelling(theirs, slide) for slide in theirs.find(Slide, cohort=chosen) if slide.key in encoded
    }
    kept = {key: slide for key, slide in offered.items() if not ours.has_forgotten(slide, theirs.origins[slide.cohort])}
    # A cohort that was made here takes no corrections, labels or withdrawals from elsewhere.
    slides = {
        key: replace(slide, cohort=cohorts[slide.cohort], tokens=[] if cohorts[slide.cohort] in home else slide.tokens)
        for key, slide in kept.items()
    }
    if derived := sorted({column.name for column in columns if column.expression}):
        log.warning(f"Derived labels stay behind: {listing(derived)}. Derive them here, or pull them from a share.")
    tile_columns = {c.name: labels[c.name] for c in columns if c.level == "tile"}
    away = {old: new for old, new in cohorts.items() if new not in home}
    values = _labels(theirs, slides, away, [c for c in columns if c.level != "tile"], labels)
    return Cargo(theirs, slides, models, tile_columns, origins, values, dict(rename)), len(offered) - len(slides)


def _labels(
    theirs: Snapshot,
    slides: Mapping[tuple[str, ...], Slide],
    cohorts: Mapping[str, str],
    columns: list[Column],
    names: Mapping[str, str],
) -> Labels:
    labels = {}
    for old, new in cohorts.items():
        for level, kind in RECORDS.items():
            chosen = [c.name for c in columns if (c.cohort, c.level) == (old, level) and not c.expression]
            held = {record.key[1]: record.values for record in theirs.find(kind, cohort=old)}
            ids = {getattr(slide, f"{level}_id") for key, slide in slides.items() if key[0] == old}
            rows = {
                key: {names[name]: value for name, value in held.get(key, {}).items() if name in names} for key in ids
            }
            if chosen and ids:
                labels[new, level] = ([names[name] for name in chosen], rows)
    return labels
