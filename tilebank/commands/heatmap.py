from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given, print_csv


@click.command("heatmap")
@takes.argument("runs", "RUN...", nargs=-1, required=True)
@takes.store
@takes.text("--slide", "ID", "The slide to map.", required=True)
@takes.text("--out", "DIR", "The folder for the picture, tables and GeoJSON.", required=True)
@takes.cohort("The slide's cohort, if several have that id.")
@takes.count("--top", "Tile images to show for each class.", 8, least=0)
@takes.text("--slide-file", "PATH", "The slide's file, if it moved or its vectors were imported.")
@takes.run_model
@takes.trust_model
@takes.device
def command(runs: tuple[str, ...], store: str, **options: Any) -> None:
    """Draw where in a slide the predictions of one or more runs come from.

    \b
    $ tilebank heatmap runs/msi-uni runs/msi-conch study.bank --slide S1 --out maps
    """
    print_csv(tilebank.open(store).heatmap(runs, **given(options)))
