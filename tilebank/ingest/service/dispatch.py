"""Handing slides to the workers that encode them: this process, one for each GPU, or a Ray cluster's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilebank.ingest.service.extraction import Extractor
from tilebank.ingest.service.jobs import SlidePass
from tilebank.ingest.service.meter import ProgressMeter
from tilebank.ingest.service.results import FAILED, SlideResult, record
from tilebank.ingest.tiles.prefetch import ReaderPool
from tilebank.models.encoder import Encoder
from tilebank.models.tile.runner import Runner
from tilebank.parallel.cluster import Cluster
from tilebank.parallel.pool import WorkerLost
from tilebank.store.bank import Bank

MAX_CHUNK_SLIDES = 16


@dataclass(frozen=True)
class WorkerSetup:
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
        runner = Runner(self.encoders, **self.options)
        readers = ReaderPool(self.readers, self.timeout)
        return partial(self._work, Extractor(self.bank, runner, readers, lambda positions, tiles: None))

    def _work(self, extractor: Extractor, work: tuple[Sequence[SlidePass], int]) -> Iterator[Any]:
        with self.bank.run(*self.run):
            yield from extractor(*work)


def dispatch(
    setup: WorkerSetup,
    cluster: Cluster,
    passes: list[SlidePass],
    runner: Runner,
    readers: ReaderPool,
    meter: ProgressMeter,
) -> Iterator[SlideResult]:
    """Run the passes and yield each job's result once. `runner` and `readers` serve if this is the only worker."""
    # Most of a slide is glass.
    tiles = sum(max(job.most_tiles for job in jobs) for jobs in passes) // 3 // cluster.size
    here = Extractor(setup.bank, runner, readers, meter.advance)
    left = {jobs[0].slide.slide_id: list(jobs) for jobs in passes}
    items = here(passes, tiles) if cluster.in_process else _run_on_cluster(setup, cluster, passes, tiles)
    for item in items:
        if not isinstance(item, SlideResult):
            meter.seconds.update(item)
        elif job := next((job for job in left[item.slide.slide_id] if job.target.name == item.tiling), None):
            left[item.slide.slide_id].remove(job)
            done = not left[item.slide.slide_id]
            if cluster.in_process:  # the extractor has counted its tiles already
                meter.advance(0, 0, slides=int(done))
            else:
                meter.advance(job.positions, item.tiles or 0, slides=int(done))
            if item.cause:
                meter.warn(str(item))
            yield item


def _run_on_cluster(setup: WorkerSetup, cluster: Cluster, passes: list[SlidePass], tiles: int) -> Iterator[Any]:
    """Run the passes in other processes. A chunk whose worker is lost is tried again slide by slide."""
    chunks = list(_chunks(passes, cluster.size))
    while chunks:
        work = [(chunk, tiles) for chunk in chunks]
        chunks = []
        for (chunk, _), item in cluster.run(work):
            if not isinstance(item, WorkerLost):
                yield item
            elif len(chunk) > 1:  # find the slide that is to blame
                chunks += [[jobs] for jobs in chunk]
            else:
                cause = f"Each worker that took it {item}. Check the workers' memory, and run it again."
                results = [SlideResult(job.slide, FAILED, cause=cause, tiling=job.target.name) for job in chunk[0]]
                record(setup.bank, results)
                yield from results


def _chunks(passes: list[SlidePass], workers: int) -> Iterator[list[SlidePass]]:
    """Group the passes into chunks for the workers, the largest slides first.

    Several slides at a time let a worker read ahead. Ever fewer, and ever smaller ones, let all finish together.
    """
    passes = sorted(passes, key=lambda jobs: -sum(job.positions for job in jobs))
    first = 0
    while first < len(passes):
        size = max(1, min(MAX_CHUNK_SLIDES, (len(passes) - first) // (3 * workers)))
        yield passes[first : first + size]
        first += size
