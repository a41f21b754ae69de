import click

import tilebank
from tilebank.commands._options import argument, cohort_option, flag, print_csv, store_argument


@click.command("derive")
@store_argument
@argument("name", "NAME")
@argument("expression", "[EXPRESSION]", required=False)
@cohort_option("The cohort, or several: luad+lusc.", required=True)
@flag("--drop", "Remove the derived label NAME.")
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
