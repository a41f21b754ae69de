import h5py
import numpy as np
import polars as pl
import pytest

import tilebank
from tests.ingest.tables.test_reading import write_xlsx
from tilebank.errors import ConflictError, InputError, QueryError
from tilebank.query.labels.catalog import Catalog
from tilebank.store.records import PatientLabels, SlideLabels


def fill(store, patients, cohort="c"):
    """`patients` maps each slide to its patient."""
    with store.batch():
        for slide, patient in patients.items():
            store.add(cohort=cohort, patient_id=patient, slide_id=slide, model="m", vectors=np.ones((1, 2)))
    return store


def column(store, name, level="patient"):
    return dict(store.refresh().sql(f'select {level}_id, "{name}" from {level}s').rows())


@pytest.mark.parametrize(
    ("file", "labels", "label", "expected"),
    [
        ("TCGA-CRC-DX_CLINI.xlsx", 159, "msistatus", (454, 174, "MSS (316); MSI-L (73); MSI-H (65)")),
        ("cbioportal_paad_data_clinical_patient.txt", 63, "os_status", (185, 0, "1:DECEASED (100); 0:LIVING (85)")),
        ("gdc_coad_clinical.tsv.gz", 60, "demographic_vital_status", (456, 2, "Alive (354); Dead (102)")),
        ("gdc_lusc_clinical_old.tsv", 17, "vital_status", (504, 0, "alive (284); dead (220)")),
        ("chief_tcga_rcc_split_0.csv", 6, "sex", (156, 0, "1.0 (103); 0.0 (53)")),
        ("clam_tcga_kidney_splits_0.csv", 1, "split", (526, 0, "train (350); val (90); test (86)")),
    ],
)
def test_real_tables_load_as_they_are(store, data, file, labels, label, expected):
    summary = store.add_labels(data / "tables" / file, cohort="c")
    assert len(summary) == labels
    assert summary.filter(label=label).select("known", "missing", "classes").row(0) == expected


def test_real_tables_join_real_features_in_either_order(store, data, cli):
    path = store.bank.location
    cli("labels", path, data / "tables/TCGA-CRC-DX_CLINI.xlsx", "--cohort", "crc")
    cli("import", path, data / "features/stamp1", "--cohort", "crc", "--model", "m", "--tile-um", 448)
    assert (
        "FILENAME matches 2 of" in cli("labels", path, data / "tables/TCGA-CRC-DX_SLIDE.csv", "--cohort", "crc").stderr
    )
    said = cli("labels", path, data / "tables/gdc_coad_clinical.tsv.gz", "--cohort", "crc").stderr
    assert "Reading the primary disease" in said and "467 rows of other tumours" in said
    assert column(store, "msistatus").items() >= {"TCGA-DC-5869": "MSS", "TCGA-QG-A5YV": "MSS"}.items()


@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_ids_stay_text_and_an_empty_one_is_reported(store, tmp_path, caplog, form):
    ids = ["007", "07", "7", "1.10", "1.1", "12E3"]
    rows = [["PATIENT", "group"], *([id, f"g{id}"] for id in ids), ["", "nobody"]]
    (tmp_path / "t.csv").write_bytes("\r\n".join(map(";".join, rows)).encode("utf-8-sig"))
    write_xlsx(tmp_path / "t.xlsx", data=rows)
    fill(store, {f"s{id}": id for id in ids}).add_labels(tmp_path / f"t.{form}", cohort="c")
    assert column(store, "group") == {id: f"g{id}" for id in ids}
    assert "empty PATIENT: row 8" in caplog.text


def test_missing_values_are_shown_and_adjustable(store, caplog):
    msi = ["MSI", "msi", "MSS ", "", "N/A", "not provided", "[Not Available]", "pending"]
    table = pl.DataFrame({"patient": list("abcdefgh"), "msi": msi, "drug": ["None", "NA"] * 4})
    summary = fill(store, {id: id for id in "abcdefgh"}).add_labels(table, cohort="c", missing=["pending"], keep=["NA"])
    assert summary.drop("level", "type").rows() == [
        ("msi", 3, 5, "MSI (1); MSS (1); msi (1)", "N/A (1); [Not Available] (1); not provided (1); pending (1)"),
        ("drug", 8, 0, "NA (4); None (4)", None),
    ]
    assert "near-equal spellings, which stay separate classes: 'MSI' and 'msi'" in caplog.text


def test_words_among_numbers_are_pointed_out(store, caplog):
    scores = [*map(str, range(12)), "(1.5)", "2-", "inf", "about 3"]
    summary = store.add_labels(pl.DataFrame({"patient": range(16), "score": scores}), cohort="c")
    assert summary["type"][0] == "text" and "score is text, not numbers, because of '(1.5)', '2-'" in caplog.text


