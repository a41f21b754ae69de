"""The slide's page in headless Chromium, judged by its pixels."""

import io
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import polars as pl
import pytest
from PIL import Image

import tilebank
from tests.evaluate.bags import planted
from tests.explore.marked import MARK, TILE_UM, add_slide, box_of, grid, write_marked

CENTRE = np.add(MARK, TILE_UM / 2)
ODD = "<b>s&1"
STILL = """() => !document.querySelector(".viewer-loading, .leaflet-zoom-anim, .leaflet-pan-anim")
    && [".viewer-tissue", ".viewer-overlay"].every(layer => {
        const pictures = [...document.querySelectorAll(layer + " img")];
        return pictures.length && pictures.every(picture => picture.complete && picture.style.opacity == 1);
    })"""


@pytest.fixture(scope="module")
def served(serve, tmp_path_factory):
    """Odd slides have a signal in the marked tile. Only the first two slides have a file."""
    folder, xy, random = tmp_path_factory.mktemp("slide"), grid(TILE_UM / 2), np.random.default_rng(0)
    store, path = tilebank.open(folder / "s.bank", create=True), write_marked(folder / "marked.tif")
    marked, ids = (xy == MARK).all(1), [ODD, *(f"s{number}" for number in range(2, 9))]
    for number, slide_id in enumerate(ids, 1):
        vectors = planted(random, 0, len(xy))
        vectors[marked, :8] += 40 * (number % 2)
        labels = {"mark": np.where(marked, "<i>green", None)}
        add_slide(store, slide_id, path if number < 4 else None, xy, vectors, tile_labels=labels)
    store.add_labels(pl.DataFrame({"patient_id": [f"of-{s}" for s in ids], "spot": ["<u>yes", "no"] * 4}), cohort="a")
    store.train(cohort="a", label="spot", model="m", folds=2, aggregator="abmil", epochs=1, out=folder / "run")
    return serve(folder / "s.bank", "--run", folder / "run")


def state(tab):
    return dict(parse_qsl(urlsplit(tab.evaluate("location.href")).query))


def screen(tab, opacity):
    """The viewer's pixels, with the overlay forced to an opacity."""
    tab.wait_for_function(STILL)
    style = f".viewer-overlay {{ opacity: {opacity} !important }} .viewer-scale, .leaflet-control {{ display: none }}"
    return np.asarray(Image.open(io.BytesIO(tab.locator(".viewer").screenshot(style=style))).convert("RGB"), int)


def test_an_overlay_lies_on_its_tissue_at_every_zoom_and_the_scale_bar_measures_it(served, visit):
    x, y = np.add(CENTRE, (30, -20))
    tab = visit(served, "slide", slide=ODD, overlay="column:mark", x=x, y=y, mpp=8 / 2**0.25)
    for clicks in (0, 2, 2, 1):
        for _ in range(clicks):
            before = tab.evaluate("location.href")
            tab.get_by_label("Zoom in").click()
            tab.wait_for_function("before => location.href != before", arg=before)
        tissue, overlay = screen(tab, 0), screen(tab, 1)
        now = state(tab)
        middle, mpp = np.array([float(now["x"]), float(now["y"])]), float(now["mpp"])
        expected = (np.array([MARK, np.add(MARK, TILE_UM)]) - middle) / mpp + np.divide(tissue.shape[1::-1], 2)
        green, coloured = box_of(tissue.mean(2) < 162), box_of(overlay[..., 2] - overlay[..., 0] > 90)
        np.testing.assert_allclose(coloured, green, atol=1)
        np.testing.assert_allclose(coloured, expected.ravel(), atol=1.5)
        length, unit = tab.locator(".viewer-scale").inner_text().split()
        bar = tab.locator(".viewer-scale div").bounding_box()["width"]
        assert bar * mpp == pytest.approx(float(length) * {"µm": 1, "mm": 1000}[unit], rel=0.01)
    assert mpp < 0.5 and tab.locator(".legend").inner_text() == "<i>green"


def test_a_click_gives_the_value_and_look_alikes_that_open_in_place(served, visit):
    tab = visit(served, "slide", cohort="a", slide=ODD, overlay="column:mark", x=CENTRE[0], y=CENTRE[1], mpp=1)
    tab.wait_for_function(STILL)
    assert tab.get_by_role("heading").inner_text() == ODD and "<u>yes" in tab.locator(".labels").inner_text()
    tab.locator(".viewer").click()
    links = tab.locator(".strip a")
    links.nth(11).wait_for()
    assert tab.locator(".value").inner_text() == "mark here: <i>green"
    assert {text.split()[0] for text in links.all_inner_texts()[:3]} == {"s3", "s5", "s7"}
    links.filter(has_text="s5").first.locator(".missing").wait_for()
    picture = served.get(links.filter(has_text="s3").first.locator("img").get_attribute("src"))
    assert np.median(Image.open(io.BytesIO(picture.body)), (0, 1)) == pytest.approx((0, 170, 0), abs=4)

    links.filter(has_text="s5").first.click()
    tab.get_by_text("Shown in its place: the shape of its tiles.").wait_for()
    tab.get_by_text("mark here: <i>green").wait_for()
    overlay = screen(tab, 1)
    coloured = box_of(overlay[..., 2] - overlay[..., 0] > 90).reshape(2, 2)
    np.testing.assert_allclose(coloured.mean(0), np.divide(overlay.shape[1::-1], 2), atol=2)
    assert ODD in [text.split()[0] for text in links.all_inner_texts()[:3]]


def test_the_look_alikes_do_not_hide_the_tile_that_was_clicked(served, visit):
    tab = visit(served, "slide", slide="s2", overlay="column:mark", x=1000, y=700, mpp=1)
    tab.wait_for_function(STILL)
    tab.locator(".viewer").click(position={"x": 500, "y": 680})
    tab.locator(".strip a").first.wait_for()
    tab.wait_for_function("""() => {
        const { map, picked: [x, y, edge] } = getElement(document.querySelector(".viewer"));
        return map.getBounds().contains([y + edge, x]);
    }""")


def test_a_runs_heatmap_is_that_of_the_fold_that_held_the_patient_out(served, visit, tmp_path):
    _, _, _, _, location, _, run = served.process.args
    files = tilebank.open(location).heatmap(run, slide="s3", out=tmp_path, top=0)
    tile = pl.read_csv(files["file"][1]).filter(x=MARK[0], y=MARK[1])
    tab = visit(served, "slide", slide="s3", overlay="run:run", map="Attention", at="{},{}".format(*CENTRE))
    tab.get_by_text(f"Attention here: {tile['attention'].item():.4g}").wait_for()
    assert f"fold {files['folds'][1]}" in tab.locator(".explained").inner_text()
    tab.get_by_label("Overlay").click()
    tab.get_by_role("option", name="None").click()
    tab.locator(".viewer-overlay").wait_for(state="detached")
    assert state(tab).keys() >= {"slide", "at"} and not state(tab).keys() & {"overlay", "map"}


@pytest.mark.parametrize(
    "path, words",
    [
        ("tile?cohort=a&slide=nobody&x=0&y=0&um=100", "no such slide"),
        ("tile?cohort=a&slide=s2&x=0&y=zero&um=100", "needs a number as y"),
        ("tile?cohort=a&slide=s8&x=0&y=0&um=100", "names no file"),
        ("square?shown=old&zoom=0&column=0&row=0", "no such picture"),
    ],
)
def test_a_picture_that_cannot_be_had_gives_a_sentence(served, path, words):
    answer = served.get(path)
    assert answer.status == 404 and words in answer.body.decode()
