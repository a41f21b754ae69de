from typing import Any

import click

import tilebank
from tilebank.commands._options import (
    argument,
    cohort_option,
    count,
    flag,
    given,
    option,
    positive,
    print_csv,
    repeatable,
    setting,
    store_argument,
    tiling_option,
    where_option,
)


@click.command("export")
@store_argument
@argument("folder", "DIR")
@option("--model", "M", "A model, or a concatenation: conch+virchow2.", required=True)
@click.option("--format", required=True, type=click.Choice(["stamp", "trident", "clam", "parquet"]), help="For whom.")
@cohort_option("Only this cohort, or these: luad+lusc.")
@where_option
@count("--patients", "A subsample of this many patients.")
@option("--stratify", "COLUMN", "The label whose class ratio the subsample keeps.")
@setting("--seed", "N", "The subsample's seed.", 0, type=int)
@repeatable("--label labels", "COLUMN", "Write only this label.")
@tiling_option
@flag("--shared-tiles", "Where the models' grids differ, keep the tiles that all have.")
@positive("--mpp", "µm per level-0 pixel, for slides stored without it.")
@positive("--tile-um", "A tile's edge in µm, for slides stored without it.")
def command(store: str, folder: str, **options: Any) -> None:
    """Write features and tables for STAMP, TRIDENT or CLAM, or as Parquet.

    \b
    $ tilebank export study.bank for-stamp/ --model conch+virchow2 --format stamp --cohort tcga
    """
    print_csv(tilebank.open(store).export(folder, **given(options)))
