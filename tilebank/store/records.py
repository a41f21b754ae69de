"""What the ledger holds. A record's first `KEY` fields identify it; a later event with the same key replaces it."""

from collections.abc import Container
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeVar

from tilebank.errors import StoreError
from tilebank.names import identifier


@dataclass(frozen=True)
class Record:
    """One fact of a version. `KIND` names its kind in the ledger, and the fields in `KEY` identify it."""

    KIND: ClassVar[str]
    KEY: ClassVar[tuple[str, ...]]

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(getattr(self, name) for name in self.KEY)


R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Deleted:
    """The event that takes a record out of the next version."""

    record: Record


Event = Record | Deleted


@dataclass(frozen=True, kw_only=True)
class StoredFile(Record):
    """A record that names one immutable file in `files/`."""

    file: str
    size: int
    checksum: str


@dataclass(frozen=True)
class CohortOrigin(Record):
    """A cohort's identity, which it keeps under any name and in any store."""

    KIND, KEY = "cohort", ("cohort",)
    cohort: str
    origin: str  # the UUID of the store that made the cohort, a slash, and a random number


@dataclass(frozen=True)
class Model(Record):
    """A named kind of vectors, and the recipe that makes them."""

    KIND, KEY = "model", ("model",)
    model: str
    dim: int
    dtype: str
    recipe: dict[str, Any]
    origin: str | None = None  # as for a cohort; it stands in for the recipe where there is none
    licence: str | None = None

    def __post_init__(self) -> None:
        # A store may come from anyone, and these go into SQL and NumPy.
        if self.model != identifier(self.model) or self.dtype not in ("float16", "float32"):
            raise StoreError(f"The ledger holds an invalid model, {self.model!r} of {self.dtype!r}. Get a fresh copy.")


@dataclass(frozen=True)
class Reference(Record):
    """What a model's encoder gave for fixed, synthetic inputs. Imported models have none."""

    KIND, KEY = "reference", ("model",)
    model: str
    vectors: list[str]  # each is float16, in base64
    libraries: dict[str, str]  # the versions that computed them


@dataclass(frozen=True)
class TilingRule(Record):
    """A named way of cutting slides into tiles."""

    KIND, KEY = "tiling", ("tiling",)
    tiling: str
    rule: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Slide(Record):
    """A slide that has vectors. One that failed or was blank has only an `Outcome`."""

    KIND, KEY = "slide", ("cohort", "slide_id")
    cohort: str
    slide_id: str
    patient_id: str
    patient_guessed: bool = False  # from the slide's name, so a table may overrule it
    path: str | None = None
    fingerprint: str | None = None
    mpp: float | None = None
    width: int | None = None
    height: int | None = None
    details: dict[str, Any] = field(default_factory=dict)  # never shared
    tokens: list[str] = field(default_factory=list)  # by which the stores that it came from can withdraw it

    def withdrawn(self, tokens: Container[str]) -> set[str]:
        """Which of `patient_id` and `slide_id` these tokens withdraw."""
        return {name for name, _, token in (text.partition(":") for text in self.tokens) if token in tokens}


@dataclass(frozen=True)
class Grid(StoredFile):
    """The file of a slide's tile positions under one tiling. Vectors and tile columns follow its rows."""

    KIND, KEY = "grid", ("cohort", "slide_id", "tiling", "grid")
    cohort: str
    slide_id: str
    tiling: str
    grid: str
    patient_id: str  # as written in the file
    rows: int
    offset: int
    layout: str  # tiles, unplaced, slide or patient
    tile_um: float | None


@dataclass(frozen=True)
class Vectors(StoredFile):
    """The file of one model's vectors for one grid."""

    KIND, KEY = "vectors", ("cohort", "slide_id", "tiling", "model")
    cohort: str
    slide_id: str
    tiling: str
    model: str
    grid: str
    rows: int
    offset: int
    content: str  # a hash of the array alone, which no version of Lance changes
    provenance: dict[str, Any]


@dataclass(frozen=True)
class TileColumns(StoredFile):
    """A replaceable group of tile columns, such as `quality` or `labels`, with a row for each of the grid's."""

    KIND, KEY = "side", ("cohort", "slide_id", "tiling", "grid", "name")
    cohort: str
    slide_id: str
    tiling: str
    grid: str
    name: str
    rows: int
    columns: list[str]


@dataclass(frozen=True)
class Attachment(StoredFile):
    """Bytes about a slide, such as its preview or its outlines. Never shared."""

    KIND, KEY = "attachment", ("cohort", "slide_id", "tiling", "name")
    cohort: str
    slide_id: str
    tiling: str
    name: str


@dataclass(frozen=True)
class Outcome(Record):
    """Why a slide was not stored. Storing it clears this."""

    KIND, KEY = "outcome", ("cohort", "slide_id", "tiling")
    cohort: str
    slide_id: str
    tiling: str
    patient_id: str
    state: str  # "no tissue", "no tile chosen", "failed" or "unsupported"
    cause: str
    path: str | None = None
    fingerprint: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Column(Record):
    """A label of one cohort."""

    KIND, KEY = "column", ("cohort", "name")
    cohort: str
    name: str  # a SQL identifier
    level: str  # patient, slide or tile
    numeric: bool = False  # every value in this cohort reads as a number
    dtype: str = "string"  # as stored; only tile columns can be anything else
    expression: str | None = None  # SQL, for a derived label
    whole: bool = False  # a tile label whose text in this cohort is all integers

    def __post_init__(self) -> None:
        if self.name != identifier(self.name):
            raise StoreError(f"The ledger holds an invalid label name, {self.name!r}. Get a fresh copy.")


