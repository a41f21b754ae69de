"""Drawing a value of each tile over the slide's tissue. Positions are in µm from the slide's top-left corner.

For any tile column: `draw(Sheet(title, Ground.of(snapshot, slide, reader, xy, um), [Panel.of(name, xy, um, values)]))`.
"""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from tilebank.evaluate.heatmaps.ground import PANEL_PX, Ground
from tilebank.evaluate.heatmaps.scales import Categories, Numbers, Scale, scale_for
from tilebank.output.pictures import scale_bar

TEXT_PX = 34  # which is 10 px when a panel is shown 265 px wide
LINE_PX = 44
GAP_PX = 32
COLUMNS = 4
TILES_ACROSS = 3  # the tile images under one panel
INK = "#1b1b1f"
VEIL = 0.72  # how much of a tile's colour lies over the tissue
SHADING = 0.55  # how much the darkest tissue darkens that colour


@dataclass(frozen=True)
class Panel:
    """One map: a value for each tile, whose top-left corner is its row of `xy`. A tile with NaN stays uncoloured.

    The tiles of the rows `marked` are numbered from 1.
    """

    title: str
    xy: NDArray
    tile_um: float
    values: NDArray
    scale: Scale
    marked: Sequence[int] = ()

    @classmethod
    def of(cls, name: str, xy: NDArray, tile_um: float, values: Sequence[object] | NDArray) -> Self:
        """The map of a tile column of numbers, texts or booleans. None and NaN are missing."""
        return cls(name, xy, tile_um, *scale_for(values, name))


@dataclass(frozen=True)
class Strip:
    """A row of tile images, each with a caption."""

    title: str
    tiles: list[tuple[NDArray, str]]


@dataclass(frozen=True)
class Sheet:
    """The whole picture of one slide."""

    title: str
    ground: Ground
    panels: list[Panel]
    strips: list[Strip] = field(default_factory=list)


def raster(panel: Panel, ground: Ground) -> NDArray:
    """The value over each pixel, or NaN. Where tiles overlap, it is their mean, or the last one's category."""
    cells, (heights, widths) = patchwork(panel, ground)
    return cells.repeat(widths, axis=1).repeat(heights, axis=0)


def patchwork(panel: Panel, ground: Ground) -> tuple[NDArray, list[NDArray]]:
    """`raster` with one value for each cell between the tiles' edges, and the cells' heights and widths in pixels."""
    known = ~np.isnan(panel.values)
    squares, values = ground.squares(panel.xy[known], panel.tile_um), panel.values[known]
    spans, sizes = [], []
    for axis in (1, 0):
        ends = squares[:, axis::2].clip(max=ground.size[axis])
        is_edge = np.bincount(np.r_[0, ends.ravel(), ground.size[axis]]) > 0
        spans.append((is_edge.cumsum() - 1)[ends].T)
        sizes.append(np.diff(np.flatnonzero(is_edge)))
    shape = len(sizes[0]), len(sizes[1])
    sums, counts, last = np.zeros(shape).ravel(), np.zeros(shape).ravel(), np.full(shape, -1).ravel()
    for rows, cells in _covered(spans, shape[1]):
        if isinstance(panel.scale, Categories):
            np.maximum.at(last, cells, rows)
        else:
            np.add.at(sums, cells, values[rows].astype(float))
            np.add.at(counts, cells, 1.0)
    means = sums / np.where(counts, counts, np.nan)
    shown = np.r_[values, np.nan][last] if isinstance(panel.scale, Categories) else means
    return shown.reshape(shape).astype(np.float32), sizes


def _covered(spans: list[NDArray], across: int) -> Iterator[tuple[Any, NDArray]]:
    """Pairs of tiles and the cells that they cover, in few steps: by the cell of all tiles, or else tile by tile."""
    (top, bottom), (left, right) = spans
    tallest, widest = (bottom - top).max(initial=0), (right - left).max(initial=0)
    if tallest * widest < len(top):
        for down, along in np.ndindex(tallest, widest):
            rows = np.flatnonzero((top + down < bottom) & (left + along < right))
            yield rows, (top[rows] + down) * across + left[rows] + along
    else:
        for row in range(len(top)):
            yield row, np.add.outer(np.arange(top[row], bottom[row]) * across, np.arange(left[row], right[row])).ravel()


