"""Drawing a synthetic section of a gut wall: glands, stroma, muscle and fat, with lymph follicles and maybe a tumour.

A pixel is a micron. The section is drawn as amounts of haematoxylin and eosin, which a `Stain` turns into colour.
"""

from enum import IntEnum
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilebank.demo.synthetic import GLASS
from tilebank.ingest.readers.scan import Pixels

Kind = IntEnum("Kind", "GLASS GLANDS STROMA MUSCLE FAT LYMPH TUMOUR", start=0)
Dyes = tuple[float, float]  # haematoxylin and eosin, from 0 to 255
GROUND: list[Dyes] = [(0, 0), (22, 60), (6, 50), (14, 120), (0, 3), (60, 40), (24, 70)]  # of each kind
CLEAR: Dyes = (2, 4)
STEP = 8  # the plan of a section has a cell for every so many pixels


class Stain(NamedTuple):
    """How much red, green and blue each dye absorbs."""

    haematoxylin: tuple[float, float, float]
    eosin: tuple[float, float, float]


class Section:
    """One piece of tissue on glass. `tumour` is its tumour's outline in pixels, or None."""

    def __init__(self, width: int, height: int, seed: int, with_tumour: bool) -> None:
        self._random = np.random.default_rng(seed)
        self._cells = (width // STEP, height // STEP)
        self._plan, self._grain = self._lay_out()
        self.tumour = self._plant_tumour() if with_tumour else None
        ground = np.array(GROUND, np.float32)[self._plan] * (1 + 0.12 * self._noise(40))[..., None]
        self._dyes = cv2.resize(cv2.GaussianBlur(ground, (0, 0), 1.5).clip(0, 255).astype(np.uint8), (width, height))
        self._draw_fat()
        self._draw_fibres()
        self._draw_glands()
        self._draw_tumour()

    def stained(self, stain: Stain) -> Pixels:
        """The picture, by the law of Beer and Lambert. No two slides are stained equally strongly."""
        absorbed = cv2.transform(cv2.blur(self._dyes, (2, 2)), np.transpose(stain) * self._random.uniform(0.9, 1.1, 2))
        light = np.exp(-np.arange(256) / 100)[:, None, None] * GLASS
        return np.asarray(cv2.LUT(absorbed, light.astype(np.uint8)), np.uint8)

    def _noise(self, waves: int) -> NDArray:
        """A smooth random field over the plan, with about so many ups and downs across."""
        coarse = self._random.standard_normal((waves, waves), np.float32)
        return cv2.resize(coarse, self._cells, interpolation=cv2.INTER_CUBIC)

    def _lay_out(self) -> tuple[NDArray, NDArray]:
        """Each cell's kind, and the angle at which its layer runs."""
        x, y = np.meshgrid(*(np.linspace(-1, 1, cells) for cells in self._cells))
        turn, bend = self._random.uniform(-0.6, 0.6) + np.pi * self._random.integers(2), self._random.uniform(-0.3, 0.3)
        depth = y * np.cos(turn) + x * np.sin(turn) + bend * (x * x - 0.2) + 0.07 * self._noise(5)
        plan = 1 + np.digitize(depth + 0.02 * self._noise(16), (-0.25, 0.1, 0.45)).astype(np.uint8)
        radius = np.hypot(x, y) + 0.085 * self._noise(6) + 0.025 * self._noise(18) + 0.006 * self._noise(70)
        plan[radius > 0.76] = Kind.GLASS
        for row, column in self._random.choice(np.argwhere((plan == Kind.STROMA) & (radius < 0.65)), 2).tolist():
            axes, angle = self._random.uniform(240, 400, 2) / STEP, self._random.uniform(0, 180)
            cv2.ellipse(plan, ((column, row), axes.tolist(), angle), (Kind.LYMPH,), -1)
        down, across = np.gradient(depth)
        return plan, np.arctan2(down, across) + np.pi / 2 + 0.25 * self._noise(24)

    def _plant_tumour(self) -> NDArray:
        inland = cv2.distanceTransform(self._plan, cv2.DIST_L2, 3)
        centre = self._random.choice(np.argwhere(inland > 0.5 * inland.max()))[::-1]
        turn = np.linspace(0, 2 * np.pi, 90, endpoint=False)
        lobes = sum(np.sin(count * turn + self._random.uniform(0, 7)) * 0.2 / count for count in (2, 3, 5, 8))
        radius = inland.max() * self._random.uniform(0.32, 0.42) * (1 + lobes)
        outline = (centre + radius[:, None] * _heading(turn)).round().astype(np.int32)
        cv2.fillPoly(self._plan, [outline], (Kind.TUMOUR,))
        return outline * STEP

    def _at(self, field: NDArray, points: NDArray) -> NDArray:
        column, row = (points // STEP).astype(int).clip(0, np.subtract(self._cells, 1)).T
        return field[row, column]

    def _scatter(self, kind: Kind, per_mm2: float) -> NDArray:
        """Random points in one kind of tissue."""
        cells = np.argwhere(self._plan == kind)[:, ::-1]
        count = round(per_mm2 * len(cells) * STEP**2 / 1e6)
        return (self._random.choice(cells, count) + self._random.random((count, 2))) * STEP

    def _lattice(self, spacing: float, jitter: float) -> NDArray:
        """Points all over the slide, which keep their distance."""
        x, y = np.meshgrid(*(np.arange(0.0, cells * STEP, spacing) for cells in self._cells))
        x[::2] += spacing / 2
        return np.column_stack([x.ravel(), y.ravel()]) + self._random.normal(0, jitter * spacing, (x.size, 2))

    def _strokes(self, points: NDArray, angles: ArrayLike, length: float, width: int, dyes: Dyes) -> None:
        """Rounded strokes, such as fibres or nuclei, in three shades."""
        half = _heading(angles) * length * self._random.uniform(0.25, 0.75, (len(points), 1))
        ends = np.stack([points - half, points + half], 1).astype(np.int32)
        for first, shade in enumerate((0.75, 1, 1.2)):
            cv2.polylines(self._dyes, list(ends[first::3]), False, np.multiply(dyes, shade).tolist(), width)

    def _nuclei(self, points: NDArray, length: float, width: int, dyes: Dyes) -> None:
        self._strokes(points, self._random.uniform(0, np.pi, len(points)), length, width, dyes)

    def _draw_fat(self) -> None:
        centres = self._lattice(70, 0.22)
        cells = cv2.Subdiv2D((-500, -500, self._dyes.shape[1] + 1000, self._dyes.shape[0] + 1000))
        cells.insert(centres.tolist())
        facets, middles = cells.getVoronoiFacetList([])
        is_fat = self._at(self._plan, np.array(middles)) == Kind.FAT
        walls = [np.array(wall, np.int32) for wall, kept in zip(facets, is_fat, strict=True) if kept]
        cv2.polylines(self._dyes, walls, True, (18, 95), 4)
        self._nuclei(np.array([wall[0] for wall in walls]).reshape(-1, 2), 6, 4, (150, 40))

    def _draw_fibres(self) -> None:
        for kind, per_mm2, length, width, dyes in (
            (Kind.STROMA, 900, 50, 3, CLEAR),
            (Kind.STROMA, 2200, 50, 2, (8, 95)),
            (Kind.STROMA, 600, 9, 3, (150, 40)),
            (Kind.MUSCLE, 1300, 90, 5, (16, 135)),
            (Kind.MUSCLE, 260, 120, 2, (4, 25)),
            (Kind.MUSCLE, 800, 18, 3, (130, 70)),
            (Kind.TUMOUR, 900, 40, 3, (12, 90)),
        ):
            points = self._scatter(kind, per_mm2)
            angles = self._at(self._grain, points) + self._random.normal(0, 8 / length, len(points))
            self._strokes(points, angles, length, width, dyes)
        self._nuclei(self._scatter(Kind.GLANDS, 3500), 2, 4, (150, 40))
        self._nuclei(self._scatter(Kind.LYMPH, 20_000), 1, 4, (175, 40))

    def _draw_glands(self) -> None:
        centres = self._lattice(115, 0.07)
        for centre in centres[self._at(self._plan, centres) == Kind.GLANDS]:
            turn = np.linspace(0, 2 * np.pi, 33, endpoint=False) + self._random.uniform(0, 1)
            rim = _heading(turn) @ (np.eye(2) * 45 + self._random.normal(0, 4.5, (2, 2)))
            for share, dyes in (1.1, (45, 75)), (0.75, (22, 42)), (0.25, CLEAR):
                cv2.fillPoly(self._dyes, [(centre + share * rim).astype(np.int32)], dyes)
            goblets = self._random.random(len(rim)) < 0.25
            self._strokes(centre + 0.55 * rim[goblets], turn[goblets], 10, 8, (10, 12))
            self._strokes(centre + 0.93 * rim, turn, 7, 4, (160, 50))

    def _draw_tumour(self) -> None:
        """Ragged nests of large, crowded nuclei."""
        points = self._scatter(Kind.TUMOUR, 7000)
        nests = points[self._at(self._noise(60), points) > -0.55]
        self._nuclei(nests, 8, 22, (55, 75))
        self._nuclei(nests[::2], 6, 9, (135, 55))
        self._nuclei(nests[1::4], 5, 6, (185, 55))


def _heading(angles: ArrayLike) -> NDArray:
    return np.stack([np.cos(angles), np.sin(angles)], -1)
