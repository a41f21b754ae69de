from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import tilebank
from tilebank.evaluate.estimates import figure_text
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.sites.confounding import SiteFold, within_sites
from tilebank.evaluate.sites.robustness import robustness

QUICK = {"aggregator": "mean", "epochs": 6, "learning_rate": 0.1, "folds": 3}


@pytest.fixture(scope="module")
def confounded(tmp_path_factory):
    """Six TCGA sites that differ in every label. `stain` holds only the site, and `biology` only the patient."""
    store = tilebank.open(tmp_path_factory.mktemp("sites") / "s.bank", create=True)
    random, sites = np.random.default_rng(0), np.repeat(range(6), 25)
    own = random.standard_normal(150)
    ids, value = [f"TCGA-A{site}-{n:04}" for n, site in enumerate(sites)], own + 0.7 * (sites - 2.5)
    models = {"stain": 3 * np.eye(6)[sites], "biology": np.c_[3 * own, np.ones((150, 5))]}
    with store.batch():
        for (model, vectors), n in product(models.items(), range(150)):
            noisy = vectors[n] + 0.3 * random.standard_normal((1, 6))
            store.add(cohort="c", patient_id=ids[n], slide_id=ids[n], model=model, vectors=noisy)
    labels = {
        "kind": np.where(value > 0, "b", "a"),
        "value": value,
        "months": np.exp(-value),
        "dead": np.arange(150) % 4 > 0,
    }
    store.add_labels(pl.DataFrame({"patient_id": ids} | labels), cohort="c")
    return store


@pytest.mark.parametrize(
    ("options", "chance"),
    [
        ({"label": "kind"}, 0.5),
        ({"label": "value", "task": "regression"}, 0),
        ({"label": "months", "event": "dead"}, 0.5),
    ],
)
def test_vectors_that_hold_only_the_site_are_found_out(confounded, tmp_path, caplog, options, chance):
    run = confounded.train(cohort="c", model="stain", out=tmp_path, **QUICK, **options)
    [row] = run.sites.to_dicts()
    assert row["score"] == pytest.approx(run.summary["mean"][0]) and row["score"] > chance + 0.15
    assert row["site_alone"] > row["score"] - 0.05 and row["within_sites_low"] < chance < row["within_sites_high"]
    assert row["same_site"] == 1 and row["robustness"] == 0
    warning = f"The site alone scores {METRICS[row['metric']].label} {row['site_alone']:.3f}"
    assert warning in caplog.text and warning in tilebank.report(tmp_path).read_text()


def test_a_probes_check_equals_scikit_learns_and_tells_the_encoders_apart(confounded, tmp_path, caplog):
    confounded.probe(cohort="c", label="kind", models=["stain", "biology"], seeds=1, folds=3, out=tmp_path)
    stain, biology = pl.read_csv(tmp_path / "sites.csv").to_dicts()
    rows = pl.read_csv(tmp_path / "predictions.csv").filter(model="stain")
    rows = rows.with_columns(site=pl.col("patient_id").str.slice(5, 2), y=pl.col("label") == "b")
    scores = []
    for fold in range(3):
        learned = rows.filter(pl.col("fold") != fold)
        shares = learned.group_by("site").agg(share=(pl.sum("y") + learned["y"].mean()) / (pl.len() + 1))
        scores.append(roc_auc_score(*rows.filter(fold=fold).join(shares, on="site")["y", "share"]))
    assert stain["site_alone"] == biology["site_alone"] == pytest.approx(np.mean(scores))
    assert biology["within_sites"] > 0.95 and biology["robustness"] > biology["robustness_chance"] > stain["robustness"]
    assert "The lead of" in caplog.text
    page = tilebank.report(tmp_path).read_text()
    assert "The lead of" in page and "P = 0.000" not in page


