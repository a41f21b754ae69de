"""A run, a probe and a study that format 1's first release wrote. They must open whole in every later one."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import tilebank


@pytest.fixture
def store(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format1.tar.gz"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return tilebank.open("s.bank")


@pytest.fixture(params=["without AVX-512", "with AVX-512"])
def processor(request, store):
    """The release computed a probe's strengths. These are the digit and the name that it wrote with AVX-512."""
    if request.param == "with AVX-512":
        cell = Path("study/runs/t/m/logistic-e1a0b4b88bc3").rename("study/runs/t/m/logistic-6c80ad8eaab7")
        (cell / "finished-e1a0b4b88bc3").rename(cell / "finished-6c80ad8eaab7")
        for record in Path().rglob("run.json"):
            text = record.read_text().replace("1389.4954943731361", "1389.495494373136")
            record.write_text(text.replace("e1a0b4b88bc3", "6c80ad8eaab7"))


def test_a_run_of_format_1_predicts_as_it_did(store):
    store.predict("run", cohort="a", out="again.csv")
    assert_frame_equal(pl.read_csv("again.csv"), pl.read_csv("predicted.csv"), abs_tol=1e-5)


def test_a_probe_of_format_1_is_reported_and_repeats(store, processor):
    before = pl.read_csv("probe/predictions.csv")
    assert "logistic" in tilebank.report("probe").read_text()
    store.probe(cohort="a", label="y", models="m", folds=2, seeds=1, out="probe")
    assert_frame_equal(pl.read_csv("probe/predictions.csv"), before, abs_tol=1e-4)


def test_a_link_in_a_run_folder_is_replaced_and_its_target_left_alone(store):
    Path("mine.txt").write_text("mine")
    Path("probe/report.html").symlink_to(Path("mine.txt").absolute())
    assert not tilebank.report("probe").is_symlink() and Path("mine.txt").read_text() == "mine"


def test_a_study_of_format_1_resumes_with_nothing_left_to_run(store, processor):
    def runs():
        return {path: path.stat().st_mtime_ns for path in Path("study/runs").rglob("*") if path.is_file()}

    before = runs()
    store.benchmark("study.toml", out="study", workers=1)
    assert runs() == before and Path("study/report.html").exists()
