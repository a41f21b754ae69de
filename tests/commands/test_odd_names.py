"""Ids, cohorts, labels and classes stay text in SQL, HTML, paths and spreadsheets."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import tilebank
from tests.evaluate.bags import planted
from tests.ingest.slides import make_slide
from tilebank.output.spreadsheets import unescape_formulas

SCRIPT = "<script>alert(1)</script>"
COHORT, LABEL, CLASSES = f"=o'c \"{SCRIPT}/../..", f"@{SCRIPT}'s/..", [f"=../{SCRIPT}", "-2+3|'$x^$\",{}"]
PATIENTS = ["=1+1", "../../up", "/root", SCRIPT, 'a"b,c', "x'; drop table slides; --", "..", "@病理 $_$ {0} 100%"]
SLIDES = [f"{patient}.1" for patient in PATIENTS]
FILE_NAMES = ["=case.1.a", "Müller 2 (HE)", "o'clock [3]", "<img src=x onerror=alert(1)>"]
QUICK = "--aggregator", "mean", "--epochs", 2, "--folds", 2


@pytest.fixture
def odd(tmp_path, monkeypatch, cli):
    """Runs commands two folders down, and afterwards looks at all that they wrote."""
    (work := tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(work)
    store, random = tilebank.open("s.bank", create=True), np.random.default_rng(0)
    with store.batch():
        for number, (patient, slide) in enumerate(zip(PATIENTS, SLIDES, strict=True)):
            place = {"xy": [(0, 256 * row) for row in range(6)], "tile_um": 256, "recipe": {SCRIPT: SCRIPT}}
            vectors = planted(random, number % 2 * 3, 6)
            store.add(cohort=COHORT, patient_id=patient, slide_id=slide, model="m", vectors=vectors, **place)
    pl.DataFrame({"patient": PATIENTS, LABEL: CLASSES * 4}).write_csv("t.txt")
    table(cli("labels", "s.bank", "t.txt", "--cohort", COHORT))
    yield store.refresh()
    assert [path for path in tmp_path.rglob("*") if not path.is_relative_to(work)] == [work.parent]
    for path in work.rglob("*"):
        if path.suffix in (".html", ".svg", ".md"):
            assert "<script>alert" not in path.read_text() and "<img src=x" not in path.read_text(), path
        elif path.suffix == ".csv":
            cells(path.read_text())


def cells(text):
    rows = list(csv.reader(io.StringIO(text)))
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "@", "-2+"))]
    return rows


def table(result):
    header, *rows = cells(result.stdout)
    return unescape_formulas(pl.DataFrame(rows, header, orient="row"))


def test_through_the_stores_commands(odd, cli):
    everyone = "sql", "s.bank", "select * from patients join slides using (cohort, patient_id)"
    stored = table(cli(*everyone))
    assert set(stored["slide_id"]) == set(SLIDES) and set(stored[stored.columns[2]]) == set(CLASSES)
    assert {row["patient_id"] for row in json.loads(cli(*everyone, "--format", "json").stdout)} == set(PATIENTS)
    assert set(table(cli("derive", "s.bank", "copy", stored.columns[2], "--cohort", COHORT))["copy"]) == set(CLASSES)
    assert set(table(cli("diff", "s.bank", 0, 2))["id"]) >= {*PATIENTS, *SLIDES}
    assert COHORT in table(cli("log", "s.bank"))["command"][1] and COHORT in cli("status", "s.bank").stdout
    search = "--model", "m", "--slide", SLIDES[5], "--cohort", COHORT, "-k", 42, "--sheet", "near.png"
    assert set(table(cli("similar", "s.bank", *search))["patient_id"]) == set(PATIENTS) - {PATIENTS[5]}
    shared = cli("share", "s.bank", "shared", "--cohort", COHORT, "--label", LABEL, "--list-ids")
    assert set(table(shared)["slide_id"]) == set(SLIDES)
    cli("pull", "pulled", "shared")
    assert table(cli("sql", "pulled", everyone[2])).equals(stored)
    cli("reassign", "s.bank", "--cohort", COHORT, "--slide", SLIDES[0], "--slide", SLIDES[1], "--patient", PATIENTS[5])
    cli("remove", "s.bank", "--cohort", COHORT, "--slide", SLIDES[2])
    cli("forget", "s.bank", "--cohort", COHORT, "--patient", PATIENTS[5], "--yes")
    assert set(odd.refresh().table().to_arrow()["slide_id"].to_pylist()) == {*SLIDES[3:5], *SLIDES[6:]}


@pytest.mark.parametrize("format", ["stamp", "trident", "clam", "parquet"])
def test_through_export_and_import(odd, cli, format):
    cli("export", "s.bank", "out", "--model", "m", "--format", format, "--mpp", 0.5)
    slides = next(Path("out").glob("slide*"))
    back = table(cli("import", "back", "out", "--cohort", COHORT, "--model", "m", "--slide-table", slides))
    assert dict(back.select("slide_id", "patient_id").rows()) == dict(zip(SLIDES, PATIENTS, strict=True))


def test_through_training_and_its_report(odd, cli):
    chosen = "--cohort", COHORT, "--label", LABEL, "--model", "m"
    table(cli("train", "s.bank", *chosen, *QUICK, "--positive", CLASSES[0], "--out", "run"))
    scores = table(cli("predict", "run", "s.bank", "--cohort", COHORT))
    assert set(scores["patient_id"]) == set(PATIENTS) and {f"p_{name}" for name in CLASSES} < set(scores.columns)
    table(cli("heatmap", "run", "s.bank", "--slide", SLIDES[1], "--out", "maps"))
    table(cli("heatmap", "run", "s.bank", "--slide", SLIDES[7], "--out", "maps"))
    table(cli("probe", "s.bank", *chosen, "--folds", 2, "--seeds", 1, "--out", "probe"))
    task = {"name": f"../{SCRIPT}", "cohort": COHORT, "label": LABEL, "positive": CLASSES[1]}
    Path("study.toml").write_text(
        f'title = "{SCRIPT}"\nmodels = ["m"]\naggregators = ["mean"]\nfewest_cases = 2\n'
        "folds = 2\ntrain = { epochs = 2 }\n[[task]]\n"
        + "".join(f"{name} = {json.dumps(value)}\n" for name, value in task.items())
    )
    assert table(cli("benchmark", "s.bank", "study.toml", "--workers", 1, "--out", "study"))["task"][0] == task["name"]
    assert "&lt;script&gt;" in Path("study/report.html").read_text()


def test_from_slide_files_to_the_preview(odd, cli):
    for seed, name in enumerate(FILE_NAMES):
        make_slide(f"病理/{name}.tif", seed=seed, tiles=(1, 1))
    ingested = cli("ingest", "s.bank", "病理", "--cohort", COHORT, "--model", "mean_rgb", "--readers", 1)
    assert set(table(ingested)["slide_id"]) == set(FILE_NAMES)
    cli("preview", "s.bank", "--cohort", COHORT, "--out", "page.html")
    assert "&lt;img src=x" in Path("page.html").read_text()
