"""Whatever a pyramid's header says or hides, each level shows a marker where level 0 does."""

import math
import random

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.ingest.readers.drawn_formats import padded, write_dicom, write_philips, write_tiff
from tests.ingest.slides import cut, difference, glass
from tilebank.demo.synthetic import draw_tissue
from tilebank.ingest.readers import open_slide

TISSUE = draw_tissue(700, 700, margin=0)
GREEN, MARKER = (0, 200, 0), 64
STEPS = [(2, 4, 8), (4, 16), (3, 4, 16), (2, 3), (3, 9), (1.5, 3), (2.5, 6.25), (8,)]


def scene(width, height):
    """Glass, with a little tissue near the origin and more in the far corner."""
    image = glass(width, height)
    image[20:220, 20:220], image[-600:-30, -650:-30] = TISSUE[-200:, -200:], TISSUE[:570, :620]
    return image


def shrunk(image, step, rounding=math.floor, margin=0):
    """Pixels of exactly `step`, starting `margin` of them before the image."""
    width, height = (rounding(edge / step) + margin for edge in image.shape[1::-1])
    before = round(margin * step)
    wider = Image.fromarray(np.pad(image, ((before, 20), (before, 20), (0, 0)), "edge"))
    return np.asarray(wider.resize((width, height), Image.BOX, (0, 0, width * step, height * step)))


def write(folder, kind, levels, spacings, origins=None):
    if kind == "dicom":
        for index, (level, mpp) in enumerate(zip(levels, spacings, strict=True)):
            write_dicom(folder / f"{index}.dcm", level, mpp, origin_um=(origins[index] if origins else 0,) * 2)
        return folder
    if kind == "philips":
        return write_philips(folder / "a.tif", levels, spacings)
    return write_tiff(folder / "a.tif", levels, spacings, subifds=kind == "subifds")


def marker_centre(pixels):
    green = np.maximum(pixels[..., 1].astype(int) - pixels[..., 0] - 20, 0)
    return np.array([np.average(index, weights=green) for index in np.indices(green.shape)[::-1]]) + 0.5


