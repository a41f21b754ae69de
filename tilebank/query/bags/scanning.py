"""One pass over every tile of many slides, in bounded memory and on all cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from tilebank.parallel.pool import cpus
from tilebank.parallel.threads import MAX_THREADS
from tilebank.query.bags.gather import Array, SlideTiles, copy_part
from tilebank.query.bags.maps import Source

Item = TypeVar("Item")
Result = TypeVar("Result")

BLOCK_VALUES = 1 << 18  # read, hashed, widened and used while they are in the processor's cache


def widen(vectors: Array, out: Array) -> Array:
    """Finite vectors as float32, in `out` unless they are so already. NumPy's own cast takes five times as long."""
    if vectors.dtype == np.float32:
        return vectors
    bits = out.view(np.int32)
    bits[:] = vectors.view(np.int16)
    bits <<= 13  # the fraction and the exponent are now in place, under four copies of the sign
    bits &= ~0x7000_0000
    out *= 2.0**112  # the two types' exponents differ by this bias
    return out


def map_tiles(slide: SlideTiles, function: Callable[[Array], Array]) -> Array:
    """What `function` gives for a slide's vectors, which it gets as float32, a block at a time, and may not keep."""
    files = [array.ref for array in slide.vectors]
    dim, dtype = sum(file.dim for file in files), np.result_type(*(file.dtype for file in files))
    step = min(slide.tiles, 1 + BLOCK_VALUES // dim)
    stored, wide = np.empty((step, dim), dtype), np.empty((step, dim), np.float32)
    results: list[Array] = []

    def consume(sources: list[Source], rows: list[Array | None]) -> None:
        results.clear()
        for start in range(0, slide.tiles, step):
            size = min(step, slide.tiles - start)
            copy_part(sources, rows, slice(start, start + size), stored[:size])
            results.append(function(widen(stored[:size], wide[:size])))

    with np.errstate(all="ignore"):  # damaged numbers are computed with before the file's hash shows the damage
        slide.read_with(consume, None)
    return np.concatenate(results)


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """The function's result for each item, in order. Each call has one core, and few results wait to be taken."""
    threads = min(cpus(), MAX_THREADS)
    waiting: deque[Future[Result]] = deque()
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        try:
            for item in items:
                waiting.append(pool.submit(function, item))
                if len(waiting) > 2 * threads:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            for future in waiting:
                future.cancel()
