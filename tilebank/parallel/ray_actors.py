"""Workers on a Ray cluster: one actor for each GPU, or for each node where no GPU is used."""

import os
import pickle
import re
import socket
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

from tilebank.errors import InputError, count
from tilebank.output.progress import log
from tilebank.parallel.pool import Call, Message, WorkerLost, answer, share_of
from tilebank.stopping import handlers_kept

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
try:
    import ray
except ImportError:
    raise InputError("--ray needs Ray. Install it on every node with: pip install 'tilebank[ray]'") from None


class _Actor:
    """The object that lives on a Ray node and answers calls there."""

    def limit_cores(self, cores: int) -> None:
        os.environ.update(share_of(max(cores, 1)))

    def answer(self, request: bytes) -> Iterator[bytes]:
        for message in answer(lambda: pickle.loads(request)()):
            yield pickle.dumps(message)


class RayWorker:
    """A worker that runs calls in a Ray actor.

    It takes a job only once it has a place, so no job waits for a node that has gone.
    """

    def __init__(self, cores: int, gpus: float) -> None:
        self._options = {"num_cpus": cores, "num_gpus": gpus}
        self._handle: Any = None
        self._started: Any = None

    def ready(self) -> bool:
        if self._handle is None:
            self._handle = ray.remote(_Actor).options(**self._options).remote()
            self._started = self._handle.limit_cores.remote(self._options["num_cpus"])
        return bool(ray.wait([self._started], timeout=0.5)[0])

    def messages(self, call: Call) -> Generator[Message, None, None]:
        try:
            for reference in self._handle.answer.remote(pickle.dumps(call)):
                yield pickle.loads(ray.get(reference))
        except ray.exceptions.RayError as error:
            self.stop()
            lines = [line for line in str(error).splitlines() if line.strip()]
            raise WorkerLost(f"was lost ({lines[-1].strip()[:300].rstrip('.')})") from None

    def stop(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            with suppress(ray.exceptions.RayError):
                ray.kill(handle)


def connect(address: str) -> None:
    """Join the Ray cluster at an address, unless this process has joined one already."""
    if not ray.is_initialized():
        try:
            if place := re.fullmatch(r"(?:ray://)?\[?(.+?)]?:(\d+)", address):  # Ray itself would retry for minutes
                socket.create_connection((place[1], int(place[2])), timeout=10).close()
            with handlers_kept():
                ray.init(address, logging_level="ERROR", log_to_driver=False)
        except (OSError, OverflowError, ValueError, RuntimeError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(
                f"No Ray cluster answers at {address} ({cause}). Start one with `ray start --head`."
            ) from None


def actors(address: str, workers: int | None, use_gpus: bool, cores: int | None, most: int) -> list[RayWorker]:
    """The workers for a Ray cluster. Each asks for a share of the cores that fits on every node."""
    connect(address)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    kind = "GPU" if use_gpus and any(node.get("GPU") for node in nodes) else "CPU"
    sizes = [(int(node.get("GPU", 0)), int(node.get("CPU", 0))) for node in nodes if node.get(kind)]
    capacities = [(gpus if kind == "GPU" else max(1, cpus // (cores or cpus or 1)), cpus) for gpus, cpus in sizes]
    if not capacities:
        raise InputError(
            f"The Ray cluster at {address} has no node with a CPU or GPU to give. Start its workers first."
        )
    slots = sum(number for number, _ in capacities)
    workers = min(most, workers or slots)
    workers_per_slot = -(-workers // slots)
    share = min(cpus // (number * workers_per_slot) for number, cpus in capacities)
    log.info(f"Using {count(workers, 'worker')} on {count(len(capacities), 'Ray node')}.")
    # Ray counts a GPU in steps of 0.0001, and would round three thirds up.
    return [RayWorker(share, 10_000 // workers_per_slot / 10_000 if kind == "GPU" else 0) for _ in range(workers)]
