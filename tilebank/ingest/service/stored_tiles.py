"""What `ingest --tiling` asks for: which stored tiles, from which files, and under which tiling their vectors go."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import xxhash

from tilebank.errors import InputError, UsageError, count, listing
from tilebank.ingest.encoding.tile_choice import TileChoice, TilingTarget
from tilebank.ingest.options import SlideOptions
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.service.grid_planning import Chooser, GridPlanner
from tilebank.ingest.tables.slide_table import SlideTable
from tilebank.ingest.tiles.cutting import Positions
from tilebank.ingest.tiles.prefetch import ReaderPool
from tilebank.ingest.tiling import Tiling
from tilebank.models.encoder import Encoder, SlideEncoder
from tilebank.models.tile.runner import Runner
from tilebank.output.progress import log
from tilebank.query.engine.conditions import TileCondition, columns_in
from tilebank.store import tilings
from tilebank.store.bank import Bank
from tilebank.store.records import Grid, Slide, TilingRule, Vectors
from tilebank.store.snapshot import Snapshot

if TYPE_CHECKING:
    from tilebank.query.cohort import Cohorts
    from tilebank.query.labels.tile_filter import TileFilter

SETTLED_BY_THE_STORE = ("mpp", "slide_table", "watch", "within")


@dataclass(frozen=True)
class StoredTiles:
    """Some slides' tiles under a stored tiling: all of them, or those that `chooser` picks."""

    snapshot: Snapshot
    cohort: str
    source: TilingRule
    slide_ids: list[str]
    chooser: Chooser | None = None

    @classmethod
    def asked_for(cls, bank: Bank, options: SlideOptions) -> Self | None:
        """What the options select, or None if the slides are to be tiled anew."""
        if options.tiling is None:
            if options.where is not None:
                raise UsageError("--where chooses among stored tiles. Name their tiling with --tiling.")
            return None
        from tilebank.query.cohort import meeting, select

        if given := [*options.of_tiling, *(name for name in SETTLED_BY_THE_STORE if _is_given(getattr(options, name)))]:
            raise UsageError(
                f"--{given[0].replace('_', '-')} does not go with --tiling, which takes the slides as they are stored."
            )
        snapshot = bank.refresh()
        selected = select(snapshot, cast("Cohorts", options.cohort))
        if len(selected.catalog.cohorts) != 1:
            raise UsageError("Ingest one cohort at a time.")
        (cohort,) = selected.catalog.cohorts
        source = _source(snapshot, cohort, options.tiling)
        if options.where is not None:
            selected = meeting(selected, options.where)
        tiled = snapshot.table(Grid).filter(cohort=cohort, tiling=source.tiling)["slide_id"]
        if not (slide_ids := sorted(set(selected.ids["slide_id"]) & set(tiled))):
            raise InputError(f"No slide of the tiling {source.tiling} is selected. Check the condition.")
        chooser = _by_condition(snapshot, cohort, source, selected.tile_filter) if selected.tile_filter else None
        return cls(snapshot, cohort, source, slide_ids, chooser)

    @property
    def destination(self) -> TilingRule:
        return self.chooser.tiling if self.chooser else self.source

    def files(self, readers: ReaderPool, given: list[SlideFile] | None) -> list[SlideFile]:
        """The slides' files among those that are given, or else at their stored paths.

        A slide whose file is nowhere gets one without any `files`.
        """
        slides = self.snapshot.find(Slide, cohort=self.cohort, slide_id=self.slide_ids)
        if given is None:
            paths = [Path(slide.path) for slide in slides if slide.path and Path(slide.path).is_file()]
            found = {str(path): file for file in readers.find(paths) for path in file.files}
            return [
                replace(found[s.path], slide_id=s.slide_id)
                if s.path in found
                else SlideFile(s.slide_id, Path(s.path or ""), ())
                for s in slides
            ]
        series = {slide.path: slide.slide_id for slide in slides}
        given = [replace(f, slide_id=series.get(str(f.path), f.slide_id)) if f.files[1:] else f for f in given]
        named, wanted = {file.slide_id for file in given}, set(self.slide_ids)
        if given and not named & wanted:
            raise InputError(
                f"None of these files ({listing(sorted(named))}) is named as a selected slide of {self.source.tiling} "
                f"({listing(self.slide_ids)}). Give the slides that its tiles were cut from."
            )
        tiled = self.snapshot.table(Grid).filter(cohort=self.cohort, tiling=self.source.tiling)["slide_id"]
        if others := sorted(named - set(tiled)):
            log.warning(f"Passed over {count(len(others), 'file')} without tiles in that tiling: {listing(others)}.")
        if given and (absent := sorted(wanted - named)):
            log.info(f"No file was given for {count(len(absent), 'slide')} of that tiling: {listing(absent)}.")
        return [file for file in given if file.slide_id in wanted]

    def planner(
        self,
        runner: Runner,
        encoders: Sequence[Encoder],
        slide_encoders: Sequence[SlideEncoder],
        readers: ReaderPool,
        replaces: bool,
    ) -> GridPlanner:
        targets: dict[Tiling, TilingTarget] = {}
        for encoder in encoders:
            target = self._target(encoder)
            models = (*targets.get(target.tiling, target).models, *(runner.names(encoder) or [encoder.name]))
            targets[target.tiling] = replace(target, models=models)
        return GridPlanner(
            self.cohort,
            list(targets.values()),
            readers,
            SlideTable(),
            mpp=None,
            replace=replaces,
            overrule=False,
            source=self.source.tiling,
            slide_ids=self.slide_ids,
            chooser=self.chooser,
            slide_models=[encoder.name + suffix for encoder in slide_encoders for suffix in ("", "_tiles")],
        )

    def tiling_of(self, reader: SlideEncoder, targets: Sequence[TilingTarget]) -> str:
        """The tiling under which a slide encoder finds its tile vectors."""
        return next((t.name for t in targets if set(t.models) & set(reader.reads)), self.destination.tiling)

    def describe(self, targets: Sequence[TilingTarget]) -> str:
        which = "chosen tiles" if self.chooser else "tiles"
        cut = [f"{'+'.join(t.models)} gets {t.tiling.tile_px} px, under the tiling {t.name}." for t in targets]
        return " ".join([f"On the {which} of {self.source.tiling}.", *cut])

    def _target(self, encoder: Encoder) -> TilingTarget:
        """How an encoder's tiles are cut, and where its vectors go. It never has to enlarge a tile."""
        root = tilings.root_of(self.source)
        own = Tiling.from_rule(root.rule)
        if own is None:  # another tool's, whose tiles' size each grid states
            cut = Tiling(tile_px=max(encoder.least_px, Tiling.tile_px), background="none")
            return TilingTarget(cut, (), stored_as=self.destination)
        (cut,) = TileChoice(own, frozenset({"tile_um"}), native=False).choose([encoder], ())[encoder.name]
        if own.name != self.destination.tiling:
            return TilingTarget(cut, (), stored_as=self.destination)
        # This tiling's name states its pixels, so more of them make a twin, unless the model is stored without.
        is_stored = len(self.snapshot.table(Vectors).filter(model=encoder.name, tiling=own.name)) > 0
        return TilingTarget(own if is_stored else cut, ())


