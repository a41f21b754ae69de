"""What commands share as they call the library and print."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO

import click

from tilebank.errors import count

if TYPE_CHECKING:
    from tilebank.api import Store


def open_or_start(location: str) -> "Store":
    """Open a store. A missing one is created by the first write, so that wrong arguments leave none behind."""
    from tilebank.api import Store

    return Store(location, create="later")


@contextmanager
def results_only(lasting: bool) -> Iterator[TextIO]:
    """Send what libraries print to stderr, and yield stdout. `lasting` keeps it so, as Ray prints until the end."""
    results, sys.stdout = sys.stdout, sys.stderr
    try:
        yield results
    finally:
        sys.stdout = sys.stderr if lasting else results


def print_table(frame: Any, stream: TextIO | None = None, most: int | None = None) -> None:
    """Print a polars frame as a result: as CSV, or on a terminal as its first `most` rows, aligned and rounded."""
    from tilebank.output.progress import rounded, text_table
    from tilebank.output.spreadsheets import escape_formulas

    stream = stream or sys.stdout
    if not stream.isatty():
        stream.write(escape_formulas(frame).write_csv())
        return
    rows = [{name: rounded(value) for name, value in row.items()} for row in frame[:most].iter_rows(named=True)]
    stream.write(f"{text_table(rows) or '  '.join(frame.columns)}\n")
    if len(rows) < len(frame):
        stream.write(f"... and {count(len(frame) - len(rows), 'more row')}. Redirect the output to a file for all.\n")


def confirm_erasure(plan: object) -> bool:
    return confirm(plan, "This cannot be undone. Erase?", "Nothing was changed.")


def confirm(plan: object, question: str, refusal: str) -> bool:
    """Show a plan and ask. Any answer but yes ends the command."""
    click.echo(plan, err=True)
    with suppress(click.Abort):  # nobody is there to answer
        if click.confirm(question, err=True):
            return True
    raise click.ClickException(f"{refusal} Answer y, or pass --yes.")
