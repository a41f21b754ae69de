from typing import Any

import click

import tilebank
from tilebank.commands._options import cohort_option, confirm_erasure, flag, given, repeatable, store_argument


@click.command("forget")
@store_argument
@cohort_option("The patient's cohort.", required=True)
@repeatable("--patient", "ID", "The patient to erase.", required=True)
@flag("--yes", "Do not ask.")
@flag("--lift", "Erase nothing: let a forgotten patient be ingested again.")
def command(store: str, yes: bool | None, **options: Any) -> None:
    """Erase a patient from every version and tag, for good, and print a receipt.

    \b
    $ tilebank forget study.bank --cohort tcga --patient P1
    """
    receipt = tilebank.open(store).forget(**given(options), confirm=lambda plan: yes or confirm_erasure(plan))
    click.echo(receipt or "The patient may be ingested again.")
