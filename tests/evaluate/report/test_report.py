import json
import shutil
from html.parser import HTMLParser
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score, recall_score, roc_auc_score

from tests.evaluate.study.stores import SIGNAL, TASK, make_store, table, write
from tilebank.errors import InputError
from tilebank.evaluate import delong
from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.report.build import report
from tilebank.evaluate.report.findings import Findings
from tilebank.evaluate.report.results import Predictions
from tilebank.evaluate.runs.folders import write_record
from tilebank.evaluate.runs.training_run import Run

FACTS = """
[model.strong]
slides = 900
share = { CRC = 0.5 }
[model.weak]
slides = 500
share = { CRC = 0.1 }
encodes = "strong"
[model.noise]
slides = 20
"""
HOSTILE = '=1+1<script>alert("$x^$")</script>'


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("known") / "s.bank", {"home": 60, "away": 80})


@pytest.fixture(scope="module")
def out(known, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    study = write(folder, [*SIGNAL, "left+right"], 'averages = [["left", "right"]]\ncancer = "CRC"', TASK + FACTS)
    known.benchmark(study, out=folder / "out", workers=1)
    return folder / "out"


@pytest.fixture(scope="module")
def folds(out):
    """The truth, and each model's (patients, folds) probabilities, straight from the run folders."""
    cells = json.loads((out / "run.json").read_text())["cells"]
    rows = {c["model"]: Run.open(out / c["folder"]).predictions("away").sort("patient_id", "fold") for c in cells}
    return (rows["weak"]["label"] == "MSI").to_numpy()[::2], {
        m: r["p_MSI"].to_numpy().reshape(-1, 2) for m, r in rows.items()
    }


class Tags(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_models_rank_by_their_signal(out, folds):
    means, (truth, scores) = table(out, "means"), folds
    ranked = means.columns[2:]
    assert (
        ranked.index("strong")
        < ranked.index("left")
        < ranked.index("noise")
        > ranked.index("weak")
        > ranked.index("strong")
    )
    for model, own in scores.items():
        assert means[model][0] == pytest.approx(np.mean([roc_auc_score(truth, fold) for fold in own.T]))
    html = (out / "report.html").read_text()
    assert f"<b>{means[ranked[0]][0]:.3f}</b>" in html and f"<u>{means[ranked[1]][0]:.3f}</u>" in html


def test_complementary_models_make_a_better_ensemble_than_either(out, folds):
    found, (truth, scores) = {row["ensemble"]: row for row in table(out, "ensembles").to_dicts()}, folds
    assert found.keys() == {"avg(left, right)", "left+right"}
    assert all(row["AUROC"] > row["best member"] + 0.05 for row in found.values())
    average, row = (scores["left"] + scores["right"]) / 2, found["avg(left, right)"]
    assert row["AUROC"] == pytest.approx(np.mean([roc_auc_score(truth, fold) for fold in average.T]))
    errors = [((each > 0.5) != truth[:, None]).sum() for each in (average, scores["strong"])]
    assert row["share of errors saved"] == pytest.approx(1 - errors[0] / errors[1])


def test_tests_and_agreement_equal_their_oracles(out, folds):
    truth, scores = folds
    tests = {(r["model a"], r["model b"]): r for r in table(out, "delong").to_dicts()}
    kappa = {frozenset(row[1:3]): row[3] for row in table(out, "kappa").rows()}
    for a, b in combinations(scores, 2):
        row = tests.get((a, b)) or tests[b, a]
        assert (
            row["p"] == pytest.approx(delong(truth, scores[a].mean(1), scores[b].mean(1)).p)
            and row["p holm"] >= row["p"]
        )
        # Two folds vote as their mean does, since a tie goes to the higher mean.
        assert kappa[frozenset((a, b))] == pytest.approx(
            cohen_kappa_score(scores[a].mean(1) > 0.5, scores[b].mean(1) > 0.5)
        )
    for _, model, value in table(out, "fold-kappa").rows():
        assert value == pytest.approx(cohen_kappa_score(*(scores[model] > 0.5).T))
    wins = table(out, "wins").filter(model="strong", against="noise")
    assert wins["wins", "losses", "holm wins", "holm losses"].row(0) == (1, 0, 1, 0)
    [row], means = table(out, "pretraining").filter(against="pretraining slides").to_dicts(), table(out, "means")
    assert (row["r"], row["p"]) == pytest.approx(
        tuple(stats.pearsonr([900, 500, 20], means["strong", "weak", "noise"].row(0)))
    )
    assert table(out, "slide-encoders").row(0) == pytest.approx(("weak", "strong", *means["weak", "strong"].row(0)))


def test_what_a_pathologist_needs(out, folds):
    truth, scores = folds
    calls = table(out, "calls").filter(model="weak", role="sensitivity").row(0, named=True)
    assert calls["class"] == "MSI" and calls["share"] == pytest.approx(
        recall_score(truth, scores["weak"].mean(1) > 0.5)
    )
    of_label = abs(np.mean([each.mean(1) for each in scores.values()], 0) - ~truth)
    assert table(out, "errors")["patient_id"][0] == f"{of_label.argmin():03}"
    page = Tags(out / "report.html")
    for phrase in "For research only", "80 patients (MSI: 40, MSS: 40)", "The site alone scores AUROC", "most disputed":
        assert phrase in page.text
    assert all(link.startswith(("data:image/", "#")) for link in page.links)
    assert len(list(out.glob("report/figures/heatmap-*.jpeg"))) >= 2


def test_a_moved_study_reports_without_its_store_and_drops_stale_files(out, tmp_path, store):
    moved = shutil.copytree(out, tmp_path / "moved")
    record = json.loads((moved / "run.json").read_text())
    record |= {"store": record["store"] | {"location": "/gone"}, "cells": record["cells"][:1]}
    write_record(moved, record)
    assert "These need the store" in Tags(report(moved)).text
    assert not (moved / "report/tables/delong.csv").exists() and not list(moved.glob("report/figures/heatmap-*"))
    with pytest.raises(InputError, match="not the store"):
        report(moved, store=store)
    (moved / "run.json").write_text(json.dumps(record | {"format": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        report(moved)
    with pytest.raises(InputError, match="no run folder"):
        report(tmp_path)


def test_sizes_methods_and_probes(known, tmp_path):
    study = write(tmp_path, ["strong", "noise"], 'patients = [20]\nprobes = ["logistic"]\nprobe = { seeds = 1 }')
    scores = known.benchmark(study, out=tmp_path / "out", workers=1).filter(model="strong")
    assert scores["method", "size", "metric"].rows() == [
        ("mean", None, "auroc"),
        ("mean", 20, "auroc"),
        ("logistic probe", None, "auroc"),
    ]
    assert table(tmp_path / "out", "sizes-mean")["Over", "strong"].rows() == [
        ("20", scores["score"][1]),
        ("all", scores["score"][0]),
    ]
    assert table(tmp_path / "out", "methods")["strong"].to_list() == [scores["score"][0], scores["score"][2]]


def test_a_single_run_keeps_its_users_text_as_text(store, tmp_path, cli):
    ids, classes = [f"{HOSTILE}{n}" for n in range(12)], [HOSTILE, "_b\x01", "c"] * 4
    with store.batch():
        for number, patient in enumerate(ids):
            store.add(
                cohort="c",
                patient_id=patient,
                slide_id=f"../{number}",
                model="m",
                vectors=[[number * 1.0]],
                xy=[(0, 0)],
                tile_um=256,
            )
    store.add_labels(pl.DataFrame({"patient_id": ids, "kind": classes}), cohort="c")
    store.train(cohort="c", label="kind", model="m", out=tmp_path / "run", aggregator="mean", epochs=1, folds=2)
    assert cli("report", tmp_path / "run").stdout.strip() == str(tmp_path / "run" / "report.html")
    page = Tags(tmp_path / "run" / "report.html")
    assert HOSTILE in page.text and page.tags.count("script") == 1 and "under 10 cases" in page.text
    [figure] = (tmp_path / "run").glob("report/figures/*.svg")
    assert {"_b", "c"} <= {text.text for text in ElementTree.parse(figure).iterfind(".//{*}text")}
    assert all(patient.startswith("'=") for patient in table(tmp_path / "run", "errors")["patient_id"])


@pytest.mark.parametrize(
    ("command", "options", "metric"),
    [
        ("train", {"label": "burden", "task": "regression"}, "pearson"),
        ("train", {"label": "months", "event": "dead"}, "c_index"),
        ("probe", {"label": "burden", "protocol": "ridge"}, "pearson"),
        ("probe", {"label": "msi", "shots": [2], "test": "away"}, "balanced_accuracy"),
    ],
)
def test_every_kind_of_run_has_a_report(known, tmp_path, command, options, metric):
    known.derive_label("months", "10 - burden", cohort="home")
    known.derive_label("dead", "site = 'north'", cohort="home")
    quick = (
        {"model": "strong", "aggregator": "mean", "epochs": 2}
        if command == "train"
        else {"models": ["strong", "weak"], "seeds": 2}
    )
    getattr(known, command)(cohort="home", out=tmp_path, folds=2, **quick, **options)
    report(tmp_path)
    own = pl.read_csv(tmp_path / "summary.csv").filter(metric=metric)["mean"]
    assert sorted(table(tmp_path, "scores")["score"]) == pytest.approx(sorted(own))


def test_scores_that_round_to_one_give_the_same_auroc_in_every_table():
    labels, low = ["a", "b", "a", "b", "a", "b"], np.array([5, 1, 6, 2, 3, 4]) * 1e-30
    columns = {"cohort": "c", "patient_id": list("123456"), "seed": 0, "fold": 0, "label": labels}
    each = Predictions(pl.DataFrame(columns | {"p_a": low, "p_b": 1 - low}), Classes(("a", "b"), 0))
    findings = Findings({"avg": ["m", "n"]}, "m")
    findings.add("task", "auroc", {"m": each, "n": each})
    found = [*findings.table("delong")["auroc a"], *findings.table("ensembles")["member score"]]
    assert found == pytest.approx([roc_auc_score(np.array(labels) == "a", low)] * 5)


def test_a_probes_curve_cannot_overwrite_that_of_an_aggregator_of_its_name(known, tmp_path):
    known.probe(cohort="home", label="msi", models="strong", out=tmp_path, folds=2, seeds=1, shots=[2])
    report(tmp_path)
    assert table(tmp_path, "sizes-logistic_probe")["Over"].to_list() == ["2", "all"]


def test_size_curves_are_drawn_though_no_task_has_every_size(known, tmp_path):
    tasks = TASK + "patients = [20, 30]" + TASK.replace("MSI", "Other") + "patients = [40]"
    known.benchmark(write(tmp_path, ["strong"], task=tasks), out=tmp_path / "out", workers=1)
    assert table(tmp_path / "out", "sizes-mean")["Over"].to_list() == ["20", "30", "all"]
    assert "Left out for lacking a point: Other (away)" in (tmp_path / "out" / "report.html").read_text()


def test_a_patients_slides_count_as_one_in_the_interval_of_sensitivity():
    ids = {"cohort": "c", "patient_id": [str(n // 3) for n in range(24)], "slide_id": [f"{n:02}" for n in range(24)]}
    right = np.arange(24) >= 3
    rows = pl.DataFrame(
        ids | {"seed": 0, "fold": 0, "label": ["a"] * 12 + ["b"] * 12, "p_a": 1.0 * (right & (np.arange(24) < 12))}
    )
    findings = Findings({}, "m")
    findings.add("t", "auroc", {"m": Predictions(rows.with_columns(p_b=1 - pl.col("p_a")), Classes(("a", "b"), 0))})
    found = findings.table("calls").filter(role="sensitivity")["share low", "share high"].row(0)
    assert found == pytest.approx(stats.binomtest(3, 4).proportion_ci(method="wilson"))
