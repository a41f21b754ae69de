"""Layouts, made one at a time in a process of their own and kept in memory."""

import threading
import time
from contextlib import closing
from functools import partial

from tilebank.errors import QueryError
from tilebank.parallel.pool import Process, WorkerLost
from tilebank.search.layout import Step, lay_out
from tilebank.search.projection import Points

KEPT = 32  # each is at most 1.6 MB
PATIENCE_SECONDS = 2.0  # work that nobody has asked after for so long gives way to other work


class Job:
    """One layout, under way or done."""

    def __init__(self) -> None:
        self.step = Step("Starting", 0)
        self.error: Exception | None = None
        self.asked = time.monotonic()
        self.ended = threading.Event()

    @property
    def is_unwanted(self) -> bool:
        return time.monotonic() - self.asked > PATIENCE_SECONDS


class Layouts:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}  # the last one asked after comes last
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._closed = False

    def progress(self, points: Points, seconds: float) -> Step:
        """Start the layout if need be, wait for it at most so long, and say how far it is. Keep asking."""
        key = points.fingerprint
        with self._lock:
            job = self._jobs.pop(key, None)
            if job is None or (job.ended.is_set() and job.step.places is None and not job.error):
                job = Job()
                threading.Thread(target=self._run, args=[job, points], daemon=True).start()
            job.asked = time.monotonic()
            if job.error:  # it is told once, and the next question tries again
                raise job.error
            self._jobs[key] = job
            if len(self._jobs) > KEPT:
                del self._jobs[next(iter(self._jobs))]
        job.ended.wait(seconds)
        return job.step

    def close(self) -> None:
        self._closed = True

    def _run(self, job: Job, points: Points) -> None:
        if self._turn.locked():
            job.step = Step("Waiting for another map", 0)
        with self._turn:
            try:
                if not self._gives_way(job):
                    self._lay_out(job, points)
            except WorkerLost as lost:
                job.error = QueryError(f"The process that lays out the map {lost}. Try fewer points.")
            except Exception as error:
                job.error = error
            finally:
                job.ended.set()

    def _lay_out(self, job: Job, points: Points) -> None:
        process = Process({})
        with closing(process.messages(partial(lay_out, points.tiles.pieces, points.per, points.seed))) as messages:
            try:
                for kind, value in messages:
                    if kind == "error":
                        raise value
                    job.step = value or job.step
                    if self._gives_way(job):
                        break
            finally:
                process.stop()

    def _gives_way(self, job: Job) -> bool:
        """A map that was left goes on, to be there on return, unless someone waits for another."""
        with self._lock:
            awaited = any(not each.ended.is_set() and not each.is_unwanted for each in self._jobs.values())
        return self._closed or (job.is_unwanted and awaited)
