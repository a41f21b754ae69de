import csv
import re
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import pytest

import tilebank
from tests.ingest.importers.test_import import stored
from tilebank.errors import InputError, QueryError

SLIDES = ["case.1.a", "Müller 2 (HE)", "o'clock [3]", "../2024/17", "=1+1", "A", "a", "long" * 70]
PATIENTS = ["007", "7", "7", "=cmd()", "p", "q", "r", "s"]
XY = np.array([(x, y) for y in range(2) for x in range(3)]) * 256.0 + (70_000.3, 0)


def vectors(slide, model):
    return np.random.default_rng([SLIDES.index(slide), ord(model)]).standard_normal((len(XY), 4)).astype("f2")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    store = tilebank.open(tmp_path_factory.mktemp("source") / "bank", create=True)
    with store.batch():
        for slide, patient in zip(SLIDES, PATIENTS, strict=True):
            for model in "ab":
                ids = {"cohort": "c", "patient_id": patient, "slide_id": slide, "model": model}
                store.add(
                    **ids, vectors=vectors(slide, model), xy=XY, tile_um=256, tile_labels={"spot": list("uvwxyz")}
                )
        store.add(cohort="d", patient_id="7", slide_id="a", model="a", vectors=vectors("A", "b"), xy=XY, tile_um=256)
        store.add(cohort="bare", patient_id="1", slide_id="1", model="a", vectors=vectors("a", "b"))
    patients = list(dict.fromkeys(PATIENTS))
    store.add_labels(
        pl.DataFrame({"patient": patients, "msi": ["MSS", "MSI"] * 3 + ["MSS"], "age": range(7)}), cohort="c"
    )
    return store


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("format", "table"),
    [("stamp", "slide_table.csv"), ("trident", "slides.csv"), ("clam", "slides.csv"), ("parquet", "slides.parquet")],
)
def test_export_then_import_gives_equal_ids_and_values_and_places_within_a_pixel(
    source, store, tmp_path, format, table
):
    out = tmp_path / "out"
    files = source.export(out, model="a+b", format=format, cohort="c", mpp=0.2517)["file"]
    assert len({file.casefold() for file in files}) == len(SLIDES) and all(file.count("/") == 1 for file in files)
    imported = store.import_features(out, cohort="c", model="ab", slide_table=out / table)
    patients = dict(imported.select("slide_id", "patient_id").rows())
    assert patients == dict(zip(SLIDES, PATIENTS, strict=True))
    for slide in SLIDES:
        grid, xy, values = stored(store, "ab", slide)
        assert (grid.tiling, grid.tile_um) == ("256um", 256)
        assert np.array_equal(values, np.c_[vectors(slide, "a"), vectors(slide, "b")])
        assert np.abs(xy - XY).max() <= 0.2517 / 2


def test_stamp_gets_its_attributes_and_tables(source, cli, tmp_path):
    options = ["--cohort", "c", "--where", "age < 6", "--patients", 4, "--stratify", "msi", "--label", "msi"]
    cli("export", source.bank.location, tmp_path, "--model", "a", "--format", "stamp", *options)
    clinical, slides = read_rows(tmp_path / "clini_table.csv"), read_rows(tmp_path / "slide_table.csv")
    assert sorted(row["msi"] for row in clinical) == ["MSI", "MSI", "MSS", "MSS"] and "age" not in clinical[0]
    assert {row["PATIENT"] for row in slides} == {row["PATIENT"] for row in clinical}
    assert {row["FILENAME"] for row in slides} == {path.name for path in (tmp_path / "features").iterdir()}
    with h5py.File(tmp_path / "features" / slides[0]["FILENAME"]) as file:
        assert (file.attrs["tile_size_um"], file.attrs["feat_type"], file["feats"].dtype) == (256, "tile", "f2")
        assert "stamp_version" not in file.attrs


def test_clam_gets_float32_tensors_a_label_column_and_no_formula(source, tmp_path):
    import torch

    source.export(tmp_path, model="a", format="clam", cohort="c", labels=["msi"], mpp=0.5)
    rows = read_rows(tmp_path / "slides.csv")
    assert {"case_id": "007", "slide_id": "case.1.a", "label": "MSS"}.items() <= rows[0].items()
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert all(torch.load(tmp_path / f"pt_files/{row['slide_id']}.pt").dtype == torch.float32 for row in rows)


