"""The table of slides: what it chooses, the code that gives the same, the limits of its SQL, and the page itself."""

import re
import shlex

import polars as pl
import pytest
from playwright.sync_api import expect

import tilebank
from tests.explore.serving import TABLET
from tests.ingest.slides import make_slide
from tests.store.makers import add
from tilebank.errors import QueryError
from tilebank.explore import limited
from tilebank.explore.store.equivalents import as_python, as_sql
from tilebank.explore.store.table import Choice, SlideTable

MARKUP = "<img src=x onerror=alert(1)>{{7*7}}'\"&#`${1}"
AGES = {f"s{number:02}": 40 + number * 7 % 30 for number in range(30)}

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    store = tilebank.open(folder / "s.bank", create=True)
    with store.batch():
        for slide in AGES:
            add(store, slide)
        add(store, MARKUP, patient="odd", cohort="d")
    patients = [f"p-{slide}" for slide in AGES]
    store.labels(pl.DataFrame({"patient_id": patients, "age": AGES.values(), "order": ["A", "b"] * 15}), cohort="c")
    store.labels(pl.DataFrame({"patient_id": ["odd"], "order": [MARKUP]}), cohort="d")
    for name, nuclei in ("plain", 0), ("rich", 4000):
        make_slide(folder / "slides" / f"{name}.tif", tiles=(2, 1), nuclei=nuclei)
    store.ingest(folder / "slides", cohort="scans", models="mean_rgb", readers=1, background="none")
    return store


@pytest.fixture(scope="module")
def table(store):
    return SlideTable(store.bank.snapshot)


@pytest.fixture(scope="module")
def served(serve, store):
    return serve(store.bank.location)


def by_age(slides):
    return sorted(slides, key=AGES.get, reverse=True)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (Choice(), [*AGES, MARKUP, "plain", "rich"]),
        (Choice(sort="age", descending=True), [*by_age(AGES), MARKUP, "plain", "rich"]),
        (Choice(find="'\"&"), [MARKUP]),
        (Choice(find=".*"), []),
        (Choice("c", find="a", sort="order"), list(AGES)[::2]),
        (Choice("c", find="a", labels=("age",)), []),
        (Choice("c", sql="age > 66 -- old", sort="age", descending=True), by_age(s for s in AGES if AGES[s] > 66)),
        (Choice(sql="select slide_id from tiles where sharpness >= 0"), ["plain", "rich"]),
    ],
)
def test_the_table_its_python_and_its_sql_list_the_same_slides(store, table, choice, expected):
    assert table.rows(choice)["slide_id"].to_list() == expected
    exec(as_python(table, choice), names := {"store": store})
    assert names["slides"]["slide_id"].to_list() == expected
    assert choice.is_query or store.sql(as_sql(table, choice))["slide_id"].to_list() == expected


def test_quality_is_that_of_the_tiles(store, table):
    rows = table.rows(Choice(sort="Sharpness", descending=True))
    known = store.sql(
        "select slide_id, median(sharpness) s from tiles where cohort = 'scans' group by 1 order by s desc"
    )
    assert rows["slide_id"][:2].to_list() == known["slide_id"].to_list() == ["rich", "plain"]
    assert rows["Sharpness"][:2].to_list() == pytest.approx(known["s"].to_list(), abs=0.06)
    assert "Sharpness" in table.columns(Choice()) and "Sharpness" not in table.columns(Choice("c"))


@pytest.mark.parametrize(
    ("limit", "value", "sql", "cause"),
    [
        ("SECONDS", 1, "select max(a.value % b.value) from range(1, 1000000) a, range(1, 1000000) b", "limit of 1 s"),
        ("MEMORY", 1, "select repeat(slide_id, 10000000 + length(slide_id)) slide_id from slides", "needs more"),
    ],
)
def test_sql_is_ended_at_its_limits(table, monkeypatch, limit, value, sql, cause):
    monkeypatch.setattr(limited, limit, value)
    with pytest.raises(QueryError, match=cause):
        table.rows(Choice(sql=sql))


def test_each_state_is_in_the_address_and_the_command_gives_the_same(served, visit, cli):
    tab = visit(served)
    slides = tab.locator(".slide-link .ellipsis")
    expect(slides).to_have_text(list(AGES)[:25])
    tab.wait_for_function("document.querySelector('.thumbnail img').naturalWidth")
    tab.locator(".cohorts").get_by_text("c", exact=True).click()
    expect(tab.locator(".tally")).to_contain_text("30 slides of 30 patients")
    for order in by_age(AGES)[::-1], by_age(AGES):
        tab.get_by_role("columnheader", name="age").click()
        expect(slides).to_have_text(order[:25])
    tab.get_by_label("Next page").click()
    expect(slides).to_have_text(by_age(AGES)[25:])
    tab.reload()
    expect(slides).to_have_text(by_age(AGES)[25:])

    tab.get_by_label("SQL").fill("agee > 66")
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("alert")).to_contain_text("There is no column agee here. Did you mean age")
    expect(slides.first).to_be_hidden()
    tab.get_by_label("SQL").fill("age > 66")
    tab.keyboard.press("Enter")
    expect(slides).to_have_text(old := by_age(AGES)[:3])
    expect(tab.get_by_role("alert")).to_be_hidden()
    tab.get_by_role("button", name="Code").click()
    command = shlex.split(tab.locator(".code").first.inner_text())
    assert re.findall(r",(s\d\d),", cli(*command[1:]).stdout) == old


def test_ids_stay_text_and_a_forgotten_patient_leaves_the_open_page(store, served, visit):
    tab = visit(served, size=TABLET, find=MARKUP)
    expect(tab.locator("tbody").get_by_text(MARKUP, exact=True)).to_have_count(2)
    assert not tab.locator("img[src=x]").count()
    assert tab.evaluate("document.documentElement.scrollWidth") == TABLET["width"]
    thumbnail = tab.locator(".thumbnail img").get_attribute("src")
    assert served.get(thumbnail).status == 200

    store.forget(cohort="d", patient="odd")
    assert served.get(thumbnail).status == 404
    expect(tab.locator(".tally")).to_contain_text("32 slides")
    assert "onerror" not in tab.content() + tab.url
