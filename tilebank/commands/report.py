import click

import tilebank
from tilebank.commands import _takes as takes


@click.command("report")
@takes.argument("folder", "DIR")
@takes.text("--store", "STORE", "For heatmaps and sites.", "the run's, if it is a local folder")
def command(folder: str, store: str | None) -> None:
    """Write report.html for a study, or for one run of train or probe, and print its path.

    \b
    $ tilebank report runs/msi
    """
    click.echo(tilebank.report(folder, store=store))
