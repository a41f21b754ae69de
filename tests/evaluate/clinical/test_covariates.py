import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import tilebank
from tests.evaluate.stores import QUICK, add_cohort
from tilebank.errors import TilebankError
from tilebank.evaluate.clinical.columns import ClinicalColumns
from tilebank.evaluate.clinical.covariates import p_with_direction
from tilebank.evaluate.runs.tables import read_csv

RANDOM = np.random.default_rng(0)
SEEN, AGE = RANDOM.standard_normal((2, 90))  # the outcome follows both, and the slides show only the first
OUTCOME = SEEN + AGE
LABELS = {
    "ill": (OUTCOME > 0).astype(int),
    "flipped": ((OUTCOME > 0) ^ (np.arange(90) % 3 == 2)).astype(int),  # in the part `test`
    "size": OUTCOME,
    "months": np.exp(-OUTCOME),
    "dead": (np.arange(90) % 5 > 0).astype(int),
    "age": 60 + 10 * AGE,
    "sex": ["female", "Male", None] * 30,
    "capped": [">89", *map(str, range(89))],
    "part": ["train", "train", "test"] * 30,
}


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    store = tilebank.open(tmp_path_factory.mktemp("clinical") / "bank", create=True)
    add_cohort(store, "a", 4 * SEEN, **LABELS)
    add_cohort(store, "b", 4 * SEEN[:40], **{k: v[:40] for k, v in LABELS.items()} | {"sex": ["f", "m"] * 20})
    with store.batch():  # a linear model fits any labels of its training patients from these
        for number, vectors in enumerate(RANDOM.standard_normal((90, 1, 200))):
            store.add(cohort="noise", patient_id=f"{number:03}", slide_id=f"n{number}", model="wide", vectors=vectors)
    store.add_labels(pl.DataFrame({"patient_id": [f"{n:03}" for n in range(90)], **LABELS}), cohort="noise")
    return store


def probe(bank, out, **options):
    options = {"cohort": "a", "label": "ill", "models": "m", "covariate": "age", "seeds": 1, "folds": 2} | options
    summary = bank.probe(**options, out=out)
    return summary, read_csv(out / "covariates.csv").filter(metric=summary["metric"][0])


@pytest.mark.parametrize(
    "task", [{"metric": "auroc"}, {"label": "size", "protocol": "ridge"}, {"label": "months", "event": "dead"}]
)
def test_both_beat_either_where_each_holds_half_of_the_truth(bank, tmp_path, task):
    summary, figures = probe(bank, tmp_path, covariate=["age", "sex"], **task)
    clinical, slides, both = figures.to_dicts()
    assert (slides["mean"], slides["low"]) == pytest.approx((summary["mean"][0], summary["low"][0]))
    assert both["mean"] > max(clinical["mean"], slides["mean"]) + 0.05 and both["p_against_clinical"] < 0.01


def test_slides_that_a_model_can_memorise_do_not_swamp_the_clinical_columns(bank, tmp_path):
    _, figures = probe(bank, tmp_path, cohort="noise", models="wide", protocol="knn", k=1, metric="auroc")
    clinical, _, both = figures["mean"]
    assert clinical > 0.75 and both > clinical - 0.05


def test_the_clinical_model_is_scikit_learns_on_the_training_patients(bank, tmp_path):
    probe(bank, tmp_path, splits="part", protocol="knn")
    train = np.arange(90) % 3 < 2
    x = StandardScaler().fit(AGE[train, None]).transform(AGE[:, None])
    theirs = LogisticRegression(class_weight="balanced", tol=1e-8).fit(x[train], LABELS["ill"][train])
    ours = read_csv(tmp_path / "covariate_predictions.csv").filter(inputs="clinical")
    np.testing.assert_allclose(ours["p_1"], theirs.predict_proba(x[~train])[:, 1], atol=1e-3)