@dataclass(frozen=True)
class Computation(Record):
    """What last wrote a tile column of one cohort. A kind of its own, since release 0.2.0 refuses unknown fields."""

    KIND, KEY = "computation", ("cohort", "name")
    cohort: str
    name: str
    columns: list[str]  # `name`, and its companions such as `name_tumor`
    made_by: dict[str, Any]  # the command, the store's version, and the selection, recipes and seeds
    blobs: dict[str, str] = field(default_factory=dict)  # in base64; such as cluster centres


@dataclass(frozen=True)
class PatientLabels(Record):
    """All loaded labels of one patient."""

    KIND, KEY = "patient_labels", ("cohort", "patient_id")
    cohort: str
    patient_id: str
    values: dict[str, str]  # as typed; a missing value has no entry


@dataclass(frozen=True)
class SlideLabels(Record):
    """All loaded labels of one slide, which need not be stored yet."""

    KIND, KEY = "slide_labels", ("cohort", "slide_id")
    cohort: str
    slide_id: str
    values: dict[str, str]
    patient_id: str | None = None  # where a table named the patient of a slide that was not stored yet


# The records below describe the store itself. `restore` leaves them alone.


@dataclass(frozen=True)
class Setting(Record):
    """A value of the store itself, such as its UUID."""

    KIND, KEY = "setting", ("name",)
    name: str
    value: str


@dataclass(frozen=True)
class Commit(Record):
    """When a version was made, and by which command."""

    KIND, KEY = "commit", ("name",)
    name: str  # random, so that a writer can tell whether its commit landed
    time: float
    run: str  # shared by the commits of one command
    action: str  # never holds an id
    slides: int = 0  # how many records of each sort it wrote or deleted
    features: int = 0
    labels: int = 0


@dataclass(frozen=True)
class Tag(Record):
    """A name for a version, which `gc` then keeps."""

    KIND, KEY = "tag", ("name",)
    name: str
    target: int
    lost: int = 0  # patients forgotten since


@dataclass(frozen=True)
class Condemned(Record):
    """A file that may be deleted at any moment, and that no commit may name."""

    KIND, KEY = "condemned", ("file",)
    file: str


@dataclass(frozen=True)
class Damaged(Record):
    """A file that `verify` found damaged or missing. Reads refuse it."""

    KIND, KEY = "damaged", ("file",)
    file: str


@dataclass(frozen=True)
class Lost(Record):
    """Versions that `repair` could not save. They are none where it cannot tell what it has lost."""

    KIND, KEY = "lost", ("name",)
    name: str  # the repair's commit
    first: int
    last: int


@dataclass(frozen=True)
class Forgotten(Record):
    """A keyed hash of a forgotten patient's id, or of one of their slides' ids or fingerprints."""

    KIND, KEY = "forgotten", ("name",)
    name: str
    patient: str  # the hash of the patient's id


@dataclass(frozen=True)
class Lifted(Record):
    """A hash that `forget --lift` took back. It tells that apart from a copy that never heard of the erasure."""

    KIND, KEY = "lifted", ("name",)
    name: str
    times: int


@dataclass(frozen=True)
class Inherited(Record):
    """A `Forgotten` of a store that was pulled whole."""

    KIND, KEY = "inherited", ("name",)
    name: str
    patient: str


@dataclass(frozen=True)
class SourceKeys(Record):
    """The secrets of the stores that a cohort was pulled from whole, which made its `Inherited`. Never shared."""

    KIND, KEY = "source_keys", ("name",)
    name: str  # the cohort's origin
    secrets: list[str]


@dataclass(frozen=True)
class Selection(Record):
    """What a share was made of. It stays in the store that made the share, and is neither shared nor pulled."""

    KIND, KEY = "selection", ("name",)
    name: str  # a keyed hash of the rest as it was given, by which the share names it
    cohorts: list[str]
    models: list[str]
    labels: list[str]
    where: str | None = None
    pinned: int | None = None  # the version, where a tag or a past version was shared
    key_file: str | None = None
    closed: bool = False  # the condition is not known in full, so the share takes no new slide


@dataclass(frozen=True)
class Withdrawal(Record):
    """A share's token of a patient or slide that its source has forgotten."""

    KIND, KEY = "withdrawal", ("name",)
    name: str


FILE_KINDS: tuple[type[StoredFile], ...] = (Grid, Vectors, TileColumns, Attachment)
SLIDE_KINDS: tuple[type[Record], ...] = (Slide, *FILE_KINDS, Outcome, SlideLabels)
_DEFINITION_KINDS = (CohortOrigin, Model, Reference, TilingRule, Column, Computation)
CONTENT_KINDS: tuple[type[Record], ...] = (*_DEFINITION_KINDS, PatientLabels, *SLIDE_KINDS)
_ERASURE_KINDS = (Forgotten, Withdrawal, Lifted, Inherited, SourceKeys)
UNVERSIONED_KINDS: tuple[type[Record], ...] = (Setting, Tag, Condemned, Damaged, Lost, Selection, *_ERASURE_KINDS)


EVERY_TILING = ""  # the tiling of a slide's outlines, which are an attachment under their column's name
NONE_CHOSEN = "no tile chosen"  # the state of an `Outcome`
LOST_COMMIT = "lost to damage"  # the action of a commit that stands in for one that `repair` could not save
UPKEEP = ("verify", "gc", "forget", "repair", LOST_COMMIT)  # the actions that add no data


def field_types(kind: type[Record]) -> dict[str, Any]:
    return {item.name: item.type for item in fields(kind)}
