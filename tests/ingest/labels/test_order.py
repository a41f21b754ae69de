"""Several tables for one label, in any order."""

import itertools
import shutil

import polars as pl
import pytest

import tilebank
from tests.fuzzing import rounds
from tests.ingest.labels.test_labels import column, fill
from tilebank.errors import ConflictError

SLIDES = {f"s{patient}{slide}": f"p{patient}" for patient in range(4) for slide in "ab"}


def drawn_tables(rng):
    """Three tables that tell parts of one truth, and the value that each slide has from them."""
    by_slide = rng.random() < 0.5
    choices = rng.choice([["1", "2", "3"], ["1", "2", ">89"]])
    of_patient = {patient: rng.choice(choices) for patient in sorted(set(SLIDES.values()))}
    truth = {slide: rng.choice(choices) if by_slide else of_patient[patient] for slide, patient in SLIDES.items()}
    tables, told = [], {}
    for _ in range(3):
        ids = rng.choice([["patient_id"], ["slide_id"], ["slide_id", "patient_id"]])
        spelling, rows = rng.choice(["{}", "{}.0"]), []
        for number, patient in enumerate(rng.sample(sorted(of_patient), 3)):
            own = [slide for slide in SLIDES if SLIDES[slide] == patient]
            is_empty = number and rng.random() < 0.4
            for slide in own:
                is_told = not is_empty and ("slide_id" in ids or len({truth[each] for each in own}) == 1)
                value = spelling.format(truth[slide]) if truth[slide].isdigit() else truth[slide]
                rows.append({"slide_id": slide, "patient_id": patient, "x1": value if is_told else None, "note": "n"})
                told |= {slide: truth[slide]} if is_told else {}
        tables.append(pl.DataFrame(rows, dict.fromkeys(rows[0], pl.String)).select(*ids, "x1", "note"))
    return tables, told


def test_every_order_of_tables_and_slides_gives_the_same_labels(tmp_path):
    for seed, rng in rounds(3):
        load_in_every_order(tmp_path / str(seed), seed, *drawn_tables(rng))
        shutil.rmtree(tmp_path / str(seed))


def load_in_every_order(folder, seed, tables, told):
    results = []
    for number, order in enumerate(itertools.permutations(tables)):
        store, steps = tilebank.open(folder / f"{number}.bank", create=True), list(order)
        steps.insert((seed + number) % 4, None)
        for step in steps:
            fill(store, SLIDES) if step is None else store.add_labels(step, cohort="c", ahead=True)
        cohort = store.cohort()
        values = dict(cohort.labels("x1", text=True).drop_nulls().select("slide_id", "x1").rows())
        assert {slide: value.removesuffix(".0") for slide, value in values.items()} == told
        results.append((cohort.level("x1"), values, cohort.labels("x1").schema))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("step", [1, -1])
def test_a_table_for_each_stain_keeps_both(store, step):
    fill(store, SLIDES)
    for slide, stain in [("a", "HE"), ("b", "PAS")][::step]:
        own = [name for name in SLIDES if name.endswith(slide)]
        store.add_labels(
            pl.DataFrame({"slide_id": own, "case_id": [*map(SLIDES.get, own)], "stain": stain}), cohort="c"
        )
    assert column(store, "stain", "slide") == {name: "HE" if name.endswith("a") else "PAS" for name in SLIDES}


def test_a_change_for_one_patient_is_a_correction(store, caplog):
    fill(store, SLIDES).add_labels(pl.DataFrame({"case_id": ["p0", "p1"], "age": [50, 60]}), cohort="c")
    store.add_labels(pl.DataFrame({"slide_id": ["s0a"], "case_id": ["p0"], "age": [51]}), cohort="c")
    assert column(store, "age") == {"p0": 51, "p1": 60, "p2": None, "p3": None}
    assert "Changed earlier values of age (1)" in caplog.text


@pytest.mark.parametrize("step", [1, -1])
def test_a_slides_own_value_comes_before_its_patients_in_shares_and_pulls_too(store, tmp_path, caplog, step):
    fill(fill(store, {"a": "p", "b": "p"}), {"e": "q"}, "other")
    loads = [
        ("other", pl.DataFrame({"patient": ["q"], "grade": [3]})),
        ("c", pl.DataFrame({"patient": ["p"], "grade": [1]})),
        ("c", pl.DataFrame({"FILENAME": ["a"], "grade": [2]})),
    ]
    for cohort, table in loads[::step]:
        store.add_labels(table, cohort=cohort)
    assert "keep their own value where their patient has another: grade (1)" in caplog.text
    expected = {"a": 2, "b": 1, "e": 3, "later": 1}
    assert column(fill(store, {"later": "p"}), "grade", "slide") == expected
    store.share(tmp_path / "share", cohort="c+other", model="m", labels=["grade"])
    for number, source in enumerate([store.bank.location, tmp_path / "share"]):
        partner = tilebank.open(tmp_path / f"{number}.bank", create=True)
        partner.pull(source)
        assert column(partner, "grade", "slide") == expected


def test_a_derived_label_of_patients_keeps_its_input(store):
    fill(store, {"a": "p"}).add_labels(pl.DataFrame({"patient": ["p"], "grade": [1]}), cohort="c")
    store.derive("high", "grade > 2", cohort="c")
    with pytest.raises(ConflictError, match="drop high"):
        store.add_labels(pl.DataFrame({"FILENAME": ["a"], "grade": [3]}), cohort="c")
    assert column(store, "high") == {"p": 0}
