"""A probe's classifiers, applied by `predict`."""

import shutil

import numpy as np
import polars as pl
import pytest
from PIL import Image
from safetensors.numpy import load_file
from scipy.special import softmax

import tilebank
from tilebank.errors import ConflictError, InputError, QueryError, UsageError
from tilebank.evaluate.classifiers import Ensemble, layer
from tilebank.evaluate.runs import folders
from tilebank.evaluate.runs.tables import read_csv
from tilebank.store.records import Computation

CLASSES = ["Fat", "stroma", "tumor"]
SCORES = [f"t_{name.lower()}" for name in CLASSES]
XY = [[256.0 * n, 0] for n in range(24)]
KEYS = ["patient_id", "x"]


def add(store, cohort, patient, seed, *, labels=False, recipe="a", models="mn"):
    random = np.random.default_rng(seed)
    classes = np.arange(24) % 3
    vectors = (random.normal(size=(24, 6)) + 1.5 * np.eye(6)[classes]).astype("f2")
    region = [*np.array(CLASSES)[classes[:18]], *[None] * 6]
    for model in models:
        ids = {"cohort": cohort, "patient_id": patient, "slide_id": f"{patient}-s", "model": model}
        own = vectors if model == "m" else vectors[:, :4]
        more = {"tile_labels": {"region": region}} if labels else {}
        store.add(**ids, vectors=own, xy=XY, tile_um=256, recipe={"weights": recipe}, **more)
    return vectors


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    store = tilebank.open(folder / "study.bank", create=True)
    with store.batch():
        for number in range(6):
            add(store, "a", f"p{number}", number, labels=True)
        add(store, "a", "unannotated", 10)
        add(store, "b", "new", 11)
        add(store, "b", "alias", 2)
    options = {"where": "region is not null", "folds": 2, "seeds": 2, "shots": [2]}
    store.probe(cohort="a", label="region", models=["m", "n"], out=folder / "run", **options)
    return store, folder / "run"


def column(store, cohort, name="t"):
    return store.sql(f"select * exclude (m, n) from tiles where cohort = '{cohort}' and {name} is not null").sort(KEYS)


def test_known_patients_get_their_held_out_scores_and_new_ones_the_mean_of_all(probed, cli):
    store, run = probed
    result = cli("predict", run, store.bank.location, "--cohort", "a+b", "--column", "T", "--model", "m")
    folds = dict(pl.read_csv(result.stdout.encode())["patient_id", "folds"].rows())
    assert folds == dict.fromkeys([*(f"p{n}" for n in range(6)), "alias"], 2) | {"unannotated": 4, "new": 4}
    own, others = (column(store.refresh(), cohort) for cohort in "ab")
    assert len(own) == 7 * 24 and own["t"].to_list() == [CLASSES[n] for n in own[SCORES].to_numpy().argmax(1)]

    reported = read_csv(run / "predictions.csv").filter(pl.col("shots").is_null(), model="m")
    held_out = reported.group_by(KEYS).agg(pl.mean(f"p_{name}") for name in CLASSES).sort(KEYS).drop(KEYS)
    np.testing.assert_allclose(own.drop_nulls("region")[SCORES], held_out, atol=1e-5)
    np.testing.assert_array_equal(others.filter(patient_id="alias")[SCORES], own.filter(patient_id="p2")[SCORES])

    saved, vectors = load_file(run / "classifiers.safetensors"), store.cohort("b").bags("m")[1].vectors
    expected = softmax(vectors.astype(float) @ saved["m.weight"].mT + saved["m.bias"][:, None], axis=2).mean(0)
    np.testing.assert_allclose(others.filter(patient_id="new")[SCORES], expected, atol=1e-5)
    made_by = store.bank.snapshot.get(Computation, "b", "t").made_by
    assert made_by["seeds"] == [0, 1] and str(run.parent) not in str(made_by)


def test_a_condition_narrows_and_only_the_same_probe_keeps_other_slides(probed):
    store, run = probed
    store.predict(run, cohort="a", column="u", model="m", where="patient_id = 'p1' and region = 'tumor'")
    assert column(store, "a", "u")["x"].to_list() == [256.0 * n for n in range(2, 18, 3)]
    store.predict(run, cohort="a", column="u", model="m", where="patient_id = 'p2'")
    assert len(column(store, "a", "u")) == 6 + 24
    store.predict(run, cohort="a", column="u", model="n", where="patient_id = 'p3'")
    assert set(column(store, "a", "u")["patient_id"]) == {"p3"}


