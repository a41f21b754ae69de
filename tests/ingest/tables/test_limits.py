"""Wide tables load; what is past a limit, or cannot be read rightly, is refused for its true cause."""

import gzip
import os
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.ingest.patches.sets import write_anndata
from tests.ingest.tables.test_packed import zipped
from tests.ingest.tables.test_reading import CLEAN, ROWS, write_xlsx
from tilebank.errors import InputError
from tilebank.ingest.spots.expression import read_counts, read_genes
from tilebank.ingest.tables.read import read_table


def read(tmp_path, content, name="t.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(tmp_path / name)


@pytest.mark.parametrize("separator", ",\t")
def test_twenty_thousand_columns_load(tmp_path, separator):
    rows = [
        ["PATIENT", *(f"GENE{n}" for n in range(20_000))],
        ["P1", *map(str, range(20_000))],
        ["P2", *["NA"] * 20_000],
    ]
    table = read(tmp_path, "\n".join(map(separator.join, rows)))
    assert table.frame.columns == rows[0]
    assert [table.values(f"GENE{n}").to_list() for n in range(20_000)] == [[str(n), None] for n in range(20_000)]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('patient,msi\n1,MSS\n2,"MSS\n3,MSS\n', 3),
        ('patient,msi\n1,MSS\n2,"MSS', 3),
        ('patient,msi\n1,"two\nlines"\n2,"MSS\n3,MSS\n4,"MSI\n', 4),
        ('patient,msi\n1,"MSS\n2,MSS\n3,"MSI, high"\n4,5" mass\n', 2),
        ('patient,msi\n1,"MSS\n' + "2,MSS\n" * 50_000, 2),
    ],
    ids=range(5),
)
def test_a_stray_quote_is_named_with_its_line(tmp_path, text, line):
    with pytest.raises(InputError, match=f"line {line}: .* stray quote"):
        read(tmp_path, text)


def test_quotes_that_swallow_nothing_are_harmless(tmp_path):
    table = read(tmp_path, 'patient,note\n1,5" mass\n"2" , "two\nlines" \n')
    assert table.frame.rows() == [("1", '5" mass'), ("2", "two\nlines")]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "utf-32-le"])
def test_utf16_is_refused_as_such(tmp_path, encoding):
    with pytest.raises(InputError, match="not UTF-8"):
        read(tmp_path, CLEAN.encode(encoding))


@pytest.mark.parametrize("separator", " \t")
def test_rows_that_r_named_keep_their_columns(tmp_path, separator):
    text = '"PATIENT" "msi" "age"\n"1" "007" "MSS" 61.5\n"2" "7" "MSI-H" NA\n"3" "1.10" "MSS" 70\n'
    table = read(tmp_path, text.replace(" ", separator))
    assert list(zip(*map(table.values, ("PATIENT", "msi", "age")), strict=True)) == ROWS


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "patient,a\np," + "x" * 200_000, "131,072 characters in a cell of line 2"),
        (lambda: "patient,a\np," + "x" * 21_000_000, "20,000,000 characters in line 2"),
        (lambda: "patient" + ",a" * 300_000, "250,000 columns"),
        (lambda: "patient,a\n" + "\n" * 21_000_000, "20,000,000 rows"),
        (lambda: "patient" + ",a" * 20_000 + "\np,1" * 20_000, "200,000,000 cells"),
        (lambda: "patient" + ",a" * 5_000 + "\np,1" * 5_000, "cells that its rows leave out"),
        (lambda: gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"a,b")))), "packed more than 3 times"),
    ],
)
def test_text_past_a_limit_is_refused(tmp_path, make, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, make())


def with_part(path, name, change):
    with zipfile.ZipFile(path) as book:
        parts = {part: book.read(part) for part in book.namelist()}
    path.write_bytes(zipped(parts | {name: change(parts[name])}))
    return path


