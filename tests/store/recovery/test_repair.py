"""repair saves all that can be saved, and names the rest."""

import os
import shutil
from pathlib import Path

import pytest
from lance.commit import CommitConflictError

import tilebank
from tests.store import rough
from tests.store.makers import add, contents, data_files, expected, fill, places, rows_of, traces, vectors
from tilebank.errors import ForgottenError, LedgerError, MissingDataError, StoreError
from tilebank.store.ledger.events import encode
from tilebank.store.records import Commit, Deleted, Grid, Slide, TilingRule, Vectors
from tilebank.store.write.batch import write
from tilebank.store.write.entries import Embedding, Entry

pytestmark = pytest.mark.usefixtures("no_rival")


def file_of(store, slide, kind=Vectors):
    return Path(store.bank.folder.file(store.bank.snapshot.find(kind, slide_id=slide)[0].file))


def in_use(path):
    """The ledger's files that its newest manifest names, oldest first."""
    ledger = tilebank.open(path).bank.ledger
    return [Path(path, "ledger", str(ledger.generation), "data", name) for name, _ in ledger._read.files]


def alter(file, text):
    rough.flip(file, 8 * file.read_bytes().index(text.encode()))


def zero_the_start(file):
    file.write_bytes(bytes(999) + file.read_bytes()[999:])


def test_a_sound_store_is_left_alone(store, cli):
    location = fill(store, "ab").bank.location
    assert cli("repair", location).stdout == "Nothing needs repair. The store holds 2 slides.\n"
    assert store.refresh().version == 1


def test_an_empty_manifest_costs_nothing_and_repair_asks_first(store, cli):
    for slide in "abc":
        add(store, slide)
    path = store.bank.location
    rough.manifests(path)[0].write_bytes(b"")
    assert "tilebank repair" in cli("status", f"{path}@1", status=1).stderr
    before = rough.files_in(path)
    assert "with every version" in cli("repair", path, status=1).stderr and rough.files_in(path) == before
    assert "The store holds 3 slides" in cli("repair", path, "--yes").stdout
    assert contents(tilebank.open(f"{path}@2")) == expected("a", "b")
    add(store, "d")  # nothing that this handle read is lost, so it goes on
    assert contents(store) == expected(*"abcd") and store.verify().ok
    Path(path, "files", "orphan").touch()
    assert list(store.gc(orphan_hours=0).files) == ["orphan"]  # no lost version can have named it


def test_a_damaged_last_commit_is_given_up_whole_and_named(store):
    add(store, "a")
    store.tag("early")
    fill(store, ["kept-by-none", "second"])
    path, files = store.bank.location, data_files(store)
    alter(in_use(path)[-1], file_of(store, "second").name)
    repaired = tilebank.repair(path)
    assert repaired.lost_versions == range(3, 4) and "`add`, of: c/kept-by-none, c/second" in str(repaired)
    with pytest.raises(LedgerError, match="Open the store again"):
        add(store, "late")
    store = tilebank.open(path)
    assert contents(store) == contents(tilebank.open(f"{path}@early")) == expected("a") and store.verify().ok
    assert files.items() <= data_files(store).items()


@pytest.mark.parametrize(
    "harm",
    [
        os.unlink,
        lambda file: os.truncate(file, 100),
        zero_the_start,
    ],
)
def test_the_file_that_holds_all_history_has_a_spare(store, harm):
    slides = [f"s{number}" for number in range(60)]
    fill(store, [*slides, "secret-kv47"]).tag("paper")
    store.forget(cohort="c", patient="p-secret-kv47")
    add(store, "last")
    path = store.bank.location
    harm(in_use(path)[0])
    repaired = tilebank.repair(path)
    assert repaired.ledger_damaged and not repaired.lost_versions and not traces(path, "secret-kv47")
    assert contents(store.refresh()) == expected(*slides, "last")
    assert contents(tilebank.open(f"{path}@paper")) == expected(*slides)
    with pytest.raises(ForgottenError):
        add(store, "secret-kv47")


