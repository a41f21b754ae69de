"""Which rows count, what a conflict costs, and the real clinical tables."""

import csv
import gzip
import io
import zipfile
from collections import Counter

import polars as pl
import pytest
from python_calamine import CalamineWorkbook

from tests.ingest.labels.test_labels import column, fill
from tilebank.errors import InputError, QueryError
from tilebank.names import identifier
from tilebank.store.records import PatientLabels

GDC = ["cases.submitter_id", "demographic.vital_status", "diagnoses.diagnosis_is_primary_disease", "diagnoses.stage"]


def stored(store):
    return {record.patient_id: record.values for record in store.bank.refresh().find(PatientLabels)}


def rows_of(path):
    """A table as the standard library reads it."""
    if path.suffix == ".xlsx":
        header, *rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
        return [dict(zip(header, (str(cell).removesuffix(".0") for cell in row), strict=True)) for row in rows]
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            raw = archive.read(archive.namelist()[0])
    else:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    lines = (line for line in io.StringIO(raw.decode()) if not line.startswith("#"))
    return list(csv.DictReader(lines, delimiter="," if ".csv" in path.name else "\t"))


@pytest.mark.parametrize(
    ("file", "key", "texts", "numbers"),
    [
        (
            "tables/gdc_coad_clinical.tsv.gz",
            "cases.submitter_id",
            "diagnoses.ajcc_pathologic_stage demographic.vital_status",
            "diagnoses.age_at_diagnosis demographic.days_to_death diagnoses.days_to_last_follow_up",
        ),
        (
            "tables/gdc_lusc_clinical_old.tsv",
            "submitter_id",
            "tumor_stage vital_status",
            "age_at_diagnosis days_to_death days_to_last_follow_up",
        ),
        (
            "tables/cbioportal_paad_data_clinical_patient.txt",
            "PATIENT_ID",
            "AJCC_PATHOLOGIC_TUMOR_STAGE OS_STATUS",
            "AGE OS_MONTHS",
        ),
        ("tables/TCGA-CRC-DX_CLINI.xlsx", "PATIENT", "ajcc_pathologic_stage", ""),
        ("tables/chief_tcga_rcc_split_0.csv", "patient_id", "", "stage age time status"),
        ("tcga/tcga_brca_subset.csv.zip", "case_id", "oncotree_code", "age survival_months censorship"),
        ("tcga/tcga_lung_subset.csv.zip", "case_id", "oncotree_code", "age survival_months censorship"),
    ],
)
def test_real_tables_give_each_patient_their_stage_age_and_survival(store, data, file, key, texts, numbers):
    types = dict(store.add_labels(data / file, cohort="c").select("label", "type").rows())
    rows = [row for row in rows_of(data / file) if row.get(GDC[2]) != "false"]
    held = stored(store)
    for header in (texts + " " + numbers).split():
        name, empty = identifier(header), ("", "NA", "--", "'--", "not reported", "Not Reported")
        expected = {row[key]: row[header] for row in rows if row[header] not in empty and row[header][0] != "["}
        assert {patient: values[name] for patient, values in held.items() if name in values} == expected
        assert len(expected) > 100 and types[name] == ("number" if header in numbers.split() else "text")


def test_survival_is_derived_from_a_gdc_export_as_the_manual_shows(store, data):
    path = data / "tables/gdc_coad_clinical.tsv.gz"
    rows = {row[GDC[0]]: row for row in rows_of(path) if row[GDC[2]] == "true"}
    fill(store, {patient: patient for patient in list(rows)[:30]}).add_labels(path, cohort="c")
    store.derive("dead", "demographic_vital_status = 'Dead'", cohort="c")
    days = "case dead when 1 then demographic_days_to_death when 0 then diagnoses_days_to_last_follow_up end"
    store.derive("days", days, cohort="c")
    for patient, dead, days in store.sql("select patient_id, dead, days from patients").rows():
        assert dead == (rows[patient][GDC[1]] == "Dead")
        assert days == float(rows[patient]["demographic.days_to_death" if dead else "diagnoses.days_to_last_follow_up"])


@pytest.fixture
def gdc():
    rows = [
        ("a", "Dead", "false", "I"),
        ("a", "Dead", "true", "III"),
        ("b", "Alive", "'--", "II"),
        ("b", "Alive", "false", "IV"),
        ("c", "Alive", "false", "IV"),
        ("d", "Dead", "True", "'--"),
        ("d", "Dead", "False", "I"),
    ]
    return pl.DataFrame(rows, GDC, orient="row")


def test_the_primary_disease_is_read_and_nobody_is_lost(store, gdc, caplog):
    fill(store, {id: id for id in "abcd"}).add_labels(gdc, cohort="c")
    assert column(store, "diagnoses_stage") == {"a": "III", "b": "II", "c": None, "d": None}
    assert column(store, "demographic_vital_status") == {"a": "Dead", "b": "Alive", "c": "Alive", "d": "Dead"}
    assert "3 rows of other tumours" in caplog.text and "No primary disease is listed for 1 patient (c)" in caplog.text


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("not diagnoses_diagnosis_is_primary_disease::boolean", {"a": "I", "b": "IV", "c": "IV", "d": "I"}),
        ("demographic_vital_status = 'Dead'", {"a": "III", "b": None, "c": None, "d": None}),
    ],
)
def test_only_a_condition_on_the_mark_overrules_it(store, gdc, where, expected):
    fill(store, {id: id for id in "abcd"}).add_labels(gdc, cohort="c", where=where)
    assert column(store, "diagnoses_stage") == expected


