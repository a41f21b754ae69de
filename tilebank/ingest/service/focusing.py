"""A slide encoder that chooses a few tiles by its first model, so that its second has to encode only those."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import xxhash

from tilebank.errors import MissingDataError
from tilebank.ingest.encoding.tile_choice import TilingTarget
from tilebank.ingest.service.grid_planning import Chooser, GridPlanner
from tilebank.ingest.service.planning import IngestPlanner
from tilebank.ingest.tiles.cutting import Positions
from tilebank.ingest.writer import Stored
from tilebank.models.encoder import Encoder, SlideEncoder
from tilebank.models.slide.runner import SlideRunner
from tilebank.models.tile.runner import Runner
from tilebank.store import tilings
from tilebank.store.records import Grid, TilingRule, Vectors
from tilebank.store.snapshot import Snapshot


@dataclass(frozen=True)
class Focus:
    """The models that an ingest runs only on the tiles that `reader` chooses among those of `target`."""

    reader: SlideEncoder
    target: TilingTarget

    def planner(
        self, snapshot: Snapshot, main: IngestPlanner, runner: SlideRunner, slide_ids: Sequence[str]
    ) -> GridPlanner:
        """Plans the chosen tiles of these slides, but for those that have the second model on all their tiles."""
        first, second = self.reader.reads
        source = self.target.name
        held = Stored(snapshot, main.cohort).vectors(slide_id=slide_ids, tiling=source, model=[first, second])
        inputs = {name: models[first] for (name, _), models in held.items() if models.keys() == {first}}

        def choose(grids: Sequence[Grid]) -> dict[str, Positions]:
            chosen = {}
            for name in (grid.slide_id for grid in grids if grid.slide_id in inputs):
                with suppress(MissingDataError):  # the planner fails that slide
                    chosen[name] = chosen_tiles(snapshot, runner, inputs[name])
            return chosen

        tiling = chosen_tiling(snapshot.get(TilingRule, source) or self.target.record, runner)
        return GridPlanner(
            main.cohort,
            [replace(self.target, guide=None, stored_as=tiling)],
            main.readers,
            main.table,
            mpp=None,
            replace=main.replace,
            overrule=False,
            source=source,
            slide_ids=list(inputs),
            chooser=Chooser(tiling, choose),
            slide_models=(),
        )


def set_apart(
    targets: Sequence[TilingTarget],
    runner: Runner,
    encoders: Sequence[Encoder],
    readers: Sequence[SlideEncoder],
    tiling_of: Mapping[str, str | None],
) -> tuple[list[TilingTarget], list[Focus]]:
    """The targets without the models that only a choosing slide encoder reads there, and a focus for each of those."""
    targets, focuses = list(targets), []
    for reader in (reader for reader in readers if reader.chooses_tiles):
        tiling = tiling_of[reader.name]
        outputs = (runner.names(encoder) or [encoder.name] for encoder in encoders)
        models = next((names for names in outputs if reader.reads[1] in names), [])
        others = (other for other in readers if other is not reader and tiling_of[other.name] in (tiling, None))
        if not models or {reader.reads[0], *(name for other in others for name in other.reads)} & set(models):
            continue
        for number, target in enumerate(targets):
            if target.name == tiling and reader.reads[1] in target.models:
                focuses.append(Focus(reader, replace(target, models=tuple(models))))
                targets[number] = replace(target, models=tuple(m for m in target.models if m not in models))
    return [target for target in targets if target.models], focuses


def chosen_tiling(parent: TilingRule, runner: SlideRunner) -> TilingRule:
    """The tiling of the tiles that a slide encoder chooses. Other weights or inputs would choose others."""
    recipe = runner.outputs[0].recipe
    digest = xxhash.xxh3_64_hexdigest(json.dumps([recipe["weights"], recipe["tiles"][0]], sort_keys=True).encode())
    return tilings.chosen_from(parent, f"{runner.encoder.loader}-{digest[:8]}", chosen_by=runner.encoder.loader)


def chosen_tiles(snapshot: Snapshot, runner: SlideRunner, first: Vectors) -> Positions:
    """Where the tiles lie that a slide encoder chooses by these vectors."""
    grid = snapshot.get(Grid, *first.key[:3], first.grid)
    if grid is None:
        raise MissingDataError(f"Slide {first.slide_id} has lost its positions. Run `tilebank verify`.")
    return snapshot.read(grid)[runner.choose(snapshot.read(first))]
