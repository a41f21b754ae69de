"""The report and the preview in headless Chromium: on screen, without scripts, and as a PDF."""

import csv
import io
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

import tilebank
from tests.evaluate.study import stores
from tests.ingest.service.tools import ingest
from tests.ingest.slides import glass, make_blank, save
from tilebank.demo.synthetic import draw_tissue
from tilebank.evaluate.report import figures
from tilebank.evaluate.report.page import Page
from tilebank.ingest.tiles.previews import TINTS
from tilebank.output.spreadsheets import escape_formulas

LAPTOP, TABLET, PAPER = 1280, 768, 703  # the last is A4 within its margins
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
MODELS = [f"encoder_{number}" for number in range(30)]
NAMES = ['=HYPERLINK("x")', "p10", "p9", "<img src=x onerror=alert(1)>", 'é, "b"']
# The cells and pictures that reach past the right edge of the page, or of a box around them.
CUT = """() => [...document.querySelectorAll("th, td, img")].filter(node => {
    const right = node.getBoundingClientRect().right;
    for (let box = node.parentElement; box; box = box.parentElement)
        if (box.matches("body, .rows, .wide") && right > box.getBoundingClientRect().right + 1) return true;
}).map(node => node.textContent || node.alt)"""
SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("body *")]
    .filter(node => node.checkVisibility()).map(node => parseFloat(getComputedStyle(node).fontSize)))"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=OFFLINE) as browser:
        yield browser


@pytest.fixture
def show(browser):
    """Open a page. It may ask for nothing but itself, and must raise no error."""
    tabs, faults = [], []

    def show(path, width=LAPTOP, scripts=True):
        tab = browser.new_page(viewport={"width": width, "height": 800}, java_script_enabled=scripts, offline=True)
        tab.on("pageerror", faults.append)
        tab.on("console", faults.append)
        tab.on("request", lambda asked: asked.url.startswith((path.as_uri(), "data:", "blob:")) or faults.append(asked))
        tab.goto(path.as_uri())
        tabs.append(tab)
        return tab

    yield show
    for tab in tabs:
        tab.close()
    assert not faults


def poppler(program, *arguments, pdf):
    if not shutil.which(program):
        pytest.skip(f"needs {program}, of poppler-utils")
    return subprocess.run([program, *arguments], input=pdf, capture_output=True, check=True).stdout


def printed(tab):
    """The text of each page on paper."""
    pdf = tab.pdf(prefer_css_page_size=True)
    return poppler("pdftotext", "-raw", "-", "-", pdf=pdf).decode().split("\f")[:-1]


