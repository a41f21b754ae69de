import click

import tilebank
from tilebank.commands._options import store_argument


@click.command("publish")
@store_argument
def command(store: str) -> None:
    """Bring the table that plain lancedb opens up to date.

    \b
    $ tilebank publish study.bank
    """
    click.echo(f"Published `tiles` with {tilebank.open(store).publish().count_rows():,} rows.", err=True)
