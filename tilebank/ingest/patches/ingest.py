"""Patch sets into a store: one pseudo-slide for each patient, or chunks where patients are unknown."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from itertools import count as numbers
from typing import Any

import numpy as np
import polars as pl

from tilebank.errors import ConflictError, InputError, UsageError, count, listing
from tilebank.ingest.encoding.outputs import embeddings, require_recipes
from tilebank.ingest.encoding.repeating import require_repeatable
from tilebank.ingest.encoding.tile_choice import TileChoice
from tilebank.ingest.options import EncodingOptions, PatchOptions
from tilebank.ingest.patches.labels import describe
from tilebank.ingest.patches.sources import UNREADABLE, Patch, find_patches, fingerprint
from tilebank.ingest.tiling import Tiling
from tilebank.ingest.writer import Stored, Writer, Written
from tilebank.models.catalogue import resolve_all
from tilebank.models.tile.runner import Runner, check_device
from tilebank.names import cohort_name
from tilebank.options import takes
from tilebank.output.progress import log, progress
from tilebank.parallel.pool import cpus
from tilebank.store.bank import Bank
from tilebank.store.checks import check_cohort_name
from tilebank.store.records import Slide, TileColumns, TilingRule
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.entries import Entry

CHUNK = 2048  # patches in a pseudo-slide, where patients are unknown
READ_TOGETHER = 32
READ_THREADS = min(8, cpus())
STREAM_SECONDS = 30  # of encoding, after which the pseudo-slides so far are handed to the writer


@dataclass(frozen=True)
class _PseudoSlideJob:
    """One pseudo-slide. `labels` has a row for each of its patches, in stored order."""

    slide: Slide
    labels: pl.DataFrame
    missing: tuple[str, ...]


@takes(PatchOptions)
def ingest_patches(bank: Bank, options: PatchOptions) -> pl.DataFrame:
    """Encode the images in folders, ZIP or TAR archives or HDF5 arrays. Returns one row of counts.

    A patch's `label` is its folder, unless `tile_table` (a file or frame with `path`, optionally `patient_id` and
    `split`, and labels) or the named groups of the regular expression `pattern` say otherwise. Running it again encodes
    only what is new, and takes over corrected labels.
    """
    cohort = cohort_name(options.cohort)
    tiles = TileChoice.of(**options.of_tiling)
    with ExitStack() as stack:
        found = find_patches(options.paths, stack)
        frame, absent = describe(found, options.tile_table, options.pattern)
        runner = tile_runner(bank, cohort, options)
        targets = tiles.targets(runner, runner.encoders)
        tiles.require_choice(bank.snapshot, targets, lambda tiling: patch_tiling(tiling.tile_px).tiling)
        if unknown := frame["patient_id"].null_count():
            log.warning(
                f"{unknown:,} of {len(frame):,} patches have no patient, so a probe's folds cannot keep their patients "
                "apart. If the patients are known, give them with --pattern or --tile-table."
            )
        patches = {patch.name: patch for patch in found}
        failed = dict.fromkeys(absent, "not found")
        encoded = 0
        with Writer[_PseudoSlideJob](bank, f"ingest patches into {cohort}") as writer:
            for target in targets:
                tiling = patch_tiling(target.tiling.tile_px)
                jobs = list(_plan(bank.snapshot, frame, patches, cohort, tiling.tiling, target.models))
                require_repeatable(bank.snapshot, runner, {model for job in jobs for model in job.missing})
                waiting = [replace(job, slide=replace(job.slide, mpp=options.mpp or job.slide.mpp)) for job in jobs]
                encoded = max(encoded, _encode(writer, runner, waiting, patches, tiling, failed))
                _note_refused(writer.wait(), failed)
    if failed:
        causes = listing((f"{name} ({cause})" for name, cause in sorted(failed.items())), 3)
        raise InputError(f"All but {len(failed):,} patches are stored. Mend these and run it again: {causes}.")
    patients = frame["patient_id"].drop_nulls().n_unique()
    return pl.DataFrame({"cohort": cohort, "patches": len(frame), "patients": patients, "encoded": encoded})


def patch_tiling(tile_px: int) -> TilingRule:
    """The tiling under which patches of this size are stored."""
    edge = Tiling(tile_px=tile_px).tile_px
    return TilingRule(f"patches-{edge}px", {"patches": True, "tile_px": edge})


def tile_runner(bank: Bank, cohort: str, options: EncodingOptions) -> Runner:
    """A runner whose outputs the store will accept into this cohort."""
    bank.require_writable()
    check_cohort_name(cohort)
    encoders, slide_encoders = resolve_all(options.models)
    if slide_encoders or not encoders:
        raise UsageError("Patches and spots need tile encoders. `tilebank encoders` lists them.")
    check_device(options.device)
    runner = Runner(encoders, **options.of_runner)
    require_recipes(bank.refresh(), runner.outputs)
    return runner


def read_ahead(patches: Sequence[Patch], edge: int, fail: Callable[[Patch, str], Any]) -> Iterator[np.ndarray]:
    """Batches of pixels, decoded by threads while the encoder works. An unreadable patch is reported and left out."""

    def read(first: int) -> np.ndarray:
        tiles = np.empty((READ_TOGETHER, edge, edge, 3), np.uint8)
        done = 0
        for patch in patches[first : first + READ_TOGETHER]:
            try:
                tiles[done] = patch.pixels(edge)
                done += 1
            except UNREADABLE as error:
                fail(patch, str(error))
        return tiles[:done]

    with ThreadPoolExecutor(READ_THREADS) as pool:
        pending: deque[Any] = deque()
        for first in range(0, len(patches), READ_TOGETHER):
            pending.append(pool.submit(read, first))
            if len(pending) > 2 * READ_THREADS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _plan(
    snapshot: Snapshot, frame: pl.DataFrame, patches: dict[str, Patch], cohort: str, tiling: str, models: Sequence[str]
) -> Iterator[_PseudoSlideJob]:
    """Yield the pseudo-slides that need work. Stored patches stay in theirs, and new ones form new ones."""
    slides = {slide.slide_id: slide for slide in snapshot.find(Slide, cohort=cohort)}
    stored = Stored(snapshot, cohort)
    held = stored.vectors(tiling=tiling)
    damaged = stored.damaged(TileColumns, name="labels")
    row_of = {name: row for row, name in enumerate(frame["patch"])}
    new = np.ones(len(frame), bool)
    # Another size of the same patches has the same pseudo-slides.
    sizes = [rule.tiling for rule in snapshot.find(TilingRule) if rule.rule.get("patches")]
    stored_labels = sorted(
        snapshot.find(TileColumns, cohort=cohort, tiling=sizes, name="labels"), key=lambda s: s.tiling == tiling
    )
    for columns in {columns.slide_id: columns for columns in stored_labels}.values():
        if "patch" not in columns.columns or columns in damaged:
            slides.pop(columns.slide_id)  # its name is free again, so that the same patches mend it
            continue
        old = pl.DataFrame(snapshot.read_side(columns))
        rows = [row_of[name] for name in old["patch"] if name in row_of]
        if not rows:
            continue
        slide = slides[columns.slide_id]
        part = frame[rows]
        new[rows] = False
        _require_unchanged(slide, part, fingerprint([patches[name] for name in part["patch"]]))
        labels = old.with_columns(part.drop("patient_id"))
        missing = tuple(model for model in models if model not in held[slide.slide_id, tiling])
        if missing or not labels.equals(old):
            yield _PseudoSlideJob(slide, labels, missing)

    forgotten = 0
    chunk_ids = (f"patches-{number:05}" for number in numbers())
    for (patient,), group in frame.filter(new).group_by("patient_id", maintain_order=True):
        if patient is not None and stored.is_forgotten(patient_id=patient):
            forgotten += len(group)
            continue
        ids = chunk_ids if patient is None else chain([patient], (f"{patient}-{n}" for n in numbers(2)))
        for part in group.drop("patient_id").iter_slices(CHUNK if patient is None else len(group)):
            slide_id = next(i for i in ids if i not in slides and not stored.is_forgotten(slide_id=i))
            slides[slide_id] = Slide(cohort, slide_id, patient or slide_id, patient_guessed=patient is None)
            yield _PseudoSlideJob(slides[slide_id], part, tuple(models))
    if forgotten:
        log.warning(f"Left out {forgotten:,} patches of forgotten patients.")


def _require_unchanged(slide: Slide, part: pl.DataFrame, content: str) -> None:
    remedy = f"Ingest into a new cohort, or first remove its slide {slide.slide_id} with `tilebank remove`."
    example = f"Cohort {slide.cohort} holds {part['patch'][0]}"
    if content != slide.fingerprint:
        raise ConflictError(f"{example}, but it or a patch stored with it is now different or absent. {remedy}")
    if others := set(part["patient_id"].drop_nulls()) - {slide.patient_id}:
        owner = "no patient" if slide.patient_guessed else f"patient {slide.patient_id}"
        raise ConflictError(f"{example} under {owner}, not {listing(sorted(others), 2)}. {remedy}")


def _encode(
    writer: Writer[_PseudoSlideJob],
    runner: Runner,
    jobs: list[_PseudoSlideJob],
    patches: dict[str, Patch],
    tiling: TilingRule,
    failed: dict[str, str],
) -> int:
    """Encode many pseudo-slides as one stream, so that small ones fill batches. Returns the patches encoded."""
    waiting = deque(sorted(jobs, key=lambda job: job.missing))
    runner.expected_tiles = total = sum(len(job.labels) for job in jobs if job.missing)
    quota = 256.0
    done = 0
    with progress(unit="patch", total=total) as bar:

        def counted(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
            for tiles in batches:
                bar.update(len(tiles))
                yield tiles

        while waiting:
            began = time.monotonic()
            missing = waiting[0].missing
            taken = []
            size = 0
            if runner.judges_each_slide(missing):
                quota = 1
            while waiting and size < quota and waiting[0].missing == missing:
                taken.append(waiting.popleft())
                size += len(taken[-1].labels)
            todo = [patches[name] for job in taken for name in job.labels["patch"]]
            tiles = read_ahead(todo, tiling.rule["tile_px"], lambda patch, cause: failed.update({patch.name: cause}))
            encoded = runner.encode(counted(tiles), missing) if missing else {}
            first = 0
            for job in taken:
                names = [name for name in job.labels["patch"] if name not in failed]
                rows = slice(first, first + len(names))
                first = first + len(names)
                if slide := _storable(job, [patches[name] for name in names]):
                    labels = job.labels.filter(pl.col("patch").is_in(names)).to_dict()
                    items = embeddings(runner, encoded, rows)
                    writer.add(slide, [Entry(slide, tiling, items, row_names=names, sides={"labels": labels})], job)
            _note_refused(writer.committed(), failed)
            if missing:
                done += first
            quota = size * min(8, STREAM_SECONDS / (time.monotonic() - began))
    return done


def _storable(job: _PseudoSlideJob, readable: list[Patch]) -> Slide | None:
    """The job's pseudo-slide with its fingerprint, unless nothing of it can be stored."""
    if job.slide.fingerprint:  # its rows are fixed, so it gets a model for all of them or for none
        return job.slide if len(readable) == len(job.labels) else None
    return replace(job.slide, fingerprint=fingerprint(readable)) if readable else None


def _note_refused(slides: list[Written[_PseudoSlideJob]], failed: dict[str, str]) -> None:
    for written in slides:
        if written.is_forgotten:
            log.warning(f"Left out {count(len(written.tag.labels), 'image')} of a forgotten patient.")
        elif written.error:
            failed |= dict.fromkeys(written.tag.labels["patch"], str(written.error))
