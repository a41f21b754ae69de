"""A backup is the whole store, and is never written over with less."""

import shutil
from pathlib import Path

import pytest

import tilebank
from tests.store import rough
from tests.store.makers import RELEASED_STORE, add, contents, data_files, expected, fill, traces, vectors
from tilebank.errors import ForgottenError, LedgerError, MissingDataError, StoreError
from tilebank.store.io import files
from tilebank.store.records import Vectors


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


def name_of(store, slide):
    return store.bank.snapshot.find(Vectors, slide_id=slide)[0].file


def after_copies(monkeypatch, number, act):
    """Do something in the middle of a backup."""
    real, calls = files.copy_checked, iter(range(1, 1000))

    def copy(*arguments):
        if next(calls) == number:
            act()
        return real(*arguments)

    monkeypatch.setattr("tilebank.store.recovery.backup.COPY_THREADS", 1)
    monkeypatch.setattr(files, "copy_checked", copy)


def test_it_keeps_history_and_tags_and_copies_only_what_is_new(store, backup, cli):
    fill(store, "ab").tag("paper")
    store.remove(cohort="c", slides=["a"])
    assert "Copied 4 files" in cli("backup", store.bank.location, backup).stdout
    inodes = {path: path.stat().st_ino for path in rough.files_in(backup)}
    assert store.backup(backup).files == 0 and inodes == {path: path.stat().st_ino for path in rough.files_in(backup)}
    reader = tilebank.open(backup)
    add(store, "c")
    assert store.backup(backup).files == 2
    assert contents(reader.refresh()) == expected("b", "c") and reader.log().equals(store.log()) and reader.verify().ok
    assert contents(tilebank.open(f"{backup}@paper")) == expected("a", "b")


def test_a_forget_reaches_it_and_a_restored_store_still_withdraws(store, backup, tmp_path):
    fill(store, ["a", "secret-kv47", "secret-mw83"]).share(tmp_path / "share")
    partner = tilebank.open(tmp_path / "partner", create=True)
    partner.pull(tmp_path / "share")
    store.backup(backup)
    tilebank.open(backup).publish()
    store.forget(cohort="c", patient="p-secret-kv47")
    assert store.backup(backup).deleted == 2 and not traces(backup, "secret-kv47", vectors("secret-kv47/m")[0])

    shutil.rmtree(store.bank.location)
    restored = tilebank.open(tilebank.open(backup).backup(store.bank.location).destination)
    with pytest.raises(ForgottenError):
        add(restored, "secret-kv47")
    restored.forget(cohort="c", patient="p-secret-mw83")
    restored.share(tmp_path / "share")
    partner.pull(tmp_path / "share", confirm=lambda plan: True)
    assert contents(partner) == expected("a")
    restored.backup(backup)
    assert not traces(backup, "secret-mw83")


def test_a_forget_in_the_middle_of_it_reaches_it(store, backup, monkeypatch):
    fill(store, ["secret-kv47", "a"])
    after_copies(monkeypatch, 2, lambda: tilebank.open(store.bank.location).forget(cohort="c", patient="p-secret-kv47"))
    store.backup(backup)
    assert not traces(backup, "secret-kv47") and contents(tilebank.open(backup)) == expected("a")


def test_one_that_was_stopped_is_no_store_and_goes_on(store, backup, monkeypatch):
    def stop():
        raise KeyboardInterrupt

    fill(store, "abc")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_copies(patch, 4, stop)
        store.backup(backup)
    with pytest.raises(LedgerError, match="cut short"):
        tilebank.open(backup, create=True)
    rough.flip(rough.files_in(backup / "files")[0], 3)
    assert store.backup(backup).files < 6
    assert tilebank.open(backup).verify().ok and contents(tilebank.open(backup)) == expected(*"abc")


def test_damage_in_the_store_never_replaces_a_sound_copy(store, backup):
    fill(store, "a").backup(backup)
    fill(store, "bc")
    for slide in "ab":
        rough.flip(Path(store.bank.folder.file(name_of(store, slide))), 3)
    store.verify()
    with pytest.raises(MissingDataError, match="files of c/b are damaged"):
        store.backup(backup)
    copy = tilebank.open(backup)
    assert copy.repair().lost == ["c/b (m)"] and contents(copy) == expected("a", "c")


@pytest.mark.parametrize("harm", ["a file that verify found", "a missing file", "its ledger"])
def test_the_next_backup_mends_a_damaged_one(store, backup, harm):
    fill(store, "ab").backup(backup)
    if harm == "its ledger":
        rough.manifests(backup)[0].write_bytes(b"")
    elif harm == "a missing file":
        (backup / "files" / name_of(store, "a")).unlink()
    else:
        rough.flip(backup / "files" / name_of(store, "a"), 3)
        assert not tilebank.open(backup).verify().ok
    store.backup(backup)
    assert contents(tilebank.open(backup)) == expected("a", "b") and tilebank.open(backup).verify().ok


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize("what", ["newer", "written to", "forgot", "another store"])
def test_a_place_that_holds_more_than_the_store_is_refused(store, backup, tmp_path, what, damaged):
    fill(store, "ab").backup(older := tmp_path / "older")
    fill(store, "c").backup(backup)
    if what == "newer":
        store = tilebank.open(older)
    elif what == "written to":
        add(tilebank.open(backup), "z")
    elif what == "forgot":
        tilebank.open(backup).forget(cohort="c", patient="p-a")
    else:
        store = fill(tilebank.open(tmp_path / "other", create=True), "ab")
    if damaged:
        rough.manifests(backup)[0].write_bytes(b"")
    before = rough.files_in(backup)
    with pytest.raises(StoreError, match="new place"):
        store.backup(backup)
    assert rough.files_in(backup) == before


def test_a_patient_may_be_forgotten_in_both(store, backup):
    fill(store, "ab").backup(backup)
    for each in (tilebank.open(backup), store):
        each.forget(cohort="c", patient="p-a")
    fill(store, "c").backup(backup)
    assert contents(tilebank.open(backup)) == expected("b", "c")


@pytest.mark.parametrize("in_a_groups_folder", [False, True])
def test_a_private_store_gets_a_private_backup(store, backup, in_a_groups_folder):
    if in_a_groups_folder:
        backup.mkdir(), backup.chmod(0o2775)
    Path(fill(store, "a").bank.location).chmod(0o700)
    store.backup(backup)
    assert not any(path.stat().st_mode & 0o077 for path in backup.rglob("*"))


def test_a_released_store_and_a_share_are_backed_up_whole(tmp_path):
    shutil.unpack_archive(RELEASED_STORE, tmp_path)
    for name in ("study.bank", "share.bank"):
        store = tilebank.open(tmp_path / name)
        copy = tilebank.open(store.backup(tmp_path / f"{name}.backup").destination)
        assert contents(copy) == contents(store) and data_files(copy) == data_files(store) and copy.verify().ok
        assert store.backup(copy.bank.location).files == 0
