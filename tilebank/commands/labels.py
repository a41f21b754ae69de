from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given, open_or_start, print_csv


@click.command("labels")
@takes.store
@takes.argument("table", "FILE")
@takes.cohort("The cohort that the table describes.", required=True)
@takes.text("--id-column", "COLUMN", "The column of ids, if its name and values do not tell.")
@takes.choice("--level", "patient slide", "Whose ids they are, if they do not tell.")
@takes.repeatable("--column columns", "COLUMN", "Load only this column.")
@takes.repeatable("--missing", "TEXT", "Another word for a missing value.", type=str)
@takes.repeatable("--keep", "TEXT", "A word, such as NA, that is a real value.")
@takes.text("--sheet", "NAME", "The sheet of a workbook.")
@takes.flag("--ahead", "The slides are still to come: load even if no id matches, and create a missing store.")
def command(store: str, table: str, **options: Any) -> None:
    """Load a clinical or slide table: CSV, TSV, XLSX or Parquet.

    \b
    $ tilebank labels study.bank clinical.xlsx --cohort tcga
    """
    opened = open_or_start(store) if options["ahead"] else tilebank.open(store)
    print_csv(opened.labels(table, **given(options)))
