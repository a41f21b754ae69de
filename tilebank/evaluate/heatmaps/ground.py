"""The picture that a map lies on: the slide, or else its stored preview, or else the shape of its tiles."""

import io
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from tilebank.errors import MissingDataError
from tilebank.store.records import Attachment, Slide
from tilebank.store.snapshot import Snapshot

PANEL_PX = 900
MAX_THUMBNAIL_PX = 2400
Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Ground:
    """A picture of a part of a slide, whose (left, top, right, bottom) in µm is `box`."""

    box: Box
    picture: Image.Image
    title: str
    shows_tissue: bool = True

    @classmethod
    def of(cls, snapshot: Snapshot, slide: Slide, reader: Any, xy: NDArray, tile_um: float) -> Self:
        """The part of a slide that holds these tiles. `reader` comes from `reopened`, and may be None."""
        margin = max(tile_um, 0.03 * np.ptp(xy, axis=0).max())
        low, high = xy.min(0) - margin, xy.max(0) + tile_um + margin
        if reader:
            longest = min(math.ceil(PANEL_PX * max(reader.size_um) / (high - low).max()), MAX_THUMBNAIL_PX)
            return cls._cut(Image.fromarray(reader.thumbnail(longest)), reader.size_um, low, high, "The slide")
        if slide.mpp and slide.width and slide.height and (preview := _preview(snapshot, slide)):
            size_um = slide.width * slide.mpp, slide.height * slide.mpp
            if (xy < size_um).all():
                return cls._cut(preview, size_um, low, high, "Its preview, as the slide's file is not at hand")
        title = "The slide's file is not at hand, so the tiles lie on blank ground."
        blank = cls((*low, *high), Image.new("RGB", _size(high - low), "white"), title, shows_tissue=False)
        pen = ImageDraw.Draw(blank.picture)
        for left, top, right, bottom in blank.squares(xy, tile_um).tolist():
            pen.rectangle((left, top, right - 1, bottom - 1), "#d8d8d8")
        return blank

    @classmethod
    def _cut(cls, whole: Image.Image, size_um: tuple[float, float], low: NDArray, high: NDArray, title: str) -> Self:
        low, high = low.clip(0), np.minimum(high, size_um)
        part = (np.array([low, high]) / size_um * whole.size).ravel().tolist()
        return cls((*low, *high), whole.resize(_size(high - low), Image.Resampling.BICUBIC, tuple(part)), title)

    @property
    def size(self) -> tuple[int, int]:
        return self.picture.size

    def squares(self, xy: NDArray, tile_um: float) -> NDArray:
        """Each tile's (left, top, right, bottom) in the picture's pixels. None is smaller than a pixel."""
        origin, scale = np.array(self.box[:2]), np.divide(self.size, np.subtract(self.box[2:], self.box[:2]))
        start = np.rint((xy - origin) * scale).astype(int)
        end = np.rint((xy + tile_um - origin) * scale).astype(int)
        return np.c_[start.clip(0), np.maximum(end, start.clip(0) + 1)]


def _size(extent_um: NDArray) -> tuple[int, int]:
    width, height = np.ceil(extent_um / extent_um.max() * PANEL_PX).astype(int).tolist()
    return width, height


def _preview(snapshot: Snapshot, slide: Slide) -> Image.Image | None:
    for stored in snapshot.find(Attachment, cohort=slide.cohort, slide_id=slide.slide_id, name="preview"):
        with suppress(MissingDataError):
            return Image.open(io.BytesIO(snapshot.read_attachment(stored))).convert("RGB")
    return None