@pytest.mark.parametrize(
    ("method", "scored"),
    [({"protocol": "sgd", "steps": 20}, ["p4", "p5"]), ({"protocol": "sgd", "steps": 20, "preset": "eva"}, [])],
)
def test_whom_every_fold_learned_from_stays_null(probed, tmp_path, caplog, method, scored):
    store = probed[0]
    split = pl.DataFrame({"patient_id": [f"p{n}" for n in range(6)], "split": ["train"] * 4 + ["test"] * 2})
    options = {"where": "region <> 'Fat'", "splits": split, "seeds": 1}
    store.probe(cohort="a", label="region", models="m", out=tmp_path / "run", **options, **method)
    store.predict(tmp_path / "run", cohort="a", column="v")
    found = column(store, "a", "v")
    assert found["patient_id"].unique().sort().to_list() == [*scored, "unannotated"]
    assert f"every fold trained on them: {6 - len(scored)}" in caplog.text
    reported = read_csv(tmp_path / "run" / "predictions.csv").join(found, on=KEYS)
    assert len(reported) == 12 * len(scored)
    np.testing.assert_allclose(reported["v_tumor"], reported["p_tumor"], atol=1e-5)


def test_a_probe_of_patients_predicts_a_table_on_the_tiles_it_is_pinned_to(probed, tmp_path):
    store = probed[0]
    store.add_labels(pl.DataFrame({"patient_id": [f"p{n}" for n in range(6)], "y": list("uvuvuv")}), cohort="a")
    store.probe(cohort="a", label="y", models="m+n", where="region = 'tumor'", folds=2, seeds=1, out=tmp_path / "run")
    table = store.predict(tmp_path / "run", cohort="a")
    assert table.columns == ["cohort", "patient_id", "label", "p_u", "p_v", "predicted", "folds"]
    reported = read_csv(tmp_path / "run" / "predictions.csv").sort("patient_id")
    np.testing.assert_allclose(table["p_v"], reported["p_v"], atol=1e-5)
    with pytest.raises(UsageError, match="gives no tile column"):
        store.predict(tmp_path / "run", cohort="a", column="w")


def test_what_cannot_be_done_is_refused(probed, store, tmp_path):
    own, run = probed
    before = own.version
    for options, error, words in [
        ({"column": "w"}, UsageError, "compared m, n. Choose one"),
        ({"model": "m"}, UsageError, "Give --column"),
        ({"model": "m", "column": "region"}, ConflictError, "did not make"),
        ({"model": "m", "column": "x"}, ConflictError, "a fixed column"),
    ]:
        with pytest.raises(error, match=words):
            own.predict(run, cohort="a", **options)
    assert own.version == before
    add(store, "c", "p", 0, recipe="retrained")
    with pytest.raises(QueryError, match="another recipe"):
        store.predict(run, cohort="c", column="w", model="m")

    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "classifiers.safetensors").write_bytes((run / "classifiers.safetensors").read_bytes()[:-4] + b"\1" * 4)
    with pytest.raises(InputError, match="damaged"):
        own.predict(copy, cohort="a", column="w", model="m")
    record = folders.read_record(copy)
    del record["files"]["classifiers.safetensors"]
    for protocol, words in ("logistic", "before probes kept"), ("knn", "knn keeps no model"):
        folders.write_record(copy, record | {"settings": record["settings"] | {"protocol": protocol}})
        with pytest.raises(InputError, match=words):
            own.predict(copy, cohort="a", column="w", model="m")


def test_a_class_that_a_fold_never_saw_gets_no_vote_from_it():
    without_first = layer(np.array([[2.0]]), np.array([-1.0]), np.array([1, 2]), 3)
    even = layer(np.zeros((3, 1)), np.zeros(3), np.arange(3), 3)
    scores = Ensemble.of(np.array([without_first, even, even]), range(3)).probabilities(np.float32([[0.5], [500]]))
    np.testing.assert_allclose(scores, (np.array([[0, 0.5, 0.5], [0, 0, 1]]) + 2 / 3) / 3, atol=1e-6)


def test_patches_without_a_patient_are_never_scored_by_a_fold_that_saw_them(store, tmp_path):
    random = np.random.default_rng(0)
    for number in range(12):
        for cohort in "old", "new":
            (folder := tmp_path / cohort / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(folder / f"{number}.png")
    for cohort in "old", "new":
        store.ingest_patches(tmp_path / cohort, cohort=cohort, models="mean_rgb")
    store.probe(cohort="old", label="label", models="mean_rgb", folds=2, seeds=1, out=tmp_path / "run")
    assert store.predict(tmp_path / "run", cohort="old+new", column="t")["cohort", "folds"].rows() == [("new", 2)]
