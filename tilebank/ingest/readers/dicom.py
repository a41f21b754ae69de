"""A DICOM whole-slide series of JPEG frames in plain order, read straight from its files."""

import math
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom.encaps import parse_basic_offsets, parse_fragments
from pydicom.uid import JPEGBaseline8Bit, VLWholeSlideMicroscopyImageStorage

from tilebank.ingest.readers import codecs
from tilebank.ingest.readers.scan import Level, Pixels, Placement, Scan, UnsupportedSlideError, downsample
from tilebank.ingest.readers.vendor import read_openslide

PIXEL_DATA_HEADER, ITEM_HEADER = 12, 8
USUAL_ORIENTATION = (0, -1, 0, -1, 0, 0)


def read_dicom(series: tuple[Path, ...]) -> Scan:
    """Other codings and layouts go to OpenSlide."""
    with ExitStack() as stack:
        volumes = []
        for member in series:
            file = stack.enter_context(member.open("rb"))
            header = pydicom.dcmread(file, stop_before_pixels=True)
            if header.get("SOPClassUID") == VLWholeSlideMicroscopyImageStorage and "VOLUME" in header.ImageType:
                volumes.append((header, file))
        if not volumes:
            raise UnsupportedSlideError("is DICOM, but its series holds no whole-slide image (no VOLUME file)")
        base = volumes[0][0]
        levels = [level for header, file in volumes if (level := _level(header, file, base))]
        if len({level.size for level in levels}) < len(volumes):
            return read_openslide(Path(volumes[0][1].name))
        profile = base.get("OpticalPathSequence", [{}])[0].get("ICCProfile")
        return Scan("dicom", tuple(levels), _mpp(base), stack.pop_all().close, lambda: profile)


def _level(header: Any, file: BinaryIO, base: Any) -> Level | None:
    size = (header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows)
    across, down = math.ceil(size[0] / header.Columns), math.ceil(size[1] / header.Rows)
    if (
        header.file_meta.TransferSyntaxUID != JPEGBaseline8Bit
        or header.get("DimensionOrganizationType") != "TILED_FULL"
    ):
        return None
    file.seek(PIXEL_DATA_HEADER, os.SEEK_CUR)
    parse_basic_offsets(file)
    count, offsets = parse_fragments(file)
    if count < header.NumberOfFrames:
        raise ValueError(f"it holds {count:,} of its {header.NumberOfFrames:,} frames")
    if count != across * down:
        return None
    # A frame's own markers win over the header, which converters get wrong.
    jpeg_header = codecs.jpeg_header(header.PhotometricInterpretation == "RGB")

    def decode(column: int, row: int, reduction: int) -> Pixels:
        offset = offsets[row * across + column]
        length = int.from_bytes(os.pread(file.fileno(), ITEM_HEADER, offset)[4:], "little")
        return codecs.decode_jpeg(os.pread(file.fileno(), length, offset + ITEM_HEADER), jpeg_header, reduction)

    step = downsample((base.TotalPixelMatrixColumns, base.TotalPixelMatrixRows), size)
    level = Level(size, step, (header.Columns, header.Rows), decode, codecs.JPEG_REDUCTION)
    return replace(level, stated=_stated(header, base), block_bytes=np.diff(offsets).tolist())


def _stated(header: Any, base: Any) -> Placement | None:
    """Where a level lies by its pixel spacing and by its origin on the glass."""
    own, full = _mpp(header), _mpp(base)
    if not own or not full or not all(full):
        return None
    step = (own[0] / full[0], own[1] / full[1])
    try:
        corners = [each.TotalPixelMatrixOriginSequence[0] for each in (base, header)]
        millimetres = [(each.XOffsetInSlideCoordinateSystem, each.YOffsetInSlideCoordinateSystem) for each in corners]
        axes = np.array(base.get("ImageOrientationSlide") or USUAL_ORIENTATION, float).reshape(2, 3)[:, :2]
        x, y = (axes @ np.diff(np.array(millimetres, float), axis=0)[0] * 1000 / full).tolist()
    except (AttributeError, IndexError, TypeError, ValueError):
        return Placement(step)
    return Placement(step, (x, y))


def _mpp(header: Any) -> tuple[float, float] | None:
    try:
        between_rows, between_columns = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
    except (AttributeError, IndexError, TypeError):
        return None
    return float(between_columns) * 1000, float(between_rows) * 1000
