"""The ingests that give new slides the tiles and the models of a run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from tilebank.errors import InputError, QueryError
from tilebank.evaluate.slide_files.encoders import RunEncoders
from tilebank.ingest.encoding.tile_choice import TileChoice
from tilebank.ingest.options import NATIVE
from tilebank.ingest.tiles.tissue import QUALITY
from tilebank.ingest.tiling import Tiling
from tilebank.models.catalogue import resolve_all
from tilebank.models.encoder import Encoder, EncoderRecord, SlideEncoder
from tilebank.query.engine.session import SqlEngine
from tilebank.store import tilings
from tilebank.store.records import TilingRule

OF_ANY_SLIDE = ("x", "y", *QUALITY, "mpp", "width", "height")  # what a slide's file tells by itself
THROUGH_A_STORE = "Put the slides into a store, prepare them as the run's were, and use `predict RUN STORE --cohort`."


def require_computable(condition: str) -> None:
    """Refuse a condition on tiles that needs more than the slide's file."""
    tiles = pl.DataFrame(schema=dict.fromkeys(OF_ANY_SLIDE, pl.Float64))
    try:
        SqlEngine({"tiles": tiles}).frame(f"select x from tiles where (\n{condition}\n)")
    except QueryError:
        raise InputError(
            f"The run reads only the tiles where {condition}, which a slide's file does not tell. {THROUGH_A_STORE}"
        ) from None


def ingests(models: Sequence[str], tiling: Mapping[str, Any], encoders: RunEncoders) -> list[dict[str, Any]]:
    """The options of each ingest, in order. Tiles that cannot be cut again are refused."""
    own = {model: tilings.by_model(tiling["name"]).get(model, tiling["name"]) for model in models}
    rule = TilingRule(tiling["name"], tiling["rule"])
    chosen: list[tuple[str, str, str]] = []  # each chosen tiling with its parent and condition, the narrowest first
    while parent := tilings.parent_of(rule):
        if not isinstance(condition := rule.rule.get("where"), str):
            raise InputError(f"The run reads tiles that {rule.rule.get('chosen_by')} chose. {THROUGH_A_STORE}")
        require_computable(condition)
        # A joint name has the rule of its narrowest tiling.
        narrowest = max(tilings.names_in(rule.tiling), key=lambda name: name.count("-where-"))
        chosen.append((narrowest, parent.tiling, condition))
        rule = parent
    whole = {model: _cut(name, rule.rule) for model, name in own.items() if name not in {step[0] for step in chosen}}
    makers = {model: _makers(model, encoders) for model in models}
    if chosen and (root := _cut(rule.tiling, rule.rule)) not in whole.values():  # only to lay the parent's grid
        whole["#"], makers["#"] = root, list(resolve_all("tile_colour=mean_rgb")[0])
    steps = [_whole(whole, makers)]
    if steps[0] is None:
        steps = [_whole({model: cut}, makers) for model, cut in whole.items()]
    for name, source, condition in reversed(chosen):
        records = [record for model in models if own[model] == name for record in makers[model]]
        steps.append({"models": records or ["tile_colour=mean_rgb"], "tiling": source, "where": condition})
    return [step for step in steps if step]


def _cut(name: str, rule: Mapping[str, Any]) -> Tiling:
    """The tiling of this name, which has the rule or is its twin."""
    pixels = re.search(r"um-(\d{1,4})px", name)
    cut = pixels and Tiling.from_rule({**rule, "tile_px": int(pixels[1])})
    if not cut or cut.name != name:
        raise InputError(f"tilebank did not cut the run's tiles ({name}) from whole slides. {THROUGH_A_STORE}")
    if cut.outlines:
        raise InputError(f"The run's tiles lie within outlines ({name}), which no slide holds. {THROUGH_A_STORE}")
    return cut


def _makers(model: str, encoders: RunEncoders) -> list[EncoderRecord]:
    """A model's encoder, after those that it reads."""
    record = encoders.by_model[model]
    reads = record.reads if isinstance(record, SlideEncoder) else ()
    return [*(each for name in reads for each in _makers(name, encoders)), record]


def _whole(wanted: Mapping[str, Tiling], makers: Mapping[str, list[EncoderRecord]]) -> dict[str, Any] | None:
    """The options of one ingest that gives each model its tiling, if there are any."""
    records = list({record.name: record for model in wanted for record in makers[model]}.values())
    tile = [record for record in records if isinstance(record, Encoder)]
    slide = [record for record in records if isinstance(record, SlideEncoder)]
    for options in _plainest_first(next(iter(wanted.values()))):
        chosen = TileChoice.of(**options).choose(tile, slide)
        if all(chosen[makers[model][-1].name] == [cut] for model, cut in wanted.items()):
            return {"models": records, **options}
    return None


def _plainest_first(cut: Tiling) -> Iterator[dict[str, Any]]:
    """The ways to ask for a tiling. They differ in the pixels by which tissue is told, so the usual one comes first."""
    usual = Tiling().rule
    rest = {term: value for term, value in cut.rule.items() if value != usual[term] and not term.startswith("tile_")}
    yield rest
    yield rest | {"tile_um": NATIVE}
    yield rest | {"tile_um": cut.tile_um}
    yield rest | {"tile_um": cut.tile_um, "tile_px": cut.tile_px}
