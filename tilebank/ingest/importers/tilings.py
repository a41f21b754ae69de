"""Which tiling a slide's rows go under, so that no tiling holds two scales."""

import math
import re
from collections import defaultdict
from collections.abc import Collection

import polars as pl

from tilebank.errors import ConflictError, InputError
from tilebank.ingest.importers.formats.features import Features
from tilebank.ingest.importers.placing import POOLED, UNPLACED, Scale, half_octaves
from tilebank.store.records import Grid, TilingRule, Vectors
from tilebank.store.scales import are_mixed, tile_sizes
from tilebank.store.snapshot import Snapshot

SAME_SIZE = 0.05  # tiles that differ by less share a tiling, on whichever side of a round figure they lie


def is_under(tiling: str, base: str) -> bool:
    """Whether a tiling is `base`, with or without a scale after it: `clam-256px`, `clam-256px-128um`."""
    return tiling == base or re.sub(r"-[\d.]+um$", "", tiling) == base


class Tilings:
    """The store's tilings and the sizes of their tiles, with those that one run adds. `given` is the user's name."""

    def __init__(
        self, snapshot: Snapshot, cohort: str, model: str, given: str | None, replaced: Collection[str]
    ) -> None:
        self._given = given
        self._rules = {rule.tiling: rule for rule in snapshot.find(TilingRule)}
        ours = snapshot.table(Vectors).filter(model=model)
        sizes = tile_sizes(snapshot, ours)
        self._held: dict[str, dict[str, float | None]] = defaultdict(dict)  # this model's, by slide and tiling
        held = ours.filter(cohort=cohort).join(sizes, on=Vectors.KEY, how="left")
        for slide_id, tiling, size in held.select("slide_id", "tiling", "tile_um").rows():
            self._held[slide_id][tiling] = size
        grids = snapshot.table(Grid).filter(pl.col("tile_um") > 0, layout="tiles")
        self._tiled = set(grids.filter(cohort=cohort).select("slide_id", "tiling").rows())
        # All models share `unplaced` and `pooled`, each at a scale of its own, so only this one's rows count there.
        known = pl.concat(part.select("cohort", "slide_id", "tiling", "tile_um") for part in (grids, sizes))
        kept = known.filter(~(pl.col("cohort").eq(cohort) & pl.col("slide_id").is_in(list(replaced))))
        spans = kept.group_by("tiling").agg(low=pl.min("tile_um"), high=pl.max("tile_um"))
        self._spans: dict[str, tuple[float, ...]] = {tiling: (low, high) for tiling, low, high in spans.rows()}

    def stored_edge(self, slide_id: str) -> float | None:
        """The tile size in pixels that an earlier import took the slide's tiles to have."""
        matches = (re.match(r"clam-(\d+)px", tiling) for tiling in self._held[slide_id])
        return next((float(match[1]) for match in matches if match), None)

    def require_one_scale(self, scales: dict[str, Scale]) -> None:
        """Refuse a run that would put two scales under the user's name, since neither has the better claim to it."""
        new = sorted(
            (scale.tile_um, name)
            for name, scale in scales.items()
            if self._given and scale.tile_um and self._given not in self._held[name]
        )
        if new and are_mixed(new[0][0], new[-1][0]):
            raise ConflictError(
                f"The tiles of {new[0][1]} are {new[0][0]:.3g} µm wide and those of {new[-1][1]} {new[-1][0]:.3g} µm, "
                "so they cannot share a tiling. Leave out --tiling, or import each scale under its own."
            )

    def rule_for(self, features: Features, scale: Scale) -> TilingRule:
        """Choose the tiling for a file's rows. Tiles of another size than the tiling's are refused."""
        given = self._given if scale.um_per_unit else None
        name = self._stored_tiling(features.name, scale, given) or given or self._name(features.name, scale)
        if features.rule is not None and name == features.tiling:
            rule = TilingRule(name, features.rule)
        else:
            rule = self._rules.get(name) or TilingRule(name, self._new_rule(name, features, scale))
        if size := scale.size_um:
            span = self._spans.get(name, ())
            others = [*span, rule.rule.get("about_um", size)]
            is_other = name not in self._held[features.name] and are_mixed(size, *others)
            if is_other or not math.isclose(rule.rule.get("tile_um", size), size, rel_tol=0.02):
                furthest = rule.rule.get("tile_um") or max(others, key=lambda other: abs(math.log(other / size)))
                raise InputError(
                    f"Its tiles are {size:g} µm wide, unlike those of {name} ({furthest:g} µm). Name another --tiling."
                )
            self._spans[name] = (min((size, *span)), max((size, *span)))
        self._rules.setdefault(name, rule)
        return rule

    def outdated(self, slide_id: str, scale: Scale, tiling: str) -> list[str]:
        """The tilings that hold the same tiles of this model at another scale. Both cannot be right."""
        if self._given or not scale.um_per_unit or tiling in self._held[slide_id]:
            return []
        return [name for name in self._held[slide_id] if is_under(name, scale.tiling)]

    def _stored_tiling(self, slide_id: str, scale: Scale, given: str | None) -> str | None:
        """The tiling that has these rows already, whatever it would be called today."""
        for name, size in self._held[slide_id].items():
            is_same = not (size and scale.size_um) or math.isclose(size, scale.size_um, rel_tol=SAME_SIZE)
            if not given and is_same and is_under(name, scale.tiling):
                return name
        return None

    def _name(self, slide_id: str, scale: Scale) -> str:
        """The name of a tiling that fits the tiles' size: a stored one, or else a new one."""
        base = scale.tiling
        size = scale.size_um
        if not size:
            return base
        fitting = [name for name in self._spans if is_under(name, base) and self._fits(name, size, scale)]
        if fitting:  # first where the slide's other models are, since models concatenate within one tiling
            return min(fitting, key=lambda name: ((slide_id, name) not in self._tiled, name))
        names = [f"{base}-{_format_size(scale.round_um)}um", f"{base}-{size:.6f}um"]
        if scale.names_its_size:
            names.insert(0, base)
        return next(name for name in names if not are_mixed(size, *self._spans.get(name, ())))

    def _fits(self, name: str, size: float, scale: Scale) -> bool:
        low, high = self._spans[name]
        is_near = low * (1 - SAME_SIZE) <= size <= high * (1 + SAME_SIZE)
        is_alike = any(half_octaves(other / scale.round_um) == 0 for other in (low, high))
        return (is_near or is_alike) and not are_mixed(size, low, high)

    def _new_rule(self, name: str, features: Features, scale: Scale) -> dict[str, float]:
        """The rule of a new tiling, to which runs are pinned."""
        if not scale.tile_um or is_under(name, UNPLACED) or is_under(name, POOLED):
            return {}
        if features.unit != "px":
            return {"tile_um": scale.tile_um}
        # Tiles of a fixed number of pixels are as wide as each scanner makes them. Our own names say about how wide.
        return {} if is_under(name, scale.tiling) else {"about_um": float(_format_size(scale.round_um))}


def _format_size(size: float) -> str:
    return f"{size:.0f}" if size >= 10 else f"{size:.2f}"
