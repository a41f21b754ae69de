"""One table of a published split: whom it lists, and in which parts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from tilebank.errors import InputError, listing
from tilebank.ingest.labels.rows import stack_splits
from tilebank.ingest.tables.header import PATIENT_COLUMNS, SLIDE_COLUMNS, bare
from tilebank.ingest.tables.read import Table
from tilebank.ingest.tables.rewritten_ids import restore_ids
from tilebank.ingest.tables.slide_table import SlideNames
from tilebank.names import BOTH_PARTS, PARTS, person

_ID_COLUMNS = {"patch": ("patch", "path"), "slide_id": (*SLIDE_COLUMNS, "sample_id"), "patient_id": PATIENT_COLUMNS}
_PART_COLUMNS = ("split", "part", "partition", "set", "subset")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class SplitReader:
    """Reads tables for some `rows`, which are slides or patches, out of the cohorts that have `everyone`."""

    rows: pl.DataFrame
    everyone: pl.DataFrame

    def parts(self, table: Table) -> pl.DataFrame | None:
        """A table's columns of parts or folds, for each of the rows. None if it has none, and so is a plain list."""
        table = stack_splits(table, self._known["slide_id"], self._known["patient_id"])
        if not (columns := _split_columns(table)):
            return None
        places = self._places(table, self._named_ids(table) or self._likeliest_ids(table))
        found = {}
        for name, values in columns.items():
            given = places.with_columns(value=values.cast(pl.String).gather(places["entry"])).drop_nulls("value")
            given = given.group_by("row").agg(pl.col("value").unique().sort())
            are_parts = pl.col("value").list.eval(pl.element().str.to_lowercase().is_in(list(PARTS))).list.all()
            if len(twice := given.filter(pl.col("value").list.len() > 1, ~are_parts)):
                ids = self.rows["patient_id"].gather(twice["row"]).unique().sort()
                raise InputError(f"{table.name} puts {listing(ids)} on two sides. Give each one value.")
            found[name] = self._blank.scatter(given["row"], given["value"].list.join(BOTH_PARTS))
        return pl.DataFrame(found)

    def listed(self, table: Table) -> pl.Series:
        """For each of the rows, whether a plain list names it. The list needs no header."""
        places = self._places(table, self._named_ids(table) or self._likeliest_ids(table, or_header=True))
        return pl.int_range(len(self.rows), eager=True).is_in(set(places["row"]))

    @property
    def _blank(self) -> pl.Series:
        return pl.repeat(None, len(self.rows), dtype=pl.String, eager=True)

    @cached_property
    def _known(self) -> dict[str, set[str]]:
        known = {key: set(self.everyone[key]) for key in ("slide_id", "patient_id")}
        return ({"patch": set(self.rows["patch"])} if "patch" in self.rows else {}) | known

    @cached_property
    def _patients_by_person(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for patient in self._known["patient_id"]:
            if who := person(patient):
                found[who].append(patient)
        return found

    def _named_ids(self, table: Table) -> list[tuple[str, pl.Series]]:
        """The columns that are named for patches, slides and patients, in that order, each with its key."""
        names = {key: table.find(*_ID_COLUMNS[key]) for key in self._known}
        return [(key, table.frame[name]) for key, name in names.items() if name]

    def _likeliest_ids(self, table: Table, or_header: bool = False) -> list[tuple[str, pl.Series]]:
        """Of a table that names no column for ids, the one that has most. Row numbers are none."""
        columns = [column for column in table.frame[:, :3] if not _counts_rows(column)] or [table.frame[:, 0]]
        if or_header:
            columns = [column.clone().append(pl.Series([column.name])) for column in columns]
        choices = [(key, column) for key in self._known for column in columns]
        return [max(choices, key=lambda choice: len(self._stored(choice[0], set(choice[1].drop_nulls()))))]

    def _stored(self, key: str, entries: set[str]) -> dict[str, list[str]]:
        """The stored ids that each entry names, for those that name any."""
        known = self._known[key]
        found = {entry: [entry] for entry in entries & known}
        if key == "slide_id" and (others := entries - known):
            names = SlideNames(others)
            for slide in known:
                for entry in names.naming(slide):
                    found.setdefault(entry, []).append(slide)
        if key == "patient_id":
            by_person = self._patients_by_person
            found |= {
                e: by_person[who] for e in entries - known if (who := person(e)) in by_person and len(who) == len(e)
            }
        return found

    def _places(self, table: Table, choices: Iterable[tuple[str, pl.Series]]) -> pl.DataFrame:
        """Each `entry` of the first column of ids that names any of the rows, beside each `row` that it names."""
        faults = []
        for key, ids in choices:
            if key != "patch":
                ids = ids.replace(restore_ids(ids.to_list(), self._known[key], table.name))
            stored = self._stored(key, set(ids.drop_nulls()))
            entries = pl.DataFrame({key: [stored.get(each, []) for each in ids]}, {key: pl.List(pl.String)})
            if (name := table.find("cohort")) and len(ids) == len(table.frame):
                entries = entries.with_columns(cohort=table.frame[name])
            on = entries.columns
            entries = entries.with_row_index("entry").explode(key)
            if len(places := entries.join(self.rows.select(on).with_row_index("row"), on=on)):
                return places.select("entry", "row")
            faults.append(f"{key}: it has {listing(ids.drop_nulls(), 2)}, not {self.rows[key][0]}")
        raise InputError(f"{table.name} names no selected {faults[0]}. Check the split, and the cohort.")


def _split_columns(table: Table) -> Mapping[str, pl.Series]:
    """The columns that give each of a table's rows a part or a fold."""
    part, fold = table.find(*_PART_COLUMNS), table.find("fold")
    if part and not _are_parts(table.text(part)):
        part = None
    if part and fold and not _are_parts(table.text(fold)) and _repeats_ids_by_fold(table, fold):
        parts, folds = table.text(part), table.values(fold)
        names = sorted(set(folds.drop_nulls()), key=in_natural_order)
        return {f"fold_{name}": parts.set(folds.ne_missing(name), None) for name in names}
    if names := [name for name in table.frame.columns if re.fullmatch(r"(split|fold)\d*", bare(name))]:
        return {name: table.values(name) for name in names}
    if part:
        return {part: table.text(part)}
    flags = {name: table.text(name).str.to_lowercase() for name in table.frame.columns if bare(name) in PARTS}
    if len(flags) > 1 and all(set(each.drop_nulls()) <= _FLAGS.keys() for each in flags.values()):  # CLAM's _bool
        marked = (
            pl.when(each.replace_strict(_FLAGS, default=False)).then(pl.lit(bare(n))) for n, each in flags.items()
        )
        return {
            "split": pl.select(pl.concat_str(marked, separator=BOTH_PARTS, ignore_nulls=True).replace("", None))[:, 0]
        }
    return {}


def _are_parts(values: pl.Series) -> bool:
    return values.count() > 0 and set(values.drop_nulls().str.to_lowercase()) <= PARTS.keys()


def _repeats_ids_by_fold(table: Table, fold: str) -> bool:
    """Whether a table has a row for each fold and id, as the splits.csv of a run has."""
    ids = table.find(*(name for names in _ID_COLUMNS.values() for name in names))
    keys = [name for name in (table.find("cohort"), ids) if name]
    return bool(ids) and table.frame.n_unique([*keys, fold]) > table.frame.n_unique(keys)


def _counts_rows(column: pl.Series) -> bool:
    return column.name in ("column_1", "Unnamed: 0", "index") and bool(column.str.contains(r"^\d+$").all())


def in_natural_order(name: str) -> list[str | int]:
    """A key by which `splits_2` comes before `splits_10`."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]{1,18})", name.lower()))]
