from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given, print_csv


@click.command("verify")
@takes.store
@takes.flag("--quick", "Check sizes only.")
def command(store: str, **options: Any) -> None:
    """Check every file against its recorded hash and shape, and list the damaged ones.

    \b
    $ tilebank verify study.bank
    """
    result = tilebank.open(store).verify(**given(options))
    if len(result.damage):
        print_csv(result.damage)
    if not result.ok:
        raise click.ClickException(str(result))
    click.echo(result, err=True)
