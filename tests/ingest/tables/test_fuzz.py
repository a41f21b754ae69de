"""Any file gives a table or a named error, and whatever the csv module writes reads back."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile
from contextlib import suppress
from datetime import date

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import tilebank
from tests.fuzzing import mutated, rounds
from tests.ingest.tables.test_packed import tarred, zipped
from tests.ingest.tables.test_reading import write_xlsx
from tilebank import TilebankError
from tilebank.ingest.tables.read import read_table
from tilebank.ingest.tables.slide_table import read_slide_table

NAMES = ["patient", "PATIENT", "slide_id", "case", "age", "Age", "mpp", "train", "val", "test", "", "#", "^a.*$", "*"]
NAMES += ["column_1", "1", "é", " key", "value", "diagnosed"]
CELLS = ["P1", "P2", "S1", "S1.svs", "1", "2.5", "1,5", "1.234,5", "1 200", "-", "+", "NA", "", "", "Total", "years"]
CELLS += ["CDE_ID:5", "# a note", "Note: see below", "patient", "Patient ID", "24.03.2019", "'=A1", "1e999", "ü\n", '"']
SCRAPS = ['"', '""', ",", ";", "\t", "|", " ", "\n", "\r", "\r\n", "\ufeff", "\xa0", "\u2028", "\x1a", "#", "\0"]


def drawn_rows(rng):
    header = [rng.choice(NAMES[:3]), *rng.sample(NAMES, rng.randint(0, 4))]
    rows = [[rng.choice(CELLS[:4]), *rng.choices(CELLS, k=len(header) - 1)] for _ in range(rng.randint(0, 8))]
    rows.insert(0, header)
    for _ in range(rng.choice((0, 0, 1, 3))):
        odd = rng.choice((header, header[::-1], [], rng.choices(CELLS + NAMES, k=rng.randint(1, len(header) + 1))))
        rows.insert(rng.randint(0, len(rows)), odd)
    return rows


def written(rows, **dialect):
    csv.writer(text := io.StringIO(newline=""), **dialect).writerows(rows)
    return text.getvalue()


def drawn_text(rng):
    text = written(drawn_rows(rng), delimiter=rng.choice(",,;\t| "), quoting=rng.choice((0, 0, csv.QUOTE_ALL)))
    for _ in range(rng.choice((0, 0, 1, 4))):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(SCRAPS) + text[at:]
    return text.encode()


def as_text(rng, folder):
    text = drawn_text(rng)
    return "t.csv", mutated(text, rng) if rng.random() < 0.3 else text


def as_archive(rng, folder):
    packers = [gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=0)]
    packers += [lambda data: pa.compress(data, "zstd", asbytes=True), lambda data: tarred({"t.csv": data})]
    packers += [lambda data: zipped({"t.csv": data, "é/README": b"a"}, rng.choice((0, 8, 12, 14)))] * 3
    data = drawn_text(rng)
    for pack in rng.choices(packers, k=rng.randint(1, 2)):
        data = mutated(pack(data), rng, rng.choice((None, 600))) if rng.random() < 0.7 else pack(data)
    return "t.zip", data


def as_parquet(rng, folder):
    kinds = [["P1", "P2"], [1, None], [0.5, float("nan")], [date(2020, 1, 2), None], [b"\xff", b""], [[1], []]]
    kinds += [[{"a": "b"}, None], [True, False], [None, None]]
    frame = pl.DataFrame({"patient": kinds[0]} | {name: rng.choice(kinds) for name in rng.sample(NAMES[1:], 3)})
    frame.write_parquet(content := io.BytesIO(), compression=rng.choice(("uncompressed", "zstd", "snappy")))
    return "t.parquet", mutated(content.getvalue(), rng) if rng.random() < 0.8 else content.getvalue()


def as_workbook(rng, folder):
    path = write_xlsx(folder / "drawn.xlsx", first=drawn_rows(rng), second=[*drawn_rows(rng), [1.5, 7]])
    if (chance := rng.random()) < 0.5:
        return "t.xlsx", mutated(path.read_bytes(), rng) if chance < 0.2 else path.read_bytes()
    with zipfile.ZipFile(path) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    name, place = rng.choice(list(parts)), rng.choice((b"A0", b"B2", b"XFD9", b"ZZZZZZZ1", b"C4294967295"))
    parts[name] = rng.choice((mutated(parts[name], rng), parts[name].replace(b"<c ", b'<c r="%s" ' % place, 1)))
    return "t.xlsx", zipped(parts)


@pytest.mark.parametrize(("draw", "quick"), [(as_text, 80), (as_archive, 100), (as_parquet, 100), (as_workbook, 8)])
def test_any_file_gives_a_table_or_a_named_error(tmp_path, draw, quick):
    loaded = 0
    for _, rng in rounds(quick):
        name, content = draw(rng, tmp_path)
        (tmp_path / name).write_bytes(content)
        with suppress(TilebankError):
            table = read_table(tmp_path / name)
            assert {len(table.values(column)) for column in table.frame.columns} == {len(table.rows)}
            loaded += 1
            if draw is not as_workbook:
                read_slide_table(tmp_path / name)
    assert loaded


def test_any_table_gives_labels_or_a_named_error(tmp_path):
    loaded = 0
    for seed, rng in rounds(40):
        if seed % 40 == 0:
            store = tilebank.open(tmp_path / f"{seed}.bank", create=True)
            store.add(cohort="c", patient_id="P1", slide_id="S1", model="m", vectors=np.ones((1, 2)), recipe={"a": 1})
        name, content = rng.choice((as_text, as_text, as_text, as_parquet))(rng, tmp_path)
        (tmp_path / name).write_bytes(content)
        with suppress(TilebankError):
            store.add_labels(tmp_path / name, cohort="c", ahead=rng.random() < 0.5)
            loaded += 1
    assert loaded


def test_drawn_tables_read_as_the_csv_module_reads_them(tmp_path):
    words = ["years", "Total", "patient", "NA", "1", "2,5", "# a", "ü", "text", *' ,;|\t"\n\r']
    for seed, rng in rounds(100):
        width, place = rng.randint(1, 6), rng.randint(0, 6)
        rows = [[f"label_{n}" for n in range(width)]]
        for _ in range(rng.randint(1, 9)):
            rows.append(["".join(rng.choices(words, k=rng.randint(0, 4))).strip() for _ in range(width)])
        for number, row in enumerate(rows):
            row.insert(place, f"P{number}" if number else "patient_id")
        separator, quoting = rng.choice(",;\t|"), rng.choice((csv.QUOTE_MINIMAL, csv.QUOTE_ALL))
        text = written(rows, delimiter=separator, quoting=quoting)
        (tmp_path / "t.csv").write_bytes(text.encode(rng.choice(("utf-8", "utf-8-sig"))))
        frame = read_table(tmp_path / "t.csv").frame.fill_null("")
        expected = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))
        assert [frame.columns, *map(list, frame.rows())] == expected, seed
