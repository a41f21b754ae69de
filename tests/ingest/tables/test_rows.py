"""Rows that are no data are passed over, and patients' rows never are."""

import itertools

import pandas as pd
import pytest

from tests.ingest.tables.test_reading import write_xlsx
from tilebank.errors import InputError
from tilebank.ingest.tables.read import read_table

BODY = [["P01", "61", "F", "2.5"], ["P02", "48", "M", "4"], ["P03", "70", "F", "1.2"], ["P04", "55", "M", "3"]]
NAMES = ["age", "sex", "size"]
DESCRIBING = {
    "biotab": [
        ["Participant barcode", "age_at_diagnosis", "gender", "size"],
        ["CDE_ID:2003301", "CDE_ID:2006657", "CDE_ID:2200604", "CDE_ID:"],
    ],
    "redcap": [["Record ID", "Age at diagnosis", "Gender", "Largest diameter (cm)"]],
    "qualtrics": [["Response ID", "How old are you?", "Gender", "Diameter"], ['{"ImportId":"QID1"}'] * 4],
    "german": [["Nummer des Falls", "Alter", "Geschlecht", "Durchmesser"]],
    "one word each": [["Patienten-Nr", "Alter", "Geschlecht", "Größe"]],
    "french": [["Identifiant", "Âge", "Sexe", "Taille"]],
    "units": [["", "years", "", "cm"]],
    "units and dashes": [["-", "(years)", "-", "[cm]"]],
    "types": [["string", "integer", "categorical", "float64"]],
    "types as a comment": [["#STRING", "NUMBER", "STRING", "NUMBER"]],
    "labels, types and units": [
        ["Identifier", "Age", "Sex", "Size"],
        ["text", "int", "text", "float"],
        ["", "a", "", "mm"],
    ],
    "dashes alone": [["", "-", "", "-"]],
    "markdown": [["---", "---:", ":---", "---"]],
}


def read(tmp_path, rows):
    (tmp_path / "t.tsv").write_text("".join("\t".join(row) + "\n" for row in rows), "utf-8")
    return read_table(tmp_path / "t.tsv")


def moved(rows, place):
    """With the id column at another place."""
    return [[*row[1 : place + 1], row[0], *row[place + 1 :]] for row in rows]


@pytest.mark.parametrize("kind", DESCRIBING)
@pytest.mark.parametrize("name", ["patient_id", "mrn", "biopsy"])
def test_rows_that_describe_columns_are_passed_over_wherever_the_ids_stand(tmp_path, caplog, kind, name):
    for place in 0, 1, 3:
        table = read(tmp_path, moved([[name, *NAMES], *DESCRIBING[kind], *BODY], place))
        assert table.frame.select(name, *NAMES).rows() == list(map(tuple, BODY))
        assert table.rows[0] == len(DESCRIBING[kind]) + 2
    assert "describes the columns: row 2" in caplog.text


def test_words_over_three_columns_of_numbers_describe_them_in_any_language(tmp_path):
    rows = [
        ["patient", *NAMES, "nodes"],
        ["患者", "年齢", "性別", "腫瘍径", "リンパ節"],
        *([*row, "2"] for row in BODY),
    ]
    assert read(tmp_path, rows).numbers("age").to_list() == [61, 48, 70, 55]


def test_a_workbook_and_a_frame_lose_them_too(tmp_path):
    rows = [["bcr_patient_barcode", *NAMES], *DESCRIBING["biotab"], *BODY]
    for source in write_xlsx(tmp_path / "t.xlsx", data=rows), pd.DataFrame(rows[1:], columns=rows[0]):
        assert read_table(source).numbers("age").to_list() == [61, 48, 70, 55]


