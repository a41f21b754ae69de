"""Pixels at any scale and position, from the coarsest data in the file that is fine enough."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from tilebank.errors import SlideError
from tilebank.ingest.readers.resize import Bicubic, shrink
from tilebank.ingest.readers.scan import WHITE, Level, Pixels

# A level a hair coarser than the target still counts: half of a 0.2527 mpp scan serves 0.5 mpp.
SLACK = 1.02
# Large pictures are put together from squares of this many source pixels, to bound memory.
SQUARE_PX = 512


# The decoded blocks that any of a slide's samplers still holds, by level, reduction, column and row.
Blocks = WeakValueDictionary[tuple[int, int, int, int], Pixels]


class Span(NamedTuple):
    """On one axis, the run of source pixels that the filter touches for one picture."""

    length: int
    # The picture's exact place in the run.
    start: float
    end: float
    # Each block that the run crosses, the part of it that is needed, and where that goes.
    parts: tuple[tuple[int, slice, slice], ...]
    overhangs: bool


class Sampler:
    """Reads at one scale, and keeps the decoded blocks of the rows that it is working on.

    A picture depends only on its position and size, never on what was read before it.
    """

    def __init__(
        self,
        name: str,
        levels: Sequence[Level],
        slide_mpp: tuple[float, float],
        mpp: float,
        shared: Blocks | None = None,
    ) -> None:
        def headroom(level: Level) -> float:
            return min(mpp * SLACK / (pixel * step) for pixel, step in zip(slide_mpp, level.downsample, strict=True))

        self.name = name
        self.mpp = mpp
        self.shared = Blocks() if shared is None else shared
        *finer, level = [levels[0], *(level for level in levels[1:] if headroom(level) >= 1)]
        # Compression leaves its marks at the scale of a level's pixels. Halving a finer level hides them, cheaply.
        if finer and finer[-1].max_reduction > 1 and headroom(level) < 2 <= headroom(finer[-1]) < 2.1 * headroom(level):
            level = finer[-1]
        self.level = level
        self.reduction = 1
        most = min(headroom(level), *level.size)
        while self.reduction * 2 <= most and not any(edge % (self.reduction * 2) for edge in level.block):
            self.reduction *= 2
        self.pitch = [pixel * step * self.reduction for pixel, step in zip(slide_mpp, level.downsample, strict=True)]
        self.by_codec = min(self.reduction, level.max_reduction)
        centring = (self.by_codec - 1) / 2 if level.wavelet else 0.0
        self.shift = [
            (centring - origin / step) / self.reduction for step, origin in zip(*level.placement, strict=True)
        ]
        # Rounded down, because the last pixel of a reduced block mixes in the block's padding.
        self.size = [edge // self.reduction for edge in level.size]
        self.block = [edge // self.reduction for edge in level.block]
        self.rows: dict[int, dict[int, Pixels]] = {}
        self.resize = Bicubic()
        self.spans: dict[tuple[int, float, int], Span] = {}  # a grid's tiles share their columns and rows

    def read(self, x: float, y: float, out: Pixels) -> Pixels:
        """Fill `out` with the pixels whose top left corner is at (x, y) µm, by antialiased bicubic resampling."""
        height, width, _ = out.shape
        across = self._span(0, x, width)
        down = self._span(1, y, height)
        if (across.length, down.length) == (width, height) == (across.end - across.start, down.end - down.start):
            return self._gather(across, down, out)
        source = self._gather(across, down, np.empty((down.length, across.length, 3), np.uint8))
        self.resize(source, (across.start, down.start, across.end, down.end), out)
        return out

    def read_large(self, width: int, height: int) -> Pixels:
        """Read a large picture from the origin, without holding all of its source at once."""
        picture = np.empty((height, width, 3), np.uint8)
        step = math.ceil(SQUARE_PX * min(self.pitch) / self.mpp)
        for y in range(0, height, step):
            for x in range(0, width, step):
                self.read(x * self.mpp, y * self.mpp, picture[y : y + step, x : x + step])
        return picture

    def blocks_under(self, axis: int, pixels: NDArray) -> tuple[NDArray, NDArray]:
        """The first and the last block that each of these pixels of a picture from the origin may depend on."""
        scale = self.mpp / self.pitch[axis]
        centres = (pixels + 0.5) * scale + self.shift[axis] - 0.5
        reach = 2 * max(scale, 1) + 1 / 256  # more than `_span` rounds by
        first, last = (
            np.clip(end, 0, self.size[axis] - 1).astype(int) // self.block[axis]
            for end in (np.ceil(centres - reach), np.floor(centres + reach))
        )
        return first, last

    def _span(self, axis: int, start_um: float, pixels: int) -> Span:
        if span := self.spans.get((axis, start_um, pixels)):
            return span
        scale = self.mpp / self.pitch[axis]
        size = self.size[axis]
        block = self.block[axis]
        # On a binary grid of 1/1024 px, so that sums are exact and a whole pixel is recognised as one.
        start = round((start_um / self.pitch[axis] + self.shift[axis]) * 1024) / 1024
        end = start + max(1, round(pixels * scale * 1024)) / 1024
        reach = 0 if start.is_integer() and end - start == pixels else math.ceil(2 * max(scale, 1))
        # The filter stops at the slide's edge, unless the picture itself goes past it.
        first = min(math.floor(start), max(math.floor(start) - reach, 0))
        last = max(math.ceil(end), min(math.ceil(end) + reach, size))

        def part(low: int, high: int, to: int) -> tuple[int, slice, slice]:
            return (
                low // block,
                slice(low % block, low % block + high - low),
                slice(to - first, to - first + high - low),
            )

        cuts = [max(first, 0), *range(max(first, 0) // block * block + block, min(last, size), block), min(last, size)]
        parts = [part(low, high, low) for low, high in pairwise(cuts) if low < high]
        if parts and last > size:  # a coarse level can end up to a pixel short of the slide
            parts.append(part(size - 1, size, size))
        span = Span(last - first, start - first, end - first, tuple(parts), first < 0 or last > size)
        return self.spans.setdefault((axis, start_um, pixels), span)

    def _gather(self, across: Span, down: Span, out: Pixels) -> Pixels:
        if across.overhangs or down.overhangs:
            out[:] = WHITE
        self.rows = {row: self.rows.get(row, {}) for row, _, _ in down.parts}
        for row, rows_from, rows_to in down.parts:
            blocks = self.rows[row]
            for column, columns_from, columns_to in across.parts:
                if column not in blocks:
                    blocks[column] = self._block(column, row)
                out[rows_to, columns_to] = blocks[column][rows_from, columns_from]
        return out

    def _block(self, column: int, row: int) -> Pixels:
        key = (id(self.level), self.reduction, column, row)
        if (block := self.shared.get(key)) is None:
            block = self.shared[key] = self._decode(column, row)
        return block

    def _decode(self, column: int, row: int) -> Pixels:
        (width, height) = self.block
        rest = self.reduction // self.by_codec
        try:
            block = self.level.decode(column, row, self.by_codec)
            if block is None:
                return np.broadcast_to(np.uint8(WHITE), (height, width, 3))
            if rest > 1:
                block = shrink(block, rest)
            needed = min(height, self.size[1] - row * height), min(width, self.size[0] - column * width)
            if block.shape[0] < needed[0] or block.shape[1] < needed[1]:
                raise ValueError("a block is smaller than the header says")
        except MemoryError:
            raise
        except Exception as error:  # each codec has its own kinds
            x, y = column * width * self.pitch[0], row * height * self.pitch[1]
            raise SlideError(
                f"{self.name} is damaged near x={x:.0f}, y={y:.0f} µm ({error}). Copy or scan it again."
            ) from error
        return block
