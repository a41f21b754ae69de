"""Laying a drawing or a mask over its slide, and refusing one that does not belong there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from tilebank.errors import InputError, count
from tilebank.ingest.annotations.drawings import read_drawing
from tilebank.ingest.readers.qupath import QuPathFrame, may_be_cropped
from tilebank.output.progress import log
from tilebank.store.outlines.coverage import Floats, covered, enclosed
from tilebank.store.outlines.outlines import Outlines
from tilebank.store.records import Slide
from tilebank.store.snapshot import Snapshot

DRAWINGS = (".geojson", ".json", ".xml")
MASKS = (".png", ".tif", ".tiff", ".btf", ".tf8", ".bmp", ".jpg", ".jpeg")
OVERHANG = 0.1  # of a slide's edge, by which a loose outline may pass it
CORNER = 0.01  # of a slide's edge: outlines that end within it are in mm, or shares of the slide
SAME_SCALE = 0.05
GIVE_MPP = "give the µm per unit of the file with --mpp"


@dataclass(frozen=True)
class SlideGeometry:
    """What is known of a slide's scale and size. `origin` is where QuPath starts to count, if that is known."""

    slide_id: str
    mpp_xy: tuple[float, float] | None
    size_px: tuple[int, int] | None
    origin: tuple[int, int] | None = (0, 0)
    from_header: bool = True

    @classmethod
    def of(cls, snapshot: Snapshot, slide: Slide) -> Self:
        """That of a stored slide. Only its file tells of oblong pixels and of QuPath's crop."""
        from_header = slide.details.get("mpp_source") != "user"
        if slide.path and Path(slide.path).exists():
            from tilebank.ingest.originals import reopened

            with reopened(snapshot, slide) as reader:
                if reader:
                    size = (reader.width, reader.height)
                    return cls(slide.slide_id, reader.mpp_xy, size, reader.scan.bounds_origin, from_header)
        mpp = slide.mpp or slide.details.get("implied_mpp")
        size_px = (slide.width, slide.height) if slide.width and slide.height else None
        origin = slide.details.get("bounds_origin", None if may_be_cropped(slide.path) else (0, 0))
        if origin is None and slide.path is None:  # nothing hints at a format that QuPath crops
            origin = (0, 0)
        return cls(slide.slide_id, (mpp, mpp) if mpp else None, size_px, origin, from_header)

    @property
    def size_um(self) -> Floats | None:
        return np.multiply(self.size_px, self.mpp_xy) if self.size_px and self.mpp_xy else None


def read_outlines(path: Path, slide: SlideGeometry, mpp: float | None = None) -> Outlines:
    """A drawing or a mask in the slide's µm. `mpp` is the µm per unit of the file, in place of what follows."""
    outlines = (_drawing if path.suffix.lower() in DRAWINGS else _mask)(path, slide, mpp)
    if slide.size_um is not None and outlines.classes:
        low, high = _bounds(outlines)
        span = f"It spans {_pair(low)} to {_pair(high)} µm, and slide {slide.slide_id} ends at {_pair(slide.size_um)}"
        beyond = np.maximum(-low, high - slide.size_um) > OVERHANG * slide.size_um
        if beyond.any() or (low >= slide.size_um).any() or (high < 0).any():
            raise InputError(f"{span}, so it lies outside. If it is this slide's, {GIVE_MPP}.")
        if not mpp and path.suffix.lower() in DRAWINGS and (high < CORNER * slide.size_um).all():
            raise InputError(f"{span}, so its unit is not the slide's pixel. Export it in pixels, or {GIVE_MPP}.")
    return outlines


