from typing import Any

import click

import tilebank
from tilebank.commands import _takes as takes
from tilebank.commands._running import confirm, given, print_csv


@click.command("share")
@takes.store
@takes.argument("destination", "DEST")
@takes.repeatable("--cohort", "NAME", "Only this cohort.")
@takes.repeatable("--model", "M", "Only this model.")
@takes.where
@takes.repeatable("--label labels", "COLUMN", "Send this label. None goes unless named.")
@takes.flag("--no-labels", "Take every label out of an earlier share.")
@takes.text("--pseudonym-key", "FILE", "Replace ids with pseudonyms under this key, made if missing.")
@takes.flag("--list-ids", "Print each slide's ids here and in the share, as CSV.")
@takes.flag("--dry-run", "List what would leave, and send nothing.")
@takes.flag("--yes", "Do not ask before widening an earlier share.")
def command(
    store: str, destination: str, list_ids: bool | None, no_labels: bool | None, yes: bool | None, **options: Any
) -> None:
    """Write a self-contained store of a selection, or update an earlier share.

    In an update, an option that is left out keeps its earlier value.

    \b
    $ tilebank share study.bank partner.bank --cohort tcga --model uni --label msi
    """
    if no_labels and options["labels"]:
        raise click.UsageError("Give --label or --no-labels, not both.")
    if no_labels:
        options["labels"] = []
    shared = tilebank.open(store).share(
        destination, **given(options), confirm=lambda plan: yes or confirm(plan, "Send this too?", "Nothing was added.")
    )
    click.echo(shared, err=bool(list_ids))
    if list_ids:
        print_csv(shared.ids)
