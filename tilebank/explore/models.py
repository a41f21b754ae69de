"""The order in which models are offered."""

import polars as pl

from tilebank.store.records import Model, Vectors
from tilebank.store.snapshot import Snapshot


def likeliest_first(snapshot: Snapshot, cohorts: list[str] | None = None) -> list[tuple[str, str]]:
    """Each model and tiling. That of the most slides comes first, and among those the widest."""
    held = snapshot.table(Vectors)
    held = held.filter(pl.col("cohort").is_in(cohorts)) if cohorts else held
    widths = {each.model: each.dim for each in snapshot.find(Model)}
    slides = {(model, tiling): n for model, tiling, n in held.group_by("model", "tiling").len().rows()}
    return sorted(slides, key=lambda pair: (-slides[pair], -widths[pair[0]], pair))
