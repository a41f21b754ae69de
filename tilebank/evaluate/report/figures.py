"""The report's charts. They are drawn and saved inside `styled`."""

import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import cycle
from typing import Any

import numpy as np
import polars as pl
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.report.results import Predictions
from tilebank.evaluate.statistics import p_equals

STYLE: Any = {
    **{"font.size": 9, "axes.titlesize": 9.5, "legend.fontsize": 9, "legend.frameon": False},
    **{"axes.spines.top": False, "axes.spines.right": False, "grid.color": "#e4e4e8", "axes.axisbelow": True},
    **{"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "tilebank", "text.usetex": False},
}
DARKER = ["#6a3d9a", "#8c510a", "#e7298a", "#66a61e", "#1b2a6b", "#00a5a8", "#a50f15", "#808000", "#9e86e0"]
DARKER += ["#1b5e20", "#f4876b", "#52525a", "#b000b5", "#b59a6a", "#4466ff", "#7fc6a4", "#7a1f52"]
CLASS_COLOURS = colormaps["tab20b"]([number * 4 % 20 + number // 5 for number in range(20)])  # no model has these
WIDTH = 7  # inches that a chart's panels may take, so that its text can be read on a tablet and on paper
# The first six stay apart for colour-blind readers.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", *DARKER]
MARKERS = "oDs^vP"
ROC_STEPS = np.linspace(0, 1, 201)
MIN_SPAN = 0.05  # of an axis or a colour scale of scores, so that a tie does not look like a lead
Scatter = tuple[dict[str, Any], pl.DataFrame]  # a correlation's row, and its points' `model`, `x` and `score`
_models: ContextVar[Sequence[str]] = ContextVar("models", default=())


@contextmanager
def styled(models: Sequence[str]) -> Iterator[None]:
    """Give the figures that are drawn and saved inside one look, and each of the models one colour."""
    token = _models.set(models)
    try:
        with rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the browser draws the text
            yield
    finally:
        _models.reset(token)


def mark(model: str) -> dict[str, Any]:
    """A model's `color` and `marker`, which are the same in every figure."""
    models, model = (
        _models.get(),
        model if model in _models.get() else model.partition(" / ")[0],
    )  # "chief / its source"
    return _style(models.index(model) if model in models else len(models))


def short(text: str, width: int = 46) -> str:
    """Put a text on one line, and cut its middle out if it is longer than `width`."""
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - width // 2 :]}"


def _panels(number: int, across: int, width: float, height: float, **shared: Any) -> tuple[Figure, list[Any]]:
    columns, rows = min(number, across), -(-number // across)
    figure = Figure((width * columns, height * rows))
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in axes[number:]:
        spare.remove()
    return figure, axes[:number]


def _style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def _shape(series: int, colour: Any) -> dict[str, Any]:
    """The mark of a series. Colours tell models apart, so series differ in shape and filling."""
    return {"color": colour, "marker": MARKERS[series % len(MARKERS)], "mfc": "none" if series % 2 else colour}


def dots(frame: pl.DataFrame, axis: str, rows: Sequence[str]) -> Figure:
    """Draw a dot plot with a row for each model.

    `frame` has a `model`, a `value`, a `panel`, and optionally a `series`, an interval from `low` to `high`, and a
    `row` in place of the model's.
    """
    panels = frame.partition_by("panel")
    place = {name: number for number, name in enumerate(rows)}
    series = list(frame["series"].unique(maintain_order=True)) if "series" in frame else [""]
    across = len(panels) if len(panels) <= 4 else 3
    down, inner, gap = (
        -(-len(panels) // across),
        0.46 + 0.23 * len(rows),
        1.0,
    )  # inches; a gap holds an axis and a title
    spacing = {"hspace": gap / inner, "wspace": 0.15, "top": 1, "bottom": 0}
    height = inner + gap * (down - 1) / down
    figure, all_axes = _panels(len(panels), across, min(4.5, WIDTH / across), height, sharey=True, gridspec_kw=spacing)
    for axes, panel in zip(all_axes, panels, strict=True):
        for number, name in enumerate(series):
            own = (panel.filter(series=name) if name else panel).drop_nulls("value")
            x, y = own["value"].to_numpy(), [place[row] for row in own["row" if "row" in own else "model"]]
            colours = [mark(model)["color"] for model in own["model"]]
            if "low" in own and len(own):
                axes.hlines(y, own["low"].to_numpy(), own["high"].to_numpy(), colours, lw=1.2)
            for value, row, colour in zip(x, y, colours, strict=True):
                axes.plot(value, row, ms=5, **_shape(number, colour))
            if len(series) == 1:
                for value, row in zip(x, y, strict=True):
                    style: Any = {"textcoords": "offset points", "ha": "center", "size": 8.5, "in_layout": False}
                    axes.annotate(f"{value:.3f}", (value, row), (0, 4.5), **style)
        title = textwrap.fill(short(panel["panel"][0]), 80 // across)
        axes.set(title=title, xlabel=axis, ylim=(len(rows) - 0.5, -0.9))
        axes.set_yticks(range(len(rows)), map(short, rows))
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.margins(x=0.1 + 0.05 * across)
        low, high = axes.get_xlim()
        axes.set_xlim(min(low, (low + high - MIN_SPAN) / 2), max(high, (low + high + MIN_SPAN) / 2))
        axes.grid()
    if len(series) > 1:
        keys = [Line2D([], [], ls="", ms=5, **_shape(number, "#52525a")) for number in range(len(series))]
        all_axes[-1].legend(keys, map(short, series), loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def grid(values: Any, rows: Sequence[str], columns: Sequence[str], text: Callable[[float], str], shade: Any) -> Figure:
    """A table of numbers, tinted by `shade` from 0 to 1."""
    letters = max((len(text(value)) for value in values[np.isfinite(values)]), default=1)
    figure = Figure(
        (max((0.09 + 0.068 * max(letters, 2)) * len(columns), 0.5 * min(len(columns), 5)), 0.25 * len(rows))
    )
    axes = figure.add_axes((0, 0, 1, 1))
    axes.pcolormesh(np.ma.masked_invalid(shade), cmap="Blues", vmin=0, vmax=1.15, edgecolors="white", linewidth=0.5)
    for row, column in np.argwhere(np.isfinite(values)):
        colour = "white" if shade[row, column] > 0.7 else "black"
        style: Any = {"color": colour, "ha": "center", "va": "center_baseline"}
        axes.text(column + 0.5, row + 0.5, text(values[row, column]), size=8.5, in_layout=False, **style)
    slant: Any = {"rotation": 90} if len(columns) > 8 else {"rotation": 45, "ha": "left", "rotation_mode": "anchor"}
    axes.set_xticks(np.arange(len(columns)) + 0.5, map(short, columns), **slant)
    axes.set_yticks(np.arange(len(rows)) + 0.5, map(short, rows))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.set(frame_on=False, ylim=(len(rows), 0))
    return figure


def roc(positive: NDArray, scores: NDArray) -> tuple[NDArray, NDArray]:
    """The shares of false and of true positives at each threshold. Importing scikit-learn's takes half a second."""
    _, steps = np.unique(-scores, return_inverse=True)
    false, true = (np.r_[0, np.bincount(steps, own).cumsum()] / own.sum() for own in (~positive, positive))
    return false, true


def fit(models: dict[str, Predictions]) -> Figure:
    """ROC curves of each model, or of the first model's classes. For a number, the prediction against the truth."""
    name, first = next(iter(models.items()))
    objective = first.objective
    figure = Figure((2.9, 2.9))
    axes = figure.add_axes((0, 0, 1, 1))
    if not isinstance(objective, Classes):
        axes.scatter(first.truth, first.mean[:, 0], 10, mark(name)["color"], alpha=0.6)
        axes.set(xlabel="Measured", ylabel="Predicted", title=short(name))
        return figure
    curves = {label: (first, number) for number, label in enumerate(objective.names)}
    binary = len(curves) == 2
    if binary:
        curves = {model: (each, objective.positive) for model, each in models.items()}
    lines = {}
    colours = [mark(model)["color"] for model in curves] if binary else cycle(CLASS_COLOURS)
    for colour, (label, (each, number)) in zip(colours, curves.items(), strict=False):
        if folds := [roc(y == number, p[:, number]) for y, p in each.by_fold() if 0 < (y == number).mean() < 1]:
            mean = np.mean([np.interp(ROC_STEPS, *fold) for fold in folds], 0)  # its area is the folds' mean AUROC
            [lines[short(label, 30)]] = axes.plot([0, *ROC_STEPS], [0, *mean], color=colour, lw=1.4)
    axes.plot([0, 1], [0, 1], ":", color="#888888", lw=1)
    classes = objective.names[objective.positive], objective.names[1 - objective.positive]
    title = " against ".join(classes) if binary else f"{name}: each class against the rest"
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", title=short(title), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    outside = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    axes.legend(lines.values(), lines, **(outside if len(lines) > 6 else {"loc": "lower right"}))
    return figure


def curves(frame: pl.DataFrame, models: Sequence[str], sizes: Sequence[str], axis: str, unit: str) -> Figure:
    """Each model's mean `score` by `size`, and under it the spread over the tasks."""
    figure = Figure((min(2.3 * len(sizes), WIDTH - 0.5), 4 + 0.25 * len(models)))
    layout = figure.add_gridspec(2, len(sizes), height_ratios=[3.2, 0.25 * len(models) + 0.3], hspace=0.35)
    axes = figure.add_subplot(layout[0, :])
    scores = {key: part["score"].to_numpy() for key, part in frame.partition_by("model", "size", as_dict=True).items()}
    for number, model in enumerate(models):
        means = [scores[model, size].mean() for size in sizes]
        axes.plot(means, lw=2 if number < 6 else 0.8, ms=5 if number < 6 else 3, zorder=99 - number, **mark(model))
    axes.set(xticks=range(len(sizes)), xticklabels=sizes, xlabel=unit, ylabel=axis)
    axes.legend(axes.lines, map(short, models), loc="upper left", bbox_to_anchor=(1, 1))
    if frame["task"].n_unique() < 5:  # too few to show a spread
        return figure
    spread = None
    for column, size in enumerate(sizes):
        spread = figure.add_subplot(layout[1, column], sharex=spread, title=size, xlabel=f"{axis}\nof each task")
        values = [scores[model, size] for model in models]
        violins: Any = spread.violinplot(values, orientation="horizontal", widths=0.9, showextrema=False, points=40)
        for violin, model in zip(violins["bodies"], models, strict=True):
            violin.set(facecolor=mark(model)["color"], alpha=0.45)
        spread.xaxis.set_major_locator(MaxNLocator(3))
        box: Any = {"orientation": "horizontal", "widths": 0.25, "showcaps": False, "showfliers": False}
        spread.boxplot(values, manage_ticks=False, medianprops={"color": "black"}, **box)
        spread.set(ylim=(len(models) + 0.6, 0.4), yticks=[])
        if not column:
            spread.set_yticks(range(1, len(models) + 1), map(short, models))
    return figure


def scatters(panels: Sequence[Scatter], axis: str) -> Figure:
    """Draw a scatter plot for each correlation."""
    figure, all_axes = _panels(len(panels), 3, 2.7, 2.6, gridspec_kw={"hspace": 0.7, "wspace": 0.35})
    marks = {}
    for axes, (row, frame) in zip(all_axes, panels, strict=True):
        for model, x, score in frame["model", "x", "score"].rows():
            [marks[model]] = axes.plot(x, score, ls="", ms=6, **mark(model))
        test = "" if np.isnan(row["r"]) else f", r = {row['r']:.2f}, {p_equals(row['p'])}"
        axes.set(title=f"{short(row['tasks'], 30)}\nn = {len(frame)}{test}", xlabel=row["against"])
        if not row["against"].startswith("share"):
            axes.set(xscale="log")
            wide = frame["x"].to_numpy().max() > 30 * frame["x"].to_numpy().min()
            axes.xaxis.set(major_locator=LogLocator(subs=[1] if wide else [1, 2, 5]), minor_locator=NullLocator())
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    for axes in all_axes[::3]:
        axes.set_ylabel(axis)
    all_axes[:3][-1].legend(marks.values(), map(short, marks), loc="upper left", bbox_to_anchor=(1.05, 1))
    return figure
