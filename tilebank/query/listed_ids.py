"""Reading the frames and lists by which users name patients or slides."""

from typing import Any

import polars as pl

from tilebank.errors import QueryError, listing
from tilebank.query.labels.catalog import IDS


def as_frame(rows: Any) -> pl.DataFrame:
    """Any frame, series, list of ids or single id as a polars frame. Ids without a column name are patients'."""
    if not hasattr(rows, "columns"):
        name = getattr(rows, "name", None)
        ids = [rows] if isinstance(rows, str) else list(rows)
        return pl.DataFrame({name if name in IDS else "patient_id": ids}, strict=False)
    return pl.DataFrame(rows).with_columns(pl.col(pl.Categorical).cast(pl.String))


def key_columns(listed: pl.DataFrame, ids: pl.DataFrame) -> list[str]:
    """The columns by which a user's frame names patients or slides among `ids`. An ambiguous id is refused."""
    key = [name for name in IDS if name in listed.columns]
    if key in ([], ["cohort"]):
        raise QueryError(f"The frame needs a patient_id or slide_id column. It has: {listing(listed.columns, 20)}.")
    if len(listed) and (numbers := [name for name in key if listed.schema[name] != pl.String]):
        raise QueryError(f"{numbers[0]} must be text, so that 007 stays 007. Read that column as strings.")
    matches = ids.join(listed.select(key).cast(pl.String), on=key, how="semi")
    if len(twice := matches.filter(pl.col("cohort").n_unique().over(key) > 1)):
        raise QueryError(f"{twice[key[-1]][0]} is an id in several cohorts. Add a cohort column.")
    return key
