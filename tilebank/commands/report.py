import click

import tilebank
from tilebank.commands._options import argument, option


@click.command("report")
@argument("folder", "DIR")
@option("--store", "STORE", "For heatmaps and sites.", "the run's, if it is a local folder")
def command(folder: str, store: str | None) -> None:
    """Write report.html for a study, or for one run of train or probe, and print its path.

    \b
    $ tilebank report runs/msi
    """
    click.echo(tilebank.report(folder, store=store))
