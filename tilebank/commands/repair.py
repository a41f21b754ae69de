from functools import partial

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import confirm


@click.command("repair")
@takes.store
@takes.text("--from backup", "BACKUP", "Take damaged and missing files from this backup or copy.")
@takes.flag("--yes", "Do not ask.")
def command(store: str, backup: str | None, yes: bool | None) -> None:
    """Get a damaged store back to one that verifies, after showing what is saved and what is lost.

    \b
    $ tilebank repair study.bank --from /mnt/backups/study.bank
    """
    ask = partial(confirm, question="Repair?", refusal="Nothing was changed.")
    click.echo(tilebank.repair(store, backup=backup, confirm=lambda plan: yes or ask(plan)))
