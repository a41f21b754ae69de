"""The commands that learn from a store, and report on it."""

from typing import Any

import click

import tilebank
from tilebank.commands.parameters import STORE, argument, given, option, options_of
from tilebank.commands.running import open_or_start, print_table, results_only
from tilebank.errors import InputError
from tilebank.evaluate.options import (
    RUNS_AGGREGATOR,
    BenchmarkOptions,
    HeatmapOptions,
    PredictFilesOptions,
    PredictOptions,
    ProbeOptions,
    TrainOptions,
)
from tilebank.options import Text, declared


@click.command()
@STORE
@options_of(TrainOptions)
def train(store: str, **options: Any) -> None:
    """Cross-validate an aggregator by patient, and print each metric with its 95% interval.

    Running it again does only what is left. Several values of a setting are a search, which each fold decides on its
    training patients.

    \b
    $ tilebank train study.bank --cohort tcga --label msi --model uni --test cptac --out runs/msi
    """
    print_table(tilebank.open(store).train(**given(options)).summary)


@click.command()
@argument("run", "RUN")
@argument("paths", "STORE|SLIDE...", nargs=-1, required=True)
@options_of(PredictOptions, optional=True)
@options_of(PredictFilesOptions, besides=PredictOptions)
def predict(run: str, paths: tuple[str, ...], **options: Any) -> None:
    """Score slide files or a store's --cohort with a trained run, or each tile with a probe.

    \b
    $ tilebank predict runs/msi new/*.svs --out new.csv
    $ tilebank predict runs/msi partner.bank --cohort kiel --out kiel.csv
    $ tilebank predict runs/tissue study.bank --cohort tcga --column tissue
    """
    options = given(options)
    of_store = "cohort" in options
    taken = {each.name for each, _ in declared(PredictOptions if of_store else PredictFilesOptions)}
    if foreign := [name.removesuffix("s").replace("_", "-") for name in options if name not in taken]:
        raise click.UsageError(f"--{foreign[0]} {'does not go with' if of_store else 'needs a STORE and'} --cohort.")
    if of_store and len(paths) > 1:
        raise click.UsageError("--cohort goes with one STORE. For slide files, leave it out.")
    predictions = None
    try:
        with results_only(lasting=False):
            if of_store:
                predictions = tilebank.open(paths[0]).predict(run, **options)
            else:
                predictions = tilebank.predict(run, paths, **options)
    except InputError as error:
        predictions = getattr(error, "predictions", None)
        raise
    finally:
        if predictions is not None and "out" not in options:
            print_table(predictions)


@click.command()
@argument("runs", "[RUN]...", nargs=-1)
@STORE
@options_of(HeatmapOptions)
def heatmap(runs: tuple[str, ...], store: str, **options: Any) -> None:
    """Draw where in a slide the predictions of runs come from, or any tile column.

    \b
    $ tilebank heatmap runs/msi-uni runs/msi-conch study.bank --slide S1 --out maps
    $ tilebank heatmap study.bank --slide S1 --column kind --out maps
    """
    print_table(tilebank.open(store).heatmap(runs, **given(options)))


@click.command()
@STORE
@options_of(ProbeOptions)
def probe(store: str, **options: Any) -> None:
    """Score frozen vectors with a linear probe, nearest neighbours, ridge, Cox regression or eva's ABMIL.

    \b
    $ tilebank probe study.bank --cohort idc --label label --model uni --model virchow2 --out runs/idc
    $ tilebank probe study.bank --cohort her2st --label expression --model uni --protocol ridge --out runs/st
    """
    print_table(tilebank.open(store).probe(**given(options)))


def print_example(context: click.Context, _: click.Parameter, name: str | None) -> None:
    """Print the study that --example names, and end the command."""
    if name is not None:
        from tilebank.evaluate.study.spec import example

        click.echo(example(name), nl=False)
        context.exit()


@click.command()
@STORE
@argument("study", "STUDY.toml")
@options_of(BenchmarkOptions)
@click.option(
    "--example",
    type=click.Choice(["starter", "benchmark-paper", "atlas", "hipt"]),
    is_eager=True,
    expose_value=False,
    callback=print_example,
    help="Print this study, to save and edit. Its name also works as STUDY.toml.",
)
def benchmark(store: str, study: str, **options: Any) -> None:
    """Run a study of tasks, models and methods, and write its report.

    Running it again does only what is left. Of several shards, the last to finish writes the report.

    \b
    $ tilebank benchmark --example starter > study.toml
    $ tilebank benchmark study.bank study.toml --out results
    $ tilebank benchmark atlas.bank atlas --downloads ~/downloads --model uni --model virchow2 --out atlas
    """
    opened = open_or_start(store) if options["downloads"] else tilebank.open(store)
    with results_only(lasting=bool(options["ray"])) as results:
        print_table(opened.benchmark(study, **given(options)), results)


@click.command()
@argument("folder", "DIR")
@option("store", Text("For heatmaps and sites.", "STORE", unset="the run's, if it is a local folder"))
@option("aggregator", RUNS_AGGREGATOR)
def report(folder: str, store: str | None, aggregator: str | None) -> None:
    """Write report.html for a study, or for one run of train or probe, and print its path.

    \b
    $ tilebank report runs/msi
    """
    click.echo(tilebank.report(folder, store=store, aggregator=aggregator))
