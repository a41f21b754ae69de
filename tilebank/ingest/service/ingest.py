"""`ingest`: its options, its checks and its report. Nothing is written until the checks have passed."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.ingest.annotations.within import Within
from tilebank.ingest.encoding.outputs import require_recipes
from tilebank.ingest.encoding.repeating import require_repeatable
from tilebank.ingest.encoding.tile_choice import TileChoice
from tilebank.ingest.options import SlideOptions
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.service.dispatch import WorkerSetup
from tilebank.ingest.service.estimate import describe_tiles, estimate
from tilebank.ingest.service.focusing import set_apart
from tilebank.ingest.service.inbox import Inbox
from tilebank.ingest.service.jobs import IngestPlan
from tilebank.ingest.service.outline_planning import OutlinePlanner
from tilebank.ingest.service.planning import IngestPlanner
from tilebank.ingest.service.results import (
    FAILED,
    TO_DO,
    UNSUPPORTED,
    IngestError,
    SlideResult,
    as_frame,
    by_file,
    tally,
)
from tilebank.ingest.service.running import IngestLoop
from tilebank.ingest.service.slide_encoders import check_inputs
from tilebank.ingest.service.stored_tiles import StoredTiles
from tilebank.ingest.tables.slide_table import read_slide_table
from tilebank.ingest.tiles.prefetch import ReaderPool
from tilebank.models import weights
from tilebank.models.catalogue import resolve_all
from tilebank.models.tile.runner import Runner, check_device
from tilebank.names import as_paths, cohort_name
from tilebank.options import takes
from tilebank.output.progress import log
from tilebank.parallel.shards import Shard
from tilebank.store.bank import Bank
from tilebank.store.checks import check_cohort_name
from tilebank.store.published.table import publish
from tilebank.store.records import Slide, TilingRule
from tilebank.store.write.draft import require_same


@takes(SlideOptions)
def ingest(bank: Bank, options: SlideOptions) -> pl.DataFrame:
    """Cut slides into tiles, and store each model's vectors. Running it again does only what is left.

    Returns a row for each slide, with its state. If any failed, the others are stored and IngestError is raised.
    """
    paths = as_paths(options.paths)
    shard = Shard.parse(options.shard)
    stored_tiles = StoredTiles.asked_for(bank, options)
    cohort = stored_tiles.cohort if stored_tiles else cohort_name(options.cohort)
    check_cohort_name(cohort)
    within = Within.asked_for(bank.refresh(), cohort, options)
    tile_choice = TileChoice.of(**options.of_tiling, **({"outlines": within.name} if within else {}))
    encoders, slide_encoders = resolve_all(options.models)
    if not encoders and not slide_encoders:
        raise InputError("Name at least one model. `tilebank encoders` lists them.")
    table = read_slide_table(options.slide_table)
    watch = options.watch and not options.dry_run

    def in_shard(files: list[SlideFile]) -> list[SlideFile]:
        return [file for file in files if file.slide_id in shard]

    with ExitStack() as stack:
        pool = stack.enter_context(closing(ReaderPool(options.readers, options.timeout)))
        files = pool.find(paths)
        if stored_tiles and (paths or encoders):
            files = stored_tiles.files(pool, files if paths else None)
        if not watch:
            if not files and (encoders or paths):
                raise InputError(f"Found no slides in {listing(paths)}. Give slide files, or folders that hold them.")
            table.check(file.slide_id for file in files)
            if within and files:
                within.require_some(bank.snapshot, cohort, files)
        _check_machines(options.device, options.ray, connect=not (options.dry_run or bank.started))
        weights.check([*encoders, *slide_encoders])
        absent = [
            encoder for encoder in encoders if options.dry_run and encoder.weights and not weights.locate(encoder)
        ]
        runner = Runner([encoder for encoder in encoders if encoder not in absent], **options.of_runner)
        snapshot = bank.refresh()
        require_recipes(snapshot, runner.outputs)
        planner: IngestPlanner
        slide_tilings: dict[str, str | None]
        if stored_tiles:
            planner = stored_tiles.planner(runner, encoders, slide_encoders, pool, options.replace)
            slide_tilings = {e.name: stored_tiles.tiling_of(e, planner.targets) for e in slide_encoders}
            tiles = stored_tiles.describe(planner.targets)
        else:
            chosen = tile_choice.choose(encoders, slide_encoders)
            targets = tile_choice.targets(runner, encoders, slide_encoders)
            tile_choice.require_choice(snapshot, targets)
            planner = IngestPlanner(cohort, targets, pool, table, options.mpp, options.replace, options.replace)
            if within:
                planner = OutlinePlanner(**vars(planner), within=within, bank=bank)
            slide_tilings = {e.name: chosen[e.name][0].name if chosen[e.name] else None for e in slide_encoders}
            tiles = describe_tiles([*encoders, *slide_encoders], chosen)
        for target in planner.targets:
            if held := snapshot.get(TilingRule, target.name):
                require_same(held, target.record)
        check_inputs(snapshot, [] if absent else slide_encoders, runner.outputs)
        targets, focuses = set_apart(planner.targets, runner, encoders, slide_encoders, slide_tilings)
        planner = replace(planner, targets=targets)
        for focus in focuses:
            log.info(f"{'+'.join(focus.target.models)} encodes only the tiles that {focus.reader.name} chooses.")
        if options.dry_run:
            plan = planner.plan(snapshot, in_shard(files)) if targets else IngestPlan()
            models = {model for job in plan.jobs for model in job.target.models} & runner.outputs.keys()
            require_repeatable(snapshot, runner, models, files)
            log.info(tiles)
            log.info(estimate(plan.jobs, runner, absent, pool.most))
            to_do = [SlideResult(job.slide, TO_DO, job.most_tiles) for job in plan.jobs]
            return _report(by_file([*plan.results, *to_do]), "Nothing was written.")

        action = f"ingest {', '.join(encoder.name for encoder in [*encoders, *slide_encoders])} into {cohort}"
        entry = stack.enter_context(bank.run(action))
        setup = WorkerSetup(
            bank, entry, encoders, options.of_runner, options.readers, options.timeout, options.workers, options.ray
        )
        if stored_tiles:
            log.info(tiles)
        run = IngestLoop(bank, planner, runner, setup, slide_encoders, slide_tilings, focuses, stack)
        if watch:
            log.info(f"Watching {listing(paths)}. Stop with Ctrl-C.")
            outlines = partial(within.stamps, bank, cohort) if within else None
            inbox = Inbox(lambda: in_shard(pool.find(paths)), options.slide_table, table, options.settle, outlines)
            return as_frame(run.watch(inbox))
        everyone = stored_tiles.slide_ids if stored_tiles else [s.slide_id for s in snapshot.find(Slide, cohort=cohort)]
        named = [file.slide_id for file in files] or everyone
        results = run.process(in_shard(files)) if encoders else run.encode_stored([n for n in named if n in shard])
        # Where no shard has anything to do, the first one makes up for a publisher that was killed.
        if shard.count == 1 or ((shard.index == 0 or run.has_committed()) and run.all_settled(named)):
            publish(bank)
        else:
            log.info("The shard that finishes last publishes tiles.lance. SQL and bags see these slides already.")
        return _report(results, "Running it again does only what is left.")


def _check_machines(device: str | None, ray: str | None, *, connect: bool) -> None:
    """A wrong device or address is refused before it can leave an empty store."""
    if ray and connect:
        from tilebank.parallel import ray_actors

        ray_actors.connect(ray)
    elif not ray:
        check_device(device)


def _report(results: Sequence[SlideResult], closing_words: str) -> pl.DataFrame:
    log.info(tally(results))
    if failed := [result for result in results if result.state in (FAILED, UNSUPPORTED)]:
        names = listing(result.slide.slide_id for result in failed)
        error = IngestError(
            f"{count(len(failed), 'slide')} of {len(results):,} cannot be stored: {names}. "
            + (failed[0].cause if len(failed) == 1 else f"The first: {failed[0].cause}")
            + f" {closing_words}"
        )
        error.slides = as_frame(results)
        raise error
    return as_frame(results)