def overlay(panel: Panel, ground: Ground) -> Image.Image:
    """The tiles' colours over the tissue. That is in grey, since its own pink would pass for red."""
    values = raster(panel, ground)
    covered = ~np.isnan(values)
    pixels = np.array(ground.picture.convert("L").convert("RGB"))
    tissue = pixels[covered].astype(np.float32)
    colours = panel.scale.rgb(values[covered]) * (1 - SHADING + SHADING * tissue / 255)
    pixels[covered] = VEIL * colours + (1 - VEIL) * tissue
    picture = Image.fromarray(pixels)
    pen = ImageDraw.Draw(picture)
    squares = ground.squares(panel.xy[list(panel.marked)], panel.tile_um).tolist()
    for number, (left, top, right, bottom) in reversed(list(enumerate(squares, 1))):
        pen.rectangle((left - 1, top - 1, right, bottom), outline=INK, width=2)
        # A small tile's number stands above it, so as not to hide its colour.
        y = (top + bottom) / 2 if bottom - top > TEXT_PX / 2 or top < TEXT_PX else top - TEXT_PX / 2 - 4
        pen.text(((left + right) / 2, y), str(number), INK, _font(), "mm", stroke_width=3, stroke_fill="white")
    return picture


def draw_slide(ground: Ground) -> Image.Image:
    """The tissue in its own colours, with a scale bar."""
    return _framed(ground.picture, ground)


def draw_map(panel: Panel, ground: Ground) -> Image.Image:
    """A panel's map, with a scale bar and a legend."""
    legend = _swatches(panel.scale) if isinstance(panel.scale, Categories) else _colour_bar(panel.scale)
    return _stacked([_framed(overlay(panel, ground), ground), legend], 16)


