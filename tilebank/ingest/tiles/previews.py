"""A slide's preview: its thumbnail, marked with what became of each tile."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image

from tilebank.ingest.tiles.cutting import Positions
from tilebank.ingest.tiles.prefetch import SlideOverview
from tilebank.ingest.tiling import Tiling

KEPT = (0, 114, 178)
# Tiles that were read and dropped are tinted. Glass stays as it is.
TINTS = {"few_edges": (255, 225, 140), "ink": (213, 30, 0), "over_cap": (110, 110, 110)}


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
