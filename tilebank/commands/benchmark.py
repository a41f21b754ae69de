from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given, open_or_start, print_csv, results_only


def print_example(context: click.Context, _: click.Parameter, name: str | None) -> None:
    if name is not None:
        from tilebank.evaluate.study.spec import example

        click.echo(example(name), nl=False)
        context.exit()


@click.command("benchmark")
@takes.store
@takes.argument("study", "STUDY.toml")
@takes.text("--out", "DIR", "The folder for the runs and the report.", required=True)
@takes.repeatable("--model models", "M", "A model to use instead of the file's.")
@takes.text("--downloads", "DIR", "First ingest the study's public data sets that lie in this folder.")
@takes.flag("--dry-run", "Check everything and list the runs, and stop there.")
@takes.shard
@takes.ray
@takes.count("--workers", "Runs at a time.", "one for each GPU, or for each core")
@takes.text("--device", "NAME", "cpu or cuda.", "a GPU if there is one")
@click.option(
    "--example",
    type=click.Choice(["starter", "benchmark-paper", "atlas"]),
    is_eager=True,
    expose_value=False,
    callback=print_example,
    help="Print this study, to save and edit. Its name also works as STUDY.toml.",
)
def command(store: str, study: str, **options: Any) -> None:
    """Run a study of tasks, models and methods, and write its report.

    Running it again does only what is left. Of several shards, the last to finish writes the report.

    \b
    $ tilebank benchmark --example starter > study.toml
    $ tilebank benchmark study.bank study.toml --out results
    $ tilebank benchmark atlas.bank atlas --downloads ~/downloads --model uni --model virchow2 --out atlas
    """
    opened = open_or_start(store) if options["downloads"] else tilebank.open(store)
    with results_only(lasting=bool(options["ray"])) as results:
        print_csv(opened.benchmark(study, **given(options)), results)
