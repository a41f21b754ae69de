import numpy as np
import polars as pl
import pytest
from scipy.stats import zscore

import tilebank
from tests.query.makers import add, copy_of
from tilebank.errors import QueryError, TilebankError


@pytest.fixture
def own(study, tmp_path):
    return copy_of(study, tmp_path)


def test_a_derived_label_follows_its_input_and_old_versions_keep_theirs(own, cli):
    expression = "case MSIStatus when 'MSI-H' then 'high' when 'MSS' then 'stable' end"
    printed = cli("derive", own.bank.location, "MSI", expression, "--cohort", "east").stdout
    assert printed == "msi,patients\nhigh,2\nstable,4\n,2\n"
    before = tilebank.open(f"{own.bank.location}@{own.refresh().version}")
    own.add_labels(pl.DataFrame({"patient_id": ["000"], "MSIStatus": ["MSI-H"]}), cohort="east")
    query = "select count(*) from patients where msi = 'high'"
    assert (before.sql(query).item(), own.sql(query).item()) == (2, 3)
    assert own.cohort("east").where("msi is not null").bags("a", 1, "msi").labels[:3] == ["high", "high", "stable"]


def test_labels_build_on_each_other_and_on_the_whole_cohort(own):
    own.derive_label("z", "(age - avg(age) over ()) / stddev_pop(age) over ()", cohort="east")
    own.derive_label("old", "z > 1", cohort="east")
    own.derive_label("old_he", "old = 1 and stain = 'he'", cohort="east")
    east = own.cohort("east")
    np.testing.assert_allclose(east.patients["z"], zscore(np.arange(5, 85, 10)))
    assert east.where("age > 50").patients["old"].to_list() == [0, 1, 1]
    assert east.where("old_he = 1").slides["slide_id"].to_list() == ["s6-0", "s7-0"]
    with pytest.raises(QueryError, match="from itself"):
        own.derive_label("z", "old + 1", cohort="east")
    with pytest.raises(QueryError, match="old is derived from it"):
        own.derive_label("z", None, cohort="east")
    own.derive_label("old_he", None, cohort="east")
    assert "old_he" not in own.sql("select * from slides").columns


def test_one_name_can_have_a_definition_in_each_cohort(own):
    own.derive_label("years", "age", cohort="east")
    own.derive_label("years", "replace(age, '>89', '90')", cohort="west")
    assert own.sql("select count(*) from patients where years > 70").item() == 2


@pytest.mark.parametrize(
    ("name", "expression", "message"),
    [
        ("age", "1", "loaded, not derived"),
        ("a", "1", "both a model and"),
        ("new", "nope > 1", "no column nope"),
        ("new", "msistatus > 1", "is text"),
        ("new", "age > avg(age)", r"over \(\)"),
        ("new", "random() < 0.5", "same value at every read"),
        ("new", "unnest([1, 2])", "one text or number"),
    ],
)
def test_a_bad_definition_changes_nothing(own, name, expression, message):
    version = own.version
    with pytest.raises(TilebankError, match=message):
        own.derive_label(name, expression, cohort="east")
    assert own.refresh().version == version


def test_a_ratio_of_whole_numbers_keeps_its_fraction(store):
    add(store, "p")
    store.add_labels(pl.DataFrame({"patient_id": ["p"], "positive": [3], "examined": [12]}), cohort="x")
    assert store.derive_label("ratio", "positive / examined", cohort="x").rows() == [(0.25, 1)]
    with pytest.raises(QueryError, match="is empty"):
        store.derive_label("nothing", "", cohort="x")
    with pytest.raises(QueryError, match="Did you mean examined"):
        store.derive_label("typo", "examinde > 3", cohort="x")


def test_a_missing_value_has_no_rank_and_else_says_whom_it_labels(store, caplog):
    for patient in "pqrst":
        add(store, patient)
    store.add_labels(pl.DataFrame({"patient_id": list("pqrs"), "til": [4, None, 1, 9]}), cohort="x")
    store.derive_label("third", "ntile(3) over (order by til)", cohort="x")
    store.derive_label("high", "case when til > 3 then 1 else 0 end", cohort="x")
    assert store.cohort().patients["third"].to_list() == [2, None, 1, 3, None]
    assert "gives high to 2 patients without til" in caplog.text


def test_labels_cannot_double_each_other_without_end(store):
    add(store, "p")
    store.derive_label("l0", f"'{'x' * 1000}'", cohort="x")
    with pytest.raises(QueryError, match="over 100,000 characters"):
        for n in range(12):
            store.derive_label(f"l{n + 1}", f"l{n} || l{n}", cohort="x")


def test_a_label_may_be_named_as_the_function_that_makes_it(own):
    assert own.derive_label("rank", "rank() over (order by age)", cohort="east")["rank"].to_list() == [*range(1, 9)]
    own.derive_label("back", "rank() over (order by age desc)", cohort="east")
    own.derive_label("rank", None, cohort="east")


def test_many_values_are_printed_in_a_few_rows(store, cli):
    ids = [f"p{n}" for n in range(41)]
    with store.batch():
        for patient in ids:
            add(store, patient)
    store.add_labels(pl.DataFrame({"patient_id": ids, "n": [*range(40), None]}), cohort="x")
    lines = cli("derive", store.bank.location, "half", "n * 0.5", "--cohort", "x").stdout.splitlines()
    assert lines == ["half,patients", *(f"{2 * n} to {2 * n + 1.5},4" for n in range(10)), ",1"]
    lines = cli("derive", store.bank.location, "who", "patient_id", "--cohort", "x").stdout.splitlines()
    assert len(lines) == 31 and lines[-1] == "12 other values,12"
