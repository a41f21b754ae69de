"""The options of `ingest`, `import`, `labels`, `annotate` and `preview`."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

from tilebank.dates import ORDERS
from tilebank.ingest.tiling import GIVEN_MPP, Tiling
from tilebank.models.encoder import PRECISIONS, Encoder, SlideEncoder
from tilebank.names import FilePath, Frame, Names, Paths, Selected
from tilebank.options import Choice, Count, File, Flag, Number, Option, Options, Text, Texts, like
from tilebank.parallel.options import MAX_WORKERS, RAY, SHARD
from tilebank.store.options import TILING

if TYPE_CHECKING:
    from tilebank.query.cohort import Cohorts

Table = FilePath | Frame
AnyEncoder = str | Encoder | SlideEncoder

NATIVE = "native"
SPOT_UM = 112
INTO_COHORT = Option("The cohort to add the slides to.", "NAME")
SLIDE_TABLE = Option("Each slide's patient, and optionally its mpp.", "FILE")
ENCODERS = Option("An encoder.", "M", flags="--model", repeatable=True)
DEVICE = Text("cpu, mps, cuda or cuda:N.", "NAME", unset="every GPU, or else the CPU")
COMPILE = Flag("Use torch.compile.", flags="--compile/--no-compile", unset="for long jobs")
MPP = Number("µm per level-0 pixel, in place of what the headers state.", least=GIVEN_MPP[0], most=GIVEN_MPP[1])
TILE_PX = like(Tiling, "tile_px", unset=f"{Tiling.tile_px}, or more for an encoder that takes more")
TILE_UM = like(
    Tiling, "tile_um", help="A tile's edge in µm, or each encoder's makers' tile.", metavar="X|native", word=NATIVE
)


@dataclass(frozen=True, kw_only=True)
class EncodingOptions(Options):
    """What slides, patches and spots have in common."""

    cohort: Annotated[str | Selected, INTO_COHORT]
    models: Annotated[AnyEncoder | Iterable[AnyEncoder], ENCODERS]
    mean_token: Annotated[bool, Flag("Also store a ViT's mean patch token, as M_mean.")] = False
    mpp: Annotated[float | None, MPP] = None
    tile_px: Annotated[int | None, TILE_PX] = None
    device: Annotated[str | None, DEVICE] = None
    precision: Annotated[str | None, Choice("The type to compute in.", among=PRECISIONS)] = None
    batch_size: Annotated[int | None, Count("Tiles in a forward pass.", most=4096)] = None
    compile: Annotated[bool | None, COMPILE] = None

    @property
    def of_runner(self) -> dict[str, Any]:
        """Those that say how the encoders run."""
        return {name: getattr(self, name) for name in ("mean_token", "device", "precision", "batch_size", "compile")}

    @property
    def of_tiling(self) -> dict[str, Any]:
        """Those that say how slides are tiled, as far as they are given."""
        given = {each.name: getattr(self, each.name, None) for each in fields(Tiling)}
        return {name: value for name, value in given.items() if value is not None}


REGION = "region"
WITHIN = File("Only the tiles within these outlines: files, or a column that annotate wrote.", "PATH|COLUMN")
WITHIN_CLASS = Texts("Only this class of them.", "NAME", flags="--within-class", repeatable=True)
DRY_RUN = Flag("Check the headers and weights, estimate tiles, disk and time, and write nothing.")
READERS = Count("Processes that decode, for each worker.", most=256, unset="one for each core")
WORKERS = Count("Processes that encode.", most=MAX_WORKERS, unset="one for each GPU")
TIMEOUT = Number("Fail a slide whose reader is silent for this long.", "SECONDS", least=0.1, most=1_000_000)
STORED_TILING = Text("Encode the tiles that are stored under this tiling. PATH is then optional.", "NAME")
CHOSEN = Text("With --tiling: only the tiles, slides or patients that meet this condition.", "SQL")
SETTLE = Number("A file that is still for this long has arrived.", "SECONDS", least=0, most=1_000_000)


@dataclass(frozen=True)
class SlideOptions(EncodingOptions):
    paths: Paths = ()
    _: KW_ONLY
    slide_table: Annotated[Table | None, SLIDE_TABLE] = None
    dry_run: Annotated[bool, DRY_RUN] = False
    replace: Annotated[bool, Flag("Store a slide anew if its file, mpp or patient has changed.")] = False
    tiling: Annotated[str | None, STORED_TILING] = None
    where: Annotated[str | None, CHOSEN] = None
    tile_um: Annotated[float | str | None, TILE_UM] = None
    background: Annotated[str | None, like(Tiling, "background")] = None
    overlap: Annotated[float | None, like(Tiling, "overlap")] = None
    max_tiles: Annotated[int | None, like(Tiling, "max_tiles")] = None
    seed: Annotated[int | None, like(Tiling, "seed")] = None
    colour: Annotated[str | None, like(Tiling, "colour")] = None
    within: Annotated[FilePath | None, WITHIN] = None
    within_classes: Annotated[Names, WITHIN_CLASS] = ()
    within_column: Annotated[str | None, Text("The tile column for those files.", "NAME", unset=REGION)] = None
    readers: Annotated[int | None, READERS] = None
    workers: Annotated[int | None, WORKERS] = None
    timeout: Annotated[float, TIMEOUT] = 600
    shard: Annotated[str | None, SHARD] = None
    ray: Annotated[str | None, RAY] = None
    watch: Annotated[bool, Flag("Keep running, and ingest slides as they arrive.")] = False
    settle: Annotated[float, SETTLE] = 5


TILE_TABLE = Option("With --patches: each one's path, patient, split and labels.", "FILE")
PATTERN = Text("With --patches: named groups read labels from each one's path.", "REGEX")


@dataclass(frozen=True)
class PatchOptions(EncodingOptions):
    paths: Paths
    _: KW_ONLY
    tile_table: Annotated[Table | None, TILE_TABLE] = None
    pattern: Annotated[str | None, PATTERN] = None


SPOTS = Option("Encode a tile around each of these spots.", "TABLE", repeatable=True)
COUNTS = Option("With --spots: their expression.", "FILE", repeatable=True)


@dataclass(frozen=True)
class SpotOptions(EncodingOptions):
    paths: Paths
    _: KW_ONLY
    spots: Annotated[Paths | Frame, SPOTS]
    counts: Annotated[Paths | Frame | None, COUNTS] = None
    genes: Annotated[FilePath | Names | None, Option("With --spots: store only these genes.", "FILE")] = None
    slide_table: Annotated[Table | None, SLIDE_TABLE] = None
    tile_um: Annotated[float | str, TILE_UM] = SPOT_UM


ORIGINALS = Option("The slide files, for each one's mpp, for heatmaps and to prove --encoder.", "DIR", repeatable=True)
MAKER = Text("Whose features to take among several. With --slides, it is proven on a few tiles.", "ENCODER")
AXES = Choice("STAMP 1's column order, where a file cannot tell.", among=("xy", "yx"))


@dataclass(frozen=True)
class ImportOptions(Options):
    paths: Paths
    _: KW_ONLY
    cohort: Annotated[str | Selected, INTO_COHORT]
    model: Annotated[str, Text("The name to store the vectors under.", "M")]
    slide_table: Annotated[Table | None, SLIDE_TABLE] = None
    slides: Annotated[Paths, ORIGINALS] = ()
    mpp: Annotated[float | None, Number("µm per level-0 pixel, for slides that state none.")] = None
    tile_um: Annotated[float | None, Number("A tile's edge in µm, for files that state none.")] = None
    encoder: Annotated[str | None, MAKER] = None
    tiling: Annotated[str | None, Text("A name for the tiling, in place of the one made from the files.", "NAME")] = (
        None
    )
    axes: Annotated[str | None, AXES] = None
    replace: Annotated[bool, Flag("Replace vectors of this model that a slide already has.")] = False


LEVELS = ("patient", "slide")
DATES = Choice("The order of day, month and year, where the dates leave it in doubt.", among=ORDERS)
AHEAD = Flag("The slides are still to come: load even if no id matches, and create a missing store.")


@dataclass(frozen=True)
class LabelOptions(Options):
    table: Table
    _: KW_ONLY
    cohort: Annotated[str | Selected, Option("The cohort that the table describes.", "NAME")]
    id_column: Annotated[str | None, Text("The column of ids, if its name and values do not tell.", "COLUMN")] = None
    level: Annotated[str | None, Choice("Whose ids they are, if they do not tell.", among=LEVELS)] = None
    columns: Annotated[Names, Texts("Load only this column.", "COLUMN", flags="--column", repeatable=True)] = ()
    where: Annotated[str | None, Text("Load only the rows that meet this condition.", "SQL")] = None
    dates: Annotated[str | None, DATES] = None
    clear: Annotated[bool, Flag("An empty cell takes away the stored value.")] = False
    missing: Annotated[
        Names, Texts("Another word for a missing value.", "TEXT", repeatable=True, may_be_empty=True)
    ] = ()
    keep: Annotated[Names, Texts("A word, such as NA, that is a real value.", "TEXT", repeatable=True)] = ()
    sheet: Annotated[str | None, Text("The sheet of a workbook, or the file in an archive.", "NAME")] = None
    ahead: Annotated[bool, AHEAD] = False


FILE_MPP = Number(
    "µm per unit of the files, where that is not the slide's pixel.", unset="the slide's; a mask fills it"
)


@dataclass(frozen=True)
class AnnotateOptions(Options):
    paths: Paths
    _: KW_ONLY
    cohort: Annotated[str | Selected, Option("The cohort of the slides.", "NAME")]
    column: Annotated[str, Text("The tile column to write.", "NAME")] = REGION
    mpp: Annotated[float | None, FILE_MPP] = None
    rename: Mapping[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class PreviewOptions(Options):
    cohort: Annotated["Cohorts", Option("The cohort to show.", "NAME")]
    out: Annotated[FilePath, File("The page to write.", "FILE.html")]
    tiling: Annotated[str | None, TILING] = None
    pictures: Annotated[int, Count("How many previews to show.", least=0)] = 500
