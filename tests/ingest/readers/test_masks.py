import logging

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import tilebank
from tests.ingest.slides import cut, make_slide
from tilebank.demo.synthetic import draw_tissue
from tilebank.ingest.readers import UnsupportedSlideError, find_slides
from tilebank.ingest.readers.files import MaskFilter
from tilebank.ingest.readers.masks import is_mask

TISSUE = draw_tissue(700, 600, margin=0.2)
GREY = cv2.cvtColor(TISSUE, cv2.COLOR_RGB2GRAY)
FLUORESCENCE = np.clip((130 - cv2.GaussianBlur(GREY, None, 1.5).astype(int)) * 4, 0, 255).astype(np.uint8)
CLASSES = np.zeros((600, 700), np.uint8)
for number, centre in enumerate([(350, 300), (420, 380), (600, 100)], 1):
    cv2.circle(CLASSES, centre, 180 // number, number, -1)
BINARY = (CLASSES > 0).astype(np.uint8) * 255
NUCLEI = cv2.connectedComponents((GREY < 110).astype(np.uint8))[1]
PALETTE = np.array([(255, 255, 255), (200, 0, 0), (150, 200, 150), (0, 0, 200)], np.uint8)
TILED = {"tile": (256, 256), "compression": "zlib"}
PER_CM = {"resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER"}


def write(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":
        tifffile.imwrite(path, pixels, **PER_CM | options)
    else:
        Image.fromarray(pixels).save(path)
    return path


MASKS = {
    "binary.tif": (BINARY, TILED),
    "classes.tif": (CLASSES, TILED),
    "empty.tif": (CLASSES * 0, TILED),
    "inverted.tif": (255 - BINARY, {"compression": "lzw"}),
    "raw.tif": (CLASSES, {}),
    "raw tiles.tif": (CLASSES, {"tile": (64, 64)}),
    "bits.tif": (CLASSES > 0, {}),
    "floats.tif": (CLASSES.astype(np.float32), TILED),
    "nuclei.tif": (NUCLEI.astype(np.uint16), TILED),
    "jpeg.tif": (np.dstack([BINARY] * 3), TILED | {"compression": "jpeg"}),
    "red channel.tif": (np.dstack([CLASSES, CLASSES * 0, CLASSES * 0]), TILED),
    "colours.tif": (PALETTE[CLASSES], TILED),
    "classes.png": (CLASSES, {}),
    "bits.png": (CLASSES > 0, {}),
    "colours.png": (PALETTE[CLASSES], {}),
    "binary.jpg": (BINARY, {}),
}
SLIDES = {
    "colour.tif": (TISSUE, TILED),
    "colour.png": (TISSUE, {}),
    "on white.tif": (np.where(BINARY[..., None], TISSUE, 255).astype(np.uint8), TILED),
    "grey.tif": (GREY, TILED),
    "grey on black.png": (np.where(BINARY, GREY, 0).astype(np.uint8), {}),
    "fluorescence.tif": (FLUORESCENCE, TILED),
    "fluorescence in jpeg.tif": (FLUORESCENCE, TILED | {"compression": "jpeg"}),
    "deep fluorescence.tif": (FLUORESCENCE.astype(np.uint16) * 40, {}),
    "flat colours.tif": (np.array([(244,) * 3, (225, 160, 200), (90, 64, 80)] * 2, np.uint8)[CLASSES], TILED),
    "nothing scanned.tif": (np.full_like(TISSUE, 255), TILED),
}


@pytest.mark.parametrize(("name", "expected"), [*((name, True) for name in MASKS), *((name, False) for name in SLIDES)])
def test_a_mask_is_told_from_a_slide_by_its_pixels(tmp_path, name, expected):
    pixels, options = (MASKS if expected else SLIDES)[name]
    assert is_mask(write(tmp_path / name, pixels, **options)) is expected


def test_no_real_slide_is_a_mask(data):
    files = [*(data / "slides").glob("*.tiff"), *(data / "spatial").rglob("*.jpg")]
    assert len(files) > 3 and not any(map(is_mask, files))


def test_a_folder_search_passes_over_masks_and_counts_them(tmp_path, caplog):
    folder = tmp_path / "in"
    for name in ("slides/t1.tif", "slides/t1_mask_study.tif", "slides/masked.tif"):
        make_slide(folder / name, tiles=(1, 1))
    write(folder / "slides/t1_grey.tif", GREY, **TILED)
    for name in ("slides/t1_tumour.tif", "slides/drawn-t1.png", "other/t1.tif", "annotations/7.tif"):
        write(folder / name, BINARY)
    for name in ("slides/t1_mask.jpg", "masks/t1.jpg"):
        write(folder / name, TISSUE)
    caplog.set_level(logging.INFO, "tilebank")
    stored = tilebank.open(tmp_path / "a.bank", create=True).ingest(folder, cohort="c", models="mean_rgb", readers=1)
    assert sorted(stored["slide_id"]) == ["masked", "t1", "t1_grey", "t1_mask_study"]
    assert caplog.text.count("Passed over 6 masks: 7.tif") == 1
    assert len(find_slides([folder, folder / "other/t1.tif"])) == 5


def test_only_suspects_are_opened_and_only_once(tmp_path):
    for name in ("a.tif", "b.tif", "b_2.tif", "c_tissue.svs"):
        (tmp_path / name).touch()
    opened = []
    masks = MaskFilter(lambda paths: [opened.append(path.name) for path in paths])
    assert len(find_slides([tmp_path], masks=masks)) == len(find_slides([tmp_path], masks=masks)) == 4
    assert opened == ["b_2.tif"]


def test_a_mask_that_no_name_gives_away_is_refused(tmp_path):
    with pytest.raises(UnsupportedSlideError, match="is a mask"):
        cut(write(tmp_path / "a.tif", BINARY, **TILED))
