"""What can lie over a slide: a tile column, outlines, or a run's heatmap. The maps are those of `heatmap`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilebank.errors import QueryError
from tilebank.evaluate.heatmaps.columns import column_maps
from tilebank.evaluate.heatmaps.drawing import Panel
from tilebank.evaluate.heatmaps.heatmap import named_runs, sheet_title, slide_maps
from tilebank.evaluate.heatmaps.scales import Categories, Scale
from tilebank.evaluate.runs.training_run import Run
from tilebank.explore.slide.painting import paint_lines, paint_tiles, with_halo
from tilebank.explore.slide.pyramid import EDGE_PX, Box
from tilebank.explore.slide.recent import Recent
from tilebank.query.labels.catalog import Catalog
from tilebank.store.outlines.outlines import Outlines
from tilebank.store.records import EVERY_TILING, Attachment, Slide
from tilebank.store.snapshot import Snapshot

LAYER_BYTES = 192 << 20


def tile_at(xy: NDArray, tile_um: float, x: float, y: float) -> int | None:
    """The row of the tile that holds a point. Of several, that whose centre is nearest."""
    distances = np.abs(xy + tile_um / 2 - (x, y)).max(axis=1)
    return int(distances.argmin()) if len(xy) and distances.min() <= tile_um / 2 else None


@dataclass(frozen=True, eq=False)
class TileLayer:
    """A map of tiles. `values` are the tiles' own, where the panel holds only the numbers of their colours."""

    name: str
    panel: Panel
    caption: str = ""
    values: Any = None

    @property
    def scale(self) -> Scale:
        return self.panel.scale

    @property
    def nbytes(self) -> int:
        return 2 * self.panel.xy.nbytes

    def paint(self, box: Box) -> NDArray[np.uint8]:
        return paint_tiles(self.panel, box)

    def value_at(self, x: float, y: float) -> str | None:
        row = tile_at(self.panel.xy, self.panel.tile_um, x, y)
        if row is None or np.isnan(number := self.panel.values[row]):
            return None
        value = number if self.values is None else self.values[row]
        if self.values is None and isinstance(self.scale, Categories):
            return self.scale.names[int(number)]
        return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)


@dataclass(frozen=True, eq=False)
class OutlineLayer:
    """A slide's kept outlines and points, in a colour for each class."""

    name: str
    outlines: Outlines
    scale: Categories
    caption: str = ""

    @property
    def nbytes(self) -> int:
        return 2 * sum(each.nbytes for each in (*self.outlines.boundaries.values(), *self.outlines.points.values()))

    def paint(self, box: Box) -> NDArray[np.uint8]:
        pixels, (edges, points) = np.zeros((EDGE_PX, EDGE_PX, 4), np.uint8), (np.empty((0, 4)), np.empty((0, 2)))
        for name, colour in zip(self.scale.names, self.scale.rgb(np.arange(len(self.scale.names))), strict=True):
            own = self.outlines.boundaries.get(name, edges), self.outlines.points.get(name, points)
            paint_lines(pixels, *own, colour, box)
        return with_halo(pixels)

    def value_at(self, x: float, y: float) -> str | None:
        shares = self.outlines.shares(np.array([[x - 0.5, y - 0.5]]), 1)
        return ", ".join(name for name, share in shares.items() if share[0] >= 0.5) or None


Layer = TileLayer | OutlineLayer


@dataclass(frozen=True)
class Choice:
    """An entry of the overlay menu. `kind` is `run`, `outlines` or `column`."""

    kind: str
    name: str
    run: Run | None = field(default=None, compare=False)

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.name}"


def choices(snapshot: Snapshot, slide: Slide, runs: Sequence[Run]) -> list[Choice]:
    kept = snapshot.find(Attachment, cohort=slide.cohort, slide_id=slide.slide_id, tiling=EVERY_TILING)
    return [
        *(Choice("run", name, run) for name, run in named_runs(runs)),
        *(Choice("outlines", name) for name in sorted(each.name for each in kept)),
        *(Choice("column", name) for name in sorted(Catalog(snapshot, [slide.cohort]).names("tile"))),
    ]


class Overlays:
    """Makes and keeps the layers of one version."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._layers = Recent[Sequence[Layer]](LAYER_BYTES, lambda layers: sum(4096 + one.nbytes for one in layers))

    def layers(self, slide: Slide, choice: Choice) -> Sequence[Layer]:
        """A run has a layer for each class and one for attention, and a column one for each grid."""
        return self._layers.get((slide.key, choice), partial(self._make, slide, choice))

    def _make(self, slide: Slide, choice: Choice) -> Sequence[Layer]:
        if choice.run:
            return _of_run(self._snapshot, slide, choice.run)
        if choice.kind == "outlines":
            return [_of_outlines(self._snapshot, slide, choice.name)]
        maps = column_maps(self._snapshot, slide, choice.name)
        return [TileLayer(each.name, each.panel, values=each.values) for each in maps]


def _of_run(snapshot: Snapshot, slide: Slide, run: Run) -> list[TileLayer]:
    [mapped] = slide_maps(snapshot, run, slide)
    promise = sheet_title(slide).rpartition("\n")[2]
    evidence = {mapped.subjects[column]: mapped.evidence(column) for column in mapped.shown}
    return [
        *(TileLayer(f"Evidence: {name}", panel, f"{panel.title}\n{promise}") for name, panel in evidence.items()),
        *(TileLayer("Attention", panel, f"{mapped.source}\n{promise}") for panel in mapped.attention()),
    ]


def _of_outlines(snapshot: Snapshot, slide: Slide, name: str) -> OutlineLayer:
    if not (kept := snapshot.get(Attachment, *slide.key, EVERY_TILING, name)):
        raise QueryError(f"The outlines {name} of this slide have been removed. Load the page again.")
    outlines = Outlines.from_bytes(snapshot.read_attachment(kept))
    return OutlineLayer(name, outlines, Categories(outlines.classes, ""))
