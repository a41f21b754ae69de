from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest

import tilebank
from tests.store.makers import add, contents, expected, fill, rows_of, traces, vectors
from tilebank.errors import ForgottenError, InputError, MissingDataError
from tilebank.store.io import files
from tilebank.store.ledger.table import LANCE_ERRORS
from tilebank.store.maintain import erasing
from tilebank.store.records import Outcome, Slide, TilingRule
from tilebank.store.write.batch import write
from tilebank.store.write.entries import Embedding, Entry

WHO, SLIDE, EARLIER = "patient-zq81", "slide-kv47", "slide-ww30"
SECRETS = (
    *(WHO, SLIDE, EARLIER, "slide-failed9", "rare-disease", "/scans/ward7", "tile-note", "preview-bytes", "print-abc"),
    *(vectors(name)[0] for name in ("own", "orphan", f"{EARLIER}/m")),
)


def scanned(slide_id, patient, cohort="c"):
    slide = Slide(cohort, slide_id, patient, path="/scans/ward7/x.svs", fingerprint="print-abc")
    extras = {"sides": {"labels": {"note": ["tile-note"] * 4}}, "attachments": {"preview": b"preview-bytes"}}
    return Entry(slide, TilingRule("t"), [Embedding("m", vectors("own"))], [[0, 0], [1, 0], [2, 0], [3, 0]], **extras)


@pytest.fixture
def busy(store):
    """The patient is in a tag, in removed slides, in a compacted table and in a killed writer's file."""
    fill(store, "abc")
    write(store.bank, scanned(SLIDE, WHO))
    add(store, EARLIER, patient=WHO)
    store.bank.commit(lambda _: [Outcome("c", "slide-failed9", "t", WHO, "failed", "cut short")], "ingest")
    store.add_labels(pl.DataFrame({"patient_id": [WHO, "p-a"], "dx": ["rare-disease", "common"]}), cohort="c")
    store.tag("paper")
    store.remove(cohort="c", slides=[EARLIER])
    store.table().optimize()
    files.write_vectors(store.bank.folder, vectors("orphan"))
    assert traces(store.bank.folder.root, *SECRETS) == set(range(len(SECRETS)))
    return store


def test_no_trace_is_left_and_the_others_are_intact(busy, cli):
    location, bags = busy.bank.location, busy.cohort().where(f"patient_id = '{WHO}'").bags("m")
    receipt = cli("forget", location, "--cohort", "c", "--patient", WHO, input="y\n").stdout
    assert EARLIER in receipt and "Tags that lose the patient: paper" in receipt and "Out of reach" in receipt
    assert traces(location, *SECRETS) == set()
    assert rows_of(busy.publish()) == contents(tilebank.open(f"{location}@paper")) == expected(*"abc")
    assert "has lost 1 patient" in cli("sql", f"{location}@paper", "select dx from patients").stderr
    assert busy.verify().ok
    with pytest.raises(MissingDataError):
        bags[0]


def test_nothing_brings_the_patient_back_unless_told_to(busy):
    busy.forget(cohort="c", patient=WHO)
    busy.restore("paper")
    busy.add_labels(pl.DataFrame({"patient_id": [WHO, "p-a"], "dx": ["rare-disease", "other"]}), cohort="c")
    for entry in (scanned("renamed", "someone"), scanned("renamed", "someone", cohort="elsewhere")):
        with pytest.raises(ForgottenError):
            write(busy.bank, entry)
    for slide, patient in (("fresh", WHO), (EARLIER, "someone")):
        with pytest.raises(ForgottenError):
            add(busy, slide, patient=patient)
    with pytest.raises(ForgottenError):
        busy.reassign(cohort="c", patients={"a": WHO})
    assert traces(busy.bank.location, *SECRETS) == set()
    busy.forget(cohort="c", patient=WHO, lift=True)
    write(busy.bank, scanned(SLIDE, WHO))
    assert ("c", WHO, SLIDE, "m") in contents(busy)


