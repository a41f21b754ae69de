"""The addresses of pictures. They name a slide by its ids, or what an open page shows by a key, and never a file."""

import secrets
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakValueDictionary

from starlette.requests import Request
from starlette.responses import Response

from tilebank.errors import InputError, QueryError
from tilebank.explore.frame import address, picture
from tilebank.explore.slide.overlays import Layer
from tilebank.explore.slide.painting import as_png
from tilebank.explore.slide.pictures import Backdrop, Pictures
from tilebank.explore.slide.pyramid import Square
from tilebank.explore.state import Explorer
from tilebank.store.records import Slide

Number = TypeVar("Number", int, float)


@dataclass(frozen=True, eq=False)
class Shown:
    """A slide, or a layer over it, that is served for as long as a page holds this object.

    A page's slide and its layers thus share one pyramid, even if the slide's file comes or goes meanwhile.
    """

    backdrop: Backdrop
    layer: Layer | None = None
    key: str = field(default_factory=lambda: secrets.token_hex(8))

    def served_by(self, explorer: Explorer) -> str:
        """The address of its pictures, to which a viewer adds `zoom`, `column` and `row`."""
        explorer.kept(_all_shown)[self.key] = self
        return address("square", shown=self.key)


def tile_address(cohort: str, slide_id: str, x: float, y: float, tile_um: float) -> str:
    """The address of the picture of the tile whose corner is at (x, y) µm. Without a file, its 404 says why."""
    return address("tile", cohort=cohort, slide=slide_id, x=x, y=y, um=tile_um)


@picture("square")
def _square(explorer: Explorer, request: Request) -> Response:
    shown = explorer.kept(_all_shown).get(request.query_params.get("shown", ""))
    square = Square(*(_number(request, name, int) for name in Square._fields))
    if shown is None or not shown.backdrop.pyramid.has(square):
        raise QueryError("There is no such picture. Load the page again.")
    if shown.layer:
        return Response(as_png(shown.layer.paint(shown.backdrop.pyramid.box_of(square))), media_type="image/png")
    return Response(explorer.kept(Pictures).picture(shown.backdrop, square), media_type="image/jpeg")


@picture("tile")
def _tile(explorer: Explorer, request: Request) -> Response:
    snapshot, query = explorer.snapshot, request.query_params
    if not (slide := snapshot.get(Slide, query.get("cohort", ""), query.get("slide", ""))):
        raise QueryError("The store has no such slide.")
    x, y, tile_um = (_number(request, name, float) for name in ("x", "y", "um"))
    return Response(explorer.kept(Pictures).tile(snapshot, slide, x, y, tile_um), media_type="image/jpeg")


def _all_shown() -> WeakValueDictionary[str, Shown]:
    return WeakValueDictionary()


def _number(request: Request, name: str, kind: type[Number]) -> Number:
    try:
        return kind(request.query_params[name])
    except (KeyError, ValueError):
        raise InputError(f"The address of a picture needs a number as {name}.") from None
