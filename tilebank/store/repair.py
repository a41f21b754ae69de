"""Getting a damaged store back to one that verifies, and saying what that costs."""

import os
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import polars as pl
import pyarrow as pa

from tilebank.errors import LedgerError, StoreError, count, listing
from tilebank.store import files, guards, table
from tilebank.store.bank import LOST, Bank, require_writable
from tilebank.store.clients import cause
from tilebank.store.creating import has_remains, prepare
from tilebank.store.draft import Draft
from tilebank.store.erasing import ERASING, finish_erasure, leftovers
from tilebank.store.events import encode
from tilebank.store.folder import Folder
from tilebank.store.gc import gc
from tilebank.store.heads import Head, read_head, write_head
from tilebank.store.ledger import LANCE_ERRORS, Ledger
from tilebank.store.records import (
    FILE_KINDS,
    SLIDE_KINDS,
    CohortOrigin,
    Commit,
    Deleted,
    Event,
    Grid,
    Outcome,
    PatientLabels,
    Record,
    Setting,
    Slide,
    SlideLabels,
    StoredFile,
    Tag,
    TilingRule,
    Vectors,
)
from tilebank.store.salvage import Salvage, salvage
from tilebank.store.snapshot import Snapshot
from tilebank.store.verify import (
    find_problems,
    findings,
    given_up,
    require_sound_ledger,
    stored_files,
)

SHOWN = 50


@dataclass(frozen=True)
class Repair:
    """What a repair saves and what is lost. `done` is false for a plan, and where nothing was wrong."""

    slides: int  # that the store holds afterwards
    ledger_damaged: bool = False
    lost_versions: range = range(0)  # they can no longer be opened
    open_ended: bool = False  # there may have been later versions, of which no trace is left
    lost_changes: list[str] = field(default_factory=list)
    lost_tags: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)  # "cohort/slide (model)": it leaves the current version
    damaged_tags: list[str] = field(default_factory=list)  # they stay, and refuse the slides that they have lost
    from_backup: int = 0  # files
    erased: bool = False  # erased data is on the disk
    table_damaged: bool = False
    done: bool = False

    @property
    def needed(self) -> bool:
        return replace(self, done=False) != Repair(self.slides)

    def __str__(self) -> str:
        if not self.needed:
            return f"Nothing needs repair. The store holds {count(self.slides, 'slide')}."
        lines = []
        if self.ledger_damaged:
            whole = "" if self.lost_versions or self.open_ended else ", with every version"
            lines.append(f"The ledger {'was' if self.done else 'will be'} rebuilt from its own files{whole}.")
        if self.lost_versions:
            first, last = self.lost_versions[0], self.lost_versions[-1]
            lines.append(f"Lost: version {first}." if first == last else f"Lost: versions {first} to {last}.")
            lines += [f"- {change}" for change in self.lost_changes]
            lines.append("Repeat the commands that made what is lost, any `forget` first.")
        if self.open_ended:
            lines.append("No sign is left of where the ledger ended. Compare `tilebank log` with your last commands.")
        if self.from_backup:
            lines.append(f"From the backup: {count(self.from_backup, 'damaged or missing file')}.")
        notes = {
            "Tags of lost versions, which go": self.lost_tags,
            "Lost to damage, until you ingest, import or pull them again": self.lost,
            "Tags that refuse the slides which they have lost": self.damaged_tags,
        }
        lines += [f"{note}: {listing(names, SHOWN)}." for note, names in notes.items() if names]
        if self.lost and not self.done:
            lines.append("If a backup has those files, give it with --from.")
        if self.erased:
            lines.append(f"Erased data that is still on the disk {'was' if self.done else 'will be'} deleted.")
        if self.table_damaged:
            lines.append(f"{table.TABLE} {'was' if self.done else 'will be'} published anew, without its indexes.")
        held = "The store holds" if self.done else "The store will hold"
        return "\n".join([*lines, f"{held} {count(self.slides, 'slide')}."])


def repair_open(
    bank: Bank,
    *,
    backup: str | os.PathLike[str] | None = None,
    confirm: Callable[[Repair], bool] = lambda plan: True,
) -> Repair:
    """Rebuild a damaged ledger, and take damaged files from `backup` or else out of the current version.

    `confirm` sees the plan first; if it declines, nothing changes. No sound data file is deleted.
    """
    bank.require_writable()
    result = repair(bank.folder, backup, confirm)
    if result.done:
        bank.reopen()
    return result


