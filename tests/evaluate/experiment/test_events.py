"""Survival never counts the censored as events, however a table spells them."""

import json
import zipfile

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import tilebank
from tests.evaluate.stores import add_cohort
from tilebank.errors import InputError, UsageError
from tilebank.evaluate.experiment import events
from tilebank.evaluate.experiment.for_training import plan_training
from tilebank.evaluate.options import TrainOptions
from tilebank.evaluate.runs.training_run import Run

N = 30
DIED = [i % 3 > 0 for i in range(N)]
BASE = {"cohort": "c", "label": "months", "model": "m", "folds": 2, "aggregator": "mean", "epochs": 2}
# A column's value for an event, and for a censored patient.
SPELLINGS = {
    "dead": ("1", "0"),
    "censorship": ("0.0", "1.0"),
    "is_alive": ("False", "True"),
    "answer": ("Y", "N"),
    "vital_status": ("Dead", "Alive"),
    "os_status": ("1:DECEASED", "0:LIVING"),
    "dfs_status": ("1:Recurred/Progressed", "0:DiseaseFree"),
    "dss_status": ("1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"),
    "outcome": ("Progressed", "censored"),
    "cnsr": ("event", "Censored"),
    "r_status": ("2", "1"),
    "cause": ("other cause", "Alive"),
}


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    store = tilebank.open(tmp_path_factory.mktemp("events") / "s.bank", create=True)
    columns = {name: [event if died else none for died in DIED] for name, (event, none) in SPELLINGS.items()}
    for cohort in "c", "away":
        add_cohort(store, cohort, np.arange(N) / 3, months=100.0 - 3 * np.arange(N), **columns)
    return store


def plan(store, **options):
    return plan_training(store.bank.snapshot, TrainOptions(**BASE | options, out=""))


@pytest.mark.parametrize(
    "meaning, names",
    [
        ("censored", "censorship os_censorship censored CNSR OS.cens is_alive Living PFSCensor death_censor not_dead"),
        ("censored", "survived event_free no_event"),
        ("event", "dead Event os_event death died deceased progressed recurrence uncensored not_censored non_survivor"),
        (None, "status vital_status OS PFI dead_or_alive licensed prevention studied precursor"),
    ],
)
def test_what_a_name_says(meaning, names):
    assert {name: events.meaning_of_name(name) for name in names.split()} == dict.fromkeys(names.split(), meaning)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("Censor (1=dead)", "event"),
        ("censoring (0=censored, 1=event)", "event"),
        ("censored=0, dead=1", "event"),
        ("Status (1=alive, 0=dead)", "censored"),
        ("Status (0=dead, 1=alive)", "censored"),
        ("status alive=1 dead=0", "censored"),
        ("death (1=censored)", "censored"),
        ("censored (1=yes, 0=no)", "censored"),
        ("year_1_death", "event"),
        ("death_1_year", "event"),
        ("survives", "censored"),
        ("LTFU", "censored"),
    ],
)
def test_a_legend_in_a_name_counts_before_its_words(name, meaning):
    assert events.meaning_of_name(name) == meaning


@pytest.mark.parametrize(
    "option, columns",
    [
        ("event", "dead answer vital_status os_status dfs_status dss_status outcome"),
        ("censored", "censorship is_alive cnsr vital_status os_status outcome"),
    ],
)
def test_every_spelling_gives_the_same_events_and_folds(bank, option, columns):
    for column in columns.split():
        work = plan(bank, **{option: column})
        assert events.happened(work.samples.table["event"]).to_list() == DIED, column
        counts = work.participants[0].counts
        assert (counts["events"], counts["censored"]) == (20, 10)
        assert (*counts["event_values"], *counts["censored_values"]) == SPELLINGS[column]
        assert_frame_equal(work.splits, plan(bank, event="dead").splits)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"event": "censorship"}, "--censored censorship.*derive STORE had_event censorship"),
        ({"event": "Is Alive"}, "--censored is_alive"),
        ({"censored": "dead"}, "--event dead.*derive"),
        ({"event": "r_status"}, "1 or 2"),
        ({"event": "r_status", "where": "r_status = 1"}, "1 or 2"),
        ({"event": "cause"}, "'other cause'"),
        ({"event": "dead", "censored": "censorship"}, "not both"),
        ({"censored": "censorship", "where": "dead = 0"}, "0 patients had the event"),
    ],
)
def test_what_is_in_doubt_is_refused(bank, options, message):
    with pytest.raises((InputError, UsageError), match=message):
        plan(bank, **options)


