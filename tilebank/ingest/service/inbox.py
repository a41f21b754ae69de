"""Following folders: which slides have finished copying, and whether the slide table has changed."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from tilebank.errors import InputError, SlideError
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.tables.slide_table import SlideTable, read_slide_table
from tilebank.output.progress import log


class Inbox:
    """Watches folders for slides that have finished copying.

    A file has arrived once its size and times have stayed the same for `settle` seconds, by this clock.
    `outlines` gives a stamp for each slide's outlines, which then count as a part of it.
    """

    def __init__(
        self,
        find: Callable[[], list[SlideFile]],
        source: Any,
        table: SlideTable,
        settle: float,
        outlines: Callable[[list[SlideFile]], dict[str, list[int]]] | None = None,
    ) -> None:
        self.find = find
        self.outlines = outlines
        self.table = table
        self.settle = settle
        self.table_changed = False
        self._source = Path(source) if isinstance(source, str | os.PathLike) else None
        self._seen: dict[Path, tuple[list[int], float]] = {}
        self._taken: dict[Path, list[int]] = {}
        self._table_stamp = self._stamps([]).get(self._source or Path())
        self._complaint = ""

    def __iter__(self) -> Iterator[list[SlideFile]]:
        """Yield, for ever, the slides that are new or changed since the last look, which may be none."""
        while True:
            began = monotonic()
            try:
                files = self.look()
                self._complaint = ""
            except InputError as error:  # a mount may be away, or the table half edited
                if self._complaint != str(error):
                    log.warning(f"{error} Waiting for that.")
                files = []
                self._complaint = str(error)
            pause = max(min(self.settle / 4, 2), 0.05, 10 * (monotonic() - began))
            yield files
            sleep(min(pause, 60))

    def look(self) -> list[SlideFile]:
        """The slides that have arrived since the last look. Reads the slide table again if it has changed."""
        files = self.find()
        now = monotonic()
        stamps = self._stamps(files)
        since = {path: seen[1] for path, seen in self._seen.items() if stamps.get(path) == seen[0]}
        self._seen = {path: (stamps[path], since.get(path, now)) for path in stamps}
        still = {path for path in since if now - since[path] >= self.settle}
        if self._source and stamps.get(self._source, self._table_stamp) != self._table_stamp:
            if self._source not in still:  # it may name the patients of slides that have just come
                return []
            self.table = read_slide_table(self._source)
            self._table_stamp = stamps[self._source]
            self.table_changed = True
            self._taken = {}
            log.info(f"Read {self._source} again.")
        ready = [file for file in files if file.path in still]
        names = {file.slide_id for file in ready if self._taken.get(file.path) != stamps[file.path]}
        # A file that leaves may end a clash of names.
        left = self._taken.keys() - stamps.keys()
        names |= {file.slide_id for file in ready for path in left if path.name.startswith(file.slide_id)}
        self._taken = {file.path: stamps[file.path] for file in ready}
        return [file for file in ready if file.slide_id in names]

    def _stamps(self, files: list[SlideFile]) -> dict[Path, list[int]]:
        stamps = {}
        outlines = self.outlines(files) if self.outlines and files else {}
        if self._source:  # the slide table is watched as the slides are
            files = [*files, SlideFile("", self._source, (self._source,))]
        for file in files:
            with suppress(SlideError):  # gone since it was listed
                stamps[file.path] = file.stamp() + outlines.get(file.slide_id, [])
        return stamps