def draw(sheet: Sheet, maps: Sequence[Image.Image] = ()) -> Image.Image:
    """Draw the slide and its maps side by side, above the strips of tiles. `maps` spares drawing the panels again."""
    ground = sheet.ground
    maps = maps or [draw_map(panel, ground) for panel in sheet.panels]
    cards = [
        (panel.title, [picture, _text(panel.scale.meaning)]) for panel, picture in zip(sheet.panels, maps, strict=True)
    ]
    if ground.shows_tissue:
        cards.insert(0, (ground.title, [draw_slide(ground)]))
    rows = -(-len(cards) // COLUMNS)
    columns = -(-len(cards) // rows)
    width = columns * (PANEL_PX + GAP_PX) - GAP_PX
    parts = [_text(sheet.title if ground.shows_tissue else f"{sheet.title}\n{ground.title}", width)]
    for first in range(0, len(cards), columns):
        row = cards[first : first + columns]
        parts.append(
            _stacked([_beside([_text(title) for title, _ in row]), _beside([_stacked(own) for _, own in row])])
        )
    edge, across = (PANEL_PX + GAP_PX) // TILES_ACROSS - GAP_PX, TILES_ACROSS * columns
    for strip in sheet.strips:
        tiles = [
            _stacked([Image.fromarray(tile).resize((edge, edge)), _text(text, edge)]) for tile, text in strip.tiles
        ]
        lines = [_beside(tiles[first : first + across]) for first in range(0, len(tiles), across)]
        parts.append(_stacked([_text(strip.title, width), *lines]))
    return _stacked(parts, GAP_PX, margin=GAP_PX)


def _framed(picture: Image.Image, ground: Ground) -> Image.Image:
    """A picture of the ground with a thin frame, and a scale bar under it."""
    framed = Image.new("RGB", (PANEL_PX, picture.height + LINE_PX + 4), "white")
    framed.paste(picture)
    pen = ImageDraw.Draw(framed)
    pen.rectangle((0, 0, picture.width - 1, picture.height - 1), outline="#c8c8cf", width=2)
    share, name = scale_bar(ground.box[2] - ground.box[0])
    end, middle = round(share * picture.width), picture.height + LINE_PX // 2 + 4
    pen.rectangle((0, middle - 4, end - 1, middle + 3), INK)
    pen.text((end + 14, middle), name, INK, _font(), "lm")
    return framed


def _colour_bar(scale: Numbers) -> Image.Image:
    """The legend of numbers. The first and last ticks are its ends."""
    bar = _as_shown(scale.rgb(scale.norm.inverse(np.linspace(0, 1, PANEL_PX))))
    width = PANEL_PX // 2 - GAP_PX * 2
    texts = [_wrapped(text, width) for text in scale.ticks.values()]
    legend = Image.new("RGB", (PANEL_PX, 36 + LINE_PX * max(map(len, texts))), "white")
    legend.paste(Image.fromarray(np.tile(bar, (26, 1, 1))))
    pen = ImageDraw.Draw(legend)
    for value, lines in zip(scale.ticks, texts, strict=True):
        x = round(float(scale.norm(value)) * (PANEL_PX - 1))
        pen.line((x, 26, x, 34), INK, 2)
        for number, line in enumerate(lines):
            pen.text((x, 36 + number * LINE_PX), line, INK, _font(), {0: "la", PANEL_PX - 1: "ra"}.get(x, "ma"))
    return legend


def _swatches(scale: Categories) -> Image.Image:
    """The legend of categories."""
    entries = []
    for name, colour in zip(scale.names, _as_shown(scale.rgb(np.arange(len(scale.names)))), strict=True):
        swatch = Image.new("RGB", (TEXT_PX, TEXT_PX), tuple(colour))
        entries.append(_beside([_stacked([swatch], margin=2), _text(name, PANEL_PX // 2 - 3 * GAP_PX)], 12))
    return _stacked([_beside(entries[first : first + 2]) for first in range(0, len(entries), 2)] or [_text("")], 4)


def _as_shown(colours: NDArray) -> NDArray:
    """Colours as they look over pale tissue."""
    return (VEIL * colours * (1 - 0.1 * SHADING) + (1 - VEIL) * 230).astype(np.uint8)


@cache
def _font() -> ImageFont.FreeTypeFont:
    """Matplotlib's font. Pillow's own lacks µ and accents."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), TEXT_PX)


def _wrapped(text: str, width: int) -> list[str]:
    """The lines of a text, none wider than `width` pixels."""
    lines = []
    for paragraph in text.splitlines():
        for letters in range(2 * width // TEXT_PX, 0, -1):
            wrapped = textwrap.wrap(paragraph, letters)
            if all(_font().getlength(line) <= width for line in wrapped):
                break
        lines += wrapped
    return lines


def _text(text: str, width: int = PANEL_PX) -> Image.Image:
    lines = _wrapped(text, width)
    picture = Image.new("RGB", (width, LINE_PX * len(lines)), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(picture).text((0, number * LINE_PX), line, INK, _font())
    return picture


def _stacked(parts: Sequence[Image.Image], gap: int = 8, margin: int = 0) -> Image.Image:
    tops = np.cumsum([margin] + [part.height + gap for part in parts]).tolist()
    whole = Image.new("RGB", (max(part.width for part in parts) + 2 * margin, tops[-1] - gap + margin), "white")
    for part, top in zip(parts, tops, strict=False):
        whole.paste(part, (margin, top))
    return whole


def _beside(parts: Sequence[Image.Image], gap: int = GAP_PX) -> Image.Image:
    lefts = np.cumsum([0] + [part.width + gap for part in parts]).tolist()
    whole = Image.new("RGB", (lefts[-1] - gap, max(part.height for part in parts)), "white")
    for part, left in zip(parts, lefts, strict=False):
        whole.paste(part, (left, 0))
    return whole
