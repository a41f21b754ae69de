"""The SQL condition of `labels --where`, on the rows of a table that is not loaded yet."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from tilebank.errors import QueryError


@dataclass(frozen=True)
class Condition:
    """A SQL condition on a table's rows. The engine is imported only once there is one."""

    condition: str

    def __post_init__(self) -> None:
        if not self.condition.strip():
            raise QueryError("A condition is SQL text, such as 'age > 60'. This one is empty.")

    @cached_property
    def words(self) -> set[str]:
        from tilebank.query.engine.sql_text import words

        return words(self.condition)

    def holds(self, ids: pl.DataFrame, labels: pl.DataFrame, known: list[str]) -> pl.Series:
        """For each row, whether it meets the condition. `known` has the label names that errors may list."""
        from tilebank.query.engine.session import SqlEngine
        from tilebank.query.labels.catalog import typed

        rows = ids.hstack(typed(labels, labels.columns).get_columns()).with_row_index("#")
        engine = SqlEngine({"labels": rows})
        engine.columns = {"labels": [*ids.columns, *known]}
        try:
            kept = engine.frame(f'select "#" from labels where (\n{self.condition}\n)')
        except QueryError as error:
            raise QueryError(f"The table's rows cannot be chosen. {str(error).replace(' (in labels)', '')}") from None
        return rows["#"].is_in(kept.to_series().to_list())
