"""`explore`, which serves a store to a browser."""

from typing import Any

import click

import tilebank
from tilebank.commands.parameters import STORE, given, options_of
from tilebank.explore.options import ExploreOptions
from tilebank.stopping import GRACE_SECONDS, winding_down


@click.command()
@STORE
@options_of(ExploreOptions)
def explore(store: str, **options: Any) -> None:
    """See the slides and their embeddings in a browser.

    It prints its address, which holds a secret token, and serves this machine alone until Ctrl-C.

    \b
    $ tilebank explore study.bank --run runs/msi --port 8765
    """
    opened = tilebank.open(store)
    with winding_down(GRACE_SECONDS):
        opened.explore(**given(options))
