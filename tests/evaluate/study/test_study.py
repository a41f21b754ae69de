import json
import os
import subprocess
import sys
from itertools import product

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score

import tilebank
from tests.evaluate.study.stores import QUICK, TASK, make_store, table, weights, write
from tests.ingest.service.tools import LOOPBACK, ray_cluster, until
from tilebank.errors import InputError
from tilebank.evaluate.study.planning import StudyPlanner
from tilebank.evaluate.study.spec import example, read_study

MODELS = ["strong", "weak", "noise"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("small") / "s.bank", {"home": 24, "away": 20, "tiny": 8}, MODELS)


@pytest.fixture(scope="module")
def unbroken(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    small.benchmark(study := write(folder, MODELS), out=folder / "out", workers=1)
    return study, predictions(folder / "out")


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("tilebank.evaluate.report.page.Page.figure", lambda *arguments: None)


def predictions(out):
    return {path.relative_to(out): path.read_text() for path in out.rglob("predictions.csv")}


def start(store, study, out, *options, **environment):
    command = [sys.executable, "-m", "tilebank", "benchmark", store.bank.location, study, "--out", out, *options]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def test_a_study_killed_midway_gives_the_numbers_of_an_unbroken_one(small, unbroken, tmp_path, no_report):
    with start(small, unbroken[0], tmp_path, "--workers", "1") as process:
        while not any(tmp_path.glob("runs/*/*/*/fold-*/weights.safetensors")):  # rglob trips over scratch folders
            assert process.poll() is None, process.stderr.read()
        process.kill()
    before = weights(tmp_path)
    assert len(list(tmp_path.rglob("finished-*"))) < 3
    small.benchmark(unbroken[0], out=tmp_path, workers=1)
    assert predictions(tmp_path) == unbroken[1] and before.items() <= weights(tmp_path).items()


def test_shards_give_the_numbers_of_a_single_run_and_the_last_reports(small, unbroken, tmp_path, no_report):
    done = 0
    for index in range(3):
        assert (tmp_path / "report.html").exists() == (done == 3)
        done += len(small.benchmark(unbroken[0], out=tmp_path, shard=f"{index}/3", dry_run=True))
        small.benchmark(unbroken[0], out=tmp_path, shard=f"{index}/3", workers=1)
    assert done == 3 and predictions(tmp_path) == unbroken[1] and (tmp_path / "report.html").exists()


def test_ray_gives_the_numbers_of_a_single_run_though_a_node_is_killed(small, unbroken, tmp_path):
    with (
        ray_cluster() as (address, kill_a_node),
        start(small, unbroken[0], tmp_path, "--ray", address, **LOOPBACK) as process,
    ):
        until(lambda: any(tmp_path.glob("runs/*/*/*/splits.csv")) or process.poll() is not None, 600)
        kill_a_node()
        printed, messages = process.communicate(timeout=600)
    assert process.returncode == 0 and "2 Ray nodes" in messages, messages
    assert len(printed.splitlines()) == 1 + len(MODELS)
    assert predictions(tmp_path) == unbroken[1]


def test_only_what_is_new_is_trained(tmp_path, no_report):
    store, out = make_store(tmp_path / "s.bank", {"home": 20, "away": 20, "third": 20}, MODELS[:2]), tmp_path / "out"

    def trained(models, task=TASK):
        before = weights(out) if out.exists() else {}
        scores = store.benchmark(write(tmp_path, models, "fewest_cases = 5", task), out=out, workers=1)
        assert before.items() <= weights(out).items()
        return (len(weights(out)) - len(before)) // 2, scores

    assert trained(["strong"])[0] == 1
    new, scores = trained(["strong", "weak"], TASK.replace('"away"', '"away", "third"'))
    assert new == 1 and set(scores["task"]) == {"MSI (away)", "MSI (third)"} and len(scores) == 4
    flipped = store.cohort("away").patients.select("patient_id", pl.col("msi").replace({"MSI": "MSS", "MSS": "MSI"}))
    store.add_labels(flipped, cohort="away")
    new, corrected = trained(["strong"])
    assert new == 0 and corrected["score"][0] == pytest.approx(1 - scores["score"][0])
    store.add_labels(flipped, cohort="home")
    assert trained(["strong"])[0] == 1


def test_rules_and_swaps_work_on_a_past_version_and_write_nothing(small, tmp_path, no_report):
    rule = "case when burden > $cut then 'high' when burden <= $cut then 'low' end"
    task = TASK.replace('"msi"', f'"heavy"\nrule = "{rule}"\nswap = {{ special = "strong" }}\nvalues = {{ cut = 0 }}')
    past = tilebank.open(f"{small.bank.location}@{small.version}")
    scores = past.benchmark(write(tmp_path, ["special"], "fewest_cases = 3", task), out=tmp_path / "out", workers=1)
    high = (small.cohort("away").patients["burden"] > 0).sum()
    assert scores["model"].to_list() == ["special"] and past.version == small.refresh().version
    assert table(tmp_path / "out", "patients")["classes"][1] == f"high: {high}, low: {20 - high}"
    assert list(json.loads(next((tmp_path / "out" / "runs").rglob("run.json")).read_text())["models"]) == ["strong"]


def test_the_plan_leaves_out_cohorts_with_few_cases_and_sizes_beyond_the_cohort(small, tmp_path, cli):
    study = write(tmp_path, ["strong"], "patients = [12, 300]", TASK.replace('"away"', '"away", "tiny"'))
    result = cli("benchmark", small.bank.location, study, "--out", tmp_path / "out", "--dry-run")
    assert pl.read_csv(result.stdout.encode())["patients", "state"].rows() == [(None, "to do"), (12, "to do")]
    assert "MSI, tiny: A class has under 10 cases (MSI: 4, MSS: 4)" in result.stderr
    assert "300 patients: It has only 24" in result.stderr and not (tmp_path / "out").exists()


def test_every_fault_is_named_before_anything_runs(small, tmp_path):
    tasks = TASK + TASK.replace("MSI", "B").replace("away", "mars") + TASK.replace("MSI", "C").replace("msi", "braf")
    with pytest.raises(InputError, match=r"(?s)no model 'uni'.*no cohort 'mars'.*no label 'braf'"):
        small.benchmark(write(tmp_path, ["strong", "uni"], task=tasks), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    study = write(tmp_path, ["strong", "uni"], "skip_missing = true", tasks)
    assert small.benchmark(study, out=tmp_path / "out", dry_run=True)["task", "model"].rows() == [("MSI", "strong")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models = [", "not TOML"),
        ('models = ["strong"]', "no task"),
        (f'modls = ["strong"]{TASK}', "Is it `models`"),
        (f'models = "strong"{TASK}', r"`models` must be list\[str\]"),
        (TASK, "lacks `models`"),
        (f'models = ["strong"]{TASK}{TASK}', "Two tasks"),
        (f'models = ["strong"]{TASK}base = "x"', "no earlier task"),
        (f'models = ["strong"]{TASK}train = {{ epoch = 3 }}', "Is it `epochs`"),
        (f'models = ["strong"]{TASK}aggregators = ["abmil", "lstm"]', "cannot be 'lstm'"),
        (f'models = ["strong"]{TASK}probes = ["svm"]', "logistic"),
        (f'models = ["strong"]{TASK}metric = "pearson"', "has no pearson"),
        (f'models = ["strong"]\naverages = [["strong", "uni"]]{TASK}', "two or more of the study's models"),
        (f'models = ["strong"]{TASK}rule = "burden > $cut"', r"Set `cut` under \[values\]"),
        (f'models = ["strong"]{TASK}rule = {{ awya = "burden > 0" }}', "Is it `away`"),
        (f'models = ["strong"]{TASK}probes = ["logistic"]\nprobe = {{ shots = "4" }}', r"`shots` cannot be"),
        (f'models = ["strong"]{TASK}probes = ["logistic"]\npositive = "high"', "one of two classes"),
        (f'models = ["strong"]{TASK}train = {{ group = 1 }}', "`group` cannot be 1"),
        (f'models = ["strong"]{TASK}fewest_cases = 13', "under 13 cases"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(small, tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        small.benchmark(tmp_path / "study.toml", out=tmp_path / "out", dry_run=True)


def test_a_file_saved_by_notepad_reads_the_same(tmp_path):
    text = f'models = ["m"]\n{QUICK}{TASK}'
    (tmp_path / "a.toml").write_text(text)
    (tmp_path / "b.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_study(tmp_path / "a.toml", [])[0] == read_study(tmp_path / "b.toml", [])[0]


def test_a_run_that_fails_leaves_the_others_and_an_unfinished_report(tmp_path, no_report):
    store = make_store(tmp_path / "s.bank", {"home": 20, "away": 20}, MODELS[:2])
    snapshot = store.bank.snapshot
    os.remove(snapshot.folder.file(snapshot.find(tilebank.store.records.Vectors, model="strong")[0].file))  # noqa: PTH107
    with pytest.raises(InputError, match=r"1 failed, and the rest is done.*MSI, strong"):
        store.benchmark(write(tmp_path, MODELS[:2]), out=tmp_path / "out", workers=1)
    assert "1 of 2 runs are missing" in (tmp_path / "out" / "report.html").read_text()


def test_the_benchmark_papers_example_has_its_31_tasks(cli):
    study = read_study("benchmark-paper", [])[0]
    kinds = pl.Series([task.kind for task in study.task for _ in task.test]).value_counts()
    assert dict(kinds.rows()) == {"morphology": 5, "biomarker": 19, "prognosis": 7} and len(study.task) == 23
    assert sum(name.startswith("cptac") for task in study.task for name in task.test) == 15
    assert sum(len(task.low_prevalence) for task in study.task) == 7
    assert sum("+" not in model for model in study.task[0].models) == 19
    assert cli("benchmark", "--example", "starter").stdout == example("starter") and read_study("starter", [])


def test_the_benchmark_papers_label_rules(store):
    columns = {
        "msistatus": ["MSI-H", "MSI-L", "MSS", None],
        "n_stage": ["N0 (i-)", "pN2a", "NX", "N1"],
        "m_stage": ["cM0 (i+)", "M1b", "MX", None],
        "tumour_site": ["Cecum", "Transverse colon", "Sigmoid colon", "Colorectal, NOS"],
        "hypermethylationcategory": ["CIMP high", "CRC CIMP-L", "Non-CIMP-H", "failed"],
        "lauren": ["Diffuse", "mixed", "unknown", "Intestinal"],
        "ebv": ["Positive", "neg", None, "?"],
        "braf": ["MUT", "WT", "wt", None],
        "esr1_z": ["1.5", "-2", "1", None],
    }
    expected = {
        "CRC MSI": ["MSI-H", "other", "other", None],
        "CRC N status": ["N0", "N+", None, "N+"],
        "CRC M status": ["M0", "M+", None, None],
        "CRC side": ["right", None, "left", None],
        "CRC CIMP": ["CIMP-H", "other", "other", None],
        "STAD Lauren": ["diffuse", "mixed", None, "intestinal"],
        "STAD EBV": ["positive", "negative", None, None],
        "CRC BRAF": ["mutated", "wild type", "wild type", None],
        "BRCA ESR1": ["high", "low", "low", None],
    }
    with store.batch():
        for patient in "abcd":
            store.add(cohort="c", patient_id=patient, slide_id=patient, model="m", vectors=[[ord(patient) * 1.0]])
    store.add_labels(pl.DataFrame({"patient_id": list("abcd"), **columns}), cohort="c")
    for task in (task for task in read_study("benchmark-paper", [])[0].task if task.name in expected):
        task.values["z_cutoff"] = 1
        store.derive_label(task.label, task.rule_for("c"), cohort="c")
        assert store.cohort("c").patients[task.label].to_list() == expected.pop(task.name)
    assert not expected


def test_the_benchmark_papers_example_runs_on_what_a_store_has(store, tmp_path, no_report):
    random = np.random.default_rng(0)
    with store.batch():
        for cohort, number, model in product(
            ["tcga_luad", "tcga_lusc", "cptac_luad", "cptac_lusc"], range(10), ["conch", "panakeia_brca"]
        ):
            if (cohort, number, model) != ("cptac_lusc", 0, "conch"):
                names = {"cohort": cohort, "patient_id": f"{number}", "slide_id": f"{number}", "model": model}
                store.add(**names, vectors=random.standard_normal((2, 4)) + 3 * ("lusc" in cohort))
    text = example("benchmark-paper").replace('preset = "stamp"', 'preset = "stamp"\nepochs = 1\nbag_size = 2')
    (tmp_path / "study.toml").write_text("folds = 2\n" + text.replace('"transformer", "abmil"', '"abmil"'))
    scores = store.benchmark(tmp_path / "study.toml", out=tmp_path / "out", workers=1)
    assert scores["task", "model"].rows() == [
        ("NSCLC subtype (cptac_luad+cptac_lusc)", m) for m in ("panakeia", "conch")
    ]
    assert "the models have features for 19 to 20 cases" in (tmp_path / "out" / "report.html").read_text()
    assert len(table(tmp_path / "out", "delong")) == 1


def test_a_probe_is_scored_for_the_tasks_positive_class(small, tmp_path, no_report):
    more = 'probes = ["logistic"]\nprobe = { seeds = 1 }\npositive = "MSS"\nmetric = "auprc"'
    scores = small.benchmark(write(tmp_path, ["weak"], more, quick=""), out=tmp_path / "out", workers=1)
    rows = pl.read_csv(next(tmp_path.rglob("predictions.csv")))
    oracle = {name: average_precision_score(rows["label"] == name, rows[f"p_{name}"]) for name in ("MSS", "MSI")}
    assert scores["score"][0] == pytest.approx(oracle["MSS"]) != oracle["MSI"]
    with pytest.raises(InputError, match="one of two classes"):
        small.probe(cohort="home", label="msi", models="weak", positive="high", out=tmp_path / "probe")


def test_a_patient_with_slides_of_both_classes_counts_for_both(store, tmp_path):
    slides = list(product(range(10), ["normal", "tumour"]))
    with store.batch():
        for number, (patient, kind) in enumerate(slides):
            store.add(
                cohort="c", patient_id=f"{patient}", slide_id=f"{patient}{kind}", model="m", vectors=[[number / 2]]
            )
    store.add_labels(pl.DataFrame([{"slide_id": f"{p}{kind}", "kind": kind} for p, kind in slides]), cohort="c")
    study = write(tmp_path, ["m"], task='[[task]]\ncohort = "c"\nlabel = "kind"')
    assert store.benchmark(study, out=tmp_path / "out", dry_run=True)["state"].to_list() == ["to do"]


def test_tasks_with_long_names_keep_their_runs_apart(small, tmp_path):
    tasks = "".join(TASK.replace("MSI", "long " * 60 + end) for end in "ab")
    folders = small.benchmark(write(tmp_path, ["strong"], task=tasks), out=tmp_path / "out", dry_run=True)["folder"]
    assert folders.n_unique() == 2 and max(len(part) for part in folders[0].split("/")) < 255


def test_a_full_gpu_fails_one_run_and_not_the_study(small, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr("tilebank.evaluate.fitting.search.fit", full)
    with pytest.raises(InputError, match=r"2 failed.*out of memory"):
        small.benchmark(write(tmp_path, MODELS[:2]), out=tmp_path / "out", workers=1)


def test_a_model_that_lacks_tasks_is_not_the_yardstick_of_ensembles(small, tmp_path, no_report):
    tasks = TASK + TASK.replace("MSI", "B") + 'models = ["weak", "noise"]'
    study = write(tmp_path, MODELS, 'averages = [["weak", "noise"]]', tasks)
    small.benchmark(study, out=tmp_path / "out", workers=1)
    ensembles = table(tmp_path / "out", "ensembles")
    assert table(tmp_path / "out", "means").columns[2] == "strong"
    assert ensembles["tasks"].to_list() == [2] and "gain on strong" not in ensembles


def test_a_models_runs_have_the_same_names_whichever_model_is_checked_first(tmp_path):
    store = make_store(tmp_path / "s.bank", {"home": 24, "away": 22}, [*MODELS, "left"])
    for model in "weak", "noise":
        store.remove(cohort="away", slides=["001"], model=model)
    models = [*MODELS, "left", "strong+left", "strong+weak"]

    def names(models):
        plan = StudyPlanner(read_study(write(tmp_path, models), [])[0], store.bank.snapshot, tmp_path)
        plan.check(may_be_empty=False)
        return [(cell.folder, cell.marker) for cell in plan.cells], plan.notes

    together, notes = names(models)
    assert together == [names([model])[0][0] for model in models]
    assert "MSI: noise is missing for the same slides as weak." in notes