def test_sites_that_are_held_out_get_an_interval_over_sites(confounded, tmp_path):
    confounded.probe(cohort="c", label="value", models="biology", protocol="ridge", group="site", out=tmp_path)
    [row], [figure] = (pl.read_csv(tmp_path / name).to_dicts() for name in ("sites.csv", "summary.csv"))
    assert (row["sites_trained_on"], row["site_alone"]) == (0, 0) and row["new_sites_low"] < row["new_sites"]
    assert row["new_sites_low"] <= row["score_low"] and row["new_sites_high"] >= row["score_high"]
    tilebank.report(tmp_path)
    [shown] = pl.read_csv(tmp_path / "report/tables/scores.csv").to_dicts()
    assert (shown["score"], shown["low"], shown["high"]) == pytest.approx(
        (figure["mean"], figure["low"], figure["high"])
    )


def test_a_study_checks_again_once_its_sites_are_corrected(store, tmp_path):
    with store.batch():
        for n in range(24):
            store.add(cohort="c", patient_id=f"{n}", slide_id=f"{n}", model="m", vectors=[[n % 2, n]])
    store.derive_label("kind", "cast(patient_id as int) % 2", cohort="c")
    study = tmp_path / "study.toml"
    study.write_text('models = ["m"]\nprobes = ["knn"]\n[[task]]\nname = "k"\ncohort = "c"\nlabel = "kind"')
    assert store.benchmark(study, out=tmp_path / "out", workers=1)["site_alone"][0] is None
    store.derive_label("site", "cast(patient_id as int) % 4", cohort="c")
    assert store.benchmark(study, out=tmp_path / "out", workers=1)["site_alone"][0] == 1


def test_within_sites_only_pairs_of_one_site_count():
    random = np.random.default_rng(0)
    sites, truth, scores = np.repeat([0, 1, 2], [30, 10, 5]), np.r_[np.arange(40) % 2, [1] * 5], random.random((45, 2))
    found = within_sites(Classes(("a", "b")), [SiteFold(truth, sites, truth, sites, np.arange(45), scores)])
    each = [roc_auc_score(truth[sites == site], scores[sites == site, 1]) for site in (0, 1)]
    assert found.mean == pytest.approx(np.average(each, weights=[30, 10]))


@pytest.mark.filterwarnings("ignore:dataset")
def test_the_robustness_index_equals_cromas():
    from croma.metrics.ri import RobustnessIndex

    random = np.random.default_rng(0)
    classes, sites, people = random.integers(3, size=120), random.integers(4, size=120), np.arange(120) // 2
    vectors = random.standard_normal((120, 7)) + np.c_[np.eye(3)[classes], 1.5 * np.eye(4)[sites]]
    columns = {"sample_id": range(120), "image_path": "x", "label": classes, "site": sites, "group_id": people}
    oracle = RobustnessIndex.compute(
        vectors, pd.DataFrame(columns).astype(str), confounder_column="site", k_candidates=[10]
    )
    assert robustness(vectors, classes, sites, people).robustness == pytest.approx(oracle.value)
    assert np.isnan(robustness(vectors, sites % 2, sites, people).robustness)  # no site has two classes


def test_a_study_of_one_model_tells_each_task_and_its_sites_on_the_terminal(confounded, tmp_path, cli):
    (tmp_path / "study.toml").write_text(
        'models = ["stain"]\ncohort = "c"\nfolds = 2\nprobe = { seeds = 1 }\n'
        '[[task]]\nname = "Kind"\nlabel = "kind"\nprobes = ["knn", "logistic"]\n'
        '[[task]]\nname = "Value"\nlabel = "value"\nprobes = ["ridge"]\n'
    )
    said = cli(
        "benchmark", confounded.bank.location, tmp_path / "study.toml", "--out", tmp_path / "out", "--workers", 1
    )
    rows = pl.read_csv(tmp_path / "out/report/tables/scores.csv")["score", "low", "high"].rows()
    knn, logistic, ridge = (figure_text(*row) for row in rows)
    assert (
        f"Kind: the balanced accuracy of stain (knn probe) is {knn}," in said.output
        and "highest mean" not in said.output
    )
    assert f"Value: the Pearson r of stain (ridge probe) is {ridge}, on 150 patients." in said.output
    assert "Sites were checked in 2 of 2 tasks. They may explain a part of the score in Kind, Value." in said.output
    assert logistic in (tmp_path / "out/report.html").read_text()
