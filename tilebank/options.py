"""Declaring an option once, with its type, default, limits and help.

A command's options are the fields of one dataclass, in the `options.py` of its package:

    folds: Annotated[int, Count("Folds by patient.", least=2)] = 5

The command line, the Python call, its type hints and the study file all follow from that line. These modules import no
library, so `--help` stays quick.
"""

import inspect
import math
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, MISSING, Field, dataclass, fields, replace
from difflib import get_close_matches
from functools import wraps
from numbers import Real
from typing import Any, Concatenate, ParamSpec, TypeVar

from tilebank.errors import OptionError, listing

P = ParamSpec("P")
Declared = TypeVar("Declared")
Handle = TypeVar("Handle")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Option:
    """An option that is text on the command line. In Python it takes whatever its annotation says."""

    help: str
    metavar: str | None = None
    _: KW_ONLY
    flags: str = ""  # its spellings on the command line, if they are not just --field-name
    repeatable: bool = False
    may_be_empty: bool = False  # on the command line, where an empty value is usually an unset shell variable
    unset: object = None  # what `--help` calls the default, where that is None

    def checked(self, value: Any) -> Any:
        """The value in its plain form. A ValueError says what it must be."""
        return value

    def flag(self, name: str) -> str:
        return self.flags.split()[0] if self.flags else f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Text(Option):
    def checked(self, value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError("text")
        return value


@dataclass(frozen=True)
class Texts(Option):
    """One text or several, such as the names of models."""

    def checked(self, value: Any) -> str | tuple[str, ...]:
        if isinstance(value, str):
            return value
        texts = tuple(value) if isinstance(value, Iterable) else (value,)
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("text, or a list of texts")
        return texts


@dataclass(frozen=True)
class File(Option):
    """The path of a file or a folder."""

    def checked(self, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike):
            raise ValueError("a path")
        return value


@dataclass(frozen=True)
class Flag(Option):
    def checked(self, value: Any) -> bool:
        if value not in (True, False):
            raise ValueError("true or false")
        return bool(value)


@dataclass(frozen=True, kw_only=True)
class Choice(Option):
    among: Collection[str]

    def checked(self, value: Any) -> str:
        if not isinstance(value, str) or value not in self.among:
            raise ValueError(f"one of {listing(self.among, 20)}")
        return value


@dataclass(frozen=True, kw_only=True)
class Number(Option):
    """A finite number from `least` to `most`. Without a `least` it is above 0. `word` may stand in its place.

    If it is repeatable, it is several.
    """

    least: float | None = None
    most: float | None = None
    word: str | None = None
    endless: bool = False  # infinity is allowed too

    def checked(self, value: Any) -> float | str | tuple[float | str, ...]:
        if self.repeatable and isinstance(value, Iterable) and not isinstance(value, str):
            return tuple(map(self._one, value))
        return (self._one(value),) if self.repeatable else self._one(value)

    def _one(self, value: Any) -> float | str:
        if isinstance(value, str) and value.lower() == self.word:
            return value.lower()
        if self.endless and value == math.inf:
            return math.inf
        if _is_within(value, self.least, self.most) and (self.least is not None or value > 0):
            return value if isinstance(value, int) else float(value)
        raise ValueError(f"a number {_bounds(self.least, self.most)}" + (f", or {self.word}" if self.word else ""))


@dataclass(frozen=True, kw_only=True)
class Count(Option):
    """A whole number from `least` to `most`, or several if it is repeatable."""

    least: int | None = 1
    most: int | None = None

    def checked(self, value: Any) -> int | tuple[int, ...]:
        if self.repeatable and isinstance(value, Iterable):
            return tuple(map(self._one, value))
        return (self._one(value),) if self.repeatable else self._one(value)

    def _one(self, value: Any) -> int:
        if _is_within(value, self.least, self.most) and value == int(value):
            return int(value)
        raise ValueError("a whole number" + ("" if self.least is None else f" {_bounds(self.least, self.most)}"))


def _is_within(value: Any, least: float | None, most: float | None) -> bool:
    """Whether it is a finite number within these bounds."""
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    return abs(number) < math.inf and (least is None or number >= least) and (most is None or number <= most)


def _bounds(least: float | None, most: float | None) -> str:
    if least is None:
        return "above 0" if most is None else f"above 0, up to {most:,}"
    return f"of {least:,} or more" if most is None else f"from {least:,} to {most:,}"


class Options:
    """The base of a dataclass of options, which checks each value as it is made."""

    def __post_init__(self) -> None:
        for each, option in declared(type(self)):
            if (value := getattr(self, each.name)) is not None or each.default is MISSING:
                object.__setattr__(self, each.name, check(option.flag(each.name), option, value))


def declared(kind: Any) -> list[tuple[Field, Option]]:
    """The fields of a dataclass that are options, each with its declaration."""
    return [(each, option) for each in fields(kind) for option in getattr(each.type, "__metadata__", ())]


def like(kind: type, name: str, **changes: Any) -> Option:
    """Another dataclass's option, for a field whose None stands for the default there."""
    each, option = next(pair for pair in declared(kind) if pair[0].name == name)
    return replace(replace(option, unset=each.default), **changes)


def check(name: str, option: Option, value: Any) -> Any:
    """The value in its plain form, or an OptionError that calls the option `name`."""
    try:
        return option.checked(value)
    except ValueError as allowed:
        raise OptionError(f"{name} cannot be {value!r}. It must be {allowed}.") from None


def require_known(given: Iterable[str], known: Collection[str], owner: str, noun: str = "option") -> None:
    """Refuse a misspelt name, and suggest the right one."""
    if unknown := [name for name in given if name not in known]:
        near = get_close_matches(unknown[0], list(known), 1)
        hint = f"Is it `{near[0]}`?" if near else f"It takes: {listing(known, 40)}."
        raise OptionError(f"{owner} has no {noun} `{unknown[0]}`. {hint}")


def plain_errors(method: Callable[P, Result]) -> Callable[P, Result]:
    """Make a method refuse a misspelt, missing or surplus argument with an OptionError, in plain words."""
    signature = inspect.signature(method)

    @wraps(method)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Result:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            require_known(keywords, list(signature.parameters)[1:], f"`{method.__name__}`")
            raise OptionError(f"`{method.__name__}` cannot be called so: {error}.") from None
        return method(*arguments, **keywords)

    return call


def takes(
    kind: Callable[P, Declared],
) -> Callable[[Callable[[Handle, Declared], Result]], Callable[Concatenate[Handle, P], Result]]:
    """Turn `function(store, options)` into a function whose arguments are the fields of `kind`. None leaves one out."""

    def decorate(function: Callable[[Handle, Declared], Result]) -> Callable[Concatenate[Handle, P], Result]:
        own, parameters = inspect.signature(function), inspect.signature(kind).parameters
        required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}

        @wraps(function)
        def call(handle: Handle, /, *arguments: Any, **keywords: Any) -> Result:
            given = {name: value for name, value in keywords.items() if value is not None or name in required}
            return function(handle, kind(*arguments, **given))

        # For `help()`: the required keywords first, and each annotation without its declaration.
        shown = sorted(parameters.values(), key=lambda parameter: (parameter.kind, parameter.name not in required))
        shown = [parameter.replace(annotation=_without_declaration(parameter.annotation)) for parameter in shown]
        vars(call)["__signature__"] = own.replace(parameters=[next(iter(own.parameters.values())), *shown])
        return plain_errors(call)

    return decorate


def _without_declaration(annotation: Any) -> Any:
    return annotation.__origin__ if hasattr(annotation, "__metadata__") else annotation