def test_only_the_learning_rows_give_medians_scales_and_categories():
    text = pl.DataFrame({"age": ["1", "3", None, "100"], "stage": ["i", "ii", None, "iv"]})
    coded = ClinicalColumns(text, ["age"]).coded(np.arange(2))
    assert coded.tolist() == [[-1, 0, 1, 0, 0], [1, 0, 0, 1, 0], [0, 1, 0, 0, 1], [98, 0, 0, 0, 0]]


@pytest.mark.parametrize(("metric", "text"), [("auroc", "0.010 (both is worse)"), ("mae", "0.010")])
def test_a_significant_loss_is_called_one(metric, text):
    rows = {"metric": metric, "inputs": ["clinical", "both"], "mean": [0.7, 0.6], "p_against_clinical": [None, 0.01]}
    assert p_with_direction(pl.DataFrame(rows)) == text


def test_test_patients_labels_change_no_prediction(bank, tmp_path):
    for label in "ill", "flipped":
        probe(bank, tmp_path / label, label=label, splits="part", protocol="knn")
    right, flipped = (read_csv(tmp_path / label / "covariate_predictions.csv") for label in ("ill", "flipped"))
    assert (flipped["label"] != right["label"]).all() and flipped["p_1"].equals(right["p_1"])


def test_train_keeps_its_own_tables_and_predict_says_what_it_scores(bank, cli, tmp_path):
    options = {"cohort": "a", "label": "ill", "model": "m", "test": "b", "folds": 2, "out": tmp_path, **QUICK}
    plain = dict(bank.train(**options).hashes)
    flags = [text for name, value in options.items() for text in (f"--{name.replace('_', '-')}", value)]
    said = cli("train", bank.bank.location, *flags, "--covariate", "Age").stderr
    assert said.count("Paired P of both against the clinical columns alone") == 2
    run = bank.train(**options, covariate="age")
    assert plain.items() <= run.hashes.items()
    figures = run.table("covariates.csv").filter(metric="auroc")
    alone = run.summary.filter(metric="auroc")["mean", "low", "high"]
    np.testing.assert_allclose(figures.filter(inputs="slides")["mean", "low", "high"], alone)
    assert (figures.filter(inputs="both")["mean"] > alone["mean"]).all()
    assert "of the slides alone" in cli("predict", tmp_path, bank.bank.location, "--cohort", "b").stderr
    bank.train(**options)
    assert not list(tmp_path.glob("covariate*"))


def test_a_study_compares_and_reports_and_notices_a_corrected_covariate(bank, tmp_path):
    (tmp_path / "study.toml").write_text("""
        [[task]]
        models = ["m"]
        cohort = "b"
        label = "ill"
        folds = 2
        probes = ["knn"]
        probe = { covariate = ["age"], seeds = 1 }
    """)
    study = {"study": tmp_path / "study.toml", "out": tmp_path / "out"}
    bank.benchmark(**study)
    assert "What the slides add to age" in (tmp_path / "out/report.html").read_text()
    assert bank.benchmark(**study, dry_run=True)["state"].to_list() == ["done"]
    bank.add_labels(pl.DataFrame({"patient_id": ["000"], "age": [61]}), cohort="b")
    assert bank.benchmark(**study, dry_run=True)["state"].to_list() == ["to do"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"covariate": "Ill"}, "ill is what is predicted"),
        ({"label": "months", "event": "dead", "covariate": "dead"}, "dead is what is predicted"),
        ({"covariate": "weight"}, "weight"),
        ({"covariate": "capped"}, "mostly numbers, but also '>89'"),
        ({"covariate": "sex", "test": "b"}, "sex is f, m in b, but female, male in training"),
        ({"covariate": "sex", "where": "sex is null"}, "No patient of a has the covariate sex"),
        ({"per": "tile"}, "not tiles"),
        ({"label": "size+months", "protocol": "ridge"}, "goes with one label"),
        ({"patients": 4}, "too few of a class"),
    ],
)
def test_a_covariate_that_would_mislead_is_refused_before_anything_is_written(bank, tmp_path, options, cause):
    with pytest.raises(TilebankError, match=cause):
        probe(bank, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
