import json
import subprocess
import sys
import uuid

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from torch import nn

import tilebank
from tilebank.errors import InputError, UsageError
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.heatmaps.saliency import explain
from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.runs.training_run import Run
from tilebank.evaluate.settings import preset_for, with_values
from tilebank.evaluate.trainer import fit, predict_outputs

BASE = {"cohort": "small", "label": "msi", "model": "m", "folds": 2, "epochs": 6, "learning_rate": 0.02}
SOURCE = """
import pathlib

import torch

pathlib.Path("imported").touch()


def squash(x):
    return x.relu()


class Largest(torch.nn.Module):
    def __init__(self, dim, outputs):
        super().__init__()
        self.embed, self.head = torch.nn.Linear(dim, 16), torch.nn.Linear(16, outputs)

    def forward(self, vectors, mask):
        return self.head(squash(self.embed(vectors)).masked_fill(~mask[..., None], 0).amax(1))
"""


class Blind(nn.Module):
    """Ignores the mask, and has lazy and tied layers."""

    def __init__(self, dim, outputs, width=8):
        super().__init__()
        self.embed, self.head = nn.LazyLinear(width), nn.Linear(width, outputs)
        self.again = self.head

    def forward(self, vectors, mask):
        assert mask.all() or not self.training
        return self.again(self.embed(vectors).relu().mean(1))


@pytest.fixture
def module(tmp_path, monkeypatch):
    """A module in the working folder, under a name that nothing has imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    path = tmp_path / f"networks_{uuid.uuid4().hex}.py"
    path.write_text(SOURCE)
    return path


def auroc(run):
    return run.summary.filter(metric="auroc")["mean"][0]


def held_out(store, run, **options):
    """The largest difference between `predict` and the run's own predictions."""
    again = store.predict(run, cohort="small", **options).join(Run.open(run).predictions("small"), on="patient_id")
    return (again["p_MSI"] - again["p_MSI_right"]).abs().max()


def test_a_class_that_only_the_run_folder_names_is_never_imported(bank, module, cli):
    name, store = f"{module.stem}:Largest", bank.bank.location
    options = ["--cohort", "small", "--label", "msi", "--model", "m", "--folds", "2", "--learning-rate", "0.02"]
    cli("train", store, *options, "--aggregator", name, "--out", "run")
    assert auroc(Run.open("run")) > 0.9

    module.with_name("imported").unlink()
    del sys.modules[module.stem]
    with pytest.raises(InputError, match=f"give --aggregator {name}"):
        bank.predict("run", cohort="small")
    with pytest.raises(InputError, match="give --aggregator"):
        bank.heatmap("run", slide="small-000", out="maps")
    assert "give --aggregator" in tilebank.report("run").read_text()
    assert not module.with_name("imported").exists()

    assert held_out(bank, "run", aggregator=name) < 1e-6
    cli("heatmap", "run", store, "--slide", "small-000", "--aggregator", name, "--out", "maps")
    evidence = pl.read_csv("maps/small-000.run.csv")["evidence_MSI"]
    assert evidence.arg_max() >= 9  # the planted tiles
    cli("report", "run", "--aggregator", name)
    assert "give --aggregator" not in module.with_name("run").joinpath("report.html").read_text()


def test_changed_code_is_refused_and_a_comment_is_no_change(bank, module):
    name = f"{module.stem}:Largest"
    first = bank.train(**BASE, aggregator=name, out="run")
    written = first.weights(0).stat().st_mtime_ns

    def rewrite(old, new):
        module.write_text(SOURCE.replace(old, new))
        del sys.modules[module.stem]

    rewrite("    def forward", "    # The largest value of each unit.\n    def forward")
    assert bank.train(**BASE, aggregator=name, out="run").weights(0).stat().st_mtime_ns == written
    rewrite(".amax(1)", ".mean(1)  ")
    with pytest.raises(InputError, match=r"another run \(training.architecture.code"):
        bank.train(**BASE, aggregator=name, out="run")
    rewrite("x.relu()", "x.tanh().abs()")
    with pytest.raises(InputError, match="does not compute what"):
        bank.predict("run", cohort="small", aggregator=name)
    with pytest.raises(InputError, match="does not compute what"):
        bank.train(**BASE, aggregator=name, out="run")
    assert first.weights(0).stat().st_mtime_ns == written


def test_a_plugin_has_a_short_name_and_need_not_be_named_again(bank, module, monkeypatch):
    package = module.with_name("mine-1.0.dist-info")
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[tilebank.aggregators]\nlargest = {module.stem}:Largest\n")
    monkeypatch.syspath_prepend(module.parent)
    bank.train(**BASE, aggregator="largest", out="run")
    assert held_out(bank, "run") < 1e-6
    with pytest.raises(UsageError, match=r"cannot be 'larges'.*abmil.*largest"):
        bank.train(**BASE, aggregator="larges", out="other")


