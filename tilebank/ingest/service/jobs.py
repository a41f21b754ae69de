"""The work that an ingest has to do: a job for each slide and tiling."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tilebank.ingest.encoding.tile_choice import TilingTarget
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.service.results import SlideResult
from tilebank.ingest.tiles.cutting import Positions
from tilebank.ingest.tiles.prefetch import Header
from tilebank.store.records import Grid, Slide, Vectors


@dataclass(frozen=True)
class SlideJob:
    """A slide's work under one tiling."""

    slide: Slide
    file: SlideFile
    header: Header
    target: TilingTarget  # with the models that it lacks
    grid: Grid | None = None  # to reuse: the tiling's own, or its guide's
    mode: str = "add"  # or "repair" or "replace", which go ahead though the vectors are there
    chosen: Positions | None = field(default=None, compare=False)  # the only tiles of `grid` to encode
    within: NDArray[np.bool_] | None = field(default=None, compare=False)  # by row and column: the places to look at

    @property
    def positions(self) -> int:
        if self.chosen is not None:
            return len(self.chosen)
        return self.grid.rows if self.grid else self.header.positions

    @property
    def most_tiles(self) -> int:
        most = self.positions if self.within is None else min(self.positions, int(self.within.sum()))
        return min(most, self.target.tiling.max_tiles or self.positions)


SlidePass = tuple[SlideJob, ...]  # the jobs of one slide, which is read once for them all


@dataclass
class IngestPlan:
    """The jobs of an ingest, and what it corrects in the store without reading tiles."""

    jobs: list[SlideJob] = field(default_factory=list)
    results: list[SlideResult] = field(default_factory=list)  # of slides that need no reading
    patients: dict[str, str] = field(default_factory=dict)  # that the table gives to stored slides
    found: list[Slide] = field(default_factory=list)  # stored slides whose file was unknown, or has moved
    checked: list[Slide] = field(default_factory=list)  # stored slides whose pyramid turned out to be sound
    misread: list[Vectors] = field(default_factory=list)  # to drop
    stale: list[Vectors] = field(default_factory=list)  # to drop, since other tiles are chosen now

    @property
    def passes(self) -> list[SlidePass]:
        slides = defaultdict(list)
        for job in self.jobs:
            slides[job.slide.slide_id].append(job)
        return [tuple(jobs) for jobs in slides.values()]
