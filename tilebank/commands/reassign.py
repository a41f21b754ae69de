import click

import tilebank
from tilebank.commands._options import cohort_option, option, repeatable, store_argument


@click.command("reassign")
@store_argument
@cohort_option("The slide's cohort.", required=True)
@repeatable("--slide slides", "ID", "The slide to correct.", required=True)
@option("--patient", "ID", "The patient whom it belongs to.", required=True)
def command(store: str, cohort: str, slides: tuple[str, ...], patient: str) -> None:
    """Correct the patient of a slide. No vectors are rewritten.

    \b
    $ tilebank reassign study.bank --cohort tcga --slide S1 --patient P2
    """
    version = tilebank.open(store).reassign(cohort=cohort, patients=dict.fromkeys(slides, patient))
    for slide in slides:
        click.echo(f"From version {version}, slide {slide} belongs to patient {patient}.", err=True)
