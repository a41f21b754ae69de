"""Calls in other processes, which may crash or hang.

Children are fresh interpreters that never import the caller's script, so it needs no `__main__` guard.
"""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain
from queue import Empty, Queue
from typing import Any, Protocol

from tilebank.errors import TilebankError
from tilebank.stopping import GRACE_SECONDS, TERMINATING, Watch, clean_ups, end_with_parent

Call = Callable[[], Any]  # picklable; it returns one value, or a generator of them
Message = tuple[str, Any]  # "item", "error" or "end", and its value
START_SECONDS = 120
WAKE_SECONDS = 0.2  # once polars is imported, Ctrl-C no longer interrupts a wait without a time limit
_START = (
    "import sys; sys.path[:] = sys.argv[3:]; from tilebank.parallel.pool import serve; serve(*map(int, sys.argv[1:3]))"
)
_STOP = signal.SIGUSR2  # from the parent: delete your partial files, and end
_log = logging.getLogger("tilebank")


class WorkerLost(TilebankError):
    """A worker crashed, hung or lost its node. Reads as a predicate: `crashed with SIGSEGV`."""


class Worker(Protocol):
    """A place where calls run, one at a time: a child process or a Ray actor."""

    def ready(self) -> bool:
        """Whether it can take a call. May wait a moment."""

    def messages(self, call: Call) -> Generator[Message, None, None]:
        """Run a call and yield its messages. After a WorkerLost, the next call gets a fresh worker."""

    def stop(self) -> None: ...


def cpus() -> int:
    """The cores that this process may use: a worker's share, or all that the scheduler grants."""
    granted = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("TILEBANK_CPUS") or granted or 1)


def answer(call: Call) -> Iterator[Message]:
    """Run a call in the worker, and yield its items and its end or error as messages."""
    try:
        result = call()
        yield from (("item", item) for item in (result if isinstance(result, Generator) else [result]))
        yield "end", None
    except (TilebankError, OSError) as error:
        yield "error", error
    except Exception:  # its class may not unpickle
        yield "error", RuntimeError(f"A worker failed:\n{traceback.format_exc()}")


def serve(descriptor: int, log_level: int) -> None:
    """Answer the parent's calls, as the main loop of a child. The child ends with its parent, however that ends."""
    end_with_parent()
    # A scheduler signals every process. The parent must act first, or it would blame the job for a crash.
    heeded = [number for number in TERMINATING if signal.getsignal(number) != signal.SIG_IGN]
    Watch({_STOP: 0, **dict.fromkeys(heeded, GRACE_SECONDS)}, interrupt=False)
    _log.addHandler(logging.StreamHandler())
    _log.setLevel(log_level)
    with suppress(EOFError, ConnectionError), socket.socket(fileno=descriptor).makefile("rwb") as channel:
        while True:
            for message in chain([None], answer(pickle.load(channel))):
                pickle.dump(message, channel, protocol=5)
                channel.flush()


class Process:
    """A child that starts at its first call. `timeout` is the longest silence, in seconds."""

    def __init__(self, environment: Mapping[str, str], timeout: float | None = None) -> None:
        self.environment, self.timeout = environment, timeout
        self._child: subprocess.Popen[bytes] | None = None

    def ready(self) -> bool:
        return True

    def messages(self, call: Call) -> Generator[Message, None, None]:
        request = pickle.dumps(call)
        kind = "item"
        child = self._child if self._child and self._child.poll() is None else self._start()
        try:
            self._socket.settimeout(self.timeout and self.timeout + START_SECONDS)
            self._socket.sendall(request)
            pickle.load(self._replies)  # it has imported what the call needs, so the clock starts
            self._socket.settimeout(self.timeout)
            while kind == "item":
                kind, value = pickle.load(self._replies)
                yield kind, value
        except TimeoutError:
            raise WorkerLost(f"gave no answer for {self.timeout:g} s") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)
            code = child.returncode or 0
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            raise WorkerLost(f"crashed with {cause}") from None
        finally:
            if kind == "item":  # it is still talking
                self.stop()

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child.send_signal(_STOP)
            with suppress(subprocess.TimeoutExpired):  # native code may hold its interpreter
                child.wait(1)
            child.kill()
            clean_ups.discard(self.stop)
            with suppress(subprocess.TimeoutExpired):  # a dead file server can hold it in the kernel
                child.wait(2)
            self._socket.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        self._socket, theirs = socket.socketpair()
        with theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
            self._child = child = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _START,
                    str(theirs.fileno()),
                    str(_log.getEffectiveLevel()),
                    *map(str, sys.path),
                ],
                pass_fds=[theirs.fileno()],
                env={**os.environ, **self.environment},
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout is for results
                process_group=0,  # Ctrl-C is the parent's to handle
            )
        clean_ups.add(self.stop)
        self._replies = self._socket.makefile("rb")
        return child


