from itertools import product

import numpy as np
import polars as pl
import pytest
from PIL import Image
from scipy import stats
from sklearn.metrics import roc_auc_score

import tilebank
from benchmarks.bench_intervals import coverage
from tilebank.evaluate import delong
from tilebank.evaluate.estimates import Estimate, estimate, p_value
from tilebank.evaluate.objectives import Classes, Regression
from tilebank.evaluate.statistics import auc_covariance

TWO = Classes(("a", "b"))


def predictions(truth, scores, patients=None, **columns):
    patients = range(len(truth)) if patients is None else patients
    ids = {"cohort": "c", "patient_id": [str(each) for each in patients]}
    return pl.DataFrame(ids | {"label": np.array(TWO.names)[truth], "p_a": -scores, "p_b": scores} | columns)


def test_one_test_set_gives_delongs_variance_and_test(data):
    table = pl.read_csv(data / "stats/aSAH.csv")
    truth = (table["outcome"] == "Poor").to_numpy().astype(int)
    a, b = (estimate(predictions(truth, table[name].to_numpy()), TWO, "auroc") for name in ("s100b", "ndka"))
    test = delong(truth, table["s100b"], table["ndka"])
    assert a.mean == pytest.approx(0.7313686) and a.standard_error**2 == pytest.approx(test.variance_a, rel=0.02)
    assert p_value(a, b) == pytest.approx(test.p, abs=0.005)


def test_copies_of_a_patients_samples_do_not_narrow_the_interval():
    random = np.random.default_rng(0)
    truth = np.arange(40) % 2
    scores = truth + random.standard_normal(40)
    once = estimate(predictions(truth, scores), TWO, "auroc")
    tiles = predictions(np.tile(truth, 30), np.tile(scores, 30), np.tile(range(40), 30))
    assert estimate(tiles, TWO, "auroc").interval == pytest.approx(once.interval)
    folds = tiles.with_columns(fold=np.repeat(range(30), 40))
    assert estimate(folds, TWO, "auroc").interval == pytest.approx(once.interval)
    assert Estimate.average([once, once]).interval == pytest.approx(once.interval)


def test_one_patient_a_fold_gives_the_interval_between_patients():
    errors = np.random.default_rng(0).uniform(9, 10, (8, 5))
    table = pl.DataFrame({"cohort": "c", "patient_id": np.repeat(list("abcdefgh"), 5), "label": "0"})
    found = estimate(table.with_columns(fold="patient_id", prediction=errors.ravel()), Regression(), "mae")
    assert found.standard_error == pytest.approx(stats.sem(errors.mean(1)) * 1.25**0.5)


def test_a_figure_below_chance_is_called_that():
    truth = np.arange(200) % 2
    noise = np.random.default_rng(0).standard_normal(200)
    doubts = [estimate(predictions(truth, noise + shift * truth), TWO, "auroc").doubt for shift in (-1, 0, 1)]
    assert doubts == ["is below chance", "cannot be told from chance", None]


@pytest.mark.parametrize(
    ("task", "design"),
    [("three classes", "cross-validation"), ("a number", "folds by site"), ("two classes", "external cohort")],
)
def test_intervals_hold_the_truth(task, design):
    assert 0.9 <= coverage(task, design, 0.5, studies=100) < 1


def test_thirty_test_patients_give_an_interval_as_wide_as_delongs(store, tmp_path, caplog):
    random = np.random.default_rng(0)
    with store.batch():
        for cohort, size in ("home", 40), ("away", 30):
            for n in range(size):
                vectors = random.standard_normal((1, 2)) + 0.7 * (n % 2)
                store.add(cohort=cohort, patient_id=f"{cohort}{n}", slide_id=f"{n}", model="m", vectors=vectors)
    for cohort in "home", "away":
        store.derive_label("kind", "cast(slide_id as int) % 2", cohort=cohort)
    options = {"cohort": "home", "label": "kind", "test": "away"}
    run = store.train(**options, model="m", aggregator="mean", folds=2, learning_rate=0.1, out=tmp_path / "run")
    probed = store.probe(**options, models="m", metric="auroc", seeds=2, out=tmp_path / "probe")
    for row, table in (
        (run.summary.filter(cohort="away", metric="auroc"), run.predictions("away").filter(fold=0)),
        (probed, pl.read_csv(tmp_path / "probe/predictions.csv").filter(seed=0)),
    ):
        positive = table["label"].cast(int).to_numpy() == 1
        [[variance]] = auc_covariance(positive, table["p_1"].to_numpy()[None])[1]
        assert row["high"][0] - row["low"][0] == pytest.approx(3.92 * variance**0.5, rel=0.2)
    assert probed["mean"][0] == pytest.approx(roc_auc_score(positive, table["p_1"]))
    assert "with a 95% interval over 30 patients" in caplog.text and "No site is known" in caplog.text


def test_two_pairs_in_the_right_order_are_no_proof():
    rows = predictions(np.array([0, 1, 0, 1]), np.array([0.0, 1, 0, 1]), fold=[0, 0, 1, 1])
    figure = estimate(rows, TWO, "auroc")
    assert figure.interval == pytest.approx(stats.binomtest(2, 2).proportion_ci(method="wilson"))
    assert figure.doubt == "cannot be told from chance"


def test_one_error_in_two_hundred_leaves_little_doubt():
    truth = np.arange(200) % 2
    figure = estimate(predictions(truth, np.where(np.arange(200) == 1, -1.0, truth - 0.5)), TWO, "balanced_accuracy")
    assert figure.mean == pytest.approx(0.995) and 0.9 < figure.low < stats.binomtest(199, 200).proportion_ci().low


def test_patches_without_a_patient_are_not_called_patients(store, tmp_path, caplog):
    for number, name in product(range(6), "ab"):
        (tmp_path / "in" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (number, ord(name), 0)).save(tmp_path / "in" / name / f"{number}.png")
    store.ingest_patches(tmp_path / "in", cohort="c", models="mean_rgb")
    store.probe(cohort="c", label="label", models="mean_rgb", protocol="knn", seeds=1, folds=2, out=tmp_path / "run")
    assert "interval over 12 patches" in caplog.text
    assert "12 of the patches have no patient" in tilebank.report(tmp_path / "run").read_text()
