"""The state in which an ingest leaves each slide, for the user and for the store."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.ingest.readers import UnsupportedSlideError
from tilebank.ingest.writer import Stored
from tilebank.store.bank import Bank
from tilebank.store.records import NONE_CHOSEN, Event, Outcome, Slide, Vectors
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import Draft

STORED = "stored"
DONE = "already stored"
NO_TISSUE = "no tissue"
FAILED = "failed"
UNSUPPORTED = "unsupported"
FORGOTTEN = "forgotten"
TO_DO = "to do"
STATE_PRIORITY = (FORGOTTEN, FAILED, UNSUPPORTED, STORED, TO_DO, DONE, NO_TISSUE, NONE_CHOSEN)
COLUMNS = {"slide_id": pl.String, "patient_id": pl.String, "state": pl.String, "tiles": pl.Int64, "cause": pl.String}


class IngestError(InputError):
    """Some slides failed, and the others are stored. `slides` is what `ingest` would have returned."""

    slides: pl.DataFrame


@dataclass(frozen=True)
class SlideResult:
    """Where a slide stands."""

    slide: Slide
    state: str
    tiles: int | None = None
    cause: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    tiling: str = ""  # under which `record` notes it

    @classmethod
    def of(cls, slide: Slide, error: Exception, **details: Any) -> "SlideResult":
        """The result of a slide that raised this error."""
        state = UNSUPPORTED if isinstance(error, UnsupportedSlideError) else FAILED
        return cls(slide, state, cause=str(error), details=details)

    def __str__(self) -> str:
        return f"{self.slide.slide_id}: {self.state}. {self.cause}"

    def under(self, tiling: str) -> "SlideResult":
        return replace(self, tiling=tiling)

    def outcome(self) -> Outcome:
        """The record by which the store remembers this result."""
        slide = self.slide
        details = {"stamp": self.slide.details.get("stamp")} | self.details
        return Outcome(
            slide.cohort,
            slide.slide_id,
            self.tiling,
            slide.patient_id,
            self.state,
            self.cause,
            slide.path,
            slide.fingerprint,
            details,
        )


def by_file(results: Iterable[SlideResult]) -> list[SlideResult]:
    """One result for each file, from one for each of its tilings: the one that matters most, with the most tiles."""
    files = defaultdict(list)
    for result in results:
        files[result.slide.slide_id, result.slide.path].append(result)
    return [min(own, key=lambda r: (STATE_PRIORITY.index(r.state), -(r.tiles or 0))) for own in files.values()]


def tally(results: Sequence[SlideResult]) -> str:
    """One line that counts the slides in each state."""
    states = Counter("of forgotten patients, skipped" if r.state == FORGOTTEN else r.state for r in results)
    return f"{count(len(results), 'slide')}: {listing((f'{n:,} {state}' for state, n in states.most_common()), 9)}."


def as_frame(results: Iterable[SlideResult]) -> pl.DataFrame:
    rows = [(r.slide.slide_id, r.slide.patient_id, r.state, r.tiles, r.cause or None) for r in results]
    return pl.DataFrame(rows, COLUMNS, orient="row").sort("slide_id", maintain_order=True)


def record(bank: Bank, results: Iterable[SlideResult], gone: Sequence[Slide] = ()) -> None:
    """Commit why slides were not stored. `gone` are stored slides that a file without tissue replaces."""
    outcomes = [result.outcome() for result in results if result.state in (NO_TISSUE, NONE_CHOSEN, FAILED, UNSUPPORTED)]

    def change(snapshot: Snapshot) -> list[Event]:
        draft = Draft(snapshot, {outcome.slide_id for outcome in outcomes})
        draft.delete(*(vectors for slide in gone for vectors in draft.of(slide.key, Vectors)))
        for outcome in outcomes:
            ids = {name: getattr(outcome, name) for name in ("patient_id", "slide_id", "fingerprint")}
            if not Stored(snapshot, outcome.cohort).is_forgotten(**ids):
                draft.put(outcome)
        return draft.events()

    if outcomes:
        bank.commit(change, "ingest")
