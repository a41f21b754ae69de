"""Sharing jobs among the workers of a run: this process, one for each local GPU, or a Ray cluster's."""

import os
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import cache, partial
from queue import Queue
from typing import Any, Self

from tilebank.parallel.options import MAX_WORKERS
from tilebank.parallel.pool import Pool, Process, Worker, WorkerLost, WorkerTask, cpus, share_of, take

RETRIES = 2


class Cluster:
    """Workers that each call `make()` once, keep the function that it returns, and run it on jobs.

    There is one worker for each GPU, here or on the Ray cluster at `ray`, unless `workers` says how many. Without
    GPUs, or with `gpus=False`, there is one for each machine, or for every `cores` cores. `most` caps their number.
    A single local worker is this process itself. Use it in a `with` block.
    """

    def __init__(
        self,
        make: Callable[[], Callable[[Any], Any]],
        *,
        workers: int | None = None,
        gpus: bool = True,
        cores: int | None = None,
        most: int = MAX_WORKERS,
        ray: str | None = None,
    ) -> None:
        self._make = cache(make)
        members: Sequence[Worker] = []
        if ray:
            from tilebank.parallel.ray_actors import actors

            members = actors(ray, workers, gpus, cores, max(most, 1))
        elif workers != 1 and most > 1:
            devices = _local_gpus() if gpus else []
            members = _processes(min(most, workers or len(devices) or (cpus() // cores if cores else 1)), devices)
        self.size = len(members) or 1
        self._pool = Pool(members)
        self.in_process = not members
        if members:
            import cloudpickle  # `make` may hold a lambda, or a class from a notebook

            self._pickled_make = cloudpickle.dumps(make)

    def run(self, jobs: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        """Run the jobs, and yield (job, result) as they finish. A generator gives a pair for each item.

        A job whose worker is lost starts again, so it must be safe to repeat. After three losses its result is the
        WorkerLost. Any other error is raised here.
        """
        if self.in_process:
            for job in jobs:
                result = self._make()(job)
                yield from ((job, item) for item in (result if isinstance(result, Generator) else [result]))
            return
        outbox: Queue[tuple[WorkerTask, str, Any]] = Queue()
        left = {
            self._pool.submit(partial(_work, self._pickled_make, job), retries=RETRIES, outbox=outbox): job
            for job in jobs
        }
        try:
            while left:
                task, kind, value = take(outbox)
                if kind == "error" and not isinstance(value, WorkerLost):
                    raise value
                job = left[task] if kind == "item" else left.pop(task)
                if kind != "end":
                    yield job, value
        finally:
            for task in left:
                task.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.close()


def _work(pickled_make: bytes, job: Any) -> Any:
    return _job_function(pickled_make)(job)


@cache
def _job_function(pickled_make: bytes) -> Any:
    """The function that `make()` returns, made once in each worker."""
    return pickle.loads(pickled_make)()


def _processes(count: int, gpus: list[str]) -> list[Process]:
    """Local workers that share the cores and GPUs, or none if this process will do."""
    if count <= 1:
        return []
    devices = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}]
    return [Process(share_of(max(1, cpus() // count)) | devices[n % len(devices)]) for n in range(count)]


def _local_gpus() -> list[str]:
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [visible.split(",")[n] if visible else str(n) for n in range(torch.cuda.device_count())]
