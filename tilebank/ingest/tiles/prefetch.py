"""The tile pipeline: slides are read in child processes, ahead of the encoders and in bounded memory.

A slide that hangs or crashes native code costs one child, and raises a SlideError in its turn.
"""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tilebank.errors import SlideError
from tilebank.ingest.readers import OpenedSlide, SlideFile, find_slides, open_slide
from tilebank.ingest.readers.files import DicomMember, MaskFilter, dicom_member
from tilebank.ingest.readers.masks import is_mask
from tilebank.ingest.readers.scan import Pixels
from tilebank.ingest.readers.slide import CREDIBLE_MPP
from tilebank.ingest.tiles.cutting import (
    Positions,
    TileBatch,
    TilePlan,
    cut_together,
    grid_shape,
    plan_tiles,
    was_misread,
)
from tilebank.ingest.tiles.gaps import fill
from tilebank.ingest.tiling import Tiling
from tilebank.parallel.pool import WAKE_SECONDS, Pool, Process, WorkerLost, WorkerTask, cpus

MAX_READERS = 16
BATCH_BYTES = 5 << 20
BATCHES_AHEAD = 6
# A slide is shared between readers only in bands of this many tiles, since the blocks on their edges decode twice.
BAND = 512
MIN_THUMBNAIL_PX = 320
THUMBNAIL_PX = 640
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")


@dataclass(frozen=True)
class Header:
    """A slide's size and scale, as a reader process reports them."""

    width: int
    height: int
    mpp: float
    given_mpp: float | None  # what the slide has to be opened with
    stated_mpp: float | None
    reader: str
    positions: int  # how many tiles it has room for
    mpp_xy: tuple[float, float]
    bounds_origin: tuple[int, int]


@dataclass(frozen=True)
class SlideOverview:
    """What is known of a slide before its tiles are read."""

    plan: TilePlan
    thumbnail: Pixels  # its gaps, if any, are filled as the batches arrive
    thumbnail_mpp: float


@dataclass(frozen=True)
class TilingPart:
    """What is wanted of a slide under one tiling: its tissue, or with `xy` exactly those tiles."""

    tiling: Tiling
    positions: int  # how many tiles that is at most
    xy: Positions | None = None
    guide: Tiling | None = None  # the tiling whose tiles tell what is tissue, if it is another
    overview: bool = False  # wanted even though `xy` is given
    within: NDArray[np.bool_] | None = None  # by row and column of the grid: the only places to look at


@dataclass(frozen=True)
class ReadRequest:
    """A request to read one slide once, for one or more tilings."""

    file: SlideFile
    header: Header
    parts: Sequence[TilingPart]

    @property
    def positions(self) -> int:
        return sum(part.positions for part in self.parts)


ReadItem = tuple[int, SlideOverview | TileBatch]  # with the number of the request's part that it belongs to
# A request's overviews, if they were made apart, and the readers of its bands.
Submitted = tuple[list[ReadItem], list[WorkerTask]]


