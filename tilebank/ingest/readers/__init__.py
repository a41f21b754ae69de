"""Slide files: finding them, opening them, and reading pixels at a physical scale."""

from tilebank.ingest.readers.files import SlideFile, find_slides
from tilebank.ingest.readers.formats import open_slide
from tilebank.ingest.readers.scan import UnsupportedSlideError
from tilebank.ingest.readers.slide import OpenedSlide

__all__ = ["OpenedSlide", "SlideFile", "UnsupportedSlideError", "find_slides", "open_slide"]
