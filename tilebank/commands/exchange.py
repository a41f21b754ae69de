"""The commands that move slides between stores."""

from typing import Any

import click

import tilebank
from tilebank.commands.parameters import STORE, argument, given, option, options_of, parse_renames
from tilebank.commands.running import confirm, confirm_erasure, open_or_start, print_table
from tilebank.exchange.options import PullOptions, ShareOptions
from tilebank.options import Flag, Texts

RENAME = Texts("Rename a cohort, model, tiling or label.", "OLD=NEW", repeatable=True)


@click.command()
@STORE
@argument("destination", "DEST")
@options_of(ShareOptions)
@option("no_labels", Flag("Take every label out of an earlier share."))
@option("list_ids", Flag("Print each slide's ids here and in the share, as CSV."))
@option("yes", Flag("Do not ask before widening an earlier share."))
def share(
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
        print_table(shared.ids)


@click.command()
@STORE
@argument("source", "SOURCE")
@options_of(PullOptions)
@option("rename", RENAME, callback=parse_renames)
@option("yes", Flag("Do not ask before erasing patients whom the source has withdrawn."))
def pull(store: str, source: str, yes: bool | None, **options: Any) -> None:
    """Copy what STORE lacks from a share or another store, checking every file.

    \b
    $ tilebank pull study.bank /mnt/partner.bank --rename crc=partner_crc
    """
    pulled = open_or_start(store).pull(source, **given(options), confirm=lambda plan: yes or confirm_erasure(plan))
    click.echo(pulled.summary)
