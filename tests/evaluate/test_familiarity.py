"""The warning for slides that are unlike those that a run learned from."""

import io
import tarfile

import numpy as np
import pytest
import torch

from tests.evaluate.stores import QUICK, RECIPE, add_cohort
from tilebank.evaluate.familiarity import FILE, TrainingTiles, folded
from tilebank.evaluate.runs import folders


def test_predict_names_the_slide_that_is_unlike_the_training_slides(store, tmp_path, caplog):
    add_cohort(store, "c", [0, 1] * 10, kind=[*"uv" * 10])
    add_cohort(store, "new", [0, 1, 0], kind=[*"uvu"])
    vectors = store.cohort("new").bags("m")[0].vectors * 3
    ids = {"cohort": "new", "patient_id": "000", "slide_id": "skin", "model": "m"}
    store.add(**ids, vectors=vectors, xy=np.arange(24).reshape(12, 2) * 256, tile_um=256, recipe=RECIPE)
    options = {"cohort": "c", "label": "kind", "model": "m", "folds": 2, "out": tmp_path / "run"} | QUICK
    run = store.train(**options)
    assert (store.predict(run, cohort="new")["unfamiliarity"] > 1).to_list() == [True, False, False]
    assert "1 slide of 4 lie far from everything that the run was trained on" in caplog.text
    assert ": skin (" in caplog.text

    description = run.read(FILE)
    del run.hashes[FILE]  # as an older run
    folders.write_record(run.path, run.record)
    caplog.clear()
    assert "unfamiliarity" not in store.predict(run.path, cohort="new").columns
    assert "was not checked" in caplog.text and "On 3 labelled patients" in caplog.text
    assert store.train(**options).read(FILE) == description and "Fold 0" not in caplog.text


@pytest.mark.parametrize("patients", [8, 60])
def test_few_new_slides_of_the_same_cohort_pass_the_limit(patients):
    random = np.random.default_rng(patients)
    scales, passed = np.geomspace(1, 0.05, 24), []

    def slides(number):
        return [(random.normal(size=24) + random.normal(size=(16, 24))) * scales for _ in range(number)]

    for _ in range(10):
        tiles = TrainingTiles.of(slides(patients), np.arange(patients))
        passed += [tiles.distance(slide) > 1 for slide in slides(50)]
    assert np.mean(passed) < 0.05
    assert TrainingTiles.of(slides(20), np.arange(20) % 4) is None


def test_folding_keeps_distances():
    vectors = np.abs(np.random.default_rng(0).normal(size=(20, 1000))).astype(np.float16)
    ratios = np.linalg.norm(np.diff(folded(vectors), axis=0), axis=1) / np.linalg.norm(np.diff(vectors, axis=0), axis=1)
    assert ratios.min() > 0.8 and ratios.max() < 1.2


def test_real_lung_slides_are_unlike_breast_slides(data):
    def slides(organ, most):
        with tarfile.open(data / "tcga" / f"{organ}_vectors.tar.gz") as archive:
            files = (member for member in archive if member.name.endswith(".pt"))
            for member, _ in zip(files, range(most), strict=False):
                vectors = torch.load(io.BytesIO(archive.extractfile(member).read()), weights_only=True).numpy()
                yield member.name.rpartition("/")[2][:12], folded(vectors)

    patients, breast = zip(*slides("brca", 300), strict=True)
    is_known = np.unique(patients, return_inverse=True)[1] % 2 == 0
    tiles = TrainingTiles.of([breast[at] for at in np.flatnonzero(is_known)], np.array(patients)[is_known])
    assert np.mean([tiles.distance(breast[at]) > 1 for at in np.flatnonzero(~is_known)]) < 0.05
    assert np.mean([tiles.distance(vectors) > 1 for _, vectors in slides("lung", 100)]) > 0.35
