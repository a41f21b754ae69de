import bz2
import gzip
import io
import lzma
import tarfile
import tracemalloc
import zipfile

import polars as pl
import pyarrow as pa
import pytest

from tests.ingest.tables.test_reading import CLEAN, ROWS, write_xlsx
from tilebank.errors import InputError
from tilebank.ingest.tables.read import read_table

TEXT = CLEAN.encode()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return packed.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


PACKED = {
    "t.csv.gz": gzip.compress(TEXT, mtime=0),
    "t.csv.bz2": bz2.compress(TEXT),
    "t.csv.xz": lzma.compress(TEXT),
    "t.csv.zst": pa.compress(TEXT, "zstd", asbytes=True),
    "t.csv.zip": zipped({"../t.csv.zip": TEXT}),
    "mac.ZIP": zipped({"a/": b"", "a/t.csv": TEXT, "__MACOSX/a/._t.csv": b"\0\5", "a/.DS_Store": b"\0"}),
    "twice.zip": zipped({"README.txt": b"Ask us.", "t.tsv.gz": gzip.compress(TEXT, mtime=0)}),
    "t.tar.gz": gzip.compress(tarred({"./._t.csv": b"\0\5", "./t.csv": TEXT}), mtime=0),
    "unpacked_by_the_browser.csv.gz": TEXT,
    "instrument.xls": TEXT,
}


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_table_reads_as_the_plain_one(tmp_path, name):
    (tmp_path / name).write_bytes(PACKED[name])
    assert read_table(tmp_path / name).frame.rows() == ROWS


def test_a_workbook_or_parquet_file_may_be_zipped(tmp_path):
    book = write_xlsx(tmp_path / "t.xlsx", a=[["patient", "v"], ["p", 1]], b=[["patient", "v"], ["p", 2]])
    (tmp_path / "book.zip").write_bytes(zipped({"t.xlsx": book.read_bytes()}))
    assert read_table(tmp_path / "book.zip", sheet="b").frame.rows() == [("p", "2")]
    pl.DataFrame({"patient": ["p"], "v": [3]}).write_parquet(content := io.BytesIO())
    (tmp_path / "frame.zip").write_bytes(zipped({"t.parquet": content.getvalue()}))
    assert read_table(tmp_path / "frame.zip").frame.rows() == [("p", "3")]


def test_of_several_tables_the_clinical_one_is_read_or_one_is_asked_for(tmp_path, caplog):
    caplog.set_level("INFO")
    other = b"patient\tsmoker\np\tyes\n"
    (gdc := tmp_path / "gdc.tar.gz").write_bytes(gzip.compress(tarred({"exposure.tsv": other, "clinical.tsv": TEXT})))
    assert read_table(gdc).frame.rows() == ROWS
    assert "Reading clinical.tsv of gdc.tar.gz; it holds exposure.tsv" in caplog.text
    assert read_table(gdc, sheet="exposure.tsv").frame.rows() == [("p", "yes")]
    with pytest.raises(InputError, match=r"holds no file 'x\.tsv'"):
        read_table(gdc, sheet="x.tsv")
    (tmp_path / "two.zip").write_bytes(zipped({"a.csv": TEXT, "b.txt": other}))
    with pytest.raises(InputError, match=r"several files: a\.csv, b\.txt"):
        read_table(tmp_path / "two.zip")


@pytest.mark.parametrize("name", list(PACKED)[:8])
def test_a_packed_table_that_was_cut_short_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(PACKED[name][:-12])
    with pytest.raises(InputError, match="is not a whole"):
        read_table(tmp_path / name)


def test_what_unpacks_without_end_is_refused_before_it_is_held(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"patient,a\np,") + gzip.compress(b"x" * 10**7) * 20)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="unpacks to more than 100 MB"):
            read_table(tmp_path / "t.csv.gz")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_published_zipped_tables_load(data):
    path = data / "tcga/tcga_brca_subset.csv.zip"
    with zipfile.ZipFile(path) as archive:
        expected = pl.read_csv(archive.read(archive.namelist()[0]), infer_schema=False)
    assert read_table(path).frame.rows() == expected.rows()
