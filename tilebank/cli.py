"""The `tilebank` command. It imports only the module of `commands/` that holds the subcommand asked for."""

import atexit
import errno
import gc
import io
import logging
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from tilebank.errors import TilebankError, UsageError
from tilebank.parallel import ulimits
from tilebank.stopping import stoppable

COMMANDS = {
    "ingest": "ingest import labels annotate preview encoders",
    "query": "sql derive export similar cluster",
    "evaluate": "train predict heatmap probe benchmark report",
    "store": "status log tag diff restore remove reassign publish gc verify backup repair",
    "forget": "forget",
    "exchange": "share pull",
    "explore": "explore",
    "demo": "demo",
}
# As `--help` lists them.
JOBS = {
    "Look": "demo explore status preview",
    "Put data in": "ingest import labels annotate derive encoders",
    "Ask": "sql similar cluster export",
    "Learn": "train predict heatmap probe benchmark report",
    "Keep versions": "log tag diff restore remove reassign",
    "Share and erase": "share pull publish forget",
    "Keep the store sound": "verify backup repair gc",
}
MODULE_OF = {name: module for module, names in COMMANDS.items() for name in names.split()}
# These run no code but ours, and much of their time would go to starting and ending.
LIGHT = {"derive", "diff", "export", "forget", "gc", "labels", "log", "publish", "pull", "reassign", "remove"}
LIGHT |= {"annotate", "backup", "cluster", "repair", "restore", "share", "sql", "status", "tag", "verify"}
LEARNING = {"benchmark", "predict", "probe", "report", "train"}  # torch has many objects to search for cycles
SPILLING = {"explore", "similar", "sql"}  # their libraries write tiles to temporary files


class _WithoutPandas:
    """An import hook that hides pandas.

    Arrow imports pandas wherever it is installed, which takes longer than most queries.
    """

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


class Commands(click.Group):
    """The subcommands, which are imported when asked for, and whose errors are printed as one sentence."""

    def main(self, args: Any = None, *more: Any, **options: Any) -> Any:
        if args is None:  # the process's own command line
            _use_utf8()
        return super().main(args, *more, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULE_OF:
            return None
        module = import_module(f"tilebank.commands.{MODULE_OF[cmd_name]}")
        command: click.Command = getattr(module, "import_features" if cmd_name == "import" else cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, MODULE_OF))
        for job, names in JOBS.items():
            commands = {name: self.get_command(ctx, name) for name in names.split()}
            with formatter.section(job):
                formatter.write_dl(
                    [(name.ljust(width), c.get_short_help_str(200)) for name, c in commands.items() if c]
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            if _is_ours_alone():
                ulimits.prepare()
            with stoppable():
                return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(str(error)) from error
        except BaseException as error:  # a panic in Rust is no Exception
            if explanation := _explain(error):
                raise click.ClickException(explanation) from error
            raise


def _use_utf8() -> None:
    """Let accents through where the locale is ASCII, and pipe results as UTF-8 in every locale."""
    is_command = Path(sys.argv[0]).parts[-1:] == ("tilebank",) or sys.argv[0].endswith("tilebank/__main__.py")
    if is_command and sys.getfilesystemencoding() == "ascii" and "utf8" not in sys._xoptions:
        # Arguments and file names are decoded as Python starts, so it has to start again. Workers inherit the mode.
        os.execve(sys.executable, [sys.executable, "-Xutf8", *sys.orig_argv[1:]], {**os.environ, "PYTHONUTF8": "1"})
    for stream in sys.stdin, sys.stdout:
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.isatty():
        sys.stdout.reconfigure(errors="backslashreplace")


def _is_ours_alone() -> bool:
    """Whether the process is a command's, and no program's that has called it."""
    return "pyarrow" not in sys.modules


def _explain(error: BaseException) -> str | None:
    """The sentence to print for an error, or None for a bug, which keeps its traceback."""
    if isinstance(error, TilebankError):
        return str(error)
    if ulimits.is_out_of_memory(error):
        return ulimits.out_of_memory()
    if "S3 error" in str(error):  # from a table that Lance reads by itself
        from tilebank.store.io.outages import server_fault

        if fault := server_fault("", error):
            return str(fault)
    if not isinstance(error, OSError) or error.errno == errno.EPIPE:  # click ends quietly when `| head` closes the pipe
        return None
    # Libraries bury the system's own words in theirs.
    cause = os.strerror(error.errno) if error.errno else str(error)
    path = error.filename2 or error.filename
    return f"{f'{path}: ' if path else ''}{cause}. Check the path, its permissions and the free space."


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tilebank")
@click.pass_context
def main(context: click.Context) -> None:
    """Extract tile embeddings of whole-slide images once, then query, train on and share them."""
    log = logging.getLogger("tilebank")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    os.environ.setdefault("LANCE_LOG", "error")  # it warns of races that the ledger expects
    if context.invoked_subcommand in SPILLING and _is_ours_alone():
        from tilebank.output.files import own_temporary_folder

        context.with_resource(own_temporary_folder())
    if context.invoked_subcommand in LIGHT and _is_ours_alone():
        sys.meta_path.insert(0, _WithoutPandas)
    if context.invoked_subcommand in LIGHT | LEARNING and _is_ours_alone():
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