@pytest.mark.parametrize("column", [b"XFD", b"BZ"])
def test_a_stray_cell_is_blamed_and_spares_the_sheets_before_it(tmp_path, column):
    book = write_xlsx(tmp_path / "t.xlsx", data=[["patient", "v"], ["p", 1]], scratch=[["a"]])
    stray = b'<row r="1048576"><c r="%s1048576"><v>1</v></c></row></sheetData>' % column
    with_part(book, "xl/worksheets/2.xml", lambda xml: xml.replace(b"</sheetData>", stray))
    assert read_table(book).frame.rows() == [("p", "1")]
    with pytest.raises(InputError, match=r"sheet 'scratch'.*stray cell"):
        read_table(book, sheet="scratch")


def test_a_workbook_that_unpacks_without_end_is_refused(tmp_path):
    book = write_xlsx(tmp_path / "t.xlsx", data=[["patient", "v"], ["p", 1]])
    with pytest.raises(InputError, match="unpacks to more than 100 MB"):
        read_table(with_part(book, "xl/worksheets/1.xml", lambda xml: xml + b" " * 101_000_000))


def test_parquet_that_repeats_a_long_text_or_has_too_many_cells_is_refused(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(100_000, "i4"), ["x" * 100_000])
    for column in texts, pa.ListArray.from_arrays([0, len(texts)], texts):
        parquet.write_table(pa.table({"patient": column}), tmp_path / "t.parquet", store_schema=False)
        with pytest.raises(InputError, match="unpacks to more than 100 MB"):
            read_table(tmp_path / "t.parquet")
    parquet.write_table(pa.table({"patient": pa.nulls(21_000_000)}), tmp_path / "t.parquet")
    with pytest.raises(InputError, match="20,000,000 rows"):
        read_table(tmp_path / "t.parquet")


def test_counts_that_are_endless_elsewhere_or_out_of_bounds_are_refused(tmp_path):
    def refused(change, cause):
        write_anndata(tmp_path / "a.h5ad", ["s", "t"], ["A", "B"], [[1, 0], [0, 2]])
        with h5py.File(tmp_path / "a.h5ad", "r+") as file:
            del file["X/indices"]
            change(file["X"])
        with pytest.raises(InputError, match=cause):
            read_counts(tmp_path / "a.h5ad", ["s"])

    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["indices"] = [0, 1]
    refused(lambda x: x.create_dataset("indices", (10**11,), "i4", chunks=(1000,)), "unpacks to more than")
    refused(lambda x: x.update(indices=h5py.ExternalLink(tmp_path / "other.h5", "indices")), "has no X/indices")
    refused(lambda x: x.update(indices=[0, 2**30]), "is not AnnData")


def test_a_gene_list_is_names_and_nothing_else(tmp_path):
    (tmp_path / "g.txt.gz").write_bytes(gzip.compress(b"\xef\xbb\xbfERBB2\r\nESR1\r\nERBB2\r\n"))
    assert read_genes(tmp_path / "g.txt.gz") == ["ERBB2", "ESR1"]
    for content in b'"ERBB2"', b"[1]", b"[]", b"[" * 100_000, '["A"]'.encode("utf-16-le"):
        (tmp_path / "g.json").write_bytes(content)
        with pytest.raises(InputError, match=r"no gene list|not UTF-8"):
            read_genes(tmp_path / "g.json")


@pytest.mark.parametrize(
    "locale", [{"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}, {"PYTHONIOENCODING": "ascii"}]
)
def test_accents_pass_through_commands_in_an_ascii_locale(store, tmp_path, locale):
    def run(*arguments, stdin=""):
        command = [sys.executable, "-m", "tilebank", *arguments]
        done = subprocess.run(command, env=os.environ | locale, input=stdin.encode(), capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    store.add(cohort="c", patient_id="p", slide_id="s", model="m", vectors=np.ones((1, 2)), recipe={"weights": "m"})
    (table := tmp_path / "Köln.csv").write_text("patient,Größe\np,groß\n", "utf-8")
    bank = tmp_path / "study.bank"
    assert "größe,patient,text,1,0,groß (1)" in run("labels", bank, table, "--cohort", "c", "--column", "Größe")
    assert run("sql", bank, "-", stdin="select größe from patients where größe = 'groß'") == "größe\ngroß\n"
