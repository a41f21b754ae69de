from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given


@click.command("preview")
@takes.store
@takes.cohort("The cohort to show.", required=True)
@takes.text("--out", "FILE.html", "The page to write.", required=True)
@takes.tiling
@takes.count("--pictures", "How many previews to show.", 500, least=0)
def command(store: str, **options: Any) -> None:
    """Write one page that shows which tiles were kept and dropped, outliers first.

    \b
    $ tilebank preview study.bank --cohort tcga --out tcga.html
    """
    click.echo(tilebank.open(store).preview(**given(options)))
