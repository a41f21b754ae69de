"""What an import has left to do: each slide's record, scale and tiling, and whether it is stored already."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import xxhash

from tilebank.errors import ConflictError, InputError
from tilebank.ingest.importers import placing
from tilebank.ingest.importers.failures import recording_failure
from tilebank.ingest.importers.formats.features import Features
from tilebank.ingest.importers.placing import UNPLACED, Scale
from tilebank.ingest.importers.tilings import Tilings, is_under
from tilebank.ingest.tables.slide_table import SlideTable
from tilebank.ingest.writer import Stored
from tilebank.names import model_name
from tilebank.store.records import Slide, TilingRule, Vectors
from tilebank.store.snapshot import Snapshot

if TYPE_CHECKING:
    from tilebank.ingest.importers.slide_files import Original


@dataclass(frozen=True)
class ImportRequest:
    """The options of one import."""

    cohort: str
    model: str
    table: SlideTable
    mpp: float | None
    tile_um: float | None
    tiling: str | None
    axes: str | None
    replace: bool


@dataclass(frozen=True, slots=True)
class ImportJob:
    """One slide's features, and where they go in the store."""

    features: Features
    slide: Slide
    scale: Scale
    tiling: TilingRule
    provenance: dict[str, Any]
    original: "Original | None"
    outdated: Sequence[str]  # tilings whose vectors these replace
    is_stored: bool

    @property
    def mpp(self) -> float | None:
        """The slide's resolution by which the tiles are placed."""
        return self.scale.um_per_unit if self.features.unit == "px" else self.slide.mpp

    def require_inside_slide(self, xy: Any) -> None:
        if self.original and self.original.header and xy is not None and self.mpp:
            self.original.header.require_inside(xy, self.scale.tile_um, (self.mpp, self.mpp))


@dataclass
class ImportPlan:
    """An import's jobs, and the state and the patient of each slide."""

    jobs: list[ImportJob] = field(default_factory=list)
    states: dict[str, str] = field(default_factory=dict)
    patients: dict[str, str] = field(default_factory=dict)
    forgotten: int = 0


def plan_import(
    snapshot: Snapshot,
    request: ImportRequest,
    found: list[Features],
    originals: Mapping[str, "Original"],
    failures: dict[str, str],
) -> ImportPlan:
    """Work out each file's slide, scale and tiling. A file that cannot be stored is noted in `failures`."""
    plan = ImportPlan()
    cohort = request.cohort
    stored = {slide.slide_id: slide for slide in snapshot.find(Slide, cohort=cohort)}
    slides: dict[str, Slide] = {}
    for features in found:
        with recording_failure(failures, features.label):
            name = features.name
            slide = _slide(features, request, originals.get(name), stored.get(name))
            if Stored(snapshot, cohort).refuses(slide):
                plan.forgotten += 1
                continue
            if not slide.patient_guessed:
                plan.patients[name] = slide.patient_id
            if features.dim == 0:
                plan.states[name] = "no tissue"
            else:
                slides[name] = slide

    tilings = Tilings(snapshot, cohort, request.model, request.tiling, slides if request.replace else ())
    mpps = {name: slide.mpp or stored.get(name, slide).mpp for name, slide in slides.items()}
    found = placing.with_common_edge([f for f in found if f.name in slides], mpps, tilings.stored_edge)
    scales: dict[str, Scale] = {}
    for features in found:
        with recording_failure(failures, features.label):
            scales[features.name] = placing.scale_of(features, mpps[features.name], request.tile_um)
    tilings.require_one_scale(scales)

    held = _sound_vectors(snapshot, request)
    for features in (features for features in found if features.name in scales):
        with recording_failure(failures, features.label):
            name = features.name
            scale = scales[features.name]
            if scale.tiling == UNPLACED and any(not is_under(v.tiling, UNPLACED) for v in held[name]):
                plan.states[name] = "already placed"
                continue
            rule = tilings.rule_for(features, scale)
            if (outdated := tilings.outdated(name, scale, rule.tiling)) and not request.replace:
                raise ConflictError(
                    f"Slide {name} is already stored at another scale, under {outdated[0]}. "
                    "If this scale is the right one, ask to replace it."
                )
            slide = slides[name]
            provenance = _provenance(features, slide, scale, request.axes)
            if scale.um_per_unit and features.unit == "px" and not mpps[name]:
                slide = replace(slide, details={"implied_mpp": scale.um_per_unit})
            is_stored = any(
                (vectors.tiling, vectors.provenance.get("source")) == (rule.tiling, provenance["source"])
                for vectors in held[name]
            )
            features = replace(features, axes=request.axes)
            plan.jobs.append(
                ImportJob(features, slide, scale, rule, provenance, originals.get(name), outdated, is_stored)
            )
            plan.states[name] = "unchanged"
    return plan


