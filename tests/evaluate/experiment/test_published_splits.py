"""Published splits give the same folds in whatever form they come, and `--drop-leaks` mends those that leak."""

import json

import numpy as np
import polars as pl
import pytest

import tilebank
from tilebank.errors import InputError
from tilebank.evaluate.experiment.for_probing import plan_probe
from tilebank.evaluate.experiment.for_training import plan_training
from tilebank.evaluate.options import ProbeOptions, TrainOptions
from tilebank.evaluate.runs.tables import read_csv
from tilebank.evaluate.study.planning import StudyPlanner
from tilebank.evaluate.study.spec import read_study

PATIENTS = [f"TCGA-AA-{n:04}" for n in range(12)]
SLIDES = {patient: [f"{patient}-01Z-00-DX{k}.{patient[-2:]}ff" for k in (1, 2)] for patient in PATIENTS}
# Test sets overlap, as those of random splits do.
FOLDS = {
    2: {"train": PATIENTS[:6], "val": PATIENTS[6:8], "test": PATIENTS[8:]},
    10: {"train": PATIENTS[:4], "val": PATIENTS[4:6], "test": PATIENTS[6:10]},
}
ASKED = {"cohort": "c", "label": "y", "per": "slide"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store, random = tilebank.open(tmp_path_factory.mktemp("splits") / "s.bank", create=True), np.random.default_rng(0)
    with store.batch():
        for slide in of(PATIENTS):
            store.add(cohort="c", patient_id=slide[:12], slide_id=slide, model="m", vectors=random.normal(size=(2, 3)))
    store.add_labels(pl.DataFrame({"patient_id": PATIENTS, "y": ["a", "b"] * 6}), cohort="c")
    return store


def of(patients):
    return [slide for patient in patients for slide in SLIDES[patient]]


def side_by_side(lists):
    rows = range(max(map(len, lists.values())))
    lines = (",".join([str(n), *([*ids, *[""] * len(rows)][n] for ids in lists.values())]) for n in rows)
    return "\n".join([",".join(["", *lists]), *lines])


def flags(parts):
    lines = (",".join([slide, *(str(p == part) for p in parts)]) for part in parts for slide in of(parts[part]))
    return "\n".join([",train,val,test", *lines])


def part_of(patient, parts):
    return next((part for part in parts if patient in parts[part]), "")


def each(name, text):
    return {name.format(n): text(parts) for n, parts in FOLDS.items()}


def each_part(name, text):
    return {name.format(n=n, part=part): text(ids) for n, parts in FOLDS.items() for part, ids in parts.items()}


LAYOUTS = {
    "clam": each("splits_{}.csv", lambda parts: side_by_side({part: of(ids) for part, ids in parts.items()}))
    | each("splits_{}_bool.csv", flags)
    | each("splits_{}_descriptor.csv", lambda parts: ",train,val,test\na,3,1,2\nb,3,1,2"),
    "flags": each("splits_{}_bool.csv", flags),
    "patients": each("splits_{}.csv", side_by_side) | {"labels.csv": "case_id,y\nnobody,1", ".hidden.csv": ""},
    "bare lists": each_part("{part}_{n}.txt", lambda ids: "\n".join(ids).lower()),
    "barcodes": each_part("fold{n}/{part}.csv", lambda ids: "\n".join(f"{slide[:23]},1" for slide in of(ids))),
    "files": each_part("Fold-{n} {part}.csv", lambda ids: "\n".join(["slide_id", *(f"x/{s}.svs" for s in of(ids))])),
    "patho-bench": {
        "config.yaml": "task_col: y",
        "k=all.tsv": "case_id\tslide_id\ty\tfold_0\tfold_1\n"
        + "\n".join(
            "\t".join([patient, slide, "0", *(part_of(patient, parts) for parts in FOLDS.values())])
            for patient in PATIENTS
            for slide in SLIDES[patient]
        ),
    },
    "long": {
        "all.csv": "patient_id,fold,part\n"
        + "\n".join(f"{patient},{n},{part}" for n in FOLDS for part, ids in FOLDS[n].items() for patient in ids)
    },
}


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text + "\n")
    return folder


def planned(store, splits, command="probe", **options):
    """Each fold's slides, by part."""
    options = ASKED | {"splits": splits, "out": ""} | options
    if command == "train":
        experiment = plan_training(store.bank.snapshot, TrainOptions(model="m", **options))
    else:
        experiment = plan_probe(store.bank.snapshot, ProbeOptions(models="m", seeds=1, **options))
    slides = experiment.samples.table["slide_id"]
    return [[slides[rows].to_list() for rows in fold.parts.values()] for fold in experiment.folds]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_published_folds(store, tmp_path, layout):
    expected = [list(map(of, parts.values())) for parts in FOLDS.values()]
    folder = written(tmp_path, LAYOUTS[layout])
    assert planned(store, folder) == planned(store, str(folder), "train") == expected


