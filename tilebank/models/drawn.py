"""The fixed, drawn inputs whose vectors a model keeps. Stores depend on every value, so these never change."""

import hashlib

import numpy as np
from numpy.typing import NDArray

# Pink with purple nuclei, brown with blue ones, and pale: the colours of the ground and of the spots.
STAINS = (((226, 150, 196), (88, 48, 138)), ((168, 122, 84), (84, 104, 170)), ((236, 228, 234), (206, 150, 190)))
SPOTS = 60
BAG_TILES = 12


def drawn_tiles(edge: int) -> NDArray[np.uint8]:
    """Three RGB tiles of round spots on a grainy ground. Whole numbers only, so that every machine draws the same."""
    y, x = np.indices((edge, edge))
    tiles = np.empty((len(STAINS), edge, edge, 3), np.int64)
    for number, (tile, (ground, spot)) in enumerate(zip(tiles, STAINS, strict=True)):
        tile[:] = ground
        for left, top, size in noise(f"spots {number}", SPOTS, 3):
            radius = edge * (2 + size % 6) // 160
            tile[(x - left * edge // 256) ** 2 + (y - top * edge // 256) ** 2 <= radius**2] = spot
        tile += noise(f"grain {number}", edge, edge, 3) // 8 - 16
    return tiles.astype(np.uint8)


def drawn_bag(width: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """A slide encoder's input: some tile vectors, and their x and y in tile edges."""
    positions = np.stack(np.divmod(np.arange(BAG_TILES), 4)[::-1], axis=1)
    return (noise("bag", BAG_TILES, width) / 128 - 1).astype(np.float32), positions.astype(np.float32)


def noise(name: str, *shape: int) -> NDArray[np.int64]:
    """Numbers from 0 to 255. NumPy does not promise to keep its generators' streams, and a hash does."""
    stream = hashlib.shake_128(name.encode()).digest(int(np.prod(shape)))
    return np.frombuffer(stream, np.uint8).reshape(shape).astype(np.int64)
