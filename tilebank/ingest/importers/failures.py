"""Keeping one bad file from stopping the others."""

import lzma
import pickle
import struct
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl
import pyarrow as pa

from tilebank.errors import ConflictError, InputError

# What the libraries raise for a file that is cut short or holds something else.
_UNREADABLE = (
    *(OSError, EOFError, LookupError, ValueError, TypeError, RuntimeError, ArithmeticError, AttributeError),
    *(MemoryError, AssertionError, SystemError, pl.exceptions.PanicException),
    *(SyntaxError, tokenize.TokenError, struct.error, pickle.UnpicklingError),
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, pa.ArrowException, pl.exceptions.PolarsError),
)


@contextmanager
def recording_failure(failures: dict[str, str], label: str) -> Iterator[None]:
    """Note why a file fails, under `label`. A store that cannot be written stops the run."""
    try:
        yield
    except (InputError, ConflictError) as error:
        failures[label] = str(error)
    except _UNREADABLE as error:
        failures[label] = f"It is damaged, or not a feature file ({type(error).__name__}: {error}). Copy it again."
