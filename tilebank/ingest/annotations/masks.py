"""Mask images as outlines: the edges between pixels of different values."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from tilebank.errors import InputError
from tilebank.ingest.annotations.drawings import NoAnnotationsError
from tilebank.ingest.readers.masks import RINGING, STRAY, TIFF_SUFFIXES
from tilebank.ingest.readers.picture import open_picture
from tilebank.ingest.readers.scan import UnsupportedSlideError, check_block
from tilebank.store.outlines.outlines import Outlines

MAX_CLASSES = 100
MAX_EDGES = 20_000_000
MAX_PIXELS = 100_000_000_000
FINE_ENOUGH = 1 << 28  # pixels; of a pyramid, the largest level within this is read
STRIP_PIXELS = 1 << 22
COLOUR = 1 << 40  # added to 0xRRGGBB, apart from any grey value
WHITE = 255

Size = tuple[int, int]  # width and height
Block = tuple[int, int, NDArray[Any]]  # left, top, and (rows, columns, channels)


def read_mask(path: Path) -> tuple[Outlines, Size, Size]:
    """A mask's outlines in the pixels of the level that was read, that level's size, and the mask's own.

    A class is a grey value, a palette index or a colour such as `ff0000`. The background is 0, black or transparent,
    and among colours also white.
    """
    try:
        if path.suffix.lower() not in TIFF_SUFFIXES:
            with open_picture(path) as image:
                check_block(*image.size)
                pixels = np.atleast_3d(np.asarray(image))
                blocks = [(0, 0, _two_tones(pixels) if image.format == "JPEG" else pixels)]
                return _traced(iter(blocks)), image.size, image.size
        with tifffile.TiffFile(path) as tiff:
            pages: list[Any] = [level.keyframe for level in tiff.series[0].levels]
            sizes = [(page.imagewidth, page.imagelength) for page in pages]
            level = next((at for at, (width, height) in enumerate(sizes) if width * height <= FINE_ENOUGH), -1)
            return _traced(_blocks(pages[level])), sizes[level], sizes[0]
    except InputError:
        raise
    except UnsupportedSlideError as error:
        raise InputError(f"It {error}. Save it smaller, or as a tiled TIFF.") from None
    except Exception as error:  # a parser of damaged data has no one kind
        raise InputError(f"It cannot be read as an image ({error}). Save it again as PNG or TIFF.") from None


def _not_a_mask(cause: str) -> InputError:
    return NoAnnotationsError(
        f"It is no mask: {cause}. Save it as PNG or TIFF with one value a class, and resize it without smoothing."
    )


def _two_tones(pixels: NDArray[Any]) -> NDArray[Any]:
    """A black and white JPEG without its ringing."""
    if np.count_nonzero((pixels > RINGING) & (pixels < WHITE - RINGING)) > STRAY * pixels.size / 10:
        raise _not_a_mask("a JPEG keeps only black and white apart")
    return np.where(pixels[..., :1] > WHITE // 2, np.uint8(WHITE), np.uint8(0))


def _blocks(page: Any) -> Iterator[Block]:
    if page.imagewidth * page.imagelength > MAX_PIXELS:
        raise UnsupportedSlideError(f"has more than {MAX_PIXELS:,} pixels")
    lossy = page.compression == tifffile.COMPRESSION.JPEG
    if page.shaped[0] > 1:  # a plane for each channel
        check_block(page.imagewidth, page.imagelength)
        yield 0, 0, np.moveaxis(page.asarray(), 0, -1)
        return
    check_block(page.tilewidth or page.imagewidth, page.tilelength or page.rowsperstrip)
    for pixels, (*_, top, left, _), _ in page.segments(maxworkers=1):
        if pixels is not None:
            block = pixels[0, : page.imagelength - top, : page.imagewidth - left]
            yield left, top, _two_tones(block) if lossy else block


def _codes(pixels: NDArray[Any]) -> NDArray[Any]:
    """One whole number for each pixel."""
    if pixels.dtype.kind == "f" and not np.array_equal(pixels, pixels.round()):
        raise _not_a_mask("its values are not whole numbers")
    codes = pixels[..., 0].astype(np.uint8 if pixels.dtype == bool else pixels.dtype)
    if pixels.shape[2] > 2 and (coloured := (codes != pixels[..., 1]) | (codes != pixels[..., 2])).any():
        codes = np.where(coloured, COLOUR + pixels[..., :3].astype(np.int64) @ [1 << 16, 1 << 8, 1], codes)
    return np.where(pixels[..., -1] > 0, codes, 0) if pixels.shape[2] in (2, 4) else codes


def _traced(blocks: Iterator[Block]) -> Outlines:
    """The upright edges of each class, which are all that areas depend on. Those where blocks meet cancel out."""
    edges: dict[int, list[NDArray[np.float64]]] = defaultdict(list)
    total = 0
    for left, top, pixels in blocks:
        step = max(1, STRIP_PIXELS // pixels.shape[1])
        for first in range(0, len(pixels), step):
            for code, found in _upright_edges(_codes(pixels[first : first + step])):
                edges[code].append(found + np.array([left, top + first] * 2))
                total += len(found)
                if len(edges) > MAX_CLASSES:
                    raise _not_a_mask(f"it has more than {MAX_CLASSES} values")
            if total > MAX_EDGES:
                raise InputError(f"Its outlines pass the limit of {MAX_EDGES:,} edges. Save it at a coarser scale.")
    if any(code >= COLOUR for code in edges):
        edges.pop(WHITE, None)
    names = {code: f"{code - COLOUR:06x}" if code >= COLOUR else str(code) for code in edges}
    return Outlines(edges={names[code]: np.concatenate(parts) for code, parts in edges.items()})


def _upright_edges(codes: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.float64]]]:
    """Each value but 0 with the edges to its left and right, each as long as it runs straight."""
    if not codes.any():
        return
    padded = np.pad(codes, ((0, 0), (1, 1)))
    y, x = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), codes.shape[1] + 1)
    order = np.argsort(x, kind="stable")
    x, y = x[order], y[order]
    before, after = padded[y, x], padded[y, x + 1]
    goes_on = (np.diff(x) == 0) & (np.diff(y) == 1) & (before[1:] == before[:-1]) & (after[1:] == after[:-1])
    first = np.flatnonzero(np.r_[True, ~goes_on])
    last = np.r_[first[1:], len(x)] - 1
    down = np.column_stack([x[first], y[first], x[first], y[last] + 1]).astype(np.float64)
    before, after = before[first], after[first]
    for code in np.union1d(before, after):
        if code:
            yield int(code), np.concatenate([down[before == code], down[after == code][:, [2, 3, 0, 1]]])
