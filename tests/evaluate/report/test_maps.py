import html
import re
import shutil

import numpy as np
import polars as pl
import pytest

import tilebank
from tests.ingest.service.tools import ingest
from tests.ingest.slides import glass, save
from tilebank.demo.synthetic import draw_tissue
from tilebank.evaluate.heatmaps import heatmap

# Dense tissue is the sign. Of the slides of `both`, the first by name lacks it.
SLIDES = {f"s{n:02}": (f"p{n:02}", n % 2 == 1) for n in range(12)}
SLIDES |= {"a": ("both", False), "b": ("both", True), "c": ("both", True)}
LABELS = {patient: "dense" if dense else "loose" for patient, dense in SLIDES.values()}
LABELS |= {"both": "loose", "p00": "dense"}


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    """A store of slides whose last column of tiles is glass, and a run with its report."""
    folder = tmp_path_factory.mktemp("mapped")
    for seed, (name, (_, dense)) in enumerate(SLIDES.items()):
        image = glass(512, 256, seed)
        image[:, :384] = draw_tissue(384, 256, 2, seed, nuclei=1500, margin=0) // (1 + dense)
        save(folder / "in" / f"{name}.tif", image, 2)
    patients = {"slide_id": list(SLIDES), "patient_id": [patient for patient, _ in SLIDES.values()]}
    pl.DataFrame(patients).write_csv(folder / "slides.csv")
    store = tilebank.open(folder / "s.bank", create=True)
    ingest(store, folder / "in", slide_table=folder / "slides.csv", background="none", tile_px=128)
    store.add_labels(pl.DataFrame({"patient_id": list(LABELS), "kind": list(LABELS.values())}), cohort="c")
    quick = {"aggregator": "mean", "folds": 2, "epochs": 25, "learning_rate": 0.05}
    run = store.train(cohort="c", label="kind", model="mean_rgb", out=folder / "run", **quick)
    return store, run, cases(tilebank.report(run.path))


def cases(page):
    """Each case's part of the page, by its patient."""
    parts = html.unescape(re.sub(r'src="data:[^"]*"', "", page.read_text())).split("<h3>")[1:]
    return {re.search(r"patient (\w+)", part)[1]: part for part in parts}


def test_every_slide_of_each_error_is_shown_for_the_called_class_with_the_patients_score(mapped):
    _, run, shown = mapped
    rows = run.predictions()
    wrong = rows.filter((pl.col("p_dense") > 0.5) != (pl.col("label") == "dense"))
    assert set(wrong["patient_id"]) == {"both", "p00"} < shown.keys()
    assert "".join(re.findall(r"<h4>Slide (.) \(\d of 3\)", shown["both"])) in ("bca", "cba")
    score = rows.filter(patient_id="both")["p_dense"].item()
    assert f"Called dense, wrongly. The patient's probability of dense is {score:.2f}" in shown["both"]
    assert "evidence for dense" in shown["both"] and "evidence for loose" in shown["p00"]
    assert len(list(run.path.glob("report/figures/heatmap-*.jpeg"))) == 5


def test_top_tiles_follow_the_map_and_pass_over_glass(mapped, tmp_path):
    store, run, shown = mapped
    store.heatmap(run, slide="s00", out=tmp_path)
    tiles = pl.read_csv(tmp_path / "s00.run.csv").sort("evidence_loose", descending=True)
    tissue = tiles.filter(pl.col("x") < 768)
    assert tiles["x"][0] == 768 and "2 tiles with little but glass" in shown["p00"]
    listed = re.findall(r"<figcaption>\d: ([-+.\d]+)", shown["p00"])
    assert listed == [f"{value:+.2f}" for value in tissue["evidence_loose"]]

    snapshot = store.bank.snapshot
    slide = heatmap.find_slide(snapshot, "s00", None)
    [each] = heatmap.slide_maps(snapshot, run, slide)
    with heatmap.reopened(snapshot, slide) as reader:
        panel, [strip] = each.with_top_tiles(each.subjects.index("loose"), reader, 3)
        assert panel.xy[panel.marked].tolist() == tissue["x", "y"][:3].to_numpy().tolist()
        np.testing.assert_array_equal(strip.tiles[0][0], reader.tile(*tissue["x", "y"].row(0), 256, 448))


def test_forget_finds_every_picture_of_a_patient(mapped, cli, tmp_path):
    store, run, _ = mapped
    copy = shutil.copytree(store.bank.location, tmp_path / "copy")
    said = cli("forget", copy, "--cohort", "c", "--patient", "both", "--runs", run.path, "--yes")
    pictures = re.findall(r"heatmap-[\w-]+\.jpeg", said.output)
    assert len(pictures) == 3 and "report.html" in said.output


def test_without_the_files_the_maps_lie_on_the_stored_previews(mapped, request, tmp_path):
    _, run, _ = mapped
    moved = (run.path.parent / "in").rename(tmp_path / "moved")
    request.addfinalizer(lambda: moved.rename(run.path.parent / "in"))
    shown = cases(tilebank.report(run.path))["both"]
    assert shown.count("<figcaption>Its preview") == 3 and shown.count("<img ") == 6


def test_the_command_gives_the_patients_score_beside_the_slides(mapped):
    store, run, _ = mapped
    snapshot, score = store.bank.snapshot, run.predictions().filter(patient_id="both")["p_dense"].item()
    [several], [single] = (
        heatmap.slide_maps(snapshot, run, heatmap.find_slide(snapshot, s, None)) for s in ("a", "s00")
    )
    assert several.evidence(0).title.endswith(f"From the patient's 3 slides: {score:.2f}")
    assert "patient" not in single.evidence(0).title


def test_a_number_has_maps_of_its_extremes(mapped, tmp_path):
    store, _, _ = mapped
    store.add_labels(pl.DataFrame({"patient_id": list(LABELS), "mass": np.arange(len(LABELS)) / 4}), cohort="c")
    quick = {"aggregator": "mean", "folds": 2, "epochs": 1, "task": "regression"}
    run = store.train(cohort="c", label="mass", model="mean_rgb", out=tmp_path, **quick)
    patient, value = run.predictions().sort("prediction")["patient_id", "prediction"].row(-1)
    shown = cases(tilebank.report(run.path))[patient]
    assert "highest prediction" in shown and f"The patient's prediction is {value:.4g}" in shown and "<img " in shown
