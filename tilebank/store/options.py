"""The options of the commands that look after a store, and those that many commands share."""

from dataclasses import dataclass
from typing import Annotated

from tilebank.names import Names, Selected
from tilebank.options import Flag, Number, Option, Options, Text, Texts

WHERE = Text("Only the patients, slides and tiles that meet this condition.", "SQL")
TILING = Text("The tiling, if more than one fits.", "NAME")
MODELS = Texts("A model, or a concatenation: conch+virchow2.", "M")
SOME_COHORTS = Option("Only this cohort, or these: luad+lusc.", "NAME")


@dataclass(frozen=True, kw_only=True)
class GcOptions(Options):
    keep_days: Annotated[float, Number("Keep the versions of this many days.", "DAYS", least=0, endless=True)] = 14
    orphan_hours: Annotated[float, Number("Keep uncommitted files this long.", "HOURS", least=0, endless=True)] = 24
    dry_run: Annotated[bool, Flag("Show the plan, and delete nothing.")] = False


@dataclass(frozen=True, kw_only=True)
class RemoveOptions(Options):
    cohort: Annotated[str | Selected | None, Option("Only in this cohort.", "NAME")] = None
    slides: Annotated[Names, Texts("A slide of --cohort.", "ID", flags="--slide", repeatable=True)] = ()
    model: Annotated[str | None, Text("This model's vectors, of the slides named or of all.", "M")] = None
    label: Annotated[str | None, Text("This label.", "COLUMN")] = None
