"""The options of `train`, `probe`, `predict`, `heatmap`, `benchmark` and `forget`."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from tilebank.errors import UsageError, listing
from tilebank.evaluate import presets, settings
from tilebank.evaluate.presets import EVA, SGD_PRESETS, Preset, SgdSchedule
from tilebank.ingest.options import MPP, SLIDE_TABLE, AnyEncoder, Table
from tilebank.names import FilePath, Frame, Names, Paths, Selected
from tilebank.options import Choice, Count, File, Flag, Number, Option, Options, Text, Texts, declared, like
from tilebank.parallel.options import MAX_WORKERS, RAY, SHARD
from tilebank.store.options import MODELS, TILING, WHERE

if TYPE_CHECKING:
    from tilebank.query.cohort import Cohorts

TASKS = ("classification", "regression", "survival")
UNITS = ("tile", "slide", "patient")
MAX_STEPS = 1_000_000  # and epochs, tiles in a bag and samples in a batch

DEVICE = Text("cpu, cuda or cuda:N.", "NAME", unset="a GPU if there is one")
TESTS = Option("An external cohort to score.", "COHORT", repeatable=True)
SPLITS = Option(
    "Your own split: a label, a table or a folder of train, val and test, or of folds.",
    "COLUMN|FILE|FOLDER|none",
    flags="--splits --split",
)
GROUP = Text("Keep each value of this label, such as a site, in one test fold.", "COLUMN")

COVARIATE = Texts("A clinical column: compare those alone, the slides alone, and both.", "COLUMN", repeatable=True)


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions(Options):
    """Who takes part and how they are split. `train`, `probe` and studies share these."""

    cohort: Annotated["Cohorts", Option("The cohort, or several pooled: luad+lusc.", "NAME")]
    label: Annotated[str, Text("What to predict: a label, `cohort`, several (a+b), or spots' `expression`.", "COLUMN")]
    out: Annotated[FilePath, File("The run folder.", "DIR")]
    where: Annotated[str | None, WHERE] = None
    patients: Annotated[int | None, Count("A stratified subsample of this many patients.")] = None
    test: Annotated["Cohorts | Iterable[Cohorts]", TESTS] = ()
    test_where: Annotated[str | None, Text("A condition on the --test cohorts.", "SQL")] = None
    tiling: Annotated[str | None, TILING] = None
    per: Annotated[str | None, Choice("What a sample is.", among=UNITS, unset="as the label")] = None
    positive: Annotated[str | float | None, Option("The class of AUPRC and F1, of two.", "CLASS")] = None
    folds: Annotated[int, Count("Folds by patient, where none are given.", least=2)] = 5
    group: Annotated[str | None, GROUP] = None
    splits: Annotated[FilePath | Frame | None, SPLITS] = None
    split: FilePath | Frame | None = None  # another name for `splits`
    covariate: Annotated[Names, COVARIATE] = ()
    drop_leaks: Annotated[bool, Flag("Take test samples that leak out of your split, and count them.")] = False
    seed: Annotated[int, Count("The seed of folds, samples and weights.", least=0, most=2**31 - 1)] = 0
    device: Annotated[str | None, DEVICE] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.test, Iterator):  # it is read more than once
            object.__setattr__(self, "test", tuple(self.test))
        if self.split is not None:
            if self.splits is not None:
                raise UsageError("`split` is another name for `splits`. Give only one.")
            object.__setattr__(self, "splits", self.split)
            object.__setattr__(self, "split", None)


@dataclass(frozen=True)
class Network(Option):
    """An aggregator's name. In Python it may be the class."""

    def checked(self, value: Any) -> str | type:
        if not isinstance(value, str | type):
            raise ValueError("a name, or a class itself and not an instance")
        if isinstance(value, type) or value in presets.DEFAULTS:
            return value
        from tilebank.models.own_classes import REFERENCE, plugins

        if value not in plugins() and not REFERENCE.fullmatch(value):
            raise ValueError(f"one of {listing([*presets.DEFAULTS, *plugins()], 20)}, or your own as MODULE:CLASS")
        return value


