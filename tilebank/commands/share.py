from typing import Any

import click

import tilebank
from tilebank.commands._options import (
    argument,
    flag,
    given,
    option,
    print_csv,
    repeatable,
    store_argument,
    where_option,
)


@click.command("share")
@store_argument
@argument("destination", "DEST")
@repeatable("--cohort", "NAME", "Only this cohort.")
@repeatable("--model", "M", "Only this model.")
@where_option
@repeatable("--label labels", "COLUMN", "Send this label. None goes unless named.")
@option("--pseudonym-key", "FILE", "Replace ids with pseudonyms under this key, made if missing.")
@flag("--list-ids", "Print each slide's ids here and in the share, as CSV.")
@flag("--dry-run", "List what would leave, and send nothing.")
def command(store: str, destination: str, list_ids: bool | None, **options: Any) -> None:
    """Write a self-contained store of a selection, or update an earlier share.

    \b
    $ tilebank share study.bank partner.bank --cohort tcga --model uni --label msi
    """
    shared = tilebank.open(store).share(destination, **given(options))
    click.echo(shared, err=bool(list_ids))
    if list_ids:
        print_csv(shared.ids)
