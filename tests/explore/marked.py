"""A synthetic slide with a green square that is exactly one tile, and a store that knows which."""

import numpy as np

from tilebank.demo.synthetic import write_slide
from tilebank.store.records import Slide
from tilebank.store.write.batch import WriteBatch
from tilebank.store.write.entries import Embedding
from tilebank.store.write.own_arrays import add_arrays

MPP = (0.5, 0.625)
SIZE_UM = (2000, 1500)
TILE_UM = 100
MARK = (1650, 1150)  # the corner of the green tile, far from the slide's
GREEN = (0, 170, 0)


def grid(step):
    x, y = np.meshgrid(*(np.arange(0, size - TILE_UM + 1, step, dtype=float) for size in SIZE_UM))
    return np.c_[x.ravel(), y.ravel()]


def write_marked(path):
    width, height = np.divide(SIZE_UM, MPP).astype(int)
    image = np.full((height, width, 3), (225, 190, 215), np.uint8)
    (left, top), (right, bottom) = np.divide([MARK, np.add(MARK, TILE_UM)], MPP).astype(int)
    image[top:bottom, left:right] = GREEN
    write_slide(path, image, MPP)
    return path


def add_slide(store, slide_id, path, xy, vectors=None, *, patient_id=None, tile_um=TILE_UM, tile_labels=None, **header):
    """Store vectors with the path of their slide's file, without the cost of an encoder."""
    slide = Slide("a", slide_id, patient_id or f"of-{slide_id}", path=path and str(path), **header)
    vectors = np.random.default_rng([*slide_id.encode()]).normal(size=(len(xy), 16)) if vectors is None else vectors
    with WriteBatch(store.bank) as batch:
        embedding = Embedding("m", vectors.astype(np.float32), {})
        add_arrays(batch, slide, embedding, xy=xy, tile_um=tile_um, tiling=None, tile_labels=tile_labels, replace=False)
    return store.bank.snapshot.get(Slide, "a", slide_id)


def box_of(mask):
    """The (left, top, right, bottom) of the true pixels."""
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
