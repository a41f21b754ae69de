"""The commands that put slides, features and labels into a store."""

import csv
import json
import sys
from typing import Any

import click

import tilebank
from tilebank.commands.parameters import JSON, STORE, argument, given, option, options_of, parse_renames
from tilebank.commands.running import open_or_start, print_table, results_only
from tilebank.errors import InputError
from tilebank.ingest.options import (
    AnnotateOptions,
    ImportOptions,
    LabelOptions,
    PatchOptions,
    PreviewOptions,
    SlideOptions,
    SpotOptions,
)
from tilebank.options import Flag, Texts, declared
from tilebank.stopping import winding_down

# The options of each kind of input, by the flag that asks for it. Whole slides need no flag.
INPUTS = {None: SlideOptions, "patches": PatchOptions, "spots": SpotOptions}
WIND_DOWN_SECONDS = 300  # to commit the finished slides, after a signal
# On a terminal. Slides that fail are named apart from the table.
SLIDES_SHOWN, LABELS_SHOWN = 8, 200
ENCODER_COLUMNS = ("name", "kind", "dim", "tile_um", "tile_px", "gated", "here", "checked", "licence")


@click.command()
@STORE
@click.argument("paths", nargs=-1, metavar="PATH...", type=click.Path())
@options_of(SlideOptions)
@option("patches", Flag("PATH holds patches: folders of images, archives or HDF5 arrays."))
@options_of(PatchOptions, besides=SlideOptions)
@options_of(SpotOptions, besides=SlideOptions)
def ingest(store: str, paths: tuple[str, ...], **options: Any) -> None:
    """Cut slides into tiles, and store each model's vectors.

    Running it again does only what is left. It prints each slide's state.

    \b
    $ tilebank ingest study.bank slides/ --cohort tcga --model resnet18 --slide-table slides.csv
    """
    options = given(options)
    kind = _kind_of_input(options, paths)
    options.pop("patches", None)
    shown = None if "dry_run" in options else SLIDES_SHOWN
    try:
        with winding_down(WIND_DOWN_SECONDS), results_only(lasting="ray" in options) as results:
            method = getattr(open_or_start(store), f"ingest_{kind}" if kind else "ingest")
            print_table(method(paths, **options), results, shown)
    except InputError as error:
        if hasattr(error, "slides"):
            print_table(error.slides, results, shown)
        raise
    except KeyboardInterrupt:
        raise click.ClickException("Stopped. What was finished is stored; run it again for the rest.") from None


def _kind_of_input(options: dict[str, Any], paths: tuple[str, ...]) -> str | None:
    """The kind of input (`patches`, `spots`, or None for whole slides). Arguments that do not fit it are refused."""
    from tilebank.models.catalogue import resolve_all

    taken = {kind: {kind, *(each.name for each, _ in declared(own))} for kind, own in INPUTS.items()}
    kind = next((kind for kind in INPUTS if kind in options), None)
    if foreign := [name for name in options if name not in taken[kind]]:
        flag = f"--{foreign[0].replace('_', '-')}"
        if kind:
            raise click.UsageError(f"{flag} does not go with --{kind}.")
        raise click.UsageError(f"{flag} needs --{next(kind for kind in taken if foreign[0] in taken[kind])}.")
    # Slide encoders read the store, and so need no path. Nor do stored tiles.
    needs_path = not paths and not {"tiling", "where"} & options.keys()
    if "" in paths or (needs_path and (kind or resolve_all(options["models"])[0])):
        raise click.UsageError("Missing argument 'PATH...'.")
    return kind


@click.command("import")
@STORE
@argument("paths", "PATH...", nargs=-1, required=True)
@options_of(ImportOptions)
def import_features(store: str, paths: tuple[str, ...], **options: Any) -> None:
    """Bring in features from STAMP, TRIDENT, CLAM, slide2vec or LazySlide.

    PATH is a file, a folder or an archive. A file may also be one matrix of slide vectors with their ids.
    Running it again does only what is left.

    \b
    $ tilebank import study.bank features/uni/ --cohort tcga --model uni --slide-table slides.csv
    """
    print_table(open_or_start(store).import_features(paths, **given(options)), most=SLIDES_SHOWN)


@click.command()
@STORE
@argument("table", "FILE")
@options_of(LabelOptions)
def labels(store: str, table: str, **options: Any) -> None:
    """Load a clinical or slide table: CSV, TSV, XLSX or Parquet.

    \b
    $ tilebank labels study.bank clinical.xlsx --cohort tcga
    """
    opened = open_or_start(store) if options["ahead"] else tilebank.open(store)
    print_table(opened.labels(table, **given(options)), most=LABELS_SHOWN)


@click.command()
@STORE
@argument("paths", "PATH...", nargs=-1, required=True)
@options_of(AnnotateOptions)
@option("rename", Texts("Rename a class, or name a mask's value.", "OLD=NEW", repeatable=True), callback=parse_renames)
def annotate(store: str, paths: tuple[str, ...], **options: Any) -> None:
    """Give tiles the classes of outlines: QuPath GeoJSON, ASAP or Aperio XML, masks, or tables of slide_id, x, y.

    A file belongs to the slide of its name. It prints the number of tiles for each slide and class.

    \b
    $ tilebank annotate study.bank outlines/ --cohort tcga
    """
    print_table(tilebank.open(store).annotate(paths, **given(options)), most=SLIDES_SHOWN)


@click.command()
@STORE
@options_of(PreviewOptions)
def preview(store: str, **options: Any) -> None:
    """Write one page that shows which tiles were kept and dropped, outliers first.

    \b
    $ tilebank preview study.bank --cohort tcga --out tcga.html
    """
    click.echo(tilebank.open(store).preview(**given(options)))


@click.command()
@JSON
@option("fetch", Texts("Download its weights, for use offline.", "ENCODER", repeatable=True))
def encoders(as_json: bool | None, fetch: tuple[str, ...]) -> None:
    """List the encoders: width, recommended tile, licence, and whether their weights are gated and here.

    --json adds each one's source, input size and statistics.

    \b
    $ tilebank encoders
    $ tilebank encoders --fetch virchow2 --fetch conch
    """
    from tilebank.models import catalogue
    from tilebank.output.progress import text_table

    if fetch:
        rows = [{"name": name, "path": str(path or "")} for name, path in catalogue.fetch(fetch).items()]
    else:
        rows = catalogue.describe()
    table = [{column: _cell(row[column]) for column in (row if fetch else ENCODER_COLUMNS)} for row in rows]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif sys.stdout.isatty():
        click.echo(text_table(table))
    else:
        csv.writer(sys.stdout, lineterminator="\n").writerows([table[0], *(row.values() for row in table)])


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else str(value)
