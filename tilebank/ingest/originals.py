"""Opening a stored slide's file again, for pictures of its tiles."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tilebank.errors import SlideError
from tilebank.ingest import readers
from tilebank.ingest.fitting import SlideHeader
from tilebank.output.progress import log
from tilebank.store.records import Grid, Slide
from tilebank.store.snapshot import Snapshot


@contextmanager
def reopened(snapshot: Snapshot, slide: Slide, file: str | os.PathLike[str] | None = None) -> Iterator[Any]:
    """The reader of `file`, or of the stored path; None if that path leads nowhere or to another scan."""
    path = file or slide.path
    reader = None
    with ExitStack() as stack:
        try:
            if path and (file or Path(path).exists()):
                opened = stack.enter_context(readers.open_slide(path, given_mpp(slide)))
                require_fit(snapshot, slide, SlideHeader.of(opened), opened.mpp_xy)
                reader = opened
        except SlideError as error:
            if file:
                raise
            log.warning(error)
        yield reader


def given_mpp(slide: Slide) -> float | None:
    """The scale that placed the tiles, unless that was the file's own."""
    return None if slide.details.get("mpp_source") == "header" else slide.mpp or slide.details.get("implied_mpp")


def require_fit(snapshot: Snapshot, slide: Slide, header: SlideHeader, mpp_xy: tuple[float, float]) -> None:
    """Refuse a file that is not the scan which the slide's tiles were cut from."""
    given = given_mpp(slide)
    header.require_size(slide.width, slide.height)
    if not given:
        header.require_mpp(slide.mpp, tolerance=0.01)
    elif slide.width is None:  # in a file of the known size, the mpp that was given overrules the header
        header.require_mpp(given)
    for grid in snapshot.find(Grid, cohort=slide.cohort, slide_id=slide.slide_id):
        if grid.layout == "tiles" and grid.file not in snapshot.damaged:
            header.require_inside(snapshot.read(grid), grid.tile_um, mpp_xy)
