"""The one way in for slides, patches, spots, imports and slide encoders.

A source asks `Stored` what is left to do, and hands each slide's entries to a `Writer`. Only this module knows that
forgotten patients stay out, that damaged files do not count as stored, and when to commit.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from tilebank.errors import ConflictError, ForgottenError, InputError, MissingDataError, TilebankError
from tilebank.store.bank import Bank
from tilebank.store.published.table import publish
from tilebank.store.records import Attachment, Grid, Slide, TileColumns, Vectors
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.batch import Existing, WriteBatch
from tilebank.store.write.entries import Entry

COMMIT_SECONDS = 1  # a slide waits this long for others to share its commit
THREADS = 4  # that write files; most of their time is spent waiting for the disk
# A source waits for the disk once this much is unwritten.
MAX_UNWRITTEN_SLIDES, MAX_UNWRITTEN_BYTES = 64, 128 << 20

Keys = str | Collection[str]
File = TypeVar("File", Grid, TileColumns, Attachment, Vectors)
Tag = TypeVar("Tag")


@dataclass(frozen=True)
class Stored:
    """What one version holds of a cohort, as far as it counts: a file that `verify` found damaged is as if absent."""

    snapshot: Snapshot
    cohort: str

    def sound(self, kind: type[File], **keys: Keys) -> list[File]:
        """The records with these keys whose files are sound."""
        found = self.snapshot.find(kind, cohort=self.cohort, **keys)
        return [record for record in found if record.file not in self.snapshot.damaged]

    def damaged(self, kind: type[File], **keys: Keys) -> list[File]:
        """The records with these keys whose files have to be written again."""
        if not self.snapshot.damaged:
            return []
        found = self.snapshot.find(kind, cohort=self.cohort, **keys)
        return [record for record in found if record.file in self.snapshot.damaged]

    def vectors(self, **keys: Keys) -> dict[tuple[str, str], dict[str, Vectors]]:
        """The vectors that can be read, with their positions, by slide and tiling and then by model."""
        unplaceable = {grid.key for grid in self.damaged(Grid)}
        found: dict[tuple[str, str], dict[str, Vectors]] = defaultdict(dict)
        for record in self.sound(Vectors, **keys):
            if (*record.key[:3], record.grid) not in unplaceable:
                found[record.slide_id, record.tiling][record.model] = record
        return found

    def is_forgotten(self, **ids: str | None) -> bool:
        """Whether a `patient_id`, `slide_id` or `fingerprint` is a forgotten patient's, and so may not be stored."""
        return self.snapshot.is_forgotten(self.cohort, **ids)

    def refuses(self, slide: Slide) -> bool:
        """Whether a slide is a forgotten patient's. A copy of their file that this cohort has kept may stay."""
        if self.is_forgotten(patient_id=slide.patient_id, slide_id=slide.slide_id):
            return True
        if not self.is_forgotten(fingerprint=slide.fingerprint):
            return False
        held = self.snapshot.get(Slide, *slide.key)
        return held is None or held.fingerprint != slide.fingerprint


@dataclass
class Written(Generic[Tag]):
    """What became of one slide's entries. `tag` is whatever its source gave with them."""

    slide: Slide
    tag: Tag
    error: TilebankError | None = None
    vectors: list[Vectors] = field(default_factory=list)  # that the store did not have before

    @property
    def is_forgotten(self) -> bool:
        return isinstance(self.error, ForgottenError)


@dataclass
class _Round:
    """The slides that share one commit."""

    batch: WriteBatch
    writes: list[Future[Written]] = field(default_factory=list)
    due: threading.Event = field(default_factory=threading.Event)


