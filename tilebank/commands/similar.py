from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given, print_csv


def point(text: str) -> tuple[float, float]:
    x, _, y = text.partition(",")
    try:
        return float(x), float(y)
    except ValueError:
        raise ValueError(f"{text!r} is not X,Y in µm, such as 512,1024.") from None


@click.command("similar")
@takes.store
@takes.text("--model", "M", "The model whose vectors to compare.", required=True)
@takes.text("--slide", "ID", "The query: this slide's mean vector, or its tile --at a point.")
@takes.text("--at", "X,Y", "A point of the slide, in µm.", type=point)
@takes.text("--image", "FILE", "The query: a picture of one tile, at the tiling's scale.")
@takes.count("-k", "How many tiles to list.", 10)
@takes.cohort("Only this cohort, or these: luad+lusc.")
@takes.where
@takes.flag("--same-patient", "Search the slide's own patient too.")
@takes.text("--slide-cohort", "NAME", "The query slide's cohort, if several have that id.")
@takes.tiling
@takes.text("--encoder", "ENCODER", "What encodes --image, if the model's name is not an encoder's.")
@takes.flag("--exact", "Compare with every tile; neither build nor use an index.")
@takes.text("--sheet", "FILE", "Draw the tiles in this .png or .jpg file.")
def command(store: str, **options: Any) -> None:
    """List the tiles that are most like a tile, a slide or an image.

    \b
    $ tilebank similar study.bank --model uni --slide S1 --at 5120,2304 --sheet nearest.png
    """
    if (options["slide"] is None) == (options["image"] is None):
        raise click.UsageError("Give either --slide or --image.")
    print_csv(tilebank.open(store).similar(**given(options)))
