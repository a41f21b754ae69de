from typing import Any

import click

import tilebank
from tilebank.commands._options import (
    choice,
    cohort_option,
    count,
    device_option,
    given,
    option,
    positive,
    print_csv,
    repeatable,
    store_argument,
    tiling_option,
    where_option,
)


@click.command("train")
@store_argument
@cohort_option("The cohort, or several pooled: luad+lusc.", required=True)
@option("--label", "COLUMN", "What to predict. It may be `cohort`.", required=True)
@option("--model", "M", "A model, or a concatenation: conch+virchow2.", required=True)
@option("--out", "DIR", "The run folder.", required=True)
@where_option
@count("--patients", "A stratified subsample of this many patients.")
@repeatable("--test", "COHORT", "An external cohort for every fold to score.")
@option("--test-where", "SQL", "A condition on the --test cohorts, to which --where does not apply.")
@tiling_option
@choice("--task", "classification regression survival", "What the label is.", "classification")
@option("--event", "COLUMN", "For survival: 1 if the event happened at the time in --label, else 0.")
@option("--positive", "CLASS", "The class of AUPRC and F1, of two.")
@count("--folds", "Folds by patient, where none are given.", 5, least=2)
@option("--group", "COLUMN", "Keep each value of this label, such as a site, in one test fold.")
@option("--split --splits split", "COLUMN", "Your own split: a label of train, val and test, or of fold numbers.")
@count("--seed", "The seed of folds, samples and weights.", 0, least=0)
@choice("--aggregator", "transformer abmil abmil-plain mean", "The network.", "transformer")
@choice("--preset", "default stamp eva", "Follow a published recipe.")
@count("--epochs", "The most epochs.", 32)
@count("--patience", "Stop after this many epochs without gain.", 8)
@count("--bag-size", "Tiles drawn from a bag each epoch.", 512)
@count("--batch-size", "Bags in a step.", "an eighth of the bags, up to 64")
@positive("--learning-rate", "The peak rate.", "by aggregator")
@device_option
def command(store: str, **options: Any) -> None:
    """Cross-validate an aggregator by patient, and print each metric with its 95% interval.

    Running it again does only what is left.

    \b
    $ tilebank train study.bank --cohort tcga --label msi --model uni --test cptac --out runs/msi
    """
    print_csv(tilebank.open(store).train(**given(options)).summary)
