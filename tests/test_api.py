"""`Store` is typed, and a wrong option is a plain error wherever it is given."""

import inspect
import re
import subprocess
import sys

import click
import numpy as np
import pytest

import tilebank
from tests.manual import ROOT
from tilebank.api import Store
from tilebank.cli import main
from tilebank.errors import OptionError

METHODS = [name for name in vars(Store) if name[0] != "_" and name not in ("version", "refresh", "batch")]
RIGHT = """
from pathlib import Path
from typing import assert_type

import numpy as np
import polars as pl
import pyarrow as pa

import tilebank


store = tilebank.open(Path("study.bank"), create=True)
cohort = store.cohort(["luad", "lusc"]).where("age > 60")
frame, names = pl.DataFrame({"patient_id": ["1"]}), ["uni", "conch"]
store.add(cohort="c", patient_id="p", slide_id="s", model="m", vectors=np.ones((1, 2)), xy=[(0, 0)], tile_um=256)
assert_type(store.ingest(Path().glob("*.svs"), cohort="c", models=names, tile_um="native", mpp=0.5), pl.DataFrame)
store.ingest(paths="slides", cohort="c", models="uni", slide_table=frame, compile=False)
store.ingest_patches("idc.zip", cohort="idc", models=("uni",), mean_token=True)
store.ingest_spots(["a.jpg"], cohort="st", models="uni", spots=frame, genes=["TP53"])
store.import_features("features", cohort="c", model="uni", slides=Path("slides"))
store.labels(frame, cohort=cohort, columns=["msi"])
for aggregator in ["abmil", "mean"]:
    run = store.train(cohort=cohort, label="msi", model=names, test=["a", cohort], aggregator=aggregator, out="runs")
assert_type(run.summary, pl.DataFrame)
store.train(cohort=frame, label="msi", model="uni", split="part", positive=1, learning_rate=1, out=Path("runs"))
store.probe(cohort="c", label="msi", models=names, shots=range(1, 4), splits=frame, out="probe")
store.predict(run, cohort="kiel", out=None)
store.heatmap([run, "runs/other"], slide="S1", out="maps")
store.similar(model="uni", slide="S1", at=(1.0, 2), cohort=cohort)
store.export("out", model=names, format="stamp", labels="msi")
store.share("partner.bank", cohort=cohort, confirm=lambda added: True)
store.forget(cohort="c", patient=["p"], runs="runs")
assert_type(store.tag("paper"), int)
assert_type(store.sql("select 1"), pl.DataFrame)
assert_type(store.sql("select $1", [1], output="out.csv"), int)
assert_type(store.sql("select 1", format="arrow"), pa.Table)
for batch in cohort.bags(names, size=512, label="msi").loader(64, shuffle=False):
    print(batch.vectors.shape)
"""
WRONG = """\
store.train(cohort="c", label="msi", model="uni", out="runs", epoch=3)
store.train(cohort="c", label="msi", model="uni", out="runs", folds="5")
store.train(cohort="c", model="uni", out="runs")
store.train(cohort=5, label="msi", model="uni", out="runs")
store.train(cohort="c", label="msi", model="uni", out="runs").sumary
store.probe(cohort="c", label="msi", model="uni", out="probe")
store.ingest("slides", cohort="c", models="uni", tile_px="224")
store.ingest_patches("idc", cohort="c", models="uni", watch=True)
store.gc(keep_days="14")
store.tag(3)
store.sql("select 1", memory=1)
store.add(cohort="c", patient_id=7, slide_id="s", model="m", vectors=[[1.0]])
cohort.bags("uni").loader(64, shufle=False)
cohort.pooled("uni", tilling="a")
"""


def test_mypy_flags_each_wrong_call_and_no_right_one(tmp_path):
    (script := tmp_path / "study.py").write_text(RIGHT + WRONG)
    # In the project's folder, to share the cache of `make lint`.
    said = subprocess.run([sys.executable, "-m", "mypy", script], cwd=ROOT, capture_output=True, text=True).stdout
    flagged = {int(line) for line in re.findall(r"study\.py:(\d+): error", said)}
    first = RIGHT.count("\n") + 1
    assert flagged == set(range(first, first + WRONG.count("\n"))), said


@pytest.mark.parametrize("name", METHODS)
def test_a_misspelt_keyword_is_a_plain_error(name, store):
    with pytest.raises(OptionError, match="has no option `typo`"):
        getattr(store, name)(typo=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "has no option `epoch`. Is it `epochs`?"),
        ({"folds": "5"}, "--folds cannot be '5'. It must be a whole number of 2 or more."),
        ({"folds": True}, "--folds cannot be True."),
        ({"seed": -1}, "from 0 to 2,147,483,647"),
        ({"learning_rate": float("nan")}, "It must be a number above 0."),
        ({"aggregator": "abml"}, "It must be one of transformer, abmil"),
        ({"label": None}, "--label cannot be None. It must be text."),
        ({"model": 5}, "It must be text, or a list of texts."),
    ],
)
def test_a_wrong_value_is_refused_before_anything_is_written(options, message, store, tmp_path):
    with pytest.raises(OptionError, match=re.escape(message)):
        store.train(**{"cohort": "c", "label": "msi", "model": "m", "out": tmp_path / "run"} | options)
    assert not (tmp_path / "run").exists()


def test_numpy_numbers_and_none_are_taken(store):
    assert store.gc(keep_days=np.float32(2), orphan_hours=None, dry_run=np.True_).dry_run


def test_a_method_shows_its_own_code_and_options(store):
    assert "def train(" in inspect.getsource(store.train)
    assert inspect.signature(store.train).parameters["folds"].default == 5


@pytest.mark.parametrize(
    "name", ["train", "probe", "predict", "heatmap", "export", "similar", "labels", "preview", "gc"]
)
def test_each_option_of_a_command_is_a_keyword_of_its_method(name, store):
    command = main.get_command(click.Context(main), name)
    options = {each.name for each in command.params if isinstance(each, click.Option)}
    calls = [getattr(store, name), *([tilebank.predict] if name == "predict" else [])]
    assert options <= {keyword for call in calls for keyword in inspect.signature(call).parameters}
