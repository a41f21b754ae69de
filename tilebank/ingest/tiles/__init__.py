"""From an open slide to batches of tiles: where they lie, which are glass, and reading them ahead."""

from tilebank.ingest.tiles.cutting import TileBatch, cut_tiles, plan_tiles

__all__ = ["TileBatch", "cut_tiles", "plan_tiles"]
