import tracemalloc

import numpy as np
import polars as pl
import pytest
from sklearn.neighbors import KNeighborsClassifier

import tilebank
from tests.evaluate.stores import QUICK, add_cohort
from tilebank.errors import TilebankError
from tilebank.evaluate.metrics import concordance
from tilebank.evaluate.runs.tables import read_csv
from tilebank.evaluate.survival.cox import fit_cox

STRENGTHS = np.linspace(0, 6, 45)
MONTHS = np.ceil(np.random.default_rng(0).exponential(60 * np.exp(-STRENGTHS / 2)))
CENSORED = np.arange(45) % 4 == 0


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    store = tilebank.open(tmp_path_factory.mktemp("probed") / "bank", create=True)
    labels = {"grade": (STRENGTHS // 2.1).astype(int), "months": MONTHS, "censorship": CENSORED.astype(int)}
    for cohort in "ab":
        add_cohort(store, cohort, STRENGTHS, **labels, part=["train", "val", "test"] * 15)
    return store


def rows_of(table):
    return table["patient_id"].cast(int).to_numpy()


def test_knn_equals_scikit_learn_on_the_training_part(bank, cli, tmp_path):
    options = "--cohort", "a", "--label", "grade", "--model", "m", "--splits", "part", "--seeds", 1, "--shots", 2
    cli("probe", bank.bank.location, *options, "--protocol", "knn", "-k", 3, "--out", tmp_path)
    x = bank.cohort("a").pooled("m").vectors
    theirs = KNeighborsClassifier(3).fit(x[::3], STRENGTHS[::3] // 2.1).predict_proba(x[2::3])
    ours = read_csv(tmp_path / "predictions.csv").filter(pl.col("shots").is_null())
    np.testing.assert_array_equal(ours["p_0", "p_1", "p_2"], theirs)
    assert read_csv(tmp_path / "metrics.csv")["k"].to_list() == [2, 3]


def test_a_status_column_makes_the_probe_cox_and_each_fold_learns_from_its_own_patients(bank, cli, tmp_path):
    options = "--cohort", "a", "--label", "months", "--censored", "censorship", "--model", "m", "--seeds", 1
    result = cli("probe", bank.bank.location, *options, "--folds", 3, "--out", tmp_path)
    assert "33 patients had the event" in result.stderr
    summary = pl.read_csv(result.stdout.encode())
    assert summary["metric"][0] == "c_index" and summary["mean"][0] > 0.6
    x, targets = bank.cohort("a").pooled("m").vectors, np.c_[MONTHS, ~CENSORED]
    for fold in read_csv(tmp_path / "metrics.csv").to_dicts():
        own = read_csv(tmp_path / "predictions.csv").filter(fold=fold["fold"])
        test, train = rows_of(own), np.setdiff1d(np.arange(45), rows_of(own))
        model = fit_cox(x[train], targets[train], fold["penalty"])
        np.testing.assert_allclose(own["risk"], model.risk(x[test]), atol=1e-6)
        np.testing.assert_array_equal(own["label", "event"].cast(float), targets[test])
        assert fold["cut"] == pytest.approx(np.median(model.risk(x[train])), abs=1e-6)
        assert fold["c_index"] == pytest.approx(concordance(targets[test], own[["risk"]].to_numpy()).value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"event": "censorship"}, "give --censored censorship"),
        ({"event": "grade"}, "must be 1 .the event. or 0"),
        ({"event": "grade", "censored": "censorship"}, "not both"),
        ({"protocol": "cox"}, "needs --event or --censored"),
        ({"protocol": "knn", "censored": "censorship"}, "--censored is not an option of the knn"),
        ({"k": 3}, "^-k is not an option of the logistic"),
        ({"censored": "censorship", "per": "tile"}, "takes no tiles"),
        ({"censored": "censorship", "label": "part"}, "must be a time"),
        ({"censored": "censorship", "where": "censorship = 1"}, "without an event"),
        ({"label": "grade", "protocol": "knn", "k": 40}, "Lower -k from 40"),
    ],
)
def test_what_cannot_be_fitted_is_refused(bank, tmp_path, options, cause):
    with pytest.raises(TilebankError, match=cause):
        bank.probe(**{"cohort": "a", "label": "months", "models": "m", "out": tmp_path} | options)


def test_a_study_runs_cox_alone_and_beside_an_aggregator(bank, tmp_path):
    (tmp_path / "study.toml").write_text(f"""
        models = ["m"]
        cohort = "a"
        label = "months"
        folds = 2
        probes = ["cox"]
        [[task]]
        name = "beside"
        test = ["b"]
        aggregators = ["mean"]
        train = {{ censored = "censorship", epochs = {QUICK["epochs"]}, learning_rate = 0.1 }}
        probe = {{ seeds = 1 }}
        [[task]]
        name = "alone"
        probe = {{ censored = "censorship", seeds = 1 }}
    """)
    scores = bank.benchmark(tmp_path / "study.toml", out=tmp_path / "out", workers=1)
    assert scores["method"].to_list() == ["mean", "cox probe", "cox probe"]
    assert set(scores["metric"]) == {"c_index"} and scores["score"].min() > 0.6
    [network], [probe] = (list(tmp_path.glob(f"out/runs/beside/m/{method}-*")) for method in ("mean", "cox"))
    trained = [
        read_csv(path).filter(part="train")["fold", "patient_id"].sort(pl.all())
        for path in (network / "splits.csv", probe / "folds.csv")
    ]
    assert trained[0].equals(trained[1])


def test_knn_on_half_precision_tiles_holds_no_table_of_distances(store, tmp_path):
    random, xy = np.random.default_rng(0), np.c_[np.arange(3000), np.zeros(3000)]
    for patient in "ab":
        vectors, labels = random.standard_normal((3000, 16)).astype(np.float16), {"kind": np.arange(3000) % 2}
        ids = {"cohort": "c", "patient_id": patient, "slide_id": patient}
        store.add(**ids, model="m", vectors=vectors, xy=xy, tile_um=1, tile_labels=labels)
    tracemalloc.start()
    try:
        store.probe(cohort="c", label="kind", models="m", protocol="knn", seeds=1, out=tmp_path / "run")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3000 * 3000 * 4
