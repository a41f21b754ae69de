"""`demo`, which runs the other commands on synthetic slides."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import click

import tilebank
from tilebank.errors import InputError

MODELS = ("resnet18", "mean_rgb")
FOLDS = 4
MARK = ".tilebank-demo"
BAG = """\
>>> import tilebank
>>> bag = tilebank.open({store!r}).cohort({cohort!r}).bags({models!r}, size=512)[0]
>>> print(bag.patient_id, bag.vectors.shape, bag.vectors.dtype)"""


@click.command()
@click.argument("folder", metavar="[DIR]", default="tilebank-demo", type=click.Path(file_okay=False, path_type=Path))
@click.option("--slides", type=click.Path(exists=True), metavar="DIR", help="Your own slides, not synthetic ones.")
def demo(folder: Path, slides: str | None) -> None:
    """Go from slides to a heatmap and a report. It prints each command, so that you can repeat it.

    \b
    $ tilebank demo
    $ tilebank demo my-demo --slides /data/slides
    """
    if folder.is_dir() and any(folder.iterdir()) and not (folder / MARK).exists():
        raise InputError(f"{folder} holds other files. Give the demo a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARK).touch()
    if slides:
        _on_own_slides(folder, slides)
    else:
        _on_synthetic_slides(folder)


def _on_synthetic_slides(folder: Path) -> None:
    from tilebank.demo.cohorts import draw_cohort

    store, run, drawn = folder / "gut.bank", folder / "run", folder / "gut"
    cohort, model = ("--cohort", "gut"), ("--model", MODELS[0])
    say("Drawing slides from two sites, half of them with a tumour. They are synthetic; the encoder is real.")
    slide = next(patient.name for patient in draw_cohort(drawn) if patient.diagnosis == "tumour")
    _ingest(store, drawn / "slides", "gut")
    mask = _look(store, "gut")
    step("Load the clinical table.", "labels", store, drawn / "clinical.csv", *cohort)
    text = "Train on the diagnosis alone, in folds of patients. Every run checks whether the site explains its score."
    options = "--label", "diagnosis", "--positive", "tumour", "--aggregator", "abmil", "--folds", FOLDS
    step(text, "train", store, *cohort, *model, *options, "--out", run)
    step("Make the tumours' outlines a column of the tiles.", "annotate", store, drawn / "outlines", *cohort)
    query = "select slide_id, count(*) as tiles from tiles where region_tumour > 0.5 group by 1 order by 2 desc limit 3"
    step("Ask in SQL: which tumours are largest?", "sql", store, query)
    text = "Map the tumour with a network that saw neither this patient nor any outline, beside the true outline."
    step(text, "heatmap", run, store, "--slide", slide, "--column", "region_tumour", "--out", folder / "maps")
    step("Write the report.", "report", run)
    say("Open these in a browser:")
    for page in mask, *sorted((folder / "maps").glob("*.png")), run / "report.html":
        click.echo(page.absolute().as_uri())
    _offer_explorer(store, "--run", run)


def _on_own_slides(folder: Path, slides: str) -> None:
    store, partly_done = folder / "own.bank", None
    try:
        _ingest(store, slides, "own")
    except InputError as error:
        if not hasattr(error, "slides"):
            raise
        partly_done = error
    step("See what is stored.", "status", store)
    _look(store, "own", partly_done)
    query = "select slide_id, count(*) as tiles, avg(tissue_share) as tissue from tiles group by 1 order by 1 limit 10"
    step("Ask in SQL.", "sql", store, query)
    say("To go on, load your labels with `tilebank labels`, then try `tilebank train` and `tilebank report`.")
    _offer_explorer(store)
    if partly_done:
        raise partly_done


def _ingest(store: Path, slides: str | Path, cohort: str) -> None:
    models = [word for model in MODELS for word in ("--model", model)]
    text = "Cut the slides into tiles. Encode each with a network, and by its mean colour as a baseline."
    step(text, "ingest", store, slides, "--cohort", cohort, *models)


def _look(store: Path, cohort: str, partly_done: InputError | None = None) -> Path:
    """Write the page of tissue masks, and show a bag."""
    page = store.with_name(f"{cohort}-masks.html")
    step("See which tiles were kept.", "preview", store, "--cohort", cohort, "--out", page)
    if not tilebank.open(store).status().features:
        raise partly_done or InputError("No slide has tissue, so there is nothing to query. Look at the page above.")
    say("In Python, take a patient's bag of tiles, with both models' vectors side by side.")
    click.secho(BAG.format(store=str(store), cohort=cohort, models=list(MODELS)), bold=True)
    bag = tilebank.open(store).cohort(cohort).bags(MODELS, size=512)[0]
    click.echo(f"{bag.patient_id} {bag.vectors.shape} {bag.vectors.dtype}")
    return page


def _offer_explorer(*words: object) -> None:
    lacking = "" if find_spec("nicegui") else " It needs the extra tilebank[explore]."
    say(f"Next, zoom into the slides, lay any column or heatmap over them, and click a tile for its like.{lacking}")
    click.secho(f"$ tilebank explore {shlex.join(map(str, words))}", bold=True)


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
