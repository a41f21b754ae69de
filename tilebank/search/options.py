"""The options of `similar`, `cluster` and `project`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tilebank.errors import UsageError
from tilebank.models.encoder import Encoder
from tilebank.names import FilePath, Names
from tilebank.options import Choice, Count, File, Flag, Option, Options, Text, Texts
from tilebank.store.options import MODELS, SOME_COHORTS, TILING, WHERE

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from PIL.Image import Image

    from tilebank.query.cohort import Cohorts

IMAGE = Option("The query: a picture of one tile, at the tiling's scale.", "FILE")
ENCODER = Option("What encodes --image, if the model's name is not an encoder's.", "ENCODER")


class Point(Option):
    """Two numbers, or the text `X,Y`."""

    def checked(self, value: str | Sequence[float]) -> tuple[float, float]:
        try:
            x, y = map(float, value.split(",") if isinstance(value, str) else value)
        except (TypeError, ValueError):
            raise ValueError("X,Y in µm, such as 512,1024") from None
        if not abs(x) + abs(y) < float("inf"):
            raise ValueError("two finite numbers")
        return x, y


@dataclass(frozen=True, kw_only=True)
class SimilarOptions(Options):
    model: Annotated[str, Text("The model whose vectors to compare.", "M")]
    slide: Annotated[str | None, Text("The query: this slide's mean vector, or its tile --at a point.", "ID")] = None
    at: Annotated["ArrayLike | None", Point("A point of the slide, in µm.", "X,Y")] = None
    image: Annotated["FilePath | ArrayLike | Image | None", IMAGE] = None
    vector: "ArrayLike | None" = None
    k: Annotated[int, Count("How many tiles to list.", flags="-k", most=100_000)] = 10
    cohort: Annotated["Cohorts | None", SOME_COHORTS] = None
    where: Annotated[str | None, WHERE] = None
    same_patient: Annotated[bool, Flag("Search the slide's own patient too.")] = False
    slide_cohort: Annotated[str | None, Text("The query slide's cohort, if several have that id.", "NAME")] = None
    tiling: Annotated[str | None, TILING] = None
    encoder: Annotated[str | Encoder | None, ENCODER] = None
    exact: Annotated[bool, Flag("Compare with every tile; neither build nor use an index.")] = False
    index: Annotated[bool, Flag("First index a large store, for this and later searches.")] = False
    sheet: Annotated[FilePath | None, File("Draw the tiles in this .png or .jpg file.", "FILE")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        queries = [query for query in (self.slide, self.image, self.vector) if query is not None]
        if len(queries) != 1 or (self.at is not None and self.slide is None):
            raise UsageError("Give one query: --slide (with --at X,Y for one of its tiles), --image, or a vector.")
        _require_picture(self.sheet)


CLUSTERS = 12
MAX_CLUSTERS = 200
CLUSTER_SHEET = File(
    "Draw each cluster's typical tiles in this .png or .jpg file.", "FILE", unset="clusters-COLUMN.png"
)


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(Options):
    model: Annotated[Names, MODELS]
    column: Annotated[str, Text("The tile column to write.", "NAME")]
    k: Annotated[int | None, Count("How many clusters.", flags="-k", least=2, most=MAX_CLUSTERS, unset=CLUSTERS)] = None
    cohort: Annotated["Cohorts | None", SOME_COHORTS] = None
    where: Annotated[str | None, WHERE] = None
    tiling: Annotated[str | None, TILING] = None
    seed: Annotated[int | None, Count("The seed of the sample and the starts.", least=0, most=2**31 - 1, unset=0)] = (
        None
    )
    refit: Annotated[bool, Flag("Find new centres, though the column has some. Its numbers change meaning.")] = False
    sheet: Annotated[FilePath | None, CLUSTER_SHEET] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_picture(self.sheet)


POINTS = 50_000
MAX_POINTS = 200_000


@dataclass(frozen=True, kw_only=True)
class ProjectOptions(Options):
    model: Annotated[Names, MODELS]
    per: Annotated[str, Choice("What a point is: a tile, or a slide's mean.", among=("tile", "slide"))] = "tile"
    cohort: Annotated["Cohorts | None", SOME_COHORTS] = None
    where: Annotated[str | None, WHERE] = None
    tiling: Annotated[str | None, TILING] = None
    size: Annotated[int, Count("The most points to draw.", most=MAX_POINTS)] = POINTS
    seed: Annotated[int, Count("The seed of the sample and the layout.", least=0, most=2**31 - 1)] = 0
    labels: Annotated[Names, Texts("Labels and tile columns to add.", "COLUMN")] = ()


def _require_picture(sheet: FilePath | None) -> None:
    if sheet and Path(sheet).suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UsageError(f"The contact sheet {sheet} must be a .png or .jpg file.")
