from typing import Any

import click

from tilebank.commands import _takes as takes
from tilebank.commands._running import confirm_erasure, given, open_or_start


def parse_renames(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = [value.rpartition("=") for value in values]
    if not all(old and new for old, _, new in pairs):
        raise click.BadParameter("Write it as OLD=NEW.")
    return {old: new for old, _, new in pairs}


@click.command("pull")
@takes.store
@takes.argument("source", "SOURCE")
@takes.repeatable("--cohort", "NAME", "Only this cohort.")
@takes.repeatable("--model", "M", "Only this model.")
@takes.repeatable("--rename", "OLD=NEW", "Rename a cohort, model, tiling or label.", callback=parse_renames)
@takes.choice(
    "--on-clash", "refuse keep replace", "Where the stores' vectors, or two copies' labels, differ.", "refuse"
)
@takes.flag("--yes", "Do not ask before erasing patients whom the source has withdrawn.")
def command(store: str, source: str, yes: bool | None, **options: Any) -> None:
    """Copy what STORE lacks from a share or another store, checking every file.

    \b
    $ tilebank pull study.bank /mnt/partner.bank --rename crc=partner_crc
    """
    pulled = open_or_start(store).pull(source, **given(options), confirm=lambda plan: yes or confirm_erasure(plan))
    click.echo(pulled.summary)
