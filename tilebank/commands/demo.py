"""`demo`, which runs the other commands on synthetic slides."""

import shlex
from pathlib import Path
from typing import cast

import click

import tilebank
from tilebank.errors import InputError

MODELS = ("resnet18", "dino_vits16")
COHORTS = {"synthetic": range(20), "synthetic_external": range(20, 40)}
STUDY = """\
title = "Demo: tumour grade in synthetic slides"
models = {models}
aggregators = ["abmil"]
train = {{ epochs = 12 }}

[[task]]
name = "Grade"
cohort = "synthetic"
test = ["synthetic_external"]
label = "grade"
positive = "high"
"""
MARK = ".tilebank-demo"
BAG = """\
>>> import tilebank
>>> bag = tilebank.open({store!r}).cohort({cohort!r}).bags({models!r}, size=512)[0]
>>> print(bag.patient_id, bag.vectors.shape, bag.vectors.dtype)"""


@click.command()
@click.argument("folder", metavar="[DIR]", default="tilebank-demo", type=click.Path(file_okay=False, path_type=Path))
@click.option("--slides", type=click.Path(exists=True), metavar="DIR", help="Your own slides, not synthetic ones.")
def demo(folder: Path, slides: str | None) -> None:
    """Go from slides to a study's report. It prints each command, so that you can repeat it.

    \b
    $ tilebank demo
    $ tilebank demo my-demo --slides /data/slides
    """
    from tilebank.demo.cohorts import draw_cohort

    if folder.is_dir() and any(folder.iterdir()) and not (folder / MARK).exists():
        raise InputError(f"{folder} holds other files. Give the demo a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARK).touch()
    store = str(folder / ("own.bank" if slides else "demo.bank"))
    cohort = "own" if slides else "synthetic"
    models = [word for model in MODELS for word in ("--model", model)]
    partly_done = None
    if slides:
        try:
            text = "Cut your slides into tiles, and encode each with two networks."
            step(text, "ingest", store, slides, "--cohort", cohort, *models)
        except InputError as error:
            if not hasattr(error, "slides"):
                raise
            partly_done = error
    else:
        say("Drawing two small cohorts. Their slides and patients are synthetic; the encoders are real.")
        for name, patients in COHORTS.items():
            own = folder / name
            draw_cohort(own, patients)
            text = "Cut the slides into tiles. Encode each with two networks, and by its mean colour as a baseline."
            options = "--cohort", name, *models, "--model", "mean_rgb", "--slide-table", own / "slides.csv"
            step(text, "ingest", store, own / "slides", *options)
            step("Load the clinical table.", "labels", store, own / "clinical.csv", "--cohort", name)
    step("See what is stored.", "status", store)
    step("See which tiles were kept.", "preview", store, "--cohort", cohort, "--out", folder / f"{cohort}.html")
    if not tilebank.open(store).status().features:
        raise partly_done or InputError("No slide has tissue, so there is nothing to query. Look at the page above.")
    query = (
        "select slide_id, count(*) as tiles, avg(tissue_share) as tissue from tiles group by 1 order by 1 limit 10"
        if slides
        else "select grade, count(distinct patient_id) as patients, count(*) as tiles "
        "from tiles join patients using (cohort, patient_id) group by 1 order by 1"
    )
    step("Ask in SQL.", "sql", store, query)
    say("In Python, take a patient's bag of tiles, with both encoders' vectors side by side.")
    click.secho(BAG.format(store=store, cohort=cohort, models=list(MODELS)), bold=True)
    bag = tilebank.open(store).cohort(cohort).bags(MODELS, size=512)[0]
    click.echo(f"{bag.patient_id} {bag.vectors.shape} {bag.vectors.dtype}")
    if partly_done:
        raise partly_done
    if slides:
        say("To go on, load your labels with `tilebank labels`, then try `tilebank train` and `tilebank report`.")
        return
    study = folder / "study.toml"
    study.write_text(STUDY.format(models=[*MODELS, "+".join(MODELS), "mean_rgb"]), "utf-8")
    text = f"Run the study in {study}: train on one cohort with each model, and test on the other."
    step(text, "benchmark", store, study, "--out", folder / "study")
    say(f"Open the report in a browser: {(folder / 'study' / 'report.html').absolute().as_uri()}")


def say(text: str) -> None:
    """Print a comment between the demo's commands."""
    click.secho(f"\n# {text}", fg="cyan")


def step(text: str, *words: object) -> None:
    """Print a command and run it, in this process."""
    say(text)
    name, *arguments = map(str, words)
    click.secho(f"$ tilebank {shlex.join([name, *arguments])}", bold=True)
    root = click.get_current_context().find_root()
    chosen = cast(click.Group, root.command).get_command(root, name)
    assert chosen is not None
    with chosen.make_context(name, arguments, parent=root) as context:
        chosen.invoke(context)
