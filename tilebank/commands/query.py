"""The commands that ask a store, and take data out of it."""

import sys
from typing import Any

import click

import tilebank
from tilebank.commands.parameters import STORE, argument, given, option, options_of
from tilebank.commands.running import print_table
from tilebank.options import Choice, File, Flag, Number, Text
from tilebank.query.options import ExportOptions
from tilebank.search.options import ClusterOptions, SimilarOptions

FORMAT = Choice(
    "How to write.", among=("table", "csv", "json", "parquet"), unset="table on a terminal, as FILE is named, or csv"
)
OUTPUT = File("Write to this file.", "FILE", flags="-o --output --out")
MEMORY = Number("Past this, sorts, groups and joins spill to disk.", unset="a quarter of the memory")


@click.command()
@STORE
@argument("query", "QUERY")
@option("format", FORMAT)
@option("output", OUTPUT, type=click.Path(dir_okay=False))
@option("memory_gb", MEMORY)
def sql(store: str, query: str, format: str | None, output: str | None, memory_gb: float | None) -> None:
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


@click.command()
@STORE
@argument("name", "NAME")
@argument("expression", "[EXPRESSION]", required=False)
@option("cohort", Text("The cohort, or several: luad+lusc.", "NAME"), required=True)
@option("drop", Flag("Remove the derived label NAME."))
def derive(store: str, name: str, expression: str | None, cohort: str, drop: bool | None) -> None:
    """Define a label as a SQL expression over other labels, and count its values.

    \b
    $ tilebank derive study.bank msi_high "msistatus = 'MSI-H'" --cohort tcga
    """
    if bool(drop) == bool(expression):
        raise click.UsageError("Give either EXPRESSION or --drop.")
    counts = tilebank.open(store).derive(name, expression, cohort=cohort)
    if not drop:
        from tilebank.query.derived import in_brief

        print_table(in_brief(counts))


@click.command()
@STORE
@argument("folder", "DIR")
@options_of(ExportOptions)
def export(store: str, folder: str, **options: Any) -> None:
    """Write features and tables for STAMP, TRIDENT or CLAM, or as Parquet.

    \b
    $ tilebank export study.bank for-stamp/ --model conch+virchow2 --format stamp --cohort tcga --label msi
    """
    print_table(tilebank.open(store).export(folder, **given(options)))


@click.command()
@STORE
@options_of(SimilarOptions)
def similar(store: str, **options: Any) -> None:
    """List the tiles that are most like a tile, a slide or an image.

    \b
    $ tilebank similar study.bank --model uni --slide S1 --at 5120,2304 --sheet nearest.png
    """
    if (options["slide"] is None) == (options["image"] is None):
        raise click.UsageError("Give either --slide or --image.")
    print_table(tilebank.open(store).similar(**given(options)))


@click.command()
@STORE
@options_of(ClusterOptions)
def cluster(store: str, **options: Any) -> None:
    """Find tissue types by k-means, and store them as a tile column.

    Running it again assigns new slides to the same centres.

    \b
    $ tilebank cluster study.bank --model uni --column kind -k 12 --cohort tcga
    """
    print_table(tilebank.open(store).cluster(**given(options)))
