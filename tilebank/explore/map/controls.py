"""The side bar's choice of what is mapped."""

from collections.abc import Awaitable, Callable

from nicegui import ui

from tilebank.explore.map.plans import Plans
from tilebank.search.options import POINTS, ProjectOptions

SIZES = (5_000, 20_000, POINTS, 100_000)
MENU = "outlined dense options-dense"


def draw_controls(plans: Plans, options: ProjectOptions, change: Callable[..., Awaitable[None]]) -> None:
    """`change` gets what has changed, by its name in the address."""
    per = ui.toggle({"tile": "Tiles", "slide": "Slides"}, value=options.per).props("no-caps unelevated spread")
    per.classes("map-per").on_value_change(lambda: change(per=per.value))

    models = plans.models()
    own = next((each for each in models if each in [(options.model, options.tiling), (options.model, None)]), None)
    models += [] if own else [(str(options.model), options.tiling)]  # such as a concatenation
    names = {number: ", ".join(filter(None, each)) for number, each in enumerate(models)}
    model = ui.select(names, label="Model", value=models.index(own or models[-1])).props(MENU)
    model.on_value_change(lambda: change(**dict(zip(("model", "tiling"), models[model.value], strict=True))))

    with ui.element("div").classes("map-pair"):
        chosen = str(options.cohort or "")
        cohorts = {"": "All"} | {name: name for name in (*sorted(plans.snapshot.origins), chosen) if name}
        cohort = ui.select(cohorts, label="Cohort", value=chosen).props(MENU)
        cohort.on_value_change(lambda: change(cohort=cohort.value))
        sizes = {size: f"{size:,}" for size in sorted({*SIZES, options.size})}
        size = ui.select(sizes, label="At most", value=options.size).props(MENU)
        size.on_value_change(lambda: change(size=size.value))

    where = ui.input("Condition, in SQL", placeholder="age > 60", value=options.where or "").classes("map-where")
    where.props("outlined dense autogrow spellcheck=false")
    where.on("keydown.enter.prevent", lambda: change(where=where.value.strip()), args=[])
    with where.add_slot("append"):
        apply = ui.button(icon="arrow_forward", on_click=lambda: change(where=where.value.strip()))
        apply.props('flat round dense size=sm aria-label="Apply the condition"')
