"""A selection of patients and their slides, pinned to one version."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from tilebank.errors import MissingDataError, QueryError, count, listing
from tilebank.names import Frame, Names, split_names
from tilebank.options import plain_errors
from tilebank.output.progress import log
from tilebank.query import grouping, normal_tissue, people, splits
from tilebank.query.bags import pairing
from tilebank.query.bags.bags import Bags
from tilebank.query.bags.matrices import Matrix, TileMatrix, pool
from tilebank.query.engine import conditions
from tilebank.query.engine.sql_text import words
from tilebank.query.labels.catalog import IDS, KEYS, PATIENT, SLIDE, Catalog
from tilebank.query.labels.tile_filter import NO_TILE, TileFilter, tile_columns
from tilebank.query.listed_ids import as_frame, key_columns
from tilebank.query.normal_tissue import HOW_TO_ASK, REASON
from tilebank.store.bank import Bank
from tilebank.store.records import Slide
from tilebank.store.snapshot import Snapshot

Cohorts: TypeAlias = "Names | Frame | Cohort"
Strata = Names | pl.DataFrame | None  # labels, or the ids of slides with columns of their own


class Fold(NamedTuple):
    """The training and the test patients of one fold."""

    train: "Cohort"
    test: "Cohort"


def select(snapshot: Snapshot, cohort: "Cohorts | None" = None, where: str | None = None) -> "Cohort":
    """The slides that a command works on, at this version. Every command chooses them here.

    `cohort` is one name, several pooled, a frame that lists patients or slides, a `Cohort`, or None for everyone.
    """
    if isinstance(cohort, Cohort):
        chosen = cohort.at(snapshot)
    elif hasattr(cohort, "columns"):
        listed = as_frame(cohort)
        names = set(listed["cohort"].drop_nulls()) if "cohort" in listed.columns else None
        chosen = _whole(snapshot, names or None).keep(listed)
    else:
        chosen = _whole(snapshot, None if cohort is None else set(split_names(cohort)))
    return chosen.where(where) if where else chosen


def meeting(cohort: "Cohort", condition: str, params: Any = None) -> "Cohort":
    """`Cohort.where`, before any tile is tested: the slides that have no chosen tile are still in."""
    from tilebank.query.sql.run import sql  # DataFusion is slow to import

    if not isinstance(condition, str):
        raise QueryError(f"A condition is SQL text, such as 'age > 60'. Got {type(condition).__name__}.")
    of_slides, of_tiles = conditions.split(condition, tile_columns(cohort.catalog), params)
    catalog, rows = cohort.catalog, cohort.ids
    if of_slides is not None:
        query = f"select cohort, slide_id from slides join patients using (cohort, patient_id) where (\n{of_slides}\n)"
        rows = sql(cohort.snapshot, query, params, cohorts=catalog.cohorts)
    kept = cohort._narrow(rows, SLIDE, f"where {condition}")
    kept = replace(kept, selections=(*cohort.selections, normal_tissue.SelectionStep(kept.ids, condition, params)))
    if "cohort" in words(of_slides or "") and len(kept.ids):  # the cohorts that are left decide the labels' types
        kept = replace(kept, catalog=Catalog(cohort.snapshot, set(kept.ids["cohort"])))
    if of_tiles is None:
        return kept
    both = cohort.tile_filter.condition.also(of_tiles) if cohort.tile_filter else of_tiles
    return replace(kept, tile_filter=TileFilter(kept.catalog, both))


def version_to_read(bank: Bank, cohort: "Cohorts | None") -> Snapshot:
    """The version that a `Cohort` is pinned to, less any patient erased since, or else the handle's own."""
    if not isinstance(cohort, Cohort):
        return bank.snapshot
    cohort.require_of(bank.snapshot)
    latest = bank.erased_since(cohort.snapshot)
    return latest.at(cohort.snapshot.version) if latest else cohort.snapshot


