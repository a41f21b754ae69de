"""A user's own split, from a label, a table or a folder, as folds."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import polars as pl

from tilebank.errors import InputError, listing
from tilebank.evaluate.experiment.folds import NO_ROWS, FoldRows, require_apart, without_leaks
from tilebank.evaluate.experiment.samples import Rows, Samples
from tilebank.evaluate.experiment.targets import are_numbers, named_by_value
from tilebank.names import BOTH_PARTS, MAX_FOLDS, PARTS, identifier
from tilebank.query.cohort import Cohort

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


def is_label(source: Any, cohort: Cohort) -> bool:
    """Whether `--splits` names a label, and no table or folder. A label wins over a folder of its name."""
    if not isinstance(source, str) or os.path.isfile(source) or re.search(r"/|\.(csv|tsv|xlsx|parquet)$", source):  # noqa: PTH113
        return False
    return not os.path.isdir(source) or (source.strip(".") != "" and identifier(source) in cohort.catalog.levels)  # noqa: PTH112


def of_slides(source: Any, cohort: Cohort) -> pl.DataFrame:
    """A split's columns as text, with a row for each of the cohort's slides. Null leaves one out."""
    if is_label(source, cohort):
        return cohort.labels(source, text=True).select(cohort.catalog.label(source)).cast(pl.String)
    return _from_files(source, cohort.ids, cohort)


def of_tiles(source: Any, samples: Samples) -> pl.DataFrame:
    """The same, with a row for each sample."""
    if is_label(source, samples.cohort):
        return samples.column(samples.cohort.catalog.label(source)).to_frame()
    return _from_files(source, samples.ids, samples.cohort)


def given_folds(
    columns: pl.DataFrame, groups: Rows, ids: pl.DataFrame, order: FoldOrder, drop_leaks: bool
) -> list[FoldRows]:
    """The folds of a split. Each column holds train, val and test, or the fold in which a row is tested.

    Without a test part, the validation part is the one reported.
    """
    folds: list[FoldRows] = []
    for column in columns:
        own = [
            fold if len(fold.test) else replace(fold, validation=NO_ROWS, test=fold.validation)
            for fold in _in(column, order)
        ]
        if drop_leaks:
            own = [without_leaks(fold, groups, ids) for fold in own]
        if not own or not all(len(fold.train) and len(fold.test) for fold in own):
            raise InputError(f"The split {column.name!r} leaves nothing to train or to test on. Correct it.")
        require_apart(own, groups, ids, f"The split {column.name!r}", can_drop=True)
        folds += own
    return [replace(fold, number=number) for number, fold in enumerate(folds)]


def parts_of(column: pl.Series) -> pl.Series:
    """The parts that each value names, of `train`, `validation` and `test`. Any other, such as a fold's, trains."""
    names = column.str.to_lowercase().str.split(BOTH_PARTS)
    return names.list.eval(pl.element().replace_strict(PARTS, default="train"))


def _in(column: pl.Series, order: FoldOrder) -> Iterator[FoldRows]:
    values = column.str.to_lowercase()
    numbers = named_by_value(values.drop_nulls().unique())
    values = values.replace(numbers)
    typed = (values if numbers else column).drop_nulls().unique()
    distinct = list(dict.fromkeys(name.lower() for name in order(typed)))

    def rows(chosen: pl.Series) -> Rows:
        return chosen.arg_true().to_numpy().astype(int)

    if PARTS.keys() >= {name for names in distinct for name in names.split(BOTH_PARTS)}:
        parts = parts_of(values)
        train, validation, test = (rows(parts.list.contains(part)) for part in ("train", "validation", "test"))
        yield FoldRows(0, train, validation, test)
    elif PARTS.keys().isdisjoint(distinct) and len(distinct) <= MAX_FOLDS:
        for value in distinct:
            yield FoldRows(0, rows(values != value), NO_ROWS, rows(values == value))
    else:
        raise InputError(
            f"The split {column.name!r} has the values {listing(distinct)}. "
            f"Use train, val and test, or the names of up to {MAX_FOLDS} folds."
        )


def _from_files(source: Any, rows: pl.DataFrame, cohort: Cohort) -> pl.DataFrame:
    from tilebank.evaluate.experiment.split_files import read_split  # the readers of tables are slow to import
    from tilebank.evaluate.experiment.split_tables import SplitReader

    return read_split(source, SplitReader(rows, cohort.catalog.all_slides))
