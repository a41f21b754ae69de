import shutil

import numpy as np
import polars as pl
import pytest

import tilebank
from tilebank.errors import UsageError
from tilebank.evaluate.options import TrainOptions

BASE = {"label": "msi", "model": "m", "folds": 2, "aggregator": "abmil", "epochs": 3, "attention_width": 4}
SEARCH = {"learning_rate": [1e-7, 0.02], "width": [8, 16]}


@pytest.mark.parametrize("cohort", ["tcga", "small"])
def test_each_fold_keeps_the_network_of_its_best_candidate(bank, tmp_path, cohort):
    """The larger cohort is given validation patients, and the smaller has none."""
    options = BASE | {"cohort": cohort}
    if cohort == "tcga":
        parts = {f"fold_{n}": np.roll(["train", "train", "val", "test", "train"] * 24, n) for n in range(2)}
        options["splits"] = pl.DataFrame({"patient_id": [f"{i:03}" for i in range(120)], **parts})
    run = bank.train(**options | SEARCH, out=tmp_path / "search")
    assert ("validation" in run.splits["part"]) == (cohort == "tcga")
    assert run.search.group_by("fold").len()["len"].to_list() == [4, 4]
    for fold in run.folds:
        best = run.search.filter(fold=fold).sort("validation_loss").row(0, named=True)
        assert best["chosen"] and best["learning_rate"] == 0.02
        plain = bank.train(**options, learning_rate=0.02, width=best["width"], out=tmp_path / f"plain-{fold}")
        assert plain.predictions().filter(fold=fold).equals(run.predictions().filter(fold=fold))
    again = bank.predict(run.path, cohort=cohort).join(run.predictions(), on="patient_id")
    assert np.allclose(again["p_MSI"], again["p_MSI_right"], atol=1e-6)

    (run.path / "fold-1/search.csv").write_text("damaged")
    kept, searched = run.weights(0).stat().st_mtime_ns, run.search
    assert bank.train(**options | SEARCH, out=run.path).search.equals(searched)
    assert run.weights(0).stat().st_mtime_ns == kept


def test_the_labels_of_the_reported_patients_change_no_choice(bank, tmp_path):
    store = tilebank.open(shutil.copytree(bank.bank.location, tmp_path / "copy.bank"))
    ids = [f"{i:03}" for i in range(30)]
    options = BASE | SEARCH | {"cohort": "small", "label": "noise"}
    options["splits"] = pl.DataFrame({"patient_id": ids, "split": ["train"] * 21 + ["test"] * 9})
    before = store.train(**options, out=tmp_path / "before")
    store.add_labels(pl.DataFrame({"patient_id": ids[21:], "noise": list("abcabcabc")}), cohort="small")
    after = store.train(**options, out=tmp_path / "after")
    assert not after.predictions()["label"].equals(before.predictions()["label"])
    assert after.search.equals(before.search)
    assert after.predictions()["p_a"].equals(before.predictions()["p_a"])


def test_the_options_reach_the_network_and_one_value_is_no_search(bank, tmp_path, cli):
    settings = ["--dropout", "0.4", "--weight-decay", "0", "--width", "24", "--width", "24", "--epochs", "1"]
    options = ["--cohort", "small", "--label", "msi", "--model", "m", "--folds", "2", *settings]
    cli("train", bank.bank.location, *options, "--out", tmp_path / "run")
    typed = {"dropout": 0.4, "weight_decay": 0.0, "width": 24, "epochs": 1}
    run = bank.train(cohort="small", label="msi", model="m", folds=2, **typed, out=tmp_path / "run")
    assert typed.items() <= run.settings.items() and "search" not in run.training
    assert run.training["weight_decay"] == 0 and run.network(0).head.in_features == 24
    assert {layer.p for layer in run.network(0).modules() if hasattr(layer, "p")} == {0.4}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"aggregator": "mean", "dropout": 0.1}, "mean has no --dropout"),
        ({"width": [64, 100]}, "multiple of 8"),
        ({"dropout": [0.1, 1]}, "from 0 to 0.95"),
        ({"dropout": "0.1"}, "a number"),
        ({"preset": "eva", "bag_size": [10, 20]}, "takes one value"),
        ({"batch_size": range(1, 18), "bag_size": range(1, 17)}, "at most 256. These are 272"),
    ],
)
def test_wrong_settings_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        TrainOptions(cohort="c", label="y", model="m", out="", **options).training()
