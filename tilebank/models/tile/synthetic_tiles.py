"""Synthetic tiles that look enough like H&E to calibrate int8 on, and hold nothing of a patient."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from tilebank.models.drawn import noise

# The optical density of each stain in red, green and blue (Ruifrok and Johnston, 2001).
HAEMATOXYLIN, EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.15, 0.95, 0.30])
# Of each tile: the size of its nuclei in 224ths of the edge, how crowded they are, how much is glass, and its eosin.
TISSUES = ((2.5, 0.6, 0.8, 0.55), (5.0, 1.1, 1.5, 0.8))


def synthetic_tiles(edge: int) -> NDArray[np.uint8]:
    """Two RGB tiles of nuclei in fibrous stroma, with gaps."""
    tiles = []
    for number, (size, sparseness, cover, eosin) in enumerate(TISSUES):

        def field(name: str, high: float, wide: float, number: int = number) -> NDArray[np.float64]:
            sigmas = (high * edge / 224, wide * edge / 224)
            smooth = gaussian_filter(noise(f"{name} {number}", edge, edge).astype(float), sigmas, mode="wrap")
            return (smooth - smooth.mean()) / max(smooth.std(), 1e-9)

        tissue = _step(field("gaps", 6 * size, 4 * size) + 0.5 * field("clefts", size, 2 * size) + cover)
        nuclei = _step(field("nuclei", size, size) - sparseness)
        fibres = field("fibres", *((size / 2, 2 * size) if number % 2 else (2 * size, size / 2)))
        grain = field("grain", size / 3, size / 3)
        blue = nuclei * (1.2 + 0.25 * grain) + 0.2 + 0.07 * field("cytoplasm", size, size)
        pink = eosin * (1 + 0.3 * fibres + 0.2 * grain) * (1 - 0.5 * nuclei)
        density = tissue[..., None] * (blue[..., None] * HAEMATOXYLIN + pink[..., None] * EOSIN).clip(0)
        tiles.append(243 * np.exp(-density) + 2 * field("sensor", 0.5, 0.5)[..., None])
    return np.stack(tiles).round().clip(0, 255).astype(np.uint8)


def _step(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """From 0 to 1 around zero, as softly as an edge is under a microscope."""
    return (0.5 + 2 * values).clip(0, 1)