def test_repeated_rows_count_once_and_a_conflict_costs_only_its_own_cell(store, caplog):
    table = pl.DataFrame({"patient": ["a", "a", "b", "b"], "age": [60, 60, 70, None], "stage": ["I", "I", "II", "IV"]})
    assert fill(store, {"s": "a", "t": "b"}).add_labels(table, cohort="c")["known"].to_list() == [2, 1]
    assert column(store, "age") == {"a": 60, "b": 70} and column(store, "stage") == {"a": "I", "b": None}
    assert "stage is left out for 1 patient whose rows disagree; b has 'II' in row 3, 'IV' in row 4" in caplog.text
    with pytest.raises(InputError, match="no label to load"):
        store.add_labels(table.filter(patient="b"), cohort="c", columns=["stage"])


def test_what_did_not_match_is_listed_on_both_sides(store, caplog):
    fill(store, dict.fromkeys("abcd", "p"))
    store.add_labels(pl.DataFrame({"FILENAME": ["a", "b.svs", "c.h5", "typo"], "stain": ["HE"] * 4}), cohort="c")
    assert column(store, "stain", "slide") == {"a": "HE", "b": "HE", "c": "HE", "d": None}
    assert "Only in the table: 1 slide (typo)" in caplog.text and "Only in the cohort: 1 slide (d)" in caplog.text
    strangers, version = pl.DataFrame({"patient": ["P"], "age": [1]}), store.version
    with pytest.raises(InputError, match=r"its patient has P, and the cohort's patients are p\."):
        store.add_labels(strangers, cohort="c")
    assert store.refresh().version == version and "differ only in case" in caplog.text
    store.add_labels(strangers, cohort="c", ahead=True)
    assert column(fill(store, {"e": "P"}), "age") == {"p": None, "P": 1}


def test_the_id_column_is_found_by_its_values_or_asked_for(store):
    fill(store, {"s1": "1", "s2": "2"})
    assert store.add_labels(pl.DataFrame({"Schnitt": ["s1", "s2"], "a": [5, 6]}), cohort="c")["level"][0] == "slide"
    unsure = pl.DataFrame({"Nr": [1, 2], "Fall": [2, 1], "b": ["x", "y"]})
    with pytest.raises(InputError, match=r"Nr, Fall all hold ids.*--id-column"):
        store.add_labels(unsure, cohort="c")
    store.add_labels(unsure, cohort="c", id_column="fall")
    assert column(store, "b") == {"2": "x", "1": "y"}
    with pytest.raises(InputError, match="matches nothing"):  # the grades look like ids, by chance
        store.add_labels(pl.DataFrame({"patient": ["x", "y"], "grade": [1, 2]}), cohort="c")


def test_a_slide_table_gives_patients_to_slides_that_stood_for_their_own(store):
    fill(store, {"a": "a", "b": "b", "c": "q"})
    table = pl.DataFrame({"slide_id": ["a", "b"], "case_id": ["p", "p"], "sex": ["f", "f"], "stain": ["HE", "PAS"]})
    assert store.add_labels(table, cohort="c").select("label", "level").rows() == [
        ("sex", "patient"),
        ("stain", "slide"),
    ]
    assert column(store, "patient_id", "slide") == {"a": "p", "b": "p", "c": "q"}
    assert column(store, "sex") == {"p": "f", "q": None}
    with pytest.raises(ConflictError, match="belongs to patient q, not p"):
        store.add_labels(pl.DataFrame({"slide_id": ["c"], "case_id": ["p"]}), cohort="c")


def test_a_corrected_table_changes_only_its_own_cells(store, caplog):
    fill(store, {id: id for id in "abc"})
    first = pl.DataFrame({"patient": list("abc"), "age": ["50", "old", "70"], "sex": list("fmf")})
    store.add_labels(first, cohort="c")
    version = store.version
    store.add_labels(first, cohort="c")
    assert store.version == version and column(store, "age")["a"] == "50"
    second = pl.DataFrame({"patient": ["a", "b"], "age": [None, 61], "sex": [None, None]})
    store.add_labels(second, cohort="c")
    assert column(store, "age") == {"a": 50, "b": 61, "c": 70}
    assert "Changed earlier values of age (1)" in caplog.text and "Kept earlier values of age (1)" in caplog.text
    store.add_labels(second, cohort="c", clear=True)
    assert column(store, "age") == {"a": None, "b": 61, "c": 70}
    assert column(store, "sex") == {"a": "f", "b": "m", "c": "f"}
    assert "Changed or cleared earlier values of age (1)" in caplog.text


def test_labels_never_shadow_other_columns(store):
    fill(store, {"s": "p"})
    summary = store.add_labels(pl.DataFrame({"patient": ["p"], "Height": [170], "M": ["M0"], "#": [1]}), cohort="c")
    assert summary["label"].to_list() == ["height_label", "m_label"]
    with pytest.raises(InputError, match="would both be the label n_"):
        store.add_labels(pl.DataFrame({"patient": ["p"], "N+": [1], "N-": [2]}), cohort="c")


