import csv
import gzip
import zipfile
from xml.sax.saxutils import escape

import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilebank.errors import InputError
from tilebank.ingest.tables.read import read_table
from tilebank.ingest.tables.slide_table import read_slide_table

CLEAN = "PATIENT,msi,age\n007,MSS,61.5\n7,MSI-H,\n1.10,MSS,70\n"
ROWS = [("007", "MSS", "61.5"), ("7", "MSI-H", None), ("1.10", "MSS", "70")]


def write_xlsx(path, **sheets):
    """Text becomes a text cell, and a number a number cell."""
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    links = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"

    def cell(value):
        return (
            f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>'
            if isinstance(value, str)
            else f"<c><v>{value}</v></c>"
        )

    with zipfile.ZipFile(path, "w") as book:
        entries = "".join(f'<sheet name="{name}" sheetId="{n}" r:id="r{n}"/>' for n, name in enumerate(sheets, 1))
        book.writestr(
            "xl/workbook.xml", f'<workbook xmlns="{main}" xmlns:r="{links}"><sheets>{entries}</sheets></workbook>'
        )
        targets = "".join(
            f'<Relationship Id="r{n}" Type="{links}/worksheet" Target="worksheets/{n}.xml"/>'
            for n in range(1, len(sheets) + 1)
        )
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{targets}</Relationships>")
        top = f'<Relationship Id="r" Type="{links}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", f"<Relationships>{top}</Relationships>")
        for n, rows in enumerate(sheets.values(), 1):
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(
                f"xl/worksheets/{n}.xml", f'<worksheet xmlns="{main}"><sheetData>{data}</sheetData></worksheet>'
            )
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("61.5", "61,5"),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n") + ",,,\n  \n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Cohort 2024,,\n\n" + CLEAN.replace("\n7,", "\n\n7,"),
        "Exported by,Registry\nDate,today\n" + CLEAN,
        "Who,Findings,Visit\n" + CLEAN,
        "#Patient Identifier,Status,Age\n#STRING,STRING,NUMBER\n" + CLEAN,
        "#" + CLEAN,
        CLEAN + "Total,,131.5\n",
        '"PATIENT","msi","age"\n"007","MSS","61,5"\n"7","MSI-H","n/a"\n"1.10","MSS","70"',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "t.CSV").write_bytes(text.encode())
    table = read_table(tmp_path / "t.CSV")
    assert (
        list(zip(table.frame[table.require("patient")], table.values("msi"), table.values("age"), strict=True)) == ROWS
    )


def test_every_kind_of_source_gives_text(tmp_path):
    frame = pl.DataFrame(ROWS, ["PATIENT", "msi", "age"], orient="row").cast({"age": pl.Float32})
    frame.write_parquet(tmp_path / "t[1].parquet")
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    rows = [["Title"], frame.columns, ["007", "MSS", 61.5], [7, "MSI-H"], ["1.10", "MSS", 70.0]]
    book = write_xlsx(tmp_path / "t.xlsx", notes=[["Ask the registry"]], data=rows)
    for source in (
        frame,
        frame.to_pandas().set_index("PATIENT"),
        tmp_path / "t[1].parquet",
        tmp_path / "t.csv.gz",
        book,
    ):
        assert read_table(source).frame.rows() == ROWS


def test_numbers_keep_their_digits(tmp_path):
    book = write_xlsx(tmp_path / "t.xlsx", data=[["patient", "p"], [12345678901, 1.25e-12]])
    assert read_table(book).frame.rows() == [("12345678901", "1.25e-12")]
    assert read_table(pd.DataFrame({"patient": [1, None], "v": ["a", "b"]})).frame["patient"].to_list() == ["1", None]


@given(
    st.lists(st.tuples(*[st.text("ab7,;\t\"'# \nü", min_size=1).filter(lambda s: s == s.strip())] * 2), min_size=1),
    st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_reads_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("patient_id", "note"), *rows])
    assert read_table(path).frame.rows() == rows


