from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given, print_csv


@click.command("export")
@takes.store
@takes.argument("folder", "DIR")
@takes.text("--model", "M", "A model, or a concatenation: conch+virchow2.", required=True)
@click.option("--format", required=True, type=click.Choice(["stamp", "trident", "clam", "parquet"]), help="For whom.")
@takes.cohort("Only this cohort, or these: luad+lusc.")
@takes.where
@takes.count("--patients", "A subsample of this many patients.")
@takes.text("--stratify", "COLUMN", "The label whose class ratio the subsample keeps.")
@takes.setting("--seed", "N", "The subsample's seed.", 0, type=int)
@takes.repeatable("--label labels", "COLUMN", "Write this label. None is written unless named.")
@takes.tiling
@takes.flag("--shared-tiles", "Where the models' grids differ, keep the tiles that all have.")
@takes.positive("--mpp", "µm per level-0 pixel, for slides stored without it.")
@takes.positive("--tile-um", "A tile's edge in µm, for slides stored without it.")
def command(store: str, folder: str, **options: Any) -> None:
    """Write features and tables for STAMP, TRIDENT or CLAM, or as Parquet.

    \b
    $ tilebank export study.bank for-stamp/ --model conch+virchow2 --format stamp --cohort tcga --label msi
    """
    print_csv(tilebank.open(store).export(folder, **given(options)))
