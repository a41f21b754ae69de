"""Large slides in Aperio's layout, put together from real H&E images. Each is built once and kept."""

import math
from functools import cache, partial
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile

from benchmarks.harness import DATA, SCRATCH
from tilebank.demo.synthetic import write_slide

BLOCK, DOWNSAMPLES = 240, (1, 4, 16)
# One block of the coarsest level, so that each level of a scene is encoded once however often it appears.
SCENE = BLOCK * DOWNSAMPLES[-1]
GLASS = -1
# The TIFF tags and the encoder of each codec. `rgb` is the JPEG that most Aperio scanners write.
CODINGS = {
    "jpeg": (
        {"compression": "jpeg", "photometric": "ycbcr", "subsampling": (2, 2)},
        partial(imagecodecs.jpeg8_encode, level=75, subsampling=(2, 2)),
    ),
    "rgb": (
        {"compression": "jpeg", "photometric": "rgb", "compressionargs": {"outcolorspace": "rgb"}},
        partial(imagecodecs.jpeg8_encode, level=70, colorspace="rgb", outcolorspace="rgb", subsampling=(1, 1)),
    ),
    "jpeg2000": (
        {"compression": 33005, "photometric": "rgb"},
        partial(imagecodecs.jpeg2k_encode, level=40, codecformat="j2k", reversible=False, resolutions=6),
    ),
}


def mosaic(
    mpp: float, edge: int = 20_160, *, tissue: float = 1.0, codec: str = "jpeg", seed: int = 0, pyramid: bool = True
) -> Path:
    """A square slide of `edge` px with levels 1, 4 and 16, or without a `pyramid` only the first.

    `tissue` is the share of scenes that are not bare glass, and `codec` is one of CODINGS. The pixels are the same
    whatever `mpp` is claimed.
    """
    path = SCRATCH / f"mosaic-{edge}px-{mpp}mpp-{tissue}-{codec}-{seed}{'' if pyramid else '-flat'}.svs"
    if path.exists():
        return path
    random, count = np.random.default_rng(seed), math.ceil(edge / SCENE)
    layout = random.integers(len(_scenes()) - 1, size=(count, count))
    layout.flat[math.ceil(tissue * layout.size) :] = GLASS
    header = f"Aperio Image Library\n{edge}x{edge} ({BLOCK}x{BLOCK})|AppMag = {round(10 / mpp)}|MPP = {mpp}"
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(unfinished := path.with_suffix(".partial")) as tiff:
        for step in DOWNSAMPLES if pyramid else (1,):
            size, across = edge // step, SCENE // step // BLOCK
            blocks = (
                _block(layout[row // across, column // across], step, row % across, column % across, codec)
                for row, column in np.ndindex((math.ceil(size / BLOCK),) * 2)
            )
            options = {"dtype": "uint8", "tile": (BLOCK, BLOCK), "description": header, "metadata": None}
            tiff.write(blocks, shape=(size, size, 3), **options, **CODINGS[codec][0])
            if step == 1:
                thumbnail = np.vstack([np.hstack([_scenes()[scene][::128, ::128] for scene in row]) for row in layout])
                tiff.write(thumbnail, photometric="rgb", description=header, metadata=None)
    return unfinished.rename(path)


def true_scale(quality: int, colour: str) -> Path:
    """A 40x pyramid of real H&E at its true size, in JPEG. `colour` is `RGB`, `4:4:4` or `4:2:0`.

    A mosaic that claims 40x packs its 0.69 mpp images' detail 2.8 times closer, which is harder on a coarse level.
    """
    path = SCRATCH / f"true-scale-{quality}-{colour.replace(':', '')}.tif"
    if not path.exists():
        halves = np.hstack([_scenes()[scene][1200:2700, 1500:2250] for scene in (0, 2)])
        image = cv2.resize(halves, None, fx=0.69 / 0.25, fy=0.69 / 0.25, interpolation=cv2.INTER_CUBIC)
        coding = {"level": quality} | ({"outcolorspace": "rgb"} if colour == "RGB" else {})
        subsampling = (2, 2) if colour == "4:2:0" else (1, 1)
        write_slide(path.with_suffix(".partial"), image, 0.25, compressionargs=coding, subsampling=subsampling)
        path.with_suffix(".partial").rename(path)
    return path


@cache
def _scenes() -> list[np.ndarray]:
    """The square of each image that is richest in tissue, its mirror image, and last a square of glass."""
    scenes = []
    for file in sorted(DATA.glob("spatial/*/*/*.jpg")):
        image = cv2.imread(str(file), cv2.IMREAD_COLOR_RGB)
        cells = SCENE // 64
        stained = cv2.boxFilter((image[::64, ::64, 1] < 185).astype(np.float32), -1, (cells, cells), anchor=(0, 0))
        stained = stained[:-cells, :-cells]
        top, left = np.multiply(np.unravel_index(stained.argmax(), stained.shape), 64)
        scene = image[top : top + SCENE, left : left + SCENE].copy()
        scenes += [scene, scene[:, ::-1].copy()]
    noise = np.random.default_rng(0).integers(240, 245, (SCENE, SCENE, 1), np.uint8)
    return [*scenes, np.repeat(noise, 3, axis=2)]


@cache
def _block(scene: int, step: int, row: int, column: int, codec: str) -> bytes:
    span = BLOCK * step
    source = _scenes()[scene][row * span : (row + 1) * span, column * span : (column + 1) * span]
    return bytes(CODINGS[codec][1](cv2.resize(source, (BLOCK, BLOCK), interpolation=cv2.INTER_AREA)))
