"""The options of `share` and `pull`."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from tilebank.names import FilePath, Names, Selected
from tilebank.options import Choice, File, Flag, Option, Options, Texts
from tilebank.store.options import WHERE

if TYPE_CHECKING:
    from tilebank.query.cohort import Cohorts

COHORTS = Option("Only this cohort.", "NAME", repeatable=True)
MODELS = Texts("Only this model.", "M", repeatable=True)
LABELS = Texts("Send this label. None goes unless named.", "COLUMN", flags="--label", repeatable=True)
KEY = File("Replace ids with pseudonyms under this key, made if missing.", "FILE")
ON_CLASH = Choice("Where the stores' vectors, or two copies' labels, differ.", among=("refuse", "keep", "replace"))


def decline(plan: object) -> bool:
    """Refuse any plan. This is the default for `confirm`."""
    return False


@dataclass(frozen=True)
class ShareOptions(Options):
    destination: FilePath
    _: KW_ONLY
    cohort: Annotated["Cohorts | None", COHORTS] = None
    model: Annotated[Names | None, MODELS] = None
    where: Annotated[str | None, WHERE] = None
    labels: Annotated[Names | None, LABELS] = None
    pseudonym_key: Annotated[FilePath | None, KEY] = None
    dry_run: Annotated[bool, Flag("List what would leave, and send nothing.")] = False
    confirm: Callable[[Any], bool] = decline


@dataclass(frozen=True)
class PullOptions(Options):
    source: FilePath
    _: KW_ONLY
    cohort: Annotated[Names | Selected | None, COHORTS] = None
    model: Annotated[Names | None, MODELS] = None
    rename: Mapping[str, str] | None = None
    on_clash: Annotated[str, ON_CLASH] = "refuse"
    confirm: Callable[[Any], bool] = decline
