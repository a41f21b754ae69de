"""No result rests on a damaged file of a run, a probe or a study, and repeating a command mends it."""

import json
import shutil
from itertools import count, product
from pathlib import Path

import numpy as np
import pytest

import tilebank
from tests.evaluate.study.stores import make_store, weights, write
from tilebank.errors import InputError
from tilebank.evaluate.report.results import Results
from tilebank.evaluate.runs import folders
from tilebank.evaluate.runs.training_run import Run

TRAIN = {"cohort": "home", "label": "msi", "model": "strong", "aggregator": "mean", "epochs": 1, "folds": 2}
DAMAGES = ["cut", "zeroed", "flipped", "missing", "swapped"]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    store = make_store(folder / "s.bank", {"home": 20, "away": 20}, ["strong", "weak"])
    store.train(**TRAIN, test="away", out=folder / "run")
    store.train(**TRAIN | {"seed": 1, "model": "weak", "patients": 18}, test="away", out=folder / "other")
    return store, folder


@pytest.fixture(scope="module")
def study(sound):
    store, folder = sound
    file = write(folder, ["strong", "weak"], 'probes = ["logistic"]\nprobe = { seeds = 1 }')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tilebank.evaluate.report.build.write_report", lambda out, *_: Results.open(out))
        yield file, store.benchmark(file, out=folder / "study", workers=1)


