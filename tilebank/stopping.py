"""Ending a command or a worker on a signal: promptly, and with nothing left behind.

Python runs a handler only between native calls. So a thread learns of the signal too, and if the process has not
ended after a few seconds, does the clean-ups that were registered here and ends it. Stores survive that, as any kill.
"""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

GRACE_SECONDS = 3
TERMINATING = (signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1

clean_ups: set[Callable[[], object]] = set()  # each may be called from any thread, and more than once
_watches: list["Watch"] = []


def clean_up() -> None:
    """Call every registered clean-up, and ignore their errors."""
    for call in clean_ups.copy():
        with suppress(Exception):
            call()


def exit_status(number: int) -> int:
    """The exit status after a signal, as a shell gives it. Ctrl-C gives 1, as in every click program."""
    return 1 if number == signal.SIGINT else 128 + number


class Watch:
    """Handles the signals in `graces`, and ends the process so many seconds after one. For the main thread only."""

    def __init__(self, graces: Mapping[int, float], interrupt: bool) -> None:
        self.graces, self.interrupt = dict(graces), interrupt
        self.received: int | None = None
        self._insisting_from: float | None = None
        self.handled = False  # the command has its own way to end
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._handlers: dict[int, Any] = {}
        for number in graces:
            self.heed(number)
        _watches.append(self)
        threading.Thread(target=self._watch, daemon=True).start()

    def heed(self, number: int) -> None:
        """Handle this signal too."""
        self.graces.setdefault(number, GRACE_SECONDS)
        self._handlers.setdefault(number, signal.signal(number, self._handle))

    def close(self) -> None:
        _watches.remove(self)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(self._wakeup)
        os.close(self._writer)  # which ends the thread

    def _handle(self, number: int, _: object) -> None:
        # A scheduler may signal twice, which must not cut the clean-up short. A person may insist.
        self.received = self.received or number
        now = time.monotonic()
        if self.interrupt and (not self._insisting_from or (number == signal.SIGINT and now > self._insisting_from)):
            self._insisting_from = now + 0.5
            raise KeyboardInterrupt

    def _watch(self) -> None:
        deadline = float("inf")
        waiting = select.poll()
        waiting.register(self._reader, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            if not waiting.poll(1000 * left if deadline < float("inf") else None):
                continue
            if not (numbers := os.read(self._reader, 1)):
                os.close(self._reader)
                return
            if (number := numbers[0]) in self.graces:
                self.received = self.received or number
                deadline = min(deadline, time.monotonic() + self.graces[number])
        clean_up()
        os._exit(exit_status(self.received or signal.SIGTERM))


@contextmanager
def stoppable() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt within the block, as Ctrl-C does.

    Unless the block handles that, the process exits. A signal that is ignored, as under nohup, stays so.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    heeded = [n for n in (signal.SIGINT, *TERMINATING) if signal.getsignal(n) != signal.SIG_IGN]
    watch = Watch(dict.fromkeys(heeded, GRACE_SECONDS), interrupt=True)
    with ExitStack() as stack:
        stack.callback(watch.close)
        try:
            yield
        except BaseException:  # a library may have turned the interruption into an error of its own
            if watch.received is None or watch.handled:
                raise
            stack.pop_all()  # the watch stays, since Python waits for busy threads as it ends
            clean_up()
            with suppress(OSError):  # the terminal may be gone
                os.write(2, f"Aborted by {signal.Signals(watch.received).name}.\n".encode())
            raise SystemExit(exit_status(watch.received)) from None


@contextmanager
def winding_down(seconds: float) -> Iterator[None]:
    """Give a command `seconds` to end after a signal.

    It is for one that catches the KeyboardInterrupt, saves its work, and says so itself.
    """
    if not _watches:
        yield
        return
    watch = _watches[-1]
    for number in signal.SIGINT, signal.SIGTERM:  # a shell starts a background job with Ctrl-C ignored
        watch.heed(number)
    usual, watch.graces = watch.graces, dict.fromkeys(watch.graces, seconds)
    try:
        yield
    finally:
        watch.graces, watch.handled = usual, watch.received is not None


@contextmanager
def handlers_kept() -> Iterator[None]:
    """Restore our signal handlers after a library call that puts its own in their place."""
    handlers: dict[int, Any] = {number: signal.getsignal(number) for watch in _watches for number in watch.graces}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def end_with_parent() -> None:
    """Make this process end when its parent does, however that ends."""
    import ctypes

    if sys.platform == "linux":  # works even while native code holds the interpreter
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_follow, args=[os.getppid()], daemon=True).start()


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _after_fork() -> None:
    """Drop the clean-ups and watches in a forked child.

    A loader's worker must neither wake its parent's thread nor delete its parent's files.
    """
    clean_ups.clear()
    while _watches:
        _watches[-1].close()


os.register_at_fork(after_in_child=_after_fork)
