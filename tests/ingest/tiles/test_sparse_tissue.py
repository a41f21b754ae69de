"""Smears and fat are kept, and what only resembles them is not. Scenes are 4 x 3 tiles at 1 mpp."""

import cv2
import numpy as np
import pytest

from tests.ingest.slides import cut, glass, save
from tilebank.ingest.tiling import Tiling

WIDTH, HEIGHT = 1024, 768
PINK_GLASS, NUCLEUS = (226, 208, 224), (70, 60, 130)
CORNERS = [(x, y) for y in range(0, HEIGHT, 256) for x in range(0, WIDTH, 256)]


def scattered(per_tile, *layers, ground=(243, 242, 244)):
    """In each tile so many objects, each of concentric (radius, colour) discs."""
    image, random = glass(WIDTH, HEIGHT, colour=ground), np.random.default_rng(per_tile)
    for corner in CORNERS:
        for slot in random.permutation(25)[:per_tile]:
            centre = np.add(corner, 28 + 50 * np.array(divmod(slot, 5))) + random.integers(-5, 6, 2)
            for radius, colour in layers:
                cv2.circle(image, centre.tolist(), radius, colour, -1)
    return cv2.GaussianBlur(image, None, 0.8)


def fat(colour, across=80, ground=(243, 242, 244)):
    """The walls between cells that grow from jittered points."""
    seeds = np.ones((HEIGHT, WIDTH), np.uint8)
    points = np.mgrid[0 : HEIGHT - 40 : across, 0 : WIDTH - 40 : across].reshape(2, -1)
    seeds[tuple(points + np.random.default_rng(0).integers(0, 40, points.shape))] = 0
    cell = cv2.distanceTransformWithLabels(seeds, cv2.DIST_L2, 5)[1].astype(np.float32)
    walls = cv2.morphologyEx(cell, cv2.MORPH_GRADIENT, np.ones((3, 3))) > 0
    image = np.where(walls[..., None], np.array(colour, np.uint8), glass(WIDTH, HEIGHT, colour=ground))
    return cv2.GaussianBlur(image, None, 0.8)


def lines(colour, width, ground=(243, 242, 244)):
    image = glass(WIDTH, HEIGHT, colour=ground)
    for top in (60, 350, 640):
        cv2.line(image, (0, top), (WIDTH, top + 45), colour, width, cv2.LINE_AA)
    return cv2.GaussianBlur(image, None, 1.5)


def noisy(ground, spread):
    return np.random.default_rng(0).normal(ground, spread, (HEIGHT, WIDTH, 3)).clip(0, 255).astype(np.uint8)


def mottled():
    stain = cv2.resize(np.random.default_rng(0).uniform(0.8, 1.2, (8, 10)), (WIDTH, HEIGHT))
    return (255 - stain[..., None] * np.subtract(255, PINK_GLASS)).astype(np.uint8)


KEPT = {
    "pink squamous cells": lambda: scattered(3, (20, (235, 185, 195)), (4, NUCLEUS)),
    "cyan squamous cells": lambda: scattered(3, (20, (165, 205, 215)), (4, NUCLEUS)),
    "one small cell": lambda: scattered(1, (11, (215, 195, 225)), (4, NUCLEUS)),
    "many cyan cells": lambda: scattered(9, (22, (150, 200, 205)), (4, NUCLEUS)),
    "lymphocytes": lambda: scattered(4, (3, (92, 56, 140))),
    "pale blue nuclei": lambda: scattered(4, (4, (130, 140, 190))),
    "cells on pink glass": lambda: scattered(3, (4, NUCLEUS), ground=PINK_GLASS),
    "fat": lambda: fat((232, 205, 222)),
    "pale fat": lambda: fat((238, 222, 232)),
    "large fat cells": lambda: fat((232, 205, 222), across=120),
    "fat on pink glass": lambda: fat((215, 175, 205), ground=PINK_GLASS),
}
DROPPED = {
    "noise": lambda: noisy((240, 240, 240), 6),
    "noise on pink glass": lambda: noisy(PINK_GLASS, 3),
    "mottled pink glass": mottled,
    "specks of stain": lambda: scattered(2, (3, NUCLEUS)),
    "black dust": lambda: scattered(6, (3, (50, 50, 55))),
    "brown dust": lambda: scattered(6, (3, (140, 115, 80))),
    "much faint dust": lambda: scattered(25, (3, (215, 215, 218))),
    "dust on pink glass": lambda: scattered(6, (3, (110, 100, 108)), ground=PINK_GLASS),
    "scratches": lambda: fat((226, 226, 228)),
    "a coverslip's edge": lambda: lines((120, 120, 125), 4),
    "a coverslip's edge with a fringe": lambda: lines((150, 135, 175), 4),
    "a coverslip's edge on pink glass": lambda: lines((150, 135, 148), 4, PINK_GLASS),
    "specks of blue ink": lambda: scattered(5, (5, (25, 50, 170))),
    "specks of green ink": lambda: scattered(5, (4, (30, 140, 90))),
    "specks of red ink": lambda: scattered(5, (4, (205, 30, 40))),
    "a thin stroke": lambda: lines((25, 50, 170), 8),
    "a wide navy stroke": lambda: lines((40, 45, 110), 60),
    "a grainy navy stroke": lambda: cv2.subtract(lines((70, 75, 130), 60), noisy((0, 0, 0), 8)),
}


@pytest.mark.parametrize("name", KEPT)
def test_sparse_tissue_is_kept_beside_bare_glass(tmp_path, name):
    image = KEPT[name]()
    bare = glass(WIDTH, 512, colour=np.median(image, axis=(0, 1)))
    assert list(map(tuple, cut(save(tmp_path / "a.tif", np.vstack([image, bare]))).xy.tolist())) == CORNERS


def test_pale_fat_that_looks_as_flat_as_dusty_glass_is_found(tmp_path):
    ground = (246, 246, 246)
    image = np.vstack([scattered(2, (3, (200, 200, 200)), ground=ground), glass(WIDTH, HEIGHT, colour=ground)])
    image[-256:, -256:] = fat((242, 226, 236), ground=ground)[:256, :256]
    assert cut(save(tmp_path / "a.tif", image)).xy.tolist() == [[768, 1280]]


@pytest.mark.parametrize("name", DROPPED)
def test_what_only_resembles_it_is_dropped(tmp_path, name):
    path = save(tmp_path / "a.tif", DROPPED[name]())
    assert len(cut(path).xy) == len(cut(path, Tiling(112)).xy) == 0


@pytest.mark.parametrize("name", ["lymphocytes", "pale fat"])
def test_the_stamp_rule_still_asks_for_edges(tmp_path, name):
    assert len(cut(save(tmp_path / "a.tif", KEPT[name]()), Tiling(background="stamp")).xy) == 0
