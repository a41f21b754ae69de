"""`forget`. It stands apart from the store's other commands, since it also searches run folders."""

from typing import Any

import click

import tilebank
from tilebank.commands.parameters import STORE, given, option, options_of
from tilebank.commands.running import confirm_erasure
from tilebank.evaluate.options import ForgetOptions
from tilebank.options import Flag


@click.command()
@STORE
@options_of(ForgetOptions)
@option("yes", Flag("Do not ask."))
def forget(store: str, yes: bool | None, **options: Any) -> None:
    """Erase a patient from every version and tag, for good, and print a receipt.

    \b
    $ tilebank forget study.bank --cohort tcga --patient P1
    $ tilebank forget study.bank --cohort tcga --patient P1 --runs runs
    """
    receipt = tilebank.open(store).forget(**given(options), confirm=lambda plan: yes or confirm_erasure(plan))
    click.echo(receipt or "The patient may be ingested again.")
