from typing import Any

import click

import tilebank
from tilebank.commands._options import (
    argument,
    cohort_option,
    device_option,
    given,
    option,
    print_csv,
    run_model_option,
    store_argument,
    trust_model_option,
    where_option,
)


@click.command("predict")
@argument("run", "RUN")
@store_argument
@cohort_option("The cohort to score, or several: luad+lusc.", required=True)
@option("--out", "FILE", "Write the CSV here instead of printing it.")
@where_option
@run_model_option
@trust_model_option
@device_option
def command(run: str, store: str, **options: Any) -> None:
    """Score each patient of a cohort with a trained run.

    \b
    $ tilebank predict runs/msi partner.bank --cohort kiel --out kiel.csv
    """
    predictions = tilebank.open(store).predict(run, **given(options))
    if options["out"] is None:
        print_csv(predictions)