def test_forgotten_patients_are_skipped_and_counted(store, caplog):
    fill(store, {"s": "gone", "t": "kept"}).forget(cohort="c", patient="gone")
    caplog.clear()
    summary = store.add_labels(pl.DataFrame({"patient": ["gone", "kept"], "age": [1, 2]}), cohort="c")
    assert summary["known"].to_list() == [1] and column(store, "age") == {"kept": 2}
    assert "Skipped 1 row of forgotten patients" in caplog.text and "gone" not in caplog.text


@pytest.mark.parametrize(
    ("others", "options", "dash"),
    [
        (["+", "negative"], {}, "-"),
        (["++", "3+"], {}, "-"),
        (["Positive", "NA"], {}, "-"),
        (["Positive", "Negative"], {}, None),
        (["0", "2+"], {}, None),
        (["61", "+5"], {}, None),
        (["+", "+"], {"missing": ["-"]}, None),
    ],
)
def test_a_dash_is_a_finding_where_it_stands_for_negative(store, others, options, dash):
    fill(store, {"s": "a"}).add_labels(
        pl.DataFrame({"patient": list("abc"), "er": ["-", *others]}), cohort="c", **options
    )
    assert column(store, "er") == {"a": dash}


def arrive(store, folder, *slides):
    for number, slide in enumerate(slides):
        with h5py.File(folder / f"{slide}.h5", "w") as file:
            file["features"] = np.full((3, 2), number, "f4")
    return dict(store.import_features(folder, cohort="c", model="m").select("slide_id", "patient_id").rows())


@pytest.mark.parametrize("more", [{}, {"stain": ["HE", "PAS", None, "HE"]}])
def test_a_slide_table_may_come_before_its_slides(store, tmp_path, more):
    table = pl.DataFrame({"FILENAME": ["a.svs", "b", "c", "d"], "PATIENT": list("ppqr"), "age": [1, 1, 2, 3]} | more)
    store.add_labels(table, cohort="c")
    store.add_labels(pl.DataFrame({"FILENAME": ["a", "c"], "scanner": ["x", None]}), cohort="c")
    fill(store, {"d": "given"})
    assert arrive(store, tmp_path, "a", "b", "c", "e") == {"a": "p", "b": "p", "c": "q", "e": "e"}
    assert column(store, "age") == {"p": 1, "q": 2, "e": None, "given": None}
    assert set(store.sql("select patient_id from tiles")["patient_id"]) == {"p", "q", "e", "given"}


def test_labels_under_a_barcode_wait_for_the_slide_with_its_uuid(store, tmp_path):
    barcode = "TCGA-AA-0001-01Z-00-DX1"
    store.add_labels(pl.DataFrame({"FILENAME": [barcode], "stain": ["HE"]}), cohort="c")
    assert arrive(store, tmp_path, f"{barcode}.ca8ffa5b") == {f"{barcode}.ca8ffa5b": "TCGA-AA-0001"}
    assert column(store, "stain", "slide") == {f"{barcode}.ca8ffa5b": "HE"}
    store.forget(cohort="c", patient="TCGA-AA-0001")
    assert not len(store.bank.refresh().history(SlideLabels))


def test_a_patient_who_is_forgotten_before_their_slide_arrives_stays_out(store, tmp_path):
    store.add_labels(pl.DataFrame({"FILENAME": ["a", "b"], "PATIENT": ["gone", "kept"]}), cohort="c")
    store.forget(cohort="c", patient="gone")
    assert arrive(store, tmp_path, "a", "b") == {"b": "kept"}


@pytest.mark.parametrize("stored", [0, 1])
def test_every_scan_of_a_barcode_gets_its_labels_as_last_corrected(store, tmp_path, caplog, stored):
    barcode = "TCGA-AA-0001-01Z-00-DX1"
    scans = [f"{barcode}.{uuid}" for uuid in ("aa", "bb", "cc")]
    if stored:
        arrive(store, tmp_path, scans[0])
    store.add_labels(pl.DataFrame({"FILENAME": [barcode], "PATIENT": ["p"], "ki67": ["1O"]}), cohort="c", level="slide")
    arrive(store, tmp_path, *scans[:2])
    assert column(store, "ki67", "slide") == dict.fromkeys(scans[:2], "1O")
    store.add_labels(pl.DataFrame({"FILENAME": [f"{barcode}.svs"], "ki67": [10]}), cohort="c")
    assert "earlier values of ki67 (2)" in caplog.text
    assert arrive(store, tmp_path, *scans) == dict.fromkeys(scans, "p")
    assert column(store, "ki67", "slide") == dict.fromkeys(scans, 10)
    store.derive("total", "sum(ki67) over ()", cohort="c")
    assert column(store, "total", "slide") == dict.fromkeys(scans, 30)
    store.reassign(cohort="c", patients=dict.fromkeys(scans, "q"))
    store.forget(cohort="c", patient="q")
    assert not len(store.bank.refresh().history(SlideLabels))


