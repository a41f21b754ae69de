"""One matrix of slide vectors with its ids, in each form that people publish."""

import pickle

import h5py
import numpy as np
import polars as pl
import pytest

from tests.ingest.importers.test_import import noise, stored, write_h5
from tilebank.errors import InputError

IDS = ["007", "S2", "TCGA-AA-0001-01Z-00-DX1.AB12"]
MATRIX = noise(dim=12)[:3]


def npy_with(name, write):
    def save(folder, ids, matrix):
        np.save(folder / "embeddings.npy", matrix)
        write(folder / name, ids)

    return save


def numbered(ids, matrix, id_column="slide_id", prefix=""):
    """In the order of text, where 10 comes before 2."""
    return pl.DataFrame({id_column: ids} | dict(sorted((f"{prefix}{n}", v) for n, v in enumerate(matrix.T))))


def save_h5(folder, ids, matrix):
    with h5py.File(folder / "all.h5", "w") as file:
        file["features"], file["slide_ids"] = matrix[None], ids


def save_pt(folder, ids, matrix, pack=lambda ids, matrix: {"embeddings": matrix, "filenames": ids}):
    import torch

    torch.save(pack(ids, torch.tensor(matrix)), folder / "all.pt")


FORMS = {
    "npy and npy": npy_with("ids.npy", np.save),
    "npy and txt": npy_with("embeddings_ids.txt", lambda path, ids: path.write_text("\r\n".join(ids) + "\n")),
    "npy and csv": npy_with("ids.csv", lambda path, ids: pl.DataFrame({"slide_id": ids}).write_csv(path)),
    "npy and csv without a header": npy_with("ids.csv", lambda path, ids: path.write_text("\n".join(ids))),
    "npz": lambda to, ids, matrix: np.savez(to / "all.npz", embeddings=matrix, ids=[f"a/{i}.svs" for i in ids]),
    "h5": save_h5,
    "pt": save_pt,
    "pt of a pair": lambda *given: save_pt(*given, pack=lambda ids, matrix: (ids, matrix)),
}
TABLES = {
    "parquet of lists": lambda to, ids, m: pl.DataFrame({"id": ids, "v": list(m)}).write_parquet(to / "all.parquet"),
    "parquet of columns": lambda to, *given: numbered(*given, prefix="feat_").write_parquet(to / "all.parquet"),
    "csv of columns": lambda to, *given: numbered(*given).write_csv(to / "all.csv"),
    "csv of pandas": lambda to, *given: numbered(*given, id_column="").write_csv(to / "all.csv"),
    "csv with decimal commas": lambda to, *given: numbered(*given).write_csv(
        to / "all.csv", separator=";", decimal_comma=True
    ),
    "csv of lists": lambda to, ids, m: pl.DataFrame({"slide": ids, "v": map(str, m.tolist())}).write_csv(to / "a.csv"),
}
EVERY = FORMS | TABLES


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.mark.parametrize("form", EVERY)
def test_each_row_is_its_slides_vector_and_a_bad_one_costs_only_itself(store, folder, form):
    EVERY[form](folder, [*IDS, "S4"], np.vstack([MATRIX, MATRIX[0] * np.nan]))
    with pytest.raises(InputError, match=r"1 file could not be imported.\n.*, row 4 \(S4\): It holds NaN"):
        store.import_features(folder, cohort="c", model="m")
    found = store.sql("select slide_id, patient_id, m from tiles order by 1")
    assert found["slide_id"].to_list() == IDS and found["patient_id"][2] == "TCGA-AA-0001"
    assert np.array_equal(found["m"].to_list(), MATRIX)
    assert stored(store, "m", "S2")[0].layout == "slide"


@pytest.mark.parametrize("form", EVERY)
def test_repeated_ids_are_refused(store, folder, form):
    EVERY[form](folder, ["S1", "S2", "S2"], MATRIX)
    with pytest.raises(InputError, match="rows 2 and 3 have the same id, S2"):
        store.import_features(folder, cohort="c", model="m")
    assert not store.bank.refresh().models


@pytest.mark.parametrize("form", FORMS)
def test_another_number_of_ids_is_refused(store, folder, form):
    FORMS[form](folder, IDS[:2], MATRIX)
    with pytest.raises(InputError, match="3 vectors, but 2 ids"):
        store.import_features(folder, cohort="c", model="m")


def test_a_matrix_serves_probe_and_train_and_grows(store, folder, tmp_path):
    high = np.arange(40) % 2
    matrix = (np.random.default_rng(0).standard_normal((40, 6)) + 3 * high[:, None]).astype("f4")
    table = numbered([f"S{n}" for n in range(40)], matrix).with_columns(case_id=pl.format("P{}", pl.int_range(40)))
    for rows, states in (30, {"imported": 30}), (40, {"imported": 10, "unchanged": 30}):
        table.head(rows).write_parquet(folder / "all.parquet")
        report = store.import_features(folder / "all.parquet", cohort="c", model="m")
        assert dict(report["state"].value_counts().rows()) == states
    store.add_labels(pl.DataFrame({"patient": table["case_id"], "y": np.where(high, "b", "a")}), cohort="c")
    store.probe(cohort="c", label="y", models="m", out=tmp_path / "probe")
    store.train(cohort="c", label="y", model="m", folds=2, epochs=1, out=tmp_path / "train")
    for run in "probe", "train":
        assert pl.read_csv(tmp_path / run / "predictions.csv")["patient_id"].n_unique() == 40


def test_nothing_is_unpickled(store, folder):
    class Trap:
        def __reduce__(self):
            return (folder / "sprung").touch, ()

    (folder / "titan.pkl").write_bytes(pickle.dumps({"embeddings": MATRIX, "filenames": [Trap()]}))
    np.savez(folder / "all.npz", embeddings=MATRIX, ids=np.array([Trap()] * 3))
    FORMS["npy and npy"](folder, np.array([Trap()] * 3), MATRIX)
    save_pt(folder, [Trap()] * 3, MATRIX)
    for name in "titan.pkl", "all.npz", "embeddings.npy", "all.pt":
        with pytest.raises(InputError, match="could run code"):
            store.import_features(folder / name, cohort="c", model="m")
    assert not (folder / "sprung").exists()


def test_a_matrix_without_ids_is_no_slide_but_a_named_array_is(store, folder):
    np.save(folder / "embeddings.npy", MATRIX)
    with pytest.raises(InputError, match=r"Put them in embeddings_ids\.txt"):
        store.import_features(folder, cohort="c", model="m")
    (folder / "embeddings.npy").rename(folder / "S1.npy")
    assert store.import_features(folder, cohort="c", model="m")["tiling", "tiles"].rows() == [("unplaced", 3)]


def test_tables_and_arrays_beside_a_tools_files_are_left_alone(store, folder):
    write_h5(folder / "S1.h5", noise())
    np.save(folder / "coords.npy", MATRIX)
    numbered(["a", "a", "b"], MATRIX).write_parquet(folder / "tiles.parquet")
    for name in "log.csv", "old.zip", "args.pkl":
        (folder / name).write_bytes(b"\xff")
    assert store.import_features(folder, cohort="c", model="m")["slide_id"].to_list() == ["S1"]


@pytest.mark.parametrize("code", [0xD800, 0x110000])
def test_ids_that_are_no_text_are_refused(store, folder, code):
    np.savez(folder / "all.npz", embeddings=MATRIX, ids=np.array([65, 66, code], "u4").view("U1"))
    with pytest.raises(InputError, match=r"all\.npz: (The id of row 3|It is damaged)"):
        store.import_features(folder, cohort="c", model="m")