def _whole(snapshot: Snapshot, names: set[str] | None) -> "Cohort":
    snapshot.require_cohorts(*names or ())
    catalog = Catalog(snapshot, names)
    return Cohort(catalog, catalog.all_slides.select(IDS))


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """A selection of patients and their slides, at one version of a store.

    It is immutable: each method returns another. No vector is read until a bag or a matrix is.
    """

    catalog: Catalog
    ids: pl.DataFrame  # cohort, patient_id and slide_id of each selected slide, sorted
    steps: tuple[str, ...] = ()
    bank: Bank | None = None  # the handle that a user made it from, which tells of later erasures
    selections: tuple[normal_tissue.SelectionStep, ...] = ()
    tile_filter: TileFilter | None = None  # chooses among the slides' tiles
    emptied: tuple[pl.DataFrame, ...] = ()  # the ids of the slides that dropped out, as they had no chosen tile

    @property
    def snapshot(self) -> Snapshot:
        return self.catalog.snapshot

    @cached_property
    def patient_ids(self) -> pl.DataFrame:
        return self.ids.select(PATIENT).unique(maintain_order=True)

    @property
    def patients(self) -> pl.DataFrame:
        """A row per patient, with their labels."""
        self._require_none_erased()
        return self.catalog.with_labels(self.patient_ids.clone(), "patient")

    @property
    def slides(self) -> pl.DataFrame:
        """A row per selected slide, with its labels."""
        self._require_none_erased()
        return self.catalog.slides().join(self.ids, on=IDS, how="semi", maintain_order="left")

    def level(self, label: str) -> str:
        """Whether a label belongs to a `patient`, a `slide` or a `tile`."""
        return self.catalog.level(label)

    @plain_errors
    def labels(self, *labels: str, text: bool = False) -> pl.DataFrame:
        """A row per selected slide, with these patient and slide labels. With `text` they are as typed."""
        names = list(dict.fromkeys(map(self.catalog.label, labels)))
        if per_tile := [name for name in names if self.level(name) == "tile"]:
            raise QueryError(f"{per_tile[0]} is a label of tiles, not of patients or slides. Read it with .tiles().")
        self._require_none_erased()
        return self.catalog.of_slides(self.ids, names, text)

    @plain_errors
    def where(self, condition: str, params: Any = None) -> "Cohort":
        """The patients, slides and tiles that meet a SQL condition. A slide that is left with no tile drops out.

        Bags, tile matrices and pooled vectors hold only the chosen tiles, as do the commands that are given it.
        """
        kept = meeting(self, condition, params)
        return kept if kept.tile_filter is self.tile_filter else kept._with_tiles()

    def keep(self, rows: Any) -> "Cohort":
        """The patients or slides that a frame lists, such as a SQL result, or the patients in a list of ids."""
        listed = as_frame(rows)
        key = key_columns(listed, self.ids)
        listed = listed.select(key).cast(pl.String).drop_nulls()
        if len(absent := listed.unique().join(self.snapshot.table(Slide), on=key, how="anti")):
            log.warning(
                f"The store has no slide for {count(len(absent), 'listed id')}: {listing(absent[key[-1]].sort())}."
            )
        kept = self._narrow(listed, key, f"{count(listed.n_unique(key), 'id')} listed")
        if "slide_id" in key:
            return replace(kept, selections=(*self.selections, normal_tissue.SelectionStep(kept.ids)))
        return kept

    def described_by(self, labels: Names) -> "Cohort":
        """The slides that these labels describe: a patient's label leaves out normal tissue that was not asked for."""
        if not normal_tissue.describes_tumor(self.catalog, [labels] if isinstance(labels, str) else labels):
            return self
        if (gone := normal_tissue.unasked(self.catalog, self.ids, self.selections)).is_empty():
            return self
        ids = self.ids.join(gone, on=SLIDE, how="anti", maintain_order="left")
        if ids.is_empty():
            raise QueryError(f"Every selected slide is {REASON}, which a patient's label leaves out. {HOW_TO_ASK}")
        kept = replace(self, ids=ids, steps=(*self.steps, f"without {REASON}"))
        patients = f", and {count(len(self) - len(kept), 'patient')} with no other" if len(kept) < len(self) else ""
        log.warning(f"Left out {count(len(gone), 'slide')} of {REASON}{patients}. {HOW_TO_ASK}")
        return kept

    @plain_errors
    def having(self, models: Names, tiling: str | None = None) -> "Cohort":
        """Only the slides that have all these models, and under a condition on tiles a chosen tile of theirs."""
        choice = pairing.choose(self.snapshot, self.ids, models, tiling)
        kept = replace(self, ids=choice.complete, steps=(*self.steps, f"having {'+'.join(choice.models)}"))
        return kept._with_tiles(choice)

    @plain_errors
    def subsample(self, n: int, stratify: Strata = None, seed: int = 0) -> "Cohort":
        """`n` patients in the class ratio of the whole. For one seed, a smaller subsample lies within a larger."""
        if not isinstance(n, int | np.integer) or not 0 < n <= len(self):
            raise QueryError(f"Cannot draw {n} of {count(len(self), 'patient')}. Ask for 1 to {len(self):,}.")
        order = splits.nested_order(self._strata(stratify), splits.patient_hashes(self.patient_ids, "subsample", seed))
        return self._narrow(self.patient_ids[order[:n]], PATIENT, f"subsample of {n}, seed {seed}")

    @plain_errors
    def groups(self, group: str | None = None) -> pl.DataFrame:
        """A `group` number per patient, equal for one person, for copies of a slide and for a value of `group`."""
        persons = self.patient_ids.with_columns(link=people.person_key(self.patient_ids, self.snapshot))
        links = [persons, splits.copies(self.snapshot, self.ids)]
        if group is not None:
            links += grouping.label_links(self.catalog, self.labels(group), self.catalog.label(group))
        return self.patient_ids.with_columns(group=people.connect(self.patient_ids, links))

    @plain_errors
    def folds(self, k: int = 5, stratify: Strata = None, seed: int = 0, group: str | None = None) -> list[Fold]:
        """`k` (train, test) pairs that test each patient once. No value of `group`, say a site, is on both sides."""
        pairs = draw_folds(self, k, stratify, seed, group)
        people.warn_of_namesakes(self.snapshot, self.patient_ids)
        if group is not None:
            grouping.describe(self.catalog, self.ids, self.catalog.label(group))
        return pairs

    def split(self, parts: Any = "split") -> dict[str, "Cohort"]:
        """A supplied split, checked for leaks.

        `parts` is a label, a frame of ids with a `split` column, or a dict from each part's name to a cohort or ids.
        """
        if not isinstance(parts, Mapping):
            name = self.catalog.label(parts) if isinstance(parts, str) else "split"
            rows = self.labels(name, text=True) if isinstance(parts, str) else as_frame(parts)
            if name not in rows.columns:
                raise QueryError(f"A split needs a `split` column. This one has: {listing(rows.columns, 20)}.")
            parts = {
                str(part): ids
                for (part,), ids in sorted(rows.drop_nulls(name).partition_by(name, as_dict=True).items())
            }
        sides = {name: self.keep(rows.ids if isinstance(rows, Cohort) else rows) for name, rows in parts.items()}
        # A split says who goes where. It does not ask for the normal slides that it lists.
        sides = {name: replace(side, selections=self.selections) for name, side in sides.items()}
        if not any(sides.values()):
            raise QueryError("The split names none of the selected patients. Check its ids.")
        splits.require_apart(self.snapshot, {name: side.ids for name, side in sides.items()})
        if left := len(self) - sum(map(len, sides.values())):
            log.warning(f"The split leaves out {count(left, 'selected patient')}.")
        return sides

    @plain_errors
    def bags(
        self,
        models: Names,
        size: int | None = None,
        label: str | None = None,
        seed: int = 0,
        *,
        per: str = "patient",
        where: str | None = None,
        tiling: str | None = None,
        shared_tiles: bool = False,
        classes: Sequence[Any] | None = None,
    ) -> Bags:
        """A bag of tiles `per` patient or slide: all, or at most `size`. Several models are concatenated by position.

        `where` is a SQL condition on tiles. `shared_tiles` goes on with the tiles that all models have, where their
        grids differ. `classes` numbers a label's values in batches. By default it is the sorted text values of this
        cohort and of those that have one in common with it. A patient's `label` leaves out normal tissue.
        """
        if size is not None and (not isinstance(size, int | np.integer) or size < 1):
            raise QueryError(f"size must be a number of tiles, or None for all. Got {size!r}.")
        cohort = self.described_by([label] if label else [])
        values = cohort._per(per, [label] if label else [])
        choice = pairing.choose(self.snapshot, cohort.ids, models, tiling)
        pieces, _ = pairing.pair(self.catalog, choice, per, where, shared_tiles, tiles=self.tile_filter)
        labels = values[self.catalog.label(label)] if label else None
        if label and labels is not None and labels.dtype == pl.String and classes is None:
            classes = self._classes(labels.name)
        bags = [list(bag) for _, bag in groupby(pieces, lambda slide: slide[: 2 if per == "patient" else 3])]
        listed = None if labels is None else list(labels)
        classes = None if classes is None else list(classes)
        return Bags(bags, choice.models, choice.tiling, per, size, seed, listed, classes)

    @plain_errors
    def tiles(
        self,
        models: Names,
        labels: Names = (),
        *,
        where: str | None = None,
        tiling: str | None = None,
        shared_tiles: bool = False,
    ) -> TileMatrix:
        """A row per tile, with its ids, its position and these tile, slide or patient labels."""
        names = list(dict.fromkeys(map(self.catalog.label, [labels] if isinstance(labels, str) else labels)))
        per_tile = [name for name in names if self.level(name) == "tile"]
        choice = pairing.choose(self.snapshot, self.described_by(names).ids, models, tiling)
        pieces, read = pairing.pair(self.catalog, choice, None, where, shared_tiles, tiles=self.tile_filter)
        slides = self.labels(*(name for name in names if name not in per_tile))
        return TileMatrix(pieces, slides, read, per_tile, choice.models, choice.tiling)

    @plain_errors
    def pooled(
        self,
        models: Names,
        label: Names | None = None,
        *,
        per: str = "patient",
        where: str | None = None,
        tiling: str | None = None,
        shared_tiles: bool = False,
    ) -> Matrix:
        """The mean vector of each patient's or slide's tiles, as float32. The options are those of `bags`."""
        labels = [label] if isinstance(label, str) else list(label or ())
        cohort = self.described_by(labels)
        frame = cohort._per(per, labels)
        return pool(cohort.bags(models, per=per, where=where, tiling=tiling, shared_tiles=shared_tiles), frame)

    def at(self, snapshot: Snapshot) -> "Cohort":
        """The same slides at another version of their store, as far as it has them."""
        self.require_of(snapshot)
        self._require_none_erased()
        if snapshot is self.snapshot:
            return self
        whole = _whole(snapshot, snapshot.origins.keys() & self.catalog.cohorts)
        ids = whole.ids.join(self.ids, on=SLIDE, how="semi", maintain_order="left")
        tiles = self.tile_filter and TileFilter(whole.catalog, self.tile_filter.condition)
        return replace(self, catalog=whole.catalog, ids=ids, tile_filter=tiles, emptied=())._with_tiles()

    def require_of(self, snapshot: Snapshot) -> None:
        if snapshot.folder.root != self.snapshot.folder.root:
            raise QueryError(
                f"This Cohort was selected from {self.snapshot.folder.root}, which is another store. "
                "Select it from this one, or give its `ids`."
            )

    def whole_names(self) -> list[str]:
        """The names of its cohorts, for a command that acts on all of a cohort. A part of one is refused."""
        if self.tile_filter or len(self.ids) < len(self.catalog.all_slides):
            raise QueryError(
                f"This acts on whole cohorts, and the Cohort is only a part of {'+'.join(self.catalog.cohorts)}. "
                "Give the name, to act on all of it."
            )
        return self.catalog.cohorts

    def _classes(self, label: str) -> list[str]:
        """The sorted values of a text label, here and in the cohorts that have a value in common with this one.

        So a test cohort that lacks a class keeps the numbers of the others.
        """
        own = set(select(self.snapshot, self.catalog.cohorts).labels(label)[label].drop_nulls())
        others = {column.cohort for column in self.catalog.columns if column.name == label} - {*self.catalog.cohorts}
        vocabularies = []
        classes = set(own)
        for name in others & self.snapshot.origins.keys():
            with suppress(QueryError):  # a label that cannot be derived there is no fault of this cohort
                vocabularies.append(set(select(self.snapshot, [name]).labels(label, text=True)[label].drop_nulls()))
        while related := [values for values in vocabularies if values & classes and values - classes]:
            classes.update(*related)
        if classes != own:
            log.info(f"The classes of {label} include {listing(sorted(classes - own))}, which only other cohorts have.")
        return sorted(classes)

    def _per(self, per: str, labels: list[str]) -> pl.DataFrame:
        """A row per patient or slide, with these labels."""
        if per not in KEYS:
            raise QueryError(f"per must be 'patient' or 'slide'. Got {per!r}.")
        rows = self.labels(*labels)
        if per == "slide":
            return rows
        values = [name for name in dict.fromkeys(map(self.catalog.label, labels)) if name not in PATIENT]
        for name in values:
            if len(mixed := rows.filter(pl.col(name).drop_nulls().n_unique().over(PATIENT) > 1)):
                raise QueryError(
                    f"{name} differs between the slides of patient {listing(mixed['patient_id'].unique().sort())}. "
                    "Take bags per='slide', or select slides that agree."
                )
        return rows.group_by(PATIENT, maintain_order=True).agg(pl.col(name).drop_nulls().first() for name in values)

    def _strata(self, stratify: Strata) -> Any:
        if isinstance(stratify, pl.DataFrame):
            rows = self.ids.join(stratify, on=IDS, how="left", maintain_order="left")
            return splits.strata(rows, rows.drop(IDS).columns)
        names = [self.catalog.label(name) for name in ([stratify] if isinstance(stratify, str) else stratify or ())]
        return splits.strata(self.labels(*names), names)

    def _require_none_erased(self) -> None:
        if self.bank and (latest := self.bank.erased_since(self.snapshot)):
            left = pl.DataFrame(latest.history(Slide).select(SLIDE))
            if erased := self.ids.join(left, on=SLIDE, how="anti").n_unique(PATIENT):
                raise MissingDataError(
                    f"forget has erased {count(erased, 'patient')} of this cohort since it was made. Select it again."
                )

    def _with_tiles(self, choice: pairing.ModelChoice | None = None) -> "Cohort":
        """Without the slides that have no chosen tile, of any model or of these."""
        if (tiles := self.tile_filter) is None:
            return self
        ids = pairing.slides_with_tiles(tiles, self.ids, choice) if choice else tiles.with_tiles(self.ids)
        if (gone := self.ids.join(ids, on=SLIDE, how="anti")).is_empty():
            return self
        patients = len(self) - ids.n_unique(PATIENT)
        others = f", and {count(patients, 'patient')} with no other" if patients else ""
        held = tiles.values_seen if ids.is_empty() else ""
        log.info(f"Left out {count(len(gone), 'slide')} in which {NO_TILE}{others}.{held}")
        return replace(self, ids=ids, emptied=(*self.emptied, gone))

    def _narrow(self, rows: pl.DataFrame, key: list[str], step: str) -> "Cohort":
        ids = self.ids.join(rows.select(key).cast(pl.String), on=key, how="semi", maintain_order="left")
        return replace(self, ids=ids, steps=(*self.steps, step))

    def __len__(self) -> int:
        return len(self.patient_ids)

    def __repr__(self) -> str:
        held = self.catalog.features().join(self.ids, on=IDS, how="semi").group_by("model", "tiling")
        sizes = held.agg(pl.len(), pl.sum("tiles")).sort("model", "tiling").rows()
        return "\n  ".join(
            [
                f"Cohort {'+'.join(self.catalog.cohorts)} at version {self.snapshot.version}: "
                f"{count(len(self), 'patient')}, {count(len(self.ids), 'slide')}",
                *self.steps,
                *(
                    f"{model} ({tiling}): {count(n, 'slide')}, {count(tiles, 'tile')}"
                    + (" before the condition" if self.tile_filter else "")
                    for model, tiling, n, tiles in sizes
                ),
                f"labels: {listing((n for level in (*KEYS, 'tile') for n in self.catalog.names(level)), 20)}",
            ]
        )


def draw_folds(cohort: Cohort, k: int, stratify: Strata, seed: int, group: str | None = None) -> list[Fold]:
    """`Cohort.folds` without its warnings, for a command that gives them once."""
    groups = cohort.groups(group)["group"].to_numpy()
    units = len(set(groups))
    if not isinstance(k, int | np.integer) or not 2 <= k <= units:
        joined = f", in {count(units, 'group')} that cannot be split" if units < len(cohort) else ""
        raise QueryError(
            f"Cannot make {k} folds of {count(len(cohort), 'patient')}{joined}. There must be 2 or more, none empty."
        )
    folds = splits.assign_folds(
        k, cohort._strata(stratify), groups, splits.patient_hashes(cohort.patient_ids, "folds", seed)
    )

    def side(name: str, fold: int) -> Cohort:
        chosen = cohort.patient_ids.filter((folds == fold) == (name == "test"))
        return cohort._narrow(chosen, PATIENT, f"{name} side of fold {fold} of {k}, seed {seed}")

    return [Fold(side("train", fold), side("test", fold)) for fold in range(k)]