def test_a_study_trains_it_in_workers_beside_a_built_in_one(bank, module):
    module.with_name("study.toml").write_text(
        f'[[task]]\nname = "msi"\ncohort = "small"\nlabel = "msi"\nmodels = ["m"]\nfolds = 2\nfewest_cases = 2\n'
        f'aggregators = ["{module.stem}:Largest", "mean"]\ntrain = {{ epochs = 6, learning_rate = [1e-7, 0.02] }}\n'
    )
    command = [sys.executable, "-P", "-m", "tilebank", "benchmark", bank.bank.location, "study.toml", "--out", "study"]
    subprocess.run([*command, "--workers", "2"], check=True, capture_output=True)
    [folder] = module.parent.glob("study/runs/msi/m/*.Largest-all-*")
    assert auroc(run := Run.open(folder)) > 0.9
    assert run.search.filter("chosen")["learning_rate"].to_list() == [0.02, 0.02]
    assert "give --aggregator" not in module.with_name("study").joinpath("report.html").read_text()


def test_the_positions_are_those_of_the_sampled_tiles(store, tmp_path):
    seen = []

    class Placed(nn.Module):
        def __init__(self, dim, outputs):
            super().__init__()
            self.head = nn.Linear(dim, outputs)

        def forward(self, vectors, mask, xy):
            if self.training:
                seen.append((vectors[mask][:, :2], xy[mask], xy[~mask]))
            return self.head((vectors * mask[..., None]).sum(1) / 1e4)

    with store.batch():
        for number in range(12):
            for slide in range(1 + number % 2):
                xy = 256.0 * np.random.default_rng([number, slide]).permutation(np.mgrid[:4, :4].reshape(2, -1).T)
                ids = {"cohort": "c", "patient_id": f"P{number}", "slide_id": f"S{number}-{slide}", "model": "m"}
                store.add(**ids, vectors=np.c_[xy, np.full(16, number)][: 3 + number], xy=xy[: 3 + number], tile_um=256)
            store.add(**ids | {"model": "unplaced"}, vectors=np.full((2, 3), number + 1.0))
    store.add_labels(pl.DataFrame({"patient_id": [f"P{n}" for n in range(12)], "y": ["a", "a", "b"] * 4}), cohort="c")
    options = {"cohort": "c", "label": "y", "aggregator": Placed, "folds": 2, "epochs": 2, "bag_size": 8}
    store.train(**options, model="m", preset="eva", batch_size=4, out=tmp_path / "run")
    assert any(len(padding) for _, _, padding in seen)
    assert all(torch.equal(vectors, xy) and not padding.any() for vectors, xy, padding in seen)
    with pytest.raises(InputError, match="have no positions"):
        store.train(**options, model="unplaced", out=tmp_path / "unplaced")


def test_a_network_that_ignores_the_mask_never_sees_padding(store, tmp_path):
    random = np.random.default_rng(0)
    with store.batch():
        for number in range(24):
            vectors = random.normal(number % 2, 1, (3 + number, 6))
            store.add(cohort="small", patient_id=f"P{number}", slide_id=f"S{number}", model="m", vectors=vectors)
    labels = pl.DataFrame({"patient_id": [f"P{n}" for n in range(24)], "msi": ["MSS", "MSI"] * 12})
    store.add_labels(labels, cohort="small")
    run = store.train(**BASE, aggregator=Blind, width=5, batch_size=6, out=tmp_path / "a")
    assert auroc(run) > 0.9 and run.network(0).pool.network.head.in_features == 5
    alone = store.predict(run, cohort="small", where="patient_id = 'P0'")["p_MSI"][0]
    assert alone == pytest.approx(run.predictions().filter(patient_id="P0")["p_MSI"][0], abs=1e-6)
    again = store.train(**BASE, aggregator=Blind, width=5, batch_size=6, out=tmp_path / "b")
    assert again.predictions().equals(run.predictions())
    assert json.loads((run.path / "run.json").read_text())["settings"]["aggregator"].endswith(":Blind")


def fitted_on_arrays(own_class):
    """A network, its bags and feed, and its preset. Every third bag is of one size."""
    random = np.random.default_rng(0)
    bags = [random.normal(size=(20 + number % 3, 6)).astype(np.float32) for number in range(12)]
    feed = Feed.of(bags, "cpu")
    feed.positions = lambda bag, _: bags[bag][:, :2]
    preset = with_values(preset_for("default", own_class), {"epochs": 1, "min_batches": 1})
    return fit(feed, np.arange(12) % 2, range(12), [], Classes(("a", "b")), preset).network, bags, feed, preset


