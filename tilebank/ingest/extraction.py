"""One worker's part: slides through the encoders and into the store. It is the same here, on any GPU and on Ray."""

import base64
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import tee

import numpy as np

from tilebank.errors import ConflictError, ForgottenError, MissingDataError, SlideError
from tilebank.ingest.outputs import embeddings
from tilebank.ingest.planning import Job
from tilebank.ingest.previews import draw_preview
from tilebank.ingest.results import DONE, FORGOTTEN, NO_TISSUE, STORED, Result, record
from tilebank.ingest.supply import Order, Overview, Readers
from tilebank.ingest.tiles import TileBatch
from tilebank.models.runner import Runner
from tilebank.store.bank import Bank
from tilebank.store.entries import Entry
from tilebank.store.records import TilingRule, Vectors
from tilebank.store.writing import Batch

# Encoding waits for the disk once this much is unwritten.
MOST_UNWRITTEN, MOST_UNWRITTEN_BYTES = 64, 128 << 20
BLANK_PREVIEW_PX = 160  # it lies in the ledger, since a slide without vectors has no files


@dataclass(frozen=True)
class _Finished:
    job: Job
    result: Result
    entry: Entry | None = None


class Extractor:
    """Calling it on jobs yields each slide's Result once that is committed, and last the seconds spent on what."""

    def __init__(self, bank: Bank, runner: Runner, readers: Readers, advance: Callable[[float, int], None]) -> None:
        self.bank, self.runner, self.readers, self.advance = bank, runner, readers, advance
        self.tiling = readers.tiling
        self._seconds: dict[str, float] = defaultdict(float)
        self._unwritten: deque[_Finished] = deque()

    def __call__(self, jobs: Sequence[Job], expected_tiles: int) -> Iterator[Result | dict[str, float]]:
        self.runner.expected_tiles = expected_tiles
        self.bank.refresh()
        self._seconds.clear()
        settled: list[Result] = []
        writes: deque[Future[list[Result]]] = deque()
        ours, theirs = tee(self._orders(jobs, settled))
        # Leaving the block waits for the writes, so that an interruption loses only the slide in hand.
        with ThreadPoolExecutor(1) as writer:
            for items, (job, _) in zip(self.readers.read(order for _, order in theirs), ours, strict=True):
                self._unwritten.append(self._extract(job, items))
                writes.append(writer.submit(self._write_waiting))
                entries = [item.entry for item in self._unwritten.copy() if item.entry]
                nbytes = sum(embedding.vectors.nbytes for entry in entries for embedding in entry.embeddings)
                if len(entries) > MOST_UNWRITTEN or (len(entries) > 1 and nbytes > MOST_UNWRITTEN_BYTES):
                    began = time.monotonic()
                    writes[-len(entries)].result()
                    self._seconds["writing"] += time.monotonic() - began
                while writes and writes[0].done():
                    yield from writes.popleft().result()
        yield from (result for write in writes for result in write.result())
        record(self.bank, self.tiling.name, settled)
        yield from settled
        yield dict(self._seconds)

    def _orders(self, jobs: Sequence[Job], settled: list[Result]) -> Iterator[tuple[Job, Order]]:
        for job in jobs:
            snapshot, keys = self.bank.snapshot, {"cohort": job.slide.cohort, "slide_id": job.slide.slide_id}
            found = snapshot.find(Vectors, **keys, tiling=self.tiling.name, model=job.models)
            sound = [vectors for vectors in found if vectors.file not in snapshot.damaged]
            if job.mode == "add" and len(sound) == len(job.models):  # a rival, or a lost worker, was quicker
                settled.append(Result(job.slide, DONE, sound[0].rows))
                continue
            try:
                yield job, Order(job.file, job.header, snapshot.read(job.grid) if job.grid else None)
            except MissingDataError as error:
                settled.append(Result.of(job.slide, error))

    def _extract(self, job: Job, items: Iterator[Overview | TileBatch]) -> _Finished:
        overviews: list[Overview] = []
        places: dict[str, list[np.ndarray]] = defaultdict(list, kept=[np.empty((0, 2))])
        quality: dict[str, list[np.ndarray]] = defaultdict(list)
        passed = 0.0

        def tiles() -> Iterator[np.ndarray]:
            nonlocal passed
            asked = time.monotonic()
            for item in items:
                arrived = time.monotonic()
                self._seconds["reading"] += arrived - asked
                fates = item.plan.dropped if isinstance(item, Overview) else {"kept": item.xy, **item.dropped}
                for fate, xy in fates.items():
                    places[fate].append(xy)
                if isinstance(item, Overview):
                    overviews.append(item)
                else:
                    for name, values in item.quality.items():
                        quality[name].append(values)
                    yield item.tiles
                    # Glass takes no time, so each tile that is read stands for its share of it.
                    weight = job.positions / len(overviews[0].plan.xy) if overviews else 1
                    passed += (positions := weight * sum(map(len, fates.values())))
                    self.advance(positions, len(item.tiles))
                asked = time.monotonic()
                self._seconds["encoding"] += asked - arrived

        try:
            encoded = self.runner.encode(tiles(), job.models)
            if job.file.stamp()[:2] != job.slide.details["stamp"][:2]:
                raise SlideError(f"{job.file.path.name} changed while it was read. Ingest it once it is complete.")
        except SlideError as error:
            return _Finished(job, Result.of(job.slide, error, models=list(job.models)))
        finally:
            self.advance(max(job.positions - passed, 0), 0)
        fates = {fate: np.concatenate(parts) for fate, parts in places.items()}
        if not len(xy := fates["kept"]):
            return _Finished(job, self._blank(job, overviews[0], fates))
        rule = TilingRule(self.tiling.name, self.tiling.rule)
        entry = Entry(job.slide, rule, embeddings(self.runner.outputs, encoded), xy, self.tiling.tile_um)
        if overviews:
            counts = {f"tiles {self.tiling.name}": {fate: len(xy) for fate, xy in fates.items()}}
            entry = replace(
                entry,
                slide=replace(job.slide, details=job.slide.details | counts),
                sides={"quality": {name: np.concatenate(parts) for name, parts in quality.items()}},
                attachments={"preview": draw_preview(overviews[0], self.tiling, fates)},
            )
        return _Finished(job, Result(job.slide, STORED, len(xy)), entry)

    def _blank(self, job: Job, overview: Overview, fates: dict[str, np.ndarray]) -> Result:
        dropped = ", ".join(f"{len(xy):,} {fate.replace('_', ' ')}" for fate, xy in sorted(fates.items()) if len(xy))
        cause = f"No tile holds tissue ({dropped}). To keep them all, use --background none."
        if not job.header.positions:
            cause = f"It is smaller than one tile of {self.tiling.tile_um:g} µm. Check its mpp, or lower --tile-um."
        preview = base64.b64encode(draw_preview(overview, self.tiling, fates, BLANK_PREVIEW_PX)).decode()
        return Result(job.slide, NO_TISSUE, 0, cause, {"mpp": job.header.mpp, "preview": preview})

    def _write_waiting(self) -> list[Result]:
        """All that has piled up becomes one commit, so a slow disk costs a small slide little."""
        group = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        results = self._store([item for item in group if item.entry])
        results += [item.result for item in group if not item.entry]
        gone = [item.job.slide for item in group if item.job.mode == "replace" and item.result.state == NO_TISSUE]
        record(self.bank, self.tiling.name, results, gone)
        return results

    def _store(self, group: list[_Finished]) -> list[Result]:
        try:
            with Batch(self.bank, "ingest") as batch, ThreadPoolExecutor(4) as threads:  # each file waits for a sync
                modes = ["replace" if item.job.mode == "replace" else "keep" for item in group]
                list(threads.map(batch.add, [item.entry for item in group], modes))
        except (ConflictError, MissingDataError) as error:
            if len(group) > 1:
                return [result for item in group for result in self._store([item])]
            slide = group[0].job.slide
            return [Result(slide, FORGOTTEN) if isinstance(error, ForgottenError) else Result.of(slide, error)]
        return [item.result for item in group]
