import multiprocessing
import os
import pickle
from pathlib import Path

import lance
import numpy as np
import polars as pl
import pytest
import torch

import tilebank
from tests.store.makers import add, contents, data_files, expected, fill, places, vectors
from tests.store.torture import torture
from tilebank.errors import ConflictError, InputError, StoreError
from tilebank.store.bank import Bank
from tilebank.store.ledger import table
from tilebank.store.records import Grid, Vectors


@pytest.mark.parametrize(
    ("dim", "given", "stored"), [(1, "f2", "f2"), (3, "f4", "f4"), (200, "f2", "f2"), (5, "f8", "f4")]
)
def test_rows_are_sorted_by_place_and_read_back_as_lance_reads_them(store, dim, given, stored):
    values = vectors("a", 4, dim).astype(given)
    add(store, "s", vectors=values, xy=[[256, 256], [0, 256], [256, 0], [0, 0]])
    snapshot = store.bank.snapshot
    flat = snapshot.read(*snapshot.find(Vectors))
    assert flat.dtype == stored
    assert flat.tolist() == values[::-1].tolist() == contents(store)["c", "p-s", "s", "m"]
    assert snapshot.read(*snapshot.find(Grid)).tolist() == [[0, 0], [256, 0], [0, 256], [256, 256]]


def test_a_torch_tensor_is_stored(store):
    add(store, "s", vectors=torch.ones(4, 2, dtype=torch.bfloat16, requires_grad=True))
    assert contents(store) == {("c", "p-s", "s", "m"): [[1, 1]] * 4}


def test_a_new_model_adds_files_and_rewrites_none(store):
    before = data_files(fill(store, "ab"))
    add(store, "a", model="other")
    assert before.items() < data_files(store).items() and len(data_files(store)) == len(before) + 1
    assert contents(store) == expected("a", "b") | expected("a", model="other")


def test_adding_the_same_again_changes_nothing_and_other_values_need_replace(store):
    add(store, "s")
    add(store, "s")
    with pytest.raises(ConflictError, match="already has other m vectors"):
        add(store, "s", vectors=vectors("new"))
    assert (store.version, len(data_files(store))) == (1, 2)
    add(store, "s", vectors=vectors("new", 2), xy=places(2), replace=True)
    assert contents(store) == {("c", "p-s", "s", "m"): vectors("new", 2).tolist()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": {"weights": "run-18"}}, "weights: stored run-17, given run-18"),
        ({"recipe": None}, "weights: stored run-17, given nothing"),
        ({"vectors": vectors("b", dim=7)}, "width: stored 6, given 7"),
        ({"vectors": vectors("b").astype("f4")}, "stored float16, given float32"),
        ({"slide": "a", "patient": "someone"}, "belongs to patient p-a, not someone"),
        ({"model": "x"}, "a fixed column"),
        ({"tile_labels": {"M": list("abcd")}}, "both a model and a tile label"),
        ({"cohort": "a+b"}, "pooling"),
    ],
)
def test_a_clash_is_refused_with_the_difference(store, options, message):
    add(store, "a", recipe={"weights": "run-17"})
    with pytest.raises(ConflictError, match=message):
        add(store, **{"slide": "b", "recipe": {"weights": "run-17"}} | options)
    assert (store.refresh().version, len(data_files(store))) == (1, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"vectors": np.full((4, 2), bad, t)}, "NaN")
            for bad in (np.nan, -np.nan, np.inf, -np.inf)
            for t in ("f2", "f4")
        ),
        ({"vectors": np.full((4, 2), 1e300)}, "infinity"),
        ({"vectors": np.ones(4)}, "shaped"),
        ({"vectors": np.ones((0, 3)), "xy": None}, "at least one"),
        ({"vectors": [["a"]] * 4}, "numbers"),
        ({"xy": places(3)}, "differ in rows"),
        ({"xy": np.zeros((4, 2))}, "two tiles at"),
        ({"xy": places() * np.nan}, "finite"),
        ({"patient": 7}, "must be text"),
        ({"tile_labels": {"kind": ["a", 1, 2, 3]}}, "a text or a number"),
        ({"tile_labels": {"kind": ["a"]}}, "differ in rows"),
        ({"tile_um": -1}, "positive"),
        ({"recipe": {"weights": object()}}, "must be a dict"),
    ],
)
def test_bad_input_is_named(store, options, message):
    with pytest.raises(InputError, match=message):
        add(store, "s", **options)
    assert store.refresh().version == 0


