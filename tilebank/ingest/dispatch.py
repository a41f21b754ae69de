"""Handing slides to the workers that encode them: this process, one for each GPU, or a Ray cluster's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilebank.ingest.extraction import Extractor
from tilebank.ingest.meter import Meter
from tilebank.ingest.planning import Job
from tilebank.ingest.results import FAILED, Result, record
from tilebank.ingest.supply import Readers
from tilebank.ingest.tiling import Tiling
from tilebank.models.encoder import Encoder
from tilebank.models.runner import Runner
from tilebank.store.bank import Bank
from tilebank.teams import Team
from tilebank.workers import WorkerLost

MOST_IN_A_CHUNK = 16


@dataclass(frozen=True)
class Setup:
    """What a worker in another process needs in order to become an Extractor."""

    bank: Bank
    run: tuple[str, str]
    encoders: Sequence[Encoder]
    options: dict[str, Any]  # the Runner's
    tiling: Tiling
    readers: int | None
    timeout: float
    workers: int | None
    ray: str | None

    def hire(self, most: int) -> Team:
        networks = any(encoder.loader != "mean_rgb" for encoder in self.encoders)
        gpus = networks and self.options.get("device") in (None, "auto", "cuda")
        return Team(self._start, workers=self.workers, gpus=gpus, most=most, ray=self.ray)

    def _start(self) -> Any:
        runner, readers = Runner(self.encoders, **self.options), Readers(self.tiling, self.readers, self.timeout)
        return partial(self._work, Extractor(self.bank, runner, readers, lambda positions, tiles: None))

    def _work(self, extractor: Extractor, work: tuple[Sequence[Job], int]) -> Iterator[Any]:
        with self.bank.run(*self.run):
            yield from extractor(*work)


def dispatch(
    setup: Setup, team: Team, jobs: list[Job], runner: Runner, readers: Readers, meter: Meter
) -> Iterator[Result]:
    """Each job's Result, once. `runner` and `readers` serve where the only worker is this process."""
    tiles = sum(job.most_tiles(setup.tiling) for job in jobs) // 3 // team.size  # most of a slide is glass
    here = Extractor(setup.bank, runner, readers, meter.advance)
    left = {job.slide.slide_id: job for job in jobs}
    for item in here(jobs, tiles) if team.in_process else _elsewhere(setup, team, jobs, tiles):
        if not isinstance(item, Result):
            meter.seconds.update(item)
        elif job := left.pop(item.slide.slide_id, None):
            meter.advance(*((0, 0) if team.in_process else (job.positions, item.tiles or 0)), slides=1)
            if item.cause:
                meter.warn(str(item))
            yield item


def _elsewhere(setup: Setup, team: Team, jobs: list[Job], tiles: int) -> Iterator[Any]:
    chunks = list(_chunks(jobs, team.size))
    while chunks:
        work, chunks = [(chunk, tiles) for chunk in chunks], []
        for (chunk, _), item in team.run(work):
            if not isinstance(item, WorkerLost):
                yield item
            elif len(chunk) > 1:  # find the slide that is to blame
                chunks += [[job] for job in chunk]
            else:
                cause = f"Each worker that took it {item}. Check the workers' memory, and run it again."
                record(setup.bank, setup.tiling.name, [result := Result(chunk[0].slide, FAILED, cause=cause)])
                yield result


def _chunks(jobs: list[Job], workers: int) -> Iterator[list[Job]]:
    """Several slides at a time let a worker read ahead. Ever fewer, and ever smaller ones, let all finish together."""
    jobs, first = sorted(jobs, key=lambda job: -job.positions), 0
    while first < len(jobs):
        size = max(1, min(MOST_IN_A_CHUNK, (len(jobs) - first) // (3 * workers)))
        yield jobs[first : first + size]
        first += size
