import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold

import tilebank
from tests.evaluate.probes import oracles
from tests.evaluate.probes.vectors import embeddings
from tests.ingest.patches.sets import write_patches
from tilebank.errors import InputError, QueryError
from tilebank.evaluate.runs.tables import read_csv
from tilebank.store.records import Slide, TilingRule
from tilebank.store.write.batch import WriteBatch
from tilebank.store.write.entries import Embedding, Entry

X, Y, _ = embeddings(480, 10, 2, signal=1.5)
PATIENTS = np.arange(480) // 20
PARTS = np.array(["train", "val", "test"])[np.clip(PATIENTS // 4 - 3, 0, 2)]


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    """24 patients with 20 labelled tiles each. `good` holds the signal, and `good_mean` and `noise` none."""
    store = tilebank.open(tmp_path_factory.mktemp("tiles") / "bank", create=True)
    noise = np.random.default_rng(1).standard_normal((480, 4))
    with store.batch():
        for patient in range(24):
            rows = patient == PATIENTS
            labels = {"kind": Y[rows].astype(str), "part": PARTS[rows], "depth": X[rows, 0] * 3.0 + 1}
            labels["leaky"] = ["train", "test"] * 10
            for model, vectors in ("good", X), ("noise", noise), ("good_mean", noise[::-1]):
                ids = {"cohort": "a" if patient < 20 else "b", "patient_id": f"{patient:03}", "slide_id": f"s{patient}"}
                xy = np.c_[np.arange(20), np.zeros(20)]
                store.add(**ids, model=model, vectors=vectors[rows], xy=xy, tile_um=1, tile_labels=labels)
    return store


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    """30 patients with two slides each. `identity` tells only who the patient is; `signal` tells `status`."""
    store, rng = tilebank.open(tmp_path_factory.mktemp("slides") / "bank", create=True), np.random.default_rng(0)
    with store.batch():
        for patient, identity in enumerate(rng.standard_normal((30, 64)) * 3):
            for slide in "ab":
                ids = {"cohort": "c", "patient_id": f"P{patient}", "slide_id": f"P{patient}{slide}"}
                signal = rng.standard_normal((6, 4)) + 3 * (patient % 2)
                for model, vectors in ("identity", identity + rng.normal(0, 0.1, (6, 64))), ("signal", signal):
                    store.add(**ids, model=model, vectors=vectors, xy=np.c_[np.arange(6), np.zeros(6)], tile_um=1)
    status = [None if patient == 29 else ["neg", "pos"][patient % 2] for patient in range(30)]
    store.add_labels(pl.DataFrame({"patient_id": [f"P{n}" for n in range(30)], "status": status}), cohort="c")
    return store


def probe(store, out, **options):
    return store.probe(**{"cohort": "a+b", "label": "kind", "models": "good", "seeds": 1, "out": out} | options)


def test_the_command_compares_models_on_the_same_saved_folds(tiles, cli, tmp_path):
    models = "--model", "Good", "--model", "noise", "--model", "good+noise"
    arguments = "probe", tiles.bank.location, "--cohort", "a+b", "--label", "kind", *models, "--out", tmp_path
    summary = pl.read_csv(cli(*arguments, "--protocol", "logistic", "--folds", 3).stdout.encode())
    metrics, predictions = read_csv(tmp_path / "metrics.csv"), read_csv(tmp_path / "predictions.csv")
    assert len(metrics) == metrics.n_unique(["model", "seed", "fold"]) == 3 * 5 * 3
    good, noise, both = summary["mean"]
    assert min(good, both) > 0.8 and noise < 0.6
    by_seed = metrics.filter(model="good").group_by("seed").agg(pl.mean("balanced_accuracy"))["balanced_accuracy"]
    assert summary["standard_error"][0] == pytest.approx(np.std(by_seed.to_numpy(), ddof=1) / 5**0.5) != 0
    tested = read_csv(tmp_path / "folds.csv").filter(part="test").select("seed", "fold", "patient_id")
    assert len(tested) == tested.n_unique(["seed", "patient_id"]) == 5 * 24
    assert set(predictions.select(tested.columns).rows()) == set(tested.rows())
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["store"]["version"] == tiles.version and record["settings"]["seeds"] == [0, 1, 2, 3, 4]
    assert "holds another probe" in cli(*arguments, status=1).stderr


def test_logistic_scores_as_a_grid_search_does_on_the_same_folds(tiles, tmp_path):
    probe(tiles, tmp_path, folds=2)
    folds = read_csv(tmp_path / "folds.csv").filter(part="test")
    for fold, ours in read_csv(tmp_path / "metrics.csv")["fold", "balanced_accuracy"].rows():
        test = np.isin(PATIENTS, folds.filter(fold=fold)["patient_id"].cast(int))
        search = oracles.grid_search(StratifiedGroupKFold(5), tol=1e-8)
        search.fit(X[~test].astype(float), Y[~test], groups=PATIENTS[~test])
        assert ours == pytest.approx(search.score(X[test].astype(float), Y[test]), abs=0.005)


def test_sgd_scores_as_a_plain_torch_loop_does(tiles, tmp_path):
    ours = probe(tiles, tmp_path, cohort="a", test="b", protocol="sgd", steps=1000, seeds=5)["mean"].item()
    layer = oracles.torch_loop(X[:400], Y[:400], steps=1000)
    assert ours == pytest.approx(balanced_accuracy_score(Y[400:], oracles.layer_predictions(layer, X[400:])), abs=0.05)
    assert read_csv(tmp_path / "predictions.csv")["cohort"].unique().to_list() == ["b"]


def test_only_evas_preset_selects_on_the_reported_split(tiles, tmp_path):
    def scores(name, test_patients, **options):
        where = f"patient_id < '{20 + test_patients:03}'"
        settings = {"protocol": "sgd", "steps": 300, "learning_rate": 0.01, "models": "noise", "where": where}
        probe(tiles, tmp_path / name, cohort="a", test="b", **settings, **options)
        return read_csv(tmp_path / name / "predictions.csv").filter(patient_id="020")["p_1"].to_numpy()

    np.testing.assert_allclose(scores("one", 1), scores("four", 4), atol=1e-6)
    assert np.abs(scores("eva one", 1, preset="eva") - scores("eva four", 4, preset="eva")).max() > 1e-3


def test_given_splits_are_used(tiles, tmp_path):
    probe(tiles, tmp_path, splits="part")
    sides = read_csv(tmp_path / "folds.csv")["part"].to_list()
    assert sides == ["train"] * 16 + ["validation"] * 4 + ["test"] * 4


@pytest.mark.parametrize(
    ("columns", "sizes"),
    [
        ({"patient_id": [f"{n:03}" for n in range(9)], "fold": [0, 1, 2] * 3}, [(120, 60)] * 3),
        ({"sample_id": ["s0", "s1", "s2"], "fold_0": ["train", "train", "test"], "fold_1": ["test", None, "train"]},
         [(40, 20), (20, 20)]),
        ({"train": ["s0.svs", "s1.svs"], "val": ["s2", None], "test": ["s3", "s4"]}, [(40, 40)]),
    ],
)  # fmt: skip
def test_splits_come_from_tables_in_the_usual_layouts(tiles, tmp_path, columns, sizes):
    pl.DataFrame(columns).write_csv(tmp_path / "splits.csv")
    probe(tiles, tmp_path / "run", splits=str(tmp_path / "splits.csv"))
    assert read_csv(tmp_path / "run/metrics.csv")["train", "test"].rows() == sizes


def test_few_shot_curves_and_the_better_token_rule(tiles, tmp_path):
    summary = probe(tiles, tmp_path, shots=[8, 1], mean_token=True, folds=2)
    assert read_csv(tmp_path / "metrics.csv").drop_nulls("shots")["shots", "train"].unique().sort("shots").rows() == [
        *((1, 2), (8, 16))
    ]
    cls, both, better = (summary.filter(tokens=rule)["mean"].to_numpy() for rule in ("cls", "cls+mean", "better"))
    assert cls[0] < cls[2] and better.tolist() == np.maximum(cls, both).tolist()


def test_ridge_takes_numeric_labels_and_a_condition_on_tiles(tiles, tmp_path):
    assert probe(tiles, tmp_path, label="depth", protocol="ridge", where="kind = 1")["mean"].item() > 0.999
    assert read_csv(tmp_path / "metrics.csv")["test"].sum() == Y.sum()


@pytest.mark.parametrize("protocol", ["logistic", "sgd", "abmil"])
def test_knowing_the_patient_does_not_help_but_a_signal_does(slides, tmp_path, protocol):
    options = {"logistic": {}, "sgd": {"steps": 300, "learning_rate": 0.01}, "abmil": {"epochs": 12}}[protocol]
    models = ["identity", "signal"]
    summary = probe(
        slides, tmp_path, cohort="c", label="status", models=models, per="slide", protocol=protocol, folds=3, **options
    )
    assert summary["mean"][0] < 0.75 and summary["mean"][1] > 0.85
    predictions = read_csv(tmp_path / "predictions.csv").filter(model="signal")
    assert len(predictions) == predictions["slide_id"].n_unique() == 58


def test_a_patient_label_is_probed_on_pooled_patient_vectors(slides, tmp_path):
    assert probe(slides, tmp_path, cohort="c", label="status", models="signal")["mean"].item() == 1
    assert len(read_csv(tmp_path / "predictions.csv")) == 29


@pytest.mark.parametrize("layout", ["slide", "patient"])
def test_a_slide_encoders_vectors_are_probed_as_they_are(store, tmp_path, layout):
    with WriteBatch(store.bank) as batch:
        for n in range(8):
            vectors = [Embedding("encoded", [[n % 2, n / 100]])]
            batch.add(Entry(Slide("c", f"S{n}", f"P{n}"), TilingRule("t"), vectors, layout=layout))
    store.add_labels(pl.DataFrame({"patient_id": [f"P{n}" for n in range(8)], "odd": [0, 1] * 4}), cohort="c")
    assert probe(store, tmp_path / "run", cohort="c", label="odd", models="encoded", folds=2)["mean"].item() == 1


@pytest.mark.parametrize("per", ["patient", "slide"])
def test_a_table_with_a_patient_on_both_sides_is_refused(slides, tmp_path, per):
    splits = pl.DataFrame({"slide_id": ["P0a", "P0b", "P1a", "P2a"], "split": ["train", "test", "train", "test"]})
    with pytest.raises(InputError, match=r"P0\b.* two sides"):
        probe(slides, tmp_path, cohort="c", label="status", models="signal", splits=splits, per=per)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": "leaky"}, "two sides"),
        ({"splits": "depth"}, "Use train, val and test"),
        ({"label": "depth"}, "use --protocol ridge"),
        ({"label": "part", "protocol": "ridge"}, "numeric"),
        ({"label": "expression", "protocol": "ridge"}, "no expression"),
        ({"protocol": "abmil"}, "label of patients or slides"),
        ({"where": "kind = 1"}, "needs 2 to"),
        ({"where": "patient_id = '000'"}, "two patients"),
        ({"steps": 5}, "not an option of the logistic"),
        ({"shots": [400]}, "Lower --shots"),
        ({"test": "b"}, "trained on"),
        ({"models": "noise", "mean_token": True}, "no model 'noise_mean'"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(tiles, tmp_path, options, message):
    with pytest.raises((InputError, QueryError), match=message):
        probe(tiles, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_class_folders_without_patients_use_their_split_or_folds_of_patches(store, cli, tmp_path):
    names = [f"{split}/{label}/{n}.png" for split in ("train", "test") for label in "ab" for n in range(5)]
    write_patches(tmp_path / "set", names)
    cli("ingest", store.bank.location, tmp_path / "set", "--patches", "--cohort", "set", "--model", "mean_rgb")
    options = {"cohort": "set", "label": "label", "models": "mean_rgb"}
    probe(store.refresh(), tmp_path / "given", **options)
    assert read_csv(tmp_path / "given/predictions.csv")["patch"].to_list() == names[10:]
    probe(store, tmp_path / "drawn", splits="none", **options)
    assert sorted(read_csv(tmp_path / "drawn/folds.csv")["patch"]) == sorted(names)


def test_ridge_on_the_real_her2st_sections_equals_a_plain_pipeline(store, cli, data, tmp_path):
    folder, sections = data / "spatial/her2st", {"BT10737_D2_HE": "B4", "5714_HE_BT_C2": "C2"}
    spots = [item for name in sections.values() for item in ("--spots", folder / name / f"{name}_selection.tsv")]
    common = "--cohort", "st", "--model", "mean_rgb"
    cli("ingest", store.bank.location, folder / "B4", folder / "C2", *spots, "--mpp", 0.69, *common)
    cli("probe", store.bank.location, *common, "--label", "expression", "--protocol", "ridge", "--out", tmp_path / "r")
    for ours, theirs in oracles.her2st_scores(store.refresh(), "st", "mean_rgb", folder, tmp_path / "r"):
        assert ours == pytest.approx(theirs, abs=1e-3)


def test_saved_predictions_give_the_metrics_of_the_stated_positive_class(store, tmp_path):
    for n in range(20):
        store.add(cohort="c", patient_id=f"P{n}", slide_id=f"S{n}", model="m", vectors=[[(n < 8) / 10, n / 1000]])
    labels = {"patient_id": [f"P{n}" for n in range(20)], "msi": ["MSI"] * 8 + ["MSS"] * 12}
    store.add_labels(pl.DataFrame(labels), cohort="c")
    assert probe(store, tmp_path / "run", cohort="c", label="msi", models="m", folds=2)["mean"].item() == 1
    saved = read_csv(tmp_path / "run" / "predictions.csv")
    assert (saved["p_MSI"] > saved["p_MSS"]).equals(saved["label"] == "MSI")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["positive"] == "MSI"


@pytest.mark.parametrize("layout", ["slide", "patient"])
def test_a_slide_encoder_is_compared_with_pooled_tiles_in_one_run(store, tmp_path, layout):
    with WriteBatch(store.bank) as batch:
        for n in range(8):
            slide, tiles = Slide("c", f"S{n}", f"P{n}"), [Embedding("tiles", [[n % 2, 0.0], [n % 2, n / 100]])]
            batch.add(Entry(slide, TilingRule("t"), tiles, xy=[[0, 0], [1, 0]]))
            slide = Slide("c", f"P{n}", f"P{n}") if layout == "patient" else slide
            batch.add(Entry(slide, TilingRule("t"), [Embedding("encoded", [[n % 2, n / 100]])], layout=layout))
    store.add_labels(pl.DataFrame({"patient_id": [f"P{n}" for n in range(8)], "odd": [0, 1] * 4}), cohort="c")
    summary = probe(store, tmp_path / "run", cohort="c", label="odd", models=["tiles", "encoded"], folds=2)
    assert summary["model", "mean"].rows() == [("tiles", 1), ("encoded", 1)]


def test_a_second_copy_of_patches_without_patients_is_never_on_the_other_side(store, tmp_path):
    write_patches(tmp_path / "set", [f"{kind}/{n}.png" for kind in "ab" for n in range(6)])
    for cohort in "ab":
        store.ingest_patches(tmp_path / "set", cohort=cohort, models="mean_rgb")
    options = {"label": "label", "models": "mean_rgb", "folds": 2}
    with pytest.raises(InputError, match="two sides"):
        probe(store, tmp_path / "run", cohort="a", test="b", **options)
    probe(store, tmp_path / "run", **options)
    assert read_csv(tmp_path / "run" / "predictions.csv").n_unique(["patch", "fold"]) == 12


@pytest.mark.parametrize("label", ["of_tile", "of_patient"])
def test_classes_that_are_numbers_are_named_and_ordered_by_value(store, tmp_path, label):
    names = ["01", "2.50", "10"] * 3
    with store.batch():
        for number, name in enumerate(names):
            ids = {"cohort": "c", "patient_id": f"{number}", "slide_id": f"{number}"}
            store.add(**ids, model="m", vectors=[[float(name), number / 99]], tile_labels={"of_tile": [name]})
    store.add_labels(pl.DataFrame({"patient_id": list("012345678"), "of_patient": names}), cohort="c")
    store.probe(cohort="c", label=label, models="m", folds=3, seeds=1, out=tmp_path / "run")
    rows = read_csv(tmp_path / "run" / "predictions.csv").sort("patient_id")
    assert rows.columns[-3:] == ["p_1", "p_2.5", "p_10"] and rows["label"].to_list() == ["1", "2.5", "10"] * 3
