"""The commands that show, correct and look after a store."""

import json
from functools import partial
from typing import Any

import click

import tilebank
from tilebank.commands.parameters import JSON, STORE, argument, given, option, options_of
from tilebank.commands.running import confirm, print_table
from tilebank.options import File, Flag, Text, Texts
from tilebank.store.options import GcOptions, RemoveOptions

YES = option("yes", Flag("Do not ask."))


@click.command()
@STORE
@JSON
def status(store: str, as_json: bool | None) -> None:
    """Show what a store holds, and which slides failed and why.

    \b
    $ tilebank status study.bank
    """
    status = tilebank.open(store).status()
    click.echo(json.dumps(vars(status), indent=2) if as_json else status)


@click.command()
@STORE
def log(store: str) -> None:
    """List the commands that changed a store, newest first.

    \b
    $ tilebank log study.bank
    """
    print_table(tilebank.open(store).log())


@click.command()
@STORE
@argument("name", "NAME")
@option("delete", Flag("Delete the tag."))
def tag(store: str, name: str, delete: bool | None) -> None:
    """Name the current version, so that STORE@NAME opens it and gc keeps it.

    \b
    $ tilebank tag study.bank paper
    """
    version = tilebank.open(store).tag(name, delete=bool(delete))
    click.echo(f"Deleted the tag {name}." if delete else f"Tagged version {version} as {name}.", err=True)


@click.command()
@STORE
@argument("before", "REF")
@argument("after", "[REF]", required=False)
def diff(store: str, before: str, after: str | None) -> None:
    """List the slides, models and label values that differ between two tags or versions, or since one.

    \b
    $ tilebank diff study.bank paper 42
    """
    print_table(tilebank.open(store).diff(before, after))


@click.command()
@STORE
@argument("ref", "REF")
def restore(store: str, ref: str) -> None:
    """Make a new version equal to an old one.

    \b
    $ tilebank restore study.bank paper
    """
    click.echo(f"Version {tilebank.open(store).restore(ref)} equals {ref}.", err=True)


@click.command()
@STORE
@options_of(RemoveOptions)
def remove(store: str, **options: Any) -> None:
    """Take slides, a model or a label out of the next version. To erase a patient, use forget.

    \b
    $ tilebank remove study.bank --cohort tcga --slide S1
    """
    click.echo(f"Removed in version {tilebank.open(store).remove(**given(options))}. Older versions keep it.", err=True)


@click.command()
@STORE
@option("cohort", Text("The slide's cohort.", "NAME"), required=True)
@option("slides", Texts("The slide to correct.", "ID", flags="--slide", repeatable=True), required=True)
@option("patient", Text("The patient whom it belongs to.", "ID"), required=True)
def reassign(store: str, cohort: str, slides: tuple[str, ...], patient: str) -> None:
    """Correct the patient of a slide. No vectors are rewritten.

    \b
    $ tilebank reassign study.bank --cohort tcga --slide S1 --patient P2
    """
    version = tilebank.open(store).reassign(cohort=cohort, patients=dict.fromkeys(slides, patient))
    for slide in slides:
        click.echo(f"From version {version}, slide {slide} belongs to patient {patient}.", err=True)


@click.command()
@STORE
def publish(store: str) -> None:
    """Bring the table that plain lancedb opens up to date.

    \b
    $ tilebank publish study.bank
    """
    click.echo(f"Published `tiles` with {tilebank.open(store).publish().count_rows():,} rows.", err=True)


@click.command()
@STORE
@options_of(GcOptions)
def gc(store: str, **options: Any) -> None:
    """Free the space that no tag, recent version or running writer needs.

    \b
    $ tilebank gc study.bank --dry-run
    """
    click.echo(tilebank.open(store).gc(**given(options)))


@click.command()
@STORE
@option("quick", Flag("Check sizes only."))
def verify(store: str, **options: Any) -> None:
    """Check every file against its recorded hash and shape, and list the damaged ones.

    \b
    $ tilebank verify study.bank
    """
    result = tilebank.open(store).verify(**given(options))
    if len(result.damage):
        print_table(result.damage)
    if not result.ok:
        raise click.ClickException(str(result))
    click.echo(result, err=True)


@click.command()
@STORE
@argument("destination", "DEST")
def backup(store: str, destination: str) -> None:
    """Copy the whole store, with its history, tags and erasures, or update an earlier backup.

    \b
    $ tilebank backup study.bank /mnt/backups/study.bank
    """
    click.echo(tilebank.open(store).backup(destination))


@click.command()
@STORE
@option("backup", File("Take damaged and missing files from this backup or copy.", "BACKUP", flags="--from"))
@YES
def repair(store: str, backup: str | None, yes: bool | None) -> None:
    """Get a damaged store back to one that verifies, after showing what is saved and what is lost.

    \b
    $ tilebank repair study.bank --from /mnt/backups/study.bank
    """
    ask = partial(confirm, question="Repair?", refusal="Nothing was changed.")
    click.echo(tilebank.repair(store, backup=backup, confirm=lambda plan: yes or ask(plan)))
