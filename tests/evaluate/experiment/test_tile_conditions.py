"""A run on chosen tiles equals one on a store that holds only those, and stays pinned to its condition."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import tilebank
from tests.query.regions import store_again, with_regions
from tilebank.errors import InputError, QueryError
from tilebank.evaluate.runs.tables import read_csv
from tilebank.evaluate.study.planning import StudyPlanner
from tilebank.evaluate.study.spec import read_study
from tilebank.store.records import NONE_CHOSEN, Outcome

TUMOR = "region = 'tumor'"
NO_TILE = "no tile meets the condition"
QUICK = {"label": "msi", "model": "m", "aggregator": "mean", "epochs": 1, "folds": 2}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return with_regions(tmp_path_factory.mktemp("regions") / "s.bank", {"home": 14, "away": 5, "bare": 2})


@pytest.fixture(scope="module")
def cut(made, tmp_path_factory):
    """A store of the tumour tiles alone."""
    store, truth = tilebank.open(tmp_path_factory.mktemp("cut") / "s.bank", create=True), made[1]
    for rows in truth.filter(truth["cohort"] != "bare", region="tumor").partition_by("cohort", "slide_id"):
        store_again(store, rows, labelled=False)
    for cohort in "home", "away":
        store.add_labels(truth.filter(cohort=cohort)["patient_id", "msi", "age"].unique(), cohort=cohort)
    return store


@pytest.fixture(scope="module")
def run(made, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return made[0].train(cohort="home", where=f"{TUMOR} and age < 88", test="away", out=out, **QUICK)


def test_training_and_its_test_cohort_see_only_the_chosen_tiles(run, cut, tmp_path):
    plain = cut.train(cohort="home", where="age < 88", test="away", out=tmp_path, **QUICK)
    assert_frame_equal(run.predictions(), plain.predictions())
    assert "03" in run.predictions("away")["patient_id"]  # of unknown age
    assert run.record["tile_condition"] == {"text": TUMOR, "columns": ["region"]}
    assert "tile_condition" not in plain.record
    for counts in run.cohorts.values():
        assert counts["left_out"][NO_TILE] == 1 and counts["slides_left_out"] == {NO_TILE: 1}


@pytest.mark.parametrize("per", ["patient", "slide", "tile"])
def test_a_probe_sees_only_the_chosen_tiles(made, cut, tmp_path, per):
    options = {"label": "msi", "models": "m", "seeds": 1, "per": per, "test": "away"}
    made[0].probe(cohort=made[0].cohort("home").where(f"age < 88 and {TUMOR}"), out=tmp_path / "a", **options)
    cut.probe(cohort=cut.cohort("home").where("age < 88"), out=tmp_path / "b", **options)
    assert_frame_equal(*(read_csv(tmp_path / name / "predictions.csv") for name in "ab"))
    assert json.loads((tmp_path / "a/run.json").read_text())["cohorts"]["home"]["left_out"][NO_TILE] == 1


def test_predict_and_heatmap_apply_the_condition_unasked(made, run, tmp_path):
    store, truth = made
    wanted = run.predictions("away").group_by("patient_id").agg(pl.mean("p_MSI")).sort("patient_id")
    for where, rows in (None, wanted), ("REGION='tumor' and patient_id > '00'", wanted[1:]):
        scored = store.predict(run, cohort="away", where=where)
        assert scored["patient_id"].equals(rows["patient_id"]) and np.allclose(scored["p_MSI"], rows["p_MSI"])
    files = store.heatmap(run, slide="04a", cohort="away", out=tmp_path)["file"]
    mapped = pl.read_csv(files.filter(files.str.ends_with(".csv"))[0])
    assert mapped["x", "y"].rows() == truth.filter(cohort="away", slide_id="04a", region="tumor")["x", "y"].rows()


def test_other_tiles_are_refused(made, run, cut, tmp_path):
    store = made[0]
    with pytest.raises(QueryError, match="pinned to the tiles where region = 'tumor'"):
        store.predict(run, cohort="away", where="region = 'stroma'")
    with pytest.raises(QueryError, match="pinned to the tiles where"):
        store.heatmap(run, slide="04a", cohort=store.cohort("away").where("x > 0"), out=tmp_path)
    with pytest.raises(QueryError, match=NO_TILE):
        store.heatmap(run, slide="01b", cohort="away", out=tmp_path)
    with pytest.raises(QueryError, match="pinned to all tiles"):
        store.train(cohort="home", test="away", test_where=TUMOR, out=tmp_path, **QUICK)
    with pytest.raises(QueryError, match="bare has no tile column region"):
        store.train(cohort="home", where=TUMOR, test="bare", out=tmp_path, **QUICK)
    with pytest.raises(QueryError, match="bare has no tile column region"):
        store.predict(run, cohort="away+bare")
    # There, the name is a patient's label, which every tile would meet.
    cut.add_labels(pl.DataFrame({"patient_id": ["00"], "region": ["tumor"]}), cohort="away")
    with pytest.raises(QueryError, match="away has no tile column region"):
        cut.predict(run, cohort="away", trust_model=True)


def test_a_corrected_column_is_noticed_by_resume_and_by_a_study(made, run, tmp_path):
    store = tilebank.open(shutil.copytree(made[0].bank.snapshot.folder.root, tmp_path / "s.bank"))
    study = tmp_path / "study.toml"
    study.write_text(
        f'[[task]]\nname = "t"\ncohort = "home"\nlabel = "msi"\nmodels = ["m"]\nwhere = "{TUMOR}"\nfolds = 2\n'
        'fewest_cases = 2\naggregators = ["mean"]\nprobes = ["logistic"]\n'
    )

    def folders():
        planner = StudyPlanner(read_study(study, [])[0], store.bank.current(), tmp_path)
        planner.check(may_be_empty=False)
        return {cell.folder for cell in planner.cells}

    def correct(**values):
        rows = made[1].filter(cohort="home", slide_id="04a")
        first = pl.col("region").is_first_distinct() & (pl.col("region") == "stroma")
        changed = {name: pl.when(first).then(pl.lit(value)).otherwise(name) for name, value in values.items()}
        store_again(store, rows.with_columns(**changed))

    options = {"cohort": "home", "test": "away", "out": shutil.copytree(run.path, tmp_path / "run"), **QUICK}
    before = folders()
    correct(ink=0.123)
    assert folders() == before and len(before) == 2
    assert store.train(where=f"age<88 AND {TUMOR}", **options).record["fingerprint"] == run.record["fingerprint"]
    with pytest.raises(InputError, match="tile condition"):
        store.train(where="age < 88 and region like 'tumor'", **options)
    correct(region="tumor")
    assert folders().isdisjoint(before)
    with pytest.raises(InputError, match="chosen tiles"):
        store.train(where=f"age < 88 and {TUMOR}", **options)


def test_a_condition_that_misspells_a_class_or_names_a_path_is_told_so(made, tmp_path, caplog):
    with pytest.raises(QueryError, match="region holds 'stroma', 'tumor'"):
        made[0].train(cohort="home", where="region = 'tumour'", out=tmp_path, **QUICK)
    made[0].cohort("home").where("region <> 'Tumor'")
    assert "region holds 'tumor', which the condition's 'Tumor' is not" in caplog.text
    with pytest.raises(QueryError, match="cannot name path"):
        made[0].train(cohort="home", where=f"{TUMOR} or path like '/home/ann/%'", out=tmp_path, **QUICK)


def test_a_slide_of_which_the_ingest_chose_no_tile_is_left_out_of_a_probe(made, tmp_path):
    store = tilebank.open(shutil.copytree(made[0].bank.location, tmp_path / "s.bank"))
    for rows in made[1].filter(cohort="home", region="tumor").partition_by("slide_id"):
        ids = rows["cohort", "patient_id", "slide_id"].row(0, named=True)
        store.add(vectors=rows["m"].to_numpy(), model="few", tiling="few", **ids)
    empty = [Outcome("home", name, "few", name[:2], NONE_CHOSEN, "") for name in ("01b", "02a")]
    store.bank.commit(lambda _: empty, "ingest")
    store.probe(cohort="home", label="msi", models="few", folds=2, out=tmp_path / "run")
    assert json.loads((tmp_path / "run/run.json").read_text())["cohorts"]["home"]["left_out"] == {NO_TILE: 1}
