import click

import tilebank
from tilebank.commands import _takes as takes


@click.command("restore")
@takes.store
@takes.argument("ref", "REF")
def command(store: str, ref: str) -> None:
    """Make a new version equal to an old one.

    \b
    $ tilebank restore study.bank paper
    """
    click.echo(f"Version {tilebank.open(store).restore(ref)} equals {ref}.", err=True)
