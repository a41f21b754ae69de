"""`ingest`: whole slides into a store."""

import math
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl
import xxhash

from tilebank.errors import InputError, count, listing
from tilebank.ingest.estimate import estimate, most_tiles
from tilebank.ingest.extraction import Extractor, record
from tilebank.ingest.inbox import Inbox
from tilebank.ingest.meter import Meter
from tilebank.ingest.outputs import require_recipes
from tilebank.ingest.planning import (
    DONE,
    FAILED,
    FORGOTTEN,
    NO_TISSUE,
    STORED,
    TO_DO,
    UNSUPPORTED,
    Job,
    Plan,
    Planner,
    Result,
)
from tilebank.ingest.readers import SlideFile, find_slides
from tilebank.ingest.readers.slide import GIVEN_MPP
from tilebank.ingest.slide_encoding import check_inputs, encode_slides
from tilebank.ingest.slide_table import read_slide_table
from tilebank.ingest.supply import Readers
from tilebank.ingest.tiling import Tiling
from tilebank.models import weights
from tilebank.models.catalogue import resolve_all
from tilebank.models.encoder import Encoder, SlideEncoder
from tilebank.models.runner import Runner
from tilebank.progress import log
from tilebank.store.bank import Bank
from tilebank.store.draft import Draft, require_same
from tilebank.store.folder import Folder
from tilebank.store.guards import check_cohort_name
from tilebank.store.ledger import exists
from tilebank.store.records import Commit, Event, Outcome, Slide, TilingRule, Vectors
from tilebank.store.snapshot import Snapshot
from tilebank.store.table import publish
from tilebank.store.writing import merge_slide
from tilebank.workers import MOST_WORKERS, Team, WorkerLost

PathLike = str | os.PathLike[str]
COLUMNS = {"slide_id": pl.String, "patient_id": pl.String, "state": pl.String, "tiles": pl.Int64, "cause": pl.String}
PUBLISH_EVERY_S = 60
MOST_IN_A_CHUNK = 16


class IngestError(InputError):
    """Some slides failed, and the others are stored. `slides` is what `ingest` would have returned."""

    slides: pl.DataFrame


def ingest(
    bank: Bank | PathLike,
    paths: PathLike | Iterable[PathLike] = (),
    *,
    cohort: str,
    models: Any,
    slide_table: Any = None,
    mpp: float | None = None,
    replace: bool = False,
    dry_run: bool = False,
    watch: bool = False,
    settle: float = 5,
    timeout: float = 600,
    readers: int | None = None,
    workers: int | None = None,
    shard: str | None = None,
    ray: str | None = None,
    **options: Any,
) -> pl.DataFrame:
    """Cut slides into tiles, and store each model's vectors. Running it again does only what is left.

    Returns a row for each slide, with its state. If any failed, the others are stored and IngestError is raised.
    Other options are the tiling's (`tile_um`, `tile_px`, `background`, `overlap`, `max_tiles`, `seed`, `colour`) and
    the encoders' (`mean_token`, `device`, `precision`, `batch_size`, `compile`). docs/ingest.md explains them all.
    Given a location for `bank`, it creates a missing store, but only once the arguments have passed their checks.
    """
    cutting = {name: options.pop(name) for name in Tiling().rule if name in options}
    tiling, paths = Tiling(**cutting), [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    check_cohort_name(cohort)
    _check_numbers(mpp=mpp, timeout=timeout, settle=settle, readers=readers, workers=workers)
    part, (encoders, slide_encoders) = Shard.parse(shard), resolve_all(models)
    if not encoders and not slide_encoders:
        raise InputError("Name at least one model. `tilebank encoders` lists them.")
    table, watch = read_slide_table(slide_table), watch and not dry_run
    files = find_slides(paths)
    if not files and (encoders or paths) and not watch:
        raise InputError(f"Found no slides in {listing(paths)}. Give slide files, or folders that hold them.")
    if not watch:
        table.check(file.slide_id for file in files)
    if options.get("device") not in (None, "cpu") and not ray:
        from tilebank.models.devices import choose_device

        choose_device(options["device"])
    weights.check([*encoders, *slide_encoders])
    absent = [encoder for encoder in encoders if dry_run and encoder.weights and not weights.locate(encoder)]
    runner = Runner([encoder for encoder in encoders if encoder not in absent], **options)
    with ExitStack() as stack:
        if not isinstance(bank, Bank):
            missing = not exists(Folder.at(bank)) and not exists(Folder.at(os.fspath(bank).rpartition("@")[0] or bank))
            bank = Bank(stack.enter_context(tempfile.TemporaryDirectory()) if dry_run and missing else bank, True)
        _check_store(bank.refresh(), tiling, runner, [] if absent else slide_encoders)
        pool = stack.enter_context(closing(Readers(tiling, readers, timeout)))
        names = [*runner.outputs, *(encoder.name for encoder in absent)]
        planner = Planner(cohort, names, pool, table, mpp, replace, overrule=replace)
        if dry_run:
            plan = planner.plan(bank.snapshot, part.of(files)) if encoders else Plan()
            log.info(estimate(plan.jobs, tiling, runner, absent, pool.most))
            return _report([*plan.results, *(Result(job.slide, TO_DO, most_tiles(job, tiling)) for job in plan.jobs)])
        action = f"ingest {', '.join(encoder.name for encoder in [*encoders, *slide_encoders])} into {cohort}"
        run = stack.enter_context(bank.run(action))
        remote = _Remote(bank, run, encoders, options, tiling, readers, timeout)
        under = tiling.name if encoders or cutting else None
        service = _Service(bank, planner, runner, remote, slide_encoders, under, workers, ray, stack)
        if watch:
            log.info(f"Watching {listing(paths)}. Stop with Ctrl-C.")
            return service.watch(Inbox(lambda: part.of(find_slides(paths)), slide_table, table, settle))
        named = [file.slide_id for file in files] or [s.slide_id for s in bank.snapshot.find(Slide, cohort=cohort)]
        results = (
            service.process(part.of(files)) if encoders else service.encode_stored([n for n in named if n in part])
        )
        # Where no shard has anything to do, the first one makes up for a publisher that was killed.
        if part.count == 1 or ((part.index == 0 or service.has_committed()) and service.all_settled(named)):
            publish(bank)
        else:
            log.info("The shard that finishes last publishes tiles.lance. SQL and bags see these slides already.")
        return _report(results)


@dataclass(frozen=True)
class Shard:
    """A slide's shard depends on its id alone, so it stays the same as folders grow."""

    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str | None) -> "Shard":
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", "0/1" if text is None else str(text))
        if not match or int(match[1]) >= int(match[2]):
            raise InputError(f"--shard cannot be {text!r}. Give I/N, with I from 0 to N-1, such as 0/4.")
        return cls(int(match[1]), int(match[2]))

    def __contains__(self, slide_id: str) -> bool:
        return xxhash.xxh3_64_intdigest(os.fsencode(slide_id)) % self.count == self.index

    def of(self, files: Sequence[SlideFile]) -> list[SlideFile]:
        return [file for file in files if file.slide_id in self]


