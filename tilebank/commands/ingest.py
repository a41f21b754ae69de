from typing import Any

import click

from tilebank.commands import _takes as takes
from tilebank.commands._running import given, open_or_start, print_csv, results_only
from tilebank.errors import InputError
from tilebank.stopping import winding_down

COMMON = {"cohort", "models", "mean_token", "device", "precision", "batch_size", "compile", "mpp", "tile_px"}
# The options that only one kind of input takes, and those that spots share with whole slides, which take the rest.
OWN = {"patches": {"patches", "tile_table", "pattern"}, "spots": {"spots", "counts", "genes"}}
TAKES = {"patches": COMMON | OWN["patches"], "spots": COMMON | OWN["spots"] | {"slide_table", "tile_um"}}
WIND_DOWN_SECONDS = 300  # to commit the finished slides, after a signal


@click.command("ingest")
@takes.store
@click.argument("paths", nargs=-1, metavar="PATH...", type=click.Path())
@takes.cohort("The cohort to add the slides to.", required=True)
@takes.repeatable("--model models", "M", "An encoder.", required=True)
@takes.flag("--mean-token", "Also store a ViT's mean patch token, as M_mean.")
@takes.slide_table
@takes.positive("--mpp", "µm per level-0 pixel, in place of what the headers state.")
@takes.flag("--dry-run", "Check the headers and weights, estimate tiles, disk and time, and write nothing.")
@takes.flag("--replace", "Store a slide anew if its file, mpp or patient has changed.")
@takes.setting("--tile-um", "X|native", "A tile's edge in µm, or each encoder's makers' tile.", 256, type=takes.TILE_UM)
@takes.count("--tile-px", "A tile's edge in pixels.", "224, or more for an encoder that takes more")
@takes.choice("--background", "tissue stamp none", "The rule by which tiles are dropped.", "tissue")
@takes.setting("--overlap", "SHARE", "How much of its edge a tile shares with its neighbour.", 0, type=float)
@takes.count("--max-tiles", "Keep a sample of each slide's tiles.")
@takes.count("--seed", "That sample's seed.", 0, least=0)
@takes.choice("--colour", "raw srgb", "srgb applies a slide's ICC profile.", "raw")
@takes.text("--device", "NAME", "cpu, mps, cuda or cuda:N.", "every GPU, or else the CPU")
@takes.choice("--precision", "float32 float16 bfloat16", "The type to compute in.")
@takes.count("--batch-size", "Tiles in a forward pass.")
@click.option("--compile/--no-compile", default=None, help="Use torch.compile.  [default: for long jobs]")
@takes.count("--readers", "Processes that decode, for each worker.", "one for each core")
@takes.count("--workers", "Processes that encode.", "one for each GPU")
@takes.positive("--timeout", "Fail a slide whose reader is silent for this long.", 600, "SECONDS")
@takes.shard
@takes.ray
@takes.flag("--watch", "Keep running, and ingest slides as they arrive.")
@takes.setting("--settle", "SECONDS", "A file that is still for this long has arrived.", 5, type=click.FloatRange(0))
@takes.flag("--patches", "PATH holds patches: folders of images, archives or HDF5 arrays.")
@takes.text("--tile-table", "FILE", "With --patches: each one's path, patient, split and labels.")
@takes.text("--pattern", "REGEX", "With --patches: named groups read labels from each one's path.")
@takes.repeatable("--spots", "TABLE", "Encode a tile around each of these spots.")
@takes.repeatable("--counts", "FILE", "With --spots: their expression.")
@takes.text("--genes", "FILE", "With --spots: store only these genes.")
def command(store: str, paths: tuple[str, ...], **options: Any) -> None:
    """Cut slides into tiles, and store each model's vectors.

    Running it again does only what is left. It prints each slide's state.

    \b
    $ tilebank ingest study.bank slides/ --cohort tcga --model resnet18 --slide-table slides.csv
    """
    options = given(options)
    kind = _kind(options, paths)
    options.pop("patches", None)
    try:
        with winding_down(WIND_DOWN_SECONDS), results_only(lasting="ray" in options) as results:
            print_csv(getattr(open_or_start(store), f"ingest_{kind}" if kind else "ingest")(paths, **options), results)
    except InputError as error:
        if hasattr(error, "slides"):
            print_csv(error.slides, results)
        raise
    except KeyboardInterrupt:
        raise click.ClickException("Stopped. What was finished is stored; run it again for the rest.") from None


def _kind(options: dict[str, Any], paths: tuple[str, ...]) -> str | None:
    """`patches`, `spots` or None for whole slides, if the other arguments go with it."""
    from tilebank.models.catalogue import resolve_all

    kind = next((kind for kind in OWN if kind in options), None)
    for name in options:
        owner = next((owner for owner in OWN if name in OWN[owner]), None)
        if name not in TAKES[kind] if kind else owner:
            problem = f"does not go with --{kind}" if kind else f"needs --{owner}"
            raise click.UsageError(f"--{name.replace('_', '-')} {problem}.")
    if "" in paths or (not paths and (kind or resolve_all(options["models"])[0])):  # slide encoders read the store
        raise click.UsageError("Missing argument 'PATH...'.")
    return kind
