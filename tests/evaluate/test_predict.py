import json
import shutil

import numpy as np
import polars as pl
import pytest

import tilebank
from tests.evaluate.stores import QUICK, RECIPE, add_cohort
from tilebank.errors import InputError, QueryError
from tilebank.evaluate.runs.tables import read_csv, write_csv

STRENGTH = {"low": -40, "mid": 0, "high": 40}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    store, grades = tilebank.open(folder / "study.bank", create=True), ["low", "mid", "high"] * 12
    add_cohort(store, "a", [STRENGTH[grade] for grade in grades], grade=grades)
    add_cohort(store, "b", [-40, 0, 40], grade=grades[:3])
    options = {"aggregator": "abmil", "epochs": 6, "learning_rate": 0.003}
    return store, store.train(cohort="a", label="grade", model="m", folds=2, test="b", out=folder / "run", **options)


def test_classes_keep_their_meaning_in_a_store_that_lacks_one(trained, store, cli, tmp_path):
    grades = ["high", "high", "mid", "mid"]
    add_cohort(store, "a", [STRENGTH[grade] for grade in grades], seed=5, grade=grades)
    result = cli("predict", trained[1].path, store.bank.location, "--cohort", "a", "--out", tmp_path / "p.csv")

    table = pl.read_csv(tmp_path / "p.csv")
    scores = ["p_high", "p_low", "p_mid", "predicted", "folds", "unfamiliarity"]
    assert table.columns == ["cohort", "patient_id", "label", *scores]
    assert table["predicted"].to_list() == grades and table["p_high"][0] > 0.5 and set(table["folds"]) == {2}
    assert "auroc undefined" in result.stderr


def test_new_patients_get_the_mean_of_the_folds_and_known_ones_their_held_out_fold(trained):
    store, run = trained
    for cohort in "ab":
        expected = run.predictions(cohort).group_by("patient_id").agg(pl.mean("p_low")).sort("patient_id")
        np.testing.assert_allclose(store.predict(run, cohort=cohort)["p_low"], expected["p_low"], atol=1e-5)


def test_a_training_slide_is_recognised_under_another_name(trained, store):
    bag = trained[0].cohort("a").bags("m")[4]
    copy = {"vectors": bag.vectors, "xy": bag.xy, "tile_um": 256, "recipe": RECIPE}
    store.add(cohort="x", patient_id="alias", slide_id="s", model="renamed", **copy)
    [row] = store.predict(trained[1], cohort="x", model="renamed").to_dicts()
    held_out = trained[1].predictions("a").filter(patient_id="004")["p_mid"][0]
    assert row["folds"] == 1 and row["p_mid"] == pytest.approx(held_out, abs=1e-5) and "label" not in row


def test_another_recipe_or_tiling_is_refused(trained, store):
    add_cohort(store, "x", [0], recipe={"weights": "retrained"})
    with pytest.raises(QueryError, match="synthetic, now retrained"):
        store.predict(trained[1], cohort="x")
    vectors = np.ones((1, 16), np.float32)
    store.add(
        cohort="y", patient_id="p", slide_id="s", model="n", vectors=vectors, xy=[[0, 0]], tile_um=112, recipe=RECIPE
    )
    with pytest.raises(QueryError, match="112um"):
        store.predict(trained[1], cohort="y", model="n")


def test_a_model_without_a_recipe_must_be_vouched_for(store, tmp_path):
    partner = tilebank.open(tmp_path / "partner.bank", create=True)
    for seed, each in enumerate([store, partner]):
        add_cohort(each, "a", [0, 8] * 2, seed=seed, recipe=None, coin=[0, 1] * 2)
    run = store.train(cohort="a", label="coin", model="m", folds=2, out=tmp_path / "run", **QUICK)
    with pytest.raises(QueryError, match="--trust-model"):
        partner.predict(run, cohort="a")
    assert len(partner.predict(run, cohort="a", trust_model=True)) == 4


def test_damaged_and_newer_runs_are_named(trained, tmp_path):
    store, folder = trained[0], shutil.copytree(trained[1].path, tmp_path / "run")
    with pytest.raises(InputError, match="run's own files"):
        store.predict(folder, cohort="b", out=folder / "predictions.csv")
    (folder / "fold-1" / "weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"fold-1.*cannot be loaded"):
        store.predict(folder, cohort="b")
    (folder / "run.json").write_text(json.dumps(trained[1].record | {"format": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        store.predict(folder, cohort="b")
    with pytest.raises(InputError, match="no run folder"):
        store.predict(tmp_path, cohort="b")


def test_ids_survive_a_table_and_none_becomes_a_formula(tmp_path):
    ids = ["007", "1e3", "=cmd()", "'=1", "@x", "+", "-1", "-2+f(x)", 'a,"b"\nc', "NA", "病理"]
    write_csv(pl.DataFrame({"patient_id": ids}), tmp_path / "t.csv")
    assert read_csv(tmp_path / "t.csv")["patient_id"].to_list() == ids
    assert pl.read_csv(tmp_path / "t.csv")["patient_id"][[2, 4, 7]].to_list() == ["'=cmd()", "'@x", "'-2+f(x)"]


def test_a_label_named_like_a_fixed_column_is_scored_too(store, tmp_path):
    add_cohort(store, "a", [0, 8] * 2, y=["low", "high"] * 2)
    run = store.train(cohort="a", label="y", model="m", folds=2, out=tmp_path / "run", **QUICK)
    assert store.predict(run, cohort="a")["label"].to_list() == ["low", "high"] * 2
    assert run.record["positive"] == "high"
