"""`train`, `probe` and studies rest on one experiment: they take the same options, and mean the same by them."""

import json

import numpy as np
import polars as pl
import pytest

import tilebank
from tests.evaluate.study.stores import make_store, write
from tilebank.errors import InputError, QueryError
from tilebank.evaluate.runs.tables import read_csv
from tilebank.evaluate.study.planning import StudyPlanner
from tilebank.evaluate.study.spec import read_study

IDS = [f"{n:03}" for n in range(40)]
PARTS = ["train"] * 24 + ["dev"] * 8 + ["test"] * 8


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = make_store(tmp_path_factory.mktemp("shared") / "s.bank", {"home": 40, "away": 24}, ["strong"])
    labels = {"patient_id": IDS, "part": PARTS, "centre": [f"c{n % 4}" for n in range(40)], "code": ["01", "02"] * 20}
    store.add_labels(pl.DataFrame(labels), cohort="home")
    return store


@pytest.fixture(params=["train", "probe"])
def run(request, store, tmp_path):
    """Runs either command, and returns each patient's part in each fold, the predictions and the record."""

    def call(**options):
        options = {"cohort": "home", "label": "msi", "folds": 2, "out": tmp_path / "run"} | options
        if request.param == "train":
            store.train(model="strong", aggregator="mean", epochs=1, **options)
        else:
            store.probe(models="strong", seeds=1, **options)
        sides = read_csv(options["out"] / ("splits.csv" if request.param == "train" else "folds.csv"))
        return (
            sides,
            read_csv(options["out"] / "predictions.csv"),
            json.loads((options["out"] / "run.json").read_text()),
        )

    return call


def test_a_group_is_tested_in_one_fold(run):
    tested = run(group="centre", folds=4)[0].filter(part="test")
    assert len(tested) == 40 and tested.n_unique([pl.col("patient_id").cast(int) % 4, "fold"]) == 4


def test_a_subsample_is_the_cohorts_own(run, store):
    drawn = store.cohort("home").subsample(12, "msi", seed=3)
    assert set(run(patients=12, seed=3)[0]["patient_id"]) == set(drawn.ids["patient_id"])


@pytest.mark.parametrize("kind", ["label", "file", "frame", "lists"])
def test_a_given_split_is_used(run, kind, tmp_path):
    frame = pl.DataFrame({"patient_id": IDS, "split": PARTS})
    lists = pl.DataFrame({"train": IDS[:24], "val": IDS[24:32] + [None] * 16, "test": IDS[32:] + [None] * 16})
    (lists if kind == "lists" else frame).write_csv(tmp_path / "split.csv")
    sides = run(splits={"label": "part", "frame": frame}.get(kind, tmp_path / "split.csv"))[0]
    assert sides.sort("patient_id")["part"].to_list() == [part.replace("dev", "validation") for part in PARTS]


def test_the_test_cohort_has_a_condition_of_its_own(run):
    predictions = run(test="away", where="patient_id >= '004'", test_where="patient_id < '010'")[1]
    assert set(predictions.filter(cohort="away")["patient_id"]) == set(IDS[:10])


@pytest.mark.parametrize("positive", ["01", "1", 1])
def test_a_positive_class_that_is_a_number_is_matched_by_value(run, positive):
    assert float(run(label="code", positive=positive)[2]["positive"]) == 1


@pytest.mark.parametrize("as_frame", [False, True])
def test_a_cohort_or_a_frame_selects_as_a_condition_does(run, store, as_frame):
    chosen, tested = store.cohort("home").where("centre != 'c0'"), store.cohort("away").keep(IDS[:12])
    sides, predictions, record = run(cohort=chosen.ids if as_frame else chosen, test=tested.ids if as_frame else tested)
    assert set(sides.filter(cohort="home")["patient_id"]) == set(chosen.ids["patient_id"])
    assert set(predictions.filter(cohort="away")["patient_id"]) == set(IDS[:12])
    assert record["cohorts"]["home"]["left_out"] == {"not selected": 10} and record["cohorts"]["home"]["selection"]


