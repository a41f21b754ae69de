"""Decoding one JPEG or JPEG 2000 block at a fraction of its size, which costs a fraction of the time."""

import io
import struct

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image, Jpeg2KImagePlugin

from tilebank.ingest.readers.scan import Pixels, check_block

JPEG_REDUCTION = 8
START_OF_IMAGE = b"\xff\xd8"
# Adobe's marker for "these channels are RGB". Aperio leaves it out, and decoders then assume YCbCr.
RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
START_OF_CODESTREAM = b"\xff\x4f\xff\x51"
CODING_STYLE = b"\xff\x52"
END_OF_CODESTREAM = b"\xff\xd9"


def jpeg_header(rgb: bool, tables: bytes | None = None) -> bytes:
    """What a block needs in front to stand alone. Markers of its own come later, and so have the last word."""
    return START_OF_IMAGE + (RGB_MARKER if rgb else b"") + (tables[2:-2] if tables else b"")


def decode_jpeg(data: bytes, header: bytes, reduction: int) -> Pixels:
    """Decode a JPEG block, reduced in the DCT domain. Strict, or libjpeg would fill in damaged data with grey."""
    data = header + data[2:]
    if reduction == 1:
        return simplejpeg.decode_jpeg(data, strict=True)
    height, width, _, _ = simplejpeg.decode_jpeg_header(data)
    return simplejpeg.decode_jpeg(
        data, min_width=-(-width // reduction), min_height=-(-height // reduction), strict=True
    )


def jpeg2000_reduction(data: bytes) -> int:
    """The most by which a JPEG 2000 block can be reduced: two to the number of its wavelet levels."""
    position = data.index(START_OF_CODESTREAM) + 2
    while data[position : position + 2] != CODING_STYLE:
        position += 2 + (data[position + 2] << 8 | data[position + 3])
    return 1 << data[position + 9]


def decode_jpeg2000(data: bytes, ycbcr: bool, reduction: int) -> Pixels:
    """Decode a JPEG 2000 block, reduced by leaving out the finest wavelet levels.

    `ycbcr` is for a codestream that does not itself say so.
    """
    right, bottom, left, top = struct.unpack_from(">4I", data, data.index(START_OF_CODESTREAM) + 8)
    check_block(right - left, bottom - top)  # the decoder believes a damaged size, and fills the memory
    full_colour = data[46:48] == b"\x01\x01"  # the second channel is not subsampled
    # imagecodecs spends a quarter less time than Pillow, but neither reduces nor notices a block that ends in zeros.
    if reduction == 1 and full_colour and not ycbcr and data.endswith(END_OF_CODESTREAM):
        return imagecodecs.jpeg2k_decode(data)
    image = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(data))
    image.reduce = reduction.bit_length() - 1
    image.load()
    if ycbcr and full_colour:  # otherwise Pillow converts by itself
        return np.asarray(Image.merge("YCbCr", image.split()).convert("RGB"))
    return np.asarray(image)
