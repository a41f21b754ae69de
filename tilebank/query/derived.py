"""Labels defined by a SQL expression. They are evaluated when read, so they follow corrections of their inputs."""

from collections.abc import Collection
from dataclasses import replace

import polars as pl

from tilebank.errors import QueryError, count, listing
from tilebank.names import Names, Selected, cohort_names, identifier
from tilebank.output.progress import log
from tilebank.query.cohort import Cohort, select
from tilebank.query.engine.sql_size import measure
from tilebank.query.engine.sql_text import column_words, words
from tilebank.query.labels.catalog import KEYS, MINDS_MISSING, Catalog, in_order
from tilebank.query.labels.sample_kinds import BuiltIn
from tilebank.query.labels.tile_labels import TileLabels
from tilebank.query.sql.run import sql
from tilebank.store.bank import Bank
from tilebank.store.records import Column, Deleted, Event
from tilebank.store.snapshot import Snapshot

SHOWN_VALUES = 20  # of a tile column
MAX_ROWS = 30  # that a label's counts fill on a terminal


def derive_label(bank: Bank, name: str, expression: str | None, *, cohort: Names | Selected) -> pl.DataFrame:
    """Define or redefine a label as a SQL expression over others, and count its values. None drops it.

    It is a tile column if it uses one, or else a slide label if it uses one, or else a patient label. Each cohort of
    `a+b` is evaluated on its own.
    """
    name = identifier(name)
    cohort = cohort_names(cohort)

    def change(snapshot: Snapshot) -> list[Event]:
        cohorts = select(snapshot, cohort).catalog.cohorts
        events = [event for each in cohorts for event in define(Catalog(snapshot, [each]), name, expression)]
        others = [column for column in snapshot.find(Column, name=name) if column.cohort not in cohorts]
        if any(isinstance(each, Column) and each.dtype == "double" for each in (*events, *others)):  # one type for all
            return [replace(e, dtype="double") if isinstance(e, Column) and e.dtype == "int64" else e for e in events]
        return events

    bank.commit(change, f"{'drop' if expression is None else 'derive'} label {name}")
    if expression is None:
        return pl.DataFrame(schema={name: pl.String})
    selected = select(bank.snapshot, cohort)
    level = selected.level(name)
    if level == "tile":
        return _commonest_of_tiles(selected, name)
    if "else" in words(expression):
        _report_else(selected, name, expression)
    values = selected.labels(name).unique(KEYS[level])[name]
    return values.value_counts(name=f"{level}s" if name != f"{level}s" else "count").sort(name, nulls_last=True)


def _commonest_of_tiles(selected: Cohort, name: str) -> pl.DataFrame:
    counted = "tiles" if name != "tiles" else "count"
    query = f'select "{name}", count(*) as "{counted}" from tiles group by 1 order by 2 desc, 1 limit {SHOWN_VALUES}'
    return sql(selected.snapshot, query, cohorts=selected.catalog.cohorts).sort(name, nulls_last=True)


def _require_repeatable(expression: str, labels: Collection[str]) -> None:
    measure(expression)
    if words(expression) & {"random", "uuid", "now", "current_date", "current_time", "current_timestamp"} - {*labels}:
        raise QueryError("A derived label must have the same value at every read, so it cannot use chance or the time.")


def in_brief(counts: pl.DataFrame) -> pl.DataFrame:
    """The counts of a label's values in a few rows: those of numbers by ranges, and of text the most common."""
    name, unit = counts.columns
    known, missing = counts.drop_nulls(name), counts.filter(pl.col(name).is_null()).cast({name: pl.String})
    if len(known) <= MAX_ROWS:
        return counts
    if known[name].dtype.is_numeric():
        tenths = known.group_by(
            ((pl.col(unit).cum_sum() - 1) * 10 // pl.col(unit).sum()).alias("#"), maintain_order=True
        )
        ranges = tenths.agg(pl.col(name).min().alias("#low"), pl.max(name), pl.sum(unit)).drop("#").rows()
        rows = [(f"{low:.6g} to {high:.6g}", number) for low, high, number in ranges]
    else:
        common = known.sort(unit, descending=True, maintain_order=True).rows()
        rest = common[MAX_ROWS - 1 :]
        rows = [*common[: MAX_ROWS - 1], (count(len(rest), "other value"), sum(number for _, number in rest))]
    return pl.concat([pl.DataFrame(rows, missing.schema, orient="row"), missing])


def _report_else(selected: Cohort, name: str, expression: str) -> None:
    """Say how many ids lack every input of a label, and yet get a value."""
    used = words(expression)
    level = selected.level(name)
    inputs = [each for level in KEYS for each in selected.catalog.names(level) if each in used]
    if inputs and not used & MINDS_MISSING:
        rows = selected.labels(name, *inputs).unique(KEYS[level])
        if given := len(rows.filter(pl.col(name).is_not_null(), *(pl.col(each).is_null() for each in inputs))):
            log.warning(
                f"`else` gives {name} to {count(given, level)} without {listing(inputs)}. "
                f"To leave them out, begin with `case when {inputs[0]} is null then null`."
            )


def define(catalog: Catalog, name: str, expression: str | None) -> list[Event]:
    """The events that define or drop a label in the catalog's one cohort, after trying it."""
    [cohort] = catalog.cohorts
    own = {column.name: column for column in catalog.columns if column.cohort == cohort}
    held = None if isinstance(own.get(name), BuiltIn) else own.get(name)
    users = [column.name for column in own.values() if name in column_words(column.expression or "")]
    if held and not held.expression:
        how = "stored" if held.level == "tile" else "loaded"
        raise QueryError(f"{name} is a label of cohort {cohort} that was {how}, not derived. Choose another name.")
    if expression is None:
        if held is None or users:
            cause = f"{listing(users)} is derived from it. Drop that first" if held else "there is none. Check the name"
            raise QueryError(f"Cannot drop the derived label {name} of cohort {cohort}: {cause}.")
        return [Deleted(held)]
    if not expression.strip():
        raise QueryError(f"The expression for {name} is empty. Write one, such as age > 60.")
    _require_repeatable(expression, own)
    of_slides = {*catalog.names("slide"), *catalog.all_slides.columns} - {name, *KEYS["patient"]}
    used, of_tiles = column_words(expression), {"x", "y", *catalog.names("tile")} - {name}
    level = "tile" if used & of_tiles else "slide" if used & of_slides else "patient"
    column = Column(cohort, name, level, expression=expression)
    in_order(own | {name: column}, [name])  # refuses a circle
    trial = Catalog(catalog.snapshot, [cohort], [*(own | {name: column}).values()])
    if level == "tile":
        dtype = TileLabels(trial).evaluator(column).dtype()
        column = replace(column, dtype=dtype, numeric=dtype != "string")
    for at in KEYS:
        trial.text(at, [each for each in (name, *users) if trial.levels[each] == at])
    return [] if column == held else [column]
