"""Aperio SVS, OME-TIFF and plain TIFF, read straight from the file's own tiles or strips."""

import logging
import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from tilebank.ingest.readers import codecs
from tilebank.ingest.readers.scan import (
    NOT_TISSUE,
    WHITE,
    Level,
    Pixels,
    Placement,
    Scan,
    UnsupportedSlideError,
    check_block,
    downsample,
    flatten,
)

JPEG2000 = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000)
MICRONS = {"nm": 1e-3, "µm": 1.0, "μm": 1.0, "um": 1.0, "micron": 1.0, "\\u00B5m": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}
MICRONS_PER_RESOLUTION_UNIT = {2: 25_400.0, 3: 1e4, 4: 1e3, 5: 1.0}
STRIP_BLOCK = 128
MAX_PAGES = 100_000

# What tifffile logs about a bad file reaches the user as a SlideError.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def _open(path: Path) -> tifffile.TiffFile:
    """Open a TIFF whose chain of pages ends. tifffile would follow a circular one for ever."""
    tiff = tifffile.TiffFile(path)
    try:
        tiff.pages[MAX_PAGES]
    except IndexError:
        return tiff
    tiff.close()
    raise ValueError(f"its pages form a circle, or are more than {MAX_PAGES:,}")


def read_tiff(path: Path) -> Scan:
    tiff = _open(path)
    try:
        pyramid = _pyramid(tiff)
        base = pyramid[0][0].keyframe
        size = (base.imagewidth, base.imagelength)
        levels = tuple(replace(_level(tiff, pages, size), stated=_stated(pages[0].keyframe, base)) for pages in pyramid)
        profile = base.iccprofile
        return Scan("tiff", levels, _mpp(tiff, base), tiff.close, lambda: profile)
    except BaseException:
        tiff.close()
        raise


def _pyramid(tiff: Any) -> list[list[Any]]:
    """The pages of each level, from fine to coarse: one page, or one for each of red, green and blue."""
    if not tiff.series:
        raise ValueError("it holds no image")

    def area(page: Any) -> int:
        return page.keyframe.imagewidth * page.keyframe.imagelength

    # Aperio's label and overview follow the scan, and are larger than a small one.
    main = tiff.series[0] if tiff.is_svs else max(tiff.series, key=area)
    if main.keyframe.is_reduced:  # padding can make a reduced level larger than a small level 0
        main = next((s for s in tiff.series if not s.keyframe.is_reduced and area(s) > area(main) / 2), main)
    scenes = [scene for scene in tiff.series if area(scene) > area(main) / 20 and not NOT_TISSUE.search(scene.name)]
    scenes = [scene for scene in scenes if not scene.keyframe.is_reduced]
    if tiff.is_ome and len(scenes) > 1:
        raise UnsupportedSlideError(f"holds {len(scenes)} separate scenes")
    extra = {axis: size for axis, size in zip(main.axes, main.shape, strict=True) if axis not in "YX" and size > 1}
    if extra not in ({}, {"S": 3}, {"S": 4}, {"C": 3}) or main.is_multifile:
        raise UnsupportedSlideError(f"is a stack of channels or planes (axes {main.axes}, shape {main.shape}), not RGB")
    base = main.keyframe
    pyramid = {area(level): list(level.pages) for level in main.levels}
    # tifffile misses levels whose order or steps are unusual.
    for page in (series.keyframe for series in tiff.series):
        in_proportion = abs(page.imagewidth * base.imagelength - page.imagelength * base.imagewidth) < sum(base.shape)
        coarser = page.is_tiled and (tiff.is_svs or page.is_reduced) and area(page) < area(base)
        if coarser and in_proportion and "C" not in extra:
            pyramid.setdefault(area(page), [page])
    finest, *rest = (pyramid[pixels] for pixels in sorted(pyramid, reverse=True))
    # Some Aperio files lack tiles in coarse levels where there is tissue.
    return [finest, *(pages for pages in rest if not tiff.is_svs or all(pages[0].databytecounts))]


