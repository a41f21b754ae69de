"""A small picture of each slide, from what the store holds: its preview, or else the shape of its tiles."""

import io

import polars as pl
from starlette.requests import Request
from starlette.responses import Response

from tilebank.errors import QueryError
from tilebank.evaluate.heatmaps.ground import Ground
from tilebank.explore.frame import picture
from tilebank.explore.slide.recent import Recent
from tilebank.explore.state import Explorer
from tilebank.store.records import Grid, Slide
from tilebank.store.snapshot import Snapshot

SIZE = (176, 112)  # twice what is shown
CACHED_BYTES = 20_000_000


def drawable(snapshot: Snapshot) -> pl.DataFrame:
    """The grids whose tiles have places."""
    return snapshot.table(Grid).filter(pl.col("layout") == "tiles", pl.col("tile_um").is_not_null())


def _cache() -> Recent[bytes]:
    return Recent(CACHED_BYTES, len)


@picture("thumbnail")
def thumbnail(explorer: Explorer, request: Request) -> Response:
    cache, snapshot = explorer.kept(_cache), explorer.snapshot
    cohort, slide_id = (request.query_params.get(name, "") for name in ("cohort", "slide"))
    grids = drawable(snapshot).filter(cohort=cohort, slide_id=slide_id).sort("rows")
    if grids.is_empty():
        raise QueryError("The store has no such slide, or its tiles have no places.")
    grid = grids.row(-1, named=True)
    return Response(cache.get(grid["file"], lambda: _draw(snapshot, grid)), media_type="image/jpeg")


def _draw(snapshot: Snapshot, row: dict) -> bytes:
    slide = snapshot.get(Slide, row["cohort"], row["slide_id"])
    grid = snapshot.get(Grid, *(row[name] for name in Grid.KEY))
    assert slide and grid
    image = Ground.of(snapshot, slide, None, snapshot.read(grid), row["tile_um"]).picture
    image.thumbnail(SIZE)
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()
