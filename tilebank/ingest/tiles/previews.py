"""A slide's preview: its thumbnail, marked with what became of each tile."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image

from tilebank.ingest.tiles.cutting import Positions
from tilebank.ingest.tiles.glass import extremes
from tilebank.ingest.tiles.prefetch import SlideOverview
from tilebank.ingest.tiling import Tiling

DROP_REASONS = {
    "outside": "outside the outlines",
    "few_edges": "with too little tissue",
    "ink": "of ink on glass",
    "over_cap": "outside the sample",
    "glass": "of glass",
}
KEPT = (0, 114, 178)
# Dropped tiles are tinted. Glass stays as it is.
TINTS = {"few_edges": (255, 225, 140), "ink": (213, 30, 0), "over_cap": (110, 110, 110)}
# A dropped tile looks like glass if no channel of the thumbnail varies by more over it, and none is darker.
GLASS_SPREAD = 24
GLASS_DARKEST = 150
NO_TILES = np.empty((0, 2))


def with_all_glass(overview: SlideOverview, tiling: Tiling, by_verdict: dict[str, Positions]) -> dict[str, Positions]:
    """Call the dropped tiles glass that look like it, whatever dropped them. This changes only counts and tints."""
    settled, mpp = dict(by_verdict), overview.thumbnail_mpp
    for verdict in ("few_edges", "over_cap") if tiling.background != "none" else ():
        if len(xy := by_verdict.get(verdict, NO_TILES)):
            columns, rows = np.rint(xy / tiling.stride_um).astype(int).T
            shape = columns.max() + 1, rows.max() + 1
            found = extremes(overview.thumbnail, shape, tiling.stride_um / mpp, max(2, round(tiling.tile_um / mpp)))
            darkest, brightest = (each[rows * shape[0] + columns] for each in found)
            bare = ((brightest - darkest).max(axis=1) <= GLASS_SPREAD) & (darkest.min(axis=1) >= GLASS_DARKEST)
            settled |= {verdict: xy[~bare], "glass": np.concatenate([settled.get("glass", NO_TILES), xy[bare]])}
    return settled


def draw_preview(
    overview: SlideOverview, tiling: Tiling, by_verdict: Mapping[str, Positions], longest: int | None = None
) -> bytes:
    """Draw the thumbnail as a JPEG, with the kept tiles outlined and the dropped ones tinted."""
    picture = overview.thumbnail.copy()

    def cover(xy: Positions) -> np.ndarray:
        cells = np.zeros(
            [int(edge * overview.thumbnail_mpp / tiling.stride_um) + 1 for edge in picture.shape[:2]], bool
        )
        columns, rows = np.rint(xy / tiling.stride_um).astype(int).T
        cells[rows.clip(max=len(cells) - 1), columns.clip(max=cells.shape[1] - 1)] = True
        under = (
            (np.arange(edge) * overview.thumbnail_mpp / tiling.stride_um).astype(int) for edge in picture.shape[:2]
        )
        return cells[np.ix_(*under)]

    for verdict in TINTS.keys() & by_verdict.keys():
        mask = cover(by_verdict[verdict])
        picture[mask] = picture[mask] * 0.6 + np.multiply(TINTS[verdict], 0.4)
    kept = cover(by_verdict["kept"])
    around = np.pad(kept, 2)
    picture[kept & ~(around[4:, 2:-2] & around[:-4, 2:-2] & around[2:-2, 4:] & around[2:-2, :-4])] = KEPT
    image = Image.fromarray(picture)
    file = io.BytesIO()
    if longest:
        image.thumbnail((longest, longest))
    image.save(file, "JPEG", quality=75)
    return file.getvalue()