def _is_given(value: object) -> bool:
    return value is not None and value is not False


def _source(snapshot: Snapshot, cohort: str, name: str) -> TilingRule:
    held = sorted(set(snapshot.table(Grid).filter(cohort=cohort)["tiling"]))
    source = snapshot.get(TilingRule, name)
    if source is None or name not in held:
        raise InputError(f"Cohort {cohort} has no tiling {name!r}. It has: {listing(held, 20)}.")
    if tilings.root_of(source).rule.get("patches"):
        raise InputError(f"{name} holds patches, which lie on no slide. Ingest them again with --patches.")
    return source


def _by_condition(snapshot: Snapshot, cohort: str, source: TilingRule, tiles: "TileFilter") -> Chooser:
    tiles.require_columns([cohort], source.tiling)

    def choose(grids: Sequence[Grid]) -> dict[str, Positions]:
        places = {(cohort, g.slide_id, g.tiling, g.grid): snapshot.locate(vars(g)) for g in grids}
        return {key[1]: places[key].read()[mask] for key, mask in tiles.masks(places).items()}

    tiling = _tiling_where(source, tiles.condition)
    return Chooser(snapshot.get(TilingRule, tiling.tiling) or tiling, choose)  # as the condition was first spelled


def _tiling_where(source: TilingRule, condition: TileCondition) -> TilingRule:
    """The tiling of the tiles that meet a condition, such as `256um-224px-where-region-3fa2c1d8`."""
    if ids := sorted(columns_in(condition.text) & {"patient_id", "slide_id", "path"}):
        raise InputError(
            f"The condition on tiles becomes part of a tiling, which is shared and outlasts `forget`, so it cannot "
            f"name {ids[0]}. Join that part with AND, or write the choice as a tile column."
        )
    digest = xxhash.xxh3_64_hexdigest(condition.key.encode())[:8]
    name = "-".join(["where", *(column[:24] for column in condition.columns[:2]), digest])
    return tilings.chosen_from(source, name, where=condition.text)