def test_a_network_may_change_its_inputs_in_place():
    class Copying(nn.Module):
        def __init__(self, dim, outputs):
            super().__init__()
            self.head = nn.Linear(dim, outputs)

        def forward(self, vectors, mask, xy):
            return self.head(vectors * 3).tanh().mean(1) + (xy / 2).mean(1)

    class InPlace(Copying):
        def forward(self, vectors, mask, xy):
            return self.head(vectors.mul_(3)).tanh().mean(1) + xy.div_(2).mean(1)

    def saliency(own_class):
        network, bags, _, _ = fitted_on_arrays(own_class)
        return vars(explain(network, bags[0], torch.device("cpu"), bags[0][:, :2]))

    np.testing.assert_equal(saliency(InPlace), saliency(Copying))


def test_a_network_that_mixes_bags_gets_one_at_a_time():
    class NotBatchFirst(nn.Module):
        def __init__(self, dim, outputs):
            super().__init__()
            self.layer, self.head = nn.TransformerEncoderLayer(dim, 2, 8), nn.Linear(dim, outputs)

        def forward(self, vectors, mask):
            assert len(vectors) == 1 or not self.training
            return self.head((self.layer(vectors) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    network, bags, feed, preset = fitted_on_arrays(NotBatchFirst)
    beside_others, alone = (predict_outputs(network, feed, each, preset)[0] for each in ([0, 3, 6], [0]))
    assert beside_others == pytest.approx(alone, abs=1e-6)
    in_its_slide, alone = (explain(network, each, torch.device("cpu")).alone[0] for each in (bags[0], bags[0][:1]))
    assert in_its_slide == pytest.approx(alone, abs=1e-6)


def test_a_network_of_torchmil(bank, tmp_path):
    from torchmil.models import ABMIL

    class FromTorchmil(nn.Module):
        def __init__(self, dim, outputs):
            super().__init__()
            self.each = nn.ModuleList(ABMIL((dim,), att_dim=16, gated=True) for _ in range(outputs))

        def forward(self, vectors, mask):
            return torch.stack([network(vectors, mask) for network in self.each], 1)

    run = bank.train(**BASE, aggregator=FromTorchmil, out=tmp_path / "classes")
    assert auroc(run) > 0.9 and held_out(bank, run) < 1e-6


@pytest.mark.parametrize(
    "task", [{"label": "months", "event": "dead"}, {"label": "score", "task": "regression"}, {"label": "msi+braf"}]
)
def test_a_class_that_computes_the_mean_gives_the_built_in_means_run(bank, tmp_path, task):
    class Mean(nn.Module):
        def __init__(self, dim, outputs):
            super().__init__()
            self.head = nn.Linear(dim, outputs)

        def forward(self, vectors, mask):
            return self.head(vectors.sum(1) / mask.sum(1, keepdim=True))

    options = BASE | task | {"weight_decay": 0.01}
    own, built_in = (bank.train(**options, aggregator=a, out=tmp_path / n) for n, a in (("a", Mean), ("b", "mean")))
    assert_frame_equal(own.predictions(), built_in.predictions(), rel_tol=1e-3, abs_tol=1e-3)


def returning(result):
    class Wrong(nn.Module):
        def __init__(self, dim, outputs):
            super().__init__()
            self.head = nn.Linear(dim, outputs)

        def forward(self, vectors, mask):
            return result(self.head(vectors))

    return Wrong


@pytest.mark.parametrize(
    "options, message",
    [
        ({"aggregator": "nowhere.at.all:Net"}, "Cannot load the aggregator.*No module named 'nowhere'"),
        ({"aggregator": "torch.nn:Nothing"}, "has no attribute 'Nothing'"),
        ({"aggregator": "pathlib:Path"}, "derives from torch.nn.Module"),
        ({"aggregator": nn.Linear(2, 2)}, "a class itself"),
        ({"aggregator": nn.ReLU}, r"cannot be built as Class\(\d+, 2\): TypeError"),
        ({"aggregator": returning(lambda tiles: tiles)}, r"returned \(2, 64, 2\).*\(bags, outputs\)"),
        ({"aggregator": returning(lambda tiles: (tiles.mean(1), tiles))}, "returned a tuple"),
        ({"aggregator": returning(lambda tiles: 1 / 0)}, r"ZeroDivisionError.*test_own_aggregators.py, line \d+"),
        ({"aggregator": Blind, "dropout": 0.1}, "no keyword `dropout`"),
    ],
)
def test_a_wrong_class_is_refused_with_its_cause(bank, tmp_path, options, message):
    with pytest.raises(tilebank.TilebankError, match=message):
        bank.train(**BASE | options, out=tmp_path / "run")
    assert bank.train(**BASE, aggregator=Blind, out=tmp_path / "run").is_complete
