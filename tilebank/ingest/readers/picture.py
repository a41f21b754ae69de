"""Plain images, such as JPEG and PNG. They cannot be read in parts, so each is decoded whole, once."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from tilebank.ingest.readers.codecs import JPEG_REDUCTION
from tilebank.ingest.readers.scan import Level, Pixels, Scan, UnsupportedSlideError, check_block, flatten

BLOCK = 512
MICRONS_PER_INCH = 25_400


def read_picture(path: Path) -> Scan:
    with open_picture(path) as header:
        size = header.size
        info = header.info
        jpeg = header.format == "JPEG"
        if header.mode.startswith(("I", "F")):
            raise UnsupportedSlideError(f"has samples of type {header.mode}, not 8-bit colour")
    check_block(*size)

    @lru_cache(maxsize=1)
    def whole(reduction: int) -> Image.Image:
        with open_picture(path) as image:
            image.draft("RGB", (size[0] // reduction, size[1] // reduction))
            image.load()
        return image

    def decode(column: int, row: int, reduction: int) -> Pixels:
        image = whole(reduction)
        edge = BLOCK // reduction
        x, y = column * edge, row * edge
        block = image.crop((x, y, min(x + edge, image.width), min(y + edge, image.height)))
        return (
            flatten(np.asarray(block.convert("RGBA")))
            if image.has_transparency_data
            else np.asarray(block.convert("RGB"))
        )

    level = Level(size, (1, 1), (BLOCK, BLOCK), decode, JPEG_REDUCTION if jpeg and min(size) >= 64 else 1)
    x, y = info.get("dpi", (0, 0))
    mpp = (MICRONS_PER_INCH / float(x), MICRONS_PER_INCH / float(y)) if x and y else None
    return Scan("picture", (level,), mpp, whole.cache_clear, lambda: info.get("icc_profile"))


def open_picture(path: Path) -> Image.Image:
    """Open an image without Pillow's size limit, which is for photographs. `check_block` takes its place."""
    limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = None
    try:
        return Image.open(path, formats=("JPEG", "PNG", "WEBP", "BMP", "JPEG2000"))
    finally:
        Image.MAX_IMAGE_PIXELS = limit
