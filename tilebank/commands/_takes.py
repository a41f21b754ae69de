"""The arguments and options that commands take, so that each is spelled and checked one way."""

import math
from functools import partial
from typing import Any

import click


class _Text(click.ParamType):
    """An unset shell variable must not mean "everyone" or "this folder"."""

    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not value.strip():
            self.fail("It is empty. Give a value.", param, ctx)
        if any("\ud800" <= character <= "\udfff" for character in value):
            self.fail(f"{value!a} is not UTF-8 text. Type it again, or rename the file.", param, ctx)
        return value

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        """Most such values are paths, and click would otherwise complete nothing."""
        return click.Path().shell_complete(ctx, param, incomplete)


class _Positive(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class _PositiveOrNative(_Positive):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return "native" if str(value).lower() == "native" else super().convert(value, param, ctx)


TEXT = _Text()
TILE_UM = _PositiveOrNative(min=0, min_open=True)


def argument(name: str, metavar: str, **settings: Any) -> Any:
    return click.argument(name, metavar=metavar, type=TEXT, **settings)


def text(names: str, metavar: str | None, help: str, default: object = None, **settings: Any) -> Any:
    """An option that takes text once. `default` is only shown: the library applies it."""
    shown = help if default is None else f"{help}  [default: {default}]"
    once: dict[str, Any] = {"type": TEXT, "multiple": True, "callback": _once}
    return click.option(*names.split(), metavar=metavar, help=shown, **once | settings)


def repeatable(names: str, metavar: str, help: str, **settings: Any) -> Any:
    return text(names, metavar, f"{help} Repeatable.", **{"callback": None} | settings)


def setting(names: str, metavar: str | None, help: str, default: object = None, *, type: Any) -> Any:
    """An option whose value selects no data, so that a later one may override it."""
    return text(names, metavar, help, default, type=type, multiple=False, callback=None)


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
        raise click.BadParameter("It takes one value. Join cohorts or models with +, and conditions with AND.")
    return next(iter(values), None)


store = argument("store", "STORE")
cohort = partial(text, "--cohort", "NAME")
json = flag("--json as_json", "Print JSON.")
where = text("--where", "SQL", "Only the patients and slides that meet this condition.")
tiling = text("--tiling", "NAME", "The tiling, if more than one fits.")
device = text("--device", "NAME", "cpu, cuda or cuda:N.", "a GPU if there is one")
slide_table = text("--slide-table", "FILE", "Each slide's patient, and optionally its mpp.")
shard = text("--shard", "I/N", "Do one of N parts, counting from 0.")
ray = text("--ray", "ADDRESS", "Run on this Ray cluster.")
run_model = text("--model", "M", "This store's name for the run's model, if it has another.")
trust_model = flag("--trust-model", "Take another store's model without a recipe for the run's.")
