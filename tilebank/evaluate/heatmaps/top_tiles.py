"""The images of the tiles that a map colours most strongly."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilebank.ingest.tiles.tissue import judge_tiles
from tilebank.ingest.tiling import Tiling

TILE_PX = 448
LEAST_EVIDENCE = 0.005  # less would read as 0.00
SLIVER = 0.15  # a tile with a smaller share of tissue counts as glass
MAX_GLASS = 40  # the tiles that are passed over before the search ends


@dataclass
class TopTiles:
    """The tiles of the highest evidence above zero, the highest first. `glass` counts those passed over on the way."""

    rows: list[int] = field(default_factory=list)
    images: list[NDArray] = field(default_factory=list)
    glass: int = 0


def top_tiles(reader: Any, xy: NDArray, tile_um: float, evidence: NDArray, top: int) -> TopTiles:
    """Read tiles in the order of their evidence, until `top` of them are not glass."""

    def read(row: int) -> NDArray:
        return reader.tile(*xy[row], tile_um, TILE_PX)

    @cache
    def usual_share() -> float:
        """Of tissue in this slide's tiles. In a smear or in fat, a tile with little is as good as any."""
        rows = np.linspace(0, len(xy) - 1, 7).astype(int)[1:-1]
        return float(np.median([_tissue_share(read(row), tile_um) for row in rows]))

    found = TopTiles()
    for row in np.argsort(-evidence, kind="stable").tolist():
        if len(found.rows) == top or evidence[row] < LEAST_EVIDENCE or found.glass == MAX_GLASS:
            break
        image = read(row)
        share = _tissue_share(image, tile_um)
        if share < SLIVER and share <= SLIVER * usual_share():
            found.glass += 1
        else:
            found.rows.append(row)
            found.images.append(image)
    return found


def _tissue_share(image: NDArray, tile_um: float) -> float:
    """By the rule of `ingest`, at its usual size. Ink counts as tissue: a model that reads it should be caught."""
    halved = np.ascontiguousarray(image[None, ::2, ::2])
    [(verdict, (tissue, _, ink))] = judge_tiles(halved, Tiling(max(tile_um, 1), TILE_PX // 2), "tissue")
    return 0 if verdict == "few_edges" else max(tissue, ink)