def test_every_command_takes_a_cohort(tmp_path):
    store = make_store(tmp_path / "s.bank", {"home": 12}, ["strong"])
    few = store.cohort("home").keep(IDS[:4])
    assert set(store.similar(model="strong", vector=[1, 1], k=99, cohort=few)["patient_id"]) == set(IDS[:4])
    assert (
        len(store.share(tmp_path / "share", cohort=few).ids)
        == len(store.export(tmp_path / "out", model="strong", format="parquet", cohort=few))
        == 4
    )
    run = store.train(
        cohort="home", label="msi", model="strong", aggregator="mean", epochs=1, folds=2, out=tmp_path / "run"
    )
    assert store.predict(run, cohort=few)["patient_id"].to_list() == IDS[:4]
    assert len(store.heatmap(run, slide="000", cohort=few, out=tmp_path / "maps")) == 3
    assert store.derive("high", "burden > 0", cohort=store.cohort("home"))["patients"].sum() == 12
    with pytest.raises(QueryError, match="only a part of home"):
        store.remove(cohort=few, model="strong")
    with pytest.raises(QueryError, match="another store"):
        tilebank.open(tmp_path / "share").export(tmp_path / "other", model="strong", format="parquet", cohort=few)


@pytest.mark.parametrize("more", ["", 'test = ["away"]', "probe = { group = 'centre' }", "train.preset = 'stamp'"])
def test_in_a_study_all_methods_have_the_same_folds(store, tmp_path, more, monkeypatch):
    monkeypatch.setattr("tilebank.evaluate.report.page.Page.figure", lambda *arguments: None)
    task = '[[task]]\ncohort = "home"\nlabel = "msi"\naggregators = ["abmil"]\nprobes = ["logistic"]\n'
    task += f"train.epochs = 1\n{more}"
    store.benchmark(write(tmp_path, ["strong"], task=task, quick="folds = 3"), out=tmp_path / "out", workers=1)
    [splits], [folds] = (list(tmp_path.glob(f"out/runs/*/*/*/{name}.csv")) for name in ("splits", "folds"))
    trained = read_csv(splits).filter(pl.col("part") != "test") if "away" in more else read_csv(splits)
    for _, own in read_csv(folds).filter(cohort="home").group_by("seed"):
        assert set(own.select(trained.columns).rows()) == set(trained.rows())
    if "group" in more:
        assert trained.filter(part="test").n_unique([pl.col("patient_id").cast(int) % 4, "fold"]) == 4


def test_a_study_follows_corrected_tile_labels_and_a_probe_keeps_its_tiling(tmp_path):
    store, truth, random = tilebank.open(tmp_path / "s.bank", create=True), np.arange(20) % 2, np.random.default_rng(0)
    vectors = random.normal(size=(12, 20, 4)) + 4 * truth[:, None]

    def fill(labels, tile_um=256):
        xy = np.c_[np.arange(20) * tile_um, np.zeros(20)]
        with store.batch():
            for n in range(12):
                ids = {"cohort": "c", "patient_id": f"P{n}", "slide_id": f"S{n}"}
                store.add(**ids, model="m", vectors=vectors[n], xy=xy, tile_um=tile_um, tile_labels={"kind": labels()})

    study = write(
        tmp_path, ["m"], task='[[task]]\ncohort = "c"\nlabel = "kind"', quick='probes = ["logistic"]\nprobe.seeds = 1'
    )
    fill(lambda: random.permutation(truth))
    assert store.benchmark(study, out=tmp_path / "study", workers=1)["score"].item() < 0.7
    fill(lambda: truth)
    assert store.benchmark(study, out=tmp_path / "study", workers=1)["score"].item() > 0.95
    fill(lambda: truth, 512)
    options = {"cohort": "c", "label": "kind", "models": "m", "seeds": 1, "out": tmp_path / "probe"}
    store.probe(**options, tiling="256um")
    with pytest.raises(InputError, match=r"tiling\.name: 256um, now 512um"):
        store.probe(**options, tiling="512um")


def test_a_given_split_may_not_break_a_group(run):
    with pytest.raises(InputError, match="centre on two sides of fold 0, which --group forbids"):
        run(splits="part", group="centre")
    assert run(splits="centre", group="centre", label="site")[2]["settings"]["group"] == "centre"


def test_named_folds_keep_the_numbers_of_release_0_2_0(run):
    names = ["ZURICH"] * 14 + ["bern"] * 13 + ["aachen"] * 13
    sides, _, record = run(splits=pl.DataFrame({"patient_id": IDS, "fold": names}))
    tested = sides.filter(part="test").sort("fold")["patient_id"].cast(int)
    expected = {"train": ["ZURICH", "aachen", "bern"], "probe": ["bern", "aachen", "ZURICH"]}
    assert list(dict.fromkeys(names[n] for n in tested)) == expected[record["kind"]]