Counts = int | Iterable[int]
Numbers = float | Iterable[float]
MAX_WIDTH = 16384
EVENT = Text("For survival: 1 if the event happened at the time in --label, else 0.", "COLUMN")
CENSORED = Text("Instead of --event: 1 if the patient was censored at that time, else 0.", "COLUMN")
AGGREGATOR = Network(
    f"The network: {', '.join(presets.DEFAULTS)}, or your own.", "NAME|MODULE:CLASS", unset=next(iter(presets.DEFAULTS))
)
PATIENCE = Count("Stop after this many epochs without gain.", unset=Preset.patience)
BATCH_SIZE = Count("Bags in a step.", unset=f"an eighth of the bags, up to {Preset.batch_size}", repeatable=True)
BAG_SIZE = Count("Tiles drawn from a bag each epoch.", unset=Preset.bag_size, repeatable=True)
BY_AGGREGATOR: dict[str, Any] = {"unset": "by aggregator", "repeatable": True}
DROPOUT = Number("The share of units dropped.", least=0, most=0.95, **BY_AGGREGATOR)
WIDTH = Count("Of the embedded tiles.", most=MAX_WIDTH, **BY_AGGREGATOR)
# Several values of these are a search.
SEARCHED = ("bag_size", "batch_size", "learning_rate", "weight_decay", "dropout", "width", "attention_width")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ExperimentOptions):
    model: Annotated[Names, MODELS]
    task: Annotated[str | None, Choice("What the label is.", among=TASKS, unset=TASKS[0])] = None
    event: Annotated[str | None, EVENT] = None
    censored: Annotated[str | None, CENSORED] = None
    aggregator: Annotated[str | type | None, AGGREGATOR] = None
    preset: Annotated[str, Choice("Follow a published recipe.", among=presets.PRESETS)] = "default"
    epochs: Annotated[int | None, Count("The most epochs.", unset=Preset.epochs)] = None
    patience: Annotated[int | None, PATIENCE] = None
    bag_size: Annotated[Counts | None, BAG_SIZE] = None
    batch_size: Annotated[Counts | None, BATCH_SIZE] = None
    learning_rate: Annotated[Numbers | None, Number("The peak rate.", **BY_AGGREGATOR)] = None
    weight_decay: Annotated[Numbers | None, Number("AdamW's decay.", least=0, **BY_AGGREGATOR)] = None
    dropout: Annotated[Numbers | None, DROPOUT] = None
    width: Annotated[Counts | None, WIDTH] = None
    attention_width: Annotated[Counts | None, replace(WIDTH, help="Of the attention's hidden layer.")] = None

    def training(self) -> Preset:
        """The preset, with the changes that these options make."""
        changes = _given(self, "epochs", "patience", *SEARCHED)
        if self.batch_size:
            changes["min_batches"] = 1
        return settings.with_values(settings.preset_for(self.preset, self.aggregator), changes)


