"""The colours of maps, and what their legends say."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap, LinearSegmentedColormap, LogNorm, Normalize, to_rgba_array
from numpy.typing import NDArray

EVIDENCE = LinearSegmentedColormap.from_list("evidence", ["#0846c8", "#5aa5f0", "#f4f4f4", "#ff8a5c", "#dc0a14"])
# The first seven stay apart for colour-blind readers.
DISTINCT = [
    *("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#f0e442", "#6a3d9a", "#8c510a", "#a6d854"),
    *("#e7298a", "#00ced1", "#808000", "#000080", "#fdbf9f", "#800026", "#cab2ff", "#1b5e20", "#b2f0e0", "#222222"),
]


@dataclass(frozen=True)
class Numbers:
    """Colours for numbers. The first and the last of `ticks` are the ends of `norm`."""

    colours: Colormap
    norm: Normalize
    ticks: dict[float, str]
    meaning: str

    def rgb(self, values: NDArray) -> NDArray:
        return self.colours(self.norm(np.clip(values, min(self.ticks), max(self.ticks))), bytes=True)[:, :3]


@dataclass(frozen=True)
class Categories:
    """A colour for each name. A tile's value is the number of its name."""

    names: Sequence[str]
    meaning: str

    def rgb(self, values: NDArray) -> NDArray:
        return (to_rgba_array(DISTINCT)[:, :3] * 255).round().astype(np.uint8)[values.astype(int) % len(DISTINCT)]


Scale = Numbers | Categories

ATTENTION = Numbers(
    LinearSegmentedColormap.from_list("attention", ["#f4f4f4", "#f0e68c", "#35b779", "#005a32"]),
    LogNorm(0.1, 100),
    {0.1: "≤0.1×", 1: "1×", 10: "10×", 100: "≥100×"},
    "Attention, in multiples of an even share: where the model looked, not what it found",
)


def evidence_scale(against: str, towards: str, meaning: str) -> Numbers:
    """The scale from blue at -1 to red at +1, with a name for each end. It is the same on every slide."""
    return Numbers(EVIDENCE, Normalize(-1, 1), {-1: f"-1 {against}", 0: "0", 1: f"+1 {towards}"}, meaning)


def number_scale(low: float, high: float, meaning: str) -> Numbers:
    """The scale from `low` to `high`."""
    high = high if high > low else low + max(1, abs(low))
    ticks = low, (low + high) / 2, high
    digits = next((digits for digits in range(3, 17) if len({f"{tick:.{digits}g}" for tick in ticks}) == 3), 17)
    return Numbers(colormaps["viridis"], Normalize(low, high), {tick: f"{tick:.{digits}g}" for tick in ticks}, meaning)


def scale_for(column: Sequence[Any] | NDArray, meaning: str) -> tuple[NDArray, Scale]:
    """A column's values as a panel takes them, and a scale that fits them. Numbers from 0 to 1 get that whole range."""
    values = column.tolist() if isinstance(column, np.ndarray) else list(column)
    known = [value for value in values if value is not None and value == value]
    if known and all(isinstance(value, Real) and not isinstance(value, bool) for value in known):
        numbers = np.array(values, float)
        finite = numbers[np.isfinite(numbers)] if np.isfinite(numbers).any() else np.zeros(1)
        low, high = float(finite.min()), float(finite.max())
        low, high = (0, 1) if low >= 0 and high <= 1 else (low, high)
        return numbers.clip(low, high), number_scale(low, high, meaning)
    counts = Counter(known)
    fitting = len(DISTINCT) - (len(counts) > len(DISTINCT))
    named = sorted((value for value, _ in counts.most_common(fitting)), key=lambda value: (len(str(value)), str(value)))
    names = [*map(str, named), *[f"{len(counts) - fitting:,} others"] * (len(counts) > fitting)]
    places = dict.fromkeys(counts, fitting) | {value: place for place, value in enumerate(named)}
    return np.array([places.get(value, np.nan) for value in values], float), Categories(names, meaning)
