"""The legend of a scale, in the colours of the pictures."""

import numpy as np
from matplotlib.colors import to_hex
from nicegui import ui

from tilebank.evaluate.heatmaps.scales import Categories, Numbers, Scale

STOPS = 33


def legend(scale: Scale) -> None:
    with ui.element("div").classes("legend"):
        if isinstance(scale, Categories):
            _swatches(scale)
        else:
            _colour_bar(scale)


def colours_of(scale: Scale, values: np.ndarray) -> list[str]:
    return [to_hex(colour / 255) for colour in scale.rgb(values)]


def _swatches(scale: Categories) -> None:
    with ui.element("ul"):
        for name, colour in zip(scale.names, colours_of(scale, np.arange(len(scale.names))), strict=True):
            with ui.element("li").style(f"--colour: {colour}"):
                ui.label(name)


def _colour_bar(scale: Numbers) -> None:
    stops = ", ".join(colours_of(scale, scale.norm.inverse(np.linspace(0, 1, STOPS))))
    ui.element("div").classes("colour-bar").style(f"background: linear-gradient(to right, {stops})")
    # The ticks are evenly spaced. The two at the ends have half a step of room.
    with ui.element("div").classes("ticks"):
        for text in scale.ticks.values():
            ui.label(text)
