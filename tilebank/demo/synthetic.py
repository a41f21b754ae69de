"""Drawing synthetic H&E-like tissue and saving it as a slide, for the demo and for tests."""

import os
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import tifffile

from tilebank.ingest.readers.scan import Pixels

GLASS = (243, 242, 244)
EOSIN = (226, 150, 190)
HAEMATOXYLIN = (92, 56, 140)


def draw_tissue(
    width: int, height: int, mpp: float = 1.0, seed: int = 0, *, nuclei: float = 2500, margin: float = 0.1
) -> Pixels:
    """A rounded piece of pink stroma with so many `nuclei` per mm², on glass.

    `margin` is the share of each side left bare. With 0, tissue fills the picture.
    """
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 256, (int(height * mpp / 5) + 2, int(width * mpp / 5) + 2), np.uint8)
    stain = np.linspace(0.35, 1.35, 256)[:, None]
    palette = (GLASS + stain * np.subtract(EOSIN, GLASS)).astype(np.uint8)
    image = cv2.applyColorMap(cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC), palette[:, None])
    count = round(nuclei * width * height * mpp**2 / 1e6)
    shapes = random.uniform((0, 0, 6 / mpp, 5 / mpp, 0, 0.8), (width, height, 11 / mpp, 8 / mpp, 180, 1.3), (count, 6))
    for x, y, long, short, angle, shade in shapes.tolist():
        cv2.ellipse(image, ((x, y), (long, short), angle), [value * shade for value in HAEMATOXYLIN], -1)
    if margin:
        turn = np.linspace(0, 2 * np.pi, 180, endpoint=False)
        radius = (0.5 - margin) * (1 + 0.06 * np.sin(3 * turn + random.uniform(0, 6)) + 0.04 * np.sin(5 * turn))
        outline = (0.5 + radius * np.array([np.cos(turn), np.sin(turn)])).T * (width, height)
        frame = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.int32)
        cv2.fillPoly(image, [frame, outline.astype(np.int32)], GLASS)
    return np.asarray(image, np.uint8)


def write_slide(
    path: str | os.PathLike[str],
    image: Pixels,
    mpp: float | tuple[float, float] | None,
    *,
    downsamples: Sequence[int] = (1, 4),
    **options: Any,
) -> None:
    """Save a pyramidal TIFF of JPEG tiles that OpenSlide can open. `options` go to `tifffile.TiffWriter.write`."""
    options = {"tile": (256, 256), "compression": "jpeg", "photometric": "rgb", "metadata": None} | options
    with tifffile.TiffWriter(path) as tiff:
        for step in downsamples:
            size = (max(1, image.shape[1] // step), max(1, image.shape[0] // step))
            if mpp is not None:
                options |= {"resolution": tuple(1e4 / step / np.broadcast_to(mpp, 2)), "resolutionunit": "CENTIMETER"}
            level = cv2.resize(image[: size[1] * step, : size[0] * step], size, interpolation=cv2.INTER_AREA)
            tiff.write(level, subfiletype=int(step > 1), **options)
