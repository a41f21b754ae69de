from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import given, print_csv


@click.command("share")
@takes.store
@takes.argument("destination", "DEST")
@takes.repeatable("--cohort", "NAME", "Only this cohort.")
@takes.repeatable("--model", "M", "Only this model.")
@takes.where
@takes.repeatable("--label labels", "COLUMN", "Send this label. None goes unless named.")
@takes.text("--pseudonym-key", "FILE", "Replace ids with pseudonyms under this key, made if missing.")
@takes.flag("--list-ids", "Print each slide's ids here and in the share, as CSV.")
@takes.flag("--dry-run", "List what would leave, and send nothing.")
def command(store: str, destination: str, list_ids: bool | None, **options: Any) -> None:
    """Write a self-contained store of a selection, or update an earlier share.

    \b
    $ tilebank share study.bank partner.bank --cohort tcga --model uni --label msi
    """
    shared = tilebank.open(store).share(destination, **given(options))
    click.echo(shared, err=bool(list_ids))
    if list_ids:
        print_csv(shared.ids)