def test_parquet_reads_as_one_table(source, tmp_path):
    source.export(
        tmp_path, model="a", format="parquet", cohort=source.cohort("c").keep(["7"]), labels=["spot", "msi", "age"]
    )
    tiles = pl.read_parquet(tmp_path / "tiles").filter(slide_id=SLIDES[1])
    assert np.array_equal(tiles["a"].to_numpy(), vectors(SLIDES[1], "a")) and "".join(tiles["spot"]) == "uvwxyz"
    assert pl.read_parquet(tmp_path / "patients.parquet").select("patient_id", "msi", "age").rows() == [("7", "MSI", 1)]


def test_two_cohorts_patients_never_merge(source, tmp_path):
    source.export(tmp_path, model="a", format="stamp", cohort="c+d")
    slides = {row["FILENAME"]: row["PATIENT"] for row in read_rows(tmp_path / "slide_table.csv")}
    assert len(slides) == 9 and slides["d+a.h5"] == "d+7" and slides["c+o'clock [3].h5"] == "c+7"


@pytest.mark.parametrize("format", ["stamp", "trident", "parquet"])
def test_slide_vectors_travel_too(store, tmp_path, format):
    with h5py.File(tmp_path / "s.h5", "w") as file:
        file["features"] = np.arange(4, dtype="f4")
    store.import_features(tmp_path / "s.h5", cohort="c", model="m")
    store.export(tmp_path / "out", model="m", format=format)
    store.import_features(tmp_path / "out", cohort="c", model="again")
    grid, _, values = stored(store, "again")
    assert grid.layout == "slide" and values.tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "trident", "cohort": "c"}, "--mpp"),
        ({"format": "stamp", "cohort": "bare"}, "needs coordinates"),
        ({"format": "stamp", "cohort": "c+d", "model": "b"}, "b is missing for 1 slide"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_any_file(source, tmp_path, options, cause):
    with pytest.raises(QueryError, match=cause):
        source.export(tmp_path / "out", **{"model": "a"} | options)
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_files_is_refused(source, tmp_path):
    (tmp_path / "old.h5").touch()
    with pytest.raises(InputError, match="not empty"):
        source.export(tmp_path, model="a", format="stamp", cohort="c")


@pytest.mark.parametrize("format", ["stamp", "trident", "clam", "parquet"])
def test_only_the_labels_named_leave(store, cli, tmp_path, format):
    (tmp_path / "ward-qx7").mkdir()
    with h5py.File(tmp_path / "ward-qx7/s.h5", "w") as file:
        file["features"], file["coords"] = np.ones((2, 4), "f4"), np.array([[0, 0], [512, 0]])
    store.import_features(tmp_path / "ward-qx7", cohort="c", model="m", mpp=0.5, tile_um=256)
    store.labels(pl.DataFrame({"patient_id": ["s"], "full_name": ["Jane Doe"], "grade": ["G3-high"]}), cohort="c")

    def export(name, *options):
        said = cli("export", store.bank.location, tmp_path / name, "--model", "m", "--format", format, *options).stderr
        files = [path for path in (tmp_path / name).rglob("*") if path.is_file()]
        tables = [pl.read_parquet(path).rows(named=True) for path in files if path.suffix == ".parquet"]
        return said, str([tables, *map(Path.read_bytes, files)])

    said, written = export("bare")
    assert "--label" in said and not re.search("Jane|full_name|G3-high|ward-qx7", written)
    said, written = export("named", "--label", "grade")
    assert "Labels: grade." in said and "G3-high" in written and not re.search("Jane|full_name|ward-qx7", written)


def test_tile_labels_leave_only_if_named(source, tmp_path):
    source.export(tmp_path, model="a", format="parquet", cohort="c", labels=["msi"])
    assert pl.read_parquet(tmp_path / "tiles").columns == ["cohort", "patient_id", "slide_id", "x", "y", "a"]
