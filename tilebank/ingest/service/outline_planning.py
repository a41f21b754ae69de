"""Planning an ingest that keeps to outlines: which places of each slide's grid lie within them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tilebank.errors import InputError, MissingDataError, SlideError, listing
from tilebank.ingest.annotations.placing import SlideGeometry
from tilebank.ingest.annotations.within import Within, read_one
from tilebank.ingest.encoding.tile_choice import TilingTarget
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.service.jobs import IngestPlan
from tilebank.ingest.service.planning import IngestPlanner, StoredSlide, stored_scale
from tilebank.ingest.service.results import NONE_CHOSEN, SlideResult
from tilebank.ingest.tiles.prefetch import Header
from tilebank.ingest.tiling import Tiling
from tilebank.store import tilings
from tilebank.store.bank import Bank
from tilebank.store.outlines.outlines import Outlines
from tilebank.store.records import EVERY_TILING, Attachment, Slide, TilingRule, Vectors
from tilebank.store.snapshot import Snapshot


@dataclass(frozen=True, kw_only=True)
class OutlinePlanner(IngestPlanner):
    """A slide notes the outlines that it was cut by, so that its tiles are never taken for those of others."""

    within: Within
    bank: Bank
    _files: dict[str, list[Path]] = field(default_factory=dict)  # of the latest plan's slides
    _unstored: dict[str, Path] = field(default_factory=dict)  # those of them whose outlines the store lacks

    def plan(self, snapshot: Snapshot, files: Sequence[SlideFile]) -> IngestPlan:
        self._files.clear()
        self._files.update(self.within.files(self.as_first_named(snapshot, files)))
        self._unstored.clear()
        return super().plan(snapshot, files)

    def finish(self, slide_ids: Collection[str]) -> None:
        if paths := [self._unstored[name] for name in slide_ids if name in self._unstored]:
            self.within.store(self.bank, self.cohort, paths)

    def _plan_target(
        self,
        target: TilingTarget,
        slides: list[tuple[SlideFile, Slide]],
        held: dict[str, StoredSlide],
        scales: dict[str, float | None],
        plan: IngestPlan,
    ) -> Iterator[SlideResult]:
        asked = [(file, scales[slide.slide_id], stored_scale(held[slide.slide_id])) for file, slide in slides]
        going_on = []
        places = {}
        for (file, slide), header in zip(slides, self.readers.headers(target.tiling, asked), strict=True):
            name = slide.slide_id
            try:
                if isinstance(header, SlideError):
                    raise header
                outlines = self._outlines(slide, header, held[name].slide)
                if outlines is None:
                    yield SlideResult(slide, NONE_CHOSEN, 0, "It has no outlines.")
                    continue
                chosen = outlines.only(self.within.classes)
                outdated = self._outdated(held[name].slide, chosen)
            except (InputError, MissingDataError) as error:
                yield SlideResult.of(slide, error)
                continue
            places[name] = _places_within(chosen, header, target.tiling)
            plan.stale += outdated
            if not places[name].any():
                yield SlideResult(slide, NONE_CHOSEN, 0, "No tile lies half within its outlines.")
                continue
            # Other outlines may hold tissue where the last ones had none.
            held[name] = StoredSlide(held[name].slide) if outdated else replace(held[name], outcome=None)
            going_on.append((file, replace(slide, details=slide.details | {self._note: chosen.digest})))
        first = len(plan.jobs)
        yield from super()._plan_target(target, going_on, held, scales, plan)
        plan.jobs[first:] = [replace(job, within=places[job.slide.slide_id]) for job in plan.jobs[first:]]

    @property
    def _note(self) -> str:
        return f"within {self.within.name}"

    def _outlines(self, slide: Slide, header: Header, stored: Slide | None) -> Outlines | None:
        """A slide's outlines. A file takes the place of others that the store keeps only if asked to."""
        name = slide.slide_id
        is_same_scan = stored is not None and stored.fingerprint in (None, slide.fingerprint)
        kept = self.within.kept(self.bank.snapshot, self.cohort, name) if is_same_scan else None
        if self.within.path is None or name not in self._files:
            return None if self.within.path else kept
        size = (header.width, header.height)
        geometry = SlideGeometry(name, header.mpp_xy, size, header.bounds_origin, not header.given_mpp)
        given = read_one(self._files[name], geometry)
        if kept is not None and kept.digest != given.digest and not self.replace:
            raise InputError(
                f"It has other outlines in the column {self.within.column}. Add --replace, or keep both with "
                "--within-column NAME."
            )
        if kept is None or self.replace:
            self._unstored[name] = self._files[name][0]
        return given

    def _outdated(self, stored: Slide | None, outlines: Outlines) -> list[Vectors]:
        """The vectors of the tiles that a slide's earlier outlines held."""
        if stored is None or stored.details.get(self._note, outlines.digest) == outlines.digest:
            return []
        snapshot = self.bank.snapshot
        rules = snapshot.find(TilingRule)
        names = [rule.tiling for rule in rules if tilings.root_of(rule).rule.get("outlines") == self.within.name]
        held = snapshot.find(Vectors, cohort=self.cohort, slide_id=stored.slide_id)
        outdated = [vectors for vectors in held if vectors.tiling in names]
        changed = "Its outlines have changed since its tiles were cut."
        if outdated and not self.replace:
            models = listing(sorted({vectors.model for vectors in outdated}))
            raise InputError(f"{changed} Add --replace, which drops their {models} vectors.")
        kept = snapshot.find(Attachment, cohort=self.cohort, slide_id=stored.slide_id, tiling=EVERY_TILING)
        lost = [each.name for each in kept if each.name != self.within.column or self.within.path is None]
        if lost and len(outdated) == len(held):  # a slide without vectors goes, and its outlines with it
            raise InputError(
                f"{changed} It has no others, so replacing them would lose its outlines in {listing(lost)}. "
                "Remove the slide, ingest it --within its file, and annotate it again."
            )
        return outdated


def _places_within(outlines: Outlines, header: Header, tiling: Tiling) -> NDArray[np.bool_]:
    """For at least every row and column of a slide's grid, whether its tile lies within the outlines."""
    columns, rows = (np.multiply((header.width, header.height), header.mpp_xy) // tiling.stride_um + 1).astype(int)
    xy = np.indices((rows, columns), np.float64)[::-1].reshape(2, -1).T * tiling.stride_um
    return outlines.holds(xy, tiling.tile_um).reshape(rows, columns)