@pytest.fixture
def released(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format1.tar.gz"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return tilebank.open("s.bank")


def damage(path, how, other=None):
    content = path.read_bytes()
    if how == "cut":
        lines = content.splitlines(keepends=True)
        path.write_bytes(b"".join(lines[:-1]) if path.suffix == ".csv" else content[:-9])
    elif how == "zeroed":
        path.write_bytes(content[:-8] + bytes(8))
    elif how == "flipped":
        path.write_bytes(content[:-3] + bytes([content[-3] ^ 1]) + content[-2:])
    elif how == "missing":
        path.unlink()
    else:
        shutil.copy(other, path)


def tables(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.csv")}


@pytest.mark.parametrize("how", DAMAGES)
def test_whatever_reads_a_damaged_file_names_it(sound, tmp_path, how):
    store, folder = sound
    readers = {
        "splits.csv": lambda run: store.predict(run, cohort="home"),
        "fold-1/weights.safetensors": lambda run: store.predict(run, cohort="away"),
        "slides.csv": lambda run: store.heatmap(run, slide="003", cohort="home", out=tmp_path / "maps"),
        "run.json": lambda run: store.predict(run, cohort="away"),
        "metrics.csv": tilebank.report,
        "predictions.csv": tilebank.report,
        "left_out.csv": tilebank.report,
        "summary.csv": lambda run: Run.open(run).summary,
    }
    for number, (name, read) in enumerate(readers.items()):
        run = shutil.copytree(folder / "run", tmp_path / str(number))
        damage(run / name, how, folder / "other" / name)
        with pytest.raises(InputError, match=f"{name}.*[Rr]estore"):
            read(run)


def test_a_report_is_refused_rather_than_drawn_without_a_damaged_network(sound, tmp_path):
    run = shutil.copytree(sound[1] / "run", tmp_path / "run")
    for path in weights(run):
        damage(path, "flipped")
    with pytest.raises(InputError, match=r"weights\.safetensors cannot be loaded"):
        tilebank.report(run, store=sound[0])


def test_no_flipped_bit_changes_what_a_record_says(sound, tmp_path):
    content, random = (sound[1] / "run" / "run.json").read_bytes(), np.random.default_rng(0)
    places = [*random.integers(len(content), size=300), content.index(b'"checksum"') + 1, content.index(b'"files"') + 1]
    for place in places:
        flipped = bytearray(content)
        flipped[place] ^= 1 << int(random.integers(8))
        (tmp_path / "run.json").write_bytes(flipped)
        with pytest.raises(InputError, match=r"run\.json"):
            folders.read_record(tmp_path)
    (tmp_path / "run.json").write_bytes(content.replace(b"\n", b"\r\n"))
    assert folders.read_record(tmp_path) == json.loads(content)


@pytest.mark.parametrize("how", DAMAGES)
def test_train_makes_again_only_what_is_damaged(sound, tmp_path, how):
    store, folder = sound
    run = shutil.copytree(folder / "run", tmp_path / "run")
    first, second = sorted(run.glob("fold-0/outputs-*"))
    damage(first, how, second)
    damage(run / "fold-1/weights.safetensors", how, run / "fold-0/weights.safetensors")
    damage(run / "splits.csv", how, run / "slides.csv")
    before = weights(run)
    store.train(**TRAIN, test="away", out=run).check()
    assert tables(run) == tables(folder / "run")
    assert [path.parent.name for path, _ in before.items() & weights(run).items()] == ["fold-0"]


def test_a_damaged_history_is_found_and_made_again(sound, tmp_path):
    store, folder = sound
    run = shutil.copytree(folder / "run", tmp_path / "run")
    assert "fold-1/history.csv" in store.train(**TRAIN, test="away", out=run).record["files"]
    damage(run / "fold-1/history.csv", "flipped")
    with pytest.raises(InputError, match=r"history\.csv"):
        Run.open(run).check()
    store.train(**TRAIN, test="away", out=run).check()
    assert tables(run) == tables(folder / "run")


def test_a_train_that_is_stopped_between_writes_resumes(sound, tmp_path, monkeypatch):
    store, folder = sound
    write_file = folders.write_file
    for stop in count(0, 3):  # the record and its files take turns, so this stops before either
        run, writes = tmp_path / str(stop), count()

        def stopping(path, content, stop=stop, writes=writes):
            if next(writes) == stop:
                raise KeyboardInterrupt
            write_file(path, content)

        with monkeypatch.context() as patch:
            patch.setattr(folders, "write_file", stopping)
            try:
                store.train(**TRAIN, out=run)
                break
            except KeyboardInterrupt:
                before = weights(run)
        store.train(**TRAIN, out=run).check()
        assert before.items() <= weights(run).items()
    expected = Run.open(folder / "run").predictions("home")
    assert stop > 10 and all(Run.open(run).predictions().equals(expected) for run in tmp_path.iterdir())


def test_a_handle_reads_the_tables_of_a_repeated_train(sound, tmp_path):
    run = Run.open(shutil.copytree(sound[1] / "run", tmp_path / "run"))
    sound[0].train(**TRAIN, out=run.path)
    assert set(run.summary["cohort"]) == {"home"}


@pytest.mark.parametrize("how", ["flipped", "missing", "swapped"])
def test_a_study_refuses_to_report_on_damaged_runs_and_makes_them_again(sound, study, tmp_path, how):
    store, (file, scores) = sound[0], study
    out = shutil.copytree(sound[1] / "study", tmp_path / "study")
    cells = {(path.parent.name, path.name.split("-")[0]): path for path in out.glob("runs/*/*/*")}
    hit = [("logistic", "metrics.csv"), ("mean", "run.json")]
    for method, name in hit:
        damage(cells["weak", method] / name, how, cells["strong", method] / name)
    with pytest.raises(InputError, match=r"weak/mean-\S*/run\.json cannot be loaded"):
        Results.open(out).scores  # noqa: B018
    damage(cells["strong", "mean"] / "fold-0/weights.safetensors", how, cells["weak", "mean"] / "metrics.csv")
    damage(out / "run.json", how, cells["strong", "mean"] / "run.json")
    assert store.benchmark(file, out=out, dry_run=True)["state"].to_list() == ["to do", "done", "to do", "to do"]
    assert store.benchmark(file, out=out, workers=1).equals(scores)
    assert tables(out / "runs") == tables(sound[1] / "study" / "runs")
    assert set(store.benchmark(file, out=out, dry_run=True)["state"]) == {"done"}


def test_a_shard_leaves_a_damaged_run_to_the_shard_that_has_it(sound, study, tmp_path, monkeypatch):
    store, (file, scores) = sound[0], study
    out = shutil.copytree(sound[1] / "study", tmp_path / "study")
    monkeypatch.setattr("tilebank.evaluate.report.build.write_report", lambda out, *_: Results.open(out))
    cell = out / store.benchmark(file, out=out, shard="1/3", dry_run=True)["folder"][0]
    damage(cell / "metrics.csv", "cut")
    assert "state" in store.benchmark(file, out=out, shard="0/3", workers=1).columns
    assert store.benchmark(file, out=out, shard="1/3", workers=1).equals(scores)


def test_a_released_folder_is_refused_where_a_file_is_plainly_cut_zeroed_or_missing(released):
    names = [path for kind in ("run", "probe") for path in Path(kind).glob("*.csv")]
    for path, how in product([*names, Path("run/fold-0/weights.safetensors")], ["cut", "zeroed", "missing"]):
        folder, content = Path(path.parts[0]), path.read_bytes()
        run = Run(folder, folders.read_record(folder))
        run.check()
        if how != "cut" or path.as_posix() not in ("run/summary.csv", "probe/folds.csv"):  # nothing counts their rows
            damage(path, how)
            with pytest.raises(InputError, match=path.name):
                run.check()
            path.write_bytes(content)


def test_a_released_record_with_a_damaged_key_is_named(released):
    text = Path("run/run.json").read_text()
    for key in "models", "dim", "rule", "label", "per", "origins", "architecture", "dropout", "bag_size", "uuid":
        Path("run/run.json").write_text(text.replace(f'"{key}":', f'"_{key}":'))
        with pytest.raises(InputError, match=r"run\.json cannot be loaded"):
            released.predict("run", cohort="a")
    Path("run/run.json").write_text(text.replace('"settings":', '"_settings":'))
    patient = released.cohort("a").ids["patient_id"][0]
    receipt = released.forget(cohort="a", patient=patient, runs="run")
    assert receipt.done and receipt.unread == [Path("run/run.json")] and receipt.runs[0].use == "trained on"


def test_a_released_run_and_study_are_mended_and_gain_hashes(released, monkeypatch):
    monkeypatch.setattr("tilebank.evaluate.report.build.write_report", lambda out, *_: Results.open(out))
    [cell] = Path("study/runs/t/m").glob("mean-*")
    for folder in Path("run"), cell:
        damage(folder / "fold-1/weights.safetensors", "zeroed")
    before = weights(Path())
    released.train(cohort="a", label="y", model="m", aggregator="mean", epochs=1, folds=2, out="run")
    released.benchmark("study.toml", out="study", workers=1)
    assert [path.parent.name for path, _ in before.items() & weights(Path()).items()] == ["fold-0"] * 2
    for folder in Path("run"), cell:
        assert "fold-0/weights.safetensors" in Run.open(folder).record["files"]
        Run.open(folder).check()
