"""Planning new models for tiles that are stored: which are left to encode, and whether each file is their slide."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tilebank.errors import ConflictError, MissingDataError, SlideError, count, listing
from tilebank.ingest.encoding.tile_choice import TilingTarget
from tilebank.ingest.fitting import SlideHeader
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.service.jobs import IngestPlan, SlideJob
from tilebank.ingest.service.misread import CAUSE, find_misread
from tilebank.ingest.service.planning import IngestPlanner, StoredSlide
from tilebank.ingest.service.results import DONE, FAILED, NONE_CHOSEN, SlideResult
from tilebank.ingest.tiles.cutting import Positions
from tilebank.ingest.tiles.prefetch import Header
from tilebank.ingest.writer import Stored
from tilebank.output.progress import log, progress
from tilebank.store import tilings
from tilebank.store.records import Grid, Slide, TilingRule, Vectors
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.entries import positions_id


@dataclass(frozen=True)
class Chooser:
    """Picks some tiles of each grid, by slide. They are stored under `tiling`."""

    tiling: TilingRule
    choose: Callable[[Sequence[Grid]], dict[str, Positions]]


@dataclass(frozen=True, kw_only=True)
class GridPlanner(IngestPlanner):
    """Plans the tiles of the tiling `source`. It opens only the files of slides that lack a model."""

    source: str
    slide_ids: Collection[str]  # all that are selected, in any shard
    chooser: Chooser | None
    slide_models: Collection[str]  # what the run's slide encoders give

    def plan(self, snapshot: Snapshot, files: Sequence[SlideFile]) -> IngestPlan:
        plan = IngestPlan()
        slides = {slide.slide_id: slide for slide in snapshot.find(Slide, cohort=self.cohort)}
        grids = _grids_under(snapshot, self.cohort, self.source)
        chosen = self._choose(snapshot, grids, plan)
        stale = {vectors.key for vectors in plan.stale}
        held = Stored(snapshot, self.cohort).vectors(tiling={target.name for target in self.targets})
        lacking: dict[str, list[TilingTarget]] = defaultdict(list)
        for name in dict.fromkeys(file.slide_id for file in files):
            for target in self.targets:
                own = {model: each for model, each in held[name, target.name].items() if each.key not in stale}
                missing = tuple(model for model in target.models if model not in own)
                if not missing:
                    result = SlideResult(slides[name], DONE, own[target.models[0]].rows)
                elif cause := self._flaw(snapshot, grids.get(name)):
                    result = SlideResult(slides[name], FAILED, cause=cause, details={"models": list(missing)})
                elif self.chooser and name not in chosen:
                    result = SlideResult(slides[name], FAILED, cause="Its files are damaged. Run `tilebank verify`.")
                elif self.chooser and not len(chosen[name]):
                    result = SlideResult(slides[name], NONE_CHOSEN, 0, "No tile meets the condition.")
                else:
                    lacking[name].append(replace(target, models=missing))
                    continue
                plan.results.append(result.under(target.name))
        refused = IngestPlan()
        needed = [file for file in files if file.slide_id in lacking]
        for file, slide, header in self._fitting(snapshot, needed, slides, grids, refused):
            grid = grids[slide.slide_id]
            for target in lacking[slide.slide_id]:
                sized = replace(
                    target, tiling=replace(target.tiling, tile_um=grid.tile_um or 0), stored_as=target.record
                )
                xy = chosen.get(slide.slide_id)
                plan.jobs.append(SlideJob(slide, file, header, sized, grid, chosen=xy))
        plan.results += [
            replace(result, details={"models": list(target.models)}, tiling=target.name)
            for result in refused.results
            for target in lacking[result.slide.slide_id]
        ]
        return plan

    def _flaw(self, snapshot: Snapshot, grid: Grid | None) -> str | None:
        """Why a slide's tiles cannot be cut again."""
        if grid is None or grid.layout != "tiles":
            return (
                f"Its rows under {self.source} have no positions. "
                "Import files that hold coordinates, with --slides or --mpp to place them."
            )
        if not grid.tile_um or grid.tile_um < 1:
            return f"The size of its tiles under {self.source} is unknown. Store them again with --tile-um (tile_um=)."
        if grid.file in snapshot.damaged:
            return f"Its positions under {self.source} are damaged. Ingest or import it again, without --tiling."
        return None

    def _choose(self, snapshot: Snapshot, grids: dict[str, Grid], plan: IngestPlan) -> dict[str, Positions]:
        """The chosen tiles. Vectors of an earlier choice are dropped in every slide, so that two are never mixed."""
        if self.chooser is None:
            return {}
        name = self.chooser.tiling.tiling
        earlier = [g for g in snapshot.find(Grid, cohort=self.cohort, tiling=name) if g.layout == "tiles"]
        wanted = {*self.slide_ids, *(grid.slide_id for grid in earlier)}
        chosen = self.chooser.choose(
            [g for g in grids.values() if g.slide_id in wanted and not self._flaw(snapshot, g)]
        )
        changed = {
            grid.slide_id
            for grid in earlier
            if grid.slide_id in chosen and grid.grid != positions_id(chosen[grid.slide_id])
        }
        if not changed:
            return chosen
        below = [tiling for tiling, above in tilings.ancestors(snapshot).items() if name in above]
        plan.stale = snapshot.find(Vectors, cohort=self.cohort, slide_id=changed, tiling=[name, *below])
        named = {*self.slide_models, *(model for target in self.targets for model in target.models)}
        slides = f"{count(len(changed), 'slide')} ({listing(sorted(changed))})"
        others = sorted(
            {vectors.model for vectors in plan.stale if vectors.model not in named or vectors.tiling != name}
        )
        if others and not self.replace:
            raise ConflictError(
                f"Other tiles are chosen now in {slides}, where {name} holds {listing(others)} for the earlier choice. "
                "Name those models too, or add --replace to drop them there."
            )
        log.info(f"Other tiles are chosen now in {slides}, so the earlier ones give way.")
        return chosen

    def _fitting(
        self,
        snapshot: Snapshot,
        files: Sequence[SlideFile],
        slides: dict[str, Slide],
        grids: dict[str, Grid],
        refused: IngestPlan,
    ) -> Iterator[tuple[SlideFile, Slide, Header]]:
        """The files that are the slides which their tiles were cut from, each with the scale that placed those."""

        def refuse(slide: Slide, cause: str) -> None:
            refused.results.append(SlideResult(slide, FAILED, cause=cause))

        for stored in (slides[file.slide_id] for file in files if not file.files):
            where = f"is no longer at {stored.path}" if stored.path else "is unknown to the store"
            refuse(stored, f"The file of {stored.slide_id} {where}. Give it, or its folder, as PATH.")
        held = {file.slide_id: StoredSlide(slides[file.slide_id]) for file in files}
        identified = list(self._identified(snapshot, [file for file in files if file.files], held, refused))
        same = []
        for file, slide in self._one_per_name(identified, held, refused):
            if slides[slide.slide_id].fingerprint in (None, slide.fingerprint):
                same.append((file, slide))
            else:
                refuse(slide, f"{file.path} is not the file that {slide.slide_id} was stored from. Give that one.")
        checked = find_misread(snapshot, self.readers, [(file, slides[file.slide_id]) for file, _ in same])
        misread = {slide.slide_id for slide, wrong in checked if wrong}
        asked = [(file, None, _placing_mpp(slides[file.slide_id])) for file, _ in same]
        for (file, slide), header in zip(progress(same, unit="header"), self.readers.headers(None, asked), strict=True):
            stored = slides[slide.slide_id]
            if slide.slide_id in misread:
                refuse(slide, f"{CAUSE} Leave out --tiling for that.")
            elif isinstance(header, SlideError):
                refused.results.append(SlideResult.of(slide, header))
            else:
                try:
                    placed = _as_placed(snapshot, file, header, stored, grids[slide.slide_id])
                except (SlideError, MissingDataError) as error:
                    refuse(slide, str(error))
                else:
                    yield file, _with_header(slide, stored, placed), placed


