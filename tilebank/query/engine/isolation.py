"""Running a query in a process of its own, which may crash, or be ended for its memory or its time."""

import logging
import math
import os
import resource
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Queue
from typing import Any, NamedTuple

import pyarrow as pa

from tilebank.errors import QueryError
from tilebank.output.progress import log
from tilebank.parallel.pool import Message, Process, WorkerLost, take
from tilebank.query.engine.spill import spill_folder

Batches = Generator[pa.RecordBatch, None, None]

HEADROOM = 300_000_000  # bytes; for the batches under way, which DataFusion does not count
WATCH_SECONDS = 0.01

_planning_seconds = 0.0  # set in an isolated process alone


class Limit(NamedTuple):
    """How many bytes or seconds a query may take, and the error for one that takes more."""

    most: float
    error: QueryError


UNLIMITED = Limit(math.inf, QueryError())


def batches(run: Callable[[], Batches], planning_seconds: float, memory: Limit, seconds: Limit = UNLIMITED) -> Batches:
    """What `run` yields in another process, which ends if it grows by much more than `memory`, or after `seconds`."""
    done = threading.Event()
    passed: list[Limit] = []
    with spill_folder() as folder:
        process = Process({"TMPDIR": folder})
        messages = process.messages(partial(_serve, run, planning_seconds))
        started: Queue[Exception | None] = Queue()
        try:
            threading.Thread(
                target=_start_and_watch, args=[messages, started, memory, seconds, done, passed], daemon=True
            ).start()
            if failure := take(started):
                raise failure
            for kind, value in messages:
                if kind == "error":
                    raise value
                if isinstance(value, tuple):
                    log.log(*value)
                elif value is not None:
                    yield pa.ipc.open_stream(value).read_next_batch()
        except WorkerLost as lost:
            if passed:
                raise passed[0].error from None
            cause = "takes too long to plan" if "SIGPROF" in str(lost) else f"is more than DataFusion can do: it {lost}"
            raise QueryError(f"The query {cause}. Write it more simply, or make several queries.") from None
        finally:
            process.stop()
            done.set()


@contextmanager
def planning() -> Iterator[None]:
    """Limit the processor time of a planning step. Past it, an isolated process ends; others have no limit."""
    if not _planning_seconds:
        yield
        return
    outer = signal.setitimer(signal.ITIMER_PROF, _planning_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, *outer)


def is_isolated() -> bool:
    """Whether this is a process that was started for one query."""
    return bool(_planning_seconds)


class _LogRelay(logging.Handler):
    """Holds log lines until they can be sent to the parent."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.waiting.append((record.levelno, record.getMessage()))


def _serve(run: Callable[[], Batches], planning_seconds: float) -> Generator[Any, None, None]:
    """Run the query in the isolated process. Yields the process's id, then log lines and batches."""
    global _planning_seconds
    _planning_seconds = planning_seconds
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold patients' data
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # what Rust says of a crash is no use to the user
    relay = _LogRelay()
    log.handlers[:] = [relay]
    yield os.getpid()
    try:
        for batch in run():
            yield from relay.waiting
            relay.waiting.clear()
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as stream:
                stream.write_batch(batch)
            yield sink.getvalue()
    except QueryError as error:  # its subclasses need not unpickle
        raise QueryError(str(error)) from None


def _start_and_watch(
    messages: Iterator[Message],
    started: "Queue[Exception | None]",
    memory: Limit,
    seconds: Limit,
    done: threading.Event,
    passed: list[Limit],
) -> None:
    """Start the process, and watch it. It ends with the thread that starts it, so the caller's will not do."""
    try:
        _, pid = next(messages)
        ceiling = _resident(pid) + memory.most * 1.25 + HEADROOM
    except Exception as error:
        started.put(error)
        return
    started.put(None)
    deadline = time.monotonic() + seconds.most
    while not done.wait(WATCH_SECONDS):
        if (late := time.monotonic() > deadline) or _resident(pid) > ceiling:
            passed.append(seconds if late else memory)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            return


def _resident(pid: int) -> int:
    """The bytes that a process holds besides mapped files, or 0 where the system does not tell."""
    with suppress(OSError):
        _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
        return (int(resident) - int(shared)) * resource.getpagesize()
    return 0
