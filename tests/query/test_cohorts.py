from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilebank
from tests.query.makers import add
from tilebank.errors import QueryError
from tilebank.query import splits
from tilebank.store.records import Slide, TilingRule
from tilebank.store.write.batch import write
from tilebank.store.write.entries import Embedding, Entry

PATIENTS = [f"p{number:02}" for number in range(40)]


def ids(cohort):
    return set(cohort.patients["patient_id"])


def make(path, patients, model="a"):
    store = tilebank.open(path, create=True)
    with store.batch():
        for patient in patients:
            add(store, patient, model=model)
    labels = {"patient_id": PATIENTS, "y": list("aaab") * 10, "site": [n // 5 for n in range(40)], "age": range(40)}
    store.add_labels(pl.DataFrame(labels), cohort="x")
    return store.cohort("x")


@pytest.fixture(scope="module")
def forty(tmp_path_factory):
    return make(tmp_path_factory.mktemp("forty") / "bank", PATIENTS)


@given(sizes=st.lists(st.integers(1, 300), min_size=1, max_size=3), seed=st.integers(0, 99), k=st.integers(2, 7))
def test_every_prefix_and_every_fold_keeps_the_class_ratio(sizes, seed, k):
    random = np.random.default_rng(seed)
    classes = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    tickets = random.integers(0, 2**63, len(classes), np.uint64)
    drawn = np.eye(len(sizes))[classes[splits.nested_order(classes, tickets)]].cumsum(axis=0)
    assert np.abs(drawn - np.outer(np.arange(len(classes)) + 1, sizes) / len(classes)).max() < 1 + 1e-9
    folds = splits.assign_folds(k, classes, np.arange(len(classes)), tickets)
    for members in (folds, *(folds[classes == number] for number in range(len(sizes)))):
        assert np.ptp(np.bincount(members, minlength=k)) <= 1


def test_subsamples_nest_and_keep_the_ratio(forty):
    small, middle, large = (forty.subsample(n, stratify="y", seed=3) for n in (8, 16, 32))
    assert ids(small) < ids(middle) < ids(large)
    assert Counter(small.patients["y_label"]) == {"a": 6, "b": 2}
    assert ids(small) != ids(forty.subsample(8, stratify="y", seed=4))
    assert sorted(forty.subsample(4, stratify="age").patients["age"] // 10) == [0, 1, 2, 3]


def test_draws_depend_on_neither_the_order_of_ingest_nor_the_model(forty, tmp_path):
    other = make(tmp_path / "bank", PATIENTS[::-1], "b")
    assert ids(other.subsample(9, "y", 1)) == ids(forty.subsample(9, "y", 1))
    assert [ids(test) for _, test in other.folds(5, "y", 1)] == [ids(test) for _, test in forty.folds(5, "y", 1)]


@pytest.mark.parametrize("group", [None, "site"])
def test_folds_test_each_patient_once(forty, group):
    folds = forty.folds(4, stratify="y", group=group)
    assert sorted(patient for _, test in folds for patient in ids(test)) == PATIENTS
    for train, test in folds:
        assert ids(train) == set(PATIENTS) - ids(test) and len(test) == 10
        assert set(train.patients["site"]).isdisjoint(test.patients["site"]) == bool(group)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cohort: cohort.subsample(41), "41 of 40 patients"),
        (lambda cohort: cohort.folds(1), "1 folds"),
        (lambda cohort: cohort.folds(9, group="site"), "8 groups"),
        (lambda cohort: cohort.where("patient_id = 7"), "patient_id is text"),
        (lambda cohort: cohort.where("agee > 7"), "Did you mean age"),
        (lambda cohort: cohort.where("age < 0").bags("a"), "no slides"),
        (lambda cohort: cohort.keep([7]), "must be text"),
        (lambda cohort: cohort.keep(pl.DataFrame({"id": ["p01"]})), "needs a patient_id or slide_id"),
        (
            lambda cohort: cohort.split({"train": ["p01", "p02"], "test": ["p02"]}),
            "p02 of cohort x is in test and train",
        ),
    ],
)
def test_what_cannot_be_selected_is_named(forty, call, message):
    with pytest.raises(QueryError, match=message):
        call(forty)