def table_entry(features: Features, table: SlideTable) -> str:
    """What the table calls a slide. An export's file name differs from an id that no file can be named after."""
    return features.path.stem if features.row is None and table.names.naming(features.path.stem) else features.name


def stated_encoder(features: Features) -> str | None:
    """The encoder that a file names, if that is a plain name: some tools write a path."""
    return model_name(features.encoder) if re.fullmatch(r"\w*[^\W_][\w.+ -]{0,80}", features.encoder) else None


def _sound_vectors(snapshot: Snapshot, request: ImportRequest) -> dict[str, list[Vectors]]:
    """The model's vectors under any tiling, by slide."""
    held: dict[str, list[Vectors]] = defaultdict(list)
    for (slide_id, _), models in Stored(snapshot, request.cohort).vectors(model=request.model).items():
        held[slide_id] += models.values()
    return held


def _slide(features: Features, request: ImportRequest, original: "Original | None", stored: Slide | None) -> Slide:
    """The slide record for a file. Its own resolution, from the table or the slide file, comes before --mpp."""
    slide = Slide(request.cohort, features.name, features.name)
    table = request.table
    if features.kind == "patient":
        return slide
    name = table_entry(features, table)
    size = features.size or (None, None)
    own = table.mpp(name)
    if original:
        slide = replace(slide, path=str(original.file.path), fingerprint=original.fingerprint)
    if original and (header := original.header):
        header.require_size(*size)
        if stored and not request.replace:
            header.require_size(stored.width, stored.height)
        own = own or header.mpp
        size = (header.width, header.height)
    if request.mpp and not own:
        placing.check_mpp(features, request.mpp)
    if (mpp := own or features.mpp or request.mpp) is not None and not 0 < mpp < math.inf:
        raise InputError(
            f"Its resolution is given as {mpp} µm/px. Put the right one in an mpp column of --slide-table."
        )
    listed = table.listed_patient(name) or features.patient
    return replace(
        slide,
        patient_id=listed or table.patient(features.name),
        patient_guessed=not listed,
        mpp=mpp,
        width=size[0],
        height=size[1],
    )


def _provenance(features: Features, slide: Slide, scale: Scale, axes: str | None) -> dict[str, Any]:
    stamp: tuple[object, ...] = (features.digest,)
    if not features.digest:
        status = features.path.stat()
        stamp = (status.st_size, status.st_mtime_ns)
    seen = repr((*stamp, scale.um_per_unit, scale.tile_um, axes, slide.fingerprint))
    provenance: dict[str, Any] = {
        "imported_from": features.tool,
        "encoder": stated_encoder(features),
        "source": xxhash.xxh3_64_hexdigest(seen.encode()),
    }
    # Rows without positions have no grid to hold their tiles' size.
    if scale.size_um and not scale.um_per_unit:
        provenance["tile_um"] = scale.size_um
    elif features.edge_px and not scale.um_per_unit:
        provenance["edge_px"] = features.edge_px
    return provenance