def test_a_condition_sees_every_column_as_the_store_would(store, tmp_path, cli):
    rows = ["Case;Visit No;Height;Seen;stage", "a;9;1,5;24.03.2019;I", "a;10;1,8;03.11.2020;II", "b;NA;2;1.1.2021;IV"]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    fill(store, {"s": "a", "t": "b"})
    command = "labels", store.bank.location, tmp_path / "t.csv", "--cohort", "c", "--column", "stage", "--where"
    for where, expected in [
        ("visit_no > 9", {"a": "II", "b": None}),
        ("height_label < 1.6 and patient_id = 'a' and cohort = 'c'", {"a": "I", "b": None}),
        ("seen >= '2020-01-01'", {"a": "II", "b": "IV"}),
    ]:
        assert "The condition keeps" in cli(*command, where).stderr
        assert column(store, "stage") == expected
    version = store.refresh().version
    for where, error, message in [
        ("visit > 9", QueryError, "no column visit here. Did you mean visit_no"),
        ("stage > 1", QueryError, "stage is text"),
        ("visit_no >", QueryError, "not valid: it ends too soon. Expected: an expression.$"),
        (" ", QueryError, "A condition is SQL text"),
        ("visit_no > 99", InputError, "None of the 3 rows"),
    ]:
        with pytest.raises(error, match=message):
            store.add_labels(tmp_path / "t.csv", cohort="c", where=where)
    assert store.refresh().version == version


def two_slides_each(patients, **labels):
    rows = [(patient, slide) for patient in range(patients) for slide in range(2)]
    ids = {"slide_id": [f"s{p}-{s}" for p, s in rows], "case_id": [f"p{p}" for p, _ in rows]}
    return pl.DataFrame(ids | {name: [value(*row) for row in rows] for name, value in labels.items()})


def test_a_few_conflicts_leave_a_patient_label_and_a_rare_flaw_is_a_slide_label(store, caplog):
    table = two_slides_each(
        200,
        subtype=lambda p, s: "AB"[(p + (s and p < 4)) % 2],
        blurred=lambda p, s: int(s and p < 4),
        stain=lambda p, s: ["HE", "PAS"][s],
        age=lambda p, s: f"{p}.0" if s else str(p),
    )
    assert store.add_labels(table, cohort="c").select("label", "level", "known").rows() == [
        ("subtype", "patient", 196),
        ("age", "patient", 200),
        ("blurred", "slide", 400),
        ("stain", "slide", 400),
    ]
    assert "subtype is left out for 4 patients" in caplog.text and "The others: p1, p2, p3." in caplog.text
    assert store.add_labels(table, cohort="c", level="slide", columns=["subtype"])["known"].to_list() == [400]


def test_a_slide_that_is_listed_twice_costs_only_itself(store, caplog):
    table = pl.DataFrame({"FILENAME": ["a", "a.svs", "b", "c"], "grade": [1, 2, 3, 1]})
    fill(store, dict.fromkeys("abc", "p")).add_labels(table, cohort="c")
    assert column(store, "grade", "slide") == {"a": None, "b": 3, "c": 1} and "left out for 1 slide" in caplog.text


def test_many_columns_give_few_warnings(store, caplog):
    labels = {f"gene{n}": ["1", "2", "3", "4", "5", "high"] for n in range(300)}
    summary = store.add_labels(pl.DataFrame({"patient": list("aabcde")} | labels), cohort="c")
    assert Counter(summary["known"]) == {4: 300} and len(caplog.records) < 50 and "and 260 more" in caplog.text


def test_lists_side_by_side_may_be_of_patients(store, data):
    path = data / "tcga/survival_splits/luad/splits_0.csv"
    lists = pl.read_csv(path)
    summary = store.add_labels(path, cohort="tcga")
    known = lists["train"].count() + lists["val"].count()
    assert summary.select("label", "level", "known").rows() == [("split", "patient", known)]
    fill(store, {"a": "007", "b": "012", "c": "013"})
    store.add_labels(pl.DataFrame({"train": [7, 13], "test": [12, None]}), cohort="c")
    assert column(store, "split") == {"007": "train", "012": "test", "013": "train"}


def test_flags_named_for_the_parts_of_a_split_are_no_lists(store):
    fill(store, {"a": "p", "b": "q"})
    store.add_labels(pl.DataFrame({"mrn": ["p", "q"], "train": [1, 0], "test": [0, 1]}), cohort="c")
    assert column(store, "train") == {"p": 1, "q": 0}


def test_another_cancer_gives_no_stage_where_only_its_classification_marks_it(store):
    rows = [
        ("a", "Dead", "Prior primary", "I"),
        ("a", "Dead", "not reported", "III"),
        ("b", "Alive", "Synchronous primary", "II"),
        ("c", "Alive", "metastasis", "IV"),
    ]
    names = ["case_submitter_id", "vital_status", "classification_of_tumor", "figo_stage"]
    fill(store, {"s": "a", "t": "b", "u": "c"}).add_labels(pl.DataFrame(rows, names, orient="row"), cohort="c")
    assert column(store, "figo_stage") == {"a": "III", "b": None, "c": "IV"}
    assert column(store, "vital_status") == {"a": "Dead", "b": "Alive", "c": "Alive"}