def test_a_damaged_spare_is_found_and_made_again(store):
    add(store, "a")
    store.gc(keep_days=0), store.remove(cohort="c", slides=["a"]), store.gc(keep_days=0)
    [spare] = Path(store.bank.location).glob("ledger/*/spare/*")
    os.truncate(spare, 10)
    with pytest.raises(LedgerError, match="tilebank repair"):
        store.verify()
    assert not store.repair().lost_versions and store.verify().ok


def test_without_a_spare_one_damaged_row_costs_one_slide(store):
    slides = [f"s{number}" for number in range(60)]
    fill(store, slides).tag("paper")
    add(store, "last")
    path = store.bank.location
    without_spares(store, store.bank.snapshot.history(Grid).slice(7, 1))
    repaired = tilebank.repair(path)
    assert (repaired.lost, repaired.lost_tags) == (["c/s7 (m)"], ["paper"]) and "1 row of the ledger" in str(repaired)
    store = tilebank.open(path)
    assert contents(store) == expected(*set(slides) - {"s7"}, "last") and store.verify().ok


def without_spares(store, row):
    """Damage a row of a large commit, which then stands in no other file, as in a store of tilebank 0.2.0."""
    shutil.rmtree(Path(store.bank.location, "ledger/0/spare"))
    needle = row.to_pylist()[0]["row_hash"].to_bytes(8, "little")
    for file in Path(store.bank.location).glob("ledger/0/data/*"):
        if needle in file.read_bytes():
            rough.flip(file, 8 * file.read_bytes().index(needle))


def test_what_a_lost_row_had_replaced_is_not_served_again(store):
    slides = [f"s{number}" for number in range(140)]
    fill(store, slides).tag("before")
    fill(store, slides, vectors=vectors("new"), replace=True)
    without_spares(store, store.bank.snapshot.history(Vectors).slice(140 + 7, 1))
    repaired = tilebank.repair(store.bank.location)
    assert (repaired.lost, repaired.lost_versions, repaired.lost_tags) == (["c/s7 (m)"], range(3, 4), [])
    assert list(contents(tilebank.open(store.bank.location)).values()) == [vectors("new").tolist()] * 139
    assert contents(tilebank.open(f"{store.bank.location}@before")) == expected(*slides)


def test_a_slide_whose_own_row_is_lost_keeps_its_vectors_and_can_be_forgotten(store):
    slides = [f"s{number}" for number in range(60)]
    fill(store, [*slides, "secret-kv47"])
    without_spares(store, store.bank.snapshot.history(Slide).slice(60, 1))
    assert not tilebank.repair(store.bank.location).lost
    store = tilebank.open(store.bank.location)
    assert contents(store) == expected(*slides, "secret-kv47")
    store.forget(cohort="c", patient="p-secret-kv47")
    assert not traces(store.bank.location, "secret-kv47")


@pytest.mark.parametrize("named", [True, False])
def test_a_backup_gives_lost_rows_back_and_is_not_written_over_without_them(store, tmp_path, named):
    slides, backup = [f"s{number}" for number in range(60)], tmp_path / "backup"
    fill(store, slides).backup(backup)
    add(store, "later")
    without_spares(store, store.bank.snapshot.history(Vectors).slice(7, 1))
    repaired = tilebank.repair(store.bank.location, backup=backup if named else None)
    store = tilebank.open(store.bank.location)
    if named:
        assert not repaired.lost_versions and contents(store) == expected(*slides, "later")
        assert store.backup(backup).files == 2
    else:
        with pytest.raises(StoreError, match="holds versions that a repair"):
            store.backup(backup)
        assert repaired.lost == ["c/s7 (its vectors)"] and contents(tilebank.open(backup)) == expected(*slides)


