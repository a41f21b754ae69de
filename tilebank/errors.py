"""Errors that users can act on. The CLI prints these as one sentence; bugs keep their traceback."""

from collections.abc import Iterable


class TilebankError(Exception):
    """The base of every error that a user can act on. Its message names the cause and the next step."""


class StoreError(TilebankError):
    """A store cannot be opened or written."""


class ConflictError(StoreError):
    """A write contradicts what the store holds."""


class ForgottenError(ConflictError):
    """A write would bring back a forgotten patient."""

    @classmethod
    def of(cls, cohort: str, name: str) -> "ForgottenError":
        return cls(
            f"{name} of cohort {cohort} belongs to a forgotten patient. "
            "If they have consented again, run `tilebank forget` with --lift first."
        )


class MissingDataError(StoreError):
    """A data file was erased, collected or cut short."""


class LedgerError(StoreError):
    """The ledger is damaged, lacks its newest versions, or is not the one that this handle read."""


class UnreachableError(StoreError):
    """A store's server does not answer, or refuses the credentials. That says nothing about the store itself."""


class InputError(TilebankError):
    """A file, array or option cannot be used as given."""


class UsageError(InputError):
    """An option's value could never be right, whatever the store and the files hold. A command exits with 2."""


class OptionError(UsageError, TypeError):
    """An option is misspelt, is missing, or has a value of the wrong kind or past its limits."""


class SlideError(InputError):
    """One slide cannot be read or tiled."""


class EncoderError(TilebankError):
    """An encoder cannot be found, loaded or run."""


class QueryError(TilebankError):
    """A selection or SQL query cannot be answered as asked."""


def listing(items: Iterable[object], most: int = 5) -> str:
    """Join names for a message: `a, b, c and 12 more`."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest or "none"


def count(number: int, noun: str) -> str:
    """A number with its noun, for a message: `1 slide`, `1,200 slides`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
