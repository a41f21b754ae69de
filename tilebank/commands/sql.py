import sys

import click

import tilebank
from tilebank.commands import _takes as takes


@click.command("sql")
@takes.store
@takes.argument("query", "QUERY")
@takes.choice("--format", "table csv json parquet", "How to write.", "table on a terminal, as FILE is named, or csv")
@takes.text("-o --output --out output", "FILE", "Write to this file.", type=click.Path(dir_okay=False))
@takes.positive("--memory-gb", "Past this, sorts, groups and joins spill to disk.", "a quarter of the memory")
def command(store: str, query: str, format: str | None, output: str | None, memory_gb: float | None) -> None:
    """Query the tables patients, slides, features, tiles and models. A QUERY of - is read from stdin.

    \b
    $ tilebank sql study.bank "select cohort, count(*) from slides group by 1"
    """
    if output is None and sys.stdout.isatty():
        if format == "parquet":
            raise click.UsageError("Parquet is not text. Give --output FILE.")
        format = format or "table"
    query = sys.stdin.read() if query == "-" else query
    tilebank.open(store).sql(query, format=format, output=output or sys.stdout.buffer, memory_gb=memory_gb)
