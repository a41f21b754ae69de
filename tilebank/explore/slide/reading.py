"""What a reader's process does. It imports the slide readers and nothing of the store, so it starts quickly."""

import math
import time
from collections import OrderedDict
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import simplejpeg

from tilebank.errors import SlideError
from tilebank.ingest import readers
from tilebank.ingest.fitting import SlideHeader
from tilebank.ingest.readers.sampler import Sampler
from tilebank.ingest.readers.scan import WHITE, Pixels

OPEN_FILES = 4
SCALES = 3  # whose samplers a file keeps, each with the blocks of the rows that it read last
ROW_BLOCKS = 24
HUGE_BLOCK_PIXELS = 4096**2
SOURCE_PX = 1100  # the edge of the pixels that are resampled at once
QUALITY = 85
SIGN_OF_LIFE_SECONDS = 1


@dataclass(frozen=True)
class Original:
    """A slide's file, as it was when it was checked against the store."""

    path: str
    given_mpp: float | None
    header: SlideHeader
    mpp_xy: tuple[float, float]
    stamp: tuple[int, int]
    is_decoded_whole: bool  # as a plain JPEG or PNG is, which may take gigabytes

    @property
    def size_um(self) -> tuple[float, float]:
        return self.header.width * self.mpp_xy[0], self.header.height * self.mpp_xy[1]


@dataclass
class _OpenFile:
    original: Original
    slide: readers.OpenedSlide
    samplers: OrderedDict[float, Sampler] = field(default_factory=OrderedDict)

    def sampler(self, mpp: float) -> Sampler:
        sampler = self.samplers.pop(mpp) if mpp in self.samplers else self.slide.sampler(mpp)
        self.samplers[mpp] = sampler
        if len(self.samplers) > SCALES:
            self.samplers.popitem(last=False)
        # Left alone, a sampler keeps every block of a row, however far the view moves along it.
        if any(len(row) > ROW_BLOCKS for row in sampler.rows.values()):
            sampler.rows.clear()
        sampler.spans.clear()
        return sampler


_open: OrderedDict[str, _OpenFile] = OrderedDict()


def wake() -> None:
    """Do nothing, but for importing this module."""


def describe(path: str, given_mpp: float | None) -> Original | None:
    """Open a file anew. None if the path leads nowhere."""
    if held := _open.pop(path, None):
        held.slide.close()
    if not Path(path).exists():
        return None
    status = Path(path).stat()
    slide = readers.open_slide(path, given_mpp)
    stamp = status.st_size, status.st_mtime_ns
    whole = slide.reader == "picture" or math.prod(slide.scan.levels[0].block) > HUGE_BLOCK_PIXELS
    original = Original(path, given_mpp, SlideHeader.of(slide), slide.mpp_xy, stamp, whole)
    _open[path] = _OpenFile(original, slide)
    _keep_last(OPEN_FILES)
    return original


def read(original: Original, x: float, y: float, mpp: float, edge: int) -> Generator[bytes | None, None, None]:
    """Yield the JPEG of the square whose corner is at (x, y) µm. Before it, None is a sign of life.

    The overview of a slide without a pyramid takes long, and must not pass for a reader that hangs.
    """
    sampler = _opened(original).sampler(mpp)
    picture = np.full((edge, edge, 3), WHITE, np.uint8)
    width, height = (min(edge, round((size - at) / mpp)) for size, at in zip(original.size_um, (x, y), strict=True))
    inside = picture[: max(height, 0), : max(width, 0)]
    step, heard = math.ceil(SOURCE_PX * min(sampler.pitch) / mpp), time.monotonic()
    for top in range(0, height, step):
        for left in range(0, width, step):
            sampler.read(x + left * mpp, y + top * mpp, inside[top : top + step, left : left + step])
            if time.monotonic() - heard > SIGN_OF_LIFE_SECONDS:
                heard = time.monotonic()
                yield None
    yield as_jpeg(picture)


def as_jpeg(pixels: Pixels) -> bytes:
    return simplejpeg.encode_jpeg(pixels, QUALITY, colorsubsampling="420")


def _opened(original: Original) -> _OpenFile:
    held = _open.get(original.path)
    if not (held and held.original == original) and describe(original.path, original.given_mpp) != original:
        raise SlideError(f"{original.path} has changed or gone since it was opened. Load the page again in a minute.")
    _open.move_to_end(original.path)
    if original.is_decoded_whole:
        _keep_last(1)
    return _open[original.path]


def _keep_last(files: int) -> None:
    while len(_open) > files:
        _open.popitem(last=False)[1].slide.close()
