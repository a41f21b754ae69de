"""Arguments, options and output that commands share, so that each is spelled and checked one way."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

import click

if TYPE_CHECKING:
    from tilebank.api import Store


class _Text(click.ParamType):
    """An unset shell variable must not mean "everyone" or "this folder"."""

    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not value.strip():
            self.fail("It is empty. Give a value.", param, ctx)
        if any("\ud800" <= character <= "\udfff" for character in value):
            self.fail(f"{value!a} is not UTF-8 text. Type it again, or rename the file.", param, ctx)
        return value


class _Positive(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


TEXT = _Text()


def argument(name: str, metavar: str, **settings: Any) -> Any:
    return click.argument(name, metavar=metavar, type=TEXT, **settings)


def option(names: str, metavar: str | None, help: str, default: object = None, **settings: Any) -> Any:
    """An option that takes text once. `default` is only shown: the library applies it."""
    shown = help if default is None else f"{help}  [default: {default}]"
    settings = {"type": TEXT, "multiple": True, "callback": _once} | settings
    return click.option(*names.split(), metavar=metavar, help=shown, **settings)


def repeatable(names: str, metavar: str, help: str, **settings: Any) -> Any:
    return option(names, metavar, f"{help} Repeatable.", **{"callback": None} | settings)


def setting(names: str, metavar: str | None, help: str, default: object = None, *, type: Any) -> Any:
    """An option whose value selects no data, so that a later one may override it."""
    return option(names, metavar, help, default, type=type, multiple=False, callback=None)


def count(names: str, help: str, default: object = None, least: int = 1) -> Any:
    return setting(names, "N", help, default, type=click.IntRange(min=least))


def positive(names: str, help: str, default: object = None, metavar: str = "X") -> Any:
    return setting(names, metavar, help, default, type=_Positive(min=0, min_open=True))


def choice(names: str, choices: str, help: str, default: str | None = None) -> Any:
    return setting(names, None, help, default, type=click.Choice(choices.split()))


def flag(names: str, help: str) -> Any:
    return click.option(*names.split(), is_flag=True, default=None, help=help)


def _once(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(set(values)) > 1:
        raise click.BadParameter(f"It takes one value, and got {len(values)}. See --help for how to name several.")
    return next(iter(values), None)


store_argument = argument("store", "STORE")
cohort_option = partial(option, "--cohort", "NAME")
json_option = flag("--json as_json", "Print JSON.")
where_option = option("--where", "SQL", "Only the patients and slides that meet this condition.")
tiling_option = option("--tiling", "NAME", "The tiling, if more than one fits.")
device_option = option("--device", "NAME", "cpu, cuda or cuda:N.", "a GPU if there is one")
slide_table_option = option("--slide-table", "FILE", "Each slide's patient, and optionally its mpp.")
shard_option = option("--shard", "I/N", "Do one of N parts, counting from 0.")
ray_option = option("--ray", "ADDRESS", "Run on this Ray cluster.")
run_model_option = option("--model", "M", "This store's name for the run's model, if it has another.")
trust_model_option = flag("--trust-model", "Take another store's model without a recipe for the run's.")


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were typed, so that each default stands once, in the library."""
    return {name: value for name, value in options.items() if value is not None and value != ()}


def open_or_start(location: str) -> "Store":
    """A missing store is created by the first write, so that wrong arguments leave none behind."""
    from tilebank.api import Store

    return Store(location, create="later")


@contextmanager
def results_only(lasting: bool) -> Iterator[TextIO]:
    """Send what libraries print to stderr, and yield stdout. Ray goes on printing until the process ends."""
    results, sys.stdout = sys.stdout, sys.stderr
    try:
        yield results
    finally:
        sys.stdout = sys.stderr if lasting else results


def print_csv(frame: Any, stream: TextIO | None = None) -> None:
    """Print a polars frame as a result. What does not go to a terminal may end up in a spreadsheet."""
    from tilebank.spreadsheets import escape_formulas

    stream = stream or sys.stdout
    stream.write((frame if stream.isatty() else escape_formulas(frame)).write_csv())


def confirm_erasure(plan: object) -> bool:
    click.echo(plan, err=True)
    with suppress(click.Abort):  # nobody is there to answer
        if click.confirm("This cannot be undone. Erase?", err=True):
            return True
    raise click.ClickException("Nothing was changed. Answer y, or pass --yes.")