def require_on_tiles(outlines: Outlines, slide: SlideGeometry, tilings: Sequence[tuple[Floats, float]]) -> None:
    """Refuse a drawing that misses the slide's tiles and lies beyond them, or that would fit them in µm."""
    if not tilings or not outlines.areas or not slide.mpp_xy or (share := _on_tiles(outlines, tilings)) > 1 / 3:
        return
    missing = f"Only {share:.0%} of its outlines lie on the tiles of slide {slide.slide_id}"
    if _on_tiles(outlines.transformed(1 / np.array(slide.mpp_xy)), tilings) > 2 / 3:
        raise InputError(
            f"{missing}, and most would if its unit were µm and not the pixel. "
            f"Say which it is with --mpp 1 or --mpp {slide.mpp_xy[0]:g}."
        )
    end = np.max([xy.max(0) + tile_um for xy, tile_um in tilings], axis=0)
    middle = np.mean(_bounds(outlines), axis=0)
    if slide.size_um is None and ((middle > end) | (middle < 0)).any():
        raise InputError(
            f"{missing}, which end at {_pair(end)} µm: it lies outside. If it is this slide's, {GIVE_MPP}."
        )


def _drawing(path: Path, slide: SlideGeometry, mpp: float | None) -> Outlines:
    drawing = read_drawing(path)
    for what, number in drawing.passed_over.items():
        log.info(f"{path.name}: passed over {count(number, what)}.")
    mpp = mpp or (1 if drawing.in_um else None)
    stated = drawing.mpp and (drawing.mpp, drawing.mpp)
    if not (scale := (mpp, mpp) if mpp else slide.mpp_xy or stated):
        raise InputError(f"It is in pixels, and slide {slide.slide_id} has no known mpp. So {GIVE_MPP}.")
    if drawing.mpp and not mpp and slide.from_header and not math.isclose(drawing.mpp, scale[0], rel_tol=SAME_SCALE):
        raise InputError(
            f"It was drawn at {drawing.mpp:g} µm a pixel, and slide {slide.slide_id} has {scale[0]:g}. "
            f"If it is this slide's, {GIVE_MPP}."
        )
    shift = np.zeros(2)
    if drawing.by_qupath:
        if slide.origin is None:
            raise InputError(
                f"QuPath may have cropped slide {slide.slide_id}, and its file is out of reach. "
                "Ingest it from where it lies now, which notes the new path."
            )
        shift = QuPathFrame(slide.mpp_xy or scale, slide.origin).to_um([0, 0])
    return drawing.outlines().transformed(scale, shift)


def _mask(path: Path, slide: SlideGeometry, mpp: float | None) -> Outlines:
    from tilebank.ingest.annotations.masks import read_mask

    outlines, read, whole = read_mask(path)
    if mpp:
        return outlines.transformed(mpp * np.divide(whole, read))
    if slide.size_um is None or slide.size_px is None:
        raise InputError(f"The size of slide {slide.slide_id} is not known, and so is the mask's scale. So {GIVE_MPP}.")
    scales = np.divide(slide.size_px, whole)
    if not math.isclose(*scales, rel_tol=0.005 + sum(1 / edge for edge in whole)):
        raise InputError(
            f"Its {whole[0]:,} x {whole[1]:,} px are not the shape of slide {slide.slide_id}, which has "
            f"{slide.size_px[0]:,} x {slide.size_px[1]:,}. If it starts at this slide's corner, {GIVE_MPP}."
        )
    return outlines.transformed(slide.size_um / read)


def _bounds(outlines: Outlines) -> tuple[Floats, Floats]:
    corners = np.concatenate(
        [each.reshape(-1, 2) for each in (*outlines.boundaries.values(), *outlines.points.values())]
    )
    return np.array([axis.min() for axis in corners.T]), np.array([axis.max() for axis in corners.T])


def _on_tiles(outlines: Outlines, tilings: Sequence[tuple[Floats, float]]) -> float:
    """The share of the outlined area that has tiles, under the tiling that has most of it."""
    edges = np.concatenate(list(outlines.boundaries.values()))
    return max(float(covered([edges], xy, tile_um).sum()) * tile_um**2 for xy, tile_um in tilings) / enclosed(edges)


def _pair(xy: Floats) -> str:
    return f"({xy[0]:.5g}, {xy[1]:.5g})"
