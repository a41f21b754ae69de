from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given


@click.command("gc")
@takes.store
@takes.setting("--keep-days", "DAYS", "Keep the versions of this many days.", 14, type=click.FloatRange(0))
@takes.setting("--orphan-hours", "HOURS", "Keep uncommitted files this long.", 24, type=click.FloatRange(0))
@takes.flag("--dry-run", "Show the plan, and delete nothing.")
def command(store: str, **options: Any) -> None:
    """Free the space that no tag, recent version or running writer needs.

    \b
    $ tilebank gc study.bank --dry-run
    """
    click.echo(tilebank.open(store).gc(**given(options)))
