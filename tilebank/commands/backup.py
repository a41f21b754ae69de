import click

import tilebank
from tilebank.commands import _takes as takes


@click.command("backup")
@takes.store
@takes.argument("destination", "DEST")
def command(store: str, destination: str) -> None:
    """Copy the whole store, with its history, tags and erasures, or update an earlier backup.

    \b
    $ tilebank backup study.bank /mnt/backups/study.bank
    """
    click.echo(tilebank.open(store).backup(destination))
