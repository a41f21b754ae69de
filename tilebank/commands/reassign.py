import click

import tilebank
from tilebank.commands import _takes as takes


@click.command("reassign")
@takes.store
@takes.cohort("The slide's cohort.", required=True)
@takes.repeatable("--slide slides", "ID", "The slide to correct.", required=True)
@takes.text("--patient", "ID", "The patient whom it belongs to.", required=True)
def command(store: str, cohort: str, slides: tuple[str, ...], patient: str) -> None:
    """Correct the patient of a slide. No vectors are rewritten.

    \b
    $ tilebank reassign study.bank --cohort tcga --slide S1 --patient P2
    """
    version = tilebank.open(store).reassign(cohort=cohort, patients=dict.fromkeys(slides, patient))
    for slide in slides:
        click.echo(f"From version {version}, slide {slide} belongs to patient {patient}.", err=True)
