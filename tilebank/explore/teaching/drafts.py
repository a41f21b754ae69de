"""Marks that are not saved yet. The server holds them, so that they follow from slide to slide."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import polars as pl

from tilebank.evaluate.probes.teaching import Lesson
from tilebank.explore.slide.recent import Recent
from tilebank.store.snapshot import Snapshot

KEPT = 8
SCHEMA = {"cohort": str, "slide_id": str, "x": float, "y": float, "kind": str}


class Spot(NamedTuple):
    """A tile, by its corner in µm."""

    cohort: str
    slide_id: str
    x: float
    y: float


@dataclass
class Draft:
    """What a column's saved marks lack. A change to None takes a mark back."""

    kinds: list[str] = field(default_factory=list)
    changes: dict[Spot, str | None] = field(default_factory=dict)

    def frame(self) -> pl.DataFrame:
        """The changes as `teach` takes them, with the kinds in their order."""
        places = {kind: place for place, kind in enumerate(self.kinds)}
        ordered = sorted(self.changes.items(), key=lambda change: places.get(change[1] or "", len(places)))
        return pl.DataFrame([(*spot, kind) for spot, kind in ordered], SCHEMA, orient="row")


class Drafts(dict[tuple[str, str], Draft]):
    """By column and tiling. Only the event loop touches them."""


class SavedLessons:
    """The saved marks of one version."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._lessons = snapshot, Recent[Lesson](KEPT)

    def get(self, column: str, model: str, tiling: str) -> Lesson:
        return self._lessons.get((column, model, tiling), partial(Lesson.saved, self._snapshot, column, model, tiling))
