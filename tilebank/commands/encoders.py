import csv
import json
import sys

import click

from tilebank.commands import _takes as takes

COLUMNS = ("name", "kind", "dim", "tile_um", "tile_px", "gated", "here", "checked", "licence")


@click.command("encoders")
@takes.json
@takes.repeatable("--fetch", "ENCODER", "Download its weights, for use offline.")
def command(as_json: bool | None, fetch: tuple[str, ...]) -> None:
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
    table = [{column: _cell(row[column]) for column in (row if fetch else COLUMNS)} for row in rows]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif sys.stdout.isatty():
        click.echo(text_table(table))
    else:
        csv.writer(sys.stdout, lineterminator="\n").writerows([table[0], *(row.values() for row in table)])


def _cell(value: object) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else "" if value is None else str(value)