def _grids_under(snapshot: Snapshot, cohort: str, tiling: str) -> dict[str, Grid]:
    """Each slide's grid. Where its models lie on several, it is the one with the most tiles."""
    grids = snapshot.find(Grid, cohort=cohort, tiling=tiling)
    return {g.slide_id: g for g in sorted(grids, key=lambda g: (g.layout == "tiles", g.rows, g.grid))}


def _placing_mpp(slide: Slide) -> float | None:
    """The scale by which a stored slide's positions became µm, unless they came so."""
    return slide.mpp or slide.details.get("implied_mpp")


def _as_placed(snapshot: Snapshot, file: SlideFile, header: Header, stored: Slide, grid: Grid) -> Header:
    """The header at the very scale that placed the tiles. Raises if the file's measures do not fit them."""
    if (mpp := _placing_mpp(stored)) and not math.isclose(mpp, header.mpp):  # a 1,000th is a tile at the far edge
        header = replace(header, mpp=mpp, given_mpp=mpp)
    if stored.fingerprint is None:
        stated = SlideHeader(str(file.path), header.width, header.height, header.stated_mpp)
        stated.require_size(stored.width, stored.height)
        if stored.width is None:  # in a file of the known size, the mpp that was given overrules the header
            stated.require_mpp(mpp)
        stated.require_inside(snapshot.read(grid), grid.tile_um, (header.mpp, header.mpp))
    return header


def _with_header(slide: Slide, stored: Slide, header: Header) -> Slide:
    """What the store learns of a slide from its file. The scale that it has stays."""
    slide = replace(slide, width=header.width, height=header.height, details=slide.details | {"reader": header.reader})
    if _placing_mpp(stored):
        return slide
    return replace(slide, mpp=header.mpp, details=slide.details | {"mpp_source": "header"})
