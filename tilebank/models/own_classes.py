"""From what a user names as an aggregator to their class. Nothing else is ever imported for a run."""

import ast
import importlib
import inspect
import re
import sys
import textwrap
import traceback
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

import xxhash

from tilebank.errors import InputError

ENTRY_POINTS = "tilebank.aggregators"
REFERENCE = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")  # MODULE:CLASS


def plugins() -> dict[str, str]:
    """The installed aggregators' names, each with its MODULE:CLASS."""
    return {entry.name: f"{entry.module}:{entry.attr}" for entry in entry_points(group=ENTRY_POINTS)}


def name_of(named: str | type) -> str:
    return named if isinstance(named, str) else f"{named.__module__}:{named.__qualname__.replace('<locals>.', '')}"


def load(named: str | type) -> type:
    """The class itself, that of a plug-in, or that of MODULE:CLASS. The module may lie in the working folder."""
    from torch import nn

    found: object = named
    if isinstance(named, str):
        module, _, attributes = plugins().get(named, named).partition(":")
        if named not in plugins() and (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)  # last, so that it hides nothing installed
        try:
            importlib.invalidate_caches()
            found = importlib.import_module(module)
            for attribute in attributes.split("."):
                found = getattr(found, attribute)
        except Exception as error:
            raise InputError(
                f"Cannot load the aggregator {named}: {failure_in_words(error)} "
                "Its module must be installed, or lie in the working folder."
            ) from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"The aggregator {name_of(named)} must be a class that derives from torch.nn.Module.")
    return found


def installed(name: str) -> type:
    """The class that a run folder names, if the user has installed it as a plug-in."""
    if known := [plugin for plugin, reference in plugins().items() if name in (plugin, reference)]:
        return load(known[0])
    raise InputError(
        f"The run's aggregator is {name}, and nothing that only a run folder names is imported. If you trust it, "
        f"give --aggregator {name if REFERENCE.fullmatch(name) else 'MODULE:CLASS'}, or install its plug-in."
    )


def code_hash(own_class: type) -> str:
    """A hash of the class's statements and those of its parents. Comments, layout and torch's classes do not count."""
    statements = []
    for each in own_class.__mro__:
        if each.__module__.partition(".")[0] not in ("torch", "builtins"):
            with suppress(OSError, TypeError, SyntaxError):  # typed at a prompt
                statements.append(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(each)))))
    return xxhash.xxh3_64_hexdigest("\n".join(statements).encode())[:12]


def failure_in_words(error: Exception) -> str:
    """An error of a user's code, with the last line outside torch and tilebank that it passed."""
    libraries = ("torch", "tilebank", "importlib", "contextlib")
    own = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in libraries
    ]
    return f"{type(error).__name__}: {str(error).rstrip('.')}{''.join(own[-1:])}."