@pytest.mark.parametrize(
    "odd",
    [
        ["P00", "pending", "other", "not measured"],
        ["P00", "years", "sex", "cm"],
        ["P00", "[Not Available]", "[Unknown]", "NA"],
        ["P00", "", "", ""],
        ["control", "pending", "other", "refused"],
        ["ANON", "", "", ""],
        ["MM", "", "other", ""],
        ["NA", "", "F", ""],
        ["patient_x", "old", "other", ""],
        ["Patient A", ">89", "F", "large"],
        ["Maria de la Cruz", "", "other", ""],
        ["#12", "", "", ""],
        ["#N/A", "50", "", ""],
        ["P00", "total", "", ""],
        ["P00", "", "Note: seen again in May, and then lost", ""],
        ["P00", "# of blocks unknown", "", ""],
    ],
    ids=" ".join,
)
def test_a_patient_with_odd_values_keeps_their_row(tmp_path, odd):
    for at, place in itertools.product((0, 2, 4), (0, 1, 3)):
        rows = [["patient", *NAMES], *BODY[:at], odd, *BODY[at:]]
        assert read(tmp_path, moved(rows, place)).frame["patient"].to_list() == [row[0] for row in rows[1:]]


def test_values_that_are_also_names_of_id_columns_stay_values(tmp_path):
    rows = [["sample", "group"], ["A", "case"], ["B", "control"]]
    assert read(tmp_path, rows).frame.rows() == [("A", "case"), ("B", "control")]
    rows = [["patient", "grade"], ["Patient A", "Grade high"], ["Patient B", "Grade low"]]
    assert read(tmp_path, rows).rows == [2, 3]


@pytest.mark.parametrize("more", [[], DESCRIBING["biotab"], DESCRIBING["units"]])
def test_joined_files_read_as_one(tmp_path, caplog, more):
    top = [["\ufeffExport of the registry"], ["bcr_patient_barcode", *NAMES], *more]
    assert read(tmp_path, [*top, *BODY[:2], *top, *BODY[2:]]).frame.rows() == list(map(tuple, BODY))
    assert "repeats the header" in caplog.text


@pytest.mark.parametrize("second", [["patient", "size", "sex", "age"], ["patient", "stage", "grade", "site"]])
def test_joined_files_with_other_columns_are_refused(tmp_path, second):
    with pytest.raises(InputError, match="row 4 is a second header"):
        read(tmp_path, [["patient", *NAMES], *BODY[:2], second, *BODY[2:]])


@pytest.mark.parametrize(
    "footer",
    [
        [["Total", "234", "", "10.7"]],
        [["Total (n=4)"], ["Mean", "58.5", "", "4"]],
        [[], ["Abbreviations: F", "female; M", "male"], ["*Measured on the slide"]],
        [["Sizes were measured on the first slide."]],
        [[], ["Exported by", "Registry"], ["Date", "2024-01-05"]],
        [["(4 rows)"]],
        [["# end"]],
    ],
)
def test_totals_and_notes_below_the_table_are_passed_over(tmp_path, caplog, footer):
    for place in 0, 2:
        table = read(tmp_path, [*moved([["patient", *NAMES], *BODY], place), *footer])
        assert table.frame.select("patient", *NAMES).rows() == list(map(tuple, BODY))
    assert "a total or a note" in caplog.text


def test_a_comment_between_rows_is_passed_over(tmp_path):
    assert read(tmp_path, [["patient", *NAMES], *BODY[:2], ["# batch 2"], *BODY[2:]]).rows == [2, 3, 5, 6]


def test_a_header_may_be_the_last_of_several_comments(tmp_path):
    table = read(tmp_path, [["# version 2"], ["#age", "patient"], ["61", "P01"]])
    assert table.frame.to_dicts() == [{"age": "61", "patient": "P01"}]


def test_cbioportal_patients_are_all_there(data):
    path = data / "tables/cbioportal_paad_data_clinical_patient.txt"
    expected = pd.read_csv(path, sep="\t", skiprows=4)["PATIENT_ID"].tolist()
    assert read_table(path).frame["PATIENT_ID"].to_list() == expected
