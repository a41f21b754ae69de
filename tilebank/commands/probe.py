from typing import Any

import click

import tilebank
from tilebank.commands._options import (
    choice,
    cohort_option,
    count,
    device_option,
    flag,
    given,
    option,
    positive,
    print_csv,
    repeatable,
    store_argument,
    tiling_option,
)


@click.command("probe")
@store_argument
@cohort_option("The cohort, or several pooled: luad+lusc.", required=True)
@option("--label", "COLUMN", "What to predict. For spots: expression.", required=True)
@repeatable("--model models", "M", "A model, or a concatenation: conch+virchow2.", required=True)
@option("--out", "DIR", "The run folder.", required=True)
@choice("--protocol", "logistic sgd ridge abmil", "What to fit.", "logistic")
@option("--where", "SQL", "Only the patients, slides or tiles that meet this condition.")
@tiling_option
@choice("--per", "tile slide patient", "What a sample is.", "as the label")
@repeatable("--test", "COHORT", "A cohort to report on, instead of folds.")
@option("--positive", "CLASS", "The class of AUPRC and F1, of two.")
@option("--splits --split splits", "COLUMN|FILE|none", "Your own split or folds.", "the label split, if any")
@count("--folds", "Folds by patient, where none are given.", 5, least=2)
@count("--seeds", "How many times to repeat.", 5)
@count("--seed", "The first seed.", 0, least=0)
@repeatable("--shots", "N", "Also fit on this many samples a class.", type=click.IntRange(min=1))
@flag("--mean-token", "Also score CLS+mean, and report the better.")
@choice("--preset", "paper eva", "sgd: SGD, or eva's AdamW.", "paper")
@count("--steps", "sgd: how many steps.", 12500)
@option("--genes", "FILE", "ridge: a gene list.", "the 50 most variable in training")
@count("--epochs", "abmil: the most epochs.", 100)
@count("--bag-size", "abmil: tiles in a bag.", 1000)
@positive("--learning-rate", "sgd and abmil: the peak rate.")
@count("--batch-size", "sgd and abmil: samples in a step.")
@count("--patience", "sgd and abmil: stop after this many epochs without gain.")
@device_option
def command(store: str, **options: Any) -> None:
    """Score frozen vectors with a linear probe, ridge regression or eva's ABMIL.

    \b
    $ tilebank probe study.bank --cohort idc --label label --model uni --model virchow2 --out runs/idc
    $ tilebank probe study.bank --cohort her2st --label expression --model uni --protocol ridge --out runs/st
    """
    print_csv(tilebank.open(store).probe(**given(options)))
