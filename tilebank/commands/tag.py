import click

import tilebank
from tilebank.commands._options import argument, flag, store_argument


@click.command("tag")
@store_argument
@argument("name", "NAME")
@flag("--delete", "Delete the tag.")
def command(store: str, name: str, delete: bool | None) -> None:
    """Name the current version, so that STORE@NAME opens it and gc keeps it.

    \b
    $ tilebank tag study.bank paper
    """
    version = tilebank.open(store).tag(name, delete=bool(delete))
    click.echo(f"Deleted the tag {name}." if delete else f"Tagged version {version} as {name}.", err=True)
