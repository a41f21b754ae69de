"""A slide's pyramid and its tiles' pictures, against OpenSlide, and from files that are gone, wrong or stuck."""

import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import openslide
import pytest
from PIL import Image

from tests.explore.marked import MARK, SIZE_UM, TILE_UM, add_slide, box_of, grid, write_marked
from tests.ingest.service.tools import ingest
from tests.ingest.slides import difference, make_slide, reference_tile
from tilebank.errors import QueryError, SlideError
from tilebank.explore.slide.pictures import BLANK_TILE, Pictures
from tilebank.explore.slide.pyramid import EDGE_PX, Square
from tilebank.explore.slide.readers import Readers
from tilebank.explore.slide.recent import Recent
from tilebank.store.records import Slide

CORNER = np.zeros((1, 2))


@pytest.fixture(scope="module")
def pictures():
    with closing(Pictures(Readers(per_file=1))) as pictures:
        yield pictures


def pixels(jpeg):
    return np.asarray(Image.open(io.BytesIO(jpeg)))


def whole(pictures, store, slide, zoom):
    """All pictures of one zoom, put together from the slide's corner."""
    backdrop = pictures.backdrop(store.bank.snapshot, slide)
    pyramid = backdrop.pyramid
    squares = pyramid.squares(zoom, (0, 0, *pyramid.box[2:]))
    picture = Image.new("RGB", ((squares[-1].column + 1) * EDGE_PX, (squares[-1].row + 1) * EDGE_PX), "white")
    for square in filter(pyramid.has, squares):
        part = Image.open(io.BytesIO(pictures.picture(backdrop, square)))
        picture.paste(part, (square.column * EDGE_PX, square.row * EDGE_PX))
    return np.asarray(picture), pyramid.mpp_at(zoom)


def test_every_zoom_of_a_real_slide_is_openslides_level_0_and_nothing_else(pictures, store, data):
    path = data / "slides/CMU-1-Small-Region.svs"
    slide = add_slide(store, "cmu", path, CORNER)
    with openslide.OpenSlide(path) as oracle:
        assert {"label", "macro"} <= set(oracle.associated_images)
        truth = oracle.read_region((0, 0), 0, oracle.dimensions).convert("RGB")
    assert pictures.backdrop(store.bank.snapshot, slide).pyramid.least_zoom == -3
    for zoom in range(-3, 1):
        ours, _ = whole(pictures, store, slide, zoom)
        expected = np.asarray(truth.reduce(2**-zoom))[:-1, :-1]
        height, width, _ = expected.shape
        assert difference(ours[:height, :width], expected) < min(4, difference(ours[:height, 1 : width + 1], expected))
        assert ours[height + 16 :].min() == ours[:, width + 16 :].min() == 255
    tile = pixels(pictures.tile(store.bank.snapshot, slide, 500, 400, 128))
    assert difference(tile, reference_tile(path, 500, 400, 0.499, 128)) < 9


def test_pixels_are_square_though_the_scanners_are_not(pictures, store, tmp_path):
    slide = add_slide(store, "marked", write_marked(tmp_path / "marked.tif"), CORNER)
    for zoom in (-3, -1):
        picture, mpp = whole(pictures, store, slide, zoom)
        expected = np.r_[MARK, np.add(MARK, TILE_UM)] / mpp
        np.testing.assert_allclose(box_of(picture.mean(2) < 135), expected, atol=1)
    for square in (Square(1, 0, 0), Square(-4, 0, 0), Square(0, -1, 0), Square(0, 8, 0), Square(10**9, 0, 0)):
        with pytest.raises(QueryError, match="no such picture"):
            pictures.picture(pictures.backdrop(store.bank.snapshot, slide), square)
    for x, size in ((SIZE_UM[0] + 1, 100), (np.nan, 100), (0, 0), (0, 1e9)):
        with pytest.raises(QueryError, match="has no tile"):
            pictures.tile(store.bank.snapshot, slide, x, 0, size)


