"""The frames of one DICOM file: where their bytes are, and their pixels."""

import os
from functools import cached_property
from itertools import pairwise
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import uid
from pydicom.encaps import parse_basic_offsets, parse_fragments

from tilebank.ingest.readers import codecs
from tilebank.ingest.readers.scan import Pixels, UnsupportedSlideError, check_block

PIXEL_DATA = b"\xe0\x7f\x10\x00"
ITEM_HEADER = 8
RAW = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
JPEG_XL = ("1.2.840.10008.1.2.4.110", "1.2.840.10008.1.2.4.111", "1.2.840.10008.1.2.4.112")
COLOURS = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT", "XYB", "MONOCHROME2")


def required(header: Any, keyword: str) -> int:
    """A positive whole number from the header. Raises if there is none."""
    value = header.get(keyword)
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"its header has no valid {keyword}")
    return int(value)


class Frames:
    """The frames of one DICOM file.

    `file` stands where `header` ends, and is not read further until a frame is wanted.
    """

    def __init__(self, header: Any, file: BinaryIO) -> None:
        self.header = header
        self.file = file
        self._start = file.tell()
        self.block = (required(header, "Columns"), required(header, "Rows"))
        self.syntax = header.file_meta.get("TransferSyntaxUID")
        self.samples = header.get("SamplesPerPixel") or 3
        self.colours = header.get("PhotometricInterpretation")
        # A frame's own markers win over the header, which converters get wrong.
        self._jpeg_header = codecs.jpeg_header(self.colours == "RGB")

    def check(self) -> None:
        """Refuse pixels that cannot be decoded, by the true cause."""
        check_block(*self.block)
        known = (*RAW, *JPEG, *JPEG_XL, *uid.JPEG2000TransferSyntaxes, *uid.JPEGLSTransferSyntaxes)
        if self.syntax not in known:
            raise UnsupportedSlideError(f"is coded as {getattr(self.syntax, 'name', None)}, which has no decoder")
        if (bits := self.header.get("BitsAllocated") or 8) != 8:
            raise UnsupportedSlideError(f"has {bits}-bit samples, not 8-bit colour")
        subsampled = self.syntax in RAW and self.colours == "YBR_FULL_422"
        if subsampled or (self.colours and self.colours not in COLOURS) or self.samples not in (1, 3):
            raise UnsupportedSlideError(f"stores its colours as {self.colours}, in {self.samples} samples")

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each frame starts, and then where the last one ends."""
        self.file.seek(self._start)
        if self.file.read(8 if self.syntax == uid.ImplicitVRLittleEndian else 12)[:4] != PIXEL_DATA:
            raise ValueError("it holds no pixels")
        stated = int(self.header.get("NumberOfFrames") or 0)
        end = os.fstat(self.file.fileno()).st_size
        if self.syntax in RAW:
            offsets = np.arange(self.file.tell(), end + 1, self.block[0] * self.block[1] * self.samples)
            offsets = offsets[: stated + 1] if stated else offsets
        else:
            offsets = self._fragment_offsets(stated)
        if (held := int(np.count_nonzero(offsets[1:] <= end))) < max(stated, 1):
            raise ValueError(f"it holds {held:,} of its {max(stated, 1):,} frames")
        return offsets

    def _fragment_offsets(self, stated: int) -> np.ndarray:
        parse_basic_offsets(self.file)
        count, starts = parse_fragments(self.file)
        if not count:
            raise ValueError("it holds no pixels")
        end = starts[-1] + ITEM_HEADER + int.from_bytes(self._read(starts[-1] + 4, 4), "little")
        if count > stated:  # a frame may come in several fragments, of which the first has the codec's signature
            signature = self._read(starts[0] + ITEM_HEADER, 2)
            starts = [start for start in starts if self._read(start + ITEM_HEADER, 2) == signature]
        return np.array([*starts, end])

    def _read(self, offset: int, length: int) -> bytes:
        return os.pread(self.file.fileno(), length, offset)

    def decode(self, index: int, reduction: int = 1) -> Pixels:
        """The RGB pixels of one frame. Only JPEG can be reduced."""
        start, end = self.offsets[index : index + 2].tolist()
        data = self._read(start, end - start)
        if self.syntax in RAW:
            return self._rgb(self._unpack(data))
        data = _joined(data)
        if self.syntax in JPEG:
            return codecs.decode_jpeg(data, self._jpeg_header, reduction)
        if self.syntax in JPEG_XL:
            return self._rgb(imagecodecs.jpegxl_decode(data), converted=True)
        if self.syntax in uid.JPEGLSTransferSyntaxes:
            return self._rgb(imagecodecs.jpegls_decode(data))
        ycbcr = self.colours in ("YBR_FULL", "YBR_FULL_422")
        return self._rgb(codecs.decode_jpeg2000(data, ycbcr, 1), converted=True)

    def _unpack(self, data: bytes) -> Pixels:
        (width, height) = self.block
        values = np.frombuffer(data, np.uint8)
        if self.header.get("PlanarConfiguration"):
            return np.ascontiguousarray(values.reshape(-1, height, width).transpose(1, 2, 0))
        return values.reshape(height, width, -1)

    def _rgb(self, pixels: Pixels, *, converted: bool = False) -> Pixels:
        pixels = np.atleast_3d(pixels)
        if pixels.shape[2] == 1:
            return np.repeat(pixels, 3, axis=2)
        if self.colours == "YBR_FULL" and not converted:
            return np.asarray(Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes()).convert("RGB"))
        return pixels


def _joined(items: bytes) -> bytes:
    """The contents of a run of fragments."""
    starts = [0]
    while starts[-1] < len(items):
        starts.append(starts[-1] + ITEM_HEADER + int.from_bytes(items[starts[-1] + 4 : starts[-1] + 8], "little"))
    return b"".join(items[start + ITEM_HEADER : end] for start, end in pairwise(starts))
