import json

import numpy as np
import polars as pl
import pytest
from lifelines.statistics import logrank_test
from scipy.stats import chi2

import tilebank
from tests.evaluate.stores import QUICK, add_cohort
from tilebank.evaluate.clinical.risk_groups import describe, grouped
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.runs import folders
from tilebank.evaluate.statistics import p_text
from tilebank.evaluate.trainer import predict_outputs

STRENGTHS = np.linspace(0, 8, 40)
LABELS = {
    "months": np.ceil(np.random.default_rng(0).exponential(60 * np.exp(-STRENGTHS / 2))),
    "dead": [0, 1, 1, 1] * 10,
}
OPTIONS = {"cohort": "a", "label": "months", "event": "dead", "model": "m", "test": "b", "folds": 2, **QUICK}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("risks")
    store = tilebank.open(folder / "bank", create=True)
    for cohort in "ab":
        add_cohort(store, cohort, STRENGTHS, **LABELS)
    return store, store.train(**OPTIONS, out=folder / "run")


def test_each_fold_cuts_at_its_training_median_and_each_patient_counts_once(trained):
    store, run = trained
    bags, cuts = store.cohort("a").bags("m"), []
    for fold in run.folds:
        rows = run.splits.filter(pl.col("part") != "test", fold=fold)["patient_id"].cast(int).to_numpy()
        cuts.append(np.median(predict_outputs(run.network(fold), Feed(bags.sizes, bags.read, "cpu"), rows, run.preset)))
    assert run.table("risk_cuts.csv")["cut"].to_list() == pytest.approx(cuts)
    for cohort in "ab":
        over = run.predictions(cohort).with_columns(
            pl.col("risk") - pl.Series(cuts).gather(run.predictions(cohort)["fold"])
        )
        high = over.group_by("patient_id").agg(pl.mean("risk") > 0).sort("patient_id")["risk"].to_numpy()
        assert (run.table("risk_groups.csv").filter(scored=cohort)["group"] == "high").to_list() == high.tolist()
        time, event = LABELS["months"], np.array(LABELS["dead"])
        row = run.table("survival.csv").filter(scored=cohort).row(0, named=True)
        assert row["log_rank_p"] == pytest.approx(
            logrank_test(time[high], time[~high], event[high], event[~high]).p_value
        )
        assert (row["patients"], row["events"], row["high_risk_events"]) == (40, 30, event[high].sum())
        assert row["hazard_ratio"] > 1
        assert row["corrected_p"] == (pytest.approx(chi2.sf(row["log_rank"] / 2, 1)) if cohort == "a" else None)
        if cohort == "a":
            widths = np.log([row["corrected_high"] / row["corrected_low"], row["high"] / row["low"]])
            assert widths[0] == pytest.approx(2**0.5 * widths[1])
        low, high = (row.get(f"corrected_{end}") or row[end] for end in ("low", "high"))
        assert f"({low:.2f} to {high:.2f}). Log-rank P: {p_text(row['corrected_p'] or row['log_rank_p'])}." in describe(
            row
        )


def test_a_barcode_is_one_patient_in_two_cohorts_and_another_id_is_two():
    ids = {"cohort": ["a", "b"] * 2, "patient_id": ["TCGA-AA-0001", "tcga-aa-0001", "1", "1"]}
    rows = pl.DataFrame(
        ids | {"label": "5", "event": "1", "seed": 0, "fold": [0, 1] * 2, "risk": [3.0, 9.0, 0.0, 11.0]}
    )
    found = grouped(rows, pl.DataFrame({"seed": 0, "fold": [0, 1], "cut": [0.0, 10.0]}))
    assert found["margin", "group"].rows() == [(0.0, "low"), (1.0, "high"), (1.0, "high")]
    linked = rows.with_columns(counted_as=pl.Series([None, None, "x", "x"]))
    assert len(grouped(linked, pl.DataFrame({"seed": 0, "fold": [0, 1], "cut": 0.0}))) == 2


def test_the_report_has_the_curves_and_an_older_run_says_how_to_get_them(trained, caplog):
    store, run = trained
    page = tilebank.report(run.path).read_text()
    assert page.count("Kaplan-Meier curves of the risk groups") >= 2 and "Log-rank P: 0.000" not in page
    figure = next(run.path.glob("report/figures/kaplan-meier-01*.svg")).read_text()
    assert "highest risk: patient" in page and "The patient&#39;s risk is" in page
    assert "At risk" in figure and f">{run.table('survival.csv')['high_risk_patients'][0]}<" in figure

    record, weights = json.loads((run.path / "run.json").read_text()), run.weights(0).stat().st_mtime_ns
    older = {
        name: digest for name, digest in record["files"].items() if "training-" not in name and name != "survival.csv"
    }
    folders.write_record(run.path, record | {"files": older})
    assert "There are no Kaplan-Meier curves" in tilebank.report(run.path).read_text()
    again = store.train(**OPTIONS, out=run.path)
    assert again.hashes == record["files"] and run.weights(0).stat().st_mtime_ns == weights
    assert "Hazard ratio with 95% interval" in caplog.text


def test_a_test_cohort_without_events_is_reported_as_such(trained, tmp_path):
    page = tilebank.report(trained[0].train(**OPTIONS, test_where="dead = 0", out=tmp_path).path).read_text()
    for words in "These groups cannot be compared", "has only 0 events", "the C-index leaves out 2 folds":
        assert words in page
