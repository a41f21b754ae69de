"""Run folders and reports say nothing of the machine that wrote them, and a study is not larger than it looks."""

import json
import shutil
from pathlib import Path

import pytest

import tilebank
from tests.evaluate.study.stores import TASK, make_store, write
from tilebank.errors import InputError
from tilebank.evaluate.runs import local_paths
from tilebank.evaluate.study.spec import read_study


def test_a_study_holds_no_absolute_path_and_goes_on_after_a_move(tmp_path, monkeypatch):
    home = tmp_path / "alice"
    store = make_store(home / "s.bank", {"home": 20}, ["strong"])
    (home / "parts.csv").write_text("patient_id,fold\n" + "".join(f"{n:03},{n % 2}\n" for n in range(20)))
    task = f'[[task]]\ncohort = "home"\nlabel = "msi"\nprobes = ["logistic"]\nprobe.splits = "{home}/parts.csv"\n'
    task += f'[[task]]\ncohort = "home"\nlabel = "site"\nwhere = "patient_id != \'{home}/slides/1.svs\'"'
    store.benchmark(write(home, ["strong"], "fewest_cases = 2", task), out=home / "out", workers=1)
    files = [path for path in (home / "out").rglob("*") if path.is_file()]
    assert len(files) > 30 and not [path for path in files if b"alice" in path.read_bytes()]

    moved = home.rename(tmp_path / "bob")
    shutil.rmtree(moved / "out" / "report")
    assert "of the store s.bank" in tilebank.report(moved / "out").read_text()
    assert list((moved / "out/report/figures").glob("heatmap-*"))
    states = tilebank.open(moved / "s.bank").benchmark(moved / "out/study.toml", out=moved / "out", dry_run=True)
    assert set(states["state"]) == {"done"}


def test_the_absolute_paths_of_a_released_study_are_read_and_not_reported(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format1.tar.gz"), tmp_path / "alice")
    record = json.loads((path := tmp_path / "alice/study/run.json").read_text())
    record["store"]["location"] = str(tmp_path / "alice/s.bank")
    path.write_text(json.dumps(record | {"left_out": {"T, uni": "There is no /scratch/alice/uni/w.bin."}}))
    page = tilebank.report(path.parent).read_text()
    assert "These need the store" not in page and ".../w.bin" in page and "/alice/" not in page


def test_the_way_to_a_store_does_not_spell_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "Alice Smith"))
    for folder, way in (tmp_path / "scratch/run", "~/s.bank"), (home / "runs/a", "../../s.bank"):
        assert local_paths.relative_to(folder, str(home / "s.bank")) == way
        assert Path(local_paths.found_from(folder, way)).resolve() == home / "s.bank"
    assert local_paths.shortened(f"No {home}/a/b.csv in {home}, or file:///x/y/z") == "No .../b.csv in ~, or .../z"
    for text in "s3://bucket/a/b", "https://a.org/b/c", "a/b/c", "(a + b)/2/c", "x / y / z", "../a/b", "*/a/b":
        assert local_paths.shortened(text) == text


def test_probes_whose_conditions_differ_only_in_a_folder_are_told_apart(tmp_path):
    store = make_store(tmp_path / "s.bank", {"home": 20}, ["strong"])
    options = {"cohort": "home", "label": "msi", "models": "strong", "seeds": 1, "folds": 2, "out": tmp_path / "p"}
    for _ in range(2):
        store.probe(**options, where="patient_id != '/data/a/1'")
    with pytest.raises(InputError, match="another path"):
        store.probe(**options, where="patient_id != '/data/b/1'")


def names(prefix, number):
    return [f"{prefix}{n}" for n in range(number)]


def tasks(number):
    return "".join(TASK.replace("MSI", name) for name in names("t", number))


ONE = 'models = ["m"]\n'
TOO_LARGE = {
    "1,010,000 runs": f"models = {names('m', 100)}\npatients = {list(range(10, 110))}{tasks(100)}",
    "200,000 runs": f'models = {names("m", 200)}\nprobes = ["sgd"]\n[[task]]\ncohort = "c"\nlabel = "y"\n'
    f"test = {names('c', 1000)}",
    "fits": f'{ONE}probes = ["sgd"]\nprobe = {{ seeds = 1000, shots = {list(range(1, 500))} }}{TASK}',
    "5,001 tasks": ONE + tasks(5001),
    "2,001 models": f"models = {names('m', 2001)}{TASK}",
    "2,001 averages": f"{ONE}averages = {[['m', 'm']] * 2001}{TASK}",
    "names joined": f'models = ["{"m+" * 20}m"]\nswap = {{ m = "{"n+" * 20}n" }}{TASK}',
    "epochs": f"{ONE}train.epochs = {10**12}{TASK}",
    "tiles a bag": f'{ONE}train = {{ preset = "stamp", bag_size = {10**9} }}{TASK}',
    "what they inherit": f'{ONE}rule = "{"x" * 500_000}"{tasks(100)}',
    "bytes in its file": ONE + "#" * 1_000_000 + TASK,
    "over 64 parts": "a." * 50_000 + "a = 1",
    "not TOML": "a = " + "[" * 50_000,
    "from 0 to 1": f'{ONE}{TASK}[task.download]\nkind = "slides"\npaths = ["a"]\n'
    'draw = { by = "a", into = "b", seed = 0, shares = { train = 1e12 } }',
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_a_study_past_a_limit_is_refused_as_its_file_is_read(tmp_path, message):
    (tmp_path / "study.toml").write_text(TOO_LARGE[message])
    with pytest.raises(InputError, match=message):
        read_study(tmp_path / "study.toml", [])


def test_values_and_globs_do_not_multiply(store, tmp_path):
    store.add(cohort="home", patient_id="p", slide_id="s", model="m", vectors=[[1.0]])
    study = write(tmp_path, ["m"], f'rule = "{"$a" * 50_000}"\nvalues.a = "{"x" * 500_000}"')
    with pytest.raises(InputError, match="25,000,000,000 characters"):
        store.benchmark(study, out=tmp_path / "out")
    for glob in "**/*/**/*/**/x", "*/../*/../x", "/x":
        study = write(tmp_path, ["m"], task=f'{TASK}download = {{ kind = "slides", paths = ["{glob}"] }}')
        with pytest.raises(InputError, match="has the glob"):
            store.benchmark(study, out=tmp_path / "out", downloads=tmp_path)
