"""Library functions as methods of `Store`: typed for editors, but imported only when they are first used."""

from collections.abc import Callable
from functools import cached_property, wraps
from pkgutil import resolve_name
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from tilebank.options import plain_errors
from tilebank.store.bank import Bank

P = ParamSpec("P")
Result = TypeVar("Result")


class DottedName:
    """Stands for a package that is not imported: `DottedName("a").b.c` only remembers `a.b.c`."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __getattr__(self, name: str) -> "DottedName":
        if name.startswith("_"):
            raise AttributeError(name)
        return DottedName(f"{self._text}.{name}")

    def __str__(self) -> str:
        return self._text


class HasBank(Protocol):
    bank: Bank


class Method(Generic[P, Result]):
    """A method that calls a library function with the open store as its first argument.

    The handle first catches up with erasures, which reads the ledger, unless the method must work `on_damaged` ones.
    """

    def __init__(self, function: Callable[Concatenate[Bank, P], Result], *, on_damaged: bool = False) -> None:
        self._name, self._on_damaged = str(function), on_damaged

    @cached_property
    def _function(self) -> Callable[..., Result]:
        module, _, name = self._name.rpartition(".")
        function = resolve_name(f"{module}:{name}")

        @plain_errors
        @wraps(function)
        def method(bank: Bank, *arguments: Any, **keywords: Any) -> Result:
            if not self._on_damaged:
                bank.current()
            return function(bank, *arguments, **keywords)

        return method

    @overload
    def __get__(self, store: None, owner: type) -> Callable[Concatenate[Bank, P], Result]: ...
    @overload
    def __get__(self, store: HasBank, owner: type) -> Callable[P, Result]: ...
    def __get__(self, store: HasBank | None, owner: type) -> Callable[..., Result]:
        return self._function if store is None else MethodType(self._function, store.bank)
