"""Runs slide encoders from stored tile vectors. No slide is read."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import xxhash

from tilebank.errors import EncoderError, MissingDataError, SlideError, count
from tilebank.ingest.encoding.repeating import not_repeated, repeats
from tilebank.ingest.service.focusing import chosen_tiles, chosen_tiling
from tilebank.ingest.service.results import FAILED, SlideResult
from tilebank.ingest.writer import Stored, Writer
from tilebank.models.encoder import Output, SlideEncoder
from tilebank.models.slide.runner import Input, SlideRunner, require_inputs
from tilebank.models.tile.runner import Encoded
from tilebank.output.progress import log, progress
from tilebank.store.bank import Bank
from tilebank.store.records import Event, Grid, Model, Outcome, Reference, Slide, TilingRule, Vectors
from tilebank.store.references import reference_of, require_repeated
from tilebank.store.snapshot import Snapshot
from tilebank.store.tilings import rows_at
from tilebank.store.write.draft import Draft, require_same
from tilebank.store.write.entries import Embedding, Entry, positions_id

POSITIONAL = ("longnet", "titan")
Place = tuple[str, str]  # a slide's id, and a tiling


def check_inputs(snapshot: Snapshot, encoders: Sequence[SlideEncoder], planned: Mapping[str, Output]) -> None:
    """Refuse a slide encoder whose tile vectors are neither stored nor about to be, or come from another encoder."""
    for encoder in encoders:
        require_inputs(encoder, stored_inputs(snapshot) | {name: (o.dim, o.recipe) for name, o in planned.items()})


def encode_slides(
    bank: Bank,
    encoders: Sequence[SlideEncoder],
    *,
    cohort: str,
    tiling: str | None = None,
    slide_ids: Collection[str] | None = None,
    device: str | None = None,
) -> dict[str, str]:
    """Store what these slides lack, under one tiling or any that has the tile vectors. Returns failures by slide."""
    failures: dict[Place, str] = {}
    keys: dict[str, Any] = {"cohort": cohort} | ({} if slide_ids is None else {"slide_id": slide_ids})
    for encoder in encoders:
        snapshot = bank.refresh()
        slides = snapshot.find(Slide, **keys)
        if not slides and slide_ids is None:
            raise EncoderError(f"Cohort {cohort} has no slides for {encoder.name} to encode. Ingest them first.")
        if slides:
            failures |= _encode(bank, SlideRunner(encoder, stored_inputs(snapshot), device), slides, keys, tiling)
    if tiling:
        keys["tiling"] = tiling
    bank.commit(partial(_note_failures, [encoder.name for encoder in encoders], keys, failures), "encode slides")
    return {slide_id: cause for (slide_id, _), cause in failures.items()}


def _note_failures(
    names: list[str], keys: dict[str, Any], failures: dict[Place, str], snapshot: Snapshot
) -> list[Event]:
    """The events that record failures for `status`.

    They replace these encoders' earlier failures, and leave any other cause standing.
    """
    earlier = [o for o in snapshot.find(Outcome, **keys) if set(names) & set(o.details.get("models", ()))]
    draft = Draft(snapshot, {*(outcome.slide_id for outcome in earlier), *(slide_id for slide_id, _ in failures)})
    draft.delete(*(outcome for outcome in earlier if set(outcome.details["models"]) <= set(names)))
    grids = snapshot.find(Grid, cohort=keys["cohort"], slide_id={slide_id for slide_id, _ in failures})
    tiled = {(grid.slide_id, grid.tiling) for grid in grids}
    for (slide_id, tiling), cause in failures.items():
        slide = draft.get(Slide, keys["cohort"], slide_id)
        # Under a tiling that the slide lacks, a typo perhaps, no later run would clear the failure.
        if slide and (slide_id, tiling) in tiled and not draft.get(Outcome, *slide.key, tiling):
            draft.put(SlideResult(slide, FAILED, cause=cause, details={"models": names}, tiling=tiling).outcome())
    return draft.events()


def stored_inputs(snapshot: Snapshot) -> dict[str, Input]:
    return {name: (model.dim, model.recipe) for name, model in snapshot.models.items()}


def _encode(
    bank: Bank, runner: SlideRunner, slides: list[Slide], keys: dict[str, Any], tiling: str | None
) -> dict[Place, str]:
    """Run one slide encoder on the slides that lack its vectors. Returns the failures."""
    snapshot = bank.snapshot
    encoder = runner.encoder
    names = [output.name for output in runner.outputs]
    for output in runner.outputs:
        if held := snapshot.models.get(output.name):
            require_same(held, Model(output.name, output.dim, "float16", output.recipe))
    wanted = {name: value for name, value in keys.items() if name != "cohort"} | ({"tiling": tiling} if tiling else {})
    stored = Stored(snapshot, keys["cohort"]).vectors(**wanted, model=[*encoder.reads, *names])
    rules = {rule.tiling: rule for rule in snapshot.find(TilingRule)}
    if encoder.chooses_tiles:
        first, second = encoder.reads
        chosen = {name: chosen_tiling(rule, runner).tiling for name, rule in rules.items()}
        few = Stored(snapshot, keys["cohort"]).vectors(**wanted | {"tiling": [*chosen.values()]}, model=second)
        for (slide_id, name), models in stored.items():
            stored[slide_id, name] = (few[slide_id, chosen[name]] if first in models else {}) | models
    ready = {place: models for place, models in stored.items() if models.keys() >= set(encoder.reads)}
    # Only ids, so that replacing its vectors can never replace a slide that was stored anew meanwhile.
    by_id = {s.slide_id: Slide(s.cohort, s.slide_id, s.patient_id, s.patient_guessed) for s in slides}
    under = f" under the tiling {tiling}" if tiling else ""
    lacking = f"{encoder.name} needs its {'+'.join(encoder.reads)} vectors{under}. Ingest those first."
    unready = snapshot.find(Grid, cohort=keys["cohort"], slide_id=by_id.keys() - {slide_id for slide_id, _ in ready})
    failures = {(grid.slide_id, tiling or grid.tiling): lacking for grid in unready}
    todo = {place: models for place, models in sorted(ready.items()) if not _is_done(models, names, encoder.reads)}
    grids = {grid.key: grid for grid in snapshot.find(Grid, **keys)} if todo else {}
    if todo:
        _require_repeatable(snapshot, runner)
    sizes: list[tuple[float | None, int | None]] = []  # of the encoded slides' tiles, in µm and in pixels
    with Writer[Grid](bank, f"encode slides with {encoder.name}", publishes=False) as writer:
        for (slide_id, name), models in progress(todo.items(), unit="slide", desc=encoder.name):
            inputs = [models[model] for model in encoder.reads]
            grid = grids[*inputs[0].key[:3], inputs[0].grid]
            try:
                entries = list(_entries(snapshot, runner, by_id[slide_id], rules[name], grid, inputs))
            except (SlideError, MissingDataError) as error:
                failures[slide_id, name] = str(error)
            else:
                writer.add(by_id[slide_id], entries, grid, "replace")
        for written in writer.wait():
            if written.error:
                failures[written.slide.slide_id, written.tag.tiling] = str(written.error)
            else:
                sizes.append((written.tag.tile_um, rules[written.tag.tiling].rule.get("tile_px")))
    if sizes:
        log.info(f"{encoder.name}: encoded {count(len(sizes), 'slide')} from stored tiles.")
    if encoder.tile_um and (others := {um for um, _ in sizes if um and um != encoder.tile_um}):
        log.info(f"{encoder.name} was trained on tiles of {encoder.tile_um:g} µm; these cover {min(others):g} µm.")
    elif encoder.tile_px and (fewer := {px for _, px in sizes if px and px < encoder.tile_px}):
        log.info(f"{encoder.name} was trained on tiles of {encoder.tile_px} px; these have {min(fewer)} px.")
    return failures


def _require_repeatable(snapshot: Snapshot, runner: SlideRunner) -> None:
    """Check a stored slide encoder by its drawn bag or, if it has none, by the smallest slide that it has encoded."""
    name = runner.outputs[0].name
    reads = runner.encoder.reads
    if name not in snapshot.models or not (given := reference_of(name, runner.references[0])):
        return
    if held := snapshot.get(Reference, name):
        require_repeated(held, given)
        return
    stored: dict[tuple[str, ...], dict[str, Vectors]] = defaultdict(dict)
    for record in snapshot.find(Vectors, model=[*reads, name]):
        stored[record.key[:3]][record.model] = record
    done = [models for models in stored.values() if models.keys() >= {*reads} and _is_done(models, [name], reads)]
    if models := min(done, key=lambda models: models[reads[0]].rows, default=None):
        inputs = [models[model] for model in reads]
        with suppress(SlideError, MissingDataError):
            grid = cast(Grid, snapshot.get(Grid, *inputs[0].key[:3], inputs[0].grid))
            stored_vector = snapshot.read(models[name])
            again = _run(snapshot, runner, grid, inputs)[0].vectors
            if not repeats(stored_vector, again, models[name]):
                raise not_repeated(name, grid.slide_id, stored_vector, again)


def _run(snapshot: Snapshot, runner: SlideRunner, grid: Grid, inputs: list[Vectors]) -> list[Encoded]:
    parts, xy = [snapshot.read(record) for record in inputs], snapshot.read(grid)
    if inputs[0].tiling != inputs[-1].tiling:  # the second model has only the chosen tiles
        chosen = chosen_tiles(snapshot, runner, inputs[0])
        if positions_id(chosen) != inputs[-1].grid:
            raise SlideError(f"{runner.encoder.name} chooses other tiles now. Name {inputs[-1].model} as well.")
        parts[0], xy = parts[0][rows_at(xy, chosen)], chosen
    return runner.encode(np.hstack(parts), xy / (grid.tile_um or 1) + 1e-6)  # so that 2.9999999 is tile 3


def _is_done(models: Mapping[str, Vectors], names: Sequence[str], reads: Sequence[str]) -> bool:
    """Whether every output is stored, and was made from the tile vectors that the slide has now."""
    source = _source([models[name] for name in reads])
    return all(name in models and models[name].provenance.get("source") == source for name in names)


def _source(inputs: Sequence[Vectors]) -> str:
    """A hash of the tile vectors that a slide's vector is made from."""
    return xxhash.xxh3_64_hexdigest(" ".join(f"{record.grid} {record.content}" for record in inputs).encode())


