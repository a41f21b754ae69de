from typing import Any

import click

import tilebank
from tilebank.commands._options import cohort_option, given, option, repeatable, store_argument


@click.command("remove")
@store_argument
@cohort_option("Only in this cohort.")
@repeatable("--slide slides", "ID", "A slide of --cohort.")
@option("--model", "M", "This model's vectors, of the slides named or of all.")
@option("--label", "COLUMN", "This label.")
def command(store: str, **options: Any) -> None:
    """Take slides, a model or a label out of the next version. To erase a patient, use forget.

    \b
    $ tilebank remove study.bank --cohort tcga --slide S1
    """
    click.echo(f"Removed in version {tilebank.open(store).remove(**given(options))}. Older versions keep it.", err=True)
