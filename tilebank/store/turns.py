"""Queueing when commits collide, so that little work is lost and a slow commit is not starved by quick ones.

A writer that loses a race, or finds others waiting, leaves a note. It goes on once the older notes are gone or have
expired. That is no lock: correctness never depends on it.
"""

import re
import time
from contextlib import suppress

from tilebank.store.clients import lance_files
from tilebank.store.files import create_output
from tilebank.store.folder import Folder

NOTE = re.compile(r"turn-(\d+)-(\d+)")  # since when, and until when, in ns
LONGEST_WAIT = 120e9  # another machine's clock may be wrong


class Turn:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.since, self._note, self._until = folder, time.time_ns(), "", 0
        self._quickest, self._ample = (0.03, 0.4) if folder.remote else (0.003, 0.08)  # seconds for a commit

    def wait(self, attempt_seconds: float | None = None) -> None:
        """`attempt_seconds` is how long the attempt took that was just lost."""
        needed = self._ample + 3 * (attempt_seconds or 0)
        if attempt_seconds is not None:
            self._hold(needed)
        began, longest = time.monotonic(), 0
        while (ahead := self._ahead()) and time.time_ns() < self.since + LONGEST_WAIT:
            # Looking costs the server as much as committing, so sleep for half of the wait that the pace foretells.
            longest = max(longest, ahead)
            pace = (time.monotonic() - began) / (longest - ahead + 2)
            nap = max(self._quickest, min(pace, 8 * self._quickest) * (ahead - 1)) / 2
            self._hold(nap + needed)
            time.sleep(nap)

    def release(self) -> None:
        if self._note:
            self._delete(self._note)

    def _hold(self, seconds: float) -> None:
        """Keep our place for at least so long. If we are killed, others wait as long."""
        if self._until < time.time_ns() + seconds * 1e9:
            self._until = time.time_ns() + int(1e9 * (seconds + self._ample))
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
            lance_files(self.folder.root).delete_file(f"ledger/{note}")  # Arrow would make three requests
