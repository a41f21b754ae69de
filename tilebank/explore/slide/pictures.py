"""A slide's pictures: from its file, or else from its stored preview, or else from the shape of its tiles."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tilebank.errors import QueryError, SlideError
from tilebank.evaluate.heatmaps.columns import edge_of
from tilebank.evaluate.heatmaps.drawing import Panel
from tilebank.evaluate.heatmaps.ground import Ground
from tilebank.evaluate.heatmaps.scales import Categories
from tilebank.explore.slide import reading
from tilebank.explore.slide.painting import paint_tiles
from tilebank.explore.slide.pyramid import EDGE_PX, Box, Pyramid, Square
from tilebank.explore.slide.readers import REST_SECONDS, Readers
from tilebank.explore.slide.reading import Original
from tilebank.explore.slide.recent import Recent
from tilebank.ingest.originals import given_mpp, require_fit
from tilebank.ingest.readers.scan import WHITE
from tilebank.store.records import Grid, Slide
from tilebank.store.snapshot import Snapshot

TILE_PX = 224
PICTURE_BYTES = 96 << 20
FILES = 512
STAND_INS = 8
BLANK_TILE = 216  # the grey of a tile on blank ground


@dataclass(frozen=True)
class Backdrop:
    """What shows a slide. `note` says why that is not the file, and is empty if it is."""

    pyramid: Pyramid
    source: Original | Ground | Panel
    note: str = ""


class Pictures:
    """Reads and keeps pictures. Its methods may take long, and may be called from many threads."""

    def __init__(self, readers: Readers | None = None) -> None:
        self.readers = readers or Readers()
        # A file may be replaced or come back, so what is known of it lapses.
        self._files = Recent[Original | str](FILES, seconds=REST_SECONDS)
        self._stand_ins = Recent[tuple[Pyramid, Ground | Panel]](STAND_INS)
        self._pictures = Recent[bytes](PICTURE_BYTES, len)

    def backdrop(self, snapshot: Snapshot, slide: Slide) -> Backdrop:
        file = self._file(snapshot, slide)
        if isinstance(file, Original):
            return Backdrop(Pyramid(min(file.mpp_xy), (0, 0, *file.size_um)), file)
        pyramid, source = self._stand_ins.get((snapshot.version, slide.key), partial(_stand_in, snapshot, slide, file))
        shown = "its stored preview" if isinstance(source, Ground) else "the shape of its tiles"
        return Backdrop(pyramid, source, f"{file} Shown in its place: {shown}.")

    def picture(self, backdrop: Backdrop, square: Square) -> bytes:
        """One JPEG of a slide's pyramid."""
        if square.zoom > 0 or not backdrop.pyramid.has(square):
            raise QueryError("The slide has no such picture. Load the page again.")
        box, source = backdrop.pyramid.box_of(square), backdrop.source
        if isinstance(source, Original):
            return self._read(source, box[0], box[1], backdrop.pyramid.mpp_at(square.zoom), EDGE_PX)
        return reading.as_jpeg(_cut(source, box) if isinstance(source, Ground) else _shapes(source, box))

    def tile(self, snapshot: Snapshot, slide: Slide, x: float, y: float, tile_um: float) -> bytes:
        """The JPEG of the tile whose corner is at (x, y) µm. Without the file, a SlideError says why there is none."""
        file = self._file(snapshot, slide)
        if not isinstance(file, Original):
            raise SlideError(file)
        if not (0 < tile_um <= 100_000 and -tile_um <= x <= file.size_um[0] and -tile_um <= y <= file.size_um[1]):
            raise QueryError(f"Slide {slide.slide_id} has no tile of {tile_um:g} µm at {x:g},{y:g}.")
        return self._read(file, x, y, tile_um / TILE_PX, TILE_PX)

    def close(self) -> None:
        self.readers.close()

    def _read(self, file: Original, x: float, y: float, mpp: float, edge: int) -> bytes:
        call = partial(reading.read, file, x, y, mpp, edge)
        return self._pictures.get(call.args, partial(self.readers.run, file.path, call, file.is_decoded_whole))

    def _file(self, snapshot: Snapshot, slide: Slide) -> Original | str:
        """The slide's file, or why it cannot be used."""
        key = slide.key, slide.path, slide.fingerprint, slide.mpp, slide.width, slide.height
        return self._files.get(key, partial(self._find, snapshot, slide))

    def _find(self, snapshot: Snapshot, slide: Slide) -> Original | str:
        if not slide.path:
            return "The store names no file for this slide, as with imported features and shares."
        try:
            file: Original | None = self.readers.run(
                slide.path, partial(reading.describe, slide.path, given_mpp(slide))
            )
            if file:
                require_fit(snapshot, slide, file.header, file.mpp_xy)
        except SlideError as error:
            return str(error)
        return file or f"The slide's file {Path(slide.path).name} is not in {Path(slide.path).parent} on this machine."


def placed_grids(snapshot: Snapshot, slide: Slide) -> list[Grid]:
    """The slide's grids whose tiles have positions, the one with the most tiles first."""
    grids = snapshot.find(Grid, cohort=slide.cohort, slide_id=slide.slide_id)
    return sorted((grid for grid in grids if grid.layout == "tiles" and grid.rows), key=lambda g: (-g.rows, g.key))


def _stand_in(snapshot: Snapshot, slide: Slide, why: str) -> tuple[Pyramid, Ground | Panel]:
    if not (grids := placed_grids(snapshot, slide)):
        raise SlideError(f"{why} Its vectors have no positions either, so there is nothing to draw.")
    positions = [snapshot.read(grid) for grid in grids]
    edges = [edge_of(grid, xy) for grid, xy in zip(grids, positions, strict=True)]
    corners = np.array([end for xy in positions for end in (xy.min(0), xy.max(0))])
    ground = Ground.of(snapshot, slide, None, corners, max(edges))
    left, top, right, bottom = map(float, ground.box)
    pyramid = Pyramid(slide.mpp or min(edges) / TILE_PX, (left, top, right, bottom))
    if ground.shows_tissue:
        return pyramid, ground
    return pyramid, Panel("", positions[0], edges[0], np.zeros(grids[0].rows), Categories([""], ""))


def _cut(ground: Ground, box: Box) -> NDArray[np.uint8]:
    origin, scale = np.array(ground.box[:2]), np.divide(ground.size, np.subtract(ground.box[2:], ground.box[:2]))
    extent = ((np.reshape(box, (2, 2)) - origin) * scale).ravel().tolist()
    size, method = (EDGE_PX, EDGE_PX), Image.Transform.EXTENT
    return np.array(ground.picture.transform(size, method, extent, Image.Resampling.BILINEAR, fillcolor="white"))


def _shapes(tiles: Panel, box: Box) -> NDArray[np.uint8]:
    covered = paint_tiles(tiles, box)[..., 3:] > 0
    return np.where(covered, np.uint8(BLANK_TILE), np.uint8(WHITE)).repeat(3, axis=2)
