import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image

import tilebank
from benchmarks.stamp_loop import plain_twin
from tests.evaluate.bags import DIM, narrow, planted
from tests.evaluate.stores import RECIPE, add_cohort
from tests.ingest.readers.drawn_formats import write_leica
from tests.ingest.slides import glass
from tilebank.demo.synthetic import write_slide
from tilebank.errors import InputError, QueryError, SlideError
from tilebank.evaluate.heatmaps import heatmap
from tilebank.evaluate.heatmaps.drawing import Panel, raster
from tilebank.evaluate.heatmaps.ground import Ground
from tilebank.evaluate.heatmaps.heatmap import find_slide, frame_without_file
from tilebank.evaluate.heatmaps.saliency import explain
from tilebank.models.aggregators import Aggregator

WIDTH, HEIGHT, MPP = 9001, 4099, 0.263
SPOT = np.array([2130.0, 840.0])  # µm, near the far corner


def grid(tile_um, step):
    x, y = np.meshgrid(*(np.arange(0, pixels * MPP - tile_um, step) for pixels in (WIDTH, HEIGHT)))
    return np.c_[x.ravel(), y.ravel()]


def on_spot(xy, tile_um):
    return ((xy <= SPOT) & (xy + tile_um > SPOT)).all(1)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    image = np.full((HEIGHT, WIDTH, 3), (165, 110, 175), np.uint8)
    image[:, np.arange(WIDTH) % 64 < 32] = 200, 140, 190
    x, y = (SPOT / MPP).astype(int)
    image[y - 30 : y + 30, x - 30 : x + 30] = 0, 160, 0
    path = tmp_path_factory.mktemp("scan") / "scan.tif"
    write_slide(path, image, MPP)
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maps")
    store = tilebank.open(folder / "study.bank", create=True)
    parts = ["train"] * 16 + ["test"] * 8
    add_cohort(store, "a", [6, 0] * 12, spot=["yes", "no"] * 12, size=[6.5, 0] * 12, part=parts)

    def train(name, **options):
        defaults = {"cohort": "a", "label": "spot", "model": "m", "folds": 2, "aggregator": "abmil", "epochs": 6}
        return store.train(**defaults | options, out=folder / name)

    return store, train


@pytest.mark.parametrize("tile_um, step, aggregator", [(112, 112, "abmil"), (256, 128, "transformer")])
def test_the_hot_area_and_top_tiles_cover_a_planted_spot(store, scan, tmp_path, tile_um, step, aggregator):
    random, xy = np.random.default_rng(0), grid(tile_um, step)
    hot = on_spot(xy, tile_um)
    with store.batch():
        for number in range(16):
            vectors = planted(random, 0, len(xy))
            vectors[hot if number == 1 else random.random(len(xy)) < 0.1, :8] += 6 * (number % 2)
            names = {"cohort": "a", "patient_id": f"p{number}", "slide_id": f"s{number}", "model": "m"}
            store.add(**names, vectors=vectors, xy=xy, tile_um=tile_um)
    store.add_labels(pl.DataFrame({"patient_id": [f"p{n}" for n in range(16)], "spot": [0, 1] * 8}), cohort="a")
    options = {"folds": 2, "aggregator": aggregator, "epochs": 4, "bag_size": 40}
    run = store.train(cohort="a", label="spot", model="m", out=tmp_path / "run", **options)

    slide = heatmap.find_slide(store.bank.snapshot, "s1", None)
    with heatmap.reopened(store.bank.snapshot, slide, scan) as reader:
        positive = heatmap.sheet(
            store.bank.snapshot, slide, heatmap.slide_maps(store.bank.snapshot, run, slide), reader, top=1
        )
    box = positive.ground.box
    picture, pixel = raster(positive.panels[0], positive.ground), (box[2] - box[0]) / positive.ground.size[0]
    rows, columns = np.nonzero(picture > np.nanmax(picture) / 6)
    edges = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) * pixel + box[:2] * 2
    assert (edges[:2] < SPOT).all() and (edges[2:] > SPOT).all()
    # Of overlapping tiles, those that matter less may fall below the threshold.
    np.testing.assert_allclose(edges, [*xy[hot].min(0), *xy[hot].max(0) + tile_um], atol=pixel + tile_um - step)
    [(image, _)] = positive.strips[0].tiles
    assert (image[..., 0] < 60).any()


def test_a_negative_slide_is_not_stretched_to_look_positive(study):
    snapshot, run = study[0].bank.snapshot, study[1]("long", epochs=24)
    slides = (heatmap.find_slide(snapshot, name, None) for name in ("a-000", "a-001"))
    positive, negative = (
        heatmap.sheet(snapshot, slide, heatmap.slide_maps(snapshot, run, slide)).panels for slide in slides
    )
    assert positive[0].values.max() > 0.9 and negative[0].values.max() < 0.2 and negative[0].values.min() < -0.5
    assert "spot is yes" in negative[0].scale.meaning and "not what it found" in negative[1].scale.meaning


