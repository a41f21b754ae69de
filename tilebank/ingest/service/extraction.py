"""One worker's part: slides through the encoders and into the store. It is the same here, on any GPU and on Ray."""

import base64
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import tee

import numpy as np

from tilebank.errors import MissingDataError, SlideError
from tilebank.ingest.encoding.outputs import embeddings
from tilebank.ingest.service.jobs import SlideJob, SlidePass
from tilebank.ingest.service.misread import LEVELS_CHECKED
from tilebank.ingest.service.results import DONE, FORGOTTEN, NO_TISSUE, STORED, SlideResult, record
from tilebank.ingest.tiles.cutting import TileBatch
from tilebank.ingest.tiles.prefetch import ReaderPool, ReadItem, ReadRequest, SlideOverview, TilingPart
from tilebank.ingest.tiles.previews import DROP_REASONS, draw_preview, with_all_glass
from tilebank.ingest.writer import Stored, Writer, Written
from tilebank.models.tile.runner import Encoded, Runner
from tilebank.store.bank import Bank
from tilebank.store.write.entries import Entry

BLANK_PREVIEW_PX = 160  # it lies in the ledger, since a slide without vectors has no files
MAX_WAITING_BYTES = 192 << 20  # of the other tilings' tiles, while the first one's are encoded


@dataclass(frozen=True)
class _FinishedJob:
    """A job's result, with the entry to write if it has tiles."""

    job: SlideJob
    result: SlideResult
    entry: Entry | None = None

    @classmethod
    def of(cls, job: SlideJob, result: SlideResult, entry: Entry | None = None) -> "_FinishedJob":
        return cls(job, result.under(job.target.name), entry)


@dataclass
class _GatheredTiles:
    """What has arrived of one job's tiles, in the order of arrival."""

    job: SlideJob
    overview: SlideOverview | None = None
    by_verdict: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list, kept=[np.empty((0, 2))]))
    quality: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))
    waiting: list[np.ndarray] = field(default_factory=list)  # tiles that are yet to be encoded
    encoded: list[dict[str, Encoded]] = field(default_factory=list)

    def note(self, item: SlideOverview | TileBatch) -> float:
        """Keep all but the pixels. Returns how many of the job's positions that stands for."""
        by_verdict = item.plan.dropped if isinstance(item, SlideOverview) else {"kept": item.xy, **item.dropped}
        for verdict, xy in by_verdict.items():
            self.by_verdict[verdict].append(xy)
        if isinstance(item, SlideOverview):
            self.overview = item
            return 0
        for name, values in item.quality.items():
            self.quality[name].append(values)
        # Glass takes no time, so each tile that is read stands for its share of it.
        weight = self.job.positions / len(self.overview.plan.xy) if self.overview else 1
        return weight * sum(map(len, by_verdict.values()))