def test_a_probes_condition_may_name_a_label_that_the_test_cohort_lacks(store, tmp_path):
    where = "cohort = 'away' or centre != 'c0'"
    store.probe(cohort="home", test="away", where=where, label="msi", models="strong", seeds=1, out=tmp_path)
    assert read_csv(tmp_path / "metrics.csv")["train", "test"].row(0) == (30, 24)


def test_a_test_cohort_loses_no_slide_to_an_older_training_cohort(tmp_path):
    store = make_store(tmp_path / "s.bank", {"home": 8, "away": 4}, ["strong"])
    older = store.cohort("home")
    ids = {"cohort": "away", "patient_id": "000", "slide_id": "late"}
    store.add(**ids, model="strong", vectors=np.ones((1, 2)), xy=[(0, 0)], tile_um=256)
    with pytest.raises(InputError, match="lacks slides of the test Cohort"):
        store.probe(cohort=older, test=store.cohort("away"), label="msi", models="strong", out=tmp_path / "run")


def test_no_fold_scores_a_copy_of_a_slide_that_it_trained_on(tmp_path):
    store = make_store(tmp_path / "s.bank", {"home": 12}, ["strong"])
    for name in "AB":
        ids = {"cohort": "home", "patient_id": name, "slide_id": name}
        store.add(**ids, model="strong", vectors=np.eye(2), xy=[(0, 0), (256, 0)], tile_um=256)
    store.add_labels(pl.DataFrame({"patient_id": [*IDS[:12], *"AB"], "y": ["a", "b"] * 6 + ["a"] * 2}), cohort="home")
    parts = ["train"] * 8 + ["test"] * 4
    splits = {"patient_id": [*IDS[:12], *"AB"], "fold_0": [*parts, "train", None], "fold_1": [*parts, None, "test"]}
    options = {"cohort": "home", "label": "y", "model": "strong", "aggregator": "mean", "epochs": 1}
    trained = store.train(**options, splits=pl.DataFrame(splits), out=tmp_path / "run")
    scorers = dict(store.predict(trained, cohort="home")["patient_id", "folds"].rows())
    assert scorers == dict.fromkeys(IDS[8:12], 2) | {"A": 1, "B": 1}


def test_a_task_takes_no_split_from_the_table_of_a_command_that_it_does_not_run(store, tmp_path, monkeypatch):
    monkeypatch.setattr("tilebank.evaluate.report.page.Page.figure", lambda *arguments: None)
    task = '[[task]]\ncohort = "away"\nlabel = "msi"\nprobes = ["logistic"]'
    study = write(tmp_path, ["strong"], task=task, quick="folds = 2\ntrain.group = 'centre'\nprobe.seeds = 1")
    store.benchmark(study, out=tmp_path / "out", workers=1)
    [path] = tmp_path.glob("out/runs/*/*/*/run.json")
    record = json.loads(path.read_text())
    assert record["settings"]["group"] is None and path.parent.name == f"logistic-{record['fingerprint']}"


def test_the_fingerprint_follows_a_slide_that_a_split_leaves_out_of_one_fold(tmp_path):
    store = make_store(tmp_path / "s.bank", {"home": 8}, ["strong"])
    ids = {"cohort": "home", "patient_id": "000", "slide_id": "second"}
    store.add(**ids, model="strong", vectors=np.eye(2), xy=[(0, 0), (256, 0)], tile_um=256)
    store.add_labels(pl.DataFrame({"patient_id": IDS[:8], "y": ["a", "b"] * 4}), cohort="home")
    parts, found = ["train"] * 4 + ["test"] * 4, set()
    task = '[[task]]\ncohort = "home"\nlabel = "y"\naggregators = ["mean"]\nprobes = ["logistic"]\nfewest_cases = 1'
    for second in "train", None:
        splits = {"slide_id": [*IDS[:8], "second"], "fold_0": [*parts, second], "fold_1": [*parts[::-1], "test"]}
        pl.DataFrame(splits).write_csv(tmp_path / "splits.csv")
        quick = "train = { per = 'slide', splits = 'splits.csv' }\nprobe = { per = 'slide', seeds = 1 }"
        study, _ = read_study(write(tmp_path, ["strong"], task=task, quick=quick), [])
        planner = StudyPlanner(study, store.bank.snapshot, tmp_path / "out")
        planner.check(may_be_empty=False)
        found |= {cell.folder for cell in planner.cells}
    assert len(found) == 4