def test_a_backup_gives_lost_commits_back(store, tmp_path):
    path = Path(fill(store, "a").bank.location)
    older = shutil.copytree(path / "ledger", tmp_path / "older")
    fill(store, "b").backup(tmp_path / "backup")
    add(store, "c")
    rough.put_back(older, path / "ledger")
    assert tilebank.repair(path, backup=tmp_path / "backup").lost_versions == range(3, 4)
    assert contents(tilebank.open(path)) == expected("a", "b")


@pytest.mark.parametrize("onto", ["store", "backup"])
def test_a_store_and_its_older_backup_copied_over_each_other_lose_no_erasure(store, tmp_path, onto):
    places = {"store": store.bank.location, "backup": tmp_path / "backup"}
    for slide in ("secret-kv47", "a", "b", "c"):
        fill(store, [slide]).backup(places["backup"])
    store.forget(cohort="c", patient="p-secret-kv47")
    add(store, "d")
    target = places.pop(onto)
    shutil.copytree(*places.values(), target, dirs_exist_ok=True)
    with pytest.raises(LedgerError, match="older copy was put over"):
        tilebank.open(target)
    assert not tilebank.repair(target).lost_versions
    assert contents(tilebank.open(target)) == expected(*"abcd") and not traces(target, "secret-kv47")


def test_a_commit_that_lost_its_race_is_not_taken_for_the_winner(store):
    add(store, "a")
    loser = tilebank.open(store.bank.location).bank.ledger
    add(store, "b")
    removal = Deleted(*store.bank.snapshot.find(Vectors, slide_id="a"))
    with pytest.raises(CommitConflictError):
        loser.append(encode([removal, Commit("f" * 32, 0, "run", "remove")], 2))
    for manifest in rough.manifests(store.bank.location):
        manifest.unlink()
    assert not tilebank.repair(store.bank.location).lost_versions
    assert contents(tilebank.open(store.bank.location)) == expected("a", "b")


def test_damaged_slides_leave_the_current_version_and_come_back_with_their_patient(store, cli):
    location = fill(store, "abc").bank.location
    add(store, "a", model="n")
    store.tag("paper")
    store.publish()
    rough.flip(file_of(store, "a"), 3)
    file_of(store, "b", Grid).unlink()
    said = cli("repair", location, "--yes").stdout
    assert "c/a (m), c/b (m)." in said and "have lost: paper." in said and "holds 2 slides" in said
    cli("verify", location)
    assert contents(store.refresh()) == rows_of(store.publish()) == expected("c") | expected("a", model="n")
    assert [(row["slide_id"], row["state"]) for row in store.status().not_stored] == [("b", "failed")]
    assert "Nothing needs repair" in cli("repair", location).stdout
    with pytest.raises(MissingDataError, match="slide c/a"):
        tilebank.open(f"{location}@paper").cohort().bags("m")[0]
    guessed = Slide("c", "b", "b", patient_guessed=True)
    write(store.bank, Entry(guessed, TilingRule("256um", {"tile_um": 256}), [Embedding("m", vectors("b/m"))], places()))
    assert store.bank.snapshot.get(Slide, "c", "b").patient_id == "p-b" and not store.status().not_stored


def test_files_come_back_from_a_backup_where_it_has_them_sound(store, tmp_path):
    fill(store, "abc").backup(tmp_path / "backup")
    for slide in "ab":
        rough.flip(file_of(store, slide), 3)
    file_of(store, "c").unlink()
    rough.flip(tmp_path / "backup/files" / file_of(store, "b").name, 5)
    store.verify()
    repaired = store.repair(backup=tmp_path / "backup")
    assert (repaired.from_backup, repaired.lost) == (2, ["c/b (m)"])
    assert contents(store) == expected("a", "c") and store.verify().ok


def test_a_damaged_table_is_published_anew(store):
    fill(store, "ab").publish()
    min(Path(store.bank.location).glob("tiles.lance/_versions/*.manifest")).write_bytes(b"")
    assert store.repair().table_damaged and rows_of(store.publish()) == expected("a", "b")
