"""The SQL and the Python that list the slides which the table shows."""

from tilebank.explore.store.table import Choice, SlideTable
from tilebank.query.cohort import select
from tilebank.query.engine.sql_text import words
from tilebank.query.labels.catalog import IDS
from tilebank.query.labels.tile_filter import tile_columns


def as_python(table: SlideTable, choice: Choice) -> str:
    labels = table.shown_labels(choice)
    lines = [f"cohort = store.cohort({repr(choice.cohort) if choice.cohort else ''})"]
    if choice.sql:
        narrowed = f"keep(store.sql({choice.sql!r}))" if choice.is_query else f"where({choice.sql!r})"
        lines.append(f"cohort = cohort.{narrowed}")
    lines.append(f"slides = cohort.labels({', '.join(map(repr, labels))})")
    if choice.find:
        found = f"pl.all().cast(str).str.to_lowercase().str.contains({choice.find.lower()!r}, literal=True)"
        lines += ["import polars as pl", f"slides = slides.filter(pl.any_horizontal({found}))"]
    if choice.sort in (*IDS, *labels):
        order = f"{choice.sort!r}, descending={choice.descending}, nulls_last=True, maintain_order=True"
        lines.append(f"slides = slides.sort({order})")
    return "\n".join(lines)


def as_sql(table: SlideTable, choice: Choice) -> str | None:
    """None where the choice is a query already, or a condition on tiles."""
    catalog = select(table.snapshot, choice.cohort).catalog
    if choice.is_query or words(choice.sql) & tile_columns(catalog):
        return None
    names = [*IDS, *table.shown_labels(choice)]
    columns = [name if name in IDS else f'"{name}"' for name in names]
    conditions = [f"cohort in ({', '.join(map(_text, catalog.cohorts))})"] if choice.cohort else []
    if choice.sql:
        conditions.append(f"({choice.sql}\n)" if "--" in choice.sql else f"({choice.sql})")
    if choice.find:
        conditions.append(f"contains(lower(concat_ws(chr(10), {', '.join(columns)})), {_text(choice.find.lower())})")
    order = [f'"{choice.sort}" {"desc" if choice.descending else "asc"} nulls last'] if choice.sort in names else []
    where = f" where {' and '.join(conditions)}" if conditions else ""
    source = "slides join patients using (cohort, patient_id)"
    return f"select {', '.join(columns)} from {source}{where} order by {', '.join([*order, *IDS])}"


def _text(value: str) -> str:
    return "'{}'".format(value.replace("'", "''"))