def test_a_censored_column_trains_predicts_and_reports_as_its_opposite(bank, cli, tmp_path):
    options = [f"--{name}={value}" for name, value in BASE.items()]
    said = cli("train", bank.bank.location, *options, "--censored=censorship", "--test=away", "--out", tmp_path / "a")
    sentence = "20 patients had the event (censorship is 0.0), and 10 were censored (censorship is 1.0)"
    assert said.stderr.count(sentence) == 2
    run, plain = Run.open(tmp_path / "a"), bank.train(**BASE, event="vital_status", test="away", out=tmp_path / "b")
    assert_frame_equal(run.predictions(), plain.predictions())
    assert_frame_equal(run.summary, plain.summary)
    assert bank.predict(run, cohort="away")["event"].to_list() == [str(int(died)) for died in DIED]
    assert sentence in cli("predict", run.path, bank.bank.location, "--cohort", "away").stderr
    assert sentence in tilebank.report(run.path).read_text()


def test_a_study_takes_either_option_and_counts_events(bank, cli, tmp_path):
    head = 'models = ["m"]\naggregators = ["mean"]\nfolds = 2\ntrain = { epochs = 1, event = "censorship" }\n'
    task = '[[task]]\ncohort = "c"\nlabel = "months"\n'
    command = "benchmark", bank.bank.location, tmp_path / "s.toml", "--out", tmp_path / "out", "--dry-run"
    (tmp_path / "s.toml").write_text(head + task)
    assert "--censored censorship" in cli(*command, status=1).stderr
    (tmp_path / "s.toml").write_text(head + task + 'train = { censored = "censorship" }\n')
    assert "20 patients had the event" in cli(*command).stderr


def test_an_older_run_that_took_censoring_for_the_event_does_not_pass_for_sound(bank, tmp_path, caplog):
    run = bank.train(**BASE, event="dead", out=tmp_path / "run")
    record = {key: value for key, value in run.record.items() if key not in ("files", "checksum", "normal_tissue")}
    del record["settings"]["censored"]
    record["settings"]["event"] = "censorship"
    (run.path / "run.json").write_text(json.dumps(record))
    assert "counted the censored as events" in Run.open(run.path).flaw and "--censored censorship" in caplog.text
    assert "counted the censored as events" in tilebank.report(run.path).read_text()
    with pytest.raises(InputError, match="--censored censorship"):
        bank.predict(run.path, cohort="away")
    with pytest.raises(InputError, match="took censorship for the event"):
        bank.train(**BASE, censored="answer", out=run.path)
    # Where its 1 really was the event, a plain name makes the same networks sound.
    written = run.weights(0).stat().st_mtime_ns
    assert bank.train(**BASE, event="dead", out=run.path).flaw is None
    assert run.weights(0).stat().st_mtime_ns == written


def test_a_status_that_cannot_be_read_costs_a_prediction_only_its_metrics(bank, store, tmp_path, caplog):
    run = bank.train(**BASE, event="dead", out=tmp_path / "run")
    add_cohort(store, "new", np.zeros(4), months=[1, 2, 3, 4], dead=[1, 2, 2, 1])
    scored = store.predict(run, cohort="new")
    assert scored["risk"].is_finite().sum() == 4 and scored["event"].is_null().all() and "No metrics" in caplog.text


def test_the_real_breast_cohort_has_its_events(data, store):
    with zipfile.ZipFile(data / "tcga" / "tcga_brca_subset.csv.zip") as archive:
        rows = pl.read_csv(archive.read(archive.namelist()[0]), infer_schema=False)
    rows = rows.select("case_id", "censorship", months="survival_months").drop_nulls().unique().sort("case_id")[:60]
    with store.batch():
        for number, patient in enumerate(rows["case_id"]):
            store.add(
                cohort="c", patient_id=patient, slide_id=patient, model="m", vectors=np.full((1, 2), 1.0 + number)
            )
    store.add_labels(rows, cohort="c")
    counts = plan(store, censored="censorship").participants[0].counts
    assert 0 < counts["events"] == (rows["censorship"] == "0.0").sum() < counts["censored"]