def test_a_comma_that_may_mark_thousands_is_not_guessed_at(caplog):
    table = read_table(pl.DataFrame({"patient": ["a", "b"], "days": ["1,234", "900"]}))
    assert table.values("days").to_list() == ["1,234", "900"]
    assert "decimal or thousands" in caplog.text
    with pytest.raises(InputError, match="row 1: days is '1,234'"):
        table.numbers("days")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", b"patient,msi\n", "no rows"),
        ("t.csv", "patient,msi\nMüller,MSS\n".encode("cp1252"), "not UTF-8"),
        ("t.csv", b'patient,msi\n1,"MSS\n2,MSS\n', "stray quote"),
        ("t.csv", b"patient,site\n1,colon\n2,Lung, NOS\n", "row 3 has more cells"),
        ("t.csv", b"patient,msi,msi\n1,MSS,MSI\n", "two different columns"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-9], "not a whole gzip"),
        ("t.xlsx", b"PK", "not a readable workbook"),
        ("t.parquet", b"PAR1", "not a whole Parquet"),
    ],
    ids=range(9),
)
def test_a_broken_table_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_table(tmp_path / name)


def test_slide_table_entries_match_with_or_without_folder_and_extension(caplog):
    entries = ["a", "b.svs", "scans\\c.h5", "case.1.a.ome.tif", "Mu\u0308ller", "typo"]
    table = read_slide_table(pl.DataFrame({"FILENAME": entries, "PATIENT": list("123456"), "mpp": [0.25] + [None] * 5}))
    slides = ["a", "b", "c", "case.1.a", "Mu\u0308ller", "case.1.b"]
    assert [table.patient(slide) for slide in slides] == [*"12345", "case.1.b"]
    assert (table.mpp("a"), table.mpp("b")) == (0.25, None)
    table.check(slides)
    assert "case.1.b" in caplog.text and "typo" in caplog.text
    with pytest.raises(InputError, match=r"none of the slides.*a, b.svs.*other"):
        table.check(["other"])


def test_a_slide_under_two_patients_is_refused():
    with pytest.raises(InputError, match="slide a two values of PATIENT: 1 in row 1 and 2 in row 3"):
        read_slide_table(pl.DataFrame({"FILENAME": ["a.svs", "a.svs", "a.h5"], "PATIENT": ["1", "1", "2"]}))


def test_tcga_barcodes_match_without_their_uuid(data):
    slide = "TCGA-DC-5869-01Z-00-DX1.ca8ffa5b-3881-4741-b0e3-5084dd9df536"
    assert read_slide_table(data / "tables/TCGA-CRC-DX_SLIDE.csv").listed_patient(slide) == "TCGA-DC-5869"
    assert read_slide_table(None).patient(slide) == "TCGA-DC-5869"


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        (["1,234.5", "2,000", "24.5"], ["1234.5", "2000", "24.5"]),
        (["1.234,5", "2.000", "\N{MINUS SIGN}24,5"], ["1234.5", "2000", "-24.5"]),
        (["1\N{NO-BREAK SPACE}234,5", "24,5"], ["1234.5", "24.5"]),
        (["1\N{NARROW NO-BREAK SPACE}200", "34 000.5", "7"], ["1200", "34000.5", "7"]),
        (["1 200", "3 4"], ["1 200", "3 4"]),
        (["2.5", "3,5"], ["2.5", "3.5"]),
        (["1.234", "2,5"], ["1.234", "2,5"]),
        (["1,234.5", "2,5"], ["1,234.5", "2,5"]),
    ],
)
def test_thousands_marks_go_only_where_the_column_leaves_no_doubt(typed, read):
    assert read_table(pl.DataFrame({"volume": typed})).values("volume").to_list() == read


@pytest.mark.parametrize("name", ["a.geojson", "a.json"])
def test_outlines_are_no_table(tmp_path, name):
    (tmp_path / name).write_text('[\n  {"type": "Feature", "geometry": {"type": "Point", "coordinates": [1, 2]}}]')
    with pytest.raises(InputError, match=r"is GeoJSON.*tilebank annotate"):
        read_table(tmp_path / name)
