"""One run of `import`: what is left to do, storing it, and saying what happened."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import xxhash

from tilebank.errors import ConflictError, InputError, SlideError, UsageError, count, listing
from tilebank.ingest.importers import placing
from tilebank.ingest.importers.features import Features
from tilebank.ingest.importers.finding import choose, find_features, noting
from tilebank.ingest.importers.placing import UNPLACED, Scale
from tilebank.ingest.slide_table import SlideTable, read_slide_table
from tilebank.names import RESERVED, Paths, as_paths, model_name
from tilebank.progress import log, progress
from tilebank.store.bank import Bank
from tilebank.store.draft import Draft
from tilebank.store.editing import reassignment
from tilebank.store.entries import Embedding
from tilebank.store.guards import check_cohort_name
from tilebank.store.records import Column, Event, Grid, Slide, TilingRule, Vectors
from tilebank.store.snapshot import Snapshot
from tilebank.store.table import publish
from tilebank.store.writing import Batch, Existing

FILES_PER_COMMIT = 256
THREADS = 4  # each holds one slide; most of their time is spent waiting for the disk


@dataclass(frozen=True)
class _Job:
    features: Features
    slide: Slide
    scale: Scale
    tiling: TilingRule
    provenance: dict[str, Any]


def import_features(
    bank: Bank,
    paths: Paths,
    *,
    cohort: str,
    model: str,
    slide_table: Any = None,
    slides: Paths = (),
    mpp: float | None = None,
    tile_um: float | None = None,
    encoder: str | None = None,
    tiling: str | None = None,
    axes: str | None = None,
    replace: bool = False,
) -> pl.DataFrame:
    """Store the features in files and folders under `model`, and return a row for each slide.

    Pixel coordinates need a scale: the slide files (`slides`), an mpp column in `slide_table`, `mpp` or `tile_um`.
    Rows without one are stored unplaced. If some files fail, the others are stored and an InputError names them.
    """
    bank.require_writable()
    check_cohort_name(cohort)
    if (model := model_name(model)) in RESERVED:
        raise UsageError(f"{model!r} is a fixed column, so it cannot name a model. Choose another name.")
    if not all(0 < size < math.inf for size in (mpp, tile_um) if size is not None) or axes not in (None, "xy", "yx"):
        raise UsageError("--mpp and --tile-um must be positive numbers, and --axes xy or yx.")
    table, run = read_slide_table(slide_table), _Run(bank, cohort, model, "replace" if replace else "refuse")
    found = find_features(as_paths(paths), run.failures)
    if not found and not run.failures:
        raise InputError(
            f"No features are in {listing(as_paths(paths))}. Give .h5, .pt, .npz or .zarr files of features."
        )
    found = placing.with_common_edge(choose(found, model, encoder)) if found else []
    table.check(_entry(features, table) for features in found if features.kind != "patient")
    jobs = run.plan(found, table, _headers(as_paths(slides), found, cohort), mpp, tile_um, tiling, axes)
    if jobs or bank.started or not run.failures:
        with bank.run(f"import {model} into {cohort}"), progress(unit="file", total=len(jobs)) as bar:
            run.assign_patients()
            for start in range(0, len(jobs), FILES_PER_COMMIT):
                run.store(jobs[start : start + FILES_PER_COMMIT], bar)
            publish(bank)
    return run.report(jobs)


def _headers(folders: list[Path], found: list[Features], cohort: str) -> dict[str, Slide]:
    """What the slide files say of themselves."""
    if not folders:
        return {}
    from tilebank.ingest.readers import find_slides, open_slide

    wanted, slides = {features.name for features in found}, {}
    for file in progress([file for file in find_slides(folders) if file.slide_id in wanted], unit="slide"):
        if file.slide_id in slides:
            raise InputError(f"Two slide files are named {file.slide_id}. Give --slides the folder with the right one.")
        slide = Slide(cohort, file.slide_id, "", path=str(file.path), fingerprint=file.fingerprint())
        with suppress(SlideError), open_slide(file) as opened:  # without an mpp, it can come from elsewhere
            slide = replace(slide, mpp=opened.mpp, width=opened.width, height=opened.height)
        slides[file.slide_id] = slide
    if absent := sorted(wanted - slides.keys()):
        log.warning(f"--slides has no file for {count(len(absent), 'slide')}: {listing(absent)}.")
    return slides


class _Run:
    def __init__(self, bank: Bank, cohort: str, model: str, existing: Existing) -> None:
        self.bank, self.cohort, self.model, self.existing = bank, cohort, model, existing
        self.failures: dict[Path, str] = {}
        self.states: dict[str, str] = {}
        self.patients: dict[str, str] = {}
        self.forgotten = 0
        self.rounded = False
        self.dim: int | None = None

    def plan(
        self,
        found: list[Features],
        table: SlideTable,
        headers: dict[str, Slide],
        mpp: float | None,
        tile_um: float | None,
        tiling: str | None,
        axes: str | None,
    ) -> list[_Job]:
        snapshot = self.bank.refresh()
        stored = {slide.slide_id: slide for slide in snapshot.find(Slide, cohort=self.cohort)}
        rules = {rule.tiling: rule for rule in snapshot.find(TilingRule)}
        held, encoders = defaultdict(list), set()
        torn = {grid.slide_id for grid in snapshot.find(Grid, cohort=self.cohort) if grid.file in snapshot.damaged}
        for vectors in snapshot.find(Vectors, model=self.model):
            encoders.add(vectors.provenance.get("encoder"))
            if vectors.cohort == self.cohort and vectors.file not in snapshot.damaged and vectors.slide_id not in torn:
                held[vectors.slide_id].append(vectors)
        self._check_model(snapshot, found, encoders - {None})
        jobs = []
        for features in found:
            with noting(self.failures, features.path):
                name = features.name
                slide = _slide(features, table, headers.get(name, Slide(self.cohort, name, "")), mpp)
                ids = {"patient_id": slide.patient_id, "slide_id": name, "fingerprint": slide.fingerprint}
                if snapshot.is_forgotten(self.cohort, **ids):
                    self.forgotten += 1
                    continue
                if not slide.patient_guessed:
                    self.patients[name] = slide.patient_id
                if features.dim == 0:
                    self.states[name] = "no tissue"
                    continue
                scale = placing.scale_of(features, slide.mpp or stored.get(name, slide).mpp, tile_um)
                rule = _rule(features, scale, tiling, rules)
                job = _Job(replace(features, axes=axes), slide, scale, rule, _provenance(features, slide, scale, axes))
                self.states[name] = "unchanged"
                if scale.tiling == UNPLACED and any(vectors.tiling != UNPLACED for vectors in held[name]):
                    self.states[name] = "already placed"
                elif (rule.tiling, job.provenance) not in [(v.tiling, v.provenance) for v in held[name]]:
                    jobs.append(job)
        return jobs

    def _check_model(self, snapshot: Snapshot, found: list[Features], encoders: set[Any]) -> None:
        if snapshot.find(Column, name=self.model):
            raise ConflictError(f"{self.model!r} is a label in this store, so it cannot name a model. Choose another.")
        held = snapshot.models.get(self.model)
        given = {_encoder(features) for features in found} - {None}
        if held and (held.recipe or (encoders and given - encoders)):
            maker = "a recipe of its own" if held.recipe else f"the encoder {listing(encoders)}"
            raise ConflictError(
                f"The model {self.model!r} has {maker}, and nothing shows that these files do. Use another --model."
            )
        widths = Counter(features.dim for features in found if features.dim)
        self.dim = held.dim if held else max(widths, key=widths.__getitem__, default=None)

    def assign_patients(self) -> None:
        """Also for slides that are done: the table may be new."""
        self.bank.commit(lambda snapshot: reassignment(snapshot, self.cohort, self.patients, overrule=False), "import")

    def store(self, jobs: Sequence[_Job], bar: Any = None) -> None:
        def add(job: _Job) -> None:
            with noting(self.failures, job.features.path):
                self._add(batch, job)
            if bar is not None:
                bar.update()

        try:
            with Batch(self.bank) as batch:
                threads = ThreadPoolExecutor(THREADS)
                try:
                    list(threads.map(add, jobs))
                finally:
                    threads.shutdown(cancel_futures=True)
                events = batch.commit()
        except ConflictError as error:  # one file spoils its commit, so halve until it stands alone
            if len(jobs) == 1:
                self.failures[jobs[0].features.path] = str(error)
            else:
                self.store(jobs[: len(jobs) // 2])
                self.store(jobs[len(jobs) // 2 :])
            return
        added = [event for event in events if isinstance(event, Vectors)]
        self.states |= {vectors.slide_id: "imported" for vectors in added}
        placed = {vectors.slide_id: vectors.rows for vectors in added if vectors.tiling != UNPLACED}
        self.bank.commit(lambda snapshot: self._superseded(snapshot, placed), "import")

    def _add(self, batch: Batch, job: _Job) -> None:
        vectors = job.features.vectors()
        if not vectors.size:
            self.states[job.slide.slide_id] = "no tissue"
            return
        if self.dim not in (None, vectors.shape[-1]):
            raise InputError(
                f"Its vectors have {vectors.shape[-1]} values, not {self.dim}. Use another --model for it."
            )
        if vectors.dtype.itemsize > 4 and (vectors.astype(np.float32) != vectors).any():
            self.rounded = True
        embedding = Embedding(self.model, vectors, provenance=job.provenance)
        batch.add(placing.entry_of(job.features, job.scale, job.slide, embedding, job.tiling), self.existing)

    def _superseded(self, snapshot: Snapshot, placed: dict[str, int]) -> list[Event]:
        """Rows that an earlier import left unplaced go once they are stored with their places."""
        old = snapshot.find(Vectors, cohort=self.cohort, slide_id=placed.keys(), tiling=UNPLACED, model=self.model)
        old = [v for v in old if "imported_from" in v.provenance and v.rows == placed[v.slide_id]]
        draft = Draft(snapshot, [vectors.slide_id for vectors in old])
        draft.delete(*old)
        return draft.events()

    def report(self, jobs: list[_Job]) -> pl.DataFrame:
        snapshot = self.bank.snapshot
        failed = {job.slide.slide_id for job in jobs if job.features.path in self.failures}
        states = {name: state for name, state in self.states.items() if name not in failed}
        for lacks, number in Counter(job.scale.lacks for job in jobs if job.slide.slide_id in states).items():
            if lacks:
                log.warning(f"The rows of {count(number, 'slide')} are stored unplaced, without x and y: {lacks}.")
        if self.rounded:
            log.warning("float64 values were rounded to float32, the widest type that a store holds.")
        vectors = snapshot.table(Vectors).filter(model=self.model)
        copies = vectors.group_by("content").agg(
            pl.format("{}/{}", "cohort", "slide_id").unique().sort().alias("names"),
            (pl.col("slide_id").is_in(list(states)) & pl.col("cohort").eq(self.cohort)).any().alias("ours"),
        )
        for names in copies.filter("ours", pl.col("names").list.len() > 1)["names"].sort():
            log.warning(f"These slides have the same vectors, so they are copies of one: {listing(names)}.")
        tally = Counter(states.values()) + Counter(forgotten=self.forgotten, failed=len(self.failures))
        log.info(f"{self.model}: {', '.join(f'{number:,} {state}' for state, number in tally.items())}.")
        if self.failures:
            causes = [f"{path}: {cause}" for path, cause in sorted(self.failures.items())]
            raise InputError(f"{count(len(causes), 'file')} could not be imported.\n" + "\n".join(causes))
        ours = vectors.filter(cohort=self.cohort).join(snapshot.table(Grid), on=Grid.KEY, suffix="_grid")
        return (
            pl.DataFrame({"slide_id": list(states), "state": list(states.values())}, {"slide_id": str, "state": str})
            .join(ours.select("slide_id", "patient_id", "tiling", tiles="rows"), on="slide_id", how="left")
            .select("slide_id", "patient_id", "tiling", "tiles", "state")
            .sort("slide_id", "tiling")
        )


def _entry(features: Features, table: SlideTable) -> str:
    """What the table calls a slide. An export's file name differs from an id that no file can be named after."""
    return features.path.stem if table.names.naming(features.path.stem) else features.name


