"""The tile pipeline: slides are read in child processes, ahead of the encoders and in bounded memory.

A slide that hangs or crashes native code costs one child, and raises a SlideError in its turn.
"""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tilebank.errors import SlideError
from tilebank.ingest.readers import Slide, SlideFile, find_slides, open_slide
from tilebank.ingest.readers.files import MaskFilter, Member, dicom_member
from tilebank.ingest.readers.masks import is_mask
from tilebank.ingest.readers.scan import Pixels
from tilebank.ingest.readers.slide import CREDIBLE_MPP
from tilebank.ingest.tiles import Positions, TileBatch, TilePlan, cut_tiles, grid_shape, plan_tiles
from tilebank.ingest.tiling import Tiling
from tilebank.workers import WAKE_SECONDS, Pool, Process, Task, WorkerLost, cpus

MOST_READERS = 16
BATCH_BYTES, BATCHES_AHEAD = 5 << 20, 6
# A slide is shared between readers only in parts this large, since each decodes the blocks along its cut again.
PART = 512
LEAST_THUMBNAIL_PX, THUMBNAIL_PX = 320, 640
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")


@dataclass(frozen=True)
class Header:
    width: int
    height: int
    mpp: float
    given_mpp: float | None  # what the slide has to be opened with
    stated_mpp: float | None
    reader: str
    positions: int  # how many tiles it has room for


@dataclass(frozen=True)
class Overview:
    """What is known of a slide before its tiles are read."""

    plan: TilePlan
    thumbnail: Pixels
    thumbnail_mpp: float


@dataclass(frozen=True)
class Order:
    """The tissue of a slide, or with `xy` exactly those tiles."""

    file: SlideFile
    header: Header
    xy: Positions | None = None


