"""Declared options as click's parameters."""

from collections.abc import Callable
from dataclasses import MISSING
from typing import Any

import click

from tilebank.options import Choice, Count, Flag, Number, Option, declared

Decorator = Callable[[Any], Any]


class _TextType(click.ParamType):
    """Text that is not empty: an unset shell variable must not mean "everyone" or "this folder"."""

    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not value.strip():
            self.fail("It is empty. Give a value.", param, ctx)
        if any("\ud800" <= character <= "\udfff" for character in value):
            self.fail(f"{value!a} is not UTF-8 text. Type it again, or rename the file.", param, ctx)
        return value

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        """Complete a value as a path, as most are. click would otherwise complete nothing."""
        return click.Path().shell_complete(ctx, param, incomplete)


class _NumberType(click.FloatRange):
    """A number within a declaration's limits, or its word."""

    def __init__(self, number: Number) -> None:
        super().__init__(number.least or 0, number.most, min_open=number.least is None)
        self.word = number.word

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self.word if str(value).lower() == self.word else super().convert(value, param, ctx)


def options_of(kind: type, besides: type | None = None, *, optional: bool = False) -> Decorator:
    """Give a command the options that `kind` declares. Those that come `besides` another's are never required."""
    others = {each.name for each, _ in declared(besides)} if besides else set()
    required_first = sorted(declared(kind), key=lambda pair: pair[0].default is not MISSING)

    def decorate(command: Any) -> Any:
        # click lists options in the reverse order of their decorators.
        for each, declaration in reversed(required_first):
            if each.name not in others:
                required = each.default is MISSING and not (besides or optional)
                command = option(each.name, declaration, each.default, required=required)(command)
        return command

    return decorate


def option(name: str, declaration: Option, default: object = None, **settings: Any) -> Decorator:
    """Give a command one declared option.

    Its default is only shown: an option that is left out is None, and the library applies the default.
    """
    help = declaration.help
    if declaration.repeatable:
        help += " Repeatable."
    shown = declaration.unset if default in (None, MISSING, ()) or default is False else default
    if shown is not None:
        help += f"  [default: {shown}]"
    flags = declaration.flags.split() or [declaration.flag(name)]
    return click.option(*flags, name, help=help, **_settings(declaration) | settings)


def _settings(declaration: Option) -> dict[str, Any]:
    """How click parses an option of this kind."""
    metavar, repeatable = declaration.metavar, declaration.repeatable
    match declaration:
        case Flag():
            return {"is_flag": True, "default": None}
        case Choice():
            return {"type": click.Choice(list(declaration.among))}
        case Count():
            kind = int if declaration.least is None else click.IntRange(declaration.least, declaration.most)
            return {"type": kind, "metavar": metavar or "N", "multiple": repeatable}
        case Number():
            return {"type": _NumberType(declaration), "metavar": metavar or "X", "multiple": repeatable}
    # Text selects data, so a second value is refused. For the kinds above, it overrides the first.
    text = str if declaration.may_be_empty else _TextType()
    return {"type": text, "metavar": metavar, "multiple": True, "callback": None if repeatable else _once}


def _once(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Take the one value of an option, and refuse a second that differs."""
    if len(set(values)) > 1:
        raise click.BadParameter("It takes one value. Join cohorts or models with +, and conditions with AND.")
    return next(iter(values), None)


def argument(name: str, metavar: str, **settings: Any) -> Decorator:
    """Give a command a positional argument, which may not be empty."""
    return click.argument(name, metavar=metavar, type=_TextType(), **settings)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were typed, so that each default stands once, in the library."""
    return {name: value for name, value in options.items() if value is not None and value != ()}


STORE = argument("store", "STORE")
JSON = option("as_json", Flag("Print JSON.", flags="--json"))


def parse_renames(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """The `OLD=NEW` values of --rename as a dict."""
    pairs = [value.rpartition("=") for value in values]
    if not all(old and new for old, _, new in pairs):
        raise click.BadParameter("Write it as OLD=NEW.")
    return {old: new for old, _, new in pairs}
