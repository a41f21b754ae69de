"""The writer of computed tile columns."""

import numpy as np
import pyarrow as pa
import pytest

from tests.store.makers import data_files, fill
from tilebank.errors import ConflictError
from tilebank.store.records import Computation, Grid, Vectors
from tilebank.store.write.tile_columns import read_blob, write_tile_columns


def write(store, columns, slides=("a", "b"), name="kind", made_by=None, **options):
    grids = store.bank.snapshot.find(Grid, cohort="c", slide_id=slides)
    tables = ((grid, pa.table(columns)) for grid in grids)
    return write_tile_columns(store.bank, name, ["c"], tables, made_by or {"command": "cluster", "seed": 3}, **options)


def values(store, column):
    return store.sql(f"select {column} from tiles order by slide_id, x").to_series().to_list()


def test_a_column_is_one_version_and_is_replaced_with_its_companions(store):
    fill(store, "ab")
    before, vectors = store.version, store.bank.snapshot.find(Vectors)
    first = {"kind": ["u", "v", None, "u"], "kind_u": np.float32([1, 0, 0, 0.5])}
    assert write(store, first, blobs={"centres": b"\x00\xff"}) == before + 1
    assert values(store, "kind") == ["u", "v", None, "u"] * 2 and values(store, "kind_u") == [1, 0, 0, 0.5] * 2
    assert store.bank.snapshot.get(Computation, "c", "kind").made_by == {
        "command": "cluster",
        "seed": 3,
        "version": before,
    }
    assert read_blob(store.bank.snapshot, "c", "kind", "centres") == b"\x00\xff"
    files = data_files(store)
    assert write(store, first, blobs={"centres": b"\x00\xff"}) == before + 1 and data_files(store) == files

    write(store, {"kind": np.int8([3, 2, 1, 0])}, slides=["a"])
    assert values(store, "kind") == [3, 2, 1, 0, *[None] * 4]
    assert "kind_u" not in store.sql("select * from tiles").columns
    write(store, {"kind": [7, 7, 7, 7]}, slides=["b"], keep_others=True)
    assert store.publish().to_table()["kind"].to_pylist() == values(store, "kind") == [3, 2, 1, 0, 7, 7, 7, 7]
    assert store.bank.snapshot.find(Vectors) == vectors


def test_a_name_that_means_something_else_is_refused_and_leaves_nothing(store):
    fill(store, "ab")
    store.derive("grade", "1", cohort="c")
    write(store, {"kind": [1] * 4, "kind_u": [0.5] * 4})
    version, files = store.version, data_files(store)
    for name, cause in (("x", "fixed"), ("M", "model"), ("grade", "patient label"), ("kind_u", "the kind columns")):
        with pytest.raises(ConflictError, match=cause):
            write(store, {name: [1] * 4}, name=name)
    with pytest.raises(ConflictError, match="fixed"):
        write(store, {"slide": [1] * 4, "slide_id": [1] * 4}, name="slide")
    with pytest.raises(ConflictError, match="int64 on other slides"):
        write(store, {"kind": [0.5] * 4}, slides=["a"], keep_others=True)
    assert (store.version, data_files(store)) == (version, files)
