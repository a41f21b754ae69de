"""`labels`, which joins the loading of a table with the SQL that chooses its rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from tilebank.errors import QueryError
from tilebank.ingest.labels import load as loading
from tilebank.store.bank import Bank


def add_labels(
    bank: Bank,
    table: Any,
    *,
    cohort: str,
    id_column: str | None = None,
    level: str | None = None,
    columns: Sequence[str] = (),
    missing: Collection[str] = (),
    keep: Collection[str] = (),
    sheet: str | None = None,
    ahead: bool = False,
    where: str | None = None,
    dates: str | None = None,
    clear: bool = False,
) -> pl.DataFrame:
    """Load a file or a polars or pandas frame as labels, and return a row about each label.

    Its values replace what the patients or slides in it had in those columns. An empty cell changes nothing, unless
    `clear` is set. `where` is a SQL condition on the table's rows, and `dates` the order of their dates: dmy, mdy or
    ymd. `missing` adds words for a missing value, and `keep` takes some off the list. With `ahead`, the table loads
    even if it names none of the cohort's slides so far.
    """
    if where is not None and not (isinstance(where, str) and where.strip()):
        raise QueryError(f"A condition is SQL text, such as 'age > 60'. Got {where!r}.")
    return loading.add_labels(
        bank,
        table,
        cohort=cohort,
        id_column=id_column,
        level=level,
        columns=columns,
        missing=missing,
        keep=keep,
        sheet=sheet,
        ahead=ahead,
        where=_Where(where) if where else None,
        dates=dates,
        clear=clear,
    )


@dataclass(frozen=True)
class _Where:
    """A SQL condition on a table's rows. The engine is imported only once there is one."""

    condition: str

    @cached_property
    def words(self) -> set[str]:
        from tilebank.query.engine.sql_text import words

        return words(self.condition)

    def holds(self, ids: pl.DataFrame, labels: pl.DataFrame, known: list[str]) -> pl.Series:
        from tilebank.query.engine.session import Engine
        from tilebank.query.labels.catalog import typed

        rows = ids.hstack(typed(labels, labels.columns).get_columns()).with_row_index("#")
        engine = Engine({"labels": rows})
        engine.columns = {"labels": [*ids.columns, *known]}
        try:
            kept = engine.frame(f'select "#" from labels where (\n{self.condition}\n)')
        except QueryError as error:
            raise QueryError(f"The table's rows cannot be chosen. {str(error).replace(' (in labels)', '')}") from None
        return rows["#"].is_in(kept.to_series().to_list())
