import json

import click

import tilebank
from tilebank.commands._options import json_option, store_argument


@click.command("status")
@store_argument
@json_option
def command(store: str, as_json: bool | None) -> None:
    """Show what a store holds, and which slides failed and why.

    \b
    $ tilebank status study.bank
    """
    status = tilebank.open(store).status()
    click.echo(json.dumps(vars(status), indent=2) if as_json else status)
