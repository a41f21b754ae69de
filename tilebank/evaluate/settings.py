"""From a user's aggregator and settings to a preset, and the candidates of a search. Nothing here imports torch."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from tilebank.errors import UsageError
from tilebank.evaluate import presets
from tilebank.evaluate.presets import Preset
from tilebank.models.architecture import HEADS, Architecture

MAX_CANDIDATES = 256
OF_THE_NETWORK = ("dropout", "width", "attention_width")
# The built-in networks that lack one of those.
LACKING = {"mean": OF_THE_NETWORK, "transformer": ("attention_width",), "transmil": ("attention_width",)}


def preset_for(name: str, aggregator: str | type | None) -> Preset:
    """The preset of this name for a built-in aggregator, or for a user's own class, which is imported."""
    if aggregator is None or aggregator in presets.DEFAULTS:
        return presets.preset(name, aggregator)
    from tilebank.models import own_classes

    own_class = own_classes.load(aggregator)
    shape = Architecture(own_classes.name_of(aggregator), code=own_classes.code_hash(own_class), own_class=own_class)
    return replace(presets.OWN if name == "default" else presets.preset(name), architecture=shape)


def with_values(preset: Preset, values: Mapping[str, Any]) -> Preset:
    """The preset with these settings. Those that have several values become its search."""
    listed = {name: tuple(dict.fromkeys(v)) if isinstance(v, tuple) else (v,) for name, v in values.items()}
    search = tuple((name, several) for name, several in listed.items() if len(several) > 1)
    if (number := prod(len(several) for _, several in search)) > MAX_CANDIDATES:
        raise UsageError(f"A search trains every combination, at most {MAX_CANDIDATES}. These are {number:,}.")
    if preset.fixed_tiles and "bag_size" in dict(search):
        raise UsageError("This preset scores the tiles that it trains on, so --bag-size takes one value.")
    for name in listed.keys() & OF_THE_NETWORK:
        _require_taken(preset.architecture, name, listed[name])
    return replace(changed(preset, {name: several[0] for name, several in listed.items()}), search=search)


def _require_taken(shape: Architecture, name: str, values: tuple[float, ...]) -> None:
    flag = f"--{name.replace('_', '-')}"
    if shape.own_class and name not in inspect.signature(shape.own_class).parameters:
        raise UsageError(f"{shape.kind} has no keyword `{name}` in its __init__. Add it, or leave out {flag}.")
    if name in LACKING.get(shape.kind, ()):
        raise UsageError(f"The aggregator {shape.kind} has no {flag}. Leave it out.")
    if name == "width" and shape.kind in ("transformer", "transmil") and any(width % HEADS for width in values):
        raise UsageError(f"The {shape.kind} has {HEADS} heads, so --width must be a multiple of {HEADS}.")


def candidates(preset: Preset) -> list[dict[str, float]]:
    """Every combination of a search's values."""
    search = dict(preset.search)
    return [dict(zip(search, values, strict=True)) for values in product(*search.values())]


def changed(preset: Preset, settings: Mapping[str, Any]) -> Preset:
    """The preset with one value for each of these settings, and no search."""
    shape, own = preset.architecture, {name: settings[name] for name in OF_THE_NETWORK if name in settings}
    if shape.code:
        shape = replace(shape, arguments=tuple((dict(shape.arguments) | own).items()))
    else:
        shape = replace(shape, **own)
    others = {name: value for name, value in settings.items() if name not in own}
    return replace(preset, architecture=shape, search=(), **others)
