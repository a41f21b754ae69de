import shutil

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score

import tilebank
from tilebank.evaluate.objectives import Classes, Regression, SeveralLabels

BASE = {"cohort": "tcga", "model": "m", "folds": 3, "aggregator": "abmil", "epochs": 4, "learning_rate": 0.02}
BASE |= {"width": 16, "attention_width": 8}


@pytest.fixture(scope="module")
def run(bank, tmp_path_factory):
    return bank.train(**BASE, label="MSI+braf+noise", test="small", out=tmp_path_factory.mktemp("several") / "run")


def test_each_label_is_scored_on_those_who_have_it(bank, run):
    assert list(run.labels) == ["msi", "braf", "noise"]
    for name, positive in ("msi", "MSS"), ("braf", "WT"):
        rows = run.predictions("tcga").filter(target=name)
        known = bank.sql(f"select patient_id, {name} from patients where cohort = 'tcga' and {name} is not null")
        assert sorted(rows["patient_id", "label"].rows()) == sorted(known.rows())
        by_fold = [roc_auc_score(f["label"] == positive, f[f"p_{positive}"]) for f in rows.partition_by("fold")]
        [figure] = run.summary.filter(target=name, cohort="tcga", metric="auroc")["mean"]
        assert figure == pytest.approx(np.mean(by_fold)) and figure > 0.95
        assert run.summary.filter(target=name, cohort="small", metric="auroc")["mean"][0] > 0.95
    assert run.predictions("tcga").group_by("patient_id").agg(pl.col("fold").n_unique())["fold"].max() == 1


def test_a_patient_who_trained_through_another_label_is_scored_by_their_own_fold_alone(bank, run):
    both, alone = bank.predict(run, cohort="tcga"), bank.predict(run.path / "labels" / "braf", cohort="tcga")
    assert alone["label"].null_count() == 30 and set(alone["folds"]) == set(both["folds"]) == {1}
    assert np.allclose(both["braf_p_MUT"], alone["p_MUT"], atol=1e-6)
    assert both["braf_predicted"].equals(alone["predicted"])
    stored = run.labels["noise"].predictions("tcga").join(both, on="patient_id")
    assert np.allclose(stored["p_c"], stored["noise_p_c"], atol=1e-6)


def test_report_heatmap_resuming_and_forget(bank, run, tmp_path):
    tilebank.report(run.path)
    assert set(pl.read_csv(run.path / "report/tables/scores.csv")["task"]) > {"msi", "braf", "noise"}
    files = bank.heatmap(run, slide="tcga-000", out=tmp_path / "maps")
    assert set(files["run"].drop_nulls()) == {"msi", "braf", "noise"}

    before, written = run.predictions(), run.weights(0).stat().st_mtime_ns
    shutil.rmtree(run.path / "labels" / "braf")
    run.weights(1).unlink()
    again = bank.train(**BASE, label="MSI+braf+noise", test="small", out=run.path)
    assert again.predictions().equals(before) and run.weights(0).stat().st_mtime_ns == written

    copy = tilebank.open(shutil.copytree(bank.bank.location, tmp_path / "copy.bank"))
    uses = {each.path.name: each.use for each in copy.forget(cohort="tcga", patient="000", runs=[run.path]).runs}
    assert uses == dict.fromkeys(["run", "msi", "braf", "noise"], "trained on")  # they have no braf


def test_numbers_of_very_different_sizes_are_all_learned(bank, tmp_path):
    run = bank.train(**BASE | {"epochs": 8}, label="score+level", task="regression", out=tmp_path / "run")
    assert run.summary.filter(metric="r2")["mean"].min() > 0.7
    both = bank.predict(run, cohort="tcga").join(run.labels["level"].predictions(), on="patient_id")
    assert np.allclose(both["level_prediction"], both["prediction"], atol=1e-6)


def test_a_missing_value_has_no_gradient_and_every_label_weighs_the_same():
    objective = SeveralLabels(("a", "b"), (Classes(("x", "y", "z")), Regression()))
    targets = np.array([[0, np.nan], [np.nan, 2], [2, 4], [1, np.nan], [1, np.nan]])
    outputs = torch.randn(5, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    weights = objective.weights(targets, np.arange(5), balance=True)
    loss = (objective.losses(outputs, torch.tensor(targets).float()) * torch.tensor(weights)).sum() / 5
    classes = torch.nn.functional.cross_entropy(
        outputs[[0, 2, 3, 4], :3], torch.tensor([0, 2, 1, 1]), weight=torch.tensor([1, 0.5, 1])
    )
    numbers = torch.nn.functional.l1_loss(outputs[[1, 2], 3], torch.tensor([2.0, 4.0]))
    assert loss.item() == pytest.approx((classes + numbers).item() / 2)
    loss.backward()
    assert not outputs.grad[1, :3].any() and not outputs.grad[[0, 3, 4], 3].any()


def test_a_plus_in_one_labels_name_joins_nothing(bank, tmp_path):
    run = bank.train(**BASE | {"epochs": 1}, label="CD8+ cells", out=tmp_path / "run")
    assert not run.labels and run.classes == ("few", "many")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"label": "msi+brat"}, "no label 'brat'"),
        ({"label": "msi+score"}, "The label score: score has .* values"),
        ({"label": "months+score", "event": "dead"}, "do not go with survival"),
        ({"label": "msi+braf", "covariate": "score"}, "do not go with --covariate"),
    ],
)
def test_what_cannot_share_a_network_is_refused(bank, tmp_path, options, message):
    with pytest.raises(tilebank.TilebankError, match=message):
        bank.train(**BASE | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
