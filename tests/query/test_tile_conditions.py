"""A cohort's condition on tiles, against SQLite on one table of all tiles."""

import sqlite3

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.query.regions import with_regions
from tilebank.errors import QueryError
from tilebank.query.labels import tile_filter
from tilebank.store.records import Slide, TilingRule
from tilebank.store.write.batch import write
from tilebank.store.write.entries import Embedding, Entry

PLACE = ["slide_id", "x", "y"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return with_regions(tmp_path_factory.mktemp("regions") / "s.bank", {"home": 6, "bare": 1})


@pytest.fixture(scope="module")
def home(made):
    return made[0].cohort("home")


@pytest.fixture(scope="module")
def oracle(made):
    table, database = made[1].filter(cohort="home").drop("m"), sqlite3.connect(":memory:")
    database.execute(f"create table tiles ({', '.join(table.columns)})")
    database.executemany(f"insert into tiles values ({', '.join('?' * table.width)})", table.rows())
    yield lambda where: database.execute(f"select slide_id, x, y from tiles where {where}\norder by 1, 3, 2").fetchall()
    database.close()


def chosen(cohort):
    return cohort.tiles("m").frame.select(PLACE).rows() if len(cohort) else []


ATOMS = [
    *("region = 'tumor'", "Region != 'stroma'", "region is null", '"ink" < 0.5', "x between 200 and 600", "y > x"),
    *("age between 53 and 62", "age > 55", "age is null", "stain = 'a'", "slide_id != '00a'", "msi != 'x and region'"),
    "case when age > 55 and ink < 0.7 then 1 else 0 end = 1",
    "ink * 100 < age",
]
CONDITIONS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.builds(
        str.format, st.sampled_from(["{} and {}", "{} or {}", "({}) AND ({})", "({} or {})", "not ({})"]), inner, inner
    ),
    max_leaves=5,
)


@given(CONDITIONS)
def test_any_mixed_condition_chooses_the_tiles_that_sqlite_does(home, oracle, condition):
    cohort, wanted = home.where(condition), oracle(condition)
    assert chosen(cohort) == wanted
    assert set(cohort.ids["slide_id"]) == {row[0] for row in wanted}


@pytest.mark.parametrize(
    ("condition", "params", "same"),
    [
        ("region = $1 and age > $2 and x-$3 > 300", ["tumor", 55, -100], "region = 'tumor' and age > 55 and x > 200"),
        ("region != $x or age > $y", {"x": "' or ''='", "y": 60}, "region is not null or age > 60"),
        ("ink < 0.5 or seen > '2019-03-23'", None, "ink < 0.5 or patient_id > '03'"),
        ("tiles.ink < 0.5 or patients.age > 60 -- and x", None, "ink < 0.5 or age > 60"),
        (
            "x > 0 and slide_id in (select slide_id from tiles where region = 'tumor')",
            None,
            "x > 0 and slide_id not in ('01b', '02a')",
        ),
    ],
)
def test_parameters_dates_and_subqueries(home, oracle, condition, params, same):
    assert chosen(home.where(condition, params)) == oracle(same)


@pytest.mark.parametrize(
    "condition", ["msi != 'region'", "age > 0 /* ink */", "slide_id in (select slide_id from tiles where x > 0)"]
)
def test_words_that_only_look_like_tile_columns_choose_no_tiles(home, condition):
    assert home.where(condition).tile_filter is None


def test_bags_pools_and_folds_keep_to_the_chosen_tiles_which_are_tested_once(made, home, monkeypatch):
    monkeypatch.setattr(tile_filter, "CONDITION_ROWS", 30)
    cohort = home.where("region = 'tumor'").where("ink < 0.9")
    monkeypatch.delattr(tile_filter.TileFilter, "_test")
    truth = made[1].filter(made[1]["ink"] < 0.9, cohort="home", region="tumor")
    for _, test in cohort.folds(2):
        for bag, mean in zip(test.bags("m"), test.pooled("m").vectors, strict=True):
            own = truth.filter(patient_id=bag.patient_id)["m"].to_numpy()
            assert np.array_equal(bag.vectors, own) and np.allclose(mean, own.mean(0), atol=1e-6)
    assert cohort.patients["patient_id"].to_list() == ["00", "01", "03", "04", "05"]
    assert {tuple(row) for bag in cohort.bags("m", 2) for row in bag.vectors} < set(map(tuple, truth["m"].to_numpy()))


def test_a_cohort_without_the_column_is_refused(made):
    with pytest.raises(QueryError, match="bare has no tile column region"):
        made[0].cohort("bare").where("region is null")


def test_a_tiling_without_the_column_and_a_slides_own_vector_are_refused(store):
    ids = {"cohort": "c", "slide_id": "s", "patient_id": "p"}
    store.add(vectors=np.eye(2), xy=[[0, 0], [9, 0]], model="m", tiling="fine", tile_labels={"ink": [0, 1]}, **ids)
    store.add(vectors=np.eye(2), xy=[[0, 0], [99, 0]], model="other", tiling="coarse", **ids)
    write(
        store.bank,
        Entry(Slide("c", "s", "p"), TilingRule("fine"), [Embedding("whole", np.ones((1, 2)))], layout="slide"),
    )
    cohort = store.cohort().where("coalesce(ink, 0) = 0")
    assert len(cohort.tiles("m")) == 1
    with pytest.raises(QueryError, match="no tile column ink under the tiling coarse"):
        cohort.bags("other")
    with pytest.raises(QueryError, match="a vector for each slide"):
        cohort.bags("whole")
