"""Sharing networks, and the passes of each, among the cores of a CPU.

Sums round differently when torch's threads share them. So here every operation has one thread, work is cut in a way
that does not depend on the cores, and results come back in order. A seed then gives the same bits on any number.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from queue import Queue
from typing import Any, Generic, TypeVar

import torch

from tilebank.evaluate.feed import Feed
from tilebank.models.architecture import Architecture
from tilebank.parallel.memory import available_memory
from tilebank.parallel.pool import take

Item = TypeVar("Item")
Result = TypeVar("Result")
_thread = threading.local()


class _Part(Generic[Result]):
    """Work that is offered to the crew. Whoever needs it does it, if nobody has begun."""

    def __init__(self, work: Callable[[], Result], pool: ThreadPoolExecutor) -> None:
        self.work, self.future = work, pool.submit(work)

    def do_if_waiting(self) -> None:
        if self.future.cancel():
            result, self.future = self.work(), Future()
            self.future.set_result(result)


class _Crew:
    """Threads that do jobs. Those for which no job is left help with the parts of the others'."""

    def __init__(self, size: int) -> None:
        self.size, self.jobs_left, self.stopped = size, 0, False
        self.pool = ThreadPoolExecutor(size, initializer=self._join)

    def _join(self) -> None:
        torch.set_num_threads(1)
        _thread.crew = self

    def run(self, jobs: Sequence[Callable[[], Result]]) -> Iterator[tuple[int, Result]]:
        self.jobs_left, ended = len(jobs), Queue[Future[Any]]()
        try:
            numbers = {self.pool.submit(job): number for number, job in enumerate(jobs)}
            for future in numbers:
                future.add_done_callback(ended.put)
            while numbers:
                future = take(ended)
                self.jobs_left -= 1
                yield numbers.pop(future), future.result()
        finally:
            self.stopped = True
            self.pool.shutdown(cancel_futures=True)

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        def do(item: Item) -> Result:
            if self.stopped:
                raise CancelledError
            return function(item)

        if self.jobs_left >= self.size:
            yield from map(do, items)
            return
        offered = (_Part(partial(do, item), self.pool) for item in items)
        parts = deque(islice(offered, 2 * self.size))  # few results wait in memory
        while parts:
            for part in parts:
                if parts[0].future.done():
                    break
                part.do_if_waiting()
            yield parts.popleft().future.result()
            parts.extend(islice(offered, 1))


def is_shared(feed: Feed, shape: Architecture) -> bool:
    """Whether a crew may run such a network. A user's own may keep state, and draw from torch's one generator."""
    return feed.device.type == "cpu" and not shape.own_class


def _largest_pass(feed: Feed, shape: Architecture) -> int:
    """Roughly the bytes that one thread needs to score the largest bag."""
    layers = 12 if shape.kind in ("transformer", "transmil") else 3
    return 4 * (feed.dim + layers * shape.width) * int(feed.sizes.max())


def each(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, with the help of any idle threads of the crew that this one is in."""
    crew: _Crew | None = getattr(_thread, "crew", None)
    return crew.each(function, items) if crew else map(function, items)


def side_by_side(
    jobs: Sequence[Callable[[], Result]], feed: Feed, shape: Architecture
) -> Generator[tuple[int, Result], None, None]:
    """Do jobs that run a network on a feed, on torch's share of the cores, and yield each one's number and result.

    They come as they end. Closing the iterator stops the others after their current pass.
    """
    in_turn = ((number, job()) for number, job in enumerate(jobs))
    if not is_shared(feed, shape) or (threads := torch.get_num_threads()) == 1:  # as it is within a crew
        yield from in_turn
        return
    size = min(threads, available_memory() // 2 // _largest_pass(feed, shape))
    torch.set_num_threads(1)
    try:
        yield from _Crew(size).run(jobs) if size > 1 else in_turn
    finally:
        torch.set_num_threads(threads)


def with_crew(job: Callable[[], Result], feed: Feed, shape: Architecture) -> Result:
    """Do one such job."""
    [(_, result)] = side_by_side([job], feed, shape)
    return result
