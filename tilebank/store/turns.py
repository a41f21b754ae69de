"""Queueing when commits collide, so that little work is lost and a slow commit is not starved by quick ones.

A writer that loses a race, or finds others waiting, leaves a note. It goes on once the older notes are gone or have
expired. That is no lock: correctness never depends on it.
"""

import re
import time
from contextlib import suppress

from tilebank.store.files import create_output
from tilebank.store.folder import Folder

NOTE = re.compile(r"turn-(\d+)-(\d+)")  # since when, and until when, in ns
LONGEST_WAIT = 120e9  # another machine's clock may be wrong


class Turn:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.since, self._note, self._until = folder, time.time_ns(), "", 0

    def wait(self, attempt_seconds: float | None = None) -> None:
        """`attempt_seconds` is how long the attempt took that was just lost."""
        needed = 0.5 + 3 * (attempt_seconds or 0)
        step = 0.01 if self.folder.remote else 0.002  # well under a commit
        if attempt_seconds is not None:
            self._hold(needed)
        while (ahead := self._ahead()) and time.time_ns() < self.since + LONGEST_WAIT:
            self._hold(needed + step * ahead, spare=2 * step * ahead)
            time.sleep(step * ahead)

    def release(self) -> None:
        if self._note:
            self._delete(self._note)

    def _hold(self, seconds: float, spare: float = 0) -> None:
        """Keep our place for at least so long. If we are killed, others wait as long."""
        if self._until < time.time_ns() + seconds * 1e9:
            self._until = time.time_ns() + int(1e9 * (seconds + spare + 0.5))
            note = f"turn-{self.since}-{self._until}"
            with suppress(OSError):
                create_output(self.folder.uri("ledger", note)).close()
            self.release()
            self._note = note

    def _ahead(self) -> int:
        older = set()
        for note in filter(None, map(NOTE.fullmatch, self.folder.names("ledger"))):
            if int(note[2]) < time.time_ns():
                self._delete(note[0])
            elif int(note[1]) < self.since:
                older.add(note[1])
        return len(older)

    def _delete(self, note: str) -> None:
        with suppress(OSError):
            self.folder.delete("ledger", note)
