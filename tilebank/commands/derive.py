import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import print_csv


@click.command("derive")
@takes.store
@takes.argument("name", "NAME")
@takes.argument("expression", "[EXPRESSION]", required=False)
@takes.cohort("The cohort, or several: luad+lusc.", required=True)
@takes.flag("--drop", "Remove the derived label NAME.")
def command(store: str, name: str, expression: str | None, cohort: str, drop: bool | None) -> None:
    """Define a label as a SQL expression over other labels, and count its values.

    \b
    $ tilebank derive study.bank msi_high "msistatus = 'MSI-H'" --cohort tcga
    """
    if bool(drop) == bool(expression):
        raise click.UsageError("Give either EXPRESSION or --drop.")
    counts = tilebank.open(store).derive(name, expression, cohort=cohort)
    if not drop:
        print_csv(counts)
