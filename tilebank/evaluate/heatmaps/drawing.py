"""Drawing tile maps beside their slide. Positions are in µm from the slide's top-left corner."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap, LogNorm, Normalize
from matplotlib.figure import Figure, SubFigure
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from numpy.typing import NDArray

# The middle is grey, so that tissue without evidence differs from glass.
EVIDENCE = LinearSegmentedColormap.from_list("evidence", ["#08306b", "#4292c6", "#e6e6e6", "#ef6548", "#7f0000"])
RASTER_PX = 1200
PANEL_INCHES = 4.2
COLUMNS = 4


@dataclass(frozen=True)
class ColourScale:
    """A map's colours and legend. They are fixed, so that a colour means the same on every slide."""

    colours: Colormap | str
    norm: Normalize
    ticks: dict[float, str]
    meaning: str


def evidence_scale(against: str, towards: str, meaning: str) -> ColourScale:
    """The scale from blue at -1 to red at +1, with a name for each end."""
    return ColourScale(EVIDENCE, Normalize(-1, 1), {-1: f"-1\n{against}", 0: "0\nnone", 1: f"+1\n{towards}"}, meaning)


ATTENTION = ColourScale(
    "viridis",
    LogNorm(0.1, 100),
    {0.1: "≤0.1×", 1: "1×", 10: "10×", 100: "≥100×"},
    "Attention, in multiples of an even share: where the model looked, not what it found",
)


@dataclass(frozen=True)
class Panel:
    """One map: a value for each tile, whose top-left corner is its row of `xy`."""

    title: str
    xy: NDArray
    tile_um: float
    values: NDArray
    scale: ColourScale


@dataclass(frozen=True)
class Strip:
    """A row of tile images, each with a caption."""

    title: str
    tiles: list[tuple[NDArray, str]]


@dataclass(frozen=True)
class Sheet:
    """The whole picture of one slide.

    `box` is the (left, top, right, bottom) that every panel shows, and that the thumbnail covers.
    """

    title: str
    box: Sequence[float]
    thumbnail: NDArray | None
    panels: list[Panel]
    strips: list[Strip]


def raster(panel: Panel, box: Sequence[float]) -> NDArray:
    """The mean value of the tiles over each pixel of the box, and NaN where there is none."""
    origin, size = np.array(box[:2]), np.subtract(box[2:], box[:2])
    shape = np.ceil(size / size.max() * RASTER_PX).astype(int)
    start = np.rint((panel.xy - origin) / size * shape).astype(int)
    end = np.maximum(np.rint((panel.xy + panel.tile_um - origin) / size * shape).astype(int), start + 1)
    sums, counts = np.zeros((2, shape[1], shape[0]))
    for (left, top), (right, bottom), value in zip(start.clip(0), end.clip(0), panel.values, strict=True):
        sums[top:bottom, left:right] += value
        counts[top:bottom, left:right] += 1
    return sums / np.where(counts, counts, np.nan)


def plain(text: str, width: int = 58) -> str:
    """Wrap a text, and escape its dollar signs so that matplotlib does not read it as mathematics."""
    return "\n".join(textwrap.fill(line, width) for line in text.split("\n")).replace("$", r"\$")


def label_axes(axes: Axes, title: str, width_um: float) -> None:
    """Give a picture of the slide its title and scale bar, in place of ticks."""
    power = 10 ** math.floor(math.log10(width_um / 4))
    length = max(step * power for step in (1, 2, 5) if step * power <= width_um / 4)
    name = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    bar = AnchoredSizeBar(axes.transData, length, name, "lower left", size_vertical=width_um / 200, sep=3, pad=0.3)
    bar.patch.set(alpha=0.7, linewidth=0)
    axes.add_artist(bar)
    axes.set(xticks=[], yticks=[], anchor="N")
    axes.set_title(plain(title), fontsize=9)


def draw_maps(figure: SubFigure, sheet: Sheet, rows: int, columns: int) -> None:
    """Draw the slide and its panels in a grid."""
    left, top, right, bottom = sheet.box
    extent = left, right, bottom, top
    first, *others = figure.subplots(rows, columns, squeeze=False).flat
    if sheet.thumbnail is None:
        tissue = ~np.isnan(raster(sheet.panels[0], sheet.box))
        first.imshow(tissue, extent=extent, cmap="Greys", vmin=0, vmax=3)
    else:
        first.imshow(sheet.thumbnail, extent=extent)
    label_axes(first, "Slide" if sheet.thumbnail is not None else "Tiles (the slide file is not at hand)", right - left)
    for axes, panel in zip(others, sheet.panels, strict=False):
        scale = panel.scale
        values = raster(panel, sheet.box)
        values = values.clip(min(scale.ticks), max(scale.ticks))
        image = axes.imshow(values, extent=extent, cmap=scale.colours, norm=scale.norm, interpolation="nearest")
        label_axes(axes, panel.title, right - left)
        legend = figure.colorbar(image, cax=axes.inset_axes((0.12, -0.09, 0.76, 0.045)), orientation="horizontal")
        legend.set_ticks(list(scale.ticks), labels=[plain(text, 16) for text in scale.ticks.values()], fontsize=8)
        legend.set_label(plain(scale.meaning), fontsize=8)
    for axes in others[len(sheet.panels) :]:
        axes.remove()


def draw(sheet: Sheet) -> Figure:
    """Draw the sheet's maps, and its strips of tiles under them."""
    left, top, right, bottom = sheet.box
    rows = math.ceil((len(sheet.panels) + 1) / COLUMNS)
    columns = math.ceil((len(sheet.panels) + 1) / rows)
    width = PANEL_INCHES * columns
    most = max((len(strip.tiles) for strip in sheet.strips), default=0)
    panel_height = PANEL_INCHES * min(max((bottom - top) / (right - left), 0.3), 1.4) + 1.6
    heights = [rows * panel_height] + [width / max(most, 6) + 0.6] * len(sheet.strips)
    figure = Figure((width, sum(heights) + 0.3), dpi=150, layout="constrained")
    figure.suptitle(plain(sheet.title, 45 * columns), fontsize=11)
    maps, *parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
    draw_maps(maps, sheet, rows, columns)
    for part, strip in zip(parts, sheet.strips, strict=True):
        part.suptitle(plain(strip.title, 55 * columns), fontsize=9)
        slots = part.subplots(1, max(most, 6))
        for axes in slots:
            axes.set_axis_off()
        for axes, (image, caption) in zip(slots, strip.tiles, strict=False):
            axes.imshow(image)
            axes.set_title(caption, fontsize=7, pad=2)
    return figure
