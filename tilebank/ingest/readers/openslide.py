"""Every scanner format that OpenSlide reads."""

from functools import partial
from pathlib import Path

import numpy as np
import openslide

from tilebank.ingest.readers.scan import (
    Level,
    Pixels,
    Placement,
    Scan,
    UnsupportedSlideError,
    check_block,
    downsample,
    flatten,
)

BLOCK = 512
# Formats that exporters and converters write too, so that a level need not be what the header says.
CONVERTED = ("aperio", "dicom", "generic-tiff", "philips")


def read_openslide(path: Path) -> Scan:
    try:
        slide = openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        if "unsupported" in str(error).lower():
            raise UnsupportedSlideError(f"is of a kind that OpenSlide does not read ({error})") from error
        raise
    properties = slide.properties
    for level in range(slide.level_count):  # OpenSlide ends the process if it cannot allocate a tile
        check_block(*(int(properties.get(f"openslide.level[{level}].tile-{edge}", 1)) for edge in ("width", "height")))

    def decode(level: int, column: int, row: int, reduction: int) -> Pixels:
        step = BLOCK * slide.level_downsamples[level]
        return flatten(np.asarray(slide.read_region((round(column * step), round(row * step)), level, (BLOCK, BLOCK))))

    vouched = properties[openslide.PROPERTY_NAME_VENDOR] not in CONVERTED
    levels = tuple(
        Level(
            size,
            downsample(slide.dimensions, size),
            (BLOCK, BLOCK),
            partial(decode, level),
            stated=Placement((step, step)),
            vouched=vouched,
        )
        for level, (size, step) in enumerate(zip(slide.level_dimensions, slide.level_downsamples, strict=True))
    )
    x, y = properties.get(openslide.PROPERTY_NAME_MPP_X), properties.get(openslide.PROPERTY_NAME_MPP_Y)
    mpp = (float(x), float(y)) if x and y else None
    left, top = (int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")

    def icc_profile() -> bytes | None:
        return slide.read_region((0, 0), 0, (1, 1)).info.get("icc_profile")

    return Scan("openslide", levels, mpp, slide.close, icc_profile, (left, top))
