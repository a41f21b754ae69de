"""What a probe sees of a store: a row for each tile, slide or patient, with its target, group and given splits."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.evaluate.probes.splits import Rows
from tilebank.ingest.labels.rows import stack_splits
from tilebank.ingest.tables.read import PATIENT_COLUMNS, SLIDE_COLUMNS, read_table
from tilebank.ingest.tables.rewritten_ids import restore_ids
from tilebank.ingest.tables.slide_table import slide_name
from tilebank.names import split_names
from tilebank.output.progress import log
from tilebank.query.bags import pairing
from tilebank.query.bags.bags import Bags
from tilebank.query.bags.matrices import TileMatrix
from tilebank.query.cohort import Cohort
from tilebank.query.engine.sql_text import words
from tilebank.query.labels.catalog import IDS, PATIENT, SLIDE
from tilebank.store import tilings
from tilebank.store.records import Slide, Vectors

EXPRESSION = "expression"


@dataclass(frozen=True)
class Samples:
    """`ids`, `labels`, `splits` and `groups` have a row a sample. `rows` are their places among those of `source`."""

    cohort: Cohort
    per: str
    source: TileMatrix | Bags
    rows: Rows
    ids: pl.DataFrame
    labels: pl.DataFrame
    splits: pl.DataFrame
    groups: Rows
    anonymous: Rows  # true for patches whose patient is unknown
    normal_left_out: dict[str, int]  # the `slides` of normal tissue, and the `patients` who had no other

    def bags(self, model: str) -> Bags:
        return self.cohort.bags(model, per=self.per, tiling=self.source.tiling)

    def vectors(self, model: str) -> Rows:
        if isinstance(self.source, Bags):
            return self.cohort.pooled(model, per=self.per, tiling=self.source.tiling).vectors[self.rows]
        # Taken from the pairing of all the run's models, so that each has the same tiles in the same order.
        names = split_names(model)
        places = [self.source.models.index(name) for name in names]
        pieces = [piece._replace(vectors=[piece.vectors[at] for at in places]) for piece in self.source.pieces]
        vectors = replace(self.source, pieces=pieces, models=names).vectors
        return vectors if len(vectors) == len(self.rows) else vectors[self.rows]

    def expression(self, genes: list[str] | None) -> tuple[list[str], Rows]:
        """log(1 + count) of `genes`, or of all the genes that every section has."""
        assert isinstance(self.source, TileMatrix)
        snapshot, pieces = self.cohort.snapshot, self.source.pieces
        panels = {name: model.recipe["genes"] for name, model in snapshot.models.items() if "genes" in model.recipe}
        stored = snapshot.find(Vectors, tiling=tilings.names_in(self.source.tiling), model=list(panels))
        widest = {(*v.key[:2], v.grid): v for v in sorted(stored, key=lambda v: len(panels[v.model]))}
        if lacking := [p.slide_id for p in pieces if (p.cohort, p.slide_id, p.grid) not in widest]:
            raise InputError(f"There is no expression for {listing(lacking)}. Ingest it with --spots and --counts.")
        records = [widest[piece.cohort, piece.slide_id, piece.grid] for piece in pieces]
        shared = set.intersection(*(set(panels[record.model]) for record in records))
        if absent := [gene for gene in genes or () if gene not in shared]:
            raise InputError(f"Not every section has the genes {listing(absent)}. Take them off --genes.")
        if not (names := genes or sorted(shared)):
            raise InputError("The sections have no gene in common. Select fewer with --where.")
        blocks = []
        for piece, record in zip(pieces, records, strict=True):
            column = {gene: number for number, gene in enumerate(panels[record.model])}
            counts = snapshot.read(record)[:, [column[gene] for gene in names]]
            blocks.append(np.log1p(counts if piece.xy.rows is None else counts[piece.xy.rows]))
        return names, np.concatenate(blocks)[self.rows]


def gather(
    cohort: Cohort,
    models: Sequence[str],
    labels: Sequence[str],
    per: str,
    *,
    where: str | None,
    tiling: str | None,
    splits: Any,
) -> Samples:
    """Check that every sample has every model, and read no vector. `splits` is a label, a table or None."""
    per_tile, members = cohort.catalog.names("tile"), list(dict.fromkeys(split_names(models)))
    on_tiles = where if where and per == "tile" and words(where) & {*per_tile, "x", "y"} else None
    cohort = cohort.where(where) if where and not on_tiles else cohort
    selected, cohort = cohort, cohort.described_by(labels)
    normal = {"slides": len(selected.ids) - len(cohort.ids), "patients": len(selected) - len(cohort)}
    cohort = cohort.keep(cohort.ids)  # as a list, so that a label of the split leaves out no more
    column = [cohort.catalog.label(splits)] if isinstance(splits, str) and not _is_file(splits) else []
    source: TileMatrix | Bags
    if per == "tile":
        names: list[str] = [name for name in ("patch", "spot") if name in per_tile] or ["x", "y"]
        wanted = [name for name in (*names, *labels, *column) if name not in ("x", "y")]
        source = cohort.tiles(members, wanted, where=on_tiles, tiling=tiling)
        frame = fine = source.frame.with_row_index("#")
        keys, unit = [*IDS, *names], ["#"]
    else:
        fine = cohort.labels(*labels, *column)
        if (labelled := fine.drop_nulls(labels)).is_empty():
            raise InputError(f"No selected {per} has a value of {listing(labels)}. Check the label and --where.")
        if len(labelled) < len(fine):
            log.warning(f"Left out {count(len(fine) - len(labelled), 'slide')} without {listing(labels)}.")
        cohort, fine = cohort.keep(labelled.select(IDS)), labelled
        # Models that are only compared need the same tiling, but not the same rows: one may be a slide encoder.
        tiling = pairing.choose(cohort.snapshot, cohort.ids, members, tiling).tiling or None
        source, *_ = [cohort.bags(model, label=labels[0], per=per, tiling=tiling) for model in models]
        assert isinstance(source, Bags)
        frame, keys, unit = source.ids.with_row_index("#"), source.ids.columns, source.ids.columns
        frame = frame.join(_one_each(fine, unit, labels, "label"), on=unit, maintain_order="left")

    parts: list[str] = []
    if splits is not None:
        if column:
            given = fine.with_columns(pl.col(column).name.prefix("#"))
        else:
            given = _join_table(fine, splits, cohort.catalog.all_slides)
        parts = [name for name in given.columns if name.startswith("#") and name != "#"]
        frame = frame.join(_one_each(given, unit, parts, "split"), on=unit, how="left", maintain_order="left")
    usable = frame.drop_nulls(labels)
    if len(usable) < len(frame):
        log.warning(f"Left out {count(len(frame) - len(usable), per)} without {listing(labels)}.")
    groups, anonymous = _groups(cohort, usable, source.tiling)
    given = usable.select(parts).rename(lambda name: name[1:])
    rows = usable["#"].to_numpy()
    ids, values = usable.select(keys), usable.select(labels)
    return Samples(cohort, per, source, rows, ids, values, given, groups, anonymous, normal)


def _is_file(name: str) -> bool:
    return os.path.isfile(name) or bool(re.search(r"/|\.(csv|tsv|xlsx|parquet)$", name))  # noqa: PTH113


def _one_each(frame: pl.DataFrame, unit: list[str], columns: Sequence[str], what: str) -> pl.DataFrame:
    """One row of `columns` for each sample. Rows that disagree are refused."""
    values = [name for name in columns if name not in unit]
    differs = (pl.col(name).drop_nulls().n_unique().over(unit) > 1 for name in values)
    if values and len(mixed := frame.filter(pl.any_horizontal(differs))):
        patients = listing(mixed["patient_id"].unique().sort())
        raise InputError(f"The {what} puts the patients {patients} on two sides. Give each patient one value.")
    return frame.group_by(unit).agg(pl.col(name).drop_nulls().first() for name in values)


def _join_table(frame: pl.DataFrame, source: Any, everyone: pl.DataFrame) -> pl.DataFrame:
    """The rows that a table of splits lists, with its split columns under names that start with `#`."""
    table = stack_splits(read_table(source), set(everyone["slide_id"]), set(everyone["patient_id"]))
    columns = [name for name in table.frame.columns if re.fullmatch(r"(?i)(split|fold)(_?\d+)?", name)]
    keys = {"patch": ("patch", "path"), "slide_id": (*SLIDE_COLUMNS, "sample_id"), "patient_id": PATIENT_COLUMNS}
    key = next((key for key, names in keys.items() if key in frame and table.find(*names)), None)
    if not key or not columns:
        raise InputError(f"{table.name} needs patient_id, slide_id or patch, and split, fold or fold_0, fold_1...")
    ids = table.frame[table.require(*keys[key])]
    if key == "slide_id":
        known = set(frame[key])
        ids = pl.Series([name if name is None or name in known else slide_name(name) for name in ids])
    if key != "patch":
        ids = ids.replace(restore_ids(ids.to_list(), everyone[key].to_list(), table.name))
    on = {key: ids} | ({"cohort": table.frame[name]} if (name := table.find("cohort")) else {})
    listed = pl.DataFrame(on | {f"#{name}": table.values(name) for name in columns})
    if (joined := frame.join(listed.unique(), on=list(on))).is_empty():
        raise InputError(f"{table.name} names no selected {key}: it has {listing(ids, 2)}, not {frame[key][0]}.")
    return joined


def _groups(cohort: Cohort, frame: pl.DataFrame, tiling: str) -> tuple[Rows, Rows]:
    """A number that is equal for one patient's samples, and for copies. A patch without a patient has its own."""
    groups = frame.select(PATIENT).join(cohort.groups(), on=PATIENT, maintain_order="left")["group"].to_numpy()
    anonymous = np.zeros(len(frame), bool)
    if "patch" in frame and tilings.rule_of(cohort.snapshot, tiling).get("patches"):
        slides = cohort.snapshot.table(Slide).select(*SLIDE, "patient_guessed")
        anonymous = frame.select(SLIDE).join(slides, on=SLIDE, maintain_order="left")["patient_guessed"].to_numpy()
    place = frame.select(pl.int_range(pl.len()).over(SLIDE)).to_series().to_numpy() if anonymous.any() else 0
    # Two copies of a patch set have each patch at the same place of linked pseudo-slides.
    return np.where(anonymous, len(cohort) + groups * (np.max(place) + 1) + place, groups), anonymous
