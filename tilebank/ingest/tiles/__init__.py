"""From an open slide to batches of tiles.

A tile is dropped as glass in one of two places:

- `glass.find_glass` finds bare glass on a thumbnail, before tiles are read. The drop reason is "glass".
- `tissue.judge_tiles` looks at each tile that is read. The drop reasons are "few_edges" and "ink".

`gaps` spares a slide without a pyramid most of that thumbnail. `cutting` lays the grid, calls them, and drops the tiles
past --max-tiles as "over_cap". A tile's verdict is "kept" or its drop reason. `prefetch` does all this in child
processes, and `previews` draws the verdicts.
"""

from tilebank.ingest.tiles.cutting import TileBatch, cut_tiles, plan_tiles

__all__ = ["TileBatch", "cut_tiles", "plan_tiles"]