def test_copies_of_a_slide_stay_on_one_side(store):
    with store.batch():
        for patient in "abcdef":
            add(store, patient, vectors=np.eye(6, 3) if patient in "ab" else None)
    for patient, value in (("b", 1), ("g", 2)):  # one file, so a chain from a to g
        slide = Slide("x", f"scan of {patient}", patient, fingerprint="same")
        write(store.bank, Entry(slide, TilingRule("unplaced"), [Embedding("m", [[value]])]))
    for seed in range(5):
        assert {"a", "b", "g"} in [ids(test) for _, test in store.cohort().folds(5, seed=seed)]
    with pytest.raises(QueryError, match=r"x/a \(train\) and x/b \(test\)"):
        store.cohort().split({"train": ["a", "c"], "test": ["b"]})


def test_vectors_that_everyone_shares_are_no_copies(store, caplog):
    with store.batch():
        for patient in "abcdef":
            add(store, patient, vectors=np.eye(6))
    assert [len(test) for _, test in store.cohort().folds(2)] == [3, 3]
    assert "placeholders" in caplog.text


@pytest.mark.parametrize(("copies", "others"), [(3, 0), (6, 54), (6, 4), (12, 8)])
def test_copies_are_not_taken_for_placeholders(store, copies, others):
    with store.batch():
        for number in range(copies + others):
            add(store, f"p{number}", vectors=np.eye(6, 3) if number < copies else None)
    assert store.cohort().groups()["group"].n_unique() == 1 + others
    with pytest.raises(QueryError, match="copies of one slide on both sides"):
        store.cohort().split({"train": ["p0", "p1"], "test": ["p2"]})


def test_cohorts_of_one_vocabulary_number_their_classes_alike(store):
    grades = {"home": ["g1", "g2", "g3"], "away": ["g3"], "wider": ["g2", "g4"], "other": ["high", "low"]}
    for cohort, values in grades.items():
        with store.batch():
            for grade in values:
                add(store, grade, cohort=cohort)
        store.add_labels(pl.DataFrame({"patient_id": values, "grade": values}), cohort=cohort)
    numbers = {name: [bag.target for bag in store.cohort(name).bags("a", label="grade")] for name in grades}
    assert numbers == {"home": [0, 1, 2], "away": [2], "wider": [1, 3], "other": [0, 1]}
    assert store.cohort("home+away").bags("a", label="cohort").classes == ["away", "home"]


def test_a_supplied_split_is_a_label_or_a_frame(study):
    east = study.cohort("east")
    assert {name: len(part) for name, part in east.split("MSIStatus").items()} == {"MSI-H": 2, "MSI-L": 2, "MSS": 4}
    parts = east.split(pd.DataFrame({"slide_id": ["s0-0", "s1-1"], "split": ["train", "test"]}))
    assert parts["test"].slides["slide_id"].to_list() == ["s1-1"]
    with pytest.raises(QueryError, match="4 patients on both sides"):
        east.split("stain")


def test_a_sql_result_is_a_cohort(study):
    result = study.sql("select distinct cohort, slide_id from tiles where slide_id = 's7-0' and ink = 1")
    assert study.cohort(result).ids.rows() == [("east", "007", "s7-0"), ("west", "007", "s7-0")]
    with pytest.raises(QueryError, match="several cohorts"):
        study.cohort(result.drop("cohort"))
    assert len(study.cohort(result.clear())) == len(study.cohort().keep([])) == 0
    with_totals = study.sql("select cohort, patient_id from slides group by rollup(cohort, patient_id)")
    assert study.cohort(with_totals).ids.equals(study.cohort().ids)


def test_conditions_see_ids_labels_parameters_and_other_tables(study):
    everyone = study.cohort()
    assert ids(everyone.where("cohort = 'east' and patient_id > '003'").where("age < $1", [60])) == {"004", "005"}
    assert ids(everyone.where("slide_id = $name -- a comment", {"name": "it's"})) == {"7"}
    assert ids(everyone.where("slide_id in (select slide_id from features where tiles < 10)")) == {"000", "002"}
    assert len(everyone) == 10 and everyone.patients["age"].dtype == pl.String
    assert study.cohort("east").patients.row(1) == ("east", "001", "MSI-H", 15)
