import sys
from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given, open_or_start, print_csv

MOST_LINES = 200  # of the summary, on a terminal


@click.command("labels")
@takes.store
@takes.argument("table", "FILE")
@takes.cohort("The cohort that the table describes.", required=True)
@takes.text("--id-column", "COLUMN", "The column of ids, if its name and values do not tell.")
@takes.choice("--level", "patient slide", "Whose ids they are, if they do not tell.")
@takes.repeatable("--column columns", "COLUMN", "Load only this column.")
@takes.text("--where", "SQL", "Load only the rows that meet this condition.")
@takes.choice("--dates", "dmy mdy ymd", "The order of day, month and year, where the dates leave it in doubt.")
@takes.flag("--clear", "An empty cell takes away the stored value.")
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
    summary = opened.labels(table, **given(options))
    if sys.stdout.isatty() and len(summary) > MOST_LINES:
        print_csv(summary.head(MOST_LINES))
        click.echo(f"... and {len(summary) - MOST_LINES:,} more labels. Redirect the output to a file for all.")
    else:
        print_csv(summary)
