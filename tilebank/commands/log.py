import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import print_csv


@click.command("log")
@takes.store
def command(store: str) -> None:
    """List the commands that changed a store, newest first.

    \b
    $ tilebank log study.bank
    """
    print_csv(tilebank.open(store).log())
