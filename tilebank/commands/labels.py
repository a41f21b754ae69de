from typing import Any

import click

import tilebank
from tilebank.commands._options import (
    argument,
    choice,
    cohort_option,
    flag,
    given,
    open_or_start,
    option,
    print_csv,
    repeatable,
    store_argument,
)


@click.command("labels")
@store_argument
@argument("table", "FILE")
@cohort_option("The cohort that the table describes.", required=True)
@option("--id-column", "COLUMN", "The column of ids, if its name and values do not tell.")
@choice("--level", "patient slide", "Whose ids they are, if they do not tell.")
@repeatable("--column columns", "COLUMN", "Load only this column.")
@repeatable("--missing", "TEXT", "Another word for a missing value.")
@repeatable("--keep", "TEXT", "A word, such as NA, that is a real value.")
@option("--sheet", "NAME", "The sheet of a workbook.")
@flag("--ahead", "The slides are still to come: load even if no id matches, and create a missing store.")
def command(store: str, table: str, **options: Any) -> None:
    """Load a clinical or slide table: CSV, TSV, XLSX or Parquet.

    \b
    $ tilebank labels study.bank clinical.xlsx --cohort tcga
    """
    opened = open_or_start(store) if options["ahead"] else tilebank.open(store)
    print_csv(opened.labels(table, **given(options)))
