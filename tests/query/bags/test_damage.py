"""No bag or matrix rests on damaged bytes."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import polars as pl
import pytest
from torch.utils.data import DataLoader, DistributedSampler

import tilebank
from tests.query.makers import add, copy_of, files_of, flip, lattice
from tilebank.errors import MissingDataError
from tilebank.query.bags import check_schedule, gather, page_cache
from tilebank.store.io import flat_arrays
from tilebank.store.io.marks import marks
from tilebank.store.records import Grid, Vectors

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

SLIDES, TILES = 40, 300


def stored(slide):
    return np.random.default_rng(slide).normal(size=(TILES, 128)).astype(np.float16)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    store = tilebank.open(tmp_path_factory.mktemp("damage") / "bank", create=True)
    with store.batch():
        for slide in range(SLIDES):
            add(store, f"{slide:02}", xy=lattice(TILES), vectors=stored(slide))
        add(store, "01", model="b", xy=lattice(TILES)[5:], vectors=stored(99)[5:].astype(np.float32))
    store.add_labels(
        pl.DataFrame({"patient_id": [f"{n:02}" for n in range(SLIDES)], "kind": ["a", "b"] * 20}), cohort="x"
    )
    return store


@pytest.fixture
def store(original, tmp_path):
    store = copy_of(original, tmp_path)
    settle()
    return store


def settle():
    """Let the files grow old enough not to be taken for a copy in progress."""
    time.sleep(2 * check_schedule.CLOCK_LAG / 1e9)


def file_of(store, slide="01", kind=Vectors):
    return files_of(
        store, lambda r: r.slide_id == slide and getattr(r, "model", "a") == "a" and r.rows == TILES, [kind]
    )[0]


@pytest.fixture
def hashed(monkeypatch, tmp_path):
    """Gives the vector files that were hashed since it was last asked, by this process or its forks."""
    log, note = tmp_path / "hashed", flat_arrays.note_hashed

    def spy(uri, checksum, stamp, sound):
        if stamp[1] > TILES * 256:
            with log.open("a") as file:
                print(uri, file=file)
        note(uri, checksum, stamp, sound)

    def take():
        uris = log.read_text().split()
        log.write_text("")
        return uris

    log.touch()
    monkeypatch.setattr(flat_arrays, "note_hashed", spy)
    return take


READERS = {
    "index": lambda cohort: cohort.bags("a")[0],
    "loop": lambda cohort: list(cohort.bags("a")),
    "loader": lambda cohort: list(cohort.bags("a").loader(2)),
    "where": lambda cohort: cohort.bags("a", where="y > 1000")[0],
    "shared tiles": lambda cohort: cohort.bags("b+a", shared_tiles=True)[0],
    "a sample of everything": lambda cohort: cohort.bags("a", TILES)[0],
    "some rows": lambda cohort: cohort.bags("a").read(0, np.array([200])),
    "tiles": lambda cohort: cohort.tiles("a").vectors,
    "batches": lambda cohort: next(cohort.tiles("a").batches(2)),
    "pooled": lambda cohort: cohort.pooled("a"),
}


@pytest.mark.parametrize("job_bytes", [5000, gather.JOB_BYTES])
def test_every_reader_names_the_slide_of_a_flipped_bit(store, monkeypatch, job_bytes):
    monkeypatch.setattr(gather, "JOB_BYTES", job_bytes)
    monkeypatch.setenv("TILEBANK_CPUS", "3")
    cohort, path = store.cohort().keep(["01"]), file_of(store)
    for read, at in zip(READERS.values(), [0, 1001, TILES * 256 - 1, -20, -1] * 2, strict=True):
        flip(path, at), marks.clear(), settle()
        with pytest.raises(MissingDataError, match="x/01 is damaged"):
            read(cohort)
        flip(path, at)
        read(cohort)


@pytest.mark.skipif(sys.platform != "linux", reason="advises the page cache")
@pytest.mark.parametrize("huge_pages", [True, False])
@pytest.mark.parametrize("rows", [None, np.array([3, 200])])
def test_a_file_that_is_not_in_memory_is_read_right_and_checked(store, monkeypatch, rows, huge_pages):
    monkeypatch.setattr(page_cache, "_READS_HUGE_PAGES", huge_pages)
    monkeypatch.setattr(page_cache, "in_memory", lambda *_: False)  # a test's folder may be in memory for good
    bags = store.cohort().bags("a")
    for _ in range(2):
        np.testing.assert_array_equal(bags.read(1, rows), stored(1)[slice(None) if rows is None else rows])
    flip(file_of(store))
    with pytest.raises(MissingDataError, match="x/01 is damaged"):
        bags.read(1, rows)


@pytest.mark.parametrize("size", [None, 5])
def test_damaged_positions_are_named(store, size):
    flip(file_of(store, kind=Grid))
    with pytest.raises(MissingDataError, match="x/01 is damaged"):
        store.cohort().bags("a", size)[1]
    with pytest.raises(MissingDataError, match="x/01 is damaged"):
        list(store.cohort().bags("a", size).loader(SLIDES))


def test_commands_name_the_slide_of_a_flipped_bit(store, cli, tmp_path):
    flip(file_of(store))
    task = ("--cohort", "x", "--model", "a", "--label", "kind")
    for command, *options in (
        ("export", tmp_path / "export", "--model", "a", "--format", "stamp"),
        ("train", *task, "--out", tmp_path / "train"),
        ("probe", *task, "--out", tmp_path / "probe"),
    ):
        marks.clear()
        assert "x/01 is damaged" in cli(command, store.bank.location, *options, status=1).output


@pytest.mark.parametrize("workers", [0, 1])
def test_whole_bags_are_checked_in_their_first_pass_only(store, hashed, workers):
    for expected in (SLIDES, 0, 0):
        list(DataLoader(store.cohort().bags("a"), 20, num_workers=workers))
        assert len(hashed()) == expected


@pytest.mark.parametrize("way", ["set_epoch", "no epoch", "loader", "new bags", "new workers"])
def test_sampled_bags_check_a_few_files_in_each_pass_and_each_once(store, hashed, way):
    bags, passes = store.cohort().bags("a", 4), []
    for epoch in range(check_schedule.PASSES + 2):
        if way == "set_epoch":
            bags.set_epoch(100 + epoch)
        if way == "new bags":
            bags = store.cohort().bags("a", 4, seed=epoch)
        list({"loader": bags.loader(8), "new workers": DataLoader(bags, SLIDES, num_workers=1)}.get(way, bags))
        passes.append(hashed())
    assert max(map(len, passes)) <= SLIDES / 4 and passes[-2:] == [[], []]
    checked = [uri for uris in passes for uri in uris]
    assert len(checked) == len(set(checked)) == SLIDES


@pytest.mark.parametrize("sets_epoch", [True, False])
def test_ranks_that_share_no_memory_check_every_file_between_them(store, hashed, monkeypatch, sets_epoch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    for rank in range(4):
        marks.clear()
        bags = store.cohort().bags("a", 4)
        sampler = DistributedSampler(bags, 4, rank)
        for epoch in range(check_schedule.PASSES + (0 if sets_epoch else 4)):
            sampler.set_epoch(epoch), bags.set_epoch(epoch if sets_epoch else 0)
            for index in sampler:
                bags[index]
    assert len(set(hashed())) == SLIDES


def test_a_slide_with_no_tile_in_the_sample_is_checked_too(store):
    add(store, "01", "tiny", xy=lattice(1), vectors=stored(0)[:1])
    flip(file := files_of(store, lambda record: record.slide_id == "tiny", [Vectors])[0], 3)
    bags = store.cohort().bags("a", 1)
    with pytest.raises(MissingDataError, match=file.name):
        for _ in range(check_schedule.PASSES):
            assert set(bags[1].slide_ids) == {"01"}


def zeros_at_full_size(path):
    size = path.stat().st_size
    os.truncate(path, 0), os.truncate(path, size)


@pytest.mark.parametrize("reads", [0, 1, check_schedule.PASSES])
@pytest.mark.parametrize("size", [None, 50])
def test_a_rewritten_file_is_checked_at_once_and_serves_again_when_it_is_whole(store, size, reads):
    path = file_of(store)
    content = path.read_bytes()
    for harm in (flip, zeros_at_full_size, lambda path: path.write_bytes(content[:5000])):
        bags = store.cohort().bags("a", size)
        for _ in range(reads):
            bags[1]
        harm(path)
        with pytest.raises(MissingDataError, match="x/01 is damaged"):
            bags[1]
        path.write_bytes(content)
        np.testing.assert_array_equal(bags[1].vectors, stored(1)[bags.sample(1, 0) if size else slice(None)])


def test_a_copy_that_stalled_before_the_bags_were_made_is_not_sampled(store):
    for path in files_of(store, kinds=[Vectors]):
        zeros_at_full_size(path)
    settle()
    bags = store.cohort().bags("a", 4)
    for index in range(SLIDES):
        with pytest.raises(MissingDataError):
            bags[index]


@pytest.mark.parametrize("size", [None, 200])
def test_a_file_that_is_copied_over_itself_gives_right_rows_or_an_error(store, monkeypatch, size):
    monkeypatch.setattr(gather, "JOB_BYTES", 20_000)
    bags, path = store.cohort().bags("a", size), file_of(store)
    content, expected = path.read_bytes(), bags[1].vectors

    def copy_again_and_again():
        for number in range(300):
            with path.open("wb", buffering=0) as file:
                file.truncate(len(content) * (number % 2))
                for start in range(0, len(content), 30_000):
                    file.write(content[start : start + 30_000])
            time.sleep(0.001)

    (copier := threading.Thread(target=copy_again_and_again)).start()
    while copier.is_alive():
        with suppress(MissingDataError):
            np.testing.assert_array_equal(bags[1].vectors, expected)
    np.testing.assert_array_equal(bags[1].vectors, expected)


def test_a_worker_survives_a_file_that_is_cut_under_its_map(store):
    bags = store.cohort().keep(["01"]).bags("a", 50)
    bags[0]
    os.truncate(file_of(store), 0)
    with pytest.raises(MissingDataError, match="x/01 is damaged"):
        list(bags.loader(num_workers=1, multiprocessing_context="fork"))


def test_a_bus_error_of_other_code_still_reaches_its_handler(store, tmp_path):
    script = (
        "import mmap, os, pickle, resource, sys; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "pickle.load(sys.stdin.buffer)[0]\n"
        "file = open(sys.argv[1], 'w+b'); file.truncate(9); own = mmap.mmap(file.fileno(), 9); file.truncate(0); own[0]"
    )
    command = [sys.executable, "-X", "faulthandler", "-c", script, tmp_path / "own"]
    ended = subprocess.run(command, input=pickle.dumps(store.cohort().bags("a", 5)), capture_output=True, timeout=60)
    assert ended.returncode == -signal.SIGBUS and b"Fatal Python error: Bus error" in ended.stderr
