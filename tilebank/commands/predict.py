from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given, print_csv


@click.command("predict")
@takes.argument("run", "RUN")
@takes.store
@takes.cohort("The cohort to score, or several: luad+lusc.", required=True)
@takes.text("--out", "FILE", "Write the CSV here instead of printing it.")
@takes.where
@takes.run_model
@takes.trust_model
@takes.device
def command(run: str, store: str, **options: Any) -> None:
    """Score each patient of a cohort with a trained run.

    \b
    $ tilebank predict runs/msi partner.bank --cohort kiel --out kiel.csv
    """
    predictions = tilebank.open(store).predict(run, **given(options))
    if options["out"] is None:
        print_csv(predictions)
