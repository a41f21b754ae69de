"""A user's own split, from a label or from a table, as folds."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import polars as pl

from tilebank.errors import InputError, listing
from tilebank.evaluate.experiment.folds import NO_ROWS, FoldRows, require_apart
from tilebank.evaluate.experiment.samples import Rows, Samples
from tilebank.evaluate.experiment.targets import are_numbers, named_by_value
from tilebank.query.cohort import Cohort

PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
PARTS |= dict.fromkeys(("val", "valid", "validation", "dev"), "validation")
MAX_FOLDS = 200
NONE = "none"  # asks for drawn folds, even where a label is called `split`

# Puts the names of folds in the order of their numbers. Run folders and seeded draws rest on each command's order.
FoldOrder = Callable[[Iterable[str]], list[str]]


def by_value(names: Iterable[str]) -> list[str]:
    """The order of `train`: numbers by their value, and other names as text."""
    names = list(names)
    return sorted(names, key=float) if are_numbers(names) else sorted(names)


def by_length(names: Iterable[str]) -> list[str]:
    """The order of `probe`: shorter names first, so `fold_2` comes before `fold_10`."""
    return sorted(names, key=lambda name: (len(name), name.lower()))


def is_label(source: Any) -> bool:
    """Whether `--splits` names a label, and no table."""
    looks_like_a_file = r"/|\.(csv|tsv|xlsx|parquet)$"
    return isinstance(source, str) and not (os.path.isfile(source) or re.search(looks_like_a_file, source))  # noqa: PTH113


def of_slides(source: Any, cohort: Cohort) -> pl.DataFrame:
    """A split's columns as text, with a row for each of the cohort's slides. Null leaves one out."""
    if is_label(source):
        return cohort.labels(source, text=True).select(cohort.catalog.label(source)).cast(pl.String)
    return _from_table(source, cohort.ids, cohort)


def of_tiles(source: Any, samples: Samples) -> pl.DataFrame:
    """The same, with a row for each sample."""
    if is_label(source):
        return samples.column(samples.cohort.catalog.label(source)).to_frame()
    return _from_table(source, samples.ids, samples.cohort)


def given_folds(columns: pl.DataFrame, groups: Rows, ids: pl.DataFrame, order: FoldOrder) -> list[FoldRows]:
    """The folds of a split. Each column holds train, val and test, or the fold in which a row is tested.

    Without a test part, the validation part is the one reported.
    """
    folds: list[FoldRows] = []
    for column in columns:
        own = [
            fold if len(fold.test) else replace(fold, validation=NO_ROWS, test=fold.validation)
            for fold in _in(column, order)
        ]
        if not own or not all(len(fold.train) and len(fold.test) for fold in own):
            raise InputError(f"The split {column.name!r} leaves nothing to train or to test on. Correct it.")
        require_apart(own, groups, ids, f"The split {column.name!r}")
        folds += own
    return [replace(fold, number=number) for number, fold in enumerate(folds)]


def parts_of(column: pl.Series) -> pl.Series:
    """Each value as `train`, `validation` or `test`. Any other, such as a fold's name, trains."""
    return column.str.to_lowercase().replace_strict(PARTS, default="train").set(column.is_null(), None)


def _in(column: pl.Series, order: FoldOrder) -> Iterator[FoldRows]:
    values = column.str.to_lowercase()
    numbers = named_by_value(values.drop_nulls().unique())
    values = values.replace(numbers)
    typed = (values if numbers else column).drop_nulls().unique()
    distinct = list(dict.fromkeys(name.lower() for name in order(typed)))

    def rows(chosen: pl.Series) -> Rows:
        return chosen.arg_true().to_numpy().astype(int)

    if PARTS.keys() >= set(distinct):
        parts = parts_of(values)
        yield FoldRows(0, rows(parts == "train"), rows(parts == "validation"), rows(parts == "test"))
    elif PARTS.keys().isdisjoint(distinct) and len(distinct) <= MAX_FOLDS:
        for value in distinct:
            yield FoldRows(0, rows(values != value), NO_ROWS, rows(values == value))
    else:
        raise InputError(
            f"The split {column.name!r} has the values {listing(distinct)}. "
            f"Use train, val and test, or the names of up to {MAX_FOLDS} folds."
        )


def _from_table(source: Any, rows: pl.DataFrame, cohort: Cohort) -> pl.DataFrame:
    """The split columns of a table that lists patients, slides or patches, for each of these rows."""
    from tilebank.ingest.labels.rows import stack_splits
    from tilebank.ingest.tables.header import PATIENT_COLUMNS, SLIDE_COLUMNS
    from tilebank.ingest.tables.read import read_table
    from tilebank.ingest.tables.rewritten_ids import restore_ids
    from tilebank.ingest.tables.slide_table import slide_name

    everyone = cohort.catalog.all_slides
    table = stack_splits(read_table(source), set(everyone["slide_id"]), set(everyone["patient_id"]))
    columns = [name for name in table.frame.columns if re.fullmatch(r"(?i)(split|fold)(_?\d+)?", name)]
    keys = {"patch": ("patch", "path"), "slide_id": (*SLIDE_COLUMNS, "sample_id"), "patient_id": PATIENT_COLUMNS}
    key = next((key for key, names in keys.items() if key in rows and table.find(*names)), None)
    if not key or not columns:
        raise InputError(f"{table.name} needs patient_id, slide_id or patch, and split, fold or fold_0, fold_1...")
    ids = table.frame[table.require(*keys[key])]
    if key == "slide_id":
        known = set(everyone[key])
        ids = pl.Series([name if name is None or name in known else slide_name(name) for name in ids])
    if key != "patch":
        ids = ids.replace(restore_ids(ids.to_list(), everyone[key].to_list(), table.name))
    on = {key: ids} | ({"cohort": table.frame[name]} if (name := table.find("cohort")) else {})
    listed = pl.DataFrame(on | {name: table.values(name) for name in columns}).cast(pl.String)
    listed = listed.join(rows, on=list(on), how="semi").group_by(list(on)).agg(pl.all().drop_nulls().unique())
    if listed.is_empty():
        raise InputError(f"{table.name} names no selected {key}: it has {listing(ids, 2)}, not {rows[key][0]}.")
    if len(twice := listed.filter(pl.any_horizontal(pl.col(columns).list.len() > 1))):
        raise InputError(f"{table.name} puts {listing(twice[key].sort())} on two sides. Give each one value.")
    listed = listed.with_columns(pl.col(columns).list.first())
    return rows.select(list(on)).join(listed, on=list(on), how="left", maintain_order="left").select(columns)
