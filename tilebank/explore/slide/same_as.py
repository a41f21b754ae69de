"""The command and the Python that give what the slide's page shows."""

from typing import Any

from tilebank.explore.slide.overlays import Choice
from tilebank.search.options import SimilarOptions
from tilebank.store.records import Slide

Code = tuple[list[str], str]


def search(store: str, query: SimilarOptions) -> Code:
    names = "model", "tiling", "slide", "slide_cohort", "at", "k"
    return _call("similar", [store], {name: getattr(query, name) for name in names})


def heatmap(store: str, slide: Slide, choice: Choice) -> Code:
    """Outlines are drawn as the tile column that they fill."""
    options = {"slide": slide.slide_id, "cohort": slide.cohort}
    if not choice.run:
        return _call("heatmap", [store], options | {"column": choice.name, "out": "maps"})
    if choice.run.is_own:
        options["aggregator"] = choice.run.method
    return _call("heatmap", [str(choice.run.path), store], options | {"out": "maps"})


def labels(store: str, slide: Slide) -> Code:
    cohort, slide_id = (text.replace("'", "''") for text in slide.key)
    query = "select * from slides join patients using (cohort, patient_id)"
    query += f" where cohort = '{cohort}' and slide_id = '{slide_id}'"
    return ["sql", store, query], f"store.sql({query!r})"


def _call(command: str, arguments: list[str], options: dict[str, Any]) -> Code:
    """The last of the `arguments` is the store."""
    words = [command, *arguments]
    for name, value in options.items():
        text = ",".join(f"{number:.10g}" for number in value) if isinstance(value, tuple) else str(value)
        words += ["-k" if name == "k" else f"--{name.replace('_', '-')}", text]
    given = [*map(repr, arguments[:-1]), *(f"{name}={value!r}" for name, value in options.items())]
    return words, f"store.{command}({', '.join(given)})"
