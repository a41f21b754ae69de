"""The side bar's choice of what lies over the slide, with its legend and its opacity."""

from collections.abc import Callable, Sequence

from nicegui import ui

from tilebank.errors import TilebankError
from tilebank.explore.frame import View
from tilebank.explore.slide.legend import legend
from tilebank.explore.slide.overlays import Choice, Layer, Overlays, TileLayer
from tilebank.explore.slide.pictures import Backdrop
from tilebank.explore.slide.routes import Shown
from tilebank.explore.slide.viewer import Viewer
from tilebank.store.records import Slide

OPACITY = 0.6
ALL_GREY_FROM = 0.4  # the opacity at which the tissue has lost its pink, which would pass for a colour of the map
NOTHING = ""
TITLES = {"run": "Run {}", "outlines": "Outlines of {}", "column": "{}"}


class OverlayControls:
    """`changed` is called whenever another layer is shown."""

    def __init__(
        self, view: View, slide: Slide, backdrop: Backdrop, viewer: Viewer, changed: Callable[[], None]
    ) -> None:
        self._view, self._slide, self._backdrop, self._viewer, self._changed = view, slide, backdrop, viewer, changed
        self._choices: dict[str, Choice] = {}
        self._layers: Sequence[Layer] = ()
        self._guess: Layer | None = None
        self._shown: Shown | None = None
        self._turn, self._refusal = 0, ""
        opacity = view.number("opacity")
        self._menu = ui.select({NOTHING: "None"}, value=NOTHING, label="Overlay").props("outlined dense options-dense")
        self._part = ui.select([], label="Map", on_change=self._show).props("outlined dense options-dense")
        self._legend = ui.element("div").classes("explained")
        with ui.element("div").classes("opacity") as self._opacity_row:
            ui.label("Opacity").classes("soft")
            self._opacity = ui.slider(
                min=0, max=1, step=0.05, value=OPACITY if opacity is None else min(abs(opacity), 1)
            )
        self._opacity.props('dense aria-label="Opacity"').on_value_change(self._paint)
        self._opacity.on("change", lambda: view.remember(opacity=self._opacity.value))
        self._menu.on("update:model-value", lambda: self.choose(self._menu.value))
        self._part.set_visibility(False)
        self._opacity_row.set_visibility(False)

    @property
    def choice(self) -> Choice | None:
        return None if self._guess else self._choices.get(self._menu.value)

    @property
    def layer(self) -> Layer | None:
        return self._shown.layer if self._shown else None

    def offer(self, choices: Sequence[Choice]) -> None:
        self._choices = {choice.key: choice for choice in choices}
        titles = {choice.key: TITLES[choice.kind].format(choice.name) for choice in choices}
        self._menu.set_options({NOTHING: "None", **titles})

    async def choose(self, key: str, part: str | None = None) -> None:
        """Show an entry of the menu, or say in its legend's place why that cannot be."""
        self._turn = turn = self._turn + 1
        self._menu.value = key if key in self._choices else NOTHING
        self._view.remember(overlay=self._menu.value)
        self._guess, self._refusal = None, ""
        self._set_layers(())
        try:
            if key not in (NOTHING, *self._choices):
                raise TilebankError(f"This slide has no overlay {key.partition(':')[2]!r}. Choose one from the list.")
            layers = await self._view.work("Drawing the overlay", self._layers_of, key) if key else ()
        except TilebankError as error:
            if turn == self._turn:
                self._refusal = str(error)
                self._show()
        else:
            if turn == self._turn:  # or else a later choice has overtaken this one
                self._set_layers(layers, part)

    def show_guess(self, layer: Layer | None) -> None:
        """Put a layer in the place of the chosen one, until it is taken away or another is chosen."""
        self._guess = layer
        self._show()

    def _layers_of(self, key: str) -> Sequence[Layer]:
        return self._view.explorer.of_version(Overlays).layers(self._slide, self._choices[key])

    def _set_layers(self, layers: Sequence[Layer], part: str | None = None) -> None:
        self._layers, names = layers, [layer.name for layer in layers]
        self._part.set_options(names, value=part if part in names else next(iter(names), None))
        self._show()

    def _show(self) -> None:
        layer = self._guess or next((each for each in self._layers if each.name == self._part.value), None)
        if layer is not self.layer:
            self._shown = Shown(self._backdrop, layer) if layer else None
        several = len(self._layers) > 1 and not self._guess
        self._view.remember(map=self._part.value if several else None)
        self._part.set_visibility(several)
        self._opacity_row.set_visibility(bool(layer))
        with self._legend.clear():
            if layer:
                if self._guess:
                    ui.label(layer.name).classes("heading")
                legend(layer.scale)
                for text in (layer.scale.meaning, layer.caption):
                    if text not in ("", layer.name):
                        ui.label(text).classes("soft caption")
            elif self._refusal:
                ui.label(self._refusal).classes("note caption")
        self._paint()
        self._changed()

    def _paint(self) -> None:
        address = self._shown.served_by(self._view.explorer) if self._shown else None
        opacity = self._opacity.value
        if isinstance(self.layer, TileLayer):
            self._viewer.show_overlay(address, opacity, min(opacity / ALL_GREY_FROM, 1))
        else:  # thin lines hide nothing, and are hard to see when faint
            self._viewer.show_overlay(address, min(opacity / OPACITY, 1), 0)
