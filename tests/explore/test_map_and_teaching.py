"""The map and the teaching panel, in a browser and on one server."""

import re
import shutil
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

import tilebank
from tests.explore.serving import TABLET
from tilebank.errors import InputError, TilebankError
from tilebank.evaluate.probes.teaching import Lesson
from tilebank.explore.map.layouts import Layouts
from tilebank.explore.map.plans import Plans
from tilebank.explore.slide.look_alikes import tiles_by_model
from tilebank.explore.state import Explorer
from tilebank.explore.teaching.drafts import Draft
from tilebank.explore.teaching.page import save
from tilebank.store.records import Slide

expect.set_options(timeout=30_000)
MARKUP = "<img src=x onerror=alert(1)>"
XY = np.stack(np.divmod(np.arange(64), 8)[::-1], axis=1) * 256.0
BAND = np.searchsorted([3, 6], np.arange(64) % 8, "right")  # three kinds of tissue, from left to right
NAMES = np.array(["fat", MARKUP, "tumor"])


def make_store(path):
    store, centres = tilebank.open(path, create=True), np.random.default_rng(0).normal(size=(3, 16))
    with store.batch():
        for number, slide in enumerate(["a", "b", MARKUP]):
            vectors = centres[BAND] + 0.2 * np.random.default_rng(number).normal(size=(64, 16))
            ids = {"cohort": "c", "patient_id": f"p{number}", "slide_id": slide, "model": "m"}
            store.add(**ids, vectors=vectors, xy=XY, tile_um=256, tile_labels={"truth": NAMES[BAND]})
    return store


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("map") / "s.bank")


@pytest.fixture(scope="module")
def served(study, serve):
    return serve(study.bank.location, "--edit")


def run_shown_python(tab, old="", new=""):
    tab.get_by_role("button", name="Code").click()
    exec(tab.locator(".code", has_text="tilebank.open").text_content().replace(old, new), names := {})
    tab.keyboard.press("Escape")
    return names


def on_screen(tab, selector, x, y):
    """Where a place of a Leaflet's is in the window."""
    script = """(element, place) => {
        const [at, box] = [getElement(element).map.latLngToContainerPoint(place), element.getBoundingClientRect()];
        return [box.left + at.x, box.top + at.y];
    }"""
    return tab.locator(selector).evaluate(script, [float(y), float(x)])


def test_a_lasso_shows_the_tiles_that_python_finds_in_it(study, served, visit):
    points = study.project(model="m", labels="truth")
    island = points.filter(truth=MARKUP)["map_x", "map_y"].to_numpy()
    (left, bottom), (right, top) = island.min(0) - 0.03, island.max(0) + 0.03
    tab = visit(served, "map", colour="truth")
    expect(tab.locator(".map-entry")).to_have_text(
        [re.compile(f"{re.escape(name)}\\s*{n}") for name, n in [("fat", 72), ("tumor", 48), (MARKUP, 72)]]
    )
    tab.locator(".scatter canvas").first.wait_for()
    tab.mouse.move(*on_screen(tab, ".scatter", right, bottom))
    tab.mouse.down()
    for corner in [(left, bottom), (left, top), (right, top)]:
        tab.mouse.move(*on_screen(tab, ".scatter", *corner))
    tab.mouse.up()
    expect(tab.locator(".map-selection")).to_contain_text("72 tiles of 3 slides")
    expect(tab.locator(".map-card .soft")).to_have_text([MARKUP] * 24)
    for link in tab.locator(".map-card").evaluate_all("links => links.map(link => link.href)"):
        assert 3 * 256 < float(dict(parse_qsl(urlsplit(link).query))["x"]) < 6 * 256
    tab.mouse.move(*on_screen(tab, ".scatter", *island[0]))
    expect(tab.locator(".scatter-hint")).to_have_text(MARKUP)
    assert run_shown_python(tab)["selected"].equals(points.filter(truth=MARKUP))

    tab.reload()  # the address holds it all
    expect(tab.locator(".map-selection")).to_contain_text("72 tiles of 3 slides")
    assert not tab.locator("img[src=x]").count()
    tab.locator(".map-card").first.click()
    expect(tab.locator(".viewer")).to_be_visible()


def test_a_whole_map_stays_whole_in_a_narrower_window(served, visit):
    tab = visit(served, "map", size={"width": 1900, "height": 1100})
    tab.locator(".scatter canvas").first.wait_for()
    tab.set_viewport_size(TABLET)
    tab.wait_for_function("""() => {
        const { map, extent } = getElement(document.querySelector(".scatter"));
        return map.getSize().x < 600 && map.getBounds().contains(extent);
    }""")


def test_teaching_leaves_the_reason_for_a_missing_overlay(served, visit):
    tab = visit(served, "slide", slide="a", overlay="column:gone", teach="unused")
    tab.get_by_label("Add a kind").fill("fat")
    tab.get_by_label("Add a kind").press("Enter")
    expect(tab.locator(".teaching")).to_contain_text("Click tiles of fat")
    expect(tab.locator(".explained")).to_contain_text("This slide has no overlay 'gone'")
    expect(tab.get_by_text("Click a tile for its look-alikes")).to_be_hidden()


