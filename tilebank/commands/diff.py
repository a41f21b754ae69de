import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import print_csv


@click.command("diff")
@takes.store
@takes.argument("before", "REF")
@takes.argument("after", "[REF]", required=False)
def command(store: str, before: str, after: str | None) -> None:
    """List the slides, models and label values that differ between two tags or versions, or since one.

    \b
    $ tilebank diff study.bank paper 42
    """
    print_csv(tilebank.open(store).diff(before, after))