# The options that only some of a probe's protocols take.
PROTOCOL_OPTIONS = {
    "logistic": ("shots",),
    "sgd": ("shots", "preset", "steps", "learning_rate", "batch_size", "patience"),
    "ridge": ("genes",),
    "abmil": ("shots", "epochs", "bag_size", "learning_rate", "batch_size", "patience"),
    "knn": ("shots", "k"),
    "cox": ("event", "censored"),
}
PROTOCOL = Choice("What to fit.", among=PROTOCOL_OPTIONS, unset="logistic, and cox for survival")
NEIGHBOURS = 5
CLASS_METRICS = ("balanced_accuracy", "auroc", "auprc", "f1")
METRIC = Choice("For classes, the figure that is reported.", among=CLASS_METRICS, unset=CLASS_METRICS[0])
SHOTS = Count("Also fit on this many samples a class.", most=MAX_STEPS, repeatable=True)
SGD_PRESET = Choice("sgd: SGD, or eva's AdamW.", among=SGD_PRESETS, unset=next(iter(SGD_PRESETS)))
GENES = Option("ridge: a gene list.", "FILE", unset="the 50 most variable in training")
PROBE_PATIENCE = Count("sgd and abmil: stop after this many epochs without gain.", most=MAX_STEPS)


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(ExperimentOptions):
    models: Annotated[Names, replace(MODELS, flags="--model", repeatable=True)]
    protocol: Annotated[str, PROTOCOL] = None  # type: ignore[assignment]  # it is chosen as the options are checked
    event: Annotated[str | None, EVENT] = None
    censored: Annotated[str | None, CENSORED] = None
    seeds: Annotated[int, Count("How many times to repeat, from --seed on.", most=1000)] = 5
    shots: Annotated[Iterable[int], SHOTS] = ()
    mean_token: Annotated[bool, Flag("Also score CLS+mean, and report the better.")] = False
    preset: Annotated[str | None, SGD_PRESET] = None
    steps: Annotated[int | None, Count("sgd: how many steps.", most=MAX_STEPS, unset=SgdSchedule.steps)] = None
    genes: Annotated[FilePath | Names | None, GENES] = None
    metric: Annotated[str | None, METRIC] = None
    k: Annotated[int | None, Count("knn: how many neighbours vote.", flags="-k", most=1000, unset=NEIGHBOURS)] = None
    epochs: Annotated[int | None, Count("abmil: the most epochs.", most=MAX_STEPS, unset=EVA.epochs)] = None
    bag_size: Annotated[int | None, Count("abmil: tiles in a bag.", most=MAX_STEPS, unset=EVA.bag_size)] = None
    learning_rate: Annotated[float | None, Number("sgd and abmil: the peak rate.", most=MAX_STEPS)] = None
    batch_size: Annotated[int | None, Count("sgd and abmil: samples in a step.", most=MAX_STEPS)] = None
    patience: Annotated[int | None, PROBE_PATIENCE] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        is_survival = bool(_given(self, "event", "censored"))
        object.__setattr__(self, "protocol", self.protocol or ("cox" if is_survival else "logistic"))
        if self.metric and self.protocol in ("ridge", "cox"):
            raise UsageError(f"--metric is for classes, and {self.protocol} has only one. Leave it out.")
        if self.covariate and self.preset == "eva":
            raise UsageError("The eva preset may choose its epoch on test patients. Leave it out for --covariate.")
        if self.protocol == "cox" and not is_survival:
            raise UsageError("The cox protocol needs --event or --censored. Give the time as --label.")
        given = _given(self, *(name for names in PROTOCOL_OPTIONS.values() for name in names))
        if extra := [name for name in given if name not in PROTOCOL_OPTIONS[self.protocol]]:
            flag = next(option.flag(each.name) for each, option in declared(type(self)) if each.name == extra[0])
            raise UsageError(f"{flag} is not an option of the {self.protocol} protocol. Leave it out.")

    @property
    def all_seeds(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    @property
    def neighbours(self) -> int:
        return self.k or NEIGHBOURS

    def sgd_schedule(self) -> SgdSchedule:
        changes = _given(self, "steps", "learning_rate", "batch_size", "patience")
        return replace(SGD_PRESETS[self.preset or next(iter(SGD_PRESETS))], **changes)

    def abmil_training(self) -> Preset:
        return replace(EVA, **_given(self, "epochs", "bag_size", "learning_rate", "batch_size", "patience"))


def _given(options: Options, *names: str) -> dict[str, Any]:
    """Those of the named options that were not left out."""
    values = {name: getattr(options, name) for name in names}
    return {name: value for name, value in values.items() if value is not None and not _is_empty(value)}


def _is_empty(value: object) -> bool:
    return isinstance(value, tuple) and not value


class OpenRun(Protocol):
    """What `train` returns."""

    @property
    def path(self) -> os.PathLike[str]: ...


AnyRun = FilePath | OpenRun
RUNS_MODEL = Texts("This store's name for the run's model, or which of a probe's models.", "M")
RUNS_AGGREGATOR = Network("The run's aggregator, if it is your own.", "MODULE:CLASS")


@dataclass(frozen=True, kw_only=True)
class ApplyOptions(Options):
    """How a trained run is applied to a store."""

    model: Annotated[Names | None, RUNS_MODEL] = None
    trust_model: Annotated[bool, Flag("Take another store's model without a recipe for the run's.")] = False
    aggregator: Annotated[str | type | None, RUNS_AGGREGATOR] = None
    device: Annotated[str | None, DEVICE] = None


@dataclass(frozen=True)
class PredictOptions(ApplyOptions):
    run: AnyRun
    _: KW_ONLY
    cohort: Annotated["Cohorts", Option("The cohort to score, or several: luad+lusc.", "NAME")]
    out: Annotated[FilePath | None, File("Write the CSV here instead of printing it.", "FILE")] = None
    where: Annotated[str | None, WHERE] = None
    column: Annotated[str | None, Text("Store a tile probe's scores as this tile column.", "NAME")] = None


RUNS_ENCODER = Option("For slide files: the run's encoder, if it is your own.", "M", flags="--encoder", repeatable=True)


@dataclass(frozen=True)
class PredictFilesOptions(Options):
    run: AnyRun
    slides: Paths
    _: KW_ONLY
    out: Annotated[FilePath | None, like(PredictOptions, "out")] = None
    where: Annotated[str | None, WHERE] = None
    model: Annotated[Names | None, RUNS_MODEL] = None
    device: Annotated[str | None, DEVICE] = None
    encoders: Annotated[AnyEncoder | Iterable[AnyEncoder], RUNS_ENCODER] = ()
    aggregator: Annotated[str | type | None, RUNS_AGGREGATOR] = None
    slide_table: Annotated[Table | None, replace(SLIDE_TABLE, help="For slide files: their patients and mpp.")] = None
    mpp: Annotated[float | None, replace(MPP, help="For slide files: µm per level-0 pixel, in place of theirs.")] = None


SLIDE_FILE = File("The slide's file, if it moved or its vectors were imported.", "PATH")


@dataclass(frozen=True)
class HeatmapOptions(ApplyOptions):
    run: AnyRun | Iterable[AnyRun] = ()
    _: KW_ONLY
    slide: Annotated[str, Text("The slide to map.", "ID")]
    out: Annotated[FilePath, File("The folder for the picture, tables and GeoJSON.", "DIR")]
    column: Annotated[Names, Texts("A tile column to draw.", "NAME", repeatable=True)] = ()
    cohort: Annotated["Cohorts | None", Option("The slide's cohort, if several have that id.", "NAME")] = None
    top: Annotated[int, Count("Tile images to show for each class.", least=0, most=16)] = 8
    slide_file: Annotated[FilePath | None, SLIDE_FILE] = None


STUDY_MODELS = Texts("A model to use instead of the file's.", "M", flags="--model", repeatable=True)
DOWNLOADS = File("First ingest the study's public data sets that lie in this folder.", "DIR")
WORKERS = Count("Runs at a time.", most=MAX_WORKERS, unset="one for each GPU, or for each core")


@dataclass(frozen=True)
class BenchmarkOptions(Options):
    study: FilePath
    _: KW_ONLY
    out: Annotated[FilePath, File("The folder for the runs and the report.", "DIR")]
    models: Annotated[Names, STUDY_MODELS] = ()
    downloads: Annotated[FilePath | None, DOWNLOADS] = None
    dry_run: Annotated[bool, Flag("Check everything and list the runs, and stop there.")] = False
    shard: Annotated[str | None, SHARD] = None
    ray: Annotated[str | None, RAY] = None
    workers: Annotated[int | None, WORKERS] = None
    device: Annotated[str | None, replace(DEVICE, help="cpu or cuda.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.downloads is not None and self.shard is not None:
            raise UsageError("Shards cannot share the ingest of --downloads. Leave out one of the two options.")


RUNS = Option("List the run and study folders below it that used the patient.", "DIR", repeatable=True)


def agree(plan: object) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class ForgetOptions(Options):
    cohort: Annotated[str | Selected, Option("The patient's cohort.", "NAME")]
    patient: Annotated[Names, Texts("The patient to erase.", "ID", repeatable=True)]
    runs: Annotated[Paths, RUNS] = ()
    lift: Annotated[bool, Flag("Erase nothing: let a forgotten patient be ingested again.")] = False
    confirm: Callable[[Any], bool] = agree
