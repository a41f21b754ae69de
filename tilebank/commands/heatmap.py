from typing import Any

import click

import tilebank
from tilebank.commands._options import (
    argument,
    cohort_option,
    count,
    device_option,
    given,
    option,
    print_csv,
    run_model_option,
    store_argument,
    trust_model_option,
)


@click.command("heatmap")
@argument("runs", "RUN...", nargs=-1, required=True)
@store_argument
@option("--slide", "ID", "The slide to map.", required=True)
@option("--out", "DIR", "The folder for the picture, tables and GeoJSON.", required=True)
@cohort_option("The slide's cohort, if several have that id.")
@count("--top", "Tile images to show for each class.", 8, least=0)
@option("--slide-file", "PATH", "The slide's file, if it moved or its vectors were imported.")
@run_model_option
@trust_model_option
@device_option
def command(runs: tuple[str, ...], store: str, **options: Any) -> None:
    """Draw where in a slide the predictions of one or more runs come from.

    \b
    $ tilebank heatmap runs/msi-uni runs/msi-conch study.bank --slide S1 --out maps
    """
    print_csv(tilebank.open(store).heatmap(runs, **given(options)))
