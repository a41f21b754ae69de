"""Nothing acts on a ledger that is damaged, has gone back in time, or is not the one that a handle read."""

import os
import random
import shutil
import time
from pathlib import Path

import polars as pl
import pytest

import tilebank
from tests.store import rough
from tests.store.makers import RELEASED_STORE, add, contents, data_files, expected, fill, traces
from tilebank.errors import LedgerError, MissingDataError, StoreError
from tilebank.store.bank import Erase
from tilebank.store.records import PatientLabels, Vectors

pytestmark = pytest.mark.usefixtures("no_rival")


@pytest.fixture
def path(store):
    """A store of four slides, a version each, whose data files are three days old."""
    for slide in "abcd":
        add(store, slide)
    rough.age(store.bank.location, 3)
    return Path(store.bank.location)


@pytest.fixture
def released(tmp_path):
    """The same of tilebank 0.2.0, which wrote no heads, spares or hashes of whole files."""
    shutil.unpack_archive(RELEASED_STORE, tmp_path / "released")
    return tmp_path / "released" / "study.bank"


def newest_rows(path):
    return max((path / "ledger").glob("*/data/*"), key=lambda file: file.stat().st_mtime_ns)


@pytest.mark.parametrize("later", [[], ["x"], ["x", "y", "z"]])
def test_a_handle_refuses_a_store_that_was_restored_under_it(store, path, tmp_path, later):
    copy = shutil.copytree(path, tmp_path / "copy")
    add(store, "after-the-copy")
    rough.put_back(copy, path)
    for slide in later:
        add(tilebank.open(path), slide)
    for act in (lambda: add(store, "late"), store.refresh, store.status, store.cohort, store.gc):
        with pytest.raises(LedgerError, match="restored, repaired or made anew"):
            act()
    assert contents(tilebank.open(path)) == expected(*"abcd", *later)


def test_a_handle_refuses_a_restored_store_whose_generation_ends_in_the_same_row(store, path, tmp_path):
    store.forget(cohort="c", patient="p-a")
    copy = shutil.copytree(path, tmp_path / "copy")
    store.bank.commit(lambda _: [Erase({"slide": [0]})], "one way")
    rough.put_back(copy, path)
    other = tilebank.open(path)
    other.bank.commit(lambda _: [Erase({"slide": [1]})], "another way")
    other.tag("later")
    with pytest.raises(LedgerError, match="restored"):
        store.refresh()


def test_a_handle_refuses_a_store_that_was_made_anew(store, path):
    shutil.rmtree(path)
    new = fill(tilebank.open(path, create=True), "z")
    with pytest.raises(LedgerError, match="made anew"):
        add(store, "late")
    assert contents(new.refresh()) == expected("z")


def test_a_store_that_is_restored_in_the_middle_of_a_commit_is_not_written_over(store, path, tmp_path):
    copy = shutil.copytree(path, tmp_path / "copy")
    add(store, "after-the-copy")

    def change(_):
        rough.put_back(copy, path)
        add(tilebank.open(path), "x")
        return [PatientLabels("c", "p-a", {"msi": "high"})]

    with pytest.raises(LedgerError, match="restored"):
        store.bank.commit(change, "labels")
    assert contents(tilebank.open(path)) == expected(*"abcd", "x")


def test_a_flipped_file_name_stops_every_command(store, path, cli):
    name, rows = store.bank.snapshot.find(Vectors)[0].file, newest_rows(path)
    rough.flip(rows, 8 * rows.read_bytes().index(name.encode()))
    before = data_files(store)
    for line in (["gc"], ["verify"], ["status"], ["sql", "select 1"], ["backup", f"{path}2"], ["share", f"{path}2"]):
        assert "fail their hash" in cli(line[0], path, *line[1:], status=1).stderr
    assert data_files(store) == before and not Path(f"{path}2").exists()


@pytest.mark.parametrize("part", ["manifest", "rows"])
@pytest.mark.parametrize("release", ["this", "0.2.0"])
def test_no_flipped_bit_in_the_ledger_changes_what_is_read(path, released, monkeypatch, part, release):
    monkeypatch.setattr("tilebank.store.ledger.table.PATIENCE", 1)
    path = path if release == "this" else released
    right = tilebank.open(path).bank.ledger.events
    file = (
        rough.manifests(path)[0] if part == "manifest" else max((path / "ledger").glob("*/data/*"), key=os.path.getsize)
    )
    refused = 0
    for bit in random.Random(0).sample(range(8 * file.stat().st_size), 100):
        rough.flip(file, bit)
        try:
            assert tilebank.open(path).bank.ledger.events == right
        except LedgerError:
            refused += 1
        rough.flip(file, bit)
    assert refused > 10


@pytest.mark.parametrize("lost", [1, 3])
@pytest.mark.parametrize("signs_left", ["head", "hint", "rows"])
def test_a_store_that_lacks_its_newest_manifests_is_refused(path, lost, signs_left):
    for manifest in rough.manifests(path)[:lost]:
        manifest.unlink()
    shutil.rmtree(path / "ledger/0/_transactions")
    if signs_left != "head":
        (path / "head").unlink()
    if signs_left != "hint":
        (path / "ledger/0/_versions/latest_version_hint.json").unlink()
    with pytest.raises(LedgerError, match="copy of the store was cut short"):
        tilebank.open(path, create=True)
    assert not tilebank.repair(path).lost_versions and contents(tilebank.open(path)) == expected(*"abcd")