@pytest.mark.parametrize("finish", ["forget", "gc"])
def test_an_interrupted_forget_is_reported_and_can_be_finished(busy, monkeypatch, finish):
    def killed(bank):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(erasing, "delete_dropped", killed)
        busy.forget(cohort="c", patient=WHO)
    assert "erasure is unfinished" in str(busy.verify())
    busy.gc() if finish == "gc" else busy.forget(cohort="c", patient=WHO)
    assert traces(busy.bank.location, *SECRETS) == set() and busy.verify().ok


def test_the_next_commit_erases_what_a_writer_left_that_was_paused_across_it_and_killed(store):
    add(store, "secret-kv47")
    ledger = tilebank.open(store.bank.location).bank.ledger
    store.forget(cohort="c", patient="p-secret-kv47")
    with suppress(*LANCE_ERRORS):
        ledger.append(ledger.events["commit"][-1:])
    assert traces(store.bank.location, "secret-kv47")
    add(store, "z")
    assert not traces(store.bank.location, "secret-kv47")


def test_it_asks_first_and_names_an_unknown_patient(store, cli):
    location = fill(store, "a").bank.location
    for answer in ("n\n", ""):
        assert "--yes" in cli("forget", location, "--cohort", "c", "--patient", "p-a", input=answer, status=1).stderr
    with pytest.raises(InputError, match="has a patient p-A"):
        store.forget(cohort="c", patient="p-A")
    assert store.refresh().version == 1


def test_another_cohorts_patient_stays_and_copies_are_reported(store):
    write(store.bank, scanned("s", "1")), write(store.bank, scanned("copy", "1", cohort="other"))
    receipt = store.forget(cohort="c", patient="1")
    assert (receipt.copies, receipt.namesakes) == (["other/copy"], ["other"])
    add(store, "copy", patient="1", cohort="other", model="second")
    assert {key[:3] for key in contents(store)} == {("other", "1", "copy")}


def test_a_running_writer_of_the_patient_is_refused_and_others_go_on(store):
    fill(store, "a")
    other = tilebank.open(store.bank.location)
    with other.batch(), pytest.raises(ForgottenError), store.batch():
        add(other, "b"), add(store, "a", model="second")
        tilebank.open(store.bank.location).forget(cohort="c", patient="p-a")
    assert contents(store.refresh()) == expected("b")
    assert traces(store.bank.location, vectors("a/second")[0], "p-a") == set()


def test_labels_that_were_filed_under_a_slides_name_do_not_come_back(store):
    write(store.bank, Entry(Slide("c", SLIDE, SLIDE, True), TilingRule("t"), [Embedding("m", vectors("v"))]))
    add(store, "a")
    table = pl.DataFrame({"patient_id": [SLIDE, "p-a"], "dx": ["rare-disease", "common"]})
    store.add_labels(table, cohort="c")
    store.reassign(cohort="c", patients={SLIDE: WHO})
    Path(store.bank.folder.uri("files", "@eaDir")).mkdir()  # as a NAS does
    store.forget(cohort="c", patient=WHO)
    store.add_labels(table, cohort="c")
    assert traces(store.bank.location, SLIDE, "rare-disease") == set()