def test_a_later_scan_does_not_inherit_a_value_that_was_corrected_under_a_full_id(store, tmp_path):
    barcode = "TCGA-AA-0001-01Z-00-DX1"
    store.add_labels(pl.DataFrame({"FILENAME": [barcode], "q": ["bad"], "stain": ["HE"]}), cohort="c")
    arrive(store, tmp_path, first := f"{barcode}.aa")
    store.add_labels(pl.DataFrame({"FILENAME": [first], "q": ["5"], "stain": ["HE"]}), cohort="c")
    arrive(store, tmp_path, first, second := f"{barcode}.bb")
    assert column(store, "q", "slide") == {first: 5, second: None}
    assert column(store, "stain", "slide") == {first: "HE", second: "HE"}


def test_a_narrow_space_groups_digits_in_a_number_and_stays_in_an_id(store):
    fill(store, {"scan 1\u202fPM": "p"})
    store.add_labels(pl.DataFrame({"FILENAME": ["scan 1\u202fPM"], "cells": ["1\u202f200"]}), cohort="c")
    assert column(store, "cells", "slide") == {"scan 1\u202fPM": 1200}


def test_a_code_for_missing_labels_may_be_a_patients_id(store):
    fill(store, {"a": "99", "b": "99"})
    table = pl.DataFrame({"FILENAME": ["a", "b"], "PATIENT": ["99", "99"], "grade": ["99", "2"]})
    store.add_labels(table, cohort="c", missing=["99"], level="slide")
    assert column(store, "grade", "slide") == {"a": None, "b": 2}


def test_only_ahead_starts_a_store(tmp_path, cli):
    (tmp_path / "t.csv").write_text("PATIENT,age\np,60\n")
    command = "labels", tmp_path / "new.bank", tmp_path / "t.csv", "--cohort", "c"
    assert "--ahead" in cli(*command, status=1).stderr and not (tmp_path / "new.bank").exists()
    assert "Starting a new store" in cli(*command, "--ahead").stderr
    assert column(fill(tilebank.open(tmp_path / "new.bank"), {"s": "p"}), "age") == {"p": 60}


@pytest.mark.parametrize("flags", [[True, False, None], ["TRUE", "false", ""], ["yes", "No", "NA"], [1, 0, None]])
def test_a_flag_is_a_condition_once_converted_and_the_error_says_how(store, flags):
    fill(store, {id: id for id in "abc"}).add_labels(pl.DataFrame({"patient": list("abc"), "flag": flags}), cohort="c")
    for condition in "flag", "not flag", "flag = true", "flag is true", "flag and patient_id <> ''":
        with pytest.raises(QueryError, match="::boolean"):
            store.cohort().where(condition)
    assert store.cohort().where("flag::boolean").patients["patient_id"].to_list() == ["a"]
    assert store.cohort().where("not flag::boolean").patients["patient_id"].to_list() == ["b"]


def test_a_word_for_missing_never_makes_strangers_one_patient(store, tmp_path):
    table = pl.DataFrame({"FILENAME": list("abc"), "PATIENT": ["NA", "p", "NA"]})
    arrive(store, tmp_path, *"abc")
    for load in (
        store.add_labels,
        lambda table, **to: store.import_features(tmp_path, model="m", slide_table=table, **to),
    ):
        with pytest.raises(InputError, match="2 slides the patient 'NA', which reads as missing: row 1, 3"):
            load(table, cohort="c")
    store.add_labels(table, cohort="c", keep=["NA"])
    assert column(store, "patient_id", "slide") == {"a": "NA", "b": "p", "c": "NA"}


def test_a_join_multiplies_neither_tiles_nor_patients(store):
    table = pl.DataFrame({"patient": ["a", "a", "b"], "msi": ["MSI", "MSI", "MSS"]})
    fill(store, {"s": "a", "t": "a", "u": "b"}).add_labels(table, cohort="c")
    query = "select msi, count(*) from tiles join patients using (cohort, patient_id) group by 1 order by 1"
    assert store.sql(query).rows() == [("MSI", 2), ("MSS", 1)] and len(store.sql("select * from patients")) == 2


def test_twenty_thousand_labels_come_back_whole(store):
    genes = {f"g{n}": str(n) for n in range(20_000)}
    fill(store, {"s": "a"})
    store.bank.commit(lambda now: [PatientLabels("c", "a", genes)], "labels")
    assert Catalog(store.bank.current()).text("patient", genes).drop("cohort", "patient_id").to_dicts() == [genes]
