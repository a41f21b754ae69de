from typing import Any

import click

from tilebank.commands import _takes as takes
from tilebank.commands._running import given, open_or_start, print_csv


@click.command("import")
@takes.store
@takes.argument("paths", "PATH...", nargs=-1, required=True)
@takes.cohort("The cohort to add the slides to.", required=True)
@takes.text("--model", "M", "The name to store the vectors under.", required=True)
@takes.slide_table
@takes.repeatable("--slides", "DIR", "The slide files, for each one's mpp, for heatmaps and to prove --encoder.")
@takes.positive("--mpp", "µm per level-0 pixel, for slides that state none.")
@takes.positive("--tile-um", "A tile's edge in µm, for files that state none.")
@takes.text("--encoder", "ENCODER", "Whose features to take among several. With --slides, it is proven on a few tiles.")
@takes.text("--tiling", "NAME", "A name for the tiling, in place of the one made from the files.")
@takes.choice("--axes", "xy yx", "STAMP 1's column order, where a file cannot tell.")
@takes.flag("--replace", "Replace vectors of this model that a slide already has.")
def command(store: str, paths: tuple[str, ...], **options: Any) -> None:
    """Bring in features from STAMP, TRIDENT, CLAM, slide2vec or LazySlide.

    PATH is a file, a folder or an archive. A file may also be one matrix of slide vectors with their ids.
    Running it again does only what is left.

    \b
    $ tilebank import study.bank features/uni/ --cohort tcga --model uni --slide-table slides.csv
    """
    print_csv(open_or_start(store).import_features(paths, **given(options)))
