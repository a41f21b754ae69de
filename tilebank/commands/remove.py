from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given


@click.command("remove")
@takes.store
@takes.cohort("Only in this cohort.")
@takes.repeatable("--slide slides", "ID", "A slide of --cohort.")
@takes.text("--model", "M", "This model's vectors, of the slides named or of all.")
@takes.text("--label", "COLUMN", "This label.")
def command(store: str, **options: Any) -> None:
    """Take slides, a model or a label out of the next version. To erase a patient, use forget.

    \b
    $ tilebank remove study.bank --cohort tcga --slide S1
    """
    click.echo(f"Removed in version {tilebank.open(store).remove(**given(options))}. Older versions keep it.", err=True)
