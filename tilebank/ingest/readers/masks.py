"""Telling a mask, which gives each pixel a class, from a picture of tissue."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from tilebank.ingest.readers.picture import open_picture
from tilebank.ingest.readers.scan import check_block

TIFF_SUFFIXES = (".tiff", ".tif", ".btf", ".tf8")
SUFFIXES = (*TIFF_SUFFIXES, ".png", ".bmp", ".jpg", ".jpeg")
HINT = re.compile(r"mask|tissue|annot|label|seg|truth|binary|class|(?<![a-z])(gt|roi)s?(?![a-z])", re.IGNORECASE)
SEPARATOR = re.compile(r"[._\- (]")

BUSIEST = 3  # blocks sampled from a compressed file
SPREAD = 64  # blocks sampled from an uncompressed one
ROWS = 128  # sampled from each block

BLACK = 16  # a class number is at most this bright
MAX_COLOURS = 32  # a mask in more colours is not expected

# Of the pixels that are not background, the share that equal their neighbour.
FLAT = 0.75

# How far JPEG moves black and white, and the share of the rarer of the two that it may move further.
RINGING = 32
STRAY = 0.1


def suspects(slide_ids: Mapping[Path, str], roots: Mapping[Path, Path]) -> list[Path]:
    """The files that are worth a look: those named after another slide, or as masks are named.

    `roots` has the folder in which the search for each began. No file is opened.
    """
    ids = Counter(slide_ids.values())

    def named_after_another(name: str) -> bool:
        cuts = SEPARATOR.finditer(name)
        return ids[name] > 1 or any(name[: cut.start()] in ids or name[cut.end() :] in ids for cut in cuts)

    return [
        path
        for path, root in roots.items()
        if path.suffix.lower() in SUFFIXES
        and (HINT.search(str(path)[len(str(root)) :]) or named_after_another(slide_ids[path]))
    ]


def is_mask(path: Path) -> bool:
    """Whether a file is a mask, by a sample of its pixels.

    A file that cannot be read is none, so that opening it says what is wrong.
    """
    try:
        if path.suffix.lower() not in SUFFIXES or not path.is_file():
            return False
        return _shows_classes(_tiff_rows(path) if path.suffix.lower() in TIFF_SUFFIXES else _picture_rows(path))
    except Exception:  # a parser of damaged data has no one kind
        return False


def _shows_classes(rows: NDArray | None) -> bool:
    """Whether (rows, columns, channels) are flat areas on black or pure white, which no camera gives."""
    if rows is None:
        return False
    white = 255 if rows.dtype.itemsize == 1 else 65_535
    channels = 3 if rows.shape[2] > 2 else 1  # without alpha
    rows = rows[..., :channels]
    grey = bool((rows == rows[..., :1]).all())
    if grey and rows.dtype == np.uint8:
        dark = np.count_nonzero(rows <= RINGING)
        bright = np.count_nonzero(rows >= white - RINGING)
        if rows.size - dark - bright < STRAY * min(dark, bright) and rows.min() == 0 and rows.max() == white:
            return True
    black = (rows <= BLACK).all(axis=2)
    blank = (rows == white).all(axis=2)
    if not black.any() and not blank.any():
        return False
    codes = rows[..., 0] if grey else rows @ np.array([1 << 32, 1 << 16, 1])
    values, counts = np.unique(codes, return_counts=True)
    if len(values) == 1:  # an empty mask, unless it is the white of a slide with nothing scanned
        return bool(black.any()) or rows.shape[2] == 1
    drawn = codes[:, 1:] != values[counts.argmax()]
    flat = np.count_nonzero(drawn & (codes[:, 1:] == codes[:, :-1])) >= FLAT * np.count_nonzero(drawn)
    return bool(flat) and (grey or len(values) <= MAX_COLOURS)


def _tiff_rows(path: Path) -> NDArray | None:
    with tifffile.TiffFile(path) as tiff:
        page: Any = tiff.pages.first
        if tiff.is_svs:
            return None
        if page.is_memmappable:
            return _thinned(page.asarray(out="memmap", squeeze=False)[:, 0].transpose(1, 2, 0, 3), ROWS * 4)
        check_block(page.tilewidth or page.imagewidth, page.tilelength or page.rowsperstrip)
        return np.concatenate([_thinned(block, ROWS) for block in _blocks(tiff, page)])


def _blocks(tiff: Any, page: Any) -> Iterator[NDArray]:
    """The blocks that compress worst. Without compression, some from all over the picture."""
    sizes = np.asarray(page.databytecounts)
    chosen = np.argsort(sizes)[-BUSIEST:]
    if page.compression == tifffile.COMPRESSION.NONE:
        chosen = np.random.default_rng(0).permutation(len(sizes))[:SPREAD]
    for index in chosen[sizes[chosen] > 0].tolist():
        tiff.filehandle.seek(page.dataoffsets[index])
        data = tiff.filehandle.read(min(page.databytecounts[index], tiff.filehandle.size))
        pixels, (*_, top, left, _), _ = page.decode(data, index, jpegtables=page.jpegtables)
        # Padding gives way to the block's own last column, so that it is not taken for a black background.
        columns = np.minimum(np.arange(pixels.shape[2]), page.imagewidth - left - 1)
        yield pixels[0, : page.imagelength - top][:, columns]


def _picture_rows(path: Path) -> NDArray | None:
    with open_picture(path) as image:
        check_block(*image.size)
        # A photograph is slow to decode, and gives itself away by its size.
        photograph = image.format == "JPEG" or path.stat().st_size > image.width * image.height / 2 + 4096
        if image.mode.startswith("RGB") and photograph:
            return None
        tops = range(0, image.height, -(-image.height // (ROWS * 4)))
        rows = np.concatenate([np.asarray(image.crop((0, top, image.width, top + 1))) for top in tops])
        return np.atleast_3d(rows)


def _thinned(pixels: NDArray, rows: int) -> NDArray:
    """At most so many rows, evenly spread, as (rows, columns, channels)."""
    some = np.array(pixels[:: -(-len(pixels) // rows)])
    return some.reshape(*some.shape[:2], -1)
