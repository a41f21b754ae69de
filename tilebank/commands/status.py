import json

import click

import tilebank
from tilebank.commands import _takes as takes


@click.command("status")
@takes.store
@takes.json
def command(store: str, as_json: bool | None) -> None:
    """Show what a store holds, and which slides failed and why.

    \b
    $ tilebank status study.bank
    """
    status = tilebank.open(store).status()
    click.echo(json.dumps(vars(status), indent=2) if as_json else status)
