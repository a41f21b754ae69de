"""verify and gc."""

import os
import random
import time
from dataclasses import replace
from pathlib import Path

import pytest

import tilebank
from tests.store.makers import add, contents, data_files, expected, fill, rows_of, vectors
from tests.store.rough import flip
from tilebank.errors import MissingDataError, StoreError
from tilebank.store.ledger.events import encode
from tilebank.store.records import Vectors
from tilebank.store.write import batch


def file_of(store, slide):
    return Path(store.bank.folder.file(store.bank.snapshot.find(Vectors, slide_id=slide)[0].file))


def disk(store):
    return sum(path.stat().st_size for path in Path(store.bank.folder.root).rglob("*") if path.is_file())


def test_a_flipped_bit_anywhere_in_a_data_file_is_found(store):
    add(store, "s", tile_labels={"kind": list("wxyz")})
    for name, size in data_files(store).items():
        path = Path(store.bank.folder.file(name))
        for bit in [0, size * 8 - 1, *random.Random(0).sample(range(size * 8), 3)]:
            flip(path, bit)
            assert store.verify().damage["file"].to_list() == [name]
            flip(path, bit)
    assert store.verify().ok and contents(store) == expected("s")


def test_damage_is_named_refused_on_read_and_repaired_by_adding_again(store, cli):
    location = fill(store, "abcd").bank.location
    file_of(store, "a").unlink()
    os.truncate(file_of(store, "b"), 20)
    flip(file_of(store, "c"), 3)
    with pytest.raises(MissingDataError):
        contents(store)
    assert store.verify(quick=True).damage.select("slide_id", "model").rows() == [("a", "m"), ("b", "m")]
    result = cli("verify", location, status=1)
    assert "c,c,256um,m,vectors" in result.stdout and "again, which repairs them" in result.stderr
    with pytest.raises(MissingDataError, match="damaged"):
        store.refresh().cohort().where("slide_id = 'c'").bags("m")[0]
    assert contents(fill(store, "abcd")) == expected(*"abcd")
    cli("verify", location)


def test_every_file_of_a_wrong_shape_is_found(store, monkeypatch):
    def shortened(events, version):
        return encode([replace(e, rows=e.rows - 1) if isinstance(e, Vectors) else e for e in events], version)

    monkeypatch.setattr("tilebank.store.bank.encode", shortened)
    for slide in "abc":
        add(store, slide)
    assert store.verify().damage["slide_id"].to_list() == list("abc")


def test_an_altered_ledger_is_found(store):
    add(store, "s", patient="patient-one")
    for path in Path(store.bank.folder.uri("ledger")).rglob("*.lance"):
        path.write_bytes(path.read_bytes().replace(b"patient-one", b"patient-two"))
    with pytest.raises(StoreError, match="ledger is damaged"):
        tilebank.open(store.bank.location).verify()


def test_gc_keeps_tags_recent_versions_and_young_orphans(store, cli):
    location = fill(store, "ab").bank.location
    store.tag("paper")
    add(store, "c")
    store.publish()
    store.remove(cohort="c", slides=["a", "c"])
    young, old = (Path(store.bank.folder.uri("files", name)) for name in ("young", "old"))
    young.write_text("x"), old.write_text("x")
    os.utime(old, (time.time() - 2 * 86400,) * 2)
    assert list(store.gc().files) == ["old"]
    assert contents(tilebank.open(f"{location}@3")) == expected(*"abc")

    before, size = data_files(store), disk(store)
    assert "Would free" in cli("gc", location, "--keep-days", 0, "--dry-run").stdout and disk(store) == size
    freed = store.gc(keep_days=0)
    assert freed.files == dict(before.items() - data_files(store).items()) and len(freed.files) == 2
    assert freed.bytes == size - disk(store) and young.exists()
    assert contents(tilebank.open(f"{location}@paper")) == expected("a", "b")
    assert rows_of(store.publish()) == expected("b") and len(store.publish().versions()) == 1
    with pytest.raises(StoreError, match="gc has freed version 3"):
        tilebank.open(f"{location}@3")
    version = store.version
    assert (store.gc(keep_days=0).files, store.version) == ({}, version)


def test_a_writer_whose_files_were_collected_writes_them_again(store):
    with store.batch():
        add(store, "a"), add(store, "b")
        assert len(tilebank.open(store.bank.location).gc(orphan_hours=0).files) == 4
    assert contents(store) == expected("a", "b") and store.verify().ok


def test_a_batch_that_cannot_write_them_again_stores_nothing(store, monkeypatch):
    monkeypatch.setattr(batch, "REWRITABLE_BYTES", 0)
    with pytest.raises(MissingDataError, match="Run it again"), store.batch():
        add(store, "a"), add(store, "b")
        tilebank.open(store.bank.location).gc(orphan_hours=0)
    assert contents(store.refresh()) == {}


def test_a_reused_buffer_is_never_stored_in_place_of_collected_vectors(store):
    buffer = vectors("a")
    with pytest.raises(MissingDataError), store.batch():
        add(store, "a", vectors=buffer)
        buffer += 1
        tilebank.open(store.bank.location).gc(orphan_hours=0)
