"""Sharing copies among threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from tilebank.parallel.pool import cpus

MAX_THREADS = 8  # more only wait for the memory


def run_in_threads(jobs: Sequence[Callable[[], object]]) -> None:
    """Do all the jobs. They should be mostly copying: threads that run Python slow each other down."""
    if len(jobs) == 1:
        jobs[0]()
        return
    waiting = iter(jobs)

    def work() -> None:
        for job in waiting:
            job()

    helpers: list[Future[None]] = []
    with suppress(RuntimeError):  # the pool closes when the main thread ends, and this one may outlive it
        helpers += (_pool(os.getpid()).submit(work) for _ in range(1, min(len(jobs), cpus(), MAX_THREADS)))
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():  # waiting for one that has not begun could deadlock a job that has jobs
                helper.result()


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """The thread pool of this process. A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(MAX_THREADS)
