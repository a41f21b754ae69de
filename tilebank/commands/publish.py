import click

import tilebank
from tilebank.commands import _takes as takes


@click.command("publish")
@takes.store
def command(store: str) -> None:
    """Bring the table that plain lancedb opens up to date.

    \b
    $ tilebank publish study.bank
    """
    click.echo(f"Published `tiles` with {tilebank.open(store).publish().count_rows():,} rows.", err=True)