def test_the_first_model_is_that_of_most_slides_and_then_the_widest(tmp_path):
    store = tilebank.open(tmp_path / "s.bank", create=True)
    for model, width, slides in [("a_rare", 32, "a"), ("b_narrow", 3, "ab"), ("c_wide", 16, "ab")]:
        for slide in slides:
            ids = {"cohort": "c", "patient_id": slide, "slide_id": slide, "model": model}
            store.add(**ids, vectors=np.random.default_rng(ord(slide)).normal(size=(64, width)), xy=XY, tile_um=256)
    snapshot, expected = store.bank.snapshot, ["c_wide", "b_narrow", "a_rare"]
    assert [model for model, _ in Plans(snapshot).models()] == expected
    assert [each.model for each in tiles_by_model(snapshot, snapshot.get(Slide, "c", "a"))] == expected


def test_teach_correct_save_and_come_back(study, served, visit, tmp_path):
    def mark(row, kind, marks):
        tab.mouse.click(*on_screen(tab, ".viewer", *(XY[row] + 128)))
        expect(tab.locator(".map-entry", has_text=kind)).to_contain_text(f"{marks} mark")

    def add_kind(kind):
        tab.get_by_label("Add a kind").fill(kind)
        tab.get_by_label("Add a kind").press("Enter")
        expect(tab.locator(".map-entry[aria-pressed=true]")).to_contain_text(kind)

    before = study.refresh().version
    tab = visit(served, "slide", cohort="c", slide="a", teach="kind")
    tab.locator(".viewer-tissue img").first.wait_for()
    add_kind("fat")
    mark(8, "fat", 1)
    add_kind(MARKUP)
    mark(12, MARKUP, 1)
    mark(17, MARKUP, 2)  # by mistake
    mark(17, MARKUP, 1)
    expect(tab.locator(".legend li")).to_have_text(["fat", MARKUP])

    tab.goto(served.url("slide", cohort="c", slide="b"))  # unsaved marks follow, and guess this slide
    tab.locator(".viewer-overlay img").first.wait_for()
    add_kind("tumor")
    mark(15, "tumor", 1)
    assert study.refresh().version == before
    copy = shutil.copytree(study.bank.location, tmp_path / "copy.bank")
    by_python = run_shown_python(tab, study.bank.location, str(copy))["store"]
    tab.get_by_role("button", name="Save").click()
    expect(tab.locator(".teaching")).to_contain_text(f"Saved as kind, in version {before + 1}.")
    expect(tab.locator(".legend li")).to_have_text(["fat", MARKUP, "tumor"])
    tiles = study.refresh().sql("select slide_id, x, y, truth, kind, kind_marked from tiles where kind is not null")
    assert len(tiles) == 128 and tiles["kind"].equals(tiles["truth"])
    everything = "select * exclude (m) from tiles order by slide_id, x, y"
    assert by_python.sql(everything).equals(study.sql(everything))
    marked = tiles.drop_nulls().sort("slide_id", "x")["slide_id", "x", "y"].rows()
    assert marked == [("a", *XY[8]), ("a", *XY[12]), ("b", *XY[15])]

    tab.goto(served.url("slide", cohort="c", slide="a"))
    expect(tab.locator(".map-entry .soft")).to_have_text(["1 mark"] * 3)
    frames = tab.locator(".viewer").evaluate("element => getElement(element).marks")
    assert [frame[:2] for frame in frames] == XY[[8, 12]].tolist()


def test_a_server_without_edit_saves_nothing(study):
    lesson, draft = Lesson.saved(study.bank.snapshot, "other", "m"), Draft()
    draft.changes = {("c", "a", 0.0, 0.0): "fat", ("c", "a", 256.0, 0.0): "tumor"}
    with pytest.raises(InputError, match="read-only"):
        save(Explorer(study.bank), lesson, draft.frame(), ("c", "a"))
    assert "other" not in study.refresh().cohort().catalog.names("tile")


def test_a_condition_chooses_the_same_points_in_its_own_process(study):
    plans = Plans(study.bank.snapshot)
    options = plans.options({"where": "truth = 'fat' and slide_id <> 'b'", "size": "30"})
    expected = study.project(model="m", where=options.where, size=30, labels="truth")
    assert plans.points(options).frame(["truth"]).equals(expected.drop("map_x", "map_y"))


def test_a_forgotten_patient_is_in_no_layout(tmp_path):
    store = make_store(tmp_path / "s.bank")
    explorer = Explorer(tilebank.open(store.bank.location).bank)
    layouts, plans = explorer.kept(Layouts), explorer.of_version(Plans)
    points = plans.points(plans.options({}))
    store.forget(cohort="c", patient="p0")
    with pytest.raises(TilebankError, match="c/a"):
        for _ in range(2):
            layouts.progress(points, 120)
    explorer.heed_erasures()
    plans = explorer.of_version(Plans)
    assert explorer.kept(Layouts) is not layouts
    assert set(plans.points(plans.options({})).values("patient_id")) == {"p1", "p2"}