def _slide(features: Features, table: SlideTable, header: Slide, mpp: float | None) -> Slide:
    """A slide's own resolution, from the table or its file, comes before the one given for all."""
    if features.kind == "patient":
        return replace(header, patient_id=features.name)
    name = _entry(features, table)
    own = table.mpp(name) or header.mpp
    if mpp and not own:
        placing.check_mpp(features, mpp)
    if (mpp := own or features.mpp or mpp) is not None and not 0 < mpp < math.inf:
        raise InputError(
            f"Its resolution is given as {mpp} µm/px. Put the right one in an mpp column of --slide-table."
        )
    width, height = (header.width, header.height) if header.width else features.size or (None, None)
    listed = table.listed_patient(name)
    return replace(
        header,
        patient_id=listed or table.patient(features.name),
        patient_guessed=not listed,
        mpp=mpp,
        width=width,
        height=height,
    )


def _rule(features: Features, scale: Scale, tiling: str | None, rules: dict[str, TilingRule]) -> TilingRule:
    name = tiling if tiling and scale.um_per_unit else scale.tiling
    if features.rule is not None and name == features.tiling:
        return TilingRule(name, features.rule)
    # Tiles of a fixed number of pixels are as wide as each scanner makes them.
    fixed = {"tile_um": scale.tile_um} if scale.tile_um and features.unit != "px" else {}
    rule = rules.setdefault(name, TilingRule(name, fixed))
    if scale.tile_um and not math.isclose(rule.rule.get("tile_um", scale.tile_um), scale.tile_um, rel_tol=0.02):
        raise InputError(f"Its tiles are {scale.tile_um:g} µm wide, unlike those of {name}. Name another --tiling.")
    return rule


def _encoder(features: Features) -> str | None:
    """Only a plain name is kept: some tools write a path."""
    return model_name(features.encoder) if re.fullmatch(r"\w*[^\W_][\w.+ -]{0,80}", features.encoder) else None


def _provenance(features: Features, slide: Slide, scale: Scale, axes: str | None) -> dict[str, Any]:
    status = features.path.stat()
    seen = repr((status.st_size, status.st_mtime_ns, scale.um_per_unit, scale.tile_um, axes, slide.fingerprint))
    return {
        "imported_from": features.tool,
        "encoder": _encoder(features),
        "source": xxhash.xxh3_64_hexdigest(seen.encode()),
    }