def test_a_part_without_a_number_belongs_to_every_fold(store, tmp_path):
    lists = {"train_0": PATIENTS[:4], "train_1": PATIENTS[4:8], "test": PATIENTS[8:]}
    folder = written(tmp_path, {f"{name}.txt": "\n".join(ids) for name, ids in lists.items()})
    assert planned(store, folder) == [[of(lists[name]), [], of(PATIENTS[8:])] for name in ("train_0", "train_1")]


def test_lists_without_parts_are_tested_in_turn(store, tmp_path):
    first, second = of(PATIENTS[:4]), of(PATIENTS[4:8])
    written(tmp_path, {f"split_{n}.csv": "\n".join(["filename", *ids]) for n, ids in enumerate([first, second])})
    assert planned(store, tmp_path) == [[second, [], first], [first, [], second]]
    assert planned(store, tmp_path / "split_0.csv") == [[of(PATIENTS[4:]), [], first]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"lung/splits_0.csv": "train,test"}, "Give one of its folders: lung"),
        ({"train.csv": "\n".join(PATIENTS)}, "leaves nothing to train or to test on"),
        ({"test.csv": "\n".join(PATIENTS)}, "lists most of the selection"),
        ({"val.csv": "a", "valid.csv": "a"}, "has both val.csv and valid.csv"),
        ({"train.csv": "slide_id\nA\nB", "test.csv": "slide_id\nC"}, "names no selected slide_id"),
    ],
)
def test_a_folder_that_is_no_split_is_refused(store, tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        planned(store, written(tmp_path, files))


SOUND = {"train": of(PATIENTS[:4]), "val": of(PATIENTS[5:7]), "test": of(PATIENTS[9:])}
(TRAINS, LEAKS), (VALIDATES, LEAKS_TOO), (ALSO_TRAINS, LEAKS_THERE) = (SLIDES[PATIENTS[n]] for n in (4, 7, 8))
LEAKY = {
    "train": [*SOUND["train"], TRAINS, ALSO_TRAINS],
    "val": [*SOUND["val"], VALIDATES, LEAKS_THERE],
    "test": [SOUND["train"][0], LEAKS, LEAKS_TOO, *SOUND["test"]],
}


@pytest.mark.parametrize("command", ["train", "probe"])
def test_leaks_are_refused_or_taken_out_and_counted(store, tmp_path, cli, command):
    folder = written(tmp_path / "splits", {"splits_0.csv": side_by_side(LEAKY), "splits_1.csv": side_by_side(SOUND)})
    expected = [[LEAKY["train"], [*SOUND["val"], VALIDATES], SOUND["test"]], list(SOUND.values())]
    assert planned(store, folder, command, drop_leaks=True) == expected

    quick = ["--aggregator", "mean", "--epochs", 1] if command == "train" else ["--protocol", "knn", "-k", 1]
    options = ["--cohort", "c", "--label", "y", "--model", "m", "--splits", folder, "--out", tmp_path / "run", *quick]
    assert "--drop-leaks" in cli(command, store.bank.location, *options, status=1).stderr
    assert "3 leaking test slides of 3 patients" in cli(command, store.bank.location, *options, "--drop-leaks").stderr
    assert json.loads((tmp_path / "run/run.json").read_text())["leaks"] == {"test": [3, 0], "validation": [1, 0]}
    left_out = read_csv(tmp_path / "run/left_out.csv").filter(reason="leaks in the test part of fold 0")
    assert left_out["slide_id"].to_list() == LEAKY["test"][:3]
    assert set(read_csv(tmp_path / "run/predictions.csv")["patient_id"]) == set(PATIENTS[9:])
    if command == "train":
        scored = store.predict(tmp_path / "run", cohort="c")
        assert dict(scored["patient_id", "folds"].rows()) == {PATIENTS[n]: 1 + (n > 8) for n in (4, 7, 8, 9, 10, 11)}


def test_a_test_list_that_is_also_the_validation_list_is_reported(store, tmp_path):
    folder = written(tmp_path, {"splits_0.csv": side_by_side(SOUND | {"val": SOUND["test"]})})
    assert planned(store, folder, drop_leaks=True) == [[SOUND["train"], [], SOUND["test"]]]


def test_a_study_rests_on_every_file_of_a_folder(store, tmp_path):
    task = 'name = "t"\ncohort = "c"\nlabel = "y"\nprobes = ["logistic"]\naggregators = ["mean"]\nfewest_cases = 1'
    text = f'models = ["m"]\n[[task]]\n{task}\nprobe = {{ splits = "published", drop_leaks = true }}'

    def folders(last):
        files = {"published/splits_0.csv": side_by_side(LEAKY), "published/splits_1.csv": side_by_side(last)}
        study, _ = read_study(written(tmp_path, files | {"study.toml": text}) / "study.toml", [])
        planner = StudyPlanner(study, store.bank.snapshot, tmp_path / "out")
        planner.check(may_be_empty=False)
        assert any("3 leaking test slides" in note for note in planner.notes)
        return {cell.folder for cell in planner.cells}

    assert len(first := folders(SOUND)) == 2 and first == folders(SOUND)
    assert not first & folders(SOUND | {"test": SOUND["test"][:4]})
