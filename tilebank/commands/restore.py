import click

import tilebank
from tilebank.commands._options import argument, store_argument


@click.command("restore")
@store_argument
@argument("ref", "REF")
def command(store: str, ref: str) -> None:
    """Make a new version equal to an old one.

    \b
    $ tilebank restore study.bank paper
    """
    click.echo(f"Version {tilebank.open(store).restore(ref)} equals {ref}.", err=True)