def saved(tab, button):
    with tab.expect_download() as download:
        button.press("Enter")
    return download.value.suggested_filename, Path(download.value.path()).read_bytes()


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A page with more models and rows than fit anywhere."""
    page, scores = Page(), (np.arange(70 * 30).reshape(70, 30) % 997) / 1000
    small = {"name": NAMES, "cases": [1200, 9, None, 30, -4], "P": ["0.001", "< 0.001", "0.300", None, "0.020"]}
    small["AUROC"] = ["0.83 (0.79 to 0.87)", "-0.20 (-0.30 to 0.10)", "10.00 (9.00 to 11.00)", "9.00", "-0.05"]
    page.table(pl.DataFrame(small), name="small")
    with page.folded("Folded"):
        frame = pl.DataFrame({"Task": [f"task{n}" for n in range(70)]} | dict(zip(MODELS, scores.T, strict=True)))
        page.table(frame, name="wide", ranked=MODELS)
        page.table(pl.DataFrame({"settings": ["x" * 300], "more": ["END"]}))
    with figures.styled(MODELS):
        panels = pl.DataFrame({"model": MODELS[:3] * 5, "value": 0.5, "panel": np.repeat(list("abcde"), 3)})
        page.figure(figures.dots(panels, "AUROC", MODELS[:3]), "Dots.", "dots")
        page.figure(figures.grid(scores[:1], ["all"], MODELS, "{:.2f}".format, scores[:1]), "Grid.", "grid")
    page.table(pl.DataFrame({"LONGHEADER": [f"row{n}" for n in range(150)]}))
    return page.write(tmp_path_factory.mktemp("awkward"), "Awkward", "")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    store = stores.make_store(folder / "s.bank", {"home": 24, "away": 20}, ["strong", "weak"])
    tasks = stores.TASK + stores.TASK.replace('"MSI"', '"Site"').replace('"msi"', '"site"')
    tasks += tasks.replace('name = "', 'name = "Other ')
    store.benchmark(stores.write(folder, ["strong", "weak"], task=tasks), out=folder / "out", workers=1)
    return folder / "out" / "report.html"


@pytest.fixture(scope="module")
def preview(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preview")
    for name, width in {"small": 256, "large": 768, "<b>middle": 512}.items():
        image = glass(2048, 512)
        image[:, :width] = draw_tissue(width, 512, margin=0)
        save(folder / "in" / f"{name}.tif", image)
    make_blank(folder / "in" / "blank.tif")
    store = tilebank.open(folder / "s.bank", create=True)
    ingest(store, folder / "in")
    return store.preview(cohort="c", out=folder / "preview.html")


def test_tables_sort_by_value_filter_and_save_from_the_keyboard(show, awkward):
    tab = show(awkward)
    table = tab.locator("[data-name=small]")

    def order(header=None):
        if header:
            table.get_by_role("button", name=header, exact=False).first.press("Enter")
        return [NAMES.index(name) for name in table.locator("td:first-child:visible").all_text_contents()]

    assert [order("cases") for _ in range(3)] == [[0, 3, 1, 4, 2], [4, 1, 3, 0, 2], [0, 1, 2, 3, 4]]
    assert order("AUROC") == [2, 3, 0, 4, 1]
    assert order(re.compile("^P")) == [2, 4, 0, 1, 3]
    assert order("name")[-2:] == [2, 1] and table.locator("[aria-sort=ascending]").inner_text() == "name"
    order("name"), order("name")
    name, content = saved(tab, table.get_by_text("Save as CSV"))
    header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig")))
    assert name == "small.csv" and header == ["name", "cases", "P", "AUROC"]
    assert [row[0] for row in rows] == escape_formulas(pl.DataFrame({"name": NAMES}))["name"].to_list()
    assert rows[0][0].startswith("'=") and [row[1] for row in rows] == ["1200", "9", "", "30", "-4"]
    table.get_by_role("searchbox").fill("0.001 P1")
    assert order() == [1] and table.get_by_role("status").inner_text() == "1 of 5 shown"
    tab.emulate_media(media="print")
    assert len(order()) == 5


def test_a_figure_enlarges_and_saves_and_headers_stay_in_view(show, awkward):
    tab = show(awkward)
    picture = tab.locator("[data-name=dots] .picture")
    picture.press("Enter")
    assert tab.locator("dialog img").bounding_box()["width"] > 1.2 * picture.bounding_box()["width"]
    own = (awkward.parent / "report/figures/dots.svg").read_bytes()
    assert saved(tab, tab.get_by_text("Save picture")) == ("dots.svg", own)
    tab.keyboard.press("Escape")
    tab.locator("dialog").wait_for(state="detached")
    assert picture.evaluate("node => node === document.activeElement")

    tab.get_by_text("Folded").click()
    rows = tab.locator("[data-name=wide] .rows")
    assert min(rows.evaluate("box => (box.scrollTo(9999, 9999), [box.scrollLeft, box.scrollTop])")) > 100
    box, corner = rows.bounding_box(), rows.locator("th").first.bounding_box()
    assert (corner["x"], corner["y"]) == pytest.approx((box["x"], box["y"]), abs=1)


@pytest.mark.parametrize("scripts", [True, False])
def test_nothing_is_cut_on_paper(show, awkward, scripts):
    tab = show(awkward, PAPER, scripts)
    pages = printed(tab)
    words = " ".join(pages).split()
    assert set(MODELS) <= set(words) and "END" in words and "".join(words).count("x") >= 300
    scores = [word for word in words if re.fullmatch(r"0\.\d{3}", word)]
    assert len(scores) == 70 * 30 + 4 + 15  # with the small table's P, and the dots
    assert all("LONGHEADER" in page for page in pages if re.search(r"row\d", page))
    assert all("Task" in page for page in pages if re.search(r"task\d", page))
    assert "Save" not in words


def test_the_report_is_whole_without_scripts_and_its_grid_opens_a_task(show, study):
    plain, scripted = show(study, scripts=False), show(study)
    for content in "td", "figcaption", "p", "summary":
        assert plain.locator(content).all_text_contents() == scripted.locator(content).all_text_contents()
    assert plain.locator("button, input").count() == 0
    assert plain.evaluate("[...document.images].filter(image => image.naturalWidth).length") >= 10
    assert plain.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)")
    assert scripted.get_by_text("Save as CSV").count() == scripted.locator("figure.table").count()
    for tab in plain, scripted:
        task = tab.locator("details", has=tab.locator("summary", has_text=re.compile(r"^Other Site \(away\)")))
        assert task.get_attribute("open") is None
        tab.locator("[data-name=tasks] .rows").get_by_text("Other Site (away)").click()
        task.locator("img").first.wait_for()
        assert 0 <= task.locator("summary").first.bounding_box()["y"] < 200
    paper = " ".join(printed(plain))
    assert all(" ".join(title.split()[:3]) in paper for title in plain.locator("h2, h3, summary").all_text_contents())


def test_text_can_be_read_on_a_tablet_and_fits_on_paper(show, awkward, study, preview):
    for path in awkward, study, preview:
        tab = show(path, TABLET)
        tab.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
        assert tab.evaluate(SMALLEST_TEXT) >= 12 and tab.evaluate("document.documentElement.scrollWidth") == TABLET
        charts = "[...document.querySelectorAll('.chart img')].map(i => [i.closest('figure').dataset.name, i.width])"
        for name, shown in tab.evaluate(charts):
            svg = (path.parent / f"report/figures/{name}.svg").read_text()
            smallest = min(map(float, re.findall(r"font(?:-size)?: ([\d.]+)px", svg)))
            assert smallest * shown / float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1]) > 9.9
        tab.set_viewport_size({"width": PAPER, "height": 800})
        tab.emulate_media(media="print")
        assert tab.evaluate(CUT) == []


def test_the_preview_sorts_filters_and_enlarges_with_a_true_scale_bar(show, preview):
    tab = show(preview)
    tab.get_by_role("button", name="mm² of tissue").click()
    assert tab.locator(".slide").all_text_contents() == ["large", "<b>middle", "small", "blank"]
    tab.get_by_role("searchbox").fill("LARGE")
    [picture] = tab.locator(".picture:visible").all()
    assert picture.bounding_box()["width"] > 320
    [row] = csv.DictReader(io.StringIO(saved(tab, tab.get_by_text("Save as CSV"))[1].decode("utf-8-sig")))
    assert (row["slide"], row["patient"], row["tiles"]) == ("large", "large", "6")
    picture.click()
    assert tab.locator("dialog img").bounding_box()["width"] > 1000
    for each in picture, tab.locator("dialog"):
        image, bar = each.locator("img"), each.locator(".bar")
        assert bar.inner_text() == "500 µm"
        assert bar.bounding_box()["width"] / image.bounding_box()["width"] == pytest.approx(500 / 2048, rel=0.01)


def test_the_previews_legend_keeps_its_colours_on_paper(show, preview):
    tab = show(preview, scripts=False)
    assert not tab.locator("thead").is_visible() and tab.locator("img:visible").count() == 4
    drawn = poppler("pdftoppm", "-r", "60", "-png", "-singlefile", pdf=tab.pdf(prefer_css_page_size=True))
    pixels = np.asarray(Image.open(io.BytesIO(drawn)).convert("RGB"), int)
    assert pixels.shape[0] / pixels.shape[1] == pytest.approx(297 / 210, rel=0.01)
    assert (abs(pixels - (0.6 * np.array(TINTS["ink"]) + 0.4 * 255)).max(2) < 6).sum() > 15  # no slide has ink
