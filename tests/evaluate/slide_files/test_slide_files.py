"""`predict RUN SLIDE...` against `ingest` and `predict` on a store."""

import io
import tempfile

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import tilebank
from tests.evaluate.stores import add_cohort
from tests.ingest.service.tools import make_slides
from tests.ingest.slides import make_blank
from tests.models.makers import small, stub
from tilebank.errors import EncoderError, InputError
from tilebank.evaluate.slide_files.encoders import RunEncoders
from tilebank.evaluate.slide_files.ingesting import ingests
from tilebank.ingest.tiling import Tiling

TILES = {"tile_um": 128, "tile_px": 32}
TINY = {"cohort": "c", "label": "kind", "aggregator": "mean", "epochs": 1, "folds": 2}
WIDE = stub(lambda images: images.std((2, 3)), "wide", input_px=256)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Eight slides to learn from, and `new/`, which holds a copy of one of them and two others."""
    folder = tmp_path_factory.mktemp("files")
    make_slides(folder, [f"old/{n}" for n in range(8)] + ["new/a", "new/b"], mpp=2.0, tiles=(2, 1))
    (folder / "new/copy.tif").write_bytes((folder / "old/3.tif").read_bytes())
    return folder


def trained(store, folder, steps, **options):
    """A run, and what it gives the new slides through the store."""
    for each in steps:
        store.ingest(folder, cohort="c", **each)
    store.add_labels(pl.DataFrame({"patient_id": [*"01234567"], "kind": [*"uv" * 4]}), cohort="c")
    run = store.train(**TINY, **options, out=f"{store.bank.folder.root}-run")
    return run, store.predict(run, cohort="c", where="patient_id > '9'").drop("cohort", "label", strict=False)


def test_the_command_scores_as_a_store_would_and_names_what_it_cannot(store, folder, cli, tmp_path, monkeypatch):
    ingest = {"models": ["colour=mean_rgb"], **TILES, "overlap": 0.5}
    run, expected = trained(store, folder, [ingest], model="colour", where="x > 0 and sharpness > 0")
    assert expected.select("patient_id", "folds").rows() == [("a", 2), ("b", 2), ("copy", 1)]
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    cli("predict", run.path, folder / "new", "--out", tmp_path / "p.csv")
    assert_frame_equal(pl.read_csv(tmp_path / "p.csv").drop("slide_id"), expected)

    (tmp_path / "torn.svs").write_bytes(b"II*\0")
    blank = make_blank(tmp_path / "blank.tif", size=200)
    result = cli("predict", run.path, folder / "new/a.tif", blank, tmp_path / "torn.svs", status=1)
    assert "2 slides of 3 cannot be scored: blank, torn. The first: No tile holds tissue" in result.stderr
    assert_frame_equal(pl.read_csv(io.StringIO(result.stdout)).drop("slide_id"), expected.head(1))
    assert "cannot be scored: blank" in cli("predict", run.path, blank, status=1).stderr
    assert not any(scratch.iterdir())
    assert "with --cohort" in cli("predict", run.path, store.bank.folder.root, status=2).stderr


def test_twins_and_chosen_tiles_with_an_encoder_that_only_the_user_can_name(store, folder):
    chosen = {"models": "dear=mean_rgb", "tiling": "256um-224px", "where": "x > 0"}
    run, expected = trained(store, folder, [{"models": ["mean_rgb", WIDE]}, chosen], model="wide+dear")
    with pytest.raises(EncoderError, match=r"No encoder at hand made the run's wide vectors.*--encoder"):
        tilebank.predict(run, folder / "new")
    assert_frame_equal(tilebank.predict(run, folder / "new", encoders=WIDE).drop("slide_id"), expected)


def test_a_slide_encoder_on_mean_tokens_of_local_weights(store, folder, tmp_path):
    vit = small("dino_vits16", tmp_path, depth=1)[0]
    ingest = {
        "models": [vit, "both=mean_pool:dino_vits16+dino_vits16_mean"],
        "mean_token": True,
    }
    run, expected = trained(store, folder, [ingest], model="both")
    given = tilebank.predict(run, folder / "new", encoders=vit)
    assert_frame_equal(given.drop("slide_id", "unfamiliarity"), expected.drop("unfamiliarity"), abs_tol=2e-3)
    (tmp_path / "other").mkdir()
    with pytest.raises(EncoderError, match=r"has another recipe \(weights"):
        tilebank.predict(run, folder / "new", encoders=small("dino_vits16", tmp_path / "other", seed=1, depth=1)[0])


def test_runs_that_a_file_cannot_serve(store, folder, tmp_path):
    add_cohort(store, "c", [0, 1] * 4, kind=[*"uv" * 4])
    with pytest.raises(EncoderError, match="m vectors were imported or added"):
        tilebank.predict(store.train(**TINY, model="m", out=tmp_path / "added"), folder / "new")
    run = store.train(**TINY, model="m", where="x > 0 or kind = 'u'", out=tmp_path / "labelled")
    with pytest.raises(InputError, match="kind = 'u', which a slide's file does not tell"):
        tilebank.predict(run, folder / "new")


@pytest.mark.parametrize(
    ("name", "rule", "message"),
    [
        ("256um-224px-in-region", Tiling(outlines="region").rule, "lie within outlines"),
        ("stamp-256um-224px", {"tile_um": 256}, "did not cut the run's tiles"),
    ],
)
def test_tiles_that_cannot_be_cut_again(name, rule, message):
    with pytest.raises(InputError, match=message):
        ingests(["m"], {"name": name, "rule": rule}, RunEncoders([]))
