from typing import Any

import click

import tilebank
from tilebank.commands._options import cohort_option, count, given, option, store_argument, tiling_option


@click.command("preview")
@store_argument
@cohort_option("The cohort to show.", required=True)
@option("--out", "FILE.html", "The page to write.", required=True)
@tiling_option
@count("--pictures", "How many previews to show.", 500, least=0)
def command(store: str, **options: Any) -> None:
    """Write one page that shows which tiles were kept and dropped, outliers first.

    \b
    $ tilebank preview study.bank --cohort tcga --out tcga.html
    """
    click.echo(tilebank.open(store).preview(**given(options)))
