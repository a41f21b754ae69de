import click

import tilebank
from tilebank.commands._options import print_csv, store_argument


@click.command("log")
@store_argument
def command(store: str) -> None:
    """List the commands that changed a store, newest first.

    \b
    $ tilebank log study.bank
    """
    print_csv(tilebank.open(store).log())