def test_a_released_store_that_lacks_its_newest_manifest_is_refused(released):
    right = contents(tilebank.open(released))
    rough.manifests(released)[0].unlink()
    with pytest.raises(LedgerError, match="newest manifests are missing"):
        tilebank.open(released)
    assert not tilebank.repair(released).lost_versions and contents(tilebank.open(released)) == right


def test_an_older_ledger_among_newer_files_is_refused_and_its_files_outlast_the_repair(store, path, tmp_path):
    copy = shutil.copytree(path / "ledger", tmp_path / "copy")
    add(store, "e"), add(store, "f")
    rough.age(path, 3)
    rough.put_back(copy, path / "ledger")
    with pytest.raises(LedgerError, match="lacks version 6"):
        tilebank.open(path)
    assert tilebank.repair(path).lost_versions == range(5, 7)
    store = tilebank.open(path)
    assert (store.version, store.gc().files, contents(store)) == (7, {}, expected(*"abcd"))
    with pytest.raises(StoreError, match="Version 6 was lost"):
        tilebank.open(f"{path}@6")
    assert len(store.gc(keep_days=0).files) == 4


def test_a_store_without_a_ledger_is_not_taken_for_an_empty_place(path):
    shutil.rmtree(path / "ledger")
    with pytest.raises(LedgerError, match="no manifest"):
        tilebank.open(path, create=True)
    with pytest.raises(LedgerError, match="Too little is left"):
        tilebank.repair(path)


@pytest.mark.parametrize(("commit", "gc"), [(-30, 0), (0, 30), (30, 0), (-20000, -30), (30, 30)])
def test_a_wrong_clock_frees_nothing(store, path, commit, gc):
    store.remove(cohort="c", slides=["a"])
    with rough.clock(commit):
        add(store, "e")
    with rough.clock(gc):
        assert store.gc().files == {}
    store.restore(4)
    assert contents(store) == expected(*"abcd")


@pytest.mark.parametrize("behind", [30, 20000])
def test_a_slow_clock_frees_nothing_in_a_store_that_has_lain_idle(tmp_path, behind):
    with rough.clock(-60):
        store = fill(tilebank.open(tmp_path / "s", create=True), "ab")
        for file in rough.files_in(tmp_path):
            os.utime(file, (time.time(),) * 2)
    with rough.clock(-behind):
        store.remove(cohort="c", slides=["a"])
    assert store.gc().files == {}


def test_old_versions_are_freed_although_a_commit_among_them_is_dated_in_the_future(tmp_path):
    with rough.clock(-30):
        store = fill(tilebank.open(tmp_path / "s", create=True), "ab")
    with rough.clock(3000):
        add(store, "c")
    with rough.clock(-20):
        store.remove(cohort="c", slides=["a"])
    store.remove(cohort="c", slides=["b"])
    freed = store.gc()
    assert (freed.oldest, len(freed.files)) == (3, 2)


def test_an_open_handle_gives_nothing_of_a_patient_whom_another_has_forgotten(store, path):
    store.labels(pl.DataFrame({"patient_id": ["p-a", "p-b"], "name": ["name-a", "name-b"]}), cohort="c")
    store.tag("paper")
    pinned, version = tilebank.open(f"{path}@paper"), store.version
    other = fill(tilebank.open(path), "e")
    everyone, others = store.cohort(), store.cohort().where("patient_id <> 'p-a'")
    other.forget(cohort="c", patient="p-a")
    for read in (lambda: everyone.patients, lambda: everyone.where("name = 'name-a'").slides, everyone.labels):
        with pytest.raises(MissingDataError, match="erased 1 patient"):
            read()
    assert others.patients["name"].to_list() == ["name-b", None, None]
    for handle in (store, pinned):
        assert handle.sql("select patient_id from patients order by 1")["patient_id"].to_list() == ["p-b", "p-c", "p-d"]
        assert "name-a" not in str(handle.diff(0).rows())
    assert store.version == version


@pytest.mark.parametrize(
    ("copy_of", "cure"), [("store", "gc"), ("store", "repair"), ("share", "gc"), ("share", "pull")]
)
def test_a_newer_copy_unpacked_over_an_older_one_is_found_and_purged(store, path, tmp_path, cli, copy_of, cure):
    add(store, "secret-kv47")
    source, partner = path if copy_of == "store" else tmp_path / "share", tmp_path / "partner"
    store.share(tmp_path / "share")
    shutil.copytree(source, partner)
    store.forget(cohort="c", patient="p-secret-kv47")
    store.gc(keep_days=0)
    store.share(tmp_path / "share")
    shutil.copytree(source, partner, dirs_exist_ok=True)
    assert traces(partner, "secret-kv47") and "`tilebank gc` deletes it" in cli("verify", partner, status=1).stderr
    cli(cure, *{"gc": [partner], "repair": [partner, "--yes"], "pull": [tmp_path / "mine", partner]}[cure])
    assert not traces(partner, "secret-kv47") and tilebank.open(partner).verify().ok
    assert contents(tilebank.open(partner)) == expected(*"abcd")
