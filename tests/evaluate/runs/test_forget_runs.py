"""`forget --runs` lists the run folders that used a patient."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import tilebank
from tilebank.errors import InputError

QUICK = {"label": "kind", "model": "m", "aggregator": "mean", "epochs": 1, "folds": 2}
PROBE = {"label": "kind", "models": "m", "folds": 2, "seeds": 1}


def fill(store, cohorts):
    """Each cohort has the patients P1 to P12. Only `home` has the slides H1 to H12, and H1.2 is P2's."""
    random = np.random.default_rng(0)
    for cohort in cohorts:
        slides = [(f"P{n}", f"{cohort[0].upper()}{n}") for n in range(1, 13)] + [("P2", f"{cohort[0].upper()}1.2")]
        with store.batch():
            for patient, slide in slides:
                tiles = {"vectors": random.standard_normal((2, 2)), "xy": [(0, 0), (256, 0)], "tile_um": 256}
                store.add(cohort=cohort, patient_id=patient, slide_id=slide, model="m", recipe={"weights": 1}, **tiles)
        labels = {"patient_id": [f"P{n}" for n in range(1, 13)], "kind": ["a", "b"] * 6}
        store.add_labels(pl.DataFrame(labels), cohort=cohort)
    return store


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    store, runs = fill(tilebank.open(folder / "s.bank", create=True), ["home", "away"]), folder / "runs"
    store.train(cohort="home", **QUICK, out=runs / "trained")
    store.train(cohort="home", where="patient_id != 'P1'", **QUICK, out=runs / "without")
    store.train(cohort="away", test="home", **QUICK, out=runs / "deep/tested")
    store.probe(cohort="home", **PROBE, out=runs / "probe")
    store.probe(cohort="away", **PROBE, out=runs / "namesake")
    run = store.train(cohort="away", **QUICK, out=runs / "applied")
    store.predict(run, cohort="home", out=run.path / "home.txt")
    store.predict(run, cohort="home", where="patient_id = 'P10'", out=run.path / "ten.csv")
    for slide in "H1", "H1.2":
        store.heatmap(run, slide=slide, out=run.path / "maps")
    fill(tilebank.open(folder / "other.bank", create=True), ["home"]).train(
        cohort="home", **QUICK, out=runs / "foreign"
    )
    return folder


@pytest.fixture
def own(lab, tmp_path):
    return tilebank.open(shutil.copytree(lab / "s.bank", tmp_path / "s.bank"))


def listed(receipt, folder):
    return {run.path.relative_to(folder).as_posix(): (run.kind, run.use, run.files) for run in receipt.runs}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_plan_the_receipt_and_a_later_call_list_the_same_runs(lab, own):
    runs, plans, before = lab / "runs", [], contents(lab / "runs")
    expected = {
        "applied": (
            "train",
            "only scored",
            ["home.txt", "maps/H1.applied.csv", "maps/H1.applied.geojson", "maps/H1.png"],
        ),
        "deep/tested": ("train", "only scored", ["predictions.csv"]),
        "probe": ("probe", "trained on", ["folds.csv", "predictions.csv", "slides.csv"]),
        "trained": ("train", "trained on", ["predictions.csv", "slides.csv", "splits.csv"]),
        "without": ("train", "only named", ["left_out.csv", "run.json"]),
    }
    first = own.forget(cohort="home", patient="P1", runs=runs, confirm=lambda plan: not plans.append(plan))
    again = own.forget(cohort="home", patient="P1", runs=[runs / "deep", runs])
    assert listed(plans[0], runs) == listed(first, runs) == listed(again, runs) == expected
    assert first.done and not plans[0].done and not first.unread and contents(runs) == before
    assert f"- {runs / 'probe'} (probe, trained on): folds.csv, predictions.csv" in str(first)


def test_a_run_is_found_by_a_slide_that_it_used_under_another_patient(lab, own):
    own.reassign(cohort="home", patients={"H3": "new"})
    found = listed(own.forget(cohort="home", patient="new", runs=lab / "runs"), lab / "runs")
    assert found["probe"][1] == found["trained"][1] == "trained on" and "namesake" not in found
    again = listed(own.forget(cohort="home", patient="new", runs=lab / "runs"), lab / "runs")
    assert again["trained"] == found["trained"]