def _level(tiff: Any, pages: list[Any], base: tuple[int, int]) -> Level:
    key = pages[0].keyframe
    descriptor = tiff.filehandle.fileno()
    _check(key)
    if any(np.add(page.dataoffsets, page.databytecounts).max() > tiff.filehandle.size for page in pages):
        raise ValueError("its pixels run past the end of the file")
    if not any(key.databytecounts):
        raise ValueError("its pixels were never written")
    size = (key.imagewidth, key.imagelength)
    width, height = (key.tilewidth, key.tilelength) if key.is_tiled else (size[0], key.rowsperstrip)
    across = math.ceil(size[0] / width)
    per_plane = across * math.ceil(size[1] / height)
    # A channel is a page of its own, a run of one page's segments, or interleaved with the others.
    planes = [(page, plane * per_plane) for page in pages for plane in range(key.shaped[0])]

    def segment(page: Any, index: int) -> bytes:
        return os.pread(descriptor, page.databytecounts[index], page.dataoffsets[index])

    def decode_any(column: int, row: int, reduction: int = 1) -> Pixels | None:
        channels = []
        for page, first in planes:
            index = first + row * across + column
            if not (data := segment(page, index)):
                return None
            channels.append(key.decode(data, index, jpegtables=page.jpegtables)[0][0])
        return _rgb(channels[0] if len(channels) == 1 else np.concatenate(channels, axis=-1), key)

    def read_uncompressed(strip: int) -> Pixels:
        rows = min(STRIP_BLOCK, size[1] - strip * STRIP_BLOCK)
        row_bytes = width * key.samplesperpixel
        data = os.pread(descriptor, rows * row_bytes, key.dataoffsets[0] + strip * STRIP_BLOCK * row_bytes)
        return _rgb(np.frombuffer(data, np.uint8).reshape(rows, width, -1), key)

    def decode_scaled(column: int, row: int, reduction: int) -> Pixels | None:
        if not (data := segment(key, row * across + column)):
            return None
        if key.compression == COMPRESSION.JPEG:
            return codecs.decode_jpeg(data, header, reduction)
        return codecs.decode_jpeg2000(data, key.compression == COMPRESSION.APERIO_JP2000_YCBC, reduction)

    step = downsample(base, size)
    if not key.is_tiled and len(planes) == 1 and key.is_final:
        return _stripped(size, step, STRIP_BLOCK, read_uncompressed)
    check_block(width, height)
    if not key.is_tiled:
        return _stripped(size, step, height, lambda strip: decode_any(0, strip))
    level = Level(size, step, (width, height), decode_any, block_bytes=pages[0].databytecounts[:per_plane])
    if len(planes) == 1 and key.samplesperpixel == 3:
        if key.compression == COMPRESSION.JPEG:
            header = codecs.jpeg_header(key.photometric == PHOTOMETRIC.RGB, key.jpegtables)
            return replace(level, decode=decode_scaled, max_reduction=codecs.JPEG_REDUCTION)
        if key.compression in JPEG2000:
            most = codecs.jpeg2000_reduction(segment(key, int(np.argmax(key.databytecounts))))
            # Subsampled colour needs an even width.
            return replace(level, decode=decode_scaled, max_reduction=math.gcd(most, width // 2), wavelet=True)
    return level


def _stated(page: Any, base: Any) -> Placement | None:
    """The step that a level's resolution tags give."""
    own = _tagged_spacing(page)
    full = _tagged_spacing(base)
    if not own or not full or not all(full) or page.resolutionunit != base.resolutionunit:
        return None
    return Placement((own[0] / full[0], own[1] / full[1]))


def _tagged_spacing(page: Any, unit: float = 1) -> tuple[float, float] | None:
    """The size of a pixel, where the page's resolution unit measures `unit`."""
    resolutions = [page.tags.valueof(tag) for tag in ("XResolution", "YResolution")]
    if not all(isinstance(resolution, tuple) and len(resolution) == 2 for resolution in resolutions):
        return None
    x, y = (unit * length / pixels if pixels else 0.0 for pixels, length in resolutions)
    return x, y


def _stripped(
    size: tuple[int, int], step: tuple[float, float], rows: int, decode_strip: Callable[[int], Pixels | None]
) -> Level:
    """Regroup strips of any height into blocks that halve evenly."""
    strip = lru_cache(maxsize=1)(decode_strip)

    def decode(column: int, row: int, reduction: int) -> Pixels:
        top = row * STRIP_BLOCK
        bottom = min((row + 1) * STRIP_BLOCK, size[1])
        block = np.full((bottom - top, size[0], 3), WHITE, np.uint8)
        for index in range(top // rows, (bottom - 1) // rows + 1):
            start = max(top, index * rows)
            stop = min(bottom, (index + 1) * rows)
            if (pixels := strip(index)) is not None:
                block[start - top : stop - top] = pixels[start - index * rows : stop - index * rows]
        return block

    return Level(size, step, (math.ceil(size[0] / STRIP_BLOCK) * STRIP_BLOCK, STRIP_BLOCK), decode)


def _check(page: Any) -> None:
    sizes = page.imagewidth, page.imagelength, page.tilewidth, page.tilelength, page.rowsperstrip
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise ValueError("its sizes are negative, or not whole numbers")
    if page.compression != COMPRESSION.NONE and page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise UnsupportedSlideError(f"uses TIFF compression {int(page.compression)}, for which there is no decoder")
    if page.dtype != np.uint8 or page.bitspersample != 8:
        raise UnsupportedSlideError(f"has {page.bitspersample}-bit samples ({page.dtype}), not 8-bit colour")
    coded = page.photometric == PHOTOMETRIC.YCBCR and page.compression in (COMPRESSION.JPEG, *JPEG2000)
    if not coded and page.photometric not in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK):
        raise UnsupportedSlideError(f"stores its colours as {getattr(page.photometric, 'name', page.photometric)}")


def _rgb(pixels: Pixels, page: Any) -> Pixels:
    if pixels.shape[-1] == 1:
        return np.repeat(pixels, 3, axis=-1)
    return flatten(pixels) if any(page.extrasamples) else pixels[..., :3]


def _mpp(tiff: Any, page: Any) -> tuple[float, float] | None:
    """The scale in the description, where there is one: resolution tags beside it are often placeholders."""
    text = tiff.pages.first.description
    if stated := re.search(r"(?:[|\n]\s*MPP\s*=|<PixelSizeMicrons>)\s*(\d*[.,]?\d+(?:[eE][+-]?\d+)?)", text):
        return (float(stated[1].replace(",", ".")),) * 2
    if tiff.is_ome:
        images = tifffile.xml2dict(text)["OME"]["Image"]
        for pixels in (image["Pixels"] for image in (images if isinstance(images, list) else [images])):
            if pixels["SizeX"] == page.imagewidth and {"PhysicalSizeX", "PhysicalSizeY"} <= pixels.keys():
                x, y = (
                    pixels[f"PhysicalSize{axis}"] * MICRONS.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                    for axis in "XY"
                )
                return x, y
    unit = MICRONS_PER_RESOLUTION_UNIT.get(page.resolutionunit) or MICRONS.get(
        (tiff.imagej_metadata or {}).get("unit", "")
    )
    return _tagged_spacing(page, unit) if unit else None
