"""Handing slides to the workers that encode them: this process, one for each GPU, or a Ray cluster's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilebank.ingest.service.extraction import Extractor
from tilebank.ingest.service.meter import Meter
from tilebank.ingest.service.planning import Pass
from tilebank.ingest.service.results import FAILED, SlideResult, record
from tilebank.ingest.tiles.prefetch import Readers
from tilebank.models.encoder import Encoder
from tilebank.models.tile.runner import Runner
from tilebank.parallel.cluster import Cluster
from tilebank.parallel.pool import WorkerLost
from tilebank.store.bank import Bank

MAX_IN_A_CHUNK = 16


@dataclass(frozen=True)
class Setup:
    """What a worker in another process needs in order to become an Extractor."""

    bank: Bank
    run: tuple[str, str]
    encoders: Sequence[Encoder]
    options: dict[str, Any]  # the Runner's
    readers: int | None
    timeout: float
    workers: int | None
    ray: str | None

    def start_cluster(self, most: int) -> Cluster:
        networks = any(encoder.loader != "mean_rgb" for encoder in self.encoders)
        gpus = networks and self.options.get("device") in (None, "auto", "cuda")
        return Cluster(self._start, workers=self.workers, gpus=gpus, most=most, ray=self.ray)

    def _start(self) -> Any:
        runner, readers = Runner(self.encoders, **self.options), Readers(self.readers, self.timeout)
        return partial(self._work, Extractor(self.bank, runner, readers, lambda positions, tiles: None))

    def _work(self, extractor: Extractor, work: tuple[Sequence[Pass], int]) -> Iterator[Any]:
        with self.bank.run(*self.run):
            yield from extractor(*work)


def dispatch(
    setup: Setup, team: Cluster, passes: list[Pass], runner: Runner, readers: Readers, meter: Meter
) -> Iterator[SlideResult]:
    """Each job's Result, once. `runner` and `readers` serve where the only worker is this process."""
    # Most of a slide is glass.
    tiles = sum(max(job.most_tiles for job in jobs) for jobs in passes) // 3 // team.size
    here = Extractor(setup.bank, runner, readers, meter.advance)
    left = {jobs[0].slide.slide_id: {job.cut.tiling.name: job for job in jobs} for jobs in passes}
    for item in here(passes, tiles) if team.in_process else _elsewhere(setup, team, passes, tiles):
        if not isinstance(item, SlideResult):
            meter.seconds.update(item)
        elif job := left[item.slide.slide_id].pop(item.tiling, None):
            done = not left[item.slide.slide_id]
            meter.advance(*((0, 0) if team.in_process else (job.positions, item.tiles or 0)), slides=int(done))
            if item.cause:
                meter.warn(str(item))
            yield item


def _elsewhere(setup: Setup, team: Cluster, passes: list[Pass], tiles: int) -> Iterator[Any]:
    chunks = list(_chunks(passes, team.size))
    while chunks:
        work, chunks = [(chunk, tiles) for chunk in chunks], []
        for (chunk, _), item in team.run(work):
            if not isinstance(item, WorkerLost):
                yield item
            elif len(chunk) > 1:  # find the slide that is to blame
                chunks += [[jobs] for jobs in chunk]
            else:
                cause = f"Each worker that took it {item}. Check the workers' memory, and run it again."
                results = [SlideResult(job.slide, FAILED, cause=cause, tiling=job.cut.tiling.name) for job in chunk[0]]
                record(setup.bank, results)
                yield from results


def _chunks(passes: list[Pass], workers: int) -> Iterator[list[Pass]]:
    """Several slides at a time let a worker read ahead. Ever fewer, and ever smaller ones, let all finish together."""
    passes, first = sorted(passes, key=lambda jobs: -sum(job.positions for job in jobs)), 0
    while first < len(passes):
        size = max(1, min(MAX_IN_A_CHUNK, (len(passes) - first) // (3 * workers)))
        yield passes[first : first + size]
        first += size