def test_evidence_is_the_papers_gradient_map():
    torch.manual_seed(0)
    network = Aggregator(narrow().architecture, DIM, 3)
    vectors, plain = planted(np.random.default_rng(0), 2, 9), plain_twin(network).double()
    x = torch.tensor(vectors).double()
    jacobian = torch.autograd.functional.jacobian(lambda x: plain(x[None]).softmax(1)[0], x)
    g, s = (jacobian * x).mean(2).abs().T.numpy(), plain(x[:, None]).softmax(1).detach().numpy()

    evidence = explain(network, vectors, torch.device("cpu")).evidence
    for c in range(3):
        others = np.delete(g, c, 1).max(1)
        a = np.where(s.argmax(1) == c, g[:, c] / g.max(), others / others.max())
        np.testing.assert_allclose(evidence[:, c], (s[:, c] - np.delete(s, c, 1).max(1)) * a / a.max(), atol=1e-4)


def test_overlapping_tiles_are_averaged():
    panel = Panel("", np.array([[0.0, 0], [100, 0]]), 200, np.array([1.0, 0]), None)
    ground = Ground((0, 0, 400, 200), Image.new("RGB", (1200, 600)), "")
    np.testing.assert_array_equal(raster(panel, ground)[0, 150::300], [1, 0.5, 0, np.nan])


def test_several_runs_are_mapped_without_the_slide_by_folds_that_never_saw_it(study, cli, tmp_path):
    store, train = study
    runs = train("classes"), train("numbers", label="size", task="regression", aggregator="mean")
    result = cli("heatmap", *(run.path for run in runs), store.bank.location, "--slide", "a-004", "--out", tmp_path)

    files = pl.read_csv(result.stdout.encode())
    for run in runs:
        tested = run.splits.filter(patient_id="004", part="test")["fold"][0]
        assert set(files.filter(run=run.path.name)["folds"]) == {tested}
    assert Image.open(tmp_path / "a-004.png").width > 2000
    table = pl.read_csv(tmp_path / "a-004.classes.csv")
    assert table.columns == ["x", "y", "evidence_no", "evidence_yes", "p_no", "p_yes", "attention"]
    assert set(table["evidence_yes"].arg_sort()[-3:]) == {9, 10, 11} and table["attention"].mean() == pytest.approx(1)
    assert pl.read_csv(tmp_path / "a-004.numbers.csv")["evidence_prediction"].arg_max() >= 9


def test_geojson_is_in_pixels_and_any_id_stays_in_the_folder(study, scan, tmp_path):
    store, train = study
    name, vectors = "../o'clock $\\x$ 病理", planted(np.random.default_rng(0), 0, 1)
    place = {"xy": [[512, 256]], "tile_um": 256, "recipe": RECIPE}
    store.add(cohort="new", patient_id="p", slide_id=name, model="m", vectors=vectors, **place)
    files = store.heatmap(train("classes"), slide=name, out=tmp_path / "maps", slide_file=scan, top=2)

    assert sorted(files["file"]) == sorted(map(str, (tmp_path / "maps").iterdir())) and files["folds"][1] == "0 1"
    [tile] = json.loads(next((tmp_path / "maps").glob("*.geojson")).read_text())["features"]
    corners = np.array(tile["geometry"]["coordinates"][0]) * MPP
    np.testing.assert_allclose(corners[[0, 2, 4]], [[512, 256], [768, 512], [512, 256]], atol=0.01)


def test_geojson_counts_from_the_corner_that_qupath_crops_to(study, tmp_path, caplog):
    store, train = study
    path = write_leica(tmp_path / "cropped.scn", glass(600, 600), 0.5, corner=(900, 400))
    place = {"xy": [[512, 256]], "tile_um": 256, "recipe": RECIPE}
    vectors = planted(np.random.default_rng(0), 0, 1)
    store.add(cohort="leica", patient_id="q", slide_id="cropped", model="m", vectors=vectors, **place)

    files = store.heatmap(train("classes"), slide="cropped", out=tmp_path, top=0, slide_file=path)
    [tile] = json.loads(Path(files["file"][-1]).read_text())["features"]
    assert tile["geometry"]["coordinates"][0][0] == [1024 - 900, 512 - 400] and "QuPath crops" not in caplog.text

    moved = replace(find_slide(store.bank.snapshot, "cropped", None), mpp=0.5, path="gone.scn")
    assert frame_without_file(replace(moved, path="gone.svs")).to_um([1024, 512]).tolist() == [512, 256]
    known = frame_without_file(replace(moved, details={"bounds_origin": [900, 400]}))
    assert known.to_um([124, 112]).tolist() == [512, 256] and "QuPath crops" not in caplog.text
    assert frame_without_file(moved).bounds_origin == (0, 0) and "QuPath crops" in caplog.text


def test_what_cannot_be_mapped_is_refused(study, tmp_path):
    store, train = study
    run = train("fixed", split="part", aggregator="mean", epochs=1)
    with pytest.raises(InputError, match="Every fold"):
        store.heatmap(run, slide="a-000", out=tmp_path)
    with pytest.raises(QueryError, match="no tiles of slide 'typo'"):
        store.heatmap(run, slide="typo", out=tmp_path)
    with pytest.raises(SlideError):
        store.heatmap(run, slide="a-020", out=tmp_path, slide_file=tmp_path / "missing.svs")
    assert not list(tmp_path.iterdir())