class Writer(Generic[Tag]):
    """Writes slides in the background, and commits those that are ready together. Use it in a `with` block.

    A slide is stored whole or not at all, and one that is refused never takes another with it. Leaving the block,
    even by Ctrl-C, commits what was handed in, and on success it `publishes`. Its commits are one line of `log`.
    """

    def __init__(self, bank: Bank, action: str, *, publishes: bool = True) -> None:
        self.bank, self._action, self._publishes = bank, action, publishes
        self._stopping = False
        self._log_line: ExitStack | None = None
        self._threads, self._committer = ThreadPoolExecutor(THREADS), ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._open: _Round | None = None
        self._failure: BaseException | None = None
        self._commits: deque[Future[list[Written[Tag]]]] = deque()
        self._unwritten: deque[tuple[Future, int]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._stopping = error_type is not None
        with self._log_line or ExitStack(), self._threads, self._committer:
            self._hurry()
            if error_type is None:
                self.wait()
                if self._publishes and self.bank.started:
                    publish(self.bank)

    def begin(self) -> None:
        """Start the line of `log`, and the store if it is missing. Until then, a wrong argument leaves no store."""
        if self._log_line is None:
            self._log_line = ExitStack()
            self._log_line.enter_context(self.bank.run(self._action))

    def add(self, slide: Slide, entries: Iterable[Entry], tag: Tag, existing: Existing = "refuse") -> None:
        """Hand in all of one slide's entries. A generator is run by the thread that writes them."""
        self.begin()
        if self._failure:  # or a source that asks only at its end would work on for nothing
            raise self._failure
        with self._lock:
            if self._open is None:
                self._open = _Round(WriteBatch(self.bank, self._action))
                self._commits.append(self._committer.submit(self._commit, self._open))
                self._commits[-1].add_done_callback(self._note_failure)
            write = self._threads.submit(self._write, self._open.batch, Written(slide, tag), entries, existing)
            self._open.writes.append(write)
        held = entries if isinstance(entries, Sequence) else ()
        self._unwritten.append((write, sum(each.vectors.nbytes for entry in held for each in entry.embeddings)))
        self._wait_for_the_disk()

    def committed(self) -> list[Written[Tag]]:
        """The slides that were settled since the last call. It does not wait."""
        settled = []
        while self._commits and self._commits[0].done():
            settled += self._commits.popleft().result()
        return settled

    def wait(self) -> list[Written[Tag]]:
        """Commit everything that was handed in, and return the slides that `committed` has not."""
        self._hurry()
        settled = []
        while self._commits:
            settled += self._commits.popleft().result()
        return settled

    def _note_failure(self, commit: Future) -> None:
        self._failure = self._failure or commit.exception()

    def _hurry(self) -> None:
        with self._lock:
            if self._open:
                self._open.due.set()

    def _wait_for_the_disk(self) -> None:
        def is_full() -> bool:
            nbytes = sum(size for _, size in self._unwritten)
            return len(self._unwritten) > MAX_UNWRITTEN_SLIDES or (
                len(self._unwritten) > 1 and nbytes > MAX_UNWRITTEN_BYTES
            )

        while self._unwritten and (self._unwritten[0][0].done() or is_full()):
            self._unwritten.popleft()[0].result()

    def _write(self, batch: WriteBatch, written: Written, entries: Iterable[Entry], existing: Existing) -> Written:
        """Write one slide's files."""
        slide = written.slide
        if self._stopping and not isinstance(entries, Sequence):  # nothing is lost by not reading them
            return written
        try:
            if Stored(self.bank.snapshot, slide.cohort).refuses(slide):
                raise ForgottenError.of(slide.cohort, slide.slide_id)
            batch.add_together(entries, existing)
        except (InputError, ConflictError, MissingDataError) as error:
            written.error = error
        return written

    def _commit(self, round: _Round) -> list[Written[Tag]]:
        round.due.wait(COMMIT_SECONDS)
        with self._lock:
            self._open = None
        failures = [error for write in round.writes if (error := write.exception())]
        events, refused = round.batch.commit_apart()
        if failures:  # such as a full disk. The slides before it are stored.
            raise failures[0]
        added: dict[Any, list[Vectors]] = defaultdict(list)
        for event in events:
            if isinstance(event, Vectors):
                added[event.key[:2]].append(event)
        settled = [write.result() for write in round.writes]
        for written in settled:
            written.error = written.error or refused.get(written.slide.key)
            written.vectors = added[written.slide.key]
        return settled
