from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import confirm_erasure, given


@click.command("forget")
@takes.store
@takes.cohort("The patient's cohort.", required=True)
@takes.repeatable("--patient", "ID", "The patient to erase.", required=True)
@takes.repeatable("--runs", "DIR", "List the run and study folders below it that used the patient.")
@takes.flag("--yes", "Do not ask.")
@takes.flag("--lift", "Erase nothing: let a forgotten patient be ingested again.")
def command(store: str, yes: bool | None, **options: Any) -> None:
    """Erase a patient from every version and tag, for good, and print a receipt.

    \b
    $ tilebank forget study.bank --cohort tcga --patient P1
    $ tilebank forget study.bank --cohort tcga --patient P1 --runs runs
    """
    receipt = tilebank.open(store).forget(**given(options), confirm=lambda plan: yes or confirm_erasure(plan))
    click.echo(receipt or "The patient may be ingested again.")