def repair(folder: Folder, backup: str | os.PathLike[str] | None, confirm: Callable[[Repair], bool]) -> Repair:
    source = None if backup is None else Folder.at(backup)
    if source and not source.names("files"):
        raise StoreError(f"There are no data files in {backup}. Give a backup or a copy of this store.")
    saved = _salvage_if_damaged(folder)
    snapshot = _latest(folder, saved) if saved else Bank(folder.root).snapshot
    records = stored_files(snapshot)
    problems = find_problems(snapshot, records)
    spare = records.filter(pl.col("file").is_in(list(problems)))
    if source:
        elsewhere = Snapshot(source, snapshot.events, snapshot.version)
        spare = spare.filter(~pl.col("file").is_in(list(find_problems(elsewhere, spare))))
    copied = set(spare["file"]) if source else set()
    plan = _plan(snapshot, saved, {file: problems[file] for file in problems.keys() - copied})
    plan = replace(plan, from_backup=len(copied))
    if not plan.needed or not confirm(plan):
        return plan

    require_writable(folder)
    damaged = set(problems)
    for file, size, checksum in spare["file", "size", "checksum"].rows():
        if source and files.copy_checked(source, folder, file, size, checksum):
            damaged.remove(file)
    mended = set(records["file"]) - damaged
    if saved:
        _rebuild_ledger(folder, damaged, mended)
    bank = Bank(folder.root)
    if plan.table_damaged:
        folder.delete_tree(table.TABLE)
    with bank.run("repair"):
        if not saved:
            bank.commit(lambda latest: _mending(latest, damaged, mended), "repair")
        finish_erasure(bank)
    if leftovers(bank, unnamed=True):
        gc(bank)
    if plan.table_damaged:
        table.publish(bank)
    else:
        table.republish(bank)
    return replace(plan, slides=len(bank.snapshot.table(Slide)), done=True)


def _salvage_if_damaged(folder: Folder) -> Salvage | None:
    if not Ledger(folder).generations() and not has_remains(folder):
        raise StoreError(f"There is no store at {folder.root}. Check the path, and leave out any @REF.")
    try:
        require_sound_ledger(folder)
    except LedgerError:
        return salvage(folder)
    return None


def _latest(folder: Folder, saved: Salvage) -> Snapshot:
    return Snapshot(folder, saved.events, saved.lost.stop - 1)


def _plan(snapshot: Snapshot, saved: Salvage | None, problems: dict[str, str]) -> Repair:
    unusable = _unusable(snapshot, problems)
    tags, news = snapshot.find(Tag), problems.keys() - given_up(snapshot)
    lost_tags = [tag.name for tag in tags if saved and tag.target in saved.lost]
    hurt = [tag.name for tag in tags if news and news & set(stored_files(snapshot.at(tag.target), False)["file"])]
    left = snapshot.table(Vectors).filter(~pl.col("file").is_in([record.file for record in unusable]))
    plan = Repair(
        left.n_unique(Slide.KEY),
        lost=sorted({_describe(record) for record in unusable if not isinstance(record, Grid)}),
        damaged_tags=sorted(set(hurt).difference(lost_tags)),
        table_damaged=not table.is_readable(snapshot.folder),
        erased=ERASING in snapshot.settings,
    )
    if saved:
        changes = list(_lost_changes(snapshot, saved))
        plan = replace(plan, ledger_damaged=True, open_ended=saved.open_ended)
        return replace(plan, lost_versions=saved.lost, lost_changes=changes, lost_tags=lost_tags)
    return replace(plan, erased=plan.erased or bool(leftovers(Bank(snapshot.folder.root), unnamed=True)))


def _describe(record: StoredFile) -> str:
    what = getattr(record, "model", None) or listing(getattr(record, "columns", [record.key[-1]]))
    return f"{'/'.join(record.key[:2])} ({what})"


def _lost_changes(snapshot: Snapshot, saved: Salvage) -> Iterator[str]:
    if saved.lost_rows:
        yield f"{count(saved.lost_rows, 'row')} of the ledger, such as a slide's vectors or a patient's labels"
    if saved.lost_commits:
        yield f"all that {count(len(saved.lost_commits), 'commit')} changed ({listing(saved.lost_commits)})"
    remains = Snapshot(snapshot.folder, saved.remains, snapshot.version)
    actions = [commit.action for commit in remains.find(Commit)]
    kinds: list[type[Record]] = [*SLIDE_KINDS, PatientLabels]
    ids = {"/".join(key) for kind in kinds for key in pl.DataFrame(remains.history(kind))[kind.KEY[:2]].rows()}
    if actions or ids:
        yield f"the last of them was {f'`{actions[0]}`' if actions else 'a change'}, of: {listing(sorted(ids), SHOWN)}"


