import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression

import tilebank
from tests.query.makers import add, lattice
from tilebank.errors import ConflictError, InputError, StoreError
from tilebank.evaluate.probes import teaching
from tilebank.evaluate.probes.teaching import STRENGTH, Lesson

KINDS = np.array(["Tumor", "<b>fat</b>", "stroma"])
TRUTH = np.arange(60) % 3
XY = lattice(60)


def vectors(slide):
    centres = np.random.default_rng(0).normal(size=(3, 40))
    return (30 + 5 * (centres[TRUTH] + 0.5 * np.random.default_rng(ord(slide)).normal(size=(60, 40)))).astype("f2")


@pytest.fixture
def store(store):
    with store.batch():
        for cohort, slide in ["xa", "xb", "yc"]:
            add(store, f"patient-{slide}", slide, "m", XY, cohort=cohort, vectors=vectors(slide))
    return store


def marks(slide, rows, kinds=None):
    kinds = pl.Series(KINDS[TRUTH[rows]] if kinds is None else kinds, dtype=pl.String)
    return pl.DataFrame({"slide_id": slide, "x": XY[rows, 0], "y": XY[rows, 1], "kind": kinds})


def taught(store, slide):
    return store.sql("select * exclude (m) from tiles where slide_id = $1 order by y, x", [slide])


@pytest.mark.parametrize("rows", [[0, 1, 3], [0, 1, 2, 3, 4, 8]])
def test_the_guesses_are_scikit_learns_and_one_version(store, rows):
    before = store.version
    assert store.teach(marks("a", rows), model="m", column="T", cohort="y") == before + 1
    learned = vectors("a")[rows].astype(float)
    oracle = LogisticRegression(C=STRENGTH / learned.var(0).sum(), class_weight="balanced", tol=1e-8, max_iter=5000)
    oracle.fit(learned - 30, KINDS[TRUTH[rows]])
    expected, found = oracle.predict_proba(vectors("c") - 30.0), taught(store, "c")
    assert found["t__b_fat__b_"].to_numpy() == pytest.approx(expected[:, 0], abs=2e-3)
    assert found["t"].to_list() == oracle.classes_[expected.argmax(1)].tolist()
    assert taught(store, "a")["t_marked"].is_not_null().arg_true().to_list() == rows
    assert taught(store, "b")["t"].is_null().all()
    made_by = store.status().computed[0]["made_by"]
    assert (made_by["command"], made_by["model"], made_by["version"]) == ("teach", "m", before)


def test_later_marks_join_the_saved_ones_and_every_slide_is_guessed_anew(store):
    store.teach(marks("a", [0, 1, 3, 4]), model="m", column="t")
    store.teach(pl.concat([marks("c", [2, 5]), marks("a", [4], [None])]), model="m", column="t")
    saved = Lesson.saved(store.bank.snapshot, "t", "m").marks
    assert saved == {("x", "a"): {0: "Tumor", 1: KINDS[1], 3: "Tumor"}, ("y", "c"): {2: "stroma", 5: "stroma"}}
    assert taught(store, "a")["t"].to_list() == KINDS[TRUTH].tolist()

    store.forget(cohort="y", patient="patient-c")
    assert list(Lesson.saved(store.bank.snapshot, "t", "m").marks) == [("x", "a")]


@pytest.mark.parametrize(
    ("frame", "column", "message"),
    [
        (marks("a", [0, 3]), "t", "at least two"),
        (marks("a", [0, 1], ["a b", "A_B"]), "t", "share one column"),
        (marks("a", [0, 1], ["Marked", "b"]), "t", "holds the marks"),
        (marks("a", [0, 0], ["a", "b"]), "t", "has 2 rows"),
        (marks("z", [0, 1]), "t", "no slide z"),
        (marks("a", [0, 1]).with_columns(x=100), "t", "match no tile"),
        (marks("a", [0, 1]).with_columns(x=None), "t", "lacks its x"),
        (marks("a", [0, 1]).drop("kind"), "t", "need slide_id"),
        (marks("a", [0, 1]), "m", "already a model"),
        (marks("a", [0, 1]), "own", "was not taught"),
        (marks("a", [0, 1]), "side", "'side_tumor' is already a tile column"),
    ],
)
def test_bad_marks_and_columns_of_other_origin_are_refused(store, frame, column, message):
    before = store.add_tile_labels(marks("c", [0]).select("slide_id", "x", "y", own=1, side_tumor=1))
    with pytest.raises((InputError, ConflictError), match=message):
        store.teach(frame, model="m", column=column)
    assert store.refresh().version == before


def test_a_tag_is_read_only(store):
    store.tag("paper")
    with pytest.raises(StoreError, match="read-only"):
        tilebank.open(f"{store.bank.location}@paper").teach(marks("a", [0, 1]), model="m", column="t")


def test_marks_that_a_colleague_saves_meanwhile_are_not_lost(store, monkeypatch):
    def after_a_rival(recipe):
        monkeypatch.undo()
        tilebank.open(store.bank.location).teach(marks("a", [6, 7]), model="m", column="t")
        return recipe

    monkeypatch.setattr(teaching, "without_paths", after_a_rival)
    with pytest.raises(ConflictError, match="changed meanwhile"):
        store.teach(marks("a", [0, 1]), model="m", column="t")
    store.teach(marks("a", [0, 1]), model="m", column="t")
    assert taught(store, "a")["t_marked"].is_not_null().arg_true().to_list() == [0, 1, 6, 7]