class ReaderPool:
    """The child processes that open slide files and read their tiles.

    Processes start as the work calls for them, so a small job waits for one only.
    """

    def __init__(self, most: int | None, timeout: float) -> None:
        self.most = most or min(cpus(), MAX_READERS)
        self.timeout = timeout
        self._pool = Pool()
        # A watcher asks about the same files each time: their stamps, until when the answer holds, and the answer.
        self._members: dict[Path, tuple[list[int] | None, float, DicomMember | None]] = {}
        self._masks = MaskFilter(lambda paths: self._call_each([(path, partial(is_mask, path)) for path in paths]))

    def close(self) -> None:
        self._pool.close()

    def find(self, paths: Iterable[Path]) -> list[SlideFile]:
        """Find the slides as `find_slides` does, with every file opened by a child."""
        return find_slides(paths, self._dicom_members, self._masks)

    def fingerprints(self, files: list[SlideFile]) -> Iterator[str | SlideError]:
        return self._call_each([(file.path, file.fingerprint) for file in files])

    def headers(
        self, tiling: Tiling | None, slides: Sequence[tuple[SlideFile, float | None, float | None]]
    ) -> Iterator[Header | SlideError]:
        """Read the header of each (file, the user's mpp, the mpp at which it is already stored).

        Without a `tiling`, no grid is laid over the slides.
        """
        return self._call_each([(slide[0].path, partial(_header, tiling, *slide)) for slide in slides])

    def misread(self, slides: list[tuple[SlideFile, float | None, list[Tiling]]]) -> Iterator[list[str] | SlideError]:
        """Yield the names of the tilings under which release 0.2.0 misread each (file, mpp, tilings)."""
        return self._call_each([(slide[0].path, partial(_misread, *slide)) for slide in slides])

    def tiles_at(self, file: SlideFile, mpp: float | None, tiling: Tiling, xy: Positions) -> Pixels:
        """The tiles with these corners. `mpp` is the scale by which they were placed."""
        (header,) = self.headers(tiling, [(file, None, mpp)])
        if isinstance(header, SlideError):
            raise header
        # With no positions it is one band, so the tiles keep their order.
        request = ReadRequest(file, header, [TilingPart(tiling, 0, xy)])
        batches = [item for items in self.read([request]) for _, item in items]
        return np.concatenate([batch.tiles for batch in batches if isinstance(batch, TileBatch)])

    def read(self, requests: Iterable[ReadRequest]) -> Iterator[Iterator[ReadItem]]:
        """Yield a stream for each request: its parts' overviews, then their batches. Requests are taken as needed."""
        waiting: deque[tuple[ReadRequest, Future[Submitted]]] = deque()
        requests = iter(requests)
        positions = 0
        # Bands must reach the readers in the order in which they are consumed, so one thread submits them all.
        feeder = ThreadPoolExecutor(1)
        try:
            while True:
                for request in islice(requests, self.most + 2 - len(waiting)):
                    positions += request.positions + BAND // 16
                    self._grow(1 + positions // BAND)
                    waiting.append((request, feeder.submit(self._submit_bands, request, *self._plan(request))))
                if not waiting:
                    return
                with closing(self._gather(*waiting[0])) as items:
                    yield _filling_gaps(items)
                waiting.popleft()[1].add_done_callback(_cancel)
        finally:
            for _, submitted in waiting:
                submitted.add_done_callback(_cancel)
            feeder.shutdown(wait=False, cancel_futures=True)

    def _grow(self, wanted: int) -> None:
        for _ in range(min(wanted, self.most) - len(self._pool.workers)):
            self._pool.add(Process(ONE_THREAD, self.timeout))

    def _call_each(self, calls: list[tuple[Path, Any]]) -> Iterator[Any]:
        """Run one call for each file in the children, and yield its result or its SlideError."""
        self._grow(math.ceil(len(calls) / 16))
        for path, task in deque((path, self._pool.submit(call)) for path, call in calls):
            try:
                with _blamed_on(path):
                    result = task.result()
            except SlideError as error:
                result = error
            yield result

    def _dicom_members(self, paths: list[Path]) -> list[DicomMember | None]:
        stamps = {}
        for path in paths:
            with suppress(SlideError):
                stamps[path] = SlideFile.of(path).stamp()
        now = time.monotonic()

        def is_known(path: Path) -> bool:
            if path not in self._members:
                return False
            stamp, expires, _ = self._members[path]
            return stamp == stamps.get(path) and now < expires

        new = [path for path in paths if not is_known(path)]
        for path, found in zip(
            new, self._call_each([(path, partial(dicom_member, path)) for path in new]), strict=True
        ):
            if isinstance(found, SlideError):  # a watcher tries it again, but not so often that the others starve
                self._members[path] = stamps.get(path), now + 10 * self.timeout, DicomMember.alone(path, str(found))
            else:
                self._members[path] = stamps.get(path), math.inf, found
        return [self._members[path][2] for path in paths]

    def _plan(self, request: ReadRequest) -> tuple[int, WorkerTask | None]:
        """How many readers may share a slide, and if several, the search for its tissue."""
        whole = request.header.reader == "picture"  # each reader would decode all of it
        bands = 1 if whole else max(1, min(len(self._pool.workers), request.positions // BAND))
        if bands == 1 or not any(map(_needs_overview, request.parts)):
            return bands, None
        return bands, self._pool.submit(partial(_overviews, request))

    def _submit_bands(self, request: ReadRequest, bands: int, search: WorkerTask | None) -> Submitted:
        """Split a slide's tiles into horizontal bands, and give each band to a reader."""
        if bands == 1:
            return [], [self._pool.submit(partial(_read_tiles, request, None), ahead=BATCHES_AHEAD)]
        overviews = search.result() if search else {}
        plans = _plans(request, overviews)
        bands = min(bands, sum(len(plan.xy) for plan in plans) // BAND) or 1
        chunks = [[replace(plan, xy=xy, dropped={}) for xy in np.array_split(plan.xy, bands)] for plan in plans]
        bare = replace(request, parts=[replace(part, xy=None) for part in request.parts])
        calls = [partial(_read_tiles, bare, band) for band in zip(*chunks, strict=True)]
        return list(overviews.items()), [self._pool.submit(call, ahead=BATCHES_AHEAD) for call in calls]

    def _gather(self, request: ReadRequest, submitted: Future[Submitted]) -> Any:
        """Yield the overviews, then a batch from each band in turn, so that the order does not depend on timing."""
        with _blamed_on(request.file.path):
            while not submitted.done():
                wait([submitted], WAKE_SECONDS)
            overviews, tasks = submitted.result()
            yield from overviews
            streams = deque(map(iter, tasks))
            while streams:
                stream = streams.popleft()
                if (item := next(stream, None)) is not None:
                    streams.append(stream)
                    yield item


def _filling_gaps(items: Iterator[ReadItem]) -> Iterator[ReadItem]:
    thumbnails = {}
    for number, item in items:
        if isinstance(item, SlideOverview):
            thumbnails[number] = item.thumbnail
        elif item.miniatures:
            fill(thumbnails[number], item.miniatures)
        yield number, item


def _cancel(submitted: Future[Submitted]) -> None:
    if not submitted.cancelled() and not submitted.exception():
        for task in submitted.result()[1]:
            task.cancel()


def _needs_overview(part: TilingPart) -> bool:
    return part.xy is None or part.overview


def _plans(request: ReadRequest, overviews: dict[int, SlideOverview]) -> list[TilePlan]:
    parts = enumerate(request.parts)
    return [overviews[number].plan if part.xy is None else TilePlan(part.xy) for number, part in parts]


@contextmanager
def _blamed_on(path: Path) -> Iterator[None]:
    """Turn a reader's crash, silence or error into a SlideError that names the file."""
    try:
        yield
    except WorkerLost as error:
        remedy = "copy it again, or raise --timeout" if "no answer" in str(error) else "copy or scan it again"
        raise SlideError(f"The reader of {path.name} {error}. Check the file: {remedy}.") from None
    except (OSError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise SlideError(f"{path.name} cannot be read ({cause}). Check the file and its permissions.") from error


# The rest runs in the children.


def _header(tiling: Tiling | None, file: SlideFile, mpp: float | None, stored_mpp: float | None) -> Header:
    if stored_mpp and not mpp:
        with suppress(SlideError):  # the header's own scale, which may differ by axis, if that is what was stored
            header = _header(tiling, file, None, None)
            if math.isclose(header.mpp, stored_mpp, rel_tol=1e-3):
                return header
    given = mpp or stored_mpp
    with open_slide(file, given) as slide:
        stated = sum(slide.scan.mpp) / 2 if slide.scan.mpp else None
        stated = stated if stated and CREDIBLE_MPP[0] <= stated <= CREDIBLE_MPP[1] else None
        positions = math.prod(grid_shape(slide, tiling)) if tiling else 0
        return Header(
            slide.width,
            slide.height,
            slide.mpp,
            given,
            stated,
            slide.reader,
            positions,
            slide.mpp_xy,
            slide.scan.bounds_origin,
        )


def _misread(file: SlideFile, mpp: float | None, tilings: list[Tiling]) -> list[str]:
    with open_slide(file, mpp) as slide:
        return [tiling.name for tiling in tilings if was_misread(slide, tiling)]


def _overviews(request: ReadRequest) -> dict[int, SlideOverview]:
    with open_slide(request.file, request.header.given_mpp) as slide:
        return _survey(slide, request.parts)


def _survey(slide: OpenedSlide, parts: Sequence[TilingPart]) -> dict[int, SlideOverview]:
    """The overview of each part that needs one. They share a thumbnail, and a guide's plan."""
    plans: dict[Tiling, TilePlan] = {}
    pixels = gaps = None
    shared = len(parts) > 1 or parts[0].guide is not None
    for tiling, within in {part.guide or part.tiling: part.within for part in parts if part.xy is None}.items():
        plans[tiling] = plan_tiles(slide, tiling, earlier=pixels, within=within, whole=shared)
        pixels, gaps = plans[tiling].thumbnail, plans[tiling].gaps
    wanted = {number: part for number, part in enumerate(parts) if _needs_overview(part)}
    if not wanted:
        return {}
    if pixels is None or max(pixels.shape) < MIN_THUMBNAIL_PX:
        edge = math.ceil(max(slide.size_um) / min(part.tiling.tile_um for part in parts) * 16)
        edge = min(max(edge, MIN_THUMBNAIL_PX), THUMBNAIL_PX)
        pixels = gaps.thumbnail(slide, edge) if gaps else slide.thumbnail(edge)
    picture = Image.fromarray(pixels)
    picture.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
    mpp = max(slide.size_um) / max(picture.size)
    overviews = {}
    for number, part in wanted.items():
        plan = plans[part.guide or part.tiling] if part.xy is None else TilePlan(part.xy)
        plan = replace(plan, thumbnail=None, guide=part.guide, gaps=gaps and replace(gaps, preview_mpp=mpp))
        overviews[number] = SlideOverview(plan, np.array(picture), mpp)
    return overviews


def _read_tiles(request: ReadRequest, plans: Sequence[TilePlan] | None) -> Iterator[ReadItem]:
    with open_slide(request.file, request.header.given_mpp) as slide:
        if plans is None:
            overviews = _survey(slide, request.parts)
            yield from overviews.items()
            plans = _plans(request, overviews)
        tilings = [part.tiling for part in request.parts]
        yield from cut_together(slide, list(zip(tilings, plans, strict=True)), BATCH_BYTES)
