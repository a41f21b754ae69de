import click

import tilebank
from tilebank.commands._options import argument, print_csv, store_argument


@click.command("diff")
@store_argument
@argument("before", "REF")
@argument("after", "REF")
def command(store: str, before: str, after: str) -> None:
    """List the slides, models and label values that differ between two tags or versions.

    \b
    $ tilebank diff study.bank paper 42
    """
    print_csv(tilebank.open(store).diff(before, after))