def take(queue: "Queue[Any]") -> Any:
    """Wait for a queue's next item, in a way that Ctrl-C can interrupt."""
    while True:
        with suppress(Empty):
            return queue.get(timeout=WAKE_SECONDS)


@dataclass(eq=False)
class WorkerTask:
    """A submitted call. Iterating gives its items as they come, and raises its error."""

    call: Call
    retries: int
    outbox: "Queue[tuple[WorkerTask, str, Any]]"
    cancelled: threading.Event = field(default_factory=threading.Event)

    def __iter__(self) -> Iterator[Any]:
        while (message := take(self.outbox))[1] == "item":
            yield message[2]
        if message[1] == "error":
            raise message[2]

    def result(self) -> Any:
        """Wait for the one value of a call that is no generator."""
        [value] = self
        return value

    def cancel(self) -> None:
        """Cancel the call, and free whoever waits on either end."""
        if not self.cancelled.is_set():
            self.cancelled.set()
            with suppress(Empty):
                while True:
                    self.outbox.get_nowait()
            self.outbox.put((self, "error", WorkerLost("was stopped")))


class Pool:
    """Workers that take calls first come, first served. Each has a thread, which its process does not outlive."""

    def __init__(self, workers: Iterable[Worker] = ()) -> None:
        self.workers: list[Worker] = []
        self._threads: list[threading.Thread] = []
        self._tasks: Queue[WorkerTask | None] = Queue()
        self._open: set[WorkerTask] = set()
        self._closed = False
        for worker in workers:
            self.add(worker)

    def add(self, worker: Worker) -> None:
        self.workers.append(worker)
        self._threads.append(threading.Thread(target=self._drive, args=[worker], daemon=True))
        self._threads[-1].start()

    def submit(self, call: Call, *, ahead: int = 0, retries: int = 0, outbox: "Queue[Any] | None" = None) -> WorkerTask:
        """Queue a call for the next free worker.

        The worker waits once `ahead` items (3 or more) lie unread. A call whose worker is lost is retried.
        """
        task = WorkerTask(call, retries, outbox or Queue(ahead))
        self._open.add(task)
        self._tasks.put(task)
        if self._closed:
            task.cancel()
        return task

    def close(self) -> None:
        self._closed = True
        for task in list(self._open):
            task.cancel()
        for worker in self.workers:
            worker.stop()
            self._tasks.put(None)
        for thread in self._threads:
            thread.join(2)

    def _drive(self, worker: Worker) -> None:
        while not self._closed:
            if worker.ready() and (task := self._tasks.get()):
                self._run(worker, task)
        worker.stop()

    def _run(self, worker: Worker, task: WorkerTask) -> None:
        try:
            with closing(worker.messages(task.call)) as messages:
                while not task.cancelled.is_set() and (message := next(messages, None)):
                    if not task.cancelled.is_set():
                        task.outbox.put((task, *message))
        except Exception as error:
            if isinstance(error, WorkerLost) and task.retries and not task.cancelled.is_set():
                _log.warning(f"A worker {error}. Its job goes to the next free one.")
                task.retries -= 1
                self._tasks.put(task)
                return
            if not task.cancelled.is_set():
                task.outbox.put((task, "error", error))
        self._open.discard(task)


def share_of(cores: int) -> dict[str, str]:
    """The environment of a worker that has so many cores."""
    return {"TILEBANK_CPUS": str(cores), "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(cores)}