def test_one_person_is_erased_from_every_cohort_under_any_spelling(store):
    who, other = "TCGA-ZZ-0001", "TCGA-ZZ-0002"
    (
        add(store, f"{who}-01Z-00-DX1.aa", who, cohort="ffpe"),
        add(store, f"{who}-01A-01-TS1", f"{who}-01A", cohort="frozen"),
    )
    add(store, "kept", other, cohort="frozen")
    tables = {
        "frozen": {"patient_id": [who.lower(), other], "dx": ["rare-disease", "common"]},
        "samples": {"patient_id": [f"{who}-01", other], "dx": ["rare-disease", "common"]},
        "scans": {"slide_id": [f"{who.lower()}-11Z-00-DX2", f"{other}-01Z-00-DX1"], "stain": ["rare-disease", "HE"]},
    }
    for cohort, table in tables.items():
        store.add_labels(pl.DataFrame(table), cohort=cohort)
    store.tag("paper")
    receipt = store.forget(cohort="ffpe", patient=who.lower())
    assert (list(receipt.elsewhere), receipt.namesakes, len(receipt.slides)) == (["frozen", "samples", "scans"], [], 3)
    for cohort, table in tables.items():
        store.add_labels(pl.DataFrame(table), cohort=f"new {cohort}")
    with pytest.raises(ForgottenError):
        add(store, f"{who}-01Z-00-DX3", "unknown", cohort="later")
    assert traces(store.bank.location, who, who.lower(), "rare-disease") == set()
    assert [key[2] for key in contents(store)] == ["kept"] and store.status().tags[0]["lost"] == 1
    store.forget(cohort="frozen", patient=who, lift=True)
    assert not store.bank.snapshot.forgotten


def test_labels_that_wait_under_an_ordinary_id_stay_and_are_named(store):
    add(store, "s", "p1")
    store.add_labels(pl.DataFrame({"patient_id": ["P1"], "dx": ["theirs"]}), cohort="berlin")
    store.add_labels(pl.DataFrame({"slide_id": ["t"], "patient_id": ["p1"]}), cohort="paris")
    assert store.forget(cohort="c", patient="p1").namesakes == ["berlin", "paris"]
    add(store, "s", "P1", cohort="berlin")
    assert store.sql("select dx from patients").item() == "theirs"


def test_an_id_goes_from_tags_the_log_derived_labels_and_errors(store):
    add(fill(store, "ab"), SLIDE, WHO)
    store.derive("outlier", f"patient_id in ('{WHO}', 'p-a')", cohort="c")
    store.derive("twice", "outlier * 2", cohort="c")
    store.derive("alike", f"patient_id like '{WHO}%'", cohort="c"), store.derive("unlike", "1 - alike", cohort="c")
    store.bank.commit(lambda _: [Outcome("c", "copy", "t", "q", "failed", f"It has the content of {SLIDE}.")], "ingest")
    store.tag(f"with_{WHO}"), store.tag(f"{SLIDE}.old"), store.tag(f"{SLIDE}.old", delete=True)
    store.forget(cohort="c", patient=WHO)
    assert traces(store.bank.location, WHO, SLIDE) == set() and store.verify().ok
    assert store.sql("select * from patients order by 2").rows() == [("c", "p-a", 1, 2), ("c", "p-b", 0, 0)]
    assert store.status().not_stored[0]["cause"] == "It has the content of (erased)."
    tagged = tilebank.open(f"{store.bank.location}@with_erased")
    assert contents(tagged) == expected("a", "b") and len(tagged.sql("select * from patients")) == 2


def test_text_that_only_looks_like_an_id_stays_and_what_cannot_be_reworded_is_named(store):
    add(store, "s", "1"), add(store, "t", "2"), add(store, SLIDE, "1", model="tuned", recipe={"on": SLIDE})
    store.derive("flag", "case when patient_id = '2' then '1' else 1 + 1 end", cohort="c"), store.tag("v1.1")
    receipt = store.forget(cohort="c", patient="1")
    assert (receipt.reworded, receipt.mentions) == ([], ["the name or recipe of model tuned"])
    assert tilebank.open(f"{store.bank.location}@v1.1").sql("select flag from patients").item() == 1


def test_an_id_that_stays_in_another_cohorts_sql_is_named(store, tmp_path):
    add(store, SLIDE, WHO), add(store, "s", "p", cohort="other")
    for cohort in "c", "other":
        store.derive("outlier", f"patient_id = '{WHO}'", cohort=cohort)
    store.share(tmp_path / "out", cohort="other", where=f"patient_id != '{WHO}'")
    assert store.forget(cohort="c", patient=WHO).mentions == [
        "the condition of a share of other",
        "the name or definition of label other/outlier",
    ]
