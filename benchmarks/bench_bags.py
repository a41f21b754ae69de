"""Bags.

Synthetic float16 vectors of two models, in a store and as one uncompressed HDF5 file per slide and model, as STAMP
keeps them. "h5py" reads all rows and then samples; "by rows" reads only the sampled ones. Two models are joined with
`np.concatenate`. Every reader returns vectors and coordinates that the caller owns, and loaders return padded batches
of 32. tilebank copies in threads, except by index and by `read`, the trainer's call. h5py is parallel only in the
DataLoader. The median of five passes is shown. The floor is the seeded draw and a bare `take` from mapped files on all
cores, with no coordinates or checks. Before a cold pass the files are dropped from the page cache. Each patient has one
slide, and the cold and two-model rows use a quarter of them.

A first pass maps each file, and so does every pass of a large cohort, one past a third of the memory. There the
reader is told of a memory twice the cohort's size, so the files stay cached, as h5py's do. Maps cost less on the 2 MB
pages that tilebank asks for than on the small pages that another program's reads leave in the cache.

A file is checked against its hash once: in the first pass of whole bags, and in one of the first 20 of sampled bags.
"Unchecked" is without that hash and the guard on mapped files. Other rows of later passes come after every check.
A condition on tiles is tested once, so only the `train` rows include that.
"""

import gc
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
from torch.utils.data import DataLoader

import tilebank
from benchmarks import tile_conditions
from benchmarks.harness import SCRATCH, Figure, into_cache, race, speedup
from tilebank.parallel.threads import run_in_threads
from tilebank.query.bags import check_schedule, reader
from tilebank.query.bags.guarded_map import GuardedMap
from tilebank.store.io import flat_arrays
from tilebank.store.io.marks import marks

SIZE = 512
NOISE = 0.03  # what two runs of the same pass may differ by
SHAPE = (200, 3000, 12000, 1024)  # slides, fewest and most tiles, dim


def build(slides: int, fewest: int, most: int, dim: int) -> Path:
    folder = SCRATCH / f"bags-{slides}x{dim}"
    if not (folder / "done").exists():
        store, random = tilebank.open(folder / "store", create=True), np.random.default_rng(0)
        pool = random.standard_normal((most + 2 * slides, dim), np.float32).astype(np.float16)
        with store.batch():
            for slide, tiles in enumerate(random.integers(fewest, most + 1, slides)):
                xy = np.stack(np.divmod(np.arange(tiles), 150)[::-1], axis=1) * 256.0
                for shift, model in enumerate("ab"):
                    vectors, name = pool[2 * slide + shift :][:tiles], f"{slide:04}"
                    store.add(
                        cohort="c", patient_id=name, slide_id=name, model=model, vectors=vectors, xy=xy, tile_um=256
                    )
                    with h5py.File(folder / f"{model}-{name}.h5", "w") as file:
                        file["feats"], file["coords"] = vectors, xy.astype(np.float32)
        os.sync()
        (folder / "done").touch()
    return folder


class Hdf5Bags:
    """`how` is "whole", "sample" (read all, then sample) or "rows" (read only the sampled rows)."""

    def __init__(self, folder: Path, models: str, how: str, slides: int) -> None:
        self.files = list(zip(*(sorted(folder.glob(f"{model}-*.h5")) for model in models), strict=True))[:slides]
        self.how, self.random = how, np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        parts, rows, xy = [], slice(None), None
        for path in self.files[index]:
            with h5py.File(path) as file:
                feats = file["feats"]
                if xy is None:
                    if self.how != "whole":
                        rows = np.sort(self.random.choice(len(feats), SIZE, replace=False))
                    xy = file["coords"][:][rows]
                parts.append(feats[rows] if self.how == "rows" else feats[:][rows])
        return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0], xy


def epoch(bags) -> None:
    tile_conditions.drain(bags)
    if hasattr(bags, "set_epoch"):
        bags.set_epoch(bags.epoch + 1)


def as_the_trainer(bags) -> None:
    bags.set_epoch(bags.epoch + 1)
    for index in range(len(bags)):
        bags.read(index, bags.sample(index, bags.epoch))


def by_index(bags) -> None:
    bags.set_epoch(bags.epoch + 1)
    for index in range(len(bags)):
        bags[index]


