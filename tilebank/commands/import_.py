from typing import Any

import click

from tilebank.commands._options import (
    argument,
    choice,
    cohort_option,
    flag,
    given,
    open_or_start,
    option,
    positive,
    print_csv,
    repeatable,
    slide_table_option,
    store_argument,
)


@click.command("import")
@store_argument
@argument("paths", "PATH...", nargs=-1, required=True)
@cohort_option("The cohort to add the slides to.", required=True)
@option("--model", "M", "The name to store the vectors under.", required=True)
@slide_table_option
@repeatable("--slides", "DIR", "The slide files, for each one's mpp and for heatmaps.")
@positive("--mpp", "µm per level-0 pixel, for slides that state none.")
@positive("--tile-um", "A tile's edge in µm, for files that state none.")
@option("--encoder", "ENCODER", "Whose features to take, where there are several encoders'.")
@option("--tiling", "NAME", "A name for the tiling, in place of the one made from the files.")
@choice("--axes", "xy yx", "STAMP 1's column order, where a file cannot tell.")
@flag("--replace", "Replace vectors of this model that a slide already has.")
def command(store: str, paths: tuple[str, ...], **options: Any) -> None:
    """Bring in features from STAMP, TRIDENT, CLAM, slide2vec or LazySlide.

    Running it again does only what is left.

    \b
    $ tilebank import study.bank features/uni/ --cohort tcga --model uni --slide-table slides.csv
    """
    print_csv(open_or_start(store).import_features(paths, **given(options)))
