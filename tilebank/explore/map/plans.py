"""What an address asks to be mapped, and which points that is."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial

import polars as pl

from tilebank.errors import InputError
from tilebank.explore.limited import limited
from tilebank.explore.models import likeliest_first
from tilebank.explore.slide.recent import Recent
from tilebank.query.bags.gather import SlideTiles
from tilebank.query.cohort import select
from tilebank.query.labels.catalog import IDS
from tilebank.search.options import ProjectOptions
from tilebank.search.projection import Points
from tilebank.store.bank import Bank
from tilebank.store.snapshot import Snapshot

KEPT = 4
ASKED = ("model", "tiling", "per", "cohort", "where", "size", "seed")


class Plans:
    """The maps of one version."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._points = Recent[Points](KEPT)

    def models(self, cohort: str | None = None) -> list[tuple[str, str | None]]:
        """Each model, with its tiling if it has several."""
        pairs = likeliest_first(self.snapshot, cohort.split("+") if cohort else None)
        tilings = Counter(model for model, _ in pairs)
        return [(model, tiling if tilings[model] > 1 else None) for model, tiling in pairs]

    def options(self, query: Mapping[str, str]) -> ProjectOptions:
        asked: dict = {name: query[name] for name in ASKED if query.get(name, "").strip()}
        asked |= {name: int(asked[name]) for name in ("size", "seed") if re.fullmatch(r"\d{1,18}", asked.get(name, ""))}
        if "model" not in asked:
            if not (models := self.models(asked.get("cohort")) or self.models()):
                raise InputError("The store has no vectors to map yet. `tilebank ingest` and `import` add some.")
            asked["model"], asked["tiling"] = models[0]
        return ProjectOptions(**asked)

    def points(self, options: ProjectOptions) -> Points:
        return self._points.get(options, partial(self._draw, options))

    def _draw(self, options: ProjectOptions) -> Points:
        snapshot = self.snapshot
        if not options.where:
            return Points.of(snapshot, options)
        pieces, tiling, cohorts, *sizes = limited(_chosen, snapshot.folder.root, snapshot.version, options)
        cohort = select(snapshot, cohorts).keep(pl.DataFrame([slide[:3] for slide in pieces], IDS, orient="row"))
        tiles = replace(cohort.tiles(options.model, tiling=tiling), pieces=pieces)
        return Points(cohort, tiles, options.per, options.seed, *sizes)


def _chosen(root: str, version: int, options: ProjectOptions) -> tuple[list[SlideTiles], str, list[str], int, int]:
    """What a condition chooses, in a form that can leave its process."""
    points = Points.of(Bank(root).resolve(version), options)
    return points.tiles.pieces, points.tiles.tiling, points.cohort.catalog.cohorts, points.total, points.left_out


def as_python(options: ProjectOptions, label: str) -> str:
    given = [each.name for each in fields(options) if getattr(options, each.name) != each.default]
    keywords = [f"{name}={getattr(options, name)!r}" for name in given] + [f"labels={label!r}"] * (label not in IDS)
    return f"points = store.project({', '.join(keywords)})"