class Extractor:
    """Reads, encodes and stores slides in one worker.

    Calling it yields each job's SlideResult once that is committed, and last the seconds spent on each stage.
    """

    def __init__(self, bank: Bank, runner: Runner, readers: ReaderPool, advance: Callable[[float, int], None]) -> None:
        self.bank = bank
        self.runner = runner
        self.readers = readers
        self.advance = advance
        self._seconds: dict[str, float] = defaultdict(float)

    def __call__(self, passes: Sequence[SlidePass], expected_tiles: int) -> Iterator[SlideResult | dict[str, float]]:
        self.runner.expected_tiles = expected_tiles
        self.bank.refresh()
        self._seconds.clear()
        settled: list[SlideResult] = []
        ours, theirs = tee(self._requests(passes, settled))
        with Writer[list[_FinishedJob]](self.bank, "ingest", publishes=False) as writer:
            for items, (jobs, _) in zip(self.readers.read(request for _, request in theirs), ours, strict=True):
                finished = self._extract(jobs, items)
                began = time.monotonic()
                entries = [item.entry for item in finished if item.entry]
                replaces = any(job.mode == "replace" for job in jobs)
                writer.add(jobs[0].slide, entries, finished, "replace" if replaces else "keep")
                self._seconds["writing"] += time.monotonic() - began
                yield from self._results(writer.committed())
            yield from self._results(writer.wait())
        record(self.bank, settled)
        yield from settled
        yield dict(self._seconds)

    def _requests(
        self, passes: Sequence[SlidePass], settled: list[SlideResult]
    ) -> Iterator[tuple[list[SlideJob], ReadRequest]]:
        """Yield each slide's jobs with their request. Jobs that need no reading go into `settled`."""
        for planned in passes:
            jobs = []
            parts = []
            for job in planned:
                part = self._part(job)
                if isinstance(part, SlideResult):
                    settled.append(part.under(job.target.name))
                else:
                    jobs.append(job)
                    parts.append(part)
            if jobs:
                yield jobs, ReadRequest(jobs[0].file, jobs[0].header, parts)

    def _part(self, job: SlideJob) -> TilingPart | SlideResult:
        """What to read for a job, or why nothing is."""
        snapshot = self.bank.snapshot
        name = job.slide.slide_id
        tiling = job.target.tiling
        stored = Stored(snapshot, job.slide.cohort).vectors(
            slide_id=name, tiling=job.target.name, model=job.target.models
        )
        held = stored[name, job.target.name]
        if job.mode == "add" and len(held) == len(job.target.models):
            return SlideResult(
                job.slide, DONE, held[job.target.models[0]].rows
            )  # a rival, or a lost worker, was quicker
        if not job.grid:
            return TilingPart(tiling, job.positions, guide=job.target.guide, within=job.within)
        if job.chosen is not None:
            return TilingPart(tiling, job.positions, job.chosen)
        try:
            overview = job.mode == "repair" or job.grid.tiling != job.target.name  # a twin has its own preview
            return TilingPart(tiling, job.positions, snapshot.read(job.grid), overview=overview)
        except MissingDataError as error:
            return SlideResult.of(job.slide, error)

    def _extract(self, jobs: Sequence[SlideJob], items: Iterator[ReadItem]) -> list[_FinishedJob]:
        """Encode one slide's tiles for all of its jobs."""
        gathered = [_GatheredTiles(job) for job in jobs]
        file = jobs[0].file
        stamp = jobs[0].slide.details["stamp"]
        left = float(sum(job.positions for job in jobs))

        def batches() -> Iterator[tuple[_GatheredTiles, np.ndarray]]:
            nonlocal left
            asked = time.monotonic()
            for number, item in items:
                arrived = time.monotonic()
                self._seconds["reading"] += arrived - asked
                positions = gathered[number].note(item)
                if isinstance(item, TileBatch):
                    yield gathered[number], item.tiles
                    left -= positions
                    self.advance(positions, len(item.tiles))
                asked = time.monotonic()
                self._seconds["encoding"] += asked - arrived

        try:
            self._encode(gathered, batches())
            if file.stamp()[:2] != stamp[:2]:
                raise SlideError(f"{file.path.name} changed while it was read. Ingest it once it is complete.")
        except SlideError as error:
            return [
                _FinishedJob.of(job, SlideResult.of(job.slide, error, models=list(job.target.models))) for job in jobs
            ]
        finally:
            self.advance(max(left, 0), 0)
        return [self._finish(part) for part in gathered]

    def _encode(self, gathered: list[_GatheredTiles], batches: Iterator[tuple[_GatheredTiles, np.ndarray]]) -> None:
        """Encode the batches of all tilings.

        The first tiling's tiles stream through its encoders. Those of the others wait, and take their turns.
        """
        first, *others = gathered
        ended = False

        def stream() -> Iterator[np.ndarray]:
            nonlocal ended
            waiting = 0
            for part, tiles in batches:
                if part is first:
                    yield tiles
                    continue
                part.waiting.append(tiles)
                waiting += tiles.nbytes
                if waiting > MAX_WAITING_BYTES:
                    return
            ended = True

        while not ended:
            first.encoded.append(self.runner.encode(stream(), first.job.target.models))
            began = time.monotonic()
            for part in others:
                part.encoded.append(self.runner.encode(part.waiting, part.job.target.models))
                part.waiting = []
            if ended:  # otherwise `batches` counts it
                self._seconds["encoding"] += time.monotonic() - began

    def _finish(self, part: _GatheredTiles) -> _FinishedJob:
        """Build a job's result and entry from its gathered tiles."""
        job = part.job
        tiling = part.job.target.tiling
        by_verdict = {verdict: np.concatenate(chunks) for verdict, chunks in part.by_verdict.items()}
        if part.overview:
            by_verdict = with_all_glass(part.overview, tiling, by_verdict)
        if part.overview and not len(by_verdict["kept"]):
            return _FinishedJob.of(job, _no_tissue_result(job, part.overview, by_verdict))
        encoded = {name: Encoded.joined([turn[name] for turn in part.encoded]) for name in job.target.models}
        items = [
            replace(e, provenance={**e.provenance, LEVELS_CHECKED: True}) for e in embeddings(self.runner, encoded)
        ]
        slide = replace(job.slide, details=job.slide.details | {LEVELS_CHECKED: True})
        if not job.grid:
            slide.details[f"tiles {tiling.name}"] = {verdict: len(xy) for verdict, xy in by_verdict.items()}
        entry = Entry(slide, job.target.record, items, by_verdict["kept"], tiling.tile_um)
        if part.overview:
            entry = replace(
                entry,
                sides={"quality": {name: np.concatenate(chunks) for name, chunks in part.quality.items()}},
                attachments={"preview": draw_preview(part.overview, tiling, by_verdict)},
            )
        return _FinishedJob.of(job, SlideResult(job.slide, STORED, len(by_verdict["kept"])), entry)

    def _results(self, slides: list[Written[list[_FinishedJob]]]) -> list[SlideResult]:
        """The result of each job of these slides, after recording why any was not stored."""
        results = []
        gone = []
        for written in slides:
            for item in written.tag:
                if written.is_forgotten:
                    results.append(SlideResult(written.slide, FORGOTTEN).under(item.result.tiling))
                elif written.error and item.entry:
                    results.append(SlideResult.of(written.slide, written.error).under(item.result.tiling))
                else:
                    results.append(item.result)
            if all(item.job.mode == "replace" and item.result.state == NO_TISSUE for item in written.tag):
                gone.append(written.slide)
        record(self.bank, results, gone)
        return results


def _no_tissue_result(job: SlideJob, overview: SlideOverview, by_verdict: dict[str, np.ndarray]) -> SlideResult:
    tiling = job.target.tiling
    dropped = ", ".join(f"{len(xy):,} {DROP_REASONS[verdict]}" for verdict, xy in sorted(by_verdict.items()) if len(xy))
    cause = f"No tile holds tissue ({dropped}). To keep them all, use --background none."
    if not job.header.positions:
        cause = f"It is smaller than one tile of {tiling.tile_um:g} µm. Check its mpp, or lower --tile-um."
    preview = base64.b64encode(draw_preview(overview, tiling, by_verdict, BLANK_PREVIEW_PX)).decode()
    width_um = overview.thumbnail.shape[1] * overview.thumbnail_mpp
    details = {"mpp": job.header.mpp, "preview": preview, "width_um": width_um, LEVELS_CHECKED: True}
    return SlideResult(job.slide, NO_TISSUE, 0, cause, details)
