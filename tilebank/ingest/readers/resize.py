"""Resampling: by a power of two, and of a fractional box with an antialiased bicubic filter."""

from functools import lru_cache, partial

import cv2
import numpy as np
from PIL import Image

from tilebank.ingest.readers.scan import Pixels

try:  # Pillow's filter in SIMD, five times as fast. It has no wheels for Linux on ARM.
    import cykooz_resizer as simd
except ImportError:
    simd = None

SMALL_PIXELS = 64 * 64  # up to here, most of Pillow's time is the call itself


def shrink(pixels: Pixels, factor: int) -> Pixels:
    """The mean of each square whose edge is `factor`, a power of two. OpenCV gives Pillow's values, sooner."""
    height, width, _ = pixels.shape
    if height % factor or width % factor or factor > 64 or height * width > SMALL_PIXELS:
        return np.asarray(Image.fromarray(pixels).reduce(factor))
    size = (width // factor, height // factor)
    if factor == 2:
        return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
    # In bytes, OpenCV would round a half to even.
    return (cv2.resize(pixels.astype(np.float32), size, interpolation=cv2.INTER_AREA) + 0.5).astype(np.uint8)


class Bicubic:
    """A bicubic resizer. It keeps its scratch memory between calls, so each thread needs its own."""

    def __init__(self) -> None:
        if simd:
            self.resizer = simd.Resizer()
            self.options = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.catmull_rom), use_alpha=False)
            # Pixels of four bytes fill the SIMD lanes, which more than repays the conversions.
            self.image = partial(simd.ImageData, pixel_type=simd.PixelType.U8x4)
            self.target = lru_cache(maxsize=1)(self.image)

    def __call__(self, pixels: Pixels, box: tuple[float, float, float, float], out: Pixels) -> None:
        height, width, _ = out.shape
        if not simd:
            out[:] = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC, box))
            return
        left, top, right, bottom = box
        self.options.crop_box = simd.CropBox(left, top, right - left, bottom - top)
        source = self.image(*pixels.shape[1::-1], pixels=cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA).tobytes())
        target = self.target(width, height)
        self.resizer.resize(source, target, self.options)
        cv2.cvtColor(np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, 4), cv2.COLOR_RGBA2RGB, out)
