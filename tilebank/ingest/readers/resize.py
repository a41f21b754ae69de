"""Antialiased bicubic resampling of a fractional box."""

from functools import lru_cache, partial

import cv2
import numpy as np
from PIL import Image

from tilebank.ingest.readers.scan import Pixels

try:  # Pillow's filter in SIMD, five times as fast. It has no wheels for Linux on ARM.
    import cykooz_resizer as simd
except ImportError:
    simd = None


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