def floor(bags) -> Callable[[], None]:
    flats = [piece.vectors[0].ref for [piece] in bags.pieces]
    arrays = [np.asarray(np.memmap(f.uri, f.dtype, "r", f.offset, (f.rows, f.dim))) for f in flats]
    outs = np.ones((16, SIZE, flats[0].dim), flats[0].dtype)

    def copy() -> None:
        bags.set_epoch(bags.epoch + 1)
        rows = [bags.sample(index, bags.epoch) for index in range(len(bags))]
        run_in_threads([partial(array.take, rows[n], 0, outs[n % 16], "clip") for n, array in enumerate(arrays)])

    return copy


def warm(readers: dict, files: list[Path | str], **options) -> dict[str, float]:
    """Time the readers of some files right after reading those."""
    into_cache(files)
    ways = {name: way if callable(way) else partial(epoch, way) for name, way in readers.items()}
    return race(ways, repeats=5, **options)


def passes(bags, number: int) -> None:
    for _ in range(number):
        epoch(bags)


def unchecked(work: Callable[[], None]) -> None:
    """Do the work with every file taken for sound, and no guard on maps."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(flat_arrays, "is_sound", lambda *_: True))
        stack.enter_context(patch.object(check_schedule.CheckSchedule, "visit", lambda *_: 0))
        stack.enter_context(patch.object(GuardedMap, "guard", lambda _, read, *arguments: read(*arguments)))
        work()


def cost_of_checks(work: str, make: Callable, earlier: int, timed: int, most: float | None) -> Figure:
    """`timed` passes after `earlier` ones, over bags whose files the process has never checked."""
    bags = make()
    into_cache(files_of(bags))
    marks.clear()
    passes(bags, earlier)

    def start_anew() -> None:
        nonlocal bags
        if not earlier:
            bags = make()
            gc.collect()
            marks.clear()

    def read() -> None:
        passes(bags, timed)

    seconds = race({"with": read, "without": partial(unchecked, read)}, repeats=7, before=start_anew)
    ours, theirs = (f"{timed * len(bags) / seconds[name]:,.0f} bags/s" for name in ("with", "without"))
    more = seconds["with"] / seconds["without"] - 1
    verdict = () if most is None else (f"at most {most:+.0%}", more <= most)
    return Figure(work, ours, f"unchecked: {theirs}", f"{more:+.0%} time", *verdict)


def files_of(bags) -> list[Path | str]:
    if isinstance(bags, Hdf5Bags):
        return [path for paths in bags.files for path in paths]
    return [page.ref.uri for [piece] in bags.pieces for page in (piece.xy, *piece.vectors)]


def evict(paths: Iterable[Path | str]) -> None:
    for path in paths:
        with Path(path).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def unmapped(make: Callable, by_tilebank: bool) -> dict[str, float]:
    """Seconds of the passes that find no file mapped, after the files came from the disk in one way or the other."""
    files = files_of(make())
    with patch.object(reader, "available_memory", lambda: 2 * sum(Path(file).stat().st_size for file in files)):
        large = make()
    gc.collect()  # pages that are still mapped cannot be dropped
    evict(files)
    marks.clear()
    if by_tilebank:
        as_the_trainer(large)
    into_cache(files)
    passes(large, check_schedule.PASSES)
    seconds = warm({"large": large, "read": partial(as_the_trainer, large)}, [])
    fresh = []

    def start_anew() -> None:
        fresh[:] = [make()]
        gc.collect()
        marks.clear()

    return seconds | warm({"first": lambda: epoch(fresh[0])}, [], before=start_anew)


def measure(shape: tuple[int, int, int, int]) -> Iterator[Figure]:
    folder, (everyone, fewest, most, dim) = build(*shape), shape
    store, few = tilebank.open(folder / "store"), everyone // 4

    def bags(models: str, slides: int, size: int | None):
        return store.cohort().keep([f"{slide:04}" for slide in range(slides)]).bags(list(models), size)

    def both(models: str, slides: int, workers: list[int]) -> tuple[dict[str, float], dict[str, float]]:
        sampled = bags(models, slides, SIZE)
        fresh_whole = [bags(models, slides, None) for _ in range(5)]
        ours = {"sample": sampled, "whole": bags(models, slides, None), "loader": sampled.loader(32)}
        theirs = {how: Hdf5Bags(folder, models, how, slides) for how in ("sample", "rows", "whole")}
        theirs |= {
            f"{how} {n}": DataLoader(theirs[how], 32, shuffle=True, num_workers=n, persistent_workers=n > 0)
            for how in ("sample", "rows")
            for n in workers
        }
        ours["index"] = partial(by_index, sampled)
        first = warm({"first whole": lambda: epoch(fresh_whole.pop())}, files_of(sampled), before=marks.clear)
        passes(sampled, check_schedule.PASSES)
        passes(ours["whole"], 1)
        ours["floor"] = floor(sampled)
        return first | warm(ours, []), warm(theirs, files_of(theirs["rows"]))

    def row(work: str, slides: int, ours: float, baseline: str, theirs: float, goal: float | None = None) -> Figure:
        return speedup(work, ours, baseline, theirs, goal, amount=slides, unit="bags/s")

    yield Figure(f"**{everyone} slides of {fewest:,} to {most:,} tiles x {dim:,}**", "")
    plain, huge = (unmapped(partial(bags, "a", everyone, SIZE), by_tilebank) for by_tilebank in (False, True))
    ours, theirs = both("a", everyone, sorted({0, 2, min(8, len(os.sched_getaffinity(0)))}))
    ways = {"sample": "h5py", "rows": "h5py by rows"}
    for how, goal in (("sample", 20), ("rows", 5)):
        yield row("512-tile bags", everyone, ours["sample"], ways[how], theirs[how], goal)
    for work, seconds, goal in (
        ("by index", ours["index"], None),
        ("first pass", huge["first"], 8),
        ("large cohort", huge["large"], 8),
        ("large cohort, by `read`", huge["read"], None),
        ("first pass, small pages", plain["first"], 8),
        ("large cohort, small pages", plain["large"], 8),
        ("the floor", ours["floor"], None),
    ):
        yield row(f"512-tile bags, {work}", everyone, seconds, "h5py", theirs["sample"], goal)
    best = min((name for name in theirs if " " in name), key=theirs.__getitem__)
    baseline = f"DataLoader with {best.split()[1]} workers, {ways[best.split()[0]]}"
    yield row("an epoch of `.loader()`", everyone, ours["loader"], baseline, theirs[best], 10)
    yield row("whole bags", everyone, ours["whole"], "h5py", theirs["whole"], 1.5)
    yield row("whole bags, first pass", everyone, ours["first whole"], "h5py", theirs["whole"])

    ours, theirs = both("ab", few, [])
    better = min(theirs["sample"], theirs["rows"])
    yield row("two models, 512 tiles", few, ours["sample"], "the better h5py", better, 3)
    yield row("two models, whole bags", few, ours["whole"], "h5py", theirs["whole"], 3)
    yield row("two models, whole, first pass", few, ours["first whole"], "h5py", theirs["whole"])

    readers = {how: Hdf5Bags(folder, "a", how, few) for how in ("sample", "rows")}

    def start_cold() -> None:
        readers["ours"] = bags("a", few, SIZE)  # anew, since pages that are still mapped cannot be dropped
        gc.collect()
        marks.clear()
        evict([*files_of(readers["ours"]), *files_of(readers["rows"])])

    cold_passes = {how: lambda how=how: epoch(readers[how]) for how in ("ours", "sample", "rows")}
    cold = race(cold_passes, repeats=5, before=start_cold)
    yield row("512-tile bags, cold", few, cold.pop("ours"), "the better h5py", min(cold.values()), 2)

    whole, sampled = partial(bags, "a", everyone, None), partial(bags, "a", everyone, SIZE)
    yield cost_of_checks("checks: whole bags, first pass", whole, 0, 1, 0.25)
    yield cost_of_checks("checks: two models, whole, first pass", partial(bags, "ab", few, None), 0, 1, 0.25)
    yield cost_of_checks("checks: whole bags, a later pass", whole, 2, 1, NOISE)
    yield cost_of_checks(
        f"checks: 512-tile bags, the first {check_schedule.PASSES} passes", sampled, 0, check_schedule.PASSES, None
    )
    yield cost_of_checks("checks: 512-tile bags, a later pass", sampled, check_schedule.PASSES + 1, 5, NOISE)


def run() -> Iterator[Figure]:
    yield from measure(SHAPE)
    yield from tile_conditions.measure()
