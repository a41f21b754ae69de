from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given, print_csv


@click.command("probe")
@takes.store
@takes.cohort("The cohort, or several pooled: luad+lusc.", required=True)
@takes.text("--label", "COLUMN", "What to predict. For spots: expression.", required=True)
@takes.repeatable("--model models", "M", "A model, or a concatenation: conch+virchow2.", required=True)
@takes.text("--out", "DIR", "The run folder.", required=True)
@takes.choice("--protocol", "logistic sgd ridge abmil", "What to fit.", "logistic")
@takes.text("--where", "SQL", "Only the patients, slides or tiles that meet this condition.")
@takes.tiling
@takes.choice("--per", "tile slide patient", "What a sample is.", "as the label")
@takes.repeatable("--test", "COHORT", "A cohort to report on, instead of folds.")
@takes.text("--positive", "CLASS", "The class of AUPRC and F1, of two.")
@takes.text("--splits --split splits", "COLUMN|FILE|none", "Your own split or folds.", "the label split, if any")
@takes.count("--folds", "Folds by patient, where none are given.", 5, least=2)
@takes.count("--seeds", "How many times to repeat.", 5)
@takes.count("--seed", "The first seed.", 0, least=0)
@takes.repeatable("--shots", "N", "Also fit on this many samples a class.", type=click.IntRange(min=1))
@takes.flag("--mean-token", "Also score CLS+mean, and report the better.")
@takes.choice("--preset", "paper eva", "sgd: SGD, or eva's AdamW.", "paper")
@takes.count("--steps", "sgd: how many steps.", 12500)
@takes.text("--genes", "FILE", "ridge: a gene list.", "the 50 most variable in training")
@takes.count("--epochs", "abmil: the most epochs.", 100)
@takes.count("--bag-size", "abmil: tiles in a bag.", 1000)
@takes.positive("--learning-rate", "sgd and abmil: the peak rate.")
@takes.count("--batch-size", "sgd and abmil: samples in a step.")
@takes.count("--patience", "sgd and abmil: stop after this many epochs without gain.")
@takes.device
def command(store: str, **options: Any) -> None:
    """Score frozen vectors with a linear probe, ridge regression or eva's ABMIL.

    \b
    $ tilebank probe study.bank --cohort idc --label label --model uni --model virchow2 --out runs/idc
    $ tilebank probe study.bank --cohort her2st --label expression --model uni --protocol ridge --out runs/st
    """
    print_csv(tilebank.open(store).probe(**given(options)))
