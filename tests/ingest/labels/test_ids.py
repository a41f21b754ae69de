"""Ids that were rewritten as numbers, and barcodes beside other ids."""

import uuid

import polars as pl
import pytest

from tests.ingest.labels.test_labels import arrive, column, fill
from tilebank.ingest.tables.rewritten_ids import restore_ids
from tilebank.ingest.tables.slide_table import read_slide_table
from tilebank.store.records import PatientLabels


@pytest.mark.parametrize(
    ("entry", "known"),
    [
        ("7", "007"),
        ("7.0", "007"),
        ("12.0", "12"),
        ("12,0", "12"),
        ("1.1", "1.10"),
        ("12000", "12E3"),
        ("12000.0", "12E3"),
        ("1.20E+04", "12E3"),
        ("1.23457E+11", "123456789012"),
        ("1,23457E+11", "123456789012"),
        ("1.2345678901234568e+16", "12345678901234567"),
        ("1234567890123450000", "1234567890123456789"),
        ("1,234,567", "1234567"),
        ("1.234.567", "01234567"),
        ("12 345", "12345"),
    ],
)
def test_a_rewritten_id_is_found_again(entry, known):
    assert restore_ids([entry, "a", None], [known, "a", "99"], "t") == {entry: known}


@pytest.mark.parametrize(
    ("entries", "known"),
    [
        (["7"], ["07", "007"]),
        (["7"], ["7", "007"]),
        (["7.0"], ["7", "007"]),
        (["7", "007"], ["007"]),
        (["007"], ["7"]),
        (["12E3"], ["12000"]),
        (["1.1"], ["1.10", "1.100"]),
        (["1.200"], ["1200", "1.2"]),
        (["1.23457E+11"], ["123456789012", "123457000001"]),
        (["1.23457E+11", "1.23457E+11"], ["123456789012"]),
        (["1.2E+11"], ["123456789012"]),
        (["8", "1e+999"], ["007", "1e999999999"]),
    ],
)
def test_an_id_that_could_be_another_is_left_alone(entries, known):
    assert restore_ids(entries, known, "t") == {}


def test_labels_reach_rewritten_ids_and_say_so(store, caplog):
    fill(store, {"0010": "007", "0020": "12", "0030": "08", "0040": "008"})
    store.add_labels(pl.DataFrame({"patient": ["7.0", "12.0", "8.0"], "age": [1, 2, 3]}), cohort="c")
    assert column(store, "age") == {"007": 1, "12": 2, "08": None, "008": None}
    assert "7.0 as 007" in caplog.text and "8.0 (008, 08)" in caplog.text
    store.add_labels(pl.DataFrame({"slide_id": [10], "case_id": [7], "sex": ["f"]}), cohort="c")
    assert column(store, "sex")["007"] == "f"


def test_a_slide_table_finds_rewritten_ids(store, tmp_path):
    table = pl.DataFrame({"FILENAME": [1, 2], "PATIENT": [7, 8]})
    arrive(store, tmp_path, "001", "002")
    assert store.import_features(tmp_path, cohort="d", model="m", slide_table=table)["patient_id"].to_list() == [
        "7",
        "8",
    ]
    store.add_labels(pl.DataFrame({"patient": ["007"], "age": [1]}), cohort="e")
    slides = read_slide_table(table)
    slides.check(["001", "002"], store.bank.snapshot, "e")
    assert [slides.patient("001"), slides.patient("002")] == ["007", "8"]


def test_a_forgotten_patient_stays_out_under_a_rewritten_id(store):
    fill(store, {"s": "007", "t": "008"}).forget(cohort="c", patient="007")
    store.add_labels(pl.DataFrame({"patient": [7, 8], "age": [1, 2]}), cohort="c")
    assert [record.patient_id for record in store.bank.refresh().find(PatientLabels)] == ["008"]


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(
    ("other", "barcode"),
    [
        ("patient_id", "bcr_patient_barcode"),
        ("patient_id", "Barcode"),
        ("case_id", "submitter_id"),
        ("case_id", "name"),
    ],
)
def test_the_barcode_wins_over_its_end_and_over_a_uuid(store, ahead, other, barcode):
    patients = ["TCGA-ZZ-A001", "TCGA-ZZ-0042", "TCGA-YY-3517"]
    others = [p[-4:] if other == "patient_id" else str(uuid.UUID(int=n)) for n, p in enumerate(patients)]
    table = pl.DataFrame({other: others, barcode: patients, "age": [1, 2, 3]})
    slides = {f"{patient}-01Z-00-DX1": patient for patient in patients}
    (store if ahead else fill(store, slides)).add_labels(table, cohort="c", ahead=ahead)
    assert column(fill(store, slides), "age") == dict(zip(patients, [1, 2, 3], strict=True))
    assert read_slide_table(table.with_columns(FILENAME=pl.Series(list("abc")))).patient("a") == patients[0]
