import json
import shutil

import numpy as np
import polars as pl
import pytest
from safetensors import safe_open
from sklearn import metrics as oracle
from sklearn.model_selection import StratifiedKFold, train_test_split

import tilebank
from tests.evaluate.cores import cores
from tests.evaluate.stores import QUICK, RECIPE, add_cohort
from tests.ingest.slides import make_blank, make_slide
from tilebank.errors import InputError
from tilebank.evaluate.experiment.for_training import plan_training
from tilebank.evaluate.fitting import search
from tilebank.evaluate.options import TrainOptions
from tilebank.evaluate.runs.training_run import Run

N = 30
MSI = ["MSI", "MSS", "MSS"] * (N // 3)
BASE = {"cohort": "tcga", "label": "msi", "model": "m", "folds": 3}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("train") / "study.bank"
    store = tilebank.open(path, create=True)
    strengths = np.array([8.0 * (label == "MSI") + i / 10 for i, label in enumerate(MSI)])
    labels = {
        "msi": MSI,
        "score": 100 * strengths + 0.5,
        "months": np.exp(-strengths / 3) * 50,
        "status": ["Alive" if i % 4 == 0 else "Dead" for i in range(N)],
        "rare": ["yes", "yes"] + ["no"] * (N - 2),
        "once": ["a"] + ["b", "c"] * 14 + ["b"],
        "grade": [2, 10] * 15,
        "site": [f"site {i // 5}" for i in range(N)],
        "part": ["train"] * 15 + ["val"] * 6 + ["test"] * 6 + [None] * 3,
    }
    add_cohort(store, "tcga", strengths, **labels)
    add_cohort(store, "tcga", strengths[:-1], seed=1, model="other")
    add_cohort(store, "cptac", strengths[:14], msi=[*MSI[:12], None, "unclear"])
    return path


@pytest.fixture(scope="module")
def shared(source):
    return tilebank.open(source)


@pytest.fixture
def own(source, tmp_path):
    return tilebank.open(shutil.copytree(source, tmp_path / "own.bank"))


def plan(store, **options):
    return plan_training(store.bank.snapshot, TrainOptions(**BASE | options, out=""))


def test_the_command_writes_predictions_metrics_and_provenance(source, shared, cli, tmp_path):
    options = "--cohort tcga --label MSI --model m --test cptac --folds 3 --aggregator mean --learning-rate 0.05"
    result = cli("train", source, *options.split(), "--out", tmp_path)

    predictions = pl.read_csv(tmp_path / "predictions.csv", schema_overrides={"patient_id": pl.String})
    metrics = pl.read_csv(tmp_path / "metrics.csv")
    assert predictions.columns == ["cohort", "patient_id", "fold", "label", "p_MSI", "p_MSS"]
    assert metrics.columns == ["cohort", "fold", "auroc", "auprc", "balanced_accuracy", "f1"]
    assert sorted(predictions.filter(cohort="tcga")["patient_id"]) == [f"{i:03}" for i in range(N)]
    assert len(predictions.filter(cohort="cptac")) == 3 * 12 and len(metrics) == 6
    for row in metrics.iter_rows(named=True):
        rows = predictions.filter(cohort=row["cohort"], fold=row["fold"])
        assert row["auroc"] == oracle.roc_auc_score(rows["label"] == "MSI", rows["p_MSI"]) > 0.9
        assert row["f1"] == oracle.f1_score(rows["label"] == "MSI", rows["p_MSI"] > 0.5)
    assert result.stdout.startswith("cohort,metric,mean,low,high,folds,patients")
    assert "positive class is MSI" in result.stderr and "no label: 1" in result.stderr

    record = json.loads((tmp_path / "run.json").read_text())
    assert record["store"]["version"] == shared.version and record["models"]["m"]["recipe"] == RECIPE
    assert record["cohorts"]["cptac"]["left_out"] == {"label is none of MSI, MSS": 1, "no label": 1}
    with safe_open(tmp_path / "fold-0" / "weights.safetensors", "np") as weights:
        assert json.loads(weights.metadata()["classes"]) == ["MSI", "MSS"]


def test_an_interrupted_run_resumes_by_fold_and_ends_like_an_unbroken_one(shared, tmp_path, monkeypatch):
    options = BASE | {"aggregator": "abmil", "epochs": 1, "test": "cptac"}
    unbroken, fit, calls = shared.train(**options, out=tmp_path / "a"), search.fit, []

    def interrupted(*arguments, **keywords):
        calls.append(keywords["title"])
        if len(calls) == 2:
            raise KeyboardInterrupt
        return fit(*arguments, **keywords)

    monkeypatch.setattr(search, "fit", interrupted)
    with cores(1), pytest.raises(KeyboardInterrupt):
        shared.train(**options, out=tmp_path / "b")
    with pytest.raises(InputError, match="unfinished"):
        Run.open(tmp_path / "b")
    with cores(3):
        assert shared.train(**options, out=tmp_path / "b").predictions().equals(unbroken.predictions())
        assert sorted(calls) == ["Fold 0", "Fold 1", "Fold 1", "Fold 2"]
        shutil.rmtree(tmp_path / "b" / "fold-1")
        assert shared.train(**options, out=tmp_path / "b").predictions().equals(unbroken.predictions())
    assert calls[4:] == ["Fold 1"]


def test_a_folder_takes_new_test_cohorts_but_never_another_run(own, tmp_path):
    options = BASE | QUICK | {"out": tmp_path / "run"}
    first = own.train(**options)
    stamp = first.weights(0).stat().st_mtime_ns
    add_cohort(own, "kiel", [8, 0, 0], msi=MSI[:3])
    assert set(own.train(**options, test=["kiel"]).metrics["cohort"]) == {"tcga", "kiel"}

    with pytest.raises(InputError, match=r"training.epochs: 8, now 9"):
        own.train(**options | {"epochs": 9})
    own.add_labels(pl.DataFrame({"patient_id": ["000"], "msi": ["MSS"]}), cohort="tcga")
    with pytest.raises(InputError, match="labels, vectors or splits differ"):
        own.train(**options)
    with pytest.raises(InputError, match="no run folder"):
        own.train(**options | {"out": tmp_path})
    assert Run.open(first).weights(0).stat().st_mtime_ns == stamp


def test_every_model_gets_the_same_folds_and_missing_vectors_are_counted(shared):
    full, joined = plan(shared, seed=3), plan(shared, model="m+other", seed=3)
    assert joined.splits.equals(full.splits.filter(pl.col("patient_id") != "029"))
    assert joined.participants[0].counts["left_out"] == {"no m+other vectors": 1} and joined.samples.bags().dim == 32
    assert not plan(shared, seed=4).splits.equals(full.splits)


def test_where_subsamples_groups_and_supplied_splits(shared):
    drawn = plan(shared, where="site != 'site 0'", patients=15)
    counts = drawn.participants[0].counts
    assert counts["left_out"] == {"not selected by the condition": 5, "not in the subsample": 10}
    assert drawn.class_counts(drawn.participants[0]) == {"MSI": 5, "MSS": 10}

    tested = plan(shared, group="site").splits.filter(part="test")
    assert tested.n_unique([pl.col("patient_id").cast(int) // 5, "fold"]) == 6
    given = plan(shared, split="part")
    assert [list(given.folds[0].parts[part]) for part in ("validation", "test")] == [[*range(15, 21)], [*range(21, 27)]]
    assert list(plan(shared, split="site").folds[5].parts["test"]) == [*range(25, 30)]


def test_the_stamp_preset_deals_the_papers_splits(shared):
    stamp, labels = plan(shared, preset="stamp", folds=5), np.array(MSI)
    for fold, (rest, test) in enumerate(StratifiedKFold(5, shuffle=True, random_state=1337).split(labels, labels)):
        validation = train_test_split(rest, stratify=labels[rest], random_state=1337)[1]
        assert set(stamp.folds[fold].parts["test"]) == set(test) and set(stamp.folds[fold].parts["validation"]) == set(
            validation
        )


def test_a_large_cohort_stops_on_patients_outside_the_test_fold(store):
    add_cohort(store, "tcga", [0] * 150, msi=MSI * 5)
    work = plan(store)
    for fold in range(3):
        parts = [set(work.folds[fold].parts[part]) for part in ("train", "validation", "test")]
        assert [len(part) for part in parts] == [80, 20, 50] and len(set.union(*parts)) == 150


def test_random_labels_on_features_of_the_patient_score_at_chance(store, tmp_path):
    random = np.random.default_rng(0)
    ids = [(f"P{patient}", f"P{patient}-{slide}") for patient in range(40) for slide in range(3)]
    identity, labels = random.standard_normal((40, 64)), np.repeat(random.permutation(40) % 2, 3)
    with store.batch():
        for number, (patient, slide) in enumerate(ids):
            vectors = identity[number // 3] + random.normal(0, 0.01, (2, 64))
            store.add(cohort="c", patient_id=patient, slide_id=slide, model="m", vectors=vectors)
    varied, parts = np.r_[1 - labels[0], labels[1:]], ["train", "test"] * 60
    table = pl.DataFrame({"slide_id": [slide for _, slide in ids], "coin": labels, "varied": varied, "part": parts})
    store.add_labels(table, cohort="c")

    for label, rows in ("coin", 40), ("varied", 120):
        run = store.train(cohort="c", label=label, model="m", out=tmp_path / label, **QUICK)
        assert len(run.predictions()) == rows and run.predictions().n_unique(["patient_id", "fold"]) == 40
        assert 0.2 < run.summary["pooled"][0] < 0.75
    with pytest.raises(InputError, match="on two sides"):
        store.train(cohort="c", label="coin", model="m", split="part", out=tmp_path / "leaky")


def test_a_copied_slide_never_sits_on_both_sides(own):
    original = own.cohort("tcga").bags("m")[0]
    for cohort in "tcga", "cptac":
        copy = {"vectors": original.vectors, "xy": original.xy, "tile_um": 256, "recipe": RECIPE}
        own.add(cohort=cohort, patient_id="twin", slide_id="copy", model="m", **copy)
        own.add_labels(pl.DataFrame({"patient_id": ["twin"], "msi": ["MSI"]}), cohort=cohort)
    work = plan(own, test="cptac")
    assert work.splits.filter(pl.col("patient_id").is_in(["000", "twin"])).n_unique(["fold", "part"]) == 3
    assert work.participants[1].counts["left_out"]["has a copy of a training slide"] == 1


def test_a_rare_class_is_announced_and_its_undefined_metrics_stay_empty(source, cli, tmp_path):
    options = "--cohort tcga --label rare --model m --aggregator mean --epochs 1".split()  # noqa: SIM905
    messages = cli("train", source, *options, "--out", tmp_path).stderr
    assert messages.index("no: 28, yes: 2") < messages.index("--folds 2") < messages.index("Fold 0:")
    run = Run.open(tmp_path)
    assert run.metrics["auroc"].null_count() == 3 and run.summary["folds"][0] == 2 and len(run.predictions()) == N


def test_the_cohort_can_be_the_label(store, tmp_path):
    for name in "tcga_luad", "tcga_lusc", "cptac_luad", "cptac_lusc":
        add_cohort(store, name, [8 * name.endswith("lusc")] * 6)
    pooled = {"cohort": "tcga_luad+tcga_lusc", "test": "cptac_lusc+cptac_luad"}
    run = store.train(**pooled, label="cohort", model="m", folds=2, out=tmp_path / "run", **QUICK)
    assert run.metrics["auroc"].min() > 0.9 and set(run.metrics["cohort"]) == set(pooled.values())
    tosses = 2 * 3 * 9 / 7, 3 * 36 / 13  # of two folds of 3 against 3, and of 6 against 6
    perfect = [(1, pytest.approx(n / (n + 1.96**2), abs=1e-4), 1) for n in tosses]
    assert run.summary.filter(metric="auroc")["mean", "low", "high"].rows() == perfect
    assert set(run.predictions(pooled["test"]).filter(cohort="cptac_luad")["label"]) == {"tcga_luad"}


def test_regression_and_survival_run_only_when_asked(shared, tmp_path):
    assert plan(shared, label="grade").objective.names == ("2", "10")
    with pytest.raises(InputError, match="--task regression"):
        plan(shared, label="score")
    options = BASE | {"aggregator": "mean", "learning_rate": 0.03}
    regression = shared.train(**options | {"label": "score"}, task="regression", out=tmp_path / "r")
    assert regression.summary.filter(metric="r2")["pooled"][0] > 0.7
    survival = shared.train(**options | {"label": "months"}, event="status", out=tmp_path / "s")
    assert survival.summary.filter(metric="c_index")["mean"][0] > 0.65
    assert survival.predictions().columns == ["cohort", "patient_id", "fold", "label", "event", "risk"]
    for run in regression, survival:
        expected = run.predictions().sort("patient_id")[run.objective.columns]
        np.testing.assert_allclose(shared.predict(run, cohort="tcga")[run.objective.columns], expected, atol=1e-3)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"label": "once"}, "without a class"),
        ({"where": "msi = 'MSS'"}, "for everyone"),
        ({"where": "false"}, "not selected by the condition: 30"),
        ({"test": "tcga"}, "named twice"),
        ({"task": "regression"}, "'MSI' for patient 000"),
        ({"task": "survival"}, "needs --event"),
        ({"label": "months", "event": "site"}, "must be 1"),
        ({"positive": "high"}, "one of two classes"),
        ({"epochs": 0}, "--epochs cannot be 0"),
        ({"preset": "eva", "aggregator": "mean"}, "no aggregator"),
    ],
)
def test_unusable_options_are_refused_before_anything_is_written(shared, tmp_path, options, message):
    with pytest.raises(tilebank.TilebankError, match=message):
        shared.train(**BASE | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_patient_without_tissue_is_named_and_gets_no_score(store, tmp_path, cli):
    (slides := tmp_path / "slides").mkdir()
    for number in range(4):
        make_slide(slides / f"s{number}.tif", seed=number)
    make_blank(slides / "blank.tif")
    store.ingest(slides, cohort="c", models=["mean_rgb"])
    ids = ["s0", "s1", "s2", "s3", "blank", "absent"]
    store.add_labels(pl.DataFrame({"patient_id": ids, "coin": list("ababab")}), cohort="c")

    run = store.train(cohort="c", label="coin", model="mean_rgb", folds=2, out=tmp_path / "run", **QUICK)
    assert run.left_out["patient_id", "reason"].rows() == [("absent", "no slide"), ("blank", "no tissue")]
    result = cli("predict", run.path, store.bank.location, "--cohort", "c")
    assert "blank" in result.stderr and "blank" not in result.stdout and len(result.stdout.splitlines()) == 5


def test_a_concatenation_in_another_order_is_another_run(shared, tmp_path):
    run = shared.train(**BASE | QUICK | {"model": "m+other", "out": tmp_path})
    with pytest.raises(InputError, match=r"model: m\+other, now other\+m"):
        shared.train(**BASE | QUICK | {"model": "other+m", "out": tmp_path})
    assert len(shared.predict(run, cohort="tcga")) == N - 1


def test_a_test_patient_known_by_an_unselected_slide_is_left_out(own):
    for cohort, patient in ("tcga", "000"), ("cptac", "001"):
        copy = {"slide_id": "frozen", "model": "m", "vectors": np.ones((1, 16), np.float32), "recipe": RECIPE}
        own.add(cohort=cohort, patient_id=patient, xy=[[0, 0]], tile_um=256, **copy)
    counts = plan(own, where="slide_id != 'frozen'", test="cptac").participants[1].counts
    assert counts["left_out"]["has a copy of a training slide"] == 1
