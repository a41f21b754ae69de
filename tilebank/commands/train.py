from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given, print_csv


@click.command("train")
@takes.store
@takes.cohort("The cohort, or several pooled: luad+lusc.", required=True)
@takes.text("--label", "COLUMN", "What to predict. It may be `cohort`.", required=True)
@takes.text("--model", "M", "A model, or a concatenation: conch+virchow2.", required=True)
@takes.text("--out", "DIR", "The run folder.", required=True)
@takes.where
@takes.count("--patients", "A stratified subsample of this many patients.")
@takes.repeatable("--test", "COHORT", "An external cohort for every fold to score.")
@takes.text("--test-where", "SQL", "A condition on the --test cohorts, to which --where does not apply.")
@takes.tiling
@takes.choice("--task", "classification regression survival", "What the label is.", "classification")
@takes.text("--event", "COLUMN", "For survival: 1 if the event happened at the time in --label, else 0.")
@takes.text("--censored", "COLUMN", "Instead of --event: 1 if the patient was censored at that time, else 0.")
@takes.text("--positive", "CLASS", "The class of AUPRC and F1, of two.")
@takes.count("--folds", "Folds by patient, where none are given.", 5, least=2)
@takes.text("--group", "COLUMN", "Keep each value of this label, such as a site, in one test fold.")
@takes.text("--split --splits split", "COLUMN", "Your own split: a label of train, val and test, or of fold numbers.")
@takes.count("--seed", "The seed of folds, samples and weights.", 0, least=0)
@takes.choice("--aggregator", "transformer abmil abmil-plain mean", "The network.", "transformer")
@takes.choice("--preset", "default stamp eva", "Follow a published recipe.")
@takes.count("--epochs", "The most epochs.", 32)
@takes.count("--patience", "Stop after this many epochs without gain.", 8)
@takes.count("--bag-size", "Tiles drawn from a bag each epoch.", 512)
@takes.count("--batch-size", "Bags in a step.", "an eighth of the bags, up to 64")
@takes.positive("--learning-rate", "The peak rate.", "by aggregator")
@takes.device
def command(store: str, **options: Any) -> None:
    """Cross-validate an aggregator by patient, and print each metric with its 95% interval.

    Running it again does only what is left.

    \b
    $ tilebank train study.bank --cohort tcga --label msi --model uni --test cptac --out runs/msi
    """
    print_csv(tilebank.open(store).train(**given(options)).summary)
