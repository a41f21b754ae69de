"""`explore`: check what was asked for, and serve the store."""

from collections.abc import Iterable
from importlib.util import find_spec

from tilebank.errors import InputError
from tilebank.evaluate.runs.training_run import Run
from tilebank.explore.options import ExploreOptions
from tilebank.explore.state import Explorer
from tilebank.options import takes
from tilebank.output.progress import log
from tilebank.store.bank import Bank


@takes(ExploreOptions)
def explore(bank: Bank, options: ExploreOptions) -> None:
    """Serve the store to a browser on this machine, until Ctrl-C. Prints the address, which holds a secret token."""
    if not find_spec("nicegui"):
        raise InputError("The explorer needs NiceGUI. Install it with: pip install 'tilebank[explore]'")
    if options.edit:
        bank.require_writable()
    named = options.run if isinstance(options.run, Iterable) and not isinstance(options.run, str) else [options.run]
    runs = [Run.open(run) for run in named]
    from tilebank.explore.server import serve

    # With a handle of its own, so that the caller's keeps its version.
    serve(Explorer(Bank(bank.location), runs, options.edit, options.aggregator), options.port or 0, _announce)


def _announce(address: str) -> None:
    print(address, flush=True)
    log.info("Open this address in a browser. Whoever has it, and can reach the port, sees the store. Ctrl-C stops.")