def _unusable(snapshot: Snapshot, damaged: Collection[str]) -> list[StoredFile]:
    """This version's records whose file is damaged, or that rest on a record which is damaged or lost."""
    broken = pl.col("file").is_in(list(damaged))
    grids = snapshot.table(Grid).filter(~broken).join(snapshot.table(Slide), on=Slide.KEY, how="semi")
    grids = grids.join(snapshot.table(TilingRule), on="tiling", how="semi")
    vectors = snapshot.table(Vectors)
    sound = vectors.filter(pl.col("model").is_in(list(snapshot.models))).join(grids, on=Grid.KEY, how="semi")
    names = {*damaged, *set(vectors["file"]).difference(sound["file"])}
    found: list[StoredFile] = []
    for kind in FILE_KINDS:
        slides = set(snapshot.table(kind).filter(pl.col("file").is_in(list(names)))["slide_id"])
        found += [record for record in snapshot.find(kind, slide_id=slides) if record.file in names]
    return found


def _mending(snapshot: Snapshot, damaged: set[str], mended: set[str]) -> list[Event]:
    """The events that take what is unusable out of the current version. `status` lists the slides that go."""
    unusable = _unusable(snapshot, damaged)
    # A lost row may also leave a slide without vectors, or a grid with another patient. The draft tidies those.
    slides = snapshot.table(Slide)
    odd = [
        slides.join(snapshot.table(Vectors), on=Slide.KEY, how="anti"),
        snapshot.table(Grid).join(slides, on=[*Slide.KEY, "patient_id"], how="anti"),
        snapshot.table(Grid).join(snapshot.table(Vectors), on=Grid.KEY, how="anti"),
    ]
    draft = Draft(snapshot, {record.key[1] for record in unusable}.union(*(frame["slide_id"] for frame in odd)))
    draft.delete(*unusable)
    for vectors in unusable:
        if isinstance(vectors, Vectors) and (slide := draft.get(Slide, *vectors.key[:2])):
            if not any(other.tiling == vectors.tiling for other in draft.of(slide.key, Vectors)):
                reason = "Its files were damaged or lost, and repair took it out."
                ids = (slide.cohort, slide.slide_id, vectors.tiling, slide.patient_id)
                draft.put(Outcome(*ids, "failed", reason, slide.path, slide.fingerprint))
            if not slide.patient_guessed and not draft.of(slide.key, Vectors):  # it has that patient when it is back
                labels = draft.get(SlideLabels, *slide.key) or SlideLabels(slide.cohort, slide.slide_id, {})
                draft.put(replace(labels, patient_id=slide.patient_id))
    events = [*draft.events(), *findings(snapshot, damaged, mended)]
    events += [CohortOrigin(name, snapshot.new_origin()) for name in set(slides["cohort"]) - snapshot.origins.keys()]
    # `verify` passes over a tag's damage once a repair has seen it, so there must be a commit.
    return [*events, Setting("repaired", str(snapshot.version))] if damaged else events


def _rebuild_ledger(folder: Folder, damaged: set[str], mended: set[str]) -> None:
    """Write what can be saved as a new generation, with the repair as its last commit."""
    ledger = Ledger(folder)
    generation = max(ledger.generations()) + 1
    try:
        prepare(folder)
        # A writer that read the ledger before the damage may be at work. Once this file is there, none can commit.
        ledger.make_room(generation)
        folder.write("ledger", generation, "repair")
        saved = salvage(folder)
        snapshot = _latest(folder, saved)
        events = _mending(snapshot, damaged, mended)
        if saved.lost:
            events.append(Setting(f"{LOST}{saved.lost[0]}", str(saved.lost[-1])))
            events += [Deleted(tag) for tag in snapshot.find(Tag) if tag.target in saved.lost]
        head = Head(snapshot.version + 1, uuid.uuid4().hex)
        commit = Commit(head.commit, time.time(), head.commit, "repair")
        rows = encode([*guards.checked(snapshot, events), commit], head.version)
        if not ledger.start(generation, pa.concat_tables([*saved.events.values(), rows])):
            raise StoreError(f"Another process has rewritten the ledger of {folder.root}. Run `tilebank repair` again.")
        if not snapshot.is_share or read_head(folder):
            write_head(folder, head)
        ledger.refresh()
    except LANCE_ERRORS as error:
        raise StoreError(
            f"Cannot write to {folder.root} ({cause(error)}). Check its permissions and free space, and repair again."
        ) from error
    with suppress(OSError):
        ledger.sweep()
