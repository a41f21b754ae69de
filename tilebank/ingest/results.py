"""The state in which an ingest leaves each slide, for the user and for the store."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from tilebank.errors import count, listing
from tilebank.ingest.readers import UnsupportedSlideError
from tilebank.store.bank import Bank
from tilebank.store.draft import Draft
from tilebank.store.records import Event, Outcome, Slide, Vectors
from tilebank.store.snapshot import Snapshot

STORED, DONE, NO_TISSUE, FAILED, UNSUPPORTED = "stored", "already stored", "no tissue", "failed", "unsupported"
FORGOTTEN, TO_DO = "forgotten", "to do"
COLUMNS = {"slide_id": pl.String, "patient_id": pl.String, "state": pl.String, "tiles": pl.Int64, "cause": pl.String}


@dataclass(frozen=True)
class Result:
    """Where a slide stands."""

    slide: Slide
    state: str
    tiles: int | None = None
    cause: str = ""
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, slide: Slide, error: Exception, **details: Any) -> "Result":
        state = UNSUPPORTED if isinstance(error, UnsupportedSlideError) else FAILED
        return cls(slide, state, cause=str(error), details=details)

    def __str__(self) -> str:
        return f"{self.slide.slide_id}: {self.state}. {self.cause}"

    def outcome(self, tiling: str) -> Outcome:
        slide, details = self.slide, {"stamp": self.slide.details.get("stamp")} | self.details
        return Outcome(
            slide.cohort,
            slide.slide_id,
            tiling,
            slide.patient_id,
            self.state,
            self.cause,
            slide.path,
            slide.fingerprint,
            details,
        )


def tally(results: Sequence[Result]) -> str:
    states = Counter("of forgotten patients, skipped" if r.state == FORGOTTEN else r.state for r in results)
    return f"{count(len(results), 'slide')}: {listing((f'{n:,} {state}' for state, n in states.most_common()), 9)}."


def as_frame(results: Iterable[Result]) -> pl.DataFrame:
    rows = [(r.slide.slide_id, r.slide.patient_id, r.state, r.tiles, r.cause or None) for r in results]
    return pl.DataFrame(rows, COLUMNS, orient="row").sort("slide_id", maintain_order=True)


def record(bank: Bank, tiling: str, results: Iterable[Result], gone: Sequence[Slide] = ()) -> None:
    """Commit why slides were not stored. `gone` are stored slides that a file without tissue replaces."""
    outcomes = [result.outcome(tiling) for result in results if result.state in (NO_TISSUE, FAILED, UNSUPPORTED)]

    def change(snapshot: Snapshot) -> list[Event]:
        draft = Draft(snapshot, {outcome.slide_id for outcome in outcomes})
        draft.delete(*(vectors for slide in gone for vectors in draft.of(slide.key, Vectors)))
        for outcome in outcomes:
            ids = {name: getattr(outcome, name) for name in ("patient_id", "slide_id", "fingerprint")}
            if not snapshot.is_forgotten(outcome.cohort, **ids):
                draft.put(outcome)
        return draft.events()

    if outcomes:
        bank.commit(change, "ingest")