def test_a_barcode_is_found_in_the_runs_of_every_cohort(own, tmp_path):
    own.reassign(cohort="home", patients={"H1": "TCGA-AA-0001"})
    own.reassign(cohort="away", patients={"A1": "tcga-aa-0001", "A3": "TCGA-AA-0003"})
    own.add_labels(pl.DataFrame({"patient_id": ["tcga-aa-0001", "TCGA-AA-0003"], "kind": ["a", "a"]}), cohort="away")
    run = own.train(cohort="away", **QUICK, out=tmp_path / "runs/frozen")
    for slide in "A1", "A3":
        own.heatmap(run, slide=slide, out=run.path, top=0)
    [found] = own.forget(cohort="home", patient="TCGA-AA-0001", runs=tmp_path / "runs").runs
    assert found.files == [
        "A1.frozen.csv",
        "A1.frozen.geojson",
        "A1.png",
        "predictions.csv",
        "slides.csv",
        "splits.csv",
    ]
    assert own.forget(cohort="home", patient="TCGA-AA-0001", runs=tmp_path / "runs").runs == [found]


def test_a_person_is_found_where_another_cohort_ran_under_their_earlier_id(lab, own):
    own.reassign(cohort="home", patients={"H1": "TCGA-AA-0001"})
    own.reassign(cohort="away", patients={"A3": "TCGA-AA-0001"})
    receipt = own.forget(cohort="home", patient=["TCGA-AA-0001", "P5"], runs=lab / "runs")
    found = listed(receipt, lab / "runs")
    assert found["namesake"] == ("probe", "trained on", ["folds.csv", "predictions.csv", "slides.csv"])
    assert found["applied"][1] == found["deep/tested"][1] == "trained on" and "foreign" not in found


def test_damaged_runs_are_named_and_stop_no_erasure(lab, own, tmp_path):
    cut, lost = (shutil.copytree(lab / "runs/trained", tmp_path / "runs" / name) for name in ("cut", "lost"))
    (cut / "splits.csv").write_text("cohort,patient_id,fold,part\n")
    (lost / "run.json").write_text("{")
    (tmp_path / "runs/run.json").write_text('["another program\'s"]')
    receipt = own.forget(cohort="home", patient="P1", runs=tmp_path / "runs")
    assert receipt.done and receipt.unread == [cut / "splits.csv", lost / "run.json"]
    assert [(run.path, run.certain) for run in receipt.runs] == [(cut, True), (lost, False)]


def test_a_missing_folder_is_refused_before_anything_is_erased(lab, own):
    version = own.version
    with pytest.raises(InputError, match="typo is no folder"):
        own.forget(cohort="home", patient="P1", runs=[lab / "runs", lab / "typo"])
    assert own.refresh().version == version


def test_released_folders_and_their_reports_are_listed_without_torch(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format1.tar.gz"), tmp_path)
    tilebank.report(tmp_path / "study", store=tmp_path / "s.bank")
    patient = pl.read_csv(tmp_path / "study/report/tables/cases.csv")["patient_id"][0]
    script = (
        "import sys, tilebank.cli\ntry: tilebank.cli.main()\nfinally: assert not {'torch', 'sklearn'} & {*sys.modules}"
    )
    options = ["s.bank", "--cohort", "a", "--patient", patient, "--yes", "--runs", "run", "--runs", "."]
    done = subprocess.run(
        [sys.executable, "-c", script, "forget", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    lines = [line[2:].split(" ", 1) for line in done.stdout.splitlines() if line.startswith("- ")]
    named = {Path(folder, name) for folder, rest in lines for name in rest.partition(": ")[2].split(", ")}
    outside = {path for path in contents(tmp_path) if path.parent == tmp_path or "s.bank" in path.parts}
    holding = {path for path, content in contents(tmp_path).items() if patient.encode() in content} - outside
    holding = {path.relative_to(tmp_path) for path in holding if path.suffix in (".csv", ".html")}
    assert {path for path in named if path.suffix != ".jpeg"} == holding and Path("study/report.html") in named
    assert Path("study/report/figures/heatmap-01-t-most_confident.jpeg") in named
    assert len(lines) == 5 and all("trained on" in rest for _, rest in lines)
