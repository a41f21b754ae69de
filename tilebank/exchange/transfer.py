"""Moving slides from one store to another, for `share` and `pull`.

Nothing is copied blindly: each file is checked against its hash, and its arrays pass the checks that any others do.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from tilebank.errors import ConflictError, StoreError, count, listing
from tilebank.exchange.parts import GridParts
from tilebank.output.progress import progress
from tilebank.query.labels.catalog import Catalog
from tilebank.query.labels.sites import SITE
from tilebank.query.labels.tile_labels import TileLabels, key_of
from tilebank.store.bank import Bank
from tilebank.store.io.files import COPY_THREADS, Written, read_checked
from tilebank.store.records import (
    CohortOrigin,
    Column,
    Computation,
    Event,
    Grid,
    Reference,
    Slide,
    StoredFile,
    TileColumns,
    TilingRule,
    Vectors,
)
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.batch import REWRITABLE_BYTES, Existing, WriteBatch, merge_slide, same_content
from tilebank.store.write.draft import Definition, Draft, without_paths
from tilebank.store.write.entries import Embedding, Entry, group_of
from tilebank.store.write.labels import merge_labels

SLIDES_PER_COMMIT = 1000
NO_FILE: Written = {"file": "", "size": 0, "checksum": ""}  # of tile columns that a grid borrows, or that are derived

SlideKey = tuple[str, ...]
Labels = Mapping[tuple[str, str], tuple[list[str], dict[str, dict[str, str]]]]  # (cohort, level): columns, values by id


@dataclass(frozen=True)
class TransferPlan:
    """What to move. Keys are the source's names, and values the destination's."""

    source: Snapshot
    slides: Mapping[SlideKey, Slide]
    models: Mapping[str, str]
    tile_columns: Mapping[str, str]
    origins: Mapping[str, str]  # of the destination's cohorts
    labels: Labels
    tilings: Mapping[str, str] = field(default_factory=dict)  # only those that are renamed
    derived: Sequence[Column] = ()
    owners: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by cohort: the patients of slides to come
    derived_as_values: bool = False  # of tile columns, whose definitions then stay behind
    own_copy: bool = False  # the source is a copy of the destination, so neither follows the other
    parts: GridParts | None = None  # where only some tiles of each grid go

    @cached_property
    def vectors(self) -> list[Vectors]:
        """The source's records of the vectors to move."""
        found = self.source.find(Vectors, model=self.models.keys(), slide_id={key[1] for key in self.slides})
        return [each for each in found if each.key[:2] in self.slides and (not self.parts or self.parts.has(each))]

    def place(self, record: Grid | Vectors | TileColumns) -> Any:
        """A record under the destination's names."""
        slide = self.slides[record.key[:2]]
        names: dict[str, Any] = {"model": self.models[record.model]} if isinstance(record, Vectors) else {}
        if isinstance(record, TileColumns):
            names["name"] = self._group_names.get(record.name, record.name)
        tiling = self.tilings.get(record.tiling, record.tiling)
        if self.parts:
            tiling = self.parts.tilings[record.tiling].tiling
            names |= {"grid": self.parts.grid_id(record), "rows": int(self.parts.mask(record).sum())}
        return replace(record, cohort=slide.cohort, slide_id=slide.slide_id, tiling=tiling, **names)

    def read_side(self, group: TileColumns) -> pa.Table:
        """The rows of a group of tile columns that go."""
        if group.file:
            table = self.source.read_side(group)
        else:
            xy = self.source.locate(vars(self.grids[key_of(group)]))
            found = self._labels.untyped(key_of(group), xy, group.columns)
            types = {name: pa.type_for_alias(self._types[name]) for name in group.columns}
            table = pa.table({name: found.get(name, pa.nulls(group.rows)).cast(types[name]) for name in group.columns})
        return table.filter(self.parts.mask(group)) if self.parts else table

    def is_held(self, vectors: Vectors, held: Vectors) -> bool:
        """Whether the destination's record has the same tiles and values as would go."""
        placed = self.place(vectors)
        if self.parts and held.grid == placed.grid:
            placed = replace(placed, content=self.parts.content(vectors))
        return same_content(held, placed)

    @cached_property
    def _group_names(self) -> dict[str, str]:
        return {group_of(old): group_of(new) for old, new in self.tile_columns.items()}

    def computations(self, whole: bool) -> Iterator[Computation]:
        """What made the chosen columns. Unless `whole`, only the command: the rest may hold ids, paths or centres."""
        cohorts = {group.cohort: self.slides[group.key[:2]].cohort for group in self.column_groups}
        for made in self.source.find(Computation, cohort=cohorts.keys()):
            if columns := sorted(self.tile_columns[name] for name in made.columns if name in self.tile_columns):
                command = made.made_by.get("computed_by", made.made_by["command"])
                sent = made if whole else replace(made, made_by={"command": "pull", "computed_by": command}, blobs={})
                name = self.tile_columns.get(made.name, made.name)
                yield replace(sent, cohort=cohorts[made.cohort], name=name, columns=columns)

    @cached_property
    def column_groups(self) -> list[TileColumns]:
        """The source's groups of tile columns that hold a chosen column."""
        return [group for grid in self.grids.values() for group in self._groups_of(grid)] if self.tile_columns else []

    def _groups_of(self, grid: Grid) -> Iterator[TileColumns]:
        """A grid's own groups, those of a twin or parent that does not bring them along, and its derived columns."""
        key, wanted = key_of(grid), set(self.tile_columns)
        for group in self._labels.lenders(key):
            columns = [name for name in group.columns if name in wanted]
            wanted -= {*columns}
            if columns and key_of(group) == key:
                yield group
            elif columns and grid.layout == "tiles" and not (self.own_copy or key_of(group) in self.grids):
                yield TileColumns(*key, group.name, grid.rows, columns, **NO_FILE)
        for name in sorted(wanted) if self.derived_as_values else ():
            if (grid.cohort, name) in self._labels.derived:
                yield TileColumns(*key, group_of(name), grid.rows, [name], **NO_FILE)

    @cached_property
    def grids(self) -> dict[tuple[str, ...], Grid]:
        """The source's grids of the vectors to move."""
        keys = {(*vectors.key[:3], vectors.grid) for vectors in self.vectors}
        return {
            grid.key: grid for grid in self.source.find(Grid, slide_id={key[1] for key in keys}) if grid.key in keys
        }

    @cached_property
    def _labels(self) -> TileLabels:
        return TileLabels(Catalog(self.source))

    @cached_property
    def _types(self) -> dict[str, str]:
        return {column.name: column.dtype for column in self.source.find(Column)}

    @cached_property
    def definitions(self) -> dict[tuple[str, str], Any]:
        """The destination's models and tilings, by their kind and their name at the source."""
        found: dict[tuple[str, str], Any] = {}
        for name in {vectors.model for vectors in self.vectors}:
            model = self.source.models[name]
            found["model", name] = replace(model, model=self.models[name], recipe=without_paths(model.recipe))
            if reference := self.source.get(Reference, name):
                found["reference", name] = replace(reference, model=self.models[name])
        for rule in self.source.find(TilingRule, tiling={vectors.tiling for vectors in self.vectors}):
            found["tiling", rule.tiling] = TilingRule(self.tilings.get(rule.tiling, rule.tiling), rule.rule)
            if self.parts:
                found["tiling", rule.tiling] = self.parts.tilings[rule.tiling]
        return found


