"""The options of `export`."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from tilebank.errors import UsageError
from tilebank.names import FilePath, Names
from tilebank.options import Choice, Count, Flag, Number, Options, Texts
from tilebank.store.options import MODELS, SOME_COHORTS, TILING, WHERE

if TYPE_CHECKING:
    from tilebank.query.cohort import Cohorts

LABELS = Texts("Write this label. None is written unless named.", "COLUMN", flags="--label", repeatable=True)


@dataclass(frozen=True)
class ExportOptions(Options):
    folder: FilePath
    _: KW_ONLY
    model: Annotated[Names, MODELS]
    format: Annotated[str, Choice("For whom.", among=("stamp", "trident", "clam", "parquet"))]
    cohort: Annotated["Cohorts | None", SOME_COHORTS] = None
    where: Annotated[str | None, WHERE] = None
    patients: Annotated[int | None, Count("A subsample of this many patients.")] = None
    stratify: Annotated[Names | None, Texts("The label whose class ratio the subsample keeps.", "COLUMN")] = None
    seed: Annotated[int, Count("The subsample's seed.", least=None)] = 0
    labels: Annotated[Names | None, LABELS] = None
    tiling: Annotated[str | None, TILING] = None
    shared_tiles: Annotated[bool, Flag("Where the models' grids differ, keep the tiles that all have.")] = False
    mpp: Annotated[float | None, Number("µm per level-0 pixel, for slides stored without it.")] = None
    tile_um: Annotated[float | None, Number("A tile's edge in µm, for slides stored without it.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stratify and self.patients is None:
            raise UsageError("--stratify is for a subsample. Give its size with --patients.")
