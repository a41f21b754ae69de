import shutil
from datetime import timedelta

import lancedb
import numpy as np
import pytest

import tilebank
from tests.store.makers import add, contents, expected, fill, places, rows_of, vectors


def plain(store):
    return lancedb.connect(store.bank.folder.root).open_table("tiles")


def test_plain_lancedb_reads_and_searches_it(store, cli):
    fill(store, "ab")
    add(store, "a", model="only_a", tile_labels={"Kind": list("wxyz")})
    cli("publish", store.bank.location)
    [hit] = plain(store).search(vectors("b/m")[2], vector_column_name="m").limit(1).to_list()
    assert (hit["slide_id"], hit["x"], hit["only_a"], hit["kind"]) == ("b", 512, None, None)
    assert store.table().search().where("kind = 'z'").to_list()[0]["x"] == 768


@pytest.mark.parametrize("vandalism", ["optimize", "drop", "delete"])
def test_an_outsider_loses_nothing(store, vandalism):
    fill(store, "abc").publish()
    if vandalism == "optimize":
        plain(store).optimize(cleanup_older_than=timedelta(0), delete_unverified=True)
    elif vandalism == "drop":
        lancedb.connect(store.bank.folder.root).drop_table("tiles")
    else:
        plain(store).delete("x = 256")
    assert store.verify().ok
    assert contents(store) == rows_of(store.publish()) == expected(*"abc")


def test_an_index_survives_changes_and_finds_what_they_add(store):
    def big(slide, model="m", **options):
        add(
            store, slide, model=model, vectors=vectors(slide + model + str(options), 300, 16), xy=places(300), **options
        )

    def nearest(query):
        return (
            store.publish().to_table(["slide_id"], nearest={"column": "m", "q": query, "k": 1})["slide_id"].to_pylist()
        )

    big("a"), big("b"), big("c", model="late")
    store.publish().create_index("m", "IVF_FLAT", num_partitions=2, metric="l2")
    big("c"), big("d"), big("b", replace=True), big("a", model="new")
    store.remove(model="late")
    for slide, name in [("a", "am{}"), ("c", "cm{}"), ("d", "dm{}"), ("b", "bm{'replace': True}")]:
        assert nearest(vectors(name, 300, 16)[7].astype(np.float32)) == [slide]
    assert store.publish().has_index and rows_of(store.publish()) == contents(store)
    store.forget(cohort="c", patient="p-a")
    assert [index.details["metric_type"] for index in store.publish().describe_indices()] == ["L2"]
    assert nearest(vectors("am{}", 300, 16)[7].astype(np.float32)) != ["a"]


def test_an_indexed_table_gets_back_what_was_dropped_from_it(store):
    add(store, "a", vectors=vectors("a", 300, 16), xy=places(300))
    add(store, "b", model="other")
    store.publish().create_index("m", "IVF_FLAT", num_partitions=2, metric="l2")
    store.tag("whole")
    store.remove(model="other")
    store.restore("whole")
    store.publish().drop_columns(["patient_id"])
    assert store.publish().has_index and rows_of(store.publish()) == contents(store)
    dataset = store.publish()
    field = dataset.schema.field("patient_id")
    dataset.drop_columns(["patient_id"])
    dataset.add_columns([field])  # as a publisher leaves it that is killed halfway
    assert rows_of(store.publish()) == contents(store)


def test_publishing_ends_beside_a_busy_writer_and_rewrites_only_its_slides(store, monkeypatch):
    fill(store, "ab").publish()
    rival, names, refresh = tilebank.open(store.bank.location), iter("cdef"), store.bank.refresh
    monkeypatch.setattr(store.bank, "refresh", lambda: (add(rival, next(names)), refresh())[1])
    dataset = store.publish()
    assert rows_of(dataset) == expected(*"abc")
    change = dataset.read_transaction(dataset.version).operation
    assert (len(change.new_fragments), change.updated_fragments) == (1, [])


def test_a_moved_store_publishes_again(store, tmp_path):
    fill(store, "ab").publish()
    moved = tilebank.open(shutil.move(store.bank.folder.root, tmp_path / "moved"))
    assert rows_of(moved.publish()) == expected("a", "b")


def test_an_empty_store_publishes_and_a_current_table_is_left_alone(store):
    assert store.publish().count_rows() == 0
    assert store.publish().version == 1
