"""Slide readers in child processes, so that a file which hangs or crashes one costs only its own pictures."""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from tilebank.errors import SlideError
from tilebank.explore.slide import reading
from tilebank.ingest.tiles.prefetch import ONE_THREAD
from tilebank.parallel.pool import Call, Pool, Process, WorkerLost, cpus

SILENT_SECONDS = 20.0
REST_SECONDS = 60  # for which a file that cost a reader is left alone
MOST_PER_FILE = 3


@dataclass
class _Failure:
    sentence: str
    time: float = field(default_factory=time.monotonic)


class Readers:
    """A few children. No file may occupy all of them, so the other slides still show while one hangs."""

    def __init__(self, timeout: float = SILENT_SECONDS, per_file: int | None = None) -> None:
        self._per_file = per_file or min(cpus(), MOST_PER_FILE)
        self._pool = Pool(Process(ONE_THREAD, timeout) for _ in range(self._per_file + 1))
        self._alone = Pool([Process(ONE_THREAD, timeout)])
        self._lock = threading.Lock()
        self._turns: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()
        self._failures: dict[str, _Failure] = {}
        self._awake = False

    def run(self, path: str, call: Call, alone: bool = False) -> Any:
        """The last item of a call that reads this file. Raises a SlideError, whatever went wrong with the file.

        All calls that run `alone` share one child, so that no other holds a copy of what they decode.
        """
        with self._lock:
            turn = self._turns.setdefault(path, threading.Semaphore(self._per_file))
            # The children start side by side, and not one at each of the first pictures.
            for _ in range(0 if self._awake else self._per_file):
                self._pool.submit(reading.wake)
            self._awake = True
        with turn:
            if (failure := self._failures.get(path)) and time.monotonic() - failure.time < REST_SECONDS:
                raise SlideError(failure.sentence)
            try:
                return deque((self._alone if alone else self._pool).submit(call), maxlen=1).pop()
            except WorkerLost as error:
                sentence = f"The reader of {Path(path).name} {error}. Check the file and its disk, and try in a minute."
                self._failures[path] = _Failure(sentence)
                raise SlideError(sentence) from None
            except OSError as error:
                raise SlideError(f"{path} cannot be read: {error.strerror}. Check the file and its disk.") from None

    def close(self) -> None:
        """End the children, and with them every pixel that they hold."""
        self._pool.close()
        self._alone.close()
