"""Opening a stored slide's file again, for pictures of its tiles."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tilebank.errors import SlideError
from tilebank.ingest.readers import open_slide
from tilebank.progress import log
from tilebank.store.records import Slide


@contextmanager
def reopened(slide: Slide, file: str | os.PathLike[str] | None = None) -> Iterator[Any]:
    """The reader of `file`, or of the stored path; None if that path leads nowhere or to another scan."""
    path, reader = file or slide.path, None
    try:
        if path and (file or Path(path).exists()):
            reader = open_slide(path, None if slide.details.get("mpp_source") == "header" else slide.mpp)
            if slide.width not in (None, reader.width) or slide.height not in (None, reader.height):
                reader.close()
                raise SlideError(f"{path} is not the scan of {slide.slide_id}: its size differs.")
    except SlideError as error:
        if file:
            raise
        log.warning(error)
        reader = None
    try:
        yield reader
    finally:
        if reader:
            reader.close()
