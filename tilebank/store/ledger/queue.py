"""Queueing when commits collide, so that little work is lost and a slow commit is not starved by quick ones.

A writer that loses a race, or finds others waiting, leaves a note. It goes on once the older notes are gone or have
expired. That is no lock: correctness never depends on it.
"""

import re
import time
from contextlib import suppress

from tilebank.store.io.folder import Folder

NOTE = re.compile(r"turn-(\d+)-(\d+)")  # since when, and until when, in ns
ABANDONED = 5e9  # after it expired; until then its writer may be slow, and delete it
LONGEST_WAIT = 120e9  # another machine's clock may be wrong


class Turn:
    """One writer's place in the queue for a commit."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.since = time.time_ns()
        self._note = ""
        self._until = 0
        self.listed: list[str] = []  # what the last look saw in `ledger/`
        self._quick, self._ample = (0.04, 0.4) if folder.remote else (0.004, 0.08)  # seconds for a commit

    def wait(self, attempt_seconds: float | None = None) -> None:
        """Wait until no earlier writer is queued.

        `attempt_seconds` is how long the attempt took that was just lost.
        """
        needed = self._ample + 3 * (attempt_seconds or 0)
        if attempt_seconds is not None:
            self._hold(needed, self._ample)
        while (began := time.time_ns()) < self.since + LONGEST_WAIT and (ahead := self._ahead()):
            # Looks load the server too, so sleep until the turn could come. A slow look foretells a slow commit.
            nap = self._quick * max(ahead - 1, 0.3)
            look = (time.time_ns() - began) / 1e9
            self._hold(nap + needed + 10 * look, self._ample + nap)
            time.sleep(nap)

    def release(self) -> None:
        if self._note:
            self._delete(self._note)

    def _hold(self, seconds: float, spare: float) -> None:
        """Keep our place for at least so long. If we are killed, others wait as long."""
        if self._until < time.time_ns() + seconds * 1e9:
            self._until = time.time_ns() + int(1e9 * (seconds + spare))
            note = f"turn-{self.since}-{self._until}"
            with suppress(OSError):
                self.folder.write("ledger", note)
            self.release()
            self._note = note

    def _ahead(self) -> int:
        """Count the writers who queued earlier, and delete abandoned notes."""
        self.listed = self.folder.names("ledger")
        notes = list(filter(None, map(NOTE.fullmatch, self.listed)))
        now = time.time_ns()
        older = {note[1] for note in notes if int(note[1]) < self.since and now < int(note[2])}
        if not older:  # only the first in line tidies, or all would
            for note in notes:
                if int(note[2]) < now - ABANDONED:
                    self._delete(note[0])
        return len(older)

    def _delete(self, note: str) -> None:
        with suppress(OSError):
            self.folder.delete("ledger", note)