def test_a_batch_is_one_version_or_nothing(store):
    with pytest.raises(ZeroDivisionError), store.batch():
        add(store, "a")
        raise ZeroDivisionError
    assert (store.version, data_files(store)) == (0, {})
    fill(store, "abc")
    assert (store.version, contents(store)) == (1, expected(*"abc"))


def test_vectors_on_stored_tiles_join_their_tiling(store):
    add(store, "s", tiling="theirs")
    add(store, "s", model="mine", vectors=vectors("v", 2), xy=places(2))
    add(store, "s", model="apart", xy=places() + 7)
    assert {v.model: v.tiling for v in store.bank.snapshot.find(Vectors)} == {
        "m": "theirs",
        "mine": "theirs",
        "apart": "256um",
    }


def test_later_tile_labels_leave_the_others(store):
    add(store, "s", tile_labels={"kind": list("wxyz")})
    add(store, "s", model="n", tile_labels=pl.DataFrame({"score": [1, 2, 3, 4]}))
    assert store.sql("select kind, score from tiles order by x").rows() == list(zip("wxyz", [1, 2, 3, 4], strict=True))


def test_ids_stay_text_and_never_become_paths(store, tmp_path):
    ids = ["007", "7", "../../up", 'o\'clock "3"', "病理", "=1+1", "a\nb"]
    assert contents(fill(store, ids, cohort="../x")) == expected(*ids, cohort="../x")
    assert os.listdir(tmp_path) == ["study.bank"]


def test_a_handle_advances_on_its_own_writes_and_on_refresh(store):
    other = pickle.loads(pickle.dumps(store))
    add(store, "a")
    assert (other.version, other.refresh().version) == (0, 1)


def test_generations_roll_over_and_old_ones_go(store, monkeypatch):
    monkeypatch.setattr(table, "COMMITS_PER_GENERATION", 7)
    monkeypatch.setattr(table, "SMALL_FRAGMENT", 5)
    monkeypatch.setattr(table, "RECENT_ROWS", 10)
    reader = tilebank.open(store.bank.location)
    for number in range(16):
        add(store, f"s{number}")
        if number % 5 == 0:
            assert reader.refresh().version == number + 1
    assert os.listdir(store.bank.folder.uri("ledger")) == ["2"]
    assert contents(reader) == expected(*(f"s{number}" for number in range(16)))
    assert contents(tilebank.open(f"{store.bank.location}@2")) == expected("s0", "s1")


def test_writers_that_are_killed_beside_gc_and_forget_lose_nothing(tmp_path):
    _, faults = torture(tmp_path / "s", tmp_path, writers=3, kills=12, pace=0.1)
    assert not any(faults.values()), faults


def test_a_forked_child_can_write(store):
    fill(store, "a").status()
    child = multiprocessing.get_context("fork").Process(target=add, args=(store, "b"), daemon=True)
    child.start()
    child.join(60)
    assert contents(store.refresh()) == expected("a", "b")


def test_a_newer_format_is_refused_by_name(store):
    uri = store.bank.folder.uri("ledger", 0)
    lance.dataset(uri).update_schema_metadata({"tilebank_format": "2"})
    with pytest.raises(StoreError, match=r"format 2, and this tilebank reads format 1\. Upgrade"):
        tilebank.open(store.bank.location)


def test_a_store_that_is_created_later_reads_as_empty_until_its_first_write(tmp_path):
    bank = Bank(tmp_path / "new", create="later")
    assert (bank.refresh().version, bank.snapshot.models, os.listdir(tmp_path)) == (0, {}, [])
    add(tilebank.open(tmp_path / "new", create=True), "a")
    bank.commit(lambda _: [], "nothing")
    assert list(bank.snapshot.models) == ["m"]


def test_a_wrong_place_is_named(tmp_path, cli):
    (tmp_path / "thesis.docx").touch()
    with pytest.raises(StoreError, match="holds other files"):
        tilebank.open(tmp_path, create=True)
    with pytest.raises(StoreError, match="Cannot create"):
        tilebank.open(tmp_path / "thesis.docx", create=True)
    assert "There is no store at" in cli("status", tmp_path / "typo", status=1).stderr
    assert os.listdir(tmp_path) == ["thesis.docx"]


def test_a_file_system_without_hard_links_is_refused(tmp_path, monkeypatch):
    def link(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(StoreError, match="no hard links"):
        tilebank.open(tmp_path / "exfat", create=True)


def test_files_respect_the_umask(tmp_path):
    before = os.umask(0o002)
    try:
        fill(tilebank.open(tmp_path / "lab@site", create=True), "a").publish()
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path(tmp_path).rglob("*")} == {0o664, 0o775}