def _entries(
    snapshot: Snapshot, runner: SlideRunner, slide: Slide, rule: TilingRule, grid: Grid, inputs: list[Vectors]
) -> Iterator[Entry]:
    encoder = runner.encoder
    placed = grid.layout == "tiles"
    if any(record.grid != grid.grid for record in inputs if record.tiling == grid.tiling):
        raise SlideError(f"Its {' and '.join(encoder.reads)} tiles lie at different places. Ingest them together.")
    if encoder.loader in POSITIONAL and not (placed and grid.tile_um):
        raise SlideError(f"{encoder.name} needs the tiles' positions and size. Store the vectors with both.")
    results = _run(snapshot, runner, grid, inputs)
    noted = {"tile_um": grid.tile_um, "recommended_tile_um": encoder.tile_um, "source": _source(inputs)}
    whole, *tiles = (
        Embedding(
            output.name,
            result.vectors,
            output.recipe,
            output.licence,
            result.provenance | noted,
            reference=reference_of(output.name, drawn),
        )
        for output, result, drawn in zip(runner.outputs, results, runner.references, strict=True)
    )
    yield Entry(slide, rule, [whole], layout="slide")
    if tiles and runner.has_latents:
        yield Entry(slide, rule, tiles)
    elif tiles:
        yield Entry(slide, rule, tiles, snapshot.read(grid) if placed else None, grid.tile_um, grid=grid.grid)
