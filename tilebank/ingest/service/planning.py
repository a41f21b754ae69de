"""Comparing slide files with the store: what is done, what is to do, and what cannot be done."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilebank.errors import SlideError, count, listing
from tilebank.ingest.encoding.tile_choice import TilingTarget
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.service.jobs import IngestPlan, SlideJob
from tilebank.ingest.service.misread import CAUSE, LEVELS_CHECKED, find_misread
from tilebank.ingest.service.results import DONE, FAILED, FORGOTTEN, NO_TISSUE, SlideResult
from tilebank.ingest.tables.slide_table import SlideTable
from tilebank.ingest.tiles.prefetch import Header, ReaderPool
from tilebank.ingest.writer import Stored
from tilebank.output.progress import log, progress
from tilebank.store.records import Attachment, Event, Grid, Outcome, Slide, TileColumns, Vectors
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.batch import merge_slide
from tilebank.store.write.draft import Draft

SAME_SCALE = 0.01
_MEASURES = ("width", "height", "mpp")


@dataclass
class StoredSlide:
    """What the store has of one slide under one tiling."""

    slide: Slide | None = None
    outcome: Outcome | None = None
    grid: Grid | None = None
    guide_grid: Grid | None = None
    models: set[str] = field(default_factory=set)
    damaged: bool = False  # in something other than vectors

    @property
    def tiles(self) -> int | None:
        return self.grid.rows if self.grid else None

    def fingerprint(self, file_stamp: list[int]) -> str | None:
        records: list[Slide | Outcome] = [record for record in (self.slide, self.outcome) if record]
        return next((record.fingerprint for record in records if record.details.get("stamp") == file_stamp), None)


@dataclass(frozen=True)
class IngestPlanner:
    """Compares slide files with the store. It reads headers only, and only of slides that need work."""

    cohort: str
    targets: Sequence[TilingTarget]
    readers: ReaderPool
    table: SlideTable
    mpp: float | None
    replace: bool
    overrule: bool  # whether the table may change a patient that was not guessed

    def plan(self, snapshot: Snapshot, files: Sequence[SlideFile]) -> IngestPlan:
        """Decide what to do with these files. A slide may have a job or a result for each tiling."""
        plan = IngestPlan()
        files = list(self._with_valid_names(self.as_first_named(snapshot, files), plan))
        names = {file.slide_id for file in files}
        first, *others = (self._held(snapshot, target, names) for target in self.targets)
        slides = list(self._one_per_name(list(self._identified(snapshot, files, first, plan)), first, plan))
        self._warn_of_duplicates(snapshot, [slide for _, slide in slides])
        slides = self._without_misread(snapshot, slides, first, plan)
        plan.results = [result.under(target.name) for result in plan.results for target in self.targets]
        scales = self._given_scales([slide.slide_id for _, slide in slides], first)
        for target, held in zip(self.targets, (first, *others), strict=True):
            for vectors in plan.misread:
                if vectors.tiling == target.name:
                    held[vectors.slide_id] = StoredSlide(held[vectors.slide_id].slide)
                elif target.guide and vectors.tiling == target.guide.name:
                    held[vectors.slide_id].guide_grid = None
            plan.results += [
                result.under(target.name) for result in self._plan_target(target, slides, held, scales, plan)
            ]
        overridden = {job.slide.slide_id: 0 for job in plan.jobs if _differ(job.header.mpp, job.header.stated_mpp)}
        if overridden:
            log.warning(
                f"The given mpp overrides the header of {count(len(overridden), 'slide')}: {listing(overridden)}."
            )
        return plan

    def corrections(self, snapshot: Snapshot, plan: IngestPlan) -> list[Event]:
        """New patients and paths of stored slides, and the end of failures that no longer hold."""
        stale = []
        for target in self.targets:
            results = [result for result in plan.results if result.tiling == target.name]
            done = {result.slide.slide_id for result in results if result.state == DONE}
            done -= {result.slide.slide_id for result in results if result.state != DONE}
            outcomes = snapshot.find(Outcome, cohort=self.cohort, slide_id=done, tiling=target.name)
            stale += [outcome for outcome in outcomes if set(outcome.details.get("models", ())) <= set(target.models)]
        touched = [*plan.found, *plan.checked, *plan.misread, *plan.stale, *stale]
        draft = Draft(snapshot, {*plan.patients, *(item.key[1] for item in touched)})
        for slide in plan.found:
            merge_slide(draft, replace(slide, patient_guessed=True), "keep")
        for slide in plan.checked:
            if held := draft.get(Slide, *slide.key):
                draft.put(replace(held, details=held.details | {LEVELS_CHECKED: True}))
        for name, patient in plan.patients.items():
            if held := draft.get(Slide, self.cohort, name):
                draft.put(replace(held, patient_id=patient, patient_guessed=False))
        draft.delete(*stale, *plan.misread)
        # Another shard may have put new vectors in their place since.
        draft.delete(*(vectors for vectors in plan.stale if draft.get(Vectors, *vectors.key) == vectors))
        return draft.events()

    def finish(self, slide_ids: Collection[str]) -> None:
        """Store what follows once these slides of the latest plan are stored."""

    def _plan_target(
        self,
        target: TilingTarget,
        slides: list[tuple[SlideFile, Slide]],
        held: dict[str, StoredSlide],
        scales: dict[str, float | None],
        plan: IngestPlan,
    ) -> Iterator[SlideResult]:
        """Add one tiling's jobs to the plan, and yield the results of the slides that need none."""
        pending = []
        for file, slide in slides:
            decision = self._compare_with_store(target, slide, held[slide.slide_id], scales[slide.slide_id], plan)
            if isinstance(decision, SlideResult):
                yield decision
            else:
                pending.append((file, slide, decision))
        asked = [
            (file, scales[file.slide_id], None if anew else stored_scale(held[file.slide_id]))
            for file, _, anew in pending
        ]
        headers = self.readers.headers(target.tiling, asked)
        for (file, slide, anew), header in zip(progress(pending, unit="header"), headers, strict=True):
            if isinstance(header, SlideError):
                yield SlideResult.of(slide, header)
                continue
            stored = StoredSlide() if anew else held[slide.slide_id]
            if result := self._add_job(target, file, slide, header, stored, anew, plan):
                yield result

    def _without_misread(
        self, snapshot: Snapshot, slides: list[tuple[SlideFile, Slide]], held: dict[str, StoredSlide], plan: IngestPlan
    ) -> list[tuple[SlideFile, Slide]]:
        """The slides, less those that are stored from the wrong places and may not be replaced."""
        stored = [
            (file, kept)
            for file, slide in slides
            if (kept := held[slide.slide_id].slide) and kept.fingerprint == slide.fingerprint
        ]
        refused = set()
        for slide, wrong in find_misread(snapshot, self.readers, stored):
            if not wrong:
                plan.checked.append(slide)
            elif self.replace:
                plan.misread += wrong
            else:
                plan.results.append(SlideResult(slide, FAILED, cause=CAUSE))
                refused.add(slide.slide_id)
        return [(file, slide) for file, slide in slides if slide.slide_id not in refused]

    def as_first_named(self, snapshot: Snapshot, files: Sequence[SlideFile]) -> list[SlideFile]:
        """Give each stored DICOM series the name under which it was stored.

        A series is named after its folder only while it is alone there.
        """
        series = {str(file.path) for file in files if len(file.files) > 1}
        slides = snapshot.find(Slide, cohort=self.cohort) if series else []
        names = {slide.path: slide.slide_id for slide in slides if slide.path in series}
        return [replace(file, slide_id=names.get(str(file.path), file.slide_id)) for file in files]

    def _with_valid_names(self, files: Sequence[SlideFile], plan: IngestPlan) -> Iterator[SlideFile]:
        for file in files:
            path = os.fsencode(file.path).decode(errors="backslashreplace")
            if path == str(file.path) and file.slide_id.strip():
                yield file
            else:
                slide = Slide(self.cohort, Path(path).name, Path(path).name, True, path)
                plan.results.append(
                    SlideResult(slide, FAILED, cause=f"The name of {path} is blank or not UTF-8. Rename it.")
                )

    def _held(self, snapshot: Snapshot, target: TilingTarget, slide_ids: Collection[str]) -> dict[str, StoredSlide]:
        held = {slide_id: StoredSlide() for slide_id in slide_ids}
        stored = Stored(snapshot, self.cohort)
        keys = {"slide_id": slide_ids, "tiling": target.name}
        for slide in snapshot.find(Slide, cohort=self.cohort, slide_id=slide_ids):
            held[slide.slide_id].slide = slide
        for outcome in snapshot.find(Outcome, cohort=self.cohort, **keys):
            held[outcome.slide_id].outcome = outcome
        for (slide_id, _), models in stored.vectors(**keys, model=target.models).items():
            held[slide_id].models = set(models)
        for grid in _with_positions(stored.sound(Grid, **keys)):
            held[grid.slide_id].grid = grid
        if target.guide:
            for grid in _with_positions(stored.sound(Grid, slide_id=slide_ids, tiling=target.guide.name)):
                held[grid.slide_id].guide_grid = grid
        damaged: list[Grid | TileColumns | Attachment] = [
            *_with_positions(stored.damaged(Grid, **keys)),
            *stored.damaged(TileColumns, **keys, name="quality"),
            *stored.damaged(Attachment, **keys, name="preview"),
        ]
        for part in damaged:
            held[part.slide_id].damaged = True
        return held

    def _identified(
        self, snapshot: Snapshot, files: Sequence[SlideFile], held: dict[str, StoredSlide], plan: IngestPlan
    ) -> Iterator[tuple[SlideFile, Slide]]:
        """Each file with its record and fingerprint. A file that is untouched since it was stored is not opened."""
        cohort = Stored(snapshot, self.cohort)
        unknown = []
        for file in files:
            name = file.slide_id
            listed = self.table.listed_patient(file.slide_id)
            slide = Slide(self.cohort, name, self.table.patient(name), not listed, str(file.path))
            if (stored := held[name].slide) and not listed:
                slide = replace(slide, patient_id=stored.patient_id, patient_guessed=stored.patient_guessed)
            try:
                if cohort.refuses(slide):
                    cause = (
                        f"It is stored, but its patient is forgotten. Forget {stored.patient_id} too." if stored else ""
                    )
                    plan.results.append(SlideResult(slide, FORGOTTEN, cause=cause))
                    continue
                slide = replace(slide, details={"stamp": file.stamp()})
            except SlideError as error:
                plan.results.append(SlideResult.of(slide, error))
                continue
            if fingerprint := held[name].fingerprint(slide.details["stamp"]):
                yield file, replace(slide, fingerprint=fingerprint)
            else:
                unknown.append((file, slide))
        fingerprints = self.readers.fingerprints([file for file, _ in unknown])
        for (file, slide), found in zip(progress(unknown, unit="file"), fingerprints, strict=True):
            if isinstance(found, SlideError):
                plan.results.append(SlideResult.of(slide, found))
            elif cohort.refuses(replace(slide, fingerprint=found)):
                plan.results.append(SlideResult(slide, FORGOTTEN))
            else:
                yield file, replace(slide, fingerprint=found)

    def _one_per_name(
        self, slides: list[tuple[SlideFile, Slide]], held: dict[str, StoredSlide], plan: IngestPlan
    ) -> Iterator[tuple[SlideFile, Slide]]:
        """Yield one file for each slide id.

        Equal files under one name are one slide. Of different ones, only that which is already stored goes on.
        """
        named: dict[str, dict[str | None, tuple[SlideFile, Slide]]] = defaultdict(dict)
        for file, slide in sorted(slides, key=lambda pair: pair[0].path):
            named[slide.slide_id].setdefault(slide.fingerprint, (file, slide))
        for name, rivals in named.items():
            paths = listing(file.path for file, _ in rivals.values())
            stored = held[name].slide
            for file, slide in rivals.values():
                if len(rivals) == 1 or (stored and stored.fingerprint == slide.fingerprint):
                    yield file, slide
                else:
                    cause = f"Different files share the slide id {name}: {paths}. Rename all but one."
                    plan.results.append(SlideResult(slide, FAILED, cause=cause))

    def _warn_of_duplicates(self, snapshot: Snapshot, slides: list[Slide]) -> None:
        names = defaultdict(set)
        for cohort, name, fingerprint in snapshot.table(Slide).select("cohort", "slide_id", "fingerprint").rows():
            names[fingerprint].add(name if cohort == self.cohort else f"{cohort}/{name}")
        new = [slide for slide in slides if slide.slide_id not in names[slide.fingerprint]]
        for slide in new:
            names[slide.fingerprint].add(slide.slide_id)
        if copies := {" = ".join(sorted(names[s.fingerprint])) for s in new if len(names[s.fingerprint]) > 1}:
            log.warning(f"Duplicates, with the same content under several names: {listing(sorted(copies))}.")

    def _given_scales(self, slide_ids: list[str], held: dict[str, StoredSlide]) -> dict[str, float | None]:
        """The mpp that the user gives each slide: the table's, or else --mpp.

        Where --mpp serves some slides, those that are stored at their header's mpp keep it.
        """
        stored = {name: slide for name in slide_ids if (slide := held[name].slide)}
        spared = {
            name
            for name, slide in stored.items()
            if slide.details.get("mpp_source") == "header" and _differ(self.mpp, slide.mpp) and not self.replace
        }
        if len(spared) == len(slide_ids):  # so it can only be a correction
            spared = set()
        elif spared:
            names = listing(sorted(spared))
            log.warning(f"These stay at their header's mpp, as they were stored, unless you add --replace: {names}.")
        return {name: self.table.mpp(name) or (None if name in spared else self.mpp) for name in slide_ids}

    def _compare_with_store(
        self, target: TilingTarget, slide: Slide, held: StoredSlide, mpp: float | None, plan: IngestPlan
    ) -> SlideResult | bool:
        """A result, if the slide need not be opened. Otherwise, whether it takes the place of a stored one."""
        stored = held.slide
        outcome = held.outcome
        if stored:
            if not slide.patient_guessed and (stored.patient_guessed or stored.patient_id != slide.patient_id):
                if not (stored.patient_guessed or self.overrule):
                    # The other patient's id stays out of the store, where `forget` would not find it.
                    cause = f"It is stored under patient {stored.patient_id}, and the slide table names another."
                    return SlideResult(stored, FAILED, cause=f"{cause} Correct the table, or add --replace.")
                plan.patients[slide.slide_id] = slide.patient_id
            other_file = stored.fingerprint not in (None, slide.fingerprint)
            if other_file or _differ(mpp, stored.mpp):
                source = stored.path if stored.path and stored.path != slide.path else "an earlier file"
                other = f"from {source}, and {slide.path} has other content"
                how = other if other_file else f"at {stored.mpp:g} mpp, not {mpp:g}"
                cause = f"{slide.slide_id} is already stored, {how}. Add --replace to store it anew, or rename it."
                return True if self.replace else SlideResult(slide, FAILED, cause=cause)
            if held.models.issuperset(target.models) and stored.fingerprint and not held.damaged:
                if stored.path != slide.path and not Path(stored.path or "").is_file():
                    plan.found.append(slide)
                return SlideResult(slide, DONE, held.tiles)
        # Release 0.2.0 missed smears and pale fat, so what it called bare is looked at once more.
        bare = outcome and outcome.state == NO_TISSUE and LEVELS_CHECKED in outcome.details
        if outcome and bare and outcome.fingerprint == slide.fingerprint:
            same_scale = not _differ(mpp, outcome.details.get("mpp"))
            if same_scale:
                return SlideResult(slide, NO_TISSUE, 0, outcome.cause, outcome.details)
        return False

    def _add_job(
        self,
        target: TilingTarget,
        file: SlideFile,
        slide: Slide,
        header: Header,
        held: StoredSlide,
        anew: bool,
        plan: IngestPlan,
    ) -> SlideResult | None:
        """Add a job to the plan, or return why there is none."""
        details = slide.details | {"mpp_source": "user" if header.given_mpp else "header", "reader": header.reader}
        slide = replace(slide, mpp=header.mpp, width=header.width, height=header.height, details=details)
        missing = tuple(model for model in target.models if model not in held.models)
        # A slide that was pulled or imported has no fingerprint, so its measures have to vouch for the file.
        if (stored := held.slide) and any(_differ(getattr(stored, n), getattr(slide, n)) for n in _MEASURES):
            was, now = (", ".join(f"{n} {v:g}" for n in _MEASURES if (v := getattr(s, n))) for s in (stored, slide))
            cause = f"{slide.slide_id} is stored with {was}, but this file has {now}. Rename it, or remove that slide."
            return SlideResult(slide, FAILED, cause=cause)
        if held.damaged:
            # Without its grid the slide is tiled anew, perhaps otherwise, so no model can be spared.
            models = (missing or target.models[:1]) if held.grid else target.models
            plan.jobs.append(SlideJob(slide, file, header, replace(target, models=models), held.grid, "repair"))
        elif missing:
            grid = held.grid or held.guide_grid
            mode = "replace" if anew else "add"
            plan.jobs.append(SlideJob(slide, file, header, replace(target, models=missing), grid, mode))
        else:
            plan.found.append(slide)
            return SlideResult(slide, DONE, held.tiles)
        return None


def _with_positions(grids: list[Grid]) -> list[Grid]:
    return [grid for grid in grids if grid.layout == "tiles"]


def stored_scale(held: StoredSlide) -> float | None:
    """The scale that a stored slide has to keep. Another tool's claim does not overrule the header."""
    return held.slide.mpp if held.slide and (held.grid or held.slide.details.get("mpp_source")) else None


def _differ(one: float | None, other: float | None) -> bool:
    return bool(one and other and not math.isclose(one, other, rel_tol=SAME_SCALE))
