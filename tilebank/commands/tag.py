import click

import tilebank
from tilebank.commands import _takes as takes


@click.command("tag")
@takes.store
@takes.argument("name", "NAME")
@takes.flag("--delete", "Delete the tag.")
def command(store: str, name: str, delete: bool | None) -> None:
    """Name the current version, so that STORE@NAME opens it and gc keeps it.

    \b
    $ tilebank tag study.bank paper
    """
    version = tilebank.open(store).tag(name, delete=bool(delete))
    click.echo(f"Deleted the tag {name}." if delete else f"Tagged version {version} as {name}.", err=True)