class Readers:
    """Processes start as the work calls for them, so a small job waits for one only."""

    def __init__(self, tiling: Tiling, most: int | None, timeout: float) -> None:
        self.tiling, self.most, self.timeout = tiling, most or min(cpus(), MOST_READERS), timeout
        self._pool = Pool()
        # A watcher asks about the same files each time: their stamps, until when the answer holds, and the answer.
        self._members: dict[Path, tuple[list[int] | None, float, Member | None]] = {}
        self._masks = MaskFilter(lambda paths: self._each([(path, partial(is_mask, path)) for path in paths]))

    def close(self) -> None:
        self._pool.close()

    def find(self, paths: Iterable[Path]) -> list[SlideFile]:
        """As `find_slides`, with every file opened by a child."""
        return find_slides(paths, self._dicom_members, self._masks)

    def fingerprints(self, files: list[SlideFile]) -> Iterator[str | SlideError]:
        return self._each([(file.path, file.fingerprint) for file in files])

    def headers(self, slides: list[tuple[SlideFile, float | None, float | None]]) -> Iterator[Header | SlideError]:
        """For each (file, the user's mpp, the mpp at which it is already stored)."""
        return self._each([(slide[0].path, partial(_header, self.tiling, *slide)) for slide in slides])

    def read(self, orders: Iterable[Order]) -> Iterator[Iterator[Overview | TileBatch]]:
        """For each order in turn its Overview, unless it has `xy`, then its batches. Orders are taken as needed."""
        waiting: deque[tuple[Order, Future[tuple[list[Overview], list[Task]]]]] = deque()
        orders, positions = iter(orders), 0
        # Parts must reach the readers in the order in which they are consumed, so one thread submits them all.
        feeder = ThreadPoolExecutor(1)
        try:
            while True:
                for order in islice(orders, self.most + 2 - len(waiting)):
                    positions += order.header.positions + PART // 16
                    self._grow(1 + positions // PART)
                    waiting.append((order, feeder.submit(self._share_out, order, *self._plan(order))))
                if not waiting:
                    return
                with closing(self._gather(*waiting[0])) as items:
                    yield items
                waiting.popleft()[1].add_done_callback(_cancel)
        finally:
            for _, parts in waiting:
                parts.add_done_callback(_cancel)
            feeder.shutdown(wait=False, cancel_futures=True)

    def _grow(self, wanted: int) -> None:
        for _ in range(min(wanted, self.most) - len(self._pool.workers)):
            self._pool.add(Process(ONE_THREAD, self.timeout))

    def _each(self, calls: list[tuple[Path, Any]]) -> Iterator[Any]:
        self._grow(math.ceil(len(calls) / 16))
        for path, task in deque((path, self._pool.submit(call)) for path, call in calls):
            try:
                with _blamed_on(path):
                    result = task.result()
            except SlideError as error:
                result = error
            yield result

    def _dicom_members(self, paths: list[Path]) -> list[Member | None]:
        stamps = {}
        for path in paths:
            with suppress(SlideError):
                stamps[path] = SlideFile.of(path).stamp()
        now = time.monotonic()
        known = {path for path in paths if (m := self._members.get(path)) and m[0] == stamps.get(path) and now < m[1]}
        new = [path for path in paths if path not in known]
        for path, found in zip(new, self._each([(path, partial(dicom_member, path)) for path in new]), strict=True):
            if isinstance(found, SlideError):  # a watcher tries it again, but not so often that the others starve
                self._members[path] = stamps.get(path), now + 10 * self.timeout, Member.alone(path, str(found))
            else:
                self._members[path] = stamps.get(path), math.inf, found
        return [self._members[path][2] for path in paths]

    def _plan(self, order: Order) -> tuple[int, Task | None]:
        """How many readers may share a slide, and if several, the search for its tissue."""
        whole = order.header.reader == "picture"  # each reader would decode all of it
        parts = 1 if whole else max(1, min(len(self._pool.workers), order.header.positions // PART))
        if parts == 1 or order.xy is not None:
            return parts, None
        return parts, self._pool.submit(partial(_overview, order, self.tiling))

    def _share_out(self, order: Order, parts: int, search: Task | None) -> tuple[list[Overview], list[Task]]:
        overviews = [search.result()] if search else []
        plan = overviews[0].plan if overviews else None if order.xy is None else TilePlan(order.xy)
        bands: list[Any] = [None]
        if plan is not None:
            bands = [TilePlan(xy, plan.screen) for xy in np.array_split(plan.xy, min(parts, len(plan.xy) // PART) or 1)]
        calls = [partial(_tiles, replace(order, xy=None), self.tiling, band) for band in bands]
        return overviews, [self._pool.submit(call, ahead=BATCHES_AHEAD) for call in calls]

    def _gather(self, order: Order, parts: Future[tuple[list[Overview], list[Task]]]) -> Any:
        """A batch from each part in turn, so that the order does not depend on timing."""
        with _blamed_on(order.file.path):
            while not parts.done():
                wait([parts], WAKE_SECONDS)
            overviews, tasks = parts.result()
            yield from overviews
            streams = deque(map(iter, tasks))
            while streams:
                if (item := next(stream := streams.popleft(), None)) is not None:
                    streams.append(stream)
                    yield item


def _cancel(parts: Future[tuple[list[Overview], list[Task]]]) -> None:
    if not parts.cancelled() and not parts.exception():
        for task in parts.result()[1]:
            task.cancel()


@contextmanager
def _blamed_on(path: Path) -> Iterator[None]:
    try:
        yield
    except WorkerLost as error:
        remedy = "copy it again, or raise --timeout" if "no answer" in str(error) else "copy or scan it again"
        raise SlideError(f"The reader of {path.name} {error}. Check the file: {remedy}.") from None
    except (OSError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise SlideError(f"{path.name} cannot be read ({cause}). Check the file and its permissions.") from error


# The rest runs in the children.


def _header(tiling: Tiling, file: SlideFile, mpp: float | None, stored_mpp: float | None) -> Header:
    if stored_mpp and not mpp:
        with suppress(SlideError):  # the header's own scale, which may differ by axis, if that is what was stored
            if math.isclose((header := _header(tiling, file, None, None)).mpp, stored_mpp, rel_tol=1e-3):
                return header
    with open_slide(file, given := mpp or stored_mpp) as slide:
        stated = slide.scan.mpp and sum(slide.scan.mpp) / 2
        stated = stated if stated and CREDIBLE_MPP[0] <= stated <= CREDIBLE_MPP[1] else None
        positions = math.prod(grid_shape(slide, tiling))
        return Header(slide.width, slide.height, slide.mpp, given, stated, slide.reader, positions)


def _overview(order: Order, tiling: Tiling) -> Overview:
    with open_slide(order.file, order.header.given_mpp) as slide:
        return _survey(slide, tiling)


def _survey(slide: Slide, tiling: Tiling) -> Overview:
    plan = plan_tiles(slide, tiling)
    pixels = plan.thumbnail
    if pixels is None or max(pixels.shape) < LEAST_THUMBNAIL_PX:
        edge = math.ceil(max(slide.size_um) / tiling.tile_um * 16)
        pixels = slide.thumbnail(min(max(edge, LEAST_THUMBNAIL_PX), THUMBNAIL_PX))
    picture = Image.fromarray(pixels)
    picture.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
    return Overview(replace(plan, thumbnail=None), np.asarray(picture), max(slide.size_um) / max(picture.size))


def _tiles(order: Order, tiling: Tiling, plan: TilePlan | None) -> Iterator[Overview | TileBatch]:
    with open_slide(order.file, order.header.given_mpp) as slide:
        if plan is None:
            yield (overview := _survey(slide, tiling))
            plan = overview.plan
        yield from cut_tiles(slide, tiling, plan, batch_size=max(1, BATCH_BYTES // (3 * tiling.tile_px**2)))