@dataclass(frozen=True)
class Moved:
    """What a transfer changed in its destination."""

    slides: int  # that gained anything
    bytes: int
    labels_changed: int  # earlier values that were overwritten
    purged: int = 0  # slides that left a share


def for_transfer(source: Snapshot, slide: Slide) -> Slide:
    """A slide without what is private to its store, and with the tokens by which that store can withdraw it."""
    own = {
        f"{n}:{token}"
        for n in ("patient_id", "slide_id")
        for token in source.digests(slide.cohort, **{n: getattr(slide, n)})
    }
    return replace(slide, path=None, details={}, tokens=sorted({*slide.tokens, *own}))


class Transfer:
    """Copies what a plan names into a store.

    Planning changes nothing, and refuses every clash. Running commits as it goes, so a rerun does what is left.
    """

    def __init__(self, plan: TransferPlan, bank: Bank, existing: Existing) -> None:
        self.plan = plan
        self.bank = bank
        self.existing = existing
        self.notes: list[str] = []  # where the two stores differ, and one side gives way
        self._differing: dict[bool, list[str]] = defaultdict(list)  # tile columns, by whether ours stay
        snapshot = bank.refresh()
        draft = self._corrected(snapshot)
        definitions: list[Definition] = [CohortOrigin(*item) for item in plan.origins.items()]
        for definition in (*definitions, *plan.definitions.values()):
            try:
                draft.bind(definition)
            except ConflictError as error:
                raise ConflictError(f"{error} To pull it under one, add --rename {definition.key[0]}=NEW.") from None
        for slide in plan.slides.values():
            merge_slide(draft, slide, existing)
        list(self._labels(snapshot, Counter()))  # a dry run, which raises on a clash
        self._jobs: dict[tuple[str, ...], list[Vectors | TileColumns]] = defaultdict(list)
        for vectors in self._missing_vectors(draft):
            self._jobs[*vectors.key[:3], vectors.grid].append(vectors)
        for group in plan.column_groups:
            self._plan_columns(draft, group)
        for stay, names in self._differing.items():
            outcome = "stay as they are here" if stay else "changed to the source's"
            self.notes.append(f"Tile columns that differ {outcome}: {listing(names)}.")

    def run(self) -> Moved:
        """Copy the files, commit them in chunks, and then merge the labels."""
        self.bank.commit(lambda snapshot: self._corrected(snapshot).events(), "pull")
        # In the destination's order, which under pseudonyms says nothing about the real ids.
        order = sorted(self._jobs, key=lambda key: self.plan.slides[key[:2]].key)
        sizes = {key: sum(map(self._size, records)) for key, records in self._jobs.items()}
        with progress(unit="B", total=sum(sizes.values()), unit_scale=True) as bar:
            for chunk in _chunks(order, sizes):
                with WriteBatch(self.bank, "pull") as batch, ThreadPoolExecutor(COPY_THREADS) as pool:
                    for key, _ in zip(chunk, pool.map(partial(self._move, batch), chunk), strict=True):
                        bar.update(sizes[key])
        overwritten: Counter[str] = Counter()
        self.bank.commit(lambda snapshot: self._labels(snapshot, overwritten), "pull")
        return Moved(len({key[:2] for key in self._jobs}), sum(sizes.values()), overwritten.total())

    def _size(self, record: Vectors | TileColumns) -> int:
        return record.size * self.plan.place(record).rows // record.rows if self.plan.parts else record.size

    def _corrected(self, snapshot: Snapshot) -> Draft:
        """A draft in which slides that are already here take their source's patients, unless made here."""
        draft = Draft(snapshot, {slide.slide_id for slide in self.plan.slides.values()})
        for slide in self.plan.slides.values():
            held = draft.get(Slide, *slide.key)
            follows = slide.tokens or self.plan.own_copy
            if held and follows and snapshot.origins[slide.cohort] == self.plan.origins[slide.cohort]:
                if held.patient_id == slide.patient_id:
                    draft.put(replace(held, tokens=sorted({*held.tokens, *slide.tokens})))
                elif held.patient_guessed or not slide.patient_guessed:
                    patient = {name: getattr(slide, name) for name in ("patient_id", "patient_guessed", "tokens")}
                    draft.put(replace(held, **patient))
        return draft

    def _missing_vectors(self, draft: Draft) -> Iterator[Vectors]:
        """The vectors to copy. Those that differ here are replaced, noted or refused, as `existing` says."""
        clashes = []
        for vectors in self.plan.vectors:
            placed = self.plan.place(vectors)
            held = draft.get(Vectors, *placed.key)
            grid = held and draft.get(Grid, *held.key[:3], held.grid)
            if not held or not grid or draft.snapshot.damaged & {held.file, grid.file}:
                yield vectors
            elif not self.plan.is_held(vectors, held):
                if self.existing == "replace":
                    yield vectors
                else:
                    what = "other values" if held.grid == placed.grid else f"other tiles, {held.rows} and {placed.rows}"
                    clashes.append(f"{placed.cohort}/{placed.slide_id} ({placed.model}: {what})")
        if clashes and self.existing == "keep":
            self.notes.append(f"Vectors that differ stay as they are here: {listing(clashes)}.")
        elif clashes:
            raise ConflictError(
                f"The two stores hold different vectors in {count(len(clashes), 'place')}: {listing(clashes)}. "
                "Nothing was changed. Choose with --on-clash keep or replace, or rename the model with --rename."
            )

    def _plan_columns(self, draft: Draft, group: TileColumns) -> None:
        """Queue a group of tile columns unless it would change nothing, and note the columns that differ."""
        held = draft.get(TileColumns, *self.plan.place(group).key)
        if held and held.file not in draft.snapshot.damaged:
            names_here = [self.plan.tile_columns.get(name) for name in group.columns]
            if held.checksum == group.checksum and held.columns == names_here:
                return
            ours = draft.snapshot.read_side(held)
            given = self._merged_columns(group, None)
            for name in set(held.columns).intersection(given.column_names):
                if not pl.Series(ours[name]).equals(pl.Series(given[name])):  # unlike in Arrow, NaN equals NaN
                    self._differing[self._keeps(held.cohort)].append(f"{name} of {held.cohort}/{held.slide_id}")
            if ours.equals(self._merged_columns(group, held)):
                return
        self._jobs[group.key[:4]].append(group)

    def _merged_columns(self, group: TileColumns, held: TileColumns | None) -> pa.Table:
        """The chosen columns over those that are here, or under them in a cohort that was made here."""
        table = self.plan.read_side(group)
        names = self.plan.tile_columns
        here = self.bank.snapshot
        given = {names[column]: table[column] for column in group.columns if column in names}
        if not held or held.file in here.damaged:
            return pa.table(given)
        kept = dict(zip(held.columns, here.read_side(held).columns, strict=True))
        is_outdated = any(not pl.Series(kept[n]).equals(pl.Series(given[n])) for n in kept.keys() & given.keys())
        if is_outdated and held.name.startswith(group_of("")):  # a column and its companions are never of two makings
            return pa.table(kept if self._keeps(held.cohort) else given)
        return pa.table(kept | given | (kept if self._keeps(held.cohort) else {}))

    def _keeps(self, cohort: str) -> bool:
        """Whether a cohort's tile columns stay as they are here."""
        here = self.bank.snapshot
        return self.existing != "replace" if self.plan.own_copy else here.is_home(here.origins[cohort])

    def _move(self, batch: WriteBatch, key: tuple[str, ...]) -> None:
        """Add one grid's queued vectors and tile columns to the batch."""
        plan = self.plan
        source = self.plan.source
        grid = plan.grids[key]
        for record in (grid, *self._jobs[key]):
            if record.file:
                _refuse_link(source, record)
        slide = plan.slides[key[:2]]
        rows = plan.parts.mask(grid) if plan.parts else slice(None)
        xy = source.read(grid)[rows] if grid.layout == "tiles" else None
        entry = Entry(slide, plan.definitions["tiling", grid.tiling], [], xy, grid.tile_um, grid.layout)
        entry = replace(entry, origin=plan.origins[slide.cohort], grid=plan.place(grid).grid)
        for record in self._jobs[key]:
            if isinstance(record, Vectors):
                model = plan.definitions["model", record.model]
                file = read_checked(source.folder, record)
                about = (model.recipe, model.licence, record.provenance, model.origin)
                reference = plan.definitions.get(("reference", record.model))
                whole = None if plan.parts else file
                item = Embedding(model.model, source.array_in(file, record)[rows], *about, whole, reference)
                batch.add(replace(entry, embeddings=[item]), self.existing)
            else:
                table = self._merged_columns(record, self.bank.snapshot.get(TileColumns, *plan.place(record).key))
                columns = dict(zip(table.column_names, table.columns, strict=True))
                batch.add(replace(entry, sides={plan.place(record).name: columns}), self.existing)

    def _labels(self, snapshot: Snapshot, overwritten: Counter[str]) -> Iterator[Event]:
        """The events that merge the plan's labels into a version. `overwritten` counts the values that change."""
        overwritten.clear()
        plan = self.plan
        labelled = {cohort for cohort, _ in plan.labels} | {column.cohort for column in plan.derived}
        yield from (CohortOrigin(cohort, plan.origins[cohort]) for cohort in sorted(labelled - snapshot.origins.keys()))
        # A share brings the site unasked, so it takes the level that this store has for it.
        of_slides = {column.name for column in snapshot.find(Column, name=SITE) if column.level == "slide"}
        for (cohort, level), (names, rows) in plan.labels.items():
            owners = plan.owners.get(cohort) if level == "slide" else None
            ordered = dict(sorted(rows.items()))
            yield from merge_labels(snapshot, cohort, level, names, ordered, overwritten, owners, of_slides)
        yield from plan.derived
        for made in plan.computations(whole=plan.own_copy and snapshot.forgotten <= plan.source.forgotten):
            held = snapshot.get(Computation, *made.key)
            if held and held.made_by == made.made_by:  # it may have companions that were not sent this time
                made = replace(made, columns=sorted({*held.columns, *made.columns}))
            if held != made and not (held and self._keeps(made.cohort)) and snapshot.find(Column, name=made.columns):
                yield made


def _chunks(keys: list[tuple[str, ...]], sizes: Mapping[tuple[str, ...], int]) -> Iterator[list[tuple[str, ...]]]:
    """Split grids into commits of a bounded size and number."""
    chunk: list[tuple[str, ...]] = []
    total = 0
    for key in keys:
        if chunk and (total + sizes[key] > REWRITABLE_BYTES or len(chunk) == SLIDES_PER_COMMIT):
            yield chunk
            chunk = []
            total = 0
        chunk.append(key)
        total += sizes[key]
    if chunk:
        yield chunk


def _refuse_link(source: Snapshot, record: StoredFile) -> None:
    uri = source.folder.file(record.file)
    if not source.folder.remote and (Path(uri).is_symlink() or Path(uri).parent.is_symlink()):
        raise StoreError(
            f"{uri} is behind a link, which may lead out of its store. Ask for a copy with the files themselves."
        )