@pytest.mark.parametrize("seed", range(32))
def test_a_marker_lands_in_the_same_place_from_every_level(tmp_path, seed):
    rng = random.Random(seed)
    kind, steps = ("tiff", "dicom", "subifds", "philips")[seed % 4], rng.choice(STEPS)
    image = scene(*rng.choice([(1536, 1536), (1280, 1024), (rng.randrange(1100, 1500), rng.randrange(1100, 1500))]))
    corner = np.array([768, 512]) + [rng.randrange(20, 170) for _ in "xy"]
    image[corner[1] : corner[1] + MARKER, corner[0] : corner[0] + MARKER] = GREEN
    pad, rounding = rng.choice([None, 0, 255]), rng.choice([math.floor, math.ceil])
    margins = [rng.choice([0, 0, 0, 8, 24]) for _ in steps]
    levels = [shrunk(image, step, rounding, margin) for step, margin in zip(steps, margins, strict=True)]
    levels = [image, *(level if pad is None else padded(level, value=pad) for level in levels)]
    stated = rng.choice([steps, steps, [1] * len(steps), [step * 1.5 for step in steps], [None] * len(steps)])
    if kind == "philips" and None in stated:
        stated = steps
    origins = [0, *(-step * margin for step, margin in zip(steps, margins, strict=True))]
    with open_slide(write(tmp_path, kind, levels, [1, *stated], origins)) as slide:
        for step in (1, *steps):
            pixels = slide.tile(768, 512, 256, tile_px := math.floor(256 / step))
            found = marker_centre(pixels) * 256 / tile_px + (768, 512)
            assert np.abs(found - corner - MARKER / 2).max() <= 0.5 + step / 2
        thumbnail = slide.thumbnail(longest := max(slide.width, slide.height) // 17)
        expected = cv2.resize(image, thumbnail.shape[1::-1], interpolation=cv2.INTER_AREA)
        assert difference(thumbnail, expected) < 4 and max(thumbnail.shape) == longest
        if kind == "dicom" and stated == steps:
            assert [level.downsample[0] for level in slide.levels] == pytest.approx([1, *steps], rel=0.01)


@pytest.mark.parametrize("kind", ["tiff", "dicom", "philips"])
@pytest.mark.parametrize("spacings", [(1, 2, 4), (1, 1, 1), (1, 2.1, 5)])
def test_padded_levels_are_used_and_give_the_tiles_of_their_unpadded_twins(tmp_path, kind, spacings):
    image = scene(1408, 1408)
    levels = [image, shrunk(image, 2), shrunk(image, 4)]
    (tmp_path / "twin").mkdir(), (tmp_path / "padded").mkdir()
    twin = write(tmp_path / "twin", kind, levels, (1, 2, 4))
    path = write(tmp_path / "padded", kind, [padded(level, value=0) for level in levels], spacings)
    with open_slide(path) as slide, open_slide(twin) as sound:
        assert difference(slide.tile(768, 768, 512, 128), sound.tile(768, 768, 512, 128)) < 5
        assert not sound.levels_corrected and slide.levels_corrected == (kind != "philips" or spacings != (1, 2, 4))
        if kind != "philips":  # OpenSlide cuts off what a wrong spacing hides
            assert slide.levels[1].downsample == (2, 2) and slide.levels[1].size == (704, 704)
    assert np.array_equal(cut(path).xy, cut(twin).xy)


WRONG = {
    "blank": lambda level: np.full_like(level, 243),
    "mirrored": lambda level: level[:, ::-1],
    "another section": lambda level: draw_tissue(*level.shape[1::-1], mpp=4, seed=1, margin=0),
    "shifted": lambda level: np.roll(level, 3, axis=0),
    "blue for red": lambda level: level[..., ::-1],
}


@pytest.mark.parametrize("kind", ["tiff", "dicom", "philips"])
@pytest.mark.parametrize("name", WRONG)
def test_a_level_that_is_another_picture_is_not_used(tmp_path, kind, name):
    image = scene(1024, 896)
    with open_slide(
        write(tmp_path, kind, [image, WRONG[name](shrunk(image, 4)), shrunk(image, 8)], (1, 4, 8))
    ) as slide:
        assert slide.levels_corrected and [level.downsample for level in slide.levels] == [(1, 1), (8, 8)]


SOUND = {
    "rounded down": shrunk,
    "rounded up": lambda image, step: shrunk(image, step, math.ceil),
    "stretched": lambda image, step: cv2.resize(image, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA),
    "every nth pixel": lambda image, step: image[::step, ::step],
    "darker": lambda image, step: cv2.convertScaleAbs(shrunk(image, step), alpha=0.96),
}


@pytest.mark.parametrize("spacings", [(1, 2, 4, 16), (1, 1, 1, 1), (1, None, None, None), (1, 2.01, 4.02, 16.1)])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_pyramid_is_left_as_it_is(tmp_path, name, spacings):
    image = scene(1103, 907)
    with open_slide(write(tmp_path, "tiff", [image, *(SOUND[name](image, n) for n in (2, 4, 16))], spacings)) as slide:
        assert len(slide.levels) == 4 and not slide.levels_corrected


def test_a_level_that_lacks_a_part_of_the_slide_is_not_used(tmp_path):
    image = scene(1024, 896)
    with open_slide(write(tmp_path, "dicom", [image, shrunk(image[128:, 128:], 2)], (1, 2), (0, 128))) as slide:
        assert len(slide.levels) == 1 and difference(slide.tile(0, 0, 256, 128), shrunk(image[:256, :256], 2)) < 5


def biopsy(width, height, x, y):
    """One small fragment, which places scattered over the slide miss."""
    image = glass(width, height)
    image[y : y + 120, x : x + 120] = TISSUE[:120, :120]
    return image


@pytest.mark.parametrize("options", [{"compression": None}, {"tile": None, "rowsperstrip": 32}])
@pytest.mark.parametrize("fault", ["padded", "shifted", None])
def test_a_small_biopsy_is_found_where_block_sizes_do_not_point_to_it(tmp_path, options, fault):
    image = biopsy(2048, 2048, 1850, 60)
    level = {"padded": padded(shrunk(image, 3), 512, 243), "shifted": np.roll(shrunk(image, 2), 16, axis=0)}
    path = write_tiff(tmp_path / "a.tif", [image, level.get(fault, shrunk(image, 2))], (1, None), **options)
    with open_slide(path) as slide:
        assert difference(slide.tile(1792, 0, 256, 64), shrunk(image[:256, 1792:], 4)) < 3
        assert slide.levels_corrected == bool(fault)


def test_the_straight_edge_of_padding_confirms_no_level(tmp_path):
    image = biopsy(3094, 1936, 1900, 1600)
    levels = [padded(level, 512, 0) for level in (image, shrunk(image, 2), shrunk(image, 4))]
    with open_slide(write(tmp_path, "dicom", levels, (1, 1.75, 3.5))) as slide:
        assert difference(slide.tile(1792, 1536, 256, 32), shrunk(image[1536:1792, 1792:2048], 8)) < 3


def test_real_pyramids_are_left_as_they_are(data):
    for name in ("tcga-cr-7395-01a-01-ts1.svs", "test3-TRITC 2 (560).ndpi", "tiny/boxes.tiff"):
        with open_slide(data / "slides" / name, 0.5) as slide:
            assert len(slide.levels) > 1 and not slide.levels_corrected


def test_a_reduced_level_that_is_padded_past_level_0_is_not_taken_for_it(tmp_path):
    scene = TISSUE[:330, :330]
    reduced = padded(cv2.resize(scene, (264, 264), interpolation=cv2.INTER_AREA))
    with open_slide(write_tiff(tmp_path / "small.tif", [scene, reduced], (1, 1.25))) as slide:
        assert (reduced.shape[0], slide.width, slide.mpp) == (384, 330, 1)