def test_plain_images_are_held_by_one_reader_and_one_at_a_time(pictures, store, tmp_path):
    for name, colour in (("red", (200, 30, 30)), ("blue", (30, 30, 200))):
        Image.new("RGB", (700, 600), colour).save(tmp_path / f"{name}.png")
        slide = add_slide(store, name, tmp_path / f"{name}.png", CORNER, mpp=0.5)
        assert difference(whole(pictures, store, slide, 0)[0][:590, :680], colour) < 2
    held = partial(eval, "[*__import__('tilebank.explore.slide.reading', fromlist=['_open'])._open]")
    assert pictures.readers.run("", held, alone=True) == [slide.path]


def test_without_its_file_a_slide_shows_its_preview_and_says_why(pictures, store, tmp_path):
    path = make_slide(tmp_path / "gone.tif", tiles=(4, 3), margin=0.1)
    ingest(store, path)
    [slide] = store.bank.snapshot.find(Slide)
    original, _ = whole(pictures, store, slide, -2)
    path.unlink()
    slide = replace(slide, fingerprint="unseen")  # what is known of a file lasts a minute
    note = pictures.backdrop(store.bank.snapshot, slide).note
    assert "gone.tif is not in" in note and "stored preview" in note
    preview, _ = whole(pictures, store, slide, -2)
    inner = np.s_[10:180, 10:245, 1]
    assert np.corrcoef(preview[inner].ravel(), original[inner].ravel())[0, 1] > 0.8
    with pytest.raises(SlideError, match="is not in"):
        pictures.tile(store.bank.snapshot, slide, 0, 0, 256)

    make_slide(path, tiles=(2, 2))
    assert "does not fit the tiles" in pictures.backdrop(store.bank.snapshot, replace(slide, fingerprint="new")).note


def test_imported_tiles_show_their_shape_and_unplaced_ones_a_sentence(pictures, store):
    xy = grid(TILE_UM)
    slide = add_slide(store, "imported", None, xy[(xy >= (300, 200)).all(1)])
    assert "names no file" in pictures.backdrop(store.bank.snapshot, slide).note
    picture, mpp = whole(pictures, store, slide, -2)
    np.testing.assert_allclose(box_of(picture[..., 1] < BLANK_TILE + 20), np.r_[300, 200, SIZE_UM] / mpp, atol=1)
    store.add(cohort="b", patient_id="p", slide_id="unplaced", model="n", vectors=np.ones((3, 4)))
    with pytest.raises(SlideError, match="nothing to draw"):
        pictures.backdrop(store.bank.snapshot, store.bank.snapshot.get(Slide, "b", "unplaced"))


def test_a_file_that_hangs_or_crashes_its_reader_costs_only_itself(store, tmp_path):
    os.mkfifo(tmp_path / "stuck.svs")  # whoever opens it waits for ever
    stuck = add_slide(store, "stuck", tmp_path / "stuck.svs", CORNER)
    sound = add_slide(store, "sound", make_slide(tmp_path / "sound.tif"), CORNER)
    pictures, snapshot = Pictures(Readers(timeout=3, per_file=1)), store.bank.snapshot
    with ThreadPoolExecutor(6) as threads:
        waiting = [threads.submit(pictures.backdrop, snapshot, replace(stuck, fingerprint=str(n))) for n in range(6)]
        assert pixels(pictures.picture(pictures.backdrop(snapshot, sound), Square(0, 0, 0))).std() > 10
        assert not any(each.done() for each in waiting)
        assert all("stuck.svs gave no answer for 3 s" in each.result().note for each in waiting)
    with pytest.raises(SlideError, match=r"reader of bad\.svs crashed with SIGKILL"):
        pictures.readers.run("/slides/bad.svs", partial(signal.raise_signal, signal.SIGKILL))
    assert pixels(pictures.picture(pictures.backdrop(snapshot, sound), Square(0, 1, 0))).std() > 10
    pictures.close()


def test_a_cache_keeps_the_last_used_within_its_weight():
    cache = Recent(10, len)
    for key in ("aaaa", "bbbb", "aaaa", "cccc"):
        cache.get(key, key.upper)
    assert cache.weight == 8 and [cache.get(key, str) for key in ("aaaa", "cccc", "bbbb")] == ["AAAA", "CCCC", ""]