@dataclass(frozen=True)
class _Remote:
    """What a worker in another process needs in order to become an Extractor."""

    bank: Bank
    run: tuple[str, str]
    encoders: Sequence[Encoder]
    options: dict[str, Any]
    tiling: Tiling
    readers: int | None
    timeout: float

    def __call__(self) -> Any:
        runner, readers = Runner(self.encoders, **self.options), Readers(self.tiling, self.readers, self.timeout)
        return partial(self._work, Extractor(self.bank, runner, readers, lambda positions, tiles: None))

    def _work(self, extractor: Extractor, work: tuple[Sequence[Job], int]) -> Iterator[Any]:
        with self.bank.run(*self.run):
            yield from extractor(*work)


@dataclass
class _Service:
    bank: Bank
    planner: Planner
    runner: Runner
    remote: _Remote
    slide_encoders: Sequence[SlideEncoder]
    slide_tiling: str | None
    workers: int | None
    ray: str | None
    stack: ExitStack
    team: Team | None = None
    publish_at: float = math.inf

    def process(self, files: Sequence[SlideFile]) -> list[Result]:
        plan, tiling = self.planner.plan(self.bank.refresh(), files), self.remote.tiling
        for result in plan.results:
            if result.cause and result.state != NO_TISSUE:
                log.warning(_line(result))
        self.bank.commit(partial(self._corrections, plan), "ingest")
        record(self.bank, tiling, plan.results)
        results = [*plan.results, *self._extract(plan.jobs)] if plan.jobs else plan.results
        if not self.slide_encoders:
            return results
        stored = [result.slide.slide_id for result in results if result.state in (STORED, DONE)]
        news = {result.slide.slide_id: result for result in self.encode_stored(stored) if result.state != DONE}
        return [
            replace(news[r.slide.slide_id], tiles=r.tiles) if r.slide.slide_id in news and not r.cause else r
            for r in results
        ]

    def encode_stored(self, slide_ids: Sequence[str]) -> list[Result]:
        """Run the slide encoders, which open no slide."""
        cohort, device = self.planner.cohort, self.remote.options.get("device")
        if not slide_ids and cohort not in self.bank.snapshot.origins and not self.remote.encoders:
            raise InputError(f"The store has no cohort {cohort!r}. Ingest its slides with a tile encoder first.")
        before = self.bank.refresh()
        causes = encode_slides(
            self.bank, self.slide_encoders, cohort=cohort, tiling=self.slide_tiling, slide_ids=slide_ids, device=device
        )
        keys: dict[str, Any] = {"cohort": cohort, "slide_id": slide_ids}
        slides = {slide.slide_id: slide for slide in before.find(Slide, **keys)}
        keys["model"] = [encoder.name for encoder in self.slide_encoders]
        old = {vectors.file for vectors in before.find(Vectors, **keys)}
        new = {vectors.slide_id for vectors in self.bank.snapshot.find(Vectors, **keys) if vectors.file not in old}
        causes |= dict.fromkeys(set(slide_ids) - slides.keys(), "It is not stored. Name a tile encoder as well.")
        return [
            Result(
                slides.get(name) or Slide(cohort, name, self.planner.table.patient(name)),
                FAILED if name in causes else STORED if name in new else DONE,
                cause=causes.get(name, ""),
            )
            for name in slide_ids
        ]

    def watch(self, inbox: Inbox) -> pl.DataFrame:
        """Until interrupted. Returns the latest state of each slide that it saw."""
        seen: dict[str | None, Result] = {}
        self.publish_at, published = 0, -1
        try:
            for files in inbox:
                # An edit that is made while it watches is meant as a correction.
                overrule = self.planner.replace or inbox.table_changed
                self.planner = replace(self.planner, table=inbox.table, overrule=overrule)
                if files:
                    results = self.process(files)
                    seen |= {result.slide.path: replace(result, details={}) for result in results}
                    log.info(_tally(results))
                if self.bank.snapshot.version not in (0, published) and self._publish_if_due():
                    published = self.bank.snapshot.version
        except KeyboardInterrupt:
            publish(self.bank)
        return _frame(seen.values())

    def has_committed(self) -> bool:
        return self.remote.run[1] in self.bank.snapshot.table(Commit)["run"]

    def all_settled(self, slide_ids: Sequence[str]) -> bool:
        """Whether every shard has been through its slides."""
        snapshot, cohort = self.bank.refresh(), self.planner.cohort
        models = [*self.planner.models, *(encoder.name for encoder in self.slide_encoders)]
        here = {"cohort": cohort} | ({"tiling": self.slide_tiling} if self.slide_tiling else {})
        vectors = snapshot.table(Vectors).filter(pl.col("model").is_in(models), **here)["slide_id"].value_counts()
        done = {
            *vectors.filter(pl.col("count") >= len(models))["slide_id"],
            *snapshot.table(Outcome).filter(**here)["slide_id"],
        }
        return all(
            snapshot.is_forgotten(cohort, slide_id=name, patient_id=self.planner.table.patient(name))
            for name in set(slide_ids) - done
        )

    def _corrections(self, plan: Plan, snapshot: Snapshot) -> list[Event]:
        """New patients and paths of stored slides, and the end of failures that no longer hold."""
        done = {result.slide.slide_id for result in plan.results if result.state == DONE}
        done -= {result.slide.slide_id for result in plan.results if result.state != DONE}
        cohort, models = self.planner.cohort, set(self.planner.models)
        outcomes = snapshot.find(Outcome, cohort=cohort, slide_id=done, tiling=self.remote.tiling.name)
        stale = [outcome for outcome in outcomes if models.issuperset(outcome.details.get("models", ()))]
        draft = Draft(snapshot, {*plan.patients, *(item.key[1] for item in [*plan.found, *stale])})
        for slide in plan.found:
            merge_slide(draft, replace(slide, patient_guessed=True), "keep")
        for name, patient in plan.patients.items():
            if held := draft.get(Slide, cohort, name):
                draft.put(replace(held, patient_id=patient, patient_guessed=False))
        draft.delete(*stale)
        return draft.events()

    def _extract(self, jobs: list[Job]) -> list[Result]:
        left, results = {job.slide.slide_id: job for job in jobs}, []
        tiles = sum(most_tiles(job, self.remote.tiling) for job in jobs) // 3  # most of a slide is glass
        team = self.team = self.team or self._hire(len(jobs))
        with closing(Meter(len(jobs), sum(job.positions for job in jobs))) as meter:
            for item in self._run(team, jobs, tiles // team.size, meter):
                if not isinstance(item, Result):
                    meter.spend(item)
                elif job := left.pop(item.slide.slide_id, None):
                    results.append(item)
                    meter.advance(*((0, 0) if team.in_process else (job.positions, item.tiles or 0)), slides=1)
                    if item.cause:
                        meter.warn(_line(item))
                    self._publish_if_due()
        if meter.tiles:
            log.info(meter.summary())
        # The store may know a slide's patient from a clinical table.
        stored = [result.slide.slide_id for result in results if result.state in (STORED, DONE)]
        held = {
            slide.key: slide for slide in self.bank.refresh().find(Slide, cohort=self.planner.cohort, slide_id=stored)
        }
        return [replace(result, slide=held.get(result.slide.key, result.slide)) for result in results]

    def _hire(self, jobs: int) -> Team:
        networks = any(encoder.loader != "mean_rgb" for encoder in self.remote.encoders)
        gpus = networks and self.remote.options.get("device") in (None, "auto", "cuda")
        most = jobs if self.publish_at == math.inf else MOST_WORKERS  # a watcher gets more to do later
        return self.stack.enter_context(Team(self.remote, workers=self.workers, gpus=gpus, most=most, ray=self.ray))

    def _run(self, team: Team, jobs: list[Job], tiles: int, meter: Meter) -> Iterator[Any]:
        if team.in_process:
            yield from Extractor(self.bank, self.runner, self.planner.readers, meter.advance)(jobs, tiles)
            return
        chunks = list(_chunks(jobs, team.size))
        while chunks:
            work, chunks = [(chunk, tiles) for chunk in chunks], []
            for (chunk, _), item in team.run(work):
                if isinstance(item, WorkerLost) and len(chunk) > 1:  # find the slide that is to blame
                    chunks += [[job] for job in chunk]
                elif isinstance(item, WorkerLost):
                    cause = f"Each worker that took it {item}. Check the workers' memory, and run it again."
                    record(self.bank, self.remote.tiling, [result := Result(chunk[0].slide, FAILED, cause=cause)])
                    yield result
                else:
                    yield item

    def _publish_if_due(self) -> bool:
        if due := time.monotonic() >= self.publish_at:
            publish(self.bank)
            self.publish_at = time.monotonic() + PUBLISH_EVERY_S
        return due


def _chunks(jobs: list[Job], workers: int) -> Iterator[list[Job]]:
    """Several slides at a time let a worker read ahead. Ever fewer, and ever smaller ones, let all finish together."""
    jobs, first = sorted(jobs, key=lambda job: -job.positions), 0
    while first < len(jobs):
        size = max(1, min(MOST_IN_A_CHUNK, (len(jobs) - first) // (3 * workers)))
        yield jobs[first : first + size]
        first += size


def _check_numbers(**values: float | None) -> None:
    limits = {
        "mpp": GIVEN_MPP,
        "timeout": (0.1, 1e6),
        "settle": (0, 1e6),
        "readers": (1, 256),
        "workers": (1, MOST_WORKERS),
    }
    for name, value in values.items():
        low, high = limits[name]
        if value is not None and not low <= value <= high:
            raise InputError(f"--{name} cannot be {value}. It must be from {low:g} to {high:,.0f}.")


def _check_store(snapshot: Snapshot, tiling: Tiling, runner: Runner, slide_encoders: Sequence[SlideEncoder]) -> None:
    require_recipes(snapshot, runner.outputs)
    if held := snapshot.get(TilingRule, tiling.name):
        require_same(held, TilingRule(tiling.name, tiling.rule))
    check_inputs(snapshot, slide_encoders, runner.outputs)


def _line(result: Result) -> str:
    return f"{result.slide.slide_id}: {result.state}. {result.cause}"


def _tally(results: Sequence[Result]) -> str:
    states = Counter("of forgotten patients, skipped" if r.state == FORGOTTEN else r.state for r in results)
    return f"{count(len(results), 'slide')}: {listing((f'{n:,} {state}' for state, n in states.most_common()), 9)}."


def _frame(results: Iterable[Result]) -> pl.DataFrame:
    rows = [(r.slide.slide_id, r.slide.patient_id, r.state, r.tiles, r.cause or None) for r in results]
    return pl.DataFrame(rows, COLUMNS, orient="row").sort("slide_id", maintain_order=True)


def _report(results: Sequence[Result]) -> pl.DataFrame:
    log.info(_tally(results))
    frame = _frame(results)
    if failed := [result for result in results if result.state in (FAILED, UNSUPPORTED)]:
        names = listing(result.slide.slide_id for result in failed)
        error = IngestError(
            f"{count(len(failed), 'slide')} of {len(results):,} cannot be stored: {names}. "
            + (failed[0].cause if len(failed) == 1 else f"The first: {failed[0].cause}")
            + " Running it again does only what is left."
        )
        error.slides = frame
        raise error
    return frame
