import base64
import io
import re

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.ingest.service.tools import ingest, make_slides
from tests.ingest.slides import make_blank, make_slide, save
from tilebank.demo.synthetic import GLASS, draw_tissue
from tilebank.errors import InputError
from tilebank.ingest.tiles.previews import KEPT


def test_the_page_puts_problems_and_outliers_first(cli, store, tmp_path):
    folder = make_slides(tmp_path / "in", ["<img onerror=x>", *"bcde"], tiles=(4, 3))
    make_slide(folder / "tiny.tif", tiles=(1, 1))
    make_blank(folder / "z-blank.tif")
    ingest(store, folder)
    cli("preview", store.bank.location, "--cohort", "c", "--out", tmp_path / "c.html", "--pictures", 3)
    page = (tmp_path / "c.html").read_text()
    cards = re.findall(r'"slide">(.*?)<td class="flags">(.*?)<', page)
    assert cards[:2] == [("z-blank", "no tissue"), ("tiny", "few tiles")]
    assert [flags for _, flags in cards[2:]] == [""] * 5
    assert page.count("<img ") == 3 and "&lt;img onerror=x&gt;" in page
    with pytest.raises(InputError, match="256um-224px"):
        store.preview(cohort="c", out=tmp_path / "c.html", tiling="other")


def test_a_preview_outlines_the_tissue_and_counts_the_ink(store, tmp_path):
    image = np.full((1024, 2048, 3), GLASS, np.uint8)
    image[256:768, 256:768] = draw_tissue(512, 512, margin=0)
    cv2.circle(image, (1408, 384), 90, (20, 60, 190), -1)
    ingest(store, save(tmp_path / "a.tif", image))
    page = store.preview(cohort="c", out=tmp_path / "c.html").read_text()
    assert "4 tiles" in page and "1 of ink on glass" in page
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,(.*?)"', page)[1]))), int)
    assert picture.shape[1] >= 320  # though the slide is only 2 mm wide
    rows, columns = np.nonzero(abs(picture - KEPT).max(2) < 50)
    corners = np.array([columns.min(), rows.min(), columns[columns < picture.shape[1] / 2].max()])
    assert np.allclose(corners * 2048 / picture.shape[1], [256, 256, 768], atol=40)


def test_the_area_is_of_tissue_and_glass_is_never_outside_the_sample(store, tmp_path):
    image = np.full((1024, 2048, 3), GLASS, np.uint8)
    image[128:640, 128:896] = draw_tissue(768, 512, margin=0)  # under 12 tiles, which it fills by half
    path = save(tmp_path / "a.tif", image)
    for cohort, options in {
        "plain": {},
        "overlap": {"overlap": 0.5},
        "cap": {"max_tiles": 2, "background": "stamp"},
    }.items():
        ingest(store, path, cohort=cohort, **options)
        page = store.preview(cohort=cohort, out=tmp_path / "c.html").read_text()
        if cohort == "cap":
            assert "of tissue in the sample" in page and "10 outside the sample, 20 of glass" in page
        else:
            assert float(re.search(r">([\d.]+) mm² of tissue", page)[1]) == pytest.approx(0.768 * 0.512, rel=0.1)
