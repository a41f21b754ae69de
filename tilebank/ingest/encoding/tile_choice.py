"""Which tile each encoder gets. What the user leaves open is chosen so that no encoder has to enlarge its tile."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from tilebank.errors import ConflictError
from tilebank.ingest.options import NATIVE
from tilebank.ingest.tiling import Tiling
from tilebank.models.encoder import Encoder, EncoderRecord, SlideEncoder
from tilebank.models.tile.runner import Runner
from tilebank.store.records import TilingRule, Vectors
from tilebank.store.snapshot import Snapshot


@dataclass(frozen=True)
class TilingTarget:
    """One tiling of an ingest, and the models that are stored under it."""

    tiling: Tiling
    models: tuple[str, ...]
    guide: Tiling | None = None  # a tiling of fewer pixels whose tiles it takes, so that their models concatenate
    stored_as: TilingRule | None = None  # where the tiles are not those that `tiling` would lay

    @property
    def record(self) -> TilingRule:
        return self.stored_as or TilingRule(self.tiling.name, self.tiling.rule)

    @property
    def name(self) -> str:
        return self.record.tiling


@dataclass(frozen=True)
class TileChoice:
    """The tiling options of an ingest. `base` has the defaults in place of those that were not `given`."""

    base: Tiling
    given: frozenset[str]
    native: bool

    @classmethod
    def of(cls, **given: Any) -> "TileChoice":
        """Build the choice from the fields of `Tiling` that were given. `tile_um` may also be `native`."""
        native = given.get("tile_um") == NATIVE
        if native:
            del given["tile_um"]
        return cls(Tiling(**given), frozenset(given), native)

    def targets(
        self, runner: Runner, encoders: Sequence[Encoder], slide_encoders: Sequence[SlideEncoder] = ()
    ) -> list[TilingTarget]:
        """The tilings that these encoders need. The runner knows the outputs of those whose weights are here."""
        models: dict[Tiling, dict[str, None]] = defaultdict(dict)
        chosen = self.choose(encoders, slide_encoders)
        for encoder in encoders:
            for tiling in chosen[encoder.name]:
                models[tiling] |= dict.fromkeys(runner.names(encoder) or [encoder.name])
        return [TilingTarget(tiling, tuple(names), self._guide(tiling)) for tiling, names in models.items()]

    def choose(self, encoders: Sequence[Encoder], slide_encoders: Sequence[SlideEncoder]) -> dict[str, list[Tiling]]:
        """The tilings of each encoder. A slide encoder has one, or none if any that is stored will do."""
        chosen: dict[str, list[Tiling]] = {record.name: [] for record in (*encoders, *slide_encoders)}

        def usual(encoder: Encoder) -> Tiling:
            return next(iter(chosen[encoder.name]), self._tiling(encoder, [encoder]))

        # Slide encoders with a tile of their own come first, since the others follow their inputs.
        for reader in sorted(slide_encoders, key=lambda reader: not reader.tile_um):
            inputs = [e for e in encoders if {e.name, f"{e.name}_mean"} & set(reader.reads)]
            if inputs or self.given or self.native:
                theirs = set(map(usual, inputs))
                tiling = theirs.pop() if len(theirs) == 1 and not reader.tile_um else self._tiling(reader, inputs)
                for record in (reader, *inputs):
                    chosen[record.name] = list(dict.fromkeys([*chosen[record.name], tiling]))
        return chosen | {encoder.name: chosen[encoder.name] or [usual(encoder)] for encoder in encoders}

    def _tiling(self, record: EncoderRecord, encoders: Sequence[Encoder]) -> Tiling:
        """The tiling of a tile encoder, or of a slide encoder that reads these `encoders`."""
        makers = self.native or (isinstance(record, SlideEncoder) and "tile_um" not in self.given)
        tile_um = record.tile_um if makers and record.tile_um else self.base.tile_um
        least = max((encoder.least_px for encoder in encoders), default=0)
        tile_px = max(least, self.base.tile_px)
        if "tile_px" in self.given:
            tile_px = self.base.tile_px
        elif record.tile_um == tile_um and (makers or least > self.base.tile_px or isinstance(record, SlideEncoder)):
            tile_px = max(least, record.tile_px or tile_px)
        return replace(self.base, tile_um=tile_um, tile_px=tile_px)

    def _guide(self, tiling: Tiling) -> Tiling | None:
        """The tiling that decides which of this one's tiles are tissue, if that is another."""
        sharper = tiling != self.base and tiling.tile_um == self.base.tile_um and not self.native
        return self.base if sharper else None

    def require_choice(
        self, snapshot: Snapshot, targets: Sequence[TilingTarget], name: Callable[[Tiling], str] = attrgetter("name")
    ) -> None:
        """Refuse to start a second tiling unasked, for a model that the store holds only under the plain default.

        `name` gives the name that a tiling is stored under.
        """
        for target in targets:
            if self.native or target.tiling == self.base:
                continue
            for model in snapshot.models.keys() & target.models:
                held = set(snapshot.table(Vectors).filter(model=model)["tiling"])
                if name(self.base) in held and name(target.tiling) not in held:
                    raise ConflictError(
                        f"The store has {model} under the tiling {name(self.base)}, but its default here is "
                        f"{name(target.tiling)}, and tilings are never mixed. To go on as it is stored, add "
                        f"{_options(self.base, target.tiling)}. To start the other, add "
                        f"{_options(target.tiling, self.base)}."
                    )


def _options(wanted: Tiling, other: Tiling) -> str:
    """The options that ask for one tiling and not the other."""
    size = f"--tile-um {wanted.tile_um:g} " if wanted.tile_um != other.tile_um else ""
    return f"{size}--tile-px {wanted.tile_px}"
